//! An agent deregister, in forward-proxy mode, for a member that is dead.

use super::intent::{NodeRoute, Origin};
use super::progress::{Answer, Progress, Stage, Target};
use super::queueing::{self, Told};
use super::report::Reason;
use super::situation::Situation;
use super::step::{Flow, commit};
use super::{authority, history};
use crate::model::Kind;
use crate::store::{Change, Durability, Pending, State, Work};

pub fn member_is_dead(s: &Situation, p: &mut Progress) -> Flow {
    let (Origin::AgentCall { also_dead, .. }, None) = (&s.intent.origin, s.intent.site.agent)
    else {
        return Ok(());
    };
    let sites = [std::slice::from_ref(&s.intent.site), also_dead].concat();
    if matches!(p.answer, Answer::Consuls) {
        p.answer = Answer::MemberDead;
    }
    s.lock(
        sites
            .iter()
            .map(|site| s.intent.key.on(&site.home))
            .collect(),
    )?;
    remove_from_dead(s, p, &sites)
}

/// `sites` are the dead members that have had the address which the caller dialled.
pub fn remove_from_dead(s: &Situation, p: &mut Progress, sites: &[NodeRoute]) -> Flow {
    let mut entries = Vec::new();
    for (site, node) in sites
        .iter()
        .filter_map(|site| Some((site, site.node.as_ref()?)))
    {
        entries.extend(
            s.entry(node, Kind::Service, &s.intent.key.id)?
                .map(|entry| (site, entry)),
        );
    }
    match &entries[..] {
        [] => promise_removal(s, p, sites),
        [(site, entry)] => p.remove(Target {
            tell_on_return: true,
            ..Target::new(s, site, entry, Stage::InCatalog)
        }),
        _ => p.leave(Reason::Ambiguous),
    }
}

/// A member that left has no entries, yet restores them all when it starts again.
fn promise_removal(s: &Situation, p: &mut Progress, sites: &[NodeRoute]) -> Flow {
    let mut renewed = Vec::new();
    for site in sites {
        let key = s.intent.key.on(&site.home);
        let (queued, earlier) = (s.tables.pending.get(&key), s.tables.history.get(&key));
        let earlier = earlier.filter(|it| history::is_recent_removal(s, &key, it));
        let left_agent = earlier.is_some_and(|it| matches!(it.state, State::Removed { .. }));
        // A link stays if its leader stays, so it is only as good as promised while that is queued too.
        let is_led = |it: &Pending| {
            it.follows
                .as_ref()
                .is_none_or(|id| s.tables.pending.get(&key.neighbour(id)).is_some())
        };
        let is_promised = queued.is_some_and(|it| it.acknowledged && is_led(it));
        let is_repeat = !p.queued.contains_key(&key) && (left_agent || is_promised);
        let instance = queued.and_then(|it| it.instance.as_ref());
        let instance = instance.or(s.tables.ledger.get(&key).map(|it| &it.instance));
        let instance = instance.or(earlier.and_then(|it| it.instance.as_ref()));
        // Even a repeat is queued if it can be: it may have been only a link, or registered again unseen.
        let is_whole = queued.is_some_and(|it| it.work == Work::InstanceAndLinks);
        let has_proof = authority::proof_of_unsent(s, site, instance).is_some();
        if is_repeat {
            p.already_removed(s);
            if !has_proof
                && earlier.is_some_and(|it| it.state == State::Removed { links_done: false })
            {
                // Its links may be left, and only a queued removal could take them.
                p.skip(Reason::NoProof);
            }
            // The caller still wants it gone, so it no longer matters if an earlier process missed a register.
            renewed.extend(
                (is_whole && has_proof).then(|| Change::Pending(key.clone(), queued.cloned())),
            );
        }
        if (has_proof && !is_whole || !is_repeat)
            && queueing::queue_unsent(s, p, site, instance, Told::Gone)?
        {
            p.acknowledge(s);
        }
    }
    p.remove_nothing()?;
    commit(renewed, Durability::Later)
}

#[cfg(test)]
mod tests {
    use crate::rules::scene::check;

    #[test]
    fn the_caller_gets_200_only_once_the_removal_is_queued() {
        check(&[
            (
                "dead lists web p>web",
                "deregister web at dead",
                "remove web from dead; queue web InstanceAndLinks; remove p from dead; queue p Instance; Gone; linked, catalog, queued",
            ),
            (
                "dead lists web, no fallback token",
                "deregister web at dead",
                "remove web from dead; MemberDead; catalog, skipped=fallback-token-file",
            ),
            (
                "dead lists web p>web, another registered q>web on dead",
                "deregister p at dead",
                "remove p from dead; queue p InstanceAndLinks; Gone; catalog, queued, skipped=partial-view",
            ),
            (
                "caller registered web on dead",
                "deregister web at dead",
                "queue web InstanceAndLinks; Gone; queued",
            ),
            (
                "another registered web on dead",
                "deregister web at dead",
                "MemberDead; skipped=no-proof",
            ),
            (
                "p>web is queued on dead 200 after web",
                "deregister p at dead",
                "MemberDead; skipped=no-proof",
            ),
            (
                "dead saw web unfinished",
                "deregister web at dead",
                "Gone; already-removed, skipped=no-proof",
            ),
            (
                "web is queued on dead 200",
                "deregister web at dead",
                "Gone; already-removed",
            ),
            (
                "web is queued on dead 200, caller registered web on dead",
                "deregister web at dead",
                "queue web InstanceAndLinks; Gone; already-removed",
            ),
            (
                "web is queued on dead, caller registered web on dead",
                "deregister web at dead",
                "queue web InstanceAndLinks; Gone; queued",
            ),
        ]);
    }
}
