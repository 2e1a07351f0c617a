//! `PUT /v1/catalog/deregister` for one instance or check.

use super::elsewhere::continue_removal;
use super::intent::{Agent, NodeRoute};
use super::own_call::{self, last_seen};
use super::owners;
use super::progress::{Answer, Evidence, Look, Progress, Stage, Target};
use super::report::Reason;
use super::routing::{self, AtOwner};
use super::situation::Situation;
use super::step::{Flow, Pause, Step, commit};
use crate::consul::{NodeState, Verdict};
use crate::model::{Instance, Kind};
use crate::store::{Durability, State};

pub fn owner_protection(s: &Situation, p: &mut Progress) -> Flow {
    if s.facts.own_call.is_some() {
        return Ok(());
    }
    s.lock(vec![s.intent.key.clone()])?;
    let Some(remaining) = owners::lease_of_another(s, &s.intent.key) else {
        return Ok(());
    };
    if s.policy.dry_run {
        p.report
            .skipped
            .extend([Reason::OwnerProtected, Reason::DryRun]);
        return Ok(());
    }
    p.answer = Answer::Protected(remaining);
    p.leave(Reason::OwnerProtected)
}

pub fn forward_to_catalog(s: &Situation, p: &mut Progress) -> Flow {
    if s.facts.own_call.is_some() {
        return Ok(());
    }
    if p.look.is_none() {
        let look = match entry(s) {
            Ok(Some(instance)) => Look::Found {
                instance,
                nested_sidecar: None,
            },
            Ok(None) => Look::Absent,
            Err(Step::Wait(Pause::Failed(error))) => Look::Failed(error),
            Err(step) => return Err(step),
        };
        commit(own_call::note(s, p, &s.intent.site, look), Durability::Kill)?;
    }
    Err(Step::Forward(Vec::new()))
}

pub fn find_entry(s: &Situation, p: &mut Progress) -> Flow {
    let (Some(outcome), Some(look)) = (&s.facts.own_call, p.look.clone()) else {
        return p.remove_nothing();
    };
    let (instance, stage, evidence) = match (outcome, look) {
        (Ok(Verdict::Accepted), Look::Found { instance, .. }) => {
            (Some(instance), Stage::LeftCatalog, Evidence::Accepted)
        }
        (Ok(Verdict::Accepted), Look::Failed(error)) => match last_seen(s, p) {
            None => {
                p.lookup_failed(&error);
                return p.remove_nothing();
            }
            remembered => (remembered, Stage::LeftCatalog, Evidence::Accepted),
        },
        (Ok(Verdict::DeadToken), Look::Found { instance, .. }) => {
            (Some(instance), Stage::InCatalog, Evidence::Nothing)
        }
        (Ok(Verdict::DeadToken), Look::Failed(_)) => {
            (entry(s)?, Stage::InCatalog, Evidence::Nothing)
        }
        (Ok(Verdict::Accepted | Verdict::DeadToken | Verdict::Unknown), _) => {
            (None, Stage::NotSeen, Evidence::Nothing)
        }
        // If the entry went, its links go now, since the caller may never retry.
        (Err(error), Look::Found { instance, .. })
            if error.may_have_arrived() && entry(s)?.is_none() =>
        {
            (Some(instance), Stage::NotSeen, Evidence::Nothing)
        }
        _ => return p.remove_nothing(),
    };
    if s.policy.route_catalog && outcome.is_ok() {
        route_to_agent(s, p, instance.as_ref())?;
    }
    if p.is_located {
        return Ok(());
    }
    let Some(instance) = instance else {
        return repeat_in_catalog(s, p);
    };
    let site = site(s)?;
    if site.state == NodeState::Live && s.intent.key.kind == Kind::Service {
        p.skip(Reason::LiveNode);
    }
    p.repeats = None;
    p.remove(Target::new(s, &site, &instance, stage).because(evidence))
}

/// Locates the instance at its live agent if it can. The agent may have one whose `entry` has gone already.
fn route_to_agent(s: &Situation, p: &mut Progress, entry: Option<&Instance>) -> Flow {
    let Some(node) = s
        .intent
        .site
        .node
        .as_ref()
        .filter(|_| s.intent.key.kind == Kind::Service)
    else {
        return Ok(());
    };
    let site = NodeRoute {
        is_own: s.intent.site.is_own,
        ..s.site_of(node)?
    };
    let Some(agent) = site.agent else {
        return Ok(());
    };
    if agent != Agent::Upstream && !routing::has_own_authority(s) {
        p.skip(Reason::NoToken);
        return Ok(());
    }
    let is_accepted = s.facts.own_verdict() == Some(Verdict::Accepted);
    let removed = p
        .history_before
        .clone()
        .filter(|it| p.repeats.is_some() && matches!(it.state, State::Removed { .. }));
    match (routing::ask_owner(s, &site, agent, entry)?, entry, removed) {
        (AtOwner::Has(instance), ..) => {
            p.repeats = None;
            return p.remove(Target::new(s, &site, instance, Stage::OnAgent));
        }
        // The agent may only be reloading, so it is watched for a while.
        (AtOwner::Lacks, Some(entry), _) => {
            let stage = if is_accepted {
                Stage::LeftCatalog
            } else {
                Stage::InCatalog
            };
            return p.remove(Target::new(s, &site, entry, stage));
        }
        (AtOwner::Lacks, None, Some(earlier)) => return continue_removal(s, p, &site, &earlier),
        (AtOwner::Lacks, None, None) => {}
        (AtOwner::Changed, ..) => p.skip(Reason::Changed),
        (AtOwner::WrongAgent, ..) => p.skip(Reason::WrongAgent),
        // Nothing is queued, since a later register at that agent would go unseen, and cancel nothing.
        (AtOwner::Failed(error), ..) => p.report.error = Some(error.with_advice()),
    }
    Ok(())
}

/// A live agent restores the entry, so only on other nodes is a repeat told that it is gone.
fn repeat_in_catalog(s: &Situation, p: &mut Progress) -> Flow {
    let Some(earlier) = p.history_before.clone().filter(|_| p.repeats.is_some()) else {
        return p.remove_nothing();
    };
    let site = site(s)?;
    if site.state == NodeState::Live {
        p.remove_nothing()
    } else {
        continue_removal(s, p, &site, &earlier)
    }
}

fn entry(s: &Situation) -> Flow<Option<Instance>> {
    let key = &s.intent.key;
    s.intent
        .site
        .node
        .as_ref()
        .map_or(Ok(None), |node| s.entry(node, key.kind, &key.id))
}

/// The caller addressed the catalog, so the node's agent is left out of it.
fn site(s: &Situation) -> Flow<NodeRoute> {
    let site = s.intent.site.clone();
    let node = site
        .node
        .as_ref()
        .filter(|_| s.intent.key.kind == Kind::Service);
    Ok(NodeRoute {
        state: node.map_or(Ok(site.state), |node| s.site_of(node).map(|it| it.state))?,
        ..site
    })
}

#[cfg(test)]
mod tests {
    use crate::rules::scene::check;

    #[test]
    fn links_and_repeats_apply_only_where_no_agent_restores_the_entry() {
        check(&[
            (
                "k8s lists web p>web",
                "catalog-deregister web from k8s",
                "remove p from k8s; linked, catalog",
            ),
            (
                "dead lists web p>web",
                "catalog-deregister web from dead",
                "remove p from dead; linked, catalog",
            ),
            (
                "live runs web p>web",
                "catalog-deregister web from live",
                "skipped=live-node",
            ),
            (
                "k8s lists web p>web, the reply is lost",
                "catalog-deregister web from k8s",
                "remove p from k8s; Gone; linked, catalog, already-removed",
            ),
            (
                "k8s saw web removed",
                "catalog-deregister web from k8s",
                "Gone; already-removed",
            ),
            (
                "live saw web leave-the-catalog",
                "catalog-deregister web from live",
                "",
            ),
        ]);
    }

    #[test]
    fn route_catalog_carries_the_call_on_to_a_live_agent() {
        for (facts, expected) in [
            (
                "live runs web p>web",
                "remove web at live; remove p at live; linked, routed",
            ),
            ("live has web", "remove web at live; Gone; routed"),
            ("live lists web", "queue web Confirm"),
            ("live saw web removed", "Gone; already-removed"),
            (
                "live lists web, live has web=other",
                "skipped=live-node, skipped=changed",
            ),
            (
                "live runs web, another agent answers",
                "skipped=live-node, skipped=wrong-agent",
            ),
            (
                "live runs web, lookups fail, acls are off",
                "skipped=live-node",
            ),
            (
                "live runs web, the caller has no token",
                "skipped=live-node, skipped=no-token",
            ),
            ("live runs web, the token is dead", "skipped=not-registrant"),
        ] {
            check(&[(
                &format!("--route-catalog, {facts}"),
                "catalog-deregister web from live",
                expected,
            )]);
        }
    }
}
