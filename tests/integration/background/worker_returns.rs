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
    let checked = |id: &str, at: SocketAddr| {
        service(id, "web").and(json!({ "Check": { "TCP": at, "Interval": "2s" } }))
    };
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
    mesos
        .put("/v1/agent/service/register", service("reused", "web"))
        .is(502);

    shim.kill();
    worker.start();
    worker.register([service("moved", "web").and(json!({ "Port": 9 }))]);
    shim.start();
    shim.reaches("pending_removals", 0);
    worker.comes_to_have(["healthy", "moved", "reused"]);
}

#[test]
fn the_same_id_on_a_new_machine_at_the_same_address_stays() {
    let consul = Consul::start();
    let mut old = consul.join("old", 2);
    let shim = consul.shim("--forward-proxy");
    let mesos = shim.proxying_to(old.address);
    mesos.register([service("web", "web")]);
    consul.crash(&mut old);
    eventually("it is accepted", || mesos.deregister("web").status() == 200);

    let new = consul.join("new", 2);
    new.register([service("web", "web")]);
    eventually("the alive member wins", || {
        mesos.try_get("/v1/agent/service/web").is_some()
    });
    stays(secs(4), "the replica stays", || new.services() == ["web"]);
    assert_eq!(shim.status()["pending"][0]["node"], "old");
}

#[test]
fn an_agent_that_cannot_be_reached_is_stuck_and_delays_no_other() {
    let consul = Consul::start();
    let (mut walled, mut open) = (consul.join("walled", 2), consul.join("open", 3));
    let at_other_port = |agent: &Agent| SocketAddr::new(agent.address.ip(), HTTP_PORT + 1);
    let shim = Shim::new(
        &consul.net,
        consul.address,
        &format!("--forward-proxy --agent-port {}", HTTP_PORT + 1),
    )
    .started();
    let wall = Blackhole::at(at_other_port(&walled));
    let _door = Double::at(at_other_port(&open), open.address);
    for (worker, count) in [(&mut walled, 30), (&mut open, 1)] {
        worker.register((0..count).map(|n| service(&n.to_string(), "web")));
        consul.crash(worker);
        let mesos = shim.proxying_to(at_other_port(worker));
        (0..count).for_each(|n| {
            eventually("it is accepted", || {
                mesos.deregister(&n.to_string()).status() == 200
            })
        });
        worker.start();
    }
    open.comes_to_have([]);
    shim.reaches("stuck_removals", 30);
    run(&mut shim.command("status"))
        .exits(0)
        .says("30 stuck")
        .says("no answer within");

    drop(wall);
    let _door = Double::at(at_other_port(&walled), walled.address);
    walled.comes_to_have([]);
}

#[test]
fn a_link_stays_with_an_instance_that_stays_unless_it_was_named_too() {
    let consul = Consul::start();
    let mut worker = consul.join("worker", 2);
    let mut shim = consul.shim("--forward-proxy");
    let mesos = shim.proxying_to(worker.address);
    let slow = Double::origin(&consul.net, |_| {
        std::thread::sleep(secs(4));
        Reaction::Answer(Message::response(200, "ok"))
    });
    let check =
        json!({ "Check": { "HTTP": format!("http://{}/", slow.address), "Interval": "1s" } });
    mesos.register([
        service("web", "web").and(check),
        proxy("link", "web", "web"),
        proxy("named", "web", "web"),
    ]);
    mesos.register(pair("api"));
    consul.crash(&mut worker);
    for id in ["web", "named", "api"] {
        eventually("it is accepted", || mesos.deregister(id).status() == 200);
    }
    assert_eq!(consul.rows("worker"), NOTHING);

    // A shim that was down when the worker returned may have missed a register, so it spares what is healthy.
    shim.stop();
    worker.start();
    shim.start();
    shim.reaches("pending_removals", 0);
    worker.comes_to_have(["link", "web"]);
    shim.logs("dropped, although its caller had got 200");
    assert_eq!(
        shim.metric(r#"dropped_removals_total{reason="healthy"}"#),
        1.0
    );
}

#[test]
fn a_passing_check_does_not_cancel_a_removal_that_got_200() {
    let consul = Consul::start();
    let mut worker = consul.join("worker", 2);
    let shim = consul.shim("--forward-proxy");
    let mesos = shim.proxying_to(worker.address);
    let another_process = std::net::TcpListener::bind(consul.net.unused_address()).unwrap();
    let check =
        json!({ "Check": { "TCP": another_process.local_addr().unwrap(), "Interval": "1s" } });
    mesos.register([with_sidecar("task", "web").and(check)]);
    consul.crash(&mut worker);
    eventually("it is accepted", || {
        mesos.deregister("task").status() == 200
    });
    worker.start();
    worker.comes_to_have([]);
}

#[test]
fn removals_that_are_due_go_out_before_the_first_request_is_served() {
    let mut consul = Consul::start();
    let mut shim = consul.shim("");
    shim.register([service("web", "web")]);
    consul.server.kill();
    shim.deregister("web").is(502).did("queued");
    shim.stop();
    consul.server.start();
    shim.start();
    assert_eq!(shim.services(), NOTHING);
}

#[test]
fn a_failed_read_of_the_members_does_not_restart_the_wait_for_checks() {
    let consul = Consul::start();
    let mut worker = consul.join("worker", 2);
    let double = Double::to(&consul.net, consul.address);
    let mut shim = consul.shim_for(double.address, "--forward-proxy");
    let mesos = shim.proxying_to(worker.address);
    mesos.register([service("web", "web").and(ttl_check("8s", "passing"))]);
    consul.crash(&mut worker);
    eventually("it is accepted", || mesos.deregister("web").status() == 200);
    shim.stop();
    worker.start();

    // The list cannot be read for two seconds in every five.
    let started = std::time::Instant::now();
    double.script(move |it| {
        match it.is("GET", "/v1/agent/members") && started.elapsed().as_secs() % 5 >= 3 {
            true => Reaction::Answer(Message::response(500, "busy")),
            false => it.pass(),
        }
    });
    shim.start();
    worker.comes_to_have([]);
}
