//! What a repair writes down: the state of each instance, and what is still to be done.

use futures_util::future::join_all;

use super::context::{Repair, Unfinished};
use crate::clock::Moment;
use crate::consul::{Access, Resource};
use crate::model::{Id, Instance, Key, Kind};
use crate::rules::deregister::disclosure;
use crate::rules::records::{presence, watched_links};
use crate::rules::removal::authority::{self, Claim};
use crate::rules::removal::queued;
use crate::rules::removal::target::{Evidence, Left, Removed, Target};
use crate::rules::{Action, NodeRoute, Origin, Reason};
use crate::safeguard::Safeguard;
use crate::store::{
    Change, Durability, Edit, Fingerprint, InstanceState, Presence, Proof, QueuedRemoval, SeenAt,
    Stage,
};

impl Repair {
    pub fn target(&self, route: &NodeRoute, instance: &Instance) -> Target {
        let key = self.intent.key_on(route, &instance.id);
        let mut account = self.account.lock();
        account.node.get_or_insert(route.key.clone());
        account.services.insert(instance.name.clone());
        drop(account);
        Target {
            state_before: self.record(&key).state,
            key,
            route: route.clone(),
            instance: instance.clone(),
            follows: None,
            may_be_nested: false,
            nested_sidecar: None,
            is_copy: false,
            is_the_only_one: false,
            tell_on_return: false,
            repeats: None,
            proof: self.intent.queued().map(|removal| removal.proof),
        }
    }

    /// A dry run forgets nothing that it has only pretended to remove.
    pub fn apply(&self, mut changes: Vec<Change>) {
        let pretended = self.account.lock().pretended.clone();
        changes.retain(|change| match change {
            Change::Record(_, Edit::WatchLink(_)) => true,
            Change::Record(key, _) | Change::Definition(key, _) => !pretended.contains(key),
            Change::Lease(folded, _) => pretended.iter().all(|key| key.folded() != *folded),
            Change::Port(..) | Change::LastAgent(_) | Change::ClockLead(_) | Change::Pause(_) => {
                true
            }
        });
        self.engine.apply(changes);
    }

    /// Waits until the changes so far would outlive the process.
    pub async fn save(&self) {
        self.engine.store.save(Durability::Kill).await;
    }

    /// Notes whether an instance is there. It does nothing to one that has been registered again.
    pub fn note_presence(
        &self,
        route: &NodeRoute,
        key: &Key,
        instance: Option<&Instance>,
        presence: Presence,
        since: Moment,
    ) {
        let is_consuls_own = instance.is_some_and(|instance| instance.is_consuls_own(key.kind));
        if key.kind == Kind::Check
            || is_consuls_own
            || !self.keeps_records()
            || self.is_registered_again(key)
        {
            return;
        }
        let is_entitled = !self.status().acls_are_off && self.has_shown_right();
        let remover = self.intent.caller.token.filter(|_| is_entitled);
        let mut state = InstanceState::new(presence, since, route.name.as_ref());
        if presence.is_removal() {
            state.entitled =
                self.tables(|tables| disclosure::entitled(tables.record(key), remover));
        }
        let seen = instance.map(|instance| Edit::Instance(instance.clone(), SeenAt::Catalog));
        let edits = seen.into_iter().chain([Edit::State(Some(state))]);
        self.apply(edits.map(|edit| edit.of(key)).collect());
    }

    pub fn note_target(&self, target: &Target, presence: Presence) {
        let since = target.repeats.unwrap_or(self.engine.now());
        self.note_presence(
            &target.route,
            &target.key,
            Some(&target.instance),
            presence,
            since,
        );
    }

    pub fn note_it_stays(&self, target: &Target) {
        if self.keeps_records() && !self.is_registered_again(&target.key) {
            self.apply(vec![presence::seen_again(
                &target.key,
                target.state_before.as_ref(),
            )]);
        }
    }

    /// A command remembers nothing. A dead agent restores what the reaper has cleared, and is meant to.
    pub fn keeps_records(&self) -> bool {
        match &self.intent.origin {
            Origin::Command => false,
            Origin::Suspect(_, finding) => !finding.is_about_an_entry(),
            _ => true,
        }
    }

    /// Whether Consul has let the caller's token write an instance with this ID, now or earlier.
    pub fn has_shown_right(&self) -> bool {
        let was_accepted = self.account.lock().was_accepted;
        let had_a_right = |token| {
            self.tables(|tables| disclosure::has_had_a_right(tables, &self.intent.key, token))
        };
        was_accepted || self.intent.caller.token.is_some_and(had_a_right)
    }

    pub fn claim<'a>(
        &self,
        key: &Key,
        instance: &'a Instance,
        follows: Option<&Instance>,
    ) -> Claim<'a> {
        self.tables(|tables| Claim::of(tables, self.intent.caller.token, key, instance, follows))
    }

    /// The proof that does not need Consul to have judged the call. Nothing may be known of the instance.
    pub fn proof(
        &self,
        key: &Key,
        instance: Option<&Instance>,
        follows: Option<&Instance>,
    ) -> Option<Proof> {
        let status = self.status();
        match instance {
            Some(instance) => self
                .claim(key, instance, follows)
                .proof(&self.policy(), &status),
            None => status.acls_are_off.then_some(Proof::AclsOff),
        }
    }

    pub fn proof_of(
        &self,
        Removed {
            target, evidence, ..
        }: &Removed,
    ) -> Option<Proof> {
        match (target.proof, evidence) {
            (Some(proof), _) => Some(proof),
            (None, Evidence::Accepted) if !self.status().acls_are_off => Some(Proof::Accepted),
            (None, _) => self.proof(&target.key, Some(&target.instance), target.follows.as_ref()),
        }
    }

    /// Failing all else, the caller's own token serves for as long as it is in memory.
    pub fn usable_proof(&self, removed: &Removed) -> Proof {
        let is_usable = |proof: &Proof| authority::can_deliver(*proof, &self.status()).is_ok();
        self.proof_of(removed)
            .filter(is_usable)
            .unwrap_or(Proof::CallersToken)
    }

    /// Before a caller's removal is sent, ends the watched links that the watcher could otherwise finish with the
    /// fallback token, although the caller has shown no right to them. If nothing is removed, it sees them again.
    pub fn end_unproven_links(&self, key: &Key, subject: &Instance) {
        let partners: Vec<(Instance, Key)> = self.tables(|tables| {
            let partners = watched_links::partners(tables, key).into_iter();
            partners
                .map(|(partner, link)| (partner.clone(), link))
                .collect()
        });
        let is_unproven = |(partner, _): &(Instance, Key)| {
            self.proof(&key.neighbour(&partner.id), Some(partner), Some(subject))
                .is_none()
        };
        let ends = partners
            .into_iter()
            .filter(is_unproven)
            .map(|(_, link)| Edit::WatchLink(false).of(&link));
        self.apply(ends.collect());
    }

    /// Whether the queued removal that this attempt delivers has been neither cancelled nor queued anew.
    pub fn is_as_queued(&self) -> bool {
        let now = self.record(&self.intent.key).removal;
        now.zip(self.intent.queued())
            .is_some_and(|(now, then)| queued::is_same_request(&now, then))
    }

    /// A queued removal for this intent's caller, on that node.
    pub fn removal(&self, route: &NodeRoute, stage: Stage, proof: Proof) -> QueuedRemoval {
        let for_a_call = QueuedRemoval {
            stage,
            takes_links: false,
            follows: None,
            removed_links: Vec::new(),
            other_instance: None,
            node_id: route.node_id.clone(),
            proof,
            token: self.intent.caller.token,
            owner: self.intent.caller.owner,
            recorded_at: self.intent.since,
            // A caller that is still waiting is about to get 200.
            acknowledged: self.intent.is_call()
                && self.account.lock().was_acknowledged != Some(false),
            node_was_chosen: !route.is_own,
            was_begun: false,
            met_reload: false,
            may_be_cancelled: false,
            sender: self.intent.sender.clone(),
        };
        match self.intent.queued() {
            Some(earlier) => QueuedRemoval {
                stage,
                proof,
                takes_links: false,
                removed_links: Vec::new(),
                ..earlier.clone()
            },
            None => for_a_call,
        }
    }

    /// Queues a removal that Consul has not seen, which takes proof of the caller's right. Says whether it is on disk.
    pub async fn queue_unsent(
        &self,
        route: &NodeRoute,
        instance: Option<&Instance>,
        acknowledged: bool,
    ) -> bool {
        let key = self.intent.key.on(&route.key);
        let Some(proof) = self.proof(&key, instance, None) else {
            self.skip(Reason::NoProof);
            return false;
        };
        let removal = QueuedRemoval {
            acknowledged,
            takes_links: true,
            ..self.removal(route, Stage::Unsent, proof)
        };
        self.queue(&key, instance, removal).await
    }

    /// Says whether the removal is queued. The report says why not.
    pub async fn queue(
        &self,
        key: &Key,
        instance: Option<&Instance>,
        removal: QueuedRemoval,
    ) -> bool {
        let is_queued = self.write_down(key, instance, removal).await;
        self.engine.schedule(
            key,
            !matches!(
                self.intent.origin,
                Origin::Queue {
                    saw_return: false,
                    ..
                }
            ),
        );
        is_queued
    }

    /// Puts on disk what would be left undone if the process ended now. The queue takes it up when this repair ends.
    pub async fn hand_over(&self) {
        if !Safeguard::HandOver.is_on() {
            return;
        }
        let unfinished: Vec<Unfinished> = self.unfinished.lock().values().cloned().collect();
        join_all(
            unfinished
                .iter()
                .map(|unfinished| self.hand_over_one(unfinished)),
        )
        .await;
    }

    pub async fn hand_over_one(
        &self,
        Unfinished {
            removed,
            takes_links,
            ..
        }: &Unfinished,
    ) {
        let target = &removed.target;
        let queued = self
            .record(&target.key)
            .removal
            .filter(|queued| !queued.has_left());
        let may_be_hidden = removed.may_be_hidden();
        if removed.left == Left::Agent && target.route.name.is_none() {
            // The reply must not let its caller think that the catalog will be verified.
            self.skip(Reason::OwnNodeUnknown);
        }
        let removal = match (removed.left, queued) {
            _ if may_be_hidden => self.removal(
                &target.route,
                Stage::Unconfirmed,
                self.usable_proof(removed),
            ),
            (Left::Agent, _) if *takes_links || target.route.name.is_some() => {
                self.removal(&target.route, Stage::LeftAgent, self.usable_proof(removed))
            }
            _ if !takes_links => return,
            (_, Some(queued)) => *queued,
            (_, None) if target.route.agent.is_none() => self.removal(
                &target.route,
                Stage::LeftCatalog,
                self.usable_proof(removed),
            ),
            (_, None) => return,
        };
        let is_begun_by_a_call = self.intent.is_call() && target.route.agent.is_some();
        let removal = QueuedRemoval {
            // The reaper comes back for the proxies itself, since no caller has shown a right to them.
            takes_links: *takes_links && !matches!(self.intent.origin, Origin::Suspect(..)),
            follows: target
                .follows
                .as_ref()
                .filter(|_| may_be_hidden)
                .map(|leader| leader.id.clone()),
            removed_links: self.removed_links(target),
            was_begun: removal.was_begun || is_begun_by_a_call,
            ..removal
        };
        self.account.lock().handed_over.insert(target.key.clone());
        self.write_down(&target.key, Some(&target.instance), removal)
            .await;
    }

    fn removed_links(&self, leader: &Target) -> Vec<Id> {
        if leader.follows.is_some() {
            return Vec::new();
        }
        let unfinished = self.unfinished.lock();
        let removed = unfinished.values().map(|unfinished| &unfinished.removed);
        let let_go =
            removed.filter(|link| link.has_left_its_agent() && link.evidence == Evidence::Accepted);
        let_go
            .filter(|link| link.target.follows.is_some() && link.target.key.node == leader.key.node)
            .map(|link| link.target.key.id.clone())
            .chain(
                self.intent
                    .queued()
                    .into_iter()
                    .flat_map(|earlier| earlier.removed_links.clone()),
            )
            .collect()
    }

    /// Hands over a target that has yet to be removed, which takes proof of the caller's right.
    pub async fn hand_over_unsent(
        &self,
        Target {
            key,
            route,
            instance,
            ..
        }: &Target,
    ) {
        let Some(proof) = self.proof(key, Some(instance), None) else {
            return self.skip(Reason::NoProof);
        };
        let removal = QueuedRemoval {
            takes_links: true,
            ..self.removal(route, Stage::Unsent, proof)
        };
        self.account.lock().handed_over.insert(key.clone());
        self.write_down(key, Some(instance), removal).await;
    }

    /// For the end of the repair.
    pub fn release_to_queue(&self) {
        let handed_over = std::mem::take(&mut self.account.lock().handed_over);
        handed_over
            .iter()
            .for_each(|key| self.engine.schedule(key, self.intent.is_call()));
    }

    async fn write_down(
        &self,
        key: &Key,
        instance: Option<&Instance>,
        removal: QueuedRemoval,
    ) -> bool {
        if Box::pin(self.would_override_another_caller(key, instance, &removal)).await {
            return false;
        }
        // A watch for a reload rarely has anything to do, so the caller is not told of it.
        let is_told = removal.stage != Stage::Unconfirmed || self.status().agent_is_unloaded;
        let outcome = match self.obstacle_to_queueing(key, instance, &removal) {
            Some(reason) => Err(reason),
            None if self.policy().dry_run => {
                self.skip(Reason::DryRun);
                Ok(())
            }
            None => self.commit(key, instance, removal).await,
        };
        match outcome {
            Ok(()) if is_told => self.did(Action::Queued),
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
        let (record, token) = (self.record(key), self.intent.caller.token);
        let is_proven = new.token == token && new.proof != Proof::CallersToken;
        let is_in_doubt = self.intent.is_call()
            && !is_proven
            && record.removal.iter().any(|it| it.token != token);
        match instance.filter(|it| is_in_doubt && !it.name.is_empty()) {
            Some(instance) => !self.may_have_the_right(instance, record.registrant()).await,
            None => false,
        }
    }

    /// For a call that Consul has not accepted. If Consul cannot say, the caller is believed.
    pub(super) async fn may_have_the_right(
        &self,
        instance: &Instance,
        registrant: Option<Fingerprint>,
    ) -> bool {
        let token = self.intent.caller.token;
        if self.status().acls_are_off || token.is_some() && token == registrant {
            return true;
        }
        let question = [(Resource::Service, instance.name.as_str(), Access::Write)];
        match self.try_asking_about_caller(&question).await {
            Ok(answers) => answers == [true],
            Err(error) => !error.is_denial(),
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
        let (engine, stage, is_owed) = (&self.engine, new.stage, new.is_owed());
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
