//! Delivers recorded removals when their agents can be reached.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use tokio::time::sleep;
use tokio_util::task::TaskTracker;

use super::RETENTION;
use super::attempts::Attempts;
use crate::consul::Members;
use crate::model::{Key, NodeName};
use crate::repair::{Repairer, Site, age};
use crate::store::{Pending, Work};

/// With 25 starts in a round, at most 100 attempts a second.
const ROUND: Duration = Duration::from_millis(250);
/// A large cluster's member list is megabytes, so it is read less often.
const ROUNDS_PER_MEMBER_LIST: u32 = 4;

pub struct Replay {
    repairer: Arc<Repairer>,
    attempts: Attempts,
}

/// A row of `/_shim/status`.
#[derive(Debug, Serialize, Deserialize)]
pub struct PendingRemoval {
    pub node: String,
    pub id: String,
    pub service: Option<String>,
    pub recorded_at: Timestamp,
    /// `waiting` for its agent, `watching` its checks, or `stuck`.
    pub state: String,
    pub error: Option<String>,
}

impl Replay {
    pub fn new(repairer: Arc<Repairer>) -> Self {
        Self { repairer, attempts: Attempts::default() }
    }

    /// Oldest first.
    pub fn pending(&self) -> Vec<PendingRemoval> {
        let mut rows = self.repairer.store.pending.all();
        rows.sort_by_key(|(_, pending)| pending.recorded_at);
        let describe = |(key, pending): (Key, Pending)| {
            let (state, error) = match self.attempts.state_of(&key) {
                None => ("waiting", None),
                Some(None) => ("watching", None),
                Some(error) => ("stuck", error),
            };
            PendingRemoval {
                node: key.node.to_string(),
                id: key.id.as_str().to_owned(),
                service: pending.instance.map(|it| it.name),
                recorded_at: pending.recorded_at,
                state: state.to_owned(),
                error,
            }
        };
        rows.into_iter().map(describe).collect()
    }

    pub(super) async fn run(self: Arc<Self>, tasks: TaskTracker) {
        let repairer = &self.repairer;
        let mut members = Arc::<Members>::default();
        for round in (0..ROUNDS_PER_MEMBER_LIST).cycle() {
            sleep(ROUND).await;
            let pending = repairer.store.pending.collect(|key, it| Some((key.clone(), it.work, it.recorded_at)));
            if pending.iter().all(|(key, ..)| repairer.is_local(&key.node)) {
                members = Arc::default();
            } else if round == 0 {
                members = repairer.cluster.members().await.unwrap_or_default();
            }
            let mut wanted = HashMap::new();
            for (key, work, recorded_at) in pending {
                if age(recorded_at) > RETENTION {
                    repairer.expire(&key);
                } else if let Some(site) =
                    self.site_of(&key.node, &members).filter(|it| it.agent.is_some() || work == Work::Row)
                {
                    wanted.insert(key, site);
                }
            }
            self.attempts.start_due(wanted, &tasks, |key, site, watched| {
                let repairer = repairer.clone();
                async move { repairer.deliver(&key, &site, watched).await }
            });
        }
    }

    fn site_of(&self, node: &NodeName, members: &Members) -> Option<Site> {
        if self.repairer.is_local(node) {
            return Some(self.repairer.local_site());
        }
        Some(self.repairer.site_at(members.named(node)?, true))
    }
}
