//! Lends a client's stream to hyper for one request, and takes it back after the reply.
//!
//! hyper is given no byte beyond that request. Were the two ever to disagree about
//! where it ends, hyper would wait or refuse, and no other request would be affected.

use std::convert::Infallible;
use std::future::poll_fn;
use std::io::{self, IoSlice};
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use http::Request;
use http_body::{Body, Frame, SizeHint};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tower::BoxError;

use super::framing::Framing;
use super::hang_up::HangUp;
use super::request::Extent;
use crate::proxy::client_stream::{ClientStream, MAX_BUFFER};
use crate::proxy::headers::MAX_HEAD;
use crate::proxy::respond::{self, Response};

/// Returns whether the connection can carry another request. `is_parked` is for `handle` to set.
pub async fn lend<F: Future<Output = Response>>(
    client: &mut ClientStream,
    left: Extent,
    idle_timeout: Duration,
    is_parked: &AtomicBool,
    handle: impl Fn(Request<Incoming>) -> F,
) -> bool {
    let progress = Arc::new(Progress::default());
    let service = service_fn(|request| {
        let progress = progress.clone();
        handle(request).map(|response| {
            Ok::<_, Infallible>(response.map(|body| WatchedBody { body, progress }))
        })
    });
    let connection = http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(idle_timeout)
        .max_header_size(MAX_HEAD)
        .max_buf_size(MAX_BUFFER)
        // Go writes header names this way, and scripts search Consul's replies for them.
        .title_case_headers(true)
        .auto_date_header(false)
        .serve_connection(
            TokioIo::new(Loan {
                client,
                left,
                progress: &progress,
            }),
            service,
        );
    let mut connection = pin!(connection);
    let mut hang_up = HangUp::new();
    // A connection's errors are its client's: a reset, a timeout, or a request
    // that hyper has already refused. None is worth a log line.
    poll_fn(|cx| match connection.as_mut().poll(cx) {
        Poll::Ready(_) => Poll::Ready(false),
        _ if progress.has_request.load(Relaxed) && progress.has_sent_reply.load(Relaxed) => {
            Poll::Ready(true)
        }
        _ if progress.has_hung_up.load(Relaxed) => hang_up
            .poll_grace(cx, is_parked.load(Relaxed))
            .map(|()| false),
        _ => Poll::Pending,
    })
    .await
}

/// How far hyper has come. Only its polling changes this, so a change needs no waking.
#[derive(Default)]
struct Progress {
    has_request: AtomicBool,
    has_reply: AtomicBool,
    has_sent_reply: AtomicBool,
    /// hyper is not told, since it would drop a request that has arrived whole.
    has_hung_up: AtomicBool,
}

/// A reply's body, which hyper drops when it has taken all of it.
struct WatchedBody {
    body: respond::Body,
    progress: Arc<Progress>,
}

impl Body for WatchedBody {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        Pin::new(&mut self.body).poll_frame(cx)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

impl Drop for WatchedBody {
    fn drop(&mut self) {
        self.progress.has_reply.store(true, Relaxed);
    }
}

struct Loan<'a> {
    client: &'a mut ClientStream,
    left: Extent,
    progress: &'a Progress,
}

impl AsyncRead for Loan<'_> {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let Self {
            client,
            left,
            progress,
        } = self.get_mut();
        if progress.has_request.load(Relaxed) {
            progress
                .has_hung_up
                .store(client.poll_hang_up(cx).is_ready(), Relaxed);
            return Poll::Pending;
        }
        let start = buffer.filled().len();
        ready!(Pin::new(&mut **client).poll_read(cx, buffer))?;
        let arrived = &buffer.filled()[start..];
        let of_head = left.head.min(arrived.len());
        left.head -= of_head;
        let length = left
            .body
            .scan(&arrived[of_head..])
            .map(|of_body| of_head + of_body)
            .unwrap_or_else(|| {
                *left = Extent::UNKNOWN;
                arrived.len()
            });
        client.put_back(&arrived[length..]);
        buffer.set_filled(start + length);
        progress
            .has_request
            .store(left.head == 0 && left.body == Framing::OVER, Relaxed);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Loan<'_> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut *self.client).poll_write(cx, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut *self.client).poll_write_vectored(cx, slices)
    }

    fn is_write_vectored(&self) -> bool {
        self.client.is_write_vectored()
    }

    /// hyper flushes the stream only when its own buffer is empty.
    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(Pin::new(&mut *self.client).poll_flush(cx))?;
        self.progress
            .has_sent_reply
            .store(self.progress.has_reply.load(Relaxed), Relaxed);
        Poll::Ready(Ok(()))
    }

    /// This ends hyper's part at once. The stream is closed by its owner.
    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}
