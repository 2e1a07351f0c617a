//! What shims share through Consul's KV store: one switch that pauses them all, and a record of each.

mod pause;
mod publisher;
mod record;
mod tidy;

pub use pause::{PAUSE_KEY, PauseWatcher, read_pause};
pub use publisher::{Published, Publisher};
pub use record::{NODES_PREFIX, NodeRecord};
