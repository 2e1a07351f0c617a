//! The shim's own endpoints.

use std::time::Duration;

use http::header::ACCEPT;
use http::request::Parts;
use http::{Method, StatusCode};
use serde_json::{Value, json};
use strum::VariantArray;

use super::peer::{Peer, Role};
use super::respond::{JSON, Refusal, Response, respond};
use super::state::Proxy;
use crate::consul::token_of;
use crate::model::age;
use crate::rules::zombies::Suspicion;
use crate::store::Fingerprint;
use crate::telemetry::{Area, Findings, Levels, as_plain_text};
use crate::triggers::pending_removals;
use crate::upstream::CallerPools;

pub(super) const PREFIX: &str = "/_shim/";
const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
const PLAIN_METRICS: &str = "text/plain; version=0.0.4; charset=utf-8";
/// Within the second that a Kubernetes probe allows.
const READY_TIMEOUT: Duration = Duration::from_millis(900);

pub(super) async fn answer(peer: &Peer, head: Parts) -> Result<Response, Refusal> {
    let proxy = &peer.proxy;
    let json = |status: StatusCode, body: Value| Ok(respond(status, JSON, format!("{body:#}\n")));
    let store_failure = proxy.engine.store_failure();
    let store = store_failure.as_deref().unwrap_or("ok");
    let endpoint = match head.uri.path() {
        // Only the admin listener sends this here. It is where Prometheus looks by default.
        "/metrics" => "metrics",
        path => path.strip_prefix(PREFIX).unwrap_or_default(),
    };
    match endpoint {
        _ if peer.role == Role::Admin && !matches!(endpoint, "health" | "ready" | "metrics") => {
            Err(Refusal::NotForAdmin)
        }
        _ if !matches!(head.method, Method::GET | Method::HEAD) => Err(Refusal::ReadOnly),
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
        "metrics" => {
            let text = proxy.metrics.render(&levels(proxy));
            Ok(match asks_for_plain_text(&head) {
                true => respond(StatusCode::OK, PLAIN_METRICS, as_plain_text(&text)),
                false => respond(StatusCode::OK, OPEN_METRICS, text),
            })
        }
        // They name nodes and instances, which other callers may have no right to read.
        "status" | "history" if peer.address().is_some_and(|it| !it.is_loopback()) => {
            Err(Refusal::Forbidden(format!("{PREFIX}{endpoint} is only for loopback and unix-socket callers")))
        }
        "history" => {
            let filter = serde_urlencoded::from_str(head.uri.query().unwrap_or_default()).map_err(Refusal::BadQuery)?;
            let mut found = json!(proxy.engine.departures.find(filter).await.map_err(Refusal::NoHistory)?);
            found["your_token"] = json!(proxy.engine.fingerprint(token_of(&head).as_ref()).map(Fingerprint::short));
            json(StatusCode::OK, found)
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

fn asks_for_plain_text(head: &Parts) -> bool {
    let accepts =
        |kind: &str| head.headers.get_all(ACCEPT).iter().any(|it| it.to_str().is_ok_and(|it| it.contains(kind)));
    accepts("text/plain") && !accepts("application/openmetrics-text")
}

fn levels(proxy: &Proxy) -> Levels {
    let engine = &proxy.engine;
    let (pending, oldest, ledger_entries) =
        engine.read(|it| (it.pending.len(), it.pending_by_age().next().map(|(at, _)| *at), it.ledger.len()));
    let token = engine.cluster.fallback_token_health();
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
        is_token_ok: token.map(|it| it.is_ok),
        token_expires_at: token.and_then(|it| it.expires_at).map(|it| it.as_second()),
        is_dry_run: engine.policy.dry_run,
        store_ok: engine.store_failure().is_none(),
    }
}
