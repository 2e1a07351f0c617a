//! The parts of Consul's replies that the shim reads.

use std::collections::BTreeMap;

use serde::{Deserialize, Deserializer};

use crate::model::{
    Destination, EJECTION_CHECK, FAILING_CHECK, Id, Instance, LocalService, NodeName, SERF_HEALTH,
};

/// A list that may not be the whole picture.
#[derive(Clone, Debug)]
pub struct Listing<T> {
    pub items: Vec<T>,
    /// Consul said that ACLs hid part of it.
    pub partial: bool,
}

impl<T> Listing<T> {
    /// One asker's part of a shared read.
    pub(super) fn only(&self, is_wanted: impl Fn(&T) -> bool) -> Self
    where
        T: Clone,
    {
        Self {
            items: self
                .items
                .iter()
                .filter(|it| is_wanted(it))
                .cloned()
                .collect(),
            partial: self.partial,
        }
    }

    pub fn map<U>(self, convert: impl FnMut(T) -> U) -> Listing<U> {
        Listing {
            items: self.items.into_iter().map(convert).collect(),
            partial: self.partial,
        }
    }
}

pub(super) const EJECTION_NAME: &str = "Ejected by consul-shim";
/// How the ID of a service's maintenance check starts.
pub(super) const SERVICE_MAINTENANCE: &str = "_service_maintenance:";
pub const NODE_MAINTENANCE: &str = "_node_maintenance";

/// An instance with what only the reaper and the operator commands need.
#[derive(Clone, Debug, Deserialize)]
#[serde(from = "Service")]
pub struct ServiceEntry {
    pub instance: Instance,
    pub kind: String,
    /// Empty but on Consul Enterprise.
    pub namespace: String,
    pub tags: Vec<String>,
    /// Set for a proxy that says where its destination listens.
    pub local_service: Option<LocalService>,
    /// Both are zero in an agent's list.
    pub create_index: u64,
    pub modify_index: u64,
    pub(super) imported: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Service {
    #[serde(rename = "ID")]
    id: Id,
    service: String,
    #[serde(default)]
    kind: String,
    #[serde(default)]
    namespace: String,
    #[serde(default)]
    address: String,
    #[serde(default)]
    port: i64,
    #[serde(default, deserialize_with = "or_default")]
    ports: Vec<NamedPort>,
    #[serde(default, deserialize_with = "or_default")]
    proxy: Proxy,
    #[serde(default, deserialize_with = "or_default")]
    tags: Vec<String>,
    #[serde(default)]
    create_index: u64,
    #[serde(default)]
    modify_index: u64,
    #[serde(default)]
    peer_name: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Proxy {
    #[serde(rename = "DestinationServiceID")]
    id: String,
    #[serde(rename = "DestinationServiceName")]
    name: String,
    #[serde(rename = "LocalServiceAddress")]
    local_address: String,
    #[serde(rename = "LocalServicePort")]
    local_port: i64,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub(super) struct NamedPort {
    pub port: i64,
    pub default: bool,
}

/// From 1.22 a service may give `Ports` instead, and only some replies then fill `Port` with the default one.
pub(super) fn main_port(port: i64, ports: &[NamedPort]) -> i64 {
    ports
        .iter()
        .find(|it| it.default && port == 0)
        .map_or(port, |it| it.port)
}

/// A plain service has a `Proxy` object too, so the kind decides.
pub(super) fn destination(kind: &str, id: &str, name: String) -> Option<Destination> {
    let id = Id::new(id).filter(|_| kind == "connect-proxy")?;
    Some(Destination { id, name })
}

#[cfg(test)]
impl From<Instance> for ServiceEntry {
    fn from(instance: Instance) -> Self {
        let (kind, namespace, tags, create_index, modify_index, imported) = Default::default();
        Self {
            instance,
            kind,
            namespace,
            tags,
            local_service: None,
            create_index,
            modify_index,
            imported,
        }
    }
}

impl From<Service> for ServiceEntry {
    fn from(wire: Service) -> Self {
        let local_service = LocalService {
            address: wire.proxy.local_address,
            port: wire.proxy.local_port,
        };
        Self {
            local_service: Some(local_service).filter(|local| local.port != 0),
            instance: Instance {
                destination: destination(&wire.kind, &wire.proxy.id, wire.proxy.name),
                id: wire.id,
                name: wire.service,
                address: wire.address,
                port: main_port(wire.port, &wire.ports),
            },
            kind: wire.kind,
            namespace: wire.namespace,
            tags: wire.tags,
            create_index: wire.create_index,
            modify_index: wire.modify_index,
            imported: !wire.peer_name.is_empty(),
        }
    }
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Check {
    pub node: NodeName,
    #[serde(rename = "CheckID")]
    pub id: String,
    #[serde(rename = "ServiceID")]
    pub service_id: String,
    pub service_name: String,
    pub status: String,
    pub output: String,
    pub notes: String,
    #[serde(rename = "Type")]
    pub kind: String,
    pub modify_index: u64,
}

impl ServiceEntry {
    /// Whether the two have the same definition, as far as the shim reads one.
    pub fn is_defined_as(&self, other: &Self) -> bool {
        self.instance == other.instance && self.tags == other.tags
    }
}

impl Check {
    pub fn is_critical(&self) -> bool {
        self.status == "critical"
    }

    pub fn is_ttl(&self) -> bool {
        self.kind == "ttl"
    }

    pub fn is_alias(&self) -> bool {
        self.kind == "alias"
    }

    /// Whether it is an alias check that is critical because what it mirrors is in maintenance.
    pub fn mirrors_maintenance(&self) -> bool {
        self.mirrors("Service Maintenance Mode") || self.mirrors("Node Maintenance Mode")
    }

    /// The same, because what it mirrors is ejected.
    pub fn mirrors_ejection(&self) -> bool {
        self.mirrors(EJECTION_NAME)
    }

    fn mirrors(&self, name: &str) -> bool {
        self.is_alias()
            && self
                .output
                .starts_with(&format!("Aliased check \"{name}\""))
    }

    pub fn is_ejection(&self) -> bool {
        self.id.starts_with(EJECTION_CHECK)
    }

    pub fn is_shims_own(&self) -> bool {
        self.is_ejection() || self.id.starts_with(FAILING_CHECK)
    }

    /// Whether it tests the instance, as opposed to mirroring other checks, or being a flag of an operator's or the shim's.
    pub fn is_active(&self) -> bool {
        !self.is_alias() && !self.is_maintenance() && !self.is_shims_own()
    }

    pub fn is_maintenance(&self) -> bool {
        self.id == NODE_MAINTENANCE || self.id.starts_with(SERVICE_MAINTENANCE)
    }

    /// Whether its status is a result, and not the state that it started in.
    pub fn has_run(&self) -> bool {
        if self.is_ttl() {
            self.output.starts_with("TTL expired")
        } else {
            self.has_current_output()
        }
    }

    /// After its agent's restart a check is critical, and can have the output that it last passed with.
    fn has_current_output(&self) -> bool {
        let head = self.output.split(" Output: ").next().unwrap_or_default();
        let result = head.rsplit_once(": ").map_or("", |(_, result)| result);
        let tells_of_success = match self.kind.as_str() {
            "tcp" | "grpc" => result.eq_ignore_ascii_case("success"),
            "http" => head.starts_with("HTTP ") && result.starts_with('2'),
            _ => false,
        };
        let is_outdated = self.is_critical() && tells_of_success;
        !self.output.is_empty() && !is_outdated
    }

    pub fn assume_it_has_run(&mut self) {
        self.output = if self.is_ttl() && self.is_critical() {
            "TTL expired"
        } else {
            "discarded"
        }
        .to_owned();
    }

    /// Whether it is critical and says why. One that has yet to run says nothing, and nor does its alias.
    pub fn reports_failure(&self) -> bool {
        let mirrors_no_result = self.is_alias() && self.output.ends_with(" failing: ");
        let is_a_flag = self.is_maintenance() || self.is_shims_own();
        let mirrors_a_flag = self.mirrors_maintenance() || self.mirrors_ejection();
        self.is_critical()
            && self.has_current_output()
            && !is_a_flag
            && !mirrors_a_flag
            && !mirrors_no_result
    }

    pub fn as_instance(&self) -> Option<Instance> {
        Some(Instance::named(Id::new(&self.id)?, &self.service_name))
    }
}

/// A catalog node with as many of its entries and checks as were asked for.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Node {
    #[serde(rename = "Node")]
    pub name: NodeName,
    #[serde(rename = "ID")]
    pub id: String,
    pub address: String,
    #[serde(deserialize_with = "or_default")]
    pub meta: BTreeMap<String, String>,
    #[serde(deserialize_with = "or_default")]
    pub services: Vec<ServiceEntry>,
    #[serde(deserialize_with = "or_default")]
    pub checks: Vec<Check>,
    pub(super) modify_index: u64,
    pub(super) peer_name: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NodeState {
    Live,
    Dead,
    Agentless,
}

impl Node {
    pub fn entry(&self, id: &Id) -> Option<&ServiceEntry> {
        self.services.iter().find(|entry| entry.instance.id == *id)
    }

    /// Every agent gives its node this key, which it does before the leader adds `serfHealth`.
    pub fn has_had_an_agent(&self) -> bool {
        self.meta.contains_key("consul-network-segment")
    }

    /// The node with no checks, and only the entries of this ID and its proxies.
    pub(super) fn with_family(&self, id: &Id) -> Self {
        let family = self
            .services
            .iter()
            .filter(|entry| entry.instance.id == *id || entry.instance.family_id() == id);
        let name = self.name.clone();
        let meta = self.meta.clone();
        let peer_name = self.peer_name.clone();
        let id = self.id.clone();
        let services = family.cloned().collect();
        let checks = Vec::new();
        Self {
            name,
            id,
            address: self.address.clone(),
            meta,
            services,
            checks,
            modify_index: self.modify_index,
            peer_name,
        }
    }

    pub fn instances(&self) -> Vec<Instance> {
        self.services
            .iter()
            .map(|entry| entry.instance.clone())
            .collect()
    }
}

impl NodeState {
    /// `member_alive` is `None` for a node that is not in the member list. An
    /// agent that has just joined has entries before it has a `serfHealth` check.
    pub fn of(checks: &[Check], member_alive: Option<bool>) -> Self {
        let serf = checks.iter().find(|check| check.id == SERF_HEALTH);
        match (serf.map(Check::is_critical), member_alive) {
            (Some(true), _) | (_, Some(false)) => Self::Dead,
            (None, None) => Self::Agentless,
            _ => Self::Live,
        }
    }
}

/// Go writes an empty list or map as `null`.
pub(super) fn or_default<'de, D, T>(input: D) -> Result<T, D::Error>
where
    D: Deserializer<'de>,
    T: Deserialize<'de> + Default,
{
    Ok(Option::deserialize(input)?.unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::build::service;

    #[test]
    fn nulls_omissions_and_a_plain_services_proxy_object_are_read() {
        let json = r#"{"Node":"n","Meta":null,"Checks":null,"Services":[
            {"ID":"a","Service":"web","Tags":null,"Proxy":{"DestinationServiceID":"b"}}]}"#;
        let node: Node = serde_json::from_str(json).unwrap();
        assert_eq!(node.instances(), [service("a", "web")]);
    }

    #[test]
    fn either_the_catalog_or_gossip_can_call_a_node_dead() {
        let serf = |status: &str| {
            [Check {
                id: SERF_HEALTH.into(),
                status: status.into(),
                ..Check::default()
            }]
        };
        assert_eq!(NodeState::of(&serf("passing"), None), NodeState::Live);
        assert_eq!(
            NodeState::of(&serf("passing"), Some(false)),
            NodeState::Dead
        );
        assert_eq!(
            NodeState::of(&serf("critical"), Some(true)),
            NodeState::Dead
        );
        assert_eq!(NodeState::of(&[], Some(true)), NodeState::Live);
        assert_eq!(NodeState::of(&[], None), NodeState::Agentless);
    }
}
