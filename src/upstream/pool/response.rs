//! The body of an agent's reply.

use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};
use hyper::body::Incoming;

use super::PoolSlot;
use super::streams::Stream;
use crate::upstream::connection::Connection;

/// Owns its connection or its stream, which is given back when the body is dropped.
pub struct ResponseBody {
    pub(super) body: Incoming,
    pub(super) hold: Hold,
}

pub(super) enum Hold {
    Connection(PoolSlot),
    Stream { _stream: Stream },
}

impl Body for ResponseBody {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        let Self { body, hold } = self.get_mut();
        let mut next = |cx: &mut Context<'_>| Pin::new(&mut *body).poll_frame(cx);
        // A small body has arrived with its head, and needs no more driving.
        match (next(cx), hold) {
            (
                Poll::Pending,
                Hold::Connection(PoolSlot {
                    connection: Some(Connection::Hyper(connection)),
                    ..
                }),
            ) => connection.poll_with(cx, next),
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
