//! Log output, to standard error.

use tracing::Level;
use tracing_appender::non_blocking::{NonBlockingBuilder, WorkerGuard};

/// Past this, lines are dropped: a stalled log reader must not stall traffic.
const BUFFERED_LINES: usize = 4096;

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

/// Dropping the guard writes out what is buffered.
pub fn init_logs(format: LogFormat, level: Level) -> WorkerGuard {
    let writer = NonBlockingBuilder::default().buffered_lines_limit(BUFFERED_LINES).thread_name("log");
    let (writer, guard) = writer.finish(std::io::stderr());
    let logs = tracing_subscriber::fmt().with_writer(writer).with_max_level(level).with_target(false);
    match format {
        LogFormat::Text => logs.init(),
        LogFormat::Json => logs.json().flatten_event(true).init(),
    }
    guard
}
