//! `consul-shim history`.

use std::fs;

use crate::support::*;

fn entries(shim: &Shim, flags: &[&str]) -> Vec<Value> {
    run(shim.command("history").arg("--json").args(flags))
        .exits(0)
        .json()["entries"]
        .as_array()
        .unwrap()
        .clone()
}

/// Each entry as `ID cause details<followed`.
fn story(shim: &Shim, flags: &[&str]) -> Vec<String> {
    let line = |it: Value| {
        let details = it["details"]
            .as_array()
            .unwrap()
            .iter()
            .map(|it| format!(" {}", it.as_str().unwrap()));
        let followed = it["followed"].as_str().map(|it| format!("<{it}"));
        let start = format!(
            "{} {}",
            it["id"].as_str().unwrap_or("node"),
            it["cause"].as_str().unwrap()
        );
        [start].into_iter().chain(details).chain(followed).collect()
    };
    entries(shim, flags).into_iter().map(line).collect()
}

fn tagged(service: Value) -> Value {
    service.and(json!({ "Address": "127.0.2.1", "Tags": ["blue", "v2"] }))
}

#[test]
fn it_says_what_left_why_and_at_whose_request_also_after_a_restart() {
    let consul = Consul::with_acls();
    let (mut shim, token) = (consul.shim(""), consul.token_for("web"));
    run(&mut shim.command("history"))
        .exits(0)
        .says("No instance has left yet");
    let caller = shim.from(consul.net.host(77)).token(&token);
    caller.register(
        pair("web")
            .into_iter()
            .chain([service("plain", "web"), service("rescued", "web")])
            .map(tagged),
    );
    let failing =
        json!({ "Check": { "Name": "ready", "ServiceID": "synced", "Status": "critical" } });
    consul
        .put(
            "/v1/catalog/register",
            catalog_entry("k8s", tagged(service("synced", "web"))).and(failing),
        )
        .ok();
    shim.token(consul.token_for("api"))
        .deregister("plain")
        .is(403);
    for id in ["plain", "plain", "web-proxy", "synced", "never"] {
        caller.send(&caller.deregistration(id).with("User-Agent", "deploy/1.0"));
    }
    let asked = run(shim
        .command("history")
        .env("CONSUL_HTTP_TOKEN", &token.secret))
    .exits(0);
    consul.revoke(&token);
    caller.deregister("rescued").ok();
    shim.token(ROOT)
        .put("/v1/catalog/deregister", json!({ "Node": "k8s" }))
        .ok();
    shim.stop();
    shim.start();

    let expected = [
        "plain deregister",
        "web-proxy deregister",
        "web repair linked<web-proxy",
        "synced repair catalog",
        "rescued repair fallback-token",
        "node deregister unverified",
    ];
    assert_eq!(story(&shim, &[]), expected);
    for entry in &entries(&shim, &[])[..4] {
        let instance = json!([
            entry["address"],
            entry["port"],
            entry["tags"],
            entry["caller"]["user_agent"]
        ]);
        assert_eq!(
            instance,
            json!(["127.0.2.1", 8080, ["blue", "v2"], "deploy/1.0"]),
            "{entry}"
        );
        assert_eq!(entry["caller"]["address"], consul.net.host(77).to_string());
        assert!(asked.stdout.contains(&format!(
            "fingerprint {}.",
            entry["caller"]["token"].as_str().unwrap()
        )));
    }
    assert_eq!(story(&shim, &["--id=web-proxy"]), expected[1..3]);
    assert_eq!(
        story(&shim, &["--service=web-proxy", "--since=2d"]),
        expected[1..2]
    );
    assert_eq!(
        story(&shim, &["--limit=1", "--since=2020-01-01"]),
        expected[5..]
    );
    run(shim.command("history").arg("--since=2999-01-01T03:00Z"))
        .exits(0)
        .says("Nothing matches");
    run(shim.command("history").arg("--since=3"))
        .exits(1)
        .says("expected a duration such as");
    shim.token(ROOT)
        .get("/_shim/history?sinse=1")
        .is(400)
        .says("sinse");
    assert!(
        !(fs::read_to_string(shim.path("state/history.jsonl")).unwrap() + &shim.log())
            .contains(&token.secret)
    );
}

#[test]
fn background_work_and_removals_around_the_shim_are_each_told_once() {
    let mut consul = Consul::start();
    let shim = consul.shim("--orphan-grace 1s --reap-replaced-after 1s");
    shim.register(
        pair("web")
            .into_iter()
            .chain([service("late", "late")])
            .map(tagged),
    );
    shim.saves("is_watched_link");
    consul.deregister("web-proxy").ok();
    consul.comes_to_have(["late"]);
    consul.server.kill();
    shim.send(
        &shim
            .deregistration("late")
            .with("User-Agent", "registrator"),
    )
    .is(502)
    .did("queued");
    consul.server.start();
    consul.comes_to_have([]);
    shim.register([service("old", "api"), tagged(service("alone", "alone"))]);
    consul.deregister("alone").ok();
    shim.register([service("new", "api")]);
    consul.comes_to_have(["new"]);

    let expected = [
        "alone outside",
        "late queued",
        "old reaper replaced",
        "web orphan linked<web-proxy",
        "web-proxy outside",
    ];
    let is_told = || {
        let mut told = story(&shim, &[]);
        told.sort();
        told == expected
    };
    eventually(
        &format!("all are told, beyond {:?}", story(&shim, &[])),
        is_told,
    );
    stays(secs(8), "none is told again", is_told);
    assert_eq!(
        entries(&shim, &["--id=late"])[0]["caller"]["user_agent"],
        "registrator"
    );
    for id in ["alone", "late", "web"] {
        assert_eq!(
            entries(&shim, &["--service", id])[0]["tags"],
            json!(["blue", "v2"]),
            "{id}"
        );
    }
}

#[test]
fn a_dry_run_tells_only_what_has_really_left() {
    let consul = Consul::start();
    let shim = consul.shim("--dry-run");
    shim.register(pair("web"));
    shim.register([with_sidecar("api", "api")]);
    shim.deregister("api").ok().did("");
    shim.deregister("web-proxy").ok();
    shim.logs(r#"would_remove=["web"]"#);
    assert!(!shim.log().contains("removed="));
    run(&mut shim.command("status")).says("would remove web");
    assert_eq!(
        story(&shim, &[]),
        [
            "api deregister",
            "api-sidecar-proxy deregister<api",
            "web-proxy deregister"
        ]
    );
}

#[test]
fn a_caller_is_named_by_its_certificate_and_its_text_stays_text() {
    let (consul, authority) = (Consul::start(), Authority::new());
    let ((cert, key), ca, socket) = (
        authority.issue(),
        authority.file(),
        consul.path("shim.sock"),
    );
    let tls = format!(
        "--tls-cert {} --tls-key {} --tls-client-ca {}",
        cert.display(),
        key.display(),
        ca.display()
    );
    let shim = consul.shim(&format!("{tls} --listen unix://{}", socket.display()));
    let (caller, id) = (
        shim.tls(authority.client(Some(&authority))),
        "a&b=\x1b[2J\n",
    );
    consul.register_in_catalog("k8s", [service(id, "web")]);
    caller.deregister_in_catalog("k8s", id).ok();
    let shown = run(shim.command("history").args(["--id", id])).says("CN=rcgen self signed cert");
    assert!(
        shown.stdout.lines().count() == 2 && !shown.stdout.contains('\x1b'),
        "{shown:?}"
    );
}

#[test]
fn a_history_that_cannot_be_written_fails_no_deregister() {
    let consul = Consul::start();
    let shim = consul.shim("");
    fs::create_dir(shim.path("state/history.jsonl")).unwrap();
    shim.register([service("web", "web")]);
    shim.deregister("web").ok();
    shim.reaches("lost_history_entries_total", 1);
    run(&mut shim.command("history"))
        .exits(1)
        .says("the history cannot be read");
}
