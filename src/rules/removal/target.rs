//! One instance or check that is to go, and how far it has gone.

use std::time::Duration;

use crate::clock::Moment;
use crate::consul::{Error, NodeState};
use crate::model::{Id, Instance, Key, Kind};
use crate::rules::Intent;
use crate::rules::intent::NodeRoute;
use crate::store::{InstanceState, Presence, Proof};

#[derive(Clone, Debug)]
pub struct Target {
    pub key: Key,
    pub route: NodeRoute,
    pub instance: Instance,
    /// What its caller last registered at the agent under this ID, if that is another service.
    pub registered_as: Option<Instance>,
    /// The instance whose removal takes this one along.
    pub follows: Option<Instance>,
    /// Its ID is that of a nested sidecar whose parent the agent has just let go.
    pub may_be_nested: bool,
    /// Its own nested sidecar, which cannot be looked at once it has gone.
    pub nested_sidecar: Option<Instance>,
    /// It is the caller's instance on one more agent.
    pub is_copy: bool,
    /// A search has shown that no other node has its ID.
    pub is_the_only_one: bool,
    /// Its agent is dead, and is to be told when it returns.
    pub tell_on_return: bool,
    /// Set if this continues a removal that was made then.
    pub repeats: Option<Moment>,
    /// In background work, why its removal may be sent. It decides the token.
    pub proof: Option<Proof>,
    /// To put back if it stays.
    pub state_before: Option<InstanceState>,
}

#[derive(Clone, Debug)]
pub struct Removed {
    pub target: Target,
    pub left: Left,
    pub evidence: Evidence,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Left {
    /// Its agent has let it go, and its catalog entry may remain.
    Agent,
    /// It is out of the catalog, and its agent has not heard.
    Catalog,
    /// It has been given a failing check, and its agent will reap it.
    Traffic,
    /// Neither the agent nor the catalog showed it, and neither accepted anything.
    Unseen,
}

/// Why the shim believes that a target has left.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Evidence {
    /// Consul accepted its removal, which proves the caller's right to it.
    Accepted,
    /// It is a nested sidecar that is missing now that its parent has gone.
    WentWithParent,
    /// It went some other way.
    Vanished,
    Nothing,
}

/// Why a target is still there.
#[derive(Clone, Debug)]
pub enum Stays {
    /// The shim has left it, and the report says why.
    Skipped,
    /// Consul has refused the shim's call, or its agent could not be asked.
    Failed(Error),
    /// Another caller's lease has this long to run.
    Protected(Duration),
    /// The member is dead, and the removal could not be promised.
    MemberDead,
    /// The caller had gone before the shim started, and its call might now hit another instance.
    TooLate,
}

impl Target {
    pub fn has_left(self, left: Left, evidence: Evidence) -> Removed {
        Removed {
            target: self,
            left,
            evidence,
        }
    }

    /// It had left its agent before this repair looked, so nothing shows by whose doing.
    pub fn had_left_its_agent(self) -> Removed {
        self.has_left(Left::Agent, Evidence::Nothing)
    }

    /// The instance that takes this one along, which for a queued link is in its record.
    pub fn leader<'a>(&'a self, intent: &'a Intent) -> Option<&'a Id> {
        let queued = intent.queued().filter(|_| self.key == intent.key);
        let follows = self.follows.as_ref().map(|leader| &leader.id);
        follows.or_else(|| queued?.follows.as_ref())
    }

    /// What must not change while it is removed: itself, what it follows, and what the two have in common.
    pub fn keys_to_lock(&self) -> Vec<Key> {
        let family = (self.key.kind == Kind::Service).then(|| self.instance.family_id());
        let related = family
            .into_iter()
            .chain(self.follows.as_ref().map(|leader| &leader.id));
        related
            .map(|id| self.key.neighbour(id))
            .chain([self.key.clone()])
            .collect()
    }

    /// Where an agent has just answered 404, an entry with another address or port is only out of date.
    pub fn is_listed_as(&self, entry: &Instance) -> bool {
        self.instance.describes(entry)
            || self.route.agent.is_some() && self.instance.is_same_service(entry)
    }
}

impl Removed {
    pub fn presence(&self) -> Presence {
        let Target { route, follows, .. } = &self.target;
        let removed = Presence::Removed {
            links_done: follows.is_some(),
        };
        match self.left {
            _ if self.evidence == Evidence::Vanished => Presence::Vanished,
            Left::Agent => removed,
            Left::Catalog | Left::Unseen if route.state == NodeState::Agentless => removed,
            Left::Catalog => Presence::RemovedFromCatalog,
            Left::Unseen if route.agent.is_none() => Presence::RemovedFromCatalog,
            Left::Traffic | Left::Unseen => Presence::MaybeRemoved,
        }
    }

    /// One 404 does not prove absence: during a reload the agent says that of what it keeps.
    pub fn is_unconfirmed(&self) -> bool {
        self.target.route.agent.is_some() && matches!(self.left, Left::Catalog | Left::Unseen)
    }

    /// It seems to have gone with its parent. Until its entry has gone too, it may be a separate proxy that a reload hides.
    pub fn may_be_hidden(&self) -> bool {
        self.evidence == Evidence::WentWithParent
    }

    /// Whether no agent can restore it.
    pub fn has_left_its_agent(&self) -> bool {
        self.left == Left::Agent && self.target.route.agent.is_some()
    }
}
