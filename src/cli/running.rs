//! Finds a running shim from its own settings, and asks it something.

use std::error::Error;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::time::Duration;

use bytes::Bytes;
use clap::Args;
use http::{HeaderValue, Request, StatusCode};
use serde::de::DeserializeOwned;

use super::connect;
use crate::config::{self, Listen, ServeSettings};
use crate::consul::{CallOptions, Reply, TOKEN_HEADER};
use crate::proxy::FINGERPRINT_HEADER;
use crate::upstream::Address;

/// Other searches of the history may be ahead in line.
const TIMEOUT: Duration = Duration::from_secs(20);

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
    let is_used = matches!(id, "listen" | "fallback_token_file")
        || id.starts_with("upstream_") && id != "upstream_max_conns";
    arg.hide(is_setting && !is_used)
}

impl RunningShim {
    /// Asks with the operator's token, and with the fallback token if that will not do. Also returns the reply as it came.
    pub async fn ask<T: DeserializeOwned>(
        &self,
        endpoint: &str,
        query: &str,
    ) -> Result<(T, String), Box<dyn Error>> {
        let address = self
            .address
            .clone()
            .or_else(|| self.own_address())
            .ok_or("give --address")?;
        let shim = connect::pool(&address, &self.settings.consul)?;
        let shim = connect::client(shim, &CallOptions::within(TIMEOUT));
        // With ACLs off no token is needed, so one that cannot be read matters only after a refusal.
        let (operators, fallback) = (config::operator_token(), self.settings.fallback_token());
        let [operators_header, fallback_header] =
            [&operators, &fallback].map(|token| token.as_ref().ok()?.as_ref()?.as_header());
        let ask_with =
            async |headers: &[(&'static str, &Option<HeaderValue>)]| {
                let mut request = Request::get(format!("/_shim/{endpoint}?{query}"));
                for (name, value) in headers
                    .iter()
                    .filter_map(|(name, value)| Some((name, value.as_ref()?)))
                {
                    request = request.header(*name, value);
                }
                let reply = shim.relay(request.body(Bytes::new())?).await;
                Ok::<_, Box<dyn Error>>(reply.map_err(|error| {
                    format!("{error}; is the shim running there? See --address")
                })?)
            };
        let mut reply = ask_with(&[(TOKEN_HEADER, &operators_header)]).await?;
        if is_refusal(&reply) && fallback_header.is_some() {
            reply = ask_with(&[
                (TOKEN_HEADER, &fallback_header),
                (FINGERPRINT_HEADER, &operators_header),
            ])
            .await?;
        }
        if is_refusal(&reply) {
            let unreadable = operators
                .err()
                .or(fallback.err())
                .map(|error| format!(" ({error})"))
                .unwrap_or_default();
            let advice = "set CONSUL_HTTP_TOKEN, or run this as a user who can read the shim's fallback token";
            return Err(format!("{address} answered {reply}; {advice}{unreadable}").into());
        }
        let parsed = serde_json::from_slice(reply.0.body());
        let parsed =
            parsed.map_err(|_| format!("{address} gave no shim's {endpoint}, but {reply}"))?;
        Ok((parsed, String::from_utf8_lossy(reply.0.body()).into_owned()))
    }

    /// The shim answers only loopback and unix-socket callers.
    fn own_address(&self) -> Option<Address> {
        let rank = |listen: &&Listen| {
            (
                matches!(listen, Listen::Tcp(_)),
                listen.is_beyond_loopback(),
            )
        };
        Some(address_of(
            self.settings.listen.iter().min_by_key(rank)?,
            self.settings.tls_cert.is_some(),
        ))
    }
}

fn is_refusal(reply: &Reply) -> bool {
    matches!(
        reply.0.status(),
        StatusCode::FORBIDDEN | StatusCode::SERVICE_UNAVAILABLE
    )
}

/// How this host reaches one of the shim's listeners.
pub(super) fn address_of(listener: &Listen, tls: bool) -> Address {
    match listener {
        Listen::Unix(path) => Address::Unix(path.clone()),
        Listen::Tcp(socket) => {
            let ip = match socket.ip() {
                IpAddr::V4(Ipv4Addr::UNSPECIFIED) => Ipv4Addr::LOCALHOST.into(),
                IpAddr::V6(Ipv6Addr::UNSPECIFIED) => Ipv6Addr::LOCALHOST.into(),
                ip => ip,
            };
            Address::Tcp {
                host: ip.to_string(),
                port: socket.port(),
                tls,
            }
        }
    }
}
