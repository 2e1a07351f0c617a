//! Too many, too large and too slow: each is refused, and nobody else notices.

use crate::support::*;

also_without_the_relay!(
    blocking_queries_cannot_crowd_out_a_deregister,
    the_limit_is_learned_from_the_agent_unless_it_is_set,
    malformed_requests_are_refused_and_never_forwarded,
    slow_and_silent_clients_are_timed_out,
    a_client_that_stops_reading_is_dropped,
    a_stalled_handshake_is_timed_out_on_either_side,
    an_upstream_that_swallows_packets_or_falls_silent_gives_502,
    running_out_of_descriptors_disturbs_no_established_caller,
    abandoned_blocking_queries_cannot_lock_out_a_deregister,
);

const PARKED: &str = "/v1/kv/key?index=99999&wait=10m";
const SHARED: &str = "--address-per-caller=false";
const BUSY: &str = r#"upstream_connections{state="busy"}"#;

fn park(shim: &Shim, count: usize) -> Vec<Connection> {
    (0..count).map(|_| shim.begin("GET", PARKED)).collect()
}

#[test]
fn blocking_queries_cannot_crowd_out_a_deregister() {
    let consul = Consul::start();
    let shim = consul.shim(SHARED);
    shim.register(pair("web"));
    let _parked = park(&shim, 300);
    shim.reaches(r#"upstream_errors_total{cause="limit"}"#, 140);
    shim.reaches(BUSY, 160);
    shim.get(PARKED)
        .is(429)
        .says("limits.http_max_conns_per_client");
    shim.logs("is_limit_shared=true");
    shim.get("/v1/status/leader").ok();
    shim.deregister("web").ok().mentions("linked");
    consul.has([]);
}

#[test]
fn the_limit_is_learned_from_the_agent_unless_it_is_set() {
    let consul = Consul::with(json!({ "limits": { "http_max_conns_per_client": 6000 } }));
    consul.put("/v1/kv/key", "old").ok();
    let shim = consul.shim(SHARED);
    let index = consul
        .get("/v1/kv/key")
        .header("X-Consul-Index")
        .unwrap()
        .to_owned();
    let mut parked = Vec::new();
    // All at once they could overflow the listener's backlog, and the kernel's retries take up to a minute.
    while parked.len() < 5000 {
        parked.extend(
            (0..500).map(|_| shim.begin("GET", &format!("/v1/kv/key?raw&wait=10m&index={index}"))),
        );
        shim.reaches(BUSY, parked.len());
    }
    shim.put("/v1/kv/key", "new").ok();
    parked
        .into_iter()
        .for_each(|mut it| drop(it.read().unwrap().ok().says("new")));

    let stated = consul.shim(&format!("{SHARED} --upstream-max-conns 10"));
    let _parked = park(&stated, 6);
    stated.reaches(BUSY, 6);
    stated.get(PARKED).is(429);
}

#[test]
fn malformed_requests_are_refused_and_never_forwarded() {
    let net = Net::new();
    let origin = Double::origin(&net, |_| Reaction::Answer(Message::response(200, "")));
    let shim = Shim::new(&net, origin.address, "").started();
    let put = || Message::request("PUT", "/bad");
    for (request, status) in [
        (put().with("X-Large", &"x".repeat(70_000)), 431),
        (
            (0..200).fold(put(), |it, n| it.with(&format!("X-{n}"), "x")),
            431,
        ),
        (
            put()
                .with("Content-Length", "1")
                .with("Content-Length", "2"),
            400,
        ),
        (put().with("Content-Length", "-1"), 400),
        (put().with("Transfer-Encoding", "identity"), 501),
        (put().with("Bad Name", "x"), 400),
    ] {
        let mut connection = shim.connect().unwrap();
        connection.exchange(&request).unwrap().is(status);
        assert!(connection.gets_closed());
    }
    assert_eq!(origin.seen("/bad"), []);

    // With both kinds of length, only one goes on, and nothing after the body is taken for a request.
    let mut both = Message::request("PUT", "/both")
        .with("Content-Length", "3")
        .with("Transfer-Encoding", "chunked");
    both.body = "1\r\na\r\n0\r\n\r\nGET /smuggled HTTP/1.1\r\nHost: x\r\n\r\n".into();
    let mut connection = shim.connect().unwrap();
    connection.exchange(&both).unwrap();
    assert!(connection.gets_closed());
    assert!(
        origin
            .seen("/both")
            .iter()
            .all(|it| it.header("Content-Length").is_none())
    );
    assert_eq!(origin.seen("/smuggled"), []);
    shim.get(&format!("/long?filter={}", "x".repeat(60_000)))
        .ok();
}

#[test]
fn slow_and_silent_clients_are_timed_out() {
    let consul = Consul::start();
    let shim = consul.shim("--header-timeout 1s --idle-timeout 2s --stall-timeout 1s");
    let sending = |bytes: &str| {
        let mut connection = shim.connect().unwrap();
        connection.write(bytes).unwrap();
        connection
    };
    let silent = [
        "",
        "GET /v1/status/leader HTTP/1.1\r\nHo",
        "GET /v1/status/leader HTTP/1.1\r\nHost: x\r\n\r\n",
    ]
    .map(sending);
    let stalled = ["kv/key", "agent/service/register"].map(|path| {
        sending(&format!(
            "PUT /v1/{path} HTTP/1.1\r\nHost: x\r\nContent-Length: 99\r\n\r\n{{"
        ))
    });
    shim.get("/v1/status/leader").ok();
    silent
        .into_iter()
        .for_each(|mut it| assert!(it.gets_closed()));
    stalled
        .into_iter()
        .for_each(|mut it| drop(it.read().unwrap().is(408)));
    consul.get("/v1/kv/key").is(404);
}

#[test]
fn a_client_that_stops_reading_is_dropped() {
    let net = Net::new();
    let origin = Double::origin(&net, |_| {
        Reaction::Answer(Message::response(200, "").with_body(vec![b' '; 32 << 20]))
    });
    let shim = Shim::new(&net, origin.address, "--stall-timeout 1s").started();
    let mut reader = shim.begin("GET", "/v1/snapshot");
    reader.read_head().unwrap().ok();
    shim.reaches("client_connections", 1);
    assert!(reader.read_exactly(32 << 20).is_err());
}

#[test]
fn a_stalled_handshake_is_timed_out_on_either_side() {
    let (net, authority) = (Net::new(), Authority::new());
    let (cert, key) = authority.issue();
    let mute = std::net::TcpListener::bind(net.unused_address()).unwrap();
    let flags = format!(
        "--header-timeout 2s --upstream-verify=false --tls-cert {} --tls-key {}",
        cert.display(),
        key.display()
    );
    let shim = Shim::new(
        &net,
        format!("https://{}", mute.local_addr().unwrap()),
        &flags,
    )
    .started();
    let mut stalled = shim.connect().unwrap();
    stalled.write(b"\x16\x03\x01\x02\x00").unwrap();
    shim.tls(authority.client(None))
        .get("/v1/status/leader")
        .is(502)
        .says("TLS handshake")
        .says("no answer within");
    assert!(stalled.gets_closed());
}

#[test]
fn an_upstream_that_swallows_packets_or_falls_silent_gives_502() {
    let net = Net::new();
    let address = net.unused_address();
    let _switched_off = Blackhole::at(address);
    Shim::new(&net, address, "")
        .started()
        .get("/v1/status/leader")
        .is(502)
        .says("no answer within");

    let silent = Double::origin(&net, |_| Reaction::Stall);
    let shim = Shim::new(&net, silent.address, "--write-timeout 1s").started();
    shim.deregister("web")
        .is(502)
        .says("did not answer within 1s");
    assert_eq!(silent.seen("PUT ").len(), 1);
}

#[test]
fn running_out_of_descriptors_disturbs_no_established_caller() {
    let consul = Consul::start();
    // With the setting too high, the kernel's own limit is what stops the shim.
    for flags in ["", "--max-connections 10000"] {
        let mut shim = Shim::new(&consul.net, consul.address, flags);
        shim.start_as(&mut shim.command_after("ulimit -n 128"));
        let established = shim.keep_alive();
        established.register(pair("web"));
        let flood: Vec<_> = (0..200).map(|_| shim.connect().unwrap()).collect();
        if flags.is_empty() {
            eventually("a newcomer is told why", || {
                shim.try_send(&shim.request("GET", "/"))
                    .is_ok_and(|it| it.status() == 503 && it.text().contains("--max-connections"))
            });
            established.deregister("web").ok().mentions("linked");
        } else {
            shim.logs("cannot accept connections");
            established.get("/_shim/health").ok();
        }
        drop(flood);
        eventually("newcomers are served again", || {
            shim.try_get("/v1/status/leader").is_some()
        });
    }
}

#[test]
fn abandoned_blocking_queries_cannot_lock_out_a_deregister() {
    let consul = Consul::with(json!({ "limits": { "http_max_conns_per_client": 40 } }));
    let (established, shim) = (consul.keep_alive(), consul.shim(SHARED));
    established.register(pair("web"));
    eventually("an agent that counts them is full", || {
        let callers = park(&shim, 25);
        let latecomer = shim.get("/v1/kv/key?index=99999&wait=100ms");
        drop(callers);
        shim.reaches(BUSY, 0);
        Consul::minor_version() > 7
            || latecomer.status() == 502 && latecomer.text().contains("http_max_conns_per_client")
    });
    eventually("a deregister passes", || {
        shim.deregister("web").status() == 200
    });
    assert_eq!(established.services(), NOTHING);
}

#[test]
fn an_http2_stream_that_is_not_read_lets_go_of_its_upstream_connection() {
    let (net, authority) = (Net::new(), Authority::new());
    let origin = Double::origin(&net, |it| {
        let length = if it.is("GET", "/large") { 32 << 20 } else { 0 };
        Reaction::Answer(Message::response(200, "").with_body(vec![b' '; length]))
    });
    let (cert, key) = authority.issue();
    let flags = format!(
        "--stall-timeout 1s --tls-cert {} --tls-key {}",
        cert.display(),
        key.display()
    );
    let shim = Shim::new(&net, origin.address, &flags).started();
    let mut config = authority.client(None);
    config.alpn_protocols = vec![b"h2".to_vec()];
    let mut client = shim.tls(config).connect().unwrap();
    // The preface, empty settings, and `GET https://x/large`. It never opens its window.
    client
        .write(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0")
        .unwrap();
    client
        .write(b"\0\0\x0d\x01\x05\0\0\0\x01\x82\x87\x04\x06/large\x01\x01x")
        .unwrap();
    eventually("the request arrives", || !origin.seen("/large").is_empty());
    let metrics = shim.tls(authority.client(None));
    eventually("the connection is free", || {
        metrics
            .get("/_shim/metrics")
            .text()
            .contains(&format!("{BUSY} 0"))
    });
}
