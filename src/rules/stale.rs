//! What `sweep` and `purge` pick out of the catalog.

use std::collections::{HashMap, HashSet};

use super::health::is_healthy;
use super::intent::StaleReason;
use super::links::fan_out;
use super::policy::FanOut;
use crate::consul::{Check, Members, Node, NodeState, ServiceEntry};
use crate::model::{Id, Instance, Kind, NodeName};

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

    pub fn takes_row(&self, row: &ServiceEntry) -> bool {
        let any =
            |wanted: &[String], text: &str| wanted.is_empty() || wanted.iter().any(|it| it == text);
        any(&self.services, &row.instance.name)
            && any(&self.ids, row.instance.id.as_str())
            && self.tags.iter().all(|tag| row.tags.contains(tag))
            && !row.instance.is_consuls_own(Kind::Service)
    }
}

/// The stale entries of one node. `agent_lacks` holds the IDs that its agent is known not to have,
/// and `counts` picks the failing checks that make an instance `critical`.
pub fn stale<'n>(
    node: &'n Node,
    state: NodeState,
    agent_lacks: &HashSet<Id>,
    counts: impl Fn(&Check) -> bool,
) -> Vec<(&'n ServiceEntry, StaleReason)> {
    // The catalog keeps one entry for IDs that differ only in case.
    let present: HashSet<Id> = node
        .services
        .iter()
        .map(|row| row.instance.id.folded())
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
        let healthy = || {
            is_healthy(checks_of(&instance.id))
                || is_healthy(checks_of(&instance.id.nested_sidecar()))
        };
        match state {
            _ if instance.is_consuls_own(Kind::Service) => None,
            NodeState::Dead => Some(StaleReason::DeadNode),
            NodeState::Agentless => orphaned.then_some(StaleReason::OrphanedProxy),
            // Nothing runs such an entry's checks any more, so their status means nothing.
            NodeState::Live if agent_lacks.contains(&instance.id) => Some(StaleReason::NotOnAgent),
            NodeState::Live if healthy() => None,
            NodeState::Live if orphaned => Some(StaleReason::OrphanedProxy),
            NodeState::Live if is_in_maintenance(instance) => None,
            NodeState::Live => checks_of(&instance.id)
                .any(|it| it.reports_failure() && counts(it))
                .then_some(StaleReason::Critical),
        }
    };
    node.services
        .iter()
        .filter_map(|row| Some((row, reason(&row.instance)?)))
        .collect()
}

/// Why the dead members are more likely cut off, if they are. One that left said so itself, and is no sign of that.
pub fn partition(
    members: &Members,
    is_dead_in_catalog: impl Fn(&NodeName) -> bool,
) -> Option<String> {
    let members = || members.iter().filter(|it| !it.has_left());
    let (dead, all) = (
        members()
            .filter(|it| !it.is_alive() || is_dead_in_catalog(&it.name))
            .count(),
        members().count(),
    );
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
) -> Vec<(&'n ServiceEntry, StaleReason)> {
    let (chosen, rest): (Vec<&ServiceEntry>, Vec<&ServiceEntry>) = node
        .services
        .iter()
        .partition(|row| selector.takes_row(row));
    let mut families: HashMap<&Id, Vec<Instance>> = HashMap::new();
    for row in &rest {
        families
            .entry(row.instance.family_id())
            .or_default()
            .push(row.instance.clone());
    }
    let followers = |row: &&ServiceEntry| {
        let family = families
            .get(row.instance.family_id())
            .map_or(&[][..], Vec::as_slice);
        fan_out(&row.instance, family, partial_view, mode).take
    };
    let linked: HashSet<Id> = chosen.iter().flat_map(followers).map(|it| it.id).collect();
    let linked = rest
        .iter()
        .filter(|row| linked.contains(&row.instance.id))
        .map(|row| (*row, StaleReason::Linked));
    chosen
        .iter()
        .map(|row| (*row, StaleReason::Selected))
        .chain(linked)
        .collect()
}
