//! Where a finished repair is logged, counted and kept for `/_shim/status`.

use std::collections::{HashMap, VecDeque};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::Metrics;
use crate::model::Names;
use crate::store::Sender;

const REPAIRS_KEPT: usize = 100;
const TARGETS_KEPT: usize = 10;
/// The longest that a name and port can be in DNS.
const TARGET_CHARACTERS: usize = 259;
const WARN_EVERY: Duration = Duration::from_secs(60);

#[derive(Clone, Debug, Serialize)]
pub struct Repair {
    pub at: Timestamp,
    pub kind: &'static str,
    /// Why the reaper took it for a zombie.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<&'static str>,
    pub outcome: &'static str,
    /// Its outcome in the metrics.
    #[serde(skip)]
    pub counted_as: &'static str,
    pub node: String,
    pub id: String,
    pub datacenter: Option<Arc<str>>,
    pub partition: Option<Arc<str>>,
    pub namespace: Option<Arc<str>>,
    pub actions: Vec<&'static str>,
    pub skipped: Vec<&'static str>,
    pub removed: Vec<String>,
    /// What a dry run has left in place.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub would_remove: Vec<String>,
    /// The real IDs, if the caller gave a service's name.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub ids_with_that_name: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub copies_left_on: Vec<String>,
    /// A queued removal was given up, although its caller had got 200.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub dropped: bool,
    pub remedy: Option<&'static str>,
    pub error: Option<String>,
    pub caller: Option<Arc<Sender>>,
    pub seconds: f64,
    #[serde(skip)]
    pub names: Names,
}

/// A target that an `HTTP_PROXY` client was not allowed to reach.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RefusedTarget {
    pub at: Timestamp,
    pub target: String,
    pub reason: String,
    pub caller: Option<IpAddr>,
}

pub struct Journal {
    metrics: Arc<Metrics>,
    recent: Mutex<VecDeque<Repair>>,
    refused_targets: Mutex<VecDeque<RefusedTarget>>,
    warned_at: Mutex<HashMap<&'static str, Instant>>,
}

impl Journal {
    pub fn new(metrics: Arc<Metrics>) -> Self {
        Self {
            metrics,
            recent: Mutex::default(),
            refused_targets: Mutex::default(),
            warned_at: Mutex::default(),
        }
    }

    pub fn record(&self, repair: Repair) {
        self.metrics
            .count_repair(repair.kind, repair.counted_as, repair.seconds);
        repair
            .skipped
            .iter()
            .filter(|_| repair.dropped)
            .take(1)
            .for_each(|it| self.metrics.count_dropped_removal(it));
        let named = !repair.ids_with_that_name.is_empty();
        let (caller, is_dry_run) = (repair.caller.as_deref(), repair.outcome == "dry-run");
        // Text fields are logged as strings, which escapes what callers put in them.
        macro_rules! log {
            ($level:ident, $message:literal) => {
                tracing::$level!(
                    kind = repair.kind,
                    reason = repair.reason,
                    outcome = repair.outcome,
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
                    remedy = repair.remedy,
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
        match repair.outcome {
            "unneeded" => return log!(debug, "nothing to repair"),
            _ if repair.skipped.contains(&"expired") => {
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
    pub fn recent(&self) -> Vec<Repair> {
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
