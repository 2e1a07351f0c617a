//! The one test of life. Whatever in the shim asks whether an instance is alive gets its answer here.

use crate::consul::Check;
use crate::model::Probe;

/// Ordered so that the greatest is the most cautious.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Life {
    /// Nothing shows that it is alive.
    Dead,
    /// A check is critical only because it has yet to run.
    Undecided,
    Alive,
}

/// An instance is alive if its port is open, or if a check of its own passes or warns.
/// Maintenance, an alias and the shim's own checks are no evidence either way.
///
/// Leave out the checks that nothing runs any more, such as those of a dead node.
pub fn test_of_life<'a>(checks: impl IntoIterator<Item = &'a Check>, port: Probe) -> Life {
    let shown_by = |check: &Check| match check.is_critical() {
        false => Life::Alive,
        true if check.is_ttl() || check.has_run() => Life::Dead,
        true => Life::Undecided,
    };
    let own = checks.into_iter().filter(|check| check.is_active());
    let by_port = (port == Probe::Accepted).then_some(Life::Alive);
    own.map(shown_by).chain(by_port).max().unwrap_or(Life::Dead)
}

#[cfg(test)]
mod tests {
    use super::{Life::*, *};
    use crate::model::Probe::*;

    fn check(id: &str, kind: &str, status: &str, output: &str) -> Check {
        Check {
            id: id.into(),
            kind: kind.into(),
            status: status.into(),
            output: output.into(),
            ..Check::default()
        }
    }

    #[test]
    fn an_open_port_or_one_good_check_of_its_own_shows_life() {
        let own = |kind, status, output| check("c", kind, status, output);
        let failed = || own("tcp", "critical", "connection refused");
        let maintenance = || check("_service_maintenance:web", "maintenance", "critical", "");
        let ejection = |status| check("consul-shim-ejected:web", "tcp", status, "");
        for (checks, port, expected) in [
            (vec![], Refused, Dead),
            (vec![], Silent, Dead),
            (vec![], Unknown, Dead),
            (vec![], Accepted, Alive),
            (vec![failed()], Refused, Dead),
            (vec![failed()], Accepted, Alive),
            (vec![failed(), own("ttl", "passing", "")], Refused, Alive),
            (vec![own("http", "warning", "429")], Refused, Alive),
            (vec![own("ttl", "critical", "")], Refused, Dead),
            (vec![own("http", "critical", "")], Refused, Undecided),
            (vec![maintenance()], Refused, Dead),
            (
                vec![maintenance(), own("ttl", "passing", "")],
                Refused,
                Alive,
            ),
            (
                vec![own("alias", "passing", "No checks found.")],
                Refused,
                Dead,
            ),
            (vec![ejection("passing")], Refused, Dead),
            (vec![ejection("critical")], Refused, Dead),
        ] {
            assert_eq!(test_of_life(&checks, port), expected, "{checks:?} {port:?}");
        }
    }

    #[test]
    fn a_critical_check_with_the_output_of_a_success_has_not_run_since_a_restart() {
        for (kind, output, expected) in [
            ("tcp", "TCP connect 10.0.0.1:80: Success", Undecided),
            ("grpc", "gRPC check 10.0.0.1:80: success", Undecided),
            ("http", "HTTP GET http://web/: 200 OK Output: ok", Undecided),
            (
                "http",
                "HTTP GET http://web/: 503 Service Unavailable Output: db: 200",
                Dead,
            ),
            (
                "http",
                "HTTP GET http://web/: 500 Internal Server Error Output: Success",
                Dead,
            ),
            (
                "http",
                "Get http://web/: dial tcp: connection refused",
                Dead,
            ),
        ] {
            let checks = [check("c", kind, "critical", output)];
            assert_eq!(test_of_life(&checks, Unknown), expected, "{output}");
        }
    }
}
