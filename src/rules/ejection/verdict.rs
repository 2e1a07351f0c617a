//! Whether one instance should be out of traffic, and why.

use std::time::Duration;

use super::ports::PortState;
use crate::clock::Moment;
use crate::consul::Check;
use crate::model::Probe;
use crate::rules::life::settling::{SettleTimes, run_within};
use crate::rules::life::{Life, test_of_life};
use crate::store::EjectionCause;

pub struct Facts<'a> {
    pub port: &'a PortState,
    /// As its agent has them.
    pub checks: &'a [Check],
    pub settle_times: &'a SettleTimes,
    /// When it was last registered, which can set a check to passing.
    pub registered_at: Moment,
    /// For how long one of them has been critical. `None` if none is, and without ACLs, where no token can die.
    pub critical_for: Option<Duration>,
    /// Why it is ejected, if it is.
    pub current: Option<&'a EjectionCause>,
    pub now: Moment,
}

/// `None` if it should take traffic. A last look has yet to show that the catalog [needs](is_needed) the ejection.
pub fn cause(facts: &Facts<'_>) -> Option<EjectionCause> {
    let by_port = match facts.port {
        PortState::Unknown => return facts.current.cloned(),
        PortState::NeverOpen | PortState::Open => None,
        // A probe of the port would reach the other service, so only a heartbeat is the instance's own.
        PortState::Taken => {
            let heartbeats = facts.checks.iter().filter(|check| check.is_ttl());
            (test_of_life(heartbeats, Probe::Unknown) != Life::Alive)
                .then_some(EjectionCause::PortTaken)
        }
        // A check that passes is out of date until it has had the time to notice.
        PortState::Closed { address, since } => {
            let closed_for = (*since).max(facts.registered_at).age(facts.now);
            let up_to_date = run_within(facts.checks, facts.settle_times, closed_for);
            let is_alive = test_of_life(up_to_date, Probe::Refused) == Life::Alive;
            (!is_alive).then(|| EjectionCause::NotListening(address.clone()))
        }
    };
    by_port.or_else(|| has_failed(facts).then_some(EjectionCause::OutOfSync))
}

/// The last look. An instance that the catalog does not serve is left alone, and a check of the shim's
/// would even make the agent list one that the catalog lacks. `in_catalog` is `None` for such a one.
pub fn is_needed(cause: &EjectionCause, on_agent: &[Check], in_catalog: Option<&[Check]>) -> bool {
    // Nothing would bring this cause up again, and a reload can empty the catalog for a moment.
    if *cause == EjectionCause::PartnerGone {
        return true;
    }
    let is_served = in_catalog.is_some_and(|checks| !is_critical(checks));
    is_served && (*cause != EjectionCause::OutOfSync || is_critical(on_agent))
}

/// Whether the instance is out of traffic with no check of the shim's.
pub fn is_critical<'a>(checks: impl IntoIterator<Item = &'a Check>) -> bool {
    let mut checks = checks.into_iter();
    checks.any(|check| check.is_critical() && !check.is_shims_own())
}

/// After its agent's restart a check is critical until it has run, while the catalog rightly goes on serving the instance.
fn has_failed(facts: &Facts<'_>) -> bool {
    let Some(period) = facts.critical_for else {
        return false;
    };
    let says_why = |check: &Check| check.reports_failure() || check.mirrors_ejection();
    facts.current == Some(&EjectionCause::OutOfSync)
        || facts.checks.iter().any(says_why)
        || is_critical(run_within(facts.checks, facts.settle_times, period))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::engine::cases::scene::Scene;

    fn check(kind: &str, status: &str, output: &str) -> Check {
        Check {
            id: "c".into(),
            kind: kind.into(),
            status: status.into(),
            output: output.into(),
            ..Check::default()
        }
    }

    #[test]
    fn why_an_instance_is_ejected() {
        let closed_for = |seconds| PortState::Closed {
            address: "web:80".into(),
            since: Scene::now() - Duration::from_secs(seconds),
        };
        let not_listening = || Some(EjectionCause::NotListening("web:80".into()));
        let (taken, out_of_sync) = (
            Some(EjectionCause::PortTaken),
            Some(EjectionCause::OutOfSync),
        );
        // Each check runs every 5 s, or has that TTL.
        for (port, own, critical_for, expected) in [
            (PortState::Open, None, None, None),
            (PortState::NeverOpen, None, None, None),
            (closed_for(0), None, None, not_listening()),
            (closed_for(9999), None, None, not_listening()),
            (
                closed_for(14),
                Some(check("http", "passing", "ok")),
                None,
                not_listening(),
            ),
            (
                closed_for(15),
                Some(check("http", "passing", "ok")),
                None,
                None,
            ),
            (
                closed_for(5),
                Some(check("ttl", "passing", "")),
                None,
                not_listening(),
            ),
            (closed_for(6), Some(check("ttl", "passing", "")), None, None),
            (
                closed_for(99),
                Some(check("tcp", "critical", "refused")),
                Some(9),
                not_listening(),
            ),
            (PortState::Taken, None, None, taken.clone()),
            (
                PortState::Taken,
                Some(check("tcp", "passing", "ok")),
                None,
                taken,
            ),
            (
                PortState::Taken,
                Some(check("ttl", "passing", "")),
                None,
                None,
            ),
            (
                PortState::Open,
                Some(check("http", "critical", "500")),
                None,
                None,
            ),
            (
                PortState::Open,
                Some(check("http", "critical", "500")),
                Some(0),
                out_of_sync.clone(),
            ),
            (
                PortState::Open,
                Some(check("http", "critical", "")),
                Some(14),
                None,
            ),
            (
                PortState::Open,
                Some(check("http", "critical", "")),
                Some(15),
                out_of_sync,
            ),
            (
                PortState::Open,
                Some(check("tcp", "critical", "TCP connect web:80: Success")),
                Some(0),
                None,
            ),
        ] {
            let facts = Facts {
                port: &port,
                checks: own.as_slice(),
                settle_times: &[("c".into(), Duration::from_secs(5))].into(),
                registered_at: Moment::default(),
                critical_for: critical_for.map(Duration::from_secs),
                current: None,
                now: Scene::now(),
            };
            assert_eq!(cause(&facts), expected, "{port:?} {own:?} {critical_for:?}");
        }
    }

    #[test]
    fn only_what_the_catalog_serves_is_ejected() {
        let [passing, critical] =
            ["passing", "critical"].map(|status| [check("tcp", status, "ran")]);
        let ejected = [Check {
            id: "consul-shim-ejected:web".into(),
            ..critical[0].clone()
        }];
        for (cause, on_agent, in_catalog, expected) in [
            (EjectionCause::PortTaken, &passing, Some(&passing), true),
            (EjectionCause::PortTaken, &passing, Some(&ejected), true),
            (EjectionCause::PortTaken, &critical, Some(&critical), false),
            (EjectionCause::PortTaken, &passing, None, false),
            (EjectionCause::OutOfSync, &critical, Some(&passing), true),
            (EjectionCause::OutOfSync, &passing, Some(&passing), false),
            (EjectionCause::OutOfSync, &ejected, Some(&ejected), false),
        ] {
            let in_catalog = in_catalog.map(|checks| &checks[..]);
            assert_eq!(
                is_needed(&cause, on_agent, in_catalog),
                expected,
                "{cause:?} {on_agent:?} {in_catalog:?}"
            );
        }
    }
}
