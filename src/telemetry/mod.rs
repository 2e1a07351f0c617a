//! Logs, metrics and the journal of recent repairs.

mod journal;
mod logs;
mod metrics;
mod suspects;

pub use journal::{Journal, RefusedTarget, Repair};
pub use logs::{LogFormat, init_logs};
pub use metrics::{Levels, Metrics, Traffic, as_plain_text};
pub use suspects::{Area, Findings, SuspectRow, Suspects};
