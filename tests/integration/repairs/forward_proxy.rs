//! mesos-consul and marathon-consul, which dial each worker's agent through `HTTP_PROXY`.

use std::net::SocketAddr;

use crate::support::*;

fn task(worker: &Agent, port: u16) -> (String, Value) {
    let ip = worker.address.ip();
    let id = format!("mesos-consul:{ip}:web:{ip}:{port}");
    let body = service(&id, "web").and(json!({ "Address": ip, "Port": port }));
    (id, body)
}

#[test]
fn registers_land_on_their_workers_and_the_mesos_poll_passes() {
    let consul = Consul::with_acls();
    let workers = [consul.join("worker-1", 2), consul.join("worker-2", 3)];
    let master = Double::origin(&consul.net, |_| {
        Reaction::Answer(Message::response(200, r#"{"frameworks":[]}"#))
    });
    let shim = consul.shim(&format!(
        "--forward-proxy --forward-allow {}",
        master.address
    ));
    let token = consul.token_for("web");

    shim.proxying_to(master.address)
        .get("/master/state.json")
        .ok()
        .says("frameworks");
    assert_eq!(
        master.seen("/")[0].first_line,
        "GET /master/state.json HTTP/1.1"
    );
    assert_eq!(master.seen("/")[0].header("X-Consul-Token"), None);
    for worker in &workers {
        // As older builds send the token.
        let (id, body) = task(worker, 31000);
        shim.proxying_to(worker.address)
            .put(
                &format!("/v1/agent/service/register?token={}", token.secret),
                body,
            )
            .ok();
        worker.has([&id]);
    }
    consul.has([]);

    // The member is the own node: its instance is rescued there, and no other node is searched.
    consul.revoke(&token);
    consul.register_in_catalog("k8s-sync", [service("synced", "web")]);
    let first = shim.proxying_to(workers[0].address);
    first
        .token(&token)
        .deregister(&task(&workers[0], 31000).0)
        .ok()
        .mentions("fallback-token");
    first
        .token(ROOT)
        .deregister("synced")
        .did("skipped=not-found");
    shim.proxying_to(consul.address)
        .token(ROOT)
        .deregister("synced")
        .did("skipped=not-found");
    workers[0].has([]);
    assert_eq!(
        (workers[1].services().len(), consul.rows("k8s-sync").len()),
        (1, 1)
    );
}

#[test]
fn a_worker_that_is_switched_off_loses_its_tasks_for_good() {
    let consul = Consul::with_acls();
    let mut worker = consul.join("worker", 2);
    let mut shim = consul.shim("--forward-proxy");
    let mesos = shim
        .proxying_to(worker.address)
        .token(consul.token_for("web"));
    let (ids, bodies): (Vec<_>, Vec<_>) = (31000..31020).map(|port| task(&worker, port)).unzip();
    mesos.register(bodies);
    consul.crash(&mut worker);
    assert!(worker.try_send(&worker.deregistration(&ids[0])).is_err());
    assert_eq!(consul.rows("worker"), ids);

    let switched_off = Blackhole::at(worker.address);
    for id in &ids {
        mesos.deregister(id).ok().did("catalog, queued");
    }
    assert_eq!(consul.rows("worker"), NOTHING);
    mesos.deregister(&ids[0]).ok().did("already-removed");
    mesos
        .put("/v1/agent/service/register", service("new", "web"))
        .is(502)
        .says("that member is dead");
    assert_eq!(shim.status()["pending"][0]["state"], "waiting");

    drop(switched_off);
    shim.kill();
    worker.start();
    eventually("alone, the worker restores them", || {
        consul.rows("worker") == ids
    });
    shim.start();
    worker.comes_to_have([]);
    shim.reaches("pending_removals", 0);
}

#[test]
fn a_worker_that_left_cleanly_does_not_bring_its_tasks_back() {
    let consul = Consul::with_acls();
    let mut worker = consul.join("worker", 2);
    let shim = consul.shim("--forward-proxy");
    let mesos = shim
        .proxying_to(worker.address)
        .token(consul.token_for("web"));
    mesos.register(pair("web"));
    worker.register([service("unproven", "web")]);
    consul.shut_down(&mut worker);

    eventually("the shim sees that it left", || {
        mesos
            .get("/v1/agent/self")
            .text()
            .contains("that member is dead")
    });
    let switched_off = Blackhole::at(worker.address);
    mesos.deregister("web").ok().did("queued");
    mesos.deregister("unproven").is(502).did("skipped=no-proof");
    drop(switched_off);
    worker.start();
    worker.comes_to_have(["unproven"]);
}

#[test]
fn a_deregister_sent_before_gossip_notices_the_crash_is_not_lost() {
    let consul = Consul::start();
    let mut worker = consul.join("worker", 2);
    let shim = consul.shim("--forward-proxy");
    let mesos = shim.proxying_to(worker.address);
    mesos.register([service("web", "web")]);
    worker.kill();
    let _switched_off = Blackhole::at(worker.address);
    eventually("a retry succeeds", || {
        mesos.deregister("web").status() == 200
    });
    assert_eq!(consul.rows("worker"), NOTHING);
}

#[test]
fn a_worker_that_failed_before_the_upstream_started_is_found_in_the_catalog() {
    let consul = Consul::with_acls();
    let mut worker = consul.join("worker", 2);
    worker.register([service("web", "web")]);
    consul.crash(&mut worker);
    let upstream = consul.join("upstream", 3);
    assert!(!upstream.get("/v1/agent/members").text().contains("worker"));

    let shim = consul.shim_for(upstream.address, "--forward-proxy");
    shim.proxying_to(worker.address)
        .token(ROOT)
        .deregister("web")
        .ok()
        .did("catalog, queued");
    worker.start();
    worker.comes_to_have([]);
}

#[test]
fn the_consul_command_reaches_a_member_by_name() {
    let consul = Consul::start();
    let mut worker = consul.join("worker", 2);
    let shim = consul.shim("--forward-proxy");
    let command = |line: &str| {
        let mut command = consul_command();
        command
            .env("HTTP_PROXY", format!("http://{}", shim.address))
            .env("CONSUL_HTTP_ADDR", format!("worker:{HTTP_PORT}"));
        run(command.args(line.split(' ')))
    };
    command("services register -name=web").exits(0);
    worker.has(["web"]);
    consul.crash(&mut worker);
    command("services deregister -id=web").exits(0);
    assert_eq!(consul.rows("worker"), NOTHING);
}

#[test]
fn it_is_never_an_open_proxy() {
    let consul = Consul::start();
    let worker = consul.join("worker", 2);
    let outsider = Double::at(
        SocketAddr::new(consul.net.host(9), HTTP_PORT),
        consul.address,
    );
    let other_port = Double::at(
        SocketAddr::new(worker.address.ip(), HTTP_PORT + 1),
        consul.address,
    );
    let shim = consul.shim("--forward-proxy");
    for target in [
        outsider.address.to_string(),
        other_port.address.to_string(),
        format!("localhost:{HTTP_PORT}"),
        format!("{}@{}", worker.address, outsider.address),
    ] {
        shim.proxying_to(&target)
            .get("/v1/agent/self")
            .is(403)
            .says("refusing to reach");
    }
    shim.send(&Message::request("CONNECT", &worker.address.to_string()))
        .is(403);
    shim.send(&Message::request(
        "GET",
        &format!("https://{}/v1/agent/self", worker.address),
    ))
    .is(403);
    assert_eq!([outsider.seen(""), other_port.seen("")].concat(), []);

    let without_the_flag = consul.shim("");
    let register = without_the_flag
        .proxying_to(worker.address)
        .put("/v1/agent/service/register", service("web", "web"));
    register
        .is(403)
        .says(&worker.address.to_string())
        .says("--forward-proxy");
    without_the_flag
        .proxying_to(without_the_flag.address)
        .get("/v1/agent/self")
        .ok();
    consul.has([]);
}

#[test]
fn an_allowed_name_covers_its_address_and_a_refused_target_is_shown() {
    let consul = Consul::start();
    let port = std::net::TcpListener::bind("127.0.0.1:0")
        .unwrap()
        .local_addr()
        .unwrap()
        .port();
    let [master, other] = [[127, 0, 0, 1].into(), consul.net.host(9)]
        .map(|ip| Double::at((ip, port).into(), consul.address));
    let shim = consul.shim(&format!("--forward-proxy --forward-allow localhost:{port}"));
    shim.proxying_to(master.address)
        .get("/v1/status/leader")
        .ok();
    for _ in 0..2 {
        shim.proxying_to(other.address)
            .get("/v1/status/leader")
            .is(403);
    }
    assert_eq!((master.seen("/").len(), other.seen("/").len()), (1, 0));
    shim.logs(&format!(r#"forward_to="{}""#, other.address));
    assert_eq!(shim.log().matches("was refused").count(), 1);
    assert_eq!(
        shim.status()["refused_targets"].as_array().unwrap().len(),
        1
    );
    run(&mut shim.command("status"))
        .exits(0)
        .says("REFUSED TARGET")
        .says(&other.address.to_string());
}

#[test]
fn a_register_is_not_refused_on_an_old_member_list() {
    let consul = Consul::start();
    let worker = consul.join("worker", 2);
    let ip = worker.address.ip();
    for (status, refusal) in [(Some(4), 502), (None, 403)] {
        let double = Double::to(&consul.net, consul.address);
        double.script(move |it| {
            if !it.is("GET", "/v1/agent/members") {
                return it.pass();
            }
            let member = status.map(|it| json!({ "Name": "worker", "Addr": ip, "Status": it }));
            Reaction::Answer(Message::response(
                200,
                &json!(Vec::from_iter(member)).to_string(),
            ))
        });
        let shim = consul.shim_for(double.address, "--forward-proxy");
        let register = || {
            shim.proxying_to(worker.address)
                .put("/v1/agent/service/register", service("web", "web"))
        };
        register().is(refusal);
        double.heal();
        register().ok();
    }
}
