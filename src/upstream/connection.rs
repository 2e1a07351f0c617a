//! One HTTP/1.1 connection, driven by whichever task is using it.
//!
//! hyper usually gives each connection a task of its own. Polling it from the
//! caller's task saves the wake-ups between the two, and a caller that hangs
//! up closes its upstream connection by being dropped.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::task::{Context, Poll, Waker};

use http::{Request, Response};
use hyper::body::Incoming;
use hyper::client::conn::{TrySendError, http1};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, ReadBuf};

use super::{RequestBody, Stream};

/// Caps what one streaming response may hold in memory.
pub(super) const MAX_BUFFER: usize = 128 * 1024;

/// It changes its form between requests, so that the relay and hyper share one pool.
pub(super) enum Connection {
    Bare(Box<dyn Stream>),
    Hyper(Box<HyperConnection>),
}

impl Connection {
    pub fn into_bare(self) -> Option<Box<dyn Stream>> {
        match self {
            Self::Bare(stream) => Some(stream),
            Self::Hyper(connection) => {
                let parts = connection.driver?.into_parts();
                let stream = parts.io.into_inner();
                if connection.resets_on_close {
                    stream.reset_on_close(false);
                }
                parts.read_buf.is_empty().then_some(stream)
            }
        }
    }

    /// `None` if it would have to change how it closes, and has ended.
    pub fn fit_for(self, resets_on_close: bool) -> Option<Self> {
        match self {
            Self::Hyper(ref connection) if connection.resets_on_close != resets_on_close => {
                self.into_bare().map(Self::Bare)
            }
            fit => Some(fit),
        }
    }

    /// Follows [`Self::fit_for`].
    pub async fn into_hyper(self, resets_on_close: bool) -> hyper::Result<Box<HyperConnection>> {
        match self {
            Self::Bare(stream) => Box::pin(HyperConnection::over(stream, resets_on_close)).await,
            Self::Hyper(connection) => Ok(connection),
        }
    }

    /// Whether another request can be sent. Also lets go of the last user's waker.
    pub fn is_reusable(&mut self) -> bool {
        match self {
            Self::Bare(stream) => is_open_and_silent(stream),
            Self::Hyper(connection) => {
                connection.drive(&mut Context::from_waker(Waker::noop()));
                connection.driver.is_some() && connection.sender.is_ready()
            }
        }
    }
}

/// This makes no system call unless the socket has had an event.
pub(super) fn is_open_and_silent(stream: &mut Box<dyn Stream>) -> bool {
    Pin::new(stream)
        .poll_read(
            &mut Context::from_waker(Waker::noop()),
            &mut ReadBuf::new(&mut [0]),
        )
        .is_pending()
}

pub(super) struct HyperConnection {
    sender: http1::SendRequest<RequestBody>,
    /// `None` once the connection has ended.
    driver: Option<http1::Connection<TokioIo<Box<dyn Stream>>, RequestBody>>,
    /// Set on the socket before a call is sent, so that it holds even if the process is killed.
    resets_on_close: bool,
}

impl HyperConnection {
    async fn over(stream: Box<dyn Stream>, resets_on_close: bool) -> hyper::Result<Box<Self>> {
        if resets_on_close {
            stream.reset_on_close(true);
        }
        // `send` is cheaper than `writev`, which passes through the kernel's file layer.
        let (sender, driver) = http1::Builder::new()
            .writev(false)
            .max_buf_size(MAX_BUFFER)
            .handshake(TokioIo::new(stream))
            .await?;
        let driver = Some(driver);
        Ok(Box::new(Self {
            sender,
            driver,
            resets_on_close,
        }))
    }

    pub fn exchange(
        &mut self,
        request: Request<RequestBody>,
    ) -> impl Future<Output = Result<Response<Incoming>, TrySendError<Request<RequestBody>>>> {
        let response = self.sender.try_send_request(request);
        async move {
            let mut response = pin!(response);
            poll_fn(|cx| self.poll_with(cx, |cx| response.as_mut().poll(cx))).await
        }
    }

    /// Moves bytes, then polls something that only this connection can make
    /// ready. That needs no waker, which would only wake this task again.
    pub fn poll_with<T>(
        &mut self,
        cx: &mut Context<'_>,
        poll: impl FnOnce(&mut Context<'_>) -> Poll<T>,
    ) -> Poll<T> {
        self.drive(cx);
        let outcome = poll(&mut Context::from_waker(Waker::noop()));
        if outcome.is_pending() && self.driver.is_none() {
            // Only tokio's cooperative budget can hold back the result of an
            // ended connection, and no socket is left to wake us.
            cx.waker().wake_by_ref();
        }
        outcome
    }

    fn drive(&mut self, cx: &mut Context<'_>) {
        // A failure reaches the user through the response or its body.
        if let Some(driver) = &mut self.driver
            && Pin::new(driver).poll(cx).is_ready()
        {
            self.driver = None;
        }
    }
}
