//! Brings the contents of an older state file up to the current format.
//!
//! Formats 1 and 2 had a table for each part of a record, each with its own copy of the instance.

use std::sync::Arc;

use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::clock::Moment;
use crate::model::{Id, Instance, Key, Kind, NodeKey, NodeName};
use crate::store::encoded::{Contents, Write};
use crate::store::{
    Edit, Fingerprint, InstanceState, LedgerEntry, Limits, Presence, Proof, QueuedRemoval, SeenAt,
    Sender, Stage, Tables,
};

/// A migration must lose nothing, whatever the limits are now.
const UNLIMITED: Limits = Limits {
    ledger: usize::MAX,
    pending: usize::MAX,
    recent: usize::MAX,
    definition_bytes: 1 << 20,
};

#[derive(Deserialize)]
struct OldLedgerEntry {
    instance: Instance,
    #[serde(flatten)]
    entry: LedgerEntry,
}

/// Format 2's record of whether an instance is there.
#[derive(Deserialize)]
struct OldHistory {
    instance: Option<Instance>,
    #[serde(default)]
    tags: Vec<String>,
    #[serde(flatten)]
    state: InstanceState,
}

/// Format 1 had only ten minutes of removals.
#[derive(Deserialize)]
struct OldRecent {
    removed_at: Moment,
    /// `false` stood both for a removal from the catalog and for one whose outcome was unknown.
    at_agent: bool,
}

#[derive(Deserialize)]
struct OldLink {
    proxy: Instance,
    destination: Instance,
}

#[derive(Deserialize)]
struct OldPending {
    instance: Option<Instance>,
    node_id: String,
    work: OldWork,
    follows: Option<Id>,
    proof: Proof,
    token: Option<Fingerprint>,
    recorded_at: Moment,
    #[serde(default)]
    acknowledged: bool,
    #[serde(default)]
    node_was_chosen: bool,
    sender: Option<Arc<Sender>>,
}

#[derive(Deserialize, PartialEq)]
#[serde(rename_all = "kebab-case")]
enum OldWork {
    Row,
    Instance,
    InstanceAndLinks,
    Confirm,
    FailingCheck,
}

struct Migration {
    old: Contents,
    tables: Tables,
    deletions: Vec<Write>,
    /// Format 1 kept this agent's records under its node name, or under an empty one until that was known.
    own_nodes: Vec<NodeKey>,
}

/// The writes that turn `contents` into the current format.
pub(super) fn from_format(format: u32, mut contents: Contents) -> serde_json::Result<Vec<Write>> {
    let tables = Tables::load(&mut contents, UNLIMITED)?;
    let own_name = tables.last_agent.iter().map(|agent| agent.node.clone());
    let own_names = own_name.chain(["".into()]).filter(|_| format == 1);
    let mut migration = Migration {
        own_nodes: own_names.map(NodeKey::Node).collect(),
        old: contents,
        tables,
        deletions: Vec::new(),
    };
    // A register comes before any sighting, and the last two need the instances in place.
    migration.ledger()?;
    migration.history()?;
    migration.links()?;
    migration.pending()?;

    let mut tables = migration.tables;
    let mut writes = migration.deletions;
    for node in &migration.own_nodes {
        tables.apply(tables.moved(node, &NodeKey::ThisAgent));
    }
    for encode in tables.take_changes() {
        writes.extend(encode()?);
    }
    Ok(writes)
}

impl Migration {
    fn ledger(&mut self) -> serde_json::Result<()> {
        for (key, OldLedgerEntry { instance, entry }) in self.take("ledger")? {
            let is_own = key.kind == Kind::Service && self.own_nodes.contains(&key.node);
            let present = (is_own && entry.at_agent)
                .then(|| self.state(&key, Presence::Present, entry.registered_at));
            self.tables.apply(vec![
                Edit::Instance(instance, SeenAt::Agent).of(&key),
                Edit::Ledger(Some(entry)).of(&key),
                Edit::State(present).of(&key),
            ]);
        }
        Ok(())
    }

    fn history(&mut self) -> serde_json::Result<()> {
        for (key, recent) in self.take::<OldRecent>("recent")? {
            let presence = match recent.at_agent {
                true => Presence::Removed { links_done: true },
                false => Presence::MaybeRemoved,
            };
            let state = self.state(&key, presence, recent.removed_at);
            self.tables.apply(vec![Edit::State(Some(state)).of(&key)]);
        }
        for (key, old) in self.take::<OldHistory>("history")? {
            let seen_at = match old.state.presence {
                Presence::Present => SeenAt::Agent,
                _ => SeenAt::Catalog,
            };
            let seen = old
                .instance
                .map(|instance| Edit::Instance(instance, seen_at));
            let edits = seen
                .into_iter()
                .chain([Edit::Tags(old.tags), Edit::State(Some(old.state))]);
            self.tables.apply(edits.map(|edit| edit.of(&key)).collect());
        }
        Ok(())
    }

    fn links(&mut self) -> serde_json::Result<()> {
        for (key, link) in self.take::<OldLink>("links")? {
            let mut is_current = true;
            for side in [link.proxy, link.destination] {
                let key = key.neighbour(&side.id);
                let record = self.tables.record(&key);
                if record.instance.is_some() {
                    is_current &=
                        record.is_of(&side) || record.instance.iter().any(|it| side.describes(it));
                    continue;
                }
                // The watcher has listed it at some time, which the link did not keep.
                let listed = self.state(&key, Presence::Present, Moment::default());
                let state = record.state.clone().unwrap_or(listed);
                self.tables.apply(vec![
                    Edit::Instance(side, SeenAt::Agent).of(&key),
                    Edit::State(Some(state)).of(&key),
                ]);
            }
            self.tables
                .apply(vec![Edit::WatchLink(is_current).of(&key)]);
        }
        Ok(())
    }

    fn pending(&mut self) -> serde_json::Result<()> {
        for (key, old) in self.take::<OldPending>("pending")? {
            let removal = QueuedRemoval {
                removed_links: Vec::new(),
                stage: match old.work {
                    OldWork::Row => Stage::LeftAgent,
                    OldWork::Instance | OldWork::InstanceAndLinks => Stage::Unsent,
                    OldWork::Confirm => Stage::Unconfirmed,
                    OldWork::FailingCheck => Stage::FailingCheck,
                },
                takes_links: old.work == OldWork::InstanceAndLinks,
                follows: old.follows,
                other_instance: None,
                registered_as: None,
                node_id: old.node_id,
                proof: old.proof,
                token: old.token,
                owner: None,
                recorded_at: old.recorded_at,
                acknowledged: old.acknowledged,
                node_was_chosen: old.node_was_chosen,
                was_begun: false,
                met_reload: false,
                may_be_cancelled: false,
                sender: old.sender,
            };
            let changes = self.tables.to_queue(&key, old.instance.as_ref(), removal);
            self.tables.apply(changes);
        }
        Ok(())
    }

    fn state(&self, key: &Key, presence: Presence, since: Moment) -> InstanceState {
        let node: Option<&NodeName> = match &key.node {
            NodeKey::Node(name) if !self.own_nodes.contains(&key.node) => Some(name),
            _ => self.tables.last_agent.as_ref().map(|agent| &agent.node),
        };
        InstanceState::new(presence, since, node)
    }

    /// Reads an old table, and notes that its rows are to be deleted.
    fn take<T: DeserializeOwned>(
        &mut self,
        table: &'static str,
    ) -> serde_json::Result<Vec<(Key, T)>> {
        let mut rows: Vec<(Key, T)> = Vec::new();
        for (key, row) in self.old.remove(table).unwrap_or_default() {
            rows.push(serde_json::from_slice(&row)?);
            self.deletions.push(Write {
                table: table.into(),
                key: String::from_utf8_lossy(&key).into(),
                row: None,
            });
        }
        rows.sort_by(|(one, _), (other, _)| one.cmp(other));
        Ok(rows)
    }
}
