//! Every decision, as pure functions: facts and the time go in, and the next step comes out.
//!
//! A repair first *locates* what its intent is about, by the first rule of its
//! origin's list that answers. It then *carries that out*, by the same rules
//! for every origin. Nothing here knows tokio, HTTP, a clock or the disk.

#![expect(
    clippy::result_large_err,
    reason = "a step is no error, and a box would cost an allocation for each"
)]

pub mod abandoned;
pub mod absence;
mod agent_call;
mod authority;
mod catalog_call;
mod check_call;
pub mod command;
mod copies;
mod dead_member;
mod delivery;
pub mod departures;
pub mod disclosure;
mod elsewhere;
mod ending;
mod facts;
mod failing_check;
mod fan_out;
mod health;
pub mod history;
mod intent;
mod links;
pub mod orphans;
mod own_call;
pub mod owners;
mod policy;
mod progress;
pub mod prune;
mod queueing;
mod reaping;
pub mod register;
mod removal;
pub mod rename;
mod report;
mod routing;
mod rule;
mod sending;
mod situation;
pub mod stale;
mod step;
pub mod suspects;
mod ties;
pub mod zombies;

#[cfg(test)]
mod properties;
#[cfg(test)]
mod scene;

pub use facts::{Credential, Fact, Facts, Place, Query, Removal, Sighting, Value};
pub use intent::{Agent, Caller, Intent, NodeRoute, Origin, StaleReason};
pub use links::is_link;
pub use policy::{AgentStatus, CatalogFallback, FanOut, Policy, Trust};
pub use progress::{Answer, Progress};
pub use queueing::{when_giving_up, when_unfinished};
pub use report::{Action, Reason, Report};
#[cfg(test)]
pub use rule::TAKEN_OUT;
use rule::{Rule, in_force, rules};
pub use situation::{Locks, Situation};
use step::Flow;
pub use step::{Pause, Step};

use crate::model::Kind;
use zombies::Sign;

const SERVICE_CALL: &[Rule] = rules![
    abandoned::is_still_meant,
    own_call::scope_is_unknown,
    agent_call::several_agents,
    dead_member::member_is_dead,
    agent_call::forward,
    own_call::undo_note,
    agent_call::agent_is_away,
    agent_call::agent_had_it,
    elsewhere::was_nowhere_in_a_storm,
    ties::own_catalog_entry,
    ties::former_node,
    ties::repeat,
    ties::was_here,
    ties::reply_may_be_a_removal,
    ties::name_not_id,
    elsewhere::search_is_allowed,
    elsewhere::dead_token_has_no_claim,
    elsewhere::was_nowhere,
    elsewhere::repeat_elsewhere,
    elsewhere::only_other_node,
];

const CHECK_CALL: &[Rule] = rules![
    abandoned::is_still_meant,
    own_call::scope_is_unknown,
    agent_call::several_agents,
    check_call::forward_check,
    check_call::find_check
];

const CATALOG_CALL: &[Rule] = rules![
    abandoned::is_still_meant,
    catalog_call::owner_protection,
    own_call::scope_is_unknown,
    catalog_call::forward_to_catalog,
    own_call::undo_note,
    catalog_call::find_entry,
];

const DELIVERY: &[Rule] = rules![
    delivery::expired,
    delivery::node_is_dead,
    delivery::right_agent,
    delivery::token_is_examined,
    failing_check::wait_for_agent,
    delivery::after_its_leader,
    delivery::one_404_proves_nothing,
    delivery::is_absent,
    delivery::is_another_instance,
    delivery::is_still_needed,
    delivery::caller_will_not_ask_again,
    delivery::health_spares_it,
    delivery::deliver,
];

const ORPHAN: &[Rule] = rules![
    orphans::missing_side_stays_away,
    orphans::is_left_alone,
    orphans::is_healthy,
    orphans::follow
];

const ZOMBIE: &[Rule] = rules![
    reaping::sees_everything,
    reaping::is_registered_again,
    reaping::node_is_dead,
    reaping::agent_lacks_it,
    reaping::has_left_agent,
    reaping::agent_is_not_reloading,
    reaping::is_still_a_zombie,
    reaping::reap,
];

const COMMAND: &[Rule] = rules![
    command::is_still_linked,
    command::is_still_a_zombie,
    command::recheck_at_agent,
    command::recheck_in_catalog
];

const CARRY_OUT: &[Rule] = rules![
    history::keep_history,
    removal::is_back,
    removal::remove_at_agent,
    failing_check::queue_the_wait,
    queueing::tell_agent_on_return,
    queueing::confirm_a_404,
    ending::answer_caller,
    fan_out::links_on_agent,
    removal::remove_in_catalog,
    fan_out::links_in_catalog,
];

/// A command verifies its removals, and removes catalog entries, in batches.
const CARRY_OUT_COMMAND: &[Rule] = rules![removal::remove_at_agent];

/// No caller has shown a right to its links, so they have a rule of their own.
const CARRY_OUT_REAPING: &[Rule] = rules![
    history::keep_history,
    reaping::port_is_still_closed,
    removal::remove_at_agent,
    failing_check::queue_the_wait,
    reaping::take_proxies,
    removal::remove_in_catalog
];

/// A dead agent restores its entries when it returns, and is meant to, so nothing is remembered or queued.
const CARRY_OUT_ENTRY: &[Rule] = rules![removal::remove_in_catalog];

pub fn next(situation: &Situation, progress: &mut Progress) -> Step {
    let outcome = match progress.is_finished {
        true => Ok(()),
        false => locate(situation, progress)
            .and_then(|()| carry_out(situation, progress))
            .and_then(|()| {
                copies::remove_all(situation, progress, |s, p| {
                    carry_out(s, p).and_then(|()| ending::finish(s, p))
                })
            })
            .and_then(|()| ending::finish(situation, progress)),
    };
    match outcome {
        Ok(()) => Step::Done,
        // Background work stays queued until an operator mends the cause. A call cannot.
        Err(Step::Wait(Pause::Failed(error)))
            if situation.intent.is_call() && !error.is_transient() =>
        {
            progress.lookup_failed(&error);
            Step::Done
        }
        Err(Step::Commit(mut changes, durability)) => {
            disclosure::remember_rights(situation, progress, &mut changes);
            Step::Commit(changes, durability)
        }
        Err(step) => step,
    }
}

fn locate(situation: &Situation, progress: &mut Progress) -> Flow {
    let rules = match (&situation.intent.origin, situation.intent.key.kind) {
        (Origin::AgentCall { .. }, Kind::Service) => SERVICE_CALL,
        (Origin::AgentCall { .. }, Kind::Check) => CHECK_CALL,
        (Origin::CatalogCall, _) => CATALOG_CALL,
        (Origin::Queue { .. }, _) => DELIVERY,
        (Origin::Orphan { .. }, _) => ORPHAN,
        (Origin::Zombie { .. }, _) => ZOMBIE,
        (Origin::Command { .. }, _) => COMMAND,
    };
    for rule in in_force(rules) {
        if !progress.is_located {
            (rule.apply)(situation, progress)?;
        }
    }
    Ok(())
}

/// Applies the rules until none has anything to add. One that has to wait does not hold up the others.
fn carry_out(situation: &Situation, progress: &mut Progress) -> Flow {
    let rules = match situation.intent.origin {
        Origin::Command { .. } => CARRY_OUT_COMMAND,
        Origin::Zombie {
            sign: Sign::NotOnAgent | Sign::DeadNode,
            ..
        } => CARRY_OUT_ENTRY,
        Origin::Zombie { .. } => CARRY_OUT_REAPING,
        _ => CARRY_OUT,
    };
    let stages = |progress: &Progress| {
        progress
            .targets
            .iter()
            .map(|it| it.stage)
            .collect::<Vec<_>>()
    };
    'again: loop {
        let (before, mut waiting) = (stages(progress), Ok(()));
        for rule in in_force(rules) {
            let outcome = (rule.apply)(situation, progress);
            // What an earlier rule has to do about a new stage comes first.
            if stages(progress) != before && !matches!(outcome, Err(Step::Commit(..))) {
                continue 'again;
            }
            match outcome {
                Err(Step::Wait(_)) => waiting = waiting.and(outcome),
                outcome => outcome?,
            }
        }
        return waiting;
    }
}
