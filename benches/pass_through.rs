//! The time and memory that a request which is only passed through costs, beside HAProxy and nginx.

use std::thread::sleep;
use std::time::{Duration, Instant};

use crate::cpu::READ;
use crate::figures::{milliseconds, quantile, report};
use crate::proxies::{KINDS, Kind, LOAD_CORE, Server, Setup, pin};
use crate::support::*;

/// Every path gets 400 requests a second, in turns, so that they all meet the same noise.
pub fn latency() {
    const ROUNDS: usize = 15;
    const PER_ROUND: usize = 2000;
    const GAP: Duration = Duration::from_micros(500);
    let consul = Consul::start();
    consul.register([service("web", "web")]);
    let proxies = KINDS.map(|kind| Server::proxy(kind, &Setup::to(&consul.net, consul.address)));
    [consul.process().id(), std::process::id()]
        .into_iter()
        .for_each(|it| pin(it, LOAD_CORE));
    let paths: Vec<Api> = [consul.address]
        .into_iter()
        .chain(proxies.iter().map(|it| it.address))
        .map(|it| Api::at(it).keep_alive())
        .collect();
    let (request, mut order) = (consul.request("GET", READ), Vec::from_iter(0..paths.len()));
    let mut added = KINDS.map(|_| [Vec::new(), Vec::new()]);
    for _ in 0..ROUNDS {
        let (mut samples, mut due) = (vec![Vec::new(); paths.len()], Instant::now());
        for _ in 0..PER_ROUND {
            fastrand::shuffle(&mut order);
            for &path in &order {
                due += GAP;
                sleep(due.saturating_duration_since(Instant::now()));
                samples[path].push(1000.0 * milliseconds(|| drop(paths[path].send(&request).ok())));
            }
        }
        for (added, proxied) in added.iter_mut().zip(&samples[1..]) {
            for (added, share) in added.iter_mut().zip([0.5, 0.99]) {
                added.push(quantile(proxied, share) - quantile(&samples[0], share));
            }
        }
    }
    pin(std::process::id(), "0-1");
    for (kind, [p50, p99]) in KINDS.iter().zip(&added) {
        report(&format!("Added p50 latency, {kind:?}"), "µs", p50);
        report(&format!("Added p99 latency, {kind:?}"), "µs", p99);
    }
    let [_, [_, haproxy], _, [_, shim]] = &added;
    report(
        "The shim's p99 less HAProxy's",
        "µs",
        &Vec::from_iter(shim.iter().zip(haproxy).map(|(a, b)| a - b)),
    );
}

pub fn memory() {
    const PARKED: usize = 3000;
    let consul = Consul::with(json!({ "limits": { "http_max_conns_per_client": 10_000 } }));
    let mut figures = KINDS.map(|_| [Vec::new(), Vec::new()]);
    for _ in 0..3 {
        for (kind, [idle, parked]) in KINDS.into_iter().zip(&mut figures) {
            consul.put("/v1/kv/key", "old").ok();
            let index = consul
                .get("/v1/kv/key")
                .header("X-Consul-Index")
                .unwrap()
                .to_owned();
            let proxy = Server::proxy(kind, &Setup::to(&consul.net, consul.address));
            // Long enough for the shim's background loops to have run.
            sleep(secs(if kind == Kind::Shim { 6 } else { 1 }));
            let before = proxy.process.memory("VmRSS") as f64;
            let caller = Api::at(proxy.address).token("00000000-0000-0000-0000-000000000000");
            let callers: Vec<_> = (0..PARKED)
                .map(|_| caller.begin("GET", &format!("/v1/kv/key?index={index}&wait=10m")))
                .collect();
            eventually("the queries are parked", || {
                proxy.process.descriptors() > 2 * PARKED
            });
            sleep(secs(1));
            idle.push(before / 1024.0);
            parked.push((proxy.process.memory("VmRSS") as f64 - before) / PARKED as f64);
            consul.put("/v1/kv/key", "new").ok();
            callers
                .into_iter()
                .for_each(|mut it| drop(it.read().unwrap().ok()));
        }
    }
    for (kind, [idle, parked]) in KINDS.iter().zip(&figures) {
        report(&format!("Idle memory, {kind:?}"), "MiB", idle);
        report(&format!("Memory per parked query, {kind:?}"), "KiB", parked);
    }
}
