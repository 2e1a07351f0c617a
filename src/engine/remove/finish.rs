//! What follows once an instance has left: its links go, the catalog is verified, and the records are closed.

use super::links::Sources;
use crate::engine::repair::{Repair, Unfinished};
use crate::engine::shared::wait::Attempt;
use crate::model::{Instance, Key, Kind};
use crate::rules::records::watched_links;
use crate::rules::removal::authority;
use crate::rules::removal::target::{Evidence, Left, Removed, Stays, Target};
use crate::rules::{Action, Origin, Reason};
use crate::store::{Change, Edit, InstanceState, Presence, Proof, QueuedRemoval, Stage};

impl Repair {
    /// Finishes everything that this repair has removed. It is safe to repeat, and the queue runs it too.
    pub async fn finish(&self) -> Attempt {
        // One that has to wait does not hold up the others, so each failure is kept until the end.
        let mut outcome = Ok(());
        for leader in self.unfinished_where(|unfinished| unfinished.takes_links) {
            outcome = outcome.and(self.take_links(&leader).await);
        }
        for Unfinished { removed, .. } in
            self.unfinished_where(|unfinished| unfinished.removed.left == Left::Agent)
        {
            outcome = outcome.and(self.clear_entry(&removed).await);
        }
        outcome?;
        // Only now, since a proxy's ledger entry vouches for its destination.
        let finished = std::mem::take(&mut *self.unfinished.lock());
        finished
            .values()
            .for_each(|unfinished| self.close_record(&unfinished.removed));
        Ok(())
    }

    fn unfinished_where(&self, is_wanted: impl Fn(&Unfinished) -> bool) -> Vec<Unfinished> {
        self.unfinished
            .lock()
            .values()
            .filter(|unfinished| is_wanted(unfinished))
            .cloned()
            .collect()
    }

    async fn take_links(&self, leader: &Unfinished) -> Attempt {
        let Target {
            key,
            route,
            instance,
            ..
        } = &leader.removed.target;
        if leader.is_old && self.is_back(&leader.removed).await? {
            // It is a new instance, whose links are needed.
            self.skip(Reason::Changed);
            self.unfinished.lock().remove(key);
            return Ok(());
        }
        // Links go at the agent even while the servers are down, unless the catalog has to say that a proxy is the last.
        let is_proxy = instance.destination.is_some();
        let mut has_found_any = false;
        if route.agent.is_some() && (!is_proxy || self.is_well_known(key)) {
            has_found_any = self.take_links_from(leader, Sources::Agent).await?;
        }
        if !is_proxy && !has_found_any {
            self.rule_out_entries(&leader.removed.target).await?;
        }
        // A proxy has one destination at the most.
        if !(is_proxy && has_found_any) {
            self.take_links_from(leader, Sources::AgentAndCatalog)
                .await?;
        }
        if let Some(leader) = self.unfinished.lock().get_mut(key) {
            leader.takes_links = false;
        }
        Ok(())
    }

    async fn is_back(&self, Removed { target, left, .. }: &Removed) -> Attempt<bool> {
        Ok(match (target.route.agent, &target.route.name) {
            _ if self.policy().dry_run => false,
            (Some(agent), _) => {
                *left == Left::Agent
                    && self
                        .agent_has(agent, target.key.kind, &target.key.id)
                        .await?
            }
            (None, Some(node)) => self.entry_of(target, node).await?.is_some(),
            (None, None) => false,
        })
    }

    /// Says whether there were any.
    async fn take_links_from(&self, leader: &Unfinished, sources: Sources) -> Attempt<bool> {
        let links = self.links_of(&leader.removed.target, sources).await?;
        let mut outcome = Ok(!links.is_empty());
        for link in &links {
            let key = leader.removed.target.key.neighbour(&link.id);
            if self.account.lock().links.contains(&key) {
                continue;
            }
            match self.take_link(leader, &key, link).await {
                Ok(()) => drop(self.account.lock().links.insert(key)),
                Err(wait) => outcome = outcome.and(Err(wait)),
            }
        }
        outcome
    }

    async fn take_link(&self, leader: &Unfinished, key: &Key, link: &Instance) -> Attempt {
        let Removed {
            target: named,
            left,
            evidence,
        } = &leader.removed;
        // What was registered after the removal was asked for belongs to a new instance.
        let asked_at = if self.intent.is_call() {
            named.repeats
        } else {
            Some(self.intent.since)
        };
        if asked_at.is_some_and(|then| self.record(key).is_registered_since(then)) {
            self.skip(Reason::Changed);
            return Ok(());
        }
        let mut may_be_nested = *evidence == Evidence::Accepted
            && *left != Left::Catalog
            && link.id == named.key.id.nested_sidecar();
        if let (true, None, Some(agent)) = (may_be_nested, &named.nested_sidecar, named.route.agent)
        {
            // What was missing before its parent went is a separate proxy if a reload hides it.
            may_be_nested = !self.intent.is_call() || self.is_loaded(agent).await;
        }
        let mut target = Target {
            follows: Some(named.instance.clone()),
            may_be_nested,
            is_copy: named.is_copy,
            // It is removed on the agent's return only if what it follows is.
            tell_on_return: leader.is_promised,
            ..self.target(&named.route, link)
        };
        if let Origin::Suspect(..) = self.intent.origin {
            return self.reap_proxy(named, target).await;
        }
        if let Some(queued) = self.intent.queued() {
            let kept_token = self
                .engine
                .has_callers_token(queued)
                .then_some(Proof::CallersToken);
            target.proof = self
                .proof(key, Some(link), Some(&named.instance))
                .or(kept_token);
            let Some(proof) = target.proof else {
                self.skip(Reason::NoProof);
                return Ok(());
            };
            if named.route.agent.is_some() {
                self.queue_link(&target, proof, queued).await;
                return Ok(());
            }
        }
        if self.policy().spare_healthy
            && link.destination.is_none()
            && self.may_be_alive(&named.route, link).await?
        {
            self.skip(Reason::Healthy);
            return Ok(());
        }
        self.remove_link(&target).await.map(drop)
    }

    /// Says whether it has gone.
    pub(super) async fn remove_link(&self, link: &Target) -> Attempt<bool> {
        let Err(why) = self.remove(link).await? else {
            // If the reply has gone out, what is on disk no longer says how far the repair has come.
            if !self.account.lock().handed_over.is_empty() {
                self.hand_over().await;
            }
            return Ok(true);
        };
        // The watcher must not do later what has been refused now.
        self.end_links(&link.key);
        if matches!(why, Stays::Failed(_)) {
            self.skip(Reason::LinkRefused);
            self.did(Action::Partial);
            self.save().await;
        }
        Ok(false)
    }

    /// Time has passed, so each link has its own record, and its own wait for its checks.
    async fn queue_link(&self, link: &Target, proof: Proof, leaders: &QueuedRemoval) {
        let is_as_binding =
            |own: &QueuedRemoval| own.is_promised() || !leaders.is_promised() || own.has_left();
        if !self
            .record(&link.key)
            .removal
            .as_deref()
            .is_some_and(is_as_binding)
        {
            let follows = link.follows.as_ref().map(|leader| leader.id.clone());
            let has_left = leaders.removed_links.contains(&link.key.id);
            let stage = if has_left {
                Stage::LeftAgent
            } else {
                Stage::Unsent
            };
            let removal = QueuedRemoval {
                follows,
                ..self.removal(&link.route, stage, proof)
            };
            self.queue(&link.key, Some(&link.instance), removal).await;
        }
    }

    /// No caller has shown a right to a reaped destination's proxies.
    async fn reap_proxy(&self, destination: &Target, proxy: Target) -> Attempt {
        let Some(agent) = proxy.route.agent else {
            return Ok(());
        };
        if !self.agent_has(agent, Kind::Service, &proxy.key.id).await? {
            // The agent has taken a nested sidecar along, and may have left its entry.
            if proxy.key.id == destination.key.id.nested_sidecar() {
                self.note_removed(&proxy.has_left(Left::Agent, Evidence::Vanished))
                    .await;
            }
        } else if !authority::have_one_owner(
            &self.record(&destination.key),
            &self.record(&proxy.key),
            &self.status(),
        ) {
            self.skip(Reason::NoProof);
        } else if !self.policy().reaping.except.is_match(&proxy.instance.name) {
            let _or_reported = self.remove(&proxy).await?;
        }
        Ok(())
    }

    /// Drops what the shim no longer needs to know of an instance that has left.
    fn close_record(&self, removed: &Removed) {
        let target = &removed.target;
        let Target { key, follows, .. } = target;
        if self.is_registered_again(key) {
            return;
        }
        if follows.is_some() {
            self.end_links(key);
        }
        let record = self.record(key);
        let mut changes = vec![Change::Lease(key.folded(), None)];
        // An agent that has not heard of the removal restores the instance, and the ledger's entry is needed then.
        if removed.has_left_its_agent() || record.ledger.is_some_and(|entry| !entry.at_agent) {
            changes.push(Edit::Ledger(None).of(key));
        }
        if removed.has_left_its_agent() {
            changes.push(Edit::Ejection(None).of(key));
        }
        let has_left_a_link = self.has_skipped(Reason::LinkRefused);
        if self.intent.is_call() {
            // A repeat of this call has nothing to finish.
            if let Some(state) = record
                .state
                .filter(|state| state.presence.is_removed() && !has_left_a_link)
            {
                let state = InstanceState {
                    presence: Presence::Removed { links_done: true },
                    was_the_only_one: target.is_the_only_one,
                    ..state
                };
                changes.push(Edit::State(Some(state)).of(key));
            }
            match record
                .removal
                .filter(|queued| queued.recorded_at <= self.intent.since)
            {
                // Only the end of its watch shows that no reload hides it.
                Some(queued) if queued.stage == Stage::Unconfirmed && removed.may_be_hidden() => {}
                Some(queued) if removed.has_left_its_agent() || queued.has_left() => {
                    changes.push(Edit::Removal(None).of(key))
                }
                Some(mut queued) if queued.stage != Stage::Unsent => {
                    queued.takes_links = false;
                    changes.push(Edit::Removal(Some(queued)).of(key));
                }
                _ => {}
            }
        }
        self.apply(changes);
    }

    pub fn end_links(&self, key: &Key) {
        self.apply(self.tables(|tables| watched_links::end(tables, key)));
    }
}
