//! One instance that has left, or has been ejected, let back in or restored.

use std::sync::Arc;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::model::{Instance, Key, NodeName};
use crate::store::Sender;

/// For each piece of a caller's text, so that no entry can crowd out many others.
const MAX_CHARACTERS: usize = 512;
const MAX_TAGS: usize = 64;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Departure {
    pub at: Timestamp,
    pub node: String,
    /// `None` for a whole node.
    pub id: Option<String>,
    /// This and the address and port are `None` if the shim could not look at the instance.
    pub service: Option<String>,
    pub address: Option<String>,
    pub port: Option<i64>,
    pub tags: Vec<String>,
    pub datacenter: Option<Arc<str>>,
    pub partition: Option<Arc<str>>,
    pub namespace: Option<Arc<str>>,
    pub cause: Cause,
    /// The header's words for a repair, or why the reaper took it.
    pub details: Vec<String>,
    /// The ID of the instance that took this one along.
    pub followed: Option<String>,
    pub caller: Option<Arc<Sender>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::IntoStaticStr)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Cause {
    /// The caller's own call removed it.
    Deregister,
    /// The shim removed it, on a caller's word.
    Repair,
    /// The same, by a queued removal.
    Queued,
    /// The other side of its link had gone.
    Orphan,
    Reaper,
    /// It left the agent, and not through the shim.
    Outside,
    /// It has not left, and is only kept out of traffic.
    Ejected,
    /// Its ejection has ended.
    Readmitted,
    /// The shim has registered it again.
    Restored,
}

impl Departure {
    pub fn new(at: Timestamp, node: &NodeName, cause: Cause) -> Self {
        let (
            id,
            service,
            address,
            port,
            tags,
            datacenter,
            partition,
            namespace,
            details,
            followed,
            caller,
        ) = Default::default();
        let node = shortened(node.as_str());
        Self {
            at,
            node,
            id,
            service,
            address,
            port,
            tags,
            datacenter,
            partition,
            namespace,
            cause,
            details,
            followed,
            caller,
        }
    }

    /// Consul has accepted a deregister, as it may for what it never had.
    pub fn unverified(at: Timestamp, node: &NodeName) -> Self {
        Self {
            details: vec!["unverified".to_owned()],
            ..Self::new(at, node, Cause::Deregister)
        }
    }

    pub fn of(self, key: &Key, instance: Option<&Instance>, tags: &[String]) -> Self {
        let scope = key.scope.clone();
        Self {
            id: Some(shortened(key.id.as_str())),
            service: instance.map(|it| shortened(&it.name)),
            address: instance.map(|it| shortened(&it.address)),
            port: instance.map(|it| it.port),
            tags: tags.iter().take(MAX_TAGS).map(|it| shortened(it)).collect(),
            datacenter: scope.datacenter,
            partition: scope.partition,
            namespace: scope.namespace,
            ..self
        }
    }
}

pub fn shortened(text: &str) -> String {
    text.chars().take(MAX_CHARACTERS).collect()
}
