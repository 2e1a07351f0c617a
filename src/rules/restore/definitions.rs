//! Keeps each definition as its agent, or the catalog, would have it by now.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::body::{CheckBody, Place};
use crate::clock::Moment;
use crate::consul::Check;
use crate::model::{Id, Key, Kind};
use crate::rules::RETENTION;
use crate::store::{Change, Definition, Tables};

/// What one register says.
#[derive(Debug, Default)]
pub struct Stated {
    /// `None` for one that the shim may read differently from Consul.
    pub services: Vec<(Key, Option<Definition>)>,
    /// Each under its service's key.
    pub checks: Vec<(Key, CheckBody)>,
    /// It has `?replace-existing-checks`.
    pub replaces_checks: bool,
}

/// For a register that Consul has accepted.
pub fn after_register(tables: &Tables, stated: &Stated) -> Vec<Change> {
    let earlier = |key: &Key| {
        tables
            .definitions
            .get(key)
            .filter(|known| known.absence.is_none())
    };
    let mut changed: BTreeMap<&Key, Option<Definition>> = BTreeMap::new();
    for (key, new) in &stated.services {
        let merged = new.clone().map(|new| match earlier(key) {
            Some(earlier) => over(new, earlier, stated.replaces_checks),
            None => new,
        });
        changed.insert(key, merged);
    }
    for (key, check) in &stated.checks {
        if let Some(earlier) = earlier(key) {
            changed.entry(key).or_insert_with(|| Some(earlier.clone()));
        }
        let definition = changed.get_mut(key).and_then(Option::as_mut);
        if let Some(body) = definition.and_then(|definition| definition.body.as_mut()) {
            Arc::make_mut(body).add_check(check.clone());
        }
        if let Some(Some(definition)) = changed.get_mut(key) {
            definition.checks_on_agent = None;
        }
    }
    // A syncer says the same again every few seconds.
    changed.retain(|key, new| tables.definitions.get(key) != new.as_ref());
    changed
        .into_iter()
        .map(|(key, new)| Change::Definition(key.clone(), new.map(Box::new)))
        .collect()
}

/// A plain register keeps the instance's other checks, and so its maintenance.
fn over(mut new: Definition, earlier: &Definition, replaces_checks: bool) -> Definition {
    if new.instance.describes(&earlier.instance) {
        new.instance = earlier.instance.clone();
        new.since = earlier.since;
    }
    if replaces_checks || new.is_at_agent() != earlier.is_at_agent() {
        return new;
    }
    new.maintenance = earlier.maintenance.clone();
    new.is_node_drained = earlier.is_node_drained;
    if let Some((body, earlier)) = new.body.as_mut().zip(earlier.body.as_ref()) {
        let stated = std::mem::replace(&mut Arc::make_mut(body).checks, earlier.checks.clone());
        stated
            .into_iter()
            .for_each(|check| Arc::make_mut(body).add_check(check));
    }
    new
}

/// The definitions that a caller's deregister of this service or check is about, and would change.
pub fn named_by<'t>(tables: &'t Tables, key: &Key) -> Vec<(Key, &'t Definition)> {
    match key.kind {
        Kind::Service => {
            let definition = tables.definitions.get(key).filter(|it| !it.is_withdrawn);
            Vec::from_iter(definition.map(|definition| (key.clone(), definition)))
        }
        Kind::Check => {
            let holders = tables.definitions.indexed_under(key);
            holders
                .map(|(service, definition)| (service.clone(), definition))
                .collect()
        }
    }
}

/// `key` is what the caller named.
pub fn withdrawn(mut definition: Definition, key: &Key) -> Definition {
    match (key.kind, &mut definition.body) {
        (Kind::Service, _) => definition.is_withdrawn = true,
        (Kind::Check, Some(body)) => Arc::make_mut(body)
            .checks
            .retain(|check| check.id != key.id),
        (Kind::Check, None) => {}
    }
    definition
}

/// Notes what the agent's checks show of an instance that it has. `None` if that changes nothing.
pub fn after_checks<'a>(
    definition: &Definition,
    checks: impl Iterator<Item = &'a Check> + Clone,
    now: Moment,
) -> Option<Definition> {
    let maintenance = checks
        .clone()
        .find(|check| check.is_maintenance())
        .map(|check| &*check.notes);
    let would_reap = |check: &Check| {
        let mut own = definition.body.iter().flat_map(|body| &body.checks);
        own.any(|own| own.reap_after.is_some() && own.id.as_str() == check.id)
    };
    let checks_on_agent = differing_checks(definition, checks.clone());
    let is_failing = checks.filter(|check| check.is_critical()).any(would_reap);
    let critical_since = is_failing.then(|| definition.critical_since.unwrap_or(now));
    let is_unchanged = definition.maintenance.as_deref() == maintenance
        && definition.checks_on_agent == checks_on_agent
        && definition.critical_since == critical_since;
    (!is_unchanged).then(|| Definition {
        maintenance: maintenance.map(Into::into),
        checks_on_agent,
        critical_since,
        ..definition.clone()
    })
}

fn differing_checks<'a>(
    definition: &Definition,
    checks: impl Iterator<Item = &'a Check>,
) -> Option<Box<[String]>> {
    // The agent makes up a nested sidecar's checks.
    definition
        .body
        .as_ref()
        .filter(|_| definition.place == Place::Agent)?;
    let own = checks.filter(|check| !check.is_maintenance() && !check.is_shims_own());
    let on_agent: BTreeSet<&str> = own.map(|check| check.id.as_str()).collect();
    let kept: BTreeSet<&str> = definition.check_ids().map(Id::as_str).collect();
    (on_agent != kept).then(|| on_agent.into_iter().map(str::to_owned).collect())
}

pub fn expired(tables: &Tables, now: Moment) -> impl Iterator<Item = Change> {
    let old = tables
        .definitions
        .absent()
        .take_while(move |(since, _)| since.age(now) >= RETENTION);
    old.map(|(_, key)| Change::Definition(key.clone(), None))
}
