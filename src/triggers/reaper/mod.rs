//! Looks for instances that have died without a deregister. It counts them all, and
//! queues those whose time is up. The rules then look once more before each goes.

mod dead_nodes;
mod leftovers;
mod own_agent;
mod probes;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, timeout_at};
use tokio_util::task::TaskTracker;

use self::dead_nodes::DeadNodes;
use self::own_agent::OwnAgent;
use super::schedule::{self, Attempts};
use super::watcher::LatestList;
use crate::consul::{Client, NodeState};
use crate::engine::{Ending, Engine, Queue, Status};
use crate::live::Live;
use crate::model::{Key, Scope};
use crate::rules::absence::Lists;
use crate::rules::suspects::{Clocks, Suspect};
use crate::rules::zombies::Suspicion;
use crate::rules::{Caller, Intent, NodeRoute, Origin, Policy};
use crate::store::InstanceState;
use crate::telemetry::{Area, Findings, SuspectRow};

/// Between two looks: a quarter of the shortest time that a suspect is given, within these bounds.
const PAUSE: Range<Duration> = Duration::from_secs(1)..Duration::from_secs(30);

/// One place to look for suspects.
trait Source {
    const AREA: Area;

    /// Waits until it is time for the next look. A reload of the settings ends the wait.
    async fn rest(&mut self, policy: &Live<Arc<Policy>>);

    /// Fails with what keeps the shim from knowing.
    async fn look(&mut self, engine: &Engine) -> Result<Look, String>;
}

#[derive(Default)]
struct Look {
    suspects: Vec<Suspect>,
    /// Why nothing is reaped, if the brake holds.
    brake: Option<String>,
}

/// The suspects of one source.
struct Reaper {
    engine: Arc<Engine>,
    queue: Queue,
    clocks: Mutex<Clocks>,
    due: Mutex<BTreeMap<Key, (Suspect, Intent)>>,
}

pub(super) async fn run(engine: Arc<Engine>, list: LatestList, tasks: TaskTracker) {
    let (own_agent, dead_nodes) = (OwnAgent::new(list), DeadNodes::default());
    tokio::join!(biased; watch(own_agent, &engine, &tasks), watch(dead_nodes, &engine, &tasks));
}

async fn watch<S: Source>(mut source: S, engine: &Arc<Engine>, tasks: &TaskTracker) {
    let (queue, clocks, due) = Default::default();
    let (reaper, started) = (
        Arc::new(Reaper {
            engine: engine.clone(),
            queue,
            clocks,
            due,
        }),
        Instant::now(),
    );
    let looks = async {
        let mut restarts_before = 0;
        loop {
            source.rest(&engine.policy).await;
            let look = match engine.cluster.several_agents() {
                Some(several) => Err(several.to_string()),
                None if !engine.cluster.sees_all() => {
                    Err("no fallback token is known to read everything".to_owned())
                }
                None => source.look(engine).await,
            };
            let (look, unknown) =
                look.map_or_else(|cause| (Look::default(), Some(cause)), |it| (it, None));
            let (
                Look {
                    mut suspects,
                    brake,
                },
                restarts,
            ) = (
                look,
                engine.with_upstreams_lists(&Scope::default(), Lists::restarts),
            );
            if std::mem::replace(&mut restarts_before, restarts) != restarts {
                *reaper.clocks.lock() = Clocks::default();
            }
            reaper.queue_due(&mut suspects, started.elapsed());
            let is_reaping = engine.policy.get().reaping.durations().next().is_some();
            engine.suspects.publish(
                S::AREA,
                Findings {
                    rows: rows(suspects, &reaper.queue),
                    brake,
                    unknown,
                },
                is_reaping,
            );
        }
    };
    tokio::join!(biased; looks, schedule::run(reaper.clone(), tasks));
}

impl Reaper {
    fn queue_due(&self, suspects: &mut [Suspect], now: Duration) {
        let (engine, mut clocks, mut due) = (&self.engine, self.clocks.lock(), self.due.lock());
        clocks.advance(suspects, now);
        let policy = engine.policy.get();
        let overdue = suspects.iter().filter(|it| it.is_due(&policy));
        let earlier = std::mem::replace(
            &mut *due,
            overdue
                .map(|it| (it.key.clone(), self.intent(it)))
                .collect(),
        );
        for (key, attempt) in earlier {
            // One that has left the agent is no suspect any more, yet its proxies may still have to follow.
            let has_left =
                engine.read(|it| it.history.get(&key).is_some_and(InstanceState::is_removal));
            match has_left && key.is_watched() {
                true => drop(due.entry(key).or_insert(attempt)),
                false if due.contains_key(&key) => {}
                false => self.queue.remove(&key),
            }
        }
        due.keys()
            .for_each(|key| self.queue.push(key, Duration::ZERO, false));
    }

    fn intent(&self, suspect: &Suspect) -> (Suspect, Intent) {
        let Suspect {
            key,
            node,
            row,
            sign,
            exposed_for,
            ..
        } = suspect.clone();
        let site = match suspect.reason() {
            Suspicion::DeadNode => NodeRoute::in_catalog(key.home.clone(), node, NodeState::Dead),
            _ => self.engine.own_site(),
        };
        let (origin, since) = (
            Origin::Zombie { row, sign },
            self.engine.now() - exposed_for,
        );
        (
            suspect.clone(),
            Intent {
                key,
                site,
                origin,
                caller: Caller::default(),
                sender: None,
                since,
            },
        )
    }
}

impl Attempts for Reaper {
    fn engine(&self) -> &Arc<Engine> {
        &self.engine
    }

    fn queue(&self) -> &Queue {
        &self.queue
    }

    async fn attempt(&self, key: &Key, _: bool) -> Ending {
        let Some((suspect, intent)) = self.due.lock().get(key).cloned() else {
            return Ending::Done;
        };
        if !suspect.is_due(&self.engine.policy.get()) {
            return Ending::Done;
        }
        let ending = self.engine.attempt(intent).await;
        if matches!(ending, Ending::Done) {
            self.clocks.lock().note_turn(key, suspect.reason());
            self.due.lock().remove(key);
        }
        ending
    }
}

/// One for each instance, under the first of its reasons.
fn rows(mut suspects: Vec<Suspect>, queue: &Queue) -> Vec<SuspectRow> {
    // One look also shows as `not-on-agent` what has just been registered, or unloaded by a reload.
    suspects.retain(|it| it.reason() != Suspicion::NotOnAgent || !it.held_for.is_zero());
    suspects
        .sort_by(|a, b| (&a.node, &a.key.id, a.reason()).cmp(&(&b.node, &b.key.id, b.reason())));
    suspects.dedup_by(|later, first| later.key == first.key);
    let row = |it: Suspect| SuspectRow {
        reason: <&str>::from(it.reason()).into(),
        error: if let Status::Stuck(cause) = queue.status(&it.key) {
            Some(cause)
        } else {
            None
        },
        node: it.node.to_string(),
        id: it.key.id.as_str().to_owned(),
        service: it.row.instance.name,
        seconds: it.held_for.as_secs(),
        spared: it.spared.map(|why| <&str>::from(why).into()),
    };
    suspects.into_iter().map(row).collect()
}

async fn sleep_unless_reloaded(until: Instant, policy: &Live<Arc<Policy>>) {
    let _either = timeout_at(until, policy.changes().changed()).await;
}

fn pause_for(durations: impl IntoIterator<Item = Duration>) -> Duration {
    durations
        .into_iter()
        .min()
        .map_or(PAUSE.end, |it| (it / 4).clamp(PAUSE.start, PAUSE.end))
}

fn reader(engine: &Engine) -> Client {
    engine
        .cluster
        .agent
        .with_token(engine.cluster.fallback_token())
}
