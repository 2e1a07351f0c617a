//! A queued removal. Each attempt reads Consul afresh, and needs a leader.

use std::time::Duration;

use super::facts::Query;
use super::health::{self, Health};
use super::history::RETENTION;
use super::intent::{Agent, Origin};
use super::links::{self, is_link};
use super::progress::{Progress, Stage, Target};
use super::report::Reason;
use super::situation::Situation;
use super::step::{Flow, Pause, Step, commit, failed, stuck};
use super::{absence, authority, fan_out, history, queueing, sending};
use crate::consul::{Error, Identity};
use crate::model::{Instance, Kind, NodeKey};
use crate::store::{Durability, Pending, Proof, Work};

/// The removal, and the agent that it is for, if that is alive.
fn queued<'a>(s: &Situation<'a>) -> Option<(&'a Pending, Agent)> {
    let Origin::Queue { pending, .. } = &s.intent.origin else {
        return None;
    };
    Some((pending, s.intent.site.agent?))
}

/// The same, with the instance that the agent has under that ID.
pub fn found<'a>(s: &Situation<'a>) -> Flow<Option<(&'a Pending, Agent, &'a Instance)>> {
    let Some((pending, agent)) = queued(s) else {
        return Ok(None);
    };
    Ok(s.on_agent(agent, s.intent.key.kind, &s.intent.key.id)?
        .map(|instance| (pending, agent, instance)))
}

pub fn expired(s: &Situation, p: &mut Progress) -> Flow {
    let Origin::Queue { pending, .. } = &s.intent.origin else {
        return Ok(());
    };
    let lost_its_token = pending.proof == Proof::CallersToken && !s.intent.caller.token_is_at_hand;
    if lost_its_token || s.age(pending.recorded_at) > RETENTION {
        p.leave(Reason::Expired)
    } else {
        Ok(())
    }
}

/// Only a catalog entry can be cleared without the agent.
pub fn node_is_dead(s: &Situation, p: &mut Progress) -> Flow {
    match (&s.intent.origin, s.intent.site.agent) {
        (
            Origin::Queue {
                pending:
                    Pending {
                        work: Work::CatalogEntry,
                        instance: Some(instance),
                        ..
                    },
                ..
            },
            None,
        ) => p.remove(Target::new(s, &s.intent.site, instance, Stage::LeftAgent)),
        (_, None) => Err(Step::Wait(Pause::ForAgent)),
        (_, Some(_)) => Ok(()),
    }
}

pub fn right_agent(s: &Situation, _: &mut Progress) -> Flow {
    let Some((pending, agent)) = queued(s) else {
        return Ok(());
    };
    if s.standing.several_agents && s.intent.key.home == NodeKey::ThisAgent {
        return Err(stuck("the upstream is several agents"));
    }
    // Any reply shows whether the agent has restarted since it last said who it is.
    found(s).or_else(|step| {
        if matches!(step, Step::Read(..)) {
            Err(step)
        } else {
            Ok(None)
        }
    })?;
    match s.try_read::<Identity>(Query::Identity(agent))? {
        Ok(identity) if s.intent.site.node.as_ref() == Some(&identity.value.node) => Ok(()),
        Ok(identity) => Err(stuck(format!(
            "the agent at that address is {:?}",
            identity.value.node.as_str()
        ))),
        // The caller addressed this very agent moments ago.
        Err(error) if error.is_denial() && pending.proof == Proof::CallersToken => Ok(()),
        // The upstream's address is the operator's word for which agent this is.
        Err(Error::Blocked(_)) if agent == Agent::Upstream => Ok(()),
        Err(error) => Err(failed(error)),
    }
}

/// Until the shim knows what its token may see, it cannot tell whether a proxy is the last.
pub fn token_is_examined(s: &Situation, _: &mut Progress) -> Flow {
    match s.standing.is_token_unexamined && sending::uses_own_token(s) {
        true => Err(Step::Wait(Pause::Watching)),
        false => Ok(()),
    }
}

/// A link goes only after the instance that the caller named, and stays if that stays.
pub fn after_its_leader(s: &Situation, p: &mut Progress) -> Flow {
    let Some((
        Pending {
            follows: Some(leader),
            ..
        },
        agent,
        _,
    )) = found(s)?
    else {
        return Ok(());
    };
    let key = s.intent.key.neighbour(leader);
    match s.tables.pending.get(&key).map(|it| it.work) {
        Some(Work::CatalogEntry) => Ok(()),
        Some(Work::Confirm) if s.on_agent(agent, Kind::Service, leader)?.is_none() => Ok(()),
        Some(_) => Err(Step::Wait(Pause::Watching)),
        None if absence::has_gone(s, agent, &key)? => Ok(()),
        None => p.leave(Reason::Changed),
    }
}

pub fn one_404_proves_nothing(s: &Situation, _: &mut Progress) -> Flow {
    let Some((pending, agent)) = queued(s) else {
        return Ok(());
    };
    if pending.work == Work::CatalogEntry || found(s)?.is_some() {
        return Ok(());
    }
    // What the watcher was missing well before the call is no reload's doing, and a later instance would be a new one.
    let is_watched = pending.work == Work::Confirm
        && s.intent.key.is_watched()
        && s.standing.history_is_complete;
    let is_leftover = is_watched
        && s.tables
            .ledger
            .get(&s.intent.key)
            .is_none_or(|it| !it.at_agent);
    let age = if is_leftover {
        Duration::MAX
    } else {
        s.age(s.intent.since)
    };
    absence::wait_until_settled(s, agent, &s.intent.key.id, age, absence::SETTLES_IN)
}

/// The agent lacks it, and its links and its catalog entry may remain.
pub fn is_absent(s: &Situation, p: &mut Progress) -> Flow {
    let (Some((pending, _)), None) = (queued(s), found(s)?) else {
        return Ok(());
    };
    let (key, site) = (&s.intent.key, &s.intent.site);
    let instance = match (&pending.instance, &site.node) {
        (None, Some(node)) => s.entry(node, key.kind, &key.id)?,
        (instance, _) => instance.clone(),
    };
    // It may never have been here, and then the caller's retry has to find it elsewhere.
    let Some(instance) = instance else {
        return p.remove_nothing();
    };
    if pending.work == Work::InstanceAndLinks && !is_new_machine(s)? {
        queue_links(s, p, pending, &instance)?;
    }
    p.repeats = s
        .tables
        .history
        .get(key)
        .filter(|it| history::is_recent_removal(s, key, it))
        .map(|it| it.since);
    p.remove(Target::new(s, site, &instance, Stage::LeftAgent))
}

pub fn is_another_instance(s: &Situation, p: &mut Progress) -> Flow {
    let Some((pending, _, instance)) = found(s)? else {
        return Ok(());
    };
    // The catalog may have been behind the agent. A register since then would have cancelled the removal.
    let registered = s
        .tables
        .ledger
        .get(&s.intent.key)
        .map(|it| &it.instance)
        .filter(|it| it.describes(instance));
    let has_changed = pending.instance.as_ref().is_some_and(|it| {
        !it.describes(instance) && registered.is_none_or(|now| now.name != it.name)
    });
    // Once the agent has accepted the removal, an instance with that ID is a new one.
    if has_changed || pending.work == Work::CatalogEntry || is_new_machine(s)? {
        p.leave(Reason::Changed)
    } else {
        Ok(())
    }
}

/// A destination that follows one proxy stays for any other.
pub fn is_still_needed(s: &Situation, p: &mut Progress) -> Flow {
    let Some((
        Pending {
            follows: Some(_), ..
        },
        agent,
        destination,
    )) = found(s)?
    else {
        return Ok(());
    };
    if destination.destination.is_some() {
        return Ok(());
    }
    let family = fan_out::family(s, &s.intent.site, destination, true)?;
    for proxy in family
        .certain
        .values()
        .chain(family.doubtful.values())
        .filter(|it| is_link(it, destination))
    {
        let key = s.intent.key.neighbour(&proxy.id);
        let is_listed = family.certain.contains_key(&proxy.id);
        match s.tables.pending.get(&key) {
            Some(queued) if queued.follows.is_none() && is_listed => {
                return Err(Step::Wait(Pause::Watching));
            }
            Some(queued) if queued.follows.is_none() && queued.work == Work::Confirm => {}
            _ if is_listed || !absence::has_gone(s, agent, &key)? => {
                return p.leave(Reason::Changed);
            }
            _ => {}
        }
    }
    Ok(())
}

/// A passing check does not cancel a removal that got 200: another process may have taken the port.
pub fn caller_will_not_ask_again(s: &Situation, p: &mut Progress) -> Flow {
    let (Some((pending, _, instance)), Origin::Queue { saw_return, .. }) =
        (found(s)?, &s.intent.origin)
    else {
        return Ok(());
    };
    let is_spared_destination =
        s.policy.spare_healthy && pending.follows.is_some() && instance.destination.is_none();
    if pending.acknowledged && *saw_return && !pending.node_was_chosen && !is_spared_destination {
        deliver(s, p)
    } else {
        Ok(())
    }
}

pub fn health_spares_it(s: &Situation, p: &mut Progress) -> Flow {
    let Some((_, agent, instance)) = found(s)?.filter(|_| s.intent.key.kind == Kind::Service)
    else {
        return Ok(());
    };
    match health::judge(s, agent, instance, health::Checks::Restarted)? {
        Health::Removable => Ok(()),
        Health::Undecided => Err(Step::Wait(Pause::Watching)),
        Health::Healthy => p.leave(Reason::Healthy),
    }
}

pub fn deliver(s: &Situation, p: &mut Progress) -> Flow {
    let Some((pending, agent, instance)) = found(s)? else {
        return Ok(());
    };
    let (key, site) = (&s.intent.key, &s.intent.site);
    let takes_links = matches!(pending.work, Work::InstanceAndLinks | Work::Confirm)
        && pending.follows.is_none()
        && key.kind == Kind::Service;
    if let Some(node) = &site.node {
        if takes_links {
            let family = instance.family_id();
            s.read_together(
                Query::Entries(node.clone(), family.clone()),
                [Query::Proxies(agent, family.clone())],
            )?;
        } else {
            // Only a leader can answer this or the above, and without one nothing is removed.
            s.entry(node, key.kind, &key.id)?;
        }
    }
    if takes_links {
        queue_links(s, p, pending, instance)?;
    }
    p.remove(Target::new(s, site, instance, Stage::OnAgent))
}

/// The agent's node ID changes when its data directory is wiped.
fn is_new_machine(s: &Situation) -> Flow<bool> {
    let Some((pending, agent)) = queued(s).filter(|(it, _)| !it.node_id.is_empty()) else {
        return Ok(false);
    };
    Ok(s.try_read::<Identity>(Query::Identity(agent))?
        .is_ok_and(|it| it.value.node_id != pending.node_id))
}

/// Each link is queued by itself, and so has its own wait for its checks.
fn queue_links(s: &Situation, p: &mut Progress, pending: &Pending, instance: &Instance) -> Flow {
    let site = &s.intent.site;
    let family = fan_out::family(s, site, instance, true)?;
    let is_as_binding =
        |it: &Pending| it.acknowledged || !pending.acknowledged || it.work == Work::CatalogEntry;
    for link in fan_out::followers(s, p, site, instance, &family)? {
        let key = s.intent.key.neighbour(&link.id);
        let proof = authority::proof_for(s, site, &link, Some(instance));
        match proof.or(s
            .intent
            .caller
            .token_is_at_hand
            .then_some(Proof::CallersToken))
        {
            _ if s.tables.pending.get(&key).is_some_and(is_as_binding)
                && !p.queued.contains_key(&key) => {}
            _ if links::is_registered_since(s, &key, pending.recorded_at) => {
                p.skip(Reason::Changed)
            }
            None => p.skip(Reason::NoProof),
            Some(proof) => {
                let (work, follows) = (Work::Instance, Some(instance.id.clone()));
                let follower = Pending {
                    instance: Some(link),
                    work,
                    follows,
                    proof,
                    ..pending.clone()
                };
                queueing::queue(s, p, key, follower)?;
            }
        }
    }
    commit(
        authority::end_unproven_links(s, site, instance),
        Durability::Kill,
    )
}

#[cfg(test)]
mod tests {
    use crate::rules::scene::check;

    #[test]
    fn health_spares_an_instance_unless_its_caller_got_200() {
        check(&[
            (
                "web is queued on live 200, live runs web, web is passing",
                "deliver web on live",
                "remove web at live",
            ),
            (
                "web is queued on live, live runs web, web is passing",
                "deliver web on live",
                "skipped=healthy",
            ),
            (
                "web is queued on live, live runs web, web is critical",
                "deliver web on live",
                "remove web at live",
            ),
            (
                "web is queued on live 200 chosen, live runs web, web is passing",
                "deliver web on live",
                "skipped=healthy; dropped",
            ),
            (
                "web is queued on live 200, live runs web, web is passing, the shim was down",
                "deliver web on live",
                "skipped=healthy; dropped",
            ),
            (
                "web is queued on live, live runs web, web is passing, checks are unloaded",
                "deliver web on live",
                "waits: Watching",
            ),
        ]);
    }

    #[test]
    fn it_goes_only_to_the_same_instance_on_the_same_agent() {
        check(&[
            (
                "web is queued on dead",
                "deliver web on dead",
                "waits: ForAgent",
            ),
            (
                "web is queued on dead entry, dead lists web",
                "deliver web on dead",
                "remove web from dead; catalog",
            ),
            (
                "web is queued on dead 200 long-ago",
                "deliver web on dead",
                "skipped=expired; dropped",
            ),
            (
                "web is queued on here 200, here runs web=other",
                "deliver web",
                "skipped=changed; dropped",
            ),
            (
                "web is queued on here wiped, here runs web",
                "deliver web",
                "skipped=changed",
            ),
            (
                "web is queued on here entry, here runs web",
                "deliver web",
                "skipped=changed",
            ),
            (
                "web is queued on live, live runs web, another agent answers",
                "deliver web on live",
                "waits: Stuck",
            ),
            (
                "web is queued on here, reloading",
                "deliver web",
                "waits: Watching",
            ),
            (
                "web is queued on here, here runs web, the token is unexamined",
                "deliver web",
                "waits: Watching",
            ),
            (
                "web is queued on here 200 confirm, here runs web=other",
                "deliver web",
                "skipped=changed",
            ),
            (
                "web is queued on here, here lists web",
                "deliver web",
                "remove web from here; catalog",
            ),
        ]);
    }

    #[test]
    fn the_watch_for_a_reload_is_as_short_and_as_careful_as_it_can_be() {
        check(&[
            ("web is queued on here 200 confirm now", "deliver web", ""),
            (
                "web is queued on here 200 confirm now, reloading",
                "deliver web",
                "waits: Watching",
            ),
            (
                "web is queued on live 200 confirm now",
                "deliver web on live",
                "waits: Watching",
            ),
            (
                "web is queued on here 200 confirm, here runs web, web is passing",
                "deliver web",
                "remove web at here",
            ),
            (
                "web is queued on live 200 confirm chosen, live runs web, web is passing",
                "deliver web on live",
                "skipped=healthy; dropped",
            ),
        ]);
    }

    #[test]
    fn a_link_goes_only_after_what_it_follows() {
        check(&[
            (
                "web is queued on here, here runs web p>web, caller registered p>web on here",
                "deliver web",
                "queue p Instance; remove web at here; queued",
            ),
            (
                "web is queued on here, here runs web p>web",
                "deliver web",
                "remove web at here; skipped=no-proof",
            ),
            (
                "web is queued on here, p>web is queued on here after web, here runs web p>web",
                "deliver p",
                "waits: Watching",
            ),
            (
                "p>web is queued on here after web, here runs web p>web",
                "deliver p",
                "skipped=changed",
            ),
            (
                "p>web is queued on here after web, here runs p>web, reloading",
                "deliver p",
                "waits: Watching",
            ),
            (
                "p>web is queued on here after web, here runs p>web",
                "deliver p",
                "remove p at here",
            ),
            (
                "web is queued on here after a, here runs web b>web",
                "deliver web",
                "skipped=changed",
            ),
            // A proxy that would only go with its destination is no reason for that to go.
            (
                "a>web is queued on here 200, b>web is queued on here confirm after web, here runs web a>web b>web, acls are off",
                "deliver a",
                "remove a at here",
            ),
            (
                "web is queued on here 200 after a, b>web is queued on here confirm after web, here runs web b>web",
                "deliver web",
                "skipped=changed; dropped",
            ),
            // The link's own caller got an error, and this one got 200.
            (
                "p>web is queued on here 200, web is queued on here, here runs web p>web, acls are off",
                "deliver p",
                "queue web InstanceAndLinks; remove p at here; queued",
            ),
        ]);
    }
}
