//! What newer versions, and some settings of the agent, change in its replies.

use crate::support::*;

fn newest(consul: &Consul) -> Double {
    let double = Double::to(&consul.net, consul.address);
    double.script(consul_1_22);
    double
}

#[test]
fn a_service_with_several_ports_matches_its_ledger_entry() {
    let consul = Consul::with_acls();
    let (double, token) = (newest(&consul), consul.token_for("web"));
    let shim = consul.shim_for(double.address, "");
    let caller = shim.token(&token);
    let ports =
        json!([{ "Name": "admin", "Port": 81 }, { "Name": "http", "Port": 80, "Default": true }]);
    caller.register(
        ["on-agent", "in-catalog"].map(|id| json!({ "ID": id, "Name": "web", "Ports": ports })),
    );
    consul.revoke(&token);
    caller
        .deregister("on-agent")
        .ok()
        .mentions("fallback-token");
    caller
        .deregister_in_catalog("server", "in-catalog")
        .ok()
        .mentions("fallback-token");
    assert_eq!(consul.rows("server"), NOTHING);
}

#[test]
fn from_1_20_2_a_narrow_token_needs_the_fallback_token_to_take_a_destination() {
    let consul = Consul::with_acls();
    let (double, token) = (newest(&consul), consul.token_for("web"));
    consul.register(pair("web").into_iter().chain([service("db", "db")]));
    let bare = Shim::new(&consul.net, double.address, "")
        .variable("CONSUL_HTTP_TOKEN", ROOT)
        .started();
    bare.token(&token)
        .deregister("web-proxy")
        .ok()
        .mentions("skipped=partial-view");
    consul.has(["db", "web"]);
    let finding = |shim: &Shim| {
        let checks = run(shim.command("doctor").arg("--json")).json()["checks"].take();
        let finding = checks
            .as_array()
            .unwrap()
            .iter()
            .find(|it| it["check"] == "fan-out")
            .unwrap();
        assert!(
            finding["detail"].as_str().unwrap().contains("narrow token"),
            "{finding}"
        );
        finding["status"].clone()
    };
    assert_eq!(finding(&bare), "warn");

    consul.register(pair("web"));
    let shim = consul.shim_for(double.address, "");
    shim.token(&token)
        .deregister("web-proxy")
        .ok()
        .mentions("linked");
    consul.has(["db"]);
    assert_eq!(finding(&shim), "ok");
}

#[test]
fn a_caller_without_a_token_has_a_partial_view() {
    let consul = Consul::with_acls();
    let policy = consul.policy(r#"service_prefix "web" { policy = "write" }"#);
    consul
        .put("/v1/acl/token/00000000-0000-0000-0000-000000000002", policy)
        .ok();
    let hidden = proxy("gateway", "web", "web").and(json!({ "Name": "gateway" }));
    consul.register(pair("web").into_iter().chain([hidden]));
    let shim = Shim::new(&consul.net, consul.address, "").started();
    shim.deregister("web-proxy")
        .ok()
        .mentions("skipped=partial-view");
    assert_eq!(consul.services(), ["gateway", "web"]);
}

#[test]
fn discarded_check_output_does_not_hold_up_a_queued_removal() {
    let mut consul = Consul::with(json!({ "discard_check_output": true }));
    let (shim, app) = (
        consul.shim(""),
        Double::origin(&consul.net, |_| Reaction::Reset),
    );
    let checked = |id: &str, address| {
        service(id, "web").and(json!({ "Check": { "TCP": address, "Interval": "1s" } }))
    };
    shim.register([
        checked("dead", consul.net.unused_address()),
        checked("live", app.address),
    ]);
    consul.server.kill();
    ["dead", "live"]
        .iter()
        .for_each(|id| drop(shim.deregister(id).is(502).did("queued")));
    consul.server.start();
    shim.reaches("pending_removals", 0);
    consul.comes_to_have(["live"]);
}
