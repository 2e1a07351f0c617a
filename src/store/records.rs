//! What the store holds. These types, and the ones from `model` that they
//! contain, are the state format: `tests/fixtures` pins each version of it.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::ops::Not;
use std::sync::Arc;
use std::time::Duration;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::clock::Moment;
use crate::model::{Id, Instance, LocalService, NodeName};

/// Everything that the shim knows of one ID on one node.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Record {
    /// The latest instance under that ID. The other fields are all about it.
    /// `None` if the shim never saw its definition.
    pub instance: Option<Instance>,
    /// As the agent last listed them, in case the instance goes unseen.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub tags: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub state: Option<InstanceState>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ledger: Option<LedgerEntry>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub removal: Option<Box<QueuedRemoval>>,
    /// It is a proxy that has been seen together with its destination.
    #[serde(skip_serializing_if = "Not::not")]
    pub is_watched_link: bool,
    /// For a proxy, as the agent last listed it. Its destination may outlive it, and listen only there.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub local_service: Option<LocalService>,
    /// It stays when another instance takes the ID, since the agent keeps the check.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ejection: Option<Box<Ejection>>,
    /// Oldest first. They stay when another instance takes the ID, since that is what they may hit.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub unanswered: Vec<Unanswered>,
    /// When the shim last sent a removal of its own check that had no answer, and so may still land.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unanswered_readmit: Option<Moment>,
}

/// A removal that was sent to the agent and has had no answer, so that it may still land.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Unanswered {
    pub sent_at: Moment,
    /// The instance that took this one along.
    pub follows: Option<Id>,
}

/// Who vouches for a definition.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SeenAt {
    Agent,
    Catalog,
}

impl Record {
    pub fn presence(&self) -> Option<Presence> {
        self.state.as_ref().map(|state| state.presence)
    }

    pub fn is_present(&self) -> bool {
        self.presence() == Some(Presence::Present)
    }

    pub fn is_of(&self, found: &Instance) -> bool {
        self.instance.as_ref().is_some_and(|it| it.describes(found))
    }

    /// The token that registered it through the shim.
    pub fn registrant(&self) -> Option<Fingerprint> {
        self.ledger.as_ref()?.token
    }

    pub fn is_registered_since(&self, then: Moment) -> bool {
        self.ledger
            .as_ref()
            .is_some_and(|entry| entry.registered_at > then)
    }

    /// The instance, unless the shim has seen it go.
    pub fn last_seen(&self) -> Option<&Instance> {
        let may_be_there = self.presence().is_some_and(Presence::may_be_there);
        self.instance
            .as_ref()
            .filter(|_| may_be_there || self.ledger.is_some())
    }

    pub fn ejection_in_force(&self) -> Option<&Ejection> {
        self.ejection.as_deref().filter(|it| !it.is_suspended)
    }

    /// The instance that the queued removal is for.
    pub fn to_be_removed(&self) -> Option<&Instance> {
        let removal = self.removal.as_ref()?;
        removal.other_instance.as_ref().or(self.instance.as_ref())
    }

    /// The one order of precedence between definitions: the latest counts, except that an agent
    /// that cannot sync leaves an old address or port in the catalog, and so knows better.
    pub fn best_of<'a>(&'a self, found: &'a Instance, seen_at: SeenAt) -> &'a Instance {
        let is_from_agent = self.is_present() || self.ledger.as_ref().is_some_and(|it| it.at_agent);
        match &self.instance {
            Some(known)
                if seen_at == SeenAt::Catalog
                    && is_from_agent
                    && known.is_same_service(found)
                    && !known.describes(found) =>
            {
                known
            }
            _ => found,
        }
    }

    /// What was known of another instance under this ID does not carry over. Says whether it was another.
    pub(super) fn note_instance(&mut self, instance: Instance) -> bool {
        let earlier = self.instance.replace(instance.clone());
        let Some(earlier) = earlier.filter(|known| !known.describes(&instance)) else {
            return false;
        };
        self.tags.clear();
        self.local_service = None;
        self.ledger = None;
        self.is_watched_link = false;
        if let Some(removal) = &mut self.removal {
            removal.other_instance.get_or_insert(earlier);
        }
        true
    }

    pub(super) fn is_empty(&self) -> bool {
        self.state.is_none()
            && self.ledger.is_none()
            && self.removal.is_none()
            && self.ejection.is_none()
            && !self.is_watched_link
    }
}

/// Whether the instance is there, as far as the shim knows.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct InstanceState {
    #[serde(rename = "state")]
    pub presence: Presence,
    pub since: Moment,
    /// What the node was called then, which for this agent may have changed.
    pub node: Option<NodeName>,
    /// For a removal, the tokens that are known to have had a right to the instance.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub entitled: Vec<Fingerprint>,
    /// For a finished removal, a search had shown that no other node had the ID.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub was_the_only_one: bool,
    /// Only a register whose reply was lost says that it is present, so it may never have been.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub is_presumed: bool,
}

impl InstanceState {
    pub fn new(presence: Presence, since: Moment, node: Option<&NodeName>) -> Self {
        Self {
            presence,
            since,
            node: node.cloned(),
            entitled: Vec::new(),
            was_the_only_one: false,
            is_presumed: false,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Presence {
    /// Registered through the shim, or seen in the agent's list.
    Present,
    /// It went some other way: reaped, purged, or removed at the agent.
    Vanished,
    /// A removal was sent, and its outcome is unknown.
    MaybeRemoved,
    /// Its agent has not heard, and will restore it.
    RemovedFromCatalog,
    Removed {
        links_done: bool,
    },
}

impl Presence {
    /// Whether the shim removed it, or may have.
    pub fn is_removal(self) -> bool {
        !matches!(self, Self::Present | Self::Vanished)
    }

    pub fn is_removed(self) -> bool {
        matches!(self, Self::Removed { .. })
    }

    pub fn may_be_there(self) -> bool {
        matches!(self, Self::Present | Self::MaybeRemoved)
    }
}

/// The latest register of the instance or check through the shim.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LedgerEntry {
    pub token: Option<Fingerprint>,
    /// Registered at an agent, as opposed to in the catalog.
    pub at_agent: bool,
    /// By check ID, how long after a restart each check needs to reach its true state.
    #[serde(rename = "turns")]
    pub check_settle_times: BTreeMap<String, Duration>,
    pub registered_at: Moment,
    /// Set if the same instance was known before that register.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub first_registered_at: Option<Moment>,
    /// The client's address. Replicas in networks of their own differ in nothing else.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub registered_from: Option<IpAddr>,
    /// Its port has accepted a probe.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub has_listened: bool,
    /// Since when it has been impossible to tell whether the instance still exists.
    pub unconfirmed_since: Option<Moment>,
}

/// What is still to be done about a removal.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct QueuedRemoval {
    pub stage: Stage,
    /// Its links have yet to be found and removed.
    pub takes_links: bool,
    /// The instance that takes this one along, and without which it stays.
    pub follows: Option<Id>,
    /// The links that the agent has let go already. One that it has again is a new instance.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub removed_links: Vec<Id>,
    /// Set if the removal is not for the record's own instance.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub other_instance: Option<Instance>,
    /// Another service that the agent may have under the ID, since the catalog was behind it. It goes as well.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub registered_as: Option<Instance>,
    /// Empty if any machine with that node name will do.
    pub node_id: String,
    pub proof: Proof,
    pub token: Option<Fingerprint>,
    /// The caller, as owner protection tells them apart.
    pub owner: Option<Fingerprint>,
    pub recorded_at: Moment,
    /// A caller got 200, and so will not ask again.
    pub acknowledged: bool,
    /// The shim chose the node, where the caller named only the ID.
    pub node_was_chosen: bool,
    /// The instance that the caller named has left already, and this is the rest of that repair.
    pub was_begun: bool,
    /// The agent's 404 for it came with a sign of a reload.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub met_reload: bool,
    /// The disk may have missed a register that cancelled it.
    pub may_be_cancelled: bool,
    pub sender: Option<Arc<Sender>>,
}

/// How far a queued removal has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Stage {
    /// Its agent has not heard of it.
    Unsent,
    /// The agent answered 404, as it does for what it keeps during a reload.
    Unconfirmed,
    /// The agent has been given a failing check for it, and will reap it.
    FailingCheck,
    /// The agent has let it go, and its catalog entry may remain.
    LeftAgent,
    /// Its entry has gone, and no agent is to be told.
    LeftCatalog,
}

impl QueuedRemoval {
    /// One that no caller has asked for, and that takes nothing along.
    pub fn new(stage: Stage, proof: Proof, recorded_at: Moment) -> Self {
        Self {
            stage,
            takes_links: false,
            follows: None,
            removed_links: Vec::new(),
            other_instance: None,
            registered_as: None,
            node_id: String::new(),
            proof,
            token: None,
            owner: None,
            recorded_at,
            acknowledged: false,
            node_was_chosen: false,
            was_begun: false,
            met_reload: false,
            may_be_cancelled: false,
            sender: None,
        }
    }

    /// Whether only its links and its catalog entry can be left.
    pub fn has_left(&self) -> bool {
        matches!(self.stage, Stage::LeftAgent | Stage::LeftCatalog)
    }

    /// Whether a caller has been told that the instance is gone, while its agent may still have it.
    pub fn is_owed(&self) -> bool {
        self.acknowledged && !self.has_left()
    }

    /// A caller got 200, and no register can have cancelled that unseen.
    pub fn is_promised(&self) -> bool {
        self.acknowledged && !self.may_be_cancelled
    }

    /// Whether a caller asked for it, as opposed to the shim choosing it.
    pub fn has_a_caller(&self) -> bool {
        self.acknowledged || self.owner.is_some()
    }

    /// With ACLs off, all callers are one.
    pub fn is_asked_by(&self, token: Option<Fingerprint>) -> bool {
        self.token == token || self.proof == Proof::AclsOff
    }
}

/// Why the caller is known to have had the right.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Proof {
    Accepted,
    Ledger,
    AclsOff,
    /// None is needed: it is sent with the caller's own token, while that is in memory.
    CallersToken,
}

/// A check with which the shim keeps an instance out of traffic.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ejection {
    pub cause: EjectionCause,
    pub since: Moment,
    /// The fallback token that registered the check, with which the agent syncs it.
    pub token: Option<Fingerprint>,
    /// `false` while the check is being added or taken away, when the agent and the catalog may or may not have it.
    pub is_in_place: bool,
    /// A pause, a dry run or the token's expiry has ended it. It is kept for afterwards, since nothing else would show its cause.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub is_suspended: bool,
}

#[derive(
    Clone, Debug, PartialEq, Eq, Serialize, Deserialize, strum::IntoStaticStr, strum::VariantNames,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum EjectionCause {
    /// This address and port was open, and now refuses.
    NotListening(String),
    PortTaken,
    /// Its agent says that it is critical, and cannot tell the catalog.
    OutOfSync,
    /// A link of it was deregistered, and it could not be restored if it went too.
    PartnerGone,
}

/// A keyed hash that stands in for a token or a caller.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Fingerprint(pub [u8; 16]);

impl Fingerprint {
    /// Enough to tell tokens apart at a glance.
    pub fn short(self) -> String {
        self.0[..4]
            .iter()
            .map(|byte| format!("{byte:02x}"))
            .collect()
    }
}

/// Who sent a deregister, as far as that can be said without a secret.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sender {
    /// `None` on a unix socket.
    pub address: Option<IpAddr>,
    /// The name in its client certificate.
    pub certificate: Option<String>,
    pub user_agent: Option<String>,
    /// The start of its token's fingerprint.
    pub token: Option<String>,
}

/// Who has catalog-registered an instance, and when, kept under its folded key.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Lease {
    pub owners: Vec<(Fingerprint, Moment)>,
}

/// The upstream as last seen, for a shim that starts while its agent is away.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LastAgent {
    pub node: NodeName,
    pub node_id: String,
    pub datacenter: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub partition: Option<String>,
    pub enterprise: bool,
    pub acls: bool,
    /// Its `allow_write_http_from`, for a start at which that cannot be read.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub allows_writes_from: Option<Vec<IpNet>>,
}
