//! `/_shim/status`, as the shim writes it and the `status` command reads it.

use std::borrow::Cow;
use std::net::IpAddr;
use std::ops::Not;
use std::sync::Arc;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::suspects::{AroundRow, SuspectRow};
use crate::model::Names;
use crate::store::{Pause, Sender};

/// One of the shim's own words, which costs no allocation until it is read back.
pub type Word = Cow<'static, str>;

#[derive(Default, Serialize, Deserialize)]
pub struct Status {
    pub version: Word,
    pub node: Option<String>,
    pub dry_run: bool,
    pub paused: Option<Pause>,
    pub cannot_read_pause: Option<String>,
    pub store: String,
    pub problems: Vec<String>,
    pub blocked_endpoints: Vec<String>,
    pub pending: Vec<PendingRemoval>,
    pub stuck: Vec<PendingRemoval>,
    #[serde(default)]
    pub ejected: Vec<EjectedRow>,
    /// What keeps the shim from ejecting, or from ending an ejection.
    #[serde(default)]
    pub cannot_eject: Option<String>,
    pub suspects: Vec<SuspectRow>,
    pub suspects_unknown: Option<String>,
    pub brake: Option<String>,
    #[serde(default)]
    pub around_the_shim: Vec<AroundRow>,
    pub refused_targets: Vec<RefusedTarget>,
    pub recent: Vec<RepairEvent>,
    #[serde(default)]
    pub recent_ejections: Vec<EjectionEvent>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct PendingRemoval {
    pub node: String,
    pub id: String,
    pub service: Option<String>,
    pub recorded_at: Timestamp,
    /// `waiting` for its agent, `watching` the instance, or `stuck`.
    pub state: Word,
    pub error: Option<String>,
}

/// An instance that the shim keeps out of traffic.
#[derive(Debug, Serialize, Deserialize)]
pub struct EjectedRow {
    pub reason: Word,
    pub node: String,
    pub id: String,
    pub service: String,
    pub seconds: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct EjectionEvent {
    pub at: Timestamp,
    /// `ejected`, `readmitted`, or `dry-run` for one that would have been ejected.
    pub outcome: Word,
    pub reason: Word,
    pub node: String,
    pub id: String,
    pub service: String,
}

/// A target that an `HTTP_PROXY` client was not allowed to reach.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RefusedTarget {
    pub at: Timestamp,
    pub target: String,
    pub reason: String,
    pub caller: Option<IpAddr>,
}

/// A repair that has ended.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RepairEvent {
    pub at: Timestamp,
    pub kind: Word,
    /// Why the reaper took it for a zombie.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<Word>,
    pub outcome: Word,
    pub node: String,
    pub id: String,
    pub datacenter: Option<Arc<str>>,
    pub partition: Option<Arc<str>>,
    pub namespace: Option<Arc<str>>,
    pub actions: Vec<Word>,
    pub skipped: Vec<Word>,
    pub removed: Vec<String>,
    /// What a dry run has left in place.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub would_remove: Vec<String>,
    /// The real IDs, if the caller gave a service's name.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub ids_with_that_name: Vec<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub copies_left_on: Vec<String>,
    /// A queued removal was given up, although its caller had got 200.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub dropped: bool,
    pub remedy: Option<Word>,
    pub error: Option<String>,
    pub caller: Option<Arc<Sender>>,
    pub seconds: f64,
    /// What a reader must have the right to read.
    #[serde(skip)]
    pub names: Names,
}

impl Status {
    /// The services and nodes that it tells of.
    pub fn names(&self) -> Names {
        let mut names = Names::default();
        for removal in self.pending.iter().chain(&self.stuck) {
            names.nodes.insert(removal.node.clone());
            names.services.extend(removal.service.clone());
        }
        let suspects = self.suspects.iter().map(|row| (&row.node, &row.service));
        let ejected = self.ejected.iter().map(|row| (&row.node, &row.service));
        let ejections = self
            .recent_ejections
            .iter()
            .map(|event| (&event.node, &event.service));
        let around = self
            .around_the_shim
            .iter()
            .map(|row| (&row.node, &row.service));
        for (node, service) in suspects.chain(ejected).chain(ejections).chain(around) {
            names.nodes.insert(node.clone());
            names.services.insert(service.clone());
        }
        for repair in &self.recent {
            names
                .nodes
                .extend(repair.names.nodes.iter().chain([&repair.node]).cloned());
            names.services.extend(repair.names.services.iter().cloned());
        }
        names
    }
}
