//! Trying the shim out, restricting it, and seeing what it does.

use crate::support::*;

#[test]
fn a_dry_run_passes_everything_through_and_logs_what_it_would_do() {
    let mut consul = Consul::with_acls();
    let double = Double::to(&consul.net, consul.address);
    let shim = consul.shim_for(
        double.address,
        "--dry-run --protect-owners --orphan-grace 100ms --log-format json",
    );
    let token = consul.token_for("");
    shim.token(&token)
        .register([pair("linked"), pair("reaped"), pair("rescued")].concat());
    shim.token(ROOT).register_in_catalog(
        "k8s-sync",
        [service("synced", "web"), service("owned", "web")],
    );
    shim.saves("reaped-proxy");
    double.forget();

    shim.token(&token)
        .deregister_in_catalog("k8s-sync", "owned")
        .ok()
        .mentions("skipped=dry-run");
    consul.revoke(&token);
    shim.token(ROOT)
        .deregister("linked")
        .ok()
        .did("skipped=dry-run");
    let (direct, proxied) = (
        consul.deregister("synced"),
        shim.token(ROOT).deregister("synced").did("skipped=dry-run"),
    );
    assert_eq!(
        (proxied.status(), proxied.text()),
        (direct.status(), direct.text())
    );
    shim.token(&token)
        .deregister("rescued")
        .is(403)
        .did("skipped=dry-run");
    consul.deregister("reaped-proxy").ok();
    shim.logs(r#""kind":"orphan","outcome":"dry-run""#);

    assert_eq!(double.seen("PUT ").len(), 4, "only the callers' own");
    assert_eq!(
        consul.services(),
        ["linked-proxy", "reaped", "rescued", "rescued-proxy"]
    );
    let lines: Vec<Value> = shim
        .log()
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect();
    for (id, action) in [
        ("linked", "linked"),
        ("synced", "catalog"),
        ("rescued", "fallback-token"),
    ] {
        let line = lines
            .iter()
            .find(|it| it["id"] == id && it["message"] == "repair")
            .unwrap();
        assert!(
            line["outcome"] == "dry-run" && line["actions"].as_str().unwrap().contains(action),
            "{line}"
        );
    }
    consul.server.kill();
    shim.token(&token)
        .deregister("rescued")
        .is(502)
        .did("skipped=dry-run");
    assert_eq!(shim.metric("pending_removals"), 0.0);
}

#[test]
fn writes_can_be_limited_to_some_networks() {
    let consul = Consul::start();
    consul.register([service("web", "web")]);
    let shim = consul.shim(&format!("--allow-write-from {}/31", consul.net.host(10)));
    let (inside, outside) = (
        shim.from(consul.net.host(11)),
        shim.from(consul.net.host(12)),
    );
    outside.get("/v1/agent/services").ok();
    outside
        .deregister("web")
        .is(403)
        .says("Access is restricted");
    for method in ["PUT", "POST", "DELETE"] {
        let claim = outside
            .request(method, "/v1/kv/key")
            .with("X-Forwarded-For", &consul.net.host(11).to_string());
        outside.send(&claim).is(403);
    }
    consul.has(["web"]);
    inside.deregister("web").ok();
    consul.has([]);
}

#[test]
fn metrics_and_status_tell_what_happened() {
    let mut consul = Consul::start();
    let shim = consul.shim("");
    shim.register([pair("web"), pair("api")].concat());
    shim.deregister("web").ok();
    shim.get("/v1/kv/none").is(404);
    // Suspects are not counted while the agent is away.
    let earlier_metrics = shim.get("/_shim/metrics").text();
    consul.server.kill();
    shim.deregister("api").is(502);
    for (sample, value) in [
        (r#"requests_total{route="register",code="2xx"}"#, 4),
        (r#"requests_total{route="pass",code="4xx"}"#, 1),
        (r#"requests_total{route="deregister",code="5xx"}"#, 1),
        (r#"upstream_errors_total{cause="connect"}"#, 1),
        (r#"repairs_total{kind="service",outcome="repaired"}"#, 1),
        (r#"repairs_total{kind="service",outcome="queued"}"#, 1),
        (r#"repair_duration_seconds_count{kind="service"}"#, 2),
        ("client_connections", 1),
        ("pending_removals", 1),
        ("stuck_removals", 1),
    ] {
        shim.reaches(sample, value);
    }
    eventually("the removal ages", || {
        shim.metric("oldest_pending_removal_age_seconds") > 0.0
    });

    let status = run(shim.command("status").arg("--json")).exits(0).json();
    assert_eq!(
        (&status["stuck"][0]["id"], &status["stuck"][0]["node"]),
        (&json!("api"), &json!("server"))
    );
    assert_eq!(status["recent"][1]["removed"][0], "web-proxy");
    run(&mut shim.command("status"))
        .exits(0)
        .says("0 pending, 1 stuck, store ok")
        .says("Connection refused");
    run(shim_command().args(["status", "--address", &consul.address.to_string()]))
        .exits(1)
        .says("is the shim running");

    let metrics = earlier_metrics + &shim.get("/_shim/metrics").text();
    assert!(!metrics.contains("web"), "labels are bounded");
    shim.get("/_shim/nothing").is(404);
    shim.put("/_shim/health", "").is(405);
}

#[test]
fn a_dry_run_rewrites_no_path() {
    let consul = Consul::start();
    let double = Double::to(&consul.net, consul.address);
    // As an agent that decodes paths twice answers the shim's probe.
    double.script(
        |it| match it.request.target().contains("consul-shim-probe") {
            true => Reaction::Answer(Message::response(
                404,
                "unknown service ID: consul-shim-probe-A",
            )),
            false => it.pass(),
        },
    );
    let shim = consul.shim_for(double.address, "--dry-run");
    for id in ["100%", "%41"] {
        double.forget();
        shim.deregister(id);
        assert_eq!(
            double.seen("PUT ")[0].target(),
            shim.deregistration(id).target()
        );
    }
}
