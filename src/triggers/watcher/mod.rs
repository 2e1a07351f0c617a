//! Lists the upstream's services, to keep the records up to date, and to notice when the
//! agent reaps one side of a link, which it does with no HTTP call.

mod namespaces;

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::task::TaskTracker;

use self::namespaces::Namespaces;
use super::restorer::Restorer;
use super::schedule;
use super::suspects::SuspectQueue;
use crate::engine::{Engine, Listed};
use crate::model::{Key, Scope};
use crate::rules::reaping::suspects::Suspect;
use crate::rules::records::presence;
use crate::rules::records::watched_links;
use crate::rules::{AgentList, FanOut, Finding};

/// Between two lists: 50 times as long as the last took, within these bounds.
/// Lists that were 5 s apart could not tell a reload from an absence.
const PAUSE: Range<Duration> = Duration::from_secs(2)..Duration::from_millis(3500);
/// When a register has asked for one: ten times as long, and at least this.
const LEAST_PAUSE: Duration = Duration::from_millis(250);

/// `None` while the agent cannot be listed.
pub(super) type WatchersList = watch::Receiver<Option<Arc<Listed>>>;

pub(super) struct Watcher {
    engine: Arc<Engine>,
    latest: watch::Sender<Option<Arc<Listed>>>,
    namespaces: Namespaces,
    orphans: Arc<SuspectQueue>,
    restorer: Arc<Restorer>,
}

impl Watcher {
    pub fn new(engine: Arc<Engine>) -> Self {
        Self {
            orphans: SuspectQueue::new(&engine),
            restorer: Restorer::new(&engine),
            engine,
            latest: watch::Sender::default(),
            namespaces: Namespaces::default(),
        }
    }

    pub fn latest_list(&self) -> WatchersList {
        self.latest.subscribe()
    }

    pub async fn run(mut self, tasks: TaskTracker) {
        let orphans = self.orphans.clone();
        let restorer = self.restorer.clone();
        let watch = async {
            let mut took = Duration::ZERO;
            loop {
                let pause = (took * 50).clamp(PAUSE.start, PAUSE.end);
                let least = (took * 10).clamp(LEAST_PAUSE, pause);
                sleep(least).await;
                let _either = timeout(pause - least, self.engine.list_is_due.notified()).await;
                let began = Instant::now();
                self.look().await;
                took = began.elapsed();
            }
        };
        tokio::join!(biased; watch, schedule::run(orphans, &tasks), schedule::run(restorer, &tasks));
    }

    /// A look that fails finds no orphan, so each one's grace starts anew after an outage.
    pub async fn look(&mut self) {
        let engine = &self.engine;
        let listed = match engine.cluster.several_agents() {
            None => engine
                .list_upstream(&Scope::default())
                .await
                .ok()
                .map(Arc::new),
            Some(_) => None,
        };
        let mut due = Due::default();
        if let Some(listed) = &listed {
            take_in(engine, &self.restorer, &Scope::default(), listed, &mut due);
            for scope in self.namespaces.besides_the_default(engine).await {
                if let Ok(listed) = engine.list_upstream(&scope).await {
                    take_in(engine, &self.restorer, &scope, &listed, &mut due);
                }
            }
        }
        self.latest.send_replace(listed);
        self.orphans.update(&mut due.orphans);
        self.restorer.start_what_is_due(due.returning_links);
    }
}

/// What the lists of one look call for.
#[derive(Default)]
struct Due {
    orphans: Vec<Suspect>,
    returning_links: Vec<Key>,
}

/// Brings the records up to date with a list.
fn take_in(engine: &Engine, restorer: &Restorer, scope: &Scope, listed: &Listed, due: &mut Due) {
    let status = engine.agent_status_in(scope);
    let policy = engine.policy.get();
    let mut lost_links = Default::default();
    engine.with_upstreams_lists(scope, |lists| {
        let list = AgentList {
            scope,
            entries: &listed.entries,
            lists,
            is_whole: status.sees_all && !listed.is_filtered,
            is_contested: &|key| listed.cursor.saw_activity(key),
        };
        engine.update(|tables| {
            presence::after_list(tables, &list, status.own_node.as_ref(), engine.now())
        });
        restorer.take_in(&list);
        due.returning_links
            .extend(engine.read(|tables| Restorer::returning_links(tables, &list)));
        if policy.fan_out != FanOut::Off {
            let links =
                engine.read(|tables| watched_links::after_list(tables, &list, status.sees_all));
            lost_links = links.orphans;
            engine.update(|_| links.changes);
        }
    });
    let node = status.own_node.unwrap_or_default();
    let orphans =
        lost_links.into_iter().filter_map(|(id, lost)| {
            let key = Key::on_this_agent(scope, &id);
            let entry = listed.entries.get(&id)?;
            Some(engine.read(|tables| {
                Suspect::new(&policy, tables, key, &node, entry, Finding::Orphan(lost))
            }))
        });
    due.orphans.extend(orphans);
}
