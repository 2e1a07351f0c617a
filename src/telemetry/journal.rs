//! Takes every event, and feeds the log, the metrics, `/_shim/status` and the history.

use std::collections::{HashMap, VecDeque};
use std::net::IpAddr;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::sync::broadcast;

use super::metrics::Metrics;
use super::status::{EjectionEvent, RefusedTarget, RepairEvent};
use crate::store::departures::{Cause, Departure, Departures};

const REPAIRS_KEPT: usize = 100;
/// For a follower that has yet to take them.
const DEPARTURES_KEPT: usize = 256;
const TARGETS_KEPT: usize = 10;
/// The longest that a name and port can be in DNS.
const TARGET_CHARACTERS: usize = 259;
const WARN_EVERY: Duration = Duration::from_secs(60);

pub enum Event {
    Repair(Box<RepairEvent>, Labels),
    /// An instance has left.
    Departure(Box<Departure>),
    Ejection(EjectionEvent),
    Restore(RestoreEvent),
}

pub struct RestoreEvent {
    pub reason: &'static str,
    /// `restored`, `failed` or `dry-run`.
    pub outcome: &'static str,
    pub node: String,
    pub id: String,
    pub service: String,
    pub error: Option<String>,
}

impl From<Departure> for Event {
    fn from(departure: Departure) -> Self {
        Self::Departure(departure.into())
    }
}

/// How a repair is counted. Anybody can read the metrics, so this tells no more than its caller was told.
pub struct Labels {
    pub kind: &'static str,
    pub outcome: &'static str,
    /// Why a queued removal was given up, although its caller had got 200.
    pub dropped_as: Option<&'static str>,
}

pub struct Journal {
    departures: OnceLock<Departures>,
    new_departures: broadcast::Sender<Arc<Departure>>,
    metrics: Arc<Metrics>,
    recent: Mutex<VecDeque<RepairEvent>>,
    recent_ejections: Mutex<VecDeque<EjectionEvent>>,
    refused_targets: Mutex<VecDeque<RefusedTarget>>,
    warned_at: Mutex<HashMap<&'static str, Instant>>,
}

impl Journal {
    pub fn new(metrics: Arc<Metrics>) -> Self {
        Self {
            metrics,
            departures: OnceLock::new(),
            new_departures: broadcast::Sender::new(DEPARTURES_KEPT),
            recent: Mutex::default(),
            recent_ejections: Mutex::default(),
            refused_targets: Mutex::default(),
            warned_at: Mutex::default(),
        }
    }

    /// Until then, as for a command, departures are kept nowhere.
    pub fn keep_departures_in(&self, departures: Departures) {
        self.departures.get_or_init(|| departures);
    }

    pub fn departures(&self) -> &Departures {
        self.departures.get_or_init(Departures::default)
    }

    pub fn follow_departures(&self) -> broadcast::Receiver<Arc<Departure>> {
        self.new_departures.subscribe()
    }

    pub fn record(&self, event: Event) {
        match event {
            Event::Repair(repair, labels) => {
                self.metrics
                    .count_repair(labels.kind, labels.outcome, repair.seconds);
                if let Some(reason) = labels.dropped_as {
                    self.metrics.count_dropped_removal(reason);
                }
                self.log_and_keep(*repair);
            }
            Event::Ejection(ejection) => self.note_ejection(ejection),
            Event::Restore(restore) => self.note_restore(&restore),
            Event::Departure(departure) => {
                log_departure(&departure);
                if self.new_departures.receiver_count() > 0 {
                    let _or_it_has_just_gone = self
                        .new_departures
                        .send(Arc::new(Departure::clone(&departure)));
                }
                if let Err(cause) = self.departures().add(*departure) {
                    self.departure_was_lost(&cause);
                }
            }
        }
    }

    fn note_restore(
        &self,
        RestoreEvent {
            reason,
            outcome,
            node,
            id,
            service,
            error,
        }: &RestoreEvent,
    ) {
        self.metrics.count_restore(reason, outcome);
        match error {
            None => tracing::info!(outcome, reason, node, id, service, "restore"),
            // Any caller can send heartbeats with a token that may not register.
            Some(_) if !self.may_warn_of(reason) => {}
            Some(error) => tracing::warn!(outcome, reason, node, id, service, error, "restore"),
        }
    }

    fn note_ejection(&self, ejection: EjectionEvent) {
        let EjectionEvent {
            outcome,
            reason,
            node,
            id,
            service,
            ..
        } = &ejection;
        tracing::info!(
            outcome = &**outcome,
            reason = &**reason,
            node,
            id,
            service,
            "ejection"
        );
        if outcome == "ejected" {
            self.metrics.count_ejection(reason.clone());
        }
        let mut recent = self.recent_ejections.lock();
        recent.push_front(ejection);
        recent.truncate(REPAIRS_KEPT);
    }

    /// Newest first.
    pub fn recent_ejections(&self) -> Vec<EjectionEvent> {
        self.recent_ejections.lock().iter().cloned().collect()
    }

    fn log_and_keep(&self, repair: RepairEvent) {
        let named = !repair.ids_with_that_name.is_empty();
        let caller = repair.caller.as_deref();
        let is_dry_run = repair.outcome == "dry-run";
        // Text fields are logged as strings, which escapes what callers put in them.
        macro_rules! log {
            ($level:ident, $message:literal) => {
                tracing::$level!(
                    kind = &*repair.kind,
                    reason = repair.reason.as_deref(),
                    outcome = &*repair.outcome,
                    node = repair.node,
                    id = repair.id,
                    datacenter = repair.datacenter.as_deref(),
                    partition = repair.partition.as_deref(),
                    namespace = repair.namespace.as_deref(),
                    actions = repair.actions.join(","),
                    skipped = repair.skipped.join(","),
                    removed = (!is_dry_run || !repair.removed.is_empty())
                        .then_some(tracing::field::debug(&repair.removed)),
                    would_remove =
                        is_dry_run.then_some(tracing::field::debug(&repair.would_remove)),
                    ids_with_that_name =
                        named.then_some(tracing::field::debug(&repair.ids_with_that_name)),
                    copies_left_on = (!repair.copies_left_on.is_empty())
                        .then_some(tracing::field::debug(&repair.copies_left_on)),
                    remedy = repair.remedy.as_deref(),
                    error = repair.error,
                    caller = caller
                        .and_then(|it| it.address)
                        .map(tracing::field::display),
                    certificate = caller.and_then(|it| it.certificate.as_deref()),
                    user_agent = caller.and_then(|it| it.user_agent.as_deref()),
                    token_fingerprint = caller.and_then(|it| it.token.as_deref()),
                    seconds = repair.seconds,
                    $message
                )
            };
        }
        match &*repair.outcome {
            "unneeded" => return log!(debug, "nothing to repair"),
            _ if repair.skipped.iter().any(|reason| reason == "expired") => {
                log!(warn, "a pending removal expired undelivered")
            }
            _ if repair.dropped => log!(
                warn,
                "a pending removal was dropped, although its caller had got 200"
            ),
            "partial" => log!(warn, "repair"),
            _ => log!(info, "repair"),
        }
        let mut recent = self.recent.lock();
        recent.push_front(repair);
        recent.truncate(REPAIRS_KEPT);
    }

    /// Newest first.
    pub fn recent(&self) -> Vec<RepairEvent> {
        self.recent.lock().iter().cloned().collect()
    }

    pub fn table_is_full(&self, table: &'static str, setting: &'static str) {
        self.metrics.count_overflow(table);
        if self.may_warn_of(table) {
            tracing::warn!(table, "a table of the store is full; raise {setting}");
        }
    }

    pub fn departure_was_lost(&self, cause: &std::io::Error) {
        self.metrics.count_lost_history_entry();
        if self.may_warn_of("history") {
            tracing::warn!(
                cause = cause.to_string(),
                "an instance has left, and could not be added to the history"
            );
        }
    }

    pub fn query_was_refused(&self, caller: Option<IpAddr>, is_limit_shared: bool) {
        if self.may_warn_of("connections") {
            tracing::warn!(
                caller = caller.map(tracing::field::display),
                is_limit_shared,
                "a blocking query was refused, as happens beyond the agent's limits.http_max_conns_per_client"
            );
        }
    }

    pub fn target_was_refused(&self, target: &str, reason: &'static str, caller: Option<IpAddr>) {
        let target: String = target.chars().take(TARGET_CHARACTERS).collect();
        if self.may_warn_of(reason) {
            let caller = caller.map(tracing::field::display);
            tracing::warn!(
                forward_to = target,
                reason,
                caller,
                "a request for another host was refused"
            );
        }
        let mut refused = self.refused_targets.lock();
        refused.retain(|it| it.target != target);
        refused.push_front(RefusedTarget {
            at: Timestamp::now(),
            target,
            reason: reason.to_owned(),
            caller,
        });
        refused.truncate(TARGETS_KEPT);
    }

    /// Newest first.
    pub fn refused_targets(&self) -> Vec<RefusedTarget> {
        self.refused_targets.lock().iter().cloned().collect()
    }

    fn may_warn_of(&self, subject: &'static str) -> bool {
        let mut warned_at = self.warned_at.lock();
        let is_due = warned_at
            .get(subject)
            .is_none_or(|at| at.elapsed() > WARN_EVERY);
        warned_at.extend(is_due.then(|| (subject, Instant::now())));
        is_due
    }
}

/// Ejections and restores have lines of their own.
fn log_departure(entry: &Departure) {
    if matches!(
        entry.cause,
        Cause::Ejected | Cause::Readmitted | Cause::Restored
    ) {
        return;
    }
    let caller = entry.caller.as_deref();
    tracing::info!(
        cause = <&str>::from(entry.cause),
        details = entry.details.join(","),
        node = entry.node,
        id = entry.id,
        service = entry.service,
        address = entry.address,
        port = entry.port,
        datacenter = entry.datacenter.as_deref(),
        partition = entry.partition.as_deref(),
        namespace = entry.namespace.as_deref(),
        followed = entry.followed,
        caller = caller
            .and_then(|it| it.address)
            .map(tracing::field::display),
        certificate = caller.and_then(|it| it.certificate.as_deref()),
        user_agent = caller.and_then(|it| it.user_agent.as_deref()),
        token_fingerprint = caller.and_then(|it| it.token.as_deref()),
        "departure"
    );
}
