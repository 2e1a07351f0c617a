//! Gives a read a second try. Longer trouble is the engine's to wait out, with fresh facts.

use std::time::Duration;

use bytes::Bytes;
use http::{Method, Request};
use tokio::time::{Sleep, sleep};
use tower::retry::Policy;

use crate::consul::{Error, Reply, Verdict};
use crate::upstream;

const PAUSE: Duration = Duration::from_millis(50);

#[derive(Clone, Default)]
pub(super) struct RetryReadOnce {
    has_retried: bool,
}

impl Policy<Request<Bytes>, Reply, Error> for RetryReadOnce {
    type Future = Sleep;

    fn retry(&mut self, _: &mut Request<Bytes>, outcome: &mut Result<Reply, Error>) -> Option<Sleep> {
        let may_help = match outcome {
            Ok(reply) => reply.verdict() == Verdict::Trouble && !reply.is_health_report(),
            Err(error) => matches!(error, Error::Transport(upstream::Error::Broken { .. })),
        };
        (may_help && !std::mem::replace(&mut self.has_retried, true)).then(|| sleep(PAUSE))
    }

    fn clone_request(&mut self, request: &Request<Bytes>) -> Option<Request<Bytes>> {
        (request.method() == Method::GET).then(|| request.clone())
    }
}
