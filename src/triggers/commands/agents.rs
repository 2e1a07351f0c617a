//! What `sweep` can learn only from the agents themselves.

use std::collections::{HashMap, HashSet};

use futures_util::{StreamExt, stream};

use super::survey::Survey;
use crate::consul::{self, Check, Client, Node, NodeState};
use crate::engine::batch::AGENT_TIMEOUT;
use crate::model::{Id, NodeName};
use crate::rules::NodeRoute;
use crate::rules::reaping::stale::Selector;

const AGENTS_AT_ONCE: usize = 8;

/// By node, the IDs in the catalog that its agent answers 404 for.
pub type Lacking = HashMap<NodeName, HashSet<Id>>;

impl Survey {
    /// Compares the upstream with the catalog, and with `all` every other live agent too.
    pub async fn compare_agents(
        &mut self,
        selector: &Selector,
        all: bool,
    ) -> Result<Lacking, consul::Error> {
        let (mut lacking, own) = (
            Lacking::new(),
            self.own_node().filter(|it| selector.takes_node(it)),
        );
        if let Some(own) = own {
            lacking.insert(own.name.clone(), missing_from(&self.consul(), own).await?);
        }
        let others = self
            .live_nodes(selector)
            .filter(|it| all && !lacking.contains_key(&it.name));
        let compare = async |node: &Node| {
            let agent = self.agent_of(&node.name)?;
            // Another agent at that address would seem to lack everything.
            let identity = agent
                .identity()
                .await
                .map_err(|error| error.with_advice())?;
            if identity.node != node.name {
                return Err(format!(
                    "{} is the agent of {}",
                    agent.address(),
                    identity.node
                ));
            }
            missing_from(&agent, node)
                .await
                .map_err(|error| error.to_string())
        };
        let outcomes = ask_each(others, compare).await;
        lacking.extend(self.note_failures(outcomes));
        Ok(lacking)
    }

    /// While a check stays critical, its agent takes minutes to tell the catalog that it has run.
    pub async fn read_check_outputs(&mut self, selector: &Selector) {
        let is_silent = |check: &Check| {
            check.is_critical() && !check.is_maintenance() && !check.reports_failure()
        };
        let nodes = self
            .live_nodes(selector)
            .filter(|it| it.checks.iter().any(is_silent));
        let read = async |node: &Node| {
            self.agent_of(&node.name)?
                .all_agent_checks()
                .await
                .map_err(|it| it.to_string())
        };
        let outcomes = ask_each(
            nodes.filter(|it| !self.unreachable.contains_key(&it.name)),
            read,
        )
        .await;
        let on_agents: HashMap<_, _> = self.note_failures(outcomes).into_iter().collect();
        for (node, on_agent) in self
            .nodes
            .iter_mut()
            .filter_map(|it| on_agents.get(&it.name).map(|own| (it, own)))
        {
            let own = on_agent
                .items
                .iter()
                .filter(|it| it.node == node.name && it.is_critical());
            let outputs: HashMap<&str, &String> =
                own.map(|it| (it.id.as_str(), &it.output)).collect();
            for check in node.checks.iter_mut().filter(|it| is_silent(it)) {
                check.output = outputs
                    .get(check.id.as_str())
                    .copied()
                    .cloned()
                    .unwrap_or_default();
            }
        }
    }

    pub fn live_nodes<'s>(&'s self, selector: &'s Selector) -> impl Iterator<Item = &'s Node> {
        let is_selected = |node: &Node| {
            selector.takes_node(node) && node.services.iter().any(|it| selector.takes_entry(it))
        };
        self.nodes
            .iter()
            .filter(move |it| self.members.state_of(it) == NodeState::Live && is_selected(it))
    }

    fn agent_of(&self, node: &NodeName) -> Result<Client, String> {
        let agent = self.members.named(node).and_then(|it| {
            NodeRoute::of_member(it, &self.engine.agent_status_in(&self.scope)).agent
        });
        let client = self
            .engine
            .client(agent.ok_or("it is not in the member list")?);
        Ok(client
            .with_token(self.engine.cluster.fallback_token())
            .in_scope(&self.scope)
            .within(AGENT_TIMEOUT))
    }

    fn note_failures<T>(
        &mut self,
        outcomes: Vec<(NodeName, Result<T, String>)>,
    ) -> Vec<(NodeName, T)> {
        let note = |(node, outcome): (NodeName, Result<T, String>)| match outcome {
            Ok(answer) => Some((node, answer)),
            Err(cause) => self.unreachable.insert(node, cause).and(None),
        };
        outcomes.into_iter().filter_map(note).collect()
    }
}

async fn ask_each<'n, T>(
    nodes: impl Iterator<Item = &'n Node>,
    ask: impl AsyncFn(&Node) -> T,
) -> Vec<(NodeName, T)> {
    let asks = stream::iter(nodes).map(async |node| (node.name.clone(), ask(node).await));
    asks.buffer_unordered(AGENTS_AT_ONCE).collect().await
}

async fn missing_from(agent: &Client, node: &Node) -> Result<HashSet<Id>, consul::Error> {
    let listed: HashSet<Id> = agent
        .agent_services()
        .await?
        .items
        .iter()
        .map(|it| it.instance.id.folded())
        .collect();
    let mut missing = HashSet::new();
    for id in node
        .services
        .iter()
        .map(|entry| &entry.instance.id)
        .filter(|id| !listed.contains(&id.folded()))
    {
        match agent.agent_service(id).await {
            Ok(None) => drop(missing.insert(id.clone())),
            Err(error) if error.is_transient() => return Err(error),
            _ => {}
        }
    }
    Ok(missing)
}
