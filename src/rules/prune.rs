//! When a ledger entry is dropped: once its instance has gone, however it went.

use std::time::Duration;

use jiff::Timestamp;

use super::history::{self, RETENTION};
use super::policy::AgentStatus;
use crate::model::{Key, age};
use crate::store::{Change, LedgerEntry, State, Tables};

/// The watcher has listed anything older than this.
const UNLISTED: Duration = Duration::from_secs(5);
/// A syncer registers everything again every 30 s, so a live one's entries are never looked up.
const QUIET: Duration = Duration::from_secs(45);

/// Whether each place has the instance. `None` if it cannot say.
#[derive(Clone, Copy, Debug)]
pub struct Presence {
    pub in_catalog: Option<bool>,
    pub on_agent: Option<bool>,
}

/// Whether Consul has to be asked. The history vouches for this agent's services;
/// anything else costs a read at the leader for each node, and waits for a full round.
pub fn is_suspect(
    (standing, tables): (&AgentStatus, &Tables),
    (key, entry): (&Key, &LedgerEntry),
    is_full_round: bool,
    now: Timestamp,
) -> bool {
    if !(entry.at_agent && key.is_watched()) {
        return is_full_round && age(entry.registered_at, now) > QUIET;
    }
    let present = tables
        .history
        .get(key)
        .filter(|it| it.state == State::Present && standing.history_is_complete);
    match present
        .and_then(|it| it.instance.as_ref())
        .is_some_and(|it| entry.instance.describes(it))
    {
        true => entry.unconfirmed_since.is_some(),
        false => {
            age(entry.registered_at, now) > UNLISTED
                && (is_full_round || entry.unconfirmed_since.is_none())
        }
    }
}

pub fn after_lookup(
    (standing, tables): (&AgentStatus, &Tables),
    (key, entry): (&Key, &LedgerEntry),
    presence: Presence,
    now: Timestamp,
) -> Vec<Change> {
    if tables.ledger.get(key) != Some(entry) || tables.pending.get(key).is_some() {
        return Vec::new();
    }
    let unconfirmed_since = match exists(entry, presence, standing) {
        Some(true) => None,
        None if entry
            .unconfirmed_since
            .is_none_or(|since| age(since, now) <= RETENTION) =>
        {
            Some(entry.unconfirmed_since.unwrap_or(now))
        }
        _ => {
            // The watcher does this for what it can see.
            let is_unwatched = !(key.is_watched() && standing.history_is_complete);
            let present = tables
                .history
                .get(key)
                .filter(|it| is_unwatched && it.state == State::Present);
            let vanished = present.map(|it| history::vanished(key, it, now));
            return [Change::Ledger(key.clone(), None)]
                .into_iter()
                .chain(vanished)
                .collect();
        }
    };
    vec![Change::Ledger(
        key.clone(),
        Some(LedgerEntry {
            unconfirmed_since,
            ..entry.clone()
        }),
    )]
}

fn exists(
    entry: &LedgerEntry,
    Presence {
        in_catalog,
        on_agent,
    }: Presence,
    standing: &AgentStatus,
) -> Option<bool> {
    match on_agent {
        _ if !entry.at_agent => in_catalog,
        // A dead member restores what it had, whatever the catalog says.
        None => None,
        Some(true) => Some(true),
        // With no token to rescue with, an entry that cannot be seen is no reason to keep this one.
        Some(false) => in_catalog.or((!standing.has_fallback_token).then_some(false)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::rules::scene::{Scene, key};

    #[test]
    fn an_entry_goes_only_when_every_place_that_could_restore_its_instance_lacks_it() {
        for (node, more, in_catalog, on_agent, stays) in [
            ("here", "", Some(false), Some(false), false),
            ("here", "", Some(true), Some(false), true),
            ("here", "", None, Some(false), true),
            ("here", "no fallback token", None, Some(false), false),
            (
                "here",
                "web is queued on here",
                Some(false),
                Some(false),
                true,
            ),
            ("dead", "", Some(false), None, true),
            ("k8s", "", Some(false), None, false),
        ] {
            let (mut scene, key) = (
                Scene::new(&format!("caller registered web on {node}, {more}")),
                key(node, "web"),
            );
            let (entry, presence) = (
                scene.tables.ledger.get(&key).unwrap(),
                Presence {
                    in_catalog,
                    on_agent,
                },
            );
            scene.commit(after_lookup(
                (&scene.standing, &scene.tables),
                (&key, entry),
                presence,
                Scene::now(),
            ));
            assert_eq!(
                scene.tables.ledger.get(&key).is_some(),
                stays,
                "{node} {more} {presence:?}"
            );
        }
    }
}
