//! Calls under `/v1/agent/`.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Duration;

use bytes::Bytes;
use http::{Method, Request, StatusCode};
use serde::Deserialize;
use tokio::time::Instant;

use super::client::{Call, parse};
use super::wire::or_default;
use super::{Check, Client, Error, Listing, Reply, Row, escape};
use crate::model::{Id, Instance, Kind, NodeName};

/// An agent is not replaced by another build faster than this.
const DECODING_KNOWN_FOR: Duration = Duration::from_secs(1);

/// Who an agent says it is.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Identity {
    pub node: NodeName,
    /// Changes when the agent's data directory is wiped.
    pub node_id: String,
    pub datacenter: String,
    pub version: String,
    pub enterprise: bool,
    pub acls: bool,
    /// `Some(0)` is no limit; `None` is an agent that does not say.
    pub connection_limit: Option<usize>,
    /// It listens on the very address that was dialled, so no load balancer is in between.
    pub is_dialled_directly: bool,
}

impl Identity {
    /// The major and minor version, which are zero if they are unknown.
    pub fn release(&self) -> (u32, u32) {
        let mut numbers = self.version.split(['.', '-', '+']).map(|it| it.parse().unwrap_or(0));
        (numbers.next().unwrap_or(0), numbers.next().unwrap_or(0))
    }
}

/// What an agent takes an ID in a path for. Some builds decode a path twice.
pub enum PathReading {
    AsSent,
    Other(Id),
    Malformed,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct HealthReport {
    service: Row,
    #[serde(default, deserialize_with = "or_default")]
    checks: Vec<Check>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct AgentSelf {
    config: SelfConfig,
    #[serde(default)]
    debug_config: DebugConfig,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct SelfConfig {
    node_name: NodeName,
    #[serde(rename = "NodeID", default)]
    node_id: String,
    datacenter: String,
    version: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct DebugConfig {
    #[serde(rename = "ACLsEnabled")]
    acls: Option<bool>,
    #[serde(rename = "HTTPMaxConnsPerClient")]
    connection_limit: Option<i64>,
    #[serde(rename = "VersionMetadata")]
    edition: String,
    #[serde(rename = "HTTPAddrs", deserialize_with = "or_default")]
    http_addresses: Vec<String>,
    #[serde(rename = "HTTPSAddrs", deserialize_with = "or_default")]
    https_addresses: Vec<String>,
}

/// Selects the service with this ID and every proxy that names it.
pub(super) fn family_filter(id: &Id) -> String {
    format!("ID=={} or ({})", escape::literal(id.as_str()), proxy_filter(id))
}

/// The test of `Kind` must come first, or the agent drops the connection.
fn proxy_filter(destination: &Id) -> String {
    format!(r#"Kind=="connect-proxy" and Proxy.DestinationServiceID=={}"#, escape::literal(destination.as_str()))
}

/// Whether `/v1/agent/service/<id>` would be another endpoint.
fn is_another_route(id: &Id) -> bool {
    let id = id.as_str();
    matches!(id, "register" | "deregister" | "maintenance")
        || id.starts_with("deregister/")
        || id.starts_with("maintenance/")
}

impl Client {
    /// Needs `agent:read`.
    pub async fn identity(&self) -> Result<Identity, Error> {
        let (AgentSelf { config, debug_config: debug }, _) = self.read(Call::get("/v1/agent/self")).await?;
        let without_scheme = |address: &str| address.split_once("://").map(|(_, rest)| rest.to_owned());
        let dialled = without_scheme(&self.address().to_string());
        let listeners = || debug.http_addresses.iter().chain(&debug.https_addresses);
        // A remote agent behind a local balancer may listen on the same loopback address as that, among others.
        let is_remote = |it: &String| {
            without_scheme(it).and_then(|it| it.parse::<SocketAddr>().ok()).is_some_and(|it| !it.ip().is_loopback())
        };
        let may_be_remote = listeners().any(is_remote) && !is_remote(&self.address().to_string());
        Ok(Identity {
            is_dialled_directly: !may_be_remote && listeners().any(|it| without_scheme(it) == dialled),
            node: config.node_name,
            node_id: config.node_id,
            datacenter: config.datacenter,
            enterprise: config.version.contains("+ent") || debug.edition.starts_with("ent"),
            version: config.version,
            acls: debug.acls.unwrap_or(true),
            connection_limit: debug.connection_limit.map(|it| it.try_into().unwrap_or(0)),
        })
    }

    /// Whether the agent answers at all. It needs no token and no leader.
    pub async fn ping(&self) -> Result<(), Error> {
        // It does not wait behind the shim's other calls.
        let request = Request::options("/v1/agent/self").body(Bytes::new()).map_err(|_| Error::Unaddressable)?;
        let reply = self.relay(request).await?;
        if reply.0.status().is_success() { Ok(()) } else { Err(reply.into()) }
    }

    pub async fn agent_services(&self) -> Result<Listing<Instance>, Error> {
        Ok(self.agent_map::<Row>("/v1/agent/services", None).await?.map(|row| row.instance))
    }

    /// The services that have this text as their ID or as their name.
    pub async fn agent_services_called(&self, text: &Id) -> Result<Listing<Row>, Error> {
        let literal = escape::literal(text.as_str());
        let mut listing: Listing<Row> =
            self.agent_map("/v1/agent/services", Some(format!("ID=={literal} or Service=={literal}"))).await?;
        listing.items.retain(|row| row.instance.id == *text || row.instance.name == text.as_str());
        Ok(listing)
    }

    /// The proxies that name this ID. Each term of a filter costs the agent a test of every service.
    pub async fn agent_proxies(&self, destination: &Id) -> Result<Listing<Instance>, Error> {
        let listing = self.agent_map::<Row>("/v1/agent/services", Some(proxy_filter(destination))).await?;
        Ok(listing.map(|row| row.instance))
    }

    /// The checks of one service.
    pub async fn service_checks(&self, service: &Id) -> Result<Vec<Check>, Error> {
        let filter = format!("ServiceID=={}", escape::literal(service.as_str()));
        let mut checks = self.agent_map::<Check>("/v1/agent/checks", Some(filter)).await?.items;
        checks.retain(|check| check.service_id == service.as_str());
        Ok(checks)
    }

    pub async fn agent_check(&self, id: &Id) -> Result<Option<Instance>, Error> {
        let filter = format!("CheckID=={}", escape::literal(id.as_str()));
        let checks = self.agent_map::<Check>("/v1/agent/checks", Some(filter)).await?.items;
        Ok(checks.iter().filter_map(Check::as_instance).find(|it| it.id == *id))
    }

    /// One service, at a cost that does not grow with the others. Returns `None`
    /// only if the agent answered 404; a list alone may be filtered by ACLs.
    pub async fn agent_service(&self, id: &Id) -> Result<Option<Row>, Error> {
        if is_another_route(id) {
            return Ok(self.agent_service_with_checks(id).await?.map(|(row, _)| row));
        }
        let reply = self.call(Call::get(self.path_to("/v1/agent/service/", id).await?)).await?;
        match reply.0.status() {
            StatusCode::NOT_FOUND => Ok(None),
            StatusCode::OK => parse(reply.0.into_body()).await.map(Some),
            _ => Err(reply.into()),
        }
    }

    /// The same with its checks, in one call.
    pub async fn agent_service_with_checks(&self, id: &Id) -> Result<Option<(Row, Vec<Check>)>, Error> {
        let reply = self.call(Call::get(self.path_to("/v1/agent/health/service/id/", id).await?)).await?;
        match reply.0.status() {
            StatusCode::NOT_FOUND => Ok(None),
            _ if reply.is_health_report() => {
                let HealthReport { service, checks } = parse(reply.0.into_body()).await?;
                Ok(Some((service, checks)))
            }
            _ => Err(reply.into()),
        }
    }

    pub async fn deregister_at_agent(&self, kind: Kind, id: &Id) -> Result<Reply, Error> {
        let path = self.deregister_path(kind, id).await?;
        self.call(Call::new(Method::PUT, path)).await
    }

    pub async fn deregister_path(&self, kind: Kind, id: &Id) -> Result<String, Error> {
        let route = match kind {
            Kind::Service => "/v1/agent/service/deregister/",
            Kind::Check => "/v1/agent/check/deregister/",
        };
        self.path_to(route, id).await
    }

    pub async fn path_reading(&self, id: &Id) -> Result<PathReading, Error> {
        if !id.as_str().contains('%') || !self.decodes_twice().await? {
            return Ok(PathReading::AsSent);
        }
        let decoded = escape::decode(id.as_str().as_bytes());
        Ok(decoded.and_then(|it| Id::new(str::from_utf8(&it).ok()?)).map_or(PathReading::Malformed, PathReading::Other))
    }

    async fn path_to(&self, route: &str, id: &Id) -> Result<String, Error> {
        if id.as_str().chars().any(char::is_control) {
            return Err(Error::Unaddressable);
        }
        let encoded = escape::url(id.as_str());
        Ok(match self.path_reading(id).await? {
            PathReading::AsSent => format!("{route}{encoded}"),
            _ => format!("{route}{}", encoded.replace("%25", "%2525")),
        })
    }

    /// Some builds from 1.10 to 1.12 do, and the version does not tell which.
    /// The agent's 404 echoes the ID as it read it.
    async fn decodes_twice(&self) -> Result<bool, Error> {
        let known = *self.agent.decodes_twice.lock();
        if let Some((it_does, _)) = known.filter(|(_, at)| at.elapsed() < DECODING_KNOWN_FOR) {
            return Ok(it_does);
        }
        let reply = self.call(Call::get("/v1/agent/service/consul-shim-probe-%2541")).await?;
        if reply.0.status() != StatusCode::NOT_FOUND {
            return Err(reply.into());
        }
        let it_does = String::from_utf8_lossy(reply.0.body()).contains("consul-shim-probe-A");
        *self.agent.decodes_twice.lock() = Some((it_does, Instant::now()));
        Ok(it_does)
    }

    async fn agent_map<T>(&self, path: &str, filter: Option<String>) -> Result<Listing<T>, Error>
    where
        T: for<'de> Deserialize<'de> + Send + 'static,
    {
        let call = Call::get(path).with("filter", filter.as_deref());
        let (map, partial) = self.read::<Option<BTreeMap<String, T>>>(call).await?;
        let items = map.unwrap_or_default().into_values().collect();
        Ok(Listing { items, partial })
    }
}
