//! Turns settings into the means to call agents.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;

use super::output;
use crate::cluster::Cluster;
use crate::config::{self, UpstreamSettings, tls};
use crate::consul::{CallOptions, Client, Identity, Token, over_pool};
use crate::engine::{Engine, EngineOptions};
use crate::host::{Kernel, Prober};
use crate::live::Live;
use crate::store::Store;
use crate::telemetry::{Journal, Metrics};
use crate::upstream::{Address, Connector, Pool, Pools, Tls};

/// Consul's default for `limits.http_max_conns_per_client`.
pub const DEFAULT_CONNECTION_LIMIT: usize = 200;
/// For each call of `doctor`.
pub const COMMAND_TIMEOUT: Duration = Duration::from_secs(5);

/// For each call of a command that changes something. A whole catalog can take a while.
pub const CATALOG_TIMEOUT: Duration = Duration::from_secs(60);
const PROBES_A_SECOND: u32 = 200;

/// The operator's, or else the shim's own. With ACLs off no token is needed, so an unreadable file is no error.
pub fn commands_token(fallback_token_file: Option<&Path>) -> Result<Option<Token>, config::Error> {
    if let Some(token) = config::operator_token()? {
        return Ok(Some(token));
    }
    let fallback = config::fallback_token(fallback_token_file);
    match &fallback {
        Ok(None) => {}
        Ok(Some(_)) => {
            output::complain("using the shim's fallback token, since CONSUL_HTTP_TOKEN is not set")
        }
        Err(error) => output::complain(&format!(
            "warning: going on without the shim's fallback token: {error}"
        )),
    }
    Ok(fallback.ok().flatten())
}

/// It remembers nothing, and has `token` as its fallback token.
pub fn commands_engine(
    settings: &UpstreamSettings,
    token: Option<Token>,
) -> Result<Arc<Engine>, config::Error> {
    let options = CallOptions {
        waits_out_overload: true,
        ..CallOptions::within(CATALOG_TIMEOUT)
    };
    let cluster = cluster(&pools(settings)?, options, watch::channel(token).1, None);
    let journal = Arc::new(Journal::new(Arc::new(Metrics::new())));
    let options = EngineOptions {
        policy: Live::default(),
        prober: Prober::new(Kernel, PROBES_A_SECOND),
        lock_timeout: Live::new(CATALOG_TIMEOUT),
        wall_clock: Arc::new(jiff::Timestamp::now),
    };
    Ok(Engine::new(
        cluster,
        Arc::new(Store::empty()),
        journal,
        options,
    ))
}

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
    let upstream = client(pools.upstream.clone(), &options);
    let pools = pools.clone();
    let dial = Box::new(move |address| client(pools.member(address), &options));
    Arc::new(Cluster::new(upstream, dial, fallback_token, last_identity))
}
