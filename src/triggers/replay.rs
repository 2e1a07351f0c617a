//! Delivers queued removals when their agents can be reached.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::sleep;
use tokio_util::task::TaskTracker;

use super::schedule::{self, Attempts};
use crate::consul::{Error, Members, NodeState};
use crate::engine::{Ending, Engine, Queue, Status};
use crate::model::{Key, NodeKey, age};
use crate::rules::history::RETENTION;
use crate::rules::{Agent, Caller, Intent, NodeRoute, Origin, Pause};

/// A large cluster's member list is megabytes, so it is read no more often than this for dead nodes.
const LOOK_FOR_RETURNS_EVERY: Duration = Duration::from_secs(1);

struct Replay {
    engine: Arc<Engine>,
    /// Stands in when the list cannot be read.
    last_members: Mutex<Option<Arc<Members>>>,
}

/// A row of `/_shim/status`.
#[derive(Debug, Serialize, Deserialize)]
pub struct PendingRemoval {
    pub node: String,
    pub id: String,
    pub service: Option<String>,
    pub recorded_at: Timestamp,
    /// `waiting` for its agent, `watching` the instance, or `stuck`.
    pub state: String,
    pub error: Option<String>,
}

/// Oldest first.
pub fn pending_removals(engine: &Engine) -> Vec<PendingRemoval> {
    let queued: Vec<(Timestamp, Key, Option<String>)> = engine.read(|tables| {
        let name_of = |key: &Key| Some(tables.pending.get(key)?.instance.as_ref()?.name.clone());
        tables
            .pending_by_age()
            .map(|(at, key)| (*at, key.clone(), name_of(key)))
            .collect()
    });
    let describe = |(recorded_at, key, service): (Timestamp, Key, Option<String>)| {
        let (state, error) = match engine.queue.status(&key) {
            Status::Waiting => ("waiting", None),
            Status::Watching => ("watching", None),
            Status::Stuck(error) => ("stuck", Some(error)),
        };
        let (node, id) = (
            engine.name_of(&key.home).to_string(),
            key.id.as_str().to_owned(),
        );
        PendingRemoval {
            node,
            id,
            service,
            recorded_at,
            state: state.to_owned(),
            error,
        }
    };
    queued.into_iter().map(describe).collect()
}

/// A dry run keeps the queue, and tries nothing in it.
pub(super) async fn run(engine: Arc<Engine>, tasks: TaskTracker) {
    let policy = engine.policy.clone();
    let replay = Arc::new(Replay {
        engine,
        last_members: Mutex::default(),
    });
    loop {
        policy.wait_until(|it| !it.dry_run).await;
        tokio::select! {
            biased;
            () = policy.wait_until(|it| it.dry_run) => {}
            () = schedule::run(replay.clone(), &tasks) => {}
            () = replay.wake_parked() => {}
        }
    }
}

impl Replay {
    /// Wakes the removals whose dead agents are back, and those that have expired.
    async fn wake_parked(&self) {
        let (engine, queue) = (&self.engine, &self.engine.queue);
        loop {
            sleep(LOOK_FOR_RETURNS_EVERY).await;
            for home in queue.parked_nodes() {
                if self.site_of(&home).await.is_ok_and(|it| it.agent.is_some()) {
                    queue.unpark(&home);
                }
            }
            let is_expired = |(at, _): &&(Timestamp, Key)| age(*at, engine.now()) > RETENTION;
            let expired: Vec<_> = engine.read(|it| {
                it.pending_by_age()
                    .take_while(is_expired)
                    .cloned()
                    .collect()
            });
            expired
                .iter()
                .for_each(|(_, key)| queue.push(key, Duration::ZERO, false));
        }
    }

    async fn site_of(&self, home: &NodeKey) -> Result<NodeRoute, Error> {
        let NodeKey::Node(name) = home else {
            return Ok(self.engine.own_site());
        };
        let members = match self.engine.cluster.members().await {
            Ok(members) => self.last_members.lock().insert(members).clone(),
            Err(error) => self.last_members.lock().clone().ok_or(error)?,
        };
        let Some(member) = members.named(name) else {
            return Ok(NodeRoute::in_catalog(
                home.clone(),
                name.clone(),
                NodeState::Dead,
            ));
        };
        if !member.is_alive()
            && members
                .at(&member.addr.to_string())
                .iter()
                .all(|it| !it.is_alive())
        {
            self.engine.note_away(Agent::Member(member.addr));
        }
        Ok(NodeRoute {
            home: home.clone(),
            ..NodeRoute::of_member(member, &self.engine.standing())
        })
    }
}

impl Attempts for Replay {
    fn engine(&self) -> &Arc<Engine> {
        &self.engine
    }

    fn queue(&self) -> &Queue {
        &self.engine.queue
    }

    async fn attempt(&self, key: &Key, saw_return: bool) -> Ending {
        let site = match self.site_of(&key.home).await {
            Ok(site) => site,
            Err(error) => {
                return Ending::Wait(Pause::Stuck(format!("the members cannot be read: {error}")));
            }
        };
        let queued = || self.engine.read(|tables| tables.pending.get(key).cloned());
        let Some(pending) = queued() else {
            return Ending::Done;
        };
        let (caller, since) = (
            Caller {
                token: pending.token,
                ..Caller::default()
            },
            pending.recorded_at,
        );
        let site = NodeRoute {
            is_own: !pending.node_was_chosen,
            ..site
        };
        let (sender, origin) = (
            pending.sender.clone(),
            Origin::Queue {
                pending,
                saw_return,
            },
        );
        let intent = Intent {
            key: key.clone(),
            site,
            origin,
            caller,
            sender,
            since,
        };
        match self.engine.attempt(intent).await {
            // It has been queued anew meanwhile.
            Ending::Done if queued().is_some() => Ending::Wait(Pause::Watching),
            ending => ending,
        }
    }
}
