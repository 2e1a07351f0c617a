//! Waiting in line for something scarce, so that no caller holds up another.
//! The deadline is on the line's progress rather than on the wait.

use std::collections::HashMap;
use std::hash::Hash;
use std::net::IpAddr;
use std::pin::pin;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;

/// Who wants something scarce. Like Consul, the shim tells callers apart by their address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Requester {
    Shim,
    UnixSocket,
    Address(IpAddr),
}

impl From<Option<IpAddr>> for Requester {
    fn from(address: Option<IpAddr>) -> Self {
        address.map_or(Self::UnixSocket, Self::Address)
    }
}

/// A semaphore for each key, which exists only while it is in use.
pub struct Semaphores<K> {
    permits_each: usize,
    by_key: Mutex<HashMap<K, Weak<Semaphore>>>,
}

impl<K: Eq + Hash> Semaphores<K> {
    pub fn new(permits_each: usize) -> Self {
        Self {
            permits_each,
            by_key: Mutex::default(),
        }
    }

    pub fn of(&self, key: K) -> Arc<Semaphore> {
        let mut by_key = self.by_key.lock();
        if let Some(semaphore) = by_key.get(&key).and_then(Weak::upgrade) {
            return semaphore;
        }
        // Only when the map would grow, so that this is no scan for each new key.
        if by_key.len() == by_key.capacity() {
            by_key.retain(|_, semaphore| semaphore.strong_count() > 0);
        }
        let semaphore = Arc::new(Semaphore::new(self.permits_each));
        by_key.insert(key, Arc::downgrade(&semaphore));
        semaphore
    }
}

/// Hands out turns in order of arrival, except that whoever has its share waits in a line of its own.
/// So a newcomer never waits behind another requester's backlog.
#[derive(Clone)]
pub struct FairSemaphore {
    free: Arc<Semaphore>,
    shares: Arc<Semaphores<Requester>>,
    ended: Arc<AtomicU64>,
}

/// Ends when it is dropped.
pub struct FairPermit {
    _permit: OwnedSemaphorePermit,
    _share: OwnedSemaphorePermit,
    ended: Arc<AtomicU64>,
}

impl FairSemaphore {
    /// One requester may have them all, which suits turns that soon end.
    pub fn new(at_once: usize) -> Self {
        Self::shared(at_once, at_once)
    }

    /// For turns that a requester can hold on to.
    pub fn shared(at_once: usize, for_one_requester: usize) -> Self {
        let shares = Arc::new(Semaphores::new(for_one_requester));
        Self {
            free: Arc::new(Semaphore::new(at_once)),
            shares,
            ended: Arc::default(),
        }
    }

    pub fn is_full(&self) -> bool {
        self.free.available_permits() == 0
    }

    pub fn is_in_use(&self) -> bool {
        Arc::strong_count(&self.free) > 1
    }

    /// `None` if that would mean waiting.
    pub fn try_take(&self, requester: Requester) -> Option<FairPermit> {
        let share = self.shares.of(requester).try_acquire_owned().ok()?;
        let permit = self.free.clone().try_acquire_owned().ok()?;
        Some(FairPermit {
            _permit: permit,
            _share: share,
            ended: self.ended.clone(),
        })
    }

    /// `None` if no turn has ended for `patience`.
    pub async fn take(
        &self,
        requester: Requester,
        count: u32,
        patience: Duration,
    ) -> Option<FairPermit> {
        let waiting = async {
            let share = self
                .shares
                .of(requester)
                .acquire_many_owned(count)
                .await
                .ok()?;
            let permit = self.free.clone().acquire_many_owned(count).await.ok()?;
            Some(FairPermit {
                _permit: permit,
                _share: share,
                ended: self.ended.clone(),
            })
        };
        while_line_moves(waiting, patience, || self.ended.load(Relaxed)).await?
    }
}

impl Drop for FairPermit {
    fn drop(&mut self) {
        self.ended.fetch_add(1, Relaxed);
    }
}

/// Gives up once `served` has stood still for `patience`.
pub async fn while_line_moves<T>(
    waiting: impl Future<Output = T>,
    patience: Duration,
    served: impl Fn() -> u64,
) -> Option<T> {
    let mut waiting = pin!(waiting);
    loop {
        let before = served();
        match timeout(patience, &mut waiting).await {
            Err(_) if served() != before => {}
            outcome => return outcome.ok(),
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::future::join_all;
    use tokio::time::{Instant, sleep};

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_long_line_is_served_and_one_that_stands_still_is_given_up() {
        let (turns, second) = (FairSemaphore::new(1), Duration::from_secs(1));
        let hold = async |seconds: u32| {
            let turn = turns.take(Requester::Shim, 1, 2 * second).await;
            sleep(seconds * second).await;
            turn.is_some()
        };
        assert_eq!(
            join_all([1, 1, 1, 1, 1, 9, 1].map(hold)).await,
            [true, true, true, true, true, true, false]
        );
    }

    #[tokio::test(start_paused = true)]
    async fn a_newcomer_does_not_wait_behind_another_requesters_backlog() {
        for (turns, expected_wait) in [(FairSemaphore::new(2), 1), (FairSemaphore::shared(2, 1), 0)]
        {
            let started = Instant::now();
            let hold = async |requester: Requester| {
                let _turn = turns
                    .take(requester, 1, Duration::from_secs(2))
                    .await
                    .unwrap();
                let waited = started.elapsed().as_secs();
                sleep(Duration::from_secs(1)).await;
                waited
            };
            let waits = join_all(
                [Requester::Shim; 20]
                    .into_iter()
                    .chain([Requester::UnixSocket])
                    .map(hold),
            )
            .await;
            assert_eq!(waits[20], expected_wait);
        }
    }
}
