//! A repair that a caller is waiting for: its own call, and the deadline for its reply.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};
use bytes::Bytes;
use http::Request;
use tokio::sync::{OwnedSemaphorePermit, oneshot};
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::queue::WATCH_EVERY;
use super::repair::{Audience, Repair, Stop};
use super::state::Engine;
use crate::consul::{Client, Error, PathReading, Reply, Token};
use crate::model::{Id, Kind, NodeKey};
use crate::rules::{self, Action, Agent, Intent, NodeRoute, Origin, Pause, Query, Reason, Report};
use crate::semaphore::FairPermit;

/// What a caller's own call may be held up for the sake of looking first.
pub const LOOK_TIMEOUT: Duration = Duration::from_millis(800);
/// The read of one service gets less, which leaves time to try the list instead.
const SERVICE_TIMEOUT: Duration = Duration::from_millis(300);
/// What the shim may add to Consul's own time, leaving half a second for the disk.
const REPLY_BUDGET: Duration = Duration::from_secs(2);
const LEAST_WINDOW: Duration = Duration::from_millis(300);
/// How long a repair goes on after answering.
const LINGER: Duration = Duration::from_secs(120);
const BACKOFF: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(50))
    .with_max_delay(Duration::from_secs(2))
    .with_jitter()
    .without_max_times();

/// What the caller is told. The proxy turns it into a response.
#[derive(Debug)]
pub enum Answer {
    Consul(Box<Reply>),
    Failed(Error),
    /// Success, in the form that the endpoint gives it.
    Gone,
    /// The member is dead, and the removal could not be promised.
    MemberDead,
    /// Another caller's lease has this long to run.
    Protected(Duration),
    /// Earlier calls about the same instance have not finished.
    Busy,
    /// The agent has answered none of the calls that are ahead in line.
    NoTurn,
    /// The caller had gone before the shim started, and its call might now hit another instance.
    TooLate,
    /// The shim has refused the call for a reason that the caller may not learn.
    Denied,
}

#[derive(Debug)]
pub struct Outcome {
    pub answer: Answer,
    /// The value of `X-Consul-Shim`, which names no node or instance. Empty for no header.
    pub summary: String,
}

pub type Responder = oneshot::Sender<Outcome>;

impl From<Result<Reply, Error>> for Answer {
    fn from(outcome: Result<Reply, Error>) -> Self {
        outcome.map_or_else(Self::Failed, |reply| Self::Consul(Box::new(reply)))
    }
}

impl From<Answer> for Outcome {
    fn from(answer: Answer) -> Self {
        Self {
            answer,
            summary: String::new(),
        }
    }
}

impl Outcome {
    pub fn skipped(answer: Answer, reason: Reason) -> Self {
        Self {
            answer,
            summary: Report {
                skipped: [reason].into(),
                ..Report::default()
            }
            .summary(),
        }
    }
}

struct Caller {
    /// The agent that its call is for. `None` if that is dead.
    agent: Option<Agent>,
    request: Option<Request<Bytes>>,
    /// Held until its own call has been answered.
    turn: Option<FairPermit>,
    own_answer: Option<Answer>,
    responder: Option<Responder>,
    arrived: Instant,
    /// `None` for a caller that is no longer waiting.
    look_ends: Option<Instant>,
    /// `None` until its own call has been answered, or it is clear that there will be none.
    reply_by: Option<Instant>,
    /// Room to wait out a failure after the reply.
    lingering: Option<OwnedSemaphorePermit>,
}

impl Engine {
    /// Serves a deregister that is for `addressed`. Answers through `responder`, and may go on working after that.
    pub async fn deregister(
        self: &Arc<Self>,
        intent: Intent,
        addressed: &NodeRoute,
        (mut request, token): (Request<Bytes>, Option<Token>),
        responder: Responder,
    ) {
        let agent = addressed
            .agent
            .filter(|_| !matches!(intent.origin, Origin::CatalogCall));
        let requester = intent.sender.as_ref().and_then(|it| it.address).into();
        let turn = match self.admit(agent, requester).await {
            Ok(turn) => turn,
            Err(refusal) => return drop(responder.send(refusal.into())),
        };
        let (arrived, mut repair) = (Instant::now(), Repair::new(self, intent, token));
        if let (Origin::AgentCall { .. }, Some(agent)) = (&repair.intent.origin, addressed.agent) {
            // If this fails, so will the look that follows, and that is reported.
            let _ = timeout(
                LOOK_TIMEOUT / 2,
                read_id_as_agent_does(&mut repair, agent, &mut request),
            )
            .await;
        }
        let mut caller = Caller {
            agent: addressed.agent,
            request: Some(request),
            turn,
            own_answer: None,
            responder: Some(responder),
            arrived,
            look_ends: repair
                .intent
                .caller
                .gone_before
                .is_none()
                .then(|| Instant::now() + LOOK_TIMEOUT),
            reply_by: None,
            lingering: None,
        };
        caller.see_through(&mut repair).await;
        repair.log();
    }

    /// Sends a caller's request as it is.
    pub async fn forward(&self, site: &NodeRoute, request: Request<Bytes>) -> Answer {
        match site.agent {
            Some(agent) => self.client(agent).relay(request).await.into(),
            None => Answer::MemberDead,
        }
    }
}

impl Caller {
    async fn see_through(&mut self, repair: &mut Repair) {
        let mut backoff = BACKOFF.build();
        loop {
            let pause = match repair.run(self).await {
                Stop::Done => break,
                Stop::Busy if self.reply_by.is_none() => return self.send(Answer::Busy.into()),
                Stop::Wait(Pause::Failed(error)) => {
                    repair.progress.report.error = Some(error.to_string());
                    backoff.next()
                }
                Stop::Busy | Stop::Wait(_) => None,
            };
            self.wait_for(repair, sleep(pause.unwrap_or(WATCH_EVERY)))
                .await;
            let is_overdue = self.reply_by.is_some_and(|it| it.elapsed() > LINGER);
            if self.responder.is_none() {
                self.lingering = self
                    .lingering
                    .take()
                    .or_else(|| repair.engine.lingering.clone().try_acquire_owned().ok());
                if self.lingering.is_none() || is_overdue {
                    return repair.queue(rules::when_giving_up).await;
                }
            }
            repair.start_again();
        }
        let report = &mut repair.progress.report;
        if ![Reason::LinkRefused, Reason::CopyLeft]
            .iter()
            .any(|it| report.skipped.contains(it))
        {
            report.actions.remove(&Action::Partial);
        }
        self.reply(repair).await;
    }

    async fn reply(&mut self, repair: &mut Repair) {
        repair.facts.has_replied = true;
        if self.responder.is_none() {
            return;
        }
        if let Some(public) = repair.report_for_a_stranger().await {
            repair.public_outcome = Some(public.outcome());
            let unsent = if self.agent.is_some() {
                Answer::Denied
            } else {
                Answer::MemberDead
            };
            let answer = self.own_answer.take().unwrap_or(unsent);
            return self.send(Outcome {
                answer,
                summary: public.summary(),
            });
        }
        let answer = match repair.progress.answer.clone() {
            rules::Answer::TooLate => Some(Answer::TooLate),
            _ if repair.policy.dry_run => None,
            rules::Answer::Consuls => None,
            rules::Answer::Gone => Some(Answer::Gone),
            rules::Answer::Failed(Error::Refused(reply)) => Some(Answer::Consul(reply)),
            rules::Answer::Failed(error) => Some(Answer::Failed(error)),
            rules::Answer::MemberDead => Some(Answer::MemberDead),
            rules::Answer::Protected(remaining) => Some(Answer::Protected(remaining)),
        };
        let answer = answer
            .or(self.own_answer.take())
            .unwrap_or(Answer::MemberDead);
        self.send(Outcome {
            answer,
            summary: repair.progress.report.summary(),
        });
    }

    fn send(&mut self, outcome: Outcome) {
        // The caller may have hung up, which changes nothing.
        self.responder.take().map(|it| it.send(outcome));
    }
}

impl Audience for Caller {
    async fn wait_for<T>(&mut self, repair: &mut Repair, step: impl Future<Output = T>) -> T {
        let mut step = pin!(step);
        if let (Some(deadline), Some(_)) = (self.reply_by, &self.responder) {
            if let Ok(outcome) = timeout_at(deadline, &mut step).await {
                return outcome;
            }
            repair.progress.did(Action::Partial);
            repair.queue(rules::when_unfinished).await;
            self.reply(repair).await;
        }
        step.await
    }

    fn patience(&self, query: &Query) -> Option<Duration> {
        let left = self.look_ends?.saturating_duration_since(Instant::now());
        self.reply_by.is_none().then(|| {
            if matches!(query, Query::Service(..)) {
                left.min(SERVICE_TIMEOUT)
            } else {
                left
            }
        })
    }

    fn note_locked(&mut self, _: &Repair, waited: Duration) {
        self.look_ends = self.look_ends.map(|at| at + waited);
        if self.agent.is_none() {
            self.reply_by
                .get_or_insert_with(|| Instant::now() + REPLY_BUDGET);
        }
    }

    async fn forward(&mut self, repair: &mut Repair) {
        let (engine, held_up) = (&repair.engine, self.arrived.elapsed());
        let outcome = match self.agent.zip(self.request.take()) {
            Some((agent, request)) => {
                let outcome = relay(engine, &engine.client(agent), &repair.intent, request).await;
                outcome.inspect_err(|error| engine.note_failure(agent, error))
            }
            None => Err(Error::Unusable("the call has been sent already".to_owned())),
        };
        self.turn = None;
        repair.facts.own_call = Some(outcome.as_ref().map(Reply::verdict).map_err(Error::clone));
        self.own_answer = Some(outcome.into());
        self.reply_by =
            Some(Instant::now() + REPLY_BUDGET.saturating_sub(held_up).max(LEAST_WINDOW));
    }
}

async fn relay(
    engine: &Engine,
    agent: &Client,
    intent: &Intent,
    request: Request<Bytes>,
) -> Result<Reply, Error> {
    let (Origin::AgentCall { .. }, NodeKey::Node(node)) = (&intent.origin, &intent.site.home)
    else {
        return agent.relay(request).await;
    };
    let sent_at = Instant::now();
    tokio::select! {
        biased;
        reply = agent.relay(request) => reply,
        // A machine that is switched off does not even refuse.
        () = engine.cluster.until_dead(node) => Err(Error::Timeout(sent_at.elapsed())),
    }
}

/// Some agents decode the path twice, so that `a%2541` reaches `aA` and not
/// `a%41`. The call is about the ID as sent, unless only the other reading exists.
async fn read_id_as_agent_does(
    repair: &mut Repair,
    agent: Agent,
    request: &mut Request<Bytes>,
) -> Result<(), Error> {
    let (client, is_dry_run) = (repair.reader().client(agent), repair.policy.dry_run);
    let key = &mut repair.intent.key;
    match client.path_reading(&key.id).await? {
        PathReading::AsSent => {}
        PathReading::Malformed if is_dry_run => {}
        PathReading::Other(id)
            if is_dry_run
                || !exists(&client, key.kind, &key.id).await?
                    && exists(&client, key.kind, &id).await? =>
        {
            key.id = id
        }
        PathReading::Other(_) | PathReading::Malformed => {
            let path = client.deregister_path(key.kind, &key.id).await?;
            let query = request
                .uri()
                .query()
                .map(|query| format!("?{query}"))
                .unwrap_or_default();
            *request.uri_mut() = (path + &query).parse().map_err(|_| Error::Unaddressable)?;
        }
    }
    Ok(())
}

async fn exists(agent: &Client, kind: Kind, id: &Id) -> Result<bool, Error> {
    Ok(match kind {
        Kind::Service => agent.agent_service(id).await?.is_some(),
        Kind::Check => agent.agent_check(id).await?.is_some(),
    })
}
