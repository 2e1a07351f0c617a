//! Whether background work may remove an instance, going by its checks.
//! Maintenance is no evidence against an instance, and nor is a check that has not yet run.

use std::collections::BTreeMap;
use std::time::Duration;

use super::absence::{LONGEST_RELOAD, SETTLES_IN, Sighting};
use crate::consul::Check;
use crate::model::{Id, Key};
use crate::store::Tables;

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

/// The checks of one instance on a live agent.
pub struct Checks {
    pub on_agent: Vec<Check>,
    pub in_catalog: Vec<Check>,
    /// By check ID, where that is known, how long each needs after a restart to reach its true state.
    pub settle_times: BTreeMap<String, Duration>,
    pub may_have_restarted: bool,
    /// Under `discard_check_output` no check ever shows that it has run.
    pub is_output_discarded: bool,
}

/// `age` is for how long the instance has been in question.
pub fn judge(mut checks: Checks, sighting: Sighting, age: Duration) -> Health {
    let watched = sighting.answering_for;
    for check in checks
        .on_agent
        .iter_mut()
        .filter(|_| checks.is_output_discarded)
    {
        let interval = checks
            .settle_times
            .get(&check.id)
            .unwrap_or(&USUAL_INTERVAL);
        if watched >= interval.saturating_add(USUAL_TIMEOUT) {
            check.assume_it_has_run();
        }
    }
    let health = match checks.may_have_restarted {
        true => after_restart(&checks.on_agent, &checks.settle_times, watched),
        false => while_running(&checks.on_agent, watched),
    };
    // A reload brings checks back after their services, so one that the catalog or the ledger has may be on its way.
    let is_missing = |id: &String| checks.on_agent.iter().all(|check| check.id != *id);
    let may_be_reloading = sighting.steady_for.min(age) < SETTLES_IN;
    let is_expected = checks
        .in_catalog
        .iter()
        .any(|check| is_missing(&check.id) && !check.is_maintenance())
        || may_be_reloading && checks.settle_times.keys().any(is_missing);
    match is_expected && watched.min(age) < LONGEST_RELOAD {
        true => health.max(Health::Undecided),
        false => health,
    }
}

/// Consul does not say what a check's TTL is, so the ledger has to.
pub fn settle_times(
    tables: &Tables,
    service: &Key,
    checks: &[Check],
) -> BTreeMap<String, Duration> {
    let of_checks = checks
        .iter()
        .filter_map(|check| Some(service.check(&Id::new(&check.id)?)));
    let entries = [service.clone()]
        .into_iter()
        .chain(of_checks)
        .filter_map(|key| tables.record(&key).ledger.as_ref());
    entries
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
