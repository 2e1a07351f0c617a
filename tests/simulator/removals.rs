//! Nothing wrong goes: each removal that the shim sends must be justified when it is sent.

use bytes::Bytes;
use http::Request;

use super::calls::token_of;
use super::clients::{AMBIGUOUS_NAME, Client, Family, SYNCER_NODES};
use super::consul::Local;
use super::ledger::{Call, MOMENT};
use super::world::{AGENTS, Fault, World};

impl World {
    /// Promises 3 and 4.
    pub fn judge_removal(&mut self, node: &str, local: Option<Local>, request: &Request<Bytes>) {
        let rights = self.consul.rights_of(token_of(request)).unwrap_or_default();
        let Some(local) = local.filter(|it| rights.writes(&it.service.name)) else {
            return;
        };
        let id = &local.service.id;
        let verdict = match self.families.iter().find(|it| id.starts_with(&it.id)) {
            Some(family) if family.node == node => self.justify(family, &local),
            // A register that was under way when its syncer moved lands on the former node.
            Some(family) if family.client == Client::Syncer => {
                let node = SYNCER_NODES.into_iter().find(|it| *it == node).unwrap();
                self.justify(
                    &Family {
                        node,
                        ..family.clone()
                    },
                    &local,
                )
            }
            Some(family) if family.client == Client::App && !self.has_tie(id) => {
                Ok("removals of an ID that the shim could not tie to its node")
            }
            Some(_) => Err("is the same ID on another node"),
            None if id == AMBIGUOUS_NAME
                && !self.consul.instances(AGENTS[0]).any(|it| {
                    self.ledger.is_known(it, self.consul.now) && it.service.name == *id
                }) =>
            {
                Ok("removals of an ID that the shim could not tie to its node")
            }
            None if id.starts_with("copy-") => self.justify_copy(&local),
            None => Err("was only named"),
        };
        let as_reaped = self.justify_reaping(node, &local);
        match verdict.or_else(|why| as_reaped.ok_or(why)) {
            Ok(why) => self.tally.add(why),
            Err(why) => self.break_promise(
                &id[..id.len().min(6)],
                format!("the shim removes {id} on {node}, which {why}"),
            ),
        }
    }

    fn has_tie(&self, id: &str) -> bool {
        let former = self
            .consul
            .departures
            .iter()
            .filter(|it| it.node == AGENTS[0])
            .map(|it| &it.service);
        let mut had = self
            .consul
            .instances(AGENTS[0])
            .map(|it| &it.service)
            .chain(former)
            .filter(|it| it.id == id);
        let was_listed = |serial: u64| {
            self.ledger
                .listed
                .get(&serial)
                .is_some_and(|at| *at + MOMENT <= self.consul.now)
        };
        self.ledger.ties.contains_key(id) || had.any(|it| was_listed(it.serial))
    }

    /// The shim cannot know that such a register has cancelled a removal, so the instance's life has to save it.
    fn is_alive_after_a_forgotten_register(&self, family: &Family, local: &Local) -> bool {
        let Some(registered) = self.ledger.forgotten_registers.get(&local.service.serial) else {
            return false;
        };
        let is_later_ask = |it: &Call| {
            it.order.id.starts_with(&family.id)
                && !it.order.is_register()
                && it.ended.is_none_or(|at| at >= *registered)
        };
        let listens = self
            .consul
            .agent_named(family.node)
            .is_some_and(|it| it.is_answering(local.service.port));
        listens
            && local.check.is_none()
            && local.service.destination.is_none()
            && !self.has(Fault::Deaths)
            && !self.ledger.calls.iter().any(is_later_ask)
            && self.ledger.asks(&local.service.id, local).next().is_some()
    }

    fn justify(&self, family: &Family, local: &Local) -> Result<&'static str, &'static str> {
        let (ledger, now) = (&self.ledger, self.consul.now);
        if self.is_alive_after_a_forgotten_register(family, local) {
            return Err("is alive, and was registered while the disk failed");
        }
        let is_alive = self.has_long_listened(family.node, local) && family.node == AGENTS[0];
        let was_refused = |call: &Call| {
            call.status == 502
                && !call.says("partial")
                && !call.was_delayed
                && call.changed.is_empty()
        };
        let mut asks = ledger
            .calls
            .iter()
            .filter(|it| it.order.id.starts_with(&family.id) && !it.order.is_register());
        if ledger.is_asked_for(local) {
            return match is_alive && asks.all(was_refused) && !self.has(Fault::Deaths) {
                true => Err("is alive, and whose callers all got an error"),
                false => Ok("removals that were asked for"),
            };
        }
        let is_proxy = local.service.destination.is_some();
        let is_other_side = |id: &str| (id == family.id) == is_proxy;
        let stays = |it: &&Local| {
            is_other_side(&it.service.id) && ledger.is_known(it, now) && !ledger.is_asked_for(it)
        };
        if self.members_of(family).any(|it| stays(&it)) {
            let is_unasked = family
                .members()
                .iter()
                .all(|id| ledger.asks(id, local).next().is_none());
            return Err(if is_unasked {
                "nobody with the right asked for"
            } else {
                "is still linked to something"
            });
        }
        if family
            .members()
            .iter()
            .filter(|id| is_other_side(id))
            .any(|id| ledger.asks(id, local).next().is_some())
        {
            return Ok("links removed");
        }
        let has_lost = |id: &str| id.starts_with(&family.id) && is_other_side(id);
        let is_orphan = family.node == AGENTS[0]
            && self
                .consul
                .departures
                .iter()
                .any(|it| it.node == family.node && has_lost(&it.service.id));
        match &local.check {
            _ if !is_orphan => Err("nobody with the right asked for"),
            Some(check)
                if check.is_passing
                    && check.changed_at + MOMENT <= now
                    && !self.network.is_flaky =>
            {
                Err("is alive")
            }
            _ if is_alive => Err("is alive"),
            _ => Ok("orphans removed"),
        }
    }
}
