//! Benchmarks. `scripts/bench` runs them, and `docs/performance.md` has the figures.

#![allow(clippy::unwrap_used, clippy::expect_used)]

#[path = "../tests/support/mod.rs"]
mod support;

mod bad_week;
mod bystander;
mod catalog;
mod cpu;
mod deadlines;
mod ejection;
mod figures;
mod fleet;
mod growth;
mod load;
mod pass_through;
mod proxies;
mod restores;
mod soak;
mod storms;
mod writes;

const BENCHMARKS: [(&str, fn()); 26] = [
    ("week", bad_week::run),
    ("cpu", cpu::reads),
    ("mix", cpu::mix),
    ("large", cpu::large),
    ("tls", cpu::tls),
    ("counts", cpu::counts),
    ("latency", pass_through::latency),
    ("memory", pass_through::memory),
    ("hogs", bystander::hogs),
    ("handshakes", bystander::handshakes),
    ("ledger", bystander::full_ledger),
    ("writes", writes::run),
    ("catalog", catalog::run),
    ("deadlines", deadlines::run),
    ("sidecars", storms::sidecars),
    ("unknown", storms::unknown_ids),
    ("queued", storms::queued_removals),
    ("bodies", storms::large_bodies),
    ("tables", growth::tables),
    ("kills", ejection::time),
    ("restarts", ejection::writes),
    ("watching", ejection::watching),
    ("definitions", restores::definitions),
    ("wipe", restores::wiped_agent),
    ("fleet", fleet::run),
    ("soak", soak::run),
];

fn main() {
    support::serve_if_asked();
    let wanted: Vec<String> = std::env::args()
        .skip(1)
        .filter(|it| !it.starts_with('-'))
        .collect();
    let names = BENCHMARKS.map(|(name, _)| name);
    assert!(
        wanted.iter().all(|it| names.contains(&it.as_str())),
        "expected some of {names:?}"
    );
    for (name, benchmark) in BENCHMARKS {
        // The soak takes ten minutes, so it runs only when it is named.
        if wanted.iter().any(|it| it == name) || wanted.is_empty() && name != "soak" {
            println!("\n## {name}");
            benchmark();
        }
    }
}
