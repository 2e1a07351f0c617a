//! Two catalog syncers in one datacenter.

use crate::support::*;

/// One round of consul-k8s's catalog sync: it registers its own instance, and
/// deletes every other one of that service. Returns the deletions' statuses.
fn sync(api: &Api, node: &str, id: &str) -> Vec<u16> {
    api.register_in_catalog(node, [service(id, "web").and(json!({ "Tags": ["k8s"] }))]);
    let found = api.get("/v1/catalog/service/web?tag=k8s").ok().json();
    let foreign = found
        .as_array()
        .unwrap()
        .iter()
        .filter(|it| it["ServiceID"] != id);
    foreign
        .map(|it| {
            api.deregister_in_catalog(
                it["Node"].as_str().unwrap(),
                it["ServiceID"].as_str().unwrap(),
            )
            .status()
        })
        .collect()
}

fn instances(consul: &Consul) -> usize {
    consul
        .get("/v1/catalog/service/web")
        .json()
        .as_array()
        .unwrap()
        .len()
}

#[test]
fn both_sets_stay_with_different_or_equal_node_names() {
    let consul = Consul::with_acls();
    let mut shim = consul.shim("--protect-owners");
    let token = || {
        consul.issue(consul.policy(
            r#"node_prefix "" { policy = "write" } service_prefix "" { policy = "write" }"#,
        ))
    };
    let by_token = [shim.token(token()), shim.token(token())];
    let by_address = [11, 12].map(|host| shim.token(ROOT).from(consul.net.host(host)));
    for ([east, west], west_node) in [(by_token, "k8s-west"), (by_address, "k8s-sync")] {
        sync(&consul, "k8s-sync", "east");
        sync(&consul, west_node, "west");
        assert_eq!(instances(&consul), 1, "alone, each erases the other");

        sync(&east, "k8s-sync", "east");
        for _ in 0..10 {
            assert_eq!(sync(&west, west_node, "west"), [409]);
            assert_eq!(sync(&east, "k8s-sync", "east"), [409]);
        }
        shim.stop();
        shim.start();
        west.deregister_in_catalog("K8S-SYNC", "EAST")
            .is(409)
            .says("--protect-owners")
            .did("skipped=owner-protected");
        west.put("/v1/catalog/deregister", json!({ "Node": "k8s-sync" }))
            .is(409);
        west.deregister("east").is(409);
        assert_eq!(instances(&consul), 2);

        east.deregister_in_catalog("k8s-sync", "east").ok();
        west.put("/v1/catalog/deregister", json!({ "Node": west_node }))
            .ok();
        assert_eq!(instances(&consul), 0);
    }
}

#[test]
fn a_replacement_cleans_up_after_the_lease() {
    let consul = Consul::start();
    let shim = consul.shim("--protect-owners --owner-lease 4s");
    sync(&shim.token("old"), "k8s-sync", "old");
    assert_eq!(sync(&shim.token("new"), "k8s-sync", "new"), [409]);
    eventually("the lease ends", || {
        sync(&shim.token("new"), "k8s-sync", "new") == [200]
    });
    assert_eq!(consul.rows("k8s-sync"), ["new"]);
}

#[test]
fn fan_out_does_not_take_another_owners_link() {
    let consul = Consul::start();
    let shim = consul.shim("--protect-owners");
    let [destination, its_proxy] = pair("web");
    shim.token("east")
        .register_in_catalog("k8s-sync", [destination]);
    shim.token("west")
        .register_in_catalog("k8s-sync", [its_proxy]);
    shim.token("east")
        .deregister_in_catalog("k8s-sync", "web")
        .ok()
        .did("skipped=owner-protected");
    assert_eq!(consul.rows("k8s-sync"), ["web-proxy"]);
}
