//! Calls under `/v1/agent/`.

use std::collections::BTreeMap;

use http::{Method, StatusCode};
use serde::Deserialize;

use super::client::Call;
use super::{Check, Client, Error, Listing, Reply, Row, escape};
use crate::model::{Id, Instance, Kind, NodeName};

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
        Ok(Identity {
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
        let reply = self.call(Call::new(Method::OPTIONS, "/v1/agent/self")).await?;
        if reply.0.status().is_success() { Ok(()) } else { Err(reply.into()) }
    }

    /// All the agent's services, or the one with this ID and the proxies that name it.
    pub async fn agent_services(&self, family: Option<&Id>) -> Result<Listing<Instance>, Error> {
        Ok(self.agent_rows(family).await?.map(|row| row.instance))
    }

    /// The same, with their tags.
    pub async fn agent_rows(&self, family: Option<&Id>) -> Result<Listing<Row>, Error> {
        self.agent_map("/v1/agent/services", family.map(family_filter)).await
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

    /// One service, at a cost that does not grow with the others. `None` proves nothing.
    pub async fn agent_service(&self, id: &Id) -> Result<Option<Instance>, Error> {
        if is_another_route(id) {
            return Ok(None);
        }
        let (row, _) = self.read::<Row>(Call::get(self.path_to("/v1/agent/service/", id).await?)).await?;
        Ok(Some(row.instance).filter(|it| it.id == *id))
    }

    /// Whether the agent has this service. Lists are filtered silently, so
    /// only the 404 of this call proves absence.
    pub async fn has_service(&self, id: &Id) -> Result<bool, Error> {
        let collides = is_another_route(id);
        let route = if collides { "/v1/agent/health/service/id/" } else { "/v1/agent/service/" };
        let reply = self.call(Call::get(self.path_to(route, id).await?)).await?;
        // The health route answers 429 and 503 for a service that is warning or critical.
        let is_health_report = collides && reply.0.body().trim_ascii().starts_with(b"{");
        match reply.0.status() {
            StatusCode::NOT_FOUND => Ok(false),
            StatusCode::OK => Ok(true),
            _ if is_health_report => Ok(true),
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

    /// What an agent that decodes paths twice would take `id` for: `None` if
    /// that makes no difference here, and `Some(None)` if it would refuse it.
    pub async fn second_reading(&self, id: &Id) -> Result<Option<Option<Id>>, Error> {
        if !id.as_str().contains('%') || !self.decodes_twice().await? {
            return Ok(None);
        }
        let decoded = escape::decode(id.as_str().as_bytes());
        Ok(Some(decoded.and_then(|it| Id::new(str::from_utf8(&it).ok()?))))
    }

    async fn path_to(&self, route: &str, id: &Id) -> Result<String, Error> {
        if id.as_str().chars().any(char::is_control) {
            return Err(Error::Unaddressable);
        }
        let encoded = escape::url(id.as_str());
        Ok(match self.second_reading(id).await? {
            Some(_) => format!("{route}{}", encoded.replace("%25", "%2525")),
            None => format!("{route}{encoded}"),
        })
    }

    /// Some builds from 1.10 to 1.12 do, and the version does not tell which.
    /// The agent's 404 echoes the ID as it read it.
    async fn decodes_twice(&self) -> Result<bool, Error> {
        let reply = self.call(Call::get("/v1/agent/service/consul-shim-probe-%2541")).await?;
        if reply.0.status() != StatusCode::NOT_FOUND {
            return Err(reply.into());
        }
        Ok(String::from_utf8_lossy(reply.0.body()).contains("consul-shim-probe-A"))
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
