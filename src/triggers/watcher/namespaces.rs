//! The namespaces in which the upstream has services. An agent lists only one at a time.

use std::collections::BTreeSet;
use std::time::Duration;

use tokio::time::Instant;

use crate::engine::Engine;
use crate::model::{Key, Scope};
use crate::store::Record;

/// Every shim asks the same leader.
const READ_EVERY: Duration = Duration::from_secs(60);
/// The watcher waits for this read, and its lists must not be far apart.
const TIMEOUT: Duration = Duration::from_secs(1);
const MAX_NAMESPACES: usize = 64;

#[derive(Default)]
pub(super) struct Namespaces {
    /// The catalog shows those that were registered in around the shim.
    in_catalog: BTreeSet<Scope>,
    read_at: Option<Instant>,
}

impl Namespaces {
    pub async fn besides_the_default(&mut self, engine: &Engine) -> Vec<Scope> {
        let Some(node) = engine
            .cluster
            .own_node()
            .filter(|_| engine.cluster.is_enterprise())
        else {
            return Vec::new();
        };
        if self.read_at.is_none_or(|at| at.elapsed() >= READ_EVERY) {
            self.read_at = Some(Instant::now());
            let catalog = engine.cluster.as_the_shim().within(TIMEOUT);
            if let Ok(listing) = catalog.node_in_every_namespace(&node).await {
                let entries = listing
                    .items
                    .iter()
                    .flat_map(|it| &it.services)
                    .filter(|it| !it.namespace.is_empty());
                self.in_catalog = entries
                    .map(|it| Scope::of_namespace(&it.namespace).simplified(None))
                    .collect();
            }
        }
        let mut all = self.in_catalog.clone();
        engine.read(|tables| {
            let is_watched = |(key, record): (&Key, &Record)| {
                key.is_on_this_agent() && (record.is_present() || record.is_watched_link)
            };
            let has_instances = |scope: &&Scope| {
                scope.namespace.is_some() && tables.records.in_scope(scope).any(is_watched)
            };
            all.extend(tables.records.scopes().filter(has_instances).cloned());
        });
        all.into_iter()
            .filter(|it| it.is_local() && it.namespace.is_some())
            .take(MAX_NAMESPACES)
            .collect()
    }
}
