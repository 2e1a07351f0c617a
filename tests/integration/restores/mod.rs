//! What has left by mistake comes back, with default settings.

mod command;
mod late;
mod links;
mod lost;
mod other_nodes;

use crate::support::*;

/// What an agent shows of one instance and its checks, without what differs from one register to the next.
fn as_defined(agent: &Api, id: &str) -> Value {
    let mut service = agent.get(&format!("/v1/agent/service/{id}")).ok().json();
    service["ContentHash"].take();
    // The servers give a proxy this address, and its agent learns of it a little later.
    let mut tagged = service["TaggedAddresses"]
        .as_object()
        .cloned()
        .unwrap_or_default();
    tagged.remove("consul-virtual");
    service["TaggedAddresses"] = tagged.into();
    let checks = agent.get("/v1/agent/checks").ok().json();
    let own = checks
        .as_object()
        .unwrap()
        .values()
        .filter(|check| check["ServiceID"] == id);
    let own = Vec::from_iter(own.map(|check| {
        json!([
            check["CheckID"],
            check["Name"],
            check["Notes"],
            check["Type"]
        ])
    }));
    json!({ "service": service, "checks": own })
}

fn heartbeat(api: &Api, id: &str) -> Message {
    api.put(&format!("/v1/agent/check/pass/service:{id}"), "")
}

/// Two of the watcher's lists, and time to act on them.
const WATCHED: std::time::Duration = secs(6);
