//! Schedules attempts by key: never two at once, and later after each failure.
//!
//! Each node has a line of its own, so that one whose agent hangs delays no
//! other. While an agent cannot be reached, one attempt at a time stands for all.

use std::collections::{BTreeMap, BTreeSet};
use std::future::poll_fn;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};
use parking_lot::Mutex;
use tokio_util::time::{DelayQueue, delay_queue};

use super::wait::{Attempt, WATCH_EVERY, Wait};
use crate::consul::Error;
use crate::model::{Key, NodeKey};
use crate::upstream;

/// The most attempts that run at once for one node. They share their reads, and take turns to send.
const ATTEMPTS_PER_NODE: usize = 256;

/// Jitter at most doubles a delay.
const BACKOFF: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(250))
    .with_max_delay(Duration::from_secs(15))
    .with_jitter()
    .without_max_times();
/// An agent that comes back must be noticed within seconds, however long it was away.
const RECONNECT_BACKOFF: ExponentialBuilder = BACKOFF.with_max_delay(Duration::from_millis(750));

#[derive(Default)]
pub struct Queue(Mutex<Schedule>);

#[derive(Default)]
struct Schedule {
    lines: BTreeMap<NodeKey, NodeQueue>,
    timers: DelayQueue<Timer>,
    /// The nodes that may have something to start.
    stirred: BTreeSet<NodeKey>,
    waker: Option<Waker>,
    tickets: u64,
}

enum Timer {
    Attempt(Key),
    Reconnect(NodeKey),
}

#[derive(Default)]
struct NodeQueue {
    attempts: BTreeMap<Key, Entry>,
    /// What has not failed goes first, so that stuck removals delay no others.
    ready: BTreeMap<(bool, u64), Key>,
    parked: BTreeSet<Key>,
    running: usize,
    failed: usize,
    outage: Option<Outage>,
}

struct Outage {
    cause: String,
    backoff: ExponentialBackoff,
    is_resting: bool,
}

struct Entry {
    phase: Phase,
    backoff: ExponentialBackoff,
    /// What its last attempt waited for. `None` before the first.
    wait: Option<Wait>,
    saw_return: bool,
}

enum Phase {
    Timed(delay_queue::Key),
    Ready((bool, u64)),
    Running,
    Parked,
}

impl Entry {
    fn is_stuck(&self) -> bool {
        matches!(self.wait, Some(Wait::Failed(_) | Wait::Stuck(_)))
    }
}

impl Queue {
    /// The repair that queues a removal has usually finished by then.
    pub const FIRST_ATTEMPT_AFTER: Duration = Duration::from_millis(100);

    /// Does nothing to a key that is already on its way.
    pub fn push(&self, key: &Key, delay: Duration, saw_return: bool) {
        let state = &mut *self.0.lock();
        let line = state.lines.entry(key.node.clone()).or_default();
        let is_new = line.parked.remove(key) || !line.attempts.contains_key(key);
        let new = || Entry {
            phase: Phase::Parked,
            backoff: BACKOFF.build(),
            wait: None,
            saw_return,
        };
        let attempt = line.attempts.entry(key.clone()).or_insert_with(new);
        attempt.saw_return |= saw_return;
        if is_new {
            attempt.phase = Phase::Timed(state.timers.insert(Timer::Attempt(key.clone()), delay));
            state.stir(&key.node);
        }
    }

    /// An attempt that is running ends by itself.
    pub fn remove(&self, key: &Key) {
        let state = &mut *self.0.lock();
        let attempt = state
            .lines
            .get(&key.node)
            .and_then(|line| line.attempts.get(key));
        if attempt.is_some_and(|it| !matches!(it.phase, Phase::Running)) {
            state.forget(key);
        }
    }

    /// The next key that is due, with whether this process has seen its agent away. [`Self::finish`] must follow.
    pub async fn next(&self) -> (Key, bool) {
        poll_fn(|cx| self.0.lock().poll_next(cx)).await
    }

    /// Returns the cause if the removal has just become stuck.
    pub fn finish(&self, key: &Key, outcome: Attempt) -> Option<String> {
        let state = &mut *self.0.lock();
        state.stir(&key.node);
        let line = state.lines.get_mut(&key.node)?;
        line.running -= 1;
        let outage = line.outage.take();
        let Err(wait) = outcome else {
            state.forget(key);
            return None;
        };
        let attempt = line.attempts.get_mut(key)?;
        let was_stuck = attempt.is_stuck();
        let delay = match &wait {
            Wait::Failed(error) if error.is_unreachable() => {
                attempt.saw_return |=
                    matches!(error, Error::Transport(upstream::Error::Connect { .. }));
                let is_new = outage.is_none();
                let (mut backoff, is_resting) = outage
                    .map_or((RECONNECT_BACKOFF.build(), false), |it| {
                        (it.backoff, it.is_resting)
                    });
                if !is_resting {
                    state.timers.insert(
                        Timer::Reconnect(key.node.clone()),
                        backoff.next().unwrap_or(WATCH_EVERY),
                    );
                }
                line.outage = Some(Outage {
                    cause: error.to_string(),
                    backoff,
                    is_resting: true,
                });
                state.make_ready(key.clone());
                return is_new.then(|| error.to_string());
            }
            Wait::ForAgent => None,
            Wait::Watching | Wait::Busy | Wait::Overtaken => Some(WATCH_EVERY),
            Wait::Failed(_) | Wait::Stuck(_) => attempt.backoff.next(),
        };
        attempt.saw_return |= delay.is_none();
        attempt.phase = match delay {
            Some(delay) => Phase::Timed(state.timers.insert(Timer::Attempt(key.clone()), delay)),
            None => Phase::Parked,
        };
        line.parked.extend(delay.is_none().then(|| key.clone()));
        let cause = wait.cause();
        line.failed = line.failed + usize::from(cause.is_some()) - usize::from(was_stuck);
        attempt.wait = Some(wait);
        cause.filter(|_| !was_stuck)
    }

    /// The nodes whose removals wait for a dead agent.
    pub fn parked_nodes(&self) -> Vec<NodeKey> {
        self.0
            .lock()
            .lines
            .iter()
            .filter(|(_, line)| !line.parked.is_empty())
            .map(|(node_key, _)| node_key.clone())
            .collect()
    }

    pub fn unpark(&self, node_key: &NodeKey) {
        let state = &mut *self.0.lock();
        let parked = state
            .lines
            .get_mut(node_key)
            .map(|line| std::mem::take(&mut line.parked));
        parked
            .into_iter()
            .flatten()
            .for_each(|key| state.make_ready(key));
    }

    /// What a key is waiting for. `None` before its first attempt.
    pub fn wait_of(&self, key: &Key) -> Option<Wait> {
        let state = self.0.lock();
        let line = state.lines.get(&key.node)?;
        let attempt = line.attempts.get(key)?;
        match &line.outage {
            Some(Outage { cause, .. }) if !line.parked.contains(key) => {
                Some(Wait::Stuck(cause.clone()))
            }
            _ => attempt.wait.clone(),
        }
    }

    pub fn stuck(&self) -> usize {
        let of = |line: &NodeQueue| {
            if line.outage.is_some() {
                line.attempts.len() - line.parked.len()
            } else {
                line.failed
            }
        };
        self.0.lock().lines.values().map(of).sum()
    }

    /// Whether every removal whose agent can be reached has had an attempt.
    pub fn has_tried_all(&self) -> bool {
        let is_tried =
            |attempt: &Entry| attempt.wait.is_some() || matches!(attempt.phase, Phase::Parked);
        self.0
            .lock()
            .lines
            .values()
            .all(|line| line.outage.is_some() || line.attempts.values().all(is_tried))
    }
}

impl Schedule {
    fn poll_next(&mut self, cx: &mut Context<'_>) -> Poll<(Key, bool)> {
        while let Poll::Ready(Some(timer)) = self.timers.poll_expired(cx) {
            match timer.into_inner() {
                Timer::Attempt(key) => self.make_ready(key),
                Timer::Reconnect(node_key) => {
                    if let Some(line) = self.lines.get_mut(&node_key)
                        && let Some(outage) = &mut line.outage
                    {
                        outage.is_resting = false;
                    }
                    self.stirred.insert(node_key);
                }
            }
        }
        while let Some(node_key) = self.stirred.first() {
            match self.lines.get_mut(node_key).and_then(NodeQueue::start) {
                Some(started) => return Poll::Ready(started),
                None => drop(self.stirred.pop_first()),
            }
        }
        self.waker = Some(cx.waker().clone());
        Poll::Pending
    }

    fn make_ready(&mut self, key: Key) {
        self.tickets += 1;
        self.stir(&key.node);
        let Some(line) = self.lines.get_mut(&key.node) else {
            return;
        };
        let Some(attempt) = line.attempts.get_mut(&key) else {
            return;
        };
        let place = (attempt.is_stuck(), self.tickets);
        attempt.phase = Phase::Ready(place);
        line.ready.insert(place, key);
    }

    fn forget(&mut self, key: &Key) {
        let Some(line) = self.lines.get_mut(&key.node) else {
            return;
        };
        let Some(attempt) = line.attempts.remove(key) else {
            return;
        };
        line.failed -= usize::from(attempt.is_stuck());
        match attempt.phase {
            Phase::Timed(timer) => drop(self.timers.remove(&timer)),
            Phase::Ready(place) => drop(line.ready.remove(&place)),
            Phase::Parked => drop(line.parked.remove(key)),
            Phase::Running => {}
        }
        if line.attempts.is_empty() {
            self.lines.remove(&key.node);
        }
    }

    fn stir(&mut self, node_key: &NodeKey) {
        self.stirred.insert(node_key.clone());
        if let Some(waker) = self.waker.take() {
            waker.wake();
        }
    }
}

impl NodeQueue {
    fn start(&mut self) -> Option<(Key, bool)> {
        let room = self
            .outage
            .as_ref()
            .map_or(ATTEMPTS_PER_NODE, |it| usize::from(!it.is_resting));
        let (_, key) = (self.running < room).then(|| self.ready.pop_first())??;
        let attempt = self.attempts.get_mut(&key)?;
        attempt.phase = Phase::Running;
        self.running += 1;
        Some((key, attempt.saw_return))
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::{Instant, timeout};

    use super::*;
    use crate::model::build::key;

    fn queue_of(keys: impl IntoIterator<Item = Key>) -> Queue {
        let queue = Queue::default();
        keys.into_iter()
            .for_each(|key| queue.push(&key, Duration::ZERO, false));
        queue
    }

    /// Everything that starts before any timer is due.
    async fn started(queue: &Queue) -> Vec<Key> {
        let mut keys = Vec::new();
        while let Ok((key, _)) = timeout(Duration::from_millis(10), queue.next()).await {
            keys.push(key);
        }
        keys
    }

    fn many(node: &str, count: usize) -> impl Iterator<Item = Key> {
        (0..count).map(move |n| key(node, &n.to_string()))
    }

    #[tokio::test(start_paused = true)]
    async fn retries_back_off_with_jitter_up_to_a_ceiling() {
        let (queue, mut delays) = (queue_of([key("n", "a")]), Vec::new());
        for _ in 0..13 {
            let since = Instant::now();
            let (key, _) = queue.next().await;
            delays.push(since.elapsed().as_secs_f64());
            queue.finish(&key, Err(Wait::Stuck("no".into())));
        }
        assert!(delays[1] <= 0.51 && delays[5] > 3.0, "{delays:?}");
        let late = &delays[8..];
        assert!(
            late.iter().all(|it| (14.0..=30.1).contains(it)),
            "{delays:?}"
        );
        assert!(
            late.iter().any(|it| (it - late[0]).abs() > 0.01),
            "{delays:?}"
        );
        assert_eq!(queue.stuck(), 1);
    }

    #[tokio::test(start_paused = true)]
    async fn attempts_that_hang_hold_up_no_other_node() {
        let queue = queue_of(many("walled", 500).chain([key("open", "a")]));
        let started = started(&queue).await;
        assert_eq!(
            (started.len(), started.contains(&key("open", "a"))),
            (ATTEMPTS_PER_NODE + 1, true)
        );
    }

    #[tokio::test(start_paused = true)]
    async fn a_new_removal_goes_ahead_of_stuck_ones() {
        let queue = queue_of(many("n", 50));
        for _ in 0..50 {
            queue.finish(&queue.next().await.0, Err(Wait::Stuck("no".into())));
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
        queue.push(&key("n", "new"), Duration::ZERO, false);
        assert_eq!(queue.next().await.0, key("n", "new"));
    }

    #[tokio::test(start_paused = true)]
    async fn while_an_agent_is_unreachable_one_attempt_stands_for_all() {
        let queue = queue_of(many("n", 300));
        let unreachable = || Err(Wait::Failed(Error::Timeout(Duration::ZERO)));
        started(&queue)
            .await
            .iter()
            .for_each(|key| drop(queue.finish(key, unreachable())));
        assert_eq!((queue.stuck(), started(&queue).await.len()), (300, 0));
        let (probe, _) = queue.next().await;
        assert_eq!(started(&queue).await, []);
        queue.finish(&probe, Ok(()));
        assert_eq!(
            (queue.stuck(), started(&queue).await.len()),
            (0, ATTEMPTS_PER_NODE)
        );
    }

    #[tokio::test(start_paused = true)]
    async fn a_dead_nodes_removals_rest_until_it_is_back_and_have_then_seen_its_return() {
        let queue = queue_of([key("n", "a"), key("n", "cancelled")]);
        started(&queue)
            .await
            .iter()
            .for_each(|key| drop(queue.finish(key, Err(Wait::ForAgent))));
        queue.remove(&key("n", "cancelled"));
        assert!(
            timeout(Duration::from_secs(3600), queue.next())
                .await
                .is_err()
        );
        queue
            .parked_nodes()
            .iter()
            .for_each(|node_key| queue.unpark(node_key));
        assert_eq!(queue.next().await, (key("n", "a"), true));
        queue.finish(&key("n", "a"), Ok(()));
        assert!(queue.0.lock().lines.is_empty());
    }
}
