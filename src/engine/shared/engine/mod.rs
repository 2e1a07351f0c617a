//! What all repairs share.

mod changes;
mod lists;
mod own_agent;
mod tokens;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Notify, Semaphore};
use tokio::time::Instant;

pub use self::own_agent::last_identity;
use super::agents::Agents;
use super::catalog_ids::CatalogIds;
use super::locks::{ChangeCursor, KeyLocks};
use super::pace::Pace;
use super::pause_news::PauseNews;
use super::queue::Queue;
use crate::clock::{Clock, Moment, WallClock};
use crate::cluster::Cluster;
use crate::consul::{Client, Token};
use crate::engine::answer::Answer;
use crate::host::Prober;
use crate::live::Live;
use crate::model::{NodeKey, NodeName, Scope};
use crate::rules::{Agent, Policy};
use crate::semaphore::{FairPermit, Requester};
use crate::store::{Fingerprint, Store, Tables};
use crate::telemetry::{Journal, Suspects};

/// How many repairs may wait out a failure after their caller has been answered.
const MAX_LINGERING: usize = 1024;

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

    pub fn client(&self, agent: Agent) -> Client {
        match agent {
            Agent::Upstream => self.cluster.agent.clone(),
            Agent::Member(address) => self.cluster.agent_at(address),
        }
    }

    /// Sends this token and no other.
    pub fn client_with(&self, token: Option<Token>, agent: Agent, scope: &Scope) -> Client {
        self.client(agent).with_token(token).in_scope(scope)
    }

    /// Looks with the fallback token, and failing that with the caller's.
    pub fn reader(&self, callers_token: Option<&Token>, agent: Agent, scope: &Scope) -> Client {
        let tokens = self
            .cluster
            .fallback_token()
            .into_iter()
            .chain(callers_token.cloned());
        self.client(agent).with_any_token(tokens).in_scope(scope)
    }

    /// Empty while this agent's name is unknown.
    pub fn name_of(&self, node_key: &NodeKey) -> NodeName {
        self.cluster.name_of(node_key).unwrap_or_default()
    }

    /// Drops from memory the tokens and the lists that nothing needs any more.
    pub fn tidy(&self) {
        self.note_wall_clock();
        self.agents.forget_idle();
        self.catalog_ids.forget_if_old();
        self.cluster.forget_default_token();
        self.forget_unneeded_tokens();
    }
}
