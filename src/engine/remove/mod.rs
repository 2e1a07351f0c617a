//! The one way in which any instance goes, whoever asked.
//!
//! `instance.rs` takes one instance off its agent, or out of the catalog. `finish.rs` then has its
//! links follow, and has `verify.rs` see to the catalog. Each of their calls to Consul goes through `send.rs`.

mod finish;
mod instance;
mod keep;
mod links;
mod send;
mod verify;

pub(super) use links::Sources;
