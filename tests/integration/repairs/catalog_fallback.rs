//! An agent deregister for an ID that only the catalog has.

use crate::stage::Stage;
use crate::support::*;

on_every_version!(acls_off, acls_on:
    an_id_on_one_agentless_node_is_removed_there,
    an_id_only_in_the_own_nodes_catalog_rows_is_removed_there,
    a_repeat_succeeds_and_never_reaches_another_node,
    an_id_that_is_ambiguous_unknown_or_consuls_own_is_left_to_consul,
    a_catalog_deregister_fans_out_on_an_agentless_node,
    a_checks_row_is_cleared_on_the_own_node,
);

fn an_id_on_one_agentless_node_is_removed_there(stage: Stage) {
    stage.register_in_catalog(
        "k8s-sync",
        pair("web").into_iter().chain([service("api", "api")]),
    );
    stage.alone().deregister("web");
    assert_eq!(stage.rows("k8s-sync"), ["api", "web", "web-proxy"]);

    let shim = stage.shim("");
    let reply = shim
        .token(ROOT)
        .deregister("web")
        .ok()
        .did("linked, catalog");
    assert_eq!(reply.text(), "");
    assert_eq!(stage.rows("k8s-sync"), ["api"]);
    shim.token(ROOT).deregister("api").ok().did("catalog");
    assert_eq!(stage.nodes(), ["k8s-sync", "server"]);
    shim.logs(r#"outcome="repaired" node="k8s-sync" id="web" actions="linked,catalog""#);
}

fn an_id_only_in_the_own_nodes_catalog_rows_is_removed_there(stage: Stage) {
    let shim = stage.shim("");
    stage.register_in_catalog("k8s-sync", [service("web", "web")]);
    stage.plant_rows(pair("web"));
    stage.alone().deregister("web");
    assert_eq!(stage.rows("server"), ["web", "web-proxy"]);

    shim.token(ROOT)
        .deregister("web")
        .ok()
        .did("linked, catalog");
    stage.has([]);
    assert_eq!(stage.rows("k8s-sync"), ["web"]);
}

fn a_repeat_succeeds_and_never_reaches_another_node(stage: Stage) {
    let mut shim = stage.shim("");
    shim.token(ROOT).register([service("replica", "web")]);
    stage.register_in_catalog("k8s-sync", [service("replica", "web")]);
    shim.token(ROOT).deregister("replica").ok().did("");
    shim.token(ROOT)
        .deregister("replica")
        .ok()
        .did("already-removed");
    for stranger in [shim.token("made-up"), shim.anonymous()] {
        let reply = stranger.deregister("replica");
        let is_told = reply.status() == 200 && reply.summary() == "already-removed";
        assert_eq!(is_told, !stage.has_acls(), "{reply:?}");
    }
    shim.stop();
    shim.start();
    shim.token(ROOT)
        .deregister("replica")
        .ok()
        .did("already-removed");
    assert_eq!(stage.rows("k8s-sync"), ["replica"]);

    // It is a repeat only while the instance is absent.
    stage.register([service("replica", "web")]);
    shim.token(ROOT).deregister("replica").ok().did("");
    stage.has([]);
}

fn an_id_that_is_ambiguous_unknown_or_consuls_own_is_left_to_consul(stage: Stage) {
    stage.register_in_catalog("one", [service("shared", "web"), service("lower", "web")]);
    stage.register_in_catalog("two", [service("shared", "web")]);
    let shim = stage.shim("");
    let caller = shim.token(ROOT);
    stage
        .leaves_to_consul(&caller, "shared")
        .did("skipped=ambiguous");
    stage
        .leaves_to_consul(&caller, "nowhere")
        .did("skipped=not-found");
    stage
        .leaves_to_consul(&caller, "LOWER")
        .did("skipped=not-found");
    stage.leaves_to_consul(&caller, "").did("");
    stage
        .leaves_to_consul(&caller, "consul")
        .did("skipped=reserved");
    caller
        .put("/v1/agent/check/deregister/serfHealth", "")
        .did("skipped=reserved");

    assert_eq!(
        [stage.rows("one"), stage.rows("two")].concat(),
        ["lower", "shared", "shared"]
    );
    assert_eq!(
        stage.get("/v1/catalog/service/consul").json()[0]["Node"],
        "server"
    );
    assert_eq!(stage.check_rows("server"), ["serfHealth"]);
}

fn a_catalog_deregister_fans_out_on_an_agentless_node(stage: Stage) {
    stage.register_in_catalog("ecs", [pair("a"), pair("b")].concat());
    stage.alone().deregister_in_catalog("ecs", "a").ok();
    assert_eq!(stage.rows("ecs"), ["a-proxy", "b", "b-proxy"]);

    let shim = stage.shim("");
    let caller = shim.token(ROOT);
    caller
        .deregister_in_catalog("ecs", "b")
        .ok()
        .says("true")
        .mentions("linked");
    assert_eq!(stage.rows("ecs"), ["a-proxy"]);
    caller
        .deregister_in_catalog("ecs", "b-proxy")
        .ok()
        .says("true")
        .did("already-removed");

    // A live agent restores the row, so its links must stay.
    stage.register(pair("c"));
    caller
        .deregister_in_catalog("server", "c")
        .ok()
        .did("skipped=live-node");
    assert!(stage.rows("server").contains(&"c-proxy".into()));
    caller
        .put("/v1/catalog/deregister", json!({ "Node": "ecs" }))
        .ok()
        .did("");
    assert_eq!(stage.nodes(), ["server"]);
}

fn a_checks_row_is_cleared_on_the_own_node(stage: Stage) {
    let shim = stage.shim("");
    let check = json!({ "Node": "server", "SkipNodeUpdate": true, "Check": { "CheckID": "disk", "Name": "disk" } });
    stage.outlast_early_syncs();
    stage.put("/v1/catalog/register", check).ok();
    stage.alone().put("/v1/agent/check/deregister/disk", "");
    assert_eq!(stage.check_rows("server"), ["disk", "serfHealth"]);
    shim.token(ROOT)
        .put("/v1/agent/check/deregister/disk", "")
        .ok()
        .did("catalog");
    assert_eq!(stage.check_rows("server"), ["serfHealth"]);
}

#[test]
fn a_repeat_reaches_no_other_node_if_the_instance_went_while_the_shim_was_down() {
    let consul = Consul::start();
    let mut shim = consul.shim("");
    shim.register([service("replica", "web")]);
    consul.register_in_catalog("k8s-sync", [service("replica", "web")]);
    shim.saves("replica");
    shim.kill();
    consul.deregister("replica").ok();
    shim.start();
    shim.deregister("replica").did("skipped=was-here");
    shim.reaches("ledger_entries", 0);
    shim.deregister("replica").did("skipped=was-here");
    assert_eq!(consul.rows("k8s-sync"), ["replica"]);
}

#[test]
fn consuls_refusal_of_the_catalog_removal_is_the_answer() {
    let consul = Consul::with_acls();
    consul.register_in_catalog("k8s-sync", [service("web", "web")]);
    let shim = consul.shim("");
    shim.token(consul.reader_token())
        .deregister("web")
        .is(403)
        .says("Permission denied");
    assert_eq!(consul.rows("k8s-sync"), ["web"]);
    shim.token(consul.token_for("web"))
        .deregister("web")
        .ok()
        .did("catalog");
    assert_eq!(consul.rows("k8s-sync"), NOTHING);
}

#[test]
fn without_a_fallback_token_lookups_use_the_callers() {
    let consul = Consul::with_acls();
    consul.register_in_catalog("k8s-sync", [service("web", "web")]);
    let shim = Shim::new(&consul.net, consul.address, "").started();
    shim.token(consul.token_for("web"))
        .deregister("web")
        .did("skipped=partial-view");
    shim.token(ROOT).deregister("web").ok().did("catalog");
    assert_eq!(consul.rows("k8s-sync"), NOTHING);
}

#[test]
fn it_works_where_the_undocumented_search_is_blocked() {
    let consul =
        Consul::with(json!({ "http_config": { "block_endpoints": ["/v1/internal/ui/nodes"] } }));
    consul.register_in_catalog("k8s-sync", pair("web"));
    consul
        .shim("")
        .deregister("web")
        .ok()
        .did("linked, catalog");
    assert_eq!(consul.rows("k8s-sync"), NOTHING);
}

#[test]
fn the_number_of_calls_does_not_grow_with_the_catalog() {
    let consul = Consul::start();
    let double = Double::to(&consul.net, consul.address);
    let shim = consul.shim_for(double.address, "");
    let calls_among = |count: usize| {
        (0..count).for_each(|n| {
            consul.register_in_catalog(
                &format!("node-{n}"),
                [service(&format!("{count}-{n}"), &format!("s{n}"))],
            )
        });
        double.forget();
        shim.deregister(&format!("{count}-0")).ok().did("catalog");
        let in_the_background = [
            "/v1/agent/services ",
            "/v1/agent/checks ",
            "/v1/agent/self",
            "/v1/health/state/",
            "/server?consistent= ",
        ];
        double.seen("/v1/").len()
            - in_the_background
                .iter()
                .map(|call| double.seen(call).len())
                .sum::<usize>()
    };
    assert_eq!(calls_among(1), calls_among(100));
}
