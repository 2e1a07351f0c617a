//! `PUT /v1/agent/check/deregister/<id>`. A check has no links, and is never sought on another node.

use super::progress::{Answer, Evidence, Progress, Stage, Target};
use super::report::Reason;
use super::situation::Situation;
use super::step::{Flow, Step, commit};
use crate::consul::Verdict;
use crate::model::Kind;
use crate::store::{Change, Durability};

pub fn forward_check(s: &Situation, p: &mut Progress) -> Flow {
    match (s.intent.site.agent, &s.facts.own_call) {
        (None, _) => {
            p.answer = Answer::MemberDead;
            p.remove_nothing()
        }
        (Some(_), None) => s
            .lock(vec![s.intent.key.clone()])
            .and(Err(Step::Forward(Vec::new()))),
        (Some(_), Some(_)) => Ok(()),
    }
}

pub fn find_check(s: &Situation, p: &mut Progress) -> Flow {
    let (key, site) = (&s.intent.key, &s.intent.site);
    let (Some(verdict @ (Verdict::Accepted | Verdict::Unknown | Verdict::DeadToken)), Some(agent)) =
        (s.facts.own_verdict(), site.agent)
    else {
        return p.remove_nothing();
    };
    if verdict == Verdict::DeadToken
        && let Some(check) = s.on_agent(agent, Kind::Check, &key.id)?
    {
        return p.remove(Target::new(s, site, check, Stage::OnAgent));
    }
    let Some(node) = &site.node else {
        return p.leave(Reason::OwnNodeUnknown);
    };
    match (s.entry(node, Kind::Check, &key.id)?, verdict) {
        (Some(entry), Verdict::Accepted) => {
            p.remove(Target::new(s, site, &entry, Stage::LeftAgent).because(Evidence::Accepted))
        }
        (Some(entry), _) => p.remove(Target::new(s, site, &entry, Stage::InCatalog)),
        (None, Verdict::Accepted) if !s.is_registered_again(key) => {
            p.remove_nothing()?;
            commit(
                vec![
                    Change::Ledger(key.clone(), None),
                    Change::Pending(key.clone(), None),
                ],
                Durability::Later,
            )
        }
        (None, _) => p.remove_nothing(),
    }
}

#[cfg(test)]
mod tests {
    use crate::rules::scene::check;

    #[test]
    fn a_check_is_rescued_and_cleared_like_an_instance() {
        check(&[
            ("here runs disk", "deregister-check disk", ""),
            (
                "here runs disk, the agent cannot sync",
                "deregister-check disk",
                "remove disk from here with the fallback token; catalog",
            ),
            (
                "here lists disk",
                "deregister-check disk",
                "remove disk from here; queue disk Confirm; Gone; catalog",
            ),
            (
                "here runs disk, the token is dead",
                "deregister-check disk",
                "skipped=fallback-trust",
            ),
            ("k8s lists disk", "deregister-check disk", ""),
        ]);
    }
}
