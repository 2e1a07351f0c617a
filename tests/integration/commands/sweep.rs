//! `consul-shim sweep`.

use std::process::Command;

use crate::support::*;

pub fn operator(consul: &Consul, line: &str) -> Command {
    let mut command = shim_command();
    command
        .args(line.split(' '))
        .args(["--upstream", &consul.address.to_string()])
        .env("CONSUL_HTTP_TOKEN", ROOT);
    command
}

/// Each instance of a JSON report as `node/id` and one more field.
pub fn listed(output: &Output, field: &str) -> Vec<String> {
    let report = output.json();
    let line = |it: &Value| format!("{}/{} {}", it["node"], it["id"], it[field]).replace('"', "");
    report["instances"]
        .as_array()
        .unwrap()
        .iter()
        .map(line)
        .collect()
}

#[test]
fn it_lists_what_is_stale_and_with_apply_removes_it_for_good() {
    let consul = Consul::with_acls();
    let (live, mut dead) = (consul.join("live", 2), consul.join("dead", 3));
    run(&mut operator(&consul, "sweep --check"))
        .exits(0)
        .says("Nothing to remove");
    dead.register([service("task", "web")
        .and(ttl_check("1h", "passing"))
        .and(json!({ "Tags": ["blue"] }))]);
    live.register(pair("whole").into_iter().chain([
        proxy("orphan", "absent", "web"),
        proxy("healthy-orphan", "absent", "web").and(ttl_check("1h", "passing")),
        proxy("by-name", "", "web"),
        service("sick", "web").and(expired_check()),
    ]));
    consul.register_in_catalog(
        "k8s-sync",
        [service("synced", "web"), proxy("orphan", "absent", "web")],
    );
    let check = json!({ "Check": { "Name": "probe", "ServiceID": "sick", "Status": "critical" } });
    consul
        .put(
            "/v1/catalog/register",
            catalog_entry("k8s-sync", service("sick", "web")).and(check),
        )
        .ok();
    consul.crash(&mut dead);
    consul.plant_rows([service("ghost", "db")]);

    let sweep = |flags: &str| {
        listed(
            &run(&mut operator(&consul, &format!("sweep --json{flags}"))).exits(0),
            "reason",
        )
    };
    let stale = [
        "dead/task dead-node",
        "k8s-sync/orphan orphaned-proxy",
        "live/orphan orphaned-proxy",
        "server/ghost not-on-agent",
    ];
    assert_eq!(sweep(""), stale);
    assert_eq!(
        sweep(" --critical --node live"),
        [stale[2], "live/sick critical"]
    );
    assert_eq!(sweep(" --tag blue"), [stale[0]]);
    assert_eq!(sweep(" --service db"), [stale[3]]);
    assert_eq!(sweep(" --node-meta external-source=kubernetes"), [stale[1]]);
    run(&mut operator(&consul, "sweep --check"))
        .exits(2)
        .says("add --apply")
        .says("a dead agent restores its services");
    assert_eq!(consul.rows("dead"), ["task"]);

    let applied = run(&mut operator(&consul, "sweep --critical --apply --json")).exits(0);
    assert_eq!(applied.json()["summary"]["removed"], 5);
    live.has(["by-name", "healthy-orphan", "whole", "whole-proxy"]);
    consul.has([]);
    assert_eq!(
        [consul.rows("dead"), consul.rows("k8s-sync")].concat(),
        ["sick", "synced"]
    );
    run(&mut operator(&consul, "sweep --critical --check")).exits(0);
}

#[test]
fn what_looks_like_a_partition_needs_force() {
    let consul = Consul::start();
    for mut worker in [consul.join("a", 2), consul.join("b", 3)] {
        worker.register([service("task", "web")]);
        consul.crash(&mut worker);
    }
    run(&mut operator(&consul, "sweep --apply"))
        .exits(1)
        .says("2 of 3 members look dead")
        .says("--force");
    assert_eq!(consul.rows("a"), ["task"]);
    run(&mut operator(&consul, "sweep --apply --force"))
        .exits(0)
        .says("2 removed");
    assert_eq!(consul.rows("a"), NOTHING);
}

#[test]
fn a_destination_that_acls_hide_is_not_taken_for_absent() {
    let consul = Consul::with_acls();
    consul.register_in_catalog("k8s-sync", pair("web"));
    let token =
        consul.issue(consul.policy(
            r#"node_prefix "" { policy = "read" } service "web-proxy" { policy = "write" }"#,
        ));
    std::fs::write(consul.path("token"), token.secret + "\n").unwrap();
    let sweep =
        run(operator(&consul, "sweep --apply").env("CONSUL_HTTP_TOKEN_FILE", consul.path("token")));
    sweep
        .exits(0)
        .says("Nothing to remove")
        .says("ACLs may have hidden part of the catalog");
    run(operator(&consul, "sweep").env("CONSUL_HTTP_TOKEN", "made-up"))
        .exits(1)
        .says("CONSUL_HTTP_TOKEN");
    run(operator(&consul, "sweep --check").env_remove("CONSUL_HTTP_TOKEN"))
        .exits(1)
        .says("hide every node");
    let rules = include_str!("../../../config/fallback-policy.hcl").to_owned()
        + r#"service "web" { policy = "deny" }"#;
    let denied = consul.issue(consul.policy(&rules));
    run(operator(&consul, "sweep --apply").env("CONSUL_HTTP_TOKEN", denied.secret))
        .exits(0)
        .says("Nothing to remove");
    assert_eq!(consul.rows("k8s-sync"), ["web", "web-proxy"]);
}

#[test]
fn maintenance_mode_is_not_taken_for_a_critical_check() {
    let consul = Consul::start();
    consul.register([
        with_sidecar("web", "web"),
        service("sick", "api").and(expired_check()),
    ]);
    let sweep = || {
        listed(
            &run(&mut operator(&consul, "sweep --critical --json")).exits(0),
            "reason",
        )
    };
    consul
        .put("/v1/agent/service/maintenance/web?enable=true", "")
        .ok();
    assert_eq!(sweep(), ["server/sick critical"]);
    consul.put("/v1/agent/maintenance?enable=true", "").ok();
    assert_eq!(sweep(), NOTHING);
}

#[test]
fn control_characters_never_reach_the_terminal() {
    let consul = Consul::start();
    let id = "a\x1b[2J\r\nb";
    consul.register_in_catalog(
        "k8s-sync",
        [proxy(id, "absent", "web").and(json!({ "Tags": ["\x07\u{202e}"] }))],
    );
    let table = run(&mut operator(&consul, "sweep"))
        .exits(0)
        .says(r"a\u{1b}[2J\r\nb")
        .says(r"\u{7}\u{202e}");
    assert!(!table.stdout.contains(['\x1b', '\r', '\x07']));
    assert_eq!(
        run(&mut operator(&consul, "sweep --json --apply"))
            .exits(0)
            .json()["instances"][0]["id"],
        id
    );
    assert_eq!(consul.rows("k8s-sync"), NOTHING);
}
