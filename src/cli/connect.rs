//! Turns settings into a client for an agent.

use crate::config::{self, Reloader, UpstreamSettings, tls};
use crate::consul::Client;
use crate::upstream::{Address, Connector, Pool, Tls};

/// Consul's default for `limits.http_max_conns_per_client`.
pub const DEFAULT_CONNECTION_LIMIT: usize = 200;

pub fn client(
    address: &Address,
    settings: &UpstreamSettings,
    reloader: &mut Reloader,
) -> Result<Client, config::Error> {
    let mut connector = Connector::default();
    if address.is_tls() {
        let files = settings.clone();
        let config = reloader.follow("upstream-tls", tls::client_files(settings), move || tls::client(&files), Err)?;
        connector.tls = Some(Tls { config, server_name: settings.upstream_server_name.clone() });
    }
    Ok(Client::new(Pool::new(address.clone(), connector, DEFAULT_CONNECTION_LIMIT)))
}
