//! Finds a running shim from its own settings, and asks it something.

use std::error::Error;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::time::Duration;

use bytes::Bytes;
use clap::Args;
use http::{HeaderValue, Method, Request, StatusCode};
use jiff::Timestamp;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::connect;
use crate::config::{self, Listen, ServeSettings};
use crate::consul::{CallOptions, Client, Reply, TOKEN_HEADER, Token};
use crate::proxy::FINGERPRINT_HEADER;
use crate::store::departures::Departure;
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
    let is_used = matches!(id, "listen" | "upstream" | "fallback_token_file")
        || id.starts_with("upstream_") && id != "upstream_max_conns";
    arg.hide(is_setting && !is_used)
}

#[derive(Deserialize)]
pub(super) struct HistoryReply {
    pub entries: Vec<Departure>,
    pub left_out: usize,
    pub kept_since: Option<Timestamp>,
    pub your_token: Option<String>,
}

/// The way to a running shim, and the token to ask it with.
pub(super) struct ShimClient {
    client: Client,
    token: Option<HeaderValue>,
}

impl ShimClient {
    pub async fn call<T: DeserializeOwned>(
        &self,
        method: Method,
        endpoint: &str,
        query: &str,
    ) -> Result<T, Box<dyn Error>> {
        let reply = self.send(method, endpoint, query, None).await?;
        if reply.0.status() == StatusCode::FORBIDDEN {
            return Err(format!(
                "{} answered {reply}; check CONSUL_HTTP_TOKEN",
                self.client.address()
            )
            .into());
        }
        self.parse(endpoint, &reply)
    }

    async fn send(
        &self,
        method: Method,
        endpoint: &str,
        query: &str,
        fingerprint_of: Option<&HeaderValue>,
    ) -> Result<Reply, Box<dyn Error>> {
        let mut request = Request::builder()
            .method(method)
            .uri(format!("/_shim/{endpoint}?{query}"));
        for (name, value) in [
            (TOKEN_HEADER, self.token.as_ref()),
            (FINGERPRINT_HEADER, fingerprint_of),
        ] {
            if let Some(value) = value {
                request = request.header(name, value);
            }
        }
        let reply = self.client.relay(request.body(Bytes::new())?).await;
        Ok(reply.map_err(|error| format!("{error}; is the shim running there? See --address"))?)
    }

    fn parse<T: DeserializeOwned>(
        &self,
        endpoint: &str,
        reply: &Reply,
    ) -> Result<T, Box<dyn Error>> {
        let parsed = serde_json::from_slice(reply.0.body());
        Ok(parsed.map_err(|_| {
            format!(
                "{} gave no shim's {endpoint}, but {reply}",
                self.client.address()
            )
        })?)
    }
}

impl RunningShim {
    pub fn settings(&self) -> &ServeSettings {
        &self.settings
    }

    pub fn with_token(&self, token: Option<Token>) -> Result<ShimClient, Box<dyn Error>> {
        let address = self
            .address
            .clone()
            .or_else(|| self.own_address())
            .ok_or("give --address")?;
        let pool = connect::pool(&address, &self.settings.consul)?;
        Ok(ShimClient {
            client: connect::client(pool, &CallOptions::within(TIMEOUT)),
            token: token.and_then(|token| token.as_header()),
        })
    }

    /// Asks with the operator's token, and with the fallback token if that will not do. Also returns the reply as it came.
    pub async fn ask<T: DeserializeOwned>(
        &self,
        endpoint: &str,
        query: &str,
    ) -> Result<(T, String), Box<dyn Error>> {
        // With ACLs off no token is needed, so one that cannot be read matters only after a refusal.
        let operators = config::operator_token();
        let fallback = self.settings.fallback_token();
        let as_operator = self.with_token(operators.as_ref().ok().cloned().flatten())?;
        let mut reply = as_operator.send(Method::GET, endpoint, query, None).await?;
        if let (true, Ok(Some(fallback))) = (is_refusal(&reply), &fallback) {
            let as_shim = self.with_token(Some(fallback.clone()))?;
            reply = as_shim
                .send(Method::GET, endpoint, query, as_operator.token.as_ref())
                .await?;
        }
        if is_refusal(&reply) {
            let unreadable = operators
                .err()
                .or(fallback.err())
                .map(|error| format!(" ({error})"))
                .unwrap_or_default();
            let advice = "set CONSUL_HTTP_TOKEN, or run this as a user who can read the shim's fallback token";
            return Err(format!(
                "{} answered {reply}; {advice}{unreadable}",
                as_operator.client.address()
            )
            .into());
        }
        Ok((
            as_operator.parse(endpoint, &reply)?,
            String::from_utf8_lossy(reply.0.body()).into_owned(),
        ))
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
