//! What is to be removed, where, and how that went.

use std::collections::HashSet;

use super::agents::OutOfSync;
use super::survey::Survey;
use crate::consul::{self, Node, NodeState, ServiceEntry};
use crate::engine::batch::{Item, ItemResult, RemoveAt};
use crate::model::{Id, Kind, NodeName};
use crate::plural::counted;
use crate::rules::reaping::stale::{self, Selector};
use crate::rules::{FanOut, Finding};

#[derive(Default)]
pub struct Plan<'s> {
    pub items: Vec<Item<'s>>,
    /// Agentless nodes, which go once they are empty.
    pub nodes: Vec<(&'s Node, ItemResult)>,
    /// No removal would mend these.
    pub out_of_sync: Vec<OutOfSync>,
    pub warnings: Vec<String>,
    pub not_examined: Vec<String>,
    /// Live nodes whose agents could not be asked, each with the cause.
    pub unreachable: Vec<(&'s NodeName, &'s str)>,
}

impl<'s> Plan<'s> {
    pub async fn purge(
        survey: &'s Survey,
        selector: &Selector,
        fan_out: FanOut,
    ) -> Result<Self, consul::Error> {
        let mut plan = Self::default();
        plan.add(survey, selector, |node, _| {
            stale::selected(node, selector, survey.partial, fan_out)
        });
        let is_emptied = |node: &&Node| {
            let has_consul = node
                .services
                .iter()
                .any(|entry| entry.instance.is_consuls_own(Kind::Service));
            selector.takes_node(node)
                && survey.members.state_of(node) == NodeState::Agentless
                && !has_consul
        };
        if !selector.names_instances() {
            plan.nodes = survey
                .nodes
                .iter()
                .filter(is_emptied)
                .map(|node| (node, ItemResult::Planned))
                .collect();
        }
        if (survey.partial || !survey.engine.cluster.sees_every_namespace())
            && !plan.nodes.is_empty()
        {
            plan.nodes.clear();
            plan.warnings.push(
                "no node is removed, since it may have instances that this token cannot see"
                    .to_owned(),
            );
        }
        for (node, result) in std::mem::take(&mut plan.nodes) {
            match survey.has_more_than(node).await? {
                true => plan.warnings.push(format!(
                    "the node {} stays, since it has instances in other namespaces",
                    node.name
                )),
                false => plan.nodes.push((node, result)),
            }
        }
        let is_dead = |node: &&Node| {
            selector.takes_node(node) && survey.members.state_of(node) == NodeState::Dead
        };
        for Node { name, .. } in survey
            .nodes
            .iter()
            .filter(is_dead)
            .filter(|_| !selector.names_instances())
        {
            plan.warnings.push(format!(
                "the dead member {name} stays; `consul force-leave -prune {name}` removes it"
            ));
        }
        let found: HashSet<&str> = plan
            .items
            .iter()
            .map(|it| it.entry.instance.id.as_str())
            .collect();
        let unmatched = selector
            .ids
            .iter()
            .filter(|id| !found.contains(id.as_str()));
        plan.warnings
            .extend(unmatched.map(|id| format!("no selected instance has the ID {id:?}")));
        Ok(plan.finished(survey))
    }

    /// Whether nothing failed. What changed since the plan was rightly left.
    pub fn is_carried_out(&self) -> bool {
        self.results().all(|result| {
            matches!(
                result,
                ItemResult::Removed | ItemResult::Queued | ItemResult::Changed(_)
            )
        })
    }

    pub fn results(&self) -> impl Iterator<Item = &ItemResult> {
        self.items
            .iter()
            .map(|it| &it.result)
            .chain(self.nodes.iter().map(|(_, result)| result))
    }

    /// Everything that would go: instances, the nested sidecars that their agents take along, and nodes.
    pub fn size(&self) -> usize {
        self.results().count() + self.unlisted_sidecars()
    }

    pub(super) fn listed(&self) -> HashSet<(&'s NodeName, &'s Id)> {
        self.items
            .iter()
            .map(|it| (&it.node.name, &it.entry.instance.id))
            .collect()
    }

    fn unlisted_sidecars(&self) -> usize {
        let listed = self.listed();
        let has_unlisted_sidecar = |item: &&Item<'_>| {
            let sidecar = item.entry.instance.id.nested_sidecar();
            item.remove_at() == RemoveAt::Agent
                && item.node.entry(&sidecar).is_some()
                && !listed.contains(&(&item.node.name, &sidecar))
        };
        self.items.iter().filter(has_unlisted_sidecar).count()
    }

    pub(super) fn add(
        &mut self,
        survey: &'s Survey,
        selector: &Selector,
        pick: impl Fn(&'s Node, NodeState) -> Vec<(&'s ServiceEntry, Finding)>,
    ) {
        for node in survey.nodes.iter().filter(|node| selector.takes_node(node)) {
            let state = survey.members.state_of(node);
            self.items.extend(
                pick(node, state)
                    .into_iter()
                    .map(|(entry, reason)| Item::new(node, state, entry, reason)),
            );
        }
        self.warnings.extend(
            survey
                .unknown_nodes(selector)
                .map(|name| format!("no node has the name {name:?}")),
        );
        self.warn_of_idle_selectors(survey, selector);
    }

    /// A misspelled selector must not pass for a clean result.
    fn warn_of_idle_selectors(&mut self, survey: &Survey, selector: &Selector) {
        let nodes: Vec<&Node> = survey
            .nodes
            .iter()
            .filter(|it| selector.takes_node(it))
            .collect();
        let entries = || {
            nodes
                .iter()
                .flat_map(|it| &it.services)
                .filter(|it| selector.takes_entry(it))
        };
        let unmatched = selector
            .services
            .iter()
            .filter(|name| entries().all(|it| it.instance.name != **name));
        self.warnings.extend(
            unmatched.map(|name| format!("no selected instance has the service name {name:?}")),
        );
        if nodes.is_empty() && !selector.node_meta.is_empty() {
            self.warnings.push("no node matches --node-meta".to_owned());
        } else if selector.services.is_empty()
            && !selector.tags.is_empty()
            && entries().next().is_none()
        {
            self.warnings.push(format!(
                "no selected instance has the tags {:?}",
                selector.tags
            ));
        }
    }

    pub(super) fn finished(mut self, survey: &Survey) -> Self {
        self.items.sort_by(|a, b| {
            (&a.node.name, &a.entry.instance.id).cmp(&(&b.node.name, &b.entry.instance.id))
        });
        if self.items.iter().any(|it| it.state == NodeState::Dead) {
            self.warnings.push("a dead agent restores its services if it returns; wipe its data directory first, or run this again then".to_owned());
        }
        if let count @ 1.. = self.unlisted_sidecars() {
            self.warnings.push(format!(
                "an agent removes a nested sidecar with its parent; {} not listed",
                counted(count, "such is", "such are")
            ));
        }
        self.warnings.extend(
            survey
                .engine
                .cluster
                .several_agents()
                .map(|it| it.to_string()),
        );
        if survey.partial {
            self.warnings.push(
                "ACLs may have hidden part of the catalog; use a token that reads all nodes and services".to_owned(),
            );
        }
        self
    }
}
