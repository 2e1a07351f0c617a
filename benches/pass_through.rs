//! What a request that is only passed through costs, beside HAProxy and nginx.

use std::process::Command;
use std::thread::sleep;
use std::time::{Duration, Instant};

use crate::figures::{milliseconds, quantile, ratios, report};
use crate::proxies::{KINDS, Kind, LOAD_CORE, Server, pin, pinned};
use crate::support::*;

const READ: &str = "/v1/health/service/web?passing=1";

/// Loads a server over 64 connections, with the Go client's headers. Returns how many requests it answered.
fn load(server: &Server, seconds: u32) -> f64 {
    let mut wrk = pinned(LOAD_CORE);
    wrk.args(["wrk", "-t1", "-c64", &format!("-d{seconds}s"), &format!("http://{}{READ}", server.address)]);
    for header in [
        "User-Agent: Go-http-client/1.1",
        "Accept-Encoding: gzip",
        "X-Consul-Token: 00000000-0000-0000-0000-000000000000",
    ] {
        wrk.args(["-H", header]);
    }
    let output = run(&mut wrk).exits(0).stdout;
    assert!(!output.contains("Non-2xx"), "{output}");
    output.lines().find_map(|line| line.trim().split_once(" requests in")).unwrap().0.parse().unwrap()
}

pub fn cpu() {
    const ROUNDS: usize = 41;
    let net = Net::new();
    let origin = Server::static_origin(&net);
    let proxies = KINDS.map(|kind| Server::proxy(kind, &net, origin.address));
    let mut costs = KINDS.map(|_| Vec::new());
    for round in 0..=ROUNDS {
        for turn in (0..KINDS.len()).map(|it| (it + round) % KINDS.len()) {
            let before = proxies[turn].cpu_time();
            let requests = load(&proxies[turn], 1);
            // The first round warms up.
            costs[turn].extend((round > 0).then(|| (proxies[turn].cpu_time() - before) / requests));
        }
    }
    KINDS.iter().zip(&costs).for_each(|(kind, cost)| report(&format!("CPU per request, {kind:?}"), "µs", cost));
    let [_, haproxy, nginx, shim] = &costs;
    report("The shim over HAProxy", "×", &ratios(shim, haproxy));
    report("The shim over nginx", "×", &ratios(shim, nginx));
}

/// Each count is the difference between a long and a short run, which leaves out the start.
pub fn counts() {
    let net = Net::new();
    let origin = Server::static_origin(&net);
    let per_request = |kind: Kind, tool: &[&str], total_in: fn(&str) -> Option<&str>| {
        let [short, long] = [1, 4].map(|seconds| {
            let mut command = Command::new(tool[0]);
            command.args(&tool[1..]);
            let mut proxy = Server::proxy_under(command, kind, &net, origin.address);
            let requests = load(&proxy, seconds);
            proxy.process.signal(Signal::TERM);
            proxy.process.wait();
            let total = || proxy.process.log().lines().find_map(total_in)?.replace(',', "").parse::<f64>().ok();
            eventually("the tool reports", || total().is_some());
            (total().unwrap(), requests)
        });
        (long.0 - short.0) / (long.1 - short.1)
    };
    for kind in KINDS {
        let calls = per_request(kind, &["strace", "-Dfc", "-Ucalls"], |line| line.trim().strip_suffix(" total"));
        println!("System calls per request, {kind:?}: {calls:.2}");
    }
    let allocations = per_request(Kind::Shim, &["valgrind", "--undef-value-errors=no", "--leak-check=no"], |line| {
        line.split_once("total heap usage: ")?.1.split(' ').next()
    });
    println!("Allocations per request, Shim: {allocations:.1}");
}

/// Every path gets 400 requests a second, in turns, so that they all meet the same noise.
pub fn latency() {
    const ROUNDS: usize = 15;
    const PER_ROUND: usize = 2000;
    const GAP: Duration = Duration::from_micros(500);
    let consul = Consul::start();
    consul.register([service("web", "web")]);
    let proxies = KINDS.map(|kind| Server::proxy(kind, &consul.net, consul.address));
    [consul.process().id(), std::process::id()].into_iter().for_each(|it| pin(it, LOAD_CORE));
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
    report("The shim's p99 less HAProxy's", "µs", &Vec::from_iter(shim.iter().zip(haproxy).map(|(a, b)| a - b)));
}

pub fn memory() {
    const PARKED: usize = 3000;
    let consul = Consul::with(json!({ "limits": { "http_max_conns_per_client": 10_000 } }));
    let mut figures = KINDS.map(|_| [Vec::new(), Vec::new()]);
    for _ in 0..3 {
        for (kind, [idle, parked]) in KINDS.into_iter().zip(&mut figures) {
            consul.put("/v1/kv/key", "old").ok();
            let index = consul.get("/v1/kv/key").header("X-Consul-Index").unwrap().to_owned();
            let proxy = Server::proxy(kind, &consul.net, consul.address);
            // Long enough for the shim's background loops to have run.
            sleep(secs(if kind == Kind::Shim { 6 } else { 1 }));
            let before = proxy.process.memory("VmRSS") as f64;
            let caller = Api::at(proxy.address).token("00000000-0000-0000-0000-000000000000");
            let callers: Vec<_> =
                (0..PARKED).map(|_| caller.begin("GET", &format!("/v1/kv/key?index={index}&wait=10m"))).collect();
            eventually("the queries are parked", || proxy.process.descriptors() > 2 * PARKED);
            sleep(secs(1));
            idle.push(before / 1024.0);
            parked.push((proxy.process.memory("VmRSS") as f64 - before) / PARKED as f64);
            consul.put("/v1/kv/key", "new").ok();
            callers.into_iter().for_each(|mut it| drop(it.read().unwrap().ok()));
        }
    }
    for (kind, [idle, parked]) in KINDS.iter().zip(&figures) {
        report(&format!("Idle memory, {kind:?}"), "MiB", idle);
        report(&format!("Memory per parked query, {kind:?}"), "KiB", parked);
    }
}
