//! Whether an instance is there, and whether it is alive.

pub mod absence;
mod alive;
pub mod endpoints;
pub mod settling;

pub use alive::{Life, test_of_life};
