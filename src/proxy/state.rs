//! What all connections share.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use ipnet::IpNet;
use rustls::ServerConfig;
use tokio::sync::{Semaphore, watch};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::allowed::AllowedTargets;
use crate::consul::CallCounts;
use crate::engine::Engine;
use crate::telemetry::{Journal, Metrics};
use crate::turns::Turns;
use crate::upstream::{CallerPools, Pool, Pools};

/// Fewer than the 20 connections that blocking queries leave on a default agent.
const MAX_UPLOADS: usize = 8;
/// Registers and deregisters in progress, with the repairs that go on after their reply.
const MAX_WRITES: usize = 4096;
/// For their bodies, but for small ones.
const MAX_WRITE_BYTES: usize = 64 * 1024 * 1024;
/// At shutdown, a client that is about to send gets its answer, marked as the
/// last, rather than a connection closed under its request.
pub(super) const LAST_REQUEST_GRACE: Duration = Duration::from_millis(500);

pub struct Options {
    pub tls: Option<watch::Receiver<Arc<ServerConfig>>>,
    /// Empty allows every address.
    pub allow_write_from: Vec<IpNet>,
    pub forward_proxy: bool,
    /// If not, hyper serves every request.
    pub relay: bool,
    pub allowed_targets: Arc<AllowedTargets>,
    /// `None` if blocking queries share the upstream's pool.
    pub caller_pools: Option<CallerPools>,
    pub header_timeout: Duration,
    pub idle_timeout: Duration,
    pub stall_timeout: Duration,
    pub write_timeout: Duration,
    pub max_connections: usize,
    /// For the metrics.
    pub own_calls: Arc<CallCounts>,
}

pub struct Proxy {
    pub(super) options: Options,
    pub(super) pools: Arc<Pools>,
    pub(super) engine: Arc<Engine>,
    pub(super) journal: Arc<Journal>,
    pub(super) metrics: Arc<Metrics>,
    /// Connections and repairs, which shutdown waits for.
    pub(super) tasks: TaskTracker,
    pub(super) stop: CancellationToken,
    /// The same fact as `stop`, without a lock, for every response to read.
    pub(super) is_stopping: AtomicBool,
    pub(super) connections: Arc<Semaphore>,
    pub(super) uploads: Arc<Semaphore>,
    pub(super) writes: Turns,
    pub(super) write_bytes: Turns,
}

impl Proxy {
    pub fn new(
        options: Options,
        pools: Arc<Pools>,
        engine: Arc<Engine>,
        journal: Arc<Journal>,
        metrics: Arc<Metrics>,
        tasks: TaskTracker,
    ) -> Arc<Self> {
        Arc::new(Self {
            connections: Arc::new(Semaphore::new(options.max_connections)),
            uploads: Arc::new(Semaphore::new(MAX_UPLOADS)),
            writes: Turns::new(MAX_WRITES),
            write_bytes: Turns::new(MAX_WRITE_BYTES),
            stop: CancellationToken::new(),
            is_stopping: AtomicBool::new(false),
            options,
            pools,
            engine,
            journal,
            metrics,
            tasks,
        })
    }

    /// Stops accepting, ends parked queries, and closes each connection after its current request.
    pub fn stop(&self) {
        self.is_stopping.store(true, Relaxed);
        self.stop.cancel();
    }

    pub(super) fn upstream(&self) -> &Arc<Pool> {
        &self.pools.upstream
    }
}
