//! `PUT /v1/agent/service/deregister/<id>`, as far as the agent's own answer.

use super::dead_member::remove_from_dead;
use super::facts::Query;
use super::intent::Agent;
use super::own_call::{self, last_seen};
use super::progress::{Evidence, Look, Progress, Stage, Target};
use super::report::Reason;
use super::situation::{Known, Situation};
use super::step::{Flow, Step, commit, failed};
use super::{authority, fan_out, links, queueing};
use crate::consul::{Member, ServiceEntry, Verdict};
use crate::model::{Id, NodeKey};
use crate::store::{Durability, State};

/// Behind a load balancer, the next call may reach another agent than the last.
pub fn several_agents(s: &Situation, p: &mut Progress) -> Flow {
    if !s.standing.several_agents || s.intent.key.home != NodeKey::ThisAgent {
        return Ok(());
    }
    if s.facts.own_call.is_none() {
        return Err(Step::Forward(Vec::new()));
    }
    p.leave(Reason::SeveralAgents)
}

/// Looks first, because Consul's answer does not always say whether it knew the ID, and never what it was.
pub fn forward(s: &Situation, p: &mut Progress) -> Flow {
    let (key, site) = (&s.intent.key, &s.intent.site);
    let (Some(agent), None) = (site.agent, &s.facts.own_call) else {
        return Ok(());
    };
    if p.look.is_none() {
        s.lock(vec![key.clone()])?;
        let look = look(s, agent, &key.id)?;
        if let Look::Found { instance, .. } = &look {
            s.lock(vec![key.neighbour(instance.family_id())])?;
        }
        let mut changes = own_call::note(s, p, site, look);
        changes.extend(
            last_seen(s, p)
                .iter()
                .flat_map(|it| authority::end_unproven_links(s, site, it)),
        );
        commit(changes, Durability::Kill)?;
    }
    // On a busy agent, listing the proxies costs as much as the deregister.
    let proxies = match &p.look {
        Some(Look::Found { instance, .. }) if !fan_out::history_will_do(s, key, instance) => {
            links::proxies_query(s, agent, instance)
        }
        _ => None,
    };
    Err(Step::Forward(proxies.into_iter().collect()))
}

fn look(s: &Situation, agent: Agent, id: &Id) -> Flow<Look> {
    let (service, sidecar) = (
        Query::Service(agent, id.clone()),
        Query::Service(agent, id.nested_sidecar()),
    );
    // The history tells whether the second read is likely to be needed.
    let record = s
        .tables
        .history
        .get(&s.intent.key)
        .filter(|it| it.state == State::Present);
    let may_be_a_parent = record
        .and_then(|it| it.instance.as_ref())
        .is_some_and(|it| it.destination.is_none());
    s.read_together(service.clone(), may_be_a_parent.then(|| sidecar.clone()))?;
    let found = match s.try_read::<Option<ServiceEntry>>(service)? {
        Ok(known) => known.value.as_ref(),
        // An agent that is syncing with a stalled server lists its services, but does not answer for one.
        Err(error) => {
            match s.try_read::<Vec<ServiceEntry>>(Query::ServicesCalled(agent, id.clone()))? {
                Ok(Known {
                    value: rows,
                    is_filtered,
                }) => match rows.iter().find(|it| it.instance.id == *id) {
                    None if is_filtered || !s.standing.sees_all => {
                        return Ok(Look::Failed(error.clone()));
                    }
                    found => found,
                },
                Err(_) => return Ok(Look::Failed(error.clone())),
            }
        }
    };
    let Some(found) = found else {
        return Ok(Look::Absent);
    };
    // It goes with its parent, and cannot be looked at afterwards.
    let nested_sidecar = match found.instance.destination {
        None => s
            .try_read::<Option<ServiceEntry>>(sidecar)?
            .ok()
            .and_then(|it| it.value.clone()),
        Some(_) => None,
    };
    Ok(Look::Found {
        instance: found.instance.clone(),
        nested_sidecar: nested_sidecar.map(|it| it.instance),
    })
}

/// The caller gets the error. With proof of its right, the removal is queued.
pub fn agent_is_away(s: &Situation, p: &mut Progress) -> Flow {
    let (Some(Err(error)), site) = (&s.facts.own_call, &s.intent.site) else {
        return Ok(());
    };
    if !error.is_unreachable() {
        return p.remove_nothing();
    }
    if let NodeKey::Node(name) = &site.home
        && let Ok(Known {
            value: Some(member),
            ..
        }) = s.try_read::<Option<Member>>(Query::Member(name.clone()))?
        && !member.is_alive()
    {
        return remove_from_dead(s, p, &[site.clone().into_dead()]);
    }
    let instance = last_seen(s, p);
    if matches!(p.look, Some(Look::Absent)) && instance.is_none() {
        return p.leave(Reason::NotFound);
    }
    queueing::queue_unsent(s, p, site, instance.as_ref(), queueing::Told::Error)?;
    p.remove_nothing()
}

/// Whatever this rule passes over is an ID that the agent seems not to have.
pub fn agent_had_it(s: &Situation, p: &mut Progress) -> Flow {
    let site = &s.intent.site;
    let (Some(verdict), Some(look), Some(agent)) = (s.facts.own_verdict(), &p.look, site.agent)
    else {
        return Ok(());
    };
    let (found, stage) = match (verdict, look) {
        (Verdict::Denied | Verdict::Trouble | Verdict::Rejected, _) => return p.remove_nothing(),
        (Verdict::Unknown, _) | (Verdict::DeadToken | Verdict::Unaddressable, Look::Absent) => {
            return Ok(());
        }
        (Verdict::Accepted, Look::Absent) if s.standing.accepts_unknown_ids => return Ok(()),
        (Verdict::Accepted, _) => (last_seen(s, p), Stage::LeftAgent),
        (Verdict::DeadToken | Verdict::Unaddressable, Look::Found { instance, .. }) => {
            (Some(instance.clone()), Stage::OnAgent)
        }
        (Verdict::DeadToken | Verdict::Unaddressable, Look::Failed(_)) => {
            let known =
                s.try_read::<Option<ServiceEntry>>(Query::Service(agent, s.intent.key.id.clone()))?;
            let known = known.map_err(|error| {
                let no_rescue = authority::may_use_fallback_token(s.standing).err();
                p.report
                    .skipped
                    .extend(no_rescue.filter(|_| verdict == Verdict::DeadToken));
                failed(error)
            })?;
            (known.value.clone().map(|it| it.instance), Stage::OnAgent)
        }
    };
    let Some(instance) = found else { return Ok(()) };
    p.repeats = None;
    let evidence = if stage == Stage::LeftAgent {
        Evidence::Accepted
    } else {
        Evidence::Nothing
    };
    p.remove(Target::new(s, site, &instance, stage).because(evidence))
}

#[cfg(test)]
mod tests {
    use crate::rules::scene::check;

    #[test]
    fn what_the_agents_answer_leads_to() {
        check(&[
            ("here runs web", "deregister web", ""),
            ("here runs web, web is denied", "deregister web", ""),
            (
                "here runs web p>web, several agents",
                "deregister web",
                "skipped=several-agents",
            ),
            (
                "k8s lists web, several agents",
                "deregister web",
                "skipped=several-agents",
            ),
            (
                "here runs web, here saw web present, the agent cannot sync, lookups fail",
                "deregister web",
                "waits: Failed",
            ),
        ]);
    }

    #[test]
    fn an_agent_that_is_away_gets_the_removal_later_only_with_proof() {
        check(&[
            (
                "the agent is away, caller registered web on here",
                "deregister web",
                "queue web InstanceAndLinks; queued",
            ),
            (
                "the agent is away, acls are off",
                "deregister web",
                "queue web InstanceAndLinks; queued",
            ),
            (
                "the agent is away, another registered web on here, --fallback-trust any",
                "deregister web",
                "skipped=no-proof",
            ),
            (
                "the agent is away, caller registered web on here, no fallback token",
                "deregister web",
                "skipped=fallback-token-file",
            ),
            (
                "the reply is lost, acls are off",
                "deregister web",
                "skipped=not-found",
            ),
        ]);
    }
}
