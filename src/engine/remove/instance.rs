//! Removes one instance or check, and records what came of that.

use super::send::{Sent, SentTo};
use crate::consul::{Access, Error, NodeState, Resource};
use crate::engine::repair::{Repair, Unfinished};
use crate::engine::shared::wait::{Attempt, Wait};
use crate::model::{Instance, Kind, NodeName};
use crate::rules::removal::target::{Evidence, Left, Removed, Stays, Target};
use crate::rules::{Action, Agent, FanOut, Origin, Reason};
use crate::safeguard::Safeguard;
use crate::store::{Absence, AbsenceCause, Definition, Proof, QueuedRemoval, Stage};

impl Repair {
    /// Removes the target at its agent, or from the catalog if no agent has it. [`Self::finish`] does the rest.
    pub async fn remove(&self, target: &Target) -> Attempt<Result<Removed, Stays>> {
        let outcome = self.remove_unrecorded(target).await?;
        self.note_outcome(target, &outcome).await;
        Ok(outcome)
    }

    /// [`Self::note_outcome`] must follow.
    pub async fn remove_unrecorded(&self, target: &Target) -> Attempt<Result<Removed, Stays>> {
        match target.route.agent {
            Some(agent) => Box::pin(self.remove_at_agent(target, agent)).await,
            None => Box::pin(self.remove_entry(target)).await,
        }
    }

    pub async fn note_outcome(&self, target: &Target, outcome: &Result<Removed, Stays>) {
        match outcome {
            Ok(removed) => self.note_removed(removed).await,
            Err(_) => self.note_it_stays(target),
        }
    }

    /// Records that a target has left, and queues what only time or its agent's return can bring about.
    pub async fn note_removed(&self, removed: &Removed) {
        let target = &removed.target;
        self.note_departure(removed);
        self.note_target(target, removed.presence());
        // The caller's own call has removed it. The shim's removals say why before they are sent.
        let is_unexplained = |known: Definition| {
            known
                .absence
                .is_none_or(|it| it.cause == AbsenceCause::Outside)
        };
        if matches!(
            removed.evidence,
            Evidence::Accepted | Evidence::WentWithParent
        ) && (removed.has_left_its_agent() || target.route.state == NodeState::Agentless)
            && self
                .definition_of(&target.key, &target.instance)
                .is_some_and(is_unexplained)
        {
            let absence = Absence::new(self.engine.now(), AbsenceCause::Deregistered);
            self.note_absence(&target.key, &target.instance, Some(absence));
        }
        let is_promised = self.keeps_records() && self.queue_the_rest(removed).await;
        let unfinished = Unfinished {
            removed: removed.clone(),
            takes_links: self.takes_links(removed),
            is_old: false,
            is_promised,
        };
        self.unfinished
            .lock()
            .insert(target.key.clone(), unfinished);
    }

    async fn remove_at_agent(
        &self,
        target: &Target,
        agent: Agent,
    ) -> Attempt<Result<Removed, Stays>> {
        let was_there = self
            .agent_has(agent, target.key.kind, &target.key.id)
            .await?;
        if was_there && Box::pin(self.must_eject_instead(target, agent)).await? {
            return Box::pin(self.eject_link(target, agent)).await;
        }
        let sent = match was_there {
            true => self.send_for_caller(target, &SentTo::Agent(agent)).await?,
            false => Sent::Unknown,
        };
        match sent {
            Sent::Accepted => {
                self.count_as_removed(target);
                Ok(Ok(target.clone().has_left(Left::Agent, Evidence::Accepted)))
            }

            // The agent takes a nested sidecar along at once, whatever the token may do to it.
            Sent::Unknown
                if self.intent.is_call()
                    && target.may_be_nested
                    && !was_there
                    && !self.status().agent_is_unloaded =>
            {
                // In a dry run it would look as if the shim had acted.
                if !self.policy().dry_run {
                    self.count_as_removed(target);
                }
                Ok(Ok(target
                    .clone()
                    .has_left(Left::Agent, Evidence::WentWithParent)))
            }
            Sent::Unknown => self.agent_lacks(target).await,
            // A register looks for a failing check only under such an ID, so no other may be given one.
            Sent::Stays(Stays::Failed(Error::Unaddressable))
                if target.key.kind == Kind::Service && target.key.id.may_be_unaddressable() =>
            {
                self.remove_by_failing_check(target, agent).await
            }
            Sent::Stays(why) => self.stays(target, why),
        }
    }

    async fn eject_link(&self, link: &Target, agent: Agent) -> Attempt<Result<Removed, Stays>> {
        match self.send_for_caller(link, &SentTo::Ejection(agent)).await? {
            Sent::Accepted => {
                self.did(Action::Ejected);
                if !self.policy().dry_run {
                    self.engine.note_partner_gone(&link.key).await;
                }
                Ok(Err(Stays::Skipped))
            }
            Sent::Unknown => self.agent_lacks(link).await,
            Sent::Stays(why) => self.stays(link, why),
        }
    }

    /// The agent may only be reloading. A caller cannot wait for that, so the entry goes now and the agent is watched.
    async fn agent_lacks(&self, target: &Target) -> Attempt<Result<Removed, Stays>> {
        match self.intent.is_call() {
            true => self.remove_entry(target).await,
            false => Err(Wait::Watching),
        }
    }

    /// An ID that is a URL, or has an invisible character, cannot be put in a deregister's path.
    async fn remove_by_failing_check(
        &self,
        target: &Target,
        agent: Agent,
    ) -> Attempt<Result<Removed, Stays>> {
        // A second check would start the agent's clock again, so a client that retries could keep the instance for good.
        let evidence = if self.has_failing_check(agent, &target.key.id).await? {
            if target.follows.is_none() {
                self.did(Action::AlreadyRemoved);
            }
            Evidence::Nothing
        } else {
            match self
                .send_for_caller(target, &SentTo::AgentsReaper(agent))
                .await?
            {
                Sent::Accepted => Evidence::Accepted,
                Sent::Unknown => return self.agent_lacks(target).await,
                Sent::Stays(why) => return self.stays(target, why),
            }
        };
        self.did(Action::Queued);
        self.count_as_removed(target);
        Ok(Ok(target.clone().has_left(Left::Traffic, evidence)))
    }

    /// Nobody has accepted this removal yet, so it takes the caller's own right.
    async fn remove_entry(&self, target: &Target) -> Attempt<Result<Removed, Stays>> {
        let unseen = target.clone().has_left(Left::Unseen, Evidence::Nothing);
        let Some(node) = &target.route.name else {
            self.skip(Reason::OwnNodeUnknown);
            return Ok(Ok(unseen));
        };
        let sent = match self.entry_of(target, node).await? {
            Some(entry) => {
                if target.route.state == NodeState::Agentless && target.key.kind == Kind::Service {
                    match Box::pin(self.keep_entry(&target.key, node, &entry)).await {
                        Err(error) if error.is_transient() => return Err(error.into()),
                        _kept_or_withheld => {}
                    }
                }
                self.send_for_caller(target, &SentTo::Catalog(node.clone()))
                    .await?
            }

            None => Sent::Unknown,
        };
        match sent {
            Sent::Accepted => {
                self.did(Action::Catalog);
                self.count_as_removed(target);
                Ok(Ok(target
                    .clone()
                    .has_left(Left::Catalog, Evidence::Accepted)))
            }
            Sent::Unknown => Ok(Ok(unseen)),
            Sent::Stays(why) => self.stays(target, why),
        }
    }

    pub(super) async fn entry_of(
        &self,
        Target { key, instance, .. }: &Target,
        node: &NodeName,
    ) -> Attempt<Option<Instance>> {
        if key.kind == Kind::Check {
            return Ok(self.entry(node, key.kind, &key.id).await?);
        }
        let entries = self.entries(node, instance.family_id()).await?;
        if entries.is_hidden {
            if !self.intent.is_call() && self.status().has_fallback_token {
                return Err(Wait::stuck(
                    "the fallback token cannot see the whole catalog",
                ));
            }
            self.skip(Reason::PartialView);
        }
        Ok(entries.get(&key.id).map(|entry| entry.instance.clone()))
    }

    fn stays(&self, target: &Target, why: Stays) -> Attempt<Result<Removed, Stays>> {
        match why {
            Stays::Failed(Error::Unaddressable) => self.skip(Reason::Unaddressable),
            Stays::Failed(error) if self.uses_own_token(target) => return Err(error.into()),
            Stays::Failed(_) if !self.intent.is_call() => self.skip(Reason::NoProof),
            why => return Ok(Err(why)),
        }
        Ok(Err(Stays::Skipped))
    }

    fn takes_links(
        &self,
        Removed {
            target, evidence, ..
        }: &Removed,
    ) -> bool {
        let by_origin = match &self.intent.origin {
            // A live agent restores an entry that was removed from the catalog alone, so its links are still needed.
            Origin::AgentCall { .. } | Origin::CatalogCall => !target.route.restores_entries(),
            // A watch for a reload that has had something to remove finds the links that the reload had hidden.
            Origin::Queue { removal, .. } => {
                let has_come_back =
                    removal.stage == Stage::Unconfirmed && *evidence == Evidence::Accepted;
                removal.follows.is_none() && (removal.takes_links || has_come_back)
            }
            // A destination that listens must outlive its proxy.
            Origin::Suspect(_, finding) => {
                finding.is_zombie() && target.instance.destination.is_none()
            }
            Origin::Command => false,
        };
        let is_named = target.key.kind == Kind::Service && target.follows.is_none();
        by_origin && is_named && self.policy().fan_out != FanOut::Off
    }

    /// For a target that its agent has just answered 404 for.
    async fn has_met_reload(&self, Removed { target, left, .. }: &Removed) -> bool {
        let was_there = target
            .state_before
            .iter()
            .any(|state| state.presence.may_be_there());
        match target.route.agent {
            // The agent had it a moment ago, and has lost it without a word to the catalog.
            _ if was_there && *left == Left::Catalog => true,
            Some(agent) => !self.is_loaded(agent).await,
            None => false,
        }
    }

    /// For a call that no agent has judged, and whose token may not outlast the wait that follows.
    async fn may_write(&self, instance: &Instance) -> bool {
        let is_of_use =
            self.intent.is_call() && self.status().has_fallback_token && !instance.name.is_empty();
        let question = [(Resource::Service, instance.name.as_str(), Access::Write)];
        is_of_use && self.ask_about_caller(&question).await == Some(vec![true])
    }

    /// Says whether a dead agent will be told on its return.
    pub(super) async fn queue_the_rest(&self, removed: &Removed) -> bool {
        let Removed { target, left, .. } = removed;
        let is_for_dead_agent = target.tell_on_return && target.route.state == NodeState::Dead;
        let (stage, proof) = if *left == Left::Traffic {
            // The agent may be unable to delete the entry when the time comes, so the shim sees the removal through.
            (Stage::FailingCheck, self.usable_proof(removed))
        } else if removed.is_unconfirmed() && Safeguard::WatchForReload.is_on() {
            // A check of no service takes `node:write`, which the fallback token need not have.
            let is_nodes_check = target.instance.name.is_empty();
            (
                Stage::Unconfirmed,
                if is_nodes_check {
                    Proof::CallersToken
                } else {
                    self.usable_proof(removed)
                },
            )
        } else if is_for_dead_agent && Safeguard::TellAgentOnReturn.is_on() {
            let Some(proof) = self.proof_of(removed) else {
                self.skip(Reason::NoProof);
                return false;
            };
            (Stage::Unsent, proof)
        } else {
            return false;
        };
        // A repeat leaves the record as it is, unless that is only a link's, which its leader's return would undo.
        let is_repeated = |queued: Box<QueuedRemoval>| {
            queued.stage == Stage::FailingCheck
                && (queued.follows.is_none() || target.follows.is_some())
        };
        if stage == Stage::FailingCheck
            && removed.evidence != Evidence::Accepted
            && self.record(&target.key).removal.is_some_and(is_repeated)
        {
            return false;
        }
        let mut removal = self.removal(&target.route, stage, proof);
        if let Some(leader) = &target.follows {
            removal.follows = Some(leader.id.clone());
            removal.was_begun = self.intent.is_call() && stage != Stage::Unsent;
        }
        if stage == Stage::Unconfirmed {
            // It is for whichever machine has just answered, whose node ID the shim may not have read yet.
            removal.node_id.clear();
            removal.met_reload = self.has_met_reload(removed).await;
        }
        let has_long_wait = removal.met_reload || stage == Stage::FailingCheck;
        if has_long_wait && proof == Proof::CallersToken && self.may_write(&target.instance).await {
            removal.proof = Proof::Accepted;
        }
        let takes_links = stage == Stage::Unsent && target.follows.is_none();
        let is_queued = self
            .queue(
                &target.key,
                Some(&target.instance),
                QueuedRemoval {
                    takes_links,
                    registered_as: target.registered_as.clone(),
                    ..removal
                },
            )
            .await;
        is_queued && is_for_dead_agent
    }
}
