//! What `sweep` finds when it is asked to look closer, and what it says when it is not.

use super::sweep::{listed, operator};
use crate::support::*;

fn sweep(consul: &Consul, flags: &str) -> Output {
    run(&mut operator(consul, &format!("sweep --json {flags}"))).exits(0)
}

#[test]
fn without_flags_it_removes_no_zombie_and_says_what_it_did_not_examine() {
    let consul = Consul::with_acls();
    let (worker, app, mut killed) = (
        consul.join("worker", 2),
        App::start(&consul.net),
        App::start(&consul.net),
    );
    worker.register([
        app.service("admin", "admin"),
        app.service("old", "web"),
        app.service("new", "web"),
        killed.service("killed", "api").and(expired_check()),
        proxy("killed-proxy", "killed", "api").and(ttl_check("1h", "passing")),
    ]);
    killed.kill();
    worker.plant_rows([service("ghost", "db").and(json!({ "Port": 0 }))]);
    run(&mut operator(&consul, "sweep --apply"))
        .exits(0)
        .says("Nothing to remove")
        .says("whether 1 live agent has what the catalog lists: add --agents")
        .says("4 instances (admin on worker, killed on worker, new on worker, ...) with no passing check: add --probe")
        .says("add --replaced");

    let found =
        sweep(&consul, "--agents --replaced --probe").says(r#"shared-port: \"admin\" on worker"#);
    let expected = [
        "ghost not-on-agent",
        "killed not-listening",
        "killed-proxy linked",
        "old replaced",
    ];
    assert_eq!(
        listed(&found, "reason"),
        expected.map(|it| format!("worker/{it}"))
    );
    assert_eq!(found.json()["not_examined"], json!([]));
    run(&mut operator(&consul, "sweep --probe --apply"))
        .exits(1)
        .says("needs a selector");
    assert_eq!(
        sweep(&consul, "--agents --replaced --probe --node worker --apply").json()["summary"]["removed"],
        4
    );
    worker.has(["admin", "new"]);
}

#[test]
fn it_names_the_agents_that_it_could_not_reach_or_that_are_others() {
    let consul = Consul::start();
    let mut hidden = consul.join("hidden", 2);
    hidden.register([service("web", "web")]);
    // Its API moves away from its gossip address, as when it listens on loopback only.
    hidden.listen_on(consul.net.host(9));
    let report = sweep(&consul, "--agents --apply").json();
    assert_eq!(report["unreachable_agents"][0]["node"], "hidden");
    run(&mut operator(&consul, "sweep --agents"))
        .exits(0)
        .says("the agent of hidden: ");
    run(&mut operator(&consul, "sweep --agents --check")).exits(1);

    let _impostor = Double::at((consul.net.host(2), HTTP_PORT).into(), consul.address);
    sweep(&consul, "--agents --apply").says("is the agent of server");
    assert_eq!(consul.rows("hidden"), ["web"]);
}

#[test]
fn a_hung_app_and_a_port_that_cannot_be_probed_are_left() {
    let consul = Consul::start();
    let hung = App::start(&consul.net);
    let _backlog = hung.hang();
    // The resolver refuses this name without asking a server.
    consul.register([
        hung.service("hung", "web"),
        service("unresolved", "web").and(json!({ "Address": "a..b" })),
    ]);
    consul.register_in_catalog("k8s", [service("on-its-own-loopback", "web")]);
    let found = sweep(&consul, "--probe --service web --apply");
    assert_eq!(listed(&found, "reason"), NOTHING);
    found.says("2 instances (on-its-own-loopback on k8s");
}

#[test]
fn a_closed_port_is_no_evidence_against_a_meshed_app_or_one_that_is_starting() {
    let consul = Consul::start();
    let (closed, envoy) = (consul.net.unused_address(), App::start(&consul.net));
    let at_closed =
        |id: &str| service(id, id).and(json!({ "Address": closed.ip(), "Port": closed.port() }));
    consul.register([
        at_closed("killed"),
        at_closed("meshed"),
        proxy("proxy", "meshed", "meshed")
            .and(envoy.tcp_check())
            .and(json!({ "Check": { "Status": "passing" } })),
        at_closed("starting").and(json!({ "Check": { "TCP": closed, "Interval": "1000h" } })),
    ]);
    sweep(&consul, "--probe --node server --apply")
        .says("2 instances (meshed on server, starting on server) with a closed");
    consul.has(["meshed", "proxy", "starting"]);
}

#[test]
fn an_app_that_returns_after_the_plan_is_left() {
    let consul = Consul::start();
    let address = consul.net.unused_address();
    consul.register([
        service("web", "web").and(json!({ "Address": address.ip(), "Port": address.port() }))
    ]);
    let (double, returned) = (
        Double::to(&consul.net, consul.address),
        std::sync::OnceLock::new(),
    );
    double.script(move |it| {
        // Only the last look filters the checks.
        if it.is("GET", "/v1/agent/checks?filter=") {
            returned.get_or_init(|| std::net::TcpListener::bind(address).unwrap());
        }
        Reaction::Answer(it.forward().unwrap())
    });
    let mut command = shim_command();
    command
        .args("sweep --probe --service web --apply --json --upstream".split(' '))
        .arg(double.address.to_string());
    assert_eq!(
        listed(&run(&mut command).exits(0), "result"),
        ["server/web changed"]
    );
    consul.has(["web"]);
}

#[test]
fn a_critical_check_counts_only_once_it_has_run() {
    let consul = Consul::start();
    let (worker, closed) = (consul.join("worker", 2), consul.net.unused_address());
    let every = |interval: &str| json!({ "Check": { "TCP": closed, "Interval": interval } });
    worker.register([
        service("failing", "web").and(every("1s")),
        service("starting", "web").and(every("1000h")),
        service("yet-to-report", "web").and(ttl_check("1h", "critical")),
        service("mirror", "web").and(json!({ "Check": { "AliasService": "yet-to-report" } })),
    ]);
    eventually("it has run", || {
        worker.get("/v1/agent/checks").json()["service:failing"]["Output"] != ""
    });
    let found = sweep(&consul, "--critical --apply")
        .says("3 instances (mirror on worker, starting on worker");
    assert_eq!(listed(&found, "result"), ["worker/failing removed"]);
    worker.has(["mirror", "starting", "yet-to-report"]);
}

#[test]
fn critical_for_lists_only_what_is_critical_throughout() {
    let consul = Consul::start();
    let report = |api: &Api, id: &str, status: &str| {
        api.put(
            &format!("/v1/agent/check/{status}/service:{id}?note=so"),
            "",
        )
        .ok()
    };
    for id in ["blinks", "late", "recovers", "throughout"] {
        consul.register([service(id, "web").and(ttl_check("1h", "passing"))]);
        report(&consul, id, if id == "late" { "pass" } else { "fail" });
    }
    let status_of = |api: &Api, id: &str| {
        let checks = api.get("/v1/health/node/server").json();
        checks
            .as_array()
            .unwrap()
            .iter()
            .find(|it| it["ServiceID"] == id)
            .unwrap()["Status"]
            .clone()
    };
    eventually("the catalog knows", || {
        status_of(&consul, "throughout") == "critical"
    });
    let (double, direct, once) = (
        Double::to(&consul.net, consul.address),
        Api::clone(&consul),
        std::sync::Once::new(),
    );
    double.script(move |it| {
        let reply = it.forward().unwrap();
        // All of this falls between two looks.
        let changes = [
            ("late", "fail"),
            ("recovers", "pass"),
            ("blinks", "pass"),
            ("blinks", "fail"),
        ];
        let change = |(id, status): (&str, &str)| {
            report(&direct, id, status);
            eventually("the catalog knows", || {
                (status_of(&direct, id) == "passing") == (status == "pass")
            });
        };
        if it.is("GET", "/v1/health/state/critical") {
            once.call_once(|| changes.into_iter().for_each(change));
        }
        Reaction::Answer(reply)
    });
    let mut command = shim_command();
    command
        .args("sweep --critical-for 3s --apply --json --upstream".split(' '))
        .arg(double.address.to_string());
    assert_eq!(
        listed(&run(&mut command).exits(0), "result"),
        ["server/throughout removed"]
    );
    consul.has(["blinks", "late", "recovers"]);
}

#[test]
fn a_plan_beyond_max_removals_is_refused_whole() {
    let consul = Consul::start();
    consul.register([
        with_sidecar("web", "web"),
        proxy("a", "absent", "api"),
        proxy("b", "absent", "api"),
    ]);
    for (command, size) in [("sweep", 2), ("purge --service web --fan-out off", 2)] {
        let limited = |flags: &str| {
            run(&mut operator(
                &consul,
                &format!("{command} --max-removals {flags}"),
            ))
        };
        let before = consul.services();
        limited("1").exits(0).says("the plan has 2 removals");
        limited("1 --apply")
            .exits(1)
            .says("the plan has 2 removals, and --max-removals is 1; nothing was removed");
        assert_eq!(consul.services(), before);
        limited(&format!("{size} --apply")).exits(0);
    }
    consul.has([]);
}

#[test]
fn a_removal_can_be_put_back_from_the_report() {
    let consul = Consul::start();
    let details = json!({ "Tags": ["blue"], "Meta": { "v": "2" }, "Weights": { "Passing": 7, "Warning": 3 } });
    let upstreams =
        json!({ "Proxy": { "Upstreams": [{ "DestinationName": "db", "LocalBindPort": 9191 }] } });
    consul.register([
        service("web", "web").and(details.clone()),
        proxy("proxy", "web", "web").and(upstreams),
    ]);
    let check = json!({ "Name": "probe", "ServiceID": "web", "Definition": { "TCP": "db:5432", "Interval": "9s" } });
    for node in ["k8s", "odd/name"] {
        let entry = catalog_entry(node, service("web", "web").and(details.clone()));
        consul
            .put("/v1/catalog/register", entry.and(json!({ "Check": check })))
            .ok();
    }
    let definitions = |flags: &str| {
        let report = run(&mut operator(
            &consul,
            &format!("purge --service web --json{flags}"),
        ))
        .exits(0)
        .json();
        Vec::from_iter(
            report["instances"]
                .as_array()
                .unwrap()
                .iter()
                .map(|it| it["definition"].clone()),
        )
    };
    let before = definitions(" --apply");
    assert_eq!((before.len(), definitions("").len()), (4, 0));
    assert_eq!(before[1]["Checks"][0]["Definition"]["TCP"], "db:5432");
    for definition in &before {
        let mut service = definition["Service"]
            .clone()
            .and(json!({ "Name": definition["Service"]["Service"] }));
        let read_only = ["Service", "CreateIndex", "ModifyIndex", "PeerName"];
        service
            .as_object_mut()
            .unwrap()
            .retain(|field, _| !read_only.contains(&field.as_str()));
        match definition["Node"] == "server" {
            true => consul.register([service]),
            false => drop(consul.put("/v1/catalog/register", definition).ok()),
        }
    }
    let without_indexes = |all: Vec<Value>| {
        let text = serde_json::to_string_pretty(&all).unwrap();
        Vec::from_iter(
            text.lines()
                .filter(|it| !it.contains("Index\":"))
                .map(str::to_owned),
        )
    };
    assert_eq!(without_indexes(definitions("")), without_indexes(before));
}
