//! The connections to one agent.

use std::pin::pin;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use http::header::HOST;
use http::{HeaderValue, Request, Response};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use super::connection::Connection;
use super::resend::Resend;
use super::slots::{Class, Slots};
use super::{Address, Connector, Error, RequestBody, ResponseBody};

/// How long a request waits for a connection when all are in use.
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

pub struct Pool {
    address: Address,
    host: HeaderValue,
    connector: Connector,
    state: Mutex<State>,
    repair_may_go: Notify,
    other_may_go: Notify,
}

#[derive(Default)]
struct State {
    slots: Slots,
    /// Oldest first. The newest is reused first, so that the surplus ages out.
    idle: Vec<(Box<Connection>, Instant)>,
}

/// A slot in the pool, and the connection that fills it.
pub(super) struct Lease {
    pool: Arc<Pool>,
    class: Class,
    pub connection: Option<Box<Connection>>,
}

impl Pool {
    pub fn new(address: Address, connector: Connector, limit: usize) -> Arc<Self> {
        let host = HeaderValue::try_from(address.authority());
        let pool = Arc::new(Self {
            host: host.unwrap_or(HeaderValue::from_static("localhost")),
            address,
            connector,
            state: Mutex::default(),
            repair_may_go: Notify::new(),
            other_may_go: Notify::new(),
        });
        pool.set_limit(limit);
        tokio::spawn(close_idle(Arc::downgrade(&pool)));
        pool
    }

    /// A pool for another address, with this one's TLS settings and limit.
    pub(super) fn sibling(&self, address: Address) -> Arc<Self> {
        Self::new(address, self.connector.clone(), self.limit())
    }

    pub fn address(&self) -> &Address {
        &self.address
    }

    pub fn limit(&self) -> usize {
        self.state.lock().slots.limit
    }

    /// Sets how many connections the agent accepts from this address.
    pub fn set_limit(&self, limit: usize) {
        self.state.lock().slots.limit = limit;
    }

    /// Connections in use, and idle.
    pub fn usage(&self) -> (usize, usize) {
        let state = self.state.lock();
        (state.slots.busy, state.idle.len())
    }

    /// Sends a request. If a pooled connection turns out to be dead, tries once
    /// more on a new one, provided that the request was never written or is harmless.
    pub async fn send(
        self: &Arc<Self>,
        mut request: Request<RequestBody>,
        class: Class,
    ) -> Result<Response<ResponseBody>, Error> {
        if !request.headers().contains_key(HOST) {
            request.headers_mut().insert(HOST, self.host.clone());
        }
        // The rare paths are boxed, so that they do not swell every request.
        let mut lease = match self.try_lease(class) {
            Some(lease) => lease,
            None => Box::pin(self.wait_for_lease(class)).await?,
        };
        lease.connection.take_if(|_| request.extensions().get::<NewConnection>().is_some());
        loop {
            let reused = lease.connection.is_some();
            let mut connection = match lease.connection.take() {
                Some(connection) => connection,
                None => Box::pin(self.open()).await?,
            };
            let resend = reused.then(|| Resend::of(&request)).flatten();
            match connection.exchange(request).await {
                Ok(response) => {
                    lease.connection = Some(connection);
                    return Ok(response.map(|body| ResponseBody { body, lease }));
                }
                Err(mut failure) => {
                    let unsent = failure.take_message().filter(|_| reused);
                    request = unsent
                        .or_else(|| resend?.into_request())
                        .ok_or_else(|| Error::during_exchange(&self.address, failure.error(), !reused))?;
                }
            }
        }
    }

    async fn open(&self) -> Result<Box<Connection>, Error> {
        let stream = self.connector.connect(&self.address).await?;
        let connection = Connection::over(stream).await;
        connection.map_err(|error| Error::during_exchange(&self.address, &error, true))
    }

    fn try_lease(self: &Arc<Self>, class: Class) -> Option<Lease> {
        let mut state = self.state.lock();
        let may_reuse = class != Class::Parked || state.idle.len() > KEPT_FROM_PARKED;
        state.slots.take(class).then(|| Lease {
            pool: self.clone(),
            class,
            connection: state.idle.pop_if(|_| may_reuse).map(|(connection, _)| connection),
        })
    }

    async fn wait_for_lease(self: &Arc<Self>, class: Class) -> Result<Lease, Error> {
        let may_go = match class {
            Class::Repair => &self.repair_may_go,
            Class::Parked | Class::Ordinary => &self.other_may_go,
        };
        let waiting = async {
            while self.state.lock().slots.may_free_up(class) {
                let mut freed = pin!(may_go.notified());
                freed.as_mut().enable();
                if let Some(lease) = self.try_lease(class) {
                    return Some(lease);
                }
                freed.await;
            }
            // The wake-up that this waiter may have used belongs to the next.
            may_go.notify_one();
            None
        };
        let lease = timeout(SLOT_WAIT, waiting).await.ok().flatten();
        lease.ok_or_else(|| Error::Full {
            address: self.address.clone(),
            allowed: self.state.lock().slots.allowed(class),
        })
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let reusable = self.connection.take_if(|it| it.is_reusable());
        let mut state = self.pool.state.lock();
        state.slots.give_back(self.class);
        state.idle.extend(reusable.map(|it| (it, Instant::now())));
        drop(state);
        self.pool.repair_may_go.notify_one();
        self.pool.other_may_go.notify_one();
    }
}

async fn close_idle(pool: Weak<Pool>) {
    loop {
        sleep(SURPLUS_IDLE_TIMEOUT).await;
        let Some(pool) = pool.upgrade() else { return };
        let idle = &mut pool.state.lock().idle;
        let mut newer = idle.len();
        idle.retain_mut(|(connection, since)| {
            newer -= 1;
            let limit = if newer < IDLE_KEPT { IDLE_TIMEOUT } else { SURPLUS_IDLE_TIMEOUT };
            since.elapsed() < limit && connection.is_reusable()
        });
    }
}
