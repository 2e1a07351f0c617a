//! What all repairs share.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Notify, Semaphore};
use tokio::time::Instant;

use super::agents::{Agents, ListSource, Listed};
use super::catalog_ids::CatalogIds;
use super::locks::{ChangeCursor, KeyLocks};
use super::pace::Pace;
use super::pause_news::PauseNews;
use super::queue::Queue;
use crate::clock::{Clock, Moment, WallClock};
use crate::cluster::Cluster;
use crate::consul::{Client, Error, Identity, Token};
use crate::engine::answer::Answer;
use crate::host::Prober;
use crate::live::Live;
use crate::model::{Id, Key, NodeKey, NodeName, Scope};
use crate::rules::life::absence::{LONGEST_RELOAD, Lists, Sighting, UNLOADED};
use crate::rules::records::rename;
use crate::rules::{Agent, AgentStatus, Caller, NodeRoute, Policy};
use crate::safeguard::Safeguard;
use crate::semaphore::{FairPermit, Requester};
use crate::store::departures::{Cause, Departure};
use crate::store::{
    Change, Definition, Edit, Fingerprint, Full, InstanceState, LastAgent, Presence, Proof,
    QueuedRemoval, Stage, Store, Tables,
};
use crate::telemetry::{Event, Journal, Suspects};

/// How many repairs may wait out a failure after their caller has been answered.
const MAX_LINGERING: usize = 1024;
/// A caller's token is kept for a queued removal until any reload must have ended.
const TOKEN_KEPT_FOR: Duration = LONGEST_RELOAD.saturating_add(Duration::from_secs(60));

pub struct EngineOptions {
    pub policy: Live<Arc<Policy>>,
    pub prober: Prober,
    /// For a wait behind other calls about the same instance, or in a line that does not move.
    pub lock_timeout: Live<Duration>,
    pub wall_clock: WallClock,
}

pub struct Engine {
    pub cluster: Arc<Cluster>,
    pub policy: Live<Arc<Policy>>,
    pub clock: Clock,
    pub prober: Prober,
    pub suspects: Suspects,

    /// Schedules the queued removals.
    pub queue: Queue,
    /// Asks the watcher to look sooner than it would.
    pub list_is_due: Notify,
    /// The upstream has stopped answering or given another name, so it has to be asked who it is.
    pub upstream_interrupted: Notify,
    pub(in crate::engine) store: Arc<Store>,
    pub journal: Arc<Journal>,
    pub(in crate::engine) locks: KeyLocks,
    pub(in crate::engine) lock_timeout: Live<Duration>,
    pub(in crate::engine) agents: Agents,
    pub(in crate::engine) catalog_ids: CatalogIds,
    pub(in crate::engine) lingering: Arc<Semaphore>,
    /// Each call or repair that is waiting holds a clone.
    pub(in crate::engine) waiting: Arc<()>,
    pub pause_news: PauseNews,
    /// Of the restores at a wiped agent.
    pub(in crate::engine) pace: Pace,
    /// For queued removals that go with their caller's own token.
    kept_tokens: Mutex<BTreeMap<Fingerprint, (Token, Instant)>>,
}

/// The upstream as it was last seen, for a shim that starts while its agent is away.
pub fn last_identity(store: &Store) -> Option<Identity> {
    let LastAgent {
        node,
        node_id,
        datacenter,
        partition,
        enterprise,
        acls,
        allows_writes_from,
    } = store.tables().last_agent.clone()?;
    Some(Identity {
        node,
        node_id,
        datacenter,
        partition,
        enterprise,
        acls,
        allows_writes_from,
        ..Identity::default()
    })
}

impl Engine {
    pub fn new(
        cluster: Arc<Cluster>,
        store: Arc<Store>,
        journal: Arc<Journal>,
        options: EngineOptions,
    ) -> Arc<Self> {
        let queue = Queue::default();
        let tables = store.tables();
        tables
            .queued()
            .for_each(|(_, key)| queue.push(key, Duration::ZERO, false));
        let clock = Clock::resume(
            options.wall_clock,
            tables.clock_lead,
            tables.latest_moment(),
        );
        drop(tables);
        Arc::new(Self {
            cluster,
            policy: options.policy,
            clock,
            prober: options.prober,
            suspects: Suspects::default(),

            queue,
            pause_news: PauseNews::default(),
            pace: Pace::default(),
            list_is_due: Notify::new(),
            upstream_interrupted: Notify::new(),
            store,
            journal,
            locks: KeyLocks::default(),
            lock_timeout: options.lock_timeout,
            agents: Agents::new(),
            catalog_ids: CatalogIds::default(),
            lingering: Arc::new(Semaphore::new(MAX_LINGERING)),
            waiting: Arc::default(),

            kept_tokens: Mutex::default(),
        })
    }

    pub fn now(&self) -> Moment {
        self.clock.now()
    }

    pub fn agent_status(&self) -> AgentStatus {
        let (cluster, identity) = (&self.cluster, self.cluster.identity());
        let upstream = self.agents.upstream();
        AgentStatus {
            own_node: cluster.own_node(),
            several_agents: cluster.several_agents().is_some(),

            acls_are_off: cluster.acls_are_off(),
            knows_version: identity.as_ref().is_some_and(|it| !it.version.is_empty()),
            accepts_unknown_ids: identity
                .is_some_and(|it| !it.acls && ((1, 0)..(1, 11)).contains(&it.release())),
            has_fallback_token: cluster.fallback_token().is_some(),
            is_token_unexamined: cluster.is_token_unexamined(),
            sees_all: cluster.sees_all(),
            lists_are_whole: upstream.is_watched_whole,
            agent_is_steady: upstream.is_steady,
            agent_is_unloaded: upstream.is_unloaded,
            services_on_agent: upstream.services,
        }
    }

    /// The same, for work in another namespace or partition.
    pub fn agent_status_in(&self, scope: &Scope) -> AgentStatus {
        let status = self.agent_status();
        let own_node = status.own_node.filter(|_| scope.partition.is_none());
        AgentStatus {
            own_node,
            sees_all: self.cluster.sees_all_in(scope),
            ..status
        }
    }

    /// A loopback address then means the same to the agent and to the shim.
    pub fn agent_is_on_this_host(&self) -> bool {
        self.prober.is_on_this_host(self.cluster.agent.address())
    }

    /// What keeps the background work from judging the own agent's instances, if anything.
    pub fn cannot_see_own_agent(&self) -> Option<String> {
        match self.cluster.several_agents() {
            Some(several) => Some(several.to_string()),
            None if !self.cluster.sees_all() => {
                Some("no fallback token is known to read everything".to_owned())
            }
            None => self
                .agents
                .upstream()
                .is_unloaded
                .then(|| UNLOADED.to_owned()),
        }
    }

    pub fn own_route(&self) -> NodeRoute {
        let node_id = self.cluster.identity().map(|it| it.node_id.clone());
        NodeRoute::this_agent(self.cluster.own_node(), node_id.unwrap_or_default())
    }

    /// `origin` is the client's address and certificate, which with the token tell owners apart.
    pub fn caller(&self, token: Option<&Token>, origin: &[u8]) -> Caller {
        let owner = self
            .store
            .fingerprint(&[token.map_or(&[][..], Token::expose), origin]);
        Caller {
            token: self.fingerprint(token),
            owner: Some(owner),

            ..Caller::default()
        }
    }

    pub fn fingerprint(&self, token: Option<&Token>) -> Option<Fingerprint> {
        token.map(|token| self.store.fingerprint(&[token.expose()]))
    }

    /// Tells what calls through the shim have touched from now on.
    pub fn cursor(&self) -> ChangeCursor {
        self.locks.cursor()
    }

    pub fn read<T>(&self, read: impl FnOnce(&Tables) -> T) -> T {
        read(&self.store.tables())
    }

    pub fn waiting_repairs(&self) -> usize {
        Arc::strong_count(&self.waiting) - 1
    }

    /// Waits until a caller's own call may go to its agent. A dead agent has no line, and nor has the catalog.
    pub(in crate::engine) async fn admit(
        &self,
        agent: Option<Agent>,
        requester: Requester,
    ) -> Result<Option<FairPermit>, Answer> {
        let (Some(agent), _counted) = (agent, self.waiting.clone()) else {
            return Ok(None);
        };
        let turn = self
            .agents
            .callers(agent)
            .take(requester, 1, self.lock_timeout.get())
            .await;
        turn.map(Some).ok_or(Answer::NoTurn)
    }

    pub fn store_failure(&self) -> Option<String> {
        self.store.failure()
    }

    /// Applies what a rule decides, to the tables that it was shown. The queue follows any removal that this moves or cancels.
    pub fn update(&self, decide: impl FnOnce(&Tables) -> Vec<Change>) {
        let changes = self.read(decide);
        let mut removals = Vec::new();
        for change in &changes {
            match change {
                Change::Record(key, Edit::State(Some(state))) => self.note_if_vanished(key, state),
                Change::Record(key, Edit::Removal(_) | Edit::Whole(_)) => {
                    removals.push(key.clone())
                }
                _ => {}
            }
        }
        self.apply(changes);
        removals.iter().for_each(|key| self.schedule(key, false));
    }

    pub(in crate::engine) fn apply(&self, changes: Vec<Change>) {
        let refusals = self.store.tables().apply(changes);
        for full in refusals {
            match full {
                Full::Ledger | Full::Leases | Full::Ports => {
                    self.journal.table_is_full(full.into(), "--max-ledger")
                }
                Full::Definitions => self
                    .journal
                    .table_is_full(full.into(), "--max-definitions-mib"),
                Full::Recent => self.journal.table_is_full(full.into(), "--max-recent"),
                // A link beyond the limit goes unwatched, which removes nothing. A repair looks for room in the queue first.
                Full::Links | Full::Pending => {}
            }
        }
    }

    /// Does nothing if there is no definition under that key.
    pub(in crate::engine) fn edit_definition(&self, key: &Key, edit: impl FnOnce(&mut Definition)) {
        if let Some(mut definition) = self.read(|tables| tables.definitions.get(key).cloned()) {
            edit(&mut definition);
            self.apply(vec![definition.of(key)]);
        }
    }

    /// Has the queue try this key's removal, or forget it if there is none. With `saw_return`,
    /// this process has been running for as long as that removal was wanted.
    pub(in crate::engine) fn schedule(&self, key: &Key, saw_return: bool) {
        match self.read(|tables| tables.removal(key).is_some()) {
            true => self.queue.push(key, Queue::FIRST_ATTEMPT_AFTER, saw_return),
            false => self.queue.remove(key),
        }
    }

    /// Background work has found that an instance went some other way.
    fn note_if_vanished(&self, key: &Key, state: &InstanceState) {
        if state.presence != Presence::Vanished {
            return;
        }
        let record = self.read(|tables| tables.record(key).clone());
        let was_told = record
            .removal
            .as_ref()
            .is_some_and(|removal| removal.stage == Stage::FailingCheck);
        if record.is_present()
            && record.state.iter().all(|earlier| !earlier.is_presumed)
            && !was_told
        {
            let departure = Departure::new(
                self.clock.wall(),
                &state.node.clone().unwrap_or_default(),
                Cause::Outside,
            );
            self.journal.record(Event::from(departure.of(
                key,
                record.instance.as_ref(),
                &record.tags,
            )));
        }
    }

    /// Keeps on disk how the wall clock has been set, so that a restart changes no age.
    pub fn note_wall_clock(&self) {
        let lead = self.clock.lead();
        if (lead - self.read(|tables| tables.clock_lead))
            .abs()
            .as_secs()
            > 0
        {
            self.apply(vec![Change::ClockLead(lead)]);
        }
    }

    /// Asks the upstream who it is, and files the shim's records accordingly.
    pub async fn identify(
        &self,
        caller: Option<&Token>,
        limit: Duration,
    ) -> Result<Arc<Identity>, Error> {
        let identity = self.cluster.identify(caller, limit).await?;
        if self.cluster.several_agents().is_none() {
            let Identity {
                node,
                node_id,
                datacenter,
                partition,
                enterprise,
                acls,
                ..
            } = Identity::clone(&identity);
            self.update(|tables| rename::simplify_scopes(tables, partition.as_deref()));
            let allows_writes_from = self.cluster.last_write_list();
            let agent = LastAgent {
                node,
                node_id,
                datacenter,
                partition,
                enterprise,
                acls,
                allows_writes_from,
            };
            self.update(|tables| rename::after_identity(tables, agent, self.now()));
        }
        Ok(identity)
    }

    /// Whether the records go by the node ID that the agent has given since it last started.
    pub fn knows_agents_node_id(&self) -> bool {
        let on_record = self.read(|tables| Some(tables.last_agent.as_ref()?.node_id.clone()));
        on_record.is_some() && on_record == self.cluster.agent.node_id_of_this_start()
    }

    /// The agent will not say who it is, so what it last said of its ACLs may be out of date.
    pub fn note_acls(&self, are_on: bool) {
        self.cluster.note_acls(are_on);
        let corrected = |agent: &LastAgent| {
            Change::LastAgent(LastAgent {
                acls: are_on,
                ..agent.clone()
            })
        };
        self.update(|tables| tables.last_agent.iter().map(corrected).collect());
    }

    pub fn client(&self, agent: Agent) -> Client {
        match agent {
            Agent::Upstream => self.cluster.agent.clone(),
            Agent::Member(address) => self.cluster.agent_at(address),
        }
    }

    /// Empty while this agent's name is unknown.
    pub fn name_of(&self, node_key: &NodeKey) -> NodeName {
        self.cluster.name_of(node_key).unwrap_or_default()
    }

    pub(in crate::engine) fn keep_token(&self, token: &Token) {
        let fingerprint = self.store.fingerprint(&[token.expose()]);
        self.kept_tokens
            .lock()
            .insert(fingerprint, (token.clone(), Instant::now()));
    }

    /// The token that a removal with this proof is sent with.
    pub(in crate::engine) fn token_for(
        &self,
        proof: Proof,
        callers: Option<Fingerprint>,
    ) -> Option<Token> {
        match proof {
            // If ACLs have come on since, that proof gives no right to the fallback token.
            Proof::AclsOff => None,
            Proof::CallersToken => self
                .kept_tokens
                .lock()
                .get(&callers?)
                .map(|(token, _)| token.clone()),
            Proof::Accepted | Proof::Ledger => self.cluster.fallback_token(),
        }
    }

    /// The token of that removal's caller, if the shim has none of its own that sees the cluster.
    pub fn token_in_place_of_fallback(&self, removal: &QueuedRemoval) -> Option<Token> {
        self.token_for(Proof::CallersToken, removal.token)
            .filter(|_| removal.proof == Proof::CallersToken && !self.cluster.sees_all())
    }

    /// Whether the shim can still send what that removal's caller sent as its token.
    pub(in crate::engine) fn has_callers_token(&self, removal: &QueuedRemoval) -> bool {
        removal
            .token
            .is_none_or(|token| self.kept_tokens.lock().contains_key(&token))
    }

    /// Drops from memory the tokens and the lists that nothing needs any more.
    pub fn tidy(&self) {
        self.note_wall_clock();
        self.agents.forget_idle();
        self.catalog_ids.forget_if_old();
        self.cluster.forget_default_token();
        // A reload that has failed ends only with the next one.
        let is_unloaded = self.agents.upstream().is_unloaded;
        let mut kept = self.kept_tokens.lock();
        if !kept.is_empty() {
            let needed: BTreeSet<_> = self.read(|it| {
                it.queued()
                    .filter_map(|(_, key)| it.removal(key)?.token)
                    .collect()
            });
            kept.retain(|fingerprint, (_, since)| {
                needed.contains(fingerprint) && (since.elapsed() < TOKEN_KEPT_FOR || is_unloaded)
            });
        }
    }
}

impl Engine {
    /// Lists one namespace of the upstream's services, for the watcher.
    pub async fn list_upstream(&self, scope: &Scope) -> Result<Listed, Error> {
        let listed = self
            .agents
            .list(self.source(Agent::Upstream, &NodeKey::ThisAgent, scope))
            .await;
        let listed = listed.inspect_err(|error| self.note_failure(Agent::Upstream, error))?;
        if *scope == Scope::default() {
            self.agents
                .set_watched_whole(!listed.is_filtered && self.cluster.sees_all());
        }
        Ok(listed)
    }

    pub(in crate::engine) async fn sighting(
        &self,
        agent: Agent,
        node: &NodeKey,
        scope: &Scope,
        id: &Id,
    ) -> Result<Sighting, Error> {
        self.agents
            .sighting(self.source(agent, node, scope), id)
            .await
    }

    pub(in crate::engine) async fn is_loaded(&self, agent: Agent, key: &Key) -> bool {
        self.agents
            .is_loaded(&self.source(agent, &key.node, &key.scope))
            .await
    }

    pub fn with_upstreams_lists<T>(&self, scope: &Scope, read: impl FnOnce(&Lists) -> T) -> T {
        self.agents.with_lists(Agent::Upstream, scope, read)
    }

    /// Whatever this agent says next may come from a new process.
    pub fn note_away(&self, agent: Agent) {
        self.agents.interrupt(agent);
        self.client(agent).forget_identity();
        if agent == Agent::Upstream {
            self.upstream_interrupted.notify_one();
        }
    }

    pub(in crate::engine) fn note_failure(&self, agent: Agent, error: &Error) {
        if error.is_unreachable() {
            self.note_away(agent);
        }
    }

    /// Lists are only comparable if they are all read with one token.
    fn source<'a>(
        &'a self,
        agent: Agent,
        node_key: &'a NodeKey,
        scope: &'a Scope,
    ) -> ListSource<'a> {
        let client = self
            .client(agent)
            .with_any_token(self.cluster.fallback_token())
            .in_scope(scope);
        ListSource {
            agent,
            node_key,
            scope,
            client,
            may_read_agent: self.cluster.sees_all() && Safeguard::AskIfLoaded.is_on(),
            locks: &self.locks,
        }
    }
}
