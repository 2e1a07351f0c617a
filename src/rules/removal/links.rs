//! What a link is, and what a removal takes with it. Every choice of links is made here.

use std::collections::BTreeMap;

use crate::model::{Id, Instance, Key, Kind};
use crate::rules::policy::FanOut;
use crate::store::{QueuedRemoval, Record, Stage, Tables};

/// Both the ID and the name must match. The two must be on one node.
pub fn is_link(proxy: &Instance, service: &Instance) -> bool {
    let names_it = proxy
        .destination
        .as_ref()
        .is_some_and(|named| named.id == service.id && named.name == service.name);
    names_it
        && service.destination.is_none()
        && !service.is_consuls_own(Kind::Service)
        && !proxy.is_consuls_own(Kind::Service)
}

/// Whether either is the other's proxy.
pub fn are_linked(one: &Instance, other: &Instance) -> bool {
    is_link(one, other) || is_link(other, one)
}

/// What may be linked to one instance: a destination and the proxies that name it.
#[derive(Debug, Default)]
pub struct Family {
    /// The agent has listed these, or there is no agent to ask.
    pub certain: BTreeMap<Id, Instance>,
    /// Only the shim's records or the catalog have these, as happens during a reload.
    pub doubtful: BTreeMap<Id, Instance>,
    /// It may have a proxy that the shim cannot see.
    pub is_partial: bool,
}

impl Family {
    pub fn of<'a>(members: impl IntoIterator<Item = &'a Instance>, is_partial: bool) -> Self {
        let mut family = Self {
            is_partial,
            ..Self::default()
        };
        family.add_certain(members);
        family
    }

    pub fn add_certain<'a>(&mut self, members: impl IntoIterator<Item = &'a Instance>) {
        for member in members {
            self.doubtful.remove(&member.id);
            self.certain.insert(member.id.clone(), member.clone());
        }
    }

    pub fn add_doubtful<'a>(&mut self, members: impl IntoIterator<Item = &'a Instance>) {
        for member in members
            .into_iter()
            .filter(|member| !self.certain.contains_key(&member.id))
        {
            self.doubtful.insert(member.id.clone(), member.clone());
        }
    }

    pub fn members(&self) -> impl Iterator<Item = &Instance> {
        self.certain.values().chain(self.doubtful.values())
    }

    pub fn leave_out(&mut self, is_left_out: impl Fn(&Instance) -> bool) {
        self.certain.retain(|_, member| !is_left_out(member));
        self.doubtful.retain(|_, member| !is_left_out(member));
    }
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Followers {
    pub take: Vec<Instance>,
    /// The destination may go only once the agent is known to have lost these proxies.
    pub unless_still_there: Vec<Instance>,
    /// The destination stays because a hidden proxy may still need it.
    pub is_held_back: bool,
}

/// What goes with `removed`: all its proxies, or its destination if no other proxy needs that.
pub fn followers(removed: &Instance, family: &Family, mode: FanOut) -> Followers {
    let others = || family.members().filter(|member| member.id != removed.id);
    let proxies_of = |destination: &Instance| -> Vec<Instance> {
        others()
            .filter(|proxy| is_link(proxy, destination))
            .cloned()
            .collect()
    };
    let destination = others().find(|service| is_link(removed, service));
    match (mode, destination) {
        (FanOut::Off, _) | (FanOut::Proxies, Some(_)) => Followers::default(),
        (_, None) => Followers {
            take: proxies_of(removed),
            ..Followers::default()
        },
        (FanOut::Both, Some(destination)) => {
            let other_proxies = proxies_of(destination);
            let is_needed = other_proxies
                .iter()
                .any(|proxy| family.certain.contains_key(&proxy.id));
            if is_needed || family.is_partial {
                return Followers {
                    is_held_back: !is_needed,
                    ..Followers::default()
                };
            }
            Followers {
                take: vec![destination.clone()],
                unless_still_there: other_proxies,
                is_held_back: false,
            }
        }
    }
}

/// The other members of a family that the shim has not seen go. `key` is `member`'s.
/// Of another agent it knows only what was registered through it.
pub fn remembered<'t>(tables: &'t Tables, key: &Key, member: &Instance) -> Vec<&'t Instance> {
    let root = key.neighbour(member.family_id());
    // If a reload only hides it, its removal may spare it: its caller got an error, or what it follows may return.
    let may_come_back = |removal: &QueuedRemoval| {
        removal.stage == Stage::Unconfirmed && (!removal.acknowledged || removal.follows.is_some())
    };
    let may_be_there = |record: &&Record| match record.presence() {
        _ if record.removal.as_deref().is_some_and(may_come_back) => true,
        Some(presence) => presence.may_be_there(),
        None => record.ledger.as_ref().is_some_and(|entry| entry.at_agent),
    };
    let proxies = tables.proxies_of(&root).map(|(_, record)| record);
    let records = proxies.chain([tables.record(&root)]).filter(may_be_there);
    records
        .filter_map(|record| record.instance.as_ref())
        .filter(|other| *other.family_id() == root.id && other.id != member.id)
        .collect()
}
