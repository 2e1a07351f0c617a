//! A model of a Consul cluster. It speaks HTTP and knows nothing of the shim, so
//! that `tests/integration/project/conformance.rs` can hold it against real agents.

// The simulator and the conformance test each use a part of it.
#![allow(dead_code)]

mod agent;
mod agent_api;
mod catalog_api;
mod check_api;
pub mod filter;
mod wire;

use std::collections::BTreeMap;
use std::mem::take;
use std::time::Duration;

use bytes::Bytes;
use http::{Request, Response};

pub use self::agent::{
    Agent, Check, CheckKind, EjectionCheck, FailingCheck, Liveness, Local, Service,
};
use self::wire::{Call, reply};

/// What a token may write. It may read the same, and with `reads_all` everything else.
#[derive(Clone, Debug, Default)]
pub struct Rights {
    pub service_prefix: Option<String>,
    pub writes_nodes: bool,
    pub reads_all: bool,
    /// Its calls are about the instances' namespace unless they state another.
    pub is_of_namespace: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Node {
    /// `None` for an agentless node.
    pub is_alive: Option<bool>,
    /// How often that has changed.
    pub serf_index: u64,
    /// That of the agent which last synced it.
    pub id: Option<String>,
    /// Each with its checks as its agent last reported them.
    pub entries: BTreeMap<String, Local>,
}

/// An instance that has left its agent, or the catalog if its node has none.
#[derive(Clone, Debug)]
pub struct Departure {
    pub node: String,
    pub service: Service,
    pub at: Duration,
}

pub struct Cluster {
    /// The version that it answers as. Anything above 16 is known only from Consul's source.
    pub minor: u32,
    /// Makes it Consul Enterprise, with every instance in this namespace and none in any other.
    pub namespace: Option<&'static str>,
    pub discards_check_output: bool,
    /// No agent reaps anything.
    pub spares_the_critical: bool,
    /// `None` with ACLs off.
    pub tokens: Option<BTreeMap<String, Rights>>,
    pub agents: Vec<Agent>,
    pub catalog: BTreeMap<String, Node>,
    pub has_leader: bool,
    pub now: Duration,
    pub departures: Vec<Departure>,
    serials: u64,
}

/// A write that the agent has checked, and that now waits for a reload to end.
pub struct Blocked;

impl Rights {
    fn all() -> Self {
        Self {
            service_prefix: Some(String::new()),
            writes_nodes: true,
            reads_all: true,
            is_of_namespace: false,
        }
    }

    pub fn writes(&self, service: &str) -> bool {
        self.service_prefix
            .as_ref()
            .is_some_and(|it| service.starts_with(it))
    }

    fn reads(&self, service: &str) -> bool {
        self.reads_all || self.writes(service)
    }

    fn reads_nodes(&self) -> bool {
        self.reads_all || self.writes_nodes
    }
}

impl Cluster {
    pub fn new(minor: u32, has_acls: bool, agents: &[&str]) -> Self {
        let agents = (1..)
            .zip(agents)
            .map(|(host, name)| Agent::new(name, host))
            .collect();
        let (tokens, (catalog, now, departures, serials)) =
            (has_acls.then(BTreeMap::new), Default::default());
        let (namespace, discards_check_output) = (None, false);
        let mut cluster = Self {
            minor,
            namespace,
            discards_check_output,
            spares_the_critical: false,
            tokens,
            agents,
            catalog,
            has_leader: true,
            now,
            departures,
            serials,
        };
        cluster.advance(Duration::ZERO);
        cluster
    }

    /// `is_checked` is for a write that was [`Blocked`].
    pub fn handle(
        &mut self,
        agent: usize,
        request: &Request<Bytes>,
        is_checked: bool,
    ) -> Result<Response<Bytes>, Blocked> {
        let answer = |cluster: &mut Self| cluster.answer(agent, &Call::of(request), is_checked);
        if self.is_about_the_instances(request) {
            answer(self)
        } else {
            self.without_instances(answer)
        }
    }

    /// False for a call in another namespace.
    pub fn is_about_the_instances(&self, request: &Request<Bytes>) -> bool {
        let (call, Some(own)) = (Call::of(request), self.namespace) else {
            return true;
        };
        match call.namespace() {
            Some(stated) => stated == own || stated == "*",
            None => self
                .rights_of(call.token)
                .is_some_and(|it| it.is_of_namespace),
        }
    }

    fn without_instances<T>(&mut self, answer: impl FnOnce(&mut Self) -> T) -> T {
        let on_agents: Vec<_> = self
            .agents
            .iter_mut()
            .map(|it| take(&mut it.services))
            .collect();
        let in_catalog: Vec<_> = self
            .catalog
            .values_mut()
            .map(|it| take(&mut it.entries))
            .collect();
        let outcome = answer(self);
        self.agents
            .iter_mut()
            .zip(on_agents)
            .for_each(|(agent, services)| agent.services = services);
        self.catalog
            .values_mut()
            .zip(in_catalog)
            .for_each(|(node, entries)| node.entries = entries);
        outcome
    }

    fn answer(
        &mut self,
        agent: usize,
        call: &Call,
        is_checked: bool,
    ) -> Result<Response<Bytes>, Blocked> {
        // Go's router cleans the path before anything else sees it.
        if call.path.contains("//") {
            return Ok(reply(301, ""));
        }
        let rights = match self.rights_of(call.token) {
            Some(rights) => rights,
            None if is_checked => Rights::default(),
            None => return Ok(reply(403, "ACL not found")),
        };
        match call.path.strip_prefix("/v1/agent/") {
            Some(path) if path.starts_with("check/") => {
                self.check_api(agent, path, call, &rights, is_checked)
            }
            Some(path) => self.agent_api(agent, path, call, &rights, is_checked),
            None if !self.has_leader && !call.path.ends_with("/authorize") => {
                Ok(reply(500, "No cluster leader"))
            }
            None => Ok(self.catalog_api(call, &rights)),
        }
    }

    /// Lets gossip, checks, the reaper and anti-entropy do what has fallen due.
    pub fn advance(&mut self, now: Duration) {
        self.now = now;
        for index in 0..self.agents.len() {
            let due = self.agents[index].run_checks(now);
            for id in if self.spares_the_critical {
                Vec::new()
            } else {
                due
            } {
                self.remove_at_agent(index, &id);
            }
            self.gossip(index);
            self.sync(index);
        }
    }

    /// `None` for a token that does not exist.
    pub fn rights_of(&self, token: Option<&str>) -> Option<Rights> {
        match (&self.tokens, token) {
            (None, _) => Some(Rights::all()),
            (Some(_), None) => Some(Rights::default()),
            (Some(tokens), Some(token)) => tokens.get(token).cloned(),
        }
    }

    pub fn agent_named(&self, name: &str) -> Option<&Agent> {
        self.agents.iter().find(|it| it.name == name)
    }

    /// What a node really has: its agent's services, be they unloaded or only on its disk, or else its entries.
    pub fn instances(&self, node: &str) -> impl Iterator<Item = &Local> {
        let entries = || self.catalog.get(node).map(|it| &it.entries);
        self.agent_named(node)
            .map(|it| &it.services)
            .or_else(entries)
            .into_iter()
            .flat_map(BTreeMap::values)
    }

    pub fn entry(&self, node: &str, id: &str) -> Option<&Local> {
        self.catalog.get(node)?.entries.get(id)
    }

    /// The agent has the service from now on, and again after each start and reload.
    pub fn add_to_files(&mut self, agent: usize, service: &serde_json::Value) {
        let local = self.read_service(service, "Name", Some("root"));
        self.agents[agent].in_files.push(local);
        self.agents[agent].load_files(self.now);
    }

    /// The agent loses its data directory, and so its services and its node ID.
    pub fn wipe(&mut self, agent: usize) {
        for id in Vec::from_iter(self.agents[agent].services.keys().cloned()) {
            self.remove_at_agent(agent, &id);
        }
        self.agents[agent].forget_everything();
    }

    fn remove_at_agent(&mut self, agent: usize, id: &str) {
        let (node, at) = (self.agents[agent].name.clone(), self.now);
        let removed = self.agents[agent].remove(id);
        self.departures
            .extend(removed.into_iter().map(|service| Departure {
                node: node.clone(),
                service,
                at,
            }));
    }

    fn gossip(&mut self, index: usize) {
        let agent = &self.agents[index];
        match agent.member_status(self.now) {
            _ if !self.has_leader => {}
            agent::LEFT => drop(self.catalog.remove(&agent.name)),
            status
                if self
                    .catalog
                    .get(&agent.name)
                    .is_some_and(|it| it.is_alive == Some(status == agent::ALIVE)) => {}
            status => {
                let node = self.catalog.entry(agent.name.clone()).or_default();
                (node.is_alive, node.serf_index) =
                    (Some(status == agent::ALIVE), node.serf_index + 1);
            }
        }
    }

    /// Anti-entropy: an agent sends what has changed, and now and then compares everything.
    fn sync(&mut self, index: usize) {
        let (agent, now) = (&mut self.agents[index], self.now);
        if agent.liveness != Liveness::Running || !self.has_leader || agent.has_id_clash {
            return;
        }
        let Some(node) = self.catalog.get_mut(&agent.name) else {
            return;
        };
        // An agent sends its node's details before any service.
        node.id = Some(agent.node_id());
        if agent.is_reloading(now) {
            // A call that was just ahead of the reload syncs what has been unloaded so far.
            for local in agent
                .services
                .values_mut()
                .filter(|it| agent.syncs_while_reloading && !it.is_loaded(now))
            {
                node.entries.remove(&local.service.id);
                local.is_synced = false;
            }
            return;
        }
        // What a failed reload has left unloaded leaves the catalog.
        for local in agent.services.values_mut().filter(|it| !it.is_loaded(now)) {
            node.entries.remove(&local.service.id);
            local.is_synced = false;
        }
        if agent.full_sync_at <= now {
            agent.full_sync_at = now + agent::FULL_SYNC_EVERY;
            agent
                .services
                .values_mut()
                .for_each(|it| it.is_synced = false);
            for id in node
                .entries
                .keys()
                .filter(|id| !agent.services.contains_key(*id))
            {
                agent.deleted.entry(id.clone()).or_insert((None, false)).1 = false;
            }
        }
        let is_dead = |token: &Option<String>| {
            self.tokens
                .as_ref()
                .zip(token.as_ref())
                .is_some_and(|(all, it)| !all.contains_key(it))
        };
        // Up to 1.14 an entry is deleted with the token that registered it, or failing that with none.
        agent.deleted.retain(|id, (token, is_synced)| {
            let is_blocked =
                self.minor < 15 && (is_dead(token) || self.tokens.is_some() && token.is_none());
            if !std::mem::replace(is_synced, true) && !is_blocked {
                node.entries.remove(id);
            }
            is_blocked
        });
        for (id, local) in agent
            .services
            .iter_mut()
            .filter(|(_, it)| !it.is_synced && it.is_loaded(now))
        {
            local.is_synced = true;
            if !is_dead(&local.service.token) {
                node.entries.insert(id.clone(), local.clone());
            } else if let Some(entry) = node.entries.get_mut(id) {
                // A check syncs with its own token.
                entry.ejection = local.ejection.clone();
            }
        }
    }
}
