//! A removal whose outcome is unknown, and the client's retry.

use crate::support::*;

#[test]
fn a_call_that_reached_no_agent_does_not_make_the_retry_a_repeat() {
    for consul in [Consul::start(), Consul::with_acls()] {
        consul.register_in_catalog("k8s-sync", [service("synced", "web")]);
        let double = Double::to(&consul.net, consul.address);
        let shim = consul.shim_for(double.address, "");
        double.script(|_| Reaction::Reset);
        shim.token(ROOT).deregister("synced").is(502);
        double.heal();
        shim.token(ROOT).deregister("synced").ok().did("catalog");
        assert_eq!(consul.rows("k8s-sync"), NOTHING);
    }
}

#[test]
fn a_retry_finishes_the_links_with_the_callers_token() {
    let consul = Consul::with_acls();
    let double = Double::to(&consul.net, consul.address);
    let shim = consul.shim_for(double.address, "--orphan-grace 1h");
    let (a, b) = (
        shim.token(consul.token_for("")),
        shim.token(consul.token_for("")),
    );
    a.register([pair("web"), pair("api")].concat());
    double.script(
        |it| match (it.pass(), it.is("PUT", "/v1/agent/service/deregister/")) {
            (_, true) => Reaction::Reset,
            (answer, false) => answer,
        },
    );
    b.deregister("web").is(502);
    b.deregister("api-proxy").is(502);
    double.heal();

    shim.token(consul.token_for("other")).deregister("web");
    assert_eq!(
        consul.services(),
        ["api", "web-proxy"],
        "a repeat brings no right of its own"
    );
    // This is a new instance, which the first call was not about.
    a.register([service("api", "api")]);
    b.deregister("web").ok();
    b.deregister("api-proxy").ok();
    consul.has(["api"]);
}
