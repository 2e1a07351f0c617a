//! Counts the shims that publish, and clears the records of nodes that have left Consul.

use std::time::Duration;

use tokio::time::Instant;

use super::record::{NODES_PREFIX, NodeRecord};
use crate::consul::{Client, Error};

/// About so many shims tidy in the time in which each rewrites its record, however many there are.
const TIDIERS: u32 = 8;
const CLEARED_AT_ONCE: usize = 64;

#[derive(Default)]
pub(super) struct Tidier {
    hosts: Option<u32>,
    next_turn: Option<Instant>,
}

impl Tidier {
    /// As of its last turn.
    pub async fn hosts(&mut self, consul: &Client) -> Result<u32, Error> {
        let hosts = match self.hosts {
            Some(hosts) => hosts,
            None => consul.key_names_under(NODES_PREFIX).await?.len() as u32,
        };
        Ok(*self.hosts.insert(hosts))
    }

    /// Does nothing unless it is time. `round` is how long a record lasts. What fails waits for the next turn.
    pub async fn take_turn(&mut self, consul: &Client, round: Duration, sees_every_node: bool) {
        let between_turns = round * (self.hosts.unwrap_or(0) / TIDIERS).max(1);
        // Shims that start together must not take their turns together.
        let first = || {
            Instant::now()
                + (between_turns - round)
                    .mul_f64(f64::from(getrandom::u32().unwrap_or(0)) / f64::from(u32::MAX))
        };
        if *self.next_turn.get_or_insert_with(first) > Instant::now() {
            return;
        }
        self.next_turn = Some(Instant::now() + between_turns - round / 10);
        if let Err(error) = self.tidy(consul, sees_every_node).await {
            tracing::debug!(
                cause = error.to_string(),
                "the records of nodes that have left could not be cleared"
            );
        }
    }

    /// The catalog keeps a node that has failed, so a dead host's last word stays for as long.
    async fn tidy(&mut self, consul: &Client, sees_every_node: bool) -> Result<(), Error> {
        let keys = consul.key_names_under(NODES_PREFIX).await?;
        self.hosts = Some(keys.len() as u32);
        let nodes = consul.node_names().await?;
        // The catalog has at least the node that has just answered, unless ACLs hide it.
        if !sees_every_node || nodes.is_empty() {
            return Ok(());
        }
        let has_left = |key: &&String| {
            key.strip_prefix(NODES_PREFIX)
                .is_some_and(|node| !nodes.contains(&node.into()))
        };
        for key in keys.iter().filter(has_left).take(CLEARED_AT_ONCE) {
            // A host that reboots leaves too, and is back before its record is overdue.
            if let Some(entry) = consul.key(key).await?
                && !NodeRecord::read(&entry.value()).is_ok_and(|record| !record.is_silent())
            {
                consul.delete_key(&entry).await?;
            }
        }
        Ok(())
    }
}
