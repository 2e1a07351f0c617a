//! Turns a caller's request into background work, which takes proof of its right.

use super::authority;
use super::intent::{NodeRoute, Origin};
use super::progress::{Progress, Stage, Target};
use super::report::{Action, Reason};
use super::situation::Situation;
use super::step::{Flow, Step};
use crate::consul::{NodeState, Verdict};
use crate::model::{Instance, Key};
use crate::store::{Change, Durability, InstanceState, Pending, Proof, State, Work};

/// What the caller hears if the removal is queued.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Told {
    Gone,
    Error,
}

/// Queues a removal that Consul has not seen. Says whether it is on disk.
pub fn queue_unsent(
    s: &Situation,
    p: &mut Progress,
    site: &NodeRoute,
    instance: Option<&Instance>,
    told: Told,
) -> Flow<bool> {
    let Some(proof) = authority::proof_of_unsent(s, site, instance) else {
        p.skip(Reason::NoProof);
        return Ok(false);
    };
    let pending = Pending {
        acknowledged: told == Told::Gone,
        ..pending(s, site, instance, proof)
    };
    queue(s, p, s.intent.key.on(&site.home), pending)
}

/// A dead agent restores what was removed from the catalog, and is told again when it returns.
pub fn tell_agent_on_return(s: &Situation, p: &mut Progress) -> Flow {
    let is_owed =
        |it: &Target| it.tell_on_return && it.site.state == NodeState::Dead && it.has_left();
    for target in p.targets.clone().into_iter().filter(is_owed) {
        // A link is only removed on the agent's return if what it follows is.
        let is_led = target.follows.is_none()
            || p.targets
                .first()
                .is_some_and(|it| p.queued.get(&it.key) == Some(&true));
        match authority::proof_of(s, &target) {
            _ if !is_led => {}
            Some(proof) => drop(queue(
                s,
                p,
                target.key.clone(),
                pending_for(s, &target, proof),
            )?),
            None => p.skip(Reason::NoProof),
        }
    }
    Ok(())
}

/// One 404 does not prove absence: during a reload the agent says that of what
/// it keeps. So whatever no live agent has accepted is watched for a while.
pub fn confirm_a_404(s: &Situation, p: &mut Progress) -> Flow {
    let is_unconfirmed = |it: &Target| {
        it.site.agent.is_some() && matches!(it.stage, Stage::LeftCatalog | Stage::NotSeen)
    };
    for target in p.targets.clone().into_iter().filter(is_unconfirmed) {
        // A check of no service takes `node:write`, which the fallback token need not have.
        let proof = if target.instance.name.is_empty() {
            Proof::CallersToken
        } else {
            authority::usable_proof(s, &target)
        };
        // It is for whichever machine has just answered, whose node ID the shim may not have read yet.
        let pending = Pending {
            work: Work::Confirm,
            node_id: String::new(),
            ..pending_for(s, &target, proof)
        };
        queue(s, p, target.key.clone(), pending)?;
    }
    Ok(())
}

/// For a repair that has to stop or to answer before it has finished: makes sure
/// that the entries are cleared, even if this process does not live to do it.
pub fn when_unfinished(s: &Situation, p: &mut Progress) -> Step {
    // An old agent's 200 for an ID that it lacks means that the caller will not ask again.
    let is_owed = |it: &Target| {
        it.site.agent.is_some() && matches!(it.stage, Stage::OnAgent | Stage::InCatalog)
    };
    if let Some(subject) = p.targets.first().cloned().filter(is_owed)
        && s.facts.own_verdict() == Some(Verdict::Accepted)
        && let Err(step) = queue_unsent(s, p, &subject.site, Some(&subject.instance), Told::Gone)
    {
        return step;
    }
    // A repeat gets its 200 before the catalog has answered, and the call that it repeats may not live to see to that.
    let is_unverified =
        |it: &&InstanceState| it.state == State::Removed { links_done: false } && !p.is_located;
    let repeated = p
        .history_before
        .as_ref()
        .filter(is_unverified)
        .and_then(|it| it.instance.as_ref());
    let repeated = repeated.filter(|_| p.report.actions.contains(&Action::AlreadyRemoved));
    let repeated = repeated.map(|it| Target::new(s, &s.intent.site, it, Stage::LeftAgent));
    let targets = p.targets.clone().into_iter().chain(repeated);
    for target in targets.filter(|it| it.stage == Stage::LeftAgent && it.site.node.is_some()) {
        let proof = match &s.intent.origin {
            Origin::Queue { pending, .. } => pending.proof,
            _ => authority::proof_of_acceptance(s),
        };
        let pending = Pending {
            work: Work::CatalogEntry,
            follows: None,
            ..pending_for(s, &target, proof)
        };
        if let Err(step) = queue(s, p, target.key.clone(), pending) {
            return step;
        }
    }
    for_each_copy(s, p, when_unfinished)
}

/// For a call's repair that cannot go on: the links that it has found are queued as well.
pub fn when_giving_up(s: &Situation, p: &mut Progress) -> Step {
    let is_left = |it: &Target| it.follows.is_some() && it.stage == Stage::OnAgent;
    for link in p.targets.clone().into_iter().filter(is_left) {
        if let Err(step) = queue(
            s,
            p,
            link.key.clone(),
            pending_for(s, &link, authority::usable_proof(s, &link)),
        ) {
            return step;
        }
    }
    match for_each_copy(s, p, when_giving_up) {
        Step::Done => when_unfinished(s, p),
        step => step,
    }
}

fn for_each_copy(
    s: &Situation,
    p: &mut Progress,
    rule: fn(&Situation, &mut Progress) -> Step,
) -> Step {
    let mut steps = p
        .copies
        .iter_mut()
        .flatten()
        .map(|it| rule(s, &mut it.progress));
    steps
        .find(|it| !matches!(it, Step::Done))
        .unwrap_or(Step::Done)
}

pub fn pending(
    s: &Situation,
    site: &NodeRoute,
    instance: Option<&Instance>,
    proof: Proof,
) -> Pending {
    Pending {
        instance: instance.cloned(),
        node_id: site.node_id.clone(),
        work: Work::InstanceAndLinks,
        follows: None,
        proof,
        token: s.intent.caller.token,
        recorded_at: s.intent.since,
        acknowledged: !s.facts.has_replied,
        node_was_chosen: !site.is_own,
        sender: s.intent.sender.clone(),
    }
}

pub fn pending_for(s: &Situation, target: &Target, proof: Proof) -> Pending {
    let pending = pending(s, &target.site, Some(&target.instance), proof);
    match &target.follows {
        Some(leader) => Pending {
            work: Work::Instance,
            follows: Some(leader.id.clone()),
            ..pending
        },
        None => pending,
    }
}

/// Says whether the removal is queued. The report says why not.
pub fn queue(s: &Situation, p: &mut Progress, key: Key, pending: Pending) -> Flow<bool> {
    // A confirmation rarely has anything to do, so the caller is not told of it.
    let (is_confirmation, table) = (pending.work == Work::Confirm, &s.tables.pending);
    let outcome = match p.queued.get(&key) {
        Some(false) => return Ok(false),
        Some(true) if s.facts.unsaved.contains(&key) => Err(Reason::StoreFailed),
        Some(true) => Ok(()),
        None if pending
            .instance
            .as_ref()
            .is_some_and(|it| it.is_consuls_own(key.kind)) =>
        {
            Err(Reason::Reserved)
        }
        None if s.is_registered_again(&key)
            || s.is_linked_again(&key, pending.follows.as_ref()) =>
        {
            Err(Reason::Changed)
        }
        None if !table.has_room_for(&key) => Err(Reason::QueueFull),
        None => match authority::can_deliver(s, pending.proof) {
            Ok(()) => {
                p.queued.insert(key.clone(), true);
                let durability = if is_confirmation {
                    Durability::Kill
                } else {
                    Durability::PowerLoss
                };
                let merged = merge(s, &key, pending);
                return Err(Step::Commit(
                    vec![Change::Pending(key, Some(merged))],
                    durability,
                ));
            }
            refusal => refusal,
        },
    };
    p.queued.insert(key, outcome.is_ok());
    match outcome {
        Ok(()) if is_confirmation => {}
        Ok(()) => p.did(Action::Queued),
        Err(reason) => p.skip(reason),
    }
    Ok(outcome.is_ok())
}

/// A removal that is queued already is never weakened, and a client that retries does not restart its 72 hours.
fn merge(s: &Situation, key: &Key, new: Pending) -> Pending {
    let (earlier, ledger) = (s.tables.pending.get(key), &s.tables.ledger);
    let is_same = |it: &&Pending| it.instance == new.instance && it.work != Work::CatalogEntry;
    let is_accepted = matches!(new.work, Work::CatalogEntry | Work::FailingCheck);
    let Some(earlier) = earlier.filter(is_same).filter(|_| !is_accepted) else {
        return new;
    };
    // Links that were registered between the two calls go with the second.
    let root = key.neighbour(new.instance.as_ref().map_or(&key.id, Instance::family_id));
    let mut family = ledger
        .indexed_under(&root)
        .map(|(_, it)| it)
        .chain(ledger.get(&root));
    let starts_anew =
        new.work == Work::Confirm || family.any(|it| it.registered_at > earlier.recorded_at);
    let has_proof = |it: &Pending| it.proof != Proof::CallersToken;
    let strength = |it: &Pending| {
        (
            has_proof(it),
            it.follows.is_none(),
            it.work != Work::Confirm,
        )
    };
    Pending {
        recorded_at: if starts_anew {
            new.recorded_at
        } else {
            earlier.recorded_at
        },
        acknowledged: earlier.acknowledged
            || new.acknowledged && (has_proof(&new) || !has_proof(earlier)),
        node_was_chosen: earlier.node_was_chosen && new.node_was_chosen,
        ..if strength(&new) >= strength(earlier) {
            new
        } else {
            earlier.clone()
        }
    }
}

#[cfg(test)]
mod tests {
    use crate::rules::scene::check;

    #[test]
    fn what_no_live_agent_has_accepted_is_confirmed_later() {
        check(&[
            (
                "here runs web, here lists p>web",
                "deregister web",
                "remove p from here; queue p Confirm; linked, catalog",
            ),
            (
                "here runs web, here saw p>web present",
                "deregister web",
                "queue p Confirm",
            ),
            (
                "here runs web web-sidecar-proxy>web",
                "deregister web",
                "linked",
            ),
            (
                "here lists web, no fallback token",
                "deregister web",
                "remove web from here; queue web Confirm; Gone; catalog",
            ),
            (
                "here lists web, web is queued on here",
                "deregister web",
                "remove web from here; queue web InstanceAndLinks; Gone; catalog",
            ),
        ]);
    }

    #[test]
    fn a_repair_that_gives_up_queues_what_it_has_left() {
        check(&[
            (
                "here runs web p>web, p meets an overload, it gives up",
                "deregister web",
                "queue p Instance; queued",
            ),
            (
                "here saw web unfinished, the leader is lost, it gives up",
                "deregister web",
                "queue web CatalogEntry; Gone; already-removed, queued",
            ),
        ]);
    }
}
