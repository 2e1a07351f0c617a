//! Schedules attempts by key: never two at once, and later after each failure.

use std::collections::HashMap;
use std::ops::RangeFrom;
use std::sync::Arc;
use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};
use parking_lot::Mutex;
use tokio::time::Instant;
use tokio_util::task::TaskTracker;

use crate::consul::Error;
use crate::model::{Key, NodeName};
use crate::repair::Progress;

/// The most attempts that one call to [`Attempts::start_due`] begins.
const STARTS_PER_ROUND: usize = 25;
const WATCH_EVERY: Duration = Duration::from_secs(1);
/// Jitter at most doubles a delay.
const BACKOFF: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(250))
    .with_max_delay(Duration::from_secs(15))
    .with_jitter()
    .without_max_times();
/// An agent that comes back must be noticed within seconds, however long it was away.
const RECONNECT_BACKOFF: ExponentialBuilder = BACKOFF.with_max_delay(Duration::from_millis(1500));

#[derive(Clone, Default)]
pub struct Attempts(Arc<Mutex<HashMap<Key, Attempt>>>);

struct Attempt {
    /// `None` while it runs.
    due: Option<Instant>,
    backoff: ExponentialBackoff,
    reconnect_backoff: ExponentialBackoff,
    /// Since when the agent has been answering.
    watched_since: Option<Instant>,
    failure: Option<String>,
}

impl Default for Attempt {
    fn default() -> Self {
        Self {
            due: Some(Instant::now()),
            backoff: BACKOFF.build(),
            reconnect_backoff: RECONNECT_BACKOFF.build(),
            watched_since: None,
            failure: None,
        }
    }
}

impl Attempts {
    /// Starts those of `wanted` that are due, each in a task of its own, and
    /// forgets every other key. Nodes take turns, and on each what has not failed
    /// goes first, so that stuck removals delay no others. `attempt` is told how
    /// long the agent has been answering.
    pub fn start_due<T, F>(&self, wanted: HashMap<Key, T>, tasks: &TaskTracker, attempt: impl Fn(Key, T, Duration) -> F)
    where
        F: Future<Output = Result<Progress, Error>> + Send + 'static,
    {
        let mut attempts = self.0.lock();
        attempts.retain(|key, it| it.due.is_none() || wanted.contains_key(key));
        let mut due: Vec<(Instant, Key, T)> = wanted
            .into_iter()
            .filter_map(|(key, facts)| Some((attempts.entry(key.clone()).or_default().due?, key, facts)))
            .filter(|(due, ..)| *due <= Instant::now())
            .collect();
        due.sort_by_cached_key(|(due, key, _)| (attempts.get(key).is_some_and(|it| it.failure.is_some()), *due));
        let mut ahead: HashMap<NodeName, RangeFrom<usize>> = HashMap::new();
        let mut in_turn: Vec<(Option<usize>, Key, T)> = due
            .into_iter()
            .map(|(_, key, facts)| (ahead.entry(key.node.clone()).or_insert(0..).next(), key, facts))
            .collect();
        in_turn.sort_by_key(|(place, ..)| *place);
        for (_, key, facts) in in_turn.into_iter().take(STARTS_PER_ROUND) {
            let state = attempts.entry(key.clone()).or_default();
            state.due = None;
            let running = attempt(key.clone(), facts, state.watched_since.get_or_insert_with(Instant::now).elapsed());
            let this = self.clone();
            tasks.spawn(async move { this.finish(key, running.await) });
        }
    }

    /// `None` before the first attempt; then why the last one failed, if it did.
    pub fn state_of(&self, key: &Key) -> Option<Option<String>> {
        self.0.lock().get(key).map(|it| it.failure.clone())
    }

    fn finish(&self, key: Key, outcome: Result<Progress, Error>) {
        let mut attempts = self.0.lock();
        let state = attempts.entry(key.clone()).or_default();
        let (delay, failure) = match outcome {
            Ok(Progress::Done) => return drop(attempts.remove(&key)),
            Ok(Progress::Watching) => (None, None),
            Ok(Progress::Stuck(why)) => (state.backoff.next(), Some(why)),
            Err(error) if error.is_unreachable() => {
                state.watched_since = None;
                (state.reconnect_backoff.next(), Some(error.to_string()))
            }
            Err(error) => (state.backoff.next(), Some(error.to_string())),
        };
        if let (None, Some(cause)) = (&state.failure, &failure) {
            tracing::warn!(
                node = key.node.as_str(),
                id = key.id.as_str(),
                cause,
                "a removal is stuck, and will be retried"
            );
        }
        state.failure = failure;
        state.due = Some(Instant::now() + delay.unwrap_or(WATCH_EVERY));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::build::key;

    #[test]
    fn retries_back_off_with_jitter_up_to_a_ceiling() {
        let (attempts, key) = (Attempts::default(), key("n", "a"));
        let delays: Vec<f64> = (0..12)
            .map(|_| {
                attempts.finish(key.clone(), Ok(Progress::Stuck("no".into())));
                (attempts.0.lock()[&key].due.unwrap() - Instant::now()).as_secs_f64()
            })
            .collect();
        assert!(delays[0] <= 0.5 && delays[4] > 3.0, "{delays:?}");
        let late = &delays[7..];
        assert!(late.iter().all(|it| (14.0..=30.0).contains(it)), "{delays:?}");
        assert!(late.iter().any(|it| (it - late[0]).abs() > 0.01), "{delays:?}");
    }

    #[tokio::test]
    async fn a_backlog_of_stuck_removals_delays_neither_another_node_nor_a_new_removal() {
        let (attempts, tasks) = (Attempts::default(), TaskTracker::new());
        let stuck = (0..500).map(|n| key("walled", &n.to_string())).chain([key("back", "retry")]);
        for key in stuck.clone() {
            attempts.0.lock().insert(key, Attempt { failure: Some("no".into()), ..Attempt::default() });
        }
        let wanted = stuck.chain([key("walled", "new")]).map(|key| (key, ())).collect();
        attempts.start_due(wanted, &tasks, |_, (), _| std::future::pending());
        for key in [key("back", "retry"), key("walled", "new")] {
            assert_eq!(attempts.0.lock()[&key].due, None, "{key:?}");
        }
    }

    #[tokio::test]
    async fn a_round_is_limited_and_attempts_that_hang_hold_nothing_up() {
        let (attempts, tasks) = (Attempts::default(), TaskTracker::new());
        let wanted: HashMap<_, _> = (0..60).map(|n| (key("n", &n.to_string()), ())).collect();
        for running in [25, 50, 60, 60] {
            attempts.start_due(wanted.clone(), &tasks, |_, (), _| std::future::pending());
            assert_eq!(tasks.len(), running);
        }
    }
}
