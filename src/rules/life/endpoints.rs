//! Where an instance's process may be listening.

use std::net::IpAddr;

use crate::model::{Endpoint, Instance, LocalService};

const LOOPBACK: &str = "127.0.0.1";

/// The machine of an instance's node.
#[derive(Clone, Copy)]
pub struct Machine<'a> {
    /// Empty if it is unknown.
    pub address: &'a str,
    /// A loopback address then means the same to its agent and to the shim.
    pub is_this_host: bool,
}

impl<'a> Machine<'a> {
    /// Agents that gossip on loopback are all on one host.
    pub fn of(address: &'a str, is_own_node: bool, agent_is_on_this_host: bool) -> Self {
        let is_loopback = address.parse().is_ok_and(|ip: IpAddr| ip.is_loopback());
        Self {
            address,
            is_this_host: agent_is_on_this_host && (is_own_node || is_loopback),
        }
    }

    /// Where its consumers reach it, which comes first, and where its proxies do.
    pub fn serving_at<'l>(
        self,
        instance: &Instance,
        of_proxies: impl IntoIterator<Item = &'l LocalService>,
    ) -> Vec<Endpoint> {
        let hosts = match instance.address.as_str() {
            // A service behind a sidecar often registers no address, and listens on loopback alone.
            "" if self.is_this_host => vec![self.address, LOOPBACK],
            "" => vec![self.address],
            own => vec![own],
        };
        let own = hosts.into_iter().map(|host| (host, instance.port));
        let local = of_proxies
            .into_iter()
            .map(|local| match local.address.as_str() {
                "" => (LOOPBACK, local.port),
                stated => (stated, local.port),
            });
        let mut endpoints = Vec::new();
        for endpoint in own
            .chain(local)
            .filter_map(|(host, port)| self.endpoint(host, port))
        {
            if !endpoints.contains(&endpoint) {
                endpoints.push(endpoint);
            }
        }
        endpoints
    }

    /// The same with the node's own address. An instance may state a public one, which its host cannot reach.
    pub fn alive_at<'l>(
        self,
        instance: &Instance,
        of_proxies: impl IntoIterator<Item = &'l LocalService>,
    ) -> Vec<Endpoint> {
        let mut endpoints = self.serving_at(instance, of_proxies);
        let at_node = self.endpoint(self.address, instance.port);
        endpoints.extend(at_node.filter(|at| self.is_this_host && !endpoints.contains(at)));
        endpoints
    }

    /// Whether a process that listens for one would listen for the other.
    pub fn share_a_port(self, one: &Instance, other: &Instance) -> bool {
        let is_at_node = |instance: &Instance| ["", self.address].contains(&&*instance.address);
        one.port == other.port
            && (one.address == other.address || is_at_node(one) && is_at_node(other))
    }

    fn endpoint(self, host: &str, port: i64) -> Option<Endpoint> {
        Some(Endpoint {
            host: Some(host.to_owned()).filter(|host| !host.is_empty())?,
            port: port.try_into().ok().filter(|port| *port != 0)?,
            is_on_this_host: self.is_this_host,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::build::service;

    #[test]
    fn an_instance_may_listen_at_its_address_at_its_nodes_or_where_its_proxy_says() {
        let local = |address: &str, port| {
            Some(LocalService {
                address: address.into(),
                port,
            })
        };
        for (address, port, of_proxy, is_this_host, expected) in [
            ("own", 80, None, false, "own:80"),
            ("own", 80, None, true, "own:80 node:80"),
            ("", 80, None, false, "node:80"),
            ("", 80, None, true, "node:80 127.0.0.1:80"),
            ("", 80, local("", 80), true, "node:80 127.0.0.1:80"),
            ("own", 80, local("::1", 81), false, "own:80 [::1]:81"),
            ("own", 0, local("", 81), true, "127.0.0.1:81"),
            ("own", 0, None, true, ""),
            ("own", 70_000, None, true, ""),
        ] {
            let instance = Instance {
                address: address.into(),
                port,
                ..service("web", "web")
            };
            let machine = Machine {
                address: "node",
                is_this_host,
            };
            let found = machine.alive_at(&instance, &of_proxy);
            assert_eq!(
                Vec::from_iter(found.iter().map(ToString::to_string)).join(" "),
                expected
            );
        }
    }
}
