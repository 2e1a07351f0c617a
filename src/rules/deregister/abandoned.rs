//! A call that waited in the socket's backlog while the shim was down, and whose caller has given up.
//! Anything may have been registered at the agent since, and with no shim that would have come after the call.

use crate::clock::Moment;
use crate::consul::Check;
use crate::model::{Instance, Probe};
use crate::rules::life::{Life, test_of_life};
use crate::store::Record;

/// The instance that the shim knew before it started, if it has seen no register of it since.
pub fn known_before(record: &Record, started_at: Moment) -> Option<&Instance> {
    let was_listed =
        record.is_present() && record.state.iter().all(|state| state.since <= started_at);
    let was_registered = record.ledger.is_some() && !record.is_registered_since(started_at);
    record
        .instance
        .as_ref()
        .filter(|_| was_listed || was_registered)
}

pub fn was_known_before(record: &Record, found: &Instance, started_at: Moment) -> bool {
    known_before(record, started_at).is_some_and(|known| known.describes(found))
}

/// Its checks may be from before its death, or those of a new process that is still starting.
pub fn may_be_alive(
    record: &Record,
    checks: &[Check],
    is_on_an_agent: bool,
    started_at: Moment,
) -> bool {
    // The checks of a register that was abandoned too say only what its caller wrote in them.
    let is_from_backlog = record
        .ledger
        .as_ref()
        .is_some_and(|entry| entry.registered_at == started_at);
    let own = || {
        checks
            .iter()
            .filter(|check| !check.is_maintenance() && !check.is_shims_own())
    };
    let has_failed = own().any(|check| check.is_critical() && check.has_run());
    let is_starting = is_on_an_agent && !has_failed && own().next().is_some();
    !is_from_backlog && (is_starting || test_of_life(checks, Probe::Unknown) == Life::Alive)
}
