//! Registers and verified deregisters, on an agent with 1,000 services.

use crate::figures::{median, milliseconds, ratios, report};
use crate::support::*;

const ROUNDS: usize = 7;
const PER_ROUND: usize = 100;

pub fn run() {
    for (acls, start) in [("off", Consul::start as fn() -> Consul), ("on", Consul::with_acls)] {
        let consul = start();
        let shim = consul.shim("");
        let token = if consul.has_acls() { consul.token_for("web").secret } else { String::new() };
        let paths = [consul.token(&token).keep_alive(), shim.token(&token).keep_alive()];
        paths[1].register((0..1000).map(|n| service(&format!("resident-{n}"), &format!("web-{}", n % 100))));

        // By call, then by path, each round's median.
        let mut rounds: [[Vec<f64>; 2]; 2] = Default::default();
        for round in 0..ROUNDS {
            let mut samples: [[Vec<f64>; 2]; 2] = Default::default();
            for turn in 0..2 * PER_ROUND {
                let (path, id) = (turn % 2, format!("web-{round}-{turn}"));
                samples[0][path].push(milliseconds(|| paths[path].register([service(&id, "web")])));
                samples[1][path].push(milliseconds(|| drop(paths[path].deregister(&id).ok())));
            }
            rounds.iter_mut().flatten().zip(samples.iter().flatten()).for_each(|(rounds, it)| rounds.push(median(it)));
        }
        assert_eq!(consul.rows("server").len(), 1000);
        for (call, [direct, proxied]) in ["Register", "Deregister"].iter().zip(&rounds) {
            report(&format!("{call}, ACLs {acls}, direct"), "ms", direct);
            report(&format!("{call}, ACLs {acls}, through the shim"), "ms", proxied);
            report(&format!("{call}, ACLs {acls}, ratio"), "×", &ratios(proxied, direct));
        }
    }
}
