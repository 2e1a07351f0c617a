//! Puts an instance back, from its definition. `put_back.rs` has the whole course of that.

mod follow_up;
mod order;
mod put_back;
mod records;

pub use order::{NotRestored, RestoreOrder};
