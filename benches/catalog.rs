//! The catalog fallback and the operator commands, on a large catalog and on a tenth of it.

use std::process::Command;

use crate::figures::{milliseconds, report};
use crate::load::fill_catalog;
use crate::support::*;

/// Every instance is an orphaned proxy, so that a sweep has to list them all.
fn fill(consul: &Consul, instances: usize) {
    fill_catalog(consul, instances, |n| {
        proxy(
            &format!("pod-{}-{}", n / 10, n % 10),
            "gone",
            &format!("web-{}", n / 10 % 500),
        )
    });
}

/// A command's seconds and peak MiB, after checking how many instances it listed.
fn measure(consul: &Consul, line: &str, instances: usize) -> (f64, f64) {
    let mut time = Command::new("time");
    time.args(["--format", "%M"])
        .arg(shim_command().get_program())
        .args(line.split(' '));
    time.args(["--json", "--upstream", &consul.address.to_string()]);
    let mut output = None;
    let took = milliseconds(|| output = Some(time.output().unwrap()));
    let output = output.filter(|it| it.status.success()).unwrap();
    let listed: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!(listed["instances"].as_array().unwrap().len(), instances);
    (
        took / 1000.0,
        String::from_utf8_lossy(&output.stderr)
            .trim()
            .parse::<f64>()
            .unwrap()
            / 1024.0,
    )
}

pub fn run() {
    for instances in [1000, 10_000] {
        let consul = Consul::start();
        fill(&consul, instances);
        let (seconds, memory): (Vec<f64>, Vec<f64>) =
            (0..5).map(|_| measure(&consul, "sweep", instances)).unzip();
        report(&format!("sweep, {instances} instances"), "s", &seconds);
        report(
            &format!("sweep, {instances} instances, peak memory"),
            "MiB",
            &memory,
        );

        let shim = consul.shim("");
        let fall_back = |n: usize| {
            milliseconds(|| drop(shim.deregister(&format!("pod-{n}-0")).ok().did("catalog")))
        };
        report(
            &format!("Catalog fallback, {instances} instances"),
            "ms",
            &Vec::from_iter((0..51).map(fall_back)),
        );
        let double = Double::to(&consul.net, consul.address);
        let counted = consul.shim_for(double.address, "");
        eventually("the watcher has looked", || {
            !double.seen("/v1/agent/services ").is_empty()
        });
        double.forget();
        counted.deregister("pod-99-0").ok().did("catalog");
        println!(
            "Catalog fallback, {instances} instances, calls to Consul: {}",
            double.seen("").len()
        );
        drop((shim, counted));

        for (rate, flag) in [
            ("the default rate", ""),
            ("no rate limit", " --rate 1000000"),
        ] {
            fill(&consul, instances);
            let (seconds, _) = measure(
                &consul,
                &format!("purge --node-meta external-source=kubernetes --apply{flag}"),
                instances,
            );
            assert_eq!(consul.nodes(), ["server"]);
            println!("purge --apply, {instances} instances, {rate}: {seconds:.2} s");
        }
    }
}
