//! The loops that run beside the proxy. They decide when to look; `repair`
//! decides what to do. Nothing here knows HTTP serving.

mod agent;
mod attempts;
mod prune;
mod replay;
mod watcher;

use std::sync::Arc;
use std::time::Duration;

use tokio::task::JoinSet;
use tokio_util::task::TaskTracker;

pub use agent::Monitor;
pub use replay::{PendingRemoval, Replay};

use crate::repair::Repairer;

/// How long a pending removal, or a dead member's ledger entry, is kept. Consul
/// forgets a dead member after the same time.
const RETENTION: Duration = Duration::from_secs(72 * 60 * 60);

/// The loops end when the set is dropped. Removals that they have begun are in `tasks`.
pub fn start(
    repairer: &Arc<Repairer>,
    monitor: Monitor,
    replay: &Arc<Replay>,
    orphan_grace: Duration,
    tasks: &TaskTracker,
) -> JoinSet<()> {
    let mut loops = JoinSet::new();
    loops.spawn(monitor.run());
    loops.spawn(watcher::run(repairer.clone(), orphan_grace, tasks.clone()));
    loops.spawn(prune::run(repairer.clone()));
    if !repairer.policy.dry_run {
        loops.spawn(replay.clone().run(tasks.clone()));
    }
    loops
}
