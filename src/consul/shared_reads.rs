//! Lets all who need the same read share one.
//!
//! Whoever asks while a read is running waits for the next, so every answer comes from a read that
//! began after it was asked for. A read goes on when its askers give up, as Consul's work on it does.
//!
//! Consul goes through a whole list to answer a filter, so asking about a hundred IDs costs it
//! little more than asking about one. Those who ask about different IDs of one list share too.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use dashmap::{DashMap, Entry};
use tokio::sync::{Mutex, oneshot};
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::{Error, Verdict};
use crate::model::{Id, Scope};

const MAX_IDS: usize = 128;
/// The text of the IDs in one filter.
const MAX_BYTES: usize = 8 * 1024;
/// The next read does not wait longer than this for one that hangs, while askers gather.
const SLOW_READ: Duration = Duration::from_secs(2);
/// After a read, a crowd is left to gather for as long as the read took, times a quarter of its size, within these bounds.
const MAX_REST_FACTOR: usize = 9;
const MAX_REST: Duration = Duration::from_millis(500);
/// Unhurried work leaves a list alone for nine times as long as its read took, up to this, however few are asking.
/// Removals end one by one, and would otherwise each have a read to themselves.
const UNHURRIED_REST: Duration = Duration::from_millis(250);
/// Rationed reads run for a fifth of the time at the most, once they have used up two seconds.
const RATION: u32 = 5;
/// A read that takes longer has mostly waited, as it does for an election.
const MOST_CHARGED: Duration = Duration::from_secs(1);
const RATION_BURST: Duration = Duration::from_secs(2 * RATION as u64);

/// What those who share a read have in common.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct ReadKey {
    /// What is read, and the field that is filtered by the IDs.
    pub list: String,
    pub token: Option<blake3::Hash>,
    pub scope: Scope,
    /// No caller is waiting for it, or a storm of them is.
    pub is_unhurried: bool,
}

type ReadResult<T> = Result<Arc<T>, Error>;
/// Also told whether the read was for other IDs too.
type Asker<T> = (Option<Id>, oneshot::Sender<(ReadResult<T>, bool)>);

pub(super) struct SharedReads<T> {
    /// A topic is here for as long as a task is serving it.
    waiting: DashMap<ReadKey, VecDeque<Asker<T>>>,
    pace: Pace,
}

/// When the next read of a topic may start.
pub(super) enum Pace {
    /// When the last has ended, so that none runs twice at once.
    BackToBack,
    /// After a rest in which more askers gather.
    Gathering,
    /// The same, for a read that costs the leader a pass through the whole catalog. Such reads run one
    /// at a time whatever their topic, and this is when their cost will have been paid off.
    Rationed(Mutex<Instant>),
}

impl Pace {
    pub fn rationed() -> Self {
        Self::Rationed(Mutex::new(Instant::now()))
    }
}

impl<T: Send + Sync + 'static> SharedReads<T> {
    pub fn new(pace: Pace) -> Arc<Self> {
        Arc::new(Self {
            waiting: DashMap::new(),
            pace,
        })
    }

    /// The result may cover other IDs as well.
    pub async fn ask<R, F>(
        self: &Arc<Self>,
        topic: ReadKey,
        id: Option<&Id>,
        read: R,
    ) -> ReadResult<T>
    where
        R: Fn(Vec<Id>) -> F + Clone + Send + 'static,
        F: Future<Output = Result<T, Error>> + Send + 'static,
    {
        let (asker, answered) = oneshot::channel();
        match self.waiting.entry(topic.clone()) {
            Entry::Occupied(mut line) => line.get_mut().push_back((id.cloned(), asker)),
            Entry::Vacant(line) => {
                line.insert([(id.cloned(), asker)].into());
                tokio::spawn(self.clone().serve(topic, read.clone()));
            }
        }
        match answered
            .await
            .map_err(|_| Error::Unusable("the shim is stopping".to_owned()))?
        {
            // A proxy in front of the agent may refuse so long a filter.
            (Err(error), true) if error.verdict() == Some(Verdict::Rejected) => {
                read(Vec::from_iter(id.cloned())).await.map(Arc::new)
            }
            (outcome, _) => outcome,
        }
    }

    async fn serve<F>(self: Arc<Self>, topic: ReadKey, read: impl Fn(Vec<Id>) -> F)
    where
        F: Future<Output = Result<T, Error>> + Send + 'static,
    {
        while self
            .waiting
            .remove_if(&topic, |_, line| line.is_empty())
            .is_none()
        {
            let mut paid_off_at = match &self.pace {
                Pace::Rationed(ration) => Some(ration.lock().await),
                Pace::BackToBack | Pace::Gathering => None,
            };
            if let Some(due) = paid_off_at
                .as_ref()
                .and_then(|it| it.checked_sub(RATION_BURST))
            {
                sleep_until(due).await;
            }
            let ((ids, askers), started) = (self.next_batch(&topic), Instant::now());
            if askers.is_empty() {
                continue;
            }
            let served = askers.len();
            let is_full = self.line_length(&topic) > 0;
            let is_shared = ids.len() > 1;
            let reading = read(ids);
            let answering = tokio::spawn(async move {
                let outcome = reading.await.map(Arc::new);
                askers
                    .into_iter()
                    .for_each(|(_, asker)| drop(asker.send((outcome.clone(), is_shared))));
                outcome.is_ok()
            });
            let patience = match self.pace {
                Pace::Gathering => SLOW_READ,
                Pace::BackToBack | Pace::Rationed(_) => Duration::MAX,
            };
            // A failure, such as a wait for a leader, has cost Consul no work.
            let has_failed = matches!(timeout(patience, answering).await, Ok(Ok(false)));
            let took = if has_failed {
                Duration::ZERO
            } else {
                started.elapsed()
            };
            if let Some(mut paid_off_at) = paid_off_at.take() {
                *paid_off_at = started.max(*paid_off_at) + took.min(MOST_CHARGED) * RATION;
            }
            let factor = ((served + self.line_length(&topic)) / 4).min(MAX_REST_FACTOR);
            let least = if topic.is_unhurried {
                UNHURRIED_REST.min(took * MAX_REST_FACTOR as u32)
            } else {
                Duration::ZERO
            };
            let rest = (took * factor as u32).clamp(least, MAX_REST);
            if !is_full && !rest.is_zero() && !matches!(self.pace, Pace::BackToBack) {
                sleep(rest).await;
            }
        }
    }

    fn line_length(&self, topic: &ReadKey) -> usize {
        self.waiting.get(topic).map_or(0, |line| line.len())
    }

    fn next_batch(&self, topic: &ReadKey) -> (Vec<Id>, Vec<Asker<T>>) {
        let mut ids = BTreeSet::new();
        let mut askers = Vec::new();
        let mut bytes = 0;
        let Some(mut line) = self.waiting.get_mut(topic) else {
            return Default::default();
        };
        while ids.len() < MAX_IDS
            && bytes < MAX_BYTES
            && let Some((id, asker)) = line.pop_front()
        {
            if !asker.is_closed() {
                if let Some(id) = &id
                    && ids.insert(id.clone())
                {
                    bytes += id.as_str().len();
                }
                askers.push((id, asker));
            }
        }
        (ids.into_iter().collect(), askers)
    }
}

#[cfg(test)]
mod tests {
    use futures_util::future::join_all;

    use super::*;
    use crate::consul::Reply;
    use crate::model::build::id;

    /// For each read, the millisecond at which it began and for how many IDs.
    type Reads = Arc<parking_lot::Mutex<Vec<(u128, usize)>>>;

    struct Consul {
        shared: Arc<SharedReads<u128>>,
        reads: Reads,
        epoch: Instant,
        takes: Duration,
        longest_filter: usize,
    }

    impl Consul {
        fn new(shared: Arc<SharedReads<u128>>, milliseconds: u64) -> Self {
            let (reads, epoch, takes) = (
                Reads::default(),
                Instant::now(),
                Duration::from_millis(milliseconds),
            );
            Self {
                shared,
                reads,
                epoch,
                takes,
                longest_filter: usize::MAX,
            }
        }

        /// Asks at a given millisecond, and tells when the read began that answered.
        async fn ask(&self, at: u64, list: &str, number: usize) -> u128 {
            sleep_until(self.epoch + Duration::from_millis(at)).await;
            let (reads, epoch, takes, longest) = (
                self.reads.clone(),
                self.epoch,
                self.takes,
                self.longest_filter,
            );
            let read = move |ids: Vec<Id>| {
                let began = epoch.elapsed().as_millis();
                reads.lock().push((began, ids.len()));
                async move {
                    sleep(takes).await;
                    let too_long = || {
                        Reply(
                            http::Response::builder()
                                .status(414)
                                .body("".into())
                                .unwrap(),
                        )
                        .into()
                    };
                    if ids.len() > longest {
                        Err(too_long())
                    } else {
                        Ok(began)
                    }
                }
            };
            let topic = ReadKey {
                list: list.into(),
                token: None,
                scope: Scope::default(),
                is_unhurried: false,
            };
            *self
                .shared
                .ask(topic, Some(&id(&number.to_string())), read)
                .await
                .unwrap()
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_crowd_shares_a_read_that_begins_after_it_has_asked() {
        let consul = Consul::new(SharedReads::new(Pace::Gathering), 10);
        let began = join_all((0..50).map(|n| consul.ask(if n == 0 { 0 } else { 5 }, "a", n))).await;
        assert!(began[1..].iter().all(|it| *it >= 5));
        assert_eq!(*consul.reads.lock(), [(0, 1), (100, 49)]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_few_callers_are_never_made_to_wait_and_nor_is_the_rest_of_a_full_batch() {
        let consul = Consul::new(SharedReads::new(Pace::Gathering), 10);
        join_all([
            consul.ask(0, "a", 0),
            consul.ask(5, "a", 1),
            consul.ask(5, "other", 2),
        ])
        .await;
        join_all((0..200).map(|n| consul.ask(100, "a", n))).await;
        assert_eq!(consul.reads.lock()[..3], [(0, 1), (5, 1), (10, 1)]);
        let later = consul.reads.lock().split_off(3);
        assert!(
            later.len() <= 3 && later.iter().all(|(_, ids)| *ids <= MAX_IDS),
            "{later:?}"
        );
    }

    #[tokio::test(start_paused = true)]
    async fn a_read_that_hangs_holds_up_the_next_for_two_seconds() {
        let consul = Consul::new(SharedReads::new(Pace::Gathering), 30_000);
        assert_eq!(
            join_all([consul.ask(0, "a", 0), consul.ask(5, "a", 1)]).await,
            [0, 2000]
        );
    }

    #[tokio::test(start_paused = true)]
    async fn searches_get_a_fifth_of_the_time_whoever_asks() {
        let consul = Consul::new(SharedReads::new(Pace::rationed()), 100);
        let tokens: Vec<String> = (0..200).map(|n| n.to_string()).collect();
        join_all(tokens.iter().map(|token| consul.ask(0, token, 0))).await;
        let began: Vec<u128> = consul.reads.lock().iter().map(|(at, _)| *at).collect();
        assert_eq!((began[20], began[199] - began[99]), (2000, 50_000));
    }

    #[tokio::test(start_paused = true)]
    async fn each_asks_alone_if_the_shared_filter_is_refused() {
        let consul = Consul {
            longest_filter: 1,
            ..Consul::new(SharedReads::new(Pace::Gathering), 10)
        };
        assert_eq!(
            join_all((0..3).map(|n| consul.ask(0, "a", n))).await,
            [10; 3]
        );
    }
}
