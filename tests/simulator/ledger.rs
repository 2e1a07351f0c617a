//! The calls of this round, and what the shim has had the chance to know.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::time::Duration;

use bytes::Bytes;
use http::Request;

use super::clients::Order;
use super::consul::Local;
use super::network::CallNumber;

pub const ACTIONS: [&str; 8] = [
    "linked",
    "catalog",
    "fallback-token",
    "routed",
    "retried",
    "already-removed",
    "queued",
    "partial",
];
/// For the shim to act on what it has been told, or for a check's status to stop being news.
pub const MOMENT: Duration = Duration::from_millis(500);

#[derive(Default)]
pub struct Ledger {
    /// This round's.
    pub calls: Vec<Call>,
    /// By serial, when the call began that registered an instance through the shim and got 200.
    pub registered_through_shim: BTreeMap<u64, Duration>,
    /// By serial, when the watcher was first shown an instance of its agent.
    pub listed: BTreeMap<u64, Duration>,
    /// By serial, when the shim was last shown a passing check that it had reason to believe.
    pub shown_healthy: BTreeMap<u64, Duration>,
    /// By node and ID, how many instances had left when the shim last sent a read of that family's entries.
    pub entries_read_after: BTreeMap<(String, String), usize>,
    /// The IDs that the shim cannot have missed on its own node.
    pub ties: BTreeMap<String, Duration>,
    pub ever_registered: BTreeSet<String>,
    pub ever_asked_for: BTreeSet<String>,
    pub killed_at: Option<Duration>,
    /// When this life of the shim was first shown a whole list of its agent.
    pub has_whole_list_since: Option<Duration>,
    /// When the disk was failing.
    pub unsaved: Vec<Range<Duration>>,
    /// Those of these times whose changes a kill has lost.
    pub forgotten: Vec<Range<Duration>>,
    /// By serial, when the call began that registered an instance in such a time.
    pub forgotten_registers: BTreeMap<u64, Duration>,
    /// The IDs whose failing check was taken away around the shim.
    pub reprieved: BTreeSet<String>,
    /// The IDs that the shim itself has removed at an agent, and when.
    pub removed_by_shim: Vec<(String, Duration)>,
    /// The IDs that the shim has ejected in place of removing them.
    pub links_ejected: BTreeSet<String>,
    /// By node.
    pub wiped_at: BTreeMap<&'static str, Duration>,
}

pub struct Call {
    pub order: Order,
    pub began: Duration,
    pub ended: Option<Duration>,
    /// Zero if there was no answer.
    pub status: u16,
    pub summary: String,
    /// The family as the call found it.
    pub found: Vec<Local>,

    /// How many instances had left by then.
    pub departures: usize,
    /// The IDs of that family whose catalog entry was of an earlier definition, or an earlier machine, then.
    pub outdated: Vec<String>,
    pub forwarded: u32,
    pub was_delayed: bool,
    /// Its agent had not got over a reload that failed.
    pub met_failed_reload: bool,
    /// That reload had failed too lately for the shim to know.
    pub raced_failed_reload: bool,
    pub consuls_reply: Option<(u16, Bytes)>,
    /// The instances that the caller's own request added or removed.
    pub changed: Vec<u64>,
    /// How many instances had left once that request had been served.
    pub served_after: usize,
}

impl Ledger {
    pub fn has_had(&self, id: &str) -> bool {
        self.ever_registered.contains(id)
    }

    /// Whether what the shim noted of this call was lost with a failing disk.
    pub fn is_forgotten(&self, call: &Call) -> bool {
        // A repair goes on for up to two minutes after its reply.
        self.forgotten.iter().any(|lost| {
            call.began <= lost.end && call.ended.is_none_or(|at| at + 240 * MOMENT >= lost.start)
        })
    }

    pub fn has_raced_a_failed_reload(&self, call: &Call) -> bool {
        self.calls
            .iter()
            .any(|it| it.order.id == call.order.id && it.raced_failed_reload && it.may_follow(call))
    }

    /// The shim is killed, and `failing` is since when its disk has failed.
    pub fn note_kill(&mut self, now: Duration, failing_since: Option<Duration>) {
        (self.killed_at, self.has_whole_list_since) = (Some(now), None);
        let lately = self
            .unsaved
            .last()
            .filter(|it| it.end + MOMENT > now)
            .map(|it| it.start);
        let Some(since) = lately.or(failing_since).map(|it| it.saturating_sub(MOMENT)) else {
            return self.listed.retain(|_, at| *at + MOMENT <= now);
        };
        self.forgotten.push(since..now);
        self.listed.retain(|_, at| *at < since);
        self.ties.retain(|_, at| *at < since);
        let lost = self
            .calls
            .iter()
            .filter(|it| it.ended.is_none_or(|at| at >= since))
            .flat_map(|it| &it.changed);
        self.forgotten_registers
            .extend(lost.filter_map(|serial| self.registered_through_shim.remove_entry(serial)));
    }

    pub fn note_delay(&mut self, request: &Request<Bytes>) {
        self.call_of(request)
            .into_iter()
            .for_each(|call| call.was_delayed = true);
    }

    pub fn call_of(&mut self, request: &Request<Bytes>) -> Option<&mut Call> {
        self.calls
            .get_mut(request.extensions().get::<CallNumber>()?.0)
    }

    /// Whether the shim has had every chance to know of this instance.
    pub fn is_known(&self, local: &Local, now: Duration) -> bool {
        let serial = local.service.serial;
        self.registered_through_shim.contains_key(&serial)
            || self
                .listed
                .get(&serial)
                .is_some_and(|at| *at + MOMENT <= now)
    }

    /// The deregisters of `id`, by callers with the right, that did not end before `local` was registered through the shim.
    pub fn asks<'l>(&'l self, id: &'l str, local: &Local) -> impl Iterator<Item = &'l Call> {
        let registered = self
            .registered_through_shim
            .get(&local.service.serial)
            .copied();
        let is_later = move |call: &&Call| {
            registered
                .zip(call.ended)
                .is_none_or(|(registered, ended)| registered <= ended)
        };
        self.calls
            .iter()
            .filter(move |it| it.order.id == id && it.order.is_rightful && !it.order.is_register())
            .filter(is_later)
    }

    pub fn is_asked_for(&self, local: &Local) -> bool {
        self.asks(&local.service.id, local).next().is_some()
    }
}

impl Call {
    pub fn says(&self, word: &str) -> bool {
        self.summary.split(", ").any(|it| it == word)
    }

    /// An old agent says 200 of an unknown ID too, which is no claim of the shim's.
    pub fn is_acknowledged(&self) -> bool {
        self.status == 200
            && (!self.changed.is_empty() || ACTIONS[..7].iter().any(|it| self.says(it)))
    }

    /// Whether Consul may have got this call after `other` began.
    pub fn may_follow(&self, other: &Self) -> bool {
        self.was_delayed || self.ended.is_none_or(|at| at >= other.began)
    }

    pub fn subject(&self) -> Option<&Local> {
        self.found.iter().find(|it| it.service.id == self.order.id)
    }

    /// What fan-out must take along.
    pub fn links(&self) -> Vec<&Local> {
        let (proxies, destination): (Vec<_>, Vec<_>) = self
            .found
            .iter()
            .partition(|it| it.service.destination.is_some());
        match self.subject() {
            Some(subject) if subject.service.destination.is_none() => proxies,
            Some(_) if proxies.len() == 1 => destination,
            _ => Vec::new(),
        }
    }
}
