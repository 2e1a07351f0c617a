//! The own node as the catalog has it, to compare the agent with. Every shim asks
//! the same leader, so it is read mostly after something has changed on the agent.

use std::collections::HashSet;
use std::time::Duration;

use tokio::time::Instant;

use crate::consul::{Check, Node, ServiceEntry};
use crate::engine::{Engine, Listed};
use crate::model::{Id, Kind, NodeName};
use crate::rules::reaping::out_of_sync::{self, NODE_ID_CLASH};

/// As often as a small cluster's agents compare themselves with the catalog.
const READ_EVERY: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(super) struct Catalog {
    pub node_address: String,
    /// The entries that the agent lacks.
    pub leftovers: Vec<ServiceEntry>,
    pub out_of_sync: Vec<Id>,
    /// The instances whose ejection the agent has ended, and could not tell the catalog of.
    pub still_ejected: Vec<Id>,
    read_at: Option<Instant>,
    /// What the agent had at the look before, and the checks that were critical then.
    had: Vec<Id>,
    was_critical: HashSet<String>,
}

impl Catalog {
    pub async fn compare(
        &mut self,
        engine: &Engine,
        name: &NodeName,
        listed: &Listed,
        checks: &[Check],
    ) -> Result<(), String> {
        let critical = checks.iter().filter(|check| check.is_critical());
        let critical: HashSet<String> = critical.map(|check| check.id.clone()).collect();
        let is_current = self.leftovers.is_empty()
            && self.out_of_sync.is_empty()
            && self.had.iter().all(|id| listed.entries.contains_key(id))
            && self.was_critical == critical;
        self.had = listed.entries.keys().cloned().collect();
        self.was_critical = critical;
        self.still_ejected.clear();
        self.read_at
            .take_if(|at| !is_current || at.elapsed() >= READ_EVERY);
        if self.read_at.is_some() {
            return Ok(());
        }
        let node = read(engine, name).await?;
        let differing = out_of_sync::disagreements(listed.entries.values(), checks, &node);
        self.out_of_sync = differing
            .iter()
            .map(|(entry, _)| entry.instance.id.clone())
            .collect();
        let on_agent: HashSet<&str> = checks.iter().map(|check| check.id.as_str()).collect();
        let stale = node
            .checks
            .iter()
            .filter(|check| check.is_ejection() && !on_agent.contains(check.id.as_str()));
        self.still_ejected = stale
            .filter_map(|check| Id::new(&check.service_id))
            .collect();
        // The catalog keeps one entry for IDs that differ only in case.
        let folded: HashSet<Id> = listed.entries.keys().map(Id::folded).collect();
        self.leftovers = node.services;
        self.leftovers.retain(|ServiceEntry { instance, .. }| {
            !folded.contains(&instance.id.folded()) && !instance.is_consuls_own(Kind::Service)
        });
        self.node_address = node.address;
        self.read_at = Some(Instant::now());
        Ok(())
    }
}

async fn read(engine: &Engine, name: &NodeName) -> Result<Node, String> {
    let node = engine
        .cluster
        .as_the_shim()
        .node_with_checks(name)
        .await
        .map_err(|error| error.to_string())?;
    let node = node.ok_or("the catalog does not have the agent's node")?;
    match out_of_sync::has_another_node_id(&node, &engine.own_route().node_id) {
        true => Err(NODE_ID_CLASH.to_owned()),
        false => Ok(node),
    }
}
