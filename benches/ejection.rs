//! How soon a killed app leaves traffic, and what watching for that costs.

use std::net::TcpListener;
use std::thread::sleep;
use std::time::Duration;

use serde_json::{Value, json};

use crate::figures::{milliseconds, report};
use crate::load::{id_of, restart_with};
use crate::support::*;

/// Consul's own check at each interval with no shim, and then the shim with no check.
const WATCHERS: [Option<u64>; 3] = [Some(10), Some(1), None];

struct Watched {
    label: String,
    app: App,
    _shim: Option<Shim>,
    consul: Consul,
}

impl Watched {
    fn by(interval: Option<u64>) -> Self {
        let consul = Consul::with_acls();
        let app = App::start(&consul.net);
        let shim = interval.is_none().then(|| consul.shim(""));
        let check = interval.map(|it| {
            app.tcp_check()
                .and(json!({ "Check": { "Interval": format!("{it}s") } }))
        });
        consul.register([app.service("web", "web").and(check.unwrap_or(json!({})))]);
        shim.iter().for_each(|shim| shim.sees(&[&app]));
        let label = interval.map_or("the shim".to_owned(), |it| format!("a check every {it} s"));
        let watched = Self {
            label,
            app,
            _shim: shim,
            consul,
        };
        watched.follow_until(true);
        watched
    }

    /// With a blocking query, as a load balancer does.
    fn follow_until(&self, passes: bool) {
        let mut index = "0".to_owned();
        for _ in 0..100 {
            let reply = self.consul.get(&format!(
                "/v1/health/service/web?passing&wait=1s&index={index}"
            ));
            if (reply.json() != json!([])) == passes {
                return;
            }
            index = reply.header("X-Consul-Index").unwrap().to_owned();
        }
        panic!("{} never noticed", self.label);
    }

    fn raft_index(&self) -> f64 {
        let index: Value =
            self.consul.get("/v1/agent/self").json()["Stats"]["raft"]["last_log_index"].take();
        index.as_str().unwrap().parse().unwrap()
    }
}

pub fn time() {
    const KILLS: usize = 15;
    for interval in WATCHERS {
        let mut watched = Watched::by(interval);
        // Each change comes at a random moment of the watcher's round.
        let pause = || {
            sleep(Duration::from_millis(fastrand::u64(
                ..interval.unwrap_or(1) * 1000,
            )))
        };
        let (mut out, mut back) = (Vec::new(), Vec::new());
        for _ in 0..KILLS {
            pause();
            out.push(milliseconds(|| {
                watched.app.kill();
                watched.follow_until(false);
            }));
            pause();
            let listener = TcpListener::bind(watched.app.address).unwrap();
            back.push(milliseconds(|| watched.follow_until(true)));
            drop(listener);
            watched.app.restart();
            sleep(secs(1));
            watched.follow_until(true);
        }
        report(&format!("out of traffic, by {}", watched.label), "ms", &out);
        report(
            &format!("back in traffic, by {}", watched.label),
            "ms",
            &back,
        );
    }
}

pub fn writes() {
    const RESTARTS: usize = 100;
    for interval in [Some(1), None] {
        let mut watched = Watched::by(interval);
        let before = watched.raft_index();
        for _ in 0..RESTARTS {
            watched.app.kill();
            watched.follow_until(false);
            sleep(Duration::from_millis(fastrand::u64(..500)));
            watched.app.restart();
            watched.follow_until(true);
        }
        let writes = watched.raft_index() - before;
        println!(
            "{RESTARTS} restarts, by {}: {writes} Raft writes",
            watched.label
        );
    }
}

/// Every instance listens, and then all die at once.
pub fn watching() {
    const SECONDS: u64 = 40;
    for instances in [100, 5000] {
        let mut consul = Consul::with_acls();
        let listeners = Vec::from_iter(
            (0..instances).map(|_| TcpListener::bind(consul.net.unused_address()).unwrap()),
        );
        let app = |(number, listener): (usize, &TcpListener)| {
            let address = listener.local_addr().unwrap();
            service(&id_of(number), &format!("web-{}", number % 100))
                .and(json!({ "Address": address.ip(), "Port": address.port() }))
        };
        restart_with(
            &mut consul.server,
            ROOT,
            listeners.iter().enumerate().map(app),
        );
        let percent = |processes: &[&Process]| {
            sleep(secs(5));
            let before = Vec::from_iter(processes.iter().map(|it| it.cpu_seconds()));
            sleep(secs(SECONDS));
            let used = processes
                .iter()
                .zip(before)
                .map(|(it, before)| it.cpu_seconds() - before);
            Vec::from_iter(used.map(|seconds| seconds * 100.0 / SECONDS as f64))
        };
        let alone = percent(&[consul.process()])[0];
        let shim = consul.shim("");
        let both = percent(&[consul.process(), shim.process()]);
        println!(
            "{instances} instances, % of a core: agent alone {alone:.2}, with the shim {:.2}, the shim {:.2}",
            both[0], both[1]
        );
        let took = milliseconds(|| {
            drop(listeners);
            eventually_within(secs(600), "all are out", || {
                sleep(Duration::from_millis(instances as u64 / 5));
                consul
                    .get("/v1/health/state/critical")
                    .json()
                    .as_array()
                    .unwrap()
                    .len()
                    == instances
            });
        });
        println!(
            "{instances} instances die at once: all are out of traffic after {:.1} s",
            took / 1000.0
        );
    }
}
