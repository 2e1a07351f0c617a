//! A suspect whose time is up. Whatever made it one is read afresh, just before it goes.

use super::absence::{self, LONGEST_RELOAD, SETTLES_IN};
use super::facts::Query;
use super::intent::{Agent, NodeRoute, Origin};
use super::policy::FanOut;
use super::progress::{Evidence, Progress, Stage, Target};
use super::report::Reason;
use super::situation::Situation;
use super::step::{Flow, Pause, Step, commit, stuck};
use super::zombies::{self, Sign};
use super::{fan_out, links};
use crate::consul::{Check, Member, NODE_MAINTENANCE, Node, NodeState, ServiceEntry};
use crate::model::{Id, Instance, Kind, Probe};
use crate::store::{Durability, State};

fn zombie<'a>(s: &Situation<'a>) -> Option<(&'a ServiceEntry, &'a Sign)> {
    let Origin::Zombie { row, sign } = &s.intent.origin else {
        return None;
    };
    Some((row, sign))
}

/// The catalog entry that is to go by check-and-set, if the intent is about nothing else.
pub fn entry_as_seen(s: &Situation) -> Option<(Instance, u64)> {
    let (row, _) =
        zombie(s).filter(|(_, sign)| matches!(sign, Sign::NotOnAgent | Sign::DeadNode))?;
    Some((row.instance.clone(), row.modify_index))
}

pub fn sees_everything(s: &Situation, _: &mut Progress) -> Flow {
    match s.standing.sees_all && s.intent.site.node.is_some() && !s.standing.several_agents {
        true => Ok(()),
        false => Err(stuck("the shim cannot see everything on its node")),
    }
}

pub fn is_registered_again(s: &Situation, p: &mut Progress) -> Flow {
    if links::is_registered_since(s, &s.intent.key, s.intent.since) {
        p.leave(Reason::Changed)
    } else {
        Ok(())
    }
}

/// The catalog and gossip must agree, and the entry then goes by check-and-set.
pub fn node_is_dead(s: &Situation, p: &mut Progress) -> Flow {
    let (Some((row, Sign::DeadNode)), Some(node)) = (zombie(s), &s.intent.site.node) else {
        return Ok(());
    };
    let member = s.read::<Option<Member>>(Query::Member(node.clone()))?;
    if listed_row(s, &row.instance)?.is_none() {
        // Another shim was quicker.
        return p.remove_nothing();
    }
    let serf = s.read::<Vec<Check>>(Query::CheckEntry(node.clone(), Id::serf_health()))?;
    if NodeState::of(serf, None) != NodeState::Dead || member.as_ref().is_some_and(Member::is_alive)
    {
        return p.leave(Reason::Changed);
    }
    p.remove(Target::new(
        s,
        &s.intent.site,
        &row.instance,
        Stage::InCatalog,
    ))
}

/// The agent would clear this entry itself, but cannot if the token that registered it is dead.
pub fn agent_lacks_it(s: &Situation, p: &mut Progress) -> Flow {
    let Some((row, Sign::NotOnAgent)) = zombie(s) else {
        return Ok(());
    };
    let id = &row.instance.id;
    if s.sighting(Agent::Upstream, id)?.missing_for.is_none()
        || listed_row(s, &row.instance)?.is_none()
    {
        return p.remove_nothing();
    }
    absence::wait_until_settled(s, Agent::Upstream, id, s.age(s.intent.since), SETTLES_IN)?;
    if *s.read::<bool>(Query::IsOnAnotherAgent(id.clone()))? {
        return p.leave(Reason::SeveralAgents);
    }
    s.lock(vec![
        s.intent.key.clone(),
        s.intent.key.neighbour(row.instance.family_id()),
    ])?;
    if s.on_agent(Agent::Upstream, Kind::Service, id)?.is_some() {
        return p.remove_nothing();
    }
    p.remove(Target::new(
        s,
        &NodeRoute {
            agent: None,
            ..s.intent.site.clone()
        },
        &row.instance,
        Stage::InCatalog,
    ))
}

/// An earlier attempt has removed it, and may have left its entry or its proxies.
pub fn has_left_agent(s: &Situation, p: &mut Progress) -> Flow {
    let Some((row, _)) = zombie(s) else {
        return Ok(());
    };
    if s.on_agent(Agent::Upstream, Kind::Service, &row.instance.id)?
        .is_some()
    {
        return Ok(());
    }
    let state = s.tables.history.get(&s.intent.key).map(|it| it.state);
    if !matches!(
        state,
        Some(State::MaybeRemoved | State::Removed { links_done: false })
    ) {
        return p.remove_nothing();
    }
    absence::has_gone(s, Agent::Upstream, &s.intent.key)?;
    p.remove(Target::new(
        s,
        &s.intent.site,
        &row.instance,
        Stage::LeftAgent,
    ))
}

/// A reload unloads an agent's checks, its maintenance checks among them.
pub fn agent_is_not_reloading(s: &Situation, _: &mut Progress) -> Flow {
    let is_steady = s.sighting(Agent::Upstream, &s.intent.key.id)?.steady_for >= SETTLES_IN;
    if is_steady || s.age(s.intent.since) >= LONGEST_RELOAD {
        Ok(())
    } else {
        Err(Step::Wait(Pause::Watching))
    }
}

pub fn is_still_a_zombie(s: &Situation, p: &mut Progress) -> Flow {
    let Some((row, sign)) = zombie(s) else {
        return Ok(());
    };
    if still_holds(s, row, sign)? {
        Ok(())
    } else {
        p.leave(Reason::Changed)
    }
}

/// A destination that listens must outlive its proxy, so the watcher is told to forget their link.
pub fn reap(s: &Situation, p: &mut Progress) -> Flow {
    let Some((row, _)) = zombie(s) else {
        return Ok(());
    };
    if row.instance.destination.is_some() {
        commit(links::end(s.tables, &s.intent.key), Durability::Kill)?;
    }
    p.remove(Target::new(
        s,
        &s.intent.site,
        &row.instance,
        Stage::OnAgent,
    ))
}

/// The engine forgets a probe after any wait, so the latest is always from just before the removal.
pub fn port_is_still_closed(s: &Situation, p: &mut Progress) -> Flow {
    let (Some((_, Sign::NotListening(endpoint))), Some(subject)) = (zombie(s), p.targets.first())
    else {
        return Ok(());
    };
    let is_unsent = subject.stage == Stage::OnAgent && s.facts.sent.is_empty();
    if is_unsent && *s.read::<Probe>(Query::Probe(endpoint.clone()))? != Probe::Refused {
        p.targets[0].stage = Stage::Stays;
        p.skip(Reason::Changed);
    }
    Ok(())
}

/// A reaped destination takes its proxies, as far as its own registrant could have.
pub fn take_proxies(s: &Situation, p: &mut Progress) -> Flow {
    let has_proxies = |it: &&Target| it.instance.destination.is_none();
    let Some(subject) = p
        .removed_subject()
        .filter(has_proxies)
        .filter(|_| !p.has_listed_agent)
        .cloned()
    else {
        return Ok(());
    };
    let (site, sidecar) = (&subject.site, subject.key.id.nested_sidecar());
    let family = fan_out::family(s, site, &subject.instance, false)?;
    let token_of = |id: &Id| {
        s.tables
            .ledger
            .get(&subject.key.neighbour(id))
            .and_then(|it| it.token)
    };
    let follower = |proxy, stage| Target {
        follows: Some(subject.instance.clone()),
        ..Target::new(s, site, proxy, stage)
    };
    for proxy in family
        .certain
        .values()
        .filter(|it| links::is_link(it, &subject.instance))
    {
        let has_same_owner =
            token_of(&proxy.id).is_some_and(|it| Some(it) == token_of(&subject.key.id));
        match s.standing.acls_are_off || has_same_owner {
            _ if s.policy.fan_out == FanOut::Off
                || s.policy.reaping.except.is_match(&proxy.name) => {}
            _ if links::is_registered_since(
                s,
                &subject.key.neighbour(&proxy.id),
                s.intent.since,
            ) =>
            {
                p.skip(Reason::Changed)
            }
            true => p.targets.push(follower(proxy, Stage::OnAgent)),
            false => p.skip(Reason::NoProof),
        }
    }
    // The agent has taken a nested sidecar along, and may have left its entry.
    p.targets.extend(
        family
            .doubtful
            .get(&sidecar)
            .map(|it| follower(it, Stage::LeftAgent).because(Evidence::Vanished)),
    );
    p.has_listed_agent = true;
    Ok(())
}

/// The last look at an instance that is `not-listening` or `replaced`, for the reaper and for `sweep`.
pub fn still_holds(s: &Situation, planned: &ServiceEntry, sign: &Sign) -> Flow<bool> {
    let newer = if let Sign::Replaced(newer) = sign {
        Some(newer)
    } else {
        None
    };
    let rows = || [planned].into_iter().chain(newer);
    let ids = || rows().flat_map(|it| [&it.instance.id, it.instance.family_id()]);
    let mut checks = node_maintenance(s)?;
    for id in ids() {
        checks.extend(checks_of(s, id)?);
    }
    s.lock(ids().map(|id| s.intent.key.neighbour(id)).collect())?;
    let probe = match sign {
        Sign::NotListening(endpoint) => Some(*s.read::<Probe>(Query::Probe(endpoint.clone()))?),
        _ => None,
    };
    for row in rows() {
        let now = match s.intent.site.agent {
            Some(agent) => s
                .read::<Option<ServiceEntry>>(Query::Service(agent, row.instance.id.clone()))?
                .as_ref(),
            None => listed_row(s, &row.instance)?,
        };
        let is_leaving = s
            .tables
            .pending
            .get(&s.intent.key.neighbour(&row.instance.id))
            .is_some();
        if is_leaving || now.is_none_or(|it| (&it.instance, &it.tags) != (&row.instance, &row.tags))
        {
            return Ok(false);
        }
    }
    Ok(match &zombies::seen(rows(), &checks)[..] {
        [older, newer] => older.gives_way_to(newer),
        [only] => probe == Some(Probe::Refused) && only.is_worth_probing(),
        _ => false,
    })
}

/// A reload unloads an agent's checks, so the catalog speaks for those that the agent lacks.
fn checks_of(s: &Situation, id: &Id) -> Flow<Vec<Check>> {
    let site = &s.intent.site;
    let in_catalog = site
        .node
        .clone()
        .map(|node| s.read::<Vec<Check>>(Query::EntryChecks(node, id.clone())));
    let in_catalog = in_catalog.transpose()?.into_iter().flatten();
    let on_agent = site
        .agent
        .map(|agent| s.read::<Vec<Check>>(Query::ServiceChecks(agent, id.clone())));
    let on_agent = on_agent.transpose()?.map_or(&[][..], Vec::as_slice);
    Ok(in_catalog
        .filter(|it| on_agent.iter().all(|own| own.id != it.id))
        .chain(on_agent)
        .cloned()
        .collect())
}

fn node_maintenance(s: &Situation) -> Flow<Vec<Check>> {
    let Some((agent, id)) = s.intent.site.agent.zip(Id::new(NODE_MAINTENANCE)) else {
        return Ok(Vec::new());
    };
    let found = s.on_agent(agent, Kind::Check, &id)?;
    Ok(Vec::from_iter(found.map(|_| Check {
        id: NODE_MAINTENANCE.to_owned(),
        ..Check::default()
    })))
}

fn listed_row<'a>(s: &Situation<'a>, instance: &Instance) -> Flow<Option<&'a ServiceEntry>> {
    let Some(node) = s.intent.site.node.clone() else {
        return Ok(None);
    };
    Ok(
        s.read::<Vec<Node>>(Query::Entries(node, instance.family_id().clone()))?
            .iter()
            .find_map(|it| it.row(&instance.id)),
    )
}

#[cfg(test)]
mod tests {
    use crate::rules::scene::check;

    #[test]
    fn an_instance_that_does_not_listen_goes_with_its_proxies() {
        const OWN: &str = "here runs web p>web, caller registered web on here";
        check(&[
            ("here runs web", "not-listening web", "remove web at here"),
            (
                "here runs web p>web, acls are off",
                "not-listening web",
                "remove web at here; remove p at here; linked",
            ),
            (
                &format!("{OWN}, caller registered p>web on here"),
                "not-listening web",
                "remove web at here; remove p at here; linked",
            ),
            (
                &format!("{OWN}, another registered p>web on here"),
                "not-listening web",
                "remove web at here; skipped=no-proof",
            ),
            (
                "here runs web p>web, acls are off",
                "not-listening p>web",
                "remove p at here",
            ),
            (
                "here runs p>web, here saw web maybe-removed, acls are off",
                "not-listening web",
                "remove p at here; linked",
            ),
            (
                "here runs p>web, here saw web vanish, acls are off",
                "not-listening web",
                "",
            ),
        ]);
    }

    #[test]
    fn any_sign_of_life_at_the_last_look_spares_it() {
        check(&[
            (
                "here runs web, the port accepts",
                "not-listening web",
                "skipped=changed",
            ),
            (
                "here runs web, the port is silent",
                "not-listening web",
                "skipped=changed",
            ),
            (
                "here runs web, web is passing",
                "not-listening web",
                "skipped=changed",
            ),
            (
                "here runs web, web is passing, checks are unloaded",
                "not-listening web",
                "skipped=changed",
            ),
            (
                "here runs web _node_maintenance",
                "not-listening web",
                "skipped=changed",
            ),
            (
                "here runs web=other",
                "not-listening web",
                "skipped=changed",
            ),
            (
                "here runs web, caller registered web on here now",
                "not-listening web",
                "skipped=changed",
            ),
            (
                "here runs web, web is registered meanwhile",
                "not-listening web",
                "skipped=changed",
            ),
            (
                "here runs web, reloading",
                "not-listening web",
                "waits: Watching",
            ),
            (
                "here runs web, the leader is lost",
                "not-listening web",
                "waits: Failed",
            ),
            (
                "here runs web, several agents",
                "not-listening web",
                "waits: Stuck",
            ),
        ]);
    }

    #[test]
    fn a_replaced_instance_goes_only_while_the_newer_one_stands_in() {
        check(&[
            (
                "here runs old=web new=web",
                "replaced old=web",
                "remove old at here",
            ),
            ("here runs old=web", "replaced old=web", "skipped=changed"),
            (
                "here runs old=web new=web, new is critical",
                "replaced old=web",
                "skipped=changed",
            ),
            (
                "here runs old=web new=web, new=web is queued on here",
                "replaced old=web",
                "skipped=changed",
            ),
        ]);
    }

    #[test]
    fn an_entry_goes_only_while_its_agent_lacks_it_or_is_dead() {
        check(&[
            (
                "here lists web",
                "not-on-agent web",
                "remove web from here; catalog",
            ),
            ("here runs web", "not-on-agent web", ""),
            (
                "here lists web, reloading",
                "not-on-agent web",
                "waits: Watching",
            ),
            (
                "here lists web, another agent answers",
                "not-on-agent web",
                "skipped=several-agents",
            ),
            (
                "dead lists web",
                "dead-node web on dead",
                "remove web from dead; catalog",
            ),
            ("dead lists other", "dead-node web on dead", ""),
            ("live lists web", "dead-node web on live", "skipped=changed"),
            ("k8s lists web", "dead-node web on k8s", "skipped=changed"),
        ]);
    }
}
