//! What the store holds of the host's ports and of ejections. These types are part of the state format too.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::records::Fingerprint;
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
}

/// A check with which the shim keeps an instance out of traffic.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ejection {
    pub cause: EjectionCause,
    pub since: Moment,
    /// The fallback token that registered the check, with which the agent syncs it.
    pub token: Option<Fingerprint>,
    /// `false` while the check is being added or taken away, when the agent and the catalog may or may not have it.
    pub is_in_place: bool,
}

#[derive(
    Clone, Debug, PartialEq, Eq, Serialize, Deserialize, strum::IntoStaticStr, strum::VariantNames,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum EjectionCause {
    /// This address and port was open, and now refuses.
    NotListening(String),
    PortTaken,
    /// Its agent says that it is critical, and cannot tell the catalog.
    OutOfSync,
}
