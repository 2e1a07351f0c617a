//! The targets of `--forward-allow`. A name also covers the addresses that it resolves to,
//! since mesos-consul dials its master by IP address.

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Notify, watch};
use tokio::time::{sleep, timeout};

use crate::upstream::{Address, Connector, Pool};

const LOOK_UP_EVERY: Duration = Duration::from_secs(30);
/// Between two lookups, however many requests ask for one.
const LEAST_PAUSE: Duration = Duration::from_secs(1);
/// A request for an address that no name had waits this long for the next lookup.
const PATIENCE: Duration = Duration::from_secs(2);

pub struct AllowedTargets {
    listed: Vec<Arc<Pool>>,
    /// By listed name, a pool for each of its addresses.
    resolved: watch::Sender<HashMap<Address, Vec<Arc<Pool>>>>,
    is_wanted: Notify,
}

impl AllowedTargets {
    pub fn new(listed: &[Address], connection_limit: usize) -> Arc<Self> {
        let listed = listed
            .iter()
            .map(|it| Pool::new(it.clone(), Connector::default(), connection_limit))
            .collect();
        Arc::new(Self {
            listed,
            resolved: watch::Sender::default(),
            is_wanted: Notify::new(),
        })
    }

    /// Only listed names are ever looked up, and never one from a request.
    pub(super) async fn find(&self, target: &Address) -> Option<Arc<Pool>> {
        let mut resolved = self.resolved.subscribe();
        let known = self.known(target);
        let may_have_moved =
            !is_name(target) && self.names().any(|it| it.address().port() == target.port());
        if known.is_some() || !may_have_moved {
            return known;
        }
        self.is_wanted.notify_one();
        let _or_too_late = timeout(PATIENCE, resolved.changed()).await;
        self.known(target)
    }

    /// One lookup runs at a time, so a resolver that hangs holds one thread.
    pub async fn keep_resolving(
        self: Arc<Self>,
        resolve: impl AsyncFn(String) -> io::Result<Vec<SocketAddr>>,
    ) {
        loop {
            let mut resolved = self.resolved.borrow().clone();
            for name in self.names() {
                let pool_for = |socket: SocketAddr| {
                    let address = name.address().peer(socket);
                    self.known(&address)
                        .unwrap_or_else(|| Pool::new(address, Connector::default(), name.limit()))
                };
                // A name keeps its last addresses while it does not resolve.
                if let Ok(found) = resolve(name.address().authority()).await {
                    resolved.insert(
                        name.address().clone(),
                        found.into_iter().map(pool_for).collect(),
                    );
                }
            }
            self.resolved.send_replace(resolved);
            sleep(LEAST_PAUSE).await;
            let _either = timeout(LOOK_UP_EVERY - LEAST_PAUSE, self.is_wanted.notified()).await;
        }
    }

    fn known(&self, target: &Address) -> Option<Arc<Pool>> {
        let resolved = self.resolved.borrow();
        self.listed
            .iter()
            .chain(resolved.values().flatten())
            .find(|it| it.address() == target)
            .cloned()
    }

    fn names(&self) -> impl Iterator<Item = &Arc<Pool>> {
        self.listed.iter().filter(|it| is_name(it.address()))
    }
}

fn is_name(address: &Address) -> bool {
    matches!(address, Address::Tcp { host, .. } if host.parse::<IpAddr>().is_err())
}

#[cfg(test)]
mod tests {
    use parking_lot::Mutex;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_name_covers_the_addresses_that_it_last_had() {
        let allowed = AllowedTargets::new(&["master:5050".parse().unwrap()], 9);
        let record = Mutex::new("192.0.2.1:5050");
        let resolve = async |name: String| {
            assert_eq!(name, "master:5050");
            record
                .lock()
                .parse()
                .map(|it| vec![it])
                .map_err(io::Error::other)
        };
        let covers = async |target: &str| allowed.find(&target.parse().unwrap()).await.is_some();
        let requests = async {
            assert!(covers("master:5050").await && covers("192.0.2.1:5050").await);
            assert!(
                !covers("192.0.2.1:22").await
                    && !covers("192.0.2.2:5050").await
                    && !covers("other:5050").await
            );
            *record.lock() = "192.0.2.2:5050";
            assert!(covers("192.0.2.2:5050").await && !covers("192.0.2.1:5050").await);
            *record.lock() = "no answer";
            sleep(LOOK_UP_EVERY * 2).await;
            assert!(covers("192.0.2.2:5050").await);
            *record.lock() = "192.0.2.3:5050";
            sleep(LOOK_UP_EVERY * 2).await;
            assert!(!covers("192.0.2.2:5050").await);
        };
        tokio::select! {
            () = allowed.clone().keep_resolving(resolve) => unreachable!(),
            () = requests => {}
        }
    }
}
