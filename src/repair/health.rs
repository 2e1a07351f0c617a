//! Whether background work may remove an instance, going by its checks. Pure.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::consul::Check;

/// How long a check is given to report.
pub const LONGEST_TURN: Duration = Duration::from_secs(10 * 60);
/// The agent starts its timers a little after it starts answering.
const MARGIN: Duration = Duration::from_millis(500);

/// Ordered so that the greatest is the most cautious.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Health {
    /// It has no checks, or one is critical.
    Removable,
    /// A check may still be in the state that it started in.
    Undecided,
    Healthy,
}

pub fn is_healthy<'a>(checks: impl IntoIterator<Item = &'a Check>) -> bool {
    let mut checks = checks.into_iter().peekable();
    checks.peek().is_some() && !checks.any(Check::is_critical)
}

/// For an agent that came back `watched` ago. Its checks restart critical, or
/// with a saved status, whatever the instance is doing. `turns` has the time
/// that each needs, where that is known. A probe can outlast its interval, so
/// all but a known TTL must also be seen to have run.
pub fn after_restart(checks: &[Check], turns: &BTreeMap<String, Duration>, watched: Duration) -> Health {
    let has_reported = |check: &Check| check.has_run() || watched >= LONGEST_TURN;
    let had_turn = |check: &Check| match turns.get(&check.id) {
        Some(turn) => watched >= turn.saturating_add(MARGIN) && (check.is_ttl() || has_reported(check)),
        None => has_reported(check),
    };
    if !checks.iter().filter(|it| it.is_active()).all(had_turn) {
        Health::Undecided
    } else if is_healthy(checks) {
        Health::Healthy
    } else {
        Health::Removable
    }
}

/// For an agent that has not been seen to restart. It may have all the same,
/// so a check that is critical only because it has never run is waited for.
pub fn steady(checks: &[Check], watched: Duration) -> Health {
    let yet_to_run = |check: &Check| check.is_active() && !check.is_ttl() && !check.has_run();
    if is_healthy(checks) {
        Health::Healthy
    } else if checks.iter().filter(|it| it.is_critical()).any(yet_to_run) && watched < LONGEST_TURN {
        Health::Undecided
    } else {
        Health::Removable
    }
}

#[cfg(test)]
mod tests {
    use super::{Health::*, *};

    fn check(kind: &str, status: &str, output: &str) -> [Check; 1] {
        [Check { id: "c".into(), kind: kind.into(), status: status.into(), output: output.into(), ..Check::default() }]
    }

    fn judge(checks: &[Check], turn: Option<u64>, watched: u64) -> Health {
        let turns = turn.map(|it| ("c".to_owned(), Duration::from_secs(it))).into_iter().collect();
        after_restart(checks, &turns, Duration::from_secs(watched))
    }

    #[test]
    fn an_instance_without_checks_goes_at_once() {
        assert_eq!(judge(&[], None, 0), Removable);
        assert_eq!(steady(&[], Duration::ZERO), Removable);
    }

    #[test]
    fn neither_status_counts_until_the_check_has_had_its_turn() {
        for (status, in_the_end) in [("critical", Removable), ("passing", Healthy), ("warning", Healthy)] {
            assert_eq!(judge(&check("ttl", status, "saved"), Some(30), 30), Undecided);
            assert_eq!(judge(&check("ttl", status, "saved"), Some(30), 31), in_the_end);
        }
    }

    #[test]
    fn a_probe_that_outlasts_its_interval_is_waited_for() {
        assert_eq!(judge(&check("http", "critical", ""), Some(1), 9), Undecided);
        assert_eq!(judge(&check("http", "passing", "200 OK"), Some(1), 9), Healthy);
    }

    #[test]
    fn a_check_of_unknown_interval_must_be_seen_to_run() {
        assert_eq!(judge(&check("tcp", "critical", ""), None, 599), Undecided);
        assert_eq!(judge(&check("tcp", "critical", ""), None, 600), Removable);
        assert_eq!(judge(&check("tcp", "critical", "refused"), None, 0), Removable);
        assert_eq!(judge(&check("ttl", "passing", "saved"), None, 599), Undecided);
        assert_eq!(judge(&check("ttl", "critical", "TTL expired"), None, 0), Removable);
        assert_eq!(steady(&check("http", "critical", ""), Duration::ZERO), Undecided);
    }
}
