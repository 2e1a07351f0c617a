//! The bodies that travel to and from an agent.

use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};
use hyper::body::Incoming;

use super::pool::Lease;
use crate::stall::Stall;

#[derive(Clone, Copy, Debug, thiserror::Error)]
pub enum BodyError {
    #[error("the request body stopped arriving")]
    Stalled,
    #[error("the request body was cut short or badly framed")]
    Malformed,
}

pub enum RequestBody {
    Whole(Bytes),
    Streamed { body: Incoming, stall: Stall },
}

impl RequestBody {
    pub fn streamed(body: Incoming, stall_timeout: Duration) -> Self {
        let stall = Stall::new(stall_timeout);
        Self::Streamed { body, stall }
    }
}

impl Body for RequestBody {
    type Data = Bytes;
    type Error = BodyError;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, BodyError>>> {
        match self.get_mut() {
            Self::Whole(bytes) if bytes.is_empty() => Poll::Ready(None),
            Self::Whole(bytes) => Poll::Ready(Some(Ok(Frame::data(std::mem::take(bytes))))),
            Self::Streamed { body, stall } => {
                let frame = Pin::new(body).poll_frame(cx);
                let frame = frame.map_err(|_| BodyError::Malformed);
                stall.guard(cx, frame, || Some(Err(BodyError::Stalled)))
            }
        }
    }

    fn is_end_stream(&self) -> bool {
        match self {
            Self::Whole(bytes) => bytes.is_empty(),
            Self::Streamed { body, .. } => body.is_end_stream(),
        }
    }

    fn size_hint(&self) -> SizeHint {
        match self {
            Self::Whole(bytes) => SizeHint::with_exact(bytes.len() as u64),
            Self::Streamed { body, .. } => body.size_hint(),
        }
    }
}

/// Owns its connection, which goes back to the pool when the body is dropped.
pub struct ResponseBody {
    pub(super) body: Incoming,
    pub(super) lease: Lease,
}

impl Body for ResponseBody {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        let Self { body, lease } = self.get_mut();
        let mut next = |cx: &mut Context<'_>| Pin::new(&mut *body).poll_frame(cx);
        // A small body has arrived with its head, and needs no more driving.
        match (next(cx), &mut lease.connection) {
            (Poll::Pending, Some(connection)) => connection.poll_with(cx, next),
            (frame, _) => frame,
        }
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
