//! Waiting on conditions.

use std::thread::sleep;
use std::time::{Duration, Instant};

/// Far beyond what anything takes, so that it only ever ends a test that has failed.
pub const PATIENCE: Duration = secs(60);
pub(super) const POLL: Duration = Duration::from_millis(40);

pub const fn secs(count: u64) -> Duration {
    Duration::from_secs(count)
}

#[track_caller]
pub fn eventually(what: &str, holds: impl FnMut() -> bool) {
    eventually_within(PATIENCE, what, holds);
}

#[track_caller]
pub fn eventually_within(limit: Duration, what: &str, mut holds: impl FnMut() -> bool) {
    let started = Instant::now();
    while !holds() {
        assert!(started.elapsed() < limit, "never happened: {what}");
        sleep(POLL);
    }
}

/// For something that must not happen, which gives no event to wait for.
#[track_caller]
pub fn stays(period: Duration, what: &str, mut holds: impl FnMut() -> bool) {
    let started = Instant::now();
    while started.elapsed() < period {
        assert!(holds(), "stopped being true: {what}");
        sleep(POLL * 4);
    }
}
