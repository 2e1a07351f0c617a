//! What the store holds of the host's ports. These types are part of the state format too.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::clock::Moment;
use crate::model::Listener;

/// An address and port of this host that the shim has seen open.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct OpenPort {
    /// The latest that was seen.
    pub listener: Listener,
    /// The names of the services that it has been open for.
    pub services: BTreeSet<String>,
    /// Those that it was open for before another service took it, each with when it closed.
    pub displaced: BTreeMap<String, Moment>,
    /// `None` while it is open.
    pub closed_at: Option<Moment>,
    pub handover: Option<Handover>,
    /// About when an instance last had it.
    pub used_at: Moment,
}

impl OpenPort {
    pub fn was_open_for(&self, service: &str) -> bool {
        self.services.contains(service) || self.displaced.contains_key(service)
    }
}

/// A port has a new listener, and it is not yet clear whose that is.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Handover {
    /// The services of the listener before.
    pub former: BTreeSet<String>,
    pub closed_at: Moment,
    pub opened_at: Moment,
    /// When a service that is new on the port was first seen there.
    pub newcomer_since: Option<Moment>,
    pub is_new_user: bool,
    /// Nobody has claimed the listener in the time that takes, so it may as well be a displaced service's.
    pub is_unclaimed: bool,
}
