//! Agents whose `block_endpoints` covers something that the shim uses.

use crate::support::*;

fn blocking(endpoint: &str, more: Value) -> Consul {
    Consul::with(more.and(json!({ "http_config": { "block_endpoints": [endpoint] } })))
}

#[test]
fn without_the_internal_endpoints_a_good_token_is_good_and_the_reaper_works() {
    const AUTHORIZE: &str = "/v1/internal/acl/authorize";
    let consul = blocking("/v1/internal", Consul::acls());
    let shim = consul.shim("--reap-replaced-after 1s").identified();
    shim.logs(AUTHORIZE);
    assert_eq!(shim.health()["blocked_endpoints"], json!([AUTHORIZE]));
    assert!(shim.metric("blocked_endpoints") == 1.0 && !shim.log().contains("is dead"));
    let token = consul.token_for("api");
    shim.token(&token)
        .register([service("old", "api"), service("new", "api")]);
    consul.comes_to_have(["new"]);
    consul.register_in_catalog("k8s", [service("synced", "api-sync")]);
    shim.token(&token).deregister("synced").ok().did("catalog");

    shim.token(ROOT).get("/_shim/history").ok().says("synced");
    shim.token(&token).get("/_shim/history").is(403);
    shim.get("/_shim/status").is(403);
    run(&mut shim.command("doctor"))
        .exits(0)
        .says(&format!("block_endpoints covers {AUTHORIZE}"));
    run(shim_command()
        .args(["sweep", "--upstream", &consul.address.to_string()])
        .env("CONSUL_HTTP_TOKEN", ROOT))
    .exits(0);

    std::fs::write(shim.path("token"), "made-up").unwrap();
    shim.logs("the fallback token is dead");
}

#[test]
fn without_agent_self_it_is_ready_and_learns_its_node_from_a_check() {
    for more in [json!({}), Consul::acls()] {
        let consul = blocking("/v1/agent/self", more);
        let shim = consul.shim("").identified();
        let caller = shim.token(ROOT);
        shim.get("/_shim/ready").ok();
        assert_eq!(
            shim.health()["blocked_endpoints"],
            json!(["/v1/agent/self"])
        );
        shim.logs("block_endpoints covers /v1/agent/self");
        run(&mut shim.command("doctor"))
            .exits(0)
            .says("block_endpoints covers /v1/agent/self");
        caller.register(pair("web"));
        caller
            .deregister("web-proxy")
            .ok()
            .mentions("linked")
            .mentions("skipped=own-node-unknown");
        consul.has([]);

        caller.register([service("checked", "web").and(ttl_check("10m", "passing"))]);
        consul.plant_rows([service("leftover", "web")]);
        eventually("its own entries are repaired", || {
            caller.deregister("leftover").summary() == "catalog"
        });
        consul.has(["checked"]);
        run(&mut shim.command("doctor"))
            .exits(0)
            .says("is node server in dc1");
    }
}
