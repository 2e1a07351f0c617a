//! What the engine remembers of each agent between repairs: its recent lists, and whose turn it is.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use super::locks::{ChangeCursor, KeyLocks};
use crate::cache::{Cache, Cached, Turn};
use crate::consul::{Client, Error, Lane, ServiceEntry};
use crate::model::{Id, Key, Kind, NodeKey, Scope};
use crate::rules::Agent;
use crate::rules::life::absence::{Lists, SETTLES_IN, Sighting};
use crate::semaphore::FairSemaphore;
use crate::upstream::Epoch;

/// Repairs that wait on one agent share a list for at least this long, and for
/// ten times as long as the list took, up to the watcher's own interval.
const LIST_SHARED_FOR: std::ops::Range<Duration> =
    Duration::from_millis(400)..Duration::from_secs(2);
/// Callers' registers and deregisters that are at one agent at once. The agent does them
/// one at a time, so more would only take connections from other requests.
const MAX_CALLERS: usize = 64;
/// Each is a write that the servers must agree on.
const MAX_CATALOG_REMOVALS: usize = 8;
/// An agent takes registers one at a time, so a caller's own waits behind this many.
const MAX_RESTORES: usize = 4;
/// On an agent with more services than this, a list costs as much as a deregister.
pub const CROWDED: usize = 200;
/// An agent is asked whether it is loaded after 50 times as long as its last answer took, or at the latest after this.
const LOADED_KNOWN_FOR: Duration = Duration::from_secs(20);

/// Longer than the longest pause between two attempts at a removal.
const IDLE: Duration = Duration::from_secs(60);

pub struct Agents {
    started: Instant,
    known: Mutex<BTreeMap<Agent, Arc<KnownAgent>>>,
    /// The watcher's latest list of the upstream was whole.
    is_watched_whole: AtomicBool,
    catalog_removals: FairSemaphore,
    restores: FairSemaphore,
}

struct KnownAgent {
    /// An agent lists one namespace at a time.
    namespaces: Mutex<BTreeMap<Scope, Arc<Namespace>>>,
    callers: FairSemaphore,
    removals: FairSemaphore,
    is_loaded: Cache<bool>,
}

#[derive(Default)]
struct Namespace {
    lists: Mutex<Lists>,
    latest_list: Cache<LatestList>,
}

#[derive(Clone)]
struct LatestList {
    /// From just before it was asked for.
    cursor: Arc<ChangeCursor>,
    epoch: Epoch,
}

/// One list of an agent's services.
pub struct Listed {
    pub entries: BTreeMap<Id, ServiceEntry>,
    pub is_filtered: bool,
    /// From just before it was asked for.
    pub cursor: Arc<ChangeCursor>,
}

#[derive(Default)]
pub struct Summary {
    pub is_watched_whole: bool,
    pub is_steady: bool,
    pub is_unloaded: bool,
    pub services: usize,
}

/// How old an agent's word on its reloads may be.
#[derive(Clone, Copy)]
pub enum AsOf {
    Lately,
    Now,
}

/// How to list one agent.
pub struct ListSource<'a> {
    pub agent: Agent,
    pub node_key: &'a NodeKey,
    pub scope: &'a Scope,
    pub client: Client,
    /// The client's token may ask the agent about itself.
    pub may_read_agent: bool,
    pub locks: &'a KeyLocks,
}

impl Agents {
    pub fn new() -> Self {
        let catalog_removals = FairSemaphore::new(MAX_CATALOG_REMOVALS);
        Self {
            started: Instant::now(),
            known: Mutex::default(),
            is_watched_whole: false.into(),
            catalog_removals,
            restores: FairSemaphore::new(MAX_RESTORES),
        }
    }

    pub fn upstream(&self) -> Summary {
        let known = self.namespace(Agent::Upstream, &Scope::default());
        let lists = known.lists.lock();
        let is_watched_whole = self.is_watched_whole.load(Relaxed);
        Summary {
            is_watched_whole,
            is_steady: lists.steady_for() >= SETTLES_IN,
            is_unloaded: lists.is_unloaded(),
            services: lists.services(),
        }
    }

    pub fn set_watched_whole(&self, is_whole: bool) {
        self.is_watched_whole.store(is_whole, Relaxed);
    }

    pub fn callers(&self, agent: Agent) -> FairSemaphore {
        self.of(agent).callers.clone()
    }

    pub fn removals(&self, agent: Agent) -> FairSemaphore {
        self.of(agent).removals.clone()
    }

    pub fn catalog_removals(&self) -> FairSemaphore {
        self.catalog_removals.clone()
    }

    pub fn restores(&self) -> FairSemaphore {
        self.restores.clone()
    }

    pub fn with_lists<T>(&self, agent: Agent, scope: &Scope, read: impl FnOnce(&Lists) -> T) -> T {
        read(&self.namespace(agent, scope).lists.lock())
    }

    /// The agent has stopped answering, so whatever it says next may come from a new process.
    pub fn interrupt(&self, agent: Agent) {
        for known in self.of(agent).namespaces.lock().values() {
            known.lists.lock().interrupt();
            known.latest_list.forget_if(|_| true);
        }
    }

    pub async fn sighting(&self, source: ListSource<'_>, id: &Id) -> Result<Sighting, Error> {
        let known = self.namespace(source.agent, source.scope);
        let turn = known.latest_list.turn().await;
        let is_recent = |list: Cached<LatestList>| {
            list.age() < (list.took * 10).clamp(LIST_SHARED_FOR.start, LIST_SHARED_FOR.end)
        };
        if !known.latest_list.latest().is_some_and(is_recent) {
            self.read_list(&known, turn, source).await?;
        }
        Ok(known.lists.lock().sighting(id))
    }

    pub async fn list(&self, source: ListSource<'_>) -> Result<Listed, Error> {
        let known = self.namespace(source.agent, source.scope);
        self.read_list(&known, known.latest_list.turn().await, source)
            .await
    }

    /// Asks the agent whether a reload is running or has failed, and tells its lists. With many services in its
    /// files that is its costliest call, so it is made only to explain an absence. One that will not say counts as loaded.
    pub async fn is_loaded(&self, source: &ListSource<'_>, as_of: AsOf) -> bool {
        let cache = &self.of(source.agent).is_loaded;
        let now = Instant::now();
        let will_do = |said: &Cached<bool>| match as_of {
            AsOf::Lately => said.age() < (said.took * 50).min(LOADED_KNOWN_FOR),
            AsOf::Now => said.asked_at > now,
        };
        let ask =
            async {
                match source.may_read_agent {
                    true => source.client.is_loaded().await.or_else(|error| {
                        match error.is_transient() {
                            true => Err(error),
                            false => Ok(true),
                        }
                    }),
                    false => Ok(true),
                }
            };

        let _or_in_doubt = cache.get(will_do, ask).await;
        let Some(said) = cache.latest() else {
            return true;
        };
        let known = self.namespace(source.agent, source.scope);
        known
            .lists
            .lock()
            .note_loaded(said.value, said.asked_at - self.started);
        said.value
    }

    /// A cursor makes the locks remember everything after it, so an unused one must go.
    pub fn forget_idle(&self) {
        self.known.lock().retain(|agent, known| {
            let mut namespaces = known.namespaces.lock();
            namespaces.retain(|scope, namespace| {
                namespace.latest_list.forget_if(|list| list.age() > IDLE);
                !namespace.latest_list.is_unused()
                    || *agent == Agent::Upstream && *scope == Scope::default()
            });
            !namespaces.is_empty() || known.callers.is_in_use() || known.removals.is_in_use()
        });
    }

    async fn read_list(
        &self,
        known: &Namespace,
        turn: Turn<'_, LatestList>,
        source: ListSource<'_>,
    ) -> Result<Listed, Error> {
        let cursor = Arc::new(source.locks.cursor());
        let asked_at = Instant::now();
        let listing = source.client.agent_services().await?;
        let entries: BTreeMap<Id, ServiceEntry> = listing
            .items
            .into_iter()
            .map(|it| (it.instance.id.clone(), it))
            .collect();
        let latest = known.latest_list.latest().map(|list| list.value);
        let is_touched = |id: &Id| {
            let key = Key::new(source.scope, source.node_key, Kind::Service, id);
            latest
                .as_ref()
                .is_some_and(|it| it.cursor.saw_activity(&key))
        };
        let is_explained =
            |id: &Id| is_touched(id) || id.parent_of_sidecar().is_some_and(|it| is_touched(&it));
        let epoch = source.client.epoch();
        if latest.as_ref().is_some_and(|it| it.epoch != epoch) {
            known.lists.lock().note_restart();
        }
        known.lists.lock().add(
            entries.keys().cloned().collect(),
            is_explained,
            asked_at - self.started,
        );
        let may_be_unloaded = known.lists.lock().may_be_unloaded();
        if may_be_unloaded {
            self.is_loaded(&source, AsOf::Lately).await;
        }
        turn.keep(LatestList {
            cursor: cursor.clone(),
            epoch,
        });
        Ok(Listed {
            entries,
            is_filtered: listing.partial,
            cursor,
        })
    }

    fn namespace(&self, agent: Agent, scope: &Scope) -> Arc<Namespace> {
        self.of(agent)
            .namespaces
            .lock()
            .entry(scope.clone())
            .or_default()
            .clone()
    }

    fn of(&self, agent: Agent) -> Arc<KnownAgent> {
        let new = || {
            let callers = FairSemaphore::new(MAX_CALLERS);
            let removals = FairSemaphore::new(Lane::AgentRemoval.limit());
            Arc::new(KnownAgent {
                namespaces: Mutex::default(),
                is_loaded: Cache::default(),
                callers,
                removals,
            })
        };
        self.known.lock().entry(agent).or_insert_with(new).clone()
    }
}
