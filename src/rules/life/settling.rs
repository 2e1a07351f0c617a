//! When an instance's checks can be believed. They start again with their agent, a reload
//! takes them away for a while, and each needs its interval to notice a change.

use std::collections::BTreeMap;
use std::time::Duration;

use super::absence::{LONGEST_RELOAD, SETTLES_IN, Sighting};
use super::alive::{Life, test_of_life};
use crate::consul::Check;
use crate::model::{Id, Key, Probe};
use crate::store::Tables;

/// How long a check is given to report.
const LONGEST_WAIT: Duration = Duration::from_secs(10 * 60);
/// The agent starts its timers a little after it starts answering.
const MARGIN: Duration = Duration::from_millis(500);
/// This is how long a check of unknown interval is given, if its output cannot show that it has run.
const USUAL_INTERVAL: Duration = Duration::from_secs(60);
/// Consul's default timeout for a TCP, HTTP or gRPC check.
const USUAL_TIMEOUT: Duration = Duration::from_secs(10);

/// By check ID, where that is known, how long each needs to reach its true state.
pub type SettleTimes = BTreeMap<String, Duration>;

/// The checks of one instance on a live agent.
pub struct Checks {
    pub on_agent: Vec<Check>,
    pub in_catalog: Vec<Check>,
    pub settle_times: SettleTimes,
    pub may_have_restarted: bool,
    /// Under `discard_check_output` no check ever shows that it has run.
    pub is_output_discarded: bool,
}

/// The test of life, which without an open port is undecided until the checks
/// can be believed. `age` is for how long the instance has been in question.
pub fn judge(mut checks: Checks, port: Probe, sighting: Sighting, age: Duration) -> Life {
    let watched = sighting.answering_for;
    for check in checks
        .on_agent
        .iter_mut()
        .filter(|_| checks.is_output_discarded)
    {
        if watched >= time_to_run(check, &checks.settle_times) {
            check.assume_it_has_run();
        }
    }
    let mut own = checks.on_agent.iter().filter(|check| check.is_active());
    let is_starting = checks.may_have_restarted
        && !own.all(|check| has_settled(check, &checks.settle_times, watched));
    let life = match test_of_life(&checks.on_agent, port) {
        _ if is_starting => test_of_life([], port).max(Life::Undecided),
        Life::Undecided if watched >= LONGEST_WAIT => Life::Dead,
        life => life,
    };
    // A reload brings checks back after their services, so one that the catalog or the ledger has may be on its way.
    let is_missing = |id: &String| checks.on_agent.iter().all(|check| check.id != *id);
    let may_be_reloading = sighting.steady_for.min(age) < SETTLES_IN;
    let is_listed = |check: &Check| !check.is_maintenance() && !check.is_shims_own();
    let is_expected = checks
        .in_catalog
        .iter()
        .any(|check| is_missing(&check.id) && is_listed(check))
        || may_be_reloading && checks.settle_times.keys().any(is_missing);
    match is_expected && watched.min(age) < LONGEST_RELOAD {
        true => life.max(Life::Undecided),
        false => life,
    }
}

/// An agent takes a nested sidecar along, so one that takes traffic speaks for its parent too.
/// A proxy serves nothing by itself, so its port does not count, and nor does one check among failing ones.
pub fn judge_sidecar(checks: Checks, sighting: Sighting, age: Duration) -> Life {
    let is_failing = |check: &Check| {
        check.is_critical() && !check.is_maintenance() && !check.mirrors_maintenance()
    };
    let takes_traffic = !checks.on_agent.iter().any(is_failing);
    match judge(checks, Probe::Unknown, sighting, age) {
        Life::Alive if !takes_traffic => Life::Dead,
        life => life,
    }
}

/// The checks that have had the time to notice something that happened this long ago.
pub fn run_within<'a>(
    checks: &'a [Check],
    settle_times: &SettleTimes,
    period: Duration,
) -> impl Iterator<Item = &'a Check> {
    checks.iter().filter(move |check| {
        let needs = match (check.is_ttl(), settle_times.get(&check.id)) {
            (true, Some(ttl)) => ttl.saturating_add(MARGIN),
            (true, None) => LONGEST_WAIT,
            (false, _) => time_to_run(check, settle_times),
        };
        period >= needs
    })
}

/// Consul does not say what a check's TTL is, so the ledger has to.
pub fn settle_times(tables: &Tables, service: &Key, checks: &[Check]) -> SettleTimes {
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

fn time_to_run(check: &Check, settle_times: &SettleTimes) -> Duration {
    let interval = settle_times.get(&check.id).unwrap_or(&USUAL_INTERVAL);
    interval.saturating_add(USUAL_TIMEOUT)
}

/// For an agent that came back `watched` ago. Its checks restart critical, or with a saved status, whatever
/// the instance is doing. A probe can outlast its interval, so all but a known TTL must also be seen to have run.
fn has_settled(check: &Check, settle_times: &SettleTimes, watched: Duration) -> bool {
    let has_reported = check.has_run() || watched >= LONGEST_WAIT;
    match settle_times.get(&check.id) {
        Some(time) => watched >= time.saturating_add(MARGIN) && (check.is_ttl() || has_reported),
        None => has_reported,
    }
}

#[cfg(test)]
mod tests {
    use super::{Life::*, *};

    fn check(kind: &str, status: &str, output: &str) -> Check {
        Check {
            id: "c".into(),
            kind: kind.into(),
            status: status.into(),
            output: output.into(),
            ..Check::default()
        }
    }

    fn after_a_restart(
        on_agent: Vec<Check>,
        settle_time: Option<u64>,
        watched: u64,
    ) -> (Checks, Sighting) {
        let checks = Checks {
            on_agent,
            in_catalog: Vec::new(),
            settle_times: SettleTimes::from_iter(
                settle_time.map(|it| ("c".into(), Duration::from_secs(it))),
            ),
            may_have_restarted: true,
            is_output_discarded: false,
        };
        let sighting = Sighting {
            answering_for: Duration::from_secs(watched),
            ..Sighting::default()
        };
        (checks, sighting)
    }

    #[test]
    fn after_a_restart_no_status_counts_until_the_check_has_had_its_time() {
        for ((kind, status, output), settle_time, watched, expected) in [
            (("ttl", "critical", "saved"), Some(30), 30, Undecided),
            (("ttl", "critical", "saved"), Some(30), 31, Dead),
            (("ttl", "passing", "saved"), Some(30), 30, Undecided),
            (("ttl", "passing", "saved"), Some(30), 31, Alive),
            (("ttl", "warning", "saved"), Some(30), 31, Alive),
            // A probe can outlast its interval.
            (("http", "critical", ""), Some(1), 9, Undecided),
            (("http", "passing", "200 OK"), Some(1), 9, Alive),
            // One of unknown interval must be seen to run.
            (("tcp", "critical", ""), None, 599, Undecided),
            (("tcp", "critical", ""), None, 600, Dead),
            (("tcp", "critical", "refused"), None, 0, Dead),
            (
                ("tcp", "critical", "TCP connect web:80: Success"),
                None,
                0,
                Undecided,
            ),
            (("ttl", "passing", "saved"), None, 599, Undecided),
            (("ttl", "critical", "TTL expired"), None, 0, Dead),
        ] {
            let (checks, sighting) =
                after_a_restart(vec![check(kind, status, output)], settle_time, watched);
            assert_eq!(
                judge(checks, Probe::Refused, sighting, Duration::MAX),
                expected,
                "{kind} {status} {output} {watched}"
            );
        }
        let (none, sighting) = after_a_restart(Vec::new(), None, 0);
        assert_eq!(judge(none, Probe::Refused, sighting, Duration::MAX), Dead);
    }

    #[test]
    fn a_sidecar_speaks_for_its_parent_only_if_nothing_but_maintenance_keeps_it_out_of_traffic() {
        for (mirrored, expected) in [
            ("Service Maintenance Mode", Alive),
            ("Node Maintenance Mode", Alive),
            ("Service 'web' check", Dead),
        ] {
            let alias = check(
                "alias",
                "critical",
                &format!("Aliased check {mirrored:?} failing: "),
            );
            let (checks, sighting) =
                after_a_restart(vec![check("tcp", "passing", "ok"), alias], None, 9);
            assert_eq!(
                judge_sidecar(checks, sighting, Duration::MAX),
                expected,
                "{mirrored}"
            );
        }
    }
}
