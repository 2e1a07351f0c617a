//! Storms of deregisters, direct and through the shim, each on an agent of its own.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Instant;

use crate::load::{Load, fill_catalog, id_of, own_calls, restart_with, under_load};
use crate::support::*;

/// Every caller has a connection of its own, and gives up on none. Returns how many got 200.
fn deregister_all(api: &Api, callers: usize, ids: &[String]) -> usize {
    let accepted = AtomicUsize::new(0);
    at_once(api, callers, ids.len(), |api, n| {
        let is_ok = api
            .try_send(&api.deregistration(&ids[n]))
            .is_ok_and(|it| it.status() == 200);
        accepted.fetch_add(usize::from(is_ok), Relaxed);
    });
    accepted.into_inner()
}

fn compare(label: &str, [direct, proxied]: [Load; 2]) {
    println!("{label}, direct: {direct}\n{label}, through the shim: {proxied}");
    let (time, cpu) = (
        proxied.seconds / direct.seconds,
        proxied.agent_cpu / direct.agent_cpu,
    );
    println!("{label}: {time:.2}× the time, {cpu:.2}× the agent's CPU");
}

/// Half of the agent's services are sidecars.
pub fn sidecars() {
    const REMOVED: usize = 500;
    let sidecars: Vec<String> = (0..REMOVED).map(|n| id_of(n) + "-sidecar-proxy").collect();
    let families: Vec<String> = sidecars
        .iter()
        .cloned()
        .chain((0..REMOVED).map(id_of))
        .collect();
    for services in [2500, 5000] {
        let run = |ids: &[String], is_proxied: bool| {
            let mut consul =
                Consul::with(Consul::acls().and(json!({ "connect": { "enabled": true } })));
            let token = consul.token_for("web").secret;
            let family = |n: usize| {
                let (id, name) = (id_of(n), format!("web-{}", n % 100));
                [
                    service(&id, &name),
                    proxy(&format!("{id}-sidecar-proxy"), &id, &name),
                ]
            };
            restart_with(
                &mut consul.server,
                &token,
                (0..services / 2).flat_map(family),
            );
            let shim = is_proxied.then(|| consul.shim(""));
            let api = shim.as_deref().unwrap_or(&consul).token(&token);
            std::thread::sleep(secs(8));
            let removed = if is_proxied { &families } else { ids };
            let load = under_load(&consul, &api, || {
                assert_eq!(deregister_all(&api, 150, ids), ids.len());
                for id in &removed[ids.len()..] {
                    eventually_within(secs(300), id, || {
                        consul.get(&format!("/v1/agent/service/{id}")).status() == 404
                    });
                }
            });
            let left = services - removed.len();
            eventually("they have gone", || {
                consul.services().len() == left && consul.rows("server").len() == left
            });
            shim.iter().for_each(own_calls);
            load
        };
        println!(
            "500 whole families of {services} services, direct: {}",
            run(&families, false)
        );
        for _ in 0..3 {
            compare(
                &format!("500 sidecars of {services} services"),
                [run(&sidecars, false), run(&sidecars, true)],
            );
        }
    }
}

/// Every fiftieth ID is a real instance on another node, which only the shim finds.
pub fn unknown_ids() {
    const INSTANCES: usize = 20_000;
    let consul = Consul::start();
    fill_catalog(&consul, INSTANCES, |n| {
        service(&id_of(n), &format!("web-{}", n % 500))
    });
    let shim = consul.shim("");
    for round in 0..3 {
        let numbers = round * 1000..(round + 1) * 1000;
        let ids: Vec<String> = numbers
            .clone()
            .map(|n| id_of(if n % 50 == 0 { n } else { INSTANCES + n }))
            .collect();
        std::thread::sleep(secs(5));
        let loads = [&**consul, &*shim]
            .map(|api| under_load(&consul, api, || _ = deregister_all(api, 50, &ids)));
        for n in numbers.step_by(50) {
            assert!(
                !consul.rows(&format!("node-{}", n / 10)).contains(&id_of(n)),
                "{n} was not found"
            );
        }
        compare("1,000 unknown IDs", loads);
    }
    own_calls(&shim);
}

/// With ACLs off, the shim queues whatever is deregistered while its agent is away.
/// Direct calls meet an agent that has just come back too.
pub fn queued_removals() {
    for count in [5000, 10_000] {
        let ids: Vec<String> = (0..count).map(id_of).collect();
        let task = |n: usize| {
            service(&ids[n], &format!("web-{}", n % 100)).and(json!({ "Address": "127.0.0.1" }))
        };
        let loads = [true, false].map(|is_proxied| {
            let consul = Consul::start();
            let mut agent = consul.join("worker", 2);
            restart_with(&mut agent, "", (0..count).map(task));
            let shim = is_proxied.then(|| consul.shim_for(agent.address, ""));
            consul.crash(&mut agent);
            shim.iter().for_each(|it| {
                at_once(it, 50, count, |api, n| {
                    drop(api.deregister(&ids[n]).is(502).did("queued"))
                })
            });
            agent.spawn();
            eventually("it has a leader", || {
                agent.try_get("/v1/catalog/nodes?consistent").is_some()
            });
            let load = under_load(&agent, shim.as_deref().unwrap_or(&agent), || match &shim {
                Some(shim) => eventually_within(secs(900), "all are delivered", || {
                    shim.metric("pending_removals") == 0.0
                }),
                None => at_once(&agent, 8, count, |api, n| {
                    eventually_within(secs(900), "it is gone", || {
                        api.try_send(&api.deregistration(&ids[n])).is_ok()
                    });
                }),
            });
            agent.comes_to_have([]);
            shim.iter().for_each(own_calls);
            println!(
                "{count} removals, queued: {is_proxied}; {:.0} a second",
                count as f64 / load.seconds
            );
            load
        });
        let [proxied, direct] = loads;
        compare(&format!("{count} queued removals"), [direct, proxied]);
    }
}

pub fn large_bodies() {
    const BODY: usize = 1_000_000;
    let consul = Consul::start();
    let shim = consul.shim("");
    let before = shim.process().memory("VmRSS");
    let head = format!(
        "PUT /v1/agent/service/register HTTP/1.1\r\nHost: a\r\nContent-Length: {BODY}\r\n\r\n"
    );
    let load = under_load(&consul, &shim, || {
        let _open = send_what_is_taken(
            shim.address,
            600,
            &[head.as_bytes(), &[b' '; BODY - 1]].concat(),
        );
        let started = Instant::now();
        shim.register([service("web", "web")]);
        println!("A small register beside them: {:.1?}", started.elapsed());
    });
    let grown = (shim.process().memory("VmHWM") - before) / 1024;
    println!("600 unfinished bodies of 1 MB: the shim grew by {grown} MiB; {load}");
}
