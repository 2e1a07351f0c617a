//! What a caller's register or deregister says. Bodies are only read, and are
//! forwarded as they came.

mod check;
mod keep;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use serde_json::Value;

use super::gojson::{Object, Unreadable, strings_in, text_of};
use super::{Token, escape, wire};
use crate::body::{Body, CheckBody, Place};
use crate::model::{Id, Instance, Kind, NodeName, Scope};

/// Far more than a service, its sidecar, their checks and their upstreams have.
const MAX_POSSIBLE_IDS: usize = 256;

/// The calls that the shim takes part in, by path. All are PUTs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Route {
    RegisterService,
    RegisterCheck,
    RegisterInCatalog,
    Deregister(Kind, Id),
    DeregisterInCatalog,
}

impl Route {
    /// Consul routes on the decoded path, and the ID is all the rest of it.
    pub fn of(raw_path: &str) -> Option<Self> {
        let path = escape::decode(raw_path.as_bytes())?;
        let path = str::from_utf8(&path).ok()?.strip_prefix("/v1/")?;
        let deregister = |prefix: &str, kind: Kind| {
            Some(Self::Deregister(kind, Id::new(path.strip_prefix(prefix)?)?))
        };
        match path {
            "agent/service/register" => Some(Self::RegisterService),
            "agent/check/register" => Some(Self::RegisterCheck),
            "catalog/register" => Some(Self::RegisterInCatalog),
            "catalog/deregister" => Some(Self::DeregisterInCatalog),
            _ => deregister("agent/service/deregister/", Kind::Service)
                .or_else(|| deregister("agent/check/deregister/", Kind::Check)),
        }
    }

    /// What it registers, if it is a register at an agent.
    pub fn registers_at_agent(&self) -> Option<Kind> {
        match self {
            Self::RegisterService => Some(Kind::Service),
            Self::RegisterCheck => Some(Kind::Check),
            _ => None,
        }
    }
}

#[derive(Debug, Default)]
pub struct Registration {
    /// What the body states, which beats what the request's head does.
    pub scope: Scope,
    /// Set for a catalog register.
    pub node: Option<NodeName>,
    /// A nested sidecar comes after its parent.
    pub services: Vec<NewService>,
    pub checks: Vec<NewCheck>,
}

#[derive(Debug)]
pub struct NewService {
    pub instance: Instance,
    pub tags: Vec<String>,
    /// A nested sidecar's own token.
    pub token: Option<Token>,
    /// The checks that come with it, in a register at an agent.
    pub checks: Vec<CheckBody>,
    pub place: Place,
    /// Without those checks.
    pub body: Body,
}

#[derive(Debug)]
pub struct NewCheck {
    /// `None` for a check of the node.
    pub service_id: Option<Id>,
    pub body: CheckBody,
}

#[derive(Debug, PartialEq, Eq)]
pub struct CatalogDeregistration {
    pub scope: Scope,
    pub node: NodeName,
    /// `None` removes the whole node.
    pub subject: Option<(Kind, Id)>,
}

/// By check ID, for those that have one.
pub fn settle_times(checks: &[CheckBody]) -> BTreeMap<String, Duration> {
    let with_id = |check: &CheckBody| Some((check.id.as_str().to_owned(), check.settle_time?));
    checks.iter().filter_map(with_id).collect()
}

impl Registration {
    pub fn read(route: &Route, body: &[u8]) -> Option<Self> {
        let text = text_of(body);
        let body = Object::parse(&text).ok()?;
        match route {
            Route::RegisterService => agent_service(&body).ok(),
            Route::RegisterCheck => agent_check(&body).ok(),
            Route::RegisterInCatalog => catalog_entry(&body).ok(),
            Route::Deregister(..) | Route::DeregisterInCatalog => None,
        }
    }
}

/// Reads an instance as [`super::Client::definitions`] gives it, or else only its service, as if it were being registered there.
pub fn read_back(place: Place, mut definition: Value) -> Option<NewService> {
    let (route, body) = match place {
        Place::Catalog => (Route::RegisterInCatalog, definition.to_string()),
        _ => {
            let service = definition.get_mut("Service")?.take();
            (
                Route::RegisterService,
                keep::as_agent_register(service).ok()?,
            )
        }
    };
    let Registration {
        services, checks, ..
    } = Registration::read(&route, body.as_bytes())?;
    let mut service = services.into_iter().next()?;
    service.body.checks = checks.into_iter().map(|check| check.body).collect();
    Some(service)
}

/// The check that a heartbeat to this path is for.
pub fn heartbeat_for(raw_path: &str) -> Option<Id> {
    let (verb, id) = raw_path.strip_prefix("/v1/agent/check/")?.split_once('/')?;
    let id = escape::decode(id.as_bytes())
        .filter(|_| matches!(verb, "pass" | "warn" | "fail" | "update"))?;
    Id::new(str::from_utf8(&id).ok()?)
}

/// The IDs that a register may be about, when [`Registration::read`] cannot say for sure:
/// every string that follows a key which could name one, each with its nested sidecar.
pub fn possible_ids(body: &[u8]) -> Vec<Id> {
    let text = text_of(body);
    let names_one = |key: &str| ["id", "name"].iter().any(|it| key.eq_ignore_ascii_case(it));
    let strings = strings_in(&text);
    let values = strings
        .windows(2)
        .filter(|pair| names_one(&pair[0]))
        .filter_map(|pair| Id::new(&pair[1]));
    values
        .take(MAX_POSSIBLE_IDS)
        .flat_map(|id| [id.nested_sidecar(), id])
        .collect()
}

impl CatalogDeregistration {
    pub fn read(body: &[u8]) -> Option<Self> {
        let text = text_of(body);
        let body = Object::parse(&text).ok()?;
        let id = |field: &str| Some(Id::new(&body.value::<String>(field).ok()?));
        let service = id("ServiceID")?;
        let check = id("CheckID")?;
        Some(Self {
            scope: catalog_scope(&body).ok()?,
            node: catalog_node(&body).ok()?,
            subject: service
                .map(|id| (Kind::Service, id))
                .or(check.map(|id| (Kind::Check, id))),
        })
    }
}

fn agent_service(body: &Object) -> Result<Registration, Unreadable> {
    let parent = instance(body, "Name")?;
    let connect = body.object("Connect")?.unwrap_or_default();
    let sidecar = connect.object(connect.spelling("SidecarService", "sidecar_service")?)?;
    let parent = NewService {
        checks: service_checks(body, &parent.id)?,
        instance: parent,
        tags: tags(body),
        token: None,
        place: Place::Agent,
        body: keep::agent_service(body, &connect),
    };
    let sidecar = sidecar.map(|it| nested_sidecar(&it, &parent)).transpose()?;
    Ok(Registration {
        scope: scope(body)?,
        services: [parent].into_iter().chain(sidecar).collect(),
        ..Registration::default()
    })
}

/// Fills in what the agent does, but for the port, which it picks by itself.
fn nested_sidecar(
    body: &Object,
    NewService {
        instance: parent,
        tags: parents_tags,
        ..
    }: &NewService,
) -> Result<NewService, Unreadable> {
    let or = |stated: String, default: &str| {
        if stated.is_empty() {
            default.to_owned()
        } else {
            stated
        }
    };
    let (destination_id, destination_name) = destination(body)?;
    let id = parent.id.nested_sidecar();
    Ok(NewService {
        checks: service_checks(body, &id)?,
        place: Place::NestedSidecar,
        body: keep::nested_sidecar(body),
        tags: Some(tags(body))
            .filter(|it| !it.is_empty())
            .unwrap_or_else(|| parents_tags.clone()),
        token: Token::new(body.value::<String>("Token")?.as_bytes()),
        instance: Instance {
            id,
            name: or(
                body.value("Name")?,
                &format!("{}-sidecar-proxy", parent.name),
            ),
            address: or(body.value("Address")?, &parent.address),
            port: body.value("Port")?,
            destination: wire::destination(
                &or(body.value("Kind")?, "connect-proxy"),
                &or(destination_id, parent.id.as_str()),
                or(destination_name, &parent.name),
            ),
        },
    })
}

fn agent_check(body: &Object) -> Result<Registration, Unreadable> {
    let id = Id::new(&body.string_or("ID", "Name")?).ok_or(Unreadable)?;
    let check = NewCheck {
        service_id: Id::new(&body.value::<String>(body.spelling("ServiceID", "service_id")?)?),
        body: keep::agent_check(id, body),
    };
    Ok(Registration {
        scope: scope(body)?,
        checks: vec![check],
        ..Registration::default()
    })
}

fn catalog_entry(body: &Object) -> Result<Registration, Unreadable> {
    let mut entry = Registration {
        scope: catalog_scope(body)?,
        node: Some(catalog_node(body)?),
        ..Registration::default()
    };
    if let Some(service) = body.object("Service")? {
        entry.scope = scope(&service)?.over(entry.scope);
        let instance = instance(&service, "Service")?;
        entry.services.push(NewService {
            instance,
            tags: tags(&service),
            token: None,
            checks: Vec::new(),
            place: Place::Catalog,
            body: keep::catalog_service(body, &service),
        });
    }
    for check in body
        .list("Checks")?
        .into_iter()
        .chain(body.object("Check")?)
    {
        let id = Id::new(&check.string_or("CheckID", "Name")?).ok_or(Unreadable)?;
        entry.checks.push(NewCheck {
            service_id: Id::new(&check.value::<String>("ServiceID")?),
            body: keep::catalog_check(id, &check),
        });
    }
    Ok(entry)
}

fn instance(body: &Object, name_field: &str) -> Result<Instance, Unreadable> {
    let (destination_id, destination_name) = destination(body)?;
    let named_port = |it: &Object| {
        Ok(wire::NamedPort {
            port: it.value("Port")?,
            default: it.value("Default")?,
        })
    };
    let ports: Vec<_> = body
        .list("Ports")?
        .iter()
        .map(named_port)
        .collect::<Result<_, Unreadable>>()?;
    Ok(Instance {
        id: Id::new(&body.string_or("ID", name_field)?).ok_or(Unreadable)?,
        name: body.value(name_field)?,
        address: body.value("Address")?,
        port: wire::main_port(body.value("Port")?, &ports),
        destination: wire::destination(
            &body.value::<String>("Kind")?,
            &destination_id,
            destination_name,
        ),
    })
}

/// They are only ever shown, so tags that cannot be read do not make the body unreadable.
fn tags(service: &Object) -> Vec<String> {
    service.value("Tags").unwrap_or_default()
}

fn destination(service: &Object) -> Result<(String, String), Unreadable> {
    let proxy = service.object("Proxy")?.unwrap_or_default();
    Ok((
        proxy.value(proxy.spelling("DestinationServiceID", "destination_service_id")?)?,
        proxy.value(proxy.spelling("DestinationServiceName", "destination_service_name")?)?,
    ))
}

/// Names a service's checks as the agent does.
fn service_checks(service: &Object, id: &Id) -> Result<Vec<CheckBody>, Unreadable> {
    let mut checks = service.list("Checks")?;
    let single = service.inline("Check")?;
    if single.stated_fields().next().is_some() {
        checks.insert(0, single);
    }
    let read = |(number, check): (usize, &Object)| {
        let name = match check.value::<String>("CheckID")? {
            stated if !stated.is_empty() => stated,
            _ if checks.len() == 1 => format!("service:{}", id.as_str()),
            _ => format!("service:{}:{number}", id.as_str()),
        };
        Ok(keep::agent_check(Id::new(&name).ok_or(Unreadable)?, check))
    };
    (1..).zip(&checks).map(read).collect()
}

fn stated(body: &Object, field: &str) -> Result<Option<Arc<str>>, Unreadable> {
    let text: String = body.value(field)?;
    Ok((!text.is_empty()).then(|| text.into()))
}

fn scope(body: &Object) -> Result<Scope, Unreadable> {
    Ok(Scope {
        datacenter: None,
        partition: stated(body, "Partition")?,
        namespace: stated(body, "Namespace")?,
    })
}

fn catalog_scope(body: &Object) -> Result<Scope, Unreadable> {
    Ok(Scope {
        datacenter: stated(body, "Datacenter")?,
        ..scope(body)?
    })
}

/// A peer cluster's node is none of the shim's business.
fn catalog_node(body: &Object) -> Result<NodeName, Unreadable> {
    match (stated(body, "Node")?, stated(body, "PeerName")?) {
        (Some(node), None) => Ok(node.as_ref().into()),
        _ => Err(Unreadable),
    }
}

#[cfg(test)]
mod tests;
