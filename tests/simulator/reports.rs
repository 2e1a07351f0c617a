//! What the shim says of a repair, in its header and its log, is what happened.

use super::clients::Client;
use super::ledger::{Call, MOMENT};
use super::world::{Fault, World};
use crate::telemetry::RepairEvent;

impl World {
    pub fn judge_header(&mut self, number: usize) {
        let call = &self.ledger.calls[number];
        let Some(family) = call
            .order
            .family
            .map(|it| &self.families[it])
            .filter(|_| !call.order.is_register())
        else {
            return;
        };
        let wrong = if self.says_was_here_of_a_stranger(call, family.client) {
            "says was-here of an ID that the shim's lists never had"
        } else if self.forgets_a_removal(call) {
            "says was-here of what has just been removed through the shim"
        } else if self.hides_a_removed_link(call, &family.id) {
            "does not say that a link was removed"
        } else {
            return;
        };
        let subject = family.id[..6].to_owned();
        self.break_promise(&subject, format!("the reply for {} {wrong}", call.order.id));
    }

    /// The log says that a caller had got 200 only if one had asked.
    pub fn judge_log(&mut self, recent: &[RepairEvent]) {
        for event in recent.iter().filter(|it| it.dropped) {
            let family = &event.id[..event.id.len().min(6)];
            if !self
                .ledger
                .ever_asked_for
                .iter()
                .any(|id| id.starts_with(family))
            {
                self.break_promise(
                    family,
                    format!("the log says that a caller had got 200 for {}", event.id),
                );
            }
        }
    }

    fn says_was_here_of_a_stranger(&self, call: &Call, client: Client) -> bool {
        // Any call from before the shim knew its agent may have left a tie.
        let first = self
            .ledger
            .calls
            .iter()
            .find(|it| it.order.id == call.order.id && !it.order.is_register())
            .unwrap_or(call);
        // The watcher learns of other namespaces with some delay, so their lists rule nothing out.
        let knew_its_agent = self.ledger.killed_at.is_none()
            && !self.setup.has_namespaces
            && self
                .ledger
                .has_whole_list_since
                .is_some_and(|at| at < MOMENT.min(first.began));
        matches!(client, Client::Syncer | Client::Script)
            && call.says("skipped=was-here")
            && knew_its_agent
    }

    /// The repeat of a removal at an agent gets 200, unless the instance has come and gone since.
    fn forgets_a_removal(&self, call: &Call) -> bool {
        let is_repeated = |earlier: &Call| {
            let since = &self.consul.departures[earlier.served_after..];
            earlier.order.path == call.order.path
                && earlier.status == 200
                && !earlier.changed.is_empty()
                && earlier.ended.is_some_and(|at| at < call.began)
                && since.iter().all(|it| it.service.id != call.order.id)
        };
        self.setup.faults.is_empty()
            && call.summary == "skipped=was-here"
            && call.subject().is_none()
            && self.ledger.calls.iter().any(is_repeated)
    }

    /// Only where no reply is lost, and nothing else removes links.
    fn hides_a_removed_link(&self, call: &Call, family: &str) -> bool {
        let is_calm = [
            Fault::Network,
            Fault::Agents,
            Fault::Neglect,
            Fault::Deaths,
            Fault::Commands,
        ]
        .iter()
        .all(|it| !self.has(*it));
        let deregisters = self
            .ledger
            .calls
            .iter()
            .filter(|it| it.order.family == call.order.family && !it.order.is_register());
        let is_link = |(id, at): &(String, _)| {
            id.starts_with(family) && *id != call.order.id && *at > call.began
        };
        // In a reload the queue can overtake the call, and its own line in the log then has the link.
        let is_the_queues = ["partial", "queued", "already-removed"]
            .iter()
            .any(|word| call.says(word))
            || call.says("catalog") && call.found.iter().any(|it| it.unloaded.end > call.began);
        is_calm
            && call.status == 200
            && !is_the_queues
            && !call.says("linked")
            && deregisters.count() == 1
            && self.ledger.removed_by_shim.iter().any(is_link)
    }
}
