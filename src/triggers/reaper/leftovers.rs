//! The own node's catalog entries that its agent lacks. Every shim asks the same
//! leader, so the catalog is read mostly after something has left the agent.

use std::collections::HashSet;
use std::time::Duration;

use tokio::time::Instant;

use super::source::reader;
use crate::consul::ServiceEntry;
use crate::engine::{Engine, Listed};
use crate::model::{Id, Kind, NodeName};

/// As often as a small cluster's agents compare themselves with the catalog.
const READ_EVERY: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(super) struct Leftovers {
    entries: Vec<ServiceEntry>,
    node_address: String,
    read_at: Option<Instant>,
    /// What the agent had at the look before.
    had: Vec<Id>,
}

impl Leftovers {
    /// Also gives the node's address, which is that of every instance that states none.
    pub async fn find(
        &mut self,
        engine: &Engine,
        node: &NodeName,
        listed: &Listed,
    ) -> Result<(&str, &[ServiceEntry]), String> {
        let had = std::mem::replace(&mut self.had, listed.entries.keys().cloned().collect());
        let is_current =
            self.entries.is_empty() && had.iter().all(|id| listed.entries.contains_key(id));
        self.read_at
            .take_if(|at| !is_current || at.elapsed() >= READ_EVERY);
        if self.read_at.is_none() {
            let listing = reader(engine)
                .catalog_node(node, None)
                .await
                .map_err(|error| error.to_string())?;
            let node = listing
                .items
                .into_iter()
                .next()
                .ok_or("the catalog does not have the agent's node")?;
            (self.node_address, self.entries, self.read_at) =
                (node.address, node.services, Some(Instant::now()));
            self.entries.retain(|it| {
                !listed.entries.contains_key(&it.instance.id)
                    && !it.instance.is_consuls_own(Kind::Service)
            });
        }
        if !self.entries.is_empty() {
            // The catalog keeps one entry for IDs that differ only in case.
            let folded: HashSet<Id> = listed.entries.keys().map(Id::folded).collect();
            self.entries
                .retain(|it| !folded.contains(&it.instance.id.folded()));
        }
        Ok((&self.node_address, &self.entries))
    }
}
