//! Remove and verify: the one way in which any target goes, whoever asked.

use super::facts::{Credential, Place, Query};
use super::intent::{Agent, Origin};
use super::progress::{Answer, Evidence, Progress, Stage, Target};
use super::report::{Action, Reason};
use super::sending::{Sent, keys_of, may_send, send, send_for_caller, uses_own_token, withhold};
use super::situation::Situation;
use super::step::{Flow, Pause, Step, failed, stuck};
use super::{authority, failing_check, fan_out, history};
use crate::consul::{Error, Verdict};
use crate::model::{Instance, Kind, NodeName};

/// With more services than this, two indexed reads cost less than one scan of the node's entries.
const CROWDED: usize = 200;

/// After a wait, an agent that has the ID again has a new instance, whose links are needed.
pub fn is_back(s: &Situation, p: &mut Progress) -> Flow {
    let has_left_agent = |it: &&mut Target| matches!(it.stage, Stage::LeftAgent | Stage::Gone);
    let Some(subject) = p
        .targets
        .first_mut()
        .filter(has_left_agent)
        .filter(|it| it.seen_in != Some(s.facts.round))
    else {
        return Ok(());
    };
    let Some(agent) = subject
        .site
        .agent
        .filter(|_| s.intent.is_call() && !s.policy.dry_run)
    else {
        return Ok(());
    };
    if s.on_agent(agent, subject.key.kind, &subject.key.id)?
        .is_none()
    {
        subject.seen_in = Some(s.facts.round);
        return Ok(());
    }
    subject.stage = Stage::Stays;
    p.targets
        .iter_mut()
        .filter(|it| !it.has_left())
        .for_each(|it| it.stage = Stage::Stays);
    p.skip(Reason::Changed);
    Ok(())
}

pub fn remove_at_agent(s: &Situation, p: &mut Progress) -> Flow {
    for_each_target(p, |p, index| {
        let target = p.targets[index].clone();
        let Some(agent) = target.site.agent else {
            return Ok(());
        };
        let is_fresh = target.seen_in == Some(s.facts.round);
        match target.stage {
            Stage::OnAgent if is_fresh => send_to_agent(s, p, index, agent),
            // Time has passed: a reload may have ended, or the ID may be another instance's.
            Stage::OnAgent | Stage::InCatalog if !is_fresh => look_again(s, p, index, agent),
            _ => Ok(()),
        }
    })
}

fn look_again(s: &Situation, p: &mut Progress, index: usize, agent: Agent) -> Flow {
    let target = &p.targets[index];
    if index == 0 && !s.intent.is_call() {
        // The rules that let it go must see the new facts too.
        return Err(Step::Wait(Pause::Watching));
    }
    let stage = match s.on_agent(agent, target.key.kind, &target.key.id)? {
        None => return missing_from_agent(s, p, index),
        Some(found) if target.instance.describes(found) => Stage::OnAgent,
        Some(_) => {
            p.skip(Reason::Changed);
            Stage::Stays
        }
    };
    (p.targets[index].stage, p.targets[index].seen_in) = (stage, Some(s.facts.round));
    if stage == Stage::OnAgent {
        send_to_agent(s, p, index, agent)
    } else {
        Ok(())
    }
}

fn send_to_agent(s: &Situation, p: &mut Progress, index: usize, agent: Agent) -> Flow {
    let is_sent = s.facts.sent.keys().any(|it| it.key == p.targets[index].key);
    if !is_sent && fan_out::has_gained_a_proxy(s, &p.targets[index], agent)? {
        if !s.intent.is_call() {
            return Err(Step::Wait(Pause::Watching));
        }
        let withheld = withhold(p, Reason::Changed);
        return stays(s, p, index, withheld);
    }
    match send_for_caller(s, p, index, Place::Agent(agent))? {
        Sent::Accepted => {
            (p.targets[index].stage, p.targets[index].evidence) =
                (Stage::LeftAgent, Evidence::Accepted);
            if index == 0
                && matches!(
                    s.facts.own_verdict(),
                    Some(Verdict::Unknown | Verdict::Accepted | Verdict::Unaddressable)
                )
            {
                let is_addressed =
                    p.targets[0].site.is_own && !matches!(s.intent.origin, Origin::CatalogCall);
                p.did(if is_addressed {
                    Action::Retried
                } else {
                    Action::Routed
                });
            }
            note_removed(p, index);
            Ok(())
        }
        Sent::Unknown => missing_from_agent(s, p, index),
        Sent::Refused(Error::Unaddressable) if failing_check::can_serve(&p.targets[index].key) => {
            match failing_check::send(s, p, index, agent)? {
                Sent::Accepted => {
                    note_removed(p, index);
                    Ok(())
                }
                sent => stays(s, p, index, sent),
            }
        }
        sent => stays(s, p, index, sent),
    }
}

fn missing_from_agent(s: &Situation, p: &mut Progress, index: usize) -> Flow {
    if !s.intent.is_call() {
        // It was there a moment ago, so this may well be a reload. The next attempt finds out.
        return Err(Step::Wait(Pause::Watching));
    }
    let parent = p
        .targets
        .first()
        .filter(|it| it.evidence == Evidence::Accepted && it.stage != Stage::LeftCatalog);
    let is_nested = parent.is_some_and(|it| it.key.id.nested_sidecar() == p.targets[index].key.id);
    let target = &mut p.targets[index];
    (target.stage, target.seen_in) = (Stage::InCatalog, Some(s.facts.round));
    if is_nested {
        // The agent takes a nested sidecar along, whatever the token may do to it.
        (target.stage, target.evidence) = (Stage::LeftAgent, Evidence::WentWithParent);
        // It would look as if a dry run had acted.
        if !s.policy.dry_run {
            note_removed(p, index);
        }
    }
    Ok(())
}

pub fn remove_in_catalog(s: &Situation, p: &mut Progress) -> Flow {
    for_each_target(p, |p, index| {
        let Target {
            stage,
            site,
            seen_in,
            ..
        } = &p.targets[index];
        let is_fresh = site.agent.is_none() || *seen_in == Some(s.facts.round);
        match (stage, site.node.clone()) {
            (Stage::InCatalog, Some(node)) if is_fresh => remove_entry(s, p, index, node),
            (Stage::LeftAgent, Some(node)) => clear_entry(s, p, index, node),
            (Stage::InCatalog | Stage::LeftAgent, None) => {
                p.skip(Reason::OwnNodeUnknown);
                p.targets[index].stage = if p.targets[index].has_left() {
                    Stage::Gone
                } else {
                    Stage::NotSeen
                };
                Ok(())
            }
            _ => Ok(()),
        }
    })
}

/// Nobody has accepted this removal yet, so it takes the caller's own right.
fn remove_entry(s: &Situation, p: &mut Progress, index: usize, node: NodeName) -> Flow {
    let sent = match entry_of(s, p, index, &node)? {
        None => Sent::Unknown,
        Some(entry) if is_its_entry(&p.targets[index], &entry) => {
            send_for_caller(s, p, index, Place::Catalog(node))?
        }
        Some(_) => withhold(p, Reason::Changed),
    };
    match sent {
        Sent::Accepted => {
            (p.targets[index].stage, p.targets[index].evidence) =
                (Stage::LeftCatalog, Evidence::Accepted);
            p.did(Action::Catalog);
            note_removed(p, index);
        }
        Sent::Unknown => p.targets[index].stage = Stage::NotSeen,
        sent => return stays(s, p, index, sent),
    }
    Ok(())
}

/// Where an agent has just answered 404, an entry with another address or port is only out of date.
fn is_its_entry(target: &Target, entry: &Instance) -> bool {
    target.instance.describes(entry)
        || target.site.agent.is_some() && target.instance.is_same_service(entry)
}

/// Up to 1.14 an agent deletes an entry with the token that registered it, and answers 200 even if that fails.
fn clear_entry(s: &Situation, p: &mut Progress, index: usize, node: NodeName) -> Flow {
    let target = p.targets[index].clone();
    // Another name is another service, to which the caller has shown no right.
    let mut is_left_behind =
        entry_of(s, p, index, &node)?.is_some_and(|it| it.name == target.instance.name);
    if let Some(agent) = target.site.agent.filter(|_| is_left_behind) {
        s.lock(keys_of(&target))?;
        is_left_behind = match s.on_agent(agent, target.key.kind, &target.key.id) {
            // It is hidden or unaddressable, and no retry will change that.
            Err(Step::Wait(Pause::Failed(error))) if !error.is_transient() => false,
            found => found?.is_none(),
        };
    }
    let mut stage = Stage::Gone;
    if is_left_behind && may_send(s, p, &target, &Place::Catalog(node.clone()))? {
        let send_with =
            |credential| send(s, &target.key, &Place::Catalog(node.clone()), credential);
        let may_lend = (s.intent.is_call() || target.evidence == Evidence::Accepted)
            && authority::may_use_fallback_token(s.standing).is_ok();
        let sent = match may_lend
            .then(|| send_with(Credential::Fallback))
            .transpose()?
        {
            None | Some(Sent::Refused(_)) => send_with(Credential::Callers)?,
            Some(sent) => sent,
        };
        match sent {
            Sent::Refused(error) if uses_own_token(s) => return Err(failed(&error)),
            Sent::Refused(error) => {
                p.skip(Reason::RowRefused);
                p.report.error = Some(error.to_string());
            }
            _ => {
                p.did(Action::Catalog);
                note_removed(p, index);
                if target.evidence == Evidence::WentWithParent {
                    // An entry that stayed is also what a separate sidecar leaves during a reload.
                    stage = Stage::LeftCatalog;
                }
            }
        }
    }
    p.targets[index].stage = stage;
    Ok(())
}

/// What shows whether a lone instance has left the catalog.
pub fn catalog_query(s: &Situation, p: &Progress, target: &Target, node: &NodeName) -> Query {
    let is_lone = p.targets.len() == 1
        && target.stage != Stage::InCatalog
        && target.instance.destination.is_none();
    // Background work comes in crowds, which share one scan.
    match is_lone
        && s.intent.is_call()
        && target.key.is_watched()
        && s.standing.services_on_agent > CROWDED
    {
        true => Query::IsClear(node.clone(), target.instance.clone()),
        false => Query::Entries(node.clone(), target.instance.family_id().clone()),
    }
}

/// Whether the cheap reads of a crowded node have shown that nothing is left.
pub fn is_clear(s: &Situation, p: &Progress, target: &Target, node: &NodeName) -> Flow<bool> {
    let query @ Query::IsClear(..) = catalog_query(s, p, target, node) else {
        return Ok(false);
    };
    Ok(s.try_read::<bool>(query)?.is_ok_and(|it| *it.value))
}

fn entry_of(
    s: &Situation,
    p: &mut Progress,
    index: usize,
    node: &NodeName,
) -> Flow<Option<Instance>> {
    let Target { key, instance, .. } = &p.targets[index];
    if key.kind == Kind::Check {
        return s.entry(node, key.kind, &key.id);
    }
    if is_clear(s, p, &p.targets[index], node)? {
        return Ok(None);
    }
    let entries = s.entries(node, instance.family_id())?;
    let entry = entries.instances.into_iter().find(|it| it.id == key.id);
    match entries.is_hidden {
        true if !s.intent.is_call() && s.standing.has_fallback_token => {
            return Err(stuck("the fallback token cannot see the whole catalog"));
        }
        true => p.skip(Reason::PartialView),
        false => {}
    }
    Ok(entry)
}

fn stays(s: &Situation, p: &mut Progress, index: usize, sent: Sent) -> Flow {
    match sent {
        Sent::Refused(Error::Unaddressable) => p.skip(Reason::Unaddressable),
        Sent::Refused(error) if uses_own_token(s) => return Err(failed(&error)),
        Sent::Refused(_) if !s.intent.is_call() => p.skip(Reason::NoProof),
        Sent::Refused(_) if index > 0 => {
            p.skip(Reason::LinkRefused);
            p.did(Action::Partial);
            p.has_left_a_link = true;
        }
        // The catalog has done what the caller asked of it.
        Sent::Refused(error)
            if matches!(s.intent.origin, Origin::CatalogCall)
                && s.facts.own_verdict() == Some(Verdict::Accepted) =>
        {
            p.skip(Reason::LiveNode);
            p.report.error = Some(error.to_string());
        }
        Sent::Refused(error) if error.verdict().is_some() => p.answer = Answer::Failed(error),
        _ => {}
    }
    let target = &mut p.targets[index];
    (target.stage, target.history_before) = (
        Stage::Stays,
        history::seen_again(&target.key, target.history_before.as_ref()),
    );
    Ok(())
}

fn note_removed(p: &mut Progress, index: usize) {
    let target = &p.targets[index];
    p.report
        .actions
        .extend(target.follows.as_ref().map(|_| Action::Linked));
    if !p.report.removed.contains(&target.key) {
        p.report.removed.push(target.key.clone());
    }
}

/// One target that has to wait does not hold up the others.
fn for_each_target(p: &mut Progress, mut apply: impl FnMut(&mut Progress, usize) -> Flow) -> Flow {
    let (mut waiting, mut index) = (Ok(()), 0);
    while index < p.targets.len() {
        match apply(p, index) {
            outcome @ Err(Step::Wait(_)) => waiting = waiting.and(outcome),
            outcome => outcome?,
        }
        index += 1;
    }
    waiting
}

#[cfg(test)]
mod tests {
    use crate::rules::scene::check;

    #[test]
    fn an_entry_that_the_agent_leaves_behind_is_cleared() {
        check(&[
            (
                "here runs web, the agent cannot sync",
                "deregister web",
                "remove web from here with the fallback token; catalog",
            ),
            (
                "here runs web, the agent cannot sync, no fallback token",
                "deregister web",
                "remove web from here; catalog",
            ),
            (
                "here has web, here lists web=other, the agent cannot sync",
                "deregister web",
                "",
            ),
            (
                "here runs web, the agent cannot sync, web is registered meanwhile",
                "deregister web",
                "skipped=changed",
            ),
            ("here lists consul", "deregister consul", "skipped=reserved"),
        ]);
    }
}
