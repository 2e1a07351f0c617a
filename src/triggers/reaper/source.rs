//! One place to look for suspects.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, timeout_at};

use crate::engine::Engine;
use crate::live::Live;
use crate::rules::Policy;
use crate::rules::reaping::suspects::Suspect;
use crate::telemetry::{Area, AroundRow};

/// Between two looks: a quarter of the shortest time that a suspect is given, within these bounds.
pub const PAUSE: Range<Duration> = Duration::from_secs(1)..Duration::from_secs(30);

pub trait SuspectSource {
    const AREA: Area;

    /// Waits until it is time for the next look. A reload of the settings ends the wait.
    /// It is short unless `has_asked_consul`, since only the calls of a look have to be rationed.
    async fn rest(&mut self, policy: &Live<Arc<Policy>>, has_asked_consul: bool);

    /// Fails with what keeps the shim from knowing.
    async fn look(&mut self, engine: &Engine) -> Result<Sightings, String>;
}

#[derive(Default)]
pub struct Sightings {
    pub suspects: Vec<Suspect>,
    /// Only the own agent has any.
    pub around_the_shim: Option<Vec<AroundRow>>,
    /// Why nothing is reaped, if the brake holds.
    pub brake: Option<String>,
    /// The name of a finding that could not be looked for.
    pub not_sought: Option<&'static str>,
}

pub async fn sleep_unless_reloaded(until: Instant, policy: &Live<Arc<Policy>>) {
    let _either = timeout_at(until, policy.changes().changed()).await;
}

pub fn pause_for(graces: impl IntoIterator<Item = Duration>) -> Duration {
    graces
        .into_iter()
        .min()
        .map_or(PAUSE.end, |grace| (grace / 4).clamp(PAUSE.start, PAUSE.end))
}
