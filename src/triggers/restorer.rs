//! Notes why the own agent has lost an instance, and has the engine put back what should not have gone.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use super::request::RESTORES_BUDGET;
use super::schedule::Attempts;
use crate::clock::Moment;
use crate::engine::{Attempt, Engine, NotRestored, Queue, Wait};
use crate::model::{Key, Scope};
use crate::rules::AgentList;
use crate::rules::restore::occasion::{self, Step};
use crate::rules::restore::{LATELY, absence, links};
use crate::store::{Occasion, Tables};

/// Between two attempts at what time alone may mend: half as long as it has been tried for, within these bounds.
const PAUSE: Range<Duration> = Duration::from_secs(1)..Duration::from_secs(30);

pub(super) struct Restorer {
    engine: Arc<Engine>,
    queue: Queue,
    /// By namespace, the latest list in which every absence was explained.
    explained: Mutex<BTreeMap<Scope, Explained>>,
    resting: Mutex<BTreeMap<Key, Rest>>,
}

#[derive(Clone, Copy)]
struct Explained {
    at: Moment,
    /// How often the agent had restarted by then.
    restarts: u64,
}

struct Rest {
    first_tried_at: Instant,
    until: Instant,
    /// By a dry run or a pause, whose end is the end of the rest too.
    was_held: bool,
}

impl Restorer {
    pub fn new(engine: &Arc<Engine>) -> Arc<Self> {
        Arc::new(Self {
            engine: engine.clone(),
            queue: Queue::default(),
            explained: Mutex::default(),
            resting: Mutex::default(),
        })
    }

    /// Brings the definitions up to date with one of the watcher's lists.
    pub fn take_in(&self, list: &AgentList<'_>) {
        let engine = &self.engine;
        let now = self.engine.now();
        engine.update(|tables| absence::after_list(tables, list, now));
        let missing = engine.read(|tables| absence::missing(tables, list));
        if !missing.is_empty() && !engine.knows_agents_node_id() {
            // Only that can show that the agent has been wiped.
            return engine.upstream_interrupted.notify_one();
        }
        if list.lists.may_be_unloaded()
            && missing.is_empty()
            && !engine.read(|tables| absence::has_all_expected(tables, list))
        {
            return;
        }
        let restarts = list.lists.restarts();
        let before = self
            .explained
            .lock()
            .insert(list.scope.clone(), Explained { at: now, restarts });
        let before_restart = before.filter(|before| before.restarts != restarts);
        engine.update(|tables| {
            let is_wiped = before_restart
                .is_some_and(|before| absence::has_lost_everything(tables, list, before.at));
            let with_definition = missing
                .iter()
                .filter_map(|key| Some((key, tables.definitions.get(key)?)));
            with_definition
                .flat_map(|(key, definition)| {
                    absence::explain(tables, key, definition, is_wiped, now)
                })
                .collect()
        });
    }

    /// The links that have to return, since what they went with is in this list.
    pub fn returning_links(tables: &Tables, list: &AgentList<'_>) -> Vec<Key> {
        let listed = list.entries.values().map(|entry| &entry.instance);
        listed
            .flat_map(|it| links::taken_along(tables, &Key::on_this_agent(list.scope, &it.id), it))
            .collect()
    }

    /// After all the lists of one look.
    pub fn start_what_is_due(&self, mut keys: Vec<Key>) {
        keys.extend(
            self.engine
                .read(|tables| occasion::in_question(tables, self.engine.now())),
        );
        keys.retain(|key| self.step_for(key).is_some());
        keys.sort();
        let mut resting = self.resting.lock();
        let is_held = self.engine.policy.get().dry_run;
        resting.retain(|key, rest| keys.binary_search(key).is_ok() && rest.was_held == is_held);
        for key in keys.iter().filter(|key| {
            resting
                .get(key)
                .is_none_or(|rest| rest.until <= Instant::now())
        }) {
            self.queue.push(key, Duration::ZERO, false);
        }
    }

    fn step_for(&self, key: &Key) -> Option<Step> {
        let is_allowed =
            |step: &Step| self.engine.policy.get().restores || !matches!(step, Step::Restore(_));
        let step = self.engine.next_restore_step(key).filter(is_allowed);
        step.filter(|_| self.engine.cluster.sees_all_in(&key.scope))
            .filter(|step| {
                *step != Step::Restore(Occasion::PartnerReturned)
                    || !self.is_left_to_a_register(key)
            })
    }

    /// A register through the shim restores its links with its own token, and its reply says so.
    fn is_left_to_a_register(&self, link: &Key) -> bool {
        let since = self.engine.now() - RESTORES_BUDGET;
        self.engine.read(|tables| {
            let partner = tables.definitions.get(link).and_then(|definition| {
                links::returned_partner(tables, link, &definition.instance, since)
            });
            partner.is_some_and(|partner| tables.record(&partner).is_registered_since(since))
        })
    }

    fn rest(&self, key: &Key, pause: Range<Duration>) {
        let mut resting = self.resting.lock();
        let now = Instant::now();
        let rest = resting.entry(key.clone()).or_insert(Rest {
            first_tried_at: now,
            until: now,
            was_held: self.engine.policy.get().dry_run,
        });
        rest.until = now + (rest.first_tried_at.elapsed() / 2).clamp(pause.start, pause.end);
    }
}

impl Attempts for Restorer {
    const WORK: &str = "a restore";

    fn engine(&self) -> &Arc<Engine> {
        &self.engine
    }

    fn queue(&self) -> &Queue {
        &self.queue
    }

    async fn attempt(&self, key: &Key, _: bool) -> Attempt {
        let Some(step) = self.step_for(key) else {
            return Ok(());
        };
        match self.engine.take_restore_step(key, step).await {
            Ok(()) => {}
            Err(NotRestored::Failed(error)) if error.is_transient() || step == Step::Verify => {
                return Err(Wait::Failed(error));
            }
            // Each try would be logged, and only an operator can change its outcome.
            Err(NotRestored::DryRun | NotRestored::Failed(_)) => self.rest(key, PAUSE.end..LATELY),
            Err(_) => self.rest(key, PAUSE),
        }
        Ok(())
    }
}
