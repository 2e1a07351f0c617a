//! Lists the own agent's checks for the ejector: the instances' own, and the shim's.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, sleep};

use crate::consul::Check;
use crate::engine::Engine;
use crate::model::Id;
use crate::rules::ejection::verdict;
use crate::triggers::ports::LatestPorts;

/// Between two lists: 100 times as long as the last took, within these bounds.
const PAUSE: Range<Duration> = Duration::from_secs(2)..Duration::from_secs(10);
/// While nothing depends on them, a list only finds the checks of the shim's that it has no record of.
const PAUSE_WHILE_IDLE: Duration = Duration::from_secs(60);
/// A call that the shim has given up on can still add its check, and a reload can bring one back.
const BUSY_FOR: Duration = Duration::from_secs(30);
const TIMEOUT: Duration = Duration::from_secs(5);

/// `None` until the first list has ended, however that was.
pub(super) type LatestChecks = watch::Receiver<Option<Arc<AgentChecks>>>;

#[derive(Clone, Default)]
pub(super) struct AgentChecks {
    by_service: Arc<HashMap<String, Vec<Check>>>,
    critical_since: HashMap<String, Instant>,
    /// Of the latest list that could be read.
    pub asked_at: Option<Instant>,
    pub failure: Option<String>,
}

impl AgentChecks {
    pub fn of(&self, service: &Id) -> &[Check] {
        self.by_service
            .get(service.as_str())
            .map_or(&[], Vec::as_slice)
    }

    pub fn critical_for(&self, service: &Id) -> Option<Duration> {
        let since = self.critical_since.get(service.as_str())?;
        Some(self.asked_at?.duration_since(*since))
    }

    /// A TTL that is failed with no note looks like one that has yet to get a heartbeat, unless it was seen before.
    fn has_failed_silently(&self, check: &Check) -> bool {
        let mut earlier = self.by_service.get(&check.service_id).into_iter().flatten();
        check.is_ttl()
            && check.is_critical()
            && check.output.is_empty()
            && earlier.any(|it| it.id == check.id && (!it.is_critical() || it.reports_failure()))
    }

    fn after(&self, checks: Vec<Check>, asked_at: Instant) -> Self {
        let mut by_service = HashMap::<_, Vec<_>>::new();
        for mut check in checks {
            if self.has_failed_silently(&check) {
                check.assume_it_has_run();
            }
            by_service
                .entry(check.service_id.clone())
                .or_default()
                .push(check);
        }
        let critical = by_service
            .iter()
            .filter(|(_, checks)| verdict::is_critical(*checks));
        let since = |id: &String| self.critical_since.get(id).copied().unwrap_or(asked_at);
        Self {
            critical_since: critical.map(|(id, _)| (id.clone(), since(id))).collect(),
            by_service: Arc::new(by_service),
            asked_at: Some(asked_at),
            failure: None,
        }
    }
}

pub(super) async fn run(
    engine: &Engine,
    ports: LatestPorts,
    latest: watch::Sender<Option<Arc<AgentChecks>>>,
) {
    let mut checks = Arc::new(AgentChecks::default());
    let mut pause = PAUSE.start;
    let mut busy_at = None;
    loop {
        let status = engine.agent_status();
        let seen = ports.borrow().clone().filter(|_| status.sees_all);
        if engine.read(|tables| tables.ejected().len() > 0)
            || seen.iter().any(|ports| ports.any_is_closed())
        {
            busy_at = Some(Instant::now());
        }
        // Only with ACLs can a token die, and so keep an agent from telling the catalog.
        let has_instances = seen
            .iter()
            .any(|ports| !ports.instances.listed.entries.is_empty());
        let watches_health = engine.policy.get().ejects && !status.acls_are_off && has_instances;
        // A reload can bring back a check that the shim had taken for gone.
        let is_due = watches_health
            || !status.agent_is_steady
            || busy_at.is_some_and(|at| at.elapsed() < BUSY_FOR)
            || checks
                .asked_at
                .is_none_or(|at| at.elapsed() >= PAUSE_WHILE_IDLE);
        if seen.is_some() && is_due {
            let asked_at = Instant::now();
            let agent = engine.cluster.as_the_shim();
            checks = Arc::new(match agent.within(TIMEOUT).all_agent_checks().await {
                Ok(listing) => checks.after(listing.items, asked_at),
                Err(error) => AgentChecks {
                    failure: Some(error.to_string()),
                    ..AgentChecks::clone(&checks)
                },
            });
            latest.send_replace(Some(checks.clone()));
            pause = (asked_at.elapsed() * 100).clamp(PAUSE.start, PAUSE.end);
        }
        let is_starting = latest.borrow().is_none();
        sleep(if is_starting { PAUSE.start / 10 } else { pause }).await;
    }
}
