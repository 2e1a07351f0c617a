//! The loop that serves every removal: decide, take the step, and again.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::locks::{ChangeCursor, KeyGuard};
use super::reads::Reader;
use super::state::Engine;
use crate::consul::{self, Client, Error, Token, Verdict};
use crate::model::{Instance, Key};
use crate::rules::disclosure::{self, Concerned};
use crate::rules::{
    self, Agent, Credential, Fact, Facts, Intent, Locks, Origin, Pause, Place, Progress,
};
use crate::rules::{Policy, Query, Reason, Removal, Situation, Step};
use crate::semaphore::{FairPermit, Requester};
use crate::store::{Change, Durability, Proof, Work};

/// A repair lets other calls at its instances when a read takes longer than this.
const READ_UNDER_LOCK: Duration = Duration::from_secs(1);
/// A removal keeps its locks until it is answered, so it is given up on sooner than a read.
const SEND_TIMEOUT: Duration = Duration::from_secs(5);
/// A removal that has waited longer for its turn is decided again, on fresh facts.
const FACTS_LAST_FOR: Duration = Duration::from_secs(5);
/// With this many repairs waiting, sparing Consul a read gains each of them more than hurrying would.
const STORM: usize = 16;

pub(super) struct Repair {
    pub engine: Arc<Engine>,
    pub policy: Arc<Policy>,
    pub intent: Intent,
    pub facts: Facts,
    pub progress: Progress,
    token: Option<Token>,
    guard: Option<KeyGuard>,
    /// Its turn to send a removal, which it has waited for and not yet used.
    turn: Option<(Place, FairPermit)>,
    since_start: ChangeCursor,
    since_facts: ChangeCursor,
    reading: BTreeMap<Query, AbortOnDropHandle<Fact>>,
    /// What a dry run has only pretended to remove.
    pub pretended: BTreeSet<Key>,
    pub tags: BTreeMap<Instance, Vec<String>>,
    /// The instances under the caller's ID that the shim has read of, perhaps with its own token.
    pub seen: BTreeSet<Concerned>,
    /// The outcome that its caller was shown, if that may not know the real one. Anybody can read the metrics.
    pub public_outcome: Option<&'static str>,
    pub started: Instant,
}

/// Whoever is waiting for a repair. Background work has nobody.
pub(super) trait Audience {
    /// Waits for a step, and does whatever falls due meanwhile.
    async fn wait_for<T>(&mut self, _: &mut Repair, step: impl Future<Output = T>) -> T {
        step.await
    }

    /// How long a read may hold up a call that has yet to be forwarded.
    fn patience(&self, _: &Query) -> Option<Duration> {
        None
    }

    fn note_locked(&mut self, _: &Repair, _waited: Duration) {}

    async fn forward(&mut self, repair: &mut Repair) {
        repair.facts.own_call = Some(Ok(Verdict::Rejected));
    }
}

pub(super) struct Nobody;

impl Audience for Nobody {}

/// Why the loop has stopped.
pub(super) enum Stop {
    Done,
    Wait(Pause),
    /// Other calls have kept its instances locked for too long.
    Busy,
}

impl Locks for Repair {
    fn holds(&self, key: &Key) -> bool {
        self.guard.as_ref().is_some_and(|it| it.covers(key))
    }

    fn saw_register(&self, key: &Key) -> bool {
        self.since_start.saw_register(key)
    }

    fn saw_new_proxy(&self, key: &Key) -> bool {
        self.since_start.saw_new_proxy(key)
    }
}

impl Repair {
    /// `token` is sent as the caller's.
    pub fn new(engine: &Arc<Engine>, intent: Intent, token: Option<Token>) -> Self {
        Self {
            engine: engine.clone(),
            policy: engine.policy.get(),
            intent,
            facts: Facts::default(),
            progress: Progress::default(),
            token,
            guard: None,
            turn: None,
            since_start: engine.cursor(),
            since_facts: engine.cursor(),
            reading: BTreeMap::new(),
            pretended: BTreeSet::new(),
            tags: BTreeMap::new(),
            seen: BTreeSet::new(),
            public_outcome: None,
            started: Instant::now(),
        }
    }

    pub async fn run(&mut self, audience: &mut impl Audience) -> Stop {
        let stop = loop {
            match self.decide(rules::next) {
                Step::Lock(keys) => {
                    if !self.lock(keys, audience).await {
                        break Stop::Busy;
                    }
                }
                Step::Read(query, others) => self.read(query, others, audience).await,
                Step::Forward(others) => {
                    // Registers that came before the caller's own call do not concern the repair.
                    self.since_start = self.engine.cursor();
                    others.iter().for_each(|query| self.start_read(query, None));
                    audience.forward(self).await;
                    self.forget_what_a_removal_changes();
                }
                Step::Send(removal) if self.policy.dry_run => self.pretend(removal),
                Step::Send(removal) => match self.take_turn(&removal.place) {
                    Some(turn) => self.send(removal, turn, audience).await,
                    None if self.wait_for_turn(removal.place, audience).await => {}
                    None => break Stop::Busy,
                },
                Step::Commit(changes, durability) => {
                    let saved = self.commit(changes, durability);
                    let unsaved = audience.wait_for(self, saved).await;
                    self.facts.unsaved.extend(unsaved);
                }
                Step::Wait(pause) => break Stop::Wait(pause),
                Step::Done => break Stop::Done,
            }
        };
        (self.guard, self.turn) = (None, None);
        self.reading.clear();
        stop
    }

    /// Forgets every fact, after a wait or because another call has touched an instance.
    pub fn start_again(&mut self) {
        self.facts.start_again();
        self.reading.clear();
        self.since_facts = self.engine.cursor();
    }

    /// Queues what would be left undone if the process ended now.
    pub async fn queue(&mut self, what_is_left: fn(&Situation, &mut Progress) -> Step) {
        while let Step::Commit(changes, durability) = self.decide(what_is_left) {
            let unsaved = self.commit(changes, durability).await;
            self.facts.unsaved.extend(unsaved);
        }
    }

    pub fn reader(&self) -> Reader {
        let is_background =
            !self.intent.is_call() && !matches!(self.intent.origin, Origin::Command { .. });
        Reader {
            engine: self.engine.clone(),
            callers_token: self.token.clone(),
            scope: self.intent.key.scope.clone(),
            is_unhurried: is_background || self.engine.waiting_repairs() >= STORM,
        }
    }

    fn decide(&mut self, rule: fn(&Situation, &mut Progress) -> Step) -> Step {
        // A reload applies from the next step on. A dry run stays one, since what it has pretended is still there.
        if !self.policy.dry_run {
            self.policy = self.engine.policy.get();
        }
        let mut progress = std::mem::take(&mut self.progress);
        let step = self.in_situation(|situation| rule(situation, &mut progress));
        self.progress = progress;
        self.note_departures();
        step
    }

    pub fn in_situation<T>(&self, judge: impl FnOnce(&Situation) -> T) -> T {
        let standing = &self.engine.standing_in(&self.intent.key.scope);
        let Self {
            policy,
            intent,
            facts,
            ..
        } = self;
        let now = self.engine.now();
        self.engine.read(|tables| {
            judge(&Situation {
                policy,
                standing,
                intent,
                facts,
                tables,
                locks: self,
                now,
            })
        })
    }

    /// Asks Consul as the caller.
    pub fn callers_client(&self) -> Client {
        self.engine
            .cluster
            .agent
            .with_token(self.token.clone())
            .in_scope(&self.intent.key.scope)
    }

    /// False if the wait was too long.
    async fn lock(&mut self, keys: Vec<Key>, audience: &mut impl Audience) -> bool {
        let (held, locks, asked_at) =
            (self.guard.take(), self.engine.locks.clone(), Instant::now());
        let taking = async move {
            let Some(mut guard) = held else {
                return locks.lock(keys).await;
            };
            guard.extend(keys).await;
            guard
        };
        let taking = timeout(self.engine.lock_timeout.get(), taking);
        let Ok(guard) = audience.wait_for(self, taking).await else {
            return false;
        };
        if guard.keys().any(|key| self.since_facts.saw_change(key)) {
            self.start_again();
        }
        self.guard = Some(guard);
        audience.note_locked(self, asked_at.elapsed());
        true
    }

    fn start_read(&mut self, query: &Query, patience: Option<Duration>) {
        if self.facts.read.contains_key(query) || self.reading.contains_key(query) {
            return;
        }
        let copies = self
            .progress
            .copies
            .iter()
            .flatten()
            .flat_map(|it| &it.progress.targets);
        let sites = self
            .progress
            .targets
            .iter()
            .chain(copies)
            .map(|it| &it.site);
        let home = sites
            .rev()
            .find(|it| it.agent == query.agent())
            .unwrap_or(&self.intent.site)
            .home
            .clone();
        let (reader, asked) = (self.reader(), query.clone());
        let task = tokio::spawn(async move {
            let read = reader.read(&asked, &home);
            let Some(patience) = patience else {
                return read.await;
            };
            timeout(patience, read)
                .await
                .unwrap_or(Fact::Failed(Error::Timeout(patience)))
        });
        self.reading
            .insert(query.clone(), AbortOnDropHandle::new(task));
    }

    async fn read(&mut self, query: Query, others: Vec<Query>, audience: &mut impl Audience) {
        for query in [&query].into_iter().chain(&others) {
            self.start_read(query, audience.patience(query));
        }
        let Some(mut task) = self.reading.remove(&query) else {
            return;
        };
        let _counted = query.is_shared().then(|| self.engine.waiting.clone());
        let outcome = match audience
            .wait_for(self, timeout(READ_UNDER_LOCK, &mut task))
            .await
        {
            Ok(outcome) => outcome,
            Err(_) => {
                self.let_others_go();
                let outcome = audience.wait_for(self, task).await;
                if !matches!(query, Query::Service(..) | Query::ServiceWithChecks(..)) {
                    self.forget_services();
                }
                self.forget_probes();
                outcome
            }
        };
        let fact = outcome.unwrap_or_else(|error| Fact::Failed(Error::Unusable(error.to_string())));
        self.keep_tags(&fact);
        self.seen.extend(disclosure::shown_by(&fact, &self.intent));
        self.facts.read.insert(query, fact);
    }

    fn let_others_go(&mut self) {
        self.guard
            .take()
            .into_iter()
            .for_each(|guard| self.since_facts.release(guard));
        self.turn = None;
    }

    fn take_turn(&mut self, place: &Place) -> Option<FairPermit> {
        let waited_for = self
            .turn
            .take()
            .filter(|(it, _)| it == place)
            .map(|(_, turn)| turn);
        waited_for.or_else(|| self.engine.agents.removals(place).try_take(Requester::Shim))
    }

    /// Holds no lock meanwhile, so that callers' own calls go first. False if the line does not move.
    async fn wait_for_turn(&mut self, place: Place, audience: &mut impl Audience) -> bool {
        self.let_others_go();
        let (turns, patience) = (
            self.engine.agents.removals(&place),
            self.engine.lock_timeout.get(),
        );
        let (asked_at, _counted) = (Instant::now(), self.engine.waiting.clone());
        self.turn = audience
            .wait_for(self, turns.take(Requester::Shim, 1, patience))
            .await
            .map(|turn| (place, turn));
        if asked_at.elapsed() > FACTS_LAST_FOR {
            self.start_again();
        } else {
            self.forget_services();
            self.forget_probes();
            self.facts
                .read
                .retain(|query, _| !matches!(query, Query::Proxies(..)));
        }
        self.turn.is_some()
    }

    /// The agent may have gained or lost an instance during a wait, and asking again is cheap.
    fn forget_services(&mut self) {
        self.facts
            .read
            .retain(|query, _| !matches!(query, Query::Service(..) | Query::ServiceWithChecks(..)));
    }

    fn forget_probes(&mut self) {
        self.facts
            .read
            .retain(|query, _| !matches!(query, Query::Probe(_)));
    }

    fn pretend(&mut self, removal: Removal) {
        self.progress.skip(Reason::DryRun);
        self.pretended.insert(removal.key.clone());
        self.facts.sent.insert(removal, Ok(()));
    }

    async fn send(&mut self, removal: Removal, turn: FairPermit, audience: &mut impl Audience) {
        let Removal {
            key,
            place,
            credential,
            if_unchanged,
        } = removal.clone();
        let token = match credential {
            Credential::Callers => self.token.clone(),
            Credential::Fallback => self.engine.cluster.fallback_token(),
        };
        let agent = if let Place::Agent(agent) | Place::AgentsReaper(agent) = place {
            agent
        } else {
            Agent::Upstream
        };
        let client = self
            .engine
            .client(agent)
            .with_token(token)
            .in_scope(&key.scope);
        // Giving up does not stop Consul's work, so the call keeps its turn until it ends.
        let sending = tokio::spawn(async move {
            let _turn = turn;
            let reply = match (place, if_unchanged) {
                (Place::Agent(_), _) => client.deregister_at_agent(key.kind, &key.id).await?,
                (Place::AgentsReaper(_), _) => client.add_failing_check(&key.id).await?,
                (Place::Catalog(node), Some((instance, index))) => {
                    return client
                        .remove_if_unchanged(consul::Removal::Service(&node, &instance, index))
                        .await;
                }
                (Place::Catalog(node), None) => {
                    client
                        .deregister_in_catalog(&node, key.kind, &key.id)
                        .await?
                }
            };
            if reply.verdict() == Verdict::Accepted {
                Ok(())
            } else {
                Err(Error::from(reply))
            }
        });
        let outcome = audience
            .wait_for(self, timeout(SEND_TIMEOUT, sending))
            .await
            .ok()
            .and_then(Result::ok);
        let outcome = outcome.unwrap_or(Err(Error::Timeout(SEND_TIMEOUT)));
        if !matches!(removal.place, Place::Catalog(_)) {
            self.forget_what_a_removal_changes();
        }
        self.facts.sent.insert(removal, outcome);
    }

    fn forget_what_a_removal_changes(&mut self) {
        self.facts
            .read
            .retain(|query, _| query.outlasts_a_removal());
        self.reading.retain(|query, _| query.outlasts_a_removal());
    }

    /// Applies the changes at once. The future gives the removals that could not be queued after all.
    fn commit(
        &mut self,
        mut changes: Vec<Change>,
        durability: Durability,
    ) -> impl Future<Output = Vec<Key>> + use<> {
        let engine = self.engine.clone();
        if self.policy.dry_run {
            changes.retain(|change| self.is_real(change));
        }
        let mut undo = Vec::new();
        for change in &changes {
            let Change::Pending(key, Some(pending)) = change else {
                continue;
            };
            let needs_token = pending.work == Work::Confirm || pending.proof == Proof::CallersToken;
            if let (Some(token), true) = (&self.token, self.intent.is_call() && needs_token) {
                engine.keep_token(token);
            }
            // A shim without a disk still queues in memory, as long as no caller takes that for a promise.
            if durability == Durability::PowerLoss && (engine.store.has_disk() || pending.is_owed())
            {
                undo.push((
                    key.clone(),
                    engine.read(|it| it.pending.get(key).cloned()),
                    pending.clone(),
                ));
            }
        }
        engine.apply(
            changes,
            !matches!(
                self.intent.origin,
                Origin::Queue {
                    saw_return: false,
                    ..
                }
            ),
        );
        async move {
            if engine.store.save(durability).await {
                return Vec::new();
            }
            // The caller is told that nothing was queued, so nothing must be.
            undo.retain(|(key, _, queued)| engine.read(|it| it.pending.get(key) == Some(queued)));
            engine.apply(
                undo.iter()
                    .map(|(key, earlier, _)| Change::Pending(key.clone(), earlier.clone()))
                    .collect(),
                false,
            );
            undo.into_iter().map(|(key, ..)| key).collect()
        }
    }

    /// A dry run queues nothing, and forgets nothing that it has only pretended to remove.
    fn is_real(&mut self, change: &Change) -> bool {
        match change {
            Change::Pending(_, Some(_)) => {
                self.progress.skip(Reason::DryRun);
                false
            }
            Change::Pending(key, None) | Change::Ledger(key, _) | Change::History(key, _) => {
                !self.pretended.contains(key)
            }
            Change::Lease(key, _) => self.pretended.iter().all(|it| it.folded() != *key),
            Change::Link(..) | Change::LastAgent(_) => true,
        }
    }
}
