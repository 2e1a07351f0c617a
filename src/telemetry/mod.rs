//! Logs, metrics, the status, and the journal that feeds them.

mod journal;
mod levels;
mod logs;
mod metrics;
mod problems;
mod status;
mod suspects;
mod text;

pub use journal::{Event, Journal, Labels, RestoreEvent};
pub use levels::Levels;
pub use logs::{LogFormat, Logs};
pub use metrics::{Metrics, Traffic, as_plain_text};
pub use problems::{Problems, Topic};
pub use status::{EjectedRow, EjectionEvent, PendingRemoval, RefusedTarget, RepairEvent, Status};
pub use suspects::{Area, AroundRow, Findings, SuspectRow, Suspects};
pub use text::{escape_json, is_unprintable};
