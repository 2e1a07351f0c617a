//! A client's stream. It fails if the client stops reading, and makes up for
//! two ways in which hyper's HTTP/1 server is stricter than Consul's.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::first_line::FirstLine;
use super::peer::Peer;
use crate::stall::Stall;
use crate::upstream::Io;

/// Copying a small reply for `send` is cheaper than `writev`. hyper's own
/// setting for that would leave each connection a buffer as large as its largest reply.
const MAX_JOINED: usize = 2048;

pub struct ClientStream {
    inner: Box<dyn Io>,
    stall: Stall,
    /// Told of a hang-up in hyper's place, since hyper would drop a request that has arrived whole.
    http1_peer: Option<Arc<Peer>>,
    first_line: FirstLine,
}

impl ClientStream {
    pub fn http1(inner: Box<dyn Io>, peer: &Arc<Peer>) -> Self {
        Self { http1_peer: Some(peer.clone()), ..Self::http2(inner, peer) }
    }

    pub fn http2(inner: Box<dyn Io>, peer: &Peer) -> Self {
        let stall = Stall::new(peer.proxy.options.stall_timeout);
        Self { inner, stall, http1_peer: None, first_line: FirstLine::default() }
    }

    fn guard<T>(&mut self, cx: &mut Context<'_>, poll: Poll<io::Result<T>>) -> Poll<io::Result<T>> {
        self.stall.guard(cx, poll, || Err(io::ErrorKind::TimedOut.into()))
    }
}

impl AsyncRead for ClientStream {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let Self { inner, http1_peer, first_line, .. } = &mut *self;
        let Some(peer) = http1_peer else { return Pin::new(inner).poll_read(cx, buffer) };
        let before = buffer.filled().len();
        if !first_line.has_overflow() && !peer.has_hung_up.load(Relaxed) {
            let read = ready!(Pin::new(inner).poll_read(cx, buffer));
            peer.has_hung_up.store(read.is_err() || buffer.filled().len() == before, Relaxed);
        }
        first_line.mend(buffer, before);
        // The task that is polling looks at the flag next, so it needs no waking.
        if buffer.filled().len() == before { Poll::Pending } else { Poll::Ready(Ok(())) }
    }
}

impl AsyncWrite for ClientStream {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let poll = Pin::new(&mut self.inner).poll_write(cx, bytes);
        self.guard(cx, poll)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        if let [head, body] = slices
            && let length @ ..=MAX_JOINED = head.len() + body.len()
        {
            let mut joined = [0; MAX_JOINED];
            joined[..head.len()].copy_from_slice(head);
            joined[head.len()..length].copy_from_slice(body);
            return self.poll_write(cx, &joined[..length]);
        }
        let poll = Pin::new(&mut self.inner).poll_write_vectored(cx, slices);
        self.guard(cx, poll)
    }

    fn is_write_vectored(&self) -> bool {
        self.inner.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let poll = Pin::new(&mut self.inner).poll_flush(cx);
        self.guard(cx, poll)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let poll = Pin::new(&mut self.inner).poll_shutdown(cx);
        self.guard(cx, poll)
    }
}
