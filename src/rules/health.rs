//! Whether background work may remove an instance, going by its checks.
//! Maintenance is no evidence against an instance, and nor is a check that has not yet run.

use std::collections::BTreeMap;
use std::time::Duration;

use super::absence::{LONGEST_RELOAD, SETTLES_IN};
use super::facts::Query;
use super::intent::{Agent, NodeRoute};
use super::situation::Situation;
use super::step::Flow;
use crate::consul::{Check, Identity};
use crate::model::{Id, Instance, Key, Kind};

/// How long a check is given to report.
const LONGEST_WAIT: Duration = Duration::from_secs(10 * 60);
/// The agent starts its timers a little after it starts answering.
const MARGIN: Duration = Duration::from_millis(500);

/// Where check output is discarded, this is how long a check of unknown interval is given.
const USUAL_INTERVAL: Duration = Duration::from_secs(60);
/// Consul's default timeout for a TCP, HTTP or gRPC check.
const USUAL_TIMEOUT: Duration = Duration::from_secs(10);

/// Ordered so that the greatest is the most cautious.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Health {
    /// It has no checks, or one is critical.
    Removable,
    /// A check may still be in the state that it started in.
    Undecided,
    Healthy,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Checks {
    Running,
    /// The agent may have restarted them.
    Restarted,
}

/// Judges an instance on a live agent. The agent would take a nested sidecar along, so its health counts too.
pub fn judge(s: &Situation, agent: Agent, instance: &Instance, state: Checks) -> Flow<Health> {
    let (sighting, mut health) = (s.sighting(agent, &instance.id)?, Health::Removable);
    let may_be_reloading = sighting.steady_for < SETTLES_IN || s.age(s.intent.since) < SETTLES_IN;
    let ids = [instance.id.clone(), instance.id.nested_sidecar()];
    let in_catalog = ids
        .iter()
        .filter_map(|id| Some(Query::EntryChecks(s.intent.site.node.clone()?, id.clone())));
    let others = in_catalog.chain([Query::ServiceChecks(agent, ids[1].clone())]);
    s.read_together(Query::ServiceChecks(agent, ids[0].clone()), others)?;
    for id in ids {
        let checks = s.read::<Vec<Check>>(Query::ServiceChecks(agent, id.clone()))?;
        let settle_times = settle_times(s, &s.intent.key.neighbour(&id), checks);
        let checks =
            &*with_discarded_output(s, agent, checks, &settle_times, sighting.answering_for)?;
        health = health.max(match state {
            Checks::Running => while_running(checks, sighting.answering_for),
            Checks::Restarted => after_restart(checks, &settle_times, sighting.answering_for),
        });
        // A reload brings checks back after their services, so one that the catalog or the ledger has may be on its way.
        if let (Some(node), Health::Removable) = (s.intent.site.node.clone(), health) {
            let is_missing = |id: &String| checks.iter().all(|it| it.id != *id);
            let in_catalog = s.read::<Vec<Check>>(Query::EntryChecks(node, id))?;
            let is_expected = in_catalog
                .iter()
                .any(|it| is_missing(&it.id) && !it.is_maintenance())
                || may_be_reloading && settle_times.keys().any(is_missing);
            if is_expected && sighting.answering_for.min(s.age(s.intent.since)) < LONGEST_RELOAD {
                health = Health::Undecided;
            }
        }
    }
    Ok(health)
}

/// Under `discard_check_output` no check ever shows that it has run, so one that has had the time is taken to have.
fn with_discarded_output(
    s: &Situation,
    agent: Agent,
    checks: &[Check],
    settle_times: &BTreeMap<String, Duration>,
    watched: Duration,
) -> Flow<Vec<Check>> {
    let mut checks = checks.to_vec();
    let is_silent = !checks.is_empty() && checks.iter().all(|it| !it.has_run());
    if is_silent
        && s.try_read::<Identity>(Query::Identity(agent))?
            .is_ok_and(|it| it.value.discards_check_output)
    {
        let time_of = |check: &Check| {
            settle_times
                .get(&check.id)
                .unwrap_or(&USUAL_INTERVAL)
                .saturating_add(USUAL_TIMEOUT)
        };
        checks
            .iter_mut()
            .filter(|it| watched >= time_of(it))
            .for_each(Check::assume_it_has_run);
    }
    Ok(checks)
}

/// For `--spare-healthy`. Either the agent or the catalog may speak for the instance.
pub fn may_be_healthy(s: &Situation, site: &NodeRoute, instance: &Instance) -> Flow<bool> {
    if let Some(agent) = site.agent {
        let checks = s.read::<Vec<Check>>(Query::ServiceChecks(agent, instance.id.clone()))?;
        if !checks.is_empty() {
            return Ok(while_running(checks, Duration::ZERO) != Health::Removable);
        }
    }
    let Some(node) = site.node.clone() else {
        return Ok(false);
    };
    Ok(is_healthy(s.read::<Vec<Check>>(Query::EntryChecks(
        node,
        instance.id.clone(),
    ))?))
}

/// Consul does not say what a check's TTL is, so the ledger has to.
fn settle_times(s: &Situation, service: &Key, checks: &[Check]) -> BTreeMap<String, Duration> {
    let check_key = |check: &Check| {
        Some(Key {
            kind: Kind::Check,
            id: Id::new(&check.id)?,
            ..service.clone()
        })
    };
    let keys = [service.clone()]
        .into_iter()
        .chain(checks.iter().filter_map(check_key));
    keys.filter_map(|key| s.tables.ledger.get(&key))
        .flat_map(|entry| entry.check_settle_times.clone())
        .collect()
}

/// It has at least one check, and none is critical but for maintenance.
pub fn is_healthy<'a>(checks: impl IntoIterator<Item = &'a Check>) -> bool {
    let mut checks = checks
        .into_iter()
        .filter(|it| !it.is_maintenance())
        .peekable();
    checks.peek().is_some() && checks.all(|it| !it.is_critical() || it.mirrors_maintenance())
}

/// For an agent that came back `watched` ago. Its checks restart critical, or
/// with a saved status, whatever the instance is doing. `settle_times` has the
/// time that each needs, where that is known. A probe can outlast its interval,
/// so all but a known TTL must also be seen to have run.
fn after_restart(
    checks: &[Check],
    settle_times: &BTreeMap<String, Duration>,
    watched: Duration,
) -> Health {
    let has_reported = |check: &Check| check.has_run() || watched >= LONGEST_WAIT;
    let has_settled = |check: &Check| match settle_times.get(&check.id) {
        Some(time) => {
            watched >= time.saturating_add(MARGIN) && (check.is_ttl() || has_reported(check))
        }
        None => has_reported(check),
    };
    match checks.iter().filter(|it| it.is_active()).all(has_settled) {
        true => while_running(checks, watched),
        false => Health::Undecided,
    }
}

/// For an agent that has not been seen to restart. It may have all the same,
/// so a check that is critical only because it has never run is waited for.
pub fn while_running(checks: &[Check], watched: Duration) -> Health {
    let is_yet_to_run = |check: &Check| {
        check.is_critical() && !check.is_maintenance() && !check.is_ttl() && !check.has_run()
    };
    if is_healthy(checks) {
        Health::Healthy
    } else if checks.iter().any(is_yet_to_run) && watched < LONGEST_WAIT {
        Health::Undecided
    } else {
        Health::Removable
    }
}

#[cfg(test)]
mod tests {
    use super::{Health::*, *};

    fn check(kind: &str, status: &str, output: &str) -> [Check; 1] {
        [Check {
            id: "c".into(),
            kind: kind.into(),
            status: status.into(),
            output: output.into(),
            ..Check::default()
        }]
    }

    fn judge(checks: &[Check], settle_time: Option<u64>, watched: u64) -> Health {
        let times = settle_time
            .map(|it| ("c".to_owned(), Duration::from_secs(it)))
            .into_iter()
            .collect();
        after_restart(checks, &times, Duration::from_secs(watched))
    }

    #[test]
    fn an_instance_without_checks_goes_at_once() {
        assert_eq!(judge(&[], None, 0), Removable);
        assert_eq!(while_running(&[], Duration::ZERO), Removable);
    }

    #[test]
    fn neither_status_counts_until_the_check_has_had_its_time() {
        for (status, in_the_end) in [
            ("critical", Removable),
            ("passing", Healthy),
            ("warning", Healthy),
        ] {
            assert_eq!(
                judge(&check("ttl", status, "saved"), Some(30), 30),
                Undecided
            );
            assert_eq!(
                judge(&check("ttl", status, "saved"), Some(30), 31),
                in_the_end
            );
        }
    }

    #[test]
    fn maintenance_is_no_evidence() {
        let [passing] = check("ttl", "passing", "");
        let maintenance = Check {
            id: "_service_maintenance:web".into(),
            ..check("maintenance", "critical", "")[0].clone()
        };
        let alias = |name: &str| {
            check(
                "alias",
                "critical",
                &format!("Aliased check {name:?} failing: "),
            )[0]
            .clone()
        };
        for (checks, expected) in [
            (vec![passing.clone(), maintenance.clone()], Healthy),
            (vec![maintenance.clone()], Removable),
            (
                vec![
                    check("ttl", "critical", "TTL expired")[0].clone(),
                    maintenance,
                ],
                Removable,
            ),
            (vec![alias("Service Maintenance Mode")], Healthy),
            (vec![alias("Node Maintenance Mode")], Healthy),
            (vec![passing, alias("Service 'web' check")], Removable),
        ] {
            assert_eq!(
                while_running(&checks, Duration::ZERO),
                expected,
                "{checks:?}"
            );
        }
    }

    #[test]
    fn a_probe_that_outlasts_its_interval_is_waited_for() {
        assert_eq!(judge(&check("http", "critical", ""), Some(1), 9), Undecided);
        assert_eq!(
            judge(&check("http", "passing", "200 OK"), Some(1), 9),
            Healthy
        );
    }

    #[test]
    fn a_check_of_unknown_interval_must_be_seen_to_run() {
        assert_eq!(judge(&check("tcp", "critical", ""), None, 599), Undecided);
        assert_eq!(judge(&check("tcp", "critical", ""), None, 600), Removable);
        assert_eq!(
            judge(&check("tcp", "critical", "refused"), None, 0),
            Removable
        );
        assert_eq!(
            judge(&check("ttl", "passing", "saved"), None, 599),
            Undecided
        );
        assert_eq!(
            judge(&check("ttl", "critical", "TTL expired"), None, 0),
            Removable
        );
        assert_eq!(
            while_running(&check("http", "critical", ""), Duration::ZERO),
            Undecided
        );
    }
}
