//! Finding a departure: by a glob, by a time of day, and in the log.

use crate::support::*;

#[test]
fn history_and_restore_take_globs_and_a_time_of_day() {
    let consul = Consul::start();
    let shim = consul.shim("");
    let ids = [
        "_nomad-task-1f2e-web-http",
        "_nomad-task-9c0d-api-http",
        "odd[1]",
    ];
    shim.register(ids.map(|id| service(id, &id[id.len() - 6..].replace(['[', ']'], ""))));
    ids.iter().for_each(|id| drop(shim.deregister(id).ok()));
    let in_an_hour = (jiff::Timestamp::now() + secs(3600))
        .strftime("--since=%H:%M")
        .to_string();
    for (flag, expected) in [
        ("--id=*-web-*", &ids[..1]),
        ("--service=?-http", &ids[..2]),
        ("--id=odd[1]", &ids[2..]),
        ("--id=_nomad", &[]),
        (&in_an_hour, &ids[..]),
    ] {
        for (command, list) in [("history", "entries"), ("restore", "instances")] {
            let found = run(shim
                .command(command)
                .args([flag, "--json"])
                .env("TZ", "UTC"))
            .exits(0)
            .json();
            assert_eq!(
                Vec::from_iter(
                    found[list]
                        .as_array()
                        .unwrap()
                        .iter()
                        .map(|it| it["id"].as_str().unwrap())
                ),
                expected,
                "{command} {flag}"
            );
        }
    }
    run(shim.command("restore").args(["--id=_nomad-*", "--apply"])).exits(0);
    consul.has([ids[0], ids[1]]);
}

#[test]
fn every_departure_is_one_log_line_and_no_json_has_what_a_terminal_acts_on() {
    const ODD: &str = "a\u{9b}\u{7f}\u{202e}b";
    let consul = Consul::start();
    let shim = consul.shim("--log-format json");
    shim.register(
        [service("plain", "web"), service(ODD, "web")]
            .into_iter()
            .chain(pair("api")),
    );
    shim.deregister("plain").ok();
    shim.deregister("api").ok();
    shim.deregister(ODD).ok();
    let departures = || {
        let lines = Vec::from_iter(
            shim.log()
                .lines()
                .map(|line| serde_json::from_str::<Value>(line).unwrap()),
        );
        let departures = lines
            .into_iter()
            .filter(|line| line["message"] == "departure" && line["level"] == "INFO");
        Vec::from_iter(departures.map(|line| {
            (
                line["id"].as_str().unwrap().to_owned(),
                line["cause"].as_str().unwrap().to_owned(),
            )
        }))
    };
    eventually("all are logged", || departures().len() == 4);
    let expected = [
        ("plain", "deregister"),
        ("api", "deregister"),
        ("api-proxy", "repair"),
        (ODD, "repair"),
    ];
    assert_eq!(
        departures(),
        expected.map(|(id, cause)| (id.to_owned(), cause.to_owned()))
    );
    let printed = ["history", "status"]
        .map(|command| run(shim.command(command).arg("--json")).exits(0).stdout);
    let selected = run(shim_command().args([
        "purge",
        "--service=web",
        "--json",
        &format!("--upstream={}", consul.address),
    ]))
    .stdout;
    for json in printed.iter().chain([&shim.log(), &selected]) {
        assert!(
            json.contains(r"a\u009b\u007f\u202eb")
                && !json.contains(['\u{9b}', '\u{7f}', '\u{202e}']),
            "{json}"
        );
    }
}

#[test]
fn a_register_that_fails_leaves_no_departure() {
    let consul = Consul::start();
    let double = Double::to(&consul.net, consul.address);
    let shim = consul.shim_for(double.address, "").identified();
    let register = |body: Value| shim.put("/v1/agent/service/register", body).status();
    let script_check = json!({ "Check": { "Args": ["/bin/true"], "Interval": "1s" } });
    assert_ne!(register(service("refused", "web").and(script_check)), 200);
    double.script(|it| match it.is("PUT", "/v1/agent/service/register") {
        true if it.request.text().contains("arrived") => {
            it.forward().map_or(Reaction::Reset, |_| Reaction::Reset)
        }
        true => Reaction::Reset,
        false => it.pass(),
    });
    assert_eq!(
        ["lost", "lost", "arrived"].map(|id| register(service(id, "web"))),
        [502; 3]
    );
    // This one's reply was lost too, but the agent's list shows it.
    std::thread::sleep(secs(5));
    consul.deregister("arrived").ok();
    let entries = || {
        shim.get("/_shim/history").ok().json()["entries"]
            .as_array()
            .unwrap()
            .clone()
    };
    eventually("one has left", || !entries().is_empty());
    assert_eq!(
        Vec::from_iter(entries().iter().map(|it| it["id"].clone())),
        ["arrived"]
    );
}

#[test]
fn the_help_of_serve_has_ten_settings_first() {
    let help = run(shim_command().args(["serve", "--help"]))
        .exits(0)
        .stdout;
    let (first, rest) = help.split_once("Listening:").unwrap();
    let flags = first.lines().filter(|line| {
        line.starts_with("      --") && !line.contains("--config") && !line.starts_with("       ")
    });
    assert_eq!(flags.count(), 10, "{first}");
    assert!(first.contains("--dry-run") && rest.contains("--max-ledger"));
}
