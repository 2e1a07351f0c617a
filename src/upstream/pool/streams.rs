//! Blocking queries over HTTP/2, so that many share one of the connections that an agent allows.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use http::header::HOST;
use http::uri::{Scheme, Uri};
use http::{Request, Response, Version};
use hyper::body::Incoming;
use hyper::client::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo};
use parking_lot::Mutex;

use super::{Pool, PoolSlot};
use crate::upstream::resend::Resend;
use crate::upstream::{Class, Error, Holder, RequestBody};

/// Consul allows 250. A proxy in front of it may allow only this many, and more would wait unseen.
const MAX_STREAMS: usize = 100;
/// Caps what one reply may hold in memory.
const STREAM_WINDOW: u32 = 128 * 1024;
/// An agent that does not offer HTTP/2 is asked again after this.
const UNOFFERED_FOR: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(super) struct Streams {
    open: Mutex<Vec<Arc<Connection>>>,
    /// Held across a handshake, so that a crowd of watches makes one at a time. It keeps how the last one went.
    opening: tokio::sync::Mutex<Option<(Instant, Option<Error>)>>,
}

struct Connection {
    sender: http2::SendRequest<RequestBody>,
    /// The agent goes on counting a query whose caller has hung up, so such a stream is never given back.
    taken: AtomicUsize,
    has_answered: AtomicBool,
    has_failed: AtomicBool,
    /// The lock is never taken. It only lets threads share this.
    _lease: Mutex<PoolSlot>,
}

/// A place on a connection, which stays open for as long as one is held.
pub(super) struct Stream {
    connection: Arc<Connection>,
    is_answered: bool,
}

impl Streams {
    /// Sends a GET with no body, and once more if its connection turns out to be dead.
    /// `None` if the agent does not offer HTTP/2.
    pub async fn send(
        &self,
        pool: &Arc<Pool>,
        query: &Resend,
    ) -> Result<Option<(Response<Incoming>, Stream)>, Error> {
        let mut may_try_again = true;
        loop {
            let Some(mut stream) = self.take(pool).await? else {
                return Ok(None);
            };
            let Some(request) = query.to_request().and_then(for_http2) else {
                return Ok(None);
            };
            match stream.connection.sender.clone().send_request(request).await {
                Ok(mut response) => {
                    stream.is_answered = true;
                    stream.connection.has_answered.store(true, Relaxed);
                    *response.version_mut() = Version::HTTP_11;
                    return Ok(Some((response, stream)));
                }
                Err(error) => {
                    stream.connection.has_failed.store(true, Relaxed);
                    if !std::mem::take(&mut may_try_again) {
                        let was_new = !stream.connection.has_answered.load(Relaxed);
                        return Err(Error::during_exchange(pool.address(), &error, was_new));
                    }
                }
            }
        }
    }

    /// Closes the connections that carry no query.
    pub fn close_idle(&self) {
        self.open.lock().retain(|it| Arc::strong_count(it) > 1);
    }

    async fn take(&self, pool: &Arc<Pool>) -> Result<Option<Stream>, Error> {
        let asked_at = Instant::now();
        if let Some(stream) = self.take_free() {
            return Ok(Some(stream));
        }
        let mut last = self.opening.lock().await;
        match (self.take_free(), &*last) {
            (Some(stream), _) => return Ok(Some(stream)),
            // Those who have waited for a handshake share its failure.
            (None, Some((at, Some(error)))) if *at >= asked_at => return Err(error.clone()),
            (None, Some((at, None))) if at.elapsed() < UNOFFERED_FOR => return Ok(None),
            (None, _) => {}
        }
        let opened = Box::pin(open(pool)).await;
        *last = (!matches!(opened, Ok(Some(_))))
            .then(|| (Instant::now(), opened.as_ref().err().cloned()));
        let Some(connection) = opened? else {
            return Ok(None);
        };
        self.open.lock().push(connection.clone());
        Ok(Some(Stream {
            connection,
            is_answered: false,
        }))
    }

    fn take_free(&self) -> Option<Stream> {
        let mut open = self.open.lock();
        let is_spent = |it: &Arc<Connection>| {
            Arc::strong_count(it) == 1 && it.taken.load(Relaxed) >= MAX_STREAMS
        };
        open.retain(|it| !it.sender.is_closed() && !it.has_failed.load(Relaxed) && !is_spent(it));
        let connection = open
            .iter()
            .find(|it| it.taken.load(Relaxed) < MAX_STREAMS)?
            .clone();
        connection.taken.fetch_add(1, Relaxed);
        Some(Stream {
            connection,
            is_answered: false,
        })
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        self.connection
            .taken
            .fetch_sub(usize::from(self.is_answered), Relaxed);
    }
}

/// The new connection has one stream taken. `None` if the agent does not offer HTTP/2.
async fn open(pool: &Arc<Pool>) -> Result<Option<Arc<Connection>>, Error> {
    let mut lease = pool.lease(Holder::shim(Class::Parked)).await?;
    lease.connection = None;
    let Some(stream) = pool.connector.connect_for_http2(pool.address()).await? else {
        return Ok(None);
    };
    let mut builder = http2::Builder::new(TokioExecutor::new());
    // With room for every stream's window, a caller that stops reading holds up no other.
    builder
        .initial_stream_window_size(STREAM_WINDOW)
        .initial_connection_window_size(STREAM_WINDOW * MAX_STREAMS as u32);
    let handshake = builder.handshake(TokioIo::new(stream)).await;
    let (sender, driver) =
        handshake.map_err(|error| Error::during_exchange(pool.address(), &error, true))?;
    // It ends when its last sender and stream have gone. A failure reaches each stream's user.
    tokio::spawn(driver);
    let (has_answered, has_failed) = Default::default();
    Ok(Some(Arc::new(Connection {
        sender,
        taken: 1.into(),
        has_answered,
        has_failed,
        _lease: lease.into(),
    })))
}

/// HTTP/2 has the host in the target, and not in a header.
fn for_http2(mut request: Request<RequestBody>) -> Option<Request<RequestBody>> {
    let host = request.headers_mut().remove(HOST)?;
    let target = request.uri().path_and_query()?.clone();
    *request.uri_mut() = Uri::builder()
        .scheme(Scheme::HTTPS)
        .authority(host.as_bytes())
        .path_and_query(target)
        .build()
        .ok()?;
    Some(request)
}
