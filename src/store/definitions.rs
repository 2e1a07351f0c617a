//! The definitions from which instances are restored. These types are part of the state format too.

use std::collections::BTreeSet;
use std::ops::{Deref, Not};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::encoded::Contents;
use super::records::Fingerprint;
use super::table::{Row, Table, Unencoded};
use crate::body::{Body, Place};
use crate::clock::Moment;
use crate::model::{Id, Instance, Key};

/// A larger body is not kept.
const MAX_BODY_BYTES: usize = 64 * 1024;
/// What a definition takes in memory beside its text, and the same for each of its checks.
const BYTES_PER_DEFINITION: usize = 900;
const BYTES_PER_CHECK: usize = 450;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Definition {
    /// With the port that the agent gave a sidecar.
    pub instance: Instance,
    /// As the agent last listed them, since `EnableTagOverride` lets others change them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tags: Vec<String>,
    pub place: Place,
    /// `None` if it was too large, or may have held a secret and the shim has restarted since.
    #[serde(default, skip_serializing_if = "stays_in_memory")]
    pub body: Option<Arc<Body>>,
    /// When it was first registered like this.
    pub since: Moment,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub registrant: Option<Fingerprint>,
    /// The reason for its maintenance, if it is in maintenance.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub maintenance: Option<Box<str>>,
    /// Its node was in maintenance at the latest look.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub is_node_drained: bool,
    /// The IDs of its checks on its agent, if calls around the shim have made those differ from the body's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub checks_on_agent: Option<Box<[String]>>,
    /// Since when a check that would have the agent reap it has been critical.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub critical_since: Option<Moment>,
    /// A caller has deregistered it by name, whatever came of that.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub is_withdrawn: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub absence: Option<Absence>,
    /// The latest since a caller registered it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub restore: Option<Box<Restore>>,
}

fn stays_in_memory(body: &Option<Arc<Body>>) -> bool {
    body.as_ref().is_none_or(|body| body.may_hold_a_secret())
}

/// The instance has left, or a removal of it has been sent.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Absence {
    pub since: Moment,
    pub cause: AbsenceCause,
    /// Only a pause has kept it from being restored, so it is not too late for that.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub is_held_by_pause: bool,
}

impl Absence {
    pub fn new(since: Moment, cause: AbsenceCause) -> Self {
        Self {
            since,
            cause,
            is_held_by_pause: false,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, strum::IntoStaticStr)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum AbsenceCause {
    Deregistered,
    /// It left around the shim.
    Outside,
    /// The shim took it along with this instance.
    Linked(Id),
    /// The shim removed it while it was dead, since its link had left. Nobody asked for that.
    Orphaned,
    /// Its agent came back without it.
    Lost,
    /// By its agent or by the shim.
    Reaped,
    /// The shim took it out of another node's entries, for a caller that addressed this agent.
    FoundElsewhere,
    /// A removal that had been given up on landed after a later register.
    LateRemoval,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Restore {
    pub at: Moment,
    pub occasion: Occasion,
    pub stage: RestoreStage,
    /// The token that it was sent with, unless that is the instance's own. The agent syncs it with that token.
    pub borrowed_token: Option<Fingerprint>,
    /// When a register was last sent that has had no answer, and so may still land.
    pub unanswered_at: Option<Moment>,
}

/// Why an instance is restored.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Serialize,
    Deserialize,
    strum::IntoStaticStr,
    strum::VariantNames,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Occasion {
    PartnerReturned,
    RegisteredHere,
    LateRemoval,
    AgentRestarted,
    AppReturned,
    Heartbeat,
    Command,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum RestoreStage {
    Sent,
    /// Its answer was lost, and the agent has the instance.
    Landed,
    /// It is in the records and the history, and the catalog has yet to show it.
    Accepted,
    Verified,
}

impl Occasion {
    /// Nothing but its open port shows that the instance is alive.
    pub fn goes_by_the_port(self) -> bool {
        matches!(self, Self::AgentRestarted | Self::AppReturned)
    }
}

impl Definition {
    pub fn new(
        instance: Instance,
        tags: Vec<String>,
        place: Place,
        body: Body,
        now: Moment,
    ) -> Self {
        Self {
            instance,
            tags,
            place,
            body: Some(Arc::new(body)),
            since: now,
            registrant: None,
            maintenance: None,
            is_node_drained: false,
            checks_on_agent: None,
            critical_since: None,
            is_withdrawn: false,
            absence: None,
            restore: None,
        }
    }

    pub fn is_at_agent(&self) -> bool {
        self.place != Place::Catalog
    }

    pub fn check_ids(&self) -> impl Iterator<Item = &Id> {
        let checks = self.body.iter().flat_map(|body| &body.checks);
        checks.map(|check| &check.id)
    }

    /// Restored, it would pass whatever that check says.
    pub fn lacks_a_check(&self) -> bool {
        let is_kept = |id: &String| self.check_ids().any(|kept| kept.as_str() == id);
        !self.checks_on_agent.iter().flatten().all(is_kept)
    }

    pub fn outlasts_a_restart(&self) -> bool {
        !stays_in_memory(&self.body)
    }

    /// About what it takes in memory.
    fn bytes(&self) -> usize {
        let Instance {
            id, name, address, ..
        } = &self.instance;
        let size = |text: &String| size_of::<String>() + text.len();
        let tags = self.tags.iter().map(size);
        let on_agent = self.checks_on_agent.iter().flatten().map(size);
        BYTES_PER_DEFINITION
            + BYTES_PER_CHECK * self.check_ids().count()
            + id.as_str().len()
            + name.len()
            + address.len()
            + tags.chain(on_agent).sum::<usize>()
            + self.maintenance.as_deref().map_or(0, str::len)
            + self.body.as_deref().map_or(0, Body::text_length)
    }
}

impl Row for Definition {
    fn index_keys(&self, own: &Key) -> Vec<Key> {
        let destination = self.instance.destination.iter();
        let checks = self.check_ids().map(|id| own.check(id));
        checks
            .chain(destination.map(|named| own.neighbour(&named.id)))
            .collect()
    }
}

/// A definition is indexed under each of its checks, and a proxy's under its destination.
pub struct Definitions {
    table: Table<Definition>,
    /// Oldest first.
    absent: BTreeSet<(Moment, Key)>,
    bytes: usize,
}

impl Deref for Definitions {
    type Target = Table<Definition>;

    fn deref(&self) -> &Self::Target {
        &self.table
    }
}

impl Definitions {
    pub(super) fn new() -> Self {
        Self {
            table: Table::new("definitions"),
            absent: BTreeSet::new(),
            bytes: 0,
        }
    }

    /// Those whose instances have left, oldest first.
    pub fn absent(&self) -> impl DoubleEndedIterator<Item = &(Moment, Key)> {
        self.absent.iter()
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Makes room by forgetting what left longest ago. Says whether everything has fitted.
    pub(super) fn set(&mut self, key: &Key, mut new: Option<Definition>, max_bytes: usize) -> bool {
        if let Some(new) = &mut new {
            new.body.take_if(|body| body.text_length() > MAX_BODY_BYTES);
        }
        let bytes_before = self.bytes;
        self.replace(key, new);
        // Lowering the limit loses nothing by itself.
        let limit = max_bytes.max(bytes_before);
        let has_fitted = self.bytes <= limit;
        while self.bytes > limit {
            let oldest = self
                .absent
                .first()
                .map_or(key, |(_, oldest)| oldest)
                .clone();
            self.replace(&oldest, None);
        }
        has_fitted
    }

    fn replace(&mut self, key: &Key, new: Option<Definition>) {
        if let Some(old) = self.table.get(key) {
            self.bytes -= old.bytes();
            if let Some(absence) = &old.absence {
                self.absent.remove(&(absence.since, key.clone()));
            }
        }
        self.table.set(key.clone(), new);
        self.count(key);
    }

    fn count(&mut self, key: &Key) {
        if let Some(definition) = self.table.get(key) {
            self.bytes += definition.bytes();
            let since = definition.absence.as_ref().map(|absence| absence.since);
            self.absent.extend(since.map(|since| (since, key.clone())));
        }
    }

    pub(super) fn load(&mut self, contents: &mut Contents) -> serde_json::Result<()> {
        self.table.load(contents)?;
        let keys: Vec<Key> = self.table.iter().map(|(key, _)| key.clone()).collect();
        keys.iter().for_each(|key| self.count(key));
        Ok(())
    }

    pub(super) fn take_changes(&mut self) -> Unencoded {
        self.table.take_changes()
    }
}
