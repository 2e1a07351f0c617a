//! Finds a running shim from its own settings, and asks it something.

use std::error::Error;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use bytes::Bytes;
use clap::Args;
use http::{HeaderName, Request};
use serde::de::DeserializeOwned;

use super::connect;
use crate::config::{Listen, Reloader, ServeSettings};
use crate::consul::{CallOptions, TOKEN_HEADER, Token};
use crate::upstream::Address;

#[derive(Args)]
#[command(mut_args(hide_unless_used))]
pub(super) struct RunningShim {
    /// The shim to ask [default: from --listen, preferring a unix socket]
    #[arg(long, value_name = "ADDRESS")]
    address: Option<Address>,
    #[command(flatten)]
    settings: ServeSettings,
}

/// The rest are accepted, so that the shim's own file and variables can be used as they are.
fn hide_unless_used(arg: clap::Arg) -> clap::Arg {
    let id = arg.get_id().as_str();
    let is_setting = arg.get_help_heading().is_some();
    let is_used = id == "listen" || id.starts_with("upstream_") && id != "upstream_max_conns";
    arg.hide(is_setting && !is_used)
}

impl RunningShim {
    /// Also returns the reply as it came.
    pub async fn ask<T: DeserializeOwned>(
        &self,
        endpoint: &str,
        query: &str,
        token: Option<Token>,
    ) -> Result<(T, String), Box<dyn Error>> {
        let address = self.address.clone().or_else(|| self.own_address()).ok_or("give --address")?;
        let shim = connect::pool(&address, &self.settings.consul, &mut Reloader::default())?;
        let shim = connect::client(shim, &CallOptions::within(connect::COMMAND_TIMEOUT));
        let mut request = Request::get(format!("/_shim/{endpoint}?{query}")).body(Bytes::new())?;
        request
            .headers_mut()
            .extend(token.and_then(|it| it.as_header()).map(|it| (HeaderName::from_static(TOKEN_HEADER), it)));
        let reply = shim.relay(request).await;
        let reply = reply.map_err(|error| format!("{error}; is the shim running there? See --address"))?;
        let parsed = serde_json::from_slice(reply.0.body());
        let parsed = parsed.map_err(|_| format!("{address} gave no shim's {endpoint}, but {reply}"))?;
        Ok((parsed, String::from_utf8_lossy(reply.0.body()).into_owned()))
    }

    /// The shim answers only loopback and unix-socket callers.
    fn own_address(&self) -> Option<Address> {
        let rank = |listen: &&Listen| (matches!(listen, Listen::Tcp(_)), listen.is_beyond_loopback());
        Some(match self.settings.listen.iter().min_by_key(rank)? {
            Listen::Unix(path) => Address::Unix(path.clone()),
            Listen::Tcp(socket) => {
                let ip = match socket.ip() {
                    IpAddr::V4(Ipv4Addr::UNSPECIFIED) => Ipv4Addr::LOCALHOST.into(),
                    IpAddr::V6(Ipv6Addr::UNSPECIFIED) => Ipv6Addr::LOCALHOST.into(),
                    ip => ip,
                };
                Address::Tcp { host: ip.to_string(), port: socket.port(), tls: self.settings.tls_cert.is_some() }
            }
        })
    }
}
