//! A register is forwarded as it came, with its instances locked, and then noted.

use bytes::Bytes;
use http::Request;
use tokio::time::timeout;

use super::call::Answer;
use super::state::Engine;
use crate::consul::Verdict;
use crate::rules::Site;
use crate::rules::register::{self, Outcome, Register};
use crate::store::{Change, Durability};

impl Engine {
    /// `complete` fills in what can only be read once Consul has accepted the call.
    pub async fn register<F: Future<Output = Register>>(
        &self,
        site: &Site,
        request: Request<Bytes>,
        mut register: Register,
        complete: impl FnOnce(Register) -> F,
    ) -> Answer {
        let agent = site.agent.filter(|_| register.at_agent);
        if agent.is_some_and(|it| self.agents.callers(it).is_full()) {
            // Repairs do not wait in this line, and must not take the destination meanwhile.
            self.locks.expect_proxy(register.destinations());
        }
        let turn = match self.admit(agent).await {
            Ok(turn) => turn,
            Err(refusal) => return refusal,
        };
        let Ok(guard) =
            timeout(self.lock_timeout, self.locks.lock(register.keys().cloned().chain(register.destinations()))).await
        else {
            return Answer::Busy;
        };
        self.save_register(self.read(|tables| register::before(tables, &register))).await;
        let answer = self.forward(site, request).await;
        drop(turn);
        let outcome = match &answer {
            Answer::Consul(reply) if reply.verdict() == Verdict::Accepted => Outcome::Accepted,
            Answer::Failed(error) if error.may_have_arrived() => Outcome::Unknown,
            _ => Outcome::Failed,
        };
        if outcome != Outcome::Failed {
            guard.mark_registered(register.keys(), register.destinations());
        }
        if outcome == Outcome::Accepted {
            register = complete(register).await;
        }
        let standing = self.standing();
        let changes =
            self.read(|tables| register::after((&self.policy, &standing, tables), &register, outcome, self.now()));
        if register.at_agent && register.destinations().next().is_some()
            || changes.iter().any(|it| matches!(it, Change::Link(..)))
        {
            self.links_changed.notify_one();
        }
        self.save_register(changes).await;
        answer
    }

    /// A cancellation that was lost would remove a live instance, so it waits for the disk.
    async fn save_register(&self, changes: Vec<Change>) {
        let mut durability = if changes.is_empty() { Durability::Later } else { Durability::Kill };
        for change in &changes {
            if let Change::Pending(key, left) = change {
                durability = Durability::PowerLoss;
                let (node, id) = (self.name_of(&key.home), key.id.as_str());
                left.is_none()
                    .then(|| tracing::info!(node = node.as_str(), id, "a register cancelled a pending removal"));
            }
        }
        self.apply(changes, false);
        self.store.save(durability).await;
    }
}
