//! Why an attempt at a repair has ended early.

use std::time::Duration;

use crate::consul::Error;

/// Between two attempts that wait for time to pass.
pub const WATCH_EVERY: Duration = Duration::from_millis(500);

/// The next attempt starts from the top, and reads everything afresh.
#[derive(Clone, Debug)]
pub enum Wait {
    /// What it has read may be out of date. It keeps its locks, and starts again at once.
    Overtaken,
    /// Other calls have kept its instances locked, or a line has not moved, for too long.
    Busy,
    /// Time has to show something: what the checks say, or that an absence is no reload.
    Watching,
    /// The node is dead.
    ForAgent,
    Failed(Error),
    /// Something that an operator has to mend.
    Stuck(String),
}

pub type Attempt<T = ()> = Result<T, Wait>;

impl Wait {
    pub fn stuck(cause: &str) -> Self {
        Self::Stuck(cause.to_owned())
    }

    /// `None` if nothing is wrong.
    pub fn cause(&self) -> Option<String> {
        match self {
            Self::Failed(error) => Some(error.to_string()),
            Self::Stuck(cause) => Some(cause.clone()),
            Self::Overtaken | Self::Busy | Self::Watching | Self::ForAgent => None,
        }
    }
}

impl From<Error> for Wait {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}
