//! Settings that change under a running service: a reload, and a start with a mistake in them.

use std::fs;
use std::net::TcpListener;

use crate::support::*;

type Mistake = fn(&mut Shim);

#[test]
fn under_systemd_a_mistake_in_the_settings_leaves_the_last_good_ones_in_force() {
    let consul = Consul::start();
    let good = format!(
        "allow-write-from = ['{}']\nfan-out = 'off'\n",
        consul.net.host(7)
    );
    let mut shim = consul.unstarted_shim(&good);
    let (socket, (arguments, variables)) = (
        TcpListener::bind(shim.address).unwrap(),
        (shim.arguments.clone(), shim.variables.clone()),
    );
    shim.start_on(&socket);
    eventually("the settings are saved", || {
        shim.path("state/last-good.toml").exists()
    });
    let mistakes: [(&str, Mistake); 7] = [
        ("`dry-rn`: unknown key", |shim| {
            shim.write_settings("dry-rn = true")
        }),
        ("line 1", |shim| shim.write_settings("[")),
        ("No such file", |shim| {
            fs::remove_file(shim.path("shim.toml")).unwrap()
        }),
        ("must be set together", |shim| {
            shim.write_settings("tls-cert = 'a'")
        }),
        ("missing.pem", |shim| {
            shim.write_settings("tls-cert = 'missing.pem'\ntls-key = 'b'")
        }),
        ("CONSUL_SHIM_DRY_RUN", |shim| {
            shim.variables
                .push(("CONSUL_SHIM_DRY_RUN".into(), "perhaps".into()))
        }),
        ("--dry-rn", |shim| {
            shim.arguments.insert(0, "--dry-rn".into())
        }),
    ];
    for (cause, make_mistake) in mistakes {
        shim.stop();
        (shim.arguments, shim.variables) = (arguments.clone(), variables.clone());
        shim.write_settings(&good);
        make_mistake(&mut shim);
        run(&mut shim.command("serve")).exits(1).says(cause);
        run(&mut shim.command("validate")).exits(1).says(cause);

        shim.start_on(&socket);
        let complaint = shim
            .log()
            .lines()
            .rfind(|line| line.contains("the last ones that worked"))
            .unwrap()
            .to_owned();
        assert!(
            complaint.contains("ERROR") && complaint.contains(cause),
            "{complaint}"
        );
        shim.get("/_shim/health")
            .ok()
            .says("degraded")
            .says("the last ones that worked");
        shim.get("/_shim/metrics")
            .says("\nconsul_shim_settings_ok 0\n");
        shim.from(consul.net.host(8))
            .put("/v1/kv/key", "value")
            .is(403);
        let allowed = shim.from(consul.net.host(7));
        allowed.register(pair("web"));
        allowed.deregister("web").ok();
        consul.has(["web-proxy"]);
    }
}

#[test]
fn a_reload_ends_the_use_of_the_last_good_settings() {
    let consul = Consul::start();
    let mut shim = consul.unstarted_shim("");
    let socket = TcpListener::bind(shim.address).unwrap();
    shim.start_on(&socket);
    assert!(shim.reload_with("dry-run = true"));
    shim.stop();
    shim.write_settings("dry-rn = false");
    shim.start_on(&socket);
    assert_eq!(
        [shim.metric("dry_run"), shim.metric("settings_ok")],
        [1.0, 0.0]
    );
    assert!(shim.reload_with("dry-run = false"));
    assert_eq!(
        [shim.metric("dry_run"), shim.metric("settings_ok")],
        [0.0, 1.0]
    );
    assert_eq!(shim.health()["status"], "ok");
}

#[test]
fn with_no_settings_that_have_worked_on_its_socket_it_refuses_to_start() {
    let net = Net::new();
    let mut shim = Shim::new(&net, net.unused_address(), "");
    let [socket, another] =
        [shim.address, net.unused_address()].map(|address| TcpListener::bind(address).unwrap());
    shim.write_settings("dry-rn = true");
    run(&mut shim.command_on(&socket))
        .exits(1)
        .says("`dry-rn`: unknown key");
    shim.write_settings("");
    shim.start_on(&socket);
    eventually("the settings are saved", || {
        shim.path("state/last-good.toml").exists()
    });
    shim.stop();
    shim.write_settings("dry-rn = true");
    run(&mut shim.command_on(&another))
        .exits(1)
        .says("`dry-rn`: unknown key");
}

#[test]
fn a_reload_starts_and_ends_a_dry_run_and_a_bad_file_changes_nothing() {
    let mut consul = Consul::start();
    let mut shim = consul.unstarted_shim("").started();
    shim.register(pair("web").into_iter().chain([service("late", "late")]));
    consul.server.kill();
    shim.deregister("late").is(502).did("queued");
    assert!(shim.reload_with("dry-run = true"));
    consul.server.start();
    shim.deregister("web-proxy").ok().did("skipped=dry-run");

    assert!(!shim.reload_with("dry-run = false\nfan-out = 'sideways'"));
    shim.get("/_shim/health")
        .ok()
        .says("degraded")
        .says("line 2");
    assert_eq!(
        shim.metric(r#"reloads_total{what="settings",outcome="failed"}"#),
        1.0
    );
    assert!(!shim.reload_with("tls-cert = 'missing.pem'\ntls-key = 'missing.key'"));
    assert!(!shim.reload_with("fallback-token-file = 'missing'"));
    stays(secs(3), "nothing is removed", || {
        consul.services() == ["late", "web"]
    });

    assert!(shim.reload_with(""));
    consul.comes_to_have(["web"]);
    assert_eq!(shim.health()["status"], "ok");
}

#[test]
fn a_reload_keeps_the_reap_clocks() {
    let consul = Consul::start();
    let settings = |after: &str| format!("orphan-grace = '4s'\nreap-replaced-after = '{after}'");
    let mut shim = consul.unstarted_shim(&settings("1h")).started();
    shim.register([service("old", "api"), service("new", "api")]);
    let seconds = |shim: &Shim| {
        shim.status()["suspects"][0]["seconds"]
            .as_u64()
            .unwrap_or(0)
    };
    eventually("it has been a suspect for a while", || seconds(&shim) >= 4);
    let before = seconds(&shim);
    assert!(shim.reload_with(&settings("2h")));
    eventually("its clock goes on", || {
        assert!(seconds(&shim) >= before);
        seconds(&shim) > before
    });
    assert!(shim.reload_with(&settings("3s")));
    consul.comes_to_have(["new"]);
}

#[test]
fn a_reload_applies_to_open_connections_and_names_what_needs_a_restart() {
    let consul = Consul::with_acls();
    let origin = Double::origin(&consul.net, |_| {
        Reaction::Answer(Message::response(200, "allowed"))
    });
    let mut shim = Shim::new(&consul.net, consul.address, "");
    shim.arguments.retain(|flag| flag.starts_with("--listen"));
    let upstream = format!("upstream = '{}'\n", consul.address);
    shim.write_settings(&upstream);
    shim.start();
    let open = shim.from(consul.net.host(8)).token(ROOT).keep_alive();
    open.put("/v1/kv/key", "value").ok();
    shim.proxying_to(origin.address).get("/").is(403);

    fs::write(shim.path("token"), consul.fallback_token().secret).unwrap();
    let new = format!(
        "allow-write-from = ['127.0.0.1']\nforward-proxy = true\nforward-allow = ['{}']\nfallback-token-file = {:?}\n\
         max-ledger = 1\nupstream-max-conns = 50\nrelay = false\nlog-format = 'json'\nlog-level = 'debug'\n",
        origin.address,
        shim.path("token"),
    );
    assert!(shim.reload_with(&format!("{upstream}{new}")));
    let relayed = shim.metric("relayed_requests_total");
    open.put("/v1/kv/key", "value").is(403);
    open.get("/v1/kv/key").ok();
    shim.proxying_to(origin.address)
        .get("/")
        .ok()
        .says("allowed");
    shim.reaches("fallback_token_ok", 1);
    shim.token(ROOT)
        .register([service("a", "web"), service("b", "web")]);
    assert_eq!(
        [
            "ledger_entries",
            "upstream_connection_limit",
            "relayed_requests_total"
        ]
        .map(|name| shim.metric(name)),
        [1.0, 50.0, relayed]
    );
    shim.token(ROOT).deregister("b").ok();
    shim.logs(r#""message":"nothing to repair""#);

    let elsewhere = consul.net.unused_address();
    let moved = format!(
        "upstream = 'https://{elsewhere}'\nupstream-ca-file = 'other.pem'\nadmin-listen = '{elsewhere}'\n"
    );
    assert!(shim.reload_with(&format!("{moved}{new}dry-run = true")));
    let needs_restart = "need a restart: admin-listen, upstream, upstream-ca-file";
    shim.logs(needs_restart);
    shim.get("/_shim/health").says(needs_restart);
    assert_eq!(
        [shim.metric("needs_restart"), shim.metric("dry_run")],
        [1.0, 1.0]
    );
    open.get("/v1/kv/key").ok();
}

#[test]
fn a_reload_changes_the_time_limit_and_turns_tls_on() {
    let (net, authority) = (Net::new(), Authority::new());
    let silent = Double::origin(&net, |_| Reaction::Stall);
    let mut shim = Shim::new(&net, silent.address, "");
    shim.write_settings("");
    shim.start();
    let (cert, key) = authority.issue();
    assert!(shim.reload_with(&format!(
        "write-timeout = '1s'\ntls-cert = {cert:?}\ntls-key = {key:?}"
    )));
    shim.tls(authority.client(None))
        .deregister("web")
        .is(502)
        .says("did not answer within 1s");
    assert!(shim.try_get("/_shim/health").is_none());
}
