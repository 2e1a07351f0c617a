//! The history around a caller's own call, which may take effect without the shim ever hearing of it.

use super::history::{self, record};
use super::intent::NodeRoute;
use super::progress::{Answer, Look, Progress};
use super::report::Reason;
use super::situation::Situation;
use super::step::{Flow, Step, commit};
use crate::consul::Verdict;
use crate::model::{Instance, Kind, NodeKey};
use crate::store::{Change, Durability, InstanceState, State};

/// Whatever the shim looked at might be in another namespace than the call is about.
pub fn scope_is_unknown(s: &Situation, p: &mut Progress) -> Flow {
    let is_for_dead_member = s.intent.is_forwarded() && s.intent.site.agent.is_none();
    match &s.facts.own_call {
        _ if !s.intent.caller.is_scope_unknown => return Ok(()),
        None if is_for_dead_member => p.answer = Answer::MemberDead,
        None => return Err(Step::Forward(Vec::new())),
        Some(_) => {}
    }
    p.leave(Reason::ImplicitNamespace)
}

/// Keeps the look, and returns what must be on disk before the call is sent:
/// if the reply is lost or the shim is killed, a repeat must not reach another node.
pub fn note(s: &Situation, p: &mut Progress, site: &NodeRoute, look: Look) -> Vec<Change> {
    let (key, earlier) = (&s.intent.key, s.tables.history.get(&s.intent.key));
    p.history_before = match &look {
        // Seeing an instance again resets its history.
        Look::Found { instance, .. } if site.agent.is_some() && key.home == NodeKey::ThisAgent => {
            Some(history::present(
                earlier,
                instance,
                site.node.as_ref(),
                s.now,
            ))
        }
        Look::Found { .. } => history::seen_again(key, earlier),
        _ => earlier.cloned(),
    };
    p.repeats = p
        .history_before
        .as_ref()
        .filter(|it| history::is_recent_removal(s, key, it))
        .map(|it| it.since);
    let may_be_there = match &look {
        Look::Found { .. } => true,
        Look::Absent => earlier.is_some_and(|it| it.state == State::Present),
        Look::Failed(_) => match earlier {
            Some(earlier) => earlier.state == State::Present,
            None => !(key.is_watched() && s.standing.history_is_complete),
        },
    };
    p.look = Some(look);
    p.has_noted_call = may_be_there && key.kind == Kind::Service;
    let maybe = record(State::MaybeRemoved, s.now, site, last_seen(s, p).as_ref());
    p.has_noted_call
        .then(|| Change::History(key.clone(), Some(maybe)))
        .into_iter()
        .collect()
}

/// Takes the note back if the call is known to have removed nothing.
pub fn undo_note(s: &Situation, p: &mut Progress) -> Flow {
    let may_have_removed = match &s.facts.own_call {
        Some(Ok(verdict)) => matches!(verdict, Verdict::Accepted | Verdict::Trouble),
        Some(Err(error)) => error.may_have_arrived(),
        None => true,
    };
    if may_have_removed
        || !std::mem::take(&mut p.has_noted_call)
        || s.is_registered_again(&s.intent.key)
    {
        return Ok(());
    }
    commit(
        vec![Change::History(
            s.intent.key.clone(),
            p.history_before.clone(),
        )],
        Durability::Later,
    )
}

/// The instance as the look found it, or else the best memory of one that was not known to have gone.
pub fn last_seen(s: &Situation, p: &Progress) -> Option<Instance> {
    if let Some(Look::Found { instance, .. }) = &p.look {
        return Some(instance.clone());
    }
    let may_be_there =
        |it: &&InstanceState| matches!(it.state, State::Present | State::MaybeRemoved);
    let in_history = p
        .history_before
        .as_ref()
        .filter(may_be_there)
        .and_then(|it| it.instance.clone());
    in_history.or_else(|| {
        s.tables
            .ledger
            .get(&s.intent.key)
            .map(|it| it.instance.clone())
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::rules::scene::{Scene, check, key};

    #[test]
    fn a_call_whose_namespace_is_unknown_is_only_forwarded() {
        check(&[
            (
                "the scope is unknown, here runs web p>web",
                "deregister web",
                "skipped=implicit-namespace",
            ),
            (
                "the scope is unknown, k8s lists web p>web",
                "catalog-deregister web from k8s",
                "skipped=implicit-namespace",
            ),
            (
                "the scope is unknown, dead lists web",
                "deregister web at dead",
                "MemberDead; skipped=implicit-namespace",
            ),
        ]);
    }

    #[test]
    fn what_a_call_leaves_in_the_history() {
        for (facts, expected) in [
            ("here runs web", Some(State::Removed { links_done: true })),
            (
                "here runs web p>web, p is denied",
                Some(State::Removed { links_done: false }),
            ),
            ("here runs web, web is denied", Some(State::Present)),
            (
                "here runs web, here saw web removed, web is denied",
                Some(State::Present),
            ),
            (
                "here runs web, the reply is lost",
                Some(State::MaybeRemoved),
            ),
            (
                "here saw web present, the agent is away",
                Some(State::MaybeRemoved),
            ),
            ("here lists web", Some(State::RemovedFromCatalog)),
            ("here saw web present, acls are off", Some(State::Vanished)),
            ("k8s lists web, the agent is away", None),
        ] {
            let mut scene = Scene::new(facts);
            scene.run("deregister web");
            assert_eq!(
                scene
                    .tables
                    .history
                    .get(&key("here", "web"))
                    .map(|it| it.state),
                expected,
                "{facts}"
            );
        }
    }
}
