//! Another node is searched only for an ID with no tie to this one.

use crate::stage::Stage;
use crate::support::*;

on_every_version!(acls_off, acls_on:
    an_id_that_went_some_other_way_is_still_about_this_node,
    a_name_is_not_taken_for_an_id,
);

fn an_id_that_went_some_other_way_is_still_about_this_node(stage: Stage) {
    let worker = stage.join("worker", 2);
    worker.register(["app", "early"].map(|id| service(id, "app").and(ttl_check("1h", "passing"))));
    stage.register([service("early", "app")]);
    let shim = stage.shim("--route-to-owner");
    shim.token(ROOT).register([service("app", "app")]);
    for id in ["app", "early"] {
        // As the agent's reaper does, with no call through the shim.
        stage.deregister(id).ok();
        let reply = stage.leaves_to_consul(&shim.token(ROOT), id);
        worker.has(["app", "early"]);
        reply.did("skipped=was-here");
    }
}

fn a_name_is_not_taken_for_an_id(stage: Stage) {
    let shim = stage.shim("");
    stage.register([service("redis-1", "redis")]);
    stage.register_in_catalog("external", [service("redis", "redis")]);
    let reply = stage.leaves_to_consul(&shim.token(ROOT), "redis");
    assert_eq!(stage.rows("external"), ["redis"]);
    stage.has(["redis-1"]);
    reply.did("skipped=name-not-id");
    shim.logs("redis-1");
}

#[test]
fn a_replica_on_a_paused_node_outlives_a_wipe_of_this_agent() {
    let consul = Consul::start();
    let (mut here, other) = (consul.join("here", 2), consul.join("other", 3));
    let shims = ["", "--route-to-owner"].map(|flags| consul.shim_for(here.address, flags));
    shims
        .iter()
        .for_each(|shim| shim.register([service("app-8080", "app")]));
    other.register([service("app-8080", "app")]);
    consul.crash(&mut here);
    here.wipe();
    here.start();
    here.comes_to_have([]);
    shims
        .iter()
        .for_each(|shim| shim.reaches("ledger_entries", 0));

    let routed = shims[1].deregister("app-8080");
    other.has(["app-8080"]);
    routed.did("skipped=was-here");
    other.signal(Signal::STOP);
    eventually("it is marked failed", || {
        consul.health_of("other").as_deref() == Some("critical")
    });
    shims[0].deregister("app-8080").did("skipped=was-here");
    assert_eq!(consul.rows("other"), ["app-8080"]);
}

#[test]
fn a_repeat_after_kill_9_reaches_no_other_node() {
    let consul = Consul::start();
    let ids = ["a", "b", "c", "d"];
    consul.register_in_catalog("external", ids.map(|id| service(id, "web")));
    consul.register([service("a", "web")]);
    let mut shim = consul.shim("");
    for id in ids {
        // All but the first are too new for the watcher to have seen them.
        consul.register([service(id, "web")]);
        shim.deregister(id).ok();
        shim.crash_and_restart();
        let repeat = shim.deregister(id).ok();
        assert_eq!(consul.rows("external"), ids);
        repeat.did("already-removed");
    }
}

#[test]
fn a_200_that_shows_the_agent_had_the_id_is_a_tie() {
    let consul = Consul::with_acls();
    consul.register_in_catalog("external", [service("web", "web")]);
    let double = Double::to(&consul.net, consul.address);
    let shim = consul.shim_for(double.address, "");
    double.script(|it| {
        if it.is("PUT", "/v1/agent/service/deregister/web") {
            it.agent.token(ROOT).register([service("web", "web")]);
        }
        it.pass()
    });
    shim.token(ROOT).deregister("web").ok();
    double.heal();
    shim.token(ROOT).deregister("web").ok();
    assert_eq!(consul.rows("external"), ["web"]);
}

#[test]
fn an_agent_that_is_back_under_another_name_has_its_old_nodes_entries_cleared() {
    let consul = Consul::start();
    let mut old = consul.join("old", 2);
    let mut shim = consul.shim_for(old.address, "");
    shim.register(pair("web"));
    consul.register_in_catalog("external", [service("web", "web")]);
    shim.stop();
    consul.crash(&mut old);
    let _new = consul.join("new", 2);
    shim.start();
    shim.deregister("web").ok().did("linked, catalog");
    shim.deregister("web").ok().did("already-removed");
    assert_eq!(
        [consul.rows("old"), consul.rows("external")].concat(),
        ["web"]
    );
}

#[test]
fn a_removal_of_unknown_outcome_gets_no_200_while_the_catalog_cannot_be_read() {
    let consul = Consul::with_acls();
    let double = Double::to(&consul.net, consul.address);
    let shim = Shim::new(&consul.net, double.address, "").started();
    let caller = shim.token(consul.token_for("web"));
    caller.register([service("web", "web")]);
    double.script(|_| Reaction::Reset);
    caller.deregister("web").is(502);
    double.heal();

    // A reload would make the agent say the same.
    consul.deregister("web").ok();
    let reply = caller
        .deregister("web")
        .mentions("skipped=own-node-unknown");
    assert_ne!(reply.status(), 200);
}
