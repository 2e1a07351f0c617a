//! A transparent proxy for the Consul agent that makes deregistration stick.
//!
//! The interface is the `consul-shim` command; `docs/architecture.md` maps the modules.

mod cli;
mod config;
mod consul;
mod model;
mod proxy;
mod reconcile;
mod repair;
mod stall;
mod store;
mod telemetry;
mod upstream;

#[cfg(any(test, fuzzing))]
pub mod fuzz;

pub use cli::run;
