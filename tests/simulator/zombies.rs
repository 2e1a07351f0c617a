//! Processes that die, hang and return without a word, and what the reaper may do about them.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde_json::json;

use super::clients::Order;
use super::consul::{Liveness, Local};
use super::ledger::MOMENT;
use super::world::{AGENTS, Fault, World};
use crate::rules::Reaping;

pub const REAP_AFTER: Duration = Duration::from_secs(8);
/// An app that makes a new ID at each start has this name and port.
pub const RESTARTER: (&str, u64) = ("restarter", 777);

#[derive(Default)]
pub struct Processes {
    /// By port, when a process last began to listen. No two families share one.
    pub started_at: BTreeMap<u64, Duration>,
    /// By port, when its process last died.
    pub died_at: BTreeMap<u64, Duration>,
    /// The names and ports that were open on the shim's agent at the end of a calm.
    pub seen_open: BTreeSet<(String, u64)>,
    /// By node, when its agent last came back.
    pub returned_at: BTreeMap<&'static str, Duration>,
    /// By ID, since when it has been in maintenance.
    pub resting_since: BTreeMap<String, Duration>,
    reaped: BTreeSet<String>,
    restarts: u32,
}

impl World {
    pub fn reaping(&self) -> Reaping {
        let after = self.has(Fault::Deaths).then_some(REAP_AFTER);
        Reaping {
            dead_after: after,
            replaced_after: after,
            dead_nodes_after: after.map(|it| it / 4),
            ..Reaping::default()
        }
    }

    pub fn strike_a_process(&mut self) {
        let on_own_node = self
            .families
            .iter()
            .filter(|it| it.node == AGENTS[0])
            .map(|it| it.port);
        let ports: Vec<u64> = on_own_node
            .flat_map(|port| [port, port + 1])
            .chain([RESTARTER.1])
            .collect();
        let port = self.random.choice(ports).unwrap();
        let (kind, listens, hangs) = match self.random.u8(..4) {
            0 => ("process returns", true, false),
            1 => ("process hangs", true, true),
            _ => ("process deaths", false, false),
        };
        self.operation(kind, || format!("port {port}"));
        self.listen(AGENTS[0], port, listens);
        self.consul.agents[0].hung.extend(hangs.then_some(port));
    }

    pub fn restart_with_a_new_id(&mut self) -> Order {
        let (name, port) = RESTARTER;
        self.processes.restarts += 1;
        self.listen(AGENTS[0], port, true);
        let (id, token) = (
            format!("{name}-{}", self.processes.restarts),
            self.tokens.last().cloned(),
        );
        let (path, body) = (
            "/v1/agent/service/register".into(),
            json!({ "ID": id, "Name": name, "Port": port }).to_string(),
        );
        Order {
            body,
            ..Order::plain(id, path, token)
        }
    }

    /// No listening process's only instance is ever reaped. What changes within the last
    /// round trips cannot be known, and those take up to a second before the shim looks again.
    pub fn justify_reaping(&mut self, node: &str, local: &Local) -> Option<&'static str> {
        let (service, agent, now) = (&local.service, &self.consul.agents[0], self.consul.now);
        let slack = if self.has(Fault::Network) || self.has(Fault::Agents) {
            4 * MOMENT
        } else {
            MOMENT
        };
        let is_news = |at: Option<&Duration>| at.is_some_and(|at| *at + slack > now);
        if !self.has(Fault::Deaths) || node != AGENTS[0] {
            return None;
        }
        let is_orphaned = |(id, _): &(String, String)| {
            self.processes.reaped.contains(id)
                && agent
                    .services
                    .get(id)
                    .is_none_or(|it| it.failing_check.is_some())
        };
        if service.destination.as_ref().is_some_and(is_orphaned) {
            return Some("proxies of reaped instances removed");
        }
        let departed = self
            .consul
            .departures
            .iter()
            .rev()
            .take_while(|it| it.at + slack > now)
            .map(|it| &it.service);
        let mut others = agent
            .services
            .values()
            .map(|it| &it.service)
            .chain(departed)
            .filter(|it| it.id != service.id);
        let rests_since = self.processes.resting_since.get(&service.id);
        let verdict = match () {
            () if service.port == 0
                || local.is_in_maintenance && !is_news(rests_since) && slack == MOMENT =>
            {
                return None;
            }
            () if others.any(|it| (&it.name, it.port) == (&service.name, service.port)) => {
                "replaced instances reaped"
            }
            () if !agent.listening.contains(&service.port) => "dead instances reaped",
            () if is_news(self.processes.started_at.get(&service.port)) => {
                "instances reaped just as they returned"
            }
            () => return None,
        };
        self.processes.reaped.insert(service.id.clone());
        Some(verdict)
    }

    /// The reaper is removing a catalog entry by check-and-set.
    pub fn judge_entry_removal(&mut self, node: &str, id: &str) {
        let now = self.consul.now;
        let is_real = |entry: &&Local| {
            self.consul
                .instances(node)
                .any(|it| it.service.serial == entry.service.serial)
        };
        let real = self.consul.entry(node, id).filter(is_real);
        // The catalog is behind by as long as a reply or a leader takes.
        let was_dead = self
            .processes
            .returned_at
            .get(node)
            .is_some_and(|at| *at + REAP_AFTER > now);
        let is_dead = self
            .consul
            .agent_named(node)
            .is_some_and(|it| it.liveness != Liveness::Running)
            || was_dead;
        let is_alive = |entry: &Local| {
            let has_heir = self
                .consul
                .instances(node)
                .any(|it| it.service.port == entry.service.port && it.service.id != id);
            // The shim knows of an heir for a few seconds after that has left.
            let had_heir = self.consul.departures.iter().any(|it| {
                it.service.port == entry.service.port
                    && it.service.id != id
                    && it.at + 2 * REAP_AFTER > now
            });
            self.has_long_listened(node, entry)
                && !has_heir
                && !had_heir
                && !self
                    .consul
                    .agent_named(node)
                    .unwrap()
                    .hung
                    .contains(&entry.service.port)
        };
        if self.consul.entry(node, id).is_some_and(is_alive)
            || self
                .consul
                .agent_named(node)
                .is_some_and(|it| it.has_id_clash && node == AGENTS[0])
        {
            return self.break_promise(
                &id[..id.len().min(6)],
                format!("the shim reaps the entry of {id} on {node}, which may be alive"),
            );
        }
        match real {
            None => self.tally.add("leftover entries reaped"),
            Some(_) if node != AGENTS[0] && is_dead && self.has(Fault::Deaths) => {
                self.tally.add("entries of dead nodes reaped")
            }
            Some(entry) if node == AGENTS[0] && !self.ledger.is_known(entry, now) => self
                .tally
                .add("entries reaped just as they were registered around the shim"),
            Some(_) => self.break_promise(
                &id[..id.len().min(6)],
                format!("the shim reaps the entry of {id} on {node}"),
            ),
        }
    }
}
