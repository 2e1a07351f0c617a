//! `consul-shim purge`.

use super::sweep::{listed, operator};
use crate::support::*;

#[test]
fn it_clears_up_after_an_uninstalled_syncer() {
    let consul = Consul::start();
    consul.register([service("local", "web")]);
    for node in ["k8s-east", "k8s-west"] {
        consul.register_in_catalog(node, (0..70).map(|n| service(&format!("pod-{n}"), "web")));
    }
    run(&mut operator(&consul, "purge --apply"))
        .exits(1)
        .says("needs a selector");
    run(&mut operator(&consul, "purge --apply --node="))
        .exits(1)
        .says("not empty");
    run(&mut operator(&consul, "purge --node k8s-east"))
        .exits(0)
        .says("71 planned");
    assert_eq!(consul.rows("k8s-east").len(), 70);

    run(&mut operator(&consul, "purge --node k8s-east --apply"))
        .exits(0)
        .says("71 removed");
    assert_eq!(consul.nodes(), ["k8s-west", "server"]);
    run(&mut operator(
        &consul,
        "purge --node-meta external-source=kubernetes --service web --apply",
    ))
    .exits(0);
    assert_eq!(
        consul.nodes(),
        ["k8s-west", "server"],
        "more than nodes was selected"
    );
    run(&mut operator(
        &consul,
        "purge --node-meta external-source=kubernetes --apply",
    ))
    .exits(0);
    assert_eq!(consul.nodes(), ["server"]);
    consul.has(["local"]);
}

#[test]
fn a_live_nodes_instances_go_at_its_agent_with_their_links() {
    let consul = Consul::with_acls();
    let worker = consul.join("worker", 2);
    let token = consul.token_for("web");
    worker
        .token(&token)
        .register([with_sidecar("web", "web"), proxy("separate", "web", "web")]);
    worker.register([service("api", "api")]);
    consul.revoke(&token);

    let purged = run(&mut operator(&consul, "purge --id web --apply --json")).exits(0);
    assert_eq!(
        listed(&purged, "reason"),
        [
            "worker/separate linked",
            "worker/web selected",
            "worker/web-sidecar-proxy linked"
        ]
    );
    worker.has(["api"]);
    run(&mut operator(
        &consul,
        "purge --node worker --node server --apply",
    ))
    .exits(0)
    .says("1 removed");
    assert_eq!(consul.nodes(), ["server", "worker"]);
    assert_eq!(
        consul.get("/v1/catalog/services").json(),
        json!({ "consul": [] })
    );
}

#[test]
fn it_goes_on_past_failures_and_reports_each() {
    let consul = Consul::with_acls();
    let worker = consul.join("worker", 2);
    consul.register([
        service("a//b", "web"),
        service("a/b", "other"),
        service("z", "web"),
    ]);
    consul.register_in_catalog("k8s-sync", [service("denied", "db"), service("z", "web")]);
    let rules = r#"node_prefix "" { policy = "read" } service_prefix "" { policy = "read" } service "web" { policy = "write" }"#;
    let token =
        consul.issue(consul.policy(&format!(r#"agent_prefix "" {{ policy = "read" }} {rules}"#)));

    let mut purge = operator(
        &consul,
        "purge --id a//b --id denied --id z --id typo --apply --json",
    );
    let report = run(purge.env("CONSUL_HTTP_TOKEN", token.secret))
        .exits(1)
        .says(r#"no selected instance has the ID \"typo\""#);
    let expected = [
        "k8s-sync/denied failed",
        "k8s-sync/z removed",
        "server/a//b queued",
        "server/z removed",
    ];
    assert_eq!(listed(&report, "result"), expected);
    consul.has(["a//b", "a/b"]);

    worker.register([service("far", "web")]);
    run(&mut operator(
        &consul,
        &format!("purge --id far --apply --agent-port {}", HTTP_PORT + 1),
    ))
    .exits(1)
    .says("--agent-port");
    worker.has(["far"]);
}

#[test]
fn an_instance_that_changed_since_the_plan_is_left_with_its_node() {
    let consul = Consul::start();
    consul.register_in_catalog(
        "k8s-sync",
        [service("changes", "web"), service("same", "web")],
    );
    let double = Double::to(&consul.net, consul.address);
    double.script(|it| {
        if it.is("PUT", "/v1/txn") {
            it.agent.register_in_catalog(
                "k8s-sync",
                [service("changes", "web").and(json!({ "Port": 9 }))],
            );
        }
        it.pass()
    });
    let upstream = double.address.to_string();
    let report = run(shim_command().args([
        "purge",
        "--node=k8s-sync",
        "--apply",
        "--json",
        "--upstream",
        &upstream,
    ]))
    .exits(0);
    assert_eq!(
        listed(&report, "result"),
        ["k8s-sync/changes changed", "k8s-sync/same removed"]
    );
    assert_eq!(consul.rows("k8s-sync"), ["changes"]);
}

#[test]
fn it_keeps_to_its_rate_and_can_be_interrupted_and_run_again() {
    let consul = Consul::start();
    consul.register_in_catalog("k8s-sync", (0..100).map(|n| service(&n.to_string(), "web")));
    let mut slow = Process::spawn(
        &mut operator(&consul, "purge --node k8s-sync --apply --rate 2"),
        &consul.path("purge.log"),
    );
    eventually("it has begun", || consul.rows("k8s-sync").len() < 99);
    slow.signal(Signal::INT);
    assert_eq!(slow.wait().code(), Some(1));
    let left = consul.rows("k8s-sync").len();
    assert!(
        slow.log()
            .contains(&format!("{} removed, {} interrupted", 100 - left, left + 1)),
        "{}",
        slow.log()
    );

    run(&mut operator(&consul, "purge --node k8s-sync --apply"))
        .exits(0)
        .says(&format!("{} removed", left + 1));
    assert_eq!(consul.nodes(), ["server"]);
}

#[test]
fn a_link_stays_when_what_was_selected_stays() {
    let consul = Consul::start();
    let canary = |tag: &str| service("web", "web").and(json!({ "Tags": [tag] }));
    consul.register([canary("canary"), proxy("a-proxy", "web", "web")]);
    consul.register_in_catalog(
        "k8s-sync",
        [canary("canary"), proxy("a-proxy", "web", "web")],
    );
    let double = Double::to(&consul.net, consul.address);
    // The member list is the last thing that the plan reads.
    double.script(move |it| {
        if it.is("GET", "/v1/agent/members") {
            it.agent.register([canary("stable")]);
            it.agent.register_in_catalog("k8s-sync", [canary("stable")]);
        }
        it.pass()
    });
    let upstream = double.address.to_string();
    let report = run(shim_command().args([
        "purge",
        "--tag=canary",
        "--apply",
        "--json",
        "--upstream",
        &upstream,
    ]));
    assert_eq!(report.exits(0).json()["summary"]["changed"], 4);
    consul.has(["a-proxy", "web"]);
    assert_eq!(consul.rows("k8s-sync"), ["a-proxy", "web"]);

    run(&mut operator(&consul, "purge --tag stable --apply"))
        .exits(0)
        .says("4 removed");
}

#[test]
fn the_plan_warns_of_what_it_cannot_list() {
    let consul = Consul::start();
    consul.register([with_sidecar("web", "web")]);
    run(&mut operator(&consul, "purge --id web --fan-out off"))
        .exits(0)
        .says("nested sidecar with its parent; 1 such");
    run(&mut operator(&consul, "purge --node typo"))
        .exits(0)
        .says(r#"no node has the name "typo""#);
}

#[test]
fn the_last_call_before_each_removal_is_the_look_at_that_instance() {
    let consul = Consul::start();
    consul.register([
        proxy("orphan", "absent", "web"),
        service("sick", "web").and(expired_check()),
    ]);
    consul.plant_rows(["ghost-1", "ghost-2"].map(|id| service(id, "web")));
    let double = Double::to(&consul.net, consul.address);
    let sweep = [
        "sweep",
        "--critical",
        "--apply",
        "--upstream",
        &double.address.to_string(),
    ];
    run(shim_command().args(sweep)).exits(0).says("4 removed");

    let calls = double.seen("");
    for id in ["orphan", "sick", "ghost-1", "ghost-2"] {
        let is_removal = |it: &Message| {
            it.method() == "PUT" && (it.target().ends_with(id) || it.text().contains(id))
        };
        let removal = calls.iter().position(is_removal).unwrap();
        let look = calls[removal - 1].target();
        assert!(
            look.starts_with("/v1/agent/") && look.ends_with(&format!("/{id}")),
            "{calls:#?}"
        );
    }
}
