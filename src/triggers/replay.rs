//! Delivers queued removals when their agents can be reached.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::sleep;
use tokio_util::task::TaskTracker;

use super::schedule::{self, Attempts};
use crate::clock::Moment;
use crate::consul::{Error, Members, NodeState, Token};
use crate::engine::{Attempt, Engine, Queue, Wait};
use crate::model::{Key, NodeKey};
use crate::rules::{Agent, Caller, Intent, NodeRoute, Origin, RETENTION};
use crate::store::Stage;
use crate::telemetry::PendingRemoval;

/// A large cluster's member list is megabytes, so it is read no more often than this for dead nodes.
const LOOK_FOR_RETURNS_EVERY: Duration = Duration::from_secs(1);

struct Replay {
    engine: Arc<Engine>,
    /// Stands in when the list cannot be read.
    last_members: Mutex<Option<Arc<Members>>>,
}

/// Oldest first.
pub fn pending_removals(engine: &Engine) -> Vec<PendingRemoval> {
    let queued: Vec<(Moment, Key, Option<String>)> = engine.read(|tables| {
        let name_of = |key: &Key| Some(tables.record(key).to_be_removed()?.name.clone());
        tables
            .queued()
            .map(|(at, key)| (*at, key.clone(), name_of(key)))
            .collect()
    });
    let describe = |(recorded_at, key, service): (Moment, Key, Option<String>)| {
        let wait = engine.queue.wait_of(&key);
        let state = match wait {
            None | Some(Wait::ForAgent) => "waiting",
            Some(Wait::Watching | Wait::Busy | Wait::Overtaken) => "watching",
            Some(Wait::Failed(_) | Wait::Stuck(_)) => "stuck",
        };
        PendingRemoval {
            node: engine.name_of(&key.node).to_string(),
            id: key.id.as_str().to_owned(),
            service,
            recorded_at: engine.clock.time_of_day(recorded_at),
            state: state.into(),
            error: wait.and_then(|wait| wait.cause()),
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
        let engine = &self.engine;
        let queue = &self.engine.queue;
        loop {
            sleep(LOOK_FOR_RETURNS_EVERY).await;
            for node_key in queue.parked_nodes() {
                if self
                    .route_to(&node_key, None)
                    .await
                    .is_ok_and(|it| it.agent.is_some())
                {
                    queue.unpark(&node_key);
                }
            }
            let is_expired = |(at, _): &&(Moment, Key)| at.age(engine.now()) > RETENTION;
            let expired: Vec<_> =
                engine.read(|it| it.queued().take_while(is_expired).cloned().collect());
            expired
                .iter()
                .for_each(|(_, key)| queue.push(key, Duration::ZERO, false));
        }
    }

    /// `callers_token` stands in for a fallback token, without which the member list would seem empty.
    async fn route_to(
        &self,
        node_key: &NodeKey,
        callers_token: Option<Token>,
    ) -> Result<NodeRoute, Error> {
        let NodeKey::Node(name) = node_key else {
            return Ok(self.engine.own_route());
        };
        let members = match callers_token {
            Some(token) => Arc::new(
                self.engine
                    .cluster
                    .agent
                    .with_token(Some(token))
                    .members()
                    .await?,
            ),
            None => match self.engine.cluster.members().await {
                Ok(members) => self.last_members.lock().insert(members).clone(),
                Err(error) => self.last_members.lock().clone().ok_or(error)?,
            },
        };
        let Some(member) = members.named(name) else {
            return Ok(NodeRoute::in_catalog(
                node_key.clone(),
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
            key: node_key.clone(),
            ..NodeRoute::of_member(member, &self.engine.agent_status())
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

    async fn attempt(&self, key: &Key, saw_return: bool) -> Attempt {
        let queued = || self.engine.read(|tables| tables.removal(key).cloned());
        let Some(removal) = queued() else {
            return Ok(());
        };
        let callers_token = self.engine.token_in_place_of_fallback(&removal);
        let route = match (&key.node, removal.stage) {
            // No agent is to be told, so it needs no member.
            (NodeKey::Node(name), Stage::LeftCatalog) => {
                NodeRoute::in_catalog(key.node.clone(), name.clone(), NodeState::Agentless)
            }
            _ => self
                .route_to(&key.node, callers_token.clone())
                .await
                .map_err(|error| Wait::Stuck(format!("the members cannot be read: {error}")))?,
        };
        let intent = Intent {
            key: key.clone(),
            route: NodeRoute {
                is_own: !removal.node_was_chosen,
                ..route
            },
            caller: Caller {
                token: removal.token,
                owner: removal.owner,
                ..Caller::default()
            },
            sender: removal.sender.clone(),
            since: removal.recorded_at,
            origin: Origin::Queue {
                removal,
                saw_return,
            },
        };
        match self.engine.attempt(intent).await {
            // Only its own attempts can see the agent return.
            Err(Wait::ForAgent) if callers_token.is_some() => Err(Wait::stuck("its agent is dead")),
            outcome => outcome,
        }?;
        // It may have been queued anew meanwhile.
        queued().map_or(Ok(()), |_| Err(Wait::Watching))
    }
}
