//! Registers and verified deregisters, on an agent with 1,000 services.

use std::time::Duration;

use crate::figures::{median, milliseconds, ratios, report};
use crate::support::*;

const ROUNDS: usize = 7;
const PER_ROUND: usize = 100;
/// Until the shim has watched an agent for 5 s, it allows for a reload and reads more.
const WARM_UP: Duration = Duration::from_secs(8);

/// Takes turns between the direct path and the shim's.
fn compare(label: &str, paths: &[Api; 2], body: fn(&str, &str) -> Value) {
    // By call, then by path, each round's median.
    let mut rounds: [[Vec<f64>; 2]; 2] = Default::default();
    for _ in 0..ROUNDS {
        let mut samples: [[Vec<f64>; 2]; 2] = Default::default();
        for path in (0..2).cycle().take(2 * PER_ROUND) {
            let id = format!("web-{}", fastrand::u64(..));
            samples[0][path].push(milliseconds(|| paths[path].register([body(&id, "web")])));
            samples[1][path].push(milliseconds(|| drop(paths[path].deregister(&id).ok())));
        }
        rounds
            .iter_mut()
            .flatten()
            .zip(samples.iter().flatten())
            .for_each(|(rounds, it)| rounds.push(median(it)));
    }
    for (call, [direct, proxied]) in ["Register", "Deregister"].iter().zip(&rounds) {
        report(&format!("{call}, {label}, direct"), "ms", direct);
        report(&format!("{call}, {label}, through the shim"), "ms", proxied);
        report(
            &format!("{call}, {label}, ratio"),
            "×",
            &ratios(proxied, direct),
        );
    }
}

pub fn run() {
    for (acls, start) in [
        ("off", Consul::start as fn() -> Consul),
        ("on", Consul::with_acls),
    ] {
        let consul = start();
        let shim = consul.shim("");
        let token = if consul.has_acls() {
            consul.token_for("web").secret
        } else {
            String::new()
        };
        let paths = [
            consul.token(&token).keep_alive(),
            shim.token(&token).keep_alive(),
        ];
        paths[1].register(
            (0..1000).map(|n| service(&format!("resident-{n}"), &format!("web-{}", n % 100))),
        );
        std::thread::sleep(WARM_UP);
        compare(&format!("ACLs {acls}"), &paths, service);
        compare(&format!("ACLs {acls}, a sidecar"), &paths, with_sidecar);
        assert_eq!(consul.rows("server").len(), 1000);
    }
}
