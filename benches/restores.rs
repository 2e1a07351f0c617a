//! What keeping definitions costs, and how a crowded agent gets its instances back.

use std::net::TcpListener;
use std::thread::sleep;
use std::time::{Duration, Instant};

use crate::load::{id_of, own_calls, under_load};
use crate::support::*;

const MIB: f64 = 1024.0 * 1024.0;

/// The second shim has next to no room for definitions, so the difference is what they take.
pub fn definitions() {
    for instances in [10_000, 100_000] {
        let all = Footprint::of(instances, "");
        let rest = Footprint::of(instances, "--max-definitions-mib 1");
        assert_eq!(all.definitions, instances);
        println!(
            "{instances} definitions count as {:.0} MiB. Memory {:.0} MiB, and {:.0} without them. Disk {:.0} MiB, and {:.0} without them",
            all.counted_mib, all.memory_mib, rest.memory_mib, all.disk_mib, rest.disk_mib
        );
    }
}

struct Footprint {
    definitions: usize,
    counted_mib: f64,
    memory_mib: f64,
    disk_mib: f64,
}

impl Footprint {
    /// Each shim has a new agent, since one that takes every register twice can pass the memory cap.
    fn of(instances: usize, flags: &str) -> Self {
        let consul = Consul::start();
        let shim = consul.shim(flags);
        under_load(&consul, &shim, || {
            at_once(&shim, 64, instances, |api, n| {
                drop(api.put("/v1/catalog/register", entry_with_check(n)).ok())
            })
        });
        sleep(secs(3));
        let state = std::fs::metadata(shim.path("state/state.redb")).unwrap();
        Self {
            definitions: shim.metric("definitions") as usize,
            counted_mib: shim.metric("definition_bytes") / MIB,
            memory_mib: shim.process().memory("VmRSS") as f64 / 1024.0,
            disk_mib: state.len() as f64 / MIB,
        }
    }
}

fn entry_with_check(n: usize) -> Value {
    let id = id_of(n);
    let more = json!({ "Tags": ["http", "traefik.enable=true"], "Meta": { "version": "1.24.3" } });
    let check = json!({ "CheckID": format!("ready:{id}"), "Name": "Ready", "ServiceID": id, "Status": "passing" });
    catalog_entry(&format!("node-{}", n / 10), service(&id, "job").and(more))
        .and(json!({ "Check": check }))
}

/// The registers that first fill the agent show what the same work costs when apps do it.
pub fn wiped_agent() {
    const INSTANCES: usize = 5000;
    const PATIENCE: Duration = Duration::from_secs(240);
    let consul = Consul::with_acls();
    let mut worker = consul.join("worker", 2);
    let shim = consul.shim_for(worker.address, "");
    let listeners = Vec::from_iter(
        (0..INSTANCES).map(|_| TcpListener::bind(consul.net.unused_address()).unwrap()),
    );
    let app = |n: usize| {
        let address = listeners[n].local_addr().unwrap();
        service(&id_of(n), &format!("web-{}", n % 100))
            .and(json!({ "Address": address.ip(), "Port": address.port() }))
    };
    let caller = shim.token(consul.token_for("web"));
    let registers = under_load(&worker, &shim.token(ROOT), || {
        at_once(&caller, 4, INSTANCES, |api, n| api.register([app(n)]))
    });
    println!("Four callers register {INSTANCES}: {registers}");

    sleep(secs(5));
    consul.crash(&mut worker);
    worker.wipe();
    worker.start();
    let restored =
        || shim.metric(r#"restores_total{reason="agent-restarted",outcome="restored"}"#) as usize;
    let (deadline, cpu_before) = (Instant::now() + PATIENCE, shim.process().cpu_seconds());
    let restores = under_load(&worker, &shim.token(ROOT), || {
        while restored() < INSTANCES && Instant::now() < deadline {
            sleep(secs(1));
        }
    });
    println!("The shim restores {}: {restores}", restored());
    println!(
        "Its CPU: {:.1} s",
        shim.process().cpu_seconds() - cpu_before
    );
    eventually("the catalog has them", || {
        consul.rows("worker").len() == INSTANCES
    });
    own_calls(&shim);
}
