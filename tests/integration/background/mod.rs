//! Removals that no caller is waiting for.

mod dead_instances;
mod ejection;
mod the_living;
mod watcher;
mod worker_returns;
