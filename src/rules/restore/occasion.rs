//! When an instance is put back, and what can keep it away.

use std::net::SocketAddr;
use std::time::Duration;

use super::{LATELY, links};
use crate::body::Place;
use crate::clock::Moment;
use crate::model::{Key, NodeKey};
use crate::rules::AgentStatus;
use crate::safeguard::Safeguard;
use crate::store::{
    Absence, AbsenceCause, Definition, Fingerprint, Occasion, RestoreStage, Tables,
};

/// For how long an instance that turns up is put down to a restore that has had no answer.
pub(super) const LANDS_WITHIN: Duration = Duration::from_secs(60);
/// A nested sidecar that is missed this much earlier than its parent did not go with it.
const LEAVES_WITH_PARENT_WITHIN: Duration = Duration::from_secs(10);

/// Why an instance that has left cannot be restored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Obstacle {
    #[error("the shim has no definition of it")]
    NoDefinition,
    #[error(
        "its definition was too large to keep, or could hold a secret and was lost when the shim restarted"
    )]
    NoBody,
    #[error(
        "it is a nested sidecar, which comes back only with its parent, so register that again"
    )]
    Nested,
    #[error("another instance now has a check with the ID of one of its own")]
    CheckIsTaken,
}

pub fn obstacle(tables: &Tables, key: &Key, definition: &Definition) -> Option<Obstacle> {
    let is_taken = |check| {
        let mut holders = tables.definitions.indexed_under(&key.check(check));
        holders.any(|(other, holder)| other != key && holder.absence.is_none())
    };
    match definition.body {
        None => Some(Obstacle::NoBody),
        _ if definition.place == Place::NestedSidecar => Some(Obstacle::Nested),
        _ => definition
            .check_ids()
            .any(is_taken)
            .then_some(Obstacle::CheckIsTaken),
    }
}

/// What calls for restoring this instance although nobody has asked.
pub fn arisen(
    tables: &Tables,
    key: &Key,
    definition: &Definition,
    now: Moment,
) -> Option<Occasion> {
    let absence = definition
        .absence
        .as_ref()
        .filter(|_| is_wanted(tables, key, definition))?;
    let partner_returned = || {
        links::returned_partner(tables, key, &definition.instance, absence.since)
            .map(|_| Occasion::PartnerReturned)
    };
    let occasion = match absence.cause {
        AbsenceCause::Linked(_) => partner_returned(),
        AbsenceCause::Orphaned => partner_returned().or(Some(Occasion::AppReturned)),
        _ if !is_waited_for(absence, now) => None,
        AbsenceCause::Lost => Some(Occasion::AgentRestarted),
        AbsenceCause::LateRemoval => Some(Occasion::LateRemoval),
        AbsenceCause::FoundElsewhere => {
            let key = key.on(&NodeKey::ThisAgent);
            let here = tables.record(&key);
            let defined_here = tables.definitions.get(&key);
            // It may have left again while the catalog could not be written.
            let has_been = defined_here.is_some_and(|it| it.since > absence.since);
            let was_listed =
                here.is_present() && here.state.iter().all(|state| state.since > absence.since);
            (was_listed || has_been || here.is_registered_since(absence.since))
                .then_some(Occasion::RegisteredHere)
        }
        AbsenceCause::Deregistered | AbsenceCause::Outside | AbsenceCause::Reaped => None,
    };
    occasion.filter(|_| obstacle(tables, key, definition).is_none())
}

fn is_waited_for(absence: &Absence, now: Moment) -> bool {
    match absence.cause {
        AbsenceCause::Orphaned => true,
        AbsenceCause::Lost | AbsenceCause::LateRemoval | AbsenceCause::FoundElsewhere => {
            absence.is_held_by_pause || absence.since.age(now) < LATELY
        }
        _ => false,
    }
}

/// Whether a restore for this occasion should go ahead now.
pub fn holds(
    tables: &Tables,
    key: &Key,
    definition: &Definition,
    occasion: Occasion,
    now: Moment,
) -> bool {
    match (occasion, &definition.absence) {
        (Occasion::Command, absence) => absence.is_some() || !key.is_on_this_agent(),
        (Occasion::Heartbeat, absence) => {
            absence.is_some() && heartbeat_may_restore(tables, key, definition)
        }
        _ => arisen(tables, key, definition, now) == Some(occasion),
    }
}

/// Also true while the shim has yet to find out why the instance has left.
pub fn heartbeat_may_restore(tables: &Tables, key: &Key, definition: &Definition) -> bool {
    let was_not_meant = |cause: &AbsenceCause| {
        matches!(
            cause,
            AbsenceCause::Lost
                | AbsenceCause::Reaped
                | AbsenceCause::LateRemoval
                | AbsenceCause::Orphaned
        )
    };
    definition
        .absence
        .iter()
        .all(|absence| was_not_meant(&absence.cause))
        && definition.place == Place::Agent
        && is_wanted(tables, key, definition)
}

/// What a caller has deregistered by name comes back only by the command, and so does an older proxy for that.
fn is_wanted(tables: &Tables, key: &Key, definition: &Definition) -> bool {
    let destination = tables
        .definitions
        .get(&key.neighbour(definition.instance.family_id()));
    let is_promised = tables
        .removal(key)
        .is_some_and(|removal| removal.is_owed() && removal.follows.is_none());
    let went_with = |destination: &Definition| {
        destination.is_withdrawn
            && destination
                .absence
                .iter()
                .all(|it| it.since >= definition.since)
    };
    let is_withdrawn = definition.is_withdrawn || destination.is_some_and(went_with);
    let stays_away = is_promised || is_withdrawn && Safeguard::StayWithdrawn.is_on();
    !stays_away && !would_lose_a_guard(definition)
}

/// Something kept it out of traffic, or might have, and would not come back with it.
fn would_lose_a_guard(definition: &Definition) -> bool {
    let is_lost = |absence: &Absence| absence.cause == AbsenceCause::Lost;
    definition.lacks_a_check()
        || definition.is_node_drained && definition.absence.iter().any(is_lost)
}

/// The nested sidecar that is registered with this instance, if it has one.
pub fn sidecar_of<'t>(
    tables: &'t Tables,
    key: &Key,
    parent: &Definition,
    occasion: Occasion,
) -> Option<&'t Definition> {
    let sidecar = tables
        .definitions
        .get(&key.neighbour(&key.id.nested_sidecar()))?;
    let left_before = match (&sidecar.absence, &parent.absence) {
        (Some(own), Some(parents)) => own.since + LEAVES_WITH_PARENT_WITHIN < parents.since,
        (own, _) => own.is_some(),
    };
    let is_wanted = !sidecar.is_withdrawn || occasion == Occasion::Command;
    (sidecar.place == Place::NestedSidecar && sidecar.body.is_some() && is_wanted && !left_before)
        .then_some(sidecar)
}

/// Whether the open port at this address has passed to another service.
pub fn is_port_taken(tables: &Tables, address: SocketAddr, service: &str) -> bool {
    tables
        .ports
        .get(&Key::of_port(address))
        .is_some_and(|port| {
            port.displaced.contains_key(service)
                || port
                    .handover
                    .iter()
                    .any(|it| it.newcomer_since.is_some() && it.former.contains(service))
        })
}

/// What the shim has to do about one definition, with the fallback token.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    Restore(Occasion),
    /// A restore has landed although it had no answer.
    Record,
    /// The same, after a caller had deregistered the instance.
    TakeBack,
    Verify,
    /// The agent syncs it with a token that was only borrowed, and that may die while the instance lives.
    RegisterAgain,
}

pub fn next_step(
    tables: &Tables,
    key: &Key,
    status: &AgentStatus,
    fallback_token: Option<Fingerprint>,
    now: Moment,
) -> Option<Step> {
    let definition = tables.definitions.get(key)?;
    if definition.absence.is_some() {
        let occasion = arisen(tables, key, definition, now)?;
        let is_shims_doing = definition
            .absence
            .iter()
            .any(|it| it.cause == AbsenceCause::Orphaned);
        let is_allowed = occasion != Occasion::PartnerReturned
            || is_shims_doing
            || partner_vouches(tables, key, definition, status);
        return is_allowed.then_some(Step::Restore(occasion));
    }
    let restore = definition.restore.as_ref()?;
    let has_old_token = restore
        .borrowed_token
        .zip(fallback_token)
        .is_some_and(|(old, new)| old != new);
    match restore.stage {
        RestoreStage::Landed if definition.is_withdrawn => Some(Step::TakeBack),
        RestoreStage::Landed => Some(Step::Record),
        _ if definition.is_withdrawn => None,
        _ if has_old_token && obstacle(tables, key, definition).is_none() => {
            Some(Step::RegisterAgain)
        }
        RestoreStage::Accepted if restore.at.age(now) < LATELY => Some(Step::Verify),
        _ => None,
    }
}

/// Registering a proxy takes the right to its destination. The other way round, only one owner shows a right.
fn partner_vouches(
    tables: &Tables,
    key: &Key,
    definition: &Definition,
    status: &AgentStatus,
) -> bool {
    let Some(named) = definition
        .instance
        .destination
        .as_ref()
        .filter(|_| !status.acls_are_off)
    else {
        return true;
    };
    let destination = key.neighbour(&named.id);
    let restore = tables
        .definitions
        .get(&destination)
        .and_then(|it| it.restore.as_ref());
    restore.is_some_and(|restore| restore.occasion == Occasion::RegisteredHere)
        || definition.registrant.is_some()
            && definition.registrant == tables.record(&destination).registrant()
}

/// The definitions that may have a [`Step`] due, but for the links of what the agent lists.
pub fn in_question(tables: &Tables, now: Moment) -> Vec<Key> {
    let mut keys = Vec::new();
    for (key, definition) in tables.definitions.iter() {
        match (&definition.absence, &definition.restore) {
            (Some(absence), _) => keys.extend(is_waited_for(absence, now).then(|| key.clone())),
            (None, Some(restore)) => {
                keys.push(key.clone());
                if restore.at.age(now) < LATELY {
                    keys.extend(links::taken_along(tables, key, &definition.instance));
                }
            }
            (None, None) => {}
        }
    }
    keys
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::body::Body;
    use crate::engine::cases::facts::{CallerRegistered, Here, RegistersAreNew};
    use crate::engine::cases::scene::{self, MINUTE, Scene};
    use crate::model::build::id;
    use {AbsenceCause::*, Occasion as When};

    fn absent(text: &str, cause: AbsenceCause, minutes: u32) -> Definition {
        let since = Scene::now() - minutes * MINUTE;
        Definition {
            absence: Some(Absence::new(since, cause)),
            ..Definition::new(
                scene::instance(text),
                Vec::new(),
                Place::Agent,
                Body::default(),
                since - MINUTE,
            )
        }
    }

    #[test]
    fn only_what_was_not_meant_to_go_comes_back() {
        let proxy_is_back = &[CallerRegistered(Here, "p>web"), RegistersAreNew][..];
        // The occasion that arises by itself, and whether a heartbeat restores it.
        for (cause, minutes, facts, expected) in [
            (Lost, 9, &[][..], (Some(When::AgentRestarted), true)),
            (Lost, 11, &[], (None, true)),
            (LateRemoval, 1, &[], (Some(When::LateRemoval), true)),
            (Reaped, 1, &[], (None, true)),
            (Orphaned, 600, &[], (Some(When::AppReturned), true)),
            (
                Orphaned,
                1,
                proxy_is_back,
                (Some(When::PartnerReturned), true),
            ),
            (Outside, 1, proxy_is_back, (None, false)),
            (Deregistered, 1, proxy_is_back, (None, false)),
            (Linked(id("p")), 1, &[], (None, false)),
            (
                Linked(id("p")),
                600,
                proxy_is_back,
                (Some(When::PartnerReturned), false),
            ),
        ] {
            let (tables, key) = (Scene::new(facts).tables, scene::key(Here, "web"));
            let verdict = |it: &Definition| {
                (
                    arisen(&tables, &key, it, Scene::now()),
                    heartbeat_may_restore(&tables, &key, it),
                )
            };
            let definition = absent("web", cause.clone(), minutes);
            assert_eq!(verdict(&definition), expected, "{cause:?} {minutes}");
            assert_eq!(
                verdict(&Definition {
                    is_withdrawn: true,
                    ..definition
                }),
                (None, false)
            );
        }
    }

    #[test]
    fn a_pause_does_not_use_up_the_time_for_which_a_lost_instance_is_waited_for() {
        let (tables, key) = (Scene::new(&[]).tables, scene::key(Here, "web"));
        let mut definition = absent("web", Lost, 600);
        definition.absence.as_mut().unwrap().is_held_by_pause = true;
        let found = arisen(&tables, &key, &definition, Scene::now());
        assert_eq!(found, Some(When::AgentRestarted));
    }

    #[test]
    fn a_lost_proxy_stays_away_only_if_its_destination_was_deregistered_after_it_came() {
        for (minutes, expected) in [(1, None), (5, Some(When::AgentRestarted))] {
            let mut scene = Scene::new(&[]);
            let destination = Definition {
                is_withdrawn: true,
                ..absent("web", Deregistered, minutes)
            };
            scene.apply(vec![destination.of(&scene::key(Here, "web"))]);
            let found = arisen(
                &scene.tables,
                &scene::key(Here, "p>web"),
                &absent("p>web", Lost, 2),
                Scene::now(),
            );
            assert_eq!(found, expected);
        }
    }
}
