//! What the shim remembers of instances, and when it forgets.

use std::collections::HashMap;
use std::time::Duration;

use jiff::Timestamp;

use super::Repairer;
use super::job::{Job, Site};
use crate::model::{Id, Instance, Key, Kind, NodeName, Scope};
use crate::store::{Entry, Full, Recent};

/// For how long a repeated deregister succeeds.
const RECENT: Duration = Duration::from_secs(10 * 60);

/// The upstream's services as the watcher last listed them.
#[derive(Default)]
pub struct Snapshot {
    pub asked_at: Timestamp,
    pub instances: HashMap<Id, Instance>,
}

/// Zero if the clock has been set back past `then`.
pub fn age(then: Timestamp) -> Duration {
    Timestamp::now().duration_since(then).try_into().unwrap_or_default()
}

impl Repairer {
    pub fn set_snapshot(&self, snapshot: Snapshot) {
        *self.snapshot.lock() = snapshot;
    }

    /// How many services the upstream had when it was last listed.
    pub(super) fn snapshot_size(&self) -> usize {
        self.snapshot.lock().instances.len()
    }

    pub fn is_in_snapshot(&self, key: &Key, instance: &Instance) -> bool {
        self.is_watched(key) && self.snapshot.lock().instances.get(&key.id).is_some_and(|it| instance.describes(it))
    }

    pub fn is_watched(&self, key: &Key) -> bool {
        key.kind == Kind::Service && key.scope == Scope::default() && self.is_local(&key.node)
    }

    /// The best knowledge of an instance when Consul cannot be asked.
    pub(super) fn remembered(&self, key: &Key) -> Option<Instance> {
        let entry = self.store.ledger.get(key);
        let snapshot = self.snapshot.lock();
        let is_newer = entry.as_ref().is_none_or(|it| it.registered_at < snapshot.asked_at);
        let listed = snapshot.instances.get(&key.id).filter(|_| is_newer && self.is_watched(key));
        listed.cloned().or(entry.map(|it| it.instance))
    }

    /// Both sides of every seen link that this instance is part of.
    pub(super) fn seen_family(&self, key: &Key, instance: &Instance) -> Vec<Instance> {
        let links = self.store.links.collect(|other, link| {
            let related = other.neighbour(&key.id) == *key && link.destination.id == *instance.family_id();
            related.then(|| [link.proxy.clone(), link.destination.clone()])
        });
        links.into_iter().flatten().collect()
    }

    /// Forgets the seen links that this instance is a side of. Says whether there were any.
    pub fn end_links(&self, key: &Key) -> bool {
        let links = &self.store.links;
        let as_destination =
            links.remove_where(|other, link| link.destination.id == key.id && other.neighbour(&key.id) == *key);
        links.remove(key).is_some() || !as_destination.is_empty()
    }

    pub(super) fn note_registered(&self, key: &Key, entry: Entry) {
        self.store.recent.remove(key);
        if self.store.ledger.insert(key.clone(), entry) == Err(Full) {
            self.journal.table_is_full("ledger", "--max-ledger");
        }
    }

    /// Notes a removal whose outcome is not known. A record only counts while
    /// the instance is absent, so a wrong one does no harm. Says whether it is new.
    pub(super) fn note_removal_under_way(&self, key: &Key) -> bool {
        let is_new = self.recent(key).is_none();
        if is_new {
            self.note_recent(key, false);
        }
        is_new
    }

    pub(super) fn note_removed(&self, key: &Key, at_agent: bool) {
        self.note_recent(key, at_agent || self.left_its_agent(key));
        if at_agent && self.is_watched(key) {
            self.snapshot.lock().instances.remove(&key.id);
        }
    }

    pub(super) fn removed_from(&self, key: &Key) -> Vec<NodeName> {
        let records = self.store.recent.namesakes(key).into_iter();
        let recorded = records.filter(|(_, it)| age(it.removed_at) < RECENT).map(|(node, _)| node);
        let unrecorded = self.store.ledger.get(key).filter(|it| self.may_have_left_unrecorded(it));
        recorded.chain(unrecorded.map(|_| key.node.clone())).collect()
    }

    /// A crash loses the last moment's removals, and those are the ones that
    /// clients repeat. Such an instance's entry is still there, and stands in.
    fn may_have_left_unrecorded(&self, entry: &Entry) -> bool {
        entry.at_agent && entry.registered_at < self.started_at && age(self.started_at) < RECENT
    }

    /// Drops the entry of an instance that has gone without the shim seeing it go.
    pub fn drop_entry(&self, key: &Key) {
        if self.store.ledger.remove(key).is_some_and(|it| self.may_have_left_unrecorded(&it)) {
            self.note_removal_under_way(key);
        }
    }

    pub(super) fn left_its_agent(&self, key: &Key) -> bool {
        self.recent(key).is_some_and(|it| it.at_agent)
    }

    pub fn forget_old_removals(&self) {
        self.store.recent.remove_where(|_, it| age(it.removed_at) >= RECENT);
    }

    fn recent(&self, key: &Key) -> Option<Recent> {
        self.store.recent.get(key).filter(|it| age(it.removed_at) < RECENT)
    }

    fn note_recent(&self, key: &Key, at_agent: bool) {
        let table = &self.store.recent;
        let note = || table.insert(key.clone(), Recent { removed_at: Timestamp::now(), at_agent });
        if key.kind == Kind::Check || note().is_ok() {
            return;
        }
        // Dropping the oldest tenth at once keeps the scan rare.
        self.journal.table_is_full("recent", "--max-recent");
        let mut times = table.collect(|_, it| Some(it.removed_at));
        times.sort_unstable();
        let kept = table.limit() - table.limit().div_ceil(10);
        if let Some(&cutoff) = times.iter().rev().nth(kept) {
            table.remove_where(|_, it| it.removed_at <= cutoff);
        }
        let _ = note();
    }
}

impl Job<'_> {
    /// Drops what is kept about an instance that has gone for good.
    pub fn forget(&self, site: &Site, kind: Kind, instance: &Instance) {
        let (key, store) = (self.key(site, kind, instance), &self.repairer.store);
        if self.repairer.policy.dry_run || self.is_superseded(&key) {
            return;
        }
        store.leases.remove(&key.folded());
        let left_agent = self.repairer.left_its_agent(&key);
        let verified = self.unverified.lock().iter().all(|(_, it)| it.id != instance.id);
        if left_agent && verified {
            store.pending.remove(&key);
        }
        // An agent that has not heard of the removal restores the instance, and the entry is needed then.
        if store.ledger.get(&key).is_some_and(|it| left_agent || !it.at_agent) {
            store.ledger.remove(&key);
        }
    }
}
