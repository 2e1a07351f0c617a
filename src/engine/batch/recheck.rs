//! The last look before `sweep` or `purge` removes an instance, for what may have changed since the plan.
//!
//! An agent has no check-and-set, and the catalog's does not see an identical
//! register. So the look at the instance itself comes last, one round trip before its removal.

use super::item::REGISTERED_AGAIN;
use crate::consul::{Check, NodeState, ServiceEntry};
use crate::engine::remove::Sources;
use crate::engine::repair::Repair;
use crate::engine::shared::wait::Attempt;
use crate::model::{Instance, Kind};
use crate::rules::life::absence::SETTLES_IN;
use crate::rules::reaping::stale;
use crate::rules::removal::links::are_linked;
use crate::rules::removal::target::Left;
use crate::rules::{Agent, Finding, Reason};

const NO_LONGER_STALE: &str = "it is no longer stale";

/// What has come of one instance.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Decision {
    /// It is no longer what the plan saw, in this way.
    Differs(&'static str),
    /// Its agent has let it go. The catalog is still to be verified.
    LeftAgent,
    /// It went with its parent, or only the catalog had it.
    NotOnAgent,
    /// Its entry is to go with the next transaction.
    RemoveEntry,
    /// It has a failing check, and its agent will reap it.
    Failing,
    Unaddressable,
}

impl Repair {
    pub async fn carry_out(&self, planned: &ServiceEntry, finding: &Finding) -> Attempt<Decision> {
        if let Some(how) = self.change_of_links(&planned.instance, finding).await? {
            return Ok(Decision::Differs(how));
        }
        let agent = self.intent.route.agent;
        if finding.is_zombie() && !self.still_holds(planned, finding).await? {
            // One that its agent no longer has is judged below.
            let has_gone = match agent {
                Some(agent) => {
                    !self
                        .agent_has(agent, Kind::Service, &planned.instance.id)
                        .await?
                }
                None => false,
            };
            if !has_gone {
                return Ok(Decision::Differs(NO_LONGER_STALE));
            }
        }
        match agent {
            Some(agent) if !matches!(finding, Finding::NotOnAgent) => {
                self.carry_out_at_agent(agent, planned, finding).await
            }
            _ => self.recheck_entry().await,
        }
    }

    /// A link goes only once what takes it along has gone, and no new proxy needs it. An orphan goes only while it is one.
    async fn change_of_links(
        &self,
        instance: &Instance,
        finding: &Finding,
    ) -> Attempt<Option<&'static str>> {
        let route = &self.intent.route;
        if !matches!(finding, Finding::Linked | Finding::OrphanedProxy) {
            return Ok(None);
        }
        let sources = if route.agent.is_some() {
            Sources::Agent
        } else {
            Sources::AgentAndCatalog
        };
        let family = self.family(route, instance, sources).await?.certain;
        if matches!(finding, Finding::OrphanedProxy) {
            return Ok(family
                .contains_key(instance.family_id())
                .then_some("its destination is back"));
        }
        for link in family.values().filter(|other| are_linked(instance, other)) {
            let is_leaving = match route.agent {
                Some(agent) => self.has_failing_check(agent, &link.id).await?,
                None => false,
            };
            if !is_leaving {
                return Ok(Some("what it is linked to is still there"));
            }
        }
        Ok(None)
    }

    async fn carry_out_at_agent(
        &self,
        agent: Agent,
        planned: &ServiceEntry,
        finding: &Finding,
    ) -> Attempt<Decision> {
        let key = &self.intent.key;
        let instance = &planned.instance;
        let (found, is_stale) = if matches!(finding, Finding::Critical | Finding::OrphanedProxy) {
            // Only the first says what kind each check is. The second shows that none has changed since.
            let checks = self.checks_on_agent(agent, &key.id).await?;
            let port = self.port_of(&self.intent.route, instance).await?;
            let (found, now) = self.service_with_checks(agent, &key.id).await?.unzip();
            let is_unchanged = |now: &Check| {
                checks
                    .iter()
                    .any(|then| (&then.id, &then.status) == (&now.id, &now.status))
            };
            (
                found,
                stale::is_still_stale(finding, &checks, port)
                    && now.iter().flatten().all(is_unchanged),
            )
        } else {
            (self.service(agent, &key.id).await?, true)
        };
        let Some(found) = found else {
            // The agent takes a nested sidecar along with its parent.
            let has_followed_parent = key.id == instance.family_id().nested_sidecar()
                && !matches!(finding, Finding::OrphanedProxy)
                && self.is_loaded(agent).await;
            if !has_followed_parent {
                self.wait_until_settled(agent, key, self.age(), SETTLES_IN)
                    .await?;
            }
            return Ok(Decision::NotOnAgent);
        };
        if !found.is_defined_as(planned) {
            return Ok(Decision::Differs(REGISTERED_AGAIN));
        }
        if !is_stale {
            return Ok(Decision::Differs(NO_LONGER_STALE));
        }
        Ok(
            match self
                .remove(&self.target(&self.intent.route, instance))
                .await?
            {
                Ok(removed) if removed.left == Left::Traffic => Decision::Failing,
                Ok(_) => Decision::LeftAgent,
                Err(_) if self.has_skipped(Reason::Changed) => Decision::Differs(REGISTERED_AGAIN),
                Err(_) => Decision::Unaddressable,
            },
        )
    }

    /// What check-and-set cannot see: an entry's index moves with neither its agent nor its links.
    async fn recheck_entry(&self) -> Attempt<Decision> {
        let key = &self.intent.key;
        let route = &self.intent.route;
        if let (Some(node), NodeState::Dead) = (&route.name, route.state)
            && NodeState::of(&self.serf_health(node).await?, None) == NodeState::Live
        {
            return Ok(Decision::Differs("its node is alive again"));
        }
        if let Some(agent) = route.agent {
            let is_missing = self
                .sighting(agent, &key.node, &key.id)
                .await?
                .missing_for
                .is_some();
            if is_missing {
                self.wait_until_settled(agent, key, self.age(), SETTLES_IN)
                    .await?;
            }
            if !is_missing || self.agent_has(agent, Kind::Service, &key.id).await? {
                return Ok(Decision::Differs("the agent has it again"));
            }
        }
        Ok(Decision::RemoveEntry)
    }
}
