//! The upstream is a load balancer over two agents.

use std::cell::OnceCell;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::support::*;

/// Each request goes to a random agent, or with `by_connection` each connection goes to the next.
fn balancer(consul: &Consul, other: &Agent, by_connection: bool) -> Double {
    let agents = [consul.address, other.address].map(Api::at);
    let (connections, random) = (AtomicUsize::new(0), Mutex::new(fastrand::Rng::with_seed(1)));
    Double::origin(&consul.net, move |exchange| {
        // The double has a thread for each connection.
        thread_local!(static AGENT: OnceCell<usize> = const { OnceCell::new() });
        let agent = match by_connection {
            true => AGENT.with(|it| *it.get_or_init(|| connections.fetch_add(1, Relaxed) % 2)),
            false => random.lock().unwrap().usize(..2),
        };
        Exchange {
            request: exchange.request.clone(),
            agent: &agents[agent],
        }
        .pass()
    })
}

fn cluster() -> (Consul, Agent, Vec<String>) {
    let consul = Consul::with_acls();
    let other = consul.join("other", 2);
    let ids: Vec<String> = (10..22).map(|n| format!("web-{n}")).collect();
    for (agent, ids) in [&consul.server, &other].into_iter().zip(ids.chunks(6)) {
        agent.register(
            ids.iter()
                .map(|id| service(id, "web").and(ttl_check("1h", "passing"))),
        );
    }
    (consul, other, ids)
}

#[test]
fn a_deregister_gets_200_only_if_it_reached_the_right_agent() {
    for by_connection in [false, true] {
        let (consul, other, ids) = cluster();
        let balancer = balancer(&consul, &other, by_connection);
        let shim = consul.shim_for(balancer.address, "");
        let replies: Vec<Message> = ids
            .iter()
            .map(|id| shim.token(ROOT).deregister(id))
            .collect();
        let refused = ids
            .iter()
            .zip(&replies)
            .filter(|(_, it)| it.status() != 200)
            .map(|(id, _)| id.clone());
        let refused: Vec<String> = refused.collect();
        assert_eq!([consul.services(), other.services()].concat(), refused);
        assert_eq!(
            [consul.rows("server"), consul.rows("other")].concat(),
            refused
        );
        replies
            .into_iter()
            .for_each(|reply| drop(reply.did("skipped=several-agents")));

        consul.register_in_catalog("k8s-sync", pair("synced"));
        shim.token(ROOT)
            .deregister_in_catalog("k8s-sync", "synced")
            .ok()
            .mentions("linked");
    }
}

#[test]
fn a_balancer_that_gains_an_agent_is_noticed_by_the_first_deregister_that_it_misleads() {
    let (consul, other, ids) = cluster();
    let balancer = Double::to(&consul.net, consul.address);
    let shim = consul.shim_for(balancer.address, "");
    shim.token(ROOT).deregister(&ids[0]).ok();
    // Deregisters go astray, while the shim's own reads reach either agent.
    let (agents, turns) = (
        [other.address, consul.address].map(Api::at),
        AtomicUsize::new(0),
    );
    balancer.script(move |exchange| {
        let turn = if exchange.is("PUT", "/v1/agent/") {
            0
        } else {
            turns.fetch_add(1, Relaxed) % 2
        };
        Exchange {
            request: exchange.request.clone(),
            agent: &agents[turn],
        }
        .pass()
    });
    for id in &ids[1..6] {
        assert_ne!(
            shim.token(ROOT)
                .deregister(id)
                .did("skipped=several-agents")
                .status(),
            200
        );
    }
    assert_eq!([consul.services(), consul.rows("server")], [&ids[1..6]; 2]);
}

#[test]
fn sweep_removes_nothing_healthy_and_doctor_names_the_cause() {
    let (consul, other, ids) = cluster();
    for by_connection in [false, true] {
        let balancer = balancer(&consul, &other, by_connection);
        let shim = Shim::new(&consul.net, balancer.address, "")
            .variable("CONSUL_SHIM_FALLBACK_TOKEN", ROOT);
        let operator = |line: &str| {
            let flags = format!(
                "{line} --upstream {} --agent-port {HTTP_PORT}",
                balancer.address
            );
            run(shim_command()
                .args(flags.split(' '))
                .env("CONSUL_HTTP_TOKEN", ROOT))
            .exits(0)
        };
        let sweeps = [(); 8].map(|()| operator("sweep --apply"));
        assert_eq!([consul.rows("server"), consul.rows("other")].concat(), ids);
        sweeps
            .into_iter()
            .for_each(|it| drop(it.says("Nothing to remove").says("several agents")));
        run(&mut shim.command("doctor"))
            .exits(1)
            .says("several agents")
            .says("one shim beside each agent");

        [&consul.server, &other]
            .iter()
            .for_each(|agent| agent.register([service("old", "old")]));
        operator("purge --service old --apply").says("2 removed");
        assert_eq!([consul.services(), other.services()].concat(), ids);
    }
}
