//! Owner protection: a catalog register gives its caller a lease on the instance.

use std::time::Duration;

use jiff::Timestamp;

use super::Repairer;
use super::memory::age;
use crate::model::{Key, Kind, NodeName, Scope};
use crate::store::{Fingerprint, Full, Lease};

/// The most callers that are remembered for one instance.
const MAX_OWNERS: usize = 8;

/// How long the last lease of anyone but `caller` still runs.
fn held_against(lease: &Lease, caller: Option<Fingerprint>, term: Duration) -> Option<Duration> {
    let others = lease.owners.iter().filter(|(owner, _)| Some(*owner) != caller);
    others.filter_map(|(_, renewed_at)| term.checked_sub(age(*renewed_at))).max()
}

impl Repairer {
    pub(super) fn take_lease(&self, key: &Key, owner: Fingerprint) {
        if self.policy.owner_lease.is_none() {
            return;
        }
        // The catalog ignores letter case, so deregistering `WEB` would remove `web`.
        let key = key.folded();
        let mut lease = self.store.leases.get(&key).unwrap_or_default();
        lease.owners.retain(|(other, _)| *other != owner);
        lease.owners.insert(0, (owner, Timestamp::now()));
        lease.owners.truncate(MAX_OWNERS);
        if self.store.leases.insert(key, lease) == Err(Full) {
            self.journal.table_is_full("leases", "--max-ledger");
        }
    }

    pub(super) fn lease_of_another(&self, key: &Key, caller: Option<Fingerprint>) -> Option<Duration> {
        let term = self.policy.owner_lease.filter(|_| key.kind == Kind::Service)?;
        held_against(&self.store.leases.get(&key.folded())?, caller, term)
    }

    /// How long another caller's instances keep this node from being removed.
    pub(super) fn refuse_node_removal(
        &self,
        scope: &Scope,
        node: &NodeName,
        caller: Option<Fingerprint>,
    ) -> Option<Duration> {
        let term = self.policy.owner_lease?;
        let leases = self.store.leases.collect(|key, lease| {
            // A node spans namespaces.
            let on_node =
                key.node == *node && key.scope.datacenter == scope.datacenter && key.scope.partition == scope.partition;
            on_node.then(|| held_against(lease, caller, term))?
        });
        let remaining = leases.into_iter().max()?;
        let dry_run = self.policy.dry_run;
        tracing::info!(
            node = node.as_str(),
            dry_run,
            "owner protection refuses to remove a node that has another caller's instances"
        );
        (!dry_run).then_some(remaining)
    }

    pub fn forget_old_leases(&self) {
        let term = self.policy.owner_lease.unwrap_or_default();
        self.store.leases.remove_where(|_, lease| held_against(lease, None, term).is_none());
    }
}
