//! The real engine against a cluster that a few typed facts describe, one repair at a time.
//!
//! A case is its facts, what starts the repair, and what must come of it. The outcome lists
//! the shim's own removals, what it has queued, the answer if that is not Consul's, the header,
//! and what the repair removes in the ten seconds after its reply.

mod consul;
pub mod facts;
mod properties;
mod run;
pub mod scene;
mod tables;
mod wiring;
