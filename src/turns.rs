//! Waiting in line for something scarce, with a deadline on progress rather than on the wait.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;

/// Hands out turns in order of arrival.
#[derive(Clone)]
pub struct Turns {
    free: Arc<Semaphore>,
    ended: Arc<AtomicU64>,
}

/// Ends when it is dropped.
pub struct Turn {
    _permit: OwnedSemaphorePermit,
    ended: Arc<AtomicU64>,
}

impl Turns {
    pub fn new(at_once: usize) -> Self {
        Self { free: Arc::new(Semaphore::new(at_once)), ended: Arc::default() }
    }

    pub fn is_full(&self) -> bool {
        self.free.available_permits() == 0
    }

    pub fn is_in_use(&self) -> bool {
        Arc::strong_count(&self.free) > 1
    }

    /// `None` if that would mean waiting.
    pub fn try_take(&self, count: u32) -> Option<Turn> {
        self.free.clone().try_acquire_many_owned(count).ok().map(|permit| self.turn(permit))
    }

    /// `None` if no turn has ended for `patience`.
    pub async fn take(&self, count: u32, patience: Duration) -> Option<Turn> {
        let waiting = self.free.clone().acquire_many_owned(count);
        Some(self.turn(while_line_moves(waiting, patience, || self.ended.load(Relaxed)).await?.ok()?))
    }

    fn turn(&self, permit: OwnedSemaphorePermit) -> Turn {
        Turn { _permit: permit, ended: self.ended.clone() }
    }
}

impl Drop for Turn {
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
    use tokio::time::sleep;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_long_line_is_served_and_one_that_stands_still_is_given_up() {
        let (turns, second) = (Turns::new(1), Duration::from_secs(1));
        let hold = async |seconds: u32| {
            let turn = turns.take(1, 2 * second).await;
            sleep(seconds * second).await;
            turn.is_some()
        };
        assert_eq!(join_all([1, 1, 1, 1, 1, 9, 1].map(hold)).await, [true, true, true, true, true, true, false]);
    }
}
