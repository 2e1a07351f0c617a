//! The shim's host, and the judges of ejection: no live instance is out of traffic, and no dead one is in it.

use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::time::sleep;

use super::consul::Local;
use super::ledger::MOMENT;
use super::settings::Setting;
use super::world::{AGENTS, Fault, Flaw, Shared, World};
use crate::host::{Network, Prober, Protocol, Socket, Sockets};
use crate::model::{Listener, Probe};

pub fn prober(world: &Shared) -> Prober {
    Prober::new(Host(world.clone()), 40)
}

struct Host(Shared);

impl Network for Host {
    fn sockets(&self, protocol: Protocol) -> BoxFuture<'static, io::Result<Sockets>> {
        let world = self.0.lock();
        let agent = &world.consul.agents[0];
        let is_hidden =
            |port: &u64| world.flaw == Some(Flaw::SilenceIsDeath) && agent.hung.contains(port);
        let socket = |port: &u64| Socket {
            port: *port as u16,
            address: Ipv4Addr::UNSPECIFIED.into(),
            is_ipv6_only: false,
            listener: Listener {
                inode: world.processes.started_at[port].as_millis() as u32,
                user: 0,
            },
        };
        let open = agent
            .listening
            .iter()
            .filter(|port| protocol == Protocol::Tcp && !is_hidden(port));
        std::future::ready(Ok(open.map(socket).collect())).boxed()
    }

    fn is_own(&self, address: IpAddr) -> bool {
        address.is_loopback() || address == self.0.lock().consul.agents[0].node_address()
    }

    fn resolve(&self, _: &str) -> BoxFuture<'static, Vec<IpAddr>> {
        std::future::ready(Vec::new()).boxed()
    }

    fn connect(&self, address: SocketAddr) -> BoxFuture<'static, Probe> {
        let (probe, takes) = self.0.lock().probe(address);
        sleep(takes).map(move |()| probe).boxed()
    }
}

impl World {
    /// A process that hangs takes no more connections once its backlog is full.
    fn probe(&mut self, address: SocketAddr) -> (Probe, Duration) {
        self.tally.add("probes");
        let (agents, port) = (&self.consul.agents, address.port().into());
        let at = |agent: &&_| super::consul::Agent::node_address(agent) == address.ip();
        let agent = agents.iter().find(at).unwrap_or(&agents[0]);
        match (agent.listening.contains(&port), agent.hung.contains(&port)) {
            (true, true) if self.flaw == Some(Flaw::SilenceIsDeath) => {
                (Probe::Refused, Duration::ZERO)
            }
            (true, true) => (Probe::Silent, Duration::from_secs(4)),
            (true, false) => (Probe::Accepted, self.millis(0..3)),
            (false, _) => (Probe::Refused, self.millis(0..3)),
        }
    }

    /// Its port has been open for longer than the shim's last round trips, which take up to a second before it looks again.
    pub fn has_long_listened(&self, node: &str, local: &Local) -> bool {
        let (port, is_slow) = (
            local.service.port,
            self.has(Fault::Network) || self.has(Fault::Agents),
        );
        let slack = if is_slow { 4 * MOMENT } else { MOMENT };
        self.consul
            .agent_named(node)
            .is_some_and(|agent| agent.listening.contains(&port))
            && self.processes.started_at[&port] + slack <= self.consul.now
    }

    /// The shim is sending its check for this instance of its own agent.
    pub fn judge_ejection(&mut self, id: &str, notes: &str) {
        let Some(local) = self.consul.agents[0]
            .services
            .get(id)
            .filter(|it| self.ledger.is_known(it, self.consul.now))
        else {
            return;
        };
        // A register that overtakes the shim's last look is mended afterwards, and the calm shows that.
        let registered = self
            .ledger
            .registered_through_shim
            .get(&local.service.serial);
        let is_new = registered.is_some_and(|at| *at + 30 * MOMENT > self.consul.now);
        let has_failed = |check: &super::consul::Check| {
            !check.is_passing || check.changed_at + 10 * MOMENT > self.consul.now
        };
        let (kind, is_right) = match notes.split(':').next().unwrap() {
            "not-listening" => (
                "ejections for a closed port",
                !self.has_long_listened(AGENTS[0], local),
            ),
            "port-taken" => ("ejections for a taken port", true),
            _ => (
                "ejections for a dead token",
                local.is_in_maintenance
                    || local.failing_check.is_some()
                    || local.check.iter().any(has_failed),
            ),
        };
        self.tally.add(kind);
        if !is_right && !is_new {
            self.break_promise(
                &id[..id.len().min(6)],
                format!("the shim ejects {id}, which is alive: {notes}"),
            );
        }
    }

    /// At the end of a calm.
    pub fn check_ejections(&mut self) {
        let agent = &self.consul.agents[0];
        let is_at_work = !self.setup.has_namespaces
            && !self.has(Fault::Balancer)
            && !self.runs_with(Setting::DryRun)
            && !self.runs_with(Setting::NoFallbackToken);
        let wrong = |local: &Local| {
            let service = &local.service;
            let entry = self.consul.entry(AGENTS[0], &service.id);
            let is_ejected =
                local.ejection.is_some() || entry.is_some_and(|it| it.ejection.is_some());
            let shares_port = agent
                .services
                .values()
                .any(|it| it.service.port == service.port && it.service.name != service.name);
            let is_partner = |other: &Local| {
                other.service.id.get(..6) == service.id.get(..6)
                    && other.service.destination.is_some() != service.destination.is_some()
            };
            let has_partner = agent.services.values().any(is_partner);
            let is_open = agent.listening.contains(&service.port);
            let is_news =
                |check: &super::consul::Check| check.changed_at + 10 * MOMENT > self.consul.now;
            let passes = Local {
                ejection: None,
                ..local.clone()
            }
            .is_passing();
            let was_open = self
                .processes
                .seen_open
                .contains(&(service.name.clone(), service.port));
            match entry.is_some_and(Local::is_passing) {
                _ if local.check.iter().any(is_news) || !is_at_work => None,
                _ if local.waits_for_its_partner() && !has_partner => None,
                _ if is_ejected && is_open && passes && !shares_port => {
                    Some("is alive, and still ejected")
                }
                true if was_open && !is_open => Some("is dead, and still takes traffic"),
                true if local.check.iter().any(|it| !it.is_passing)
                    && !self.setup.discards_check_output =>
                {
                    Some("is critical, and still takes traffic")
                }
                _ => None,
            }
        };
        let found = agent
            .services
            .values()
            .find_map(|it| Some((it.service.id.clone(), wrong(it)?)));
        let open = agent
            .services
            .values()
            .map(|it| &it.service)
            .filter(|it| agent.listening.contains(&it.port));
        let open = Vec::from_iter(open.map(|it| (it.name.clone(), it.port)));
        self.processes.seen_open.extend(open);
        if let Some((id, what)) = found {
            self.break_promise(&id[..id.len().min(6)], format!("{id} {what}"));
        }
    }
}
