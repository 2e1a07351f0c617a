//! Turns a caller's request into background work, which takes proof of its right.

use jiff::Timestamp;

use super::job::{Job, Site};
use super::remove::Removal;
use super::report::{Action, Reason};
use crate::model::{Instance, Key, Kind};
use crate::store::{Pending, Proof, Work};

impl Job<'_> {
    /// Proof that does not need Consul to have judged the call.
    pub fn proof_for(&self, removal: Removal<'_>) -> Option<Proof> {
        if self.repairer.cluster.acls_are_off() {
            return Some(Proof::AclsOff);
        }
        self.repairer.policy.rescue.proves_right(&self.claim(removal)).then_some(Proof::Ledger)
    }

    /// The same for the subject, of which nothing may be known.
    pub(super) fn proof_for_subject(&self, site: &Site, instance: Option<&Instance>) -> Option<Proof> {
        match instance {
            Some(instance) => self.proof_for(Removal::in_catalog(site, Kind::Service, instance)),
            None => self.repairer.cluster.acls_are_off().then_some(Proof::AclsOff),
        }
    }

    /// Records a removal that Consul has not seen. Says whether it is on disk.
    pub(super) async fn queue_with_proof(&self, site: &Site, instance: Option<&Instance>, work: Work) -> bool {
        let Some(proof) = self.proof_for_subject(site, instance) else {
            self.skip(Reason::NoProof);
            return false;
        };
        self.queue(site, self.pending(site, instance, work, proof)).await
    }

    /// Records a removal that Consul has accepted from this caller.
    pub(super) async fn queue_accepted(&self, site: &Site, instance: &Instance, work: Work) -> bool {
        self.queue(site, self.pending(site, Some(instance), work, self.proof_of_acceptance())).await
    }

    /// Records the removal of a link, which only happens if its leader goes.
    pub(super) async fn queue_link(&self, site: &Site, link: &Instance, leader: &Instance, proof: Proof) {
        let pending = self.pending(site, Some(link), Work::Instance, proof);
        self.queue(site, Pending { follows: Some(leader.id.clone()), ..pending }).await;
    }

    pub(super) fn proof_of_acceptance(&self) -> Proof {
        if self.repairer.cluster.acls_are_off() { Proof::AclsOff } else { Proof::Accepted }
    }

    /// Makes sure that rows are cleared even if this process does not live to do it.
    pub(super) async fn queue_unverified(&self) {
        let unverified = self.unverified.lock().clone();
        let known = unverified.iter().filter(|(site, _)| site.node.is_known());
        futures_util::future::join_all(known.map(|(site, it)| self.queue_accepted(site, it, Work::Row))).await;
    }

    fn pending(&self, site: &Site, instance: Option<&Instance>, work: Work, proof: Proof) -> Pending {
        Pending {
            instance: instance.cloned(),
            node_id: site.node_id.clone(),
            work,
            follows: None,
            proof,
            token: self.actor.fingerprint,
            recorded_at: Timestamp::now(),
        }
    }

    async fn queue(&self, site: &Site, pending: Pending) -> bool {
        let id = pending.instance.as_ref().map_or(&self.subject.id, |it| &it.id);
        let key = Key::new(&self.subject.scope, &site.node, Kind::Service, id);
        let recorded = self.record(key, pending).await;
        match recorded {
            Ok(()) => self.did(Action::Queued),
            Err(reason) => self.skip(reason),
        }
        recorded.is_ok()
    }

    async fn record(&self, key: Key, pending: Pending) -> Result<(), Reason> {
        let store = &self.repairer.store;
        let described = pending.instance.clone().unwrap_or(Instance::named(key.id.clone(), ""));
        if described.is_consuls_own(Kind::Service) {
            return Err(Reason::Reserved);
        }
        if pending.proof != Proof::AclsOff {
            self.fallback_token()?;
        }
        if self.is_superseded(&key) {
            return Err(Reason::Changed);
        }
        if self.repairer.policy.dry_run {
            self.did(Action::Queued);
            return Err(Reason::DryRun);
        }
        let earlier = store.pending.get(&key);
        // A client that retries must not restart the wait for the instance's checks, nor the 72 hours.
        let is_repeat =
            earlier.as_ref().is_some_and(|it| *it == Pending { recorded_at: it.recorded_at, ..pending.clone() });
        if !is_repeat {
            store.pending.insert(key.clone(), pending).map_err(|_| Reason::QueueFull)?;
        }
        if store.flush().await {
            return Ok(());
        }
        if earlier.is_none() {
            store.pending.remove(&key);
        }
        Err(Reason::StoreFailed)
    }
}
