//! One repair in progress: whose it is, what it holds, and when it must answer.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use backon::{ExponentialBuilder, Retryable};
use parking_lot::Mutex;
use tokio::time::{Instant, timeout, timeout_at};

use super::order::{Hold, Witness};
use super::report::{Action, Answer, Outcome, Reason, Report};
use super::{Call, Repairer, Responder};
use crate::consul::{Client, Error, Token};
use crate::model::{Instance, Key, NodeName};
use crate::store::Fingerprint;

/// What the shim may add to Consul's own time, leaving half a second for the disk.
const REPLY_BUDGET: Duration = Duration::from_secs(2);
const LEAST_WINDOW: Duration = Duration::from_millis(300);
/// Lookups on the first try hold up others, so they are cut shorter than later ones.
const FIRST_LOOKUP_TIMEOUT: Duration = Duration::from_secs(1);
pub(super) const STEP_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a repair goes on, and so keeps a caller's token in memory, after answering.
const LINGER: Duration = Duration::from_secs(120);
const BACKOFF: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(50))
    .with_max_delay(Duration::from_secs(2))
    .with_jitter()
    .without_max_times();

/// A node, and the way to its agent.
#[derive(Clone, Default)]
pub struct Site {
    pub node: NodeName,
    pub node_id: String,
    /// `None` if it is dead or has none, or if only its catalog rows are concerned.
    pub agent: Option<Client>,
    pub is_own: bool,
}

/// On whose authority removals are sent.
#[derive(Clone, Default)]
pub struct Actor {
    pub token: Option<Token>,
    /// Of the token that asked for the removal, for the ledger's rule.
    pub fingerprint: Option<Fingerprint>,
    /// For owner protection. Background work is nobody's.
    pub owner: Option<Fingerprint>,
}

pub struct Job<'r> {
    pub(super) repairer: &'r Repairer,
    pub(super) actor: Actor,
    pub(super) subject: Key,
    /// The call came in forward-proxy mode.
    pub(super) is_forwarded: bool,
    kind: &'static str,
    started: Instant,
    witness: Witness,
    /// Shared with writes in flight, which keep it until they end.
    hold: Mutex<Option<Arc<Hold>>>,
    /// After a failure the job holds keys only while it writes.
    patient: AtomicBool,
    pub(super) report: Mutex<Report>,
    answer: Mutex<Option<Answer>>,
    /// Removals that an agent accepted and whose rows are not yet known to be gone.
    pub(super) unverified: Mutex<Vec<(Site, Instance)>>,
}

impl Repairer {
    pub(super) fn actor(&self, call: &Call) -> Actor {
        let secret = call.token.as_ref().map_or(&[][..], Token::expose);
        Actor {
            token: call.token.clone(),
            fingerprint: self.fingerprint(call.token.as_ref()),
            owner: Some(self.store.fingerprint(&[secret, &call.origin])),
        }
    }

    pub(super) async fn hold(&self, keys: impl IntoIterator<Item = Key>) -> Option<Hold> {
        timeout(self.policy.write_timeout, self.order.hold(keys)).await.ok()
    }
}

impl<'r> Job<'r> {
    pub(super) fn new(repairer: &'r Repairer, kind: &'static str, call: &Call, subject: Key) -> Self {
        Self {
            is_forwarded: call.is_forwarded,
            patient: AtomicBool::new(false),
            ..Self::in_background(repairer, kind, repairer.actor(call), subject)
        }
    }

    pub fn in_background(repairer: &'r Repairer, kind: &'static str, actor: Actor, subject: Key) -> Self {
        Self {
            repairer,
            actor,
            subject,
            is_forwarded: false,
            kind,
            started: Instant::now(),
            witness: repairer.order.witness(),
            hold: Mutex::default(),
            patient: AtomicBool::new(true),
            report: Mutex::default(),
            answer: Mutex::default(),
            unverified: Mutex::default(),
        }
    }

    /// Takes over a hold. Registers that came before it do not concern the job.
    pub(super) fn begin(&mut self, hold: Hold) {
        self.witness = self.repairer.order.witness();
        *self.hold.get_mut() = Some(Arc::new(hold));
    }

    /// Adds keys to the job's hold, if it still has one, ahead of calls that came after it.
    pub(super) async fn widen(&self, keys: impl IntoIterator<Item = Key>) {
        let Some(mut hold) = self.hold.lock().take().and_then(Arc::into_inner) else { return };
        hold.extend(keys).await;
        if !self.patient.load(Relaxed) {
            *self.hold.lock() = Some(Arc::new(hold));
        }
    }

    pub fn did(&self, action: Action) {
        self.report.lock().actions.insert(action);
    }

    pub fn skip(&self, reason: Reason) {
        self.report.lock().skipped.insert(reason);
    }

    pub(super) fn lookup_failed(&self, error: &Error) {
        self.skip(match error {
            Error::Unaddressable => Reason::Unaddressable,
            _ if error.is_denial() => Reason::PartialView,
            _ => Reason::LookupFailed,
        });
        self.report.lock().error = Some(error.to_string());
    }

    /// Replaces what the caller will be told, which starts as Consul's own reply.
    pub(super) fn tell(&self, answer: impl Into<Answer>) {
        if !self.repairer.policy.dry_run {
            *self.answer.lock() = Some(answer.into());
        }
    }

    /// On Enterprise a call without a namespace takes its token's, so another
    /// token could reach another instance.
    pub(super) fn fallback_token(&self) -> Result<Token, Reason> {
        let cluster = &self.repairer.cluster;
        let token = cluster.fallback_token().ok_or(Reason::FallbackTokenFile)?;
        let from_token = self.actor.fingerprint.is_some() && self.subject.scope.namespace.is_none();
        if from_token && cluster.identity().is_some_and(|it| it.enterprise && it.acls) {
            return Err(Reason::ImplicitNamespace);
        }
        Ok(token)
    }

    /// A client for lookups at this agent.
    pub fn reader(&self, agent: &Client) -> Client {
        let limit = if self.patient.load(Relaxed) { STEP_TIMEOUT } else { FIRST_LOOKUP_TIMEOUT };
        let tokens = self.fallback_token().into_iter().chain(self.actor.token.clone());
        agent.with_any_token(tokens).in_scope(&self.subject.scope).within(limit)
    }

    /// A client for lookups in the catalog.
    pub fn catalog(&self) -> Client {
        self.reader(&self.repairer.cluster.agent)
    }

    /// Whether this instance, or the job's subject, was registered after the job began.
    pub(super) fn is_superseded(&self, key: &Key) -> bool {
        self.witness.saw_register(key) || self.witness.saw_register(&self.subject)
    }

    /// Holds `keys` for a write. `None` if one was registered since the job
    /// looked, in which case its facts are out of date.
    pub(super) async fn guard(&self, keys: &[Key]) -> Option<Arc<Hold>> {
        let current = self.hold.lock().take().filter(|hold| keys.iter().all(|key| hold.covers(key)));
        let hold = match current {
            Some(hold) => hold,
            None => Arc::new(self.repairer.hold(keys.iter().cloned()).await?),
        };
        if !self.patient.load(Relaxed) {
            *self.hold.lock() = Some(hold.clone());
        }
        (!keys.iter().any(|key| self.is_superseded(key))).then_some(hold)
    }

    /// Repeats a step for as long as its failure may pass. The job's deadline ends it.
    pub(super) async fn persist<T, F>(&self, step: impl FnMut() -> F) -> Result<T, Error>
    where
        F: Future<Output = Result<T, Error>>,
    {
        let step_back = |error: &Error, _: Duration| {
            self.report.lock().error = Some(error.to_string());
            self.let_others_go();
        };
        step.retry(BACKOFF).when(Error::is_transient).notify(step_back).await
    }

    /// Holds `keys` until [`Self::let_others_go`]. False if one was registered since the job began.
    pub(super) async fn keep(&self, keys: &[Key]) -> bool {
        self.patient.store(false, Relaxed);
        self.guard(keys).await.is_some()
    }

    pub(super) fn let_others_go(&self) {
        self.patient.store(true, Relaxed);
        self.hold.lock().take();
    }

    /// Runs what follows the caller's own call, and answers when that ends or
    /// time is up. `held_up` is how long the shim has delayed the caller already.
    pub(super) async fn conclude(
        &self,
        own: Answer,
        held_up: Duration,
        responder: Responder,
        work: impl Future<Output = Result<(), Error>>,
    ) {
        *self.answer.lock() = Some(own);
        let mut work = pin!(work);
        let deadline = Instant::now() + REPLY_BUDGET.saturating_sub(held_up).max(LEAST_WINDOW);
        if let Ok(ended) = timeout_at(deadline, &mut work).await {
            self.end(ended);
            return self.respond(responder);
        }
        self.let_others_go();
        self.did(Action::Partial);
        let answer_now = async {
            self.queue_unverified().await;
            self.respond(responder);
        };
        let go_on = async {
            let _room = self.repairer.lingering.try_acquire().ok()?;
            timeout(LINGER, work).await.ok()
        };
        match tokio::join!(answer_now, go_on).1 {
            Some(ended) => {
                let mut report = self.report.lock();
                if !report.skipped.contains(&Reason::LinkRefused) {
                    report.actions.remove(&Action::Partial);
                }
                drop(report);
                self.end(ended);
            }
            None => self.log(),
        }
    }

    fn end(&self, ended: Result<(), Error>) {
        if let Err(error) = ended {
            self.lookup_failed(&error);
        }
        self.let_others_go();
        self.log();
    }

    pub fn log(&self) {
        let repair = self.report.lock().describe(self.kind, &self.subject, self.started.elapsed());
        self.repairer.journal.record(repair);
    }

    fn respond(&self, responder: Responder) {
        if let Some(answer) = self.answer.lock().take() {
            super::answer(responder, Outcome { answer, summary: self.report.lock().summary() });
        }
    }
}
