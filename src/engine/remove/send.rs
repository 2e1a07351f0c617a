//! One removal on its way to Consul: its turn, the last look, its locks and its token.

use std::time::Duration;

use tokio::time::{Instant, timeout};

use crate::consul::{self, Error, Token, Verdict};
use crate::engine::eject::notes;
use crate::engine::repair::Repair;
use crate::engine::shared::wait::{Attempt, Wait};
use crate::model::{Key, NodeName, Probe};
use crate::rules::removal::links::is_link;
use crate::rules::removal::target::{Stays, Target};
use crate::rules::removal::{authority, owners};
use crate::rules::restore::absence;
use crate::rules::{Action, Agent, Finding, Origin, Reason};
use crate::semaphore::{FairPermit, Requester};
use crate::store::{Absence, EjectionCause, Presence, Proof};

/// A removal keeps its locks until it is answered, so it is given up on sooner than a read.
const SEND_TIMEOUT: Duration = Duration::from_secs(5);
/// After a longer wait for its turn, a removal reads the catalog again too.
const FACTS_LAST_FOR: Duration = Duration::from_secs(5);

/// Where a removal is sent.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum SentTo {
    Agent(Agent),
    /// The agent's own reaper, by way of a failing check.
    AgentsReaper(Agent),
    /// No removal, but a check that keeps a link out of traffic.
    Ejection(Agent),
    Catalog(NodeName),
    /// The entry of an instance that has left its agent.
    LeftoverEntry(NodeName),
}

impl SentTo {
    /// `None` for the catalog.
    fn agent(&self) -> Option<Agent> {
        match self {
            Self::Agent(agent) | Self::AgentsReaper(agent) | Self::Ejection(agent) => Some(*agent),
            Self::Catalog(_) | Self::LeftoverEntry(_) => None,
        }
    }
}

pub enum Sent {
    Accepted,
    /// It was not there, which proves no right to it.
    Unknown,
    Stays(Stays),
}

impl Repair {
    /// Sends with the caller's token, and rescues the call if that is dead.
    pub(super) async fn send_for_caller(&self, target: &Target, place: &SentTo) -> Attempt<Sent> {
        let earlier_refusal = self.account.lock().dead_token_refusal.clone();
        let refusal = match earlier_refusal {
            Some(error) => self
                .obstacle(target, place)
                .await?
                .unwrap_or(Sent::Stays(Stays::Failed(error))),
            None => self.send(target, place, self.token_for(target)).await?,
        };
        if !self.intent.is_call()
            || !matches!(&refusal, Sent::Stays(Stays::Failed(error)) if error.verdict() == Some(Verdict::DeadToken))
        {
            return Ok(refusal);
        }
        let claim = self.claim(&target.key, &target.instance, target.follows.as_ref());
        let may_rescue = authority::may_use_fallback_token(&self.status())
            .and_then(|()| claim.allows_rescue(&self.policy(), target.route.is_own));
        if let Err(reason) = may_rescue {
            self.skip(reason);
            return Ok(refusal);
        }
        if !self.is_token_dead().await? {
            return Ok(refusal);
        }
        match self
            .send(target, place, self.engine.cluster.fallback_token())
            .await?
        {
            Sent::Stays(Stays::Failed(error)) => {
                self.skip(Reason::FallbackTokenRefused);
                self.note_error(error.to_string());
                Ok(refusal)
            }
            Sent::Stays(why) => Ok(Sent::Stays(why)),
            sent => {
                self.did(Action::FallbackToken);
                Ok(sent)
            }
        }
    }

    pub(super) async fn send(
        &self,
        target: &Target,
        place: &SentTo,
        token: Option<Token>,
    ) -> Attempt<Sent> {
        // The turn comes first, so that no wait lies between the last look and the call.
        let turn = self.take_turn(place).await?;
        if let Some(unsent) = self.obstacle(target, place).await? {
            return Ok(unsent);
        }
        if self.policy().dry_run {
            self.skip(Reason::DryRun);
            self.account.lock().pretended.insert(target.key.clone());
            return Ok(Sent::Accepted);
        }
        if !self.intent.is_call() && self.engine.pause_news.is_awaited() {
            return Err(Wait::Watching);
        }
        let key = &target.key;
        if matches!(place, SentTo::LeftoverEntry(_) | SentTo::Ejection(_)) || !self.keeps_records()
        {
            return self.call_consul(key, place, token, turn).await;
        }
        // If the reply is lost or the shim is killed, a repeat must find out here, and not go on to another node.
        self.note_target(target, Presence::MaybeRemoved);
        let cause = absence::of_removal(target, &self.intent)
            .filter(|_| place.agent() == target.route.agent);
        let absence = cause.map(|cause| Absence::new(self.engine.now(), cause));
        let absence_before =
            absence.map(|absence| self.note_absence(key, &target.instance, Some(absence)));
        let unanswered = place
            .agent()
            .and_then(|_| self.note_unanswered(key, target.leader(&self.intent)));
        self.save().await;

        let sent = self.call_consul(key, place, token, turn).await;
        let is_still_to_land = match &sent {
            Ok(sent) => matches!((sent, place), (Sent::Accepted, SentTo::AgentsReaper(_))),
            Err(wait) => matches!(wait, Wait::Failed(error) if error.may_have_arrived()),
        };
        if !is_still_to_land {
            self.note_answered(key, unanswered);
        }
        if let (Some(before), false) = (
            absence_before,
            is_still_to_land || matches!(sent, Ok(Sent::Accepted)),
        ) {
            self.note_absence(key, &target.instance, before);
        }
        sent
    }

    /// Takes back the failing check of the intent's instance.
    pub async fn remove_failing_check(&self, agent: Agent) -> Attempt {
        let key = &self.intent.key;
        let place = SentTo::Agent(agent);
        let turn = self.take_turn(&place).await?;
        self.lock(vec![key.clone()]).await?;
        if !self.is_as_queued() {
            return Err(Wait::Watching);
        }
        match self
            .call_consul(
                &key.check(&key.id.failing_check()),
                &place,
                self.token.clone(),
                turn,
            )
            .await?
        {
            Sent::Stays(Stays::Failed(error)) => Err(error.into()),
            _ => Ok(()),
        }
    }

    /// Whether a destination that follows a proxy has another one now. One with a failing check is on its way out.
    pub async fn has_gained_a_proxy(&self, target: &Target, agent: Agent) -> Attempt<bool> {
        if target.instance.destination.is_some() || target.leader(&self.intent).is_none() {
            return Ok(false);
        }
        for proxy in self.proxies(agent, &target.key.id).await?.items {
            if is_link(&proxy, &target.instance)
                && !self.has_failing_check(agent, &proxy.id).await?
            {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// An operator can mend the shim's own token, so its refusal is waited out. A caller's is final.
    pub(super) fn uses_own_token(&self, target: &Target) -> bool {
        !self.intent.is_call() && target.proof != Some(Proof::CallersToken)
    }

    pub(super) fn token_for(&self, target: &Target) -> Option<Token> {
        match target.proof {
            Some(proof) => self.engine.token_for(proof, self.intent.caller.token),
            None => self.token.clone(),
        }
    }

    pub(super) fn withhold(&self, reason: Reason) -> Sent {
        self.skip(reason);
        Sent::Stays(Stays::Skipped)
    }

    /// Holds no lock while it waits, so that callers' own calls go first.
    async fn take_turn(&self, place: &SentTo) -> Attempt<FairPermit> {
        let turns = match place.agent() {
            Some(agent) => self.engine.agents.removals(agent),
            None => self.engine.agents.catalog_removals(),
        };
        if let Some(turn) = turns.try_take(Requester::Shim) {
            return Ok(turn);
        }
        self.let_others_go();
        let asked_at = Instant::now();
        let _counted = self.engine.waiting.clone();
        let turn = turns
            .take(Requester::Shim, 1, self.engine.lock_timeout.get())
            .await
            .ok_or(Wait::Busy)?;
        if asked_at.elapsed() > FACTS_LAST_FOR {
            self.forget_entries();
            // The last look does not go over the checks by which background work has judged the instance.
            if !self.intent.is_call() && place.agent().is_some() {
                return Err(Wait::Watching);
            }
        }
        Ok(turn)
    }

    /// The last questions. Those for Consul come before the locks, since a slow read lets go of them.
    async fn obstacle(&self, target: &Target, place: &SentTo) -> Attempt<Option<Sent>> {
        if target.instance.is_consuls_own(target.key.kind) {
            return Ok(Some(self.withhold(Reason::Reserved)));
        }
        if let Some(unsent) = self.last_look(target, place).await? {
            return Ok(Some(unsent));
        }
        // The shim may have found that out only since the repair began.
        if self.status().several_agents
            && *place == SentTo::Agent(Agent::Upstream)
            && self.intent.is_call()
        {
            return Ok(Some(self.withhold(Reason::SeveralAgents)));
        }
        let has_left = matches!(place, SentTo::LeftoverEntry(_));
        self.lock(if has_left {
            vec![target.key.clone()]
        } else {
            target.keys_to_lock()
        })
        .await?;
        let is_superseded =
            self.is_registered_again(&target.key) || !has_left && self.is_needed_again(target);
        if let Some(removal) = self.intent.queued() {
            // A register cancels what it should by itself, so the next attempt sees what is left.
            if is_superseded
                || !self.is_as_queued()
                || self.is_linked_again(&target.key, removal.follows.as_ref())
            {
                return Err(Wait::Watching);
            }
        }
        if is_superseded {
            return Ok(Some(self.withhold(Reason::Changed)));
        }
        let policy = self.policy();
        let now = self.engine.now();
        let lease = self.tables(|tables| {
            owners::lease_of_another(&policy, tables, &target.key, self.intent.caller, now)
        });
        let lease =
            lease.filter(|_| matches!(place, SentTo::Catalog(_) | SentTo::LeftoverEntry(_)));
        if lease.is_some() {
            self.skip(Reason::OwnerProtected);
        }
        Ok(lease.map(|remaining| Sent::Stays(Stays::Protected(remaining))))
    }

    fn is_needed_again(&self, target: &Target) -> bool {
        match &target.follows {
            Some(leader) => self.is_linked_again(&target.key, Some(&leader.id)),
            // An ID that has since been registered on this node is no longer sought on another.
            None => self.is_registered_again(&self.intent.key),
        }
    }

    /// It costs nothing unless the repair has had to wait since it last looked.
    async fn last_look(&self, target: &Target, place: &SentTo) -> Attempt<Option<Sent>> {
        match place {
            SentTo::Agent(agent) | SentTo::AgentsReaper(agent) | SentTo::Ejection(agent) => {
                self.last_look_at_agent(target, *agent).await
            }
            SentTo::Catalog(node) | SentTo::LeftoverEntry(node) => {
                self.last_look_at_entry(target, node, place).await
            }
        }
    }

    async fn last_look_at_entry(
        &self,
        target: &Target,
        node: &NodeName,
        place: &SentTo,
    ) -> Attempt<Option<Sent>> {
        let Some(entry) = self.entry_of(target, node).await? else {
            return Ok(Some(Sent::Unknown));
        };
        if matches!(place, SentTo::Catalog(_)) && !target.is_listed_as(&entry) {
            return Ok(Some(self.withhold(Reason::Changed)));
        }
        match target.route.agent {
            Some(agent)
                if self
                    .agent_has(agent, target.key.kind, &target.key.id)
                    .await? =>
            {
                Err(Wait::Overtaken)
            }
            _ => Ok(None),
        }
    }

    /// An agent has no check-and-set, so the look at the instance itself comes last.
    async fn last_look_at_agent(&self, target: &Target, agent: Agent) -> Attempt<Option<Sent>> {
        let Target { key, instance, .. } = target;
        if self.has_gained_a_proxy(target, agent).await? {
            return match self.intent.is_call() {
                true => Ok(Some(self.withhold(Reason::Changed))),
                false => Err(Wait::Watching),
            };
        }
        if let (Origin::Suspect(_, Finding::NotListening(endpoints)), None) =
            (&self.intent.origin, &target.follows)
            && self.probe(endpoints).await != Probe::Refused
        {
            return Ok(Some(self.withhold(Reason::Changed)));
        }
        Ok(match self.on_agent(agent, key.kind, &key.id).await? {
            None => Some(Sent::Unknown),
            Some(found) if !instance.describes(&found) => Some(self.withhold(Reason::Changed)),
            Some(_) => None,
        })
    }

    async fn call_consul(
        &self,
        key: &Key,
        place: &SentTo,
        token: Option<Token>,
        turn: FairPermit,
    ) -> Attempt<Sent> {
        let agent = place.agent().unwrap_or(Agent::Upstream);
        let client = self.engine.client_with(token, agent, &key.scope);
        let calling = async {
            let reply = match (place, &self.intent.origin) {
                (SentTo::Agent(_), _) => client.deregister_at_agent(key.kind, &key.id).await?,
                (SentTo::AgentsReaper(_), _) => client.add_failing_check(&key.id).await?,
                (SentTo::Ejection(_), _) => {
                    return client
                        .add_ejection_check(&key.id, &notes(&EjectionCause::PartnerGone), None)
                        .await;
                }
                (SentTo::Catalog(node), Origin::Suspect(seen, finding))
                    if finding.is_about_an_entry() =>
                {
                    let as_seen = consul::Removal::Service(node, &seen.instance, seen.modify_index);
                    return client.remove_if_unchanged(as_seen).await;
                }
                (SentTo::Catalog(node) | SentTo::LeftoverEntry(node), _) => {
                    client
                        .deregister_in_catalog(node, key.kind, &key.id)
                        .await?
                }
            };
            if reply.verdict() == Verdict::Accepted {
                Ok(())
            } else {
                Err(Error::from(reply))
            }
        };
        // Dropping the call resets its connection, so the kernel cannot deliver it after a later register.
        let outcome = timeout(SEND_TIMEOUT, Box::pin(calling))
            .await
            .unwrap_or_else(|_| {
                // If it has arrived, Consul is still working on it, so its turn is not free yet.
                let rest = self.engine.lock_timeout.get().saturating_sub(SEND_TIMEOUT);
                tokio::spawn(async move {
                    let _turn = turn;
                    tokio::time::sleep(rest).await;
                });
                Err(Error::Timeout(SEND_TIMEOUT))
            });
        let is_unknown = outcome.as_ref().is_err_and(|error| {
            matches!(error, Error::Changed) || error.verdict() == Some(Verdict::Unknown)
        });
        match place {
            _ if is_unknown && place.agent().is_some() => {
                self.note_on_agent(agent, key.kind, &key.id, None)
            }
            SentTo::Agent(_) if outcome.is_ok() => {
                self.forget_what_a_removal_changes(Some(&key.id))
            }
            SentTo::AgentsReaper(_) => self.forget_what_a_removal_changes(None),
            _ => {}
        }
        match outcome {
            Ok(()) => {
                self.account.lock().was_accepted |= !matches!(place, SentTo::LeftoverEntry(_));
                Ok(Sent::Accepted)
            }
            Err(_) if is_unknown => Ok(Sent::Unknown),
            Err(error) if error.is_transient() || error.may_have_arrived() => Err(error.into()),
            Err(error) => Ok(Sent::Stays(Stays::Failed(error))),
        }
    }
}
