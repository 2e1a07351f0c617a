//! An agent loses an instance whose app is alive.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::{WATCHED, as_defined, heartbeat};
use crate::support::*;

fn wipe(consul: &Consul, worker: &mut Agent) {
    consul.crash(worker);
    worker.wipe();
    worker.start();
}

#[test]
fn a_wiped_agent_gets_back_the_apps_that_are_alive() {
    let consul = Consul::with_acls();
    let mut worker = consul.join("worker", 2);
    let shim = consul.shim_for(worker.address, "");
    let [http, mut dead, gone, envoy] = [(); 4].map(|()| App::start(&consul.net));
    let caller = shim.token(consul.token_for(""));
    let probe =
        json!({ "Check": { "HTTP": format!("http://{}/", http.address), "Interval": "1s" } });
    let sidecar =
        json!({ "Connect": { "SidecarService": { "Check": envoy.tcp_check()["Check"] } } });
    caller.register([
        // It takes the first port that the agent gives a sidecar, so that the next one's is not the first free one.
        gone.service("gone", "gone").and(sidecar.clone()),
        json!({ "Name": "ttl" }).and(ttl_check("1h", "passing")),
        http.service("http", "http").and(probe).and(sidecar),
        dead.service("dead", "dead"),
    ]);
    consul.comes_to_serve("http", ["worker/http"]);
    shim.sees(&[&http, &dead]);
    let before = ["http", "http-sidecar-proxy", "ttl"].map(|id| as_defined(&worker, id));
    caller.deregister("gone").ok();
    dead.kill();

    wipe(&consul, &mut worker);

    eventually("its heartbeat is taken", || {
        heartbeat(&caller, "ttl").status() == 200
    });
    worker.comes_to_have(["http", "http-sidecar-proxy", "ttl"]);
    consul.comes_to_serve("ttl", ["worker/ttl"]);
    consul.comes_to_serve("http", ["worker/http"]);
    stays(WATCHED, "no other is back", || {
        worker.services() == ["http", "http-sidecar-proxy", "ttl"]
    });
    assert_eq!(
        ["http", "http-sidecar-proxy", "ttl"].map(|id| as_defined(&worker, id)),
        before
    );
    run(&mut shim.command("history"))
        .exits(0)
        .says("restored: agent-restarted")
        .says("restored: heartbeat");

    // The agent syncs what the shim has registered with the fallback token, so a new token registers it again.
    let old = std::fs::read_to_string(shim.path("token")).unwrap();
    std::fs::write(shim.path("token"), consul.fallback_token().secret).unwrap();
    let saved_with_old_token = || {
        let files = std::fs::read_dir(worker.path("data/services"))
            .unwrap()
            .flatten();
        files
            .filter(|file| {
                std::fs::read_to_string(file.path()).is_ok_and(|it| it.contains(old.trim()))
            })
            .count()
    };
    assert_eq!(saved_with_old_token(), 2);
    eventually("the old token has gone", || {
        assert_eq!(consul.passing("http"), ["worker/http"]);
        saved_with_old_token() == 0
    });
}

#[test]
fn a_wiped_agent_that_is_slow_to_register_gets_a_rest_after_each() {
    const SLOW: Duration = Duration::from_millis(700);
    let mut consul = Consul::start();
    let double = Double::to(&consul.net, consul.address);
    let (shim, app) = (
        consul.shim_for(double.address, "").identified(),
        App::start(&consul.net),
    );
    let ids = ["a", "b", "c", "d", "e", "f", "g"];
    shim.register(ids.map(|id| app.service(id, "web")));
    shim.sees(&[&app]);
    let arrivals = Arc::new(Mutex::new(Vec::new()));
    let noted = arrivals.clone();
    double.script(move |exchange| {
        if exchange.is("PUT", "/v1/agent/service/register") {
            noted.lock().unwrap().push(Instant::now());
            std::thread::sleep(SLOW);
        }
        exchange.pass()
    });

    consul.server.wipe();
    // The double keeps the shim's connections open, so only a failed call shows the restart.
    shim.logs("the agent is not answering");
    consul.server.start();

    eventually_within(secs(60), "all are back", || consul.services() == ids);
    // The first four go at once, before the agent has shown that it is slow.
    let arrivals = arrivals.lock().unwrap();
    assert_eq!(arrivals.len(), ids.len());
    for pair in arrivals[3..].windows(2) {
        assert!(pair[1] - pair[0] >= 3 * SLOW, "{arrivals:?}");
    }
}

#[test]
fn a_wipe_is_found_although_the_node_id_is_fixed_or_the_shim_was_down() {
    for has_fixed_id in [true, false] {
        let id = json!({ "node_id": "adf4238a-882b-9ddc-4a9d-5b6758e4159e" });
        let mut consul = Consul::with(if has_fixed_id { id } else { json!({}) });
        let (mut shim, app) = (consul.shim(""), App::start(&consul.net));
        shim.register([app.service("web", "web"), app.service("removed", "removed")]);
        shim.sees(&[&app]);
        consul.deregister("removed").ok();
        shim.saves("outside");
        if !has_fixed_id {
            shim.kill();
        }

        consul.server.wipe();
        consul.server.start();
        if !has_fixed_id {
            shim.start();
        }

        consul.comes_to_serve("web", ["server/web"]);
        stays(secs(3), "the other stays away", || {
            consul.services() == ["web"]
        });
    }
}

#[test]
fn an_app_that_was_reaped_during_a_pause_is_back_with_its_heartbeat() {
    let consul = Consul::with_acls();
    let (shim, token) = (consul.shim(""), consul.token_for("web"));
    let check = json!({ "Check": { "TTL": "5s", "DeregisterCriticalServiceAfter": "1m" } });
    shim.token(&token)
        .register([service("web", "web").and(check.clone())]);
    consul
        .token(&token)
        .register([service("web-alone", "web").and(check)]);
    heartbeat(&shim.token(&token), "web").ok();

    eventually_within(secs(150), "the agent reaps both", || {
        consul.services().is_empty()
    });

    let refusal = heartbeat(&consul.token(&token), "web-alone").status();
    assert_ne!(refusal, 200);
    // Consul judges the right, and a caller without it learns nothing.
    let reply = heartbeat(&shim.token(consul.token_for("other")), "web");
    assert_eq!(
        (
            reply.status(),
            reply.header("X-Consul-Shim"),
            consul.services()
        ),
        (refusal, None, vec![])
    );
    heartbeat(&shim.token(&token), "web").ok().did("restored");
    assert_eq!(consul.passing("web"), ["server/web"]);
}

#[test]
fn a_heartbeating_app_that_an_operator_has_deregistered_stays_away() {
    let mut consul = Consul::start();
    let (shim, app) = (consul.shim(""), App::start(&consul.net));
    let check = json!({ "Check": { "TTL": "1h", "Status": "passing", "DeregisterCriticalServiceAfter": "1m" } });
    let ids = ["around", "through", "wanted"];
    shim.register(ids.map(|id| app.service(id, id).and(check.clone())));
    shim.sees(&[&app]);
    let relayed = shim.metric("relayed_requests_total");
    heartbeat(&shim, "wanted").ok();
    assert_eq!(
        shim.metric("relayed_requests_total") - relayed,
        f64::from(RELAYS.get())
    );

    shim.deregister("through").ok();
    consul.deregister("around").ok();

    let are_refused_as_by_consul = |consul: &Consul| {
        ids[..2].iter().all(|id| {
            let (proxied, direct) = (heartbeat(&shim, id), heartbeat(consul, id));
            proxied.status() != 200
                && (proxied.status(), proxied.text()) == (direct.status(), direct.text())
        })
    };
    stays(WATCHED, "both stay away", || {
        are_refused_as_by_consul(&consul)
    });
    consul.server.wipe();
    consul.server.start();
    eventually("the third is back", || {
        heartbeat(&shim, "wanted").status() == 200
    });
    stays(secs(3), "they stay away after a wipe too", || {
        are_refused_as_by_consul(&consul)
    });
    consul.has(["wanted"]);
}

also_without_the_relay!(a_heartbeating_app_that_an_operator_has_deregistered_stays_away);

#[test]
fn a_wipe_undoes_nothing_that_was_done_around_the_shim() {
    let consul = Consul::start();
    let [mut worker, mut drained] =
        [("worker", 2), ("drained", 3)].map(|(name, host)| consul.join(name, host));
    let [shim, drained_shim] = [&worker, &drained].map(|it| consul.shim_for(it.address, ""));
    let [sick, eased, resting] = [(); 3].map(|()| App::start(&consul.net));
    shim.register([
        sick.service("sick", "sick"),
        eased
            .service("eased", "eased")
            .and(ttl_check("1h", "critical")),
    ]);
    drained_shim.register([resting.service("resting", "resting")]);
    let failing = json!({ "Name": "added", "ServiceID": "sick", "TTL": "1h" });
    worker.put("/v1/agent/check/register", failing).ok();
    worker
        .put("/v1/agent/check/deregister/service:eased", "")
        .ok();
    drained.put("/v1/agent/maintenance?enable=true", "").ok();
    shim.saves(r#""checks_on_agent":["added"]"#);
    shim.saves(r#""checks_on_agent":[]"#);
    drained_shim.saves(r#""is_node_drained":true"#);

    wipe(&consul, &mut drained);
    wipe(&consul, &mut worker);

    worker.comes_to_have(["eased"]);
    assert_eq!(as_defined(&worker, "eased")["checks"], json!([]));
    stays(WATCHED, "no other is back", || {
        worker.services() == ["eased"] && drained.services().is_empty()
    });
}
