//! A deadline on progress rather than on completion.

use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use tokio::time::{Sleep, sleep};

/// Costs nothing until something has to wait.
pub struct Stall {
    limit: Duration,
    timer: Option<Pin<Box<Sleep>>>,
}

impl Stall {
    pub fn new(limit: Duration) -> Self {
        Self { limit, timer: None }
    }

    /// Passes `poll` on, or gives `stalled()` once it has been pending for the limit.
    pub fn guard<T>(
        &mut self,
        cx: &mut Context<'_>,
        poll: Poll<T>,
        stalled: impl FnOnce() -> T,
    ) -> Poll<T> {
        if poll.is_ready() {
            self.timer = None;
            return poll;
        }
        let timer = self
            .timer
            .get_or_insert_with(|| Box::pin(sleep(self.limit)));
        timer.as_mut().poll(cx).map(|()| stalled())
    }
}
