//! An ID with no tie to this node is sought in the catalog, and removed if exactly one other node has it.

use std::net::IpAddr;

use crate::clock::Moment;
use crate::consul::{Error, Listing, Node, NodeState};
use crate::model::{Id, Instance, NodeName};
use crate::model::{Key, Scope};
use crate::rules::policy::{CatalogFallback, Policy};
use crate::rules::report::Reason;
use crate::rules::restore::LATELY;
use crate::store::Tables;
use crate::store::{Presence, Record};

/// A name with one of these in it means the host that looks it up.
const LOCAL_NAMES: [&str; 4] = [
    "localhost",
    "loopback",
    "docker.internal",
    "containers.internal",
];

pub fn may_search(policy: &Policy, is_forwarded: bool) -> Result<(), Reason> {
    match policy.catalog_fallback {
        CatalogFallback::Off => Err(Reason::CatalogFallback),
        _ if is_forwarded => Err(Reason::NotFound),
        CatalogFallback::OwnNode => Err(Reason::CatalogFallback),
        CatalogFallback::All => Ok(()),
    }
}

/// Who has the ID, going by a search of the catalog.
#[derive(Debug, PartialEq, Eq)]
pub enum WhoHasIt<'a> {
    /// The own node has gained the entry since the shim looked there.
    OwnNode(&'a Instance),
    OneOther(&'a NodeName, &'a Instance),
    /// Every node that has it has a copy of this one instance.
    Copies(&'a Instance),
    Unclear(Reason),
}

pub fn who_has_it<'a>(
    found: &'a Listing<Node>,
    id: &Id,
    own_node: Option<&NodeName>,
    takes_copies: bool,
) -> WhoHasIt<'a> {
    let with_instance = |node: &'a Node| Some((node, &node.entry(id)?.instance));
    let holders: Vec<(&Node, &Instance)> = found.items.iter().filter_map(with_instance).collect();
    if let Some((_, instance)) = holders
        .iter()
        .find(|(node, _)| Some(&node.name) == own_node)
    {
        return WhoHasIt::OwnNode(instance);
    }
    // A lone instance at its own node's address may be a replica.
    let are_copies = |first: &Instance| {
        has_explicit_address(first)
            && holders.iter().all(|(_, instance)| *instance == first)
            && holders
                .iter()
                .any(|(node, _)| node.address != first.address)
    };
    match holders[..] {
        [(_, first), ..] if takes_copies && !found.partial && are_copies(first) => {
            WhoHasIt::Copies(first)
        }
        [_, _, ..] => WhoHasIt::Unclear(Reason::Ambiguous),
        _ if found.partial => WhoHasIt::Unclear(Reason::PartialView),
        [] => WhoHasIt::Unclear(Reason::NotFound),
        [(node, instance)] => WhoHasIt::OneOther(&node.name, instance),
    }
}

/// Whether this agent has an instance of the service, or lately had one.
pub fn has_had_service(tables: &Tables, scope: &Scope, name: &str, now: Moment) -> bool {
    let Some(by_name) = Id::new(name).map(|name| Key::on_this_agent(scope, &name)) else {
        return false;
    };
    let is_of_it = |record: &Record| record.instance.iter().any(|instance| instance.name == name);
    let mut present = tables
        .records
        .indexed_under(&by_name)
        .map(|(_, record)| record)
        .chain([tables.record(&by_name)]);
    let mut departed = tables
        .departed(true)
        .rev()
        .take_while(|(since, _)| since.age(now) < LATELY);
    present.any(|record| record.is_present() && is_of_it(record))
        || departed.any(|(_, key)| key.scope == *scope && is_of_it(tables.record(key)))
}

/// What a deregister means for an ID that the shim has lately removed from another node, which still lacks it.
#[derive(Debug, PartialEq, Eq)]
pub enum Repeat {
    Continues,
    /// Only its catalog entry is known to have gone, and a live agent restores that.
    AskItsAgent,
    /// That removal is over and done with, and a syncer has since put the ID on another node.
    IsANewCall,
    Unclear(Reason),
}

pub fn repeat(
    earlier: &Record,
    its_node: NodeState,
    found: &Listing<Node>,
    id: &Id,
    takes_copies: bool,
) -> Repeat {
    let is_a_copy = |node: &Node| {
        takes_copies && node.entry(id).map(|entry| &entry.instance) == earlier.instance.as_ref()
    };
    let is_elsewhere = !found.items.iter().all(is_a_copy);
    // A replica that was there all along has not moved.
    let was_the_only_one = earlier
        .state
        .as_ref()
        .is_some_and(|state| state.was_the_only_one);
    match earlier.presence() {
        _ if is_elsewhere && was_the_only_one && its_node == NodeState::Agentless => {
            Repeat::IsANewCall
        }
        Some(Presence::Removed { .. }) if !is_elsewhere => Repeat::Continues,
        // It may be the retry of a call whose reply was lost, so it must not go on to the next node. Nor is the ID gone.
        _ if is_elsewhere => Repeat::Unclear(Reason::Ambiguous),
        _ if found.partial => Repeat::Unclear(Reason::PartialView),
        _ if its_node == NodeState::Live => Repeat::AskItsAgent,
        _ if earlier.instance.is_none() => Repeat::Unclear(Reason::NotFound),
        _ => Repeat::Continues,
    }
}

/// Whether the same ID, name and port at this address is one process, whichever node lists it.
pub fn has_explicit_address(instance: &Instance) -> bool {
    let host = instance
        .address
        .trim_matches(['[', ']', '.'])
        .to_ascii_lowercase();
    let is_label = |label: &str| {
        !label.is_empty()
            && label
                .chars()
                .all(|it| it.is_ascii_alphanumeric() || matches!(it, '-' | '_'))
    };
    match host.parse::<IpAddr>().map(|ip| ip.to_canonical()) {
        Ok(IpAddr::V4(ip)) => !ip.is_loopback() && !ip.is_unspecified() && !ip.is_link_local(),
        Ok(IpAddr::V6(ip)) => {
            !ip.is_loopback() && !ip.is_unspecified() && !ip.is_unicast_link_local()
        }
        Err(_) => {
            host.split('.').all(is_label)
                && host.contains(|it: char| it.is_ascii_alphabetic())
                && !LOCAL_NAMES.iter().any(|name| host.contains(name))
        }
    }
}

/// What the agent at another node's address has under the ID.
#[derive(Debug)]
pub enum AtOwner {
    Has(Instance),
    Lacks,
    /// It has another instance than the catalog's.
    Changed,
    WrongAgent,
    Failed(Error),
}

/// Several agents can share an address. `is_owner` is `None` if the token may not ask the
/// agent for its name, and the instance then has to match the catalog's `entry`.
pub fn at_owner(
    is_owner: Option<bool>,
    found: Option<Instance>,
    entry: Option<&Instance>,
) -> AtOwner {
    match (is_owner, found) {
        (Some(true) | None, Some(found)) if Some(&found) == entry => AtOwner::Has(found),
        (Some(true), Some(found)) if entry.is_none() => AtOwner::Has(found),
        (Some(true), Some(_)) => AtOwner::Changed,
        (Some(true), None) => AtOwner::Lacks,
        _ => AtOwner::WrongAgent,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::build::service;

    fn is_explicit(address: &str) -> bool {
        has_explicit_address(&Instance {
            address: address.into(),
            ..service("web", "web")
        })
    }

    #[test]
    fn an_address_that_means_another_host_on_each_node_is_not_explicit() {
        for address in [
            "",
            "127.0.0.1",
            "127.0.1.1",
            "::1",
            "[::1]",
            "::ffff:127.0.0.1",
            "0.0.0.0",
            "::",
            "LocalHost.",
        ] {
            assert!(!is_explicit(address), "{address}");
        }
        let odd = [
            "127.0.0.1:80",
            "127.1",
            "::1%lo",
            "unix:///run/a",
            "169.254.1.1",
            "fe80::1",
            "host.docker.internal",
            "ip6-localhost",
        ];
        assert!(!odd.into_iter().any(is_explicit));
        assert!(
            ["192.0.2.1", "2001:db8::1", "web.example"]
                .into_iter()
                .all(is_explicit)
        );
    }
}
