//! `consul-shim restore`.

use std::fs;

use super::as_defined;
use crate::support::*;

fn restore(shim: &Shim, token: &str, flags: &str) -> Output {
    run(shim
        .command("restore")
        .args(flags.split(' '))
        .env("CONSUL_HTTP_TOKEN", token))
}

#[test]
fn it_shows_its_plan_and_acts_only_with_the_operators_right() {
    let consul = Consul::with_acls();
    let (mut shim, app) = (consul.shim(""), App::start(&consul.net));
    let caller = shim.token(ROOT);
    caller.register([
        with_sidecar("web-1", "web").and(app.tcp_check()),
        service("api-1", "api"),
    ]);
    caller.register_in_catalog("k8s", [service("web-2", "web")]);
    let ids = ["web-1", "web-1-sidecar-proxy"];
    shim.saves("21000");
    let before = ids.map(|id| as_defined(&consul, id));
    caller.deregister("web-1").ok();
    caller.deregister("api-1").ok();
    caller.deregister_in_catalog("k8s", "web-2").ok();
    shim.stop();
    shim.start();

    restore(&shim, ROOT, "--service web")
        .exits(0)
        .says("3 planned. Nothing was restored")
        .says("deregistered");
    restore(
        &shim,
        &consul.token_for("other").secret,
        "--since 1h --apply",
    )
    .exits(1)
    .says("Nothing that has left matches");
    restore(&shim, &consul.reader_token().secret, "--id web-1 --apply")
        .exits(1)
        .says("Permission denied");
    for target in ["node=server&id=web-1", "node=server&id=nowhere"] {
        shim.put(&format!("/_shim/restore?{target}"), "")
            .says("no definition");
    }
    consul.has(NOTHING);

    let report = restore(&shim, ROOT, "--service web --apply --json")
        .exits(0)
        .json();
    assert_eq!(
        report["summary"],
        json!({ "planned": 0, "restored": 3, "failed": 0 })
    );
    consul.has(ids);
    assert_eq!(ids.map(|id| as_defined(&consul, id)), before);
    consul.comes_to_serve("web", ["k8s/web-2", "server/web-1"]);
    run(&mut shim.command("history"))
        .exits(0)
        .says("restored: command");
    run(&mut shim.command("restore")).exits(1).says("--since");
}

#[test]
fn it_says_what_cannot_come_back_and_overwrites_nothing() {
    let consul = Consul::start();
    let shim = consul.shim("");
    consul.register([
        service("checked", "web").and(ttl_check("1h", "passing")),
        service("bare", "web"),
    ]);
    shim.register_in_catalog("k8s", [service("moved", "web")]);
    for id in ["checked", "bare"] {
        shim.deregister(id).ok();
    }
    shim.deregister_in_catalog("k8s", "moved").ok();
    consul.register_in_catalog("k8s", [service("moved", "web").and(json!({ "Port": 9 }))]);

    restore(&shim, "", "--since 1h --apply")
        .exits(1)
        .says("failed: the shim has no definition of it")
        .says("failed: an instance with that ID is there")
        .says("1 restored, 2 failed");

    consul.has(["bare"]);
    assert_eq!(
        consul.get("/v1/catalog/node/k8s").json()["Services"]["moved"]["Port"],
        9
    );
}

#[test]
fn a_secret_is_restored_from_memory_and_reaches_no_file_log_or_output() {
    let consul = Consul::with_acls();
    let (mut shim, app) = (consul.shim("--log-level debug"), App::start(&consul.net));
    let (url, token) = (
        format!("http://{}/", app.address),
        consul.token_for("").secret,
    );
    let check =
        |more: Value| json!({ "Check": json!({ "HTTP": url, "Interval": "1s" }).and(more) });
    let services = [
        service("header", "web").and(check(json!({ "Header": { "Authorization": ["hunter2"] } }))),
        service("body", "web").and(check(json!({ "Method": "POST", "Body": "hunter2" }))),
        service("user", "web").and(check(
            json!({ "HTTP": format!("http://a:hunter2@{}/", app.address) }),
        )),
        service("query", "web").and(check(json!({ "HTTP": format!("{url}?key=hunter2") }))),
        with_sidecar("plain", "web")
            .and(json!({ "Token": token, "Connect": { "SidecarService": { "Token": token } } })),
    ];
    let caller = shim.token(ROOT);
    caller.register(services.clone());
    let deregister_all = || {
        services
            .iter()
            .for_each(|it| drop(caller.deregister(it["ID"].as_str().unwrap()).ok()))
    };
    deregister_all();

    let mut texts = Vec::from_iter(
        ["--since 1h --json", "--since 1h --apply"]
            .map(|flags| restore(&shim, ROOT, flags).exits(0).stdout),
    );
    assert_eq!(consul.services().len(), 6);
    deregister_all();
    shim.stop();
    let files = fs::read_dir(shim.path("state")).unwrap().flatten();
    texts.extend(files.filter_map(|file| {
        Some(String::from_utf8_lossy(&fs::read(file.path()).ok()?).into_owned())
    }));
    texts.push(shim.log());
    assert!(
        texts
            .iter()
            .all(|text| !text.contains("hunter2") && !text.contains(&token))
    );

    shim.start();
    restore(&shim, ROOT, "--since 1h --apply")
        .exits(1)
        .says("could hold a secret")
        .says("1 restored, 5 failed");
    consul.has(["plain"]);
}

#[test]
fn a_report_of_purge_puts_back_what_that_removed() {
    let consul = Consul::with_acls();
    let worker = consul.join("worker", 2);
    let details = json!({ "Tags": ["v1"], "Meta": { "team": "pay" } });
    worker.register([
        service("web-1", "web")
            .and(details)
            .and(ttl_check("1h", "passing")),
        proxy("web-proxy", "web-1", "web"),
    ]);
    let check = json!({ "Check": { "CheckID": "ready", "Name": "ready", "ServiceID": "web-2", "Status": "warning" } });
    consul
        .put(
            "/v1/catalog/register",
            catalog_entry("k8s", service("web-2", "web")).and(check),
        )
        .ok();
    let before = ["web-1", "web-proxy"].map(|id| as_defined(&worker, id)["service"].take());
    let command = |arguments: &[&str]| {
        let mut command = shim_command();
        run(command
            .args(arguments)
            .args(["--upstream", &consul.address.to_string()])
            .env("CONSUL_HTTP_TOKEN", ROOT))
    };
    let report = command(&["purge", "--service", "web", "--apply", "--json"])
        .exits(0)
        .stdout;
    let path = consul.path("report.json");
    let from =
        |flags: &[&str]| command(&[&["restore", "--from", path.to_str().unwrap()], flags].concat());

    fs::write(&path, &report[..report.len() / 2]).unwrap();
    from(&["--apply"]).exits(1).says("is no whole report");
    // As PowerShell saves it.
    let utf16 = format!("\u{feff}{report}")
        .encode_utf16()
        .flat_map(u16::to_le_bytes)
        .collect::<Vec<u8>>();
    fs::write(&path, utf16).unwrap();
    from(&[])
        .exits(0)
        .says("3 planned")
        .says("has no checks to put back");
    worker.has(NOTHING);

    from(&["--apply"]).exits(0).says("3 restored");
    worker.has(["web-1", "web-proxy"]);
    assert_eq!(
        ["web-1", "web-proxy"].map(|id| as_defined(&worker, id)["service"].take()),
        before
    );
    assert_eq!(
        consul.get("/v1/health/node/k8s").json()[0]["Status"],
        "warning"
    );
    from(&["--id", "web-1", "--apply"])
        .exits(1)
        .says("an instance with that ID is there");
}
