//! Deregisters that reach only the catalog, or only one copy of an instance.

use crate::stage::Stage;
use crate::support::*;

on_every_version!(acls_off, acls_on: route_copies_removes_every_copy_and_no_replica);

#[test]
fn route_catalog_removes_a_live_nodes_instance_at_its_agent() {
    let consul = Consul::with_acls();
    let worker = consul.join("worker", 2);
    worker.register(pair("web").into_iter().chain([service("api", "api")]));
    let (token, plain) = (consul.token_for("web"), consul.shim(""));
    plain
        .token(ROOT)
        .deregister_in_catalog("worker", "api")
        .ok()
        .says("true")
        .did("skipped=live-node");
    plain.logs("--route-catalog");
    assert_eq!(worker.services(), ["api", "web", "web-proxy"]);

    let shim = consul.shim("--route-catalog");
    shim.token(consul.token_for("api"))
        .deregister_in_catalog("worker", "web")
        .is(403);
    // This token may remove the entry, and has no right to the instance at its agent.
    let of_nodes = consul.issue(consul.policy(r#"node_prefix "" { policy = "write" }"#));
    shim.token(of_nodes)
        .deregister_in_catalog("worker", "web")
        .ok()
        .says("true")
        .did("skipped=live-node");
    assert_eq!(worker.services(), ["api", "web", "web-proxy"]);

    shim.token(&token)
        .deregister_in_catalog("worker", "web")
        .ok()
        .says("true")
        .mentions("routed")
        .mentions("linked");
    shim.token(&token)
        .deregister_in_catalog("worker", "web")
        .ok()
        .did("already-removed");
    assert_eq!(worker.services(), ["api"]);

    shim.token(&token).register([service("own", "web")]);
    consul.revoke(&token);
    shim.token(&token)
        .deregister_in_catalog("server", "own")
        .ok()
        .mentions("fallback-token");
    consul.has([]);
}

fn at(address: &str, id: &str) -> Value {
    service(id, "web").and(json!({ "Address": address }))
}

fn route_copies_removes_every_copy_and_no_replica(stage: Stage) {
    let workers = [stage.join("worker-1", 2), stage.join("worker-2", 3)];
    for (number, agent) in [&stage.server, &workers[0], &workers[1]]
        .into_iter()
        .enumerate()
    {
        agent.register([
            at("192.0.2.1", "copied"),
            at("192.0.2.1", "left"),
            proxy("proxy", "copied", "web"),
        ]);
        agent.register([
            at("", "bare"),
            at("127.0.0.1", "v4"),
            at("::1", "v6"),
            at("localhost", "named"),
        ]);
        agent.register([at(&format!("192.0.2.{number}"), "replica")]);
        agent.register([at("192.0.2.1", "port").and(json!({ "Port": 80 + number }))]);
    }
    workers
        .iter()
        .for_each(|it| it.register([at("192.0.2.1", "elsewhere")]));
    let token = if stage.has_acls() {
        stage.token_for("web").secret
    } else {
        "unread".to_owned()
    };
    let shim = stage.shim("--route-copies");
    stage.shim("").token(&token).deregister("left").ok().did("");
    if stage.has_acls() {
        for (id, stranger) in [
            ("copied", stage.token_for("api").secret),
            ("elsewhere", "made-up".to_owned()),
        ] {
            shim.token(stranger).deregister(id).is(403);
        }
        shim.token(stage.reader_token())
            .deregister("elsewhere")
            .is(403);
    }
    for id in ["bare", "v4", "v6", "named", "replica", "port"] {
        shim.token(&token).deregister(id).ok().did("");
    }
    shim.token(&token)
        .deregister("copied")
        .ok()
        .mentions("routed")
        .mentions("linked");
    shim.token(&token)
        .deregister("elsewhere")
        .ok()
        .mentions("routed");
    stage.has([]);
    workers
        .iter()
        .for_each(|it| it.has(["bare", "left", "named", "port", "replica", "v4", "v6"]));
}

#[test]
fn a_copy_on_a_dead_node_goes_again_when_its_agent_returns() {
    let consul = Consul::start();
    let mut worker = consul.join("worker", 2);
    [&consul.server, &worker]
        .iter()
        .for_each(|it| it.register([at("192.0.2.1", "web")]));
    consul.crash(&mut worker);
    let shim = consul.shim("--route-copies");
    shim.deregister("web").ok().did("catalog, queued");
    worker.start();
    worker.comes_to_have([]);
}

#[test]
fn a_copy_that_cannot_be_reached_is_reported_and_not_queued() {
    let consul = Consul::start();
    let mut worker = consul.join("worker", 2);
    [&consul.server, &worker]
        .iter()
        .for_each(|it| it.register([at("192.0.2.1", "web")]));
    worker.listen_on(consul.net.host(50));
    let shim = consul.shim("--route-copies");
    shim.deregister("web")
        .ok()
        .did("partial, skipped=copy-left");
    shim.logs(r#"copies_left_on=["worker"] error="cannot connect"#);
    assert_eq!(shim.metric("pending_removals"), 0.0);
    worker.listen_on(consul.net.host(2));
    shim.deregister("web").ok().mentions("routed");
    worker.has([]);
}
