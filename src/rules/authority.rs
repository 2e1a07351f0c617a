//! When the fallback token may stand in for a caller's, now or later.

use super::intent::NodeRoute;
use super::links::{self, is_link};
use super::policy::{AgentStatus, Policy, Trust};
use super::progress::{Evidence, Target};
use super::report::Reason;
use super::situation::Situation;
use crate::model::{Instance, Key, Kind};
use crate::store::{Change, Fingerprint, LedgerEntry, Link, Proof, Work};

#[derive(Clone, Debug)]
pub struct Claim<'a> {
    pub token: Option<Fingerprint>,
    /// As Consul has it now.
    pub instance: &'a Instance,
    pub entry: Option<LedgerEntry>,
    /// The instance whose removal takes this one along, with its own entry.
    pub follows: Option<(&'a Instance, LedgerEntry)>,
    pub on_own_node: bool,
}

impl Claim<'_> {
    /// May a dead token's deregister be retried with the fallback token?
    pub fn allows_rescue(&self, policy: &Policy) -> Result<(), Reason> {
        if self.token.is_none() {
            return Err(Reason::NoToken);
        }
        match (self.is_vouched_for(), self.on_own_node, policy.trust) {
            (false, false, _) => Err(Reason::NotRegistrant),
            (false, true, Trust::Registrant) => Err(Reason::FallbackTrust),
            _ if !self.is_covered(policy) => Err(Reason::FallbackService),
            _ => Ok(()),
        }
    }

    /// Does the ledger prove the right to have this done later, with the
    /// fallback token? Consul has not judged the token, so `any` does not apply.
    pub fn proves_right(&self, policy: &Policy) -> bool {
        self.is_vouched_for() && self.is_covered(policy)
    }

    /// Whether Consul once let this token write this instance. Registering a
    /// proxy takes that right on its destination too.
    fn is_vouched_for(&self) -> bool {
        let registered = |entry: &LedgerEntry, instance: &Instance| {
            self.token.is_some() && entry.token == self.token && entry.instance.describes(instance)
        };
        self.entry
            .as_ref()
            .is_some_and(|entry| registered(entry, self.instance))
            || self.follows.as_ref().is_some_and(|(proxy, entry)| {
                registered(entry, proxy) && is_link(proxy, self.instance)
            })
    }

    fn is_covered(&self, policy: &Policy) -> bool {
        policy.rescued_services.is_empty() || policy.rescued_services.is_match(&self.instance.name)
    }
}

fn claim<'a>(
    s: &Situation,
    site: &NodeRoute,
    instance: &'a Instance,
    follows: Option<&'a Instance>,
) -> Claim<'a> {
    let (key, ledger) = (
        Key {
            id: instance.id.clone(),
            ..s.intent.key.on(&site.home)
        },
        &s.tables.ledger,
    );
    // A check that was registered inside a service counts as its service's registrant's.
    let of_its_service = || {
        let (_, entry) = ledger
            .indexed_under(&key)
            .filter(|_| key.kind == Kind::Check)
            .max_by_key(|(_, it)| it.registered_at)?;
        Some(LedgerEntry {
            instance: Instance::named(key.id.clone(), &entry.instance.name),
            ..entry.clone()
        })
    };
    Claim {
        token: s.intent.caller.token,
        instance,
        entry: ledger.get(&key).cloned().or_else(of_its_service),
        follows: follows.and_then(|it| Some((it, ledger.get(&key.neighbour(&it.id))?.clone()))),
        on_own_node: site.is_own,
    }
}

pub fn may_use_fallback_token(standing: &AgentStatus) -> Result<(), Reason> {
    if standing.has_fallback_token {
        Ok(())
    } else {
        Err(Reason::FallbackTokenFile)
    }
}

pub fn may_rescue(s: &Situation, target: &Target) -> Result<(), Reason> {
    may_use_fallback_token(s.standing)?;
    claim(s, &target.site, &target.instance, target.follows.as_ref()).allows_rescue(s.policy)
}

/// Whether there is a token to deliver a removal that has this proof.
pub fn can_deliver(s: &Situation, proof: Proof) -> Result<(), Reason> {
    match proof {
        Proof::AclsOff | Proof::CallersToken => Ok(()),
        Proof::Accepted | Proof::Ledger => may_use_fallback_token(s.standing),
    }
}

/// Proof that does not need Consul to have judged the call.
pub fn proof_for(
    s: &Situation,
    site: &NodeRoute,
    instance: &Instance,
    follows: Option<&Instance>,
) -> Option<Proof> {
    // What this token has had queued, if only as a link, it has shown its right to.
    let queued = s.tables.pending.get(&Key {
        id: instance.id.clone(),
        ..s.intent.key.on(&site.home)
    });
    let queued = queued
        .filter(|it| it.token == s.intent.caller.token && it.instance.as_ref() == Some(instance));
    match s.standing.acls_are_off {
        true => Some(Proof::AclsOff),
        false if claim(s, site, instance, follows).proves_right(s.policy) => Some(Proof::Ledger),
        false => queued
            .filter(|it| it.proof == Proof::Accepted && it.work != Work::CatalogEntry)
            .map(|it| it.proof),
    }
}

/// The same for the instance that the caller named, of which nothing may be known.
pub fn proof_of_unsent(
    s: &Situation,
    site: &NodeRoute,
    instance: Option<&Instance>,
) -> Option<Proof> {
    match instance {
        Some(instance) => proof_for(s, site, instance, None),
        None => s.standing.acls_are_off.then_some(Proof::AclsOff),
    }
}

pub fn proof_of(s: &Situation, target: &Target) -> Option<Proof> {
    match target.evidence {
        Evidence::Accepted => Some(proof_of_acceptance(s)),
        _ => proof_for(s, &target.site, &target.instance, target.follows.as_ref()),
    }
}

/// Failing all else, the caller's own token serves for as long as it is in memory.
pub fn usable_proof(s: &Situation, target: &Target) -> Proof {
    proof_of(s, target)
        .filter(|it| can_deliver(s, *it).is_ok())
        .unwrap_or(Proof::CallersToken)
}

pub fn proof_of_acceptance(s: &Situation) -> Proof {
    if s.standing.acls_are_off {
        Proof::AclsOff
    } else {
        Proof::Accepted
    }
}

/// Before a caller's removal is sent, ends the watched links that the watcher
/// could otherwise finish with the fallback token although the caller has
/// shown no right to them. If nothing is removed, the watcher sees them again.
pub fn end_unproven_links(s: &Situation, site: &NodeRoute, subject: &Instance) -> Vec<Change> {
    let is_unproven = |link: &Link| {
        let other = if link.proxy.id == subject.id {
            &link.destination
        } else {
            &link.proxy
        };
        proof_for(s, site, other, Some(subject)).is_none()
    };
    let watched = links::watched(s.tables, &s.intent.key.on(&site.home));
    watched
        .filter(|(_, link)| is_unproven(link))
        .map(|(key, _)| Change::Link(key, None))
        .collect()
}
