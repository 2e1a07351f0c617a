//! Which instances a repair has seen leave, and why, for `consul-shim history`. Each is told once.

use super::facts::Facts;
use super::intent::{Intent, Origin};
use super::progress::{Evidence, Look, Progress, Stage, Target};
use super::report::{Action, Reason, Report};
use super::zombies::Suspicion;
use crate::consul::{NodeState, Verdict};
use crate::model::{Id, Kind};
use crate::store::departures::Cause;
use crate::store::{State, Work};

pub struct Left {
    pub target: Target,
    pub cause: Cause,
    pub details: Vec<&'static str>,
    pub followed: Option<Id>,
}

/// The targets that have left since this was last asked.
pub fn since_last_asked(intent: &Intent, progress: &mut Progress) -> Vec<Left> {
    let Progress {
        targets,
        report,
        copies,
        ..
    } = progress;
    let own = targets.iter_mut().map(|it| (it, false));
    let copies = copies
        .iter_mut()
        .flatten()
        .flat_map(|it| &mut it.progress.targets)
        .map(|it| (it, true));
    let mut left = Vec::new();
    for (target, is_copy) in own
        .chain(copies)
        .filter(|(it, _)| !it.departure_logged && has_left(intent, it))
    {
        target.departure_logged = true;
        left.push(describe(intent, report, target.clone(), is_copy));
    }
    left
}

/// Consul has accepted the caller's own call, and the shim could not see what that was about.
pub fn has_removed_unseen(intent: &Intent, facts: &Facts, progress: &Progress) -> bool {
    facts.own_verdict() == Some(Verdict::Accepted)
        && intent.key.kind == Kind::Service
        && progress.targets.is_empty()
        && !matches!(progress.look, Some(Look::Absent))
}

fn has_left(intent: &Intent, target: &Target) -> bool {
    let was_told = matches!(&intent.origin, Origin::Queue { pending, .. } if pending.work == Work::FailingCheck);
    let was_there = target
        .history_before
        .as_ref()
        .is_some_and(|it| matches!(it.state, State::Present | State::MaybeRemoved));
    match (target.stage, target.evidence) {
        _ if !target.has_left() || target.key.kind == Kind::Check => false,
        (_, Evidence::Accepted | Evidence::WentWithParent) => true,
        // The first is told when the watch for a reload ends, and the second was when it got its check.
        (Stage::NotSeen, _) if target.site.agent.is_some() => false,
        (Stage::Failing, _) => false,
        _ => was_there && !was_told,
    }
}

fn describe(intent: &Intent, report: &Report, target: Target, is_copy: bool) -> Left {
    let mut followed = target.follows.as_ref().map(|it| it.id.clone());
    let ways = [
        Action::Catalog,
        Action::FallbackToken,
        Action::Routed,
        Action::Retried,
    ];
    let mut details: Vec<&str> = ways
        .into_iter()
        .filter(|it| report.actions.contains(it))
        .map(Into::into)
        .collect();
    // Consul itself takes a nested sidecar along, so that is as plain as its parent's removal.
    if followed.is_some() && target.evidence != Evidence::WentWithParent || is_copy {
        details = vec![if followed.is_some() {
            Action::Linked.into()
        } else {
            "copy"
        }];
    }
    details.extend((target.stage == Stage::Failing).then_some("failing-check"));
    let cause = match &intent.origin {
        _ if target.evidence == Evidence::Vanished && followed.is_none() => Cause::Outside,
        Origin::AgentCall { .. } | Origin::CatalogCall if details.is_empty() => Cause::Deregister,
        Origin::AgentCall { .. } | Origin::CatalogCall | Origin::Command { .. } => Cause::Repair,
        Origin::Queue { pending, .. } => {
            followed = followed.or(pending.follows.clone());
            Cause::Queued
        }
        Origin::Orphan { .. } => Cause::Orphan,
        Origin::Zombie { sign, .. } => {
            details = vec![Suspicion::from(sign).into()];
            Cause::Reaper
        }
    };
    let comes_back =
        target.site.state == NodeState::Live && target.site.agent.is_none() && intent.is_call();
    details.extend(comes_back.then_some(<&str>::from(Reason::LiveNode)));
    details.retain(|_| cause != Cause::Outside);
    Left {
        target,
        cause,
        details,
        followed,
    }
}
