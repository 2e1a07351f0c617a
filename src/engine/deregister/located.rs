//! What a deregister turns out to be about, and what becomes of that.

use crate::model::Instance;
use crate::rules::removal::target::{Removed, Stays, Target};

pub enum Located {
    /// The shim has to remove it.
    ToRemove(Box<Target>),
    /// It has left, by the caller's own call or an earlier one.
    Removed(Box<Removed>),
    /// It has left, or is promised to, and nothing more is to be done now.
    Settled(Option<Instance>),
    /// Only other agents have it, each a copy.
    Copies(Instance),
    Stays(Stays),
}

impl Located {
    /// The report says why, if there is anything to say.
    pub const NOTHING: Self = Self::Stays(Stays::Skipped);
}

impl From<Target> for Located {
    fn from(target: Target) -> Self {
        Self::ToRemove(target.into())
    }
}

impl From<Removed> for Located {
    fn from(removed: Removed) -> Self {
        Self::Removed(removed.into())
    }
}

/// How the instance that the caller named stands just now. The caller's answer follows from this alone.
#[derive(Clone)]
pub enum Subject {
    Sought,
    Found(Box<Target>),
    Gone,
    Stays(Stays),
}
