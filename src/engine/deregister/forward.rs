//! The caller's own call: the look before it, the note on disk, and sending it exactly once.

use std::time::Duration;

use bytes::Bytes;
use http::Request;
use tokio::time::{Instant, timeout, timeout_at};

use crate::consul::{Client, Error, PathReading, Reply, Token, Verdict};
use crate::engine::answer::Answer;
use crate::engine::repair::Repair;
use crate::engine::shared::agents::CROWDED;
use crate::engine::shared::wait::Attempt;
use crate::model::{Id, Instance, Key, Kind, NodeKey};
use crate::rules::deregister::own_call::{self, Look, OwnCall};
use crate::rules::records::presence;
use crate::rules::removal::owners;
use crate::rules::removal::target::Stays;
use crate::rules::{Agent, Intent, Origin, Reason};
use crate::safeguard::Safeguard;
use crate::semaphore::FairPermit;
use crate::store::departures::Departure;
use crate::store::{Edit, Presence, SeenAt};
use crate::telemetry::Event;

/// What a caller's own call may be held up for the sake of looking first.
pub const LOOK_TIMEOUT: Duration = Duration::from_millis(800);
/// The read of one service gets less, which leaves time to try the list instead.
const SERVICE_TIMEOUT: Duration = Duration::from_millis(300);
const READ_BACK_TIMEOUT: Duration = Duration::from_millis(100);
/// What the shim may add to Consul's own time, leaving half a second for the disk.
const REPLY_BUDGET: Duration = Duration::from_secs(2);
const LEAST_WINDOW: Duration = Duration::from_millis(300);

pub struct CallersRequest {
    pub request: Request<Bytes>,
    pub token: Option<Token>,
    /// The agent that it is for. `None` if that is dead.
    pub agent: Option<Agent>,
}

pub struct Forwarded {
    pub call: OwnCall,
    /// What the caller gets if the shim has nothing better.
    pub answer: Answer,
    /// Set if nothing is to be repaired, whatever Consul has answered.
    pub not_repaired: Option<Stays>,
    pub reply_by: Instant,
}

impl Repair {
    /// Fails only if other calls keep the instance locked.
    pub(super) async fn forward(
        &mut self,
        CallersRequest {
            mut request, agent, ..
        }: CallersRequest,
        turn: Option<FairPermit>,
    ) -> Attempt<Forwarded> {
        if let (Origin::AgentCall { .. }, Some(agent)) = (&self.intent.origin, agent) {
            // If this fails, so will the look that follows, and that is reported.
            let _ = timeout(
                LOOK_TIMEOUT / 2,
                self.read_id_as_agent_does(agent, &mut request),
            )
            .await;
        }
        let this = &*self;
        let key = &this.intent.key;
        let (look, mut not_repaired) = this.attempt(|| this.prepare(agent)).await?;
        let is_held_back = not_repaired
            .as_ref()
            .is_some_and(|why| !matches!(why, Stays::Skipped));
        let Some(agent) = agent.filter(|_| !is_held_back) else {
            if this.intent.caller.is_scope_unknown {
                not_repaired = Some(Stays::MemberDead);
            }
            if !is_held_back {
                this.withdraw(false).await;
            }
            return Ok(Forwarded {
                call: this.own_call(look),
                answer: if agent.is_some() {
                    Answer::Denied
                } else {
                    Answer::MemberDead
                },
                not_repaired,
                reply_by: Instant::now() + REPLY_BUDGET,
            });
        };

        this.note_look(&look);
        let mut call = this.own_call(look);
        let may_remove =
            own_call::may_remove(&call.look, &call.earlier, this.status().would_know_of(key));
        if may_remove {
            this.note_presence(
                &this.intent.route,
                key,
                call.last_seen(),
                Presence::MaybeRemoved,
                this.engine.now(),
            );
        }
        if let Some(subject) = call
            .last_seen()
            .filter(|_| this.intent.route.agent.is_some() && not_repaired.is_none())
        {
            this.end_unproven_links(key, subject);
        }
        let unanswered = this
            .intent
            .route
            .agent
            .and_then(|_| this.note_unanswered(key, None));
        if may_remove || call.last_seen().is_some() {
            this.save().await;
        }

        this.count_registers_from_now();
        let held_up = this.started.elapsed();
        let reply = this.relay(agent, request).await;
        drop(turn);
        call.outcome = Some(reply.as_ref().map(Reply::verdict).map_err(Error::clone));
        this.note_reply(&call, &reply);
        if call.verdict() != Some(Verdict::Denied) {
            this.withdraw(call.was_accepted() && may_remove).await;
        }
        if !reply.as_ref().is_err_and(Error::may_have_arrived) {
            this.note_answered(key, unanswered);
        }
        if may_remove && !call.may_have_taken_effect() && !this.is_registered_again(key) {
            this.apply(vec![Edit::State(call.earlier.state.clone()).of(key)]);
        }
        let reply_by = Instant::now() + REPLY_BUDGET.saturating_sub(held_up).max(LEAST_WINDOW);
        Ok(Forwarded {
            call,
            answer: reply.into(),
            not_repaired,
            reply_by,
        })
    }

    /// Locks the instance, and looks at it unless the call is not to be repaired.
    async fn prepare(&self, addressed: Option<Agent>) -> Attempt<(Look, Option<Stays>)> {
        let intent = &self.intent;
        let key = &self.intent.key;
        let dead_members = self
            .dead_members()
            .into_iter()
            .map(|route| key.on(&route.key));
        self.lock(dead_members.chain([key.clone()]).collect())
            .await?;
        if let Some(started_at) = intent.caller.gone_before
            && !self.is_still_meant(started_at).await?
        {
            return Ok((Look::NotTaken, Some(Stays::TooLate)));
        }
        if let Some(remaining) = self.lease_against_caller() {
            return Ok((Look::NotTaken, Some(Stays::Protected(remaining))));
        }
        let is_catalog_call = matches!(intent.origin, Origin::CatalogCall);
        // Behind a load balancer, the next call may reach another agent than the last.
        let is_balanced =
            !is_catalog_call && key.node == NodeKey::ThisAgent && self.status().several_agents;
        if intent.caller.is_scope_unknown || is_balanced && Safeguard::SeveralAgents.is_on() {
            self.skip(if intent.caller.is_scope_unknown {
                Reason::ImplicitNamespace
            } else {
                Reason::SeveralAgents
            });
            return Ok((Look::NotTaken, Some(Stays::Skipped)));
        }
        let look = match addressed {
            _ if is_catalog_call => self.look_in_catalog().await,
            Some(agent) if key.kind == Kind::Service => self.look_at_agent(agent).await,
            _ => Look::NotTaken,
        };
        if let (Look::Found { instance, .. }, Kind::Service) = (&look, key.kind) {
            let _kept_or_not =
                timeout(READ_BACK_TIMEOUT, Box::pin(self.keep_named(instance))).await;
        }
        let family = match &look {
            Look::Found { instance, .. } if !is_catalog_call => instance.family_id(),
            _ => &key.id,
        };
        self.lock(vec![
            key.clone(),
            Key {
                id: family.clone(),
                ..key.clone()
            },
        ])
        .await?;
        Ok((look, None))
    }

    /// Reads back what did not come through the shim, in case its deregister is a mistake. A storm does not wait for that.
    async fn keep_named(&self, instance: &Instance) -> Attempt {
        let Intent { key, route, .. } = &self.intent;
        let is_busy =
            self.engine.waiting_repairs() > 0 || self.status().services_on_agent > CROWDED;
        if is_busy || self.definition_of(key, instance).is_some() {
            return Ok(());
        }
        match (route.agent, &route.name) {
            (Some(agent), _) => {
                if let Some((entry, checks)) = self.service_with_checks(agent, &key.id).await? {
                    self.keep_definition(agent, key, &entry, &checks).await?;
                }
            }
            (None, Some(node)) => {
                if self
                    .entries(node, &key.id)
                    .await?
                    .node
                    .is_some_and(|node| !node.has_had_an_agent())
                {
                    self.keep_entry(key, node, instance).await?;
                }
            }
            (None, None) => {}
        }
        Ok(())
    }

    fn lease_against_caller(&self) -> Option<Duration> {
        let policy = self.policy();
        let intent = &self.intent;
        let now = self.engine.now();
        let lease = self.tables(|tables| {
            owners::lease_of_another(&policy, tables, &intent.key, intent.caller, now)
        });
        let remaining = lease.filter(|_| matches!(intent.origin, Origin::CatalogCall))?;
        self.skip(Reason::OwnerProtected);
        // A pause must not lead to removals, so it leaves this refusal in force.
        if policy.is_set_to_dry_run {
            self.skip(Reason::DryRun);
        }
        (!policy.is_set_to_dry_run).then_some(remaining)
    }

    async fn look_at_agent(&self, agent: Agent) -> Look {
        let key = &self.intent.key;
        let ends_at = Instant::now() + LOOK_TIMEOUT;
        let sidecar_id = key.id.nested_sidecar();
        let look_for = async |id: &Id| {
            let ends_at = ends_at.min(Instant::now() + SERVICE_TIMEOUT);
            let entry = self.by(ends_at, self.service(agent, id)).await?;
            Ok::<_, Error>(entry.map(|entry| entry.instance))
        };
        // The record tells whether the second read is likely to be needed.
        let record = self.record(key);
        let may_be_a_parent = record.is_present()
            && record
                .instance
                .is_some_and(|known| known.destination.is_none());
        let early_sidecar = async {
            if may_be_a_parent {
                Some(look_for(&sidecar_id).await)
            } else {
                None
            }
        };
        let (found, early_sidecar) = tokio::join!(biased; look_for(&key.id), early_sidecar);
        let found = match found {
            Ok(found) => found,
            Err(error) => match self.look_in_list(agent, ends_at).await {
                Some(found) => found,
                None => return Look::Failed(error),
            },
        };
        let Some(instance) = found else {
            return Look::Absent;
        };
        let nested_sidecar = match early_sidecar {
            _ if instance.destination.is_some() => None,
            Some(sidecar) => sidecar.ok().flatten(),
            None => look_for(&sidecar_id).await.ok().flatten(),
        };
        Look::Found {
            instance,
            nested_sidecar,
        }
    }

    /// An agent that is syncing with a stalled server lists its services, but does not answer for one.
    /// The outer `None` means that the list cannot tell either.
    async fn look_in_list(&self, agent: Agent, ends_at: Instant) -> Option<Option<Instance>> {
        let id = &self.intent.key.id;
        let listing = self
            .by(ends_at, self.services_called(agent, id))
            .await
            .ok()?;
        let found = listing
            .items
            .into_iter()
            .map(|entry| entry.instance)
            .find(|instance| instance.id == *id);
        (found.is_some() || !listing.partial && self.status().sees_all).then_some(found)
    }

    async fn look_in_catalog(&self) -> Look {
        match self
            .by(Instant::now() + LOOK_TIMEOUT, self.named_entry())
            .await
        {
            Ok(Some(instance)) => Look::Found {
                instance,
                nested_sidecar: None,
            },
            Ok(None) => Look::Absent,
            Err(error) => Look::Failed(error),
        }
    }

    /// A caller that has gone is in no hurry.
    async fn by<T>(
        &self,
        deadline: Instant,
        read: impl Future<Output = Result<T, Error>>,
    ) -> Result<T, Error> {
        if self.intent.caller.gone_before.is_some() {
            return read.await;
        }
        let patience = deadline.saturating_duration_since(Instant::now());
        timeout_at(deadline, read)
            .await
            .unwrap_or(Err(Error::Timeout(patience)))
    }

    /// Seeing an instance again resets its state.
    fn note_look(&self, look: &Look) {
        let key = &self.intent.key;
        let route = &self.intent.route;
        let (Look::Found { instance, .. }, Kind::Service) = (look, key.kind) else {
            return;
        };
        let record = self.record(key);
        self.apply(match route.agent {
            Some(_) if key.node == NodeKey::ThisAgent => presence::present(
                key,
                &record,
                instance,
                route.name.as_ref(),
                self.engine.now(),
            )
            .into(),
            Some(_) => vec![
                Edit::Instance(instance.clone(), SeenAt::Agent).of(key),
                presence::seen_again(key, record.state.as_ref()),
            ],
            None => vec![presence::seen_again(key, record.state.as_ref())],
        });
    }

    fn own_call(&self, look: Look) -> OwnCall {
        let earlier = self.record(&self.intent.key);
        let repeats = presence::recent_removal(&earlier, self.engine.now());
        OwnCall {
            look,
            earlier,
            repeats,
            outcome: None,
        }
    }

    async fn relay(&self, agent: Agent, request: Request<Bytes>) -> Result<Reply, Error> {
        let client = self.engine.client(agent);
        let sent_at = Instant::now();
        let member_dies = async {
            match (&self.intent.origin, &self.intent.route.key) {
                (Origin::AgentCall { .. }, NodeKey::Node(node)) => {
                    self.engine.cluster.until_dead(node).await
                }
                _ => std::future::pending().await,
            }
        };
        let reply = tokio::select! {
            biased;
            reply = client.relay(request) => reply,
            // A machine that is switched off does not even refuse.
            () = member_dies => Err(Error::Timeout(sent_at.elapsed())),
        };
        reply.inspect_err(|error| self.engine.note_failure(agent, error))
    }

    fn note_reply(&self, call: &OwnCall, reply: &Result<Reply, Error>) {
        self.forget_what_a_removal_changes(None);
        self.forget_proxies();
        let mut account = self.account.lock();
        account.was_accepted = call.was_accepted();
        let refusal = reply
            .as_ref()
            .ok()
            .filter(|reply| reply.verdict() == Verdict::DeadToken);
        account.dead_token_refusal = refusal.cloned().map(Error::from);
    }

    /// Consul has accepted the caller's own call, and the shim could not see what that was about.
    pub(super) fn note_unseen_departure(&self, call: &OwnCall) {
        let engine = &self.engine;
        let key = &self.intent.key;
        let is_unseen = !self.has_set_out() && !matches!(call.look, Look::Absent);
        if is_unseen && call.was_accepted() && key.kind == Kind::Service {
            let departure = Departure::unverified(engine.clock.wall(), &engine.name_of(&key.node));
            let caller = self.intent.sender.clone();
            engine.journal.record(Event::from(Departure {
                caller,
                ..departure.of(key, None, &[])
            }));
        }
    }

    /// Some agents decode the path twice, so that `a%2541` reaches `aA` and not
    /// `a%41`. The call is about the ID as sent, unless only the other reading exists.
    async fn read_id_as_agent_does(
        &mut self,
        agent: Agent,
        request: &mut Request<Bytes>,
    ) -> Result<(), Error> {
        let client = self.reader(agent);
        let is_dry_run = self.policy().dry_run;
        let key = &mut self.intent.key;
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
}

async fn exists(agent: &Client, kind: Kind, id: &Id) -> Result<bool, Error> {
    Ok(match kind {
        Kind::Service => agent.agent_service(id).await?.is_some(),
        Kind::Check => agent.agent_check(id).await?.is_some(),
    })
}
