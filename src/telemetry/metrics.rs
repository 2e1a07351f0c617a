//! Prometheus metrics. Every label value but an ejected service's name is a constant, and those are bounded too.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use http::StatusCode;
use prometheus_client::encoding::text::encode;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::{Metric, Registry};
use strum::VariantNames;

use super::status::Word;
use crate::store::{EjectionCause, Occasion};

type Labelled<const N: usize, M> = Family<[(&'static str, &'static str); N], M>;
/// It has no sample while its value is unknown.
type OptionalGauge = Labelled<0, Gauge>;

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
/// Those with the most ejected instances. The others are counted together.
const SERVICES_NAMED: usize = 50;
const NAME_CHARACTERS: usize = 128;
const UNNAMED: &str = "(other)";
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

/// What is measured at the moment of a scrape.
pub struct Levels {
    pub client_connections: usize,
    pub upstream_busy: usize,
    pub upstream_idle: usize,
    /// The most connections that are in use from one source address.
    pub busiest_address: usize,
    pub upstream_limit: usize,
    pub pending: usize,
    pub stuck: usize,
    pub oldest_pending_seconds: u64,
    pub waiting_repairs: usize,
    /// The total so far of each kind.
    pub own_calls: Vec<(&'static str, u64)>,
    /// By reason. One that the shim cannot look for is left out, since zero would be a claim.
    pub suspects: Vec<(&'static str, usize)>,
    pub brake_holds: bool,
    /// By service. `None` stands for those whose names the reader may not see.
    pub ejected: BTreeMap<Option<String>, usize>,
    pub oldest_ejection_seconds: u64,
    /// `None` while ejecting is off.
    pub can_eject: Option<bool>,
    pub ledger_entries: usize,
    pub definitions: usize,
    pub definition_bytes: usize,
    pub store_ok: bool,
    pub settings_ok: bool,
    pub needs_restart: bool,
    pub blocked_endpoints: usize,
    /// `None` until Consul has said.
    pub is_token_ok: Option<bool>,
    /// In seconds since the epoch.
    pub token_expires_at: Option<i64>,
    pub is_dry_run: bool,
    pub is_paused: bool,
    pub can_read_pause: bool,
    /// By source. It is empty until the shim has looked.
    pub around_the_shim: Vec<(&'static str, usize)>,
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
    client_connections: Gauge,
    upstream_connections: Labelled<1, Gauge>,
    busiest_address: Gauge,
    upstream_limit: Gauge,
    pending: Gauge,
    stuck: Gauge,
    oldest_pending: Gauge,
    waiting_repairs: Gauge,
    own_calls: Labelled<1, Counter>,
    suspects: Labelled<1, Gauge>,
    brake: Gauge,
    ejected: Family<[(&'static str, String); 1], Gauge>,
    ejections: Family<[(&'static str, Word); 1], Counter>,
    oldest_ejection: Gauge,
    can_eject: OptionalGauge,
    ledger_entries: Gauge,
    restores: Labelled<2, Counter>,
    definitions: Gauge,
    definition_bytes: Gauge,
    store_ok: Gauge,
    settings_ok: Gauge,
    needs_restart: Gauge,
    blocked_endpoints: Gauge,
    lost_history_entries: Counter,
    token_ok: OptionalGauge,
    token_expiry: OptionalGauge,
    dry_run: Gauge,
    paused: Gauge,
    can_read_pause: Gauge,
    around_the_shim: Labelled<1, Gauge>,
}

fn add<M: Metric + Clone + Default>(registry: &mut Registry, name: &str, help: &str) -> M {
    let metric = M::default();
    registry.register(name, help, metric.clone());
    metric
}

impl Metrics {
    pub fn new() -> Self {
        let mut registry = Registry::with_prefix("consul_shim");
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
            client_connections: add(r, "client_connections", "Open client connections"),
            upstream_connections: add(r, "upstream_connections", "Connections to the upstream"),
            busiest_address: add(
                r,
                "upstream_connections_from_one_address",
                "The most that are busy from one source address",
            ),
            upstream_limit: add(
                r,
                "upstream_connection_limit",
                "Connections that the upstream is taken to allow",
            ),
            pending: add(r, "pending_removals", "Recorded removals not yet delivered"),
            stuck: add(
                r,
                "stuck_removals",
                "Pending removals whose last attempt failed",
            ),
            oldest_pending: add(
                r,
                "oldest_pending_removal_age_seconds",
                "Age of the oldest pending removal",
            ),
            waiting_repairs: add(
                r,
                "waiting_repairs",
                "Calls and repairs that wait for their turn, or for a shared read",
            ),
            own_calls: add(
                r,
                "own_calls",
                "Calls to Consul that the shim made on its own account",
            ),
            suspects: add(
                r,
                "suspect_instances",
                "Instances that look dead, whether or not they are reaped",
            ),
            brake: add(
                r,
                "reap_brake",
                "Whether reaping is held, because too much looks dead at once",
            ),
            ejected: add(
                r,
                "ejected_instances",
                "Instances that the shim keeps out of traffic",
            ),
            ejections: add(
                r,
                "ejections",
                "Times that an instance was taken out of traffic",
            ),
            oldest_ejection: add(
                r,
                "oldest_ejection_age_seconds",
                "Age of the oldest ejection",
            ),
            can_eject: add(
                r,
                "can_eject",
                "Whether the shim can see dead instances and eject them",
            ),
            ledger_entries: add(r, "ledger_entries", "Entries in the ledger"),
            restores: add(r, "restores", "Attempts to register an instance again"),
            definitions: add(
                r,
                "definitions",
                "Definitions kept, from which instances can be restored",
            ),
            definition_bytes: add(
                r,
                "definition_bytes",
                "What they count against --max-definitions-mib",
            ),
            store_ok: add(
                r,
                "store_ok",
                "Whether the state directory is taking writes",
            ),
            settings_ok: add(
                r,
                "settings_ok",
                "Whether the settings can be used, as opposed to the last that worked",
            ),
            needs_restart: add(
                r,
                "needs_restart",
                "Whether a reload has left settings that only a restart applies",
            ),
            blocked_endpoints: add(
                r,
                "blocked_endpoints",
                "Endpoints that the shim uses and the agent blocks",
            ),
            lost_history_entries: add(
                r,
                "lost_history_entries",
                "Departures that could not be written to the history",
            ),
            token_ok: add(
                r,
                "fallback_token_ok",
                "Whether the fallback token has the rights it needs, or ACLs are off",
            ),
            token_expiry: add(
                r,
                "fallback_token_expiry_timestamp_seconds",
                "When the fallback token expires, if it does",
            ),
            dry_run: add(r, "dry_run", "Whether repairs are only logged"),
            can_read_pause: add(
                r,
                "can_read_pause",
                "Whether the latest read of the pause has worked",
            ),
            paused: add(
                r,
                "paused",
                "Whether the fleet is paused, as far as this shim knows",
            ),
            around_the_shim: add(
                r,
                "instances_around_the_shim",
                "Instances on the agent that were not registered through the shim",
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
        let set = |gauge: &Gauge, level: usize| gauge.set(level.try_into().unwrap_or(i64::MAX));
        set(&self.client_connections, levels.client_connections);
        for (state, level) in [
            ("busy", levels.upstream_busy),
            ("idle", levels.upstream_idle),
        ] {
            set(
                &self.upstream_connections.get_or_create(&[("state", state)]),
                level,
            );
        }
        set(&self.busiest_address, levels.busiest_address);
        set(&self.upstream_limit, levels.upstream_limit);
        set(&self.pending, levels.pending);
        set(&self.stuck, levels.stuck);
        set(
            &self.oldest_pending,
            levels
                .oldest_pending_seconds
                .try_into()
                .unwrap_or(usize::MAX),
        );
        set(&self.waiting_repairs, levels.waiting_repairs);
        for (kind, total) in &levels.own_calls {
            let counter = self.own_calls.get_or_create(&[("kind", *kind)]);
            counter.inc_by(total.saturating_sub(counter.get()));
        }
        self.suspects.clear();
        for (reason, count) in &levels.suspects {
            set(&self.suspects.get_or_create(&[("reason", *reason)]), *count);
        }
        set(&self.brake, levels.brake_holds.into());
        self.ejected.clear();
        for (service, count) in service_labels(&levels.ejected) {
            set(&self.ejected.get_or_create(&[("service", service)]), count);
        }
        self.oldest_ejection
            .set(levels.oldest_ejection_seconds.cast_signed());
        set(&self.ledger_entries, levels.ledger_entries);
        set(&self.definitions, levels.definitions);
        set(&self.definition_bytes, levels.definition_bytes);
        set(&self.store_ok, levels.store_ok.into());
        set(&self.settings_ok, levels.settings_ok.into());
        set(&self.needs_restart, levels.needs_restart.into());
        set(&self.blocked_endpoints, levels.blocked_endpoints);
        set(&self.dry_run, levels.is_dry_run.into());
        set(&self.paused, levels.is_paused.into());
        set(&self.can_read_pause, levels.can_read_pause.into());
        self.around_the_shim.clear();
        for (source, count) in &levels.around_the_shim {
            set(
                &self.around_the_shim.get_or_create(&[("source", source)]),
                *count,
            );
        }
        for (gauge, level) in [
            (&self.token_ok, levels.is_token_ok.map(i64::from)),
            (&self.token_expiry, levels.token_expires_at),
            (&self.can_eject, levels.can_eject.map(i64::from)),
        ] {
            gauge.clear();
            level
                .into_iter()
                .for_each(|level| _ = gauge.get_or_create(&[]).set(level));
        }
        let mut text = String::new();
        let _infallible = encode(&mut text, &self.registry);
        text
    }
}

/// The unnamed are always there, so that a sum is zero and not absent.
fn service_labels(by_service: &BTreeMap<Option<String>, usize>) -> BTreeMap<String, usize> {
    let mut largest: Vec<(&Option<String>, &usize)> = by_service.iter().collect();
    largest.sort_by_key(|(_, count)| Reverse(**count));
    let mut labels = BTreeMap::from([(UNNAMED.to_owned(), 0)]);
    for (place, (service, count)) in largest.into_iter().enumerate() {
        let name = service.as_deref().filter(|_| place < SERVICES_NAMED);
        *labels
            .entry(label_value(name.unwrap_or(UNNAMED)))
            .or_default() += count;
    }
    labels
}

/// The encoder writes a value as it is, so whatever could end it or its line is replaced.
fn label_value(name: &str) -> String {
    let is_plain = |letter: &char| !letter.is_control() && !matches!(letter, '"' | '\\' | ' ');
    let letters = name.chars().take(NAME_CHARACTERS);
    letters
        .map(|letter| Some(letter).filter(is_plain).unwrap_or('_'))
        .collect()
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
