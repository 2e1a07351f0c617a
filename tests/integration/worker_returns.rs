//! A dead worker starts again, and restores what was deregistered meanwhile.

use std::net::SocketAddr;

use crate::support::*;

#[test]
fn what_was_registered_again_or_is_healthy_stays_when_the_worker_returns() {
    let consul = Consul::start();
    let mut worker = consul.join("worker", 2);
    let mut shim = consul.shim("--forward-proxy");
    let mesos = shim.proxying_to(worker.address);
    let listening = std::net::TcpListener::bind(consul.net.unused_address()).unwrap();
    let checked =
        |id: &str, at: SocketAddr| service(id, "web").and(json!({ "Check": { "TCP": at, "Interval": "2s" } }));
    mesos.register([
        checked("healthy", listening.local_addr().unwrap()),
        checked("failing", consul.net.unused_address()),
        service("ttl", "web").and(ttl_check("4s", "passing")),
        service("moved", "web"),
        service("reused", "web"),
    ]);
    consul.crash(&mut worker);
    for id in ["healthy", "failing", "ttl", "moved", "reused"] {
        eventually("it is accepted", || mesos.deregister(id).status() == 200);
    }
    mesos.put("/v1/agent/service/register", service("reused", "web")).is(502);

    shim.kill();
    worker.start();
    worker.register([service("moved", "web").and(json!({ "Port": 9 }))]);
    shim.start();
    shim.reaches("pending_removals", 0);
    worker.comes_to_have(["healthy", "moved", "reused"]);
}

#[test]
fn a_namesake_on_a_new_machine_at_the_same_address_stays() {
    let consul = Consul::start();
    let mut old = consul.join("old", 2);
    let shim = consul.shim("--forward-proxy");
    let mesos = shim.proxying_to(old.address);
    mesos.register([service("web", "web")]);
    consul.crash(&mut old);
    eventually("it is accepted", || mesos.deregister("web").status() == 200);

    let new = consul.join("new", 2);
    new.register([service("web", "web")]);
    eventually("the alive member wins", || mesos.try_get("/v1/agent/service/web").is_some());
    stays(secs(4), "the namesake stays", || new.services() == ["web"]);
    assert_eq!(shim.status()["pending"][0]["node"], "old");
}

#[test]
fn an_agent_that_cannot_be_reached_is_stuck_and_delays_no_other() {
    let consul = Consul::start();
    let (mut walled, mut open) = (consul.join("walled", 2), consul.join("open", 3));
    let at_other_port = |agent: &Agent| SocketAddr::new(agent.address.ip(), HTTP_PORT + 1);
    let shim =
        Shim::new(&consul.net, consul.address, &format!("--forward-proxy --agent-port {}", HTTP_PORT + 1)).started();
    let wall = Blackhole::at(at_other_port(&walled));
    let _door = Relay::at(at_other_port(&open), open.address);
    for (worker, count) in [(&mut walled, 30), (&mut open, 1)] {
        worker.register((0..count).map(|n| service(&n.to_string(), "web")));
        consul.crash(worker);
        let mesos = shim.proxying_to(at_other_port(worker));
        (0..count).for_each(|n| eventually("it is accepted", || mesos.deregister(&n.to_string()).status() == 200));
        worker.start();
    }
    open.comes_to_have([]);
    shim.reaches("stuck_removals", 30);
    run(&mut shim.command("status")).exits(0).says("30 stuck").says("no answer within");

    drop(wall);
    let _door = Relay::at(at_other_port(&walled), walled.address);
    walled.comes_to_have([]);
}

#[test]
fn a_link_stays_with_an_instance_that_stays_unless_it_was_named_too() {
    let consul = Consul::start();
    let mut worker = consul.join("worker", 2);
    let shim = consul.shim("--forward-proxy");
    let mesos = shim.proxying_to(worker.address);
    let slow = Relay::origin(&consul.net, |_| {
        std::thread::sleep(secs(4));
        Reaction::Answer(Message::response(200, "ok"))
    });
    let check = json!({ "Check": { "HTTP": format!("http://{}/", slow.address), "Interval": "1s" } });
    mesos.register([service("web", "web").and(check), proxy("link", "web", "web"), proxy("named", "web", "web")]);
    mesos.register(pair("api"));
    consul.crash(&mut worker);
    for id in ["web", "named", "api"] {
        eventually("it is accepted", || mesos.deregister(id).status() == 200);
    }
    assert_eq!(consul.rows("worker"), NOTHING);

    worker.start();
    shim.reaches("pending_removals", 0);
    worker.comes_to_have(["link", "web"]);
}
