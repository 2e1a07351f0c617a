//! The connections to one agent.

mod response;
mod streams;

use std::net::Ipv4Addr;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use http::header::HOST;
use http::{HeaderValue, Request, Response};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::sleep;

use self::response::Hold;
pub use self::response::ResponseBody;
use self::streams::Streams;
use super::connection::Connection;
use super::resend::Resend;
use super::slots::{Class, Holder, Limit, Slots};
use super::{Address, Connector, Error, RequestBody, Stream};
use crate::semaphore::{Semaphores, while_line_moves};

/// How long a request waits for a connection while none comes free.
const SLOT_WAIT: Duration = Duration::from_secs(5);
/// Well under the 120 s after which newer agents close an idle connection,
/// so that a write never races that close.
const IDLE_TIMEOUT: Duration = Duration::from_secs(60);
/// Idle connections count against the agent's limit, so all but a few go sooner.
const SURPLUS_IDLE_TIMEOUT: Duration = Duration::from_secs(5);
const IDLE_KEPT: usize = 8;
/// An old agent counts an abandoned query until it ends, and may so take no new
/// connection for minutes. Repairs then still have these.
const KEPT_FROM_PARKED: usize = 2;

/// A request with this extension uses no pooled connection, so a load balancer may send it to another agent.
#[derive(Clone, Copy)]
pub struct NewConnection;

/// Changes whenever the agent may have restarted, which ends all its connections.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Epoch(pub u64);

pub struct Pool {
    address: Address,
    host: HeaderValue,
    pub(super) connector: Connector,
    streams: Streams,
    state: Mutex<PoolState>,
    /// The pools of one cluster's agents share it.
    limit: Arc<AtomicUsize>,
    /// Only the first of each holder's waiting requests competes for a slot.
    lines: Semaphores<Holder>,
    slot_was_freed: Notify,
}

#[derive(Default)]
struct PoolState {
    slots: Slots,
    /// Oldest first. The newest is reused first, so that the surplus ages out.
    idle: Vec<(Connection, Instant)>,
    epoch: Epoch,
}

impl PoolState {
    fn drop_closed_connections(&mut self) {
        let before = self.idle.len();
        self.idle
            .retain_mut(|(connection, _)| connection.is_reusable());
        self.epoch.0 += u64::from(self.idle.len() < before);
    }
}

/// A slot in the pool, and the connection that fills it.
pub(super) struct PoolSlot {
    pool: Arc<Pool>,
    holder: Holder,
    pub connection: Option<Connection>,
}

impl Pool {
    pub fn new(address: Address, connector: Connector, limit: usize) -> Arc<Self> {
        Self::with_shared_limit(address, connector, Arc::new(limit.into()))
    }

    fn with_shared_limit(
        address: Address,
        connector: Connector,
        limit: Arc<AtomicUsize>,
    ) -> Arc<Self> {
        let host = HeaderValue::try_from(address.host_header());
        let pool = Arc::new(Self {
            host: host.unwrap_or(HeaderValue::from_static("localhost")),
            address,
            state: Mutex::new(PoolState {
                slots: Slots::new(connector.source.is_some()),
                ..PoolState::default()
            }),
            connector,
            streams: Streams::default(),
            limit,
            lines: Semaphores::new(1),
            slot_was_freed: Notify::new(),
        });
        tokio::spawn(close_idle(Arc::downgrade(&pool)));
        pool
    }

    /// A pool for another address, with this one's TLS settings and limit.
    pub(super) fn sibling(&self, address: Address) -> Arc<Self> {
        Self::with_shared_limit(address, self.connector.clone(), self.limit.clone())
    }

    /// A pool for one caller's requests of one class. Blocking queries have no limit, since the agent is
    /// the judge of that. Other requests can wait for a connection, which is better than being refused.
    pub(super) fn leaving_from(&self, source: Ipv4Addr, class: Class) -> Arc<Self> {
        let limit = if class == Class::Parked {
            Arc::new(usize::MAX.into())
        } else {
            self.limit.clone()
        };
        let connector = Connector {
            source: Some(source),
            ..self.connector.clone()
        };
        Self::with_shared_limit(self.address.clone(), connector, limit)
    }

    /// Whether callers share its source address, and so the agent's limit.
    pub fn is_shared(&self) -> bool {
        self.connector.source.is_none()
    }

    pub fn address(&self) -> &Address {
        &self.address
    }

    /// What it sends as `Host`.
    pub fn host(&self) -> &[u8] {
        self.host.as_bytes()
    }

    pub fn limit(&self) -> usize {
        self.limit.load(Relaxed)
    }

    /// Sets how many connections the agent accepts from this address.
    pub fn set_limit(&self, limit: usize) {
        self.limit.store(limit, Relaxed);
    }

    /// Connections in use, and idle.
    pub fn usage(&self) -> (usize, usize) {
        let state = self.state.lock();
        (state.slots.busy, state.idle.len())
    }

    pub fn epoch(&self) -> Epoch {
        self.state.lock().epoch
    }

    /// The same, after a look at the connection that the next request would use.
    pub fn fresh_epoch(&self) -> Epoch {
        let mut state = self.state.lock();
        if state
            .idle
            .last_mut()
            .is_some_and(|(connection, _)| !connection.is_reusable())
        {
            state.drop_closed_connections();
        }
        state.epoch
    }

    /// Sends a request. If a pooled connection turns out to be dead, tries once
    /// more on a new one, provided that the request was never written or is harmless.
    pub async fn send(
        self: &Arc<Self>,
        mut request: Request<RequestBody>,
        holder: Holder,
    ) -> Result<Response<ResponseBody>, Error> {
        // An ingress routes by this, and the caller's own names the shim.
        request.headers_mut().insert(HOST, self.host.clone());
        // The rare paths are boxed, so that they do not swell every request.
        let is_parked = holder.class == Class::Parked;
        if let Some(query) = (is_parked && self.address.is_tls())
            .then(|| Resend::of(&request))
            .flatten()
            && let Some((response, stream)) = Box::pin(self.streams.send(self, &query)).await?
        {
            return Ok(response.map(|body| ResponseBody {
                body,
                hold: Hold::Stream { _stream: stream },
            }));
        }
        let mut lease = self.lease(holder).await?;
        let unwanted = lease
            .connection
            .take_if(|_| request.extensions().get::<NewConnection>().is_some());
        let was_connected = unwanted.is_some_and(|mut it| it.is_reusable());
        // A removal that was given up on could otherwise arrive after a later register.
        let resets_on_close = holder.class == Class::Repair;
        loop {
            let pooled = lease
                .connection
                .take()
                .and_then(|it| it.fit_for(resets_on_close));
            let reused = pooled.is_some();
            let connection = match pooled {
                Some(connection) => connection,
                None => Connection::Bare(Box::pin(self.open(was_connected)).await?),
            };
            let connection = connection.into_hyper(resets_on_close).await;
            let mut connection = connection
                .map_err(|error| Error::during_exchange(&self.address, &error, !reused))?;
            let resend = reused.then(|| Resend::of(&request)).flatten();
            match connection.exchange(request).await {
                Ok(response) => {
                    lease.connection = Some(Connection::Hyper(connection));
                    return Ok(response.map(|body| ResponseBody {
                        body,
                        hold: Hold::Connection(lease),
                    }));
                }
                Err(mut failure) => {
                    self.note_broken_connection();
                    let unsent = failure.take_message().filter(|_| reused);
                    request = unsent.or_else(|| resend?.to_request()).ok_or_else(|| {
                        Error::during_exchange(&self.address, failure.error(), !reused)
                    })?;
                }
            }
        }
    }

    pub(super) fn note_broken_connection(&self) {
        self.state.lock().epoch.0 += 1;
    }

    pub(super) async fn open(&self, was_connected: bool) -> Result<Box<dyn Stream>, Error> {
        {
            // Only a connection that has stayed open shows that this is still the same process.
            let mut state = self.state.lock();
            state.drop_closed_connections();
            state.epoch.0 +=
                u64::from(!was_connected && state.idle.is_empty() && state.slots.busy == 1);
        }
        self.connector
            .connect(&self.address)
            .await
            .inspect_err(|_| self.note_broken_connection())
    }

    pub(super) async fn lease(self: &Arc<Self>, holder: Holder) -> Result<PoolSlot, Error> {
        match self.try_lease(holder) {
            Some(lease) => Ok(lease),
            None => Box::pin(self.wait_for_lease(holder)).await,
        }
    }

    fn try_lease(self: &Arc<Self>, holder: Holder) -> Option<PoolSlot> {
        let mut state = self.state.lock();
        let may_reuse = holder.class != Class::Parked
            || !self.is_shared()
            || state.idle.len() > KEPT_FROM_PARKED;
        state
            .slots
            .take(holder, Limit(self.limit()))
            .then(|| PoolSlot {
                pool: self.clone(),
                holder,
                connection: state
                    .idle
                    .pop_if(|_| may_reuse)
                    .map(|(connection, _)| connection),
            })
    }

    async fn wait_for_lease(self: &Arc<Self>, holder: Holder) -> Result<PoolSlot, Error> {
        let waiting = async {
            let _first_in_line = self.lines.of(holder).acquire_owned().await;
            while self
                .state
                .lock()
                .slots
                .may_free_up(holder, Limit(self.limit()))
            {
                let freed = self.slot_was_freed.notified();
                if let Some(lease) = self.try_lease(holder) {
                    return Some(lease);
                }
                freed.await;
            }
            None
        };
        let freed_so_far = || self.state.lock().slots.freed_for(holder.class);
        let lease = while_line_moves(waiting, SLOT_WAIT, freed_so_far)
            .await
            .flatten();
        lease.ok_or_else(|| Error::Full {
            address: self.address.clone(),
        })
    }
}

impl Drop for PoolSlot {
    fn drop(&mut self) {
        let reusable = self.connection.take_if(|it| it.is_reusable());
        let mut state = self.pool.state.lock();
        state.slots.give_back(self.holder);
        state.idle.extend(reusable.map(|it| (it, Instant::now())));
        drop(state);
        self.pool.slot_was_freed.notify_waiters();
    }
}

async fn close_idle(pool: Weak<Pool>) {
    loop {
        sleep(SURPLUS_IDLE_TIMEOUT).await;
        let Some(pool) = pool.upgrade() else { return };
        pool.streams.close_idle();
        let mut state = pool.state.lock();
        state.drop_closed_connections();
        let mut newer = state.idle.len();
        state.idle.retain(|(_, since)| {
            newer -= 1;
            let limit = if newer < IDLE_KEPT {
                IDLE_TIMEOUT
            } else {
                SURPLUS_IDLE_TIMEOUT
            };
            since.elapsed() < limit
        });
    }
}
