//! The layers between the shim's own calls and an agent. A caller's own call passes through none of them.

mod lanes;
mod retry;

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use http::{Method, Request, Response};
use http_body_util::{BodyExt, Limited};
use tokio::time::timeout;
use tower::ServiceExt;
use tower::limit::ConcurrencyLimit;
use tower::util::BoxCloneSyncService;
use tower::{ServiceBuilder, service_fn};

pub use self::lanes::{AUTHORIZE, CallCounts, Lane, is_removal};
pub use self::retry::OVERLOAD_BACKOFF;
use self::retry::Retry;
use super::TOKEN_HEADER;
use super::shared_reads::{Pace, ReadKey, SharedReads};
use super::{Error, Reply};
use crate::live::Live;
use crate::model::Scope;
use crate::upstream::{self, Class, Holder, Pool, RequestBody};

/// A catalog of about 400,000 instances.
const MAX_REPLY: usize = 256 * 1024 * 1024;

/// Sends a request to one agent, once, and reads the whole reply.
pub type Transport = BoxCloneSyncService<Request<Bytes>, Reply, Error>;

#[derive(Clone)]
pub struct CallOptions {
    /// For any one call.
    pub time_limit: Live<Duration>,
    /// For a command, which has no queue to come back to.
    pub waits_out_overload: bool,
    pub counts: Arc<CallCounts>,
}

impl CallOptions {
    pub fn within(time_limit: Duration) -> Self {
        Self {
            time_limit: Live::new(time_limit),
            waits_out_overload: false,
            counts: Arc::default(),
        }
    }
}

pub(super) fn layered(transport: Transport, lane: Lane, options: &CallOptions) -> Transport {
    let limit = options.time_limit.clone();
    let counts = options.counts.clone();
    let timed = ServiceBuilder::new()
        .map_future(move |call| {
            let limit = limit.get();
            timeout(limit, call).map(move |outcome| outcome.unwrap_or(Err(Error::Timeout(limit))))
        })
        .retry(Retry::new(options.waits_out_overload))
        // Last, so that it counts what Consul gets.
        .map_request(move |request| {
            counts.add(lane);
            request
        })
        .service(transport);
    let timed = Transport::new(timed);
    // Consul has no defence of its own against many costly calls at once. The limit is outside
    // the timeout, so that waiting for a turn is not blamed on the agent.
    let limited = Transport::new(ConcurrencyLimit::new(timed.clone(), lane.limit()));
    let reads = SharedReads::new(Pace::BackToBack);
    Transport::new(service_fn(move |request: Request<Bytes>| {
        // A removal has had its turn from the engine, which must come before its last look.
        let next = if is_removal(request.method(), request.uri().path()) {
            timed.clone()
        } else {
            limited.clone()
        };
        share_if_a_read(reads.clone(), next, request)
    }))
}

/// Those who share a read also share its place in the queue.
async fn share_if_a_read(
    reads: Arc<SharedReads<Reply>>,
    next: Transport,
    request: Request<Bytes>,
) -> Result<Reply, Error> {
    if request.method() != Method::GET {
        return next.oneshot(request).await;
    }
    let token = request.headers().get(TOKEN_HEADER);
    let topic = ReadKey {
        list: request.uri().to_string(),
        token: token.map(|token| blake3::hash(token.as_bytes())),
        scope: Scope::default(),
        is_unhurried: false,
    };
    let reply = reads
        .ask(topic, None, move |_| next.clone().oneshot(request.clone()))
        .await?;
    Ok(Arc::unwrap_or_clone(reply))
}

pub fn over_pool(pool: Arc<Pool>) -> Transport {
    Transport::new(service_fn(move |request| exchange(pool.clone(), request)))
}

async fn exchange(pool: Arc<Pool>, request: Request<Bytes>) -> Result<Reply, Error> {
    let (mut head, body) = pool
        .send(request.map(RequestBody::Whole), Holder::shim(Class::Repair))
        .await?
        .into_parts();
    head.extensions.insert(pool.epoch());
    let body = Limited::new(body, MAX_REPLY).collect().await;
    let body = body.map_err(|error| match error.downcast_ref() {
        Some(error) => upstream::Error::during_exchange(pool.address(), error, false).into(),
        None => Error::Unusable(format!("it is larger than {MAX_REPLY} bytes")),
    })?;
    Ok(Reply(Response::from_parts(head, body.to_bytes())))
}

#[cfg(test)]
mod tests {
    use futures_util::future::join_all;
    use parking_lot::Mutex;
    use tokio::time::{Instant, sleep};

    use super::*;

    const SECOND: Duration = Duration::from_secs(1);
    const MAX_CALLS: usize = Lane::Servers.limit();

    /// An agent that takes a second over each call, and answers with the second in which it began.
    fn agent(status: u16) -> (Transport, Arc<Mutex<Vec<u64>>>) {
        agent_with(status, &CallOptions::within(5 * SECOND))
    }

    fn agent_with(status: u16, options: &CallOptions) -> (Transport, Arc<Mutex<Vec<u64>>>) {
        let (epoch, starts) = (Instant::now(), Arc::new(Mutex::new(Vec::new())));
        let seen = starts.clone();
        let transport = Transport::new(service_fn(move |_| {
            let began = epoch.elapsed().as_secs();
            seen.lock().push(began);
            async move {
                sleep(SECOND).await;
                Ok(Reply(
                    Response::builder()
                        .status(status)
                        .body(began.to_string().into())
                        .unwrap(),
                ))
            }
        }));
        (layered(transport, Lane::Servers, options), starts)
    }

    async fn call(stack: &Transport, method: &str, path: &str, token: &str) -> Bytes {
        let request = Request::builder()
            .method(method)
            .uri(path)
            .header("x-consul-token", token);
        stack
            .clone()
            .oneshot(request.body(Bytes::new()).unwrap())
            .await
            .unwrap()
            .0
            .into_body()
    }

    #[tokio::test(start_paused = true)]
    async fn those_who_ask_during_a_read_share_the_next_one() {
        let (stack, starts) = agent(200);
        let late = async {
            sleep(SECOND / 2).await;
            join_all((0..50).map(|_| call(&stack, "GET", "/a", "t"))).await
        };
        let (first, late) = tokio::join!(call(&stack, "GET", "/a", "t"), late);
        assert!(first == "0" && late.iter().all(|it| it == "1"));
        assert_eq!(*starts.lock(), [0, 1]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_read_that_was_given_up_on_is_not_sent_again_while_it_runs() {
        let (stack, starts) = agent(200);
        for _ in 0..3 {
            assert!(
                timeout(SECOND / 5, call(&stack, "GET", "/a", "t"))
                    .await
                    .is_err()
            );
        }
        sleep(9 * SECOND).await;
        assert_eq!(*starts.lock(), [0]);
    }

    #[tokio::test(start_paused = true)]
    async fn other_tokens_reads_wait_their_turn_and_a_removal_waits_for_nothing() {
        let (stack, starts) = agent(200);
        let tokens: Vec<String> = (0..=MAX_CALLS).map(|n| n.to_string()).collect();
        let reads = tokens.iter().map(|token| call(&stack, "GET", "/a", token));
        join_all(reads.chain((0..2).map(|_| call(&stack, "PUT", "/a", "t")))).await;
        assert_eq!(*starts.lock(), [&[0; MAX_CALLS + 2][..], &[1]].concat());
    }

    #[tokio::test(start_paused = true)]
    async fn only_a_read_is_retried_and_only_once() {
        for (method, calls) in [("GET", 2), ("PUT", 1)] {
            let (stack, starts) = agent(500);
            call(&stack, method, "/a", "t").await;
            assert_eq!(starts.lock().len(), calls, "{method}");
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_command_waits_out_an_overload_wherever_a_late_call_is_safe() {
        for (status, method, path, calls) in [
            (429, "GET", "/a", 10),
            (503, "PUT", "/v1/txn", 10),
            (500, "PUT", "/v1/txn", 1),
            (429, "PUT", "/v1/agent/service/deregister/a", 1),
        ] {
            let options = CallOptions {
                waits_out_overload: true,
                ..CallOptions::within(60 * SECOND)
            };
            let (stack, starts) = agent_with(status, &options);
            call(&stack, method, path, "t").await;
            assert_eq!(
                (starts.lock().len(), options.counts.by_lane()[3].1),
                (calls, calls as u64),
                "{status} {path}"
            );
        }
    }
}
