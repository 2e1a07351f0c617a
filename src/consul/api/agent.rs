//! Calls under `/v1/agent/`.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::{Method, Request, StatusCode};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use serde_json::json;

use crate::consul::client::{Call, parse};
use crate::consul::shared_reads::SharedReads;
use crate::consul::wire::EJECTION_NAME;
use crate::consul::wire::or_default;
use crate::consul::{Check, Client, Error, Listing, Reply, ServiceEntry, escape};
use crate::model::{Id, Instance, Kind};

/// For the TTL or interval of a check that always fails. One that ran would change its output, which costs the servers a write.
pub(super) const NEVER: &str = "87600h";
const NEVER_OPEN: &str = "127.0.0.1:0";
/// An agent is not replaced by another build faster than this.
const DECODING_KNOWN_FOR: Duration = Duration::from_secs(1);

/// What an agent takes an ID in a path for. Some builds decode a path twice.
pub enum PathReading {
    AsSent,
    Other(Id),
    Malformed,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct HealthReport {
    service: ServiceEntry,
    #[serde(default, deserialize_with = "or_default")]
    checks: Vec<Check>,
}

/// Selects the services with these IDs, and every proxy that names one. Brackets would treble the time to parse it.
pub(super) fn family_filter(ids: &[Id]) -> String {
    format!("{} or {}", proxy_filter(ids), escape::any_of("ID", ids))
}

/// The test of `Kind` must come first, or the agent drops the connection.
fn proxy_filter(destinations: &[Id]) -> String {
    format!(
        r#"Kind=="connect-proxy" and {}"#,
        escape::any_of("Proxy.DestinationServiceID", destinations)
    )
}

/// Without its IDs, which go by other names inside a service's register. It is always a TCP check:
/// if one of another type took its place, the agent would go on running the old one under that ID.
pub(super) fn ejection_check(notes: &str, tcp: Option<(&str, Duration)>) -> Value {
    let (address, interval) = match tcp {
        Some((address, interval)) => (address, format!("{}s", interval.as_secs())),
        None => (NEVER_OPEN, NEVER.to_owned()),
    };
    json!({
        "Name": EJECTION_NAME,
        "Status": "critical",
        "Notes": notes,
        "TCP": address,
        "Interval": interval,
    })
}

/// Whether `/v1/agent/service/<id>` would be another endpoint.
fn is_another_route(id: &Id) -> bool {
    let id = id.as_str();
    matches!(id, "register" | "deregister" | "maintenance")
        || id.starts_with("deregister/")
        || id.starts_with("maintenance/")
}

impl Client {
    /// Whether the agent answers at all. It needs no token and no leader.
    pub async fn ping(&self) -> Result<(), Error> {
        // It does not wait behind the shim's other calls.
        let request = Request::options("/v1/agent/self")
            .body(Bytes::new())
            .map_err(|_| Error::Unaddressable)?;
        let reply = self.relay(request).await?;
        if reply.0.status().is_success() || reply.is_blocked() {
            Ok(())
        } else {
            Err(reply.into())
        }
    }

    pub async fn agent_services(&self) -> Result<Listing<ServiceEntry>, Error> {
        self.agent_map("/v1/agent/services", None).await
    }

    pub async fn all_agent_checks(&self) -> Result<Listing<Check>, Error> {
        self.agent_map("/v1/agent/checks", None).await
    }

    /// The services that have this text as their ID or as their name.
    pub async fn agent_services_called(&self, text: &Id) -> Result<Listing<ServiceEntry>, Error> {
        let filter = |ids: &[Id]| {
            format!(
                "{} or {}",
                escape::any_of("ID", ids),
                escape::any_of("Service", ids)
            )
        };
        let entries = self
            .shared_list(
                &self.agent.services,
                ("/v1/agent/services", "called"),
                text,
                filter,
            )
            .await?;
        Ok(
            entries
                .only(|entry| entry.instance.id == *text || entry.instance.name == text.as_str()),
        )
    }

    /// The proxies that name this ID.
    pub async fn agent_proxies(&self, destination: &Id) -> Result<Listing<ServiceEntry>, Error> {
        let entries = self.shared_list(
            &self.agent.services,
            ("/v1/agent/services", "proxies"),
            destination,
            proxy_filter,
        );
        let names_it = |entry: &ServiceEntry| {
            entry
                .instance
                .destination
                .as_ref()
                .is_some_and(|it| it.id == *destination)
        };
        Ok(entries.await?.only(names_it))
    }

    /// The checks of one service.
    pub async fn service_checks(&self, service: &Id) -> Result<Vec<Check>, Error> {
        Ok(self
            .agent_checks("ServiceID", service)
            .await?
            .only(|check| check.service_id == service.as_str())
            .items)
    }

    pub async fn agent_check(&self, id: &Id) -> Result<Option<Instance>, Error> {
        let checks = self.agent_checks("CheckID", id).await?;
        Ok(checks
            .items
            .iter()
            .filter_map(Check::as_instance)
            .find(|it| it.id == *id))
    }

    /// One service, at a cost that does not grow with the others. Returns `None` only if the
    /// agent answered 404, or for an ID that no path can hold, if its list is whole and lacks it.
    pub async fn agent_service(&self, id: &Id) -> Result<Option<ServiceEntry>, Error> {
        match self.service_by_path(id).await {
            Err(Error::Unaddressable) => self.service_in_list(id).await,
            outcome => outcome,
        }
    }

    /// The same with its checks.
    pub async fn agent_service_with_checks(
        &self,
        id: &Id,
    ) -> Result<Option<(ServiceEntry, Vec<Check>)>, Error> {
        match self.health_by_path(id).await {
            Err(Error::Unaddressable) => Ok(self
                .service_in_list(id)
                .await?
                .zip(Some(self.service_checks(id).await?))),
            outcome => outcome,
        }
    }

    /// One service with every field that this version of Consul gives, if the agent has it.
    pub async fn agent_definition(&self, id: &Id) -> Result<Option<Value>, Error> {
        let service = if id.may_be_unaddressable() || is_another_route(id) {
            let filter = escape::any_of("ID", std::slice::from_ref(id));
            let listed = self
                .agent_map::<Value>("/v1/agent/services", Some(filter))
                .await?;
            listed
                .items
                .into_iter()
                .find(|service| service["ID"] == id.as_str())
        } else {
            self.read_service(id).await?
        };
        Ok(service.map(|service| json!({ "Service": service })))
    }

    async fn service_in_list(&self, id: &Id) -> Result<Option<ServiceEntry>, Error> {
        let Listing { items, partial } = self.agent_services_called(id).await?;
        match items.into_iter().find(|it| it.instance.id == *id) {
            None if partial => Err(Error::Unaddressable),
            found => Ok(found),
        }
    }

    async fn service_by_path(&self, id: &Id) -> Result<Option<ServiceEntry>, Error> {
        if is_another_route(id) {
            return Ok(self.health_by_path(id).await?.map(|(entry, _)| entry));
        }
        self.read_service(id).await
    }

    async fn read_service<T: DeserializeOwned + Send + 'static>(
        &self,
        id: &Id,
    ) -> Result<Option<T>, Error> {
        let reply = self
            .call(Call::get(self.path_to("/v1/agent/service/", id).await?))
            .await?;
        match reply.0.status() {
            _ if reply.is_not_found() => Ok(None),
            StatusCode::OK => parse(reply.0.into_body()).await.map(Some),
            _ => Err(reply.into()),
        }
    }

    async fn health_by_path(&self, id: &Id) -> Result<Option<(ServiceEntry, Vec<Check>)>, Error> {
        let reply = self
            .call(Call::get(
                self.path_to("/v1/agent/health/service/id/", id).await?,
            ))
            .await?;
        if reply.is_not_found() {
            return Ok(None);
        }
        if !reply.is_health_report() {
            return Err(reply.into());
        }
        let HealthReport {
            service,
            mut checks,
        } = parse(reply.0.into_body()).await?;
        // The agent adds those of its node.
        checks.retain(|check| !check.service_id.is_empty());
        Ok(Some((service, checks)))
    }

    pub async fn deregister_at_agent(&self, kind: Kind, id: &Id) -> Result<Reply, Error> {
        let path = self.deregister_path(kind, id).await?;
        self.call(Call::new(Method::PUT, path)).await
    }

    /// The service leaves passing results at once, and the agent reaps it within 90 s.
    pub async fn add_failing_check(&self, service: &Id) -> Result<Reply, Error> {
        let check = json!({
            "ID": service.failing_check(),
            "Name": "Deregistered through consul-shim",
            "ServiceID": service,
            "Status": "critical",
            // The agent's clock starts when the TTL expires, and a minute is the least that it takes.
            "TTL": "1s",
            "DeregisterCriticalServiceAfter": "1m",
        });
        self.call(Call::new(Method::PUT, "/v1/agent/check/register").json(&check))
            .await
    }

    /// The service leaves passing results at once. With an address to try at some interval,
    /// the agent lets it back in by itself. Without, the check never passes.
    pub async fn add_ejection_check(
        &self,
        service: &Id,
        notes: &str,
        tcp: Option<(&str, Duration)>,
    ) -> Result<(), Error> {
        let mut check = ejection_check(notes, tcp);
        check["ID"] = json!(service.ejection_check());
        check["ServiceID"] = json!(service);
        let call = Call::new(Method::PUT, "/v1/agent/check/register").json(&check);
        self.accepted(call).await.map(drop)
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
        Ok(decoded
            .and_then(|it| Id::new(str::from_utf8(&it).ok()?))
            .map_or(PathReading::Malformed, PathReading::Other))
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
        let probe = async {
            let reply = self
                .call(Call::get("/v1/agent/service/consul-shim-probe-%2541"))
                .await?;
            if reply.0.status() != StatusCode::NOT_FOUND {
                return Err(reply.into());
            }
            Ok(String::from_utf8_lossy(reply.0.body()).contains("consul-shim-probe-A"))
        };
        self.agent
            .decodes_twice
            .get(|known| known.age() < DECODING_KNOWN_FOR, probe)
            .await
    }

    async fn agent_checks(
        &self,
        field: &'static str,
        id: &Id,
    ) -> Result<Arc<Listing<Check>>, Error> {
        self.shared_list(
            &self.agent.checks,
            ("/v1/agent/checks", field),
            id,
            move |ids| escape::any_of(field, ids),
        )
        .await
    }

    /// `name` tells this filter from others of the same list.
    async fn shared_list<T: DeserializeOwned + Send + Sync + 'static>(
        &self,
        shared: &Arc<SharedReads<Listing<T>>>,
        (path, name): (&'static str, &str),
        id: &Id,
        filter: impl Fn(&[Id]) -> String + Copy + Send + 'static,
    ) -> Result<Arc<Listing<T>>, Error> {
        let read = move |client: Self, ids: Vec<Id>| async move {
            client.agent_map(path, Some(filter(&ids))).await
        };
        self.shared(shared, &format!("{path} {name}"), id, read)
            .await
    }

    async fn agent_map<T>(&self, path: &str, filter: Option<String>) -> Result<Listing<T>, Error>
    where
        T: DeserializeOwned + Send + 'static,
    {
        let call = Call::get(path).with("filter", filter.as_deref());
        let (map, partial) = self.read::<Option<BTreeMap<String, T>>>(call).await?;
        let items = map.unwrap_or_default().into_values().collect();
        Ok(Listing { items, partial })
    }
}
