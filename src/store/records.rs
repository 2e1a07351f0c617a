//! What the store holds. These types, and the ones from `model` that they
//! contain, are the state format: `tests/fixtures` pins each version of it.

use std::collections::BTreeMap;
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::model::{Id, Instance, NodeName};

/// A keyed hash that stands in for a token or a caller.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fingerprint(pub [u8; 16]);

/// The ledger's entry for the latest register of an instance or check.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    pub instance: Instance,
    pub token: Option<Fingerprint>,
    /// Registered at an agent, as opposed to in the catalog.
    pub at_agent: bool,
    /// By check ID, how long after a restart each check needs to reach its true state.
    pub turns: BTreeMap<String, Duration>,
    pub registered_at: Timestamp,
    /// Since when it has been impossible to tell whether the instance still exists.
    pub unconfirmed_since: Option<Timestamp>,
}

/// A removal that is still to be delivered.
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
}

impl Pending {
    /// With ACLs off, all callers are one.
    pub fn is_asked_by(&self, token: Option<Fingerprint>) -> bool {
        self.token == token || self.proof == Proof::AclsOff
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Work {
    /// The agent has accepted the removal, and the catalog row may remain.
    Row,
    Instance,
    InstanceAndLinks,
}

/// Why the caller is known to have had the right.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Proof {
    Accepted,
    Ledger,
    AclsOff,
}

/// A link that has been seen whole, kept under its proxy's key.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Link {
    pub proxy: Instance,
    pub destination: Instance,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Recent {
    pub removed_at: Timestamp,
    /// The node's agent knows, so it will not restore the instance.
    pub at_agent: bool,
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
    pub enterprise: bool,
    pub acls: bool,
}
