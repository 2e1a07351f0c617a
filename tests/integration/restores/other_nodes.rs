//! An ID that this agent lacks, and an agentless node has.

use crate::support::*;

fn with_check(entry: Value, status: &str) -> Value {
    let id = entry["Service"]["ID"].clone();
    entry.and(json!({ "Check": { "CheckID": format!("ready-{}", id.as_str().unwrap()), "Name": "ready", "ServiceID": id, "Status": status } }))
}

fn an_entry_that_only_shares_an_id_is_back_when_that_is_registered_here(
    stage: crate::stage::Stage,
) {
    let shim = stage.shim("");
    let database = service("postgres", "billing-db")
        .and(json!({ "Tags": ["primary"], "Meta": { "owner": "billing" } }));
    stage
        .put(
            "/v1/catalog/register",
            with_check(catalog_entry("rds", database), "passing"),
        )
        .ok();
    let as_listed = || {
        let mut found = stage.get("/v1/health/service/billing-db").ok().json();
        for part in ["/0/Service", "/0/Checks/0"] {
            let part = found.pointer_mut(part).unwrap().as_object_mut().unwrap();
            part.retain(|field, _| !field.ends_with("Index"));
        }
        found
    };
    let before = as_listed();

    shim.token(ROOT).deregister("postgres").ok().did("catalog");
    assert_eq!(stage.rows("rds"), NOTHING);
    let reply = shim
        .token(ROOT)
        .put(
            "/v1/agent/service/register",
            service("postgres", "postgres"),
        )
        .ok();

    // With ACLs on, the register's caller may have no right to know of it.
    assert_eq!(reply.header("X-Consul-Shim").is_some(), !stage.has_acls());
    assert_eq!(as_listed(), before);
    stage.has(["postgres"]);
}

on_every_version!(acls_off, acls_on: an_entry_that_only_shares_an_id_is_back_when_that_is_registered_here);

#[test]
fn a_replica_does_not_speak_for_the_others() {
    let consul = Consul::start();
    let shim = consul.shim("");
    for (id, status) in [
        ("api-2", "passing"),
        ("api-3", "passing"),
        ("api-4", "critical"),
    ] {
        consul
            .put(
                "/v1/catalog/register",
                with_check(catalog_entry("vm", service(id, "api")), status),
            )
            .ok();
    }
    shim.register([service("api-1", "api")]);

    shim.deregister("api-2").did("skipped=healthy");
    shim.deregister("api-1").ok();
    shim.deregister("api-3").did("skipped=healthy");
    shim.deregister("api-4").ok().did("catalog");

    assert_eq!(consul.rows("vm"), ["api-2", "api-3"]);
}
