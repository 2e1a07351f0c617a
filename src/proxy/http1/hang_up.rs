//! How long a request goes on after its client has closed its side.

use std::task::{Context, Poll};
use std::time::Duration;

use crate::stall::Stall;

/// The client may still be reading, and its write must reach Consul either way.
const GRACE: Duration = Duration::from_secs(5);

pub struct HangUp(Stall);

impl HangUp {
    pub fn new() -> Self {
        Self(Stall::new(GRACE))
    }

    /// Ready when the request should be dropped. A blocking query gets no grace, as it could be held for minutes.
    pub fn poll_grace(&mut self, cx: &mut Context<'_>, is_parked: bool) -> Poll<()> {
        if is_parked {
            Poll::Ready(())
        } else {
            self.0.guard(cx, Poll::Pending, || ())
        }
    }
}
