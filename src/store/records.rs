//! What the store holds. These types, and the ones from `model` that they
//! contain, are the state format: `tests/fixtures` pins each version of it.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use ipnet::IpNet;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::model::{Id, Instance, NodeName};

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

/// The ledger's entry for the latest register of an instance or check.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LedgerEntry {
    pub instance: Instance,
    pub token: Option<Fingerprint>,
    /// Registered at an agent, as opposed to in the catalog.
    pub at_agent: bool,
    /// By check ID, how long after a restart each check needs to reach its true state.
    #[serde(rename = "turns")]
    pub check_settle_times: BTreeMap<String, Duration>,
    pub registered_at: Timestamp,
    /// Set if the same instance was known before that register.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub first_registered_at: Option<Timestamp>,
    /// Its port has accepted a probe.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_listened: bool,
    /// Since when it has been impossible to tell whether the instance still exists.
    pub unconfirmed_since: Option<Timestamp>,
}

/// A queued removal.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Pending {
    /// `None` if the agent was away and the shim had never seen the instance.
    pub instance: Option<Instance>,
    pub node_id: String,
    pub work: Work,
    /// The instance that takes this one along, and without which it stays.
    #[serde(default)]
    pub follows: Option<Id>,
    pub proof: Proof,
    pub token: Option<Fingerprint>,
    pub recorded_at: Timestamp,
    /// The caller got 200, and so will not ask again.
    #[serde(default)]
    pub acknowledged: bool,
    /// The shim chose the node, where the caller named only the ID.
    #[serde(default)]
    pub node_was_chosen: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sender: Option<Arc<Sender>>,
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

impl Pending {
    /// Whether a caller has been told that the instance is gone, while its agent may still have it.
    pub fn is_owed(&self) -> bool {
        self.acknowledged && self.work != Work::CatalogEntry
    }

    /// With ACLs off, all callers are one.
    pub fn is_asked_by(&self, token: Option<Fingerprint>) -> bool {
        self.token == token || self.proof == Proof::AclsOff
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Work {
    /// The agent has accepted the removal, and the catalog entry may remain.
    #[serde(rename = "row")]
    CatalogEntry,
    Instance,
    InstanceAndLinks,
    /// The agent answered 404, as it does for what it keeps during a reload.
    Confirm,
    /// The agent has been given a failing check for it, and will reap it.
    FailingCheck,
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

/// A link that has been seen whole, kept under its proxy's key.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Link {
    pub proxy: Instance,
    pub destination: Instance,
}

/// The latest that is known of an ID on a node.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct InstanceState {
    pub state: State,
    pub since: Timestamp,
    /// `None` if the shim never saw its definition.
    pub instance: Option<Instance>,
    /// What the node was called then, which for this agent may have changed.
    pub node: Option<NodeName>,
    /// As the agent last listed them, in case the instance goes unseen.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tags: Vec<String>,
    /// For a removal, the tokens that are known to have had a right to the instance.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub entitled: Vec<Fingerprint>,
}

impl InstanceState {
    /// Whether the shim removed it, or may have.
    pub fn is_removal(&self) -> bool {
        !matches!(self.state, State::Present | State::Vanished)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum State {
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

/// Who has catalog-registered an instance, and when, kept under its folded key.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Lease {
    pub owners: Vec<(Fingerprint, Timestamp)>,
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
