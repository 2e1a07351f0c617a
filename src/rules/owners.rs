//! Owner protection: a catalog register gives its caller a lease on the instance.
//! The catalog ignores letter case, so leases do too.

use std::time::Duration;

use jiff::Timestamp;

use super::intent::Caller;
use super::policy::Policy;
use super::situation::Situation;
use crate::model::{Key, Kind, NodeKey, Scope, age};
use crate::store::{Change, Lease, Tables};

/// The most callers that are remembered for one instance.
const MAX_OWNERS: usize = 8;

/// How long the last lease of anyone but `caller` still runs.
fn held_against(
    policy: &Policy,
    lease: &Lease,
    caller: Caller,
    now: Timestamp,
) -> Option<Duration> {
    let others = lease
        .owners
        .iter()
        .filter(|(owner, _)| Some(*owner) != caller.owner);
    others
        .filter_map(|(_, renewed_at)| policy.owner_lease?.checked_sub(age(*renewed_at, now)))
        .max()
}

pub fn take_lease(
    policy: &Policy,
    tables: &Tables,
    key: &Key,
    caller: Caller,
    now: Timestamp,
) -> Option<Change> {
    let (owner, key) = (policy.owner_lease.and(caller.owner)?, key.folded());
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

pub fn lease_of_another(s: &Situation, key: &Key) -> Option<Duration> {
    let lease = s
        .tables
        .leases
        .get(&key.folded())
        .filter(|_| key.kind == Kind::Service)?;
    held_against(s.policy, lease, s.intent.caller, s.now)
}

/// How long another caller's instances keep a whole node from being removed.
pub fn leases_on_node(
    (policy, tables): (&Policy, &Tables),
    (scope, home): (&Scope, &NodeKey),
    caller: Caller,
    now: Timestamp,
) -> Option<Duration> {
    // A node spans namespaces.
    let is_on_node = |key: &Key| {
        key.home == *home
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

pub fn has_ended(policy: &Policy, lease: &Lease, now: Timestamp) -> bool {
    held_against(policy, lease, Caller::default(), now).is_none()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::rules::scene::{Scene, key};
    use crate::store::Fingerprint;

    #[test]
    fn only_another_callers_running_lease_protects() {
        let another = Caller {
            owner: Some(Fingerprint([9; 16])),
            ..Caller::default()
        };
        for (owner, seconds_ago, expected) in [
            (another, 119, "Protected; skipped=owner-protected"),
            (another, 121, ""),
            (Scene::caller(), 0, ""),
        ] {
            let mut scene = Scene::new("--protect-owners, k8s lists web");
            let then = Scene::now() - Duration::from_secs(seconds_ago);
            scene.commit(Vec::from_iter(take_lease(
                &scene.policy,
                &scene.tables,
                &key("k8s", "WEB"),
                owner,
                then,
            )));
            assert_eq!(scene.run("catalog-deregister web from k8s"), expected);
        }
    }
}
