//! The latest answer to one costly read. Those who find it too old take turns, so that one reads for all.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::MutexGuard;
use tokio::time::Instant;

pub struct Cache<T> {
    latest: Mutex<Option<Cached<T>>>,
    reading: tokio::sync::Mutex<()>,
}

#[derive(Clone)]
pub struct Cached<T> {
    pub value: T,
    pub asked_at: Instant,
    pub took: Duration,
}

/// The right to read. Others wait until it is dropped, and then find what it has kept.
pub struct Turn<'c, T> {
    cache: &'c Cache<T>,
    began: Instant,
    _alone: MutexGuard<'c, ()>,
}

impl<T> Default for Cache<T> {
    fn default() -> Self {
        Self {
            latest: Mutex::default(),
            reading: tokio::sync::Mutex::default(),
        }
    }
}

impl<T> Cached<T> {
    /// Since the answer came.
    pub fn age(&self) -> Duration {
        self.asked_at.elapsed().saturating_sub(self.took)
    }
}

impl<T: Clone> Cache<T> {
    pub fn latest(&self) -> Option<Cached<T>> {
        self.latest.lock().clone()
    }

    /// The latest answer if that will do, and otherwise the result of `read`. A failure is not kept.
    pub async fn get<E>(
        &self,
        will_do: impl Fn(&Cached<T>) -> bool,
        read: impl Future<Output = Result<T, E>>,
    ) -> Result<T, E> {
        let turn = self.turn().await;
        if let Some(cached) = self.latest().filter(will_do) {
            return Ok(cached.value);
        }
        read.await.inspect(|value| turn.keep(value.clone()))
    }

    /// Waits for any read that is running.
    pub async fn turn(&self) -> Turn<'_, T> {
        let alone = self.reading.lock().await;
        Turn {
            cache: self,
            began: Instant::now(),
            _alone: alone,
        }
    }

    /// For an answer that has come by some other read.
    pub fn keep(&self, value: T) {
        *self.latest.lock() = Some(Cached {
            value,
            asked_at: Instant::now(),
            took: Duration::ZERO,
        });
    }

    pub fn forget_if(&self, is_void: impl FnOnce(&Cached<T>) -> bool) {
        self.latest.lock().take_if(|cached| is_void(cached));
    }

    /// It has no answer, and none is on its way.
    pub fn is_unused(&self) -> bool {
        self.latest.lock().is_none() && self.reading.try_lock().is_ok()
    }
}

impl<T> Turn<'_, T> {
    pub fn keep(&self, value: T) {
        *self.cache.latest.lock() = Some(Cached {
            value,
            asked_at: self.began,
            took: self.began.elapsed(),
        });
    }
}

#[cfg(test)]
mod tests {
    use futures_util::future::join_all;
    use tokio::time::sleep;

    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    async fn get(cache: &Cache<u8>, answer: Result<u8, ()>) -> Result<u8, ()> {
        let read = async {
            sleep(SECOND).await;
            answer
        };
        cache.get(|cached| cached.age() < SECOND, read).await
    }

    #[tokio::test(start_paused = true)]
    async fn a_crowd_shares_one_answer_until_that_is_too_old() {
        let cache = Cache::default();
        assert_eq!(
            join_all((0..3).map(|n| get(&cache, Ok(n)))).await,
            [Ok(0); 3]
        );
        sleep(SECOND).await;
        assert_eq!(get(&cache, Ok(9)).await, Ok(9));
    }

    #[tokio::test(start_paused = true)]
    async fn after_a_failure_the_next_in_line_reads() {
        let cache = Cache::default();
        assert_eq!(
            tokio::join!(get(&cache, Err(())), get(&cache, Ok(1))),
            (Err(()), Ok(1))
        );
    }
}
