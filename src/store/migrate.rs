//! Brings the contents of an older state file up to the current format.

use jiff::Timestamp;
use serde::Deserialize;

use super::records::{InstanceState, State};
use super::tables::{Change, Limits, Tables};
use super::write::{Contents, Write};
use crate::model::{Key, Kind, NodeKey};

/// A migration must lose nothing, whatever the limits are now.
const UNLIMITED: Limits = Limits {
    ledger: usize::MAX,
    pending: usize::MAX,
    recent: usize::MAX,
};
const RECENT: &str = "recent";

#[derive(Deserialize)]
struct Recent {
    removed_at: Timestamp,
    /// False stood both for a removal from the catalog and for one whose outcome was unknown.
    at_agent: bool,
}

/// Format 1 had ten minutes of removals in place of a history, and kept this
/// agent's records under its node name, or under an empty one until that was known.
pub(super) fn from_format_1(mut contents: Contents) -> serde_json::Result<Vec<Write>> {
    let mut tables = Tables::load(&mut contents, UNLIMITED)?;
    let own_name = tables.last_agent.as_ref().map(|it| it.node.clone());
    let own_homes: Vec<NodeKey> = own_name
        .iter()
        .cloned()
        .chain(["".into()])
        .map(NodeKey::Node)
        .collect();
    let node_of = |key: &Key| match &key.home {
        NodeKey::Node(name) if !own_homes.contains(&key.home) => Some(name.clone()),
        _ => own_name.clone(),
    };

    let mut changes = Vec::new();
    for (key, entry) in tables.ledger.iter() {
        if key.kind == Kind::Service && entry.at_agent && own_homes.contains(&key.home) {
            let (since, instance) = (entry.registered_at, Some(entry.instance.clone()));
            let present = InstanceState {
                state: State::Present,
                since,
                instance,
                node: node_of(key),
                tags: Vec::new(),
                entitled: Vec::new(),
            };
            changes.push(Change::History(key.clone(), Some(present)));
        }
    }
    let mut writes = Vec::new();
    for (row_key, row) in contents.remove(RECENT).unwrap_or_default() {
        let (key, recent): (Key, Recent) = serde_json::from_slice(&row)?;
        let state = if recent.at_agent {
            State::Removed { links_done: true }
        } else {
            State::MaybeRemoved
        };
        let instance = tables.ledger.get(&key).map(|it| it.instance.clone());
        let removal = InstanceState {
            state,
            since: recent.removed_at,
            instance,
            node: node_of(&key),
            tags: Vec::new(),
            entitled: Vec::new(),
        };
        changes.push(Change::History(key, Some(removal)));
        writes.push(Write {
            table: RECENT.into(),
            key: String::from_utf8_lossy(&row_key).into(),
            row: None,
        });
    }
    changes
        .into_iter()
        .for_each(|change| drop(tables.apply(change)));
    for home in &own_homes {
        tables
            .moves(home, &NodeKey::ThisAgent)
            .into_iter()
            .for_each(|change| drop(tables.apply(change)));
    }
    for encode in tables.take_changes() {
        writes.extend(encode()?);
    }
    Ok(writes)
}
