//! A suspect whose time is up. Whatever made it one is read afresh, just before it goes.

use crate::consul::{Check, Member, NODE_MAINTENANCE, NodeState, ServiceEntry};
use crate::engine::repair::Repair;
use crate::engine::shared::wait::{Attempt, Wait};
use crate::model::{Id, Instance, Kind, NodeName, Probe};
use crate::rules::life::absence::{LONGEST_RELOAD, SETTLES_IN};
use crate::rules::life::{Life, test_of_life};
use crate::rules::reaping::out_of_sync::{NODE_ID_CLASH, has_another_node_id};
use crate::rules::reaping::zombies;
use crate::rules::records::presence;
use crate::rules::restore::links;
use crate::rules::{Agent, Finding, NodeRoute, Reason};
use crate::store::Presence;

impl Repair {
    pub(super) async fn reap(&self, suspect: &ServiceEntry, finding: &Finding) -> Attempt {
        let intent = &self.intent;
        let status = self.status();
        let Some(node) = intent
            .route
            .name
            .as_ref()
            .filter(|_| status.sees_all && !status.several_agents)
        else {
            return Err(Wait::stuck("the shim cannot see everything on its node"));
        };
        if self.record(&intent.key).is_registered_since(intent.since) {
            self.skip(Reason::Changed);
            return Ok(());
        }
        let goes = match finding {
            Finding::DeadNode => self.is_on_a_dead_node(node, suspect).await?,
            Finding::NotOnAgent => self.is_left_over(node, suspect).await?,
            Finding::PartnerGone => self.is_a_dead_link(suspect).await?,
            _ => self.is_still_a_zombie(suspect, finding).await?,
        };
        if goes {
            let agent = intent.route.agent.filter(|_| !finding.is_about_an_entry());
            let route = NodeRoute {
                agent,
                ..intent.route.clone()
            };
            let _or_reported = self.remove(&self.target(&route, &suspect.instance)).await?;
        }
        Ok(())
    }

    /// The catalog and gossip must agree. The entry then goes by check-and-set.
    async fn is_on_a_dead_node(&self, node: &NodeName, suspect: &ServiceEntry) -> Attempt<bool> {
        let member = self.member(node).await?;
        if self.listed_entry(suspect).await?.is_none() {
            // Another shim was quicker.
            return Ok(false);
        }
        let is_dead = NodeState::of(&self.serf_health(node).await?, None) == NodeState::Dead
            && !member.as_ref().is_some_and(Member::is_alive);
        if !is_dead {
            self.skip(Reason::Changed);
            return Ok(false);
        }
        Ok(!self.spares_entry(&suspect.instance).await?)
    }

    /// Nothing runs the checks of an entry whose agent is dead or lacks it, so only its port can show life.
    async fn spares_entry(&self, instance: &Instance) -> Attempt<bool> {
        let port = self.port_of(&self.intent.route, instance).await?;
        let is_alive = test_of_life([], port) == Life::Alive && !self.has_heir(instance).await?;
        if is_alive {
            self.skip(Reason::Healthy);
        }
        Ok(is_alive)
    }

    /// Whether the own agent has another instance at that address and port, for which the port is open.
    async fn has_heir(&self, instance: &Instance) -> Attempt<bool> {
        let route = &self.intent.route;
        if route.name.is_none() || route.agent.is_none() {
            return Ok(false);
        }
        let node = self.node_of(route, &instance.id).await?;
        let machine = self.machine_of(route, &node);
        Ok(self.tables(|tables| presence::has_heir(tables, &self.intent.key, instance, machine)))
    }

    /// The agent would clear this entry itself, but cannot if the token that registered it is dead.
    async fn is_left_over(&self, node: &NodeName, suspect: &ServiceEntry) -> Attempt<bool> {
        let key = &self.intent.key;
        let agent = Agent::Upstream;
        let is_missing = self
            .sighting(agent, &key.node, &key.id)
            .await?
            .missing_for
            .is_some();
        let entries = self.entries(node, suspect.instance.family_id()).await?;
        if !is_missing || entries.get(&key.id).is_none() {
            return Ok(false);
        }
        let node_id = self
            .identity(agent)
            .await
            .map(|identity| identity.node_id)
            .unwrap_or_default();
        if entries
            .node
            .is_some_and(|listed| has_another_node_id(&listed, &node_id))
        {
            return Err(Wait::stuck(NODE_ID_CLASH));
        }
        self.wait_until_settled(agent, key, self.age(), SETTLES_IN)
            .await?;
        if self.is_on_another_agent(&key.id).await? {
            self.skip(Reason::SeveralAgents);
            return Ok(false);
        }
        if self.spares_entry(&suspect.instance).await? {
            return Ok(false);
        }
        self.lock(vec![
            key.clone(),
            key.neighbour(suspect.instance.family_id()),
        ])
        .await?;
        Ok(!self.agent_has(agent, Kind::Service, &key.id).await?)
    }

    async fn is_a_dead_link(&self, suspect: &ServiceEntry) -> Attempt<bool> {
        let key = &self.intent.key;
        let agent = Agent::Upstream;
        Ok(self.agent_has(agent, Kind::Service, &key.id).await?
            && !self.is_alive(agent, &suspect.instance, true).await?
            && self.tables(|tables| links::waits_for_partner(tables, key)))
    }

    async fn is_still_a_zombie(&self, suspect: &ServiceEntry, finding: &Finding) -> Attempt<bool> {
        let key = &self.intent.key;
        let agent = Agent::Upstream;
        if !self.agent_has(agent, Kind::Service, &key.id).await? {
            // An earlier attempt may have removed it, and left its entry or its proxies.
            if matches!(
                self.record(key).presence(),
                Some(Presence::MaybeRemoved | Presence::Removed { links_done: false })
            ) && self.has_gone(agent, key).await?
            {
                let removed = self
                    .target(&self.intent.route, &suspect.instance)
                    .had_left_its_agent();
                self.note_removed(&removed).await;
            }
            return Ok(false);
        }
        // A reload unloads an agent's checks, its maintenance checks among them.
        if self.sighting(agent, &key.node, &key.id).await?.steady_for < SETTLES_IN
            && self.age() < LONGEST_RELOAD
        {
            return Err(Wait::Watching);
        }
        if !self.still_holds(suspect, finding).await? {
            self.skip(Reason::Changed);
            return Ok(false);
        }
        if suspect.instance.destination.is_some() {
            // A destination that listens must outlive its proxy, so the watcher forgets their link.
            self.end_links(key);
        }
        Ok(true)
    }

    /// The last look at an instance that is `not-listening` or `replaced`, for the reaper and for `sweep`.
    pub async fn still_holds(&self, planned: &ServiceEntry, finding: &Finding) -> Attempt<bool> {
        let mut entries = vec![planned];
        if let Finding::Replaced(newer) = finding {
            entries.push(newer);
        }
        let mut ids: Vec<&Id> = entries
            .iter()
            .flat_map(|entry| [&entry.instance.id, entry.instance.family_id()])
            .collect();
        ids.dedup();
        let mut checks = self.node_maintenance().await?;
        for id in &ids {
            checks.extend(self.checks_anywhere(id).await?);
        }
        // The quick reads come last, and under the locks.
        self.lock(ids.iter().map(|id| self.intent.key.neighbour(id)).collect())
            .await?;
        if let Finding::NotListening(endpoints) = finding
            && self.probe(endpoints).await != Probe::Refused
        {
            return Ok(false);
        }
        for entry in &entries {
            let now = match self.intent.route.agent {
                Some(agent) => self.service(agent, &entry.instance.id).await?,
                None => self.listed_entry(entry).await?,
            };
            let is_leaving = self
                .record(&self.intent.key.neighbour(&entry.instance.id))
                .removal
                .is_some();
            if is_leaving || now.is_none_or(|now| !now.is_defined_as(entry)) {
                return Ok(false);
            }
        }
        Ok(match &zombies::seen(entries, &checks)[..] {
            [older, newer] => older.gives_way_to(newer),
            [only] => matches!(finding, Finding::NotListening(_)) && only.is_worth_probing(),
            _ => false,
        })
    }

    /// A reload unloads an agent's checks, so the catalog speaks for those that the agent lacks.
    async fn checks_anywhere(&self, id: &Id) -> Attempt<Vec<Check>> {
        let route = &self.intent.route;
        let mut checks = self.checks_in_catalog(route.name.as_ref(), id).await?;
        if let Some(agent) = route.agent {
            let on_agent = self.checks_on_agent(agent, id).await?;
            checks.retain(|listed| on_agent.iter().all(|own| own.id != listed.id));
            checks.extend(on_agent);
        }
        Ok(checks)
    }

    async fn node_maintenance(&self) -> Attempt<Vec<Check>> {
        let Some((agent, id)) = self.intent.route.agent.zip(Id::new(NODE_MAINTENANCE)) else {
            return Ok(Vec::new());
        };
        let check = Check {
            id: NODE_MAINTENANCE.to_owned(),
            ..Check::default()
        };
        Ok(Vec::from_iter(
            self.agent_has(agent, Kind::Check, &id)
                .await?
                .then_some(check),
        ))
    }

    async fn listed_entry(
        &self,
        ServiceEntry { instance, .. }: &ServiceEntry,
    ) -> Attempt<Option<ServiceEntry>> {
        match &self.intent.route.name {
            Some(node) => Ok(self
                .entries(node, instance.family_id())
                .await?
                .get(&instance.id)
                .cloned()),
            None => Ok(None),
        }
    }
}
