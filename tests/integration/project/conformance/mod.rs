//! The simulator's model of Consul gets the same calls as real agents, and must give the same replies.

mod both;
#[path = "../../../simulator/consul/mod.rs"]
mod model;

use std::time::Duration;

use self::both::{Both, filtered};
use self::model::Liveness;
use crate::support::*;

#[test]
fn random_calls_get_the_same_replies() {
    for consul in [Consul::start(), Consul::with_acls()] {
        let (mut both, mut random) = (Both::new(consul), fastrand::Rng::with_seed(1));
        both.settle(0);
        (0..1500).for_each(|_| both.call_at_random(&mut random));
        both.settle(0);
    }
}

#[test]
fn dead_tokens_crashes_leaves_and_wipes_end_the_same_way() {
    let mut both = Both::new(Consul::with_acls());
    for id in ["web", "web-2", "web-3"] {
        both.register(
            1,
            if id == "web" { "web" } else { "syncer" },
            service(id, "web").and(ttl_check("3600s", "passing")),
        );
    }
    both.revoke("web");
    both.agree(
        1,
        "web",
        "/v1/agent/service/deregister/web",
        Some(json!(null)),
    );
    both.agree(
        1,
        "syncer",
        "/v1/agent/service/deregister/web",
        Some(json!(null)),
    );
    both.agree(
        1,
        "syncer",
        "/v1/agent/service/maintenance/web-3?enable=true",
        Some(json!(null)),
    );
    both.settle(0);
    both.agree(
        1,
        "syncer",
        "/v1/agent/service/maintenance/web-3?enable=false",
        Some(json!(null)),
    );
    both.agree(
        0,
        "fallback",
        "/v1/catalog/deregister",
        Some(json!({ "Node": "worker", "ServiceID": "web" })),
    );
    // The model's clients all send heartbeats. Without one, a real agent saves no status for a restart.
    for id in ["web-2", "web-3"] {
        assert_eq!(
            both.worker
                .anonymous()
                .token(ROOT)
                .put(&format!("/v1/agent/check/pass/service:{id}"), "")
                .status(),
            200
        );
    }

    for (how, wipes) in [
        (Liveness::Crashed, false),
        (Liveness::Left, false),
        (Liveness::Crashed, true),
    ] {
        match how {
            Liveness::Left => both.consul.shut_down(&mut both.worker),
            _ => both.worker.kill(),
        }
        both.model.agents[1].stop(how, both.model.now);
        both.settle(3);
        both.agree(
            0,
            "fallback",
            &filtered("/v1/health/state/critical", r#"CheckID=="serfHealth""#),
            None,
        );
        both.remove_with_check_and_set("worker", "web-3");
        both.agree(
            0,
            "fallback",
            "/v1/catalog/deregister",
            Some(json!({ "Node": "worker", "ServiceID": "web-2" })),
        );
        if wipes {
            both.worker.wipe();
            both.model.wipe(1);
        }
        both.worker.start();
        both.model.agents[1].resume(both.model.now);
        both.settle(3);
        both.agree(1, "syncer", "/v1/agent/services", None);
    }
}

#[test]
fn checks_and_the_reaper_end_the_same_way() {
    let mut both = Both::new(Consul::start());
    let listener = std::net::TcpListener::bind(both.consul.net.unused_address()).unwrap();
    let (up, down) = (
        listener.local_addr().unwrap(),
        both.consul.net.unused_address(),
    );
    both.model.agents[0].listening.insert(up.port().into());
    let probed = |at: std::net::SocketAddr| json!({ "Port": at.port(), "Check": { "TCP": at, "Interval": "1s" } });
    let reaped = probed(down).and(json!({ "Check": { "DeregisterCriticalServiceAfter": "1s" } }));
    both.register(
        0,
        "",
        service("up", "web")
            .and(probed(up))
            .and(json!({ "Connect": { "SidecarService": reaped } })),
    );
    both.register(0, "", service("down", "web").and(probed(down)));
    both.register(
        0,
        "",
        service("silent", "web").and(ttl_check("1s", "passing")),
    );
    both.settle(5);
    assert_eq!(both.consul.services().len(), 4);
    both.settle(90);
    assert_eq!(both.consul.services().len(), 3);
}

#[test]
fn a_reload_shows_the_same_things_that_are_not_so() {
    let mut both = Both::new(Consul::with_acls());
    let ids: Vec<String> = (0..200).map(|n| format!("web-{n}")).collect();
    ids.iter().for_each(|id| {
        both.register(
            0,
            "web",
            service(id, "web").and(ttl_check("3600s", "passing")),
        )
    });
    // A caller with no right, so that the agent's check of the call shows, and nothing is removed.
    let calls = [
        ("web", "/v1/agent/service/web-7".to_owned(), None),
        (
            "api",
            "/v1/agent/service/deregister/web-7".to_owned(),
            Some(json!(null)),
        ),
        (
            "web",
            filtered("/v1/agent/checks", r#"ServiceID=="web-7""#),
            None,
        ),
    ];
    both.model.agents[0].reload(Duration::ZERO, secs(1), &mut fastrand::Rng::with_seed(1));
    let (mut real, mut modelled) = (
        std::collections::BTreeSet::new(),
        std::collections::BTreeSet::new(),
    );
    let (reloader, done) = (
        both.consul.token(ROOT),
        std::sync::atomic::AtomicBool::new(false),
    );
    std::thread::scope(|scope| {
        let is_wanted = |_: &u32| !done.load(std::sync::atomic::Ordering::Relaxed);
        scope.spawn(move || {
            (0..2000)
                .take_while(is_wanted)
                .for_each(|_| drop(reloader.put("/v1/agent/reload", "")))
        });
        for round in 0..3000 {
            both.model.now = Duration::from_millis(round % 100 * 10);
            for (token, path, body) in calls.clone() {
                let replies = both.send(0, token, &path, body);
                real.insert((path.clone(), replies.0));
                modelled.insert((path, replies.1));
            }
            if round >= 100 && real.len() >= 6 {
                break;
            }
        }
        done.store(true, std::sync::atomic::Ordering::Relaxed);
    });
    assert_eq!((real.len(), &real), (6, &modelled));
    both.settle(2);
}
