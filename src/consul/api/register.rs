//! Registers an instance again, from the body that the shim has kept.

use std::time::Duration;

use http::Method;
use serde_json::{Value, json};

use super::agent::{NEVER, ejection_check};
use crate::body::{Body, CheckBody, Fields};
use crate::consul::client::Call;
use crate::consul::wire::SERVICE_MAINTENANCE;
use crate::consul::{Check, Client, Error};
use crate::model::Instance;

/// One service of a register.
pub struct Replay<'a> {
    pub instance: &'a Instance,
    pub tags: &'a [String],
    pub body: &'a Body,
    /// If this is set, the body's other checks are left out.
    pub only_checks: Option<&'a [String]>,
    /// The reason for its maintenance, if it is to be in maintenance.
    pub maintenance: Option<&'a str>,
    /// The notes of its ejection and the address that the agent is to try, if it is to be ejected.
    pub ejection: Option<(&'a str, &'a str)>,
    /// A check keeps the status that it has among these. Any other starts critical.
    pub running_checks: &'a [Check],
}

impl Client {
    /// It is one call, so the instance is never without the checks that keep it out of traffic.
    pub async fn register_at_agent(
        &self,
        service: &Replay<'_>,
        sidecar: Option<&Replay<'_>>,
    ) -> Result<(), Error> {
        let call = Call::new(Method::PUT, "/v1/agent/service/register");
        self.accepted(call.text(agent_register(service, sidecar)))
            .await
            .map(drop)
    }

    /// It leaves the node as it is, unless that has gone too.
    pub async fn register_in_catalog(&self, service: &Replay<'_>) -> Result<(), Error> {
        let call = Call::new(Method::PUT, "/v1/catalog/register");
        let datacenter = self.scope.datacenter.as_deref();
        self.accepted(call.text(catalog_register(service, datacenter)))
            .await
            .map(drop)
    }
}

fn agent_register(service: &Replay<'_>, sidecar: Option<&Replay<'_>>) -> String {
    let mut more = vec![
        ("Tags", json!(service.tags).to_string()),
        ("Checks", agent_checks(service)),
    ];
    let mut connect = Vec::new();
    if service.body.is_connect_native {
        connect.push(("Native", "true".to_owned()));
    }
    if let Some(sidecar) = sidecar {
        let more = [
            ("Port", sidecar.instance.port.to_string()),
            ("Tags", json!(sidecar.tags).to_string()),
            ("Checks", agent_checks(sidecar)),
        ];
        connect.push(("SidecarService", object(&sidecar.body.service, &more)));
    }
    if !connect.is_empty() {
        more.push(("Connect", object(&Fields::default(), &connect)));
    }
    object(&service.body.service, &more)
}

fn agent_checks(service: &Replay<'_>) -> String {
    let id = &service.instance.id;
    let is_wanted = |check: &&CheckBody| {
        service
            .only_checks
            .is_none_or(|ids| ids.iter().any(|id| id == check.id.as_str()))
    };
    let own = service.body.checks.iter().filter(is_wanted).map(|check| {
        let running = service
            .running_checks
            .iter()
            .find(|running| running.id == check.id.as_str());
        let status = running.map_or("critical", |running| &running.status);
        let more = [
            ("CheckID", json!(check.id).to_string()),
            ("Status", json!(status).to_string()),
        ];
        object(&check.fields, &more)
    });
    // To Consul, maintenance is a critical check with this ID.
    let maintenance = service.maintenance.map(|reason| {
        json!({
            "CheckID": format!("{SERVICE_MAINTENANCE}{}", id.as_str()),
            "Name": "Service Maintenance Mode",
            "Notes": reason,
            "Status": "critical",
            "TTL": NEVER,
        })
    });
    let ejection = service.ejection.map(|(notes, address)| {
        let mut check = ejection_check(notes, Some((address, Duration::from_secs(1))));
        check["CheckID"] = json!(id.ejection_check());
        check
    });
    list(own.chain(maintenance.iter().chain(&ejection).map(Value::to_string)))
}

fn catalog_register(service: &Replay<'_>, datacenter: Option<&str>) -> String {
    let Replay {
        instance,
        tags,
        body,
        ..
    } = service;
    let checks = body.checks.iter().map(|check| {
        let ids = [("CheckID", &check.id), ("ServiceID", &instance.id)];
        object(
            &check.fields,
            &ids.map(|(name, id)| (name, json!(id).to_string())),
        )
    });
    let mut more = vec![
        ("SkipNodeUpdate", "true".to_owned()),
        (
            "Service",
            object(&body.service, &[("Tags", json!(tags).to_string())]),
        ),
        ("Checks", list(checks)),
    ];
    // Catalog writes ignore `?dc=`.
    more.extend(datacenter.map(|name| ("Datacenter", json!(name).to_string())));
    object(&body.node, &more)
}

/// `more` has at least one name, each with its value as JSON.
fn object(kept: &Fields, more: &[(&str, String)]) -> String {
    let more: Vec<String> = more
        .iter()
        .map(|(name, json)| format!("\"{name}\":{json}"))
        .collect();
    format!("{{{}{}}}", kept.0, more.join(","))
}

fn list(items: impl Iterator<Item = String>) -> String {
    format!("[{}]", items.collect::<Vec<_>>().join(","))
}
