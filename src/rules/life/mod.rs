//! Whether an instance is there, and whether it is alive.

pub mod absence;
pub mod health;
