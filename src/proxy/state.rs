//! What all connections share.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use ipnet::IpNet;
use rustls::ServerConfig;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::allowed::AllowedTargets;
use super::room::ConnectionCounts;
use crate::consul::CallCounts;
use crate::engine::Engine;
use crate::live::Live;
use crate::semaphore::FairSemaphore;
use crate::telemetry::{Journal, Metrics, Problems};
use crate::upstream::{CallerPools, Pool, Pools};

/// Registers and deregisters in progress, with the repairs that go on after their reply.
const MAX_WRITES: usize = 4096;
/// For their bodies, but for small ones.
const MAX_WRITE_BYTES: usize = 64 * 1024 * 1024;
/// Replies of `status` and `history` that are being made or sent.
const MAX_REPORTS: usize = 8;
/// At shutdown, a client that is about to send gets its answer, marked as the
/// last, rather than a connection closed under its request.
pub(super) const LAST_REQUEST_GRACE: Duration = Duration::from_millis(500);

/// What a reload can change.
pub struct Options {
    /// If this is empty, the agent's own list applies.
    pub allow_write_from: Vec<IpNet>,
    /// The shim shows agents a client certificate, and is not to lend it to other hosts.
    pub guards_certificate: bool,
    pub forward_proxy: bool,
    /// If not, hyper serves every request.
    pub relay: bool,
    pub allowed_targets: Arc<AllowedTargets>,
    /// `None` if all callers share the upstream's pool.
    pub caller_pools: Option<Arc<CallerPools>>,
    pub header_timeout: Duration,
    pub idle_timeout: Duration,
    pub stall_timeout: Duration,
    pub write_timeout: Duration,
    pub max_connections: usize,
}

/// What the proxy tells about itself.
pub struct Telemetry {
    pub journal: Arc<Journal>,
    pub metrics: Arc<Metrics>,
    pub own_calls: Arc<CallCounts>,
    pub problems: Arc<Problems>,
}

pub struct Proxy {
    pub options: Live<Arc<Options>>,
    /// `None` for plain HTTP.
    pub(super) tls: Live<Option<Arc<ServerConfig>>>,
    pub pools: Arc<Pools>,
    pub engine: Arc<Engine>,
    pub(super) journal: Arc<Journal>,
    pub metrics: Arc<Metrics>,
    pub own_calls: Arc<CallCounts>,
    pub problems: Arc<Problems>,
    /// Connections and repairs, which shutdown waits for.
    pub tasks: TaskTracker,
    pub(super) stop: CancellationToken,
    /// The same fact as `stop`, without a lock, for every response to read.
    pub(super) is_stopping: AtomicBool,
    pub(super) connections: ConnectionCounts,
    pub(super) writes: FairSemaphore,
    pub(super) write_bytes: FairSemaphore,
    pub(super) reports: FairSemaphore,
    /// Reports are made one at a time, so that they take at most one core.
    pub(super) report_thread: FairSemaphore,
}

impl Proxy {
    pub fn new(
        options: Options,
        tls: Live<Option<Arc<ServerConfig>>>,
        pools: Arc<Pools>,
        engine: Arc<Engine>,
        Telemetry {
            journal,
            metrics,
            own_calls,
            problems,
        }: Telemetry,
    ) -> Arc<Self> {
        Arc::new(Self {
            options: Live::new(Arc::new(options)),
            tls,
            pools,
            engine,
            journal,
            metrics,
            own_calls,
            problems,
            tasks: TaskTracker::new(),
            stop: CancellationToken::new(),
            is_stopping: AtomicBool::new(false),
            connections: ConnectionCounts::default(),
            writes: FairSemaphore::shared(MAX_WRITES, MAX_WRITES / 2),
            write_bytes: FairSemaphore::shared(MAX_WRITE_BYTES, MAX_WRITE_BYTES / 4),
            reports: FairSemaphore::shared(MAX_REPORTS, MAX_REPORTS / 2),
            report_thread: FairSemaphore::new(1),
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
