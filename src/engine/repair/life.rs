//! Finds out whether an instance has really gone, and gathers what the test of life needs.

use std::time::Duration;

use super::context::Repair;
use crate::consul::Node;
use crate::engine::shared::wait::{Attempt, Wait};
use crate::model::{Id, Instance, Key, Kind, LocalService, Probe};
use crate::rules::life::absence::{self, SETTLES_IN};
use crate::rules::life::endpoints::Machine;
use crate::rules::life::settling::{self, Checks};
use crate::rules::life::{Life, test_of_life};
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

    /// For the intent's instance, which the agent has. It waits while its checks have yet to say.
    pub async fn is_alive(
        &self,
        agent: Agent,
        instance: &Instance,
        may_have_restarted: bool,
    ) -> Attempt<bool> {
        let key = &self.intent.key;
        let sighting = self.sighting(agent, &key.node, &key.id).await?;
        let sidecar = key.neighbour(&key.id.nested_sidecar());
        let (own, of_sidecar) = tokio::try_join!(
            biased;
            self.checks_of(agent, key, may_have_restarted),
            self.checks_of(agent, &sidecar, may_have_restarted)
        )?;
        // The port comes last, since an app that is starting may open it at any moment.
        let port = self.port_of(&self.intent.route, instance).await?;
        let by_sidecar = settling::judge_sidecar(of_sidecar, sighting, self.age());
        match settling::judge(own, port, sighting, self.age()).max(by_sidecar) {
            Life::Dead => Ok(false),
            Life::Undecided => Err(Wait::Watching),
            Life::Alive => Ok(true),
        }
    }

    /// For `--spare-healthy`, which cannot wait. The catalog speaks for an agent that is not asked, or has unloaded its checks.
    pub async fn may_be_alive(&self, route: &NodeRoute, instance: &Instance) -> Attempt<bool> {
        let on_agent = match route.agent {
            Some(agent) => self.checks_on_agent(agent, &instance.id).await?,
            None => Vec::new(),
        };
        let port = self.port_of(route, instance).await?;
        if on_agent.iter().any(|check| check.is_active()) {
            return Ok(test_of_life(&on_agent, port) != Life::Dead);
        }
        // A check in the catalog gets its output minutes late, or never, so none counts as yet to run.
        let in_catalog = self
            .checks_in_catalog(route.name.as_ref(), &instance.id)
            .await?;
        Ok(test_of_life(&in_catalog, port) == Life::Alive)
    }

    /// Tries wherever the instance may be listening.
    pub async fn port_of(&self, route: &NodeRoute, instance: &Instance) -> Attempt<Probe> {
        let node = self.node_of(route, &instance.id).await?;
        let listed = node
            .services
            .iter()
            .filter(|proxy| proxy.instance.id != instance.id);
        let mut of_proxies: Vec<LocalService> = listed
            .filter_map(|proxy| proxy.local_service.clone())
            .collect();
        // A proxy that has just gone was perhaps the only one to say where the app listens.
        self.tables(|tables| {
            let remembered = tables.proxies_of(&self.intent.key_on(route, &instance.id));
            of_proxies.extend(remembered.filter_map(|(_, proxy)| proxy.local_service.clone()));
        });
        let endpoints = self
            .machine_of(route, &node)
            .alive_at(instance, &of_proxies);
        Ok(self.probe(&endpoints).await)
    }

    /// The node with this instance's family. The catalog lacks it for a moment after an agent that had left returns.
    pub async fn node_of(&self, route: &NodeRoute, id: &Id) -> Attempt<Node> {
        if let Some(name) = &route.name
            && let Some(node) = self.entries(name, id).await?.node
        {
            return Ok(node);
        }
        let mut node = Node::default();
        node.address = match route.agent {
            Some(Agent::Member(address)) => address.to_string(),
            Some(Agent::Upstream) => self
                .engine
                .cluster
                .identity()
                .unwrap_or_default()
                .address
                .clone(),
            None => String::new(),
        };
        Ok(node)
    }

    pub fn machine_of<'n>(&self, route: &NodeRoute, node: &'n Node) -> Machine<'n> {
        let is_own_node = route.agent == Some(Agent::Upstream);
        // A syncer may give its node a loopback address, which says nothing of where its instances run.
        let has_agent = is_own_node || node.has_had_an_agent();
        Machine::of(
            &node.address,
            is_own_node,
            has_agent && self.engine.agent_is_on_this_host(),
        )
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
        let settle_times = self.tables(|tables| settling::settle_times(tables, key, &on_agent));
        Ok(Checks {
            on_agent,
            in_catalog,
            settle_times,
            may_have_restarted,
            is_output_discarded,
        })
    }
}
