//! What is removed although nobody has deregistered it.

pub mod stale;
pub mod suspects;
pub mod zombies;
