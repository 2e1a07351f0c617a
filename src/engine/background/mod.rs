//! Removals that no caller is waiting for. Each attempt reads Consul afresh, and needs a leader.

mod attempt;
mod orphan;
mod queued;
mod zombie;
