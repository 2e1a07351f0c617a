//! Runs a queue's attempts as they fall due.

use std::sync::Arc;

use tokio_util::task::TaskTracker;

use crate::engine::{Attempt, Engine, Queue};
use crate::model::Key;

/// A background job: its queue, and one attempt at a key.
pub(super) trait Attempts: Send + Sync + 'static {
    /// For the log.
    const WORK: &str = "a removal";

    fn engine(&self) -> &Arc<Engine>;
    fn queue(&self) -> &Queue;
    fn attempt(&self, key: &Key, saw_return: bool) -> impl Future<Output = Attempt> + Send;
}

pub(super) async fn run<A: Attempts>(attempts: Arc<A>, tasks: &TaskTracker) {
    loop {
        let ((key, saw_return), attempts) = (attempts.queue().next().await, attempts.clone());
        tasks.spawn(async move {
            let outcome = attempts.attempt(&key, saw_return).await;
            if let Some(cause) = attempts.queue().finish(&key, outcome) {
                let node = attempts.engine().name_of(&key.node);
                tracing::warn!(
                    node = node.as_str(),
                    id = key.id.as_str(),
                    cause,
                    "{} is stuck, and will be retried",
                    A::WORK
                );
            }
        });
    }
}
