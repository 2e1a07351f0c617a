//! What all repairs share.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::sync::{Notify, Semaphore};
use tokio::time::Instant;

use super::agents::Agents;
use super::call::Answer;
use super::catalog_ids::CatalogIds;
use super::locks::{ChangeCursor, KeyLocks};
use super::queue::Queue;
use crate::clock::Clock;
use crate::cluster::Cluster;
use crate::consul::{Client, Error, Identity, Token};
use crate::live::Live;
use crate::model::{NodeKey, NodeName, Scope};
use crate::probe::Prober;
use crate::rules::absence::LONGEST_RELOAD;
use crate::rules::{self, Agent, AgentStatus, Caller, NodeRoute, Policy};
use crate::semaphore::{FairPermit, Requester};
use crate::store::departures::Departures;
use crate::store::{Change, Fingerprint, Full, LastAgent, Store, Tables};
use crate::telemetry::{Journal, Suspects};

/// How many repairs may wait out a failure after their caller has been answered.
const MAX_LINGERING: usize = 1024;
/// A caller's token is kept for a queued removal until any reload must have ended.
const TOKEN_KEPT_FOR: Duration = LONGEST_RELOAD.saturating_add(Duration::from_secs(60));

pub struct Options {
    pub policy: Live<Arc<Policy>>,
    pub prober: Prober,
    /// For a wait behind other calls about the same instance, or in a line that does not move.
    pub lock_timeout: Live<Duration>,
    pub clock: Clock,
    pub departures: Departures,
}

pub struct Engine {
    pub cluster: Arc<Cluster>,
    pub policy: Live<Arc<Policy>>,
    pub started_at: Timestamp,
    pub prober: Prober,
    pub suspects: Suspects,
    pub departures: Departures,
    /// Schedules the queued removals.
    pub queue: Queue,
    /// Asks the watcher to look sooner than it would.
    pub links_changed: Notify,
    /// The upstream has stopped answering or given another name, so it has to be asked who it is.
    pub upstream_interrupted: Notify,
    pub(super) store: Arc<Store>,
    pub(super) journal: Arc<Journal>,
    pub(super) locks: KeyLocks,
    pub(super) lock_timeout: Live<Duration>,
    pub(super) agents: Agents,
    pub(super) catalog_ids: CatalogIds,
    pub(super) lingering: Arc<Semaphore>,
    /// Each call or repair that is waiting holds a clone.
    pub(super) waiting: Arc<()>,
    clock: Clock,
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
        options: Options,
    ) -> Arc<Self> {
        let queue = Queue::default();
        store
            .tables()
            .pending_by_age()
            .for_each(|(_, key)| queue.push(key, Duration::ZERO, false));
        Arc::new(Self {
            cluster,
            policy: options.policy,
            started_at: options.clock.now(),
            prober: options.prober,
            suspects: Suspects::default(),
            departures: options.departures,
            queue,
            links_changed: Notify::new(),
            upstream_interrupted: Notify::new(),
            store,
            journal,
            locks: KeyLocks::default(),
            lock_timeout: options.lock_timeout,
            agents: Agents::new(),
            catalog_ids: CatalogIds::default(),
            lingering: Arc::new(Semaphore::new(MAX_LINGERING)),
            waiting: Arc::default(),
            clock: options.clock,
            kept_tokens: Mutex::default(),
        })
    }

    pub fn now(&self) -> Timestamp {
        self.clock.now()
    }

    pub fn standing(&self) -> AgentStatus {
        let (cluster, identity) = (&self.cluster, self.cluster.identity());
        let upstream = self.agents.upstream();
        AgentStatus {
            own_node: cluster.own_node(),
            several_agents: cluster.several_agents().is_some(),
            agent_is_on_this_host: cluster.agent.address().is_on_this_host(),
            acls_are_off: cluster.acls_are_off(),
            knows_version: identity.as_ref().is_some_and(|it| !it.version.is_empty()),
            accepts_unknown_ids: identity
                .is_some_and(|it| !it.acls && ((1, 0)..(1, 11)).contains(&it.release())),
            has_fallback_token: cluster.fallback_token().is_some(),
            is_token_unexamined: cluster.is_token_unexamined(),
            sees_all: cluster.sees_all(),
            history_is_complete: upstream.is_watched_whole,
            agent_is_steady: upstream.is_steady,
            services_on_agent: upstream.services,
            has_list_of_catalog: self.catalog_ids.is_recent(),
        }
    }

    /// The same, for work in another namespace or partition.
    pub fn standing_in(&self, scope: &Scope) -> AgentStatus {
        let standing = self.standing();
        let own_node = standing.own_node.filter(|_| scope.partition.is_none());
        AgentStatus {
            own_node,
            sees_all: self.cluster.sees_all_in(scope),
            ..standing
        }
    }

    pub fn own_site(&self) -> NodeRoute {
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
            token_is_at_hand: true,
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
    pub(super) async fn admit(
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

    /// Applies what a rule decides, to the tables that it was shown.
    pub fn update(&self, decide: impl FnOnce(&Tables) -> Vec<Change>) {
        let changes = self.read(decide);
        self.read(|tables| self.note_vanished(tables, &changes));
        self.apply(changes, false);
    }

    /// With `saw_return`, this process has been running for as long as any removal that is queued here was wanted.
    pub(super) fn apply(&self, changes: Vec<Change>, saw_return: bool) {
        for change in changes {
            match &change {
                Change::Pending(key, Some(_)) => {
                    self.queue.push(key, Queue::FIRST_ATTEMPT_AFTER, saw_return)
                }
                Change::Pending(key, None) => self.queue.remove(key),
                _ => {}
            }
            let outcome = self.store.tables().apply(change);
            match outcome {
                Err(Full(table @ ("ledger" | "leases"))) => {
                    self.journal.table_is_full(table, "--max-ledger")
                }
                Err(Full(table @ "recent")) => self.journal.table_is_full(table, "--max-recent"),
                // A link beyond the limit goes unwatched, which removes nothing. The rules look for room in the queue.
                Err(_) | Ok(()) => {}
            }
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
            self.update(|tables| rules::rename::simplify_scopes(tables, partition.as_deref()));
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
            self.update(|tables| rules::rename::after_identity(tables, agent));
        }
        Ok(identity)
    }

    /// The agent will not say who it is, so what it last said of its ACLs may be out of date.
    pub fn note_acls(&self, are_on: bool) {
        self.cluster.note_acls(are_on);
        let corrected = |agent: &LastAgent| {
            Change::LastAgent(Some(LastAgent {
                acls: are_on,
                ..agent.clone()
            }))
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
    pub fn name_of(&self, home: &NodeKey) -> NodeName {
        self.cluster.name_of(home).unwrap_or_default()
    }

    pub(super) fn keep_token(&self, token: &Token) {
        let fingerprint = self.store.fingerprint(&[token.expose()]);
        self.kept_tokens
            .lock()
            .insert(fingerprint, (token.clone(), Instant::now()));
    }

    pub(super) fn kept_token(&self, fingerprint: Fingerprint) -> Option<Token> {
        self.kept_tokens
            .lock()
            .get(&fingerprint)
            .map(|(token, _)| token.clone())
    }

    /// Drops from memory the tokens and the lists that nothing needs any more.
    pub fn tidy(&self) {
        self.agents.forget_idle();
        self.catalog_ids.forget_if_old();
        self.cluster.forget_default_token();
        let mut kept = self.kept_tokens.lock();
        if !kept.is_empty() {
            let needed: BTreeSet<_> =
                self.read(|it| it.pending.iter().filter_map(|(_, it)| it.token).collect());
            kept.retain(|fingerprint, (_, since)| {
                needed.contains(fingerprint) && since.elapsed() < TOKEN_KEPT_FOR
            });
        }
    }
}
