//! Instances that die without a deregister. Each test shows the fault on an agent without a shim too.

mod watching_only;

use std::net::UdpSocket;
use std::time::Duration;

use crate::support::*;

/// Two looks, the time that a suspect is given, and some to spare.
const WATCHED: Duration = secs(9);

fn suspects(shim: &Shim) -> Vec<String> {
    let line =
        |it: &Value| format!("{} {} {}", it["id"], it["reason"], it["spared"]).replace('"', "");
    shim.status()["suspects"]
        .as_array()
        .unwrap()
        .iter()
        .map(line)
        .collect()
}

#[track_caller]
fn comes_to_suspect(shim: &Shim, expected: &[&str]) {
    let started = std::time::Instant::now();
    eventually_within(2 * PATIENCE, "the suspects settle", || {
        suspects(shim) == expected || started.elapsed() > PATIENCE
    });
    assert_eq!(suspects(shim), expected);
}

#[test]
fn a_dead_apps_entry_is_cleared_although_its_token_was_rotated() {
    // From 1.15 an agent deletes entries with its own token, so there it takes that one to be rotated too.
    let consul = Consul::with_acls();
    let agents_token = consul.issue(consul.policy(r#"node_prefix "" { policy = "write" }"#));
    let agents = [consul.join("alone", 2), consul.join("shimmed", 3)];
    let (shim, token, mut app) = (
        consul.shim_for(agents[1].address, ""),
        consul.token_for("web"),
        App::start(&consul.net),
    );
    let reaped = json!({ "Check": { "DeregisterCriticalServiceAfter": "1m" } });
    for (agent, api) in agents.iter().zip([&*agents[0], &*shim]) {
        agent
            .put(
                "/v1/agent/token/agent",
                json!({ "Token": agents_token.secret }),
            )
            .ok();
        api.token(&token).register([app
            .service("web", "web")
            .and(app.tcp_check())
            .and(reaped.clone())]);
    }
    eventually("both pass", || {
        consul.passing("web") == ["alone/web", "shimmed/web"]
    });
    [token, agents_token]
        .iter()
        .for_each(|it| consul.revoke(it));
    app.kill();

    eventually_within(secs(180), "the agents reap it", || {
        agents.iter().all(|it| it.services().is_empty())
    });
    shim.reaches(r#"suspect_instances{reason="not-on-agent"}"#, 1);
    eventually("only the fault remains", || {
        consul.passing("web") == ["alone/web"]
    });
    shim.logs(r#"kind="zombie" reason="not-on-agent" outcome="repaired" node="shimmed" id="web""#);
}

#[test]
fn the_destination_of_a_sidecar_that_the_agent_reaps_goes() {
    let consul = Consul::with_acls();
    let alone = consul.join("alone", 2);
    let shim = consul.shim("--orphan-grace 1s");
    let check = json!({ "Check": { "TTL": "1s", "DeregisterCriticalServiceAfter": "1m" } });
    let pod =
        || [with_sidecar("web", "web").and(json!({ "Connect": { "SidecarService": check } }))];
    alone.register(pod());
    shim.token(consul.token_for("web")).register(pod());

    eventually_within(secs(180), "the reaper runs", || {
        alone.services() == ["web"] && consul.services().len() < 2
    });
    consul.comes_to_have([]);
    alone.comes_to_have(["web"]);
    shim.logs(r#"kind="orphan" outcome="repaired""#);
}

#[test]
fn a_killed_app_goes_with_its_sidecar_and_whatever_may_be_alive_stays() {
    let consul = Consul::with_acls();
    let start = || App::start(&consul.net);
    let [
        mut unchecked,
        mut checked,
        mut resting,
        mut excepted,
        mut filed,
        mut returning,
    ] = [(); 6].map(|()| start());
    let [sick, hung, envoy] = [(); 3].map(|()| start());
    let udp = UdpSocket::bind(consul.net.unused_address()).unwrap();
    let (alone, mut shimmed) = (consul.join("alone", 2), consul.join("shimmed", 3));
    let from_file = filed
        .service("filed", "app")
        .and(filed.tcp_check())
        .and(json!({ "Token": ROOT }));
    shimmed.reconfigure(json!({ "services": [from_file] }));
    let shim = consul.shim_for(
        shimmed.address,
        "--reap-dead-after 10s --reap-except legacy-*",
    );
    let sidecar = json!({ "Address": envoy.address.ip(), "Port": envoy.address.port() })
        .and(envoy.tcp_check());
    let closed = json!({ "Check": { "TCP": consul.net.unused_address(), "Interval": "1s" } });
    let datagrams = udp.local_addr().unwrap();
    let doomed = [
        unchecked
            .service("unchecked", "web")
            .and(json!({ "Connect": { "SidecarService": sidecar } })),
        checked.service("checked", "web").and(checked.tcp_check()),
        proxy("checked-proxy", "checked", "web").and(ttl_check("1h", "passing")),
    ];
    alone.register(doomed.clone());
    let owner = shim.token(consul.token_for(""));
    owner.register(doomed.into_iter().chain([
        sick.service("sick", "app").and(closed),
        hung.service("hung", "app"),
        resting.service("resting", "app").and(resting.tcp_check()),
        service("udp", "app").and(json!({ "Address": datagrams.ip(), "Port": datagrams.port() })),
        excepted.service("excepted", "legacy-app"),
        returning.service("returning", "app"),
    ]));
    shimmed
        .put("/v1/agent/service/maintenance/resting?enable=true", "")
        .ok();
    shim.sees(&[&unchecked, &hung, &excepted, &returning]);

    let _backlog = hung.hang();
    returning.kill();
    eventually("it is a suspect", || {
        suspects(&shim).contains(&"returning not-listening null".to_owned())
    });
    returning.restart();
    [
        &mut unchecked,
        &mut checked,
        &mut resting,
        &mut excepted,
        &mut filed,
    ]
    .into_iter()
    .for_each(App::kill);

    let staying = [
        "excepted",
        "filed",
        "hung",
        "resting",
        "returning",
        "sick",
        "udp",
    ];
    shimmed.comes_to_have(staying);
    shim.logs(r#"id="checked" actions="linked" skipped="" removed=["checked", "checked-proxy"]"#);
    let spared = [
        "excepted not-listening excepted",
        "filed not-listening not-through-shim",
    ];
    comes_to_suspect(
        &shim,
        &[&spared[..], &["sick critical only-counted"]].concat(),
    );
    stays(WATCHED, "the rest stay", || shimmed.services() == staying);
    alone.has([
        "checked",
        "checked-proxy",
        "unchecked",
        "unchecked-sidecar-proxy",
    ]);
    assert_eq!(consul.passing("web"), ["alone/unchecked"]);
}

#[test]
fn an_app_that_listens_outlives_its_reaped_proxy() {
    let consul = Consul::start();
    let (app, mut envoy) = (App::start(&consul.net), App::start(&consul.net));
    let shim = consul.shim("--reap-dead-after 2s --orphan-grace 1s");
    let at_envoy = json!({ "Address": envoy.address.ip(), "Port": envoy.address.port() })
        .and(envoy.tcp_check());
    shim.register([
        app.service("web", "web"),
        proxy("proxy", "web", "web").and(at_envoy),
    ]);
    shim.saves("is_watched_link");
    envoy.kill();
    consul.comes_to_have(["web"]);
    stays(WATCHED, "it stays", || consul.services() == ["web"]);
}

#[test]
fn the_clock_starts_again_with_the_shim_the_agent_or_a_register() {
    let mut consul = Consul::start();
    let (mut shim, mut app) = (
        consul.shim("--reap-dead-after 1h --orphan-grace 1s"),
        App::start(&consul.net),
    );
    shim.register([app.service("web", "web")]);
    shim.sees(&[&app]);
    app.kill();
    let seconds = |shim: &Shim| shim.status()["suspects"][0]["seconds"].as_u64();
    type Restart<'a> = &'a dyn Fn(&mut Shim, &mut Consul);
    let restarts: [Restart; 3] = [
        &|shim, _| shim.crash_and_restart(),
        &|_, consul| consul.server.reconfigure(json!({})),
        &|shim, _| shim.register([app.service("web", "web")]),
    ];
    for restart in restarts {
        eventually("its clock has run", || seconds(&shim) >= Some(6));
        restart(&mut shim, &mut consul);
        eventually("it is a new suspect", || {
            seconds(&shim).is_some_and(|it| it < 6)
        });
    }
}

#[test]
fn of_the_ids_that_an_app_makes_at_each_start_only_the_newest_stays() {
    let consul = Consul::start();
    let (alone, mut app) = (consul.join("alone", 2), App::start(&consul.net));
    let shim = consul.shim("--reap-replaced-after 2s");
    let heartbeat = ttl_check("1h", "passing");
    shim.register([
        app.service("other-name", "admin"),
        app.service("other-tags", "web")
            .and(json!({ "Tags": ["canary"] })),
        app.service("owned", "web").and(heartbeat),
    ]);
    for id in ["web-f3a1", "web-07bc", "web-9d52"] {
        app.restart();
        [&*alone, &*shim]
            .iter()
            .for_each(|it| it.register([app.service(id, "web").and(app.tcp_check())]));
    }
    let staying = ["other-name", "other-tags", "owned", "web-9d52"];
    consul.comes_to_have(staying);
    comes_to_suspect(&shim, &["other-name shared-port only-counted"]);
    stays(WATCHED, "the rest stay", || consul.services() == staying);
    assert_eq!(
        consul.passing("web")[..3],
        ["alone/web-07bc", "alone/web-9d52", "alone/web-f3a1"]
    );
}

#[test]
fn a_crash_loop_is_one_death_to_the_brake() {
    let consul = Consul::start();
    let (shim, app) = (
        consul.shim("--reap-replaced-after 2s"),
        App::start(&consul.net),
    );
    shim.register((0..9).map(|n| app.service(&format!("web-{n}"), "web")));
    consul.comes_to_have(["web-8"]);
}

#[test]
fn what_a_removal_would_harm_stays_and_an_id_that_no_path_can_hold_gets_a_failing_check() {
    let consul = Consul::start();
    let (shim, app) = (
        consul.shim("--reap-dead-after 1s --reap-except keep*"),
        App::start(&consul.net),
    );
    let closed = consul.net.unused_address();
    let dead = |id: &str| {
        service(id, "web")
            .and(json!({ "Address": closed.ip(), "Port": closed.port() }))
            .and(expired_check())
    };
    let kept = proxy("kept", "web", "web")
        .and(json!({ "Name": "keep-proxy" }))
        .and(ttl_check("1h", "passing"));
    shim.register([
        dead("Twin"),
        app.service("twin", "api"),
        dead("a//b"),
        dead("web").and(json!({ "Tags": ["x"] })),
        kept,
    ]);
    eventually("one goes", || {
        consul.services() == ["Twin", "a//b", "kept", "twin"]
    });
    eventually("the other has its check", || {
        consul
            .check_rows("server")
            .iter()
            .any(|it| it.starts_with("consul-shim-removal:"))
    });
    let is_the_one_suspect = |it: &Value| it[0]["spared"] == "shared-entry" && it[1].is_null();
    eventually("it says why", || {
        is_the_one_suspect(&shim.status()["suspects"])
    });
    stays(secs(4), "the rest stay", || consul.services().len() == 4);
}

#[test]
fn an_id_that_is_registered_again_after_a_newer_one_has_an_owner() {
    let consul = Consul::start();
    let (shim, app) = (
        consul.shim("--reap-replaced-after 2s"),
        App::start(&consul.net),
    );
    shim.register(["abandoned", "older", "newer", "older"].map(|id| app.service(id, "web")));
    consul.comes_to_have(["newer", "older"]);
    stays(WATCHED, "both stay", || consul.services().len() == 2);
}

#[test]
fn the_instances_of_a_dead_host_leave_the_catalog_and_an_agentless_nodes_stay() {
    let consul = Consul::with_acls();
    let (other, mut host, app) = (
        consul.join("other", 2),
        consul.join("host", 3),
        App::start(&consul.net),
    );
    host.register([with_sidecar("web", "web"), with_sidecar("db", "db")]);
    other.register([app.service("web", "web")]);
    let failing = json!({ "Check": { "Name": "probe", "Status": "critical" } });
    consul
        .put(
            "/v1/catalog/register",
            catalog_entry("external", service("web", "web")).and(failing),
        )
        .ok();
    consul.crash(&mut host);
    stays(secs(3), "Consul keeps them", || {
        consul.rows("host").len() == 4
    });

    let flags = "--reap-dead-nodes-after 2s --reap-except db";
    let shims = [consul.shim(flags), consul.shim_for(other.address, flags)];
    eventually("they leave", || {
        consul.rows("host") == ["db", "db-sidecar-proxy"]
    });
    for shim in &shims {
        comes_to_suspect(
            shim,
            &[
                "db dead-node excepted",
                "db-sidecar-proxy dead-node excepted",
            ],
        );
        let is_warning = |line: &str| line.contains("WARN") && !line.contains("is only 2s");
        assert!(!shim.log().lines().any(is_warning), "{}", shim.log());
    }
    assert_eq!(
        [consul.rows("external"), consul.rows("other")],
        [["web"], ["web"]]
    );
    host.start();
    eventually("a host that was not dead for good restores them", || {
        consul.rows("host").len() == 4
    });
}

#[test]
fn no_node_is_reaped_during_a_partition() {
    let consul = Consul::start();
    let far_side = [consul.join("a", 2), consul.join("b", 3)];
    far_side
        .iter()
        .for_each(|it| it.register([service("web", "web")]));
    let shim = consul.shim("--reap-dead-nodes-after 8s");
    far_side.iter().for_each(|it| it.signal(Signal::STOP));
    comes_to_suspect(&shim, &["web dead-node partition"; 2]);
    assert_eq!(shim.metric("reap_brake"), 1.0);
    stays(secs(12), "they stay", || {
        [consul.rows("a"), consul.rows("b")] == [["web"], ["web"]]
    });
    far_side[0].signal(Signal::CONT);
    eventually("the one that is really dead leaves", || {
        consul.rows("b").is_empty()
    });
    assert_eq!(consul.rows("a"), ["web"]);
}

#[test]
fn when_every_instance_looks_dead_at_once_the_brake_holds() {
    let consul = Consul::start();
    let (shim, mut apps) = (
        consul.shim("--reap-dead-after 4s"),
        [(); 8].map(|()| App::start(&consul.net)),
    );
    shim.register(
        apps.iter()
            .enumerate()
            .map(|(n, app)| app.service(&format!("web-{n}"), "web")),
    );
    shim.sees(&apps.each_ref());
    apps.iter_mut().for_each(App::kill);

    shim.reaches("reap_brake", 1);
    shim.logs("the brake holds");
    run(&mut shim.command("status"))
        .exits(0)
        .says("The brake holds: 8 of the agent's 8")
        .says("stays: brake");
    stays(WATCHED, "they stay", || consul.services().len() == 8);

    apps[1..].iter_mut().for_each(App::restart);
    eventually("the one that did die goes", || consul.services().len() == 7);
    assert_eq!(
        (shim.metric("reap_brake"), consul.services()[0].as_str()),
        (0.0, "web-1")
    );
}

#[test]
fn an_entry_that_changes_just_before_it_is_reaped_stays() {
    let consul = Consul::start();
    let double = Double::to(&consul.net, consul.address);
    let direct = Api::clone(&consul);
    double.script(move |it| {
        if it.is("PUT", "/v1/txn") {
            direct.register([service("web", "web").and(json!({ "Port": 81 }))]);
        }
        Reaction::Answer(it.forward().unwrap())
    });
    consul.plant_rows([service("web", "web")]);
    let _shim = consul.shim_for(double.address, "--orphan-grace 1s");
    eventually("the shim has tried", || consul.services() == ["web"]);
    stays(secs(3), "it stays", || consul.rows("server") == ["web"]);
}
