//! An ID that the agent does not have may still be about this node. Only one with no such tie is sought elsewhere.

use super::elsewhere::continue_removal;
use super::facts::Query;
use super::history::{as_last_listed, is_recent_removal, record};
use super::intent::NodeRoute;
use super::policy::CatalogFallback;
use super::progress::{Answer, Evidence, Look, Progress, Stage, Target};
use super::report::{Action, Reason};
use super::situation::Situation;
use super::step::{Flow, commit};
use crate::consul::{NodeState, ServiceEntry, Verdict};
use crate::model::{Kind, NodeKey};
use crate::store::{Change, Durability, InstanceState, State};

/// The agent could not tell the catalog, or is in the middle of a reload.
pub fn own_catalog_entry(s: &Situation, p: &mut Progress) -> Flow {
    let site = &s.intent.site;
    let Some(node) = site
        .node
        .as_ref()
        .filter(|_| s.policy.catalog_fallback != CatalogFallback::Off)
    else {
        return Ok(());
    };
    if p.repeats.is_some()
        && matches!(
            p.history_before,
            Some(InstanceState {
                state: State::Removed { .. },
                ..
            })
        )
    {
        // True already, so that a client which removes both sides of a link is not failed by a slow catalog.
        p.already_removed(s);
    }
    match s.entry(node, Kind::Service, &s.intent.key.id)? {
        Some(entry) => {
            p.answer = Answer::Consuls;
            p.report.actions.remove(&Action::AlreadyRemoved);
            if site.home == NodeKey::ThisAgent
                && *s.read::<bool>(Query::IsOnAnotherAgent(entry.id.clone()))?
            {
                return p.leave(Reason::SeveralAgents);
            }
            p.remove(Target::new(
                s,
                site,
                &as_last_listed(p.history_before.as_ref(), entry),
                Stage::InCatalog,
            ))
        }
        None => Ok(()),
    }
}

/// The agent has come back under another name, and its old node still has the entry.
pub fn former_node(s: &Situation, p: &mut Progress) -> Flow {
    let Some(InstanceState {
        node: Some(then),
        instance,
        ..
    }) = p.history_before.clone()
    else {
        return Ok(());
    };
    if s.intent.site.node.as_ref().is_none_or(|now| *now == then)
        || s.policy.catalog_fallback == CatalogFallback::Off
    {
        return Ok(());
    }
    let (site, key) = (
        s.site_of(&then)?,
        s.intent.key.on(&NodeKey::Node(then.clone())),
    );
    if site.state == NodeState::Live {
        return Ok(());
    }
    let is_ours = |entry: &_| instance.as_ref().is_some_and(|it| it.describes(entry));
    match (
        s.entry(&then, Kind::Service, &key.id)?.filter(is_ours),
        s.tables.history.get(&key),
    ) {
        (Some(entry), _) => p.remove(Target::new(
            s,
            &NodeRoute {
                is_own: true,
                ..site
            },
            &entry,
            Stage::InCatalog,
        )),
        (None, Some(earlier)) if is_recent_removal(s, &key, earlier) => {
            continue_removal(s, p, &site, earlier)
        }
        (None, _) => Ok(()),
    }
}

/// It was removed through the shim in the last ten minutes, or may have been.
pub fn repeat(s: &Situation, p: &mut Progress) -> Flow {
    let is_known =
        |it: &InstanceState| it.instance.is_some() || matches!(it.state, State::Removed { .. });
    match p
        .history_before
        .clone()
        .filter(|it| p.repeats.is_some() && is_known(it))
    {
        Some(earlier) => continue_removal(s, p, &s.intent.site, &earlier),
        None => Ok(()),
    }
}

/// It was on this node, so the caller means that instance and no other.
pub fn was_here(s: &Situation, p: &mut Progress) -> Flow {
    // A removal that was sent blind shows nothing about the ID, once the time for its repeats is over.
    let is_tie = |it: &InstanceState| {
        it.instance.is_some() || it.state != State::MaybeRemoved || p.repeats.is_some()
    };
    let Some(earlier) = p.history_before.clone().filter(is_tie) else {
        return Ok(());
    };
    p.skip(Reason::WasHere);
    match earlier.instance.filter(|_| earlier.state == State::Present) {
        // An old agent says 200 whether it had been reaped or was only unloaded. Its links go either way.
        Some(instance) if s.facts.own_verdict() == Some(Verdict::Accepted) => p.remove(
            Target::new(s, &s.intent.site, &instance, Stage::LeftAgent).because(Evidence::Vanished),
        ),
        _ => p.remove_nothing(),
    }
}

/// The agent said 200, and the shim cannot be sure that it did not have the ID.
pub fn reply_may_be_a_removal(s: &Situation, p: &mut Progress) -> Flow {
    let state = match (s.facts.own_verdict(), p.look.clone()) {
        (Some(Verdict::Accepted), _) if !s.standing.accepts_unknown_ids => {
            p.skip(Reason::WasHere);
            // Until the agent has said what it is, its 200 may be an old version's.
            if s.standing.knows_version {
                State::Removed { links_done: true }
            } else {
                State::MaybeRemoved
            }
        }
        (Some(Verdict::Accepted), Some(Look::Failed(error))) => {
            p.lookup_failed(&error);
            State::MaybeRemoved
        }
        _ => return Ok(()),
    };
    p.remove_nothing()?;
    let removed = record(state, s.now, &s.intent.site, None);
    let change = (!s.is_registered_again(&s.intent.key))
        .then(|| Change::History(s.intent.key.clone(), Some(removed)));
    commit(change.into_iter().collect(), Durability::Kill)
}

/// The caller gave the name of a service on this agent, where Consul wants an ID.
pub fn name_not_id(s: &Situation, p: &mut Progress) -> Flow {
    let (key, Some(agent)) = (&s.intent.key, s.intent.site.agent) else {
        return Ok(());
    };
    let listed = s.read_list::<Vec<ServiceEntry>>(Query::ServicesCalled(agent, key.id.clone()))?;
    if let Some(row) = listed.value.iter().find(|row| row.instance.id == key.id) {
        // It has just been registered, or a reload has just brought it back.
        return p.remove(Target::new(
            s,
            &s.intent.site,
            &row.instance,
            Stage::OnAgent,
        ));
    }
    // The history has what a reload has unloaded.
    let remembered = s
        .tables
        .history
        .indexed_under(key)
        .filter_map(|(_, it)| it.instance.as_ref());
    let named = listed
        .value
        .iter()
        .map(|row| &row.instance)
        .chain(remembered)
        .filter(|it| it.name == key.id.as_str());
    p.report.ids_with_that_name = named.map(|it| it.id.clone()).collect();
    match (p.report.ids_with_that_name.is_empty(), listed.is_filtered) {
        (false, _) => p.leave(Reason::NameNotId),
        (true, true) if !s.intent.is_forwarded() => p.leave(Reason::PartialView),
        (true, _) => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use crate::rules::scene::check;

    #[test]
    fn an_id_with_a_tie_is_never_sought_elsewhere() {
        check(&[
            (
                "k8s lists web, here lists web",
                "deregister web",
                "remove web from here; queue web Confirm; Gone; catalog",
            ),
            (
                "k8s lists web, here saw web vanish",
                "deregister web",
                "skipped=was-here",
            ),
            (
                "k8s lists web, here saw web present",
                "deregister web",
                "skipped=was-here",
            ),
            (
                "k8s lists web, here saw web removed",
                "deregister web",
                "Gone; already-removed",
            ),
            (
                "k8s lists web, here has web-1=web",
                "deregister web",
                "skipped=name-not-id",
            ),
            (
                "k8s lists web, here saw web-1=web present, reloading",
                "deregister web",
                "skipped=name-not-id",
            ),
            (
                "k8s lists web, here was dead, here saw web vanish, dead lists web",
                "deregister web",
                "remove web from dead; Gone; catalog",
            ),
            (
                "here lists web, another agent answers",
                "deregister web",
                "skipped=several-agents",
            ),
            (
                "here lists web, --catalog-fallback off",
                "deregister web",
                "skipped=catalog-fallback",
            ),
        ]);
    }

    #[test]
    fn a_repeat_finds_out_what_the_first_call_did_and_finishes_it() {
        check(&[
            (
                "here saw web maybe-removed",
                "deregister web",
                "queue web Confirm; Gone; already-removed",
            ),
            (
                "here saw web maybe-removed, here runs web",
                "deregister web",
                "",
            ),
            (
                "here saw web maybe-removed, here runs p>web",
                "deregister web",
                "queue web Confirm; remove p at here; Gone; linked, already-removed",
            ),
            (
                "here saw web unfinished, here runs p>web",
                "deregister web",
                "remove p at here; Gone; linked, already-removed",
            ),
            (
                "here saw web removed, here runs p>web",
                "deregister web",
                "Gone; already-removed",
            ),
            (
                "here saw p>web unfinished, here runs web, another registered web on here now",
                "deregister p",
                "Gone; already-removed, skipped=changed",
            ),
        ]);
    }
}
