//! The thread that carries changes to the disk, so that the worker never waits for it.

use std::sync::mpsc::Receiver;
use std::thread::park_timeout;
use std::time::{Duration, Instant};

use tokio::sync::oneshot;

use super::Disk;
use crate::store::encoded::Write;

pub(in crate::store) const COMMIT_EVERY: Duration = Duration::from_millis(250);
const RETRY_EVERY: Duration = Duration::from_secs(1);

/// What the changes so far must outlive.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Durability {
    /// Nothing yet: they are written within a second, and nobody waits.
    Later,
    /// The process. This takes microseconds.
    Kill,
    /// The machine. This waits for the disk.
    PowerLoss,
}

pub(in crate::store) struct Request {
    pub durability: Durability,
    /// Lets go of the directory afterwards.
    pub is_last: bool,
    /// Whether everything changed so far was written.
    pub answer: oneshot::Sender<bool>,
}

/// The store, as the thread sees it.
pub(in crate::store) trait Source {
    fn take_writes(&self) -> Result<Vec<Write>, String>;
    fn set_failure(&self, failure: Option<String>);
}

pub(in crate::store) struct Writer {
    disk: Disk,
    /// Taken from the tables, and not yet committed.
    batch: Vec<Write>,
    is_failing: bool,
    commit_at: Instant,
}

impl Writer {
    /// `uncommitted` is what the tables have, and the state file lacks.
    pub fn new(disk: Disk, uncommitted: Vec<Write>) -> Self {
        Self {
            disk,
            batch: uncommitted,
            is_failing: false,
            commit_at: Instant::now(),
        }
    }

    /// Whoever sends a request unparks this thread. The channel would wake it while holding
    /// a lock that it then waits for, which doubles the context switches on a busy core.
    pub fn run(mut self, store: &impl Source, requests: &Receiver<Request>) {
        loop {
            let waiting: Vec<Request> = requests.try_iter().collect();
            if waiting.is_empty()
                && let Some(left) = self.commit_at.checked_duration_since(Instant::now())
            {
                park_timeout(left);
                continue;
            }
            let needs_commit = waiting.is_empty()
                || waiting
                    .iter()
                    .any(|it| it.durability == Durability::PowerLoss);
            let is_logged = !needs_commit && !self.is_failing && self.append(store).is_ok();
            let is_written = is_logged || self.commit(store);
            let is_last = waiting.iter().any(|it| it.is_last);
            // A caller that stopped waiting needs no answer.
            let answer = || {
                waiting
                    .into_iter()
                    .for_each(|it| _ = it.answer.send(is_written))
            };
            if is_last {
                drop(self);
                return answer();
            }
            answer();
            if self.commit_at <= Instant::now() {
                self.commit(store);
            }
        }
    }

    pub fn note_caught_up(&self) {
        self.disk.note_behind(false);
    }

    fn append(&mut self, store: &impl Source) -> Result<(), String> {
        let start = self.batch.len();
        self.batch.extend(store.take_writes()?);
        match &self.batch[start..] {
            [] => Ok(()),
            writes => self.disk.append(writes).map_err(|error| error.to_string()),
        }
    }

    pub fn commit(&mut self, store: &impl Source) -> bool {
        // A batch that failed is retried as it is, while later changes wait in the tables.
        let retried = if self.is_failing {
            self.commit_batch()
        } else {
            Ok(())
        };
        let outcome = retried.and_then(|()| {
            self.batch.extend(store.take_writes()?);
            self.commit_batch()
        });
        if self.is_failing != outcome.is_err() {
            self.disk.note_behind(outcome.is_err());
        }
        self.is_failing = outcome.is_err();
        self.commit_at = Instant::now()
            + if self.is_failing {
                RETRY_EVERY
            } else {
                COMMIT_EVERY
            };
        store.set_failure(outcome.err());
        !self.is_failing
    }

    fn commit_batch(&mut self) -> Result<(), String> {
        if !self.batch.is_empty() {
            self.disk
                .commit(&self.batch)
                .map_err(|error| error.to_string())?;
            self.batch = Vec::new();
        }
        Ok(())
    }
}
