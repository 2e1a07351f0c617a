//! The history of each instance: who may change its state, and for how long each state counts.

use std::collections::BTreeMap;
use std::time::Duration;

use jiff::Timestamp;

use super::absence::{self, Lists};
use super::intent::NodeRoute;
use super::policy::AgentStatus;
use super::progress::{Evidence, Progress, Stage, Target};
use super::report::Reason;
use super::situation::Situation;
use super::step::{Flow, commit};
use crate::consul::{NodeState, ServiceEntry};
use crate::model::{Id, Instance, Key, Kind, NodeKey, NodeName, Scope, age};
use crate::store::{Change, Durability, InstanceState, State, Tables};

/// For how long a repeated deregister succeeds.
const REPEATS_FOR: Duration = Duration::from_secs(10 * 60);
/// How long the shim remembers that an ID was on this node, and keeps a queued
/// removal. Consul forgets a dead member after the same time.
pub const RETENTION: Duration = Duration::from_secs(72 * 60 * 60);

pub fn record(
    state: State,
    since: Timestamp,
    site: &NodeRoute,
    instance: Option<&Instance>,
) -> InstanceState {
    InstanceState {
        state,
        since,
        instance: instance.cloned(),
        node: site.node.clone(),
        tags: Vec::new(),
        entitled: Vec::new(),
    }
}

pub fn present(
    earlier: Option<&InstanceState>,
    instance: &Instance,
    node: Option<&NodeName>,
    now: Timestamp,
) -> InstanceState {
    let is_unchanged = |it: &&InstanceState| {
        it.instance
            .as_ref()
            .is_some_and(|known| known.describes(instance))
    };
    let since = earlier
        .filter(|it| it.state == State::Present)
        .filter(is_unchanged)
        .map_or(now, |it| it.since);
    let tags = earlier
        .filter(|it| it.instance.as_ref() == Some(instance))
        .map(|it| it.tags.clone())
        .unwrap_or_default();
    InstanceState {
        state: State::Present,
        since,
        instance: Some(instance.clone()),
        node: node.cloned(),
        tags,
        entitled: Vec::new(),
    }
}

/// Seeing an instance again ends the memory of its removal. This node keeps its tie to the ID.
pub fn seen_again(key: &Key, earlier: Option<&InstanceState>) -> Option<InstanceState> {
    match earlier? {
        kept if !kept.is_removal() => Some(kept.clone()),
        removal => (key.home == NodeKey::ThisAgent).then(|| InstanceState {
            state: State::Vanished,
            ..removal.clone()
        }),
    }
}

/// An agent that cannot sync leaves an old address or port in the catalog, so its own list knows better.
pub fn as_last_listed(record: Option<&InstanceState>, entry: Instance) -> Instance {
    let listed = record
        .filter(|it| it.state == State::Present)
        .and_then(|it| it.instance.as_ref());
    listed
        .filter(|it| it.is_same_service(&entry))
        .cloned()
        .unwrap_or(entry)
}

/// Whether a deregister now is a repeat of the one that made this record.
pub fn is_recent_removal(s: &Situation, key: &Key, record: &InstanceState) -> bool {
    let is_queued =
        record.state == State::RemovedFromCatalog && s.tables.pending.get(key).is_some();
    record.is_removal() && (s.age(record.since) < REPEATS_FOR || is_queued)
}

/// Keeps each target's history in step with its stage. "Maybe removed" is on disk before a removal is sent.
pub fn keep_history(s: &Situation, p: &mut Progress) -> Flow {
    let (mut changes, mut durability) = (Vec::new(), Durability::Later);
    for target in p
        .targets
        .iter_mut()
        .filter(|it| it.key.kind == Kind::Service && !s.is_registered_again(&it.key))
    {
        let state = state_of(target);
        if std::mem::replace(&mut target.recorded, state) == state {
            continue;
        }
        let since = p
            .repeats
            .filter(|_| target.follows.is_none())
            .unwrap_or(s.now);
        let new = state.map(|state| record(state, since, &target.site, Some(&target.instance)));
        changes.push(Change::History(
            target.key.clone(),
            new.or_else(|| target.history_before.clone()),
        ));
        if !target.has_left() && target.stage != Stage::Stays {
            durability = Durability::Kill;
        }
    }
    commit(changes, durability)
}

/// `None` leaves the history as it was before the repair.
fn state_of(target: &Target) -> Option<State> {
    let removed = State::Removed {
        links_done: target.follows.is_some(),
    };
    match target.stage {
        _ if target.instance.is_consuls_own(Kind::Service) => None,
        Stage::Stays => None,
        _ if target.evidence == Evidence::Vanished => Some(State::Vanished),
        Stage::LeftAgent | Stage::Gone => Some(removed),
        Stage::LeftCatalog | Stage::NotSeen if target.site.state == NodeState::Agentless => {
            Some(removed)
        }
        Stage::LeftCatalog => Some(State::RemovedFromCatalog),
        Stage::NotSeen if target.site.agent.is_none() => Some(State::RemovedFromCatalog),
        Stage::OnAgent | Stage::Failing | Stage::InCatalog | Stage::NotSeen => {
            Some(State::MaybeRemoved)
        }
    }
}

/// Once a call has dealt with every link, a repeat of it has nothing to finish.
pub fn links_are_done(s: &Situation, p: &Progress) -> Option<Change> {
    let subject = p
        .removed_subject()
        .filter(|_| s.intent.is_call() && !p.has_left_a_link)?;
    let record = s
        .tables
        .history
        .get(&subject.key)
        .filter(|it| matches!(it.state, State::Removed { .. }))?;
    let done = InstanceState {
        state: State::Removed { links_done: true },
        ..record.clone()
    };
    Some(Change::History(subject.key.clone(), Some(done)))
}

/// A queued removal that found its instance healthy or changed has seen it again.
pub fn after_sparing(s: &Situation, p: &Progress) -> Option<Change> {
    let (key, earlier) = (
        &s.intent.key,
        s.tables
            .history
            .get(&s.intent.key)
            .filter(|it| it.is_removal())?,
    );
    let is_on_agent = [Reason::Changed, Reason::Healthy]
        .iter()
        .any(|it| p.report.skipped.contains(it));
    (is_on_agent && p.targets.is_empty())
        .then(|| Change::History(key.clone(), seen_again(key, Some(earlier))))
}

/// What a list of this agent's services in one namespace changes. `is_contested` tells whether a
/// call through the shim may have overtaken the list.
pub fn after_list(
    tables: &Tables,
    standing: &AgentStatus,
    (scope, listed, lists): (&Scope, &BTreeMap<Id, ServiceEntry>, &Lists),
    is_contested: impl Fn(&Key) -> bool,
    now: Timestamp,
) -> Vec<Change> {
    let mut changes = Vec::new();
    for ServiceEntry { instance, tags, .. } in listed.values() {
        let key = Key::on_this_agent(scope, &instance.id);
        let earlier = tables.history.get(&key);
        let is_known = |it: &InstanceState| {
            it.state == State::Present
                && it.instance.as_ref() == Some(instance)
                && it.node == standing.own_node
                && it.tags == *tags
        };
        if !earlier.is_some_and(is_known) && !is_contested(&key) {
            let record = InstanceState {
                tags: tags.clone(),
                ..present(earlier, instance, standing.own_node.as_ref(), now)
            };
            changes.push(Change::History(key, Some(record)));
        }
    }
    for (key, record) in tables
        .history
        .in_scope(scope)
        .filter(|(key, it)| it.state == State::Present && key.is_on_this_agent())
    {
        let age = age(record.since, now);
        // A list that ACLs may have emptied proves nothing.
        let is_believed = standing.history_is_complete || age > RETENTION;
        if is_believed
            && absence::is_settled(lists.sighting(&key.id), age, absence::SETTLES_IN)
            && !is_contested(key)
        {
            changes.push(vanished(key, record, now));
        }
    }
    changes
}

pub fn vanished(key: &Key, record: &InstanceState, now: Timestamp) -> Change {
    Change::History(
        key.clone(),
        Some(InstanceState {
            state: State::Vanished,
            since: now,
            ..record.clone()
        }),
    )
}

/// This node's history lasts 72 hours. Another node's only serves repeats.
pub fn expired(tables: &Tables, now: Timestamp) -> impl Iterator<Item = Change> {
    let older_than = move |of_this_agent: bool, limit: Duration| {
        tables
            .departed(of_this_agent)
            .take_while(move |(since, _)| age(*since, now) >= limit)
            .map(|(_, key)| key)
    };
    let old = older_than(true, RETENTION).chain(older_than(false, REPEATS_FOR));
    old.filter(|key| tables.pending.get(key).is_none())
        .map(|key| Change::History(key.clone(), None))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::rules::scene::{Scene, instance};

    #[test]
    fn what_the_watchers_lists_change() {
        for (facts, listed, seconds, expected) in [
            ("", "web", 0, "history web Some(Present)"),
            (
                "here saw web removed",
                "web",
                0,
                "history web Some(Present)",
            ),
            ("here saw web present", "web", 0, ""),
            ("here saw busy removed", "busy", 0, ""),
            ("here saw web present", "", 4, ""),
            ("here saw web present", "", 6, "history web Some(Vanished)"),
            ("here saw web maybe-removed", "", 6, ""),
        ] {
            let (mut scene, mut lists) = (Scene::new(facts), Lists::default());
            let listed: BTreeMap<Id, ServiceEntry> = listed
                .split_whitespace()
                .map(instance)
                .map(|it| (it.id.clone(), it.into()))
                .collect();
            (0..=seconds).for_each(|it| {
                lists.add(
                    listed.keys().cloned().collect(),
                    |_| false,
                    Duration::from_secs(it),
                )
            });
            let is_contested = |key: &Key| key.id.as_str() == "busy";
            let changes = after_list(
                &scene.tables,
                &scene.standing,
                (&Scope::default(), &listed, &lists),
                is_contested,
                Scene::now(),
            );
            assert_eq!(
                scene.commit(changes).join(", "),
                expected,
                "{facts} {seconds}"
            );
        }
    }

    #[test]
    fn this_nodes_history_lasts_72_hours_and_anothers_ten_minutes() {
        for (minutes, expected) in [(8, 0), (10, 1), (71 * 60, 1), (72 * 60, 2)] {
            let scene = Scene::new("here saw a vanish, here saw b present, k8s saw c removed");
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
