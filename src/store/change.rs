//! The only ways in which the tables change.

use jiff::SignedDuration;

use super::definitions::Definition;
use super::pause::Pause;
use super::ports::OpenPort;
use super::records::{
    Ejection, InstanceState, LastAgent, Lease, LedgerEntry, QueuedRemoval, Record, SeenAt,
    Unanswered,
};
use crate::clock::Moment;
use crate::model::{Instance, Key, LocalService};

#[derive(Clone, Debug, PartialEq)]
pub enum Change {
    Record(Key, Edit),
    Definition(Key, Option<Box<Definition>>),
    Lease(Key, Option<Lease>),
    Port(Key, Option<OpenPort>),
    LastAgent(LastAgent),
    ClockLead(SignedDuration),
    Pause(Option<Pause>),
}

/// Sets one part of a record, or with `None` clears it.
#[derive(Clone, Debug, PartialEq)]
pub enum Edit {
    /// It is kept only if the record has another part by the end of the same batch.
    Instance(Instance, SeenAt),
    Tags(Vec<String>),
    LocalService(Option<LocalService>),
    State(Option<InstanceState>),
    Ledger(Option<LedgerEntry>),
    Removal(Option<Box<QueuedRemoval>>),
    WatchLink(bool),
    Ejection(Option<Box<Ejection>>),
    Unanswered(Vec<Unanswered>),
    UnansweredReadmit(Option<Moment>),
    Whole(Box<Record>),
}

impl Edit {
    pub fn of(self, key: &Key) -> Change {
        Change::Record(key.clone(), self)
    }
}

impl Definition {
    pub fn of(self, key: &Key) -> Change {
        Change::Definition(key.clone(), Some(self.into()))
    }
}
