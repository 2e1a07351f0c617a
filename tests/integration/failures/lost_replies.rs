//! A removal whose outcome is unknown, and the client's retry.

use crate::support::*;

#[test]
fn a_call_that_reached_no_agent_does_not_make_the_retry_a_repeat() {
    for consul in [Consul::start(), Consul::with_acls()] {
        consul.register_in_catalog("k8s-sync", [service("synced", "web")]);
        let double = Double::to(&consul.net, consul.address);
        let shim = consul.shim_for(double.address, "");
        // With no list, a reset leaves open whether the agent had the ID.
        double.wait_for_a_list();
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

#[test]
fn a_link_that_a_partial_reply_has_left_goes_after_a_restart() {
    for consul in [Consul::start(), Consul::with_acls()] {
        let double = Double::to(&consul.net, consul.address);
        let mut shim = consul
            .shim_for(double.address, "--orphan-grace 1h")
            .identified();
        let caller = shim.token(ROOT);
        for (named, link) in [("web", "web-proxy"), ("web-proxy", "web")] {
            caller.register(pair("web").map(|side| side.and(ttl_check("1h", "passing"))));
            let links_removal = format!("/v1/agent/service/deregister/{link}");
            double.script(
                move |exchange| match exchange.request.target() == links_removal {
                    true => Reaction::Answer(Message::response(429, "too many")),
                    false => exchange.pass(),
                },
            );
            caller.deregister(named).ok().mentions("partial");
            shim.kill();
            assert_eq!(consul.services(), [link]);
            double.heal();
            shim.start();
            consul.comes_to_have([]);
        }
    }
}

#[test]
fn a_stall_during_the_look_does_not_tie_a_catalog_only_id_to_this_node() {
    let consul = Consul::start();
    consul.register_in_catalog("k8s-sync", [service("synced", "web")]);
    let double = Double::to(&consul.net, consul.address);
    let shim = consul.shim_for(double.address, "").identified();
    shim.register([service("resident", "db")]);
    double.wait_for_a_list();
    double.script(|exchange| {
        if exchange.is("GET", "/v1/agent/service") {
            std::thread::sleep(secs(1));
        }
        exchange.pass()
    });
    shim.deregister("synced");
    double.heal();
    shim.deregister("synced").ok();
    assert_eq!(consul.rows("k8s-sync"), NOTHING);
}

#[test]
fn a_removal_that_is_given_up_on_is_reset_so_that_it_cannot_arrive_late() {
    let consul = Consul::start();
    let double = Double::to(&consul.net, consul.address);
    let shim = consul
        .shim_for(double.address, "--write-timeout 1s")
        .identified();
    shim.register([&[service("api", "api")][..], &pair("web")].concat());
    double.script(|exchange| {
        match exchange.is("PUT", "/v1/agent/service/deregister/")
            && !exchange.request.target().ends_with("/web")
        {
            true => Reaction::Stall,
            false => exchange.pass(),
        }
    });
    shim.deregister("api");
    shim.deregister("web").ok();
    for id in ["api", "web-proxy"] {
        let ending = || double.ending_of_stalled(&format!("/deregister/{id} "));
        eventually("the shim gives up", || ending().is_some());
        assert_eq!(ending(), Some(std::io::ErrorKind::ConnectionReset), "{id}");
    }
}

#[test]
fn a_link_that_has_gone_and_is_registered_again_outlives_the_rest_of_the_repair() {
    let consul = Consul::start();
    let double = Double::to(&consul.net, consul.address);
    let mut shim = consul
        .shim_for(double.address, "--orphan-grace 1h")
        .identified();
    shim.register(pair("web"));
    double.script(|exchange| match exchange.is("GET", "/v1/catalog/") {
        true => Reaction::Answer(Message::response(500, "No cluster leader")),
        false => exchange.pass(),
    });
    shim.deregister("web").ok().did("linked, queued, partial");
    shim.kill();
    consul.register([proxy("web-proxy", "web", "web")]);
    double.heal();
    shim.start();
    shim.reaches("pending_removals", 0);
    assert_eq!(consul.services(), ["web-proxy"]);
}

#[test]
fn a_removal_is_reset_when_the_shim_is_killed_too() {
    let consul = Consul::start();
    let double = Double::to(&consul.net, consul.address);
    let mut shim = consul.shim_for(double.address, "").identified();
    shim.register(pair("web"));
    let removal = "/v1/agent/service/deregister/web-proxy";
    double.script(move |exchange| match exchange.is("PUT", removal) {
        true => Reaction::Stall,
        false => exchange.pass(),
    });
    shim.deregister("web").ok().mentions("partial");
    shim.kill();
    let ending = || double.ending_of_stalled(removal);
    eventually("the connection ends", || ending().is_some());
    assert_eq!(ending(), Some(std::io::ErrorKind::ConnectionReset));
}
