//! When a ledger entry is dropped: once its instance has gone, however it went.

use std::time::Duration;

use super::presence;
use crate::clock::Moment;
use crate::model::Key;
use crate::rules::RETENTION;
use crate::rules::policy::AgentStatus;
use crate::store::{Absence, AbsenceCause, Definition};
use crate::store::{Change, Edit, LedgerEntry, Record};

/// The watcher has listed anything older than this.
const UNLISTED: Duration = Duration::from_secs(5);
/// A syncer registers everything again every 30 s, so a live one's entries are never looked up.
const QUIET: Duration = Duration::from_secs(45);

/// Whether each place has the instance. `None` if it cannot say.
#[derive(Clone, Copy, Debug)]
pub struct Whereabouts {
    pub in_catalog: Option<bool>,
    pub on_agent: Option<bool>,
}

/// Whether Consul has to be asked. The watcher vouches for this agent's services;
/// anything else costs a read at the leader for each node, and waits for a full round.
pub fn needs_lookup(
    key: &Key,
    record: &Record,
    status: &AgentStatus,
    is_full_round: bool,
    now: Moment,
) -> bool {
    let Some(entry) = &record.ledger else {
        return false;
    };
    let age = entry.registered_at.age(now);
    if !(entry.at_agent && key.is_watched()) {
        is_full_round && age > QUIET
    } else if record.is_present() && status.lists_are_whole {
        entry.unconfirmed_since.is_some()
    } else {
        age > UNLISTED && (is_full_round || entry.unconfirmed_since.is_none())
    }
}

pub fn after_lookup(
    key: &Key,
    record: &Record,
    definition: Option<&Definition>,
    found: Whereabouts,
    status: &AgentStatus,
    now: Moment,
) -> Vec<Change> {
    let (Some(entry), None) = (&record.ledger, &record.removal) else {
        return Vec::new();
    };
    let in_doubt_since = entry.unconfirmed_since.unwrap_or(now);
    let unconfirmed_since = match exists(entry, found, status) {
        Some(true) => None,
        None if in_doubt_since.age(now) <= RETENTION => Some(in_doubt_since),
        _ => {
            // The watcher does this for what it can see.
            let present = record
                .state
                .iter()
                .filter(|_| record.is_present() && !status.would_know_of(key));
            let vanished = present.map(|state| presence::vanished(key, state, now));
            let is_watched = entry.at_agent && status.would_know_of(key);
            let unexplained = definition.filter(|it| it.absence.is_none() && !is_watched);
            let absence = Some(Absence::new(now, AbsenceCause::Outside));
            let absent = unexplained.map(|it| {
                Definition {
                    absence,
                    ..it.clone()
                }
                .of(key)
            });
            return vanished
                .chain(absent)
                .chain([Edit::Ledger(None).of(key)])
                .collect();
        }
    };
    vec![
        Edit::Ledger(Some(LedgerEntry {
            unconfirmed_since,
            ..entry.clone()
        }))
        .of(key),
    ]
}

fn exists(entry: &LedgerEntry, found: Whereabouts, status: &AgentStatus) -> Option<bool> {
    match found.on_agent {
        _ if !entry.at_agent => found.in_catalog,
        // A dead member restores what it had, whatever the catalog says.
        None => None,
        Some(true) => Some(true),
        // With no token to rescue with, an entry that cannot be seen is no reason to keep this one.
        Some(false) => found
            .in_catalog
            .or((!status.has_fallback_token).then_some(false)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::engine::cases::facts::*;
    use crate::engine::cases::scene::{Scene, key};

    #[test]
    fn an_entry_goes_only_when_every_place_that_could_restore_its_instance_lacks_it() {
        for (node, more, in_catalog, on_agent, stays) in [
            (Here, &[][..], Some(false), Some(false), false),
            (Here, &[], Some(true), Some(false), true),
            (Here, &[], None, Some(false), true),
            (Here, &[NoFallbackToken], None, Some(false), false),
            (
                Here,
                &[Queued(Here, "web", &[])],
                Some(false),
                Some(false),
                true,
            ),
            (Dead, &[], Some(false), None, true),
            (K8s, &[], Some(false), None, false),
        ] {
            let mut scene = Scene::new(&[&[CallerRegistered(node, "web")], more].concat());
            let (key, found) = (
                key(node, "web"),
                Whereabouts {
                    in_catalog,
                    on_agent,
                },
            );
            scene.apply(after_lookup(
                &key,
                scene.tables.record(&key),
                None,
                found,
                &scene.status,
                Scene::now(),
            ));
            assert_eq!(
                scene.tables.record(&key).ledger.is_some(),
                stays,
                "{node:?} {more:?} {found:?}"
            );
        }
    }
}
