//! Logs, metrics and the journal of recent repairs.

mod journal;
mod logs;
mod metrics;
mod problems;
mod suspects;

pub use journal::{Journal, RefusedTarget, Repair};
pub use logs::{LogFormat, Logs};
pub use metrics::{Levels, Metrics, Traffic, as_plain_text};
pub use problems::{Problems, Topic};
pub use suspects::{Area, Findings, SuspectRow, Suspects};
