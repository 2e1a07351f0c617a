//! What can be wrong with the settings, or with a file that they name.

use std::path::PathBuf;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A bad flag or variable, or a request for help.
    #[error(transparent)]
    Usage(#[from] clap::Error),
    #[error("{path:?}, line {line}: {problem}")]
    Setting {
        path: PathBuf,
        line: usize,
        problem: String,
    },
    #[error("{path:?}: {problem}")]
    File { path: PathBuf, problem: String },
    #[error("cannot set up TLS: {0}")]
    Tls(#[from] rustls::Error),
    #[error("{0}")]
    Invalid(String),
}

impl Error {
    pub(super) fn file(path: impl Into<PathBuf>, problem: impl ToString) -> Self {
        Self::File {
            path: path.into(),
            problem: problem.to_string(),
        }
    }
}
