//! Puts a removal on disk, for the queue to deliver.

use super::context::Repair;
use crate::model::{Instance, Key};
use crate::rules::removal::authority::{self};
use crate::rules::removal::queued;
use crate::rules::{Action, NodeRoute, Origin, Reason};
use crate::store::{Durability, Edit, Proof, QueuedRemoval, Stage};

impl Repair {
    /// Whether the queued removal that this attempt delivers has been neither cancelled nor queued anew.
    pub fn is_as_queued(&self) -> bool {
        let now = self.record(&self.intent.key).removal;
        now.zip(self.intent.queued())
            .is_some_and(|(now, then)| queued::is_same_request(&now, then))
    }

    /// A queued removal for this intent's caller, on that node.
    pub fn removal(&self, route: &NodeRoute, stage: Stage, proof: Proof) -> QueuedRemoval {
        match self.intent.queued() {
            Some(earlier) => QueuedRemoval {
                stage,
                proof,
                takes_links: false,
                removed_links: Vec::new(),
                ..earlier.clone()
            },
            None => QueuedRemoval {
                node_id: route.node_id.clone(),
                token: self.intent.caller.token,
                owner: self.intent.caller.owner,
                // A caller that is still waiting is about to get 200.
                acknowledged: self.intent.is_call()
                    && self.account.lock().was_acknowledged != Some(false),
                node_was_chosen: !route.is_own,
                sender: self.intent.sender.clone(),
                ..QueuedRemoval::new(stage, proof, self.intent.since)
            },
        }
    }

    /// Queues a removal that Consul has not seen. Says whether it is on disk.
    pub async fn queue_unsent(
        &self,
        route: &NodeRoute,
        instance: Option<&Instance>,
        acknowledged: bool,
    ) -> bool {
        let key = self.intent.key.on(&route.key);
        let Some(removal) = self.unsent_removal(route, &key, instance) else {
            return false;
        };
        let removal = QueuedRemoval {
            acknowledged,
            ..removal
        };
        self.queue(&key, instance, removal).await
    }

    /// `None` without proof of the caller's right, which the report then says.
    pub(super) fn unsent_removal(
        &self,
        route: &NodeRoute,
        key: &Key,
        instance: Option<&Instance>,
    ) -> Option<QueuedRemoval> {
        let Some(proof) = self.proof(key, instance, None) else {
            self.skip(Reason::NoProof);
            return None;
        };
        Some(QueuedRemoval {
            takes_links: true,
            ..self.removal(route, Stage::Unsent, proof)
        })
    }

    /// Says whether the removal is queued. The report says why not.
    pub async fn queue(
        &self,
        key: &Key,
        instance: Option<&Instance>,
        removal: QueuedRemoval,
    ) -> bool {
        let is_queued = self.write_down(key, instance, removal).await;
        let saw_return = match self.intent.origin {
            Origin::Queue { saw_return, .. } => saw_return,
            _ => true,
        };
        self.engine.schedule(key, saw_return);
        is_queued
    }

    pub(super) async fn write_down(
        &self,
        key: &Key,
        instance: Option<&Instance>,
        removal: QueuedRemoval,
    ) -> bool {
        if Box::pin(self.would_override_another_caller(key, instance, &removal)).await {
            return false;
        }
        // A watch for a reload rarely has anything to do, so the caller is not told of it.
        let is_reported = removal.stage != Stage::Unconfirmed || self.status().agent_is_unloaded;
        let outcome = match self.obstacle_to_queueing(key, instance, &removal) {
            Some(reason) => Err(reason),
            None if self.policy().dry_run => {
                self.skip(Reason::DryRun);
                Ok(())
            }
            None => self.commit(key, instance, removal).await,
        };
        match outcome {
            Ok(()) if is_reported => self.did(Action::Queued),
            Ok(()) => {}
            Err(reason) => self.skip(reason),
        }
        outcome.is_ok()
    }

    /// A caller with no right to an instance must not change the removal that another caller has queued.
    async fn would_override_another_caller(
        &self,
        key: &Key,
        instance: Option<&Instance>,
        new: &QueuedRemoval,
    ) -> bool {
        let record = self.record(key);
        let token = self.intent.caller.token;
        let is_proven = new.token == token && new.proof != Proof::CallersToken;
        let is_in_doubt = self.intent.is_call()
            && !is_proven
            && record.removal.iter().any(|it| it.token != token);
        match instance.filter(|it| is_in_doubt && !it.name.is_empty()) {
            Some(instance) => !self.may_have_the_right(instance, record.registrant()).await,
            None => false,
        }
    }

    fn obstacle_to_queueing(
        &self,
        key: &Key,
        instance: Option<&Instance>,
        removal: &QueuedRemoval,
    ) -> Option<Reason> {
        if instance.is_some_and(|instance| instance.is_consuls_own(key.kind)) {
            Some(Reason::Reserved)
        } else if self.is_registered_again(key)
            || self.is_linked_again(key, removal.follows.as_ref())
            || queued::is_superseded(&self.record(key), instance, removal)
        {
            Some(Reason::Changed)
        } else if !self.tables(|tables| tables.has_room_to_queue(key)) {
            Some(Reason::QueueFull)
        } else {
            authority::can_deliver(removal.proof, &self.status()).err()
        }
    }

    async fn commit(
        &self,
        key: &Key,
        instance: Option<&Instance>,
        new: QueuedRemoval,
    ) -> Result<(), Reason> {
        let engine = &self.engine;
        let stage = new.stage;
        let is_owed = new.is_owed();
        // Links that turn up later may have no proof of their own.
        let may_need_token = stage != Stage::Unsent || new.proof == Proof::CallersToken;
        if let Some(token) = self
            .token
            .as_ref()
            .filter(|_| self.intent.is_call() && may_need_token)
        {
            engine.keep_token(token);
        }
        let earlier = self.record(key).removal;
        engine.apply(self.tables(|tables| {
            tables.to_queue(key, instance, queued::merge(tables, key, instance, new))
        }));
        let written = self.record(key).removal;
        // Only a caller can take a queued removal for a promise, and a watch for a reload is none.
        if stage == Stage::Unconfirmed || !self.intent.is_call() {
            let durability = match stage {
                Stage::Unconfirmed => Durability::Kill,
                _ => Durability::PowerLoss,
            };
            engine.store.save(durability).await;
            return Ok(());
        }
        // A shim without a disk still queues in memory, as long as no caller takes that for a promise.
        if engine.store.save(Durability::PowerLoss).await || !engine.store.has_disk() && !is_owed {
            return Ok(());
        }
        // The caller is told that nothing was queued, so nothing must start that has not started yet.
        if stage == Stage::Unsent && self.record(key).removal == written {
            engine.apply(vec![Edit::Removal(earlier).of(key)]);
        }
        Err(Reason::StoreFailed)
    }
}
