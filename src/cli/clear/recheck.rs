//! A last look before each removal, for what may have changed since the plan.

use std::cell::RefCell;
use std::collections::HashMap;
use std::time::{Duration, Instant};

use super::plan::{Fate, Item};
use crate::consul::{Client, Error, Node, NodeState, Row, Verdict};
use crate::model::{Kind, NodeName, SERF_HEALTH};
use crate::repair::links::are_linked;
use crate::repair::stale::{Why, is_still_stale};

const NODE_STATE_MAX_AGE: Duration = Duration::from_millis(200);
const STILL_LINKED: &str = "what it is linked to is still there";

pub struct Catalog {
    consul: Client,
    /// Whether each node was dead when it was last read, and when that was.
    nodes: RefCell<HashMap<NodeName, (bool, Instant)>>,
}

impl Catalog {
    pub fn new(consul: Client) -> Self {
        Self { consul, nodes: RefCell::default() }
    }

    /// What check-and-set cannot see: a row's index moves with neither its agent nor its links.
    pub async fn reason_to_leave(&self, item: &Item<'_>) -> Result<Option<Fate>, Error> {
        let instance = &item.row.instance;
        if item.state == NodeState::Dead && !self.is_still_dead(item.node).await? {
            return Ok(Some(Fate::Changed("its node is alive again")));
        }
        let family = async || {
            let node = self.consul.catalog_node(&item.node.name, Some(instance.family_id())).await?.items.pop();
            Ok::<_, Error>(node.unwrap_or_default())
        };
        let changed = match item.why {
            Why::NotOnAgent => self.consul.has_service(&instance.id).await?.then_some("the agent has it again"),
            Why::OrphanedProxy => family().await?.row(instance.family_id()).map(|_| "its destination is back"),
            Why::Linked => is_still_linked(item, &family().await?.services).then_some(STILL_LINKED),
            Why::DeadNode | Why::Critical | Why::Selected => None,
        };
        Ok(changed.map(Fate::Changed))
    }

    async fn is_still_dead(&self, node: &Node) -> Result<bool, Error> {
        let known = self.nodes.borrow().get(&node.name).copied();
        if let Some((is_dead, _)) = known.filter(|(_, at)| at.elapsed() < NODE_STATE_MAX_AGE) {
            return Ok(is_dead);
        }
        let serf = self.consul.catalog_checks(&node.name, Some(SERF_HEALTH)).await?;
        let is_dead = NodeState::of(&serf, None) != NodeState::Live;
        self.nodes.borrow_mut().insert(node.name.clone(), (is_dead, Instant::now()));
        Ok(is_dead)
    }
}

/// The agent has no check-and-set, so the instance is looked at once more first.
pub async fn deregister(agent: &Client, is_confirmed: bool, item: &Item<'_>) -> Result<Fate, Error> {
    let planned = &item.row.instance;
    let family = agent.agent_rows(Some(planned.family_id())).await?.items;
    let Some(found) = family.iter().find(|row| row.instance.id == planned.id) else {
        return Ok(match agent.has_service(&planned.id).await? {
            true => Fate::Changed("it was registered again"),
            // It went with its parent, or only the catalog had it. Verification clears the row.
            false if is_confirmed || planned.destination.is_some() && item.why != Why::OrphanedProxy => Fate::Removed,
            false => Fate::Failed(
                "the agent does not have it, and confirming which agent that is takes agent:read".to_owned(),
            ),
        });
    };
    if (&found.instance, &found.tags) != (planned, &item.row.tags) {
        return Ok(Fate::Changed("it was registered again"));
    }
    if item.why == Why::Linked && is_still_linked(item, &family) {
        return Ok(Fate::Changed(STILL_LINKED));
    }
    let has_recovered = matches!(item.why, Why::Critical | Why::OrphanedProxy)
        && !is_still_stale(item.why, &agent.service_checks(&planned.id).await?);
    if has_recovered || item.why == Why::OrphanedProxy && agent.has_service(planned.family_id()).await? {
        return Ok(Fate::Changed("it is no longer stale"));
    }
    let reply = agent.deregister_at_agent(Kind::Service, &planned.id).await?;
    match reply.verdict() {
        Verdict::Accepted | Verdict::Unknown => Ok(Fate::Removed),
        _ => Err(reply.into()),
    }
}

/// A link goes only once what takes it along has gone, and no new proxy needs it.
fn is_still_linked(item: &Item<'_>, family: &[Row]) -> bool {
    family.iter().any(|row| are_linked(&item.row.instance, &row.instance))
}
