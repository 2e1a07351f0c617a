//! For `--route-copies`: one instance on several agents, beside replicas that only share its ID.

use serde_json::json;

use super::clients::Order;
use super::consul::Local;
use super::ledger::Call;
use super::world::{AGENTS, World};

const INSTANCES: u8 = 8;
const ADDRESS: &str = "192.0.2.7";

impl World {
    /// Only between rounds, so that no register cancels what a deregister was promised.
    pub fn spread_copies(&mut self) {
        for number in 0..INSTANCES {
            let id = format!("copy-{number}");
            let at = |address: &str| json!({ "ID": id, "Name": id, "Address": address });
            for node in AGENTS {
                if !self.one_in(4) {
                    self.put_directly(node, at(ADDRESS), "root");
                }
            }
            // There are two, since the only holder of an ID is taken to be meant.
            for (node, address) in [("external", "192.0.2.8"), ("k8s", "192.0.2.9")] {
                if number % 2 == 1 {
                    self.put_directly(node, at(address), "root");
                }
            }
        }
    }

    pub fn order_about_a_copy(&mut self) -> Order {
        let id = format!("copy-{}", self.random.u8(..INSTANCES));
        Order::plain(
            id.clone(),
            format!("/v1/agent/service/deregister/{id}"),
            self.tokens.last().cloned(),
        )
    }

    /// The copies that the catalog lists, which is all that the shim can know of.
    pub fn listed_copies(&self, id: &str) -> Vec<Local> {
        let entries = AGENTS.iter().filter_map(|node| self.consul.entry(node, id));
        entries
            .filter(|it| it.service.address == ADDRESS)
            .cloned()
            .collect()
    }

    /// The shim is searching the catalog, which lacks a copy whose agent has synced during a reload.
    pub fn forget_unlisted_copies(&mut self) {
        let is_open = |call: &&mut Call| call.ended.is_none() && call.order.id.starts_with("copy-");
        for call in self.ledger.calls.iter_mut().filter(is_open) {
            let entries = AGENTS
                .iter()
                .filter_map(|node| self.consul.entry(node, &call.order.id));
            let listed = Vec::from_iter(entries.map(|it| it.service.serial));
            call.found.retain(|it| listed.contains(&it.service.serial));
        }
    }

    pub fn justify_copy(&self, local: &Local) -> Result<&'static str, &'static str> {
        match local.service.address == ADDRESS {
            true if self.ledger.is_asked_for(local) => Ok("copies removed"),
            true => Err("nobody with the right asked for"),
            false => Err("is a replica"),
        }
    }

    pub fn copy_left(&self, call: &Call) -> Option<String> {
        let is_clean = call.is_acknowledged()
            && !call.says("partial")
            && !call.summary.contains("skipped")
            && !self.ledger.is_forgotten(call);

        let is_there = |copy: &&Local| {
            AGENTS
                .iter()
                .flat_map(|node| self.consul.instances(node))
                .any(|it| it.service.serial == copy.service.serial)
        };
        let copy = call
            .found
            .iter()
            .filter(|_| is_clean && call.order.id.starts_with("copy-"))
            .find(is_there)?;
        Some(format!("a copy of {} is not gone", copy.service.id))
    }
}
