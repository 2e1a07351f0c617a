//! An ID with no tie to this node is sought in the catalog, and removed if exactly one other node has it.

use super::facts::Query;
use super::intent::{Agent, NodeRoute};
use super::policy::CatalogFallback;
use super::progress::{Answer, Look, Progress, Stage, Target};
use super::report::{Action, Reason};
use super::routing::{self, AtOwner, Reach};
use super::situation::Situation;
use super::step::{Flow, commit, failed};
use super::{authority, copies, health, history, queueing};
use crate::consul::{Check, Node, NodeState, ServiceEntry, Verdict};
use crate::model::{Instance, Key, NodeKey, Scope};
use crate::store::{Change, Durability, InstanceState, State};

pub fn search_is_allowed(s: &Situation, p: &mut Progress) -> Flow {
    match s.policy.catalog_fallback {
        CatalogFallback::Off => p.leave(Reason::CatalogFallback),
        _ if s.intent.is_forwarded() => p.leave(Reason::NotFound),
        CatalogFallback::OwnNode => p.leave(Reason::CatalogFallback),
        CatalogFallback::All => Ok(()),
    }
}

/// A search is costly, and can only help a dead token that registered the ID somewhere.
pub fn dead_token_has_no_claim(s: &Situation, p: &mut Progress) -> Flow {
    let is_registrant = s
        .tables
        .ledger
        .on_any_node(&s.intent.key)
        .any(|(_, it)| it.token == s.intent.caller.token);
    if s.facts.own_verdict() != Some(Verdict::DeadToken)
        || is_registrant
        || recent_removals(s).next().is_some()
    {
        return Ok(());
    }
    p.leave(
        authority::may_use_fallback_token(s.standing)
            .err()
            .unwrap_or(Reason::NotRegistrant),
    )
}

/// Leaving an ID alone needs no fresh search, unless the shim itself has seen it on some node.
pub fn was_nowhere(s: &Situation, p: &mut Progress) -> Flow {
    let key = &s.intent.key;
    let is_known =
        s.tables.ledger.on_any_node(key).next().is_some() || recent_removals(s).next().is_some();
    let sees_all = s.standing.sees_all && key.scope == Scope::default();
    match !is_known && sees_all && *s.read::<bool>(Query::WasNowhere(key.id.clone()))? {
        true => p.leave(Reason::NotFound),
        false => Ok(()),
    }
}

/// In a storm of unknown IDs, the history and that list also stand in for the reads that look for a tie.
pub fn was_nowhere_in_a_storm(s: &Situation, p: &mut Progress) -> Flow {
    let has_tie = p.history_before.is_some()
        || s.tables
            .history
            .indexed_under(&s.intent.key)
            .next()
            .is_some();
    let is_unknown = matches!(p.look, Some(Look::Absent))
        && (s.facts.own_verdict() == Some(Verdict::Unknown) || s.standing.accepts_unknown_ids);
    let is_searched = s.policy.catalog_fallback == CatalogFallback::All && !s.intent.is_forwarded();
    match s.standing.has_list_of_catalog
        && s.standing.history_is_complete
        && is_unknown
        && is_searched
        && !has_tie
    {
        true => was_nowhere(s, p),
        false => Ok(()),
    }
}

/// The shim has lately removed this ID from a node that still lacks it. A repeat must not go on to the next node.
pub fn repeat_elsewhere(s: &Situation, p: &mut Progress) -> Flow {
    let found = s.read_list::<Vec<Node>>(Query::Search(s.intent.key.id.clone()))?;
    let lacks_it = |key: &Key| {
        found
            .value
            .iter()
            .all(|it| key.home != NodeKey::Node(it.name.clone()))
    };
    let is_back =
        |(key, it): &(&Key, &InstanceState)| !lacks_it(key) && it.state != State::MaybeRemoved;
    commit(
        recent_removals(s)
            .filter(is_back)
            .map(|(key, _)| Change::History(key.clone(), None))
            .collect(),
        Durability::Later,
    )?;
    let latest = recent_removals(s)
        .filter(|(key, _)| lacks_it(key))
        .max_by_key(|(_, it)| it.since);
    let Some((
        Key {
            home: NodeKey::Node(node),
            ..
        },
        earlier,
    )) = latest
    else {
        return Ok(());
    };
    let site = s.site_of(node)?;
    match earlier.state {
        State::Removed { .. } => {}
        _ if found.is_filtered => return p.leave(Reason::PartialView),
        // Only its catalog entry is known to have gone, and a live agent restores that.
        _ if site.state == NodeState::Live => {
            let Some(agent) = site.agent.filter(|_| s.policy.route_to_owner) else {
                return p.leave(Reason::LiveNode);
            };
            match s.on_agent(agent, s.intent.key.kind, &s.intent.key.id)? {
                Some(_) if !found.value.is_empty() => return p.leave(Reason::Ambiguous),
                Some(instance) => return remove_on(s, p, site, instance, Reach::AgentOrQueue),
                None => {}
            }
        }
        _ if earlier.instance.is_none() => {
            return p.leave(if found.value.is_empty() {
                Reason::NotFound
            } else {
                Reason::Ambiguous
            });
        }
        _ => {}
    }
    continue_removal(s, p, &site, earlier)
}

pub fn only_other_node(s: &Situation, p: &mut Progress) -> Flow {
    let id = &s.intent.key.id;
    let found = s.read_list::<Vec<Node>>(Query::Search(id.clone()))?;
    let holders: Vec<(&Node, &ServiceEntry)> = found
        .value
        .iter()
        .filter_map(|it| Some((it, it.row(id)?)))
        .collect();
    if let Some((_, row)) = holders
        .iter()
        .find(|(node, _)| Some(&node.name) == s.intent.site.node.as_ref())
    {
        return p.remove(Target::new(
            s,
            &s.intent.site,
            &row.instance,
            Stage::InCatalog,
        ));
    }
    match holders[..] {
        [(_, row), ..] if !found.is_filtered && copies::are_one_instance(s, &holders) => {
            p.meant = Some(row.instance.clone());
            p.remove_nothing()
        }
        [_, _, ..] => p.leave(Reason::Ambiguous),
        _ if found.is_filtered => p.leave(Reason::PartialView),
        [] => p.leave(Reason::NotFound),
        [(node, row)] => {
            let reach = if s.policy.route_to_owner {
                Reach::AgentOrQueue
            } else {
                Reach::Catalog
            };
            remove_on(s, p, s.site_of(&node.name)?, &row.instance, reach)
        }
    }
}

/// Answers a repeat, and does whatever the earlier call may have left undone.
pub fn continue_removal(
    s: &Situation,
    p: &mut Progress,
    site: &NodeRoute,
    earlier: &InstanceState,
) -> Flow {
    (p.repeats, p.meant) = (Some(earlier.since), earlier.instance.clone());
    p.did(Action::AlreadyRemoved);
    let stage = match earlier.state {
        State::Removed { links_done: true } => None,
        State::Removed { links_done: false } => Some(Stage::LeftAgent),
        // It gets its 200 only once the catalog has been seen to lack it too.
        _ => Some(Stage::InCatalog),
    };
    match stage.zip(earlier.instance.as_ref()) {
        Some((stage, instance)) => {
            let tell_on_return =
                s.policy.route_to_owner && !site.is_own && earlier.state == State::MaybeRemoved;
            p.remove(Target {
                tell_on_return,
                ..Target::new(s, site, instance, stage)
            })
        }
        None => {
            p.acknowledge(s);
            p.remove_nothing()
        }
    }
}

fn recent_removals<'a>(s: &Situation<'a>) -> impl Iterator<Item = (&'a Key, &'a InstanceState)> {
    let elsewhere = s
        .tables
        .history
        .on_any_node(&s.intent.key)
        .filter(|(key, _)| key.home != NodeKey::ThisAgent);
    elsewhere.filter(|(key, it)| history::is_recent_removal(s, key, it))
}

pub fn remove_on(
    s: &Situation,
    p: &mut Progress,
    site: NodeRoute,
    instance: &Instance,
    reach: Reach,
) -> Flow {
    let is_routed = reach != Reach::Catalog;
    let owner = site.agent.filter(|_| is_routed);
    if site.state == NodeState::Live && owner.is_none() {
        return p.leave(Reason::LiveNode);
    }
    // A dead node's own checks count, since it may only be paused or cut off.
    if let Some(node) = site.node.clone().filter(|_| s.policy.spare_healthy)
        && health::is_healthy(s.read::<Vec<Check>>(Query::EntryChecks(node, instance.id.clone()))?)
    {
        return p.leave(Reason::Healthy);
    }
    match owner {
        Some(agent) => route_to_owner(s, p, (&site, agent), instance, reach),
        None => p.remove(Target {
            tell_on_return: is_routed,
            ..Target::new(s, &site, instance, Stage::InCatalog)
        }),
    }
}

fn route_to_owner(
    s: &Situation,
    p: &mut Progress,
    (site, agent): (&NodeRoute, Agent),
    entry: &Instance,
    reach: Reach,
) -> Flow {
    match routing::ask_owner(s, site, agent, Some(entry))? {
        AtOwner::Has(_) => {
            p.did(Action::Routed);
            p.remove(Target::new(s, site, entry, Stage::OnAgent))
        }
        AtOwner::Lacks => p.remove(Target::new(s, site, entry, Stage::InCatalog)),
        AtOwner::Changed => p.leave(Reason::Changed),
        AtOwner::WrongAgent => p.leave(Reason::WrongAgent),
        AtOwner::Failed(error) if error.is_transient() => {
            p.answer = Answer::Failed(error.clone());
            p.report.error = Some(error.with_advice());
            if reach == Reach::AgentOrQueue {
                queueing::queue_unsent(s, p, site, Some(entry), queueing::Told::Error)?;
            }
            p.remove_nothing()
        }
        AtOwner::Failed(error) => Err(failed(error)),
    }
}

#[cfg(test)]
mod tests {
    use crate::rules::scene::check;

    #[test]
    fn only_an_id_on_exactly_one_other_node_is_removed() {
        check(&[
            (
                "k8s lists web, a list lacked it",
                "deregister web",
                "skipped=not-found",
            ),
            (
                "here saw web-1=web present, a list lacked it",
                "deregister web",
                "skipped=name-not-id",
            ),
            (
                "here saw web vanish, a list lacked it",
                "deregister web",
                "skipped=was-here",
            ),
            (
                "k8s lists web, a list lacked it, another registered web on k8s",
                "deregister web",
                "remove web from k8s; Gone; catalog",
            ),
            (
                "k8s lists web",
                "deregister web",
                "remove web from k8s; Gone; catalog",
            ),
            (
                "dead lists web",
                "deregister web",
                "remove web from dead; Gone; catalog",
            ),
            (
                "dead lists web, --route-to-owner",
                "deregister web",
                "remove web from dead; queue web InstanceAndLinks; Gone; catalog, queued",
            ),
            ("live runs web", "deregister web", "skipped=live-node"),
            (
                "live runs web, --route-to-owner",
                "deregister web",
                "remove web at live; Gone; routed",
            ),
            (
                "live runs web, --route-to-owner, another agent answers",
                "deregister web",
                "skipped=wrong-agent",
            ),
            (
                "k8s lists web, dead lists web",
                "deregister web",
                "skipped=ambiguous",
            ),
            ("k8s lists api", "deregister web", "skipped=not-found"),
            (
                "k8s lists web, lists are filtered",
                "deregister web",
                "skipped=partial-view",
            ),
            ("k8s lists web, web is denied", "deregister web", "Failed"),
            (
                "k8s lists web",
                "deregister web at live",
                "skipped=not-found",
            ),
            (
                "k8s lists web, the token is dead",
                "deregister web",
                "skipped=not-registrant",
            ),
        ]);
    }

    #[test]
    fn the_switches_narrow_it() {
        check(&[
            (
                "k8s lists web, --catalog-fallback own-node",
                "deregister web",
                "skipped=catalog-fallback",
            ),
            (
                "dead lists web, web is passing, --spare-healthy",
                "deregister web",
                "skipped=healthy",
            ),
            (
                "dead lists web, web is critical, --spare-healthy",
                "deregister web",
                "remove web from dead; Gone; catalog",
            ),
        ]);
    }

    #[test]
    fn a_repeat_does_not_go_on_to_the_next_node() {
        check(&[
            (
                "k8s saw web removed, dead lists web",
                "deregister web",
                "Gone; already-removed",
            ),
            (
                "k8s saw web maybe-removed, dead lists web, k8s lists p>web",
                "deregister web",
                "remove p from k8s; Gone; linked, catalog, already-removed",
            ),
            (
                "k8s saw web removed, k8s lists web",
                "deregister web",
                "remove web from k8s; Gone; catalog",
            ),
            (
                "live saw web leave-the-catalog, live has web",
                "deregister web",
                "skipped=live-node",
            ),
            (
                "live saw web leave-the-catalog, live has web, --route-to-owner",
                "deregister web",
                "remove web at live; Gone; routed",
            ),
        ]);
    }
}
