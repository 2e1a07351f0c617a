//! Serves one client connection, from its handshake to its close.

use std::convert::Infallible;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Poll;
use std::time::Duration;

use futures_util::FutureExt;
use hyper::server::conn::{http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;

use super::client_stream::ClientStream;
use super::peer::{Ends, Peer};
use super::route;
use super::state::Proxy;
use crate::upstream::Io;

/// The request line and headers. Long filters make long request lines.
const MAX_HEAD: usize = 64 * 1024;
/// Caps what one connection holds of a stream in each direction.
const MAX_BUFFER: usize = 128 * 1024;
/// Go's own default, and so Consul's.
const MAX_STREAMS: u32 = 250;
/// At shutdown, a client that is about to send gets its answer, marked as the
/// last, rather than a connection closed under its request.
const LAST_REQUEST_GRACE: Duration = Duration::from_millis(500);
/// A client that has closed its side may still be reading, and its write must reach Consul either way.
const HANG_UP_GRACE: Duration = Duration::from_secs(5);

pub(super) async fn serve(proxy: Arc<Proxy>, stream: Box<dyn Io>, ends: Option<Ends>, _room: OwnedSemaphorePermit) {
    let [has_asked, is_parked, has_hung_up] = Default::default();
    let mut peer = Peer { proxy, ends, certificate: None, has_asked, is_parked, has_hung_up };
    // Boxed, so that a plain connection does not carry the room for TLS and HTTP/2.
    match peer.proxy.options.tls.as_ref().filter(|_| ends.is_some()) {
        None => serve_http1(Arc::new(peer), stream).await,
        Some(config) => {
            let acceptor = TlsAcceptor::from(config.borrow().clone());
            let secure = async move {
                let handshake = timeout(peer.proxy.options.header_timeout, acceptor.accept(stream));
                let Some(Ok(stream)) = peer.proxy.stop.run_until_cancelled(handshake).await else { return };
                let stream = match stream {
                    Ok(stream) => Box::new(stream),
                    Err(error) => return tracing::debug!(cause = error.to_string(), "a client's TLS handshake failed"),
                };
                let session = stream.get_ref().1;
                peer.certificate = session.peer_certificates().and_then(<[_]>::first).map(|it| blake3::hash(it));
                match session.alpn_protocol() {
                    Some(b"h2") => serve_http2(Arc::new(peer), stream).await,
                    _ => serve_http1(Arc::new(peer), stream).await,
                }
            };
            Box::pin(secure).await;
        }
    }
}

macro_rules! service {
    ($peer:expr) => {{
        let peer = $peer.clone();
        TowerToHyperService::new(tower::service_fn(move |request| {
            route::handle(peer.clone(), request).map(Ok::<_, Infallible>)
        }))
    }};
}

async fn serve_http1(peer: Arc<Peer>, stream: Box<dyn Io>) {
    let connection = http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(peer.proxy.options.idle_timeout)
        .max_header_size(MAX_HEAD)
        .max_buf_size(MAX_BUFFER)
        // Go writes header names this way, and scripts search Consul's replies for them.
        .title_case_headers(true)
        .auto_date_header(false)
        .serve_connection(TokioIo::new(ClientStream::http1(stream, &peer)), service!(peer));
    drive(&peer, pin!(connection), http1::Connection::graceful_shutdown).await;
}

async fn serve_http2(peer: Arc<Peer>, stream: Box<dyn Io>) {
    let connection = http2::Builder::new(TokioExecutor::new())
        .timer(TokioTimer::new())
        .keep_alive_interval(peer.proxy.options.idle_timeout)
        .keep_alive_timeout(peer.proxy.options.header_timeout)
        .max_header_list_size(MAX_HEAD as u32)
        .max_concurrent_streams(MAX_STREAMS)
        .max_send_buf_size(MAX_BUFFER)
        .auto_date_header(false)
        .serve_connection(TokioIo::new(ClientStream::http2(stream, &peer)), service!(peer));
    drive(&peer, pin!(connection), http2::Connection::graceful_shutdown).await;
}

async fn drive<C: Future>(peer: &Peer, mut connection: Pin<&mut C>, close: fn(Pin<&mut C>)) {
    let proxy = &peer.proxy;
    let mut served = timeout(proxy.options.header_timeout, until_stopped(peer, connection.as_mut())).await;
    if served.is_err() && peer.has_asked.load(Relaxed) {
        served = Ok(until_stopped(peer, connection.as_mut()).await);
    }
    let ended = match served {
        Err(_) => return,
        Ok(Some(ended)) => Ok(ended),
        Ok(None) => timeout(LAST_REQUEST_GRACE, until_ended(peer, connection.as_mut())).await,
    };
    if ended == Ok(Ended::Connection) || !peer.has_asked.load(Relaxed) {
        return;
    }
    close(connection.as_mut());
    if until_ended(peer, connection.as_mut()).await == Ended::Client && !peer.is_parked.load(Relaxed) {
        let _or_dropped = timeout(HANG_UP_GRACE, connection).await;
    }
}

#[derive(PartialEq, Eq)]
enum Ended {
    Connection,
    Client,
}

async fn until_stopped<C: Future>(peer: &Peer, connection: Pin<&mut C>) -> Option<Ended> {
    peer.proxy.stop.run_until_cancelled(until_ended(peer, connection)).await
}

/// A connection's errors are its client's: a reset, a timeout, or a request
/// that hyper has already refused. None is worth a log line.
fn until_ended<C: Future>(peer: &Peer, mut connection: Pin<&mut C>) -> impl Future<Output = Ended> {
    poll_fn(move |cx| match connection.as_mut().poll(cx) {
        Poll::Ready(_) => Poll::Ready(Ended::Connection),
        Poll::Pending if peer.has_hung_up.load(Relaxed) => Poll::Ready(Ended::Client),
        Poll::Pending => Poll::Pending,
    })
}
