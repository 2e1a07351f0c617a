//! Turns settings into the means to call agents.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;

use crate::cluster::Cluster;
use crate::config::{self, UpstreamSettings, tls};
use crate::consul::{CallOptions, Client, Identity, Token, over_pool};
use crate::live::Live;
use crate::upstream::{Address, Connector, Pool, Pools, Tls};

/// Consul's default for `limits.http_max_conns_per_client`.
pub const DEFAULT_CONNECTION_LIMIT: usize = 200;
/// For each call of `doctor`.
pub const COMMAND_TIMEOUT: Duration = Duration::from_secs(5);

/// For a command, which reads its certificates once.
pub fn pool(address: &Address, settings: &UpstreamSettings) -> Result<Arc<Pool>, config::Error> {
    Ok(pool_with(
        address,
        Live::new(tls::client(address, settings)?),
    ))
}

pub fn pools(settings: &UpstreamSettings) -> Result<Arc<Pools>, config::Error> {
    Ok(Arc::new(Pools::new(
        pool(&settings.upstream, settings)?,
        settings.agent_port(),
    )))
}

pub fn pool_with(address: &Address, tls: Live<Option<Tls>>) -> Arc<Pool> {
    Pool::new(
        address.clone(),
        Connector { tls, source: None },
        DEFAULT_CONNECTION_LIMIT,
    )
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
