//! The shim's own endpoints.

mod health;
mod metrics;
mod readers;
mod reports;
mod restore;

use http::Method;
use http::request::Parts;

pub use self::health::HealthReport;
pub use self::reports::{FINGERPRINT_HEADER, status_of};
use super::peer::{Peer, Role};
use super::respond::{Refusal, Response};

pub(super) const PREFIX: &str = "/_shim/";

pub(super) async fn answer(peer: &Peer, head: Parts) -> Result<Response, Refusal> {
    let endpoint = match head.uri.path() {
        // Only the admin listener sends this here. It is where Prometheus looks by default.
        "/metrics" => "metrics",
        path => path.strip_prefix(PREFIX).unwrap_or_default(),
    };
    match endpoint {
        _ if peer.role == Role::Admin && !matches!(endpoint, "health" | "ready" | "metrics") => {
            Err(Refusal::NotForAdmin)
        }
        // They name callers and their addresses, which no ACL covers.
        "status" | "history" | "restore" if peer.address().is_some_and(|it| !it.is_loopback()) => {
            Err(Refusal::Forbidden(format!(
                "{PREFIX}{endpoint} is only for loopback and unix-socket callers"
            )))
        }
        "restore" if head.method == Method::PUT => restore::apply(peer, &head).await,
        _ if !matches!(head.method, Method::GET | Method::HEAD) => Err(Refusal::ReadOnly),
        "health" => Ok(health::health(&peer.proxy)),
        "ready" => Ok(health::readiness(&peer.proxy).await),
        "metrics" => Ok(metrics::scrape(&peer.proxy, &head).await),
        "restore" => restore::plan(peer, &head).await,
        "history" => reports::history(peer, &head).await,
        "status" => reports::status(peer, &head).await,
        _ => Err(Refusal::NoSuchEndpoint),
    }
}
