//! An agent deregister for an ID that lives on another member.

use crate::stage::Stage;
use crate::support::*;

on_every_version!(acls_on:
    a_live_nodes_instance_is_removed_only_with_route_to_owner,
    a_dead_nodes_instance_is_removed_from_the_catalog,
);

fn a_live_nodes_instance_is_removed_only_with_route_to_owner(stage: Stage) {
    let (worker, other) = (stage.join("worker", 2), stage.join("other", 3));
    worker.register(pair("web").into_iter().chain([service("replica", "web")]));
    other.register([service("replica", "web")]);
    let token = stage.token_for("web");
    let plain = stage.shim("");
    stage
        .leaves_to_consul(&plain.token(&token), "web")
        .did("skipped=live-node");
    plain.logs("even if it is another replica with the same ID");
    worker.has(["replica", "web", "web-proxy"]);

    let shim = stage.shim("--route-to-owner");
    shim.token(stage.reader_token())
        .deregister("web")
        .is(403)
        .says("Permission denied");
    shim.token("made-up").deregister("web").is(403);
    shim.token(&token)
        .deregister("replica")
        .did("skipped=ambiguous");
    shim.token(&token)
        .deregister("web")
        .ok()
        .mentions("routed")
        .mentions("linked");
    worker.has(["replica"]);
    other.has(["replica"]);
}

fn a_dead_nodes_instance_is_removed_from_the_catalog(stage: Stage) {
    let mut worker = stage.join("worker", 2);
    worker.register([pair("plain"), pair("routed"), pair("direct")].concat());
    stage.crash(&mut worker);
    stage.alone().deregister("plain");
    assert_eq!(stage.rows("worker").len(), 6);

    let (plain, routing) = (stage.shim(""), stage.shim("--route-to-owner"));
    plain
        .token(ROOT)
        .deregister("plain")
        .ok()
        .did("linked, catalog");
    plain
        .token(ROOT)
        .deregister_in_catalog("worker", "direct")
        .ok()
        .mentions("linked");
    routing
        .token(ROOT)
        .deregister("routed")
        .ok()
        .did("linked, catalog, queued");
    assert_eq!(stage.rows("worker"), NOTHING);

    // What was not recorded may be someone's replica.
    worker.start();
    worker.comes_to_have(["direct", "direct-proxy", "plain", "plain-proxy"]);
}

#[test]
fn a_removal_is_not_routed_to_another_agent_at_the_owners_address() {
    let consul = Consul::start();
    let (owner, stranger) = (consul.join("owner", 2), Consul::start());
    owner.register([service("web", "web")]);
    stranger.register([service("web", "web")]);
    let _misroute = Double::at((owner.address.ip(), HTTP_PORT + 1).into(), stranger.address);
    let shim = Shim::new(
        &consul.net,
        consul.address,
        &format!("--route-to-owner --agent-port {}", HTTP_PORT + 1),
    )
    .started();
    shim.deregister("web").did("skipped=wrong-agent");
    stranger.has(["web"]);
}

#[test]
fn a_catalog_deregister_is_repaired_in_its_bodys_datacenter() {
    let wan = json!({ "ports": { "serf_wan": 18302 } });
    let (here, there) = (
        Consul::with(wan.clone()),
        Consul::with(wan.and(json!({ "datacenter": "dc2", "primary_datacenter": "dc2" }))),
    );
    here.put(
        &format!("/v1/agent/join/{}:18302?wan=1", there.address.ip()),
        "",
    )
    .ok();
    eventually("the datacenters are joined", || {
        here.try_get("/v1/catalog/nodes?dc=dc2").is_some()
    });
    [&here, &there]
        .iter()
        .for_each(|it| it.register_in_catalog("k8s-sync", pair("web")));

    let body = json!({ "Datacenter": "dc2", "Node": "k8s-sync", "ServiceID": "web" });
    here.shim("")
        .put("/v1/catalog/deregister?dc=dc1", body)
        .ok()
        .mentions("linked");
    assert_eq!(
        (here.rows("k8s-sync").len(), there.rows("k8s-sync").len()),
        (2, 0)
    );
}

#[test]
fn removing_only_a_live_nodes_row_does_not_make_the_deregister_a_repeat() {
    let consul = Consul::start();
    let worker = consul.join("worker", 2);
    let (plain, routing) = (consul.shim(""), consul.shim("--route-to-owner"));
    worker.register([service("api", "api"), service("web", "web")]);
    plain.deregister_in_catalog("worker", "api").ok();
    plain.deregister("api").did("skipped=live-node");
    routing.deregister_in_catalog("worker", "web").ok();
    routing.deregister("web").ok().mentions("routed");
    assert_eq!(worker.services(), ["api"]);
    routing.deregister("web").ok().did("already-removed");
}

#[test]
fn an_id_that_was_registered_again_is_removed_again_when_its_dead_worker_returns() {
    let consul = Consul::start();
    let mut worker = consul.join("worker", 2);
    let shim = consul.shim("--route-to-owner");
    worker.register([service("web", "web")]);
    shim.deregister("web").ok().mentions("routed");
    worker.register([service("web", "web")]);
    consul.crash(&mut worker);
    shim.deregister("web").ok().did("catalog, queued");
    worker.start();
    worker.comes_to_have([]);
}

#[test]
fn a_routed_removal_takes_any_number_of_proxies() {
    let consul = Consul::start();
    let worker = consul.join("worker", 2);
    worker.register(
        [service("web", "web")]
            .into_iter()
            .chain(["a", "b", "c"].map(|id| proxy(id, "web", "web"))),
    );
    consul
        .shim("--route-to-owner")
        .deregister("web")
        .ok()
        .did("linked, routed");
    worker.has([]);
}

#[test]
fn an_id_that_has_moved_to_another_agentless_node_is_removed_again() {
    for consul in [Consul::start(), Consul::with_acls()] {
        let shim = consul.shim("");
        for node in ["k8s-a", "k8s-b"] {
            consul.register_in_catalog(node, [service("synced", "web")]);
            shim.token(ROOT).deregister("synced").ok().did("catalog");
            assert_eq!(consul.rows(node), NOTHING);
        }
        shim.token(ROOT)
            .deregister("synced")
            .ok()
            .did("already-removed");
    }
}

#[test]
fn a_replica_that_was_there_all_along_is_not_taken_for_an_id_that_has_moved() {
    let consul = Consul::start();
    let shim = consul.shim("");
    consul.register_in_catalog("k8s-b", [service("web", "web")]);
    consul.register_in_catalog("k8s-a", pair("web"));
    shim.deregister("web-proxy").ok().mentions("linked");
    shim.deregister("web").did("skipped=ambiguous");
    assert_eq!(consul.rows("k8s-a"), NOTHING);
    assert_eq!(consul.rows("k8s-b"), ["web"]);
}
