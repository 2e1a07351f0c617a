//! The commands that are about every shim at once. They talk to Consul, and to no shim.

mod pause;
mod report;
mod show;
mod view;

pub(super) use self::pause::{PauseCommand, ResumeCommand};
pub(super) use self::report::ReportCommand;
pub(super) use self::show::{history, status};
