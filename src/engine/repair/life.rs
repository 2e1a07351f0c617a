//! Finds out whether an instance has really gone, and whether it is alive.

use std::time::Duration;

use super::context::Repair;
use crate::consul::{Check, ServiceEntry};
use crate::engine::shared::wait::{Attempt, Wait};
use crate::model::{Id, Key, Kind, NodeKey, Probe};
use crate::rules::life::absence::{self, SETTLES_IN};
use crate::rules::life::health::{self, Checks, Health};
use crate::rules::reaping::zombies;
use crate::rules::{Agent, NodeRoute};
use crate::store::Presence;

impl Repair {
    /// For an ID that the agent has just answered 404 for, and that has been in question for `age`.
    pub async fn wait_until_settled(
        &self,
        agent: Agent,
        key: &Key,
        age: Duration,
        window: Duration,
    ) -> Attempt {
        let mut sighting = self.sighting(agent, &key.node, &key.id).await?;
        if key.kind == Kind::Check {
            // The lists show a reload all the same, but an ID in them is a service's.
            sighting.missing_for = Some(sighting.answering_for);
        }
        match absence::is_settled(sighting, age, window) {
            true => Ok(()),
            false => Err(Wait::Watching),
        }
    }

    /// `false` if the agent has it. If the agent lacks it and the record does not say why, this waits.
    pub async fn has_gone(&self, agent: Agent, key: &Key) -> Attempt<bool> {
        if self.agent_has(agent, key.kind, &key.id).await? {
            return Ok(false);
        }
        if !matches!(
            self.record(key).presence(),
            Some(Presence::Vanished | Presence::Removed { .. })
        ) {
            self.wait_until_settled(agent, key, self.age(), SETTLES_IN)
                .await?;
        }
        Ok(true)
    }

    pub async fn has_failing_check(&self, agent: Agent, id: &Id) -> Attempt<bool> {
        Ok(id.may_be_unaddressable()
            && self
                .agent_has(agent, Kind::Check, &id.failing_check())
                .await?)
    }

    /// Whether the intent's instance is healthy. It waits while its checks have yet to say.
    pub async fn is_healthy(&self, agent: Agent, may_have_restarted: bool) -> Attempt<bool> {
        let key = &self.intent.key;
        let sighting = self.sighting(agent, &key.node, &key.id).await?;
        // The agent would take a nested sidecar along, so its health counts too.
        let sidecar = key.neighbour(&key.id.nested_sidecar());
        let (own, of_sidecar) = tokio::join!(biased; self.checks_of(agent, key, may_have_restarted), self.checks_of(agent, &sidecar, may_have_restarted));
        let judge = |checks: Checks| health::judge(checks, sighting, self.age());
        match judge(own?).max(judge(of_sidecar?)) {
            Health::Removable => Ok(false),
            Health::Undecided => Err(Wait::Watching),
            Health::Healthy => Ok(true),
        }
    }

    /// For `--spare-healthy`. Either the agent or the catalog may speak for the instance.
    pub async fn may_be_healthy(&self, route: &NodeRoute, id: &Id) -> Attempt<bool> {
        if let Some(agent) = route.agent {
            let checks = self.checks_on_agent(agent, id).await?;
            if !checks.is_empty() {
                return Ok(health::while_running(&checks, Duration::ZERO) != Health::Removable);
            }
        }
        Ok(health::is_healthy(
            &self.checks_in_catalog(route.name.as_ref(), id).await?,
        ))
    }

    /// For an instance on the intent's node.
    pub async fn port_accepts(&self, entry: &ServiceEntry, checks: &[Check]) -> Attempt<bool> {
        let route = &self.intent.route;
        let node = match &route.name {
            Some(name) => self.entries(name, &entry.instance.id).await?.node,
            None => None,
        };
        let node_address = node.map(|node| node.address).unwrap_or_default();
        let is_on_this_host =
            route.key == NodeKey::ThisAgent && self.status().agent_is_on_this_host;
        let seen = zombies::seen([entry], checks);
        match seen
            .first()
            .and_then(|seen| seen.endpoint(&node_address, is_on_this_host))
        {
            Some(endpoint) => Ok(self.probe(&endpoint).await == Probe::Accepted),
            None => Ok(false),
        }
    }

    async fn checks_of(
        &self,
        agent: Agent,
        key: &Key,
        may_have_restarted: bool,
    ) -> Attempt<Checks> {
        let node = self.intent.route.name.as_ref();
        let (on_agent, in_catalog) = tokio::try_join!(biased; self.checks_on_agent(agent, &key.id), self.checks_in_catalog(node, &key.id))?;
        let is_silent = !on_agent.is_empty() && on_agent.iter().all(|check| !check.has_run());
        let is_output_discarded = is_silent
            && self
                .identity(agent)
                .await
                .is_ok_and(|identity| identity.discards_check_output);
        let settle_times = self.tables(|tables| health::settle_times(tables, key, &on_agent));
        Ok(Checks {
            on_agent,
            in_catalog,
            settle_times,
            may_have_restarted,
            is_output_discarded,
        })
    }
}
