//! Streams a request to an agent and its response back, unchanged.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use http::{Method, Request};
use http_body::{Body, Frame, SizeHint};
use http_body_util::{BodyExt, Either};
use hyper::body::Incoming;
use tokio_util::sync::WaitForCancellationFutureOwned;

use super::respond::{Refusal, Response};
use super::{Proxy, headers};
use crate::consul;
use crate::upstream::{Class, Pool, RequestBody, ResponseBody};

pub(super) async fn pass(proxy: &Proxy, pool: &Arc<Pool>, mut request: Request<Incoming>) -> Result<Response, Refusal> {
    let is_parked = request.method() == Method::GET && consul::is_parked(request.uri());
    let is_endless = is_parked && consul::is_endless(request.uri());
    headers::prepare(&mut request);
    let request = request.map(|body| RequestBody::streamed(body, proxy.options.stall_timeout));
    let class = if is_parked { Class::Parked } else { Class::Ordinary };
    let mut response = tokio::select! {
        biased;
        response = pool.send(request, class) => response?,
        () = proxy.stop.cancelled(), if is_parked => return Err(Refusal::ShuttingDown),
    };
    headers::strip_hop_by_hop(response.headers_mut());
    Ok(response.map(|body| match is_endless {
        true => {
            Either::Right(UntilStopped { body, stop: Box::pin(proxy.stop.clone().cancelled_owned()) }.boxed_unsync())
        }
        false => Either::Left(body),
    }))
}

/// A stream that has no end of its own, and would otherwise hold up shutdown.
struct UntilStopped {
    body: ResponseBody,
    stop: Pin<Box<WaitForCancellationFutureOwned>>,
}

impl Body for UntilStopped {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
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
