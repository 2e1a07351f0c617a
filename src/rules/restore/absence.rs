//! Why an instance has left. That decides whether it comes back by itself, so in doubt it was meant to go.

use std::time::Duration;

use super::LATELY;
use crate::clock::Moment;
use crate::consul::{NodeState, ServiceEntry};
use crate::model::{Id, Key, Scope};
use crate::rules::removal::target::Target;
use crate::rules::{AgentList, Finding, Intent, Origin};
use crate::store::{
    Absence, AbsenceCause, Change, Definition, Edit, Presence, Record, RestoreStage, Tables,
    Unanswered,
};

/// An agent raises a shorter `DeregisterCriticalServiceAfter` to this.
const SOONEST_REAP: Duration = Duration::from_secs(60);
/// The shim may see a check turn critical this much later than its agent did.
const CHECKS_SEEN_WITHIN: Duration = Duration::from_secs(30);
const MAX_UNANSWERED: usize = 8;

/// Why the shim is about to remove this target. `None` if that leaves no more to restore than there was.
pub fn of_removal(target: &Target, intent: &Intent) -> Option<AbsenceCause> {
    let is_on_agentless_node = target.route.state == NodeState::Agentless;
    // An agent restores an entry by itself.
    if target.route.agent.is_none() && !is_on_agentless_node {
        return None;
    }
    Some(match (target.leader(intent), &intent.origin) {
        (Some(_), Origin::Suspect(_, Finding::Orphan(_))) => AbsenceCause::Orphaned,
        (Some(leader), _) => AbsenceCause::Linked(leader.clone()),
        (None, Origin::Suspect(..)) => AbsenceCause::Reaped,
        (None, Origin::AgentCall { .. }) if is_on_agentless_node && !target.route.is_own => {
            AbsenceCause::FoundElsewhere
        }
        _ => AbsenceCause::Deregistered,
    })
}

/// The record's unanswered removals, with one more.
pub fn with_unanswered(record: &Record, follows: Option<&Id>, now: Moment) -> Vec<Unanswered> {
    let mut all: Vec<Unanswered> = may_still_land(record, now).cloned().collect();
    all.drain(..all.len().saturating_sub(MAX_UNANSWERED - 1));
    all.push(Unanswered {
        sent_at: now,
        follows: follows.cloned(),
    });
    all
}

fn may_still_land(record: &Record, now: Moment) -> impl DoubleEndedIterator<Item = &Unanswered> {
    record
        .unanswered
        .iter()
        .filter(move |removal| removal.sent_at.age(now) < LATELY)
}

/// For an instance that its agent lacks, with no word of why. `is_wiped` if the agent has lost its data.
pub fn explain(
    tables: &Tables,
    key: &Key,
    definition: &Definition,
    is_wiped: bool,
    now: Moment,
) -> Vec<Change> {
    let record = tables.record(key);
    let mut since = now;
    let mut changes = Vec::new();
    let cause = match may_still_land(record, now).next_back() {
        _ if definition.is_withdrawn => AbsenceCause::Deregistered,
        Some(removal) if !record.is_registered_since(removal.sent_at) => {
            since = removal.sent_at;
            removal
                .follows
                .clone()
                .map_or(AbsenceCause::Deregistered, AbsenceCause::Linked)
        }
        _ if matches!(
            record.presence(),
            Some(Presence::Removed { .. } | Presence::MaybeRemoved)
        ) =>
        {
            AbsenceCause::Deregistered
        }
        _ if is_wiped => AbsenceCause::Lost,
        Some(_) => {
            // Each lands once, so that an operator's own deregister is not undone again and again.
            let others = may_still_land(record, now).skip(1).cloned();
            changes.push(Edit::Unanswered(others.collect()).of(key));
            AbsenceCause::LateRemoval
        }
        None if was_due_to_be_reaped(definition, now) => AbsenceCause::Reaped,
        None => AbsenceCause::Outside,
    };
    changes.push(
        Definition {
            absence: Some(Absence::new(since, cause)),
            ..definition.clone()
        }
        .of(key),
    );
    changes
}

pub fn is_put_down_to_outside(change: &Change) -> bool {
    let is_outside = |absence: &Absence| absence.cause == AbsenceCause::Outside;
    matches!(change, Change::Definition(_, Some(definition)) if definition.absence.iter().any(is_outside))
}

fn was_due_to_be_reaped(definition: &Definition, now: Moment) -> bool {
    let checks = definition.body.iter().flat_map(|body| &body.checks);
    let reap_after = checks.filter_map(|check| check.reap_after).min();
    definition
        .critical_since
        .zip(reap_after)
        .is_some_and(|(since, after)| {
            since.age(now) + CHECKS_SEEN_WITHIN >= after.max(SOONEST_REAP)
        })
}

/// The agent has another node ID, so it has lost its data. Its next list shows what has been registered since.
pub fn after_wipe(tables: &Tables, now: Moment) -> Vec<Change> {
    let had = tables
        .definitions
        .iter()
        .filter(|(key, definition)| is_expected_on_agent(key, definition));
    had.flat_map(|(key, definition)| explain(tables, key, definition, true, now))
        .collect()
}

fn is_expected_on_agent(key: &Key, definition: &Definition) -> bool {
    key.is_on_this_agent() && definition.is_at_agent() && definition.absence.is_none()
}

fn expected<'t>(
    tables: &'t Tables,
    scope: &Scope,
) -> impl Iterator<Item = (&'t Key, &'t Definition)> + use<'t> {
    tables
        .definitions
        .in_scope(scope)
        .filter(|(key, definition)| is_expected_on_agent(key, definition))
}

pub fn has_all_expected(tables: &Tables, list: &AgentList<'_>) -> bool {
    expected(tables, list.scope).all(|(key, _)| list.entries.contains_key(&key.id))
}

/// The instances that a whole list lacks for no reason yet, and that no reload can have unloaded.
pub fn missing(tables: &Tables, list: &AgentList<'_>) -> Vec<Key> {
    let has_left = |key: &&Key| {
        let sighting = list.lists.sighting(&key.id);
        list.is_whole
            && !sighting.is_in_doubt
            && sighting.unloaded_for.is_none()
            && !(list.is_contested)(key)
    };
    let unlisted = expected(tables, list.scope)
        .map(|(key, _)| key)
        .filter(|key| !list.entries.contains_key(&key.id));
    unlisted.filter(has_left).cloned().collect()
}

/// An agent with a fixed node ID shows a wipe only by coming back with nothing that it had at `listed_at`.
pub fn has_lost_everything(tables: &Tables, list: &AgentList<'_>, listed_at: Moment) -> bool {
    let is_kept = |key: &Key| {
        list.entries.contains_key(&key.id) && !tables.record(key).is_registered_since(listed_at)
    };
    !expected(tables, list.scope).any(|(key, _)| is_kept(key))
}

/// Brings the definitions of the listed instances up to date.
pub fn after_list(tables: &Tables, list: &AgentList<'_>, now: Moment) -> Vec<Change> {
    let change_of = |entry: &ServiceEntry| {
        let key = Key::on_this_agent(list.scope, &entry.instance.id);
        let definition = tables.definitions.get(&key).filter(|it| it.is_at_agent())?;
        let is_current = definition.absence.is_none()
            && definition.instance == entry.instance
            && definition.tags == entry.tags;
        let seen = || seen_again(tables, &key, definition, entry, now).map(Box::new);
        (!is_current && !(list.is_contested)(&key)).then(|| Change::Definition(key.clone(), seen()))
    };
    list.entries.values().filter_map(change_of).collect()
}

/// The definition of an instance that is there. `None` if that is another one, registered around the shim.
pub fn seen_again(
    tables: &Tables,
    key: &Key,
    definition: &Definition,
    entry: &ServiceEntry,
    now: Moment,
) -> Option<Definition> {
    let mut seen = Definition {
        instance: entry.instance.clone(),
        tags: entry.tags.clone(),
        ..definition.clone()
    };
    if let (Some(_), Some(restore)) = (seen.absence.take(), &mut seen.restore)
        && restore
            .unanswered_at
            .take()
            .is_some_and(|at| at.age(now) < super::occasion::LANDS_WITHIN)
    {
        restore.stage = RestoreStage::Landed;
    } else if definition.is_withdrawn
        && definition.absence.is_some()
        && tables.removal(key).is_none()
    {
        return None;
    }
    definition
        .instance
        .describes(&entry.instance)
        .then_some(seen)
}
