//! Streams a request to an agent and its response back, unchanged.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll};

use bytes::Bytes;
use http::HeaderValue;
use http::header::CONNECTION;
use http::{Method, Request, StatusCode, Version};
use http_body::{Body, Frame, SizeHint};
use http_body_util::Either;
use hyper::body::Incoming;
use tokio_util::sync::WaitForCancellationFutureOwned;

use super::heartbeat;
use super::peer::Peer;
use super::respond::{Refusal, Response, boxed, pumped};
use super::{headers, upload};
use crate::consul;
use crate::rules::Action;
use crate::upstream::{self, Class, Pool, RequestBody, ResponseBody};

pub(super) async fn pass(
    peer: &Peer,
    pool: &Arc<Pool>,
    mut request: Request<Incoming>,
) -> Result<Response, Refusal> {
    let proxy = &peer.proxy;
    let stall_timeout = proxy.options.get().stall_timeout;
    let path = request.uri().path();
    let query = request.uri().query().unwrap_or_default();
    let is_parked = request.method() == Method::GET && consul::is_parked(path, query);
    let is_endless = is_parked && consul::is_endless(path);
    let is_http2 = request.version() == Version::HTTP_2;
    peer.is_parked.store(is_parked, Relaxed);
    headers::prepare(&mut request);
    let request = match request.body().is_end_stream() {
        true => request.map(|_| RequestBody::Whole(Bytes::new())),
        false => Box::pin(upload::read_ahead(request, stall_timeout)).await?,
    };
    let class = match (request.method(), request.body()) {
        _ if is_parked => Class::Parked,
        (_, RequestBody::Streamed(_)) => Class::Upload,
        (&Method::GET | &Method::HEAD, _) => Class::Read,
        _ => Class::Write,
    };
    let is_for_upstream = Arc::ptr_eq(pool, proxy.upstream());
    let heartbeat = heartbeat::copy_of(&request).filter(|_| is_for_upstream);
    let pool = if is_for_upstream {
        peer.upstream_pool(class)
    } else {
        pool.clone()
    };
    let response = tokio::select! {
        biased;
        response = pool.send(request, peer.holder(class)) => response,
        () = proxy.stop.cancelled(), if is_parked => return Err(Refusal::ShuttingDown),
    };
    if is_parked
        && response
            .as_ref()
            .map_or_else(upstream::Error::is_over_limit, is_refusal)
    {
        proxy
            .journal
            .query_was_refused(peer.address(), pool.is_shared());
    }
    let mut response = response?;
    if let Some(heartbeat) = heartbeat.filter(|_| heartbeat::is_refusal(response.status())) {
        response = Box::pin(after_refusal(peer, &pool, *heartbeat, response)).await?;
    }
    headers::strip_hop_by_hop(response.headers_mut());
    Ok(response.map(|body| {
        let body = match is_endless {
            true => boxed(UntilStopped {
                body,
                stop: Box::pin(proxy.stop.clone().cancelled_owned()),
            }),
            false => Either::Left(body),
        };
        if is_http2 && !body.is_end_stream() {
            pumped(body, stall_timeout)
        } else {
            body
        }
    }))
}

/// Sends the heartbeat again if the shim can restore its instance.
async fn after_refusal(
    peer: &Peer,
    pool: &Arc<Pool>,
    heartbeat: Request<Bytes>,
    refusal: http::Response<ResponseBody>,
) -> Result<http::Response<ResponseBody>, Refusal> {
    let Some(heartbeat) = heartbeat::restore_for(peer, heartbeat).await else {
        return Ok(refusal);
    };
    drop(refusal);
    let mut response = pool.send(heartbeat, peer.holder(Class::Write)).await?;
    response.headers_mut().insert(
        headers::SUMMARY,
        HeaderValue::from_static(Action::Restored.into()),
    );
    Ok(response)
}

/// Beyond its connection limit, a newer agent answers 429 and closes the connection.
fn is_refusal(response: &http::Response<ResponseBody>) -> bool {
    response.status() == StatusCode::TOO_MANY_REQUESTS
        && response
            .headers()
            .get(CONNECTION)
            .is_some_and(|it| it == "close")
}

/// A stream that has no end of its own, and would otherwise hold up shutdown.
struct UntilStopped {
    body: ResponseBody,
    stop: Pin<Box<WaitForCancellationFutureOwned>>,
}

impl Body for UntilStopped {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        match self.stop.as_mut().poll(cx) {
            Poll::Ready(()) => Poll::Ready(None),
            Poll::Pending => Pin::new(&mut self.body).poll_frame(cx),
        }
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
