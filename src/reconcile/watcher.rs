//! Notices when the agent reaps one side of a link, which it does with no HTTP call.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::task::TaskTracker;

use super::attempts::Attempts;
use crate::model::{Id, Instance, Key};
use crate::repair::links::{FanOut, is_link};
use crate::repair::{Repairer, Snapshot, Witness};
use crate::store::Link;

/// With `LEAST_PAUSE`, a change is noticed within 2 s.
const PAUSE: Duration = Duration::from_millis(1750);
const LEAST_PAUSE: Duration = Duration::from_millis(250);

struct Watcher {
    repairer: Arc<Repairer>,
    grace: Duration,
    /// By link, since when one side has been away. The grace starts anew with
    /// the process and after an outage, since nothing was watching meanwhile.
    broken_since: HashMap<Key, Instant>,
    answering_since: Option<Instant>,
    has_seen_outage: bool,
}

pub(super) async fn run(repairer: Arc<Repairer>, grace: Duration, tasks: TaskTracker) {
    let attempts = Attempts::default();
    let mut watcher = Watcher {
        repairer: repairer.clone(),
        grace,
        broken_since: HashMap::new(),
        answering_since: None,
        has_seen_outage: false,
    };
    loop {
        let overdue = watcher.look().await;
        let (restarted, watched) = (watcher.has_seen_outage, watcher.answering_since.map(|it| it.elapsed()));
        attempts.start_due(overdue, &tasks, |_, (link, missing), _| {
            let repairer = repairer.clone();
            async move { repairer.finish_link(&link, &missing, restarted, watched.unwrap_or_default()).await }
        });
        sleep(LEAST_PAUSE).await;
        let _either = timeout(PAUSE, repairer.links_changed.notified()).await;
    }
}

impl Watcher {
    /// The links whose grace has run out, each with its missing side.
    async fn look(&mut self) -> HashMap<Key, (Link, Instance)> {
        let repairer = self.repairer.clone();
        let (witness, asked_at) = (repairer.order.witness(), Timestamp::now());
        let reader = repairer.cluster.agent.with_any_token(repairer.cluster.fallback_token());
        let listing = match reader.agent_services(None).await {
            Ok(listing) => listing,
            Err(error) => {
                self.broken_since.clear();
                if error.is_unreachable() {
                    self.has_seen_outage |= self.answering_since.take().is_some() || repairer.store.links.len() > 0;
                }
                return HashMap::new();
            }
        };
        self.answering_since.get_or_insert_with(Instant::now);
        let instances: HashMap<Id, Instance> = listing.items.into_iter().map(|it| (it.id.clone(), it)).collect();
        let mut overdue = HashMap::new();
        if repairer.policy.fan_out != FanOut::Off {
            self.note_whole_links(&instances, &witness);
            overdue = self.find_overdue(&instances, &witness);
        }
        repairer.set_snapshot(Snapshot { asked_at, instances });
        overdue
    }

    /// Whether a call through the shim may have overtaken the list.
    fn is_contested(&self, link: &Link, witness: &Witness) -> bool {
        [&link.proxy, &link.destination].iter().any(|side| witness.saw_activity(&self.repairer.local_key(&side.id)))
    }

    fn note_whole_links(&self, instances: &HashMap<Id, Instance>, witness: &Witness) {
        for proxy in instances.values() {
            let Some(destination) = instances.get(proxy.family_id()).filter(|it| is_link(proxy, it)) else { continue };
            let link = Link { proxy: proxy.clone(), destination: destination.clone() };
            if !self.is_contested(&link, witness) {
                // At the limit a link goes unwatched, which removes nothing.
                let _ = self.repairer.store.links.insert(self.repairer.local_key(&proxy.id), link);
            }
        }
    }

    fn find_overdue(&mut self, instances: &HashMap<Id, Instance>, witness: &Witness) -> HashMap<Key, (Link, Instance)> {
        let repairer = &self.repairer;
        let is_whole = |link: &Link| {
            instances.get(&link.proxy.id) == Some(&link.proxy)
                && instances.get(&link.destination.id) == Some(&link.destination)
        };
        let suspects = repairer
            .store
            .links
            .collect(|key, link| (!is_whole(link) || !repairer.is_watched(key)).then(|| (key.clone(), link.clone())));
        let mut broken = HashMap::new();
        for (key, link) in suspects {
            let now = |side: &Instance| instances.get(&side.id).map(|it| side.describes(it));
            let missing = match (now(&link.proxy), now(&link.destination)) {
                _ if self.is_contested(&link, witness) => continue,
                _ if key != repairer.local_key(&key.id) => None,
                (None, Some(true)) => Some(link.proxy.clone()),
                (Some(true), None) => Some(link.destination.clone()),
                // A list that ACLs may have emptied proves nothing.
                (None, None) if !repairer.cluster.sees_all() => continue,
                _ => None,
            };
            match missing {
                Some(missing) => drop(broken.insert(key, (link, missing))),
                None => drop(repairer.store.links.remove(&key)),
            }
        }
        self.broken_since.retain(|key, _| broken.contains_key(key));
        // A destination waits until the grace of every one of its proxies is over.
        let mut in_grace = HashSet::new();
        for (key, (link, _)) in &broken {
            if self.broken_since.entry(key.clone()).or_insert_with(Instant::now).elapsed() < self.grace {
                in_grace.insert(link.destination.id.clone());
            }
        }
        broken.retain(|_, (link, _)| !in_grace.contains(&link.destination.id));
        broken
    }
}
