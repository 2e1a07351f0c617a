//! Log output, to standard error.

use super::text::escape_json;

use std::io::{self, Write};

use tracing::Level;
use tracing_appender::non_blocking::{NonBlocking, NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::filter::LevelFilter;
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::reload::{self, Handle};
use tracing_subscriber::util::SubscriberInitExt;
use tracing_subscriber::{Layer, Registry};

/// Past this, lines are dropped: a stalled log reader must not stall traffic.
const BUFFERED_LINES: usize = 4096;

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

type Output = Box<dyn Layer<Registry> + Send + Sync>;

/// Dropping it writes out what is buffered.
pub struct Logs {
    writer: NonBlocking,
    output: Handle<Output, Registry>,
    _guard: WorkerGuard,
}

impl Logs {
    pub fn start(format: LogFormat, level: Level) -> Self {
        let writer = NonBlockingBuilder::default()
            .buffered_lines_limit(BUFFERED_LINES)
            .thread_name("log");
        let (writer, guard) = writer.finish(std::io::stderr());
        let (layer, output) = reload::Layer::new(output_to(writer.clone(), format, level));
        Registry::default().with(layer).init();
        Self {
            writer,
            output,
            _guard: guard,
        }
    }

    pub fn change(&self, format: LogFormat, level: Level) {
        let _the_subscriber_is_global =
            self.output
                .reload(output_to(self.writer.clone(), format, level));
    }
}

/// Each write is one whole line.
struct EscapedJson(NonBlocking);

impl Write for EscapedJson {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        self.0
            .write_all(escape_json(&String::from_utf8_lossy(line)).as_bytes())?;
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

fn output_to(writer: NonBlocking, format: LogFormat, level: Level) -> Output {
    let lines = tracing_subscriber::fmt::layer().with_target(false);
    let level = LevelFilter::from_level(level);
    match format {
        LogFormat::Text => lines.with_writer(writer).and_then(level).boxed(),
        LogFormat::Json => lines
            .with_writer(move || EscapedJson(writer.clone()))
            .json()
            .flatten_event(true)
            .and_then(level)
            .boxed(),
    }
}
