//! How a repair ends: the caller's answer, and the records that are no longer needed.

use super::intent::Origin;
use super::progress::{Answer, Progress, Stage};
use super::report::Reason;
use super::situation::Situation;
use super::step::{Flow, commit};
use super::{history, links};
use crate::consul::NodeState;
use crate::store::{Change, Durability, Work};

/// A dead member's caller gets 200 only once the removal is queued, since until
/// then only its retries can keep the instance from coming back.
pub fn answer_caller(s: &Situation, p: &mut Progress) -> Flow {
    let Some(subject) = p.removed_subject().filter(|_| s.intent.is_call()) else {
        return Ok(());
    };
    let is_owed_to_agent =
        s.intent.is_forwarded() && subject.site.state == NodeState::Dead && subject.tell_on_return;
    if is_owed_to_agent && p.queued.get(&subject.key) != Some(&true) {
        p.answer = Answer::MemberDead;
    } else if subject.stage == Stage::NotSeen {
        p.already_removed(s);
    } else {
        p.acknowledge(s);
    }
    Ok(())
}

/// Drops what is kept about everything that has gone, and the record that started background work.
pub fn finish(s: &Situation, p: &mut Progress) -> Flow {
    p.is_finished = true;
    let mut changes = Vec::from_iter(history::links_are_done(s, p));
    for target in p
        .targets
        .iter()
        .filter(|it| !s.is_registered_again(&it.key))
    {
        let key = &target.key;
        if target.follows.is_some() {
            // If it stays, the watcher must not do later what Consul has refused now.
            changes.extend(links::end(s.tables, key));
        }
        if target.has_left() {
            changes.push(Change::Lease(key.folded(), None));
        }
        // An agent that has not heard of the removal restores the instance, and the entry is needed then.
        let left_agent = target.stage == Stage::Gone && target.site.agent.is_some();
        if left_agent
            || target.has_left() && s.tables.ledger.get(key).is_some_and(|it| !it.at_agent)
        {
            changes.push(Change::Ledger(key.clone(), None));
        }
        let is_earlier = s
            .tables
            .pending
            .get(key)
            .is_some_and(|it| it.recorded_at <= s.intent.since);
        if left_agent && is_earlier && s.intent.is_call() {
            changes.push(Change::Pending(key.clone(), None));
        }
    }
    match &s.intent.origin {
        Origin::Queue { pending, .. } if s.tables.pending.get(&s.intent.key) == Some(pending) => {
            // A watch for a reload that finds another instance under the ID has nothing left to remove.
            let is_replaced =
                pending.work == Work::Confirm && p.report.skipped.contains(&Reason::Changed);
            let stays = p.removed_subject().is_none() && !p.report.skipped.is_empty();
            p.report.was_dropped = pending.is_owed() && stays && !is_replaced;
            changes.push(Change::Pending(s.intent.key.clone(), None));
            changes.extend(history::after_sparing(s, p));
        }
        Origin::Orphan { link, .. } if links::is_watched(s, link) => {
            changes.push(Change::Link(s.intent.key.neighbour(&link.proxy.id), None));
        }
        _ => {}
    }
    let is_urgent = p.has_left_a_link || !s.intent.is_call();
    commit(
        changes,
        if is_urgent {
            Durability::Kill
        } else {
            Durability::Later
        },
    )
}
