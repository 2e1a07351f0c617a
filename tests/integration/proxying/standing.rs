//! To the agent every caller is the shim. No other host gains by that.

use std::net::{SocketAddr, TcpListener};

use crate::support::*;

also_without_the_relay!(the_agents_list_of_writers_applies_unless_the_shim_has_its_own);

fn writable_from(networks: &[&str]) -> Value {
    json!({ "http_config": { "allow_write_http_from": networks } })
}

/// A shim that listens on every address. Only its test's own loopback addresses ever call it.
fn exposed(net: &Net, upstream: String, flags: &str) -> (Shim, SocketAddr) {
    let port = TcpListener::bind("0.0.0.0:0")
        .unwrap()
        .local_addr()
        .unwrap()
        .port();
    (
        Shim::new(net, upstream, &format!("--listen 0.0.0.0:{port} {flags}")),
        SocketAddr::new(net.host(200), port),
    )
}

#[test]
fn the_agents_list_of_writers_applies_unless_the_shim_has_its_own() {
    let consul = Consul::with(writable_from(&["127.0.0.1/32"]));
    let (shim, other_host) = (consul.shim(""), consul.net.host(77));
    consul.register([service("web", "web")]);
    for api in [consul.from(other_host), shim.from(other_host)] {
        api.put("/v1/kv/key", "value")
            .is(403)
            .says("Access is restricted");
        api.deregister("web").is(403).says("Access is restricted");
        api.get("/v1/agent/services").ok();
    }
    // The agent judges this host's own callers by the shim's address, which is theirs too.
    shim.put("/v1/kv/key", "value").ok();
    shim.from(shim.address.ip()).put("/v1/kv/key", "value").ok();
    run(&mut shim.command("doctor"))
        .exits(0)
        .says("applies to other hosts: 127.0.0.1/32");

    let with_own_list = consul.shim(&format!("--allow-write-from {other_host}"));
    with_own_list.from(other_host).deregister("web").ok();
    with_own_list
        .put("/v1/kv/key", "value")
        .is(403)
        .says("--allow-write-from");
}

#[test]
fn no_write_slips_through_when_the_agent_returns_with_a_list() {
    let mut consul = Consul::start();
    let shim = consul.shim("");
    let caller = shim.from(consul.net.host(77));
    caller.put("/v1/kv/key", "before").ok();
    consul.server.kill();
    caller.put("/v1/kv/key", "during").is(502);
    std::thread::scope(|scope| {
        let restart = scope.spawn(|| consul.server.reconfigure(writable_from(&["127.0.0.1/32"])));
        while !restart.is_finished() {
            let reply = caller.put("/v1/kv/key", "after");
            assert!([403, 502].contains(&reply.status()), "{reply:?}");
        }
    });
    caller.put("/v1/kv/key", "after").is(403);
}

#[test]
fn a_shim_that_cannot_read_the_list_keeps_the_last_one_or_says_that_it_has_none() {
    let consul = Consul::with(Consul::acls().and(writable_from(&["127.0.0.1/32"])));
    let (other_host, token) = (consul.net.host(77), consul.fallback_token());
    let mut shim = Shim::new(&consul.net, consul.address, "").started();
    assert_eq!(shim.health()["status"], "ok");
    shim.from(other_host)
        .token(ROOT)
        .put("/v1/kv/key", "value")
        .ok();
    shim.get("/_shim/health")
        .says("degraded")
        .says("allow_write_http_from cannot be read");

    shim.stop();
    shim.variables
        .push(("CONSUL_SHIM_FALLBACK_TOKEN".into(), token.secret));
    shim.start();
    shim.saves("127.0.0.1/32");
    shim.stop();
    shim.variables.pop();
    shim.start();
    shim.from(other_host)
        .token(ROOT)
        .put("/v1/kv/key", "value")
        .is(403);
    assert_eq!(shim.health()["status"], "ok");
}

#[test]
fn no_write_slips_through_while_the_first_list_is_slow_to_come() {
    let consul = Consul::with(writable_from(&["127.0.0.1/32"]));
    consul.server.process().signal(Signal::STOP);
    let shim = Shim::new(&consul.net, consul.address, "").started();
    let mut waiting = shim.from(consul.net.host(77)).begin("PUT", "/v1/kv/key");
    std::thread::sleep(secs(2));
    consul.server.process().signal(Signal::CONT);
    waiting.read().unwrap().is(403);
}

#[test]
fn doctor_fails_if_other_hosts_can_write_and_the_agents_list_cannot_be_read() {
    let consul = Consul::with_acls();
    let doctor = |flags: &str| exposed(&consul.net, consul.address.to_string(), flags).0;
    let unread = "cannot read the agent's allow_write_http_from";
    run(&mut doctor("").command("doctor")).exits(1).says(unread);
    run(doctor("").command("doctor").env("CONSUL_HTTP_TOKEN", ROOT))
        .exits(1)
        .says(unread);
    run(doctor("")
        .command("doctor")
        .env("CONSUL_SHIM_FALLBACK_TOKEN", consul.fallback_token().secret))
    .exits(0);
    run(&mut doctor("--allow-write-from 127.0.0.1").command("doctor")).exits(0);
    run(&mut Shim::new(&consul.net, consul.address, "").command("doctor")).exits(0);
}

#[test]
fn other_hosts_get_the_shims_client_certificate_only_if_it_is_lent() {
    let authority = Authority::new();
    let ((cert, key), ca) = (authority.issue(), authority.file());
    let consul = Consul::with(json!({
        "ports": { "https": HTTP_PORT + 1 },
        "ca_file": ca, "cert_file": cert, "key_file": key, "verify_incoming_https": true,
    }));
    let (upstream, other_host) = (
        SocketAddr::new(consul.address.ip(), HTTP_PORT + 1),
        consul.net.host(77),
    );
    assert!(
        Api::at(upstream)
            .tls(authority.client(None))
            .try_get("/v1/status/leader")
            .is_none()
    );
    let start = |more: &str| {
        let [cert, key, ca] = [&cert, &key, &ca].map(|path| path.display());
        let flags = format!(
            "--upstream-cert {cert} --upstream-key {key} --upstream-ca-file {ca} --upstream-server-name localhost {more}"
        );
        let (shim, address) = exposed(&consul.net, format!("https://{upstream}"), &flags);
        (shim.started(), Api::at(address))
    };

    let (_shim, api) = start("");
    for refusal in [
        api.from(other_host).get("/v1/status/leader"),
        api.from(other_host).deregister("web"),
    ] {
        refusal
            .is(403)
            .says("--tls-client-ca")
            .says("--lend-certificate");
    }
    api.from(other_host).get("/_shim/ready").ok();
    api.get("/v1/status/leader").ok();

    let (_shim, api) = start("--lend-certificate");
    api.from(other_host).get("/v1/status/leader").ok();
    let (_shim, api) = start(&format!(
        "--tls-cert {} --tls-key {} --tls-client-ca {}",
        cert.display(),
        key.display(),
        ca.display()
    ));
    api.from(other_host)
        .tls(authority.client(Some(&authority)))
        .get("/v1/status/leader")
        .ok();
}

#[test]
fn a_request_that_consul_refuses_unread_is_refused_alike() {
    let consul = Consul::start();
    let shim = consul.shim("");
    for (headers, status) in [
        ("Host: a\r\nTransfer-Encoding: gzip, chunked", 501),
        (
            "Host: a\r\nTransfer-Encoding: gzip\r\nTransfer-Encoding: chunked",
            501,
        ),
        ("Host: a\r\nTransfer-Encoding: gzip", 501),
        ("Transfer-Encoding: chunked", 400),
        ("Host: a\r\nHost: b\r\nTransfer-Encoding: chunked", 400),
    ] {
        for api in [consul.anonymous(), shim.anonymous()] {
            let mut connection = api.connect().unwrap();
            connection
                .write(format!(
                    "PUT /v1/kv/key HTTP/1.1\r\n{headers}\r\n\r\n1\r\nx\r\n0\r\n\r\n"
                ))
                .unwrap();
            assert_eq!(
                connection.read_head().unwrap().status(),
                status,
                "{headers}"
            );
            assert!(connection.gets_closed());
        }
    }
    consul.get("/v1/kv/key").is(404);
}
