//! Request bodies.

use super::{Value, json};

pub const NOTHING: [&str; 0] = [];

pub fn service(id: &str, name: &str) -> Value {
    json!({ "ID": id, "Name": name, "Port": 8080 })
}

/// Registers `<id>-sidecar-proxy` too.
pub fn with_sidecar(id: &str, name: &str) -> Value {
    service(id, name).and(json!({ "Connect": { "SidecarService": {} } }))
}

pub fn proxy(id: &str, destination_id: &str, destination_name: &str) -> Value {
    service(id, &format!("{destination_name}-proxy")).and(json!({
        "Kind": "connect-proxy",
        "Proxy": { "DestinationServiceID": destination_id, "DestinationServiceName": destination_name },
    }))
}

/// A service and a separately registered proxy, `<name>-proxy`.
pub fn pair(name: &str) -> [Value; 2] {
    [
        service(name, name),
        proxy(&format!("{name}-proxy"), name, name),
    ]
}

pub fn ttl_check(ttl: &str, status: &str) -> Value {
    json!({ "Check": { "TTL": ttl, "Status": status } })
}

/// A check that has run, and stays critical.
pub fn expired_check() -> Value {
    ttl_check("1ms", "passing")
}

/// An agent's service as consul-k8s's catalog sync would register it.
pub fn catalog_entry(node: &str, mut service: Value) -> Value {
    service["Service"] = service.as_object_mut().unwrap().remove("Name").unwrap();
    json!({
        "Node": node,
        "Address": "127.0.0.1",
        "NodeMeta": { "external-source": "kubernetes" },
        "SkipNodeUpdate": true,
        "Service": service,
    })
}

pub trait Merge {
    /// Adds another object's fields, at any depth.
    fn and(self, more: Value) -> Value;
}

impl Merge for Value {
    fn and(mut self, more: Value) -> Value {
        let (true, Value::Object(fields)) = (self.is_object(), &more) else {
            return more;
        };
        for (name, value) in fields {
            self[name] = self[name].take().and(value.clone());
        }
        self
    }
}
