//! The last look before `sweep` or `purge` removes an instance, for what may have changed since the plan.
//!
//! An agent has no check-and-set, and the catalog's does not see an identical
//! register. So the look at the instance itself comes last, one round trip before its removal.

use std::time::Duration;

use super::absence::{self, SETTLES_IN};
use super::facts::Query;
use super::intent::{Agent, NodeRoute, Origin, StaleReason};
use super::links::are_linked;
use super::progress::{Progress, Stage, Target};
use super::situation::Situation;
use super::step::Flow;
use super::{failing_check, fan_out, health, reaping};
use crate::consul::{Check, NodeState, ServiceEntry};
use crate::model::{Id, Instance, Kind};

pub const REGISTERED_AGAIN: &str = "it was registered again";
const NO_LONGER_STALE: &str = "it is no longer stale";

/// What the rules have made of one instance.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Decision {
    Differs(&'static str),
    /// Its agent has let it go. The catalog is still to be verified.
    LeftAgent,
    /// It went with its parent, or only the catalog had it.
    NotOnAgent,
    RemoveEntry,
    /// It has a failing check, and its agent will reap it.
    Failing,
    Unaddressable,
}

pub fn decision(progress: &Progress) -> Decision {
    match (
        progress.difference,
        progress.targets.first().map(|it| it.stage),
    ) {
        (Some(how), _) => Decision::Differs(how),
        (None, Some(Stage::InCatalog)) => Decision::RemoveEntry,
        (None, Some(Stage::Failing)) => Decision::Failing,
        (None, Some(Stage::Stays)) => Decision::Unaddressable,
        (None, Some(_)) => Decision::LeftAgent,
        (None, None) => Decision::NotOnAgent,
    }
}

fn planned<'a>(s: &Situation<'a>) -> Option<(&'a ServiceEntry, StaleReason)> {
    let Origin::Command {
        planned, reason, ..
    } = &s.intent.origin
    else {
        return None;
    };
    Some((planned, *reason))
}

fn differs(p: &mut Progress, how: &'static str) -> Flow {
    p.difference = Some(how);
    p.remove_nothing()
}

/// A link goes only once what takes it along has gone, and no new proxy needs it. An orphan goes only while it is one.
pub fn is_still_linked(s: &Situation, p: &mut Progress) -> Flow {
    let (Some((ServiceEntry { instance, .. }, reason)), site) = (planned(s), &s.intent.site) else {
        return Ok(());
    };
    if !matches!(reason, StaleReason::Linked | StaleReason::OrphanedProxy) {
        return Ok(());
    }
    let family = fan_out::family(s, site, instance, site.agent.is_none())?.certain;
    let mut has_link = false;
    for link in family.values().filter(|it| are_linked(instance, it)) {
        has_link |= !site.agent.map_or(Ok(false), |agent| {
            failing_check::has_one(s, agent, &link.id)
        })?;
    }
    match reason {
        StaleReason::Linked if has_link => differs(p, "what it is linked to is still there"),
        StaleReason::OrphanedProxy if family.contains_key(instance.family_id()) => {
            differs(p, "its destination is back")
        }
        _ => Ok(()),
    }
}

pub fn is_still_a_zombie(s: &Situation, p: &mut Progress) -> Flow {
    let Origin::Command {
        planned,
        sign: Some(sign),
        ..
    } = &s.intent.origin
    else {
        return Ok(());
    };
    // The next rule judges one that its agent no longer has.
    let has_gone = |agent| {
        s.on_agent(agent, Kind::Service, &planned.instance.id)
            .map(|it| it.is_none())
    };
    match reaping::still_holds(s, planned, sign)?
        || s.intent.site.agent.map_or(Ok(false), has_gone)?
    {
        true => Ok(()),
        false => differs(p, NO_LONGER_STALE),
    }
}

pub fn recheck_at_agent(s: &Situation, p: &mut Progress) -> Flow {
    let (Some((planned, reason)), Some(agent)) = (planned(s), s.intent.site.agent) else {
        return Ok(());
    };
    let id = planned.instance.id.clone();
    if reason == StaleReason::NotOnAgent {
        return Ok(());
    }
    let found = match reason {
        StaleReason::Critical | StaleReason::OrphanedProxy => {
            // Only the first says what kind each check is. The second shows that none has changed since.
            let checks = s.read::<Vec<Check>>(Query::ServiceChecks(agent, id.clone()))?;
            let found =
                s.read::<Option<(ServiceEntry, Vec<Check>)>>(Query::ServiceWithChecks(agent, id))?;
            let is_unchanged = |now: &Check| {
                checks
                    .iter()
                    .any(|it| (&it.id, &it.status) == (&now.id, &now.status))
            };
            found.as_ref().map(|(row, now)| {
                (
                    row,
                    is_still_stale(reason, checks) && now.iter().all(is_unchanged),
                )
            })
        }
        _ => s
            .read::<Option<ServiceEntry>>(Query::Service(agent, id))?
            .as_ref()
            .map(|row| (row, true)),
    };
    match found {
        None if reason != StaleReason::OrphanedProxy && is_nested_sidecar(&planned.instance) => {
            p.remove_nothing()
        }
        None => {
            absence::wait_until_settled(
                s,
                agent,
                &planned.instance.id,
                s.age(s.intent.since),
                SETTLES_IN,
            )?;
            p.remove_nothing()
        }
        Some((row, _)) if (&row.instance, &row.tags) != (&planned.instance, &planned.tags) => {
            differs(p, REGISTERED_AGAIN)
        }
        Some((_, false)) => differs(p, NO_LONGER_STALE),
        Some((row, true)) => p.remove(Target::new(
            s,
            &s.intent.site,
            &row.instance,
            Stage::OnAgent,
        )),
    }
}

/// What check-and-set cannot see: an entry's index moves with neither its agent nor its links.
pub fn recheck_in_catalog(s: &Situation, p: &mut Progress) -> Flow {
    let (Some((ServiceEntry { instance, .. }, _)), site) = (planned(s), &s.intent.site) else {
        return Ok(());
    };
    if let (Some(node), NodeState::Dead) = (&site.node, site.state) {
        let serf = s.read::<Vec<Check>>(Query::CheckEntry(node.clone(), Id::serf_health()))?;
        if NodeState::of(serf, None) == NodeState::Live {
            return differs(p, "its node is alive again");
        }
    }
    if let Some(agent) = site.agent
        && is_back(s, agent, &instance.id)?
    {
        return differs(p, "the agent has it again");
    }
    p.remove(Target {
        site: NodeRoute {
            agent: None,
            ..site.clone()
        },
        ..Target::new(s, site, instance, Stage::InCatalog)
    })
}

fn is_back(s: &Situation, agent: Agent, id: &Id) -> Flow<bool> {
    if s.sighting(agent, id)?.missing_for.is_none() {
        return Ok(true);
    }
    absence::wait_until_settled(s, agent, id, s.age(s.intent.since), SETTLES_IN)?;
    Ok(s.on_agent(agent, Kind::Service, id)?.is_some())
}

/// The agent takes one along with its parent.
fn is_nested_sidecar(instance: &Instance) -> bool {
    instance.id == instance.family_id().nested_sidecar()
}

/// Whether what made an instance stale still holds, going by its agent's own checks.
fn is_still_stale(reason: StaleReason, checks: &[Check]) -> bool {
    match reason {
        StaleReason::Critical => {
            checks.iter().any(Check::reports_failure) && !checks.iter().any(Check::is_maintenance)
        }
        _ => health::while_running(checks, Duration::ZERO) == health::Health::Removable,
    }
}

#[cfg(test)]
mod tests {
    use crate::rules::scene::check;

    #[test]
    fn what_differs_from_the_plan_is_left() {
        check(&[
            ("here runs web", "Selected web", "remove web at here"),
            (
                "here runs web=other",
                "Selected web",
                "it was registered again",
            ),
            (
                "here lists web, reloading",
                "Selected web",
                "waits: Watching",
            ),
            (
                "here runs web p>web",
                "Linked p>web",
                "what it is linked to is still there",
            ),
            (
                "here runs web, web is critical",
                "Critical web",
                "remove web at here",
            ),
            (
                "here runs web, web is passing",
                "Critical web",
                "it is no longer stale",
            ),
            ("here runs web", "NotOnAgent web", "the agent has it again"),
            (
                "here lists web, reloading",
                "NotOnAgent web",
                "waits: Watching",
            ),
        ]);
    }
}
