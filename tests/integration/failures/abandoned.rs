//! Calls that wait in the socket's backlog while the shim is down, until their callers give up.

use std::net::TcpListener;

use crate::support::*;

/// A shim that has been stopped, and the socket that systemd would keep open for it.
struct Outage {
    shim: Shim,
    socket: TcpListener,
}

impl Outage {
    fn after(consul: &Consul, before: impl FnOnce(&Shim)) -> Self {
        let mut shim = consul.unstarted_shim("");
        let socket = TcpListener::bind(shim.address).unwrap();
        shim.start_on(&socket);
        before(&shim);
        shim.stop();
        Self { shim, socket }
    }

    fn abandon(&self, path: &str, body: impl ToString) {
        let request = self.shim.request("PUT", path).with_body(body.to_string());
        self.shim
            .connect()
            .unwrap()
            .write(request.to_bytes())
            .unwrap();
    }

    fn abandon_deregister(&self, id: &str) {
        self.abandon(&format!("/v1/agent/service/deregister/{id}"), "");
    }

    /// Waits until the shim has answered so many writes.
    fn end(mut self, calls: usize) -> Shim {
        self.shim.start_on(&self.socket);
        let answered = |route: &str, code: &str| {
            self.shim.metric(&format!(
                r#"requests_total{{route="{route}",code="{code}"}}"#
            ))
        };
        eventually("the backlog is served", || {
            let counts = ["register", "deregister"]
                .map(|route| answered(route, "2xx") + answered(route, "5xx"));
            counts.iter().sum::<f64>() + answered("pass", "5xx") == calls as f64
        });
        self.shim
    }
}

fn on_port(id: &str, port: u16) -> Value {
    service(id, id).and(json!({ "Port": port }))
}

#[test]
fn a_deregister_whose_caller_had_gone_removes_only_the_instance_that_was_meant() {
    let consul = Consul::start();
    let listener = TcpListener::bind(consul.net.unused_address()).unwrap();
    let at = listener.local_addr().unwrap();
    let listening = on_port("restarted", at.port()).and(json!({ "Address": at.ip() }));
    let passing = on_port("passing", 1).and(ttl_check("10m", "passing"));
    consul.register([on_port("around", 1), on_port("around-moved", 1)]);
    let outage = Outage::after(&consul, |shim| {
        shim.register([
            on_port("moved", 1),
            on_port("stopped", 1),
            listening.clone(),
            passing.clone(),
        ]);
        shim.register_in_catalog("k8s", [on_port("synced", 1), on_port("synced-moved", 1)]);
    });
    let ids = [
        "around",
        "around-moved",
        "moved",
        "new",
        "passing",
        "restarted",
        "stopped",
        "elsewhere",
    ];
    ids.into_iter().for_each(|id| outage.abandon_deregister(id));
    for id in ["synced", "synced-moved"] {
        outage.abandon(
            "/v1/catalog/deregister",
            json!({ "Node": "k8s", "ServiceID": id }),
        );
    }
    outage.abandon("/v1/catalog/deregister", json!({ "Node": "k8s" }));
    consul.register([
        on_port("moved", 2),
        on_port("around-moved", 2),
        on_port("new", 2),
        listening,
        passing,
    ]);
    consul.register_in_catalog("k8s", [on_port("synced-moved", 2), on_port("elsewhere", 2)]);

    let shim = outage.end(ids.len() + 3);
    consul.has(["around-moved", "moved", "new", "passing", "restarted"]);
    assert_eq!(consul.rows("k8s"), ["elsewhere", "synced-moved"]);
    shim.logs(r#"id="moved" actions="" skipped="changed""#);
}

#[test]
fn a_register_whose_caller_had_gone_replaces_no_newer_instance() {
    let consul = Consul::start();
    let outage = Outage::after(&consul, |shim| shim.register([on_port("known", 1)]));
    for id in ["known", "overtaken", "short-lived", "waiting"] {
        outage.abandon("/v1/agent/service/register", on_port(id, 2));
    }
    outage.abandon_deregister("short-lived");
    consul.register([on_port("overtaken", 3)]);

    let _shim = outage.end(5);
    consul.has(["known", "overtaken", "waiting"]);
    let port_of = |id: &str| consul.get(&format!("/v1/agent/service/{id}")).json()["Port"].clone();
    assert_eq!(["known", "overtaken"].map(port_of), [2, 3]);
}

#[test]
fn no_newer_instance_goes_as_the_link_of_an_old_one() {
    let consul = Consul::start();
    let nested =
        |port| on_port("nest", port).and(json!({ "Connect": { "SidecarService": { "Port": 3 } } }));
    let outage = Outage::after(&consul, |shim| {
        shim.register(
            [nested(1)]
                .into_iter()
                .chain(pair("apart"))
                .chain(pair("reversed"))
                .chain(pair("stopped")),
        );
    });
    for id in [
        "nest-sidecar-proxy",
        "apart-proxy",
        "reversed",
        "stopped-proxy",
    ] {
        outage.abandon_deregister(id);
    }
    let ([apart, _], [_, reversed_proxy]) = (pair("apart"), pair("reversed"));
    consul.register([
        nested(2),
        apart.and(json!({ "Port": 2 })),
        reversed_proxy.and(json!({ "Port": 2 })),
    ]);

    let _shim = outage.end(4);
    consul.has([
        "apart",
        "apart-proxy",
        "nest",
        "nest-sidecar-proxy",
        "reversed",
        "reversed-proxy",
    ]);
}

#[test]
fn checks_get_their_time_to_tell_a_dead_instance_from_a_new_one() {
    let consul = Consul::start();
    let with_ttl = |id: &str, ttl: &str, status: &str| on_port(id, 1).and(ttl_check(ttl, status));
    let outage = Outage::after(&consul, |shim| {
        shim.register([
            with_ttl("dead", "4s", "passing"),
            with_ttl("starting", "4s", "passing"),
        ]);
    });
    ["dead", "starting"]
        .into_iter()
        .for_each(|id| outage.abandon_deregister(id));
    outage.abandon(
        "/v1/agent/service/register",
        with_ttl("short-lived", "10m", "passing"),
    );
    outage.abandon_deregister("short-lived");
    consul.deregister("starting").ok();
    consul.register([with_ttl("starting", "4s", "critical")]);

    let shim = outage.end(4);
    eventually("the queue has decided", || {
        consul.put("/v1/agent/check/pass/service:starting", "").ok();
        shim.metric("pending_removals") == 0.0
    });
    consul.has(["starting"]);
}

#[test]
fn no_other_write_whose_caller_had_gone_overwrites_a_newer_one() {
    let consul = Consul::start();
    let outage = Outage::after(&consul, |shim| {
        shim.register([on_port("web", 1).and(ttl_check("10m", "passing"))])
    });
    let in_catalog = |id, port| json!({ "Node": "k8s", "Address": "127.0.0.1", "Service": { "ID": id, "Service": id, "Port": port } });
    let writes = [
        ("/v1/agent/check/deregister/service:web", json!({})),
        (
            "/v1/agent/check/register",
            json!({ "ID": "old", "Name": "old", "ServiceID": "web", "TTL": "10m" }),
        ),
        ("/v1/agent/check/fail/service:web", json!({})),
        ("/v1/agent/service/maintenance/web?enable=true", json!({})),
        ("/v1/kv/key", json!("old")),
        ("/v1/catalog/register", in_catalog("synced", 1)),
        ("/v1/catalog/register", in_catalog("waiting", 1)),
    ];
    writes
        .iter()
        .for_each(|(path, body)| outage.abandon(path, body));
    consul.register([on_port("web", 2).and(ttl_check("10m", "passing"))]);
    consul
        .put("/v1/catalog/register", in_catalog("synced", 2).to_string())
        .ok();
    consul.put("/v1/kv/key", "new").ok();

    let _shim = outage.end(writes.len());
    let checks = consul.get("/v1/agent/checks").json();
    assert_eq!(
        (
            checks.as_object().unwrap().len(),
            &checks["service:web"]["Status"]
        ),
        (1, &json!("passing"))
    );
    assert_eq!(consul.get("/v1/kv/key?raw").text(), "new");
    let entries = &consul.get("/v1/catalog/node/k8s").json()["Services"];
    assert_eq!(
        [&entries["synced"]["Port"], &entries["waiting"]["Port"]],
        [2, 1]
    );
}

#[test]
fn a_caller_that_is_still_waiting_is_served_as_usual() {
    let consul = Consul::start();
    let outage = Outage::after(&consul, |_| {});
    consul.register([service("web", "web").and(ttl_check("10m", "passing"))]);
    let mut waiting = outage.shim.begin("PUT", "/v1/agent/service/deregister/web");
    let _shim = outage.end(1);
    waiting.read().unwrap().ok();
    consul.has([]);
}

#[test]
fn if_the_agent_is_away_too_the_removal_is_queued() {
    let mut consul = Consul::start();
    let outage = Outage::after(&consul, |shim| {
        shim.register([on_port("stopped", 1), on_port("moved", 1)])
    });
    ["stopped", "moved"]
        .into_iter()
        .for_each(|id| outage.abandon_deregister(id));
    consul.register([on_port("moved", 2)]);
    consul.server.kill();
    let shim = outage.end(2);
    consul.server.start();
    shim.reaches("pending_removals", 0);
    consul.has(["moved"]);
}
