//! Prometheus's counters. Every label value is a constant.

use http::StatusCode;
use prometheus_client::encoding::text::{encode, encode_registry};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::{Metric, Registry};
use strum::VariantNames;

use super::levels::{Levels, PREFIX};
use super::status::Word;
use crate::store::{EjectionCause, Occasion};

type Labelled<const N: usize, M> = Family<[(&'static str, &'static str); N], M>;

const ROUTES: [&str; 4] = ["pass", "register", "deregister", "shim"];
const CODES: [&str; 4] = ["2xx", "3xx", "4xx", "5xx"];
const UPSTREAM_CAUSES: [&str; 5] = ["connect", "tls", "broken", "timeout", "limit"];
const REPAIR_KINDS: [&str; 6] = ["service", "check", "catalog", "replay", "orphan", "zombie"];
const REPAIR_OUTCOMES: [&str; 6] = [
    "repaired", "queued", "partial", "skipped", "unneeded", "dry-run",
];
const DROP_REASONS: [&str; 4] = ["changed", "healthy", "expired", "no-proof"];
const RESTORE_OUTCOMES: [&str; 3] = ["restored", "failed", "dry-run"];
const TABLES: [&str; 5] = ["definitions", "ledger", "leases", "ports", "recent"];
const RELOADED: [&str; 4] = ["settings", "tls", "upstream-tls", "fallback-token"];
const REPAIR_BUCKETS: [f64; 10] = [0.002, 0.005, 0.01, 0.025, 0.05, 0.1, 0.5, 2.5, 10.0, 60.0];

/// In the order of `ROUTES`.
#[derive(Clone, Copy)]
pub enum Traffic {
    Pass,
    Register,
    Deregister,
    Shim,
}

pub struct Metrics {
    registry: Registry,
    /// Looked up once, so that counting a request is one atomic add.
    requests: [[Counter; CODES.len()]; ROUTES.len()],
    relayed_requests: Counter,
    upstream_errors: Labelled<1, Counter>,
    refused_connections: Counter,
    repairs: Labelled<2, Counter>,
    repair_seconds: Labelled<1, Histogram>,
    dropped_removals: Labelled<1, Counter>,
    overflows: Labelled<1, Counter>,
    reloads: Labelled<2, Counter>,
    ejections: Family<[(&'static str, Word); 1], Counter>,
    restores: Labelled<2, Counter>,
    lost_history_entries: Counter,
}

fn add<M: Metric + Clone + Default>(registry: &mut Registry, name: &str, help: &str) -> M {
    let metric = M::default();
    registry.register(name, help, metric.clone());
    metric
}

impl Metrics {
    pub fn new() -> Self {
        let mut registry = Registry::with_prefix(PREFIX);
        let r = &mut registry;
        let requests: Labelled<2, Counter> = add(r, "requests", "Requests answered");
        let repair_seconds: Labelled<1, Histogram> =
            Family::new_with_constructor(|| Histogram::new(REPAIR_BUCKETS));
        r.register(
            "repair_duration_seconds",
            "Time from the start of a repair to its end",
            repair_seconds.clone(),
        );
        let build_info: Labelled<1, Gauge> =
            add(r, "build_info", "Always 1, with the version as a label");
        build_info
            .get_or_create(&[("version", env!("CARGO_PKG_VERSION"))])
            .set(1);
        let metrics = Self {
            requests: ROUTES.map(|route| {
                CODES.map(|code| requests.get_or_create_owned(&[("route", route), ("code", code)]))
            }),
            relayed_requests: add(
                r,
                "relayed_requests",
                "Requests passed on as the bytes that came",
            ),
            upstream_errors: add(
                r,
                "upstream_errors",
                "Callers' requests that got no reply from an agent",
            ),
            refused_connections: add(
                r,
                "refused_connections",
                "Connections refused at the connection limit",
            ),
            repairs: add(r, "repairs", "Deregisters and background removals"),
            repair_seconds,
            dropped_removals: add(
                r,
                "dropped_removals",
                "Pending removals given up after their caller got 200",
            ),
            overflows: add(
                r,
                "store_overflows",
                "Times that a table of the store was full",
            ),
            reloads: add(
                r,
                "reloads",
                "Reloads of the settings, certificates and the fallback token",
            ),
            ejections: add(
                r,
                "ejections",
                "Times that an instance was taken out of traffic",
            ),
            restores: add(r, "restores", "Attempts to register an instance again"),
            lost_history_entries: add(
                r,
                "lost_history_entries",
                "Departures that could not be written to the history",
            ),
            registry,
        };
        metrics.start_at_zero();
        metrics
    }

    /// Prometheus's `increase` misses the event that creates a series.
    fn start_at_zero(&self) {
        for cause in UPSTREAM_CAUSES {
            self.upstream_errors
                .get_or_create_owned(&[("cause", cause)]);
        }
        for reason in DROP_REASONS {
            self.dropped_removals
                .get_or_create_owned(&[("reason", reason)]);
        }
        for reason in EjectionCause::VARIANTS {
            self.ejections
                .get_or_create_owned(&[("reason", Word::Borrowed(reason))]);
        }
        for (reason, outcome) in Occasion::VARIANTS
            .iter()
            .flat_map(|reason| RESTORE_OUTCOMES.map(|outcome| (*reason, outcome)))
        {
            self.restores
                .get_or_create_owned(&[("reason", reason), ("outcome", outcome)]);
        }
        for table in TABLES {
            self.overflows.get_or_create_owned(&[("table", table)]);
        }
        for (kind, outcome) in REPAIR_KINDS
            .iter()
            .flat_map(|kind| REPAIR_OUTCOMES.map(|outcome| (*kind, outcome)))
        {
            self.repairs
                .get_or_create_owned(&[("kind", kind), ("outcome", outcome)]);
        }
        for (what, outcome) in RELOADED
            .iter()
            .flat_map(|what| [(*what, "ok"), (*what, "failed")])
        {
            self.reloads
                .get_or_create_owned(&[("what", what), ("outcome", outcome)]);
        }
    }

    pub fn count_request(&self, traffic: Traffic, status: StatusCode) {
        let class = usize::from(status.as_u16() / 100).clamp(2, 5) - 2;
        self.requests[traffic as usize][class].inc();
    }

    pub fn count_relayed_request(&self) {
        self.relayed_requests.inc();
    }

    pub fn count_upstream_error(&self, cause: &'static str) {
        self.upstream_errors
            .get_or_create(&[("cause", cause)])
            .inc();
    }

    pub fn count_refused_connection(&self) {
        self.refused_connections.inc();
    }

    pub fn count_reload(&self, what: &'static str, succeeded: bool) {
        let outcome = if succeeded { "ok" } else { "failed" };
        self.reloads
            .get_or_create(&[("what", what), ("outcome", outcome)])
            .inc();
    }

    pub(super) fn count_repair(&self, kind: &'static str, outcome: &'static str, seconds: f64) {
        self.repairs
            .get_or_create(&[("kind", kind), ("outcome", outcome)])
            .inc();
        self.repair_seconds
            .get_or_create(&[("kind", kind)])
            .observe(seconds);
    }

    pub(super) fn count_dropped_removal(&self, reason: &'static str) {
        self.dropped_removals
            .get_or_create(&[("reason", reason)])
            .inc();
    }

    pub(super) fn count_ejection(&self, reason: Word) {
        self.ejections.get_or_create(&[("reason", reason)]).inc();
    }

    pub(super) fn count_restore(&self, reason: &'static str, outcome: &'static str) {
        self.restores
            .get_or_create(&[("reason", reason), ("outcome", outcome)])
            .inc();
    }

    pub(super) fn count_lost_history_entry(&self) {
        self.lost_history_entries.inc();
    }

    pub(super) fn count_overflow(&self, table: &'static str) {
        self.overflows.get_or_create(&[("table", table)]).inc();
    }

    pub fn render(&self, levels: &Levels) -> String {
        let mut text = String::new();
        let _infallible = encode_registry(&mut text, &self.registry)
            .and_then(|()| encode(&mut text, &levels.registry()));
        text
    }
}

/// Prometheus's older format differs from OpenMetrics in giving a counter's whole name in its description.
pub fn as_plain_text(open_metrics: &str) -> String {
    let types = open_metrics
        .lines()
        .filter_map(|line| line.strip_prefix("# TYPE "));
    let counters = types.filter_map(|it| it.strip_suffix(" counter"));
    let text = open_metrics.trim_end_matches("# EOF\n").to_owned();
    counters.fold(text, |text, name| {
        text.replace(&format!(" {name} "), &format!(" {name}_total "))
    })
}
