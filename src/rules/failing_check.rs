//! An ID that is a URL, or has an invisible character, cannot be put in a deregister's path.
//! The instance is given a check that fails, and its agent then reaps it.

use super::absence::SETTLES_IN;
use super::facts::{Credential, Place, Query};
use super::intent::{Agent, Origin};
use super::progress::{Evidence, Progress, Stage, Target};
use super::report::{Action, Reason};
use super::sending::{self, Sent};
use super::situation::Situation;
use super::step::{Flow, Pause, Step, failed};
use super::{authority, delivery, fan_out, queueing};
use crate::consul::ServiceEntry;
use crate::model::{Id, Key, Kind};
use crate::store::{Pending, Work};

/// A register looks for the check only under such an ID, so no other may be given one.
pub fn can_serve(key: &Key) -> bool {
    key.kind == Kind::Service && key.id.may_be_unaddressable()
}

pub fn has_one(s: &Situation, agent: Agent, id: &Id) -> Flow<bool> {
    Ok(id.may_be_unaddressable()
        && s.on_agent(agent, Kind::Check, &id.failing_check())?
            .is_some())
}

/// A second check would start the agent's clock again, so a client that retries could keep the instance for good.
pub fn send(s: &Situation, p: &mut Progress, index: usize, agent: Agent) -> Flow<Sent> {
    let (key, place) = (&p.targets[index].key, Place::AgentsReaper(agent));
    let is_sent = s
        .facts
        .sent
        .keys()
        .any(|it| it.key == *key && it.place == place);
    if !is_sent && has_one(s, agent, &key.id)? {
        p.report
            .actions
            .extend((index == 0).then_some(Action::AlreadyRemoved));
    } else {
        match sending::send_for_caller(s, p, index, place)? {
            Sent::Accepted => p.targets[index].evidence = Evidence::Accepted,
            sent => return Ok(sent),
        }
    }
    p.targets[index].stage = Stage::Failing;
    p.did(Action::Queued);
    Ok(Sent::Accepted)
}

/// The agent may be unable to delete the entry when the time comes, so the shim sees the removal through.
pub fn queue_the_wait(s: &Situation, p: &mut Progress) -> Flow {
    let is_queued = |it: &Target| {
        s.tables
            .pending
            .get(&it.key)
            .is_some_and(|it| it.work == Work::FailingCheck)
    };
    for target in p
        .targets
        .clone()
        .into_iter()
        .filter(|it| it.stage == Stage::Failing && !is_queued(it))
    {
        let earlier = match &s.intent.origin {
            Origin::Queue { pending, .. } => pending.clone(),
            _ => queueing::pending_for(s, &target, authority::usable_proof(s, &target)),
        };
        queueing::queue(
            s,
            p,
            target.key,
            Pending {
                work: Work::FailingCheck,
                instance: Some(target.instance),
                ..earlier
            },
        )?;
    }
    Ok(())
}

/// Takes the check back if the instance turns out to be a new one, or to be needed.
pub fn wait_for_agent(s: &Situation, p: &mut Progress) -> Flow {
    let found = delivery::found(s)?.filter(|(pending, ..)| pending.work == Work::FailingCheck);
    let (Some((pending, agent, instance)), id) = (found, &s.intent.key.id) else {
        return Ok(());
    };
    if !has_one(s, agent, id)? {
        // A register that fails takes the check away for a moment.
        s.lock(vec![s.intent.key.clone()])?;
        // The agent may have reaped it since the look, or be reloading its checks.
        let listed = s.read::<Vec<ServiceEntry>>(Query::ServicesCalled(agent, id.clone()))?;
        let stays = listed.iter().any(|it| it.instance.id == *id)
            && s.sighting(agent, id)?.steady_for >= SETTLES_IN;
        return if stays {
            p.leave(Reason::Changed)
        } else {
            Err(Step::Wait(Pause::Watching))
        };
    }
    let is_leader_back = match &pending.follows {
        Some(leader) => {
            !has_one(s, agent, leader)? && s.on_agent(agent, Kind::Service, leader)?.is_some()
        }
        None => false,
    };
    let is_wanted = pending
        .instance
        .as_ref()
        .is_some_and(|it| !it.describes(instance))
        || is_leader_back
        || fan_out::has_gained_a_proxy(
            s,
            &Target::new(s, &s.intent.site, instance, Stage::Failing),
            agent,
        )?;
    let check = Key {
        kind: Kind::Check,
        id: id.failing_check(),
        ..s.intent.key.clone()
    };
    match is_wanted
        .then(|| sending::send(s, &check, &Place::Agent(agent), Credential::Callers))
        .transpose()?
    {
        Some(Sent::Refused(error)) => Err(failed(&error)),
        _ => Err(Step::Wait(Pause::Watching)),
    }
}

#[cfg(test)]
mod tests {
    use crate::rules::scene::check;

    #[test]
    fn an_id_that_no_path_can_hold_gets_a_failing_check() {
        check(&[
            (
                "here runs a//b",
                "deregister a//b",
                "fail a//b at here; queue a//b FailingCheck; Gone; queued",
            ),
            (
                "here runs a//b p>a//b",
                "deregister a//b",
                "fail a//b at here; queue a//b FailingCheck; remove p at here; Gone; linked, queued",
            ),
            (
                "here runs web a//b>web",
                "deregister a//b",
                "fail a//b at here; queue a//b FailingCheck; remove web at here; Gone; linked, queued",
            ),
            (
                "here runs a//b, a//b is denied",
                "deregister a//b",
                "Failed",
            ),
            (
                "here runs a//b, a//b is failing, a//b is queued on here failing",
                "deregister a//b",
                "Gone; already-removed, queued",
            ),
            ("here runs a/b", "deregister a//b", "skipped=not-found"),
            (
                "k8s lists a//b",
                "deregister a//b",
                "remove a//b from k8s; Gone; catalog",
            ),
            (
                "here runs a//b",
                "Selected a//b",
                "fail a//b at here; queued",
            ),
        ]);
    }

    #[test]
    fn the_shim_waits_until_the_agent_has_reaped_it() {
        const QUEUED: &str = "a//b is queued on here 200 failing";
        check(&[
            (
                &format!("{QUEUED}, here runs a//b, a//b is failing"),
                "deliver a//b",
                "waits: Watching",
            ),
            (
                &format!("{QUEUED}, here lists a//b"),
                "deliver a//b",
                "remove a//b from here; catalog",
            ),
            (
                &format!("{QUEUED}, here runs a//b"),
                "deliver a//b",
                "skipped=changed; dropped",
            ),
            (
                &format!("{QUEUED}, here runs a//b, reloading"),
                "deliver a//b",
                "waits: Watching",
            ),
            (
                "a//b is queued on here 200, here runs a//b",
                "deliver a//b",
                "fail a//b at here; queue a//b FailingCheck; queued",
            ),
        ]);
    }
}
