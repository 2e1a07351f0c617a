//! Many deregisters at once: what they cost Consul, and that none is refused or mistaken for another.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::thread::sleep;
use std::time::Duration;

use crate::support::*;

/// A double that makes lists slow, as a large agent does, so that repairs meet.
fn with_slow_lists(consul: &Consul) -> Double {
    let double = Double::to(&consul.net, consul.address);
    double.script(|exchange| {
        if exchange.request.target().contains("filter=") {
            sleep(Duration::from_millis(100));
        }
        exchange.pass()
    });
    double
}

#[test]
fn repairs_share_their_lists_and_each_takes_only_its_own_family() {
    let consul = Consul::with_acls();
    let odd = ["a.b", "a:b", r#"a"|.*"#, "é+日", "a", r"a\b)$"].map(String::from);
    let ids: Vec<String> = (0..54)
        .map(|n| format!("task-{n}-with-a-long-name-that-is-cut-short"))
        .chain(odd)
        .collect();
    // A shared filter selects these too.
    let lookalikes = ["aXb", "a-b", "ab", "task-7-with-a-long-name-that-stays"].map(String::from);
    let family = |id: &String| [service(id, "web"), proxy(&format!("{id}-p"), id, "web")];
    consul.register(ids.iter().chain(&lookalikes).flat_map(family));
    let double = with_slow_lists(&consul);
    let shim = consul.shim_for(double.address, "");
    // Each caller has a token of its own, as workloads do.
    let tokens: Vec<Token> = (0..10).map(|_| consul.token_for("web")).collect();
    at_once(&shim, ids.len(), ids.len(), |api, n| {
        api.token(&tokens[n % 10])
            .deregister(&format!("{}-p", ids[n]))
            .ok();
    });
    let mut left: Vec<String> = lookalikes
        .iter()
        .flat_map(|id| [id.clone(), format!("{id}-p")])
        .collect();
    left.sort();
    eventually("every family has gone", || {
        consul.services() == left && consul.rows("server") == left
    });
    let lists = double.seen("/v1/agent/services?filter=").len();
    assert!(
        lists < ids.len() / 2 && !double.seen("matches").is_empty(),
        "{lists} lists"
    );
}

#[test]
fn a_proxy_that_refuses_long_filters_costs_no_repair() {
    let consul = Consul::start();
    let ids: Vec<String> = (0..20).map(|n| format!("web-{n}")).collect();
    consul.register(ids.iter().flat_map(|id| pair(id)));
    let double = Double::to(&consul.net, consul.address);
    double.script(|exchange| {
        sleep(Duration::from_millis(50));
        let is_long = exchange.request.target().contains("matches");
        if is_long {
            Reaction::Answer(Message::response(414, "too long"))
        } else {
            exchange.pass()
        }
    });
    let shim = consul.shim_for(double.address, "");
    at_once(&shim, 20, 20, |api, n| {
        drop(api.deregister(&format!("{}-proxy", ids[n])).ok())
    });
    consul.comes_to_have([]);
    assert!(!double.seen("matches").is_empty());
}

#[test]
fn unknown_ids_share_their_searches_and_the_real_ones_are_found() {
    let consul = Consul::with_acls();
    consul.register_in_catalog(
        "k8s",
        (0..300)
            .step_by(30)
            .map(|n| service(&format!("pod-{n}"), "web")),
    );
    let double = with_slow_lists(&consul);
    let shim = consul.shim_for(double.address, "");
    let searches = || double.seen("/v1/internal/ui/nodes").len();
    at_once(&shim.token("made-up"), 10, 30, |api, n| {
        drop(api.deregister(&format!("pod-{n}")).is(403))
    });
    assert_eq!(searches(), 0);
    at_once(&shim.token(ROOT), 30, 300, |api, n| {
        let reply = api.deregister(&format!("pod-{n}"));
        assert!(
            (reply.status() == 200) == (n % 30 == 0) || reply.summary().contains("partial"),
            "{n}: {reply:?}"
        );
    });
    eventually("the real ones have gone", || consul.rows("k8s").is_empty());
    assert!(searches() < 40, "{} searches", searches());

    // What was registered through the shim is found at once, whatever an earlier list said.
    shim.token(ROOT)
        .register_in_catalog("k8s", [service("new", "web")]);
    shim.token(ROOT).deregister("new").ok().did("catalog");
}

#[test]
fn a_returning_agent_gets_few_removals_at_once_and_they_share_their_questions() {
    let consul = Consul::start();
    let ids: Vec<String> = (0..150).map(|n| format!("web-{n}")).collect();
    let mut worker = consul.join("worker", 2);
    let shim = consul.shim("--forward-proxy");
    let mesos = shim.proxying_to(worker.address);
    mesos.register(ids.iter().map(|id| service(id, "web")));
    consul.crash(&mut worker);
    at_once(&mesos, 10, ids.len(), |api, n| {
        drop(api.deregister(&ids[n]).ok())
    });

    // The worker comes back on another port, with a double in its place that holds up removals.
    let (behind, gate) = (
        std::net::SocketAddr::new(worker.address.ip(), HTTP_PORT + 1),
        Gate::default(),
    );
    let double = Double::at(worker.address, behind);
    double.script(gate.before("PUT", "/v1/agent/service/deregister/"));
    worker.reconfigure(json!({ "ports": { "http": behind.port() } }));
    eventually("the rest wait their turn", || {
        shim.metric("waiting_repairs") >= 90.0 && double.seen("PUT ").len() >= 32
    });
    assert_eq!(double.seen("PUT ").len(), 32);
    gate.open();
    worker.comes_to_have([]);
    shim.reaches("pending_removals", 0);
    shim.reaches("waiting_repairs", 0);
    // Removals that ask about a reload together share the answer, so how many there are depends on their pace.
    let asked = double.seen("/v1/agent/self").len();
    assert!(asked < ids.len() / 3, "{asked}");
}

#[test]
fn an_agent_that_is_dialled_directly_is_asked_about_itself_only_when_it_starts() {
    let mut consul = Consul::with(json!({ "log_level": "debug" }));
    let shim = consul.shim("");
    let asked = |consul: &Consul| consul.process().log().matches("url=/v1/agent/self").count();
    // The second time is after the first list, to rule out a reload that has failed.
    stays(secs(12), "it was asked at the start alone", || {
        asked(&consul) <= 2
    });
    consul
        .server
        .reconfigure(json!({ "limits": { "http_max_conns_per_client": 300 } }));
    shim.reaches("upstream_connection_limit", 300);
}

#[test]
fn a_burst_larger_than_the_pool_waits_its_turn() {
    let consul = Consul::start();
    let double = Double::to(&consul.net, consul.address);
    let shim = consul.shim_for(double.address, "--upstream-max-conns 10");
    double.script(|exchange| {
        sleep(Duration::from_millis(500));
        exchange.pass()
    });
    // The last in line wait longer than the 5 s that they would for a line that stands still.
    at_once(&shim, 140, 140, |api, n| match n % 2 {
        0 => api.register([service(&format!("web-{n}"), "web")]),
        _ => drop(api.get("/v1/status/leader").ok()),
    });
    assert_eq!(consul.services().len(), 70);
}

#[test]
fn unfinished_bodies_take_bounded_memory_and_keep_out_no_small_register() {
    const BODY: usize = 1_000_000;
    let consul = Consul::start();
    let shim = consul.shim("");
    let before = shim.process().memory("VmRSS");
    let head = format!(
        "PUT /v1/agent/service/register HTTP/1.1\r\nHost: a\r\nContent-Length: {BODY}\r\n\r\n"
    );
    let unfinished = send_what_is_taken(
        shim.address,
        300,
        &[head.as_bytes(), &[b' '; BODY - 1]].concat(),
    );
    shim.register([service("small", "web")]);
    let grown = shim.process().memory("VmHWM") - before;
    assert!(grown < 64 * 1024 + 300 * 160, "{grown} KiB");

    let large = service("large", "web").to_string() + &" ".repeat(BODY / 2);
    std::thread::scope(|scope| {
        scope.spawn(|| shim.put("/v1/agent/service/register", &large).ok());
        drop(unfinished);
    });
    consul.has(["large", "small"]);
}

#[test]
fn a_catalog_deregister_downloads_no_member_list_and_every_own_call_is_counted() {
    let consul = Consul::start();
    let mut worker = consul.join("worker", 2);
    worker.register(pair("dead"));
    consul.crash(&mut worker);
    consul.register_in_catalog("k8s", pair("synced"));
    consul.register(pair("live"));
    let double = Double::to(&consul.net, consul.address);
    let shim = consul.shim_for(double.address, "");
    shim.deregister_in_catalog("k8s", "synced")
        .ok()
        .mentions("linked");
    shim.deregister_in_catalog("worker", "dead")
        .ok()
        .mentions("linked");
    shim.deregister_in_catalog("server", "live")
        .ok()
        .did("skipped=live-node");
    assert!(double.seen("/v1/agent/members").is_empty());

    let kinds = ["agent-lookup", "agent-list", "agent-removal", "servers"];
    let counted = || {
        kinds
            .map(|kind| shim.metric(&format!(r#"own_calls_total{{kind="{kind}"}}"#)))
            .iter()
            .sum::<f64>()
    };
    eventually("all but the callers' three are counted", || {
        counted() as usize + 3 == double.seen("").len()
    });
}

#[test]
fn sweep_and_purge_back_off_while_consul_is_overloaded() {
    for (status, line) in [(429, "purge --service web --apply"), (503, "sweep --apply")] {
        let consul = Consul::start();
        consul.register([service("web", "web"), proxy("lost", "gone", "gone")]);
        consul.register_in_catalog(
            "k8s",
            [service("web", "web"), proxy("lost", "gone", "gone")],
        );
        let (double, refusals) = (
            Double::to(&consul.net, consul.address),
            Arc::new(Mutex::new(HashMap::new())),
        );
        double.script(move |exchange| {
            let mut refusals = refusals.lock().unwrap();
            let count = refusals
                .entry(exchange.request.first_line.clone())
                .or_insert(0);
            *count += 1;
            if *count <= 3 {
                Reaction::Answer(Message::response(status, "rate limit exceeded"))
            } else {
                exchange.pass()
            }
        });
        let flags = format!("{line} --upstream {}", double.address);
        run(shim_command().args(flags.split(' ')))
            .exits(0)
            .says("2 removed");
        let left = if status == 429 { "lost" } else { "web" };
        consul.has([left]);
        assert_eq!(consul.rows("k8s"), [left]);
    }
}

#[test]
fn a_destination_that_gains_a_proxy_while_its_removal_waits_its_turn_stays() {
    let consul = Consul::start();
    let ids: Vec<String> = (0..33).map(|n| format!("web-{n}")).collect();
    let (double, gate) = (Double::to(&consul.net, consul.address), Gate::default());
    let held = gate.before("PUT", "/v1/agent/service/deregister/");
    double.script(move |it| {
        if it.request.target().ends_with("-proxy") {
            it.pass()
        } else {
            held(it)
        }
    });
    let shim = consul.shim_for(double.address, "");
    // The shim then knows the links even if the storm makes a look too slow.
    shim.register(ids.iter().flat_map(|id| pair(id)));
    double.forget();
    let deregister = |api: &Api, n: usize| drop(api.deregister(&format!("{}-proxy", ids[n])).ok());
    at_once(&shim, 32, 32, deregister);
    eventually("every turn is taken", || double.seen("PUT ").len() >= 64);
    deregister(&shim, 32);
    consul.register([proxy("newcomer", "web-32", "web-32")]);
    gate.open();
    shim.logs("skipped=\"changed\"");
    consul.comes_to_have(["newcomer", "web-32"]);
}

#[test]
fn catalog_calls_that_hang_hold_up_no_call_to_the_agent() {
    let consul = Consul::start();
    let (double, gate) = (Double::to(&consul.net, consul.address), Gate::default());
    double.script(gate.before("PUT", "/v1/catalog/register"));
    let shim = consul.shim_for(double.address, "");
    std::thread::scope(|scope| {
        scope.spawn(|| {
            at_once(&shim, 70, 70, |api, n| {
                api.register_in_catalog("k8s", [service(&n.to_string(), "web")])
            })
        });
        eventually("they are all at Consul", || {
            double.seen("/v1/catalog/register").len() == 70
        });
        shim.register([service("web", "web")]);
        shim.deregister("web").ok();
        gate.open();
    });
}

#[test]
fn a_large_body_that_trickles_in_loses_its_room() {
    let consul = Consul::start();
    let shim = consul.shim("--stall-timeout 1s");
    let mut connection = shim.connect().unwrap();
    connection
        .write(
            "PUT /v1/agent/service/register HTTP/1.1\r\nHost: a\r\nContent-Length: 99999\r\n\r\n",
        )
        .unwrap();
    eventually("it is cut off", || connection.write(" ").is_err());
    shim.reaches(r#"requests_total{route="register",code="4xx"}"#, 1);
}
