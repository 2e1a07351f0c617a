//! A transparent proxy for the Consul agent that makes deregistration stick.
//!
//! The interface is the `consul-shim` command; `docs/internals/architecture.md` maps the modules.

mod body;
mod cache;
mod cli;
mod clock;
mod cluster;
mod config;
mod consul;
mod engine;
mod fleet;
mod host;
mod live;
mod model;
mod pattern;
mod plural;
mod proxy;
mod rules;
mod safeguard;
mod semaphore;
mod stall;
mod store;
mod telemetry;
mod triggers;
mod upstream;

#[cfg(any(test, fuzzing))]
pub mod fuzz;

#[cfg(test)]
#[path = "../tests/simulator/mod.rs"]
mod simulator;

pub use cli::run;
