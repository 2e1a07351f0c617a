//! The model's requests and replies. IDs and names are plain ASCII, so JSON is simply formatted.

use std::time::Duration;

use bytes::Bytes;
use http::{Request, Response};
use percent_encoding::percent_decode_str;
use serde_json::Value;

use super::EjectionCheck;
use super::filter::Filter;
use super::{Check, CheckKind, Cluster, Local, Rights, Service};

pub struct Call<'a> {
    pub is_write: bool,
    pub path: String,
    pub token: Option<&'a str>,
    namespace_header: Option<&'a str>,
    query: &'a str,
    body: &'a [u8],
}

impl<'a> Call<'a> {
    pub fn of(request: &'a Request<Bytes>) -> Self {
        Self {
            is_write: request.method() != http::Method::GET,
            path: percent_decode_str(request.uri().path())
                .decode_utf8_lossy()
                .into_owned(),
            token: request
                .headers()
                .get("x-consul-token")
                .map(|it| it.to_str().unwrap()),
            namespace_header: request
                .headers()
                .get("x-consul-namespace")
                .map(|it| it.to_str().unwrap()),
            query: request.uri().query().unwrap_or_default(),
            body: request.body(),
        }
    }

    pub fn parameter(&self, name: &str) -> Option<String> {
        let value = self
            .query
            .split('&')
            .find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='))?;
        Some(percent_decode_str(value).decode_utf8_lossy().into_owned())
    }

    /// A transaction takes it from each operation, and not from the query.
    pub fn namespace(&self) -> Option<String> {
        if self.path == "/v1/txn" {
            return self.json()[0]["Service"]["Service"]["Namespace"]
                .as_str()
                .map(str::to_owned);
        }
        self.parameter("ns")
            .or_else(|| self.parameter("namespace"))
            .or(self.namespace_header.map(str::to_owned))
    }

    pub fn filter(&self) -> Filter {
        Filter::parse(self.parameter("filter").as_deref())
    }

    pub fn json(&self) -> Value {
        serde_json::from_slice(self.body).unwrap()
    }
}

pub fn reply(status: u16, body: impl Into<Bytes>) -> Response<Bytes> {
    Response::builder()
        .status(status)
        .body(body.into())
        .unwrap()
}

pub fn denied() -> Response<Bytes> {
    reply(403, "Permission denied")
}

pub fn joined(items: impl Iterator<Item = String>) -> String {
    items.collect::<Vec<_>>().join(",")
}

pub fn field_of<'s>(service: &'s Service, field: &str) -> Option<&'s str> {
    match field {
        "ID" | "Services.ID" => Some(&service.id),
        "Service" => Some(&service.name),
        "Kind" => service.destination.as_ref().map(|_| "connect-proxy"),
        "Proxy.DestinationServiceID" => service.destination.as_ref().map(|(id, _)| id.as_str()),
        _ => panic!("the model cannot filter services by {field}"),
    }
}

/// The checks of one service that match, each as its ID and its JSON.
pub fn checks_of(
    node: &str,
    local: &Local,
    filter: &Filter,
    has_output: bool,
) -> Vec<(String, String)> {
    let Service {
        id: service, name, ..
    } = &local.service;
    let own = local.check.as_ref().map(|it| {
        let kind = if it.kind == CheckKind::Ttl {
            "ttl"
        } else {
            "tcp"
        };
        (
            format!("service:{service}"),
            kind,
            if it.is_passing { "passing" } else { "critical" },
            if has_output { it.output } else { "" },
        )
    });
    let maintenance = local.is_in_maintenance.then(|| {
        (
            format!("_service_maintenance:{service}"),
            "maintenance",
            "critical",
            "",
        )
    });
    let failing = local
        .failing_check
        .as_ref()
        .map(|it| (it.id.clone(), "ttl", "critical", ""));
    let ejection = local.ejection.as_ref().map(|it| {
        (
            it.id.clone(),
            "tcp",
            if it.is_passing { "passing" } else { "critical" },
            "",
        )
    });
    let describe = |(id, kind, status, output): (String, _, _, _)| {
        filter.matches(|field| [if field == "ServiceID" { service } else { &id }.as_str()]).then(|| {
            let json = format!(
                r#"{{"Node":"{node}","CheckID":"{id}","ServiceID":"{service}","ServiceName":"{name}","Status":"{status}","Output":"{output}","Type":"{kind}"}}"#
            );
            (id.clone(), json)
        })
    };
    maintenance
        .into_iter()
        .chain(own)
        .chain(failing)
        .chain(ejection)
        .filter_map(describe)
        .collect()
}

impl Cluster {
    /// From 1.22 a plain service has `Ports`, and only the catalog fills `Port` too.
    pub(super) fn service_json(&self, service: &Service, is_in_catalog: bool) -> String {
        let Service {
            id,
            name,
            address,
            port,
            destination,
            ..
        } = service;
        let ports = format!(
            r#""Ports":[{{"Name":"admin","Port":1}},{{"Name":"main","Port":{port},"Default":true}}]"#
        );
        let details = match destination {
            None if self.minor >= 22 && is_in_catalog => format!(r#""Port":{port},{ports}"#),
            None if self.minor >= 22 => ports,
            None => format!(r#""Port":{port}"#),
            Some((to, called)) => format!(
                r#""Port":{port},"Kind":"connect-proxy","Proxy":{{"DestinationServiceID":"{to}","DestinationServiceName":"{called}"}}"#
            ),
        };
        let (index, namespace) = (service.modify_index(), self.namespace.unwrap_or_default());
        format!(
            r#"{{"ID":"{id}","Service":"{name}","Address":"{address}","Namespace":"{namespace}","ModifyIndex":{index},{details}}}"#
        )
    }

    /// From 1.20.2 the header is about all that ACLs hide, and not only what matches the filter.
    pub(super) fn counts_as_hidden(
        &self,
        service: &Service,
        filter: &Filter,
        rights: &Rights,
    ) -> bool {
        !rights.reads(&service.name)
            && (self.minor > 20 || filter.matches(|field| field_of(service, field)))
    }

    /// From 1.11, a caller with a token is told that ACLs have hidden something.
    pub(super) fn list(&self, call: &Call, body: String, has_hidden: bool) -> Response<Bytes> {
        let mut response = reply(200, body);
        if has_hidden && self.minor >= 11 && call.token.is_some() {
            response
                .headers_mut()
                .insert("x-consul-results-filtered-by-acls", "true".parse().unwrap());
        }
        response
    }

    /// Reads one service of a register, with its check.
    pub(super) fn read_service(
        &mut self,
        body: &Value,
        name_field: &str,
        token: Option<&str>,
    ) -> Local {
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        let listed = |start: &str| {
            let mut checks = body["Checks"].as_array().into_iter().flatten();
            checks.find(|check| text(&check["CheckID"]).starts_with(start))
        };
        let own = listed("service:").unwrap_or(&body["Check"]);
        let seconds = |field: &str| {
            Some(Duration::from_secs(
                own[field].as_str()?.strip_suffix('s')?.parse().ok()?,
            ))
        };
        let probe = seconds("Interval").map(|it| (CheckKind::Tcp, it));
        let check =
            probe
                .or(seconds("TTL").map(|it| (CheckKind::Ttl, it)))
                .map(|(kind, period)| Check {
                    kind,
                    period,
                    // The agent raises anything shorter than a minute.
                    reap_after: seconds("DeregisterCriticalServiceAfter")
                        .map(|it| it.max(Duration::from_secs(60))),
                    is_passing: own["Status"] == "passing",
                    output: "",
                    changed_at: self.now,
                    due_at: self.now + period,
                });
        let proxy = &body["Proxy"];
        self.serials += 1;
        let service = Service {
            id: text(&body["ID"]),
            name: text(&body[name_field]),
            address: text(&body["Address"]),
            port: body["Port"]
                .as_u64()
                .or(body["Ports"][1]["Port"].as_u64())
                .unwrap_or(0),
            destination: proxy["DestinationServiceID"].is_string().then(|| {
                (
                    text(&proxy["DestinationServiceID"]),
                    text(&proxy["DestinationServiceName"]),
                )
            }),
            is_nested: false,
            token: token.map(str::to_owned),
            serial: self.serials,
        };
        Local {
            is_in_maintenance: listed("_service_maintenance:").is_some(),
            ejection: listed("consul-shim-ejected:")
                .map(|check| EjectionCheck::read(&text(&check["CheckID"]), check, self.now)),
            ..Local::new(service, check)
        }
    }
}
