//! What the shim puts back, and the links that it ejects because it could not.

use bytes::Bytes;
use http::Request;

use super::consul::Local;
use super::ledger::Call;
use super::world::{AGENTS, World};

impl World {
    /// The shim is registering this instance by itself.
    pub fn judge_restore(&mut self, node: &str, id: &str) {
        self.tally.add("restores");
        let mut departures = self.consul.departures.iter();
        let Some(last) = departures.rfind(|it| it.node == node && it.service.id == id) else {
            return;
        };
        let about_it = || self.ledger.calls.iter().filter(|it| it.order.id == id);
        let has_removed_it =
            |call: &&Call| !call.order.is_register() && call.changed.contains(&last.service.serial);
        let is_unwanted = about_it().find(has_removed_it).is_some_and(|call| {
            let is_wanted_again =
                about_it().any(|it| it.order.is_register() && it.may_follow(call));
            call.status == 200 && !is_wanted_again && !self.ledger.is_forgotten(call)
        });
        if is_unwanted {
            self.break_promise(
                &id[..6],
                format!("the shim restores {id}, which a caller has deregistered"),
            );
        }
    }

    /// It takes as good a reason as a removal, but the ejector may send its check again.
    pub fn judge_link_ejection(&mut self, id: &str, request: &Request<Bytes>) {
        let local = self.consul.agents[0].services.get(id).cloned();
        if self.ledger.links_ejected.insert(id.to_owned()) {
            self.tally.add("links ejected");
            self.judge_removal(AGENTS[0], local, request);
        }
    }
}

impl Local {
    pub fn waits_for_its_partner(&self) -> bool {
        self.ejection.as_ref().is_some_and(|it| it.is_for_a_partner)
    }
}
