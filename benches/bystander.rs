//! The longest that one caller waits while another takes all it can, or while the shim's tables are full.

use std::io::Read;
use std::net::{SocketAddr, TcpStream};
use std::process::Command;
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use rustls::ClientConnection;

use crate::figures::{milliseconds, report};
use crate::load::{id_of, under_load};
use crate::proxies::{Kind, Server, Setup, Tls};
use crate::support::*;

const ROUNDS: usize = 5;
const HEARTBEAT: &str = "/v1/agent/check/pass/service:web";
const GAP: Duration = Duration::from_millis(5);
/// For the hog's requests to take their effect, after it has sent the last.
const AFTERMATH: Duration = secs(2);
const MEMORY_CAP_KIB: u64 = 2 * 1024 * 1024;

pub fn hogs() {
    let consul = with_a_heartbeat(json!({}));
    let (hog, value) = (consul.net.host(66), value_of_400_kb());
    consul.put(LARGE_KEY, &value).ok();
    let heartbeat = consul.request("PUT", HEARTBEAT).with_body("");
    let large_write = consul.request("PUT", "/v1/kv/written").with_body(value);
    let setup = Setup::to(&consul.net, consul.address);
    let measure_at = |name: &str, address: SocketAddr, process: &Process| {
        let bystander = Api::at(address).from(consul.net.host(77)).keep_alive();
        let measure = |what: &str, request: &Message, hog: &dyn Fn() -> Box<dyn Send>| {
            longest_waits(
                &format!("{what}, {name}"),
                &consul,
                process,
                (&bystander, request),
                hog,
            );
        };
        measure("No hog", &heartbeat, &|| Box::new(()));
        measure("190 unread replies", &heartbeat, &|| {
            Box::new(leave_unread(
                address,
                hog,
                190,
                &consul.request("GET", LARGE_KEY),
            ))
        });
        measure("8 stalled uploads", &large_write, &|| {
            Box::new(Vec::from_iter(
                (0..8).map(|key| stall_upload(&Api::at(address).from(hog), key, 100)),
            ))
        });
    };
    measure_at("Consul alone", consul.address, consul.server.process());
    for kind in [Kind::Haproxy, Kind::Shim] {
        let proxy = Server::proxy_under(Command::new("env"), kind, &setup);
        measure_at(&format!("{kind:?}"), proxy.address, &proxy.process);
    }

    let shim = consul.unstarted_shim("");
    write_large_history(&shim.path("state"));
    let shim = shim.started();
    let bystander = shim.from(consul.net.host(77)).keep_alive();
    longest_waits(
        "12 history queries, Shim",
        &consul,
        shim.process(),
        (&bystander, &heartbeat),
        &|| {
            at_once(&shim.from(hog), 12, 12, |api, _| {
                drop(api.get("/_shim/history").ok())
            });
            Box::new(())
        },
    );
    println!(
        "The shim's peak memory: {:.1} MiB",
        shim.process().memory("VmHWM") as f64 / 1024.0
    );
}

pub fn handshakes() {
    let tls = Tls::with_rsa_4096();
    let files =
        json!({ "ports": { "https": HTTP_PORT + 1 }, "cert_file": tls.cert, "key_file": tls.key });
    let consul = with_a_heartbeat(files);
    let heartbeat = consul.request("PUT", HEARTBEAT).with_body("");
    let setup = Setup {
        tls: Some(&tls),
        ..Setup::to(
            &consul.net,
            SocketAddr::new(consul.address.ip(), HTTP_PORT + 1),
        )
    };
    for kind in [Kind::Haproxy, Kind::Shim] {
        let proxy = Server::proxy_under(Command::new("env"), kind, &setup);
        let on_new_connections = proxy.api.from(consul.net.host(77));
        for (how, bystander) in [
            ("kept", on_new_connections.keep_alive()),
            ("new", on_new_connections),
        ] {
            let label = format!("1,000 handshakes, on a {how} connection, {kind:?}");
            longest_waits(
                &label,
                &consul,
                &proxy.process,
                (&bystander, &heartbeat),
                &|| Box::new(start_handshakes(proxy.address, &tls, 1000)),
            );
        }
    }
}

/// The shim goes through its ledger every 5 s, and looks its entries up every minute.
pub fn full_ledger() {
    const ENTRIES: usize = 100_000;
    let consul = with_a_heartbeat(json!({}));
    let shim = consul.shim("--protect-owners --owner-lease 1h");
    under_load(&consul, &shim, || {
        at_once(&shim, 64, ENTRIES, |api, n| {
            api.register_in_catalog(&format!("node-{}", n / 10), [service(&id_of(n), "job")])
        });
    });
    assert_eq!(shim.metric("ledger_entries"), ENTRIES as f64);
    let fresh = consul.shim("");
    let heartbeat = consul.request("PUT", HEARTBEAT).with_body("");
    let paths = [
        ("Consul alone", consul.keep_alive()),
        ("an empty ledger", fresh.keep_alive()),
        ("a full ledger", shim.keep_alive()),
    ];
    under_load(&consul, &shim, || {
        thread::scope(|scope| {
            for (name, api) in &paths {
                let (heartbeat, shim) = (&heartbeat, shim.process());
                scope.spawn(move || {
                    let longest = |_| {
                        let started = Instant::now();
                        wait_until(shim, (api, heartbeat), || started.elapsed() > secs(60)).0
                    };
                    report(
                        &format!("The longest wait in a minute, {name}"),
                        "ms",
                        &[(); 3].map(longest),
                    );
                });
            }
        });
    });
}

fn with_a_heartbeat(config: Value) -> Consul {
    let consul = Consul::with(config);
    consul.register([service("web", "web").and(ttl_check("1h", "passing"))]);
    consul
}

/// `hog` gives what has to stay open.
fn longest_waits(
    label: &str,
    consul: &Consul,
    proxy: &Process,
    bystander: (&Api, &Message),
    hog: &dyn Fn() -> Box<dyn Send>,
) {
    let (mut longest, mut failures) = (Vec::new(), 0);
    for _ in 0..ROUNDS {
        bystander.0.send(bystander.1).ok();
        under_load(consul, consul, || {
            let (is_over, was_over) = std::sync::mpsc::channel::<()>();
            thread::scope(|scope| {
                let has_ended =
                    move || was_over.try_recv() != Err(std::sync::mpsc::TryRecvError::Empty);
                let waiting = scope.spawn(move || wait_until(proxy, bystander, has_ended));
                let _open = hog();
                sleep(AFTERMATH);
                drop(is_over);
                let (wait, failed) = waiting.join().unwrap();
                longest.push(wait);
                failures += failed;
            });
        });
        sleep(secs(1));
    }
    report(label, "ms", &longest);
    if failures > 0 {
        println!("    and {failures} of its requests failed");
    }
}

/// The longest wait in milliseconds, and how many requests failed.
fn wait_until(
    proxy: &Process,
    (api, request): (&Api, &Message),
    has_ended: impl Fn() -> bool,
) -> (f64, usize) {
    let (mut longest, mut failures) = (0.0, 0);
    while !has_ended() {
        let mut is_ok = false;
        let wait = milliseconds(|| {
            is_ok = api
                .try_send(request)
                .is_ok_and(|reply| reply.status() == 200)
        });
        longest = wait.max(longest);
        failures += usize::from(!is_ok);
        if proxy.memory("VmRSS") > MEMORY_CAP_KIB {
            proxy.signal(Signal::KILL);
            panic!("the proxy passed 2 GiB");
        }
        sleep(GAP);
    }
    (longest, failures)
}

/// Sends every hello before it reads any answer, and ends when the server has signed for them all.
fn start_handshakes(server: SocketAddr, tls: &Tls, count: usize) -> Vec<TcpStream> {
    let config = std::sync::Arc::new(tls.authority.client(None));
    let greet = |_| {
        let mut stream = TcpStream::connect(server).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        ClientConnection::new(config.clone(), "localhost".try_into().unwrap())
            .unwrap()
            .write_tls(&mut stream)
            .unwrap();
        stream
    };
    let mut streams: Vec<TcpStream> = (0..count).map(greet).collect();
    streams
        .iter_mut()
        .for_each(|stream| stream.read_exact(&mut [0]).unwrap());
    streams
}
