//! The instances of members that have failed, anywhere in the datacenter.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::source::{PAUSE, Sightings, SuspectSource, pause_for, sleep_unless_reloaded};
use crate::consul::{Error, ServiceEntry};
use crate::engine::Engine;
use crate::live::Live;
use crate::model::{Key, Kind, NodeKey, NodeName, SERF_HEALTH, Scope};
use crate::rules::reaping::stale;
use crate::rules::reaping::suspects::{Spared, Suspect};
use crate::rules::{Finding, Policy};
use crate::telemetry::Area;

/// Every shim reads the same nodes from the same leader.
const MAX_NODES_READ: usize = 16;
const READ_EVERY: Duration = Duration::from_secs(60);
/// Nothing is likely to be registered on a dead node.
const READ_IF_EMPTY_EVERY: Duration = Duration::from_secs(30 * 60);

#[derive(Default)]
pub(super) struct DeadNodes {
    nodes: BTreeMap<NodeName, DeadNode>,
    pause: Duration,
}

struct DeadNode {
    /// That of its `serfHealth` check, which moves if it comes back between two looks.
    failed_at_index: u64,
    entries: Vec<ServiceEntry>,
    /// `None` reads it as soon as possible.
    next_read: Option<Instant>,
}

impl DeadNodes {
    async fn read(&mut self, engine: &Engine) -> Result<(), Error> {
        let catalog = engine.cluster.as_the_shim();
        let own = engine.cluster.own_node();
        let failed = catalog.critical_checks(Some(SERF_HEALTH)).await?;
        let mut earlier = std::mem::take(&mut self.nodes);
        for serf in failed
            .into_iter()
            .filter(|it| Some(&it.node) != own.as_ref())
        {
            let new = DeadNode {
                failed_at_index: serf.modify_index,
                entries: Vec::new(),
                next_read: None,
            };
            // One that has been back is left out of this look, which starts its clocks again.
            let node = Some(earlier.remove(&serf.node).unwrap_or(new))
                .filter(|it| it.failed_at_index == serf.modify_index);
            self.nodes.extend(node.map(|it| (serf.node, it)));
        }
        let mut due: Vec<_> = self
            .nodes
            .iter_mut()
            .filter(|(_, it)| it.next_read < Some(Instant::now()))
            .collect();
        due.sort_by_key(|(_, it)| it.next_read);
        for (name, node) in due.into_iter().take(MAX_NODES_READ) {
            node.entries = catalog
                .catalog_node(name, None)
                .await?
                .items
                .into_iter()
                .flat_map(|it| it.services)
                .collect();
            node.entries
                .retain(|it| !it.instance.is_consuls_own(Kind::Service));
            let pause = if node.entries.is_empty() {
                READ_IF_EMPTY_EVERY
            } else {
                READ_EVERY.min(self.pause * 2)
            };
            node.next_read = Some(Instant::now() + pause);
        }
        Ok(())
    }
}

impl SuspectSource for DeadNodes {
    const AREA: Area = Area::DeadNodes;

    async fn rest(&mut self, policy: &Live<Arc<Policy>>, has_asked_consul: bool) {
        self.pause = pause_for(policy.get().reaping.dead_nodes_after);
        let pause = if has_asked_consul {
            self.pause
        } else {
            PAUSE.start
        };
        sleep_unless_reloaded(Instant::now() + pause, policy).await;
    }

    async fn look(&mut self, engine: &Engine) -> Result<Sightings, String> {
        self.read(engine).await.map_err(|error| error.to_string())?;
        let policy = engine.policy.get();
        let mut look = Sightings::default();
        for (name, entry) in self
            .nodes
            .iter()
            .flat_map(|(name, node)| node.entries.iter().map(move |entry| (name, entry)))
        {
            let key = Key::new(
                &Scope::default(),
                &NodeKey::Node(name.clone()),
                Kind::Service,
                &entry.instance.id,
            );
            look.suspects.push(
                engine.read(|it| Suspect::new(&policy, it, key, name, entry, Finding::DeadNode)),
            );
        }
        // The member list is large, so it is read only if something may be reaped.
        if look.suspects.iter().any(|it| it.spared.is_none()) {
            let members = engine
                .cluster
                .as_the_shim()
                .members()
                .await
                .map_err(|error| error.to_string())?;
            look.suspects.retain(|it| {
                members
                    .named(&it.node)
                    .is_none_or(|member| !member.is_alive())
            });
            look.brake = stale::partition(&members, self.nodes.keys());
            if look.brake.is_some() {
                for suspect in &mut look.suspects {
                    suspect.spare(Spared::Partition);
                }
            }
        }
        Ok(look)
    }
}
