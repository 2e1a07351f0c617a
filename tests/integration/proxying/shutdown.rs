//! SIGTERM, and restarts under systemd.

use std::net::TcpListener;
use std::os::unix::net::UnixDatagram;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;

use crate::support::*;

also_without_the_relay!(
    sigterm_finishes_writes_ends_parked_queries_and_flushes_the_store,
    neither_an_endless_stream_nor_a_silent_agent_keeps_it_from_exiting,
    with_socket_activation_a_restart_refuses_no_connection,
    a_reply_at_shutdown_says_that_it_is_the_last,
);

#[test]
fn sigterm_finishes_writes_ends_parked_queries_and_flushes_the_store() {
    let consul = Consul::start();
    let double = Double::to(&consul.net, consul.address);
    let mut shim = consul.shim_for(double.address, "");
    shim.register(pair("web"));
    let gate = Gate::default();
    double.script(gate.before("PUT", "/v1/agent/service/deregister/web"));
    let mut idle = shim.begin("GET", "/v1/status/leader");
    idle.read().unwrap().ok();
    let mut parked = shim.begin("GET", "/v1/kv/key?index=99999&wait=10m");
    let mut write = shim.begin("PUT", "/v1/agent/service/deregister/web");
    gate.wait_for_arrival();
    eventually("the query is parked", || {
        double.seen("index=99999").len() == 1
    });
    shim.register([service("last-moment", "api")]);

    shim.process().signal(Signal::TERM);
    assert_eq!(
        parked.read().unwrap().is(503).header("Retry-After"),
        Some("1")
    );
    eventually("it stops accepting", || shim.connect().is_err());
    gate.open();
    write.read().unwrap().ok().mentions("linked");
    shim.wait_for_exit();
    assert!(idle.gets_closed() && !shim.log().contains("unfinished"));
    consul.has(["last-moment"]);
    shim.start();
    assert_eq!(shim.metric("ledger_entries"), 1.0);
}

#[test]
fn neither_an_endless_stream_nor_a_silent_agent_keeps_it_from_exiting() {
    let consul = Consul::start();
    let mut shim = consul.shim("");
    let mut monitor = shim.begin("GET", "/v1/agent/monitor");
    monitor.read_head().unwrap().ok();
    shim.stop();
    assert!(!shim.log().contains("unfinished"));

    let silent = Double::origin(&consul.net, |_| Reaction::Stall);
    let mut shim = Shim::new(&consul.net, silent.address, "").started();
    let _write = shim.begin("PUT", "/v1/kv/key");
    eventually("the write is sent", || silent.seen("PUT ").len() == 1);
    shim.stop();
    assert!(shim.log().contains("unfinished"));
}

#[test]
fn with_socket_activation_a_restart_refuses_no_connection() {
    let consul = Consul::start();
    let notifications = UnixDatagram::bind(consul.path("notify")).unwrap();
    notifications.set_read_timeout(Some(PATIENCE)).unwrap();
    let mut shim =
        Shim::new(&consul.net, consul.address, "").variable("NOTIFY_SOCKET", consul.path("notify"));
    let socket = TcpListener::bind(shim.address).unwrap();
    let (caller, done) = (shim.anonymous(), AtomicBool::new(false));
    let notified = |state: &str| {
        let mut buffer = [0; 64];
        let length = notifications.recv(&mut buffer).unwrap();
        assert_eq!(String::from_utf8_lossy(&buffer[..length]).trim(), state);
    };
    thread::scope(|scope| {
        let traffic = scope.spawn(|| {
            while !done.load(Relaxed) {
                caller.put("/v1/kv/key", "value").ok();
            }
        });
        for restarts_left in (0..4).rev() {
            shim.start_on(&socket);
            notified("READY=1");
            eventually("it is serving", || {
                shim.metric(r#"requests_total{route="pass",code="2xx"}"#) > 5.0
            });
            if restarts_left > 0 {
                shim.stop();
                notified("STOPPING=1");
            }
        }
        done.store(true, Relaxed);
        traffic.join().unwrap();
    });
}

#[test]
fn a_reply_at_shutdown_says_that_it_is_the_last() {
    let consul = Consul::start();
    let double = Double::to(&consul.net, consul.address);
    let (mut shim, gate) = (consul.shim_for(double.address, ""), Gate::default());
    double.script(gate.before("PUT", "/v1/kv/key"));
    let mut write = shim.begin("PUT", "/v1/kv/key");
    gate.wait_for_arrival();
    shim.process().signal(Signal::TERM);
    eventually("it stops accepting", || shim.connect().is_err());
    gate.open();
    assert_eq!(
        write.read().unwrap().ok().header("Connection"),
        Some("close")
    );
    assert!(write.gets_closed());
    shim.wait_for_exit();
}
