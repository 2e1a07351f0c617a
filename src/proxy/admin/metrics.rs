//! `/_shim/metrics`.

use std::collections::BTreeMap;
use std::time::Duration;

use http::StatusCode;
use http::header::ACCEPT;
use http::request::Parts;
use tokio::time::timeout;

use super::readers::Reader;
use crate::consul::token_of;
use crate::engine::Engine;
use crate::model::Names;
use crate::proxy::respond::{Response, respond};
use crate::proxy::state::Proxy;
use crate::rules::Finding;
use crate::telemetry::{Area, Findings, Levels, Topic, as_plain_text};
use crate::triggers::ejected_instances;

/// A scrape must not fail because the agent hangs.
const READER_TIMEOUT: Duration = Duration::from_secs(1);
const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
const PLAIN_METRICS: &str = "text/plain; version=0.0.4; charset=utf-8";

pub(super) async fn scrape(proxy: &Proxy, head: &Parts) -> Response {
    let ejected = ejected_by_service(&proxy.engine, head).await;
    let text = proxy.metrics.render(&levels(proxy, ejected));
    match asks_for_plain_text(head) {
        true => respond(StatusCode::OK, PLAIN_METRICS, as_plain_text(&text)),
        false => respond(StatusCode::OK, OPEN_METRICS, text),
    }
}

/// Anybody may read the metrics, so with ACLs on the names are only for a token that may read them.
async fn ejected_by_service(engine: &Engine, head: &Parts) -> BTreeMap<Option<String>, usize> {
    let services: Vec<String> = ejected_instances(engine)
        .into_iter()
        .map(|row| row.service)
        .collect();
    let names = Names {
        services: services.iter().cloned().collect(),
        ..Names::default()
    };
    let check = async {
        Reader::admit(engine, token_of(head))
            .await?
            .check(&names)
            .await
    };
    let may_read = !services.is_empty()
        && timeout(READER_TIMEOUT, check)
            .await
            .is_ok_and(|verdict| verdict.is_ok());
    let mut counts = BTreeMap::new();
    for service in services {
        *counts.entry(may_read.then_some(service)).or_default() += 1;
    }
    counts
}

fn asks_for_plain_text(head: &Parts) -> bool {
    let accepts = |kind: &str| {
        head.headers
            .get_all(ACCEPT)
            .iter()
            .any(|it| it.to_str().is_ok_and(|it| it.contains(kind)))
    };
    accepts("text/plain") && !accepts("application/openmetrics-text")
}

fn levels(proxy: &Proxy, ejected: BTreeMap<Option<String>, usize>) -> Levels {
    let engine = &proxy.engine;
    let (pending, oldest, ledger_entries) = engine.read(|it| {
        (
            it.queued().len(),
            it.queued().next().map(|(at, _)| *at),
            it.ledger_entries(),
        )
    });
    let token = engine.cluster.fallback_token_health();
    let mut usage = vec![proxy.upstream().usage()];
    usage.extend(
        proxy
            .options
            .get()
            .caller_pools
            .iter()
            .flat_map(|pools| pools.usage()),
    );
    let count_suspects = |reason: &&'static str| {
        let area = if *reason == Finding::DeadNode.name() {
            Area::DeadNodes
        } else {
            Area::OwnAgent
        };
        Some((
            *reason,
            engine
                .suspects
                .read(area, |findings| findings.count(reason))?,
        ))
    };
    Levels {
        client_connections: proxy.connections.total(),
        upstream_busy: usage.iter().map(|(busy, _)| busy).sum(),
        upstream_idle: usage.iter().map(|(_, idle)| idle).sum(),
        busiest_address: usage.iter().map(|(busy, _)| *busy).max().unwrap_or(0),
        upstream_limit: proxy.upstream().limit(),
        pending,
        stuck: engine.queue.stuck(),
        oldest_pending_seconds: oldest.map_or(0, |at| at.age(engine.now()).as_secs()),
        waiting_repairs: engine.waiting_repairs(),
        own_calls: proxy.own_calls.by_lane(),
        suspects: Finding::COUNTED.iter().filter_map(count_suspects).collect(),
        brake_holds: [Area::OwnAgent, Area::DeadNodes]
            .iter()
            .any(|area| engine.suspects.read(*area, |it| it.brake.is_some())),
        ejected,
        oldest_ejection_seconds: engine.read(|tables| {
            tables
                .ejected()
                .next()
                .map_or(0, |(since, _)| since.age(engine.now()).as_secs())
        }),
        can_eject: engine
            .policy
            .get()
            .ejects
            .then(|| engine.suspects.ejector_trouble().is_none()),
        ledger_entries,
        definitions: engine.read(|tables| tables.definitions.len()),
        definition_bytes: engine.read(|tables| tables.definitions.bytes()),
        is_token_ok: token.map(|it| it.is_ok),
        token_expires_at: token.and_then(|it| it.expiry).map(|it| it.at.as_second()),
        is_dry_run: engine.policy.get().is_set_to_dry_run,
        is_paused: engine.pause().is_some(),
        can_read_pause: engine.suspects.pause_trouble().is_none(),
        around_the_shim: engine
            .suspects
            .read(Area::OwnAgent, Findings::count_around_the_shim),
        store_ok: engine.store_failure().is_none(),
        settings_ok: !proxy.problems.has(&Topic::Settings),
        needs_restart: proxy.problems.has(&Topic::Restart),
        blocked_endpoints: engine.cluster.agent.blocked_endpoints().len(),
    }
}
