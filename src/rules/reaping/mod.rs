//! What is removed although nobody has deregistered it.

pub mod out_of_sync;
pub mod stale;
pub mod suspects;
pub mod zombies;
