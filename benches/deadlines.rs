//! How long the repairs take that somebody is waiting for.

use crate::figures::{milliseconds, report};
use crate::support::*;

pub fn run() {
    let consul = Consul::with(
        Consul::acls().and(json!({ "limits": { "http_max_conns_per_client": 1000 } })),
    );
    let mut worker = consul.join("worker", 2);
    let mut shim = consul.shim("--forward-proxy --orphan-grace 1ms");
    let mesos = shim
        .proxying_to(worker.address)
        .token(consul.token_for("web"));
    let ids: Vec<String> = (0..20).map(|n| format!("task-{n}")).collect();
    let [mut deregisters, mut returns, mut orphans, mut exits] = [const { Vec::new() }; 4];
    for _ in 0..5 {
        mesos.register(ids.iter().map(|id| service(id, "web")));
        consul.crash(&mut worker);
        let switched_off = Blackhole::at(worker.address);
        deregisters.push(milliseconds(|| {
            ids.iter().for_each(|id| drop(mesos.deregister(id).ok()))
        }));
        drop(switched_off);

        shim.crash_and_restart();
        worker.spawn();
        eventually("the node is alive", || {
            consul.health_of("worker").as_deref() == Some("passing")
        });
        returns.push(milliseconds(|| worker.comes_to_have([])));

        shim.token(ROOT).register([with_sidecar("web", "web")]);
        std::thread::sleep(std::time::Duration::from_millis(fastrand::u64(300..2300)));
        consul.deregister("web-sidecar-proxy").ok();
        orphans.push(milliseconds(|| consul.comes_to_have([])));

        let _parked: Vec<_> = (0..100)
            .map(|_| shim.begin("GET", "/v1/catalog/nodes?index=999999"))
            .collect();
        shim.reaches(r#"upstream_connections{state="busy"}"#, 100);
        exits.push(milliseconds(|| shim.stop()));
        shim.start();
    }
    report(
        "Twenty deregisters for a switched-off worker",
        "ms",
        &deregisters,
    );
    report(
        "From its node being alive to all twenty being gone",
        "ms",
        &returns,
    );
    report(
        "From a sidecar going to its destination, no grace",
        "ms",
        &orphans,
    );
    report(
        "From SIGTERM to exit, with 100 parked queries",
        "ms",
        &exits,
    );
}
