//! What counts as worse.

use std::collections::{BTreeMap, BTreeSet};

use crate::simulator::world::{Broken, Tally};

/// A node and an ID.
pub type Name = (&'static str, String);

/// The end of one calm.
pub struct Calm {
    pub number: u32,
    pub served: BTreeSet<Name>,
    /// They follow from the script alone, and so are the same in both plays.
    pub facts: BTreeMap<Name, Facts>,
    /// The instances that one of the exceptions in `docs/testing.md` applies to, with which one.
    pub excepted: BTreeMap<Name, &'static str>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Facts {
    /// `None` for a process that hangs.
    pub is_alive: Option<bool>,
    /// The last call about it was a deregister.
    pub is_removed: bool,
    /// The same for its link.
    pub is_link_removed: bool,
}

pub fn find_worse(shimmed: &Calm, alone: &Calm, tally: &mut Tally) -> Option<Broken> {
    assert_eq!(shimmed.facts, alone.facts);
    for name in shimmed.served.symmetric_difference(&alone.served) {
        let facts = shimmed.facts[name];
        let verdict = match (shimmed.served.contains(name), facts.is_alive) {
            (true, _) if facts.is_removed => {
                Err("was deregistered, and is served only with the shim")
            }
            (true, Some(false)) => Err("is dead, and served only with the shim"),
            (true, _) => Ok("live instances served only with the shim"),
            (false, Some(true)) if !facts.is_removed && !facts.is_link_removed => {
                Err("is alive, and served only without the shim")
            }
            (false, Some(false)) => Ok("dead instances served only without the shim"),
            (false, _) => Ok("unwanted instances served only without the shim"),
        };
        match verdict.or_else(|what| shimmed.excepted.get(name).copied().ok_or(what)) {
            Ok(kind) => tally.add(kind),
            Err(what) => {
                let ((node, id), calm) = (name, shimmed.number);
                let what = format!("calm {calm} is over: {id} on {node} {what}");
                return Some(Broken {
                    what,
                    about: id[..6].to_owned(),
                });
            }
        }
    }
    None
}
