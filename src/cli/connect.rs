//! Turns settings into the means to call agents.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;

use crate::cluster::Cluster;
use crate::config::{self, Reloader, UpstreamSettings, tls};
use crate::consul::{CallOptions, Client, Identity, Token, over_pool};
use crate::upstream::{Address, Connector, Pool, Pools, Tls};

/// Consul's default for `limits.http_max_conns_per_client`.
pub const DEFAULT_CONNECTION_LIMIT: usize = 200;
/// For each call of `doctor` and `status`.
pub const COMMAND_TIMEOUT: Duration = Duration::from_secs(5);

pub fn pool(
    address: &Address,
    settings: &UpstreamSettings,
    reloader: &mut Reloader,
) -> Result<Arc<Pool>, config::Error> {
    let mut connector = Connector::default();
    if address.is_tls() {
        let files = settings.clone();
        let config = reloader.follow("upstream-tls", tls::client_files(settings), move || tls::client(&files), Err)?;
        connector.tls = Some(Tls { config, server_name: settings.upstream_server_name.clone() });
    }
    Ok(Pool::new(address.clone(), connector, DEFAULT_CONNECTION_LIMIT))
}

pub fn pools(settings: &UpstreamSettings, reloader: &mut Reloader) -> Result<Arc<Pools>, config::Error> {
    Ok(Arc::new(Pools::new(pool(&settings.upstream, settings, reloader)?, settings.agent_port())))
}

pub fn client(pool: Arc<Pool>, options: &CallOptions) -> Client {
    Client::new(pool.address().clone(), over_pool(pool), options)
}

pub fn cluster(
    pools: &Arc<Pools>,
    options: CallOptions,
    fallback_token: watch::Receiver<Option<Token>>,
    last_identity: Option<Identity>,
) -> Arc<Cluster> {
    let (upstream, pools) = (client(pools.upstream.clone(), &options), pools.clone());
    let dial = Box::new(move |address| client(pools.member(address), &options));
    Arc::new(Cluster::new(upstream, dial, fallback_token, last_identity))
}
