//! Whatever is not a deregister reaches Consul, and comes back, unchanged.

use std::thread;

use crate::support::*;

also_without_the_relay!(
    replies_equal_the_agents_own_across_the_api,
    requests_arrive_as_they_were_sent_but_for_hop_by_hop_headers,
    a_blocking_query_outlasts_every_timeout_and_ends_with_the_change,
    a_snapshot_goes_both_ways,
    large_bodies_pass_in_flat_memory,
    a_caller_that_hangs_up_frees_its_upstream_connection,
    a_request_that_arrived_whole_is_carried_out_although_its_sender_has_closed,
    it_starts_and_stays_up_while_the_agent_is_down,
    a_reply_that_breaks_off_is_not_passed_on_as_whole,
    only_a_read_is_sent_again_when_a_pooled_connection_breaks,
    the_consul_command_works_through_it,
);

#[test]
fn replies_equal_the_agents_own_across_the_api() {
    for consul in [Consul::start(), Consul::with_acls()] {
        consul.register([with_sidecar("web", "web")]);
        consul.put("/v1/kv/a%20b/c", "x".repeat(100_000)).ok();
        let shim = consul.shim("");
        let reads = "agent/services agent/checks agent/members agent/service/web agent/service/none catalog/nodes \
            catalog/services catalog/service/web?pretty catalog/datacenters health/service/web health/state/any \
            kv/a%20b/c kv/a%20b/c?raw kv/?keys kv/none kv//a kv/../x session/list status/leader status/peers query \
            event/list config/service-defaults acl/policies acl/token/self catalog/nodes?filter=( catalog/nodes?dc=none \
            agent/service/deregister/web catalog/deregister nothing ../ui/ ..";
        let others = [
            ("HEAD", "kv/a%20b/c"),
            ("OPTIONS", "agent/service/deregister/web"),
            ("POST", "agent/service/register"),
            ("DELETE", "agent/service/deregister/web"),
            ("DELETE", "kv/none"),
            ("PUT", "kv/a%20b/c?cas=0"),
            ("PUT", "txn"),
            ("PUT", "agent/service/register"),
            ("PATCH", "status/leader"),
        ];
        for (method, path) in reads
            .split_whitespace()
            .map(|path| ("GET", path))
            .chain(others)
        {
            for (token, encoding) in [
                (ROOT, "identity"),
                (ROOT, "gzip"),
                ("made-up", "gzip"),
                ("", "identity"),
            ] {
                let request = shim
                    .token(token)
                    .request(method, &format!("/v1/{path}"))
                    .with("Accept-Encoding", encoding);
                // Consul's own background writes can move an index between two calls.
                let differences = (0..5).map(|_| (consul.send(&request), shim.send(&request)));
                let differences: Vec<_> = differences
                    .take_while(|(a, b)| a.essence() != b.essence())
                    .collect();
                assert!(differences.len() < 5, "{request:?}\n{:#?}", differences[0]);
            }
        }
        consul.has(["web", "web-sidecar-proxy"]);
    }
}

#[test]
fn requests_arrive_as_they_were_sent_but_for_hop_by_hop_headers() {
    let net = Net::new();
    let origin = Double::origin(&net, |_| {
        let response = Message::response(418, "body")
            .with("Set-Cookie", "a")
            .with("Set-Cookie", "b");
        Reaction::Answer(
            response
                .with("Connection", "x-hop")
                .with("X-Hop", "1")
                .with("Keep-Alive", "timeout=5"),
        )
    });
    let shim = Shim::new(&net, origin.address, "").started();
    for (method, target) in [
        ("PUT", "/v1/kv/a%2fb/../%7E//c+d?x=%zz&&token=t&x"),
        ("GET", "/with-a-body?"),
        ("PURGE", "/x;y"),
        ("PUT", "/v1/agent/service/register?replace-existing-checks"),
    ] {
        let sent = Message::request(method, target)
            .with("X-Twice", "2")
            .with("X-Twice", "1")
            .with("X-Empty", "");
        let sent = sent
            .with("X-Forwarded-For", "a")
            .with_body(&b"{\"Name\": \"\xff\", \"Later\":1} "[..]);
        let hops = sent
            .clone()
            .with("Connection", "X-Hop")
            .with("X-Hop", "1")
            .with("Proxy-Authorization", "x");
        let response = shim.send(&hops.with("TE", "trailers"));
        let expected = Message::response(418, "body")
            .with("Set-Cookie", "a")
            .with("Set-Cookie", "b");
        assert_eq!(
            [response.essence(), shim.send(&sent).essence()],
            [expected.essence(), expected.essence()]
        );

        let mut expected = sent.clone();
        expected
            .headers
            .iter_mut()
            .filter(|it| it.0 == "Host")
            .for_each(|it| it.1 = origin.address.to_string());
        let arrived = origin.seen(target);
        assert_eq!(
            Vec::from_iter(arrived.iter().map(Message::essence)),
            [expected.essence(), expected.essence()]
        );
    }
    let mut chunked = Message::request("GET", "/chunked").with("Transfer-Encoding", "chunked");
    chunked.body = "2\r\nab\r\n1\r\nc\r\n0\r\n\r\n".into();
    shim.send(&chunked);
    assert_eq!(origin.seen("/chunked")[0].text(), "abc");
}

#[test]
fn a_blocking_query_outlasts_every_timeout_and_ends_with_the_change() {
    let consul = Consul::start();
    let shim =
        consul.shim("--header-timeout 1s --idle-timeout 1s --stall-timeout 1s --write-timeout 1s");
    consul.put("/v1/kv/key", "old").ok();
    let index = shim
        .get("/v1/kv/key")
        .header("X-Consul-Index")
        .unwrap()
        .to_owned();
    thread::scope(|scope| {
        let query = scope.spawn(|| shim.get(&format!("/v1/kv/key?raw&index={index}&wait=5m")));
        stays(secs(3), "the query is held", || !query.is_finished());
        consul.put("/v1/kv/key", "new").ok();
        assert_eq!(query.join().unwrap().ok().text(), "new");
    });
}

#[test]
fn monitor_lines_arrive_live() {
    let consul = Consul::start();
    let shim = consul.shim("");
    let mut monitor = shim.begin("GET", "/v1/agent/monitor?loglevel=debug");
    monitor.read_head().unwrap().ok();
    for marker in ["first-marker", "second-marker"] {
        consul.get(&format!("/v1/kv/{marker}"));
        while !String::from_utf8_lossy(&monitor.read_chunk().unwrap()).contains(marker) {}
    }
}

#[test]
fn a_snapshot_goes_both_ways() {
    let consul = Consul::start();
    let shim = consul.shim("");
    let noise: Vec<u8> = (0..400_000).map(|_| fastrand::u8(..)).collect();
    (0..5).for_each(|n| {
        drop(
            shim.send(
                &shim
                    .request("PUT", &format!("/v1/kv/{n}"))
                    .with_body(noise.clone()),
            )
            .ok(),
        )
    });
    let snapshot = shim.get("/v1/snapshot").ok().body;
    assert!(snapshot.len() > 1 << 20);
    shim.send(&shim.request("DELETE", "/v1/kv/?recurse")).ok();
    shim.send(&shim.request("PUT", "/v1/snapshot").with_body(snapshot))
        .ok();
    assert!(shim.get("/v1/kv/4?raw").body == noise);
}

#[test]
fn large_bodies_pass_in_flat_memory() {
    const SIZE: usize = 128 << 20;
    let net = Net::new();
    let origin = Double::origin(&net, |it| {
        Reaction::Answer(Message::response(200, "").with_body(it.request.body.clone()))
    });
    let shim = Shim::new(&net, origin.address, "").started();
    let before = shim.process().memory("VmHWM");
    assert_eq!(
        shim.send(&shim.request("PUT", "/v1/snapshot").with_body(vec![7; SIZE]))
            .body
            .len(),
        SIZE
    );
    assert!(shim.process().memory("VmHWM") - before < 8 * 1024);
}

#[test]
fn a_caller_that_hangs_up_frees_its_upstream_connection() {
    let consul = Consul::start();
    let shim = consul.shim("");
    let before = shim.process().descriptors();
    let callers: Vec<_> = (0..50)
        .map(|_| shim.begin("GET", "/v1/kv/none?index=99999&wait=10m"))
        .collect();
    eventually("the queries are parked", || {
        shim.process().descriptors() >= before + 95
    });
    drop(callers);
    eventually("both sides are closed", || {
        shim.process().descriptors() < before + 5
    });
}

#[test]
fn a_request_that_arrived_whole_is_carried_out_although_its_sender_has_closed() {
    let consul = Consul::start();
    let shim = consul.shim("");
    let send = |request: Message| {
        let mut stream = std::net::TcpStream::connect(shim.address).unwrap();
        std::io::Write::write_all(&mut stream, &request.to_bytes()).unwrap();
        stream.shutdown(std::net::Shutdown::Write).unwrap();
        Connection::over(stream)
    };
    for id in (0..10).map(|n| n.to_string()) {
        consul.register([service(&id, "web")]);
        drop(send(shim.deregistration(&id)));
        send(shim.request("PUT", "/v1/kv/key").with_body(id.clone()))
            .read()
            .unwrap()
            .ok();
        assert_eq!(
            send(shim.request("GET", "/v1/kv/key?raw"))
                .read()
                .unwrap()
                .text(),
            id
        );
    }
    consul.comes_to_have([]);
}

#[test]
fn it_starts_and_stays_up_while_the_agent_is_down() {
    let mut consul = Consul::start();
    consul.server.kill();
    let shim = consul.shim("");
    shim.get("/v1/status/leader").is(502).says(&format!(
        "cannot connect to http://{}: Connection refused",
        consul.address
    ));
    shim.get("/_shim/health").ok();
    shim.get("/_shim/ready").is(503).says("Connection refused");

    // The second time round, the pool holds connections to the process that was killed.
    for id in ["a", "b"] {
        consul.server.kill();
        consul.server.start();
        shim.put("/v1/kv/key", id).ok();
        shim.register(pair(id));
        shim.deregister(id).ok().mentions("linked");
        shim.get("/_shim/ready").ok();
    }
    consul.has([]);
}

#[test]
fn a_reply_that_breaks_off_is_not_passed_on_as_whole() {
    let net = Net::new();
    let origin = Double::origin(&net, |_| {
        Reaction::Close("HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nab\r\n".into())
    });
    let shim = Shim::new(&net, origin.address, "").started();
    assert!(shim.try_send(&shim.request("GET", "/v1/snapshot")).is_err());
}

#[test]
fn only_a_read_is_sent_again_when_a_pooled_connection_breaks() {
    let net = Net::new();
    let origin = Double::origin(&net, |it| match it.request.target() {
        "/breaks" => Reaction::Reset,
        _ => Reaction::Answer(Message::response(200, "")),
    });
    let shim = Shim::new(&net, origin.address, "").started();
    for (method, times) in [("PUT", 1), ("POST", 1), ("DELETE", 1), ("GET", 2)] {
        shim.get("/fills-the-pool").ok();
        shim.send(&shim.request(method, "/breaks"))
            .is(502)
            .says("broke");
        assert_eq!(
            origin.seen(&format!("{method} /breaks")).len(),
            times,
            "{method}"
        );
    }
}

#[test]
fn the_consul_command_works_through_it() {
    let consul = Consul::with_acls();
    let shim = Shim::new(&consul.net, consul.address, "");
    let address = shim.address.to_string();
    let shim = shim
        .variable("CONSUL_HTTP_ADDR", &address)
        .variable("CONSUL_SHIM_FALLBACK_TOKEN", consul.fallback_token().secret);
    let _shim = shim.started();
    let command = |token: &str, line: &str| {
        run(consul_command()
            .env("CONSUL_HTTP_ADDR", &address)
            .env("CONSUL_HTTP_TOKEN", token)
            .args(line.split(' ')))
        .exits(0)
    };
    command(ROOT, "members").says("server");
    command(ROOT, "kv put a/b c");
    assert_eq!(command(ROOT, "kv get a/b").stdout, "c\n");
    command(
        ROOT,
        &format!("snapshot save {}", consul.path("snapshot").display()),
    )
    .says("Saved and verified");

    let token = consul.token_for("web");
    command(&token.secret, "services register -name=web -id=a/b:c+d");
    consul.revoke(&token);
    consul.register([with_sidecar("api", "api")]);
    consul.register_in_catalog("k8s-sync", [service("synced", "db")]);
    command(&token.secret, "services deregister -id=a/b:c+d");
    command(ROOT, "services deregister -id=api-sidecar-proxy");
    command(ROOT, "services deregister -id=synced");
    assert_eq!(command(ROOT, "catalog services").stdout, "consul\n");
}
