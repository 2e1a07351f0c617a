//! Gives a read a second try. Longer trouble is the engine's to wait out, with fresh facts.
//! Only a command goes on trying, and only while Consul says that it is overloaded.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};
use bytes::Bytes;
use http::{Method, Request};
use tokio::time::{Sleep, sleep};
use tower::retry::Policy;

use super::Lane;
use crate::consul::{Error, Reply, Verdict};
use crate::upstream;

const PAUSE: Duration = Duration::from_millis(50);
/// About half a minute in all.
pub const OVERLOAD_BACKOFF: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(125))
    .with_max_delay(Duration::from_secs(4))
    .with_jitter()
    .with_max_times(9);

#[derive(Clone)]
pub(super) struct Retry {
    waits_out_overload: bool,
    retries: usize,
}

impl Retry {
    pub fn new(waits_out_overload: bool) -> Self {
        Self {
            waits_out_overload,
            retries: 0,
        }
    }
}

impl Policy<Request<Bytes>, Reply, Error> for Retry {
    type Future = Sleep;

    fn retry(
        &mut self,
        request: &mut Request<Bytes>,
        outcome: &mut Result<Reply, Error>,
    ) -> Option<Sleep> {
        let may_help = match outcome {
            Ok(reply) => reply.verdict() == Verdict::Trouble && !reply.is_health_report(),
            Err(error) => matches!(error, Error::Transport(upstream::Error::Broken { .. })),
        };
        let pause = match outcome {
            Ok(reply) if self.waits_out_overload && reply.is_overload() => {
                OVERLOAD_BACKOFF.build().nth(self.retries)
            }
            _ => {
                (may_help && self.retries == 0 && request.method() == Method::GET).then_some(PAUSE)
            }
        };
        self.retries += 1;
        pause.map(sleep)
    }

    /// A removal at an agent has no check-and-set, so it needs a fresh look before another try.
    fn clone_request(&mut self, request: &Request<Bytes>) -> Option<Request<Bytes>> {
        let is_for_servers = Lane::of(request.method(), request.uri().path()) == Lane::Servers;
        (request.method() == Method::GET || self.waits_out_overload && is_for_servers)
            .then(|| request.clone())
    }
}
