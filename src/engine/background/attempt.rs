//! The course of one attempt in the background.

use std::sync::Arc;

use crate::consul::Verdict;
use crate::engine::repair::Repair;
use crate::engine::shared::engine::Engine;
use crate::engine::shared::wait::{Attempt, Wait};
use crate::rules::{Finding, Intent, Origin, Reason};

impl Engine {
    /// Whoever schedules the intent tries again if this has to wait.
    pub async fn attempt(self: &Arc<Self>, intent: Intent) -> Attempt {
        let token = match intent.queued() {
            Some(removal) => self.token_for(removal.proof, removal.token),
            None => self.cluster.fallback_token(),
        };
        let repair = Repair::new(self, intent, token);
        let outcome = repair.run_in_background().await;
        repair.let_others_go();
        let has_removed = !repair.account.lock().report.removed.is_empty();
        if outcome.is_err() && has_removed {
            repair.hand_over().await;
            repair.release_to_queue();
        }
        if outcome.is_ok() || has_removed {
            repair.log();
        }
        outcome
    }
}

impl Repair {
    async fn run_in_background(&self) -> Attempt {
        let mut has_left = false;
        let work = async {
            self.attempt(|| self.judge_and_remove()).await?;
            has_left = !self.unfinished.lock().is_empty();
            self.attempt(|| Box::pin(self.finish())).await
        };
        match work.await {
            Err(Wait::Failed(error))
                if error.is_denial() && self.has_only_a_dead_token().await? =>
            {
                self.skip(Reason::Expired)
            }
            // No operator can mend a caller's lack of the right.
            Err(Wait::Failed(error))
                if error.verdict() == Some(Verdict::Denied) && self.rests_on_callers_token() =>
            {
                self.skip(Reason::NoProof)
            }
            outcome => outcome?,
        }
        match &self.intent.origin {
            Origin::Queue { removal, .. } => self.close_queued(removal, has_left),
            Origin::Suspect(_, Finding::Orphan(lost)) => self.end_links_to(lost),
            _ => {}
        }
        self.save().await;
        Ok(())
    }

    async fn judge_and_remove(&self) -> Attempt {
        match &self.intent.origin {
            Origin::Queue {
                removal,
                saw_return,
            } => Box::pin(self.deliver(removal, *saw_return)).await,
            Origin::Suspect(entry, Finding::Orphan(lost)) => {
                Box::pin(self.remove_orphan(&entry.instance, lost)).await
            }
            Origin::Suspect(entry, finding) => Box::pin(self.reap(entry, finding)).await,
            Origin::AgentCall { .. } | Origin::CatalogCall | Origin::Command => Ok(()),
        }
    }
}
