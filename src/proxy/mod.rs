//! Listeners, routing and streaming pass-through. Nothing here knows the repair rules.

mod admin;
mod client_stream;
mod connection;
mod first_line;
mod headers;
mod listener;
mod pass;
mod respond;
mod route;
pub mod target;
mod upload;
mod write;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use ipnet::IpNet;
use rustls::ServerConfig;
use tokio::sync::{Semaphore, watch};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

pub use listener::Listener;

use crate::reconcile::Replay;
use crate::repair::Repairer;
use crate::telemetry::{Journal, Metrics};
use crate::upstream::Pool;

pub struct Options {
    pub tls: Option<watch::Receiver<Arc<ServerConfig>>>,
    /// Empty allows every address.
    pub allow_write_from: Vec<IpNet>,
    pub forward_proxy: bool,
    /// The targets of `--forward-allow`.
    pub allowed_targets: Vec<Arc<Pool>>,
    pub header_timeout: Duration,
    pub idle_timeout: Duration,
    pub stall_timeout: Duration,
    pub max_connections: usize,
}

pub struct Proxy {
    options: Options,
    repairer: Arc<Repairer>,
    replay: Arc<Replay>,
    journal: Arc<Journal>,
    metrics: Arc<Metrics>,
    /// Connections and repairs, which shutdown waits for.
    tasks: TaskTracker,
    stop: CancellationToken,
    /// The same fact as `stop`, without a lock, for every response to read.
    is_stopping: AtomicBool,
    connections: Arc<Semaphore>,
    uploads: Arc<Semaphore>,
    write_room: Arc<Semaphore>,
}

impl Proxy {
    pub fn new(
        options: Options,
        repairer: Arc<Repairer>,
        replay: Arc<Replay>,
        journal: Arc<Journal>,
        metrics: Arc<Metrics>,
        tasks: TaskTracker,
    ) -> Arc<Self> {
        Arc::new(Self {
            connections: Arc::new(Semaphore::new(options.max_connections)),
            uploads: Arc::new(Semaphore::new(upload::MAX_UPLOADS)),
            write_room: Arc::new(Semaphore::new(write::MAX_BYTES_IN_FLIGHT)),
            stop: CancellationToken::new(),
            is_stopping: AtomicBool::new(false),
            options,
            repairer,
            replay,
            journal,
            metrics,
            tasks,
        })
    }

    pub fn serve(self: &Arc<Self>, listener: Listener) {
        self.tasks.spawn(listener.accept_until_stopped(self.clone()));
    }

    /// Stops accepting, ends parked queries, and closes each connection after its current request.
    pub fn stop(&self) {
        self.is_stopping.store(true, Relaxed);
        self.stop.cancel();
    }

    fn upstream(&self) -> &Arc<Pool> {
        self.repairer.cluster.agent.pool()
    }
}
