//! What is alive stays, whichever part of the shim is about to remove it.

use std::time::Duration;

use serde_json::{Value, json};

use crate::support::*;

/// An absence has to settle, a suspect's grace has to pass, and then it has its turn.
const WATCHED: Duration = secs(12);

fn sweep(consul: &Consul, flags: &str) -> Output {
    let mut sweep = shim_command();
    sweep.args(["sweep", "--upstream", &consul.address.to_string()]);
    run(sweep.args(flags.split_whitespace()))
}

/// Fails after the services have been unloaded.
fn fail_a_reload(agent: &mut Agent) {
    let script =
        service("bad", "bad").and(json!({ "Check": { "Args": ["true"], "Interval": "1s" } }));

    agent
        .try_reload_with(json!({ "services": [script] }))
        .says("Scripts are disabled");
}

#[test]
fn a_listening_service_outlives_the_sidecar_that_is_taken_out_of_its_file() {
    let mut consul = Consul::start();
    let app = App::start(&consul.net);
    let [live, dead] = [app.service("web", "web"), service("dead", "dead")];
    let meshed = |service: &Value| {
        service
            .clone()
            .and(json!({ "connect": { "sidecar_service": {} } }))
    };
    consul
        .server
        .reconfigure(json!({ "services": [meshed(&live), meshed(&dead)] }));
    consul.register(pair("control"));
    let shim = consul.shim("--orphan-grace 1s");
    shim.saves("is_watched_link");

    consul
        .server
        .reload_with(json!({ "services": [live, dead] }));
    consul.deregister("control-proxy").ok();
    // Nothing would register a file's service again when its app returns, so even a dead one stays.
    consul.comes_to_have(["dead", "web"]);
    stays(secs(3), "they stay", || {
        consul.services() == ["dead", "web"]
    });
}

#[test]
fn a_token_for_a_proxy_alone_cannot_have_its_listening_destination_reaped() {
    let consul = Consul::with_acls();
    let (shim, app) = (consul.shim("--orphan-grace 1s"), App::start(&consul.net));
    // It listens only where its proxy says, and not at the address that it states.
    let local = json!({ "Proxy": { "LocalServiceAddress": app.address.ip(), "LocalServicePort": app.address.port() } });
    shim.token(ROOT).register([
        service("pay", "pay"),
        proxy("pay-proxy", "pay", "pay").and(local),
    ]);
    shim.saves("local_service");

    let failing = json!({
        "Name": "fails", "ServiceID": "pay-proxy", "Status": "critical", "TTL": "1s", "DeregisterCriticalServiceAfter": "1m",
    });
    shim.token(consul.token_for("pay-proxy"))
        .put("/v1/agent/check/register", failing)
        .ok();
    eventually_within(secs(180), "the agent reaps the proxy", || {
        consul.services() == ["pay"]
    });
    shim.logs(
        r#"kind="orphan" outcome="skipped" node="server" id="pay" actions="" skipped="healthy""#,
    );
    consul.has(["pay"]);
}

#[test]
fn the_entries_of_a_wiped_agent_that_cannot_sync_stay_and_doctor_fails() {
    // Gossip must not notice that it was away.
    let consul = Consul::with(json!({ "gossip_lan": { "suspicion_mult": 60 } }));
    let mut worker = consul.join("worker", 2);
    let shim = consul.shim_for(worker.address, "--orphan-grace 1s");
    shim.register([service("web", "web").and(ttl_check("1h", "passing"))]);
    consul.comes_to_serve("web", ["worker/web"]);
    run(&mut shim.command("doctor")).says("the catalog has the agent's own");

    worker.wipe();
    worker.spawn();
    eventually("the shim finds the clash", || {
        shim.status()["suspects_unknown"]
            .as_str()
            .is_some_and(|cause| cause.contains("another node ID"))
    });
    stays(WATCHED, "it is served", || {
        consul.passing("web") == ["worker/web"]
    });
    run(&mut shim.command("doctor"))
        .exits(1)
        .says("another node ID")
        .says("-node-id");
    sweep(&consul, "--agents --apply")
        .says("Nothing to remove")
        .says("another node ID");
    assert_eq!(consul.passing("web"), ["worker/web"]);
}

#[test]
fn what_a_failed_reload_has_unloaded_has_not_left_and_a_deregister_of_it_is_kept() {
    // With this on, a newer agent can load a proxy twice in one reload, and then takes it for synced.
    let config = json!({ "enable_central_service_config": false });
    for config in [config.clone(), Consul::acls().and(config)] {
        let mut consul = Consul::with(config);
        let mut alone = consul.join("alone", 2);
        let shim = consul.shim("--orphan-grace 1s");
        let [kept, leaving] = [(); 2].map(|()| App::start(&consul.net));
        let services = [
            kept.service("kept", "kept"),
            proxy("kept-proxy", "kept", "kept"),
            leaving.service("leaving", "leaving"),
            proxy("leaving-proxy", "leaving", "leaving"),
        ];
        let caller = shim.token(ROOT);
        alone.register(services.clone());
        caller.register(services);
        consul.register_in_catalog("k8s", [service("stranger", "stranger")]);
        shim.sees(&[&kept, &leaving]);

        fail_a_reload(&mut alone);
        fail_a_reload(&mut consul.server);
        eventually("the shim is degraded", || {
            shim.health()["problems"].to_string().contains("has failed")
        });
        run(&mut shim.command("doctor"))
            .exits(1)
            .says("run consul reload");
        alone.deregister("leaving");
        assert!(
            caller
                .deregister("leaving")
                .ok()
                .summary()
                .contains("queued")
        );
        assert_eq!(caller.deregister("stranger").summary(), "skipped=reloading");
        stays(WATCHED, "the removal waits", || {
            shim.metric("pending_removals") > 0.0
        });
        let history = run(shim.command("history").args(["--id", "kept"]))
            .exits(0)
            .stdout;
        assert!(!history.contains("outside"), "{history}");

        for agent in [&mut alone, &mut consul.server] {
            agent.reload_with(json!({ "services": [] }));
        }
        assert!(alone.services().contains(&"leaving".to_owned()));
        consul.comes_to_have(["kept", "kept-proxy"]);
        assert_eq!(consul.rows("k8s"), ["stranger"]);
        eventually("the shim is well", || shim.health()["status"] == "ok");
    }
}

#[test]
fn a_queued_removal_spares_an_app_that_was_registered_while_the_shim_was_down() {
    let mut consul = Consul::start();
    let (mut shim, app) = (consul.shim(""), App::start(&consul.net));
    shim.register([app.service("web", "web"), service("dead", "dead")]);
    consul.server.kill();
    for id in ["web", "dead"] {
        assert_eq!(shim.deregister(id).is(502).summary(), "queued");
    }
    shim.stop();
    consul.server.start();
    consul.register([app.service("web", "web")]);
    // The shim sees this restart, and so might think that it has missed nothing.
    consul.server.kill();
    shim.start();
    consul.server.start();
    shim.reaches("pending_removals", 0);
    consul.comes_to_have(["web"]);
}

#[test]
fn a_check_that_is_critical_with_its_old_output_condemns_nothing() {
    let mut consul = Consul::start();
    let (shim, app) = (consul.shim(""), App::start(&consul.net));
    let every = |interval: &str| {
        app.tcp_check()
            .and(json!({ "Check": { "Interval": interval } }))
    };
    // The second has no port, so only its check can speak for it.
    let services = |interval| {
        [
            app.service("web", "web").and(every(interval)),
            json!({ "Name": "portless" }).and(every(interval)),
        ]
    };
    consul.register(services("1s"));
    consul.comes_to_serve("web", ["server/web"]);
    consul.comes_to_serve("portless", ["server/portless"]);
    consul.register(services("24h"));
    eventually("the shim has listed them", || {
        shim.state().contains("portless")
    });

    consul.server.kill();
    for id in ["web", "portless"] {
        assert_eq!(shim.deregister(id).is(502).summary(), "queued");
    }
    consul.server.start();
    let check = &consul.get("/v1/agent/checks").json()["service:web"];
    assert!(
        check["Status"] == "critical" && check["Output"].to_string().contains("Success"),
        "{check}"
    );
    shim.reaches("pending_removals", 1);
    sweep(&consul, "--critical --apply")
        .exits(0)
        .says("Nothing to remove");
    consul.has(["portless", "web"]);
}

#[test]
fn members_that_failed_before_the_agent_started_count_for_the_brake() {
    let consul = Consul::start();
    let mut own = consul.join("own", 2);
    let mut workers = [3, 4, 5].map(|host| consul.join(&format!("worker-{host}"), host));
    for worker in &mut workers {
        worker.register([service("web", "web")]);
        eventually("it is listed", || consul.rows(&worker.name) == ["web"]);
    }
    workers.iter_mut().for_each(|worker| consul.crash(worker));
    own.reconfigure(json!({}));
    assert_eq!(
        own.get("/v1/agent/members")
            .json()
            .as_array()
            .unwrap()
            .len(),
        2
    );

    let shim = consul.shim_for(own.address, "--reap-dead-nodes-after 1s");
    shim.reaches("reap_brake", 1);
    let mut from_there = shim_command();
    from_there.args(["sweep", "--apply", "--upstream", &own.address.to_string()]);
    run(&mut from_there)
        .exits(1)
        .says("3 of 5 members look dead");
    assert!(
        workers
            .iter()
            .all(|worker| consul.rows(&worker.name) == ["web"])
    );
}

#[test]
fn a_sick_app_that_listens_only_where_its_sidecar_says_is_not_reaped() {
    let consul = Consul::start();
    let (shim, app) = (consul.shim("--reap-dead-after 1s"), App::start(&consul.net));
    let sick = |id: &str, local: std::net::SocketAddr| {
        let proxy = json!({ "LocalServiceAddress": local.ip(), "LocalServicePort": local.port() });
        let sidecar = json!({ "Proxy": proxy }).and(ttl_check("1h", "passing"));
        service(id, id)
            .and(expired_check())
            .and(json!({ "Connect": { "SidecarService": sidecar } }))
    };
    shim.register([
        sick("web", app.address),
        sick("dead", consul.net.unused_address()),
    ]);
    consul.comes_to_have(["web", "web-sidecar-proxy"]);
    stays(secs(5), "it stays", || consul.services().len() == 2);
    sweep(&consul, "--critical --probe --node server --apply")
        .exits(0)
        .says("Nothing to remove");
}

#[test]
fn an_instance_of_a_dead_node_stays_while_its_address_answers() {
    let consul = Consul::start();
    let (_spare, mut worker) = (consul.join("spare", 2), consul.join("worker", 3));
    let mut app = App::start(&consul.net);
    worker.register([
        app.service("database", "database"),
        service("web", "web").and(ttl_check("1h", "passing")),
    ]);
    worker.comes_to_have(["database", "web"]);
    consul.crash(&mut worker);
    sweep(&consul, "")
        .says("1 planned")
        .says("database on worker) would be listed but for an open port");

    let shim = consul.shim("--reap-dead-nodes-after 1s");
    shim.logs(r#"reason="dead-node" outcome="skipped" node="worker" id="database" actions="" skipped="healthy""#);
    eventually("the other goes", || consul.rows("worker") == ["database"]);
    app.kill();
    eventually("it goes once it is dead", || {
        consul.rows("worker").is_empty()
    });
}

#[test]
fn a_leftover_entry_stays_while_its_app_listens() {
    let consul = Consul::start();
    let [mut app, heir] = [(); 2].map(|()| App::start(&consul.net));
    consul.register([heir.service("new", "api")]);
    consul.plant_rows([app.service("web", "web"), heir.service("old", "api")]);
    let shim = consul.shim("--orphan-grace 1s");
    eventually("the one whose port is another's goes", || {
        consul.rows("server") == ["new", "web"]
    });
    eventually("status says why the other stays", || {
        shim.status()["suspects"][0]["spared"] == "alive"
    });
    app.kill();
    consul.comes_to_have(["new"]);
}

#[test]
fn sweep_mentions_the_dead_in_maintenance() {
    let consul = Consul::start();
    let app = App::start(&consul.net);
    consul.register([app.service("resting", "web"), service("dead", "web")]);
    for id in ["resting", "dead"] {
        consul
            .put(
                &format!("/v1/agent/service/maintenance/{id}?enable=true"),
                "",
            )
            .ok();
    }
    sweep(&consul, "--check")
        .exits(0)
        .says("1 instance (dead on server) in maintenance, with no sign of life");
}

#[test]
fn an_app_at_its_nodes_address_is_found_although_the_catalog_has_yet_to_list_the_node() {
    let consul = Consul::start();
    let worker = consul.join("worker", 2);
    let double = Double::to(&consul.net, worker.address);
    let shim = consul.shim_for(double.address, "");
    let listener = std::net::TcpListener::bind((worker.address.ip(), 0)).unwrap();
    shim.register([
        service("web", "web").and(json!({ "Port": listener.local_addr().unwrap().port() }))
    ]);
    double.script(|_| Reaction::Reset);
    shim.deregister("web").is(502).mentions("queued");

    // It is so for a moment after the return of an agent that had left.
    double.script(|it| {
        match it
            .request
            .target()
            .starts_with("/v1/catalog/node-services/")
        {
            true => Reaction::Answer(Message::response(200, "null")),
            false => it.pass(),
        }
    });
    shim.logs(r#"skipped="healthy""#);
    worker.has(["web"]);
}
