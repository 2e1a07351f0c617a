//! One attempt at a removal that no caller is waiting for.

use std::sync::Arc;

use super::queue::Ending;
use super::repair::{Nobody, Repair, Stop};
use super::state::Engine;
use crate::rules::{self, Intent, Origin, Pause};
use crate::store::Proof;

impl Engine {
    pub async fn attempt(self: &Arc<Self>, mut intent: Intent) -> Ending {
        let kept_token = intent.caller.token.and_then(|it| self.kept_token(it));
        intent.caller.token_is_at_hand = kept_token.is_some() || intent.caller.token.is_none();
        let token = match &intent.origin {
            // If ACLs have come on since, that proof gives no right to the fallback token.
            Origin::Queue { pending, .. } if pending.proof == Proof::AclsOff => None,
            Origin::Queue { pending, .. } if pending.proof == Proof::CallersToken => kept_token,
            _ => self.cluster.fallback_token(),
        };
        let mut repair = Repair::new(self, intent, token);
        let ending = match repair.run(&mut Nobody).await {
            Stop::Done => Ending::Done,
            Stop::Wait(pause) => Ending::Wait(pause),
            Stop::Busy => Ending::Wait(Pause::Watching),
        };
        let has_removed = !repair.progress.report.removed.is_empty();
        if matches!(ending, Ending::Wait(_)) && has_removed {
            repair.queue(rules::when_unfinished).await;
        }
        if matches!(ending, Ending::Done) || has_removed {
            repair.log();
        }
        ending
    }
}
