//! What `sweep` is asked to look for, and the further reads that this takes.

use std::collections::HashSet;
use std::time::Duration;

use super::agents::{Lacking, OutOfSync};
use super::critical_for::StayedCritical;
use super::survey::Survey;
use crate::consul;
use crate::model::NodeName;
use crate::rules::reaping::stale::Selector;

/// What to look for, beyond what always is.
#[derive(clap::Args)]
pub struct SweepOptions {
    /// Compare every live agent with the catalog, not only the upstream
    #[arg(long)]
    pub agents: bool,
    /// Also list instances on live nodes whose checks have all failed, and whose port is not open
    #[arg(long)]
    pub critical: bool,
    /// The same, but watch for this long and list only those that are critical throughout
    #[arg(long, value_name = "DURATION", value_parser = crate::config::duration)]
    pub critical_for: Option<Duration>,
    /// Also list instances that a newer one has replaced, on the same address and port
    #[arg(long)]
    pub replaced: bool,
    /// Also list instances with no passing check whose port refuses this host's connection
    #[arg(long)]
    pub probe: bool,
}

/// What the catalog alone does not show.
pub struct Examination {
    pub(super) lacking: Lacking,
    pub(super) out_of_sync: Vec<OutOfSync>,
    /// By node, the checks that have been critical throughout. `None` if they were not watched.
    pub(super) stayed_critical: Option<HashSet<(NodeName, String)>>,
}

impl SweepOptions {
    pub async fn examine(
        &self,
        survey: &mut Survey,
        selector: &Selector,
    ) -> Result<Examination, consul::Error> {
        let mut stayed_critical = None;
        if let Some(period) = self.critical_for {
            let stayed = StayedCritical::watch(survey, period).await?;
            survey.read_again().await?;
            let checks = survey
                .nodes
                .iter()
                .flat_map(|it| &it.checks)
                .filter(|it| stayed.includes(it));
            stayed_critical = Some(checks.map(|it| (it.node.clone(), it.id.clone())).collect());
        }
        let (lacking, out_of_sync) = survey.compare_agents(selector, self.agents).await?;
        if self.lists_critical() || self.probe {
            survey.read_check_outputs(selector).await;
        }
        Ok(Examination {
            lacking,
            out_of_sync,
            stayed_critical,
        })
    }

    pub(super) fn lists_critical(&self) -> bool {
        self.critical || self.critical_for.is_some()
    }
}
