//! A link goes with its partner, and comes back with it.

use std::sync::Arc;

use crate::clock::Moment;
use crate::consul::Check;
use crate::model::{Instance, Key, Probe};
use crate::rules::life::{Life, test_of_life};
use crate::rules::removal::links::are_linked;
use crate::store::{AbsenceCause, Definition, EjectionCause, Presence, Tables};

/// What it would take to put an instance back, going by its checks on its agent.
#[derive(Debug, PartialEq)]
pub enum Restorable {
    /// From this definition, which lacks any check that has been taken away around the shim.
    From(Box<Definition>),
    /// It has no checks, and the agent gives out all the rest.
    ByReadingBack,
    No,
}

/// Registering a service from a configuration file would make it outlast that file.
pub fn restorable(
    definition: Option<&Definition>,
    checks: &[Check],
    is_from_a_file: bool,
) -> Restorable {
    let own = || {
        checks
            .iter()
            .filter(|check| !check.is_maintenance() && !check.is_shims_own())
    };
    let kept = definition.and_then(|definition| Some((definition, definition.body.as_ref()?)));
    match kept {
        Some((definition, body)) if own().all(|check| body.has_check(&check.id)) => {
            let mut body = body.clone();
            if body.checks.len() > own().count() {
                let checks = &mut Arc::make_mut(&mut body).checks;
                checks.retain(|kept| own().any(|check| check.id == kept.id.as_str()));
            }
            Restorable::From(
                Definition {
                    body: Some(body),
                    ..definition.clone()
                }
                .into(),
            )
        }
        _ if own().next().is_none() && !is_from_a_file => Restorable::ByReadingBack,
        _ => Restorable::No,
    }
}

/// Whether a link that cannot be restored is ejected, and not deleted. A check that has yet to run may be about to pass.
pub fn is_worth_keeping(link: &Instance, checks: &[Check]) -> bool {
    // Before 1.8.5 an agent that has restarted leaves a nested sidecar behind, which it would otherwise take along.
    let is_nested =
        link.id == link.family_id().nested_sidecar() && checks.iter().any(Check::is_alias);
    let passes =
        !checks.iter().any(Check::is_active) || test_of_life(checks, Probe::Unknown) != Life::Dead;
    passes && !is_nested
}

/// A link of this instance that has come after `since`, and is not on its way out.
pub fn returned_partner(
    tables: &Tables,
    key: &Key,
    instance: &Instance,
    since: Moment,
) -> Option<Key> {
    let destination = key.neighbour(instance.family_id());
    let proxies = tables.proxies_of(key).map(|(proxy, _)| proxy);
    let has_returned = |partner: &&Key| {
        let record = tables.record(partner);
        let was_listed =
            record.is_present() && record.state.iter().all(|state| state.since > since);
        let is_leaving =
            record.removal.is_some() || record.presence().is_some_and(Presence::is_removal);
        (was_listed || record.is_registered_since(since))
            && !is_leaving
            && record
                .instance
                .iter()
                .any(|partner| are_linked(partner, instance))
    };
    proxies.chain([&destination]).find(has_returned).cloned()
}

/// Whether an instance that was ejected in place of being deleted has to stay so.
pub fn waits_for_partner(tables: &Tables, key: &Key) -> bool {
    let record = tables.record(key);
    let ejection = record
        .ejection
        .as_ref()
        .filter(|ejection| ejection.cause == EjectionCause::PartnerGone);
    ejection
        .zip(record.instance.as_ref())
        .is_some_and(|(ejection, instance)| {
            !record.is_registered_since(ejection.since)
                && returned_partner(tables, key, instance, ejection.since).is_none()
        })
}

/// The links of this instance that the shim has taken along with an earlier one.
pub fn taken_along(tables: &Tables, key: &Key, instance: &Instance) -> Vec<Key> {
    let is_link = |definition: &Definition| {
        definition.absence.iter().any(|absence| {
            matches!(
                absence.cause,
                AbsenceCause::Linked(_) | AbsenceCause::Orphaned
            )
        })
    };
    match &instance.destination {
        Some(named) => {
            let destination = key.neighbour(&named.id);
            Vec::from_iter(
                tables
                    .definitions
                    .get(&destination)
                    .is_some_and(is_link)
                    .then_some(destination),
            )
        }
        None => {
            let proxies = tables.definitions.indexed_under(key);
            proxies
                .filter(|(_, proxy)| is_link(proxy))
                .map(|(proxy, _)| proxy.clone())
                .collect()
        }
    }
}
