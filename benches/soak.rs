//! Ten minutes of IDs and tokens that never repeat. It fails unless everything levels off.

use std::thread;
use std::time::{Duration, Instant};

use crate::support::*;

const MINUTES: u64 = 10;

/// One pod's life, ending in each of the ways that the shim has to keep track of.
fn live_once(consul: &Consul, shim: &Shim, policy: &Value, id: &str) {
    let token = consul.issue(policy.clone());
    let caller = shim.token(&token).keep_alive();
    let ids = ["plain", "linked", "synced", "reaped", "rescued"].map(|it| format!("{id}-{it}"));
    let [plain, linked, synced, reaped, rescued] = &ids;
    caller.register([
        service(plain, "web"),
        with_sidecar(linked, "web"),
        service(reaped, "web"),
        service(rescued, "web"),
    ]);
    caller.register_in_catalog("k8s-sync", [service(synced, "web")]);
    let _hangs_up = shim
        .token(&token)
        .begin("GET", "/v1/catalog/nodes?index=99999999&wait=100ms");
    caller.get("/v1/health/service/web").ok();
    for id in [plain, &format!("{linked}-sidecar-proxy"), synced] {
        caller.deregister(id).ok();
    }
    consul.deregister(reaped).ok();
    consul.revoke(&token);
    caller.deregister(rescued).ok();
}

pub fn run() {
    let consul = Consul::with_acls();
    // Removals are remembered for ten minutes, so at the default bound they would still be growing.
    let shim = consul.shim("--max-recent 1000");
    let policy = consul
        .policy(r#"service_prefix "" { policy = "write" } node "k8s-sync" { policy = "write" }"#);
    let end = Instant::now() + secs(60 * MINUTES);
    let mut samples = Vec::new();
    thread::scope(|scope| {
        for client in 0..2 {
            let (consul, shim, policy) = (&consul, &shim, &policy);
            scope.spawn(move || {
                for life in (0..).take_while(|_| Instant::now() < end) {
                    live_once(consul, shim, policy, &format!("{client}-{life}"));
                    thread::sleep(Duration::from_millis(20));
                }
            });
        }
        println!("minute  deregisters  memory KiB  descriptors  state KiB  ledger");
        for minute in 1..=MINUTES {
            thread::sleep(secs(60));
            let state = std::fs::metadata(shim.path("state/state.redb"))
                .unwrap()
                .len()
                / 1024;
            let [memory, descriptors] = [
                shim.process().memory("VmRSS"),
                shim.process().descriptors() as u64,
            ];
            let done = shim.metric(r#"requests_total{route="deregister",code="2xx"}"#);
            println!(
                "{minute:>6} {done:>12} {memory:>11} {descriptors:>12} {state:>10} {:>7}",
                shim.metric("ledger_entries")
            );
            samples.push([memory, descriptors, state]);
        }
    });
    let peak =
        |minutes: &[[u64; 3]], column: usize| minutes.iter().map(|it| it[column]).max().unwrap();
    for (column, name) in ["memory", "descriptors", "state"].iter().enumerate() {
        let (before, last) = (peak(&samples[..7], column), peak(&samples[7..], column));
        assert!(
            last <= before + before / 10 + 8,
            "{name} still grows in the last three minutes"
        );
    }
    shim.reaches("ledger_entries", 0);
}
