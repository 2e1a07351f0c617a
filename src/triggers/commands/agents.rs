//! What `sweep` can learn only from the agents themselves.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use futures_util::{StreamExt, stream};
use tokio::time::sleep;

use super::survey::Survey;
use crate::consul::{self, Check, Client, Identity, Node, NodeState, ServiceEntry};
use crate::engine::batch::AGENT_TIMEOUT;
use crate::model::{Id, Instance, NodeName};
use crate::rules::NodeRoute;
use crate::rules::life::absence::UNLOADED;
use crate::rules::reaping::out_of_sync::{self, Disagreement, NODE_ID_CLASH};
use crate::rules::reaping::stale::Selector;

const AGENTS_AT_ONCE: usize = 8;
/// What has changed between two reads is no disagreement, so each is looked at again after this.
const SYNCS_WITHIN: Duration = Duration::from_secs(1);

/// By node, the IDs in the catalog that its agent answers 404 for.
pub type Lacking = HashMap<NodeName, HashSet<Id>>;

/// An instance on which an agent and the catalog disagree.
#[derive(Clone, PartialEq)]
pub struct OutOfSync {
    pub node: NodeName,
    pub instance: Instance,
    pub how: Disagreement,
}

type Comparison = (HashSet<Id>, Vec<OutOfSync>);

impl Survey {
    /// Compares the upstream with the catalog, and with `all` every other live agent too.
    pub async fn compare_agents(
        &mut self,
        selector: &Selector,
        all: bool,
    ) -> Result<(Lacking, Vec<OutOfSync>), consul::Error> {
        let own = self.own_node().filter(|node| selector.takes_node(node));
        let mut outcomes = Vec::new();
        if let Some(own) = own {
            outcomes.push((
                own.name.clone(),
                self.compare(&self.consul(), own, selector).await?,
            ));
        }
        let is_other = |node: &&Node| {
            selector.takes_node(node)
                && self.members.state_of(node) == NodeState::Live
                && own.is_none_or(|own| own.name != node.name)
        };
        let others = self.nodes.iter().filter(|_| all).filter(is_other);
        let compare = async |node: &Node| {
            let comparison = self
                .compare(&self.agent_of(&node.name)?, node, selector)
                .await;
            comparison.map_err(|error| error.with_advice())?
        };
        outcomes.extend(ask_each(others, compare).await);
        // Servers often listen on loopback alone, and an agent with nothing in the catalog is only asked in case.
        let with_entries: HashSet<&NodeName> =
            self.live_nodes(selector).map(|node| &node.name).collect();
        outcomes.retain(|(node, outcome)| outcome.is_ok() || with_entries.contains(node));
        let mut lacking = Lacking::new();
        let mut out_of_sync = Vec::new();
        for (node, (missing, differing)) in self.note_failures(outcomes) {
            lacking.insert(node, missing);
            out_of_sync.extend(differing);
        }
        out_of_sync
            .sort_by(|one, other| (&one.node, &one.instance).cmp(&(&other.node, &other.instance)));
        Ok((lacking, out_of_sync))
    }

    /// The inner error says why nothing that this agent has is evidence about the node.
    async fn compare(
        &self,
        agent: &Client,
        node: &Node,
        selector: &Selector,
    ) -> Result<Result<Comparison, String>, consul::Error> {
        let is_upstream = self.own_node().is_some_and(|own| own.name == node.name);
        let identity = match self.engine.cluster.identity().filter(|_| is_upstream) {
            Some(known) => Identity::clone(&known),
            None => agent.identity().await?,
        };
        if identity.node != node.name {
            return Ok(Err(format!(
                "{} is the agent of {}",
                agent.address(),
                identity.node
            )));
        }
        if out_of_sync::has_another_node_id(node, &identity.node_id) {
            return Ok(Err(format!(
                "{NODE_ID_CLASH}; run consul-shim doctor there"
            )));
        }
        let on_agent = agent.agent_services().await?.items;
        let missing = missing_from(agent, &on_agent, node).await?;
        let mut differing = differences(agent, &on_agent, node, selector).await?;
        if !differing.is_empty() {
            sleep(SYNCS_WITHIN).await;
            let now = self
                .consul()
                .node_with_checks(&node.name)
                .await?
                .unwrap_or_default();
            let still =
                differences(agent, &agent.agent_services().await?.items, &now, selector).await?;
            differing.retain(|found| still.contains(found));
        }
        let is_unloaded =
            !missing.is_empty() && agent.is_loaded().await.is_ok_and(|is_loaded| !is_loaded);
        Ok(if is_unloaded {
            Err(UNLOADED.to_owned())
        } else {
            Ok((missing, differing))
        })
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
        let agent = agent.ok_or("it is not in the member list")?;
        let token = self.engine.cluster.fallback_token();
        Ok(self
            .engine
            .client_with(token, agent, &self.scope)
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

async fn differences(
    agent: &Client,
    on_agent: &[ServiceEntry],
    node: &Node,
    selector: &Selector,
) -> Result<Vec<OutOfSync>, consul::Error> {
    let checks = agent.all_agent_checks().await?.items;
    let selected = on_agent.iter().filter(|entry| selector.takes_entry(entry));
    let describe = |(entry, how): (&ServiceEntry, Disagreement)| OutOfSync {
        node: node.name.clone(),
        instance: entry.instance.clone(),
        how,
    };
    Ok(out_of_sync::disagreements(selected, &checks, node)
        .into_iter()
        .map(describe)
        .collect())
}

async fn missing_from(
    agent: &Client,
    on_agent: &[ServiceEntry],
    node: &Node,
) -> Result<HashSet<Id>, consul::Error> {
    let listed: HashSet<Id> = on_agent.iter().map(|it| it.instance.id.folded()).collect();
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
