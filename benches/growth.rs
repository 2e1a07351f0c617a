//! What grows with the shim's tables, and with its agent.

use std::net::TcpListener;
use std::thread::sleep;

use crate::figures::report;
use crate::load::{id_of, restart_with};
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

/// What a shim that has no callers costs its agent, and itself.
pub fn idle() {
    const SECONDS: u64 = 40;
    for services in [100, 5000] {
        let mut consul = Consul::with_acls();
        restart_with(
            &mut consul.server,
            ROOT,
            (0..services).map(|n| service(&id_of(n), &format!("web-{}", n % 100))),
        );
        let percent = |processes: &[&Process]| {
            sleep(secs(5));
            let before: Vec<f64> = processes.iter().map(|it| it.cpu_seconds()).collect();
            sleep(secs(SECONDS));
            Vec::from_iter(
                processes
                    .iter()
                    .zip(before)
                    .map(|(it, before)| (it.cpu_seconds() - before) * 100.0 / SECONDS as f64),
            )
        };
        let alone = percent(&[consul.process()])[0];
        let shim = consul.shim("");
        let both = percent(&[consul.process(), shim.process()]);
        println!(
            "{services} services, % of a core: agent alone {alone:.2}, with the shim {:.2}, the shim {:.2}",
            both[0], both[1]
        );
    }
}

/// The worst case for the reaper: no check passes, so every instance is probed, and every one listens.
pub fn zombies() {
    const INSTANCES: usize = 5000;
    const SECONDS: u64 = 60;
    let mut consul = Consul::start();
    let listeners = Vec::from_iter(
        (0..INSTANCES).map(|_| TcpListener::bind(consul.net.unused_address()).unwrap()),
    );
    let app = |n: usize| {
        let (address, name) = (
            listeners[n].local_addr().unwrap(),
            format!("web-{}", n % 100),
        );
        service(&id_of(n), &name).and(json!({ "Address": address.ip(), "Port": address.port() }))
    };
    restart_with(&mut consul.server, "", (0..INSTANCES).map(app));
    let shim =
        consul.shim("--reap-dead-after 5m --reap-replaced-after 5m --reap-dead-nodes-after 1h");
    for check in [json!({}), ttl_check("1h", "critical")] {
        at_once(&shim, 8, INSTANCES, |api, n| {
            api.register([app(n).and(check.clone())])
        });
        let probes = || {
            listeners
                .iter()
                .for_each(|it| it.set_nonblocking(true).unwrap());
            listeners
                .iter()
                .map(|it| it.incoming().map_while(Result::ok).count())
                .sum::<usize>()
        };
        sleep(secs(10));
        let (_, before) = (
            probes(),
            [shim.process(), consul.process()].map(Process::cpu_seconds),
        );
        sleep(secs(SECONDS));
        let after = [shim.process(), consul.process()].map(Process::cpu_seconds);
        let [own, agents] = [0, 1].map(|it| (after[it] - before[it]) * 100.0 / SECONDS as f64);
        let rate = probes() as f64 / SECONDS as f64;
        println!(
            "{INSTANCES} instances with {check}, % of a core: the shim {own:.2}, its agent {agents:.2}; {rate:.0} probes a second"
        );
    }
}
