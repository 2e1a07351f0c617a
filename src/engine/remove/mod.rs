//! The one way in which any instance goes, whoever asked.
//!
//! `instance.rs` takes one instance off its agent, or out of the catalog. `finish.rs` then has its
//! links follow, and verifies the catalog. Each of their calls to Consul goes through `send.rs`.

mod crowded;
mod finish;
mod instance;
mod links;
mod send;

pub(super) use links::Sources;
