//! What a link is, and what a removal takes with it.

use jiff::Timestamp;

use super::facts::Query;
use super::intent::Agent;
use super::policy::FanOut;
use super::situation::Situation;
use crate::model::{Instance, Key, Kind};
use crate::store::{Change, Link, Tables};

/// Both the ID and the name must match. The two must be on one node.
pub fn is_link(proxy: &Instance, service: &Instance) -> bool {
    let names_it = proxy
        .destination
        .as_ref()
        .is_some_and(|it| it.id == service.id && it.name == service.name);
    names_it
        && service.destination.is_none()
        && !service.is_consuls_own(Kind::Service)
        && !proxy.is_consuls_own(Kind::Service)
}

/// Whether either is the other's proxy.
pub fn are_linked(one: &Instance, other: &Instance) -> bool {
    is_link(one, other) || is_link(other, one)
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Followers {
    pub take: Vec<Instance>,
    /// A destination stays because a hidden proxy may still need it.
    pub held_back: bool,
}

/// What goes with `removed`, among the instances on its node.
pub fn fan_out(
    removed: &Instance,
    on_node: &[Instance],
    partial_view: bool,
    mode: FanOut,
) -> Followers {
    let others = || on_node.iter().filter(|it| it.id != removed.id);
    if mode == FanOut::Off {
        return Followers::default();
    }
    let Some(destination) = others().find(|it| is_link(removed, it)) else {
        let take = others()
            .filter(|it| is_link(it, removed))
            .cloned()
            .collect();
        return Followers {
            take,
            held_back: false,
        };
    };
    let is_last = mode == FanOut::Both && !others().any(|it| is_link(it, destination));
    Followers {
        take: (is_last && !partial_view)
            .then(|| destination.clone())
            .into_iter()
            .collect(),
        held_back: is_last && partial_view,
    }
}

/// The read that finds an instance's family, unless nothing would go with it.
pub fn proxies_query(s: &Situation, agent: Agent, instance: &Instance) -> Option<Query> {
    (s.policy.fan_out != FanOut::Off).then(|| Query::Proxies(agent, instance.family_id().clone()))
}

/// A link that was registered after a removal was asked for belongs to a new instance.
pub fn is_registered_since(s: &Situation, key: &Key, then: Timestamp) -> bool {
    s.tables
        .ledger
        .get(key)
        .is_some_and(|it| it.registered_at > then)
}

pub fn is_watched(s: &Situation, link: &Link) -> bool {
    s.tables.links.get(&s.intent.key.neighbour(&link.proxy.id)) == Some(link)
}

/// The watched links that this instance is a side of.
pub fn watched<'t>(
    tables: &'t Tables,
    key: &Key,
) -> impl Iterator<Item = (Key, &'t Link)> + use<'t> {
    let as_destination = tables
        .links
        .indexed_under(key)
        .map(|(key, link)| (key.clone(), link));
    as_destination.chain(tables.links.get(key).map(|link| (key.clone(), link)))
}

/// Stops watching the links that this instance is a side of.
pub fn end(tables: &Tables, key: &Key) -> Vec<Change> {
    watched(tables, key)
        .map(|(key, _)| Change::Link(key, None))
        .collect()
}
