//! One repair, its attempts, and the locks that keep other calls out of them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, timeout};

use crate::consul::{Error, Listing, Node, Token};
use crate::engine::shared::engine::Engine;
use crate::engine::shared::locks::{ChangeCursor, KeyGuard};
use crate::engine::shared::wait::{Attempt, Wait};
use crate::model::{Endpoint, Id, Instance, Key, Kind, NodeKey, NodeName, Probe};
use crate::rules::deregister::disclosure::Concerned;
use crate::rules::removal::target::Removed;
use crate::rules::{Action, Agent, AgentStatus, Intent, Policy, Reason, Report};
use crate::store::{Record, Tables};

pub struct Repair {
    pub engine: Arc<Engine>,
    pub intent: Intent,
    /// What is sent as the caller's token. Background work has the one that its proof allows.
    pub token: Option<Token>,
    pub started: Instant,
    pub account: Mutex<Account>,
    /// What has left, and is still to be followed by its links and cleared from the catalog.
    pub unfinished: Mutex<BTreeMap<Key, Unfinished>>,
    pub(super) known: Mutex<Known>,
    policy: Mutex<Arc<Policy>>,
    locking: Mutex<Locking>,
}

#[derive(Clone)]
pub struct Unfinished {
    pub removed: Removed,
    pub takes_links: bool,
    /// The repair has started again since, so the ID may be back.
    pub is_old: bool,
    /// Its agent is dead, and the removal is queued for its return.
    pub is_promised: bool,
}

/// What the repair has done so far.
#[derive(Default)]
pub struct Account {
    pub report: Report,
    /// Where the instance that the intent is about has been found.
    pub node: Option<NodeKey>,
    /// The links that have been dealt with, whether they went or not.
    pub links: BTreeSet<Key>,
    /// The removals that are on disk, and wait for this repair to end before the queue tries them.
    pub handed_over: BTreeSet<Key>,
    /// What a dry run has only pretended to remove.
    pub pretended: BTreeSet<Key>,
    /// Consul has accepted a removal, which shows the caller's right.
    pub was_accepted: bool,
    /// Set if Consul has called the caller's token dead, which is then not tried again.
    pub dead_token_refusal: Option<Error>,
    /// Once the caller has been answered, whether that was a success.
    pub was_acknowledged: Option<bool>,
    /// No rule needs an instance's tags, and they cannot be read once it has gone.
    pub tags: BTreeMap<Instance, Vec<String>>,
    /// The names of the services that it has set out to remove.
    pub services: BTreeSet<String>,
    /// The instances under the caller's ID that it has read of, perhaps with the shim's own token.
    pub seen: BTreeSet<Concerned>,
    /// The outcome that its caller was shown, if that may not know the real one. Anybody can read the metrics.
    pub public_outcome: Option<&'static str>,
}

/// What this attempt has read, so that a last look costs nothing if the answer cannot have changed.
#[derive(Default)]
pub(super) struct Known {
    pub on_agent: BTreeMap<(Agent, Kind, Id), Option<Instance>>,
    pub proxies: BTreeMap<(Agent, Id), Listing<Instance>>,
    pub probes: BTreeMap<Vec<Endpoint>, Probe>,
    /// A failure is kept too, or each step would wait for a lost leader anew.
    pub entries: BTreeMap<(NodeName, Id), Result<Listing<Node>, Error>>,
}

struct Locking {
    guard: Option<KeyGuard>,
    since_start: ChangeCursor,
    since_attempt: ChangeCursor,
}

impl Repair {
    pub fn new(engine: &Arc<Engine>, intent: Intent, token: Option<Token>) -> Self {
        let locking = Locking {
            guard: None,
            since_start: engine.cursor(),
            since_attempt: engine.cursor(),
        };
        Self {
            engine: engine.clone(),
            intent,
            token,
            started: Instant::now(),
            account: Mutex::default(),
            unfinished: Mutex::default(),
            known: Mutex::default(),
            policy: Mutex::new(engine.policy.get()),
            locking: Mutex::new(locking),
        }
    }

    /// Runs `work`, and again from its top each time that another call overtakes it.
    pub async fn attempt<T, F: Future<Output = Attempt<T>>>(
        &self,
        work: impl Fn() -> F,
    ) -> Attempt<T> {
        loop {
            match work().await {
                Err(Wait::Overtaken) => self.start_again(),
                outcome => return outcome,
            }
        }
    }

    pub fn start_again(&self) {
        *self.known.lock() = Known::default();
        self.locking.lock().since_attempt = self.engine.cursor();
        self.unfinished
            .lock()
            .values_mut()
            .for_each(|unfinished| unfinished.is_old = true);
    }

    /// Keeps other calls away from these instances too. Fails if one has had any of them during this attempt.
    pub async fn lock(&self, keys: Vec<Key>) -> Attempt {
        let held = self.locking.lock().guard.take();
        let taking = async {
            match held {
                Some(guard) if keys.iter().all(|key| guard.covers(key)) => guard,
                Some(mut guard) => {
                    guard.extend(keys).await;
                    guard
                }
                None => self.engine.locks.lock(keys).await,
            }
        };
        let guard = timeout(self.engine.lock_timeout.get(), taking)
            .await
            .map_err(|_| Wait::Busy)?;
        let mut locking = self.locking.lock();
        let is_overtaken = guard
            .keys()
            .any(|key| locking.since_attempt.saw_change(key));
        locking.guard = Some(guard);
        if is_overtaken {
            Err(Wait::Overtaken)
        } else {
            Ok(())
        }
    }

    /// For a wait. The agent may gain or lose an instance meanwhile, so it is asked again.
    pub fn let_others_go(&self) {
        let mut locking = self.locking.lock();
        if let Some(guard) = locking.guard.take() {
            locking.since_attempt.release(guard);
        }
        let mut known = self.known.lock();
        known.on_agent.clear();
        known.proxies.clear();
        known.probes.clear();
    }

    /// Registers that came before the caller's own call do not concern the repair.
    pub fn count_registers_from_now(&self) {
        self.locking.lock().since_start = self.engine.cursor();
    }

    /// If so, the ID is a new instance's, which is none of this repair's business.
    pub fn is_registered_again(&self, key: &Key) -> bool {
        self.locking.lock().since_start.saw_register(key)
    }

    /// Whether a link is needed after all: what it follows is back, or it has gained another proxy.
    pub fn is_linked_again(&self, key: &Key, follows: Option<&Id>) -> bool {
        let cursor = &self.locking.lock().since_start;
        follows.is_some_and(|leader| {
            cursor.saw_register(&key.neighbour(leader)) || cursor.saw_new_proxy(key)
        })
    }

    /// A reload applies from the next step on. A dry run stays one, since what it has pretended is still there.
    pub fn policy(&self) -> Arc<Policy> {
        let mut policy = self.policy.lock();
        if !policy.dry_run {
            *policy = self.engine.policy.get();
        }
        policy.clone()
    }

    pub fn status(&self) -> AgentStatus {
        self.engine.agent_status_in(&self.intent.key.scope)
    }

    pub fn tables<T>(&self, read: impl FnOnce(&Tables) -> T) -> T {
        self.engine.read(read)
    }

    pub fn record(&self, key: &Key) -> Record {
        self.tables(|tables| tables.record(key).clone())
    }

    /// For how long the instance has been in question.
    pub fn age(&self) -> Duration {
        self.intent.since.age(self.engine.now())
    }

    /// Whether it has chosen anything to remove.
    pub fn has_set_out(&self) -> bool {
        self.account.lock().node.is_some()
    }

    pub fn did(&self, action: Action) {
        self.account.lock().report.actions.insert(action);
    }

    pub fn skip(&self, reason: Reason) {
        self.account.lock().report.skipped.insert(reason);
    }

    pub fn has_skipped(&self, reason: Reason) -> bool {
        self.account.lock().report.skipped.contains(&reason)
    }

    pub fn note_failed_lookup(&self, error: &Error) {
        self.account.lock().report.note_failed_lookup(error);
    }

    pub fn note_error(&self, error: String) {
        self.account.lock().report.error = Some(error);
    }
}
