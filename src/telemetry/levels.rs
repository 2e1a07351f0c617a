//! Prometheus's gauges, which are measured at the moment of a scrape.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::registry::Registry;

pub(super) const PREFIX: &str = "consul_shim";
/// Those with the most ejected instances. The others are counted together.
const SERVICES_NAMED: usize = 50;
const NAME_CHARACTERS: usize = 128;
const UNNAMED: &str = "(other)";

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

impl Levels {
    pub(super) fn registry(&self) -> Registry {
        let mut registry = Registry::with_prefix(PREFIX);
        let mut level = |name: &str, help: &str, level: i64| {
            registry.register(name, help, ConstGauge::new(level));
        };
        level(
            "client_connections",
            "Open client connections",
            self.client_connections as i64,
        );
        level(
            "upstream_connections_from_one_address",
            "The most that are busy from one source address",
            self.busiest_address as i64,
        );
        level(
            "upstream_connection_limit",
            "Connections that the upstream is taken to allow",
            self.upstream_limit as i64,
        );
        level(
            "pending_removals",
            "Recorded removals not yet delivered",
            self.pending as i64,
        );
        level(
            "stuck_removals",
            "Pending removals whose last attempt failed",
            self.stuck as i64,
        );
        level(
            "oldest_pending_removal_age_seconds",
            "Age of the oldest pending removal",
            self.oldest_pending_seconds as i64,
        );
        level(
            "waiting_repairs",
            "Calls and repairs that wait for their turn, or for a shared read",
            self.waiting_repairs as i64,
        );
        level(
            "reap_brake",
            "Whether reaping is held, because too much looks dead at once",
            self.brake_holds.into(),
        );
        level(
            "oldest_ejection_age_seconds",
            "Age of the oldest ejection",
            self.oldest_ejection_seconds as i64,
        );
        level(
            "ledger_entries",
            "Entries in the ledger",
            self.ledger_entries as i64,
        );
        level(
            "definitions",
            "Definitions kept, from which instances can be restored",
            self.definitions as i64,
        );
        level(
            "definition_bytes",
            "What they count against --max-definitions-mib",
            self.definition_bytes as i64,
        );
        level(
            "store_ok",
            "Whether the state directory is taking writes",
            self.store_ok.into(),
        );
        level(
            "settings_ok",
            "Whether the settings can be used, as opposed to the last that worked",
            self.settings_ok.into(),
        );
        level(
            "needs_restart",
            "Whether a reload has left settings that only a restart applies",
            self.needs_restart.into(),
        );
        level(
            "blocked_endpoints",
            "Endpoints that the shim uses and the agent blocks",
            self.blocked_endpoints as i64,
        );
        level(
            "dry_run",
            "Whether repairs are only logged",
            self.is_dry_run.into(),
        );
        level(
            "paused",
            "Whether the fleet is paused, as far as this shim knows",
            self.is_paused.into(),
        );
        level(
            "can_read_pause",
            "Whether the latest read of the pause has worked",
            self.can_read_pause.into(),
        );

        let by_state = [("busy", self.upstream_busy), ("idle", self.upstream_idle)];
        registry.register(
            "upstream_connections",
            "Connections to the upstream",
            by("state", by_state),
        );
        registry.register(
            "suspect_instances",
            "Instances that look dead, whether or not they are reaped",
            by("reason", self.suspects.iter().copied()),
        );
        registry.register(
            "ejected_instances",
            "Instances that the shim keeps out of traffic",
            by("service", service_labels(&self.ejected)),
        );
        registry.register(
            "instances_around_the_shim",
            "Instances on the agent that were not registered through the shim",
            by("source", self.around_the_shim.iter().copied()),
        );
        registry.register(
            "can_eject",
            "Whether the shim can see dead instances and eject them",
            if_known(self.can_eject),
        );
        registry.register(
            "fallback_token_ok",
            "Whether the fallback token has the rights it needs, or ACLs are off",
            if_known(self.is_token_ok),
        );
        registry.register(
            "fallback_token_expiry_timestamp_seconds",
            "When the fallback token expires, if it does",
            if_known(self.token_expires_at),
        );

        let own_calls = Family::<[(&str, &str); 1], Counter>::default();
        for (kind, total) in &self.own_calls {
            own_calls.get_or_create(&[("kind", kind)]).inc_by(*total);
        }
        registry.register(
            "own_calls",
            "Calls to Consul that the shim made on its own account",
            own_calls,
        );
        registry
    }
}

fn by(
    label: &'static str,
    levels: impl IntoIterator<Item = (impl Into<String>, usize)>,
) -> Family<[(&'static str, String); 1], Gauge> {
    let family = Family::<_, Gauge>::default();
    for (value, level) in levels {
        family
            .get_or_create(&[(label, value.into())])
            .set(level as i64);
    }
    family
}

/// It has no sample while its value is unknown.
fn if_known(level: Option<impl Into<i64>>) -> Family<[(&'static str, &'static str); 0], Gauge> {
    let family = Family::<_, Gauge>::default();
    if let Some(level) = level {
        family.get_or_create(&[]).set(level.into());
    }
    family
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
