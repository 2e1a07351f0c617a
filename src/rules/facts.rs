//! What the engine has found out for one repair. It forgets a fact as soon as that may be out of date.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::intent::Agent;
use crate::consul::{Check, Error, Identity, Member, Node, ServiceEntry, Verdict};
use crate::model::{Endpoint, Id, Instance, Key, NodeName, Probe};

/// Something to ask Consul. Each names the [`Value`] that answers it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Query {
    /// `Service`, which is `None` only for a 404.
    Service(Agent, Id),
    /// `ServiceWithChecks`, likewise.
    ServiceWithChecks(Agent, Id),
    /// `Services`: those with this text as their ID or their name.
    ServicesCalled(Agent, Id),
    /// `Services`: the proxies that name this ID.
    Proxies(Agent, Id),
    /// `Instances`: the check with this ID, if there is one.
    Check(Agent, Id),
    /// `Checks`: those of one service.
    ServiceChecks(Agent, Id),
    /// `Identity`.
    Identity(Agent),
    /// `Sighting`.
    Sighting(Agent, Id),
    /// `Nodes`: the node, unless it is absent or hidden, with the entries of this ID and its proxies.
    Entries(NodeName, Id),
    /// `Yes` if the node has neither this instance's entry nor a proxy's for it. No proves nothing.
    IsClear(NodeName, Instance),
    /// `Checks`: the catalog's with this check ID.
    CheckEntry(NodeName, Id),
    /// `Checks`: the catalog's for one service.
    EntryChecks(NodeName, Id),
    /// `Yes` if the upstream, which has answered 404 for this ID, turns out to be several agents.
    IsOnAnotherAgent(Id),
    /// `Member`.
    Member(NodeName),
    /// `Yes` if a list of the last few seconds shows that no node had this service ID. No proves nothing.
    WasNowhere(Id),
    /// `Nodes`: all that have this service ID.
    Search(Id),
    /// `Probe`. This one is not for Consul.
    Probe(Endpoint),
    /// `Yes` if the leader says that the caller's token does not exist.
    TokenIsDead,
}

impl Query {
    pub fn agent(&self) -> Option<Agent> {
        match self {
            Self::Service(agent, _)
            | Self::ServiceWithChecks(agent, _)
            | Self::ServicesCalled(agent, _)
            | Self::Proxies(agent, _)
            | Self::Check(agent, _)
            | Self::ServiceChecks(agent, _)
            | Self::Identity(agent)
            | Self::Sighting(agent, _) => Some(*agent),
            _ => None,
        }
    }

    /// Whether it waits for a read that serves other repairs too.
    pub fn is_shared(&self) -> bool {
        use Query::*;
        matches!(
            self,
            ServicesCalled(..) | Proxies(..) | Check(..) | ServiceChecks(..)
        ) || matches!(
            self,
            Entries(..) | CheckEntry(..) | EntryChecks(..) | WasNowhere(_) | Search(_)
        )
    }

    /// Whether its answer still serves after a removal at an agent. The rules
    /// themselves take what they have removed out of a list of proxies.
    pub fn outlasts_a_removal(&self) -> bool {
        matches!(
            self,
            Self::Proxies(..) | Self::Identity(_) | Self::Member(_) | Self::TokenIsDead
        )
    }
}

/// What an agent's successive lists show of one ID.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Sighting {
    /// For how long every list has lacked it. `None` if the latest has it.
    pub missing_for: Option<Duration>,
    /// For how long the lists have shown no sign of a reload.
    pub steady_for: Duration,
    pub answering_for: Duration,
    /// The shim has seen the agent stop answering, so it may have restarted.
    pub was_away: bool,
}

/// Picks one kind of answer out of a [`Value`].
pub trait FromValue {
    fn from_value(value: &Value) -> Option<&Self>;
}

macro_rules! values {
    ($($name:ident($inner:ty),)+) => {
        #[derive(Clone, Debug)]
        pub enum Value {
            $($name($inner),)+
        }

        $(impl FromValue for $inner {
            fn from_value(value: &Value) -> Option<&Self> {
                if let Value::$name(inner) = value { Some(inner) } else { None }
            }
        })+
    };
}

values! {
    Service(Option<ServiceEntry>),
    ServiceWithChecks(Option<(ServiceEntry, Vec<Check>)>),
    Services(Vec<ServiceEntry>),
    Instances(Vec<Instance>),
    Checks(Vec<Check>),
    Identity(Identity),
    Sighting(Sighting),
    Nodes(Vec<Node>),
    Member(Option<Member>),
    Probe(Probe),
    Yes(bool),
}

impl Value {
    pub fn rows(&self) -> Vec<&ServiceEntry> {
        match self {
            Self::Service(row) => row.iter().collect(),
            Self::ServiceWithChecks(found) => found.iter().map(|(row, _)| row).collect(),
            Self::Services(rows) => rows.iter().collect(),
            Self::Nodes(nodes) => nodes.iter().flat_map(|it| &it.services).collect(),
            _ => Vec::new(),
        }
    }
}

/// How something is known. What has not been read has no fact.
#[derive(Clone, Debug)]
pub enum Fact {
    Whole(Value),
    /// Consul said that ACLs hid part of it.
    Filtered(Value),
    Failed(Error),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Credential {
    /// The caller's token. Background work has the one that its proof allows.
    Callers,
    Fallback,
}

/// Where a removal is sent.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Place {
    Agent(Agent),
    /// The agent's own reaper, by way of a failing check.
    AgentsReaper(Agent),
    Catalog(NodeName),
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Removal {
    pub key: Key,
    pub place: Place,
    pub credential: Credential,
    /// For check-and-set: the catalog entry, and the index that it was read at.
    pub if_unchanged: Option<(Instance, u64)>,
}

#[derive(Debug, Default)]
pub struct Facts {
    pub read: BTreeMap<Query, Fact>,
    /// An accepted removal, or why it was not.
    pub sent: BTreeMap<Removal, Result<(), Error>>,
    /// Goes up each time that the two above are forgotten.
    pub round: u32,
    /// What became of the caller's own call. `None` until it has been forwarded.
    pub own_call: Option<Result<Verdict, Error>>,
    pub has_replied: bool,
    /// Removals that could not be queued, because the disk failed.
    pub unsaved: BTreeSet<Key>,
}

impl Facts {
    pub fn start_again(&mut self) {
        self.read.clear();
        self.sent.clear();
        self.round += 1;
    }

    pub fn own_verdict(&self) -> Option<Verdict> {
        self.own_call.as_ref()?.as_ref().ok().copied()
    }
}
