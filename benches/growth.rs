//! What grows with the shim's tables.

use std::thread::sleep;

use crate::figures::report;
use crate::load::id_of;
use crate::support::*;

/// The shim's own CPU for a call, as its ledger, leases and queue fill. The shims share an agent, and take turns.
pub fn tables() {
    const CALLS: usize = 300;
    const SIZES: [usize; 3] = [1000, 10_000, 100_000];
    let consul = Consul::start();
    let mut worker = consul.join("worker", 2);
    consul.crash(&mut worker);
    let shims = SIZES.map(|entries| {
        let shim =
            consul.shim("--forward-proxy --protect-owners --owner-lease 1h --max-ledger 110000 --max-pending 110000");
        at_once(&shim, 64, entries, |api, n| {
            api.register_in_catalog(&format!("node-{}", n / 10), [service(&id_of(n), "job")])
        });
        at_once(&shim.proxying_to(worker.address), 64, entries, |api, n| {
            drop(api.deregister(&id_of(n)).ok().did("queued"))
        });
        assert!(shim.metric("ledger_entries").min(shim.metric("pending_removals")) >= entries as f64);
        shim
    });
    sleep(secs(5));
    let mut rounds: [[Vec<f64>; 3]; 3] = Default::default();
    for (size, shim) in shims.iter().enumerate().cycle().take(9 * SIZES.len()) {
        let api = shim.keep_alive();
        let microseconds = |call: &dyn Fn(&str)| {
            let before = shim.process().cpu_seconds();
            (0..CALLS).for_each(|n| call(&format!("web-{n}")));
            (shim.process().cpu_seconds() - before) * 1e6 / CALLS as f64
        };
        rounds[0][size].push(microseconds(&|id| api.register([service(id, "web")])));
        rounds[1][size].push(microseconds(&|id| drop(api.deregister(id).ok())));
        rounds[2][size].push(microseconds(&|_| drop(api.get("/_shim/metrics").ok())));
    }
    for (call, rounds) in ["register", "deregister", "scrape"].iter().zip(&rounds) {
        for (entries, rounds) in SIZES.iter().zip(rounds) {
            report(
                &format!("The shim's CPU for a {call}, {entries} entries"),
                "µs",
                rounds,
            );
        }
    }
}
