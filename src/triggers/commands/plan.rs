//! What is to be removed, where, and how that went.

use std::collections::HashSet;

use super::survey::Survey;
use crate::consul::{self, Node, NodeState, Row};
use crate::engine::batch::{Item, ItemResult, RemoveAt};
use crate::model::{Id, Kind, NodeName};
use crate::rules::stale::{self, Selector};
use crate::rules::{FanOut, StaleReason};

#[derive(Default)]
pub struct Plan<'s> {
    pub items: Vec<Item<'s>>,
    /// Agentless nodes, which go once they are empty.
    pub nodes: Vec<(&'s Node, ItemResult)>,
    pub warnings: Vec<String>,
}

impl<'s> Plan<'s> {
    pub async fn sweep(survey: &'s Survey, selector: &Selector, critical: bool) -> Result<Self, consul::Error> {
        let mut plan = Self::default();
        let (own, none) = (survey.own_node(), HashSet::new());
        let missing = match own {
            Some(own) => survey.missing_from_agent(own).await?,
            None if survey.engine.cluster.several_agents().is_some() => HashSet::new(),
            None => {
                plan.warnings.push("the agent's own node is not visible, so its entries were not compared with it; that takes agent:read and node:read".to_owned());
                HashSet::new()
            }
        };
        plan.add(survey, selector, |node, state| {
            let agent_lacks = if own.is_some_and(|own| own.name == node.name) { &missing } else { &none };
            stale::stale(node, state, agent_lacks, critical)
                .into_iter()
                .filter(|(row, _)| selector.takes_row(row))
                .collect()
        });
        // A destination that ACLs hide is not absent.
        let sought = |item: &Item<'s>| {
            item.row
                .instance
                .destination
                .as_ref()
                .filter(|_| item.reason == StaleReason::OrphanedProxy)
                .map(|it| it.name.as_str())
        };
        let hidden = survey.hidden_among(plan.items.iter().filter_map(sought).collect()).await?;
        plan.items.retain(|item| sought(item).is_none_or(|name| !hidden.contains(name)));
        Ok(plan.with_warnings(survey))
    }

    pub fn purge(survey: &'s Survey, selector: &Selector, fan_out: FanOut) -> Self {
        let mut plan = Self::default();
        plan.add(survey, selector, |node, _| stale::selected(node, selector, survey.partial, fan_out));
        let is_emptied = |node: &&Node| {
            let has_consul = node.services.iter().any(|row| row.instance.is_consuls_own(Kind::Service));
            selector.takes_node(node) && survey.members.state_of(node) == NodeState::Agentless && !has_consul
        };
        if !selector.names_instances() {
            plan.nodes = survey.nodes.iter().filter(is_emptied).map(|node| (node, ItemResult::Planned)).collect();
        }
        if survey.partial && !plan.nodes.is_empty() {
            plan.nodes.clear();
            plan.warnings.push("no node is removed, since it may have instances that this token cannot see".to_owned());
        }
        let found: HashSet<&str> = plan.items.iter().map(|it| it.row.instance.id.as_str()).collect();
        let unmatched = selector.ids.iter().filter(|id| !found.contains(id.as_str()));
        plan.warnings.extend(unmatched.map(|id| format!("no selected instance has the ID {id:?}")));
        plan.with_warnings(survey)
    }

    /// Whether nothing failed. What changed since the plan was rightly left.
    pub fn is_carried_out(&self) -> bool {
        self.results().all(|result| matches!(result, ItemResult::Removed | ItemResult::Changed(_)))
    }

    pub fn results(&self) -> impl Iterator<Item = &ItemResult> {
        self.items.iter().map(|it| &it.result).chain(self.nodes.iter().map(|(_, result)| result))
    }

    fn add(
        &mut self,
        survey: &'s Survey,
        selector: &Selector,
        pick: impl Fn(&'s Node, NodeState) -> Vec<(&'s Row, StaleReason)>,
    ) {
        for node in survey.nodes.iter().filter(|node| selector.takes_node(node)) {
            let state = survey.members.state_of(node);
            self.items.extend(pick(node, state).into_iter().map(|(row, reason)| Item {
                node,
                state,
                row,
                reason,
                result: ItemResult::Planned,
            }));
        }
        let unknown =
            selector.nodes.iter().filter(|name| survey.nodes.iter().all(|it| it.name != name.as_str().into()));
        self.warnings.extend(unknown.map(|name| format!("no node has the name {name:?}")));
        self.items.sort_by(|a, b| (&a.node.name, &a.row.instance.id).cmp(&(&b.node.name, &b.row.instance.id)));
    }

    fn with_warnings(mut self, survey: &Survey) -> Self {
        if self.items.iter().any(|it| it.state == NodeState::Dead) {
            self.warnings.push("a dead agent restores its services if it returns; wipe its data directory first, or run this again then".to_owned());
        }
        let listed: HashSet<(&NodeName, &Id)> =
            self.items.iter().map(|it| (&it.node.name, &it.row.instance.id)).collect();
        let has_unlisted_sidecar = |item: &&Item<'_>| {
            let sidecar = item.row.instance.id.nested_sidecar();
            item.remove_at() == RemoveAt::Agent
                && item.node.row(&sidecar).is_some()
                && !listed.contains(&(&item.node.name, &sidecar))
        };
        if let count @ 1.. = self.items.iter().filter(has_unlisted_sidecar).count() {
            self.warnings
                .push(format!("an agent removes a nested sidecar with its parent; {count} such are not listed"));
        }
        self.warnings.extend(survey.engine.cluster.several_agents().map(|it| it.to_string()));
        if survey.partial {
            self.warnings.push(
                "ACLs may have hidden part of the catalog; use a token that reads all nodes and services".to_owned(),
            );
        }
        self
    }
}
