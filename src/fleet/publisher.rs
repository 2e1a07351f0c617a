//! With `--publish`, keeps this shim's record in Consul up to date.

use std::collections::VecDeque;
use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use tokio::sync::broadcast::{self, error::TryRecvError};
use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep};

use super::record::{self, NODES_PREFIX, NodeRecord};
use super::tidy::Tidier;
use crate::consul::Client;
use crate::engine::Engine;
use crate::live::Live;
use crate::store::departures::{Departure, Filter};
use crate::telemetry::{Problems, Status, Topic};

/// The least time between two writes.
const SPACING: Duration = Duration::from_secs(15);
/// While it has nothing to write, the shim looks for news this often.
const LOOK_EVERY: Duration = Duration::from_secs(3);
/// With no news, a record is written again after this, or later in a large fleet.
const REWRITE_AFTER: Duration = Duration::from_secs(60);
/// So an idle fleet of any size makes two writes a second.
const REWRITE_AFTER_EACH_HOST: Duration = Duration::from_millis(500);
/// For a restart, a few failed writes, and clocks that differ.
const LATE_BY: Duration = Duration::from_secs(60);
/// About as many as fit.
const ENTRIES: usize = 200;

/// The settings to tell of. `None` without `--publish`.
pub type Published = Option<Arc<Vec<String>>>;

pub struct Publisher {
    pub engine: Arc<Engine>,
    pub problems: Arc<Problems>,
    pub settings: Live<Published>,
    pub status: Box<dyn Fn() -> Status + Send + Sync>,
}

/// The end of the history.
struct Latest {
    /// Newest first.
    entries: VecDeque<Departure>,
    older: usize,
    new: broadcast::Receiver<Arc<Departure>>,
}

struct Written {
    gist: blake3::Hash,
    good_until: Instant,
}

type Failure = Box<dyn Error + Send + Sync>;

impl Publisher {
    pub async fn run(self) {
        loop {
            self.settings.wait_until(Option::is_some).await;
            tokio::select! {
                () = self.publish() => {}
                () = self.settings.wait_until(Option::is_none) => self.problems.clear(&Topic::Publish),
            }
        }
    }

    async fn publish(&self) {
        let mut latest = Latest::read(&self.engine).await;
        let mut tidier = Tidier::default();
        let mut written = None;
        // It also lets the first looks at the agent end.
        sleep(self.time_until_first_write().await).await;
        loop {
            latest.take_new();
            let pause = match self.write_if_due(&latest, &mut tidier, &mut written).await {
                Ok(has_written) => {
                    self.problems.clear(&Topic::Publish);
                    if has_written { SPACING } else { LOOK_EVERY }
                }
                Err(cause) => {
                    self.complain(&cause);
                    // It may have landed all the same.
                    written = None;
                    SPACING
                }
            };
            sleep(pause).await;
        }
    }

    /// A shim that restarts again and again writes no more often than any other.
    async fn time_until_first_write(&self) -> Duration {
        let earlier = async {
            NodeRecord::read(&self.consul().key(&self.key().ok()?).await.ok()??.value()).ok()
        };
        let age = earlier.await.map(|record| {
            Timestamp::now()
                .duration_since(record.published_at)
                .unsigned_abs()
        });
        SPACING
            .saturating_sub(age.unwrap_or(SPACING))
            .max(LOOK_EVERY)
    }

    async fn write_if_due(
        &self,
        latest: &Latest,
        tidier: &mut Tidier,
        written: &mut Option<Written>,
    ) -> Result<bool, Failure> {
        let key = self.key()?;
        let consul = self.consul();
        let settings = self.settings.get().unwrap_or_default().to_vec();
        let mut status = (self.status)();
        // Once this record is there, that is over.
        status
            .problems
            .retain(|problem| !problem.starts_with(PROBLEM));
        let mut record = NodeRecord::new(
            status,
            settings,
            latest.entries.clone().into(),
            latest.older,
        );
        let good_for = REWRITE_AFTER.max(REWRITE_AFTER_EACH_HOST * tidier.hosts(&consul).await?);
        record.silent_after = record.published_at.checked_add(good_for + LATE_BY)?;
        let encode = move || {
            record
                .to_json()
                .and_then(|json| Ok((record::gist(&json)?, json)))
        };
        let (gist, json) = spawn_blocking(encode).await??;
        if written
            .as_ref()
            .is_some_and(|last| last.gist == gist && Instant::now() < last.good_until)
        {
            return Ok(false);
        }
        consul.put_key(&key, json).await?;
        *written = Some(Written {
            gist,
            good_until: Instant::now() + good_for,
        });
        tidier
            .take_turn(&consul, good_for, self.engine.cluster.sees_all())
            .await;
        Ok(true)
    }

    fn complain(&self, cause: &Failure) {
        if !self.problems.has(&Topic::Publish) {
            tracing::warn!(cause = cause.to_string(), "{PROBLEM}");
        }
        self.problems
            .set(Topic::Publish, format!("{PROBLEM}; its log says why"));
    }

    fn key(&self) -> Result<String, Failure> {
        let node = self
            .engine
            .cluster
            .own_node()
            .ok_or("the agent has not said who it is")?;
        Ok(format!("{NODES_PREFIX}{node}"))
    }

    fn consul(&self) -> Client {
        self.engine.cluster.as_the_shim()
    }
}

const PROBLEM: &str = "the shim cannot publish its record";

impl Latest {
    /// A history that cannot be read leaves only what comes from now on.
    async fn read(engine: &Engine) -> Self {
        let new = engine.journal.follow_departures();
        let on_disk = async {
            let snapshot = engine.journal.departures().snapshot().await?;
            spawn_blocking(move || {
                let found = snapshot.search(&Filter {
                    limit: Some(ENTRIES),
                    ..Filter::default()
                })?;
                std::io::Result::Ok((
                    found.entries().collect::<Result<Vec<_>, _>>()?,
                    found.left_out,
                ))
            })
            .await?
        };
        let (entries, older) = on_disk.await.unwrap_or_default();
        Self {
            entries: entries.into_iter().rev().collect(),
            older,
            new,
        }
    }

    fn take_new(&mut self) {
        loop {
            match self.new.try_recv() {
                Ok(entry) => self.entries.push_front(Arc::unwrap_or_clone(entry)),
                // More than `ENTRIES` are still to come, so what is kept has no gap.
                Err(TryRecvError::Lagged(missed)) => self.older += missed as usize,
                Err(_) => break,
            }
        }
        self.older += self.entries.len().saturating_sub(ENTRIES);
        self.entries.truncate(ENTRIES);
    }
}
