//! Owner protection: a catalog register gives its caller a lease on the instance.
//! The catalog ignores letter case, so leases do too.

use std::time::Duration;

use crate::clock::Moment;
use crate::model::{Key, Kind, NodeKey, Scope};
use crate::rules::intent::Caller;
use crate::rules::policy::Policy;
use crate::store::{Change, Lease, Tables};

/// The most callers that are remembered for one instance.
const MAX_OWNERS: usize = 8;

/// How long the last lease of anyone but `caller` still runs.
fn held_against(policy: &Policy, lease: &Lease, caller: Caller, now: Moment) -> Option<Duration> {
    let others = lease
        .owners
        .iter()
        .filter(|(owner, _)| Some(*owner) != caller.owner);
    others
        .filter_map(|(_, renewed_at)| policy.owner_lease?.checked_sub(renewed_at.age(now)))
        .max()
}

pub fn take_lease(
    policy: &Policy,
    tables: &Tables,
    key: &Key,
    caller: Caller,
    now: Moment,
) -> Option<Change> {
    let owner = policy.owner_lease.and(caller.owner)?;
    let key = key.folded();
    let others = tables
        .leases
        .get(&key)
        .into_iter()
        .flat_map(|it| &it.owners)
        .filter(|(other, _)| *other != owner);
    let owners = [(owner, now)]
        .into_iter()
        .chain(others.copied())
        .take(MAX_OWNERS)
        .collect();
    Some(Change::Lease(key, Some(Lease { owners })))
}

pub fn lease_of_another(
    policy: &Policy,
    tables: &Tables,
    key: &Key,
    caller: Caller,
    now: Moment,
) -> Option<Duration> {
    let lease = tables
        .leases
        .get(&key.folded())
        .filter(|_| key.kind == Kind::Service)?;
    held_against(policy, lease, caller, now)
}

/// How long another caller's instances keep a whole node from being removed.
pub fn leases_on_node(
    policy: &Policy,
    tables: &Tables,
    scope: &Scope,
    node: &NodeKey,
    caller: Caller,
    now: Moment,
) -> Option<Duration> {
    // A node spans namespaces.
    let is_on_node = |key: &Key| {
        key.node == *node
            && key.scope.datacenter == scope.datacenter
            && key.scope.partition == scope.partition
    };
    tables
        .leases
        .iter()
        .filter(|(key, _)| is_on_node(key))
        .filter_map(|(_, it)| held_against(policy, it, caller, now))
        .max()
}

pub fn has_ended(policy: &Policy, lease: &Lease, now: Moment) -> bool {
    held_against(policy, lease, Caller::default(), now).is_none()
}
