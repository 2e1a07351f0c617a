//! Serves an HTTP/2 connection.

use std::convert::Infallible;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use futures_util::FutureExt;
use hyper::server::conn::http2;
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use tokio::time::timeout;

use super::client_stream::{ClientStream, MAX_BUFFER};
use super::headers::MAX_HEAD;
use super::peer::Peer;
use super::route;
use super::state::LAST_REQUEST_GRACE;
use crate::upstream::Io;

/// Go's own default, and so Consul's.
const MAX_STREAMS: u32 = 250;

/// A connection's errors are its client's, so none is logged.
pub(super) async fn serve(peer: Arc<Peer>, stream: Box<dyn Io>) {
    let options = peer.proxy.options.get();
    let stop = &peer.proxy.stop;
    let has_asked = AtomicBool::new(false);
    let service = service_fn(|request| {
        has_asked.store(true, Relaxed);
        route::handle(peer.clone(), request).map(Ok::<_, Infallible>)
    });
    let connection = http2::Builder::new(TokioExecutor::new())
        .timer(TokioTimer::new())
        .keep_alive_interval(options.idle_timeout)
        .keep_alive_timeout(options.header_timeout)
        .max_header_list_size(MAX_HEAD as u32)
        .max_concurrent_streams(MAX_STREAMS)
        .max_send_buf_size(MAX_BUFFER)
        .auto_date_header(false)
        .serve_connection(
            TokioIo::new(ClientStream::new(stream, options.stall_timeout)),
            service,
        );
    let mut connection = pin!(connection);
    let ended = match timeout(
        options.header_timeout,
        stop.run_until_cancelled(&mut connection),
    )
    .await
    {
        Ok(ended) => ended,
        Err(_) if has_asked.load(Relaxed) => stop.run_until_cancelled(&mut connection).await,
        Err(_) => return,
    };
    if ended.is_none()
        && timeout(LAST_REQUEST_GRACE, &mut connection).await.is_err()
        && has_asked.load(Relaxed)
    {
        connection.as_mut().graceful_shutdown();
        let _ended = connection.await;
    }
}
