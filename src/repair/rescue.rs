//! Whether the fallback token may stand in for a caller's. Pure.

use globset::GlobSet;

use super::links::is_link;
use super::report::Reason;
use crate::model::Instance;
use crate::store::{Entry, Fingerprint};

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Trust {
    /// Only for an instance that the same token registered through the shim
    Registrant,
    /// For any instance on the agent's own node, and so for any made-up token
    Any,
}

#[derive(Clone, Debug)]
pub struct Rule {
    pub trust: Trust,
    /// Empty allows every service name.
    pub services: GlobSet,
}

#[derive(Clone, Debug)]
pub struct Claim<'a> {
    pub token: Option<Fingerprint>,
    /// As Consul has it now.
    pub instance: &'a Instance,
    pub entry: Option<Entry>,
    /// The instance whose removal takes this one along, with its own entry.
    pub follows: Option<(&'a Instance, Entry)>,
    pub on_own_node: bool,
}

impl Claim<'_> {
    /// Whether Consul once let this token write this instance. Registering a
    /// proxy takes that right on its destination too.
    fn is_vouched_for(&self) -> bool {
        let registered = |entry: &Entry, instance: &Instance| {
            self.token.is_some() && entry.token == self.token && entry.instance.describes(instance)
        };
        self.entry.as_ref().is_some_and(|entry| registered(entry, self.instance))
            || self
                .follows
                .as_ref()
                .is_some_and(|(proxy, entry)| registered(entry, proxy) && is_link(proxy, self.instance))
    }
}

impl Rule {
    /// May a dead token's deregister be retried with the fallback token?
    pub fn allows_rescue(&self, claim: &Claim) -> Result<(), Reason> {
        if claim.token.is_none() {
            return Err(Reason::NoToken);
        }
        match (claim.is_vouched_for(), claim.on_own_node, self.trust) {
            (false, false, _) => Err(Reason::NotRegistrant),
            (false, true, Trust::Registrant) => Err(Reason::FallbackTrust),
            _ if !self.covers(claim.instance) => Err(Reason::FallbackService),
            _ => Ok(()),
        }
    }

    /// Does the ledger prove the right to have this done later, with the
    /// fallback token? Consul has not judged the token, so `any` does not apply.
    pub fn proves_right(&self, claim: &Claim) -> bool {
        claim.is_vouched_for() && self.covers(claim.instance)
    }

    fn covers(&self, instance: &Instance) -> bool {
        self.services.is_empty() || self.services.is_match(&instance.name)
    }
}
