//! What a link is, and what a removal takes with it. Pure.

use crate::model::{Instance, Kind};

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum FanOut {
    /// A destination takes its proxies, and a last proxy takes its destination
    Both,
    /// Only a destination takes its proxies
    Proxies,
    /// Nothing takes anything with it
    Off,
}

/// Both the ID and the name must match. The two must be on one node.
pub fn is_link(proxy: &Instance, service: &Instance) -> bool {
    let names_it = proxy.destination.as_ref().is_some_and(|it| it.id == service.id && it.name == service.name);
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
pub fn fan_out(removed: &Instance, on_node: &[Instance], partial_view: bool, mode: FanOut) -> Followers {
    let others = || on_node.iter().filter(|it| it.id != removed.id);
    if mode == FanOut::Off {
        return Followers::default();
    }
    let Some(destination) = others().find(|it| is_link(removed, it)) else {
        let take = others().filter(|it| is_link(it, removed)).cloned().collect();
        return Followers { take, held_back: false };
    };
    let is_last = mode == FanOut::Both && !others().any(|it| is_link(it, destination));
    Followers {
        take: (is_last && !partial_view).then(|| destination.clone()).into_iter().collect(),
        held_back: is_last && partial_view,
    }
}
