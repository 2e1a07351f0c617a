//! Whether one removal may be sent, and with whose token.

use super::facts::{Credential, Place, Query, Removal};
use super::intent::{Agent, Origin};
use super::progress::{Answer, Progress, Stage, Target};
use super::report::{Action, Reason};
use super::situation::Situation;
use super::step::{Flow, Pause, Step, failed};
use super::{authority, links, owners, reaping};
use crate::consul::{Error, Verdict};
use crate::model::{Key, Kind};
use crate::store::Proof;

pub enum Sent {
    Accepted,
    /// It was not there, which proves no right to it.
    Unknown,
    Refused(Error),
    /// The shim did not send it, and the report says why.
    Withheld,
}

/// Sends with the caller's token, and rescues the call if that is dead.
pub fn send_for_caller(s: &Situation, p: &mut Progress, index: usize, place: Place) -> Flow<Sent> {
    let target = p.targets[index].clone();
    if !may_send(s, p, &target, &place)? {
        return Ok(Sent::Withheld);
    }
    // A token that Consul has just called dead is not tried again.
    let refusal = match s.facts.own_verdict() {
        Some(Verdict::DeadToken) => None,
        _ => match send(s, &target.key, &place, Credential::Callers)? {
            Sent::Refused(error)
                if s.intent.is_call() && error.verdict() == Some(Verdict::DeadToken) =>
            {
                Some(error)
            }
            sent => return Ok(sent),
        },
    };
    let refused = || {
        Sent::Refused(
            refusal
                .clone()
                .unwrap_or(Error::Unusable("the token is dead".to_owned())),
        )
    };
    if let Err(reason) = authority::may_rescue(s, &target) {
        p.skip(reason);
        return Ok(refused());
    }
    if !*s.read::<bool>(Query::TokenIsDead)? {
        return Ok(refused());
    }
    match send(s, &target.key, &place, Credential::Fallback)? {
        Sent::Refused(error) => {
            p.skip(Reason::FallbackTokenRefused);
            p.report.error = Some(error.to_string());
            Ok(refused())
        }
        sent => {
            p.did(Action::FallbackToken);
            Ok(sent)
        }
    }
}

/// The last questions, asked while nothing else can touch the instance.
pub fn may_send(s: &Situation, p: &mut Progress, target: &Target, place: &Place) -> Flow<bool> {
    if target.instance.is_consuls_own(target.key.kind) {
        p.skip(Reason::Reserved);
        return Ok(false);
    }
    // The shim may have found that out only since the repair began.
    if s.standing.several_agents && *place == Place::Agent(Agent::Upstream) && s.intent.is_call() {
        p.skip(Reason::SeveralAgents);
        return Ok(false);
    }
    s.lock(keys_of(target))?;
    let follows = target
        .follows
        .as_ref()
        .filter(|_| !target.has_left())
        .map(|it| &it.id);
    // An ID that has since been registered on this node is no longer sought on another.
    let has_gained_tie =
        target.follows.is_none() && !target.has_left() && s.is_registered_again(&s.intent.key);
    let is_superseded = has_gained_tie
        || s.is_registered_again(&target.key)
        || s.is_linked_again(&target.key, follows);
    match &s.intent.origin {
        // A register cancels what it should by itself, so the next attempt sees what is left.
        Origin::Queue { pending, .. }
            if is_superseded
                || s.is_linked_again(&target.key, pending.follows.as_ref())
                || s.tables.pending.get(&s.intent.key) != Some(pending) =>
        {
            return Err(Step::Wait(Pause::Watching));
        }
        Origin::Orphan { link, .. }
            if target.stage == Stage::OnAgent && !links::is_watched(s, link) =>
        {
            return Ok(false);
        }
        _ if is_superseded => {
            p.skip(Reason::Changed);
            return Ok(false);
        }
        _ => {}
    }
    let lease =
        owners::lease_of_another(s, &target.key).filter(|_| matches!(place, Place::Catalog(_)));
    if let Some(remaining) = lease {
        p.skip(Reason::OwnerProtected);
        if target.follows.is_none() && !target.has_left() {
            p.answer = Answer::Protected(remaining);
        }
    }
    Ok(lease.is_none())
}

/// The instance, and until it has left, the one that it follows and what they have in common.
pub fn keys_of(target: &Target) -> Vec<Key> {
    if target.has_left() {
        return vec![target.key.clone()];
    }
    let family = (target.key.kind == Kind::Service).then(|| target.instance.family_id());
    let related = family
        .into_iter()
        .chain(target.follows.as_ref().map(|it| &it.id));
    related
        .map(|id| target.key.neighbour(id))
        .chain([target.key.clone()])
        .collect()
}

pub fn send(s: &Situation, key: &Key, place: &Place, credential: Credential) -> Flow<Sent> {
    let removal = Removal {
        key: key.clone(),
        place: place.clone(),
        credential,
        if_unchanged: reaping::entry_as_seen(s),
    };
    match s.facts.sent.get(&removal) {
        None => Err(Step::Send(removal)),
        Some(Ok(())) => Ok(Sent::Accepted),
        Some(Err(Error::Changed)) => Ok(Sent::Unknown),
        Some(Err(error)) if error.verdict() == Some(Verdict::Unknown) => Ok(Sent::Unknown),
        Some(Err(error)) if error.is_transient() || error.may_have_arrived() => Err(failed(error)),
        Some(Err(error)) => Ok(Sent::Refused(error.clone())),
    }
}

/// An operator can mend the shim's own token, so its refusal is waited out. A caller's is final.
pub fn uses_own_token(s: &Situation) -> bool {
    !s.intent.is_call()
        && !matches!(&s.intent.origin, Origin::Queue { pending, .. } if pending.proof == Proof::CallersToken)
}

pub fn withhold(p: &mut Progress, reason: Reason) -> Sent {
    p.skip(reason);
    Sent::Withheld
}

#[cfg(test)]
mod tests {
    use crate::rules::scene::check;

    #[test]
    fn a_dead_token_is_rescued_only_for_what_it_registered() {
        check(&[
            (
                "here runs web, the token is dead, caller registered web on here",
                "deregister web",
                "remove web at here with the fallback token; Gone; fallback-token",
            ),
            (
                "here runs web, the token is dead, another registered web on here",
                "deregister web",
                "skipped=fallback-trust",
            ),
            (
                "here runs web, the token is dead, caller registered web on here, the leader knows the token",
                "deregister web",
                "",
            ),
            (
                "here runs web, the token is dead, caller registered web=other on here",
                "deregister web",
                "skipped=fallback-trust",
            ),
        ]);
    }
}
