//! The course of a caller's deregister.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};
use parking_lot::Mutex;
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::{Instant, sleep, timeout_at};

use super::copies::Copies;
use super::forward::{CallersRequest, Forwarded};
use super::located::{Located, Subject};
use crate::consul::Verdict;
use crate::engine::answer::{Answer, Responder};
use crate::engine::repair::Repair;
use crate::engine::shared::engine::Engine;
use crate::engine::shared::wait::{Attempt, WATCH_EVERY, Wait};
use crate::model::{Instance, Kind};
use crate::rules::deregister::own_call::OwnCall;
use crate::rules::removal::target::{Evidence, Left, Removed, Stays, Target};
use crate::rules::{Action, Intent, Origin, Reason};

/// How long a repair goes on after answering. What is left then is the queue's.
const LINGER: Duration = Duration::from_secs(120);
const BACKOFF: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(50))
    .with_max_delay(Duration::from_secs(2))
    .with_jitter()
    .without_max_times();

impl Engine {
    /// Answers through `responder`, and may go on working after that.
    pub async fn deregister(
        self: &Arc<Self>,
        intent: Intent,
        request: CallersRequest,
        responder: Responder,
    ) {
        let requester = intent
            .sender
            .as_ref()
            .and_then(|sender| sender.address)
            .into();
        let agent = request
            .agent
            .filter(|_| !matches!(intent.origin, Origin::CatalogCall));
        let turn = match self.admit(agent, requester).await {
            Ok(turn) => turn,
            Err(refusal) => return drop(responder.send(refusal.into())),
        };
        let mut repair = Repair::new(self, intent, request.token.clone());
        let Ok(forwarded) = Box::pin(repair.forward(request, turn)).await else {
            return drop(responder.send(Answer::Busy.into()));
        };
        let deregister = Deregister {
            repair: &repair,
            forwarded: &forwarded,
            subject: Mutex::new(Subject::Sought),
            lingering: Mutex::default(),
        };
        deregister.answer_in_time(responder).await;
        repair.release_to_queue();
        repair.note_unseen_departure(&forwarded.call);
        repair.log();
    }
}

/// A deregister whose own call has been answered, or is not to be sent.
struct Deregister<'a> {
    repair: &'a Repair,
    forwarded: &'a Forwarded,
    subject: Mutex<Subject>,
    /// Room to wait out a failure after the reply.
    lingering: Mutex<Option<OwnedSemaphorePermit>>,
}

/// The repair has ended early.
enum Ended {
    /// No retry would get past a failure, which is in the report.
    Failed,
    OutOfTime,
}

impl Deregister<'_> {
    /// The repair knows nothing of the deadline. If that comes first, what is left goes to disk, and then the reply.
    async fn answer_in_time(&self, responder: Responder) {
        let repair = self.repair;
        let forwarded = self.forwarded;
        let subject = || self.subject.lock().clone();
        let mut work = pin!(async {
            let outcome = Box::pin(self.run()).await;
            repair.let_others_go();
            outcome
        });
        if timeout_at(forwarded.reply_by, &mut work).await.is_ok() {
            return repair.reply(forwarded, subject(), responder).await;
        }
        let early_reply = async {
            repair.did(Action::Partial);
            repair.hand_over_call(&forwarded.call, subject()).await;
            repair.reply(forwarded, subject(), responder).await;
        };
        match tokio::join!(biased; early_reply, work).1 {
            Err(Ended::OutOfTime) => repair.hand_over_call(&forwarded.call, subject()).await,
            _ => repair.note_it_is_complete(),
        }
    }

    async fn run(&self) -> Result<(), Ended> {
        let repair = self.repair;
        let call = &self.forwarded.call;
        let meant = match self.persist(|| self.locate()).await? {
            Located::ToRemove(target) => {
                self.set(Subject::Found(target.clone()));
                match self.persist(|| self.remove(&target)).await? {
                    Ok(removed) => self.has_left(&removed),
                    Err(why) => self.stays(why, None),
                }
            }
            Located::Removed(removed) => {
                repair.note_removed(&removed).await;
                self.has_left(&removed)
            }
            Located::Settled(instance) => {
                self.set(Subject::Gone);
                instance
            }
            Located::Copies(instance) => self.stays(Stays::Skipped, Some(instance)),
            Located::Stays(why) => self.stays(why, call.earlier.instance.clone()),
        };
        self.persist(|| repair.finish()).await?;

        if let Some(instance) = meant.filter(|instance| repair.takes_copies(call, instance)) {
            let copies = Copies::new(instance, &self.subject);
            self.persist(|| copies.remove_all(repair)).await?;
        }
        Ok(())
    }

    async fn locate(&self) -> Attempt<Located> {
        let repair = self.repair;
        let call = &self.forwarded.call;
        if let Some(why) = &self.forwarded.not_repaired {
            return Ok(Located::Stays(why.clone()));
        }
        if matches!(repair.intent.origin, Origin::CatalogCall) {
            return Box::pin(repair.locate_in_catalog(call)).await;
        }
        match (repair.intent.route.agent, repair.intent.key.kind) {
            (Some(agent), Kind::Service) => Box::pin(repair.locate_at_agent(call, agent)).await,
            (Some(agent), Kind::Check) => Box::pin(repair.locate_check(call, agent)).await,
            (None, Kind::Service) => Box::pin(repair.locate_on_dead(&repair.dead_members())).await,
            (None, Kind::Check) => Ok(Located::Stays(Stays::MemberDead)),
        }
    }

    async fn remove(&self, target: &Target) -> Attempt<Result<Removed, Stays>> {
        let repair = self.repair;
        let call = &self.forwarded.call;
        let is_catalog_call = matches!(repair.intent.origin, Origin::CatalogCall);
        let outcome = repair.remove_unrecorded(target).await?;
        let has_made_up_for_the_call = !matches!(call.verdict(), None | Some(Verdict::DeadToken))
            && outcome.as_ref().is_ok_and(|removed| {
                removed.left == Left::Agent && removed.evidence == Evidence::Accepted
            });
        // This comes before the outcome is noted, since the history tells how the instance left.
        if has_made_up_for_the_call {
            repair.did(match target.route.is_own && !is_catalog_call {
                true => Action::Retried,
                false => Action::Routed,
            });
        }
        repair.note_outcome(target, &outcome).await;
        Ok(match outcome {
            // The catalog has done what the caller asked of it.
            Err(Stays::Failed(error)) if is_catalog_call && call.was_accepted() => {
                repair.skip(Reason::LiveNode);
                repair.note_error(error.to_string());
                Err(Stays::Skipped)
            }
            outcome => outcome,
        })
    }

    /// Returns the instance, whose copies are to go.
    fn has_left(&self, Removed { target, left, .. }: &Removed) -> Option<Instance> {
        let repair = self.repair;
        let is_promised = repair
            .unfinished
            .lock()
            .get(&target.key)
            .is_some_and(|it| it.is_promised);
        if repair.intent.is_forwarded() && target.tell_on_return && !is_promised {
            // Until the removal is queued, only the caller's retries can keep the instance from coming back.
            self.set(Subject::Stays(Stays::MemberDead));
        } else if *left == Left::Unseen && target.route.name.is_none() {
            // With no look at the catalog, one 404 is all that says so.
            self.set(Subject::Stays(Stays::Skipped));
        } else {
            if *left == Left::Unseen {
                repair.did(Action::AlreadyRemoved);
            }
            self.set(Subject::Gone);
        }
        Some(target.instance.clone())
    }

    fn stays(&self, why: Stays, meant: Option<Instance>) -> Option<Instance> {
        self.set(Subject::Stays(why));
        meant
    }

    fn set(&self, subject: Subject) {
        *self.subject.lock() = subject;
    }

    /// Tries one part of the repair until it is done. Each try reads Consul afresh.
    async fn persist<T, F: Future<Output = Attempt<T>>>(
        &self,
        part: impl Fn() -> F,
    ) -> Result<T, Ended> {
        let repair = self.repair;
        let mut backoff = BACKOFF.build();
        loop {
            let pause = match repair.attempt(&part).await {
                Ok(done) => return Ok(done),
                Err(Wait::Failed(error)) if !error.is_transient() => {
                    repair.note_failed_lookup(&error);
                    return Err(Ended::Failed);
                }
                Err(Wait::Failed(error)) => {
                    repair.note_error(error.to_string());
                    backoff.next()
                }
                Err(_) => None,
            };
            repair.let_others_go();
            sleep(pause.unwrap_or(WATCH_EVERY)).await;
            if !self.may_go_on() {
                return Err(Ended::OutOfTime);
            }
            repair.start_again();
        }
    }

    fn may_go_on(&self) -> bool {
        let Some(overdue) = Instant::now().checked_duration_since(self.forwarded.reply_by) else {
            return true;
        };
        let mut lingering = self.lingering.lock();
        if lingering.is_none() {
            *lingering = self
                .repair
                .engine
                .lingering
                .clone()
                .try_acquire_owned()
                .ok();
        }
        lingering.is_some() && overdue < LINGER
    }
}

impl Repair {
    /// The log line of a repair that has outlasted its reply tells how it ended.
    fn note_it_is_complete(&self) {
        if !self.has_skipped(Reason::LinkRefused) && !self.has_skipped(Reason::CopyLeft) {
            self.account.lock().report.actions.remove(&Action::Partial);
        }
    }

    async fn hand_over_call(&self, call: &OwnCall, subject: Subject) {
        match subject {
            // An old agent's 200 for an ID that it lacks means that the caller will not ask again.
            Subject::Found(target) if call.was_accepted() && target.route.agent.is_some() => {
                self.hand_over_unsent(&target).await;
            }
            // A repeat gets its 200 before the catalog has answered, and the call that it repeats may not live to see to that.
            Subject::Sought if self.is_plain_repeat(call) => self.hand_over_repeated(call).await,
            // The agent may have said its 200 in the middle of a reload.
            Subject::Sought if call.was_accepted() && self.intent.route.agent.is_some() => {
                if let Some(instance) = call.last_seen() {
                    self.hand_over_unsent(&self.target(&self.intent.route, instance))
                        .await;
                }
            }
            // The entry has gone, and it is not known yet whether its node has an agent that restores it.
            Subject::Sought if call.was_accepted() && self.intent.key.kind == Kind::Service => {
                if let Some(entry) = call.last_seen() {
                    let target = self.target(&self.intent.route, entry);
                    self.hand_over_one(&target.has_left(Left::Catalog, Evidence::Accepted), true)
                        .await;
                }
            }
            _ => self.hand_over().await,
        }
    }
}
