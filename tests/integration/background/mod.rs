//! Removals that no caller is waiting for.

mod dead_instances;
mod watcher;
mod worker_returns;
