//! The nouns that every other module shares.

use std::cmp::Ordering;
use std::collections::BTreeSet;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::net::SocketAddr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// A service or check ID. It is never empty, because a catalog deregister
/// with an empty ID removes the whole node.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Id(Arc<str>);

impl Id {
    pub fn new(text: &str) -> Option<Self> {
        (!text.is_empty()).then(|| Self(text.into()))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn serf_health() -> Self {
        Self(SERF_HEALTH.into())
    }

    /// The ID that Consul gives this service's nested sidecar.
    pub fn nested_sidecar(&self) -> Self {
        Self(format!("{}{SIDECAR_SUFFIX}", self.0).into())
    }

    /// The ID whose nested sidecar would have this one.
    pub fn parent_of_sidecar(&self) -> Option<Self> {
        Self::new(self.0.strip_suffix(SIDECAR_SUFFIX)?)
    }

    /// Consul redirects a path with `//` or a dot segment, and refuses one with a character that Go cannot print.
    /// It is the judge of both, and this only rules out the IDs that can have neither.
    pub fn may_be_unaddressable(&self) -> bool {
        // An old Go does not know the letters that have since been added, nearly all beyond this one.
        let is_letter = |it: char| it.is_alphanumeric() && it <= '\u{ffff}';
        let mut segments = self.0.strip_suffix('/').unwrap_or(&self.0).split('/');
        segments.any(|it| matches!(it, "" | "." | ".."))
            || !self
                .0
                .chars()
                .all(|it| is_letter(it) || it.is_ascii_graphic() || it == ' ')
    }

    /// The ID of the check with which the shim has the agent reap this service.
    pub fn failing_check(&self) -> Self {
        Self(format!("{FAILING_CHECK}{}", self.hashed()).into())
    }

    /// The ID of the check with which the shim ejects this service. A path must be able to hold it.
    pub fn ejection_check(&self) -> Self {
        Self(match self.may_be_unaddressable() {
            true => format!("{EJECTION_CHECK}{}", self.hashed()).into(),
            false => format!("{EJECTION_CHECK}{}", self.0).into(),
        })
    }

    fn hashed(&self) -> String {
        format!("{:.32}", blake3::hash(self.0.as_bytes()).to_hex())
    }

    /// The ID as the catalog sees it, which ignores letter case.
    pub fn folded(&self) -> Self {
        Self(fold(&self.0).collect::<String>().into())
    }
}

impl TryFrom<String> for Id {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        Self::new(&text).ok_or("an ID cannot be empty")
    }
}

/// A node name. Like the catalog, it compares without regard to letter case.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct NodeName(Arc<str>);

impl NodeName {
    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn folded(&self) -> Self {
        Self(fold(&self.0).collect::<String>().into())
    }
}

impl From<&str> for NodeName {
    fn from(name: &str) -> Self {
        Self(name.into())
    }
}

impl fmt::Display for NodeName {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(out)
    }
}

impl Ord for NodeName {
    fn cmp(&self, other: &Self) -> Ordering {
        if self.0 == other.0 {
            return Ordering::Equal;
        }
        fold(&self.0).cmp(fold(&other.0))
    }
}

impl PartialOrd for NodeName {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for NodeName {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for NodeName {}

impl Hash for NodeName {
    fn hash<H: Hasher>(&self, state: &mut H) {
        fold(&self.0).for_each(|letter| letter.hash(state));
    }
}

/// Lower-cases as Go does: one letter for each letter.
fn fold(text: &str) -> impl Iterator<Item = char> {
    text.chars()
        .filter_map(|letter| letter.to_lowercase().next())
}

/// The node that an instance is on. The upstream's is a key of its own, because
/// its name may be unknown at first, and may change.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(untagged)]
pub enum NodeKey {
    ThisAgent,
    Node(NodeName),
}

/// Where a call applies. In a key, `None` is the upstream's own datacenter and partition, and the default namespace.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Scope {
    pub datacenter: Option<Arc<str>>,
    pub partition: Option<Arc<str>>,
    pub namespace: Option<Arc<str>>,
}

impl Scope {
    /// This scope, with what it leaves open taken from `other`.
    pub fn over(self, other: Self) -> Self {
        Self {
            datacenter: self.datacenter.or(other.datacenter),
            partition: self.partition.or(other.partition),
            namespace: self.namespace.or(other.namespace),
        }
    }

    /// Spells the default namespace, and the upstream's partition, one way.
    pub fn simplified(self, own_partition: Option<&str>) -> Self {
        Self {
            partition: self
                .partition
                .filter(|it| **it != *own_partition.unwrap_or(DEFAULT)),
            namespace: self.namespace.filter(|it| **it != *DEFAULT),
            ..self
        }
    }

    /// Whether its nodes are those of the upstream's member list. A node spans namespaces.
    pub fn is_local(&self) -> bool {
        self.datacenter.is_none() && self.partition.is_none()
    }

    pub fn of_namespace(name: &str) -> Self {
        Self {
            namespace: Some(name.into()),
            ..Self::default()
        }
    }
}

#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    Serialize,
    Deserialize,
    strum::IntoStaticStr,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Kind {
    Service,
    Check,
}

/// Names one instance or check. The field order keeps the same ID on different
/// nodes together in a sorted map.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Key {
    pub scope: Scope,
    pub kind: Kind,
    pub id: Id,
    pub node: NodeKey,
}

impl Key {
    pub fn new(scope: &Scope, node: &NodeKey, kind: Kind, id: &Id) -> Self {
        Self {
            scope: scope.clone(),
            kind,
            id: id.clone(),
            node: node.clone(),
        }
    }

    pub fn on_this_agent(scope: &Scope, id: &Id) -> Self {
        Self::new(scope, &NodeKey::ThisAgent, Kind::Service, id)
    }

    /// No key of this scope sorts before it.
    pub fn first_in(scope: &Scope) -> Self {
        Self::on_this_agent(scope, &Id("\0".into()))
    }

    pub fn is_on_this_agent(&self) -> bool {
        self.node == NodeKey::ThisAgent && self.kind == Kind::Service && self.scope.is_local()
    }

    /// A service in the namespace that the watcher always lists. It learns of others with some delay.
    pub fn watched(id: &Id) -> Self {
        Self::on_this_agent(&Scope::default(), id)
    }

    /// What is known of one of this host's ports is kept under this key.
    pub fn of_port(address: SocketAddr) -> Self {
        Self::watched(&Id(address.to_string().into()))
    }

    pub fn is_watched(&self) -> bool {
        self.is_on_this_agent() && self.scope.namespace.is_none()
    }

    /// The service with another ID on the same node.
    pub fn neighbour(&self, id: &Id) -> Self {
        Self::new(&self.scope, &self.node, Kind::Service, id)
    }

    /// A check on the same node.
    pub fn check(&self, id: &Id) -> Self {
        Self::new(&self.scope, &self.node, Kind::Check, id)
    }

    pub fn on(&self, node: &NodeKey) -> Self {
        Self::new(&self.scope, node, self.kind, &self.id)
    }

    pub fn folded(&self) -> Self {
        Self::new(&self.scope, &self.node, self.kind, &self.id.folded())
    }
}

/// What tells an instance from a later one that reuses its ID. For a check,
/// `name` is the name of its service, which is what ACLs judge it by.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Instance {
    pub id: Id,
    pub name: String,
    pub address: String,
    pub port: i64,
    /// Set for a `connect-proxy` that names a destination ID.
    pub destination: Option<Destination>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Destination {
    pub id: Id,
    pub name: String,
}

impl Instance {
    pub fn named(id: Id, name: &str) -> Self {
        Self {
            id,
            name: name.to_owned(),
            address: String::new(),
            port: 0,
            destination: None,
        }
    }

    /// Consul's own `consul` service and `serfHealth` check.
    pub fn is_consuls_own(&self, kind: Kind) -> bool {
        match kind {
            Kind::Service => self.name == "consul" || self.id.as_str() == "consul",
            Kind::Check => self.id.as_str().eq_ignore_ascii_case(SERF_HEALTH),
        }
    }

    /// Whether `found` is the instance that was recorded as `self`. The agent
    /// picks a nested sidecar's port, so its register may not have stated one.
    pub fn describes(&self, found: &Self) -> bool {
        let port_left_open = self.port == 0 && self.destination.is_some();
        (&self.id, &self.name, &self.address) == (&found.id, &found.name, &found.address)
            && self.destination == found.destination
            && (self.port == found.port || port_left_open)
    }

    /// Whether the two differ in their address and port at the most.
    pub fn is_same_service(&self, other: &Self) -> bool {
        (&self.id, &self.name, &self.destination) == (&other.id, &other.name, &other.destination)
    }

    /// The ID that this instance and everything linked to it have in common.
    pub fn family_id(&self) -> &Id {
        self.destination.as_ref().map_or(&self.id, |it| &it.id)
    }
}

/// The services and nodes that a reply tells of, which its reader must have the right to read.
#[derive(Clone, Debug, Default)]
pub struct Names {
    pub services: BTreeSet<String>,
    pub nodes: BTreeSet<String>,
}

/// Where an instance should be listening.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Endpoint {
    pub host: String,
    pub port: u16,
    /// Its agent is on this host, so a loopback address means the same to both.
    pub is_on_this_host: bool,
}

impl fmt::Display for Endpoint {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.host.contains(':') {
            true => write!(out, "[{}]:{}", self.host, self.port),
            false => write!(out, "{}:{}", self.host, self.port),
        }
    }
}

/// Where a proxy reaches its destination.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LocalService {
    /// Empty means loopback.
    pub address: String,
    pub port: i64,
}

/// One listening socket. A process that starts again has another.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Listener {
    pub inode: u32,
    pub user: u32,
}

/// What came of a TCP connection to an [`Endpoint`]. The greatest is the best reason to leave it alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Probe {
    /// Its host says that nothing listens there, or the network says that there is no such host.
    Refused,
    Silent,
    /// It could not be tried, or must not be.
    Unknown,
    Accepted,
}

/// The name of the default namespace, and of the default partition.
pub const DEFAULT: &str = "default";
const SIDECAR_SUFFIX: &str = "-sidecar-proxy";
/// How the IDs of the shim's own checks start.
pub const EJECTION_CHECK: &str = "consul-shim-ejected:";
pub const FAILING_CHECK: &str = "consul-shim-removal:";
pub const SERF_HEALTH: &str = "serfHealth";

#[cfg(test)]
pub mod build {
    use super::*;

    pub fn id(text: &str) -> Id {
        Id::new(text).unwrap()
    }

    pub fn key(node: &str, text: &str) -> Key {
        Key::new(
            &Scope::default(),
            &NodeKey::Node(node.into()),
            Kind::Service,
            &id(text),
        )
    }

    pub fn service(text: &str, name: &str) -> Instance {
        Instance::named(id(text), name)
    }

    pub fn proxy(text: &str, destination_id: &str, destination_name: &str) -> Instance {
        Instance {
            destination: Some(Destination {
                id: id(destination_id),
                name: destination_name.into(),
            }),
            ..service(text, "proxy")
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{build::key, *};

    #[test]
    fn an_id_cannot_be_empty_however_it_is_made() {
        assert_eq!(Id::new(""), None);
        assert!(serde_json::from_str::<Id>(r#""""#).is_err());
    }

    #[test]
    fn only_some_ids_may_be_unaddressable() {
        let may_be = |text: &str| Id::new(text).unwrap().may_be_unaddressable();
        assert!(
            [
                "http://a",
                "/a",
                "/",
                "a//",
                "a/./b",
                "a/..",
                ".",
                "a\u{200b}",
                "a\u{a0}",
                "a\n"
            ]
            .into_iter()
            .all(may_be)
        );
        assert!(
            !["a/b", "a/", "...", "a b:c%", "服务-é"]
                .into_iter()
                .any(may_be)
        );
    }

    #[test]
    fn node_names_ignore_case_and_ids_do_not() {
        assert_eq!(key("Worker-É", "web"), key("worker-é", "web"));
        assert_ne!(key("n", "WEB"), key("n", "web"));
        assert_eq!(key("n", "WEB").folded(), key("n", "web"));
    }
}
