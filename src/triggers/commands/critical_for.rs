//! `sweep --critical-for`: which checks stay critical for a whole period.

use std::collections::HashMap;
use std::time::Duration;

use tokio::time::{Instant, sleep_until};

use super::survey::Survey;
use crate::consul::{Check, Error};
use crate::model::NodeName;

/// Between two looks: this, or ten times as long as a look took.
const LEAST_PAUSE: Duration = Duration::from_secs(1);

/// Each as it was last seen, by its node and ID.
pub struct StayedCritical(HashMap<(NodeName, String), Check>);

impl StayedCritical {
    /// A look that fails ends the watch, since nothing is known of that moment.
    pub async fn watch(survey: &Survey, period: Duration) -> Result<Self, Error> {
        let catalog = survey.consul();
        let ends_at = Instant::now() + period;
        let mut stayed = Self::of(
            survey
                .nodes
                .iter()
                .flat_map(|it| it.checks.clone())
                .filter(Check::is_critical),
        );
        while Instant::now() < ends_at && !stayed.0.is_empty() {
            let asked_at = Instant::now();
            stayed = Self::of(
                catalog
                    .critical_checks(None)
                    .await?
                    .into_iter()
                    .filter(|it| stayed.includes(it)),
            );
            sleep_until(ends_at.min(asked_at + LEAST_PAUSE.max(asked_at.elapsed() * 10))).await;
        }
        Ok(stayed)
    }

    /// A check that has been written since, and looks the same, has been something else in between.
    pub fn includes(&self, now: &Check) -> bool {
        let before = self
            .0
            .get(&(now.node.clone(), now.id.clone()))
            .filter(|_| now.is_critical());
        before.is_some_and(|it| it.modify_index == now.modify_index || it.output != now.output)
    }

    fn of(checks: impl Iterator<Item = Check>) -> Self {
        Self(
            checks
                .map(|it| ((it.node.clone(), it.id.clone()), it))
                .collect(),
        )
    }
}
