//! `/_shim/health` and `/_shim/ready`. Neither fails for what only repairs need,
//! since a supervisor would then cut off traffic that the shim can still pass on.

use std::time::Duration;

use http::StatusCode;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::proxy::respond::{JSON, Response, respond};
use crate::proxy::state::Proxy;
use crate::rules::life::absence::UNLOADED;

/// Within the second that a Kubernetes probe allows.
const READY_TIMEOUT: Duration = Duration::from_millis(900);
const NO_WRITE_LIST: &str = "other hosts write unchecked, as the agent's allow_write_http_from cannot be read; \
                             set a fallback token, or --allow-write-from";

#[derive(Serialize, Deserialize)]
pub struct HealthReport {
    /// `ok`, or `degraded` if there are problems.
    pub status: String,
    /// `ok`, or why the state directory takes no writes.
    pub store: String,
    #[serde(default)]
    pub problems: Vec<String>,
    #[serde(default)]
    pub blocked_endpoints: Vec<String>,
}

impl HealthReport {
    pub(super) fn of(proxy: &Proxy) -> Self {
        let store_failure = proxy.engine.store_failure();
        let about_store = store_failure
            .iter()
            .map(|cause| format!("the state is kept only in memory: {cause}"));
        let mut problems: Vec<String> = about_store.chain(proxy.problems.all()).collect();
        if proxy.engine.cluster.lacks_write_list()
            && proxy.options.get().allow_write_from.is_empty()
        {
            problems.push(NO_WRITE_LIST.to_owned());
        }
        if proxy.engine.agent_status().agent_is_unloaded {
            problems.push(UNLOADED.to_owned());
        }
        Self {
            status: if problems.is_empty() {
                "ok"
            } else {
                "degraded"
            }
            .to_owned(),
            store: store_failure.unwrap_or_else(|| "ok".to_owned()),
            problems,
            blocked_endpoints: proxy.engine.cluster.agent.blocked_endpoints(),
        }
    }
}

pub(super) fn health(proxy: &Proxy) -> Response {
    respond(
        StatusCode::OK,
        JSON,
        format!("{:#}\n", json!(HealthReport::of(proxy))),
    )
}

pub(super) async fn readiness(proxy: &Proxy) -> Response {
    let failure = proxy
        .engine
        .cluster
        .agent
        .clone()
        .within(READY_TIMEOUT)
        .ping()
        .await
        .err();
    let status = if failure.is_none() {
        StatusCode::OK
    } else {
        StatusCode::SERVICE_UNAVAILABLE
    };
    let agent = failure
        .as_ref()
        .map_or("ok".to_owned(), ToString::to_string);
    let body = json!({ "ready": failure.is_none(), "agent": agent, "store": HealthReport::of(proxy).store });
    respond(status, JSON, format!("{body:#}\n"))
}
