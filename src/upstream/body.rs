//! The body of a request to an agent.

use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};
use hyper::body::Incoming;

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
    Streamed(Box<Upload>),
}

impl Body for RequestBody {
    type Data = Bytes;
    type Error = BodyError;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BodyError>>> {
        match self.get_mut() {
            Self::Whole(bytes) if bytes.is_empty() => Poll::Ready(None),
            Self::Whole(bytes) => Poll::Ready(Some(Ok(Frame::data(std::mem::take(bytes))))),
            Self::Streamed(upload) => Pin::new(upload).poll_frame(cx),
        }
    }

    fn is_end_stream(&self) -> bool {
        match self {
            Self::Whole(bytes) => bytes.is_empty(),
            Self::Streamed(upload) => upload.is_end_stream(),
        }
    }

    fn size_hint(&self) -> SizeHint {
        match self {
            Self::Whole(bytes) => SizeHint::with_exact(bytes.len() as u64),
            Self::Streamed(upload) => upload.size_hint(),
        }
    }
}

/// A caller's body as it arrives, which fails if it stops arriving.
pub struct Upload {
    already_read: Bytes,
    rest: Incoming,
    stall: Stall,
}

impl Upload {
    pub fn new(body: Incoming, stall_timeout: Duration) -> Self {
        Self {
            already_read: Bytes::new(),
            rest: body,
            stall: Stall::new(stall_timeout),
        }
    }

    pub fn resume(self, already_read: Bytes) -> Self {
        Self {
            already_read,
            ..self
        }
    }
}

impl Body for Upload {
    type Data = Bytes;
    type Error = BodyError;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BodyError>>> {
        let Self {
            already_read,
            rest,
            stall,
            ..
        } = self.get_mut();
        if !already_read.is_empty() {
            return Poll::Ready(Some(Ok(Frame::data(std::mem::take(already_read)))));
        }
        let frame = Pin::new(rest)
            .poll_frame(cx)
            .map_err(|_| BodyError::Malformed);
        stall.guard(cx, frame, || Some(Err(BodyError::Stalled)))
    }

    fn is_end_stream(&self) -> bool {
        self.already_read.is_empty() && self.rest.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.rest.size_hint() + SizeHint::with_exact(self.already_read.len() as u64)
    }
}
