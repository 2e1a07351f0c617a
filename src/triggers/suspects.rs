//! Times the suspects of one source, and has each removed when its grace is over.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::schedule::Attempts;
use crate::consul::NodeState;
use crate::engine::{Attempt, Engine, Queue};
use crate::model::Key;
use crate::rules::reaping::suspects::{GraceTimers, Suspect};
use crate::rules::{Finding, Intent, NodeRoute, Origin};
use crate::store::Presence;

pub(super) struct SuspectQueue {
    engine: Arc<Engine>,
    queue: Queue,
    timers: Mutex<GraceTimers>,
    due: Mutex<BTreeMap<Key, (Suspect, Intent)>>,
}

impl SuspectQueue {
    pub fn new(engine: &Arc<Engine>) -> Arc<Self> {
        Arc::new(Self {
            engine: engine.clone(),
            queue: Queue::default(),
            timers: Mutex::default(),
            due: Mutex::default(),
        })
    }

    pub fn restart_timers(&self) {
        *self.timers.lock() = GraceTimers::default();
    }

    /// Takes all the suspects of one look. One that a look lacks starts its grace anew.
    pub fn update(&self, suspects: &mut [Suspect]) {
        self.timers.lock().advance(suspects, self.engine.now());
        let policy = self.engine.policy.get();
        let overdue = suspects.iter().filter(|suspect| suspect.is_due(&policy));
        let overdue =
            overdue.map(|suspect| (suspect.key.clone(), (suspect.clone(), self.intent(suspect))));
        let mut due = self.due.lock();
        for (key, attempt) in std::mem::replace(&mut *due, overdue.collect()) {
            // One that has left the agent is no suspect any more, yet its proxies may still have to follow.
            let has_left = self.engine.read(|tables| {
                tables
                    .record(&key)
                    .presence()
                    .is_some_and(Presence::is_removal)
            });
            if has_left && key.is_watched() {
                due.entry(key).or_insert(attempt);
            } else if !due.contains_key(&key) {
                self.queue.remove(&key);
            }
        }
        due.keys()
            .for_each(|key| self.queue.push(key, Duration::ZERO, false));
    }

    fn intent(&self, suspect: &Suspect) -> Intent {
        let Suspect {
            key,
            node,
            entry,
            finding,
            exposed_for,
            ..
        } = suspect.clone();
        let route = match finding {
            Finding::DeadNode => NodeRoute::in_catalog(key.node.clone(), node, NodeState::Dead),
            _ => self.engine.own_route(),
        };
        let since = self.engine.now() - exposed_for;
        Intent::of_the_shim(key, route, Origin::Suspect(entry, finding), since)
    }
}

impl Attempts for SuspectQueue {
    fn engine(&self) -> &Arc<Engine> {
        &self.engine
    }

    fn queue(&self) -> &Queue {
        &self.queue
    }

    async fn attempt(&self, key: &Key, _: bool) -> Attempt {
        let due = self.due.lock().get(key).cloned();
        let Some((suspect, intent)) =
            due.filter(|(suspect, _)| suspect.is_due(&self.engine.policy.get()))
        else {
            return Ok(());
        };
        self.engine.attempt(intent).await?;
        self.timers.lock().note_turn(&suspect);
        self.due.lock().remove(key);
        Ok(())
    }
}
