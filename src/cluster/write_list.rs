//! The agent's `allow_write_http_from`. The agent sees only the shim's address, so the shim has to apply it.

use std::net::IpAddr;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use ipnet::IpNet;
use parking_lot::Mutex;
use tokio::time::timeout;

use super::Cluster;
use crate::cache::Cache;
use crate::consul::{Error, Identity};
use crate::upstream::Epoch;

/// A write waits this long for the list, and is then judged by the last one.
const TIMEOUT: Duration = Duration::from_secs(1);
/// If there is no last one, it waits this long and then fails.
const FIRST_TIMEOUT: Duration = Duration::from_secs(10);
/// Behind a proxy that keeps no connection, every request looks like a restart, so the list is read at most this often.
const PAUSE_BEHIND_A_PROXY: Duration = Duration::from_millis(100);

/// Only a restart changes the agent's list, so it is read once for each start.
pub(super) struct WriteList {
    /// `None` until an agent has given its list.
    networks: Mutex<Option<Vec<IpNet>>>,
    /// The start of the agent that was last asked, whether it said or not.
    asked: Cache<Epoch>,
    /// Then a lost connection is always taken for a restart, however soon it follows the last one.
    is_dialled_directly: AtomicBool,
    was_needed: AtomicBool,
}

impl WriteList {
    pub fn new(last_identity: Option<&Identity>) -> Self {
        let networks = last_identity.and_then(|identity| identity.allows_writes_from.clone());
        Self {
            networks: Mutex::new(networks),
            asked: Cache::default(),
            is_dialled_directly: false.into(),
            was_needed: false.into(),
        }
    }

    /// An agent that does not say keeps its last list.
    pub fn note(&self, identity: Option<&Identity>, epoch: Epoch) {
        if let Some(networks) = identity.and_then(|identity| identity.allows_writes_from.clone()) {
            *self.networks.lock() = Some(networks);
        }
        if let Some(identity) = identity {
            self.is_dialled_directly
                .store(identity.is_dialled_directly, Relaxed);
        }
        self.asked.keep(epoch);
    }
}

impl Cluster {
    /// By the last list that the agent gave. Most agents have none, so if it will not say, every address passes.
    pub fn takes_writes_from(&self, address: IpAddr) -> bool {
        let list = &self.write_list;
        list.was_needed
            .fetch_or(list.asked.latest().is_some(), Relaxed);
        admits(list.networks.lock().as_deref().unwrap_or_default(), address)
    }

    pub fn last_write_list(&self) -> Option<Vec<IpNet>> {
        self.write_list.networks.lock().clone()
    }

    /// Whether another host's write has passed only because the agent would not give its list.
    pub fn lacks_write_list(&self) -> bool {
        self.write_list.was_needed.load(Relaxed) && self.write_list.networks.lock().is_none()
    }

    /// `epoch` is that of the connections to the agent, as of now.
    pub fn has_current_write_list(&self, epoch: Epoch) -> bool {
        let list = &self.write_list;
        let may_be_proxied = !list.is_dialled_directly.load(Relaxed);
        list.asked.latest().is_some_and(|asked| {
            asked.value == epoch || (may_be_proxied && asked.age() < PAUSE_BEHIND_A_PROXY)
        })
    }

    /// Fails only if the agent is away.
    pub async fn read_write_list(&self, epoch: Epoch) -> Result<(), Error> {
        let reading = async {
            let _turn = self.write_list.asked.turn().await;
            if self.has_current_write_list(epoch) {
                return Ok(());
            }
            match self
                .agent
                .with_any_token(self.fallback_token())
                .identity()
                .await
            {
                Err(error) if error.is_unreachable() => return Err(error),
                outcome => self
                    .write_list
                    .note(outcome.ok().as_ref(), self.agent.epoch()),
            }
            Ok(())
        };
        if self.last_write_list().is_none() {
            return timeout(FIRST_TIMEOUT, reading)
                .await
                .unwrap_or(Err(Error::Timeout(FIRST_TIMEOUT)));
        }
        timeout(TIMEOUT, reading).await.unwrap_or_else(|_| {
            // The monitor keeps asking, and no other write need wait for a slow agent.
            self.write_list.note(None, epoch);
            Ok(())
        })
    }
}

/// Consul's rule, by which an empty list allows every address.
pub fn admits(networks: &[IpNet], address: IpAddr) -> bool {
    networks.is_empty() || networks.iter().any(|network| network.contains(&address))
}
