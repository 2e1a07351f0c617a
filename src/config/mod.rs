//! Settings, from flags over environment variables over a file, and the files that they name.

mod file;
mod layers;
mod reload;
mod settings;
mod text;
pub mod tls;
mod values;
mod verifier;

use std::path::PathBuf;

pub use layers::{describe, parse};
pub use reload::Reloader;
pub use settings::{ServeSettings, UpstreamSettings};
pub use text::operator_token;
pub use values::{Listen, non_empty};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A bad flag or variable, or a request for help.
    #[error(transparent)]
    Usage(#[from] clap::Error),
    #[error("{path:?}, line {line}: {problem}")]
    Setting { path: PathBuf, line: usize, problem: String },
    #[error("{path:?}: {problem}")]
    File { path: PathBuf, problem: String },
    #[error("cannot set up TLS: {0}")]
    Tls(#[from] rustls::Error),
    #[error("{0}")]
    Invalid(String),
}

impl Error {
    fn file(path: impl Into<PathBuf>, problem: impl ToString) -> Self {
        Self::File { path: path.into(), problem: problem.to_string() }
    }
}
