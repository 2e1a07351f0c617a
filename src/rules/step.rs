//! What the rules ask the engine to do next.

use super::facts::{Query, Removal};
use crate::consul::Error;
use crate::model::Key;
use crate::store::{Change, Durability};

#[derive(Debug)]
pub enum Step {
    /// Keeps other calls away from these instances, until the repair waits or ends.
    Lock(Vec<Key>),
    /// Reads the first. The others are started too, since they will be needed.
    Read(Query, Vec<Query>),
    /// Sends the caller's own call, exactly once, and starts these reads beside it.
    Forward(Vec<Query>),
    Send(Removal),
    Commit(Vec<Change>, Durability),
    /// Lets go of the locks, forgets the facts, and tries again later.
    Wait(Pause),
    Done,
}

#[derive(Clone, Debug)]
#[cfg_attr(test, derive(strum::IntoStaticStr))]
pub enum Pause {
    /// Time has to show something: what the checks say, or that an absence is no reload.
    Watching,
    /// The node is dead.
    ForAgent,
    Failed(Error),
    /// Something that an operator has to mend.
    Stuck(String),
}

/// A rule goes on with `Ok`, and stops at the first thing that it needs the engine to do.
pub type Flow<T = ()> = Result<T, Step>;

pub fn failed(error: &Error) -> Step {
    Step::Wait(Pause::Failed(error.clone()))
}

pub fn stuck(cause: impl Into<String>) -> Step {
    Step::Wait(Pause::Stuck(cause.into()))
}

pub fn commit(changes: Vec<Change>, durability: Durability) -> Flow {
    if changes.is_empty() {
        Ok(())
    } else {
        Err(Step::Commit(changes, durability))
    }
}
