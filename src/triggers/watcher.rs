//! Lists the upstream's services, to keep the history, and to notice when the
//! agent reaps one side of a link, which it does with no HTTP call.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::task::TaskTracker;

use super::namespaces::Namespaces;
use super::schedule::{self, Attempts};
use crate::engine::{Ending, Engine, Listed, Queue};
use crate::model::{Instance, Key, Scope};
use crate::rules::{AgentStatus, Caller, FanOut, Intent, Origin, history, orphans};
use crate::store::Link;

/// Between two lists: 50 times as long as the last took, within these bounds.
/// Lists that were 5 s apart could not tell a reload from an absence.
const PAUSE: Range<Duration> = Duration::from_secs(2)..Duration::from_millis(3500);
/// When a proxy has been registered: ten times as long, and at least this.
const LEAST_PAUSE: Duration = Duration::from_millis(250);

/// `None` while the agent cannot be listed.
pub(super) type LatestList = watch::Receiver<Option<Arc<Listed>>>;

pub(super) struct Watcher {
    latest: watch::Sender<Option<Arc<Listed>>>,
    orphans: Arc<Orphans>,
    namespaces: Namespaces,
    /// By link, since when one side has been away. The grace starts anew with
    /// the process and after an outage, since nothing was watching meanwhile.
    broken_since: BTreeMap<Key, (Instant, Timestamp)>,
}

struct Orphans {
    engine: Arc<Engine>,
    queue: Queue,
    /// The links whose grace has run out, each with its missing side and since when.
    overdue: Mutex<BTreeMap<Key, (Link, Instance, Timestamp)>>,
}

impl Watcher {
    pub fn new(engine: Arc<Engine>) -> Self {
        let orphans = Arc::new(Orphans {
            engine,
            queue: Queue::default(),
            overdue: Mutex::default(),
        });
        Self {
            latest: watch::Sender::default(),
            orphans,
            namespaces: Namespaces::default(),
            broken_since: BTreeMap::new(),
        }
    }

    pub fn latest_list(&self) -> LatestList {
        self.latest.subscribe()
    }

    pub async fn run(mut self, tasks: TaskTracker) {
        let orphans = self.orphans.clone();
        let watch = async {
            let mut took = Duration::ZERO;
            loop {
                let pause = (took * 50).clamp(PAUSE.start, PAUSE.end);
                let least = (took * 10).clamp(LEAST_PAUSE, pause);
                sleep(least).await;
                let _either =
                    timeout(pause - least, self.orphans.engine.links_changed.notified()).await;
                let began = Instant::now();
                self.look().await;
                took = began.elapsed();
            }
        };
        tokio::join!(biased; watch, schedule::run(orphans, &tasks));
    }

    pub async fn look(&mut self) {
        let Orphans {
            engine,
            queue,
            overdue,
        } = &*self.orphans;
        let listed = match engine.cluster.several_agents() {
            None => engine
                .list_upstream(&Scope::default())
                .await
                .ok()
                .map(Arc::new),
            Some(_) => None,
        };
        let mut broken = listed
            .as_ref()
            .map(|it| self.find_broken(&Scope::default(), it))
            .unwrap_or_default();
        let others = if listed.is_some() {
            self.namespaces.besides_the_default(engine).await
        } else {
            Vec::new()
        };
        for scope in others {
            broken.extend(
                engine
                    .list_upstream(&scope)
                    .await
                    .iter()
                    .flat_map(|it| self.find_broken(&scope, it)),
            );
        }
        self.latest.send_replace(listed);
        self.broken_since.retain(|key, _| broken.contains_key(key));
        // A destination waits until the grace of every one of its proxies is over.
        let mut in_grace = BTreeSet::<Key>::new();
        for (key, (link, _)) in &broken {
            let (since, _) = self
                .broken_since
                .entry(key.clone())
                .or_insert_with(|| (Instant::now(), engine.now()));
            in_grace.extend(
                (since.elapsed() < engine.policy.get().orphan_grace)
                    .then(|| key.neighbour(&link.destination.id)),
            );
        }
        broken.retain(|key, (link, _)| !in_grace.contains(&key.neighbour(&link.destination.id)));
        let mut overdue = overdue.lock();
        overdue
            .keys()
            .filter(|key| !broken.contains_key(key))
            .for_each(|key| queue.remove(key));
        broken
            .keys()
            .for_each(|key| queue.push(key, Duration::ZERO, false));
        let with_time = |(key, (link, missing)): (Key, (Link, Instance))| {
            let (_, since) = *self.broken_since.get(&key)?;
            Some((key, (link, missing, since)))
        };
        *overdue = broken.into_iter().filter_map(with_time).collect();
    }

    fn find_broken(&self, scope: &Scope, listed: &Listed) -> BTreeMap<Key, (Link, Instance)> {
        let engine = &self.orphans.engine;
        let (standing, is_contested) = (engine.standing_in(scope), |key: &Key| {
            listed.cursor.saw_activity(key)
        });
        let standing = AgentStatus {
            history_is_complete: standing.sees_all && !listed.is_filtered,
            ..standing
        };
        let mut broken = BTreeMap::new();
        engine.with_upstreams_lists(scope, |lists| {
            let seen = (scope, &listed.rows, lists);
            engine.update(|tables| {
                history::after_list(tables, &standing, seen, is_contested, engine.now())
            });
            if engine.policy.get().fan_out != FanOut::Off {
                engine.update(|tables| {
                    let links = orphans::after_list(tables, &standing, seen, is_contested);
                    broken = links.broken;
                    links.changes
                });
            }
        });
        broken
    }
}

impl Attempts for Orphans {
    fn engine(&self) -> &Arc<Engine> {
        &self.engine
    }

    fn queue(&self) -> &Queue {
        &self.queue
    }

    async fn attempt(&self, key: &Key, _: bool) -> Ending {
        let overdue = self.overdue.lock().get(key).cloned();
        let is_watched = |(link, ..): &(Link, _, _)| {
            self.engine
                .read(|tables| tables.links.get(key) == Some(link))
        };
        let Some((link, missing, since)) = overdue.filter(is_watched) else {
            return Ending::Done;
        };
        let key = key.neighbour(if missing == link.proxy {
            &link.destination.id
        } else {
            &link.proxy.id
        });
        let (site, origin) = (self.engine.own_site(), Origin::Orphan { link, missing });
        self.engine
            .attempt(Intent {
                key,
                site,
                origin,
                caller: Caller::default(),
                sender: None,
                since,
            })
            .await
    }
}
