//! What `sweep` and `purge` pick out of the catalog.

use std::collections::{HashMap, HashSet};

use crate::consul::{Check, Members, Node, NodeState, ServiceEntry};
use crate::model::{Id, Instance, Kind, NodeName, Probe};
use crate::rules::Finding;
use crate::rules::life::{Life, test_of_life};
use crate::rules::policy::FanOut;
use crate::rules::removal::links::{self, Family};

/// Any one of the nodes, services and IDs, and all of the tags and node meta.
#[derive(Clone, Debug, Default)]
pub struct Selector {
    pub nodes: Vec<String>,
    pub services: Vec<String>,
    pub ids: Vec<String>,
    pub tags: Vec<String>,
    pub node_meta: Vec<(String, String)>,
}

impl Selector {
    pub fn names_nodes(&self) -> bool {
        !self.nodes.is_empty() || !self.node_meta.is_empty()
    }

    pub fn names_instances(&self) -> bool {
        !self.services.is_empty() || !self.ids.is_empty() || !self.tags.is_empty()
    }

    pub fn takes_node(&self, node: &Node) -> bool {
        (self.nodes.is_empty()
            || self
                .nodes
                .iter()
                .any(|name| node.name == name.as_str().into()))
            && self
                .node_meta
                .iter()
                .all(|(key, value)| node.meta.get(key) == Some(value))
    }

    pub fn takes_entry(&self, entry: &ServiceEntry) -> bool {
        let any =
            |wanted: &[String], text: &str| wanted.is_empty() || wanted.iter().any(|it| it == text);
        any(&self.services, &entry.instance.name)
            && any(&self.ids, entry.instance.id.as_str())
            && self.tags.iter().all(|tag| entry.tags.contains(tag))
            && !entry.instance.is_consuls_own(Kind::Service)
    }
}

/// The entries of one node that are stale unless their ports are open. `agent_lacks` holds the IDs that its agent is known not to have,
/// and `counts` picks the failing checks that make an instance `critical`.
pub fn stale<'n>(
    node: &'n Node,
    state: NodeState,
    agent_lacks: &HashSet<Id>,
    counts: impl Fn(&Check) -> bool,
) -> Vec<(&'n ServiceEntry, Finding)> {
    // The catalog keeps one entry for IDs that differ only in case.
    let present: HashSet<Id> = node
        .services
        .iter()
        .map(|entry| entry.instance.id.folded())
        .collect();
    let mut checks: HashMap<&str, Vec<&Check>> = HashMap::new();
    for check in &node.checks {
        checks.entry(&check.service_id).or_default().push(check);
    }
    let checks_of = |id: &Id| checks.get(id.as_str()).into_iter().flatten().copied();
    // Maintenance makes checks critical on purpose, a sidecar's alias check among them.
    let is_in_maintenance = |instance: &Instance| {
        let of_node = checks.get("").into_iter().flatten().copied();
        of_node
            .chain(checks_of(&instance.id))
            .chain(checks_of(instance.family_id()))
            .any(Check::is_maintenance)
    };
    let reason = |instance: &Instance| {
        let orphaned = instance
            .destination
            .as_ref()
            .is_some_and(|it| !present.contains(&it.id.folded()));
        // An agent takes a nested sidecar along with its parent.
        let is_alive = || {
            let sidecar = instance.id.nested_sidecar();
            let takes_traffic = checks_of(&sidecar)
                .all(|check| !check.is_critical() || check.mirrors_maintenance());
            let of_sidecar = checks_of(&sidecar).filter(|_| takes_traffic);
            test_of_life(checks_of(&instance.id).chain(of_sidecar), Probe::Unknown) == Life::Alive
        };
        match state {
            _ if instance.is_consuls_own(Kind::Service) => None,
            NodeState::Dead => Some(Finding::DeadNode),
            NodeState::Agentless => orphaned.then_some(Finding::OrphanedProxy),
            // Nothing runs such an entry's checks any more, so their status means nothing.
            NodeState::Live if agent_lacks.contains(&instance.id) => Some(Finding::NotOnAgent),
            NodeState::Live if is_alive() => None,
            NodeState::Live if orphaned => Some(Finding::OrphanedProxy),
            NodeState::Live if is_in_maintenance(instance) => None,
            NodeState::Live => checks_of(&instance.id)
                .any(|it| it.reports_failure() && counts(it))
                .then_some(Finding::Critical),
        }
    };
    node.services
        .iter()
        .filter_map(|entry| Some((entry, reason(&entry.instance)?)))
        .collect()
}

/// Why the dead members are more likely cut off, if they are. One that left said so itself, and is no sign of that.
/// An agent never lists a member that had failed before it started, so the catalog's dead nodes count too.
pub fn partition<'a>(
    members: &'a Members,
    dead_in_catalog: impl IntoIterator<Item = &'a NodeName>,
) -> Option<String> {
    let mut is_dead: HashMap<&NodeName, bool> = members
        .iter()
        .map(|member| (&member.name, !member.is_alive()))
        .collect();
    is_dead.extend(dead_in_catalog.into_iter().map(|name| (name, true)));
    for member in members.iter().filter(|member| member.has_left()) {
        is_dead.remove(&member.name);
    }
    let dead = is_dead.values().filter(|dead| **dead).count();
    let all = is_dead.len();
    (dead * 2 > all).then(|| {
        format!("{dead} of {all} members look dead, which is more likely a network partition")
    })
}

/// The selected entries of one node, and the links that go with them.
pub fn selected<'n>(
    node: &'n Node,
    selector: &Selector,
    partial_view: bool,
    mode: FanOut,
) -> Vec<(&'n ServiceEntry, Finding)> {
    let (chosen, rest): (Vec<_>, Vec<_>) = node
        .services
        .iter()
        .partition(|entry| selector.takes_entry(entry));
    let linked = links_of(&chosen, rest, partial_view, mode)
        .into_iter()
        .map(|entry| (entry, Finding::Linked));
    chosen
        .into_iter()
        .map(|entry| (entry, Finding::Selected))
        .chain(linked)
        .collect()
}

/// Those of a node's `other` entries that go with the `chosen` ones.
pub fn links_of<'n>(
    chosen: &[&ServiceEntry],
    mut other: Vec<&'n ServiceEntry>,
    partial_view: bool,
    mode: FanOut,
) -> Vec<&'n ServiceEntry> {
    let mut families: HashMap<&Id, Vec<&Instance>> = HashMap::new();
    for entry in &other {
        families
            .entry(entry.instance.family_id())
            .or_default()
            .push(&entry.instance);
    }
    let mut linked = HashSet::new();
    for ServiceEntry { instance, .. } in chosen {
        let members = families
            .get(instance.family_id())
            .into_iter()
            .flatten()
            .copied();
        let followers = links::followers(instance, &Family::of(members, partial_view), mode);
        linked.extend(followers.take.into_iter().map(|link| link.id));
    }
    other.retain(|entry| linked.contains(&entry.instance.id));
    other
}

/// Whether what made an instance `critical` or an `orphaned-proxy` still holds, going by its agent's own checks and its port.
pub fn is_still_stale(finding: &Finding, checks: &[Check], port: Probe) -> bool {
    let has_failed =
        checks.iter().any(Check::reports_failure) && !checks.iter().any(Check::is_maintenance);
    test_of_life(checks, port) == Life::Dead
        && (has_failed || !matches!(finding, Finding::Critical))
}
