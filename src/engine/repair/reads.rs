//! What a repair asks Consul.

use std::time::Duration;

use tokio::time::timeout;

use super::context::Repair;
use crate::consul::{
    Check, Client, Error, Identity, Listing, Member, Node, NodeState, Question, ServiceEntry,
};
use crate::engine::shared::wait::{Attempt, Wait};
use crate::model::{Endpoint, Id, Instance, Kind, NodeKey, NodeName, Probe};
use crate::rules::deregister::disclosure::Concerned;
use crate::rules::life::absence::{Sighting, UNLOADED};
use crate::rules::{Agent, NodeRoute, Origin};

/// A repair lets other calls at its instances when a read takes longer than this.
const READ_UNDER_LOCK: Duration = Duration::from_secs(1);
/// With this many repairs waiting, sparing Consul a read gains each of them more than hurrying would.
const STORM: usize = 16;
/// After this, a reload has more likely failed, and only an operator can end that.
const WAITS_FOR_A_RELOAD: Duration = Duration::from_secs(30);

/// The agent answers from its cache, and this can come on top of the reply's deadline.
const AUTHORIZE_TIMEOUT: Duration = Duration::from_millis(400);

/// The catalog entries of one service and its proxies.
pub struct Entries {
    /// `None` if the node is absent or hidden.
    pub node: Option<Node>,
    /// ACLs may have hidden some.
    pub is_partial: bool,
    /// The node is missing, and may only be hidden.
    pub is_hidden: bool,
}

impl Entries {
    pub fn get(&self, id: &Id) -> Option<&ServiceEntry> {
        self.node.as_ref()?.entry(id)
    }

    pub fn instances(&self) -> impl Iterator<Item = &Instance> {
        self.node
            .iter()
            .flat_map(|node| &node.services)
            .map(|entry| &entry.instance)
    }
}

impl Repair {
    /// Looks with the fallback token, and failing that with the caller's.
    pub fn reader(&self, agent: Agent) -> Client {
        let cluster = &self.engine.cluster;
        let scope = &self.intent.key.scope;
        let mut tokens = [cluster.fallback_token(), self.token.clone()];
        // A fallback token with no rules for this namespace would be given empty lists, and no refusal.
        if cluster.sees_all() && !cluster.sees_all_in(scope) {
            tokens.reverse();
        }
        let is_background = matches!(
            self.intent.origin,
            Origin::Queue { .. } | Origin::Suspect(..)
        );
        self.engine
            .client(agent)
            .with_any_token(tokens.into_iter().flatten())
            .in_scope(scope)
            .unhurried_if(is_background || self.engine.waiting_repairs() >= STORM)
    }

    /// Waits for a read, without holding up other calls for long.
    pub async fn ask<T>(&self, read: impl Future<Output = T>) -> T {
        // Boxed, or every step of a repair would carry the room for its largest read.
        let mut read = Box::pin(read);
        if let Ok(answer) = timeout(READ_UNDER_LOCK, &mut read).await {
            return answer;
        }
        self.let_others_go();
        read.await
    }

    /// The same for a read that serves other repairs too, which may mean waiting for them.
    pub async fn ask_with_others<T>(&self, read: impl Future<Output = T>) -> T {
        let _counted = self.engine.waiting.clone();
        self.ask(read).await
    }

    /// `None` only if the agent has answered 404.
    pub async fn service(&self, agent: Agent, id: &Id) -> Result<Option<ServiceEntry>, Error> {
        let answer = self.ask(self.reader(agent).agent_service(id)).await;
        let found = self.noting_failure(agent, answer)?;
        self.note_entries(self.intent.route.name.as_ref(), &found);
        self.note_on_agent(
            agent,
            Kind::Service,
            id,
            found.as_ref().map(|entry| &entry.instance),
        );
        Ok(found)
    }

    pub async fn service_with_checks(
        &self,
        agent: Agent,
        id: &Id,
    ) -> Result<Option<(ServiceEntry, Vec<Check>)>, Error> {
        let answer = self
            .ask(self.reader(agent).agent_service_with_checks(id))
            .await;
        let found = self.noting_failure(agent, answer)?;
        let entry = found.as_ref().map(|(entry, _)| entry);
        self.note_entries(self.intent.route.name.as_ref(), entry);
        self.note_on_agent(agent, Kind::Service, id, entry.map(|entry| &entry.instance));
        Ok(found)
    }

    /// What the agent has under an ID. It is asked only if that may have changed during this attempt.
    pub async fn on_agent(
        &self,
        agent: Agent,
        kind: Kind,
        id: &Id,
    ) -> Result<Option<Instance>, Error> {
        if let Some(known) = self.known.lock().on_agent.get(&(agent, kind, id.clone())) {
            return Ok(known.clone());
        }
        if kind == Kind::Service {
            return Ok(self.service(agent, id).await?.map(|entry| entry.instance));
        }
        let answer = self
            .ask_with_others(self.reader(agent).agent_check(id))
            .await;
        let check = self.noting_failure(agent, answer)?;
        self.note_concerned(self.intent.route.name.as_ref(), &check);
        self.note_on_agent(agent, kind, id, check.as_ref());
        Ok(check)
    }

    pub async fn agent_has(&self, agent: Agent, kind: Kind, id: &Id) -> Result<bool, Error> {
        Ok(self.on_agent(agent, kind, id).await?.is_some())
    }

    pub fn note_on_agent(&self, agent: Agent, kind: Kind, id: &Id, found: Option<&Instance>) {
        self.known
            .lock()
            .on_agent
            .insert((agent, kind, id.clone()), found.cloned());
    }

    /// An agent takes a nested sidecar along, and tells the catalog. The lists of proxies are too costly to read again.
    pub fn forget_what_a_removal_changes(&self, removed: Option<&Id>) {
        let mut known = self.known.lock();
        known.on_agent.clear();
        known.entries.clear();
        for proxies in known.proxies.values_mut() {
            proxies.items.retain(|proxy| Some(&proxy.id) != removed);
        }
    }

    pub fn note_no_entries(&self, node: &NodeName, family: &Id) {
        let none = Listing {
            items: Vec::new(),
            partial: false,
        };
        self.known
            .lock()
            .entries
            .insert((node.clone(), family.clone()), Ok(none));
    }

    pub fn forget_entries(&self) {
        self.known.lock().entries.clear();
    }

    pub fn forget_proxies(&self) {
        self.known.lock().proxies.clear();
    }

    /// The services that have this text as their ID or as their name.
    pub async fn services_called(
        &self,
        agent: Agent,
        text: &Id,
    ) -> Result<Listing<ServiceEntry>, Error> {
        let answer = self
            .ask_with_others(self.reader(agent).agent_services_called(text))
            .await;
        let listing = self.noting_failure(agent, answer)?;
        self.note_entries(self.intent.route.name.as_ref(), &listing.items);
        Ok(self.honest(listing))
    }

    /// The proxies that name this ID.
    pub async fn proxies(&self, agent: Agent, id: &Id) -> Result<Listing<Instance>, Error> {
        if let Some(known) = self.known.lock().proxies.get(&(agent, id.clone())) {
            return Ok(known.clone());
        }
        let answer = self
            .ask_with_others(self.reader(agent).agent_proxies(id))
            .await;
        let listing = self.noting_failure(agent, answer)?;
        self.note_entries(self.intent.route.name.as_ref(), &listing.items);
        let proxies = self.honest(listing).map(|entry| entry.instance);
        self.known
            .lock()
            .proxies
            .insert((agent, id.clone()), proxies.clone());
        Ok(proxies)
    }

    pub async fn checks_on_agent(&self, agent: Agent, service: &Id) -> Result<Vec<Check>, Error> {
        let answer = self
            .ask_with_others(self.reader(agent).service_checks(service))
            .await;
        self.noting_failure(agent, answer)
    }

    /// Any reply shows whether the agent has restarted since it last said who it is, so this follows another read.
    pub async fn identity(&self, agent: Agent) -> Result<Identity, Error> {
        let answer = self.ask(self.reader(agent).identity_of_this_start()).await;
        let identity = self.noting_failure(agent, answer)?;
        let own_node = self.engine.cluster.own_node();
        if agent == Agent::Upstream && own_node.is_some_and(|name| name != identity.node) {
            self.engine.upstream_interrupted.notify_one();
        }
        Ok(identity)
    }

    /// Nothing that an agent says during a reload, or after one that has failed, is evidence, so that is waited out.
    pub async fn sighting(&self, agent: Agent, node: &NodeKey, id: &Id) -> Attempt<Sighting> {
        let listing = self
            .engine
            .sighting(agent, node, &self.intent.key.scope, id);
        let answer = self.ask(listing).await;
        let sighting = self.noting_failure(agent, answer)?;
        match sighting.unloaded_for {
            None => Ok(sighting),
            // A queued removal has to go soon after the next good reload, whenever that is.
            Some(period) if period < WAITS_FOR_A_RELOAD || self.intent.queued().is_some() => {
                Err(Wait::Watching)
            }
            Some(_) => Err(Error::Unusable(UNLOADED.to_owned()).into()),
        }
    }

    pub async fn is_loaded(&self, agent: Agent) -> bool {
        self.ask(self.engine.is_loaded(agent, &self.intent.key))
            .await
    }

    /// For a reload that may have begun during this repair. No earlier answer will do.
    pub async fn is_loaded_now(&self, agent: Agent) -> bool {
        self.ask(self.engine.is_loaded_now(agent, &self.intent.key))
            .await
    }

    pub async fn entries(&self, node: &NodeName, family: &Id) -> Result<Entries, Error> {
        let query = (node.clone(), family.clone());
        let known = self.known.lock().entries.get(&query).cloned();
        let listing = match known {
            Some(known) => known,
            None => {
                self.ask_with_others(
                    self.reader(Agent::Upstream)
                        .catalog_node(node, Some(family)),
                )
                .await
            }
        };
        self.known.lock().entries.insert(query, listing.clone());
        let Listing { mut items, partial } = self.honest(listing?);
        self.note_entries(Some(node), items.iter().flat_map(|node| &node.services));
        Ok(Entries {
            is_hidden: items.is_empty() && !self.status().sees_all,
            is_partial: partial,
            node: items.pop(),
        })
    }

    /// The catalog's entry for an ID of which nothing else is known.
    pub async fn entry(
        &self,
        node: &NodeName,
        kind: Kind,
        id: &Id,
    ) -> Result<Option<Instance>, Error> {
        if kind == Kind::Service {
            return Ok(self
                .entries(node, id)
                .await?
                .get(id)
                .map(|entry| entry.instance.clone()));
        }
        let check = self
            .catalog_checks(node, id)
            .await?
            .first()
            .and_then(Check::as_instance);
        self.note_concerned(Some(node), &check);
        Ok(check)
    }

    /// What the node's `serfHealth` check says.
    pub async fn serf_health(&self, node: &NodeName) -> Result<Vec<Check>, Error> {
        self.catalog_checks(node, &Id::serf_health()).await
    }

    pub async fn checks_in_catalog(
        &self,
        node: Option<&NodeName>,
        service: &Id,
    ) -> Result<Vec<Check>, Error> {
        match node {
            Some(node) => {
                self.ask_with_others(
                    self.reader(Agent::Upstream)
                        .catalog_service_checks(node, service),
                )
                .await
            }
            None => Ok(Vec::new()),
        }
    }

    /// Every node that has this service ID.
    pub async fn search(&self, id: &Id) -> Result<Listing<Node>, Error> {
        let found = self
            .ask_with_others(self.reader(Agent::Upstream).nodes_with(id))
            .await?;
        if !found.items.is_empty() {
            self.engine.catalog_ids.note_found();
        }
        for node in &found.items {
            self.note_entries(Some(&node.name), &node.services);
        }
        Ok(self.honest(found))
    }

    /// An old list will do to say that a member is alive, since that removes nothing by itself.
    pub async fn member(&self, node: &NodeName) -> Result<Option<Member>, Error> {
        let cluster = &self.engine.cluster;
        if cluster.sees_all()
            && let Ok(recent) = self.ask(cluster.members()).await
            && let Some(alive) = recent.named(node).filter(|member| member.is_alive())
        {
            return Ok(Some(alive.clone()));
        }
        Ok(self
            .ask(self.reader(Agent::Upstream).members())
            .await?
            .named(node)
            .cloned())
    }

    /// Another node, with the way to its agent if that is alive and the settings send removals there.
    pub async fn route_to(&self, node: &NodeName) -> Result<NodeRoute, Error> {
        let (serf, entries) = tokio::try_join!(biased; self.serf_health(node), self.entries(node, &self.intent.key.id))?;
        let policy = self.policy();
        // The member list is large, and the catalog nearly always says enough.
        let needs_member = match NodeState::of(&serf, None) {
            // An agent that has left has no node, and one that has just joined has no `serfHealth`.
            NodeState::Agentless => entries.node.as_ref().is_none_or(Node::has_had_an_agent),
            NodeState::Live if matches!(self.intent.origin, Origin::CatalogCall) => {
                policy.route_catalog
            }
            NodeState::Live => policy.route_to_owner || policy.route_copies,
            NodeState::Dead => false,
        };
        // The member list is this datacenter's and partition's only.
        let member = match needs_member && self.intent.key.scope.is_local() {
            true => self.member(node).await?,
            false => None,
        };
        let state = NodeState::of(&serf, member.as_ref().map(Member::is_alive));
        let route = match &member {
            Some(member) => NodeRoute::of_member(member, &self.status()),
            None => NodeRoute {
                node_id: entries.node.map(|listed| listed.id).unwrap_or_default(),
                ..NodeRoute::in_catalog(NodeKey::Node(node.clone()), node.clone(), state)
            },
        };
        Ok(NodeRoute {
            state,
            agent: route.agent.filter(|_| state == NodeState::Live),
            is_own: false,
            ..route
        })
    }

    /// For an ID that the upstream has answered 404 for: whether that turns out to be several agents.
    pub async fn is_on_another_agent(&self, id: &Id) -> Result<bool, Error> {
        self.ask(
            self.engine
                .cluster
                .is_on_another_agent(&self.reader(Agent::Upstream), id),
        )
        .await
    }

    /// An agent that cannot reach a server calls every token dead, so this asks the leader.
    pub async fn is_token_dead(&self) -> Result<bool, Error> {
        let as_caller = self.reader(Agent::Upstream).with_token(self.token.clone());
        self.ask(as_caller.token_is_dead()).await
    }

    /// What the caller's token may do. `None` if Consul does not say in time.
    pub async fn ask_about_caller(&self, questions: &[Question<'_>]) -> Option<Vec<bool>> {
        self.try_asking_about_caller(questions).await.ok()
    }

    pub(super) async fn try_asking_about_caller(
        &self,
        questions: &[Question<'_>],
    ) -> Result<Vec<bool>, Error> {
        let as_caller =
            self.engine
                .client_with(self.token.clone(), Agent::Upstream, &self.intent.key.scope);
        let answers = timeout(AUTHORIZE_TIMEOUT, Box::pin(as_caller.authorize(questions))).await;
        answers.unwrap_or(Err(Error::Timeout(AUTHORIZE_TIMEOUT)))
    }

    /// The port is tried again after any wait, so the answer is always from just now.
    pub async fn probe(&self, endpoints: &[Endpoint]) -> Probe {
        if let Some(known) = self.known.lock().probes.get(endpoints) {
            return *known;
        }
        let probe = self.ask(self.engine.prober.probe(endpoints)).await;
        self.known.lock().probes.insert(endpoints.to_vec(), probe);
        probe
    }

    async fn catalog_checks(&self, node: &NodeName, id: &Id) -> Result<Vec<Check>, Error> {
        self.ask_with_others(
            self.reader(Agent::Upstream)
                .catalog_checks(node, Some(id.as_str())),
        )
        .await
    }

    /// An agent that fails to answer may be restarting, which the shim has to know.
    fn noting_failure<T>(&self, agent: Agent, answer: Result<T, Error>) -> Result<T, Error> {
        answer.inspect_err(|error| self.engine.note_failure(agent, error))
    }

    /// Consul never tells a caller without a token that ACLs have hidden something.
    fn honest<T>(&self, listing: Listing<T>) -> Listing<T> {
        let may_be_hidden =
            self.token.is_none() && !self.engine.cluster.sees_all_in(&self.intent.key.scope);
        Listing {
            partial: listing.partial || may_be_hidden,
            ..listing
        }
    }

    fn note_entries<'e>(
        &self,
        node: Option<&NodeName>,
        entries: impl IntoIterator<Item = &'e ServiceEntry>,
    ) {
        for ServiceEntry { instance, tags, .. } in entries {
            self.note_concerned(node, [instance]);
            if !tags.is_empty() {
                self.account
                    .lock()
                    .tags
                    .insert(instance.clone(), tags.clone());
            }
        }
    }

    fn note_concerned<'i>(
        &self,
        node: Option<&NodeName>,
        instances: impl IntoIterator<Item = &'i Instance>,
    ) {
        let concerned = instances
            .into_iter()
            .filter_map(|instance| Concerned::of(instance, node, &self.intent));
        self.account.lock().seen.extend(concerned);
    }
}
