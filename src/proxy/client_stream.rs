//! A client's stream. It keeps what has been read ahead, and fails if the client stops reading.

use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::stall::Stall;
use crate::upstream::Io;

/// Caps what one connection holds of a stream in each direction.
pub const MAX_BUFFER: usize = 128 * 1024;
const READ_SIZE: usize = 16 * 1024;
/// Copying a small reply for `send` is cheaper than `writev`. hyper's own
/// setting for that would leave each connection a buffer as large as its largest reply.
const MAX_JOINED: usize = 2048;

pub struct ClientStream {
    inner: Box<dyn Io>,
    stall: Stall,
    /// It has memory only while it has bytes.
    pub unread: Vec<u8>,
    has_hung_up: bool,
}

impl ClientStream {
    pub fn new(inner: Box<dyn Io>, stall_timeout: Duration) -> Self {
        Self {
            inner,
            stall: Stall::new(stall_timeout),
            unread: Vec::new(),
            has_hung_up: false,
        }
    }

    /// Adds to `unread`. Gives false if the client has hung up.
    pub fn poll_more(&mut self, cx: &mut Context<'_>) -> Poll<bool> {
        if !self.has_hung_up {
            let mut room = [MaybeUninit::uninit(); READ_SIZE];
            let mut buffer = ReadBuf::uninit(&mut room);
            let read = ready!(Pin::new(&mut self.inner).poll_read(cx, &mut buffer));
            self.unread.extend_from_slice(buffer.filled());
            self.has_hung_up = read.is_err() || buffer.filled().is_empty();
        }
        Poll::Ready(!self.has_hung_up)
    }

    /// Ready when the client has closed its side. It does not look beyond the next request, which bounds `unread`.
    pub fn poll_hang_up(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        if self.unread.is_empty() && !ready!(self.poll_more(cx)) {
            Poll::Ready(())
        } else {
            Poll::Pending
        }
    }

    /// These bytes will be read next.
    pub fn put_back(&mut self, bytes: &[u8]) {
        self.unread.splice(..0, bytes.iter().copied());
    }

    fn guard<T>(&mut self, cx: &mut Context<'_>, poll: Poll<io::Result<T>>) -> Poll<io::Result<T>> {
        self.stall
            .guard(cx, poll, || Err(io::ErrorKind::TimedOut.into()))
    }
}

impl AsyncRead for ClientStream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if self.unread.is_empty() {
            return Pin::new(&mut self.inner).poll_read(cx, buffer);
        }
        let length = self.unread.len().min(buffer.remaining());
        buffer.put_slice(&self.unread[..length]);
        self.unread = self.unread.split_off(length);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for ClientStream {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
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
