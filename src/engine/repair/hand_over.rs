//! Leaves the rest of a repair to the queue, in case the process ends before the repair does.

use futures_util::future::join_all;

use super::context::{Repair, Unfinished};
use crate::model::Id;
use crate::rules::removal::target::{Evidence, Left, Removed, Target};
use crate::rules::{Origin, Reason};
use crate::safeguard::Safeguard;
use crate::store::{QueuedRemoval, Stage};

impl Repair {
    /// Puts on disk what would be left undone if the process ended now. The queue takes it up when this repair ends.
    pub async fn hand_over(&self) {
        if !Safeguard::HandOver.is_on() {
            return;
        }
        let unfinished: Vec<Unfinished> = self.unfinished.lock().values().cloned().collect();
        let each = unfinished
            .iter()
            .map(|it| self.hand_over_one(&it.removed, it.takes_links));
        join_all(each).await;
    }

    pub async fn hand_over_one(&self, removed: &Removed, takes_links: bool) {
        let target = &removed.target;
        let queued = self
            .record(&target.key)
            .removal
            .filter(|queued| !queued.has_left());
        let may_be_hidden = removed.may_be_hidden();
        if removed.left == Left::Agent && target.route.name.is_none() {
            // The reply must not let its caller think that the catalog will be verified.
            self.skip(Reason::OwnNodeUnknown);
        }
        let at = |stage: Stage| self.removal(&target.route, stage, self.usable_proof(removed));
        let removal = match (removed.left, queued) {
            _ if may_be_hidden => at(Stage::Unconfirmed),
            (Left::Agent, _) if takes_links || target.route.name.is_some() => at(Stage::LeftAgent),
            _ if !takes_links => return,
            (_, Some(queued)) => *queued,
            (_, None) if target.route.agent.is_none() => at(Stage::LeftCatalog),
            (_, None) => return,
        };
        let is_begun_by_a_call = self.intent.is_call() && target.route.agent.is_some();
        let removal = QueuedRemoval {
            // The reaper comes back for the proxies itself, since no caller has shown a right to them.
            takes_links: takes_links && !matches!(self.intent.origin, Origin::Suspect(..)),
            follows: target
                .follows
                .as_ref()
                .filter(|_| may_be_hidden)
                .map(|leader| leader.id.clone()),
            removed_links: self.removed_links(target),
            was_begun: removal.was_begun || is_begun_by_a_call,
            ..removal
        };
        self.account.lock().handed_over.insert(target.key.clone());
        self.write_down(&target.key, Some(&target.instance), removal)
            .await;
    }

    fn removed_links(&self, leader: &Target) -> Vec<Id> {
        if leader.follows.is_some() {
            return Vec::new();
        }
        let unfinished = self.unfinished.lock();
        let removed = unfinished.values().map(|unfinished| &unfinished.removed);
        let let_go =
            removed.filter(|link| link.has_left_its_agent() && link.evidence == Evidence::Accepted);
        let_go
            .filter(|link| link.target.follows.is_some() && link.target.key.node == leader.key.node)
            .map(|link| link.target.key.id.clone())
            .chain(
                self.intent
                    .queued()
                    .into_iter()
                    .flat_map(|earlier| earlier.removed_links.clone()),
            )
            .collect()
    }

    /// Hands over a target that has yet to be removed, which takes proof of the caller's right.
    pub async fn hand_over_unsent(&self, target: &Target) {
        let instance = Some(&target.instance);
        if let Some(removal) = self.unsent_removal(&target.route, &target.key, instance) {
            self.account.lock().handed_over.insert(target.key.clone());
            self.write_down(&target.key, instance, removal).await;
        }
    }

    /// For the end of the repair.
    pub fn release_to_queue(&self) {
        let handed_over = std::mem::take(&mut self.account.lock().handed_over);
        handed_over
            .iter()
            .for_each(|key| self.engine.schedule(key, self.intent.is_call()));
    }
}
