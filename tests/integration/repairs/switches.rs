//! `--catalog-fallback` and `--spare-healthy`.

use crate::support::*;

#[test]
fn catalog_fallback_sets_how_far_an_unknown_id_is_looked_for() {
    let consul = Consul::start();
    let (own_node, off) = (
        consul.shim("--catalog-fallback own-node"),
        consul.shim("--catalog-fallback off"),
    );
    consul.register_in_catalog("k8s-sync", [service("far", "web")]);
    consul.plant_rows([service("near", "web")]);
    for id in ["far", "near"] {
        off.deregister(id).did("skipped=catalog-fallback");
    }
    own_node.deregister("far").did("skipped=catalog-fallback");
    assert_eq!(
        [consul.rows("k8s-sync"), consul.rows("server")].concat(),
        ["far", "near"]
    );
    own_node.deregister("near").ok().did("catalog");

    off.register(pair("web"));
    off.deregister("web").ok().did("linked");
    off.deregister("web-proxy").ok().did("already-removed");
    consul.has([]);
}

#[test]
fn with_spare_healthy_a_sidecar_can_be_swapped_and_the_watcher_judges_later() {
    let consul = Consul::with_acls();
    let shim = consul.shim("--spare-healthy --orphan-grace 4s");
    let caller = shim.token(consul.token_for(""));
    let pod = |id: &str| with_sidecar(id, id).and(ttl_check("1h", "passing"));
    caller.register([
        pod("swapped"),
        pod("dying"),
        with_sidecar("unchecked", "unchecked"),
    ]);
    for id in ["swapped", "dying"] {
        caller
            .deregister(&format!("{id}-sidecar-proxy"))
            .ok()
            .did("skipped=healthy");
    }
    consul.put("/v1/agent/check/fail/service:dying", "").ok();
    caller.register([proxy("new", "swapped", "swapped")]);
    caller
        .deregister("unchecked-sidecar-proxy")
        .ok()
        .mentions("linked");
    consul.comes_to_have(["new", "swapped"]);
    caller.deregister("swapped").ok().mentions("linked");
    consul.has([]);
}

#[test]
fn with_spare_healthy_the_fallback_leaves_a_healthy_instance_on_any_other_node() {
    let consul = Consul::start();
    let (live, mut dead) = (consul.join("live", 2), consul.join("dead", 3));
    for agent in [&live, &dead] {
        let body = |status: &str| {
            service(&format!("{}-{status}", agent.name), "web").and(ttl_check("1h", status))
        };
        agent.register(["passing", "critical"].map(body));
    }
    consul.crash(&mut dead);
    let shim = consul.shim("--spare-healthy --route-to-owner");
    for node in ["live", "dead"] {
        shim.deregister(&format!("{node}-passing"))
            .did("skipped=healthy");
        shim.deregister(&format!("{node}-critical")).ok();
        assert_eq!(consul.rows(node), [format!("{node}-passing")]);
    }
}
