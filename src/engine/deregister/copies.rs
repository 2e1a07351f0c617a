//! A client that registers through a load balancer leaves one instance on several agents.
//! With `--route-copies`, its deregister removes them all, each with its own links.

use std::collections::BTreeMap;

use parking_lot::Mutex;

use super::elsewhere::Reach;
use super::located::{Located, Subject};
use crate::engine::repair::Repair;
use crate::engine::shared::wait::{Attempt, Wait};
use crate::model::{Instance, Kind, NodeKey, NodeName};
use crate::rules::deregister::elsewhere::has_explicit_address;
use crate::rules::deregister::own_call::OwnCall;
use crate::rules::removal::authority;
use crate::rules::removal::target::{Stays, Target};
use crate::rules::{Action, Origin, Reason};

/// By node, what has become of each copy. `None` while its removal has not ended.
type Outcomes = BTreeMap<NodeName, Option<Result<(), Stays>>>;

pub struct Copies<'a> {
    instance: Instance,
    subject: &'a Mutex<Subject>,
    /// `None` until they have been searched for.
    outcomes: Mutex<Option<Outcomes>>,
}

impl Repair {
    pub(super) fn takes_copies(&self, call: &OwnCall, instance: &Instance) -> bool {
        let intent = &self.intent;
        let status = self.status();
        let applies = self.policy().route_copies
            && matches!(
                intent.origin,
                Origin::AgentCall {
                    is_forwarded: false,
                    ..
                }
            )
            && intent.key.kind == Kind::Service
            && call.verdict().is_some()
            && !call.was_turned_down()
            && !status.several_agents
            && has_explicit_address(instance);
        let is_allowed = authority::may_go_to_another_agent(intent.caller.token, &status);
        if applies && !is_allowed {
            self.skip(Reason::NoToken);
        }
        applies && is_allowed
    }
}

impl<'a> Copies<'a> {
    pub fn new(instance: Instance, subject: &'a Mutex<Subject>) -> Self {
        Self {
            instance,
            subject,
            outcomes: Mutex::default(),
        }
    }

    pub async fn remove_all(&self, repair: &Repair) -> Attempt {
        let known = self.outcomes.lock().clone();
        let mut outcomes = match known {
            Some(outcomes) => outcomes,
            None => self.search(repair).await?,
        };
        // One that has to wait does not hold up the others.
        let mut attempt = Ok(());
        for (node, outcome) in outcomes.iter_mut().filter(|(_, outcome)| outcome.is_none()) {
            match Box::pin(self.remove_on(repair, node)).await {
                Ok(ended) => *outcome = Some(ended),
                Err(Wait::Failed(error)) if !error.is_transient() => {
                    repair.note_failed_lookup(&error);
                    *outcome = Some(Err(Stays::Skipped));
                }
                Err(wait) => attempt = attempt.and(Err(wait)),
            }
        }
        self.report_what_stays(repair, &outcomes);
        *self.outcomes.lock() = Some(outcomes);
        attempt.and(repair.finish().await)
    }

    async fn search(&self, repair: &Repair) -> Attempt<Outcomes> {
        let found = repair.search(&self.instance.id).await?;
        if found.partial {
            repair.skip(Reason::PartialView);
        }
        let located_on = repair.account.lock().node.clone();
        let is_dealt_with = |node: &NodeName| {
            repair.intent.route.name.as_ref() == Some(node)
                || located_on == Some(NodeKey::Node(node.clone()))
        };
        let holders = found.items.iter().filter(|node| {
            node.entry(&self.instance.id)
                .is_some_and(|entry| entry.instance == self.instance)
        });
        Ok(holders
            .filter(|node| !is_dealt_with(&node.name))
            .map(|node| (node.name.clone(), None))
            .collect())
    }

    async fn remove_on(&self, repair: &Repair, node: &NodeName) -> Attempt<Result<(), Stays>> {
        let route = repair.route_to(node).await?;
        let target = match repair
            .locate_on(&route, &self.instance, Reach::Agent)
            .await?
        {
            Located::ToRemove(target) => Target {
                is_copy: true,
                ..*target
            },
            Located::Stays(why) => return Ok(Err(why)),
            _ => return Ok(Err(Stays::Skipped)),
        };
        let outcome = repair.remove(&target).await?;
        if outcome.is_ok() {
            // The caller gets 200 once any copy has gone.
            *self.subject.lock() = Subject::Gone;
            repair
                .account
                .lock()
                .report
                .skipped
                .remove(&Reason::WasHere);
        }
        Ok(outcome.map(drop))
    }

    fn report_what_stays(&self, repair: &Repair, outcomes: &Outcomes) {
        let left: Vec<(&NodeName, &Stays)> = outcomes
            .iter()
            .filter_map(|(node, outcome)| Some((node, outcome.as_ref()?.as_ref().err()?)))
            .collect();
        repair.account.lock().report.copies_left =
            left.iter().map(|(node, _)| NodeName::clone(node)).collect();
        let mut subject = self.subject.lock();
        if !matches!(*subject, Subject::Gone) {
            if let Some((_, why)) = left.iter().find(|(_, why)| !matches!(why, Stays::Skipped)) {
                *subject = Subject::Stays(Stays::clone(why));
            }
        } else if !left.is_empty() {
            repair.skip(Reason::CopyLeft);
            repair.did(Action::Partial);
        }
    }
}
