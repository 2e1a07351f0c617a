//! The time by which the shim orders and expires things. Setting the system's clock does not move it.

use std::ops::{Add, Sub};
use std::sync::Arc;
use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use crate::safeguard::Safeguard;

/// A time on the shim's own clock. It is not for display: see [`Clock::time_of_day`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Moment(Timestamp);

impl Moment {
    /// Zero for a moment that is still to come.
    pub fn age(self, now: Self) -> Duration {
        now.0.duration_since(self.0).try_into().unwrap_or_default()
    }

    pub fn as_nanoseconds(self) -> i128 {
        self.0.as_nanosecond()
    }
}

impl Add<Duration> for Moment {
    type Output = Self;

    fn add(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(duration).unwrap_or(Timestamp::MAX))
    }
}

impl Sub<Duration> for Moment {
    type Output = Self;

    fn sub(self, duration: Duration) -> Self {
        Self(self.0.saturating_sub(duration).unwrap_or(Timestamp::MIN))
    }
}

/// Reads the system's clock, or the simulator's.
pub type WallClock = Arc<dyn Fn() -> Timestamp + Send + Sync>;

pub struct Clock {
    wall: WallClock,
    started_at: Moment,
    started: Instant,
}

impl Clock {
    /// Only the wall clock can say for how long the shim was down. `lead` is what [`Self::lead`]
    /// was when it stopped, and `latest` is the latest moment in its records.
    pub fn resume(wall: WallClock, lead: SignedDuration, latest: Moment) -> Self {
        let by_wall = Moment(wall().saturating_add(lead).unwrap_or(Timestamp::MAX));
        Self {
            wall,
            started_at: by_wall.max(latest),
            started: Instant::now(),
        }
    }

    pub fn now(&self) -> Moment {
        match Safeguard::OwnClock.is_on() {
            true => self.started_at + self.started.elapsed(),
            false => Moment(self.wall()),
        }
    }

    pub fn started_at(&self) -> Moment {
        self.started_at
    }

    pub fn wall(&self) -> Timestamp {
        (self.wall)()
    }

    /// How far this clock is ahead of the wall clock. It changes when that is set.
    pub fn lead(&self) -> SignedDuration {
        self.now().0.duration_since(self.wall())
    }

    /// What the wall clock would have shown then, had it always been set as it is now.
    pub fn time_of_day(&self, moment: Moment) -> Timestamp {
        // Rounding keeps the answer the same from one call to the next.
        let lead = SignedDuration::from_secs_f64(self.lead().as_secs_f64().round());
        moment.0.saturating_sub(lead).unwrap_or(Timestamp::MIN)
    }
}

#[cfg(test)]
mod tests {
    use parking_lot::Mutex;
    use tokio::time::sleep;

    use super::*;

    const HOUR: Duration = Duration::from_secs(3600);
    const NOON: Timestamp = Timestamp::constant(1_800_000_000, 0);

    fn wall_clock() -> (WallClock, Arc<Mutex<Timestamp>>) {
        let time = Arc::new(Mutex::new(NOON));
        let shown = time.clone();
        (Arc::new(move || *shown.lock()), time)
    }

    #[tokio::test(start_paused = true)]
    async fn a_step_of_the_wall_clock_changes_no_age_even_after_a_restart() {
        for step in [-100, 100].map(SignedDuration::from_hours) {
            let (wall, time) = wall_clock();
            let first = Clock::resume(wall.clone(), SignedDuration::ZERO, Moment::default());
            let then = first.now();
            sleep(HOUR).await;
            *time.lock() = NOON + HOUR + step;
            assert_eq!(then.age(first.now()), HOUR);
            assert_eq!(first.time_of_day(then), NOON + step);

            let lead = first.lead();
            *time.lock() += 2 * HOUR;
            assert_eq!(then.age(Clock::resume(wall, lead, then).now()), 3 * HOUR);
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_clock_that_was_set_back_while_the_shim_was_down_reorders_nothing() {
        let latest = Moment(NOON + HOUR);
        let clock = Clock::resume(wall_clock().0, SignedDuration::ZERO, latest);
        assert_eq!(clock.now(), latest);
    }
}
