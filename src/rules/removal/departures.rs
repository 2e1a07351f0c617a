//! How `consul-shim history` tells of an instance that a repair has seen leave.

use super::target::{Evidence, Left, Removed};
use crate::model::{Id, Kind};
use crate::rules::Finding;
use crate::rules::intent::{Intent, Origin};
use crate::rules::report::{Action, Reason, Report};
use crate::store::Stage;
use crate::store::departures::Cause;

pub struct Explanation {
    pub cause: Cause,
    pub details: Vec<&'static str>,
    pub followed: Option<Id>,
}

/// `None` if its departure is told at another time, or there is none.
pub fn explain(removed: &Removed, intent: &Intent, report: &Report) -> Option<Explanation> {
    let Removed {
        target,
        left,
        evidence,
    } = removed;
    if !is_news(removed, intent) {
        return None;
    }
    let mut followed = target.follows.as_ref().map(|leader| leader.id.clone());
    let ways = [
        Action::Catalog,
        Action::FallbackToken,
        Action::Routed,
        Action::Retried,
    ];
    let mut details: Vec<&str> = match &followed {
        // Consul itself takes a nested sidecar along, so that is as plain as its parent's removal.
        Some(_) if *evidence != Evidence::WentWithParent || target.is_copy => {
            vec![Action::Linked.into()]
        }
        None if target.is_copy => vec!["copy"],
        _ => ways
            .into_iter()
            .filter(|way| report.actions.contains(way))
            .map(Into::into)
            .collect(),
    };
    details.extend((*left == Left::Traffic).then_some("failing-check"));
    let cause = match &intent.origin {
        _ if *evidence == Evidence::Vanished && followed.is_none() => {
            details.clear();
            Cause::Outside
        }
        Origin::AgentCall { .. } | Origin::CatalogCall if details.is_empty() => Cause::Deregister,
        Origin::AgentCall { .. } | Origin::CatalogCall | Origin::Command => Cause::Repair,
        Origin::Queue { removal, .. } => {
            followed = followed.or(removal.follows.clone());
            Cause::Queued
        }
        Origin::Suspect(_, Finding::Orphan(_)) => Cause::Orphan,
        Origin::Suspect(_, finding) => {
            details = vec![finding.name()];
            Cause::Reaper
        }
    };
    if intent.is_call() && target.route.restores_entries() {
        details.push(Reason::LiveNode.into());
    }
    Some(Explanation {
        cause,
        details,
        followed,
    })
}

fn is_news(
    Removed {
        target,
        left,
        evidence,
    }: &Removed,
    intent: &Intent,
) -> bool {
    let had_failing_check = intent
        .queued()
        .is_some_and(|removal| removal.stage == Stage::FailingCheck);
    let was_there = target
        .state_before
        .as_ref()
        .is_some_and(|state| state.presence.may_be_there());
    match (left, evidence) {
        _ if target.key.kind == Kind::Check => false,
        (_, Evidence::Accepted | Evidence::WentWithParent) => true,
        // It is told when the watch for a reload ends.
        (Left::Unseen, _) if target.route.agent.is_some() => false,
        // It was told when it got its check.
        (Left::Traffic, _) => false,
        _ => was_there && !had_failing_check,
    }
}
