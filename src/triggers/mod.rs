//! Turns a request, a timer or a command into intents. Nothing here knows how a removal is done.

pub mod commands;
mod ejector;
pub mod heartbeat;
mod monitor;
mod ports;
mod prune;
mod reaper;
mod replay;
pub mod request;
mod restorer;
mod schedule;
mod suspects;
mod watcher;

use std::sync::Arc;
use std::time::Duration;

use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_util::task::TaskTracker;

pub use ejector::ejected_instances;
pub use monitor::Monitor;
pub use replay::pending_removals;

use crate::engine::Engine;

/// Callers wait in the backlog this long at most, while the shim learns who its agent is and what it has.
const FIRST_LOOK: Duration = Duration::from_secs(2);
/// A client that starts with the shim must not read an instance whose removal is due.
const FIRST_DELIVERIES: Duration = Duration::from_secs(2);

/// Returns when the shim is ready for requests. The loops end when the set is
/// dropped. Removals that they have begun are in `tasks`.
pub async fn start(engine: &Arc<Engine>, mut monitor: Monitor, tasks: &TaskTracker) -> JoinSet<()> {
    let mut watcher = watcher::Watcher::new(engine.clone());
    let first_look = async {
        monitor.look().await;
        watcher.look().await;
    };
    let _or_later = timeout(FIRST_LOOK, first_look).await;
    let mut loops = JoinSet::new();
    loops.spawn(monitor.run());
    let ports = ports::PortWatcher::new(engine.clone(), watcher.latest_list());
    let refusing = ejector::Refusing::default();
    let ejector = ejector::run(engine.clone(), ports.latest(), refusing.subscribe());
    let own_agent = reaper::OwnAgent::new(watcher.latest_list(), ports.latest(), refusing);
    let reaper = reaper::run(engine.clone(), own_agent, tasks.clone());
    // A channel wakes several tasks in a random order, which no seed of the simulator could replay.
    loops.spawn(async { tokio::join!(biased; ports.run(), ejector, reaper).0 });
    loops.spawn(watcher.run(tasks.clone()));
    loops.spawn(prune::run(engine.clone()));
    loops.spawn(replay::run(engine.clone(), tasks.clone()));
    let first_deliveries = async {
        while !engine.policy.get().dry_run && !engine.queue.has_tried_all() {
            sleep(Duration::from_millis(10)).await;
        }
    };
    let _or_later = timeout(FIRST_DELIVERIES, first_deliveries).await;
    loops
}
