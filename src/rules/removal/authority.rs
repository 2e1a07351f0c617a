//! When the fallback token may stand in for a caller's, now or later.

use super::links::is_link;
use crate::model::{Instance, Key, Kind};
use crate::rules::policy::{AgentStatus, Policy, Trust};
use crate::rules::report::Reason;
use crate::store::{Fingerprint, Proof, Record, Tables};

/// What the shim's records say of one token's right to one instance.
#[derive(Clone, Copy, Debug)]
pub struct Claim<'a> {
    pub token: Option<Fingerprint>,
    /// As Consul has it now.
    pub instance: &'a Instance,
    /// Consul once let this token write this instance.
    pub is_vouched_for: bool,
    /// Consul accepted this token's removal of it, which is still queued.
    pub was_accepted: bool,
}

impl<'a> Claim<'a> {
    /// `follows` is the instance whose removal takes this one along.
    pub fn of(
        tables: &Tables,
        token: Option<Fingerprint>,
        key: &Key,
        instance: &'a Instance,
        follows: Option<&Instance>,
    ) -> Self {
        let is_registrant = |record: &Record| token.is_some() && record.registrant() == token;
        let has_registered = |key: &Key, instance: &Instance| {
            let record = tables.record(key);
            is_registrant(record) && record.is_of(instance)
        };
        // Registering a proxy takes the right to its destination too.
        let by_its_proxy = follows.is_some_and(|proxy| {
            is_link(proxy, instance) && has_registered(&key.neighbour(&proxy.id), proxy)
        });
        // A check that was registered inside a service counts as that service's registrant's.
        let record = tables.record(key);
        let services = tables
            .records
            .indexed_under(key)
            .map(|(_, service)| service);
        let by_its_service = services
            .filter(|_| key.kind == Kind::Check && record.ledger.is_none())
            .max_by_key(|service| Some(service.ledger.as_ref()?.registered_at))
            .filter(|service| is_registrant(service))
            .and_then(|service| service.instance.as_ref())
            .is_some_and(|service| service.name == instance.name);
        let was_accepted = record.removal.as_ref().is_some_and(|removal| {
            removal.token == token && removal.proof == Proof::Accepted && !removal.has_left()
        });
        Self {
            token,
            instance,
            is_vouched_for: has_registered(key, instance) || by_its_proxy || by_its_service,
            was_accepted: was_accepted && record.to_be_removed() == Some(instance),
        }
    }

    /// Whether a dead token's deregister may be sent again with the fallback token.
    pub fn allows_rescue(&self, policy: &Policy, is_on_own_node: bool) -> Result<(), Reason> {
        if self.token.is_none() {
            return Err(Reason::NoToken);
        }
        match (self.is_vouched_for, is_on_own_node, policy.trust) {
            (false, false, _) => Err(Reason::NotRegistrant),
            (false, true, Trust::Registrant) => Err(Reason::FallbackTrust),
            _ if !self.is_covered(policy) => Err(Reason::FallbackService),
            _ => Ok(()),
        }
    }

    /// The proof that it may be removed later. Consul has not judged the token, so `any` does not apply.
    pub fn proof(&self, policy: &Policy, status: &AgentStatus) -> Option<Proof> {
        if status.acls_are_off {
            Some(Proof::AclsOff)
        } else if self.is_vouched_for && self.is_covered(policy) {
            Some(Proof::Ledger)
        } else {
            self.was_accepted.then_some(Proof::Accepted)
        }
    }

    fn is_covered(&self, policy: &Policy) -> bool {
        policy.rescued_services.is_empty() || policy.rescued_services.is_match(&self.instance.name)
    }
}

pub fn may_use_fallback_token(status: &AgentStatus) -> Result<(), Reason> {
    match status.has_fallback_token {
        true => Ok(()),
        false => Err(Reason::FallbackTokenFile),
    }
}

/// Whether there is a token to deliver a removal that has this proof.
pub fn can_deliver(proof: Proof, status: &AgentStatus) -> Result<(), Reason> {
    match proof {
        Proof::AclsOff | Proof::CallersToken => Ok(()),
        Proof::Accepted | Proof::Ledger => may_use_fallback_token(status),
    }
}

/// A call with no token would take another agent's default token, which its caller may have no way to use.
pub fn may_go_to_another_agent(token: Option<Fingerprint>, status: &AgentStatus) -> bool {
    status.acls_are_off || token.is_some()
}

/// A reaped destination takes a proxy along only if its own registrant could have.
pub fn have_one_owner(destination: &Record, proxy: &Record, status: &AgentStatus) -> bool {
    status.acls_are_off
        || proxy.registrant().is_some() && proxy.registrant() == destination.registrant()
}
