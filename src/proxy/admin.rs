//! The shim's own endpoints.

use std::time::Duration;

use http::{Method, StatusCode};
use serde_json::{Value, json};
use strum::VariantArray;

use super::peer::Peer;
use super::respond::{JSON, Refusal, Response, respond};
use super::state::Proxy;
use crate::model::age;
use crate::rules::zombies::Suspicion;
use crate::telemetry::{Area, Findings, Levels};
use crate::triggers::pending_removals;
use crate::upstream::CallerPools;

pub(super) const PREFIX: &str = "/_shim/";
const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
/// Within the second that a Kubernetes probe allows.
const READY_TIMEOUT: Duration = Duration::from_millis(900);

pub(super) async fn answer(peer: &Peer, method: &Method, path: &str) -> Result<Response, Refusal> {
    let proxy = &peer.proxy;
    let json = |status: StatusCode, body: Value| Ok(respond(status, JSON, format!("{body:#}\n")));
    let store_failure = proxy.engine.store_failure();
    let store = store_failure.as_deref().unwrap_or("ok");
    match path.strip_prefix(PREFIX).unwrap_or_default() {
        _ if !matches!(*method, Method::GET | Method::HEAD) => Err(Refusal::ReadOnly),
        // Restarting would not mend a disk, so the status stays 200.
        "health" => json(
            StatusCode::OK,
            json!({ "status": if store_failure.is_none() { "ok" } else { "degraded" }, "store": store }),
        ),
        "ready" => {
            let failure = proxy.engine.cluster.agent.clone().within(READY_TIMEOUT).ping().await.err();
            let ready = failure.is_none() && store_failure.is_none();
            let agent = failure.map_or("ok".to_owned(), |error| error.to_string());
            let status = if ready { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE };
            json(status, json!({ "ready": ready, "agent": agent, "store": store }))
        }
        "metrics" => Ok(respond(StatusCode::OK, OPEN_METRICS, proxy.metrics.render(&levels(proxy)))),
        // It names nodes and instances, which other callers may have no right to read.
        "status" if peer.address().is_some_and(|it| !it.is_loopback()) => {
            Err(Refusal::Forbidden("/_shim/status is only for loopback and unix-socket callers".to_owned()))
        }
        "status" => {
            let (stuck, pending): (Vec<_>, Vec<_>) =
                pending_removals(&proxy.engine).into_iter().partition(|it| it.error.is_some());
            let Findings { rows, brake, unknown } = proxy.engine.suspects.all();
            let status = json!({
                "version": env!("CARGO_PKG_VERSION"),
                "dry_run": proxy.engine.policy.dry_run,
                "store": store,
                "pending": pending,
                "stuck": stuck,
                "suspects": rows,
                "suspects_unknown": unknown,
                "brake": brake,
                "refused_targets": proxy.journal.refused_targets(),
                "recent": proxy.journal.recent(),
            });
            json(StatusCode::OK, status)
        }
        _ => Err(Refusal::NoSuchEndpoint),
    }
}

fn levels(proxy: &Proxy) -> Levels {
    let engine = &proxy.engine;
    let (pending, oldest, ledger_entries) =
        engine.read(|it| (it.pending.len(), it.pending_by_age().next().map(|(at, _)| *at), it.ledger.len()));
    let mut usage = vec![proxy.upstream().usage()];
    usage.extend(proxy.options.caller_pools.iter().flat_map(CallerPools::usage));
    let count_suspects = |reason: &Suspicion| {
        let area = if *reason == Suspicion::DeadNode { Area::DeadNodes } else { Area::OwnAgent };
        Some((reason.into(), engine.suspects.read(area, |it| it.count(reason.into()))?))
    };
    Levels {
        client_connections: proxy.options.max_connections - proxy.connections.available_permits(),
        upstream_busy: usage.iter().map(|(busy, _)| busy).sum(),
        upstream_idle: usage.iter().map(|(_, idle)| idle).sum(),
        busiest_address: usage.iter().map(|(busy, _)| *busy).max().unwrap_or(0),
        upstream_limit: proxy.upstream().limit(),
        pending,
        stuck: engine.queue.stuck(),
        oldest_pending_seconds: oldest.map_or(0, |at| age(at, engine.now()).as_secs()),
        waiting_repairs: engine.waiting_repairs(),
        own_calls: proxy.options.own_calls.by_lane(),
        suspects: Suspicion::VARIANTS.iter().filter_map(count_suspects).collect(),
        brake_holds: [Area::OwnAgent, Area::DeadNodes]
            .iter()
            .any(|area| engine.suspects.read(*area, |it| it.brake.is_some())),
        ledger_entries,
        store_ok: engine.store_failure().is_none(),
    }
}
