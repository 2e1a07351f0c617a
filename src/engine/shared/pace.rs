//! Keeps the shim's own restores from occupying an agent at which registers have become slow.
//!
//! An agent holds up its other callers while it syncs, which it does at each register. A wiped
//! Consul 1.7 with ACLs then retries the refused removal of every old entry, for seconds on end.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until};

const SLOW: Duration = Duration::from_millis(500);
/// A slow register is followed by a rest of this many times its length.
const REST_FACTOR: u32 = 2;

#[derive(Default)]
pub struct Pace {
    /// `None` if the latest register was quick.
    rests_until: Mutex<Option<Instant>>,
    one_at_a_time: tokio::sync::Mutex<()>,
}

impl Pace {
    /// While the agent is slow, waits until it has had its rest. The others then wait for the guard.
    pub async fn wait(&self) -> Option<tokio::sync::MutexGuard<'_, ()>> {
        self.rests_until()?;
        let guard = self.one_at_a_time.lock().await;
        while self.is_resting() {
            sleep_until(self.rests_until()?).await;
        }
        self.rests_until().map(|_| guard)
    }

    pub fn is_resting(&self) -> bool {
        self.rests_until().is_some_and(|end| end > Instant::now())
    }

    pub async fn time<T>(&self, register: impl Future<Output = T>) -> T {
        let started = Instant::now();
        let outcome = register.await;
        let took = started.elapsed();
        *self.rests_until.lock() = (took > SLOW).then(|| Instant::now() + took * REST_FACTOR);
        outcome
    }

    fn rests_until(&self) -> Option<Instant> {
        *self.rests_until.lock()
    }
}

#[cfg(test)]
mod tests {
    use futures_util::future::join_all;
    use tokio::time::sleep;

    use super::*;

    /// After one register of 3 s, when each of these starts, in milliseconds.
    async fn starts_after_a_slow_one(lengths: [u64; 3]) -> Vec<u128> {
        let pace = Pace::default();
        pace.time(sleep(Duration::from_secs(3))).await;
        let since = Instant::now();
        let register = async |length| {
            let _guard = pace.wait().await;
            let start = since.elapsed().as_millis();
            pace.time(sleep(Duration::from_millis(length))).await;
            start
        };
        join_all(lengths.map(register)).await
    }

    #[tokio::test(start_paused = true)]
    async fn slow_registers_go_one_at_a_time_with_a_rest_after_each() {
        assert_eq!(
            starts_after_a_slow_one([1000, 2000, 1000]).await,
            [6000, 9000, 15000]
        );
    }

    #[tokio::test(start_paused = true)]
    async fn one_quick_register_lets_all_the_others_go() {
        assert_eq!(
            starts_after_a_slow_one([10, 10, 10]).await,
            [6000, 6010, 6010]
        );
    }
}
