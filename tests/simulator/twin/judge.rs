//! What counts as worse.

use std::collections::{BTreeMap, BTreeSet};

use crate::simulator::world::{Broken, Tally};

/// A node and an ID.
pub type Name = (&'static str, String);

/// The end of one calm.
pub struct Calm {
    pub number: u32,
    pub served: BTreeSet<Name>,
    /// Those served by an entry that their agent has lost and cannot delete, and that have been interrupted since.
    pub frozen: BTreeSet<Name>,
    /// They follow from the script alone, and so are the same in both plays.
    pub facts: BTreeMap<Name, Facts>,
    pub excepted: BTreeSet<(Name, Exception)>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Facts {
    /// `None` for a process that hangs.
    pub is_alive: Option<bool>,
    /// The last call about it was a deregister.
    pub is_removed: bool,
    /// The same for its link.
    pub is_link_removed: bool,

    /// Changes with each register.
    pub registered_at: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub enum Worse {
    #[error("is alive, and served only without the shim")]
    LiveIsLost,
    #[error("is dead, and served only with the shim")]
    DeadIsServed,
    #[error("was deregistered, and is served only with the shim")]
    RemovedIsBack,
}

/// `docs/internals/testing.md` gives the reason for each.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::IntoStaticStr, strum::EnumIter,
)]
pub enum Exception {
    #[strum(serialize = "exceptions for a deregister around the shim that it cannot recognise")]
    UnseenDeregister,
    #[strum(serialize = "exceptions for a deregister that Consul loses in a reload")]
    LostInReload,

    #[strum(serialize = "exceptions for a dead app whose port says nothing")]
    UnclearPort,
    #[strum(serialize = "exceptions for a late removal that the shim cannot undo")]
    LateDeregister,
    #[strum(serialize = "exceptions for the nested sidecar of an app that is down")]
    NestedSidecar,

    #[strum(serialize = "exceptions for a clock that is set forward while the shim restarts")]
    ClockJump,
    #[strum(serialize = "exceptions for a frozen entry that was cleared while its app was down")]
    FrozenEntry,
}

impl Exception {
    fn covers(self, worse: Worse, facts: Facts) -> bool {
        match self {
            Self::UnseenDeregister | Self::LostInReload => worse == Worse::RemovedIsBack,
            Self::UnclearPort => facts.is_alive == Some(false),
            Self::ClockJump | Self::NestedSidecar | Self::LateDeregister | Self::FrozenEntry => {
                worse == Worse::LiveIsLost
            }
        }
    }
}

pub fn find_worse(shimmed: &Calm, alone: &Calm, tally: &mut Tally) -> Option<Broken> {
    assert_eq!(shimmed.facts, alone.facts);
    for name in shimmed.served.symmetric_difference(&alone.served) {
        let facts = shimmed.facts[name];
        let verdict = match (shimmed.served.contains(name), facts.is_alive) {
            (true, _) if facts.is_removed => Err(Worse::RemovedIsBack),
            (true, Some(false)) => Err(Worse::DeadIsServed),
            (true, _) => Ok("live instances served only with the shim"),
            (false, Some(true)) if !facts.is_removed && !facts.is_link_removed => {
                Err(Worse::LiveIsLost)
            }
            (false, Some(false)) => Ok("dead instances served only without the shim"),
            (false, _) => Ok("unwanted instances served only without the shim"),
        };
        let applies = |exception: &Exception| match exception {
            Exception::FrozenEntry => alone.frozen.contains(name),
            _ => shimmed.excepted.contains(&(name.clone(), *exception)),
        };
        let excuse = |worse: Worse| {
            let mut exceptions =
                <Exception as strum::IntoEnumIterator>::iter().filter(|it| it.covers(worse, facts));
            exceptions.find(applies).map(Into::into).ok_or(worse)
        };
        match verdict.or_else(excuse) {
            Ok(kind) => tally.add(kind),
            Err(worse) => {
                let ((node, id), calm) = (name, shimmed.number);
                let what = format!("calm {calm} is over: {id} on {node} {worse}");
                return Some(Broken {
                    what,
                    about: id[..6].to_owned(),
                });
            }
        }
    }
    None
}
