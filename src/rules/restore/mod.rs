//! What the shim keeps of each instance, why one has left, and when it is put back.

pub mod absence;
pub mod definitions;
pub mod links;
pub mod occasion;
pub mod restored;

use std::time::Duration;

/// For how long a lost instance is waited for, and a call that has had no answer may still land.
pub const LATELY: Duration = Duration::from_secs(10 * 60);
