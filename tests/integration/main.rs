//! The built binary against real Consul agents. Run these with `scripts/test`.

#![allow(clippy::unwrap_used, clippy::expect_used)]

#[path = "../support/mod.rs"]
mod support;
#[macro_use]
mod stage;

mod agents;
mod background;
mod commands;
mod failures;
mod fleet;
mod model;
mod operations;
mod project;
mod proxying;
mod repairs;
mod restores;
