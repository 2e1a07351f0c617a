//! Whether each instance is there: what may change that state, and for how long each state counts.

use std::time::Duration;

use crate::clock::Moment;
use crate::consul::ServiceEntry;
use crate::model::{Instance, Key, NodeKey, NodeName};
use crate::rules::life::absence::{self, SETTLES_IN};
use crate::rules::life::endpoints::Machine;
use crate::rules::{AgentList, RETENTION};
use crate::store::{Change, Edit, InstanceState, Presence, Record, SeenAt, Tables};

/// For how long a repeated deregister succeeds.
const REPEATS_FOR: Duration = Duration::from_secs(10 * 60);

/// This agent has shown that it has the instance.
pub fn present(
    key: &Key,
    record: &Record,
    instance: &Instance,
    node: Option<&NodeName>,
    now: Moment,
) -> [Change; 2] {
    let unchanged = record
        .state
        .as_ref()
        .filter(|_| record.is_present() && record.is_of(instance));
    let since = unchanged.map_or(now, |state| state.since);
    [
        Edit::Instance(instance.clone(), SeenAt::Agent).of(key),
        Edit::State(Some(InstanceState::new(Presence::Present, since, node))).of(key),
    ]
}

/// Seeing an instance again ends the memory of its removal. This node keeps its tie to the ID.
pub fn seen_again(key: &Key, earlier: Option<&InstanceState>) -> Change {
    let state = match earlier {
        Some(state) if state.presence.is_removal() => {
            (key.node == NodeKey::ThisAgent).then(|| InstanceState {
                presence: Presence::Vanished,
                ..state.clone()
            })
        }
        kept => kept.cloned(),
    };
    Edit::State(state).of(key)
}

pub fn vanished(key: &Key, state: &InstanceState, now: Moment) -> Change {
    Edit::State(Some(InstanceState::new(
        Presence::Vanished,
        now,
        state.node.as_ref(),
    )))
    .of(key)
}

/// When the removal was made that a deregister now would repeat.
pub fn recent_removal(record: &Record, now: Moment) -> Option<Moment> {
    let state = record
        .state
        .as_ref()
        .filter(|state| state.presence.is_removal())?;
    let is_queued = state.presence == Presence::RemovedFromCatalog && record.removal.is_some();
    (state.since.age(now) < REPEATS_FOR || is_queued).then_some(state.since)
}

pub fn after_list(
    tables: &Tables,
    list: &AgentList<'_>,
    node: Option<&NodeName>,
    now: Moment,
) -> Vec<Change> {
    let mut changes = Vec::new();
    for ServiceEntry {
        instance,
        tags,
        local_service,
        ..
    } in list.entries.values()
    {
        let key = Key::on_this_agent(list.scope, &instance.id);
        let record = tables.record(&key);
        let is_known = record.is_present()
            && record.instance.as_ref() == Some(instance)
            && record.tags == *tags
            && record.local_service == *local_service
            && record
                .state
                .iter()
                .all(|state| state.node.as_ref() == node && !state.is_presumed);
        if !is_known && !(list.is_contested)(&key) {
            changes.extend(present(&key, record, instance, node, now));
            changes.push(Edit::Tags(tags.clone()).of(&key));
            changes.push(Edit::LocalService(local_service.clone()).of(&key));
        }
    }
    for (key, record) in tables.records.in_scope(list.scope) {
        let Some(state) = record
            .state
            .as_ref()
            .filter(|_| record.is_present() && key.is_on_this_agent())
        else {
            continue;
        };
        let age = state.since.age(now);
        // A list that ACLs may have emptied proves nothing.
        let is_believed = list.is_whole || age > RETENTION;
        if is_believed
            && absence::is_settled(list.lists.sighting(&key.id), age, SETTLES_IN)
            && !(list.is_contested)(key)
        {
            changes.push(vanished(key, state, now));
        }
    }
    changes
}

/// What has left this node is remembered for 72 hours. Another node's state only serves repeats.
pub fn expired(tables: &Tables, now: Moment) -> impl Iterator<Item = Change> {
    let older_than = move |of_this_agent: bool, limit: Duration| {
        let departed = tables.departed(of_this_agent);
        departed
            .take_while(move |(since, _)| since.age(now) >= limit)
            .map(|(_, key)| key)
    };
    let old = older_than(true, RETENTION).chain(older_than(false, REPEATS_FOR));
    old.filter(|key| tables.removal(key).is_none())
        .map(|key| Edit::State(None).of(key))
}

/// Whether the own agent has another instance at this one's address and port.
pub fn has_heir(tables: &Tables, key: &Key, instance: &Instance, machine: Machine<'_>) -> bool {
    let present = tables
        .records
        .in_scope(&key.scope)
        .filter(|(other, record)| {
            other.is_on_this_agent() && other.id != instance.id && record.is_present()
        });
    present
        .filter_map(|(_, record)| record.instance.as_ref())
        .any(|other| machine.share_a_port(other, instance))
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;
    use crate::engine::cases::facts::*;
    use crate::engine::cases::scene::{Scene, instance, key};

    #[test]
    fn what_the_watchers_lists_change() {
        for (facts, listed, seconds, expected) in [
            (&[][..], "web", 0, Presence::Present),
            (&[Saw(Here, "web", Removed)], "web", 0, Presence::Present),
            (&[Saw(Here, "web", Present)], "web", 0, Presence::Present),
            (
                &[Saw(Here, "web", Removed), RegisteredMeanwhile("web")],
                "web",
                0,
                Presence::Removed { links_done: true },
            ),
            (&[Saw(Here, "web", Present)], "other", 4, Presence::Present),
            (&[Saw(Here, "web", Present)], "other", 6, Presence::Vanished),
            (
                &[Saw(Here, "web", MaybeRemoved)],
                "other",
                6,
                Presence::MaybeRemoved,
            ),
        ] {
            let (mut scene, mut lists) = (Scene::new(facts), absence::Lists::default());
            let entries = BTreeMap::from([(instance(listed).id, instance(listed).into())]);
            for second in 0..=seconds {
                lists.add(
                    entries.keys().cloned().collect(),
                    |_| false,
                    Duration::from_secs(second),
                );
                lists.note_loaded(true, Duration::from_secs(second));
            }
            let is_contested = &|_: &Key| facts.contains(&RegisteredMeanwhile("web"));
            let list = AgentList {
                scope: &Default::default(),
                entries: &entries,
                lists: &lists,
                is_whole: true,
                is_contested,
            };
            let after_it = |scene: &Scene| {
                after_list(&scene.tables, &list, Some(&"here".into()), Scene::now())
            };
            scene.apply(after_it(&scene));
            assert_eq!(
                scene.tables.record(&key(Here, "web")).presence(),
                Some(expected),
                "{facts:?}"
            );
            assert_eq!(after_it(&scene), []);
        }
    }

    #[test]
    fn this_nodes_states_last_72_hours_and_anothers_ten_minutes() {
        let scene = Scene::new(&[
            Saw(Here, "a", Vanish),
            Saw(Here, "b", Present),
            Saw(K8s, "c", Removed),
        ]);
        for (minutes, expected) in [(8, 0), (10, 1), (71 * 60, 1), (72 * 60, 2)] {
            assert_eq!(
                expired(
                    &scene.tables,
                    Scene::now() + Duration::from_secs(minutes * 60)
                )
                .count(),
                expected
            );
        }
    }
}
