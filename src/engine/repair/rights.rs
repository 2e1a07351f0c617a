//! What shows a caller's right to an instance, which a removal needs if it is sent later or with the shim's token.

use super::context::Repair;
use crate::consul::{Access, Resource};
use crate::model::{Instance, Key};
use crate::rules::deregister::disclosure;
use crate::rules::records::watched_links;
use crate::rules::removal::authority::{self, Claim};
use crate::rules::removal::target::{Evidence, Removed};
use crate::store::{Edit, Fingerprint, Proof};

impl Repair {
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
}
