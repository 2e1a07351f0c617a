//! The host's table of listening sockets.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use crate::model::Listener;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    Tcp,
    Udp,
}

/// The order of the fields keeps the sockets of one address and port together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Socket {
    pub port: u16,
    pub address: IpAddr,
    /// Bound to `::`, it takes no IPv4 connections.
    pub is_ipv6_only: bool,
    pub listener: Listener,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Sockets(Vec<Socket>);

impl FromIterator<Socket> for Sockets {
    fn from_iter<I: IntoIterator<Item = Socket>>(sockets: I) -> Self {
        let mut sockets: Vec<Socket> = sockets.into_iter().collect();
        sockets.sort_unstable();
        sockets.dedup();
        Self(sockets)
    }
}

impl Sockets {
    /// Whatever would take a connection to one of this host's own addresses.
    pub fn at(&self, target: SocketAddr) -> impl Iterator<Item = Listener> {
        let bound_to = move |address: IpAddr| self.bound_to(address, target.port());
        let to_any_ipv4 = bound_to(Ipv4Addr::UNSPECIFIED.into()).filter(move |_| target.is_ipv4());
        let to_any_ipv6 = bound_to(Ipv6Addr::UNSPECIFIED.into())
            .filter(move |socket| target.is_ipv6() || !socket.is_ipv6_only);
        bound_to(target.ip())
            .chain(to_any_ipv4)
            .chain(to_any_ipv6)
            .map(|socket| socket.listener)
    }

    pub fn is_open(&self, target: SocketAddr) -> bool {
        self.at(target).next().is_some()
    }

    pub fn iter(&self) -> impl Iterator<Item = Socket> {
        self.0.iter().copied()
    }

    fn bound_to(&self, address: IpAddr, port: u16) -> impl Iterator<Item = &Socket> {
        let first = self
            .0
            .partition_point(|socket| (socket.port, socket.address) < (port, address));
        self.0[first..]
            .iter()
            .take_while(move |socket| (socket.port, socket.address) == (port, address))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wildcard_covers_only_the_addresses_of_its_own_kind() {
        for (bound_to, is_ipv6_only, target, expected) in [
            ("10.0.0.1", false, "10.0.0.1:80", true),
            ("10.0.0.1", false, "10.0.0.1:81", false),
            ("10.0.0.1", false, "10.0.0.2:80", false),
            ("0.0.0.0", false, "10.0.0.2:80", true),
            ("0.0.0.0", false, "[fd00::1]:80", false),
            ("::", false, "10.0.0.2:80", true),
            ("::", true, "10.0.0.2:80", false),
            ("::", true, "[fd00::1]:80", true),
        ] {
            let sockets = Sockets::from_iter([Socket {
                port: 80,
                address: bound_to.parse().unwrap(),
                is_ipv6_only,
                listener: Listener::default(),
            }]);
            let is_open = sockets.is_open(target.parse().unwrap());
            assert_eq!(is_open, expected, "{bound_to} {is_ipv6_only} {target}");
        }
    }
}
