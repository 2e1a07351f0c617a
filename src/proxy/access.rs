//! Keeps callers from borrowing the shim's standing with the agent: its address, and its client certificate.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use super::peer::Peer;
use super::respond::Refusal;
use super::state::Options;
use crate::cluster::admits;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Wanted {
    Read,
    /// A write that only passes through to the upstream.
    UpstreamWrite,
    /// One that has its use while the upstream is away: it is for another member, or concerns the queue.
    OtherWrite,
}

impl Peer {
    /// Whether its requests may go to an agent at all.
    pub fn may_reach_agents(&self, options: &Options) -> bool {
        let is_exposed = self.ends.is_some_and(|ends| ends.listens_beyond_loopback);
        !(options.guards_certificate
            && is_exposed
            && self.certificate.is_none()
            && self.other_host().is_some())
    }

    /// `false` may only mean that the agent has yet to be asked.
    pub fn is_known_to_write(&self, options: &Options) -> bool {
        match (&options.allow_write_from[..], self.other_host()) {
            ([], None) => true,
            ([], Some(host)) => {
                let cluster = &self.proxy.engine.cluster;
                cluster.has_current_write_list(self.proxy.upstream().fresh_epoch())
                    && cluster.takes_writes_from(host)
            }
            // File permissions guard a unix socket.
            (networks, _) => self
                .address()
                .is_none_or(|address| admits(networks, address)),
        }
    }

    pub async fn check_access(&self, wanted: Wanted) -> Result<(), Refusal> {
        let options = self.proxy.options.get();
        let cluster = &self.proxy.engine.cluster;
        if !self.may_reach_agents(&options) {
            return Err(Refusal::CertificateNotLent);
        }
        if wanted == Wanted::Read || self.is_known_to_write(&options) {
            return Ok(());
        }
        let Some(host) = self
            .other_host()
            .filter(|_| options.allow_write_from.is_empty())
        else {
            return Err(Refusal::WriteRestricted("--allow-write-from"));
        };
        let outcome = cluster
            .read_write_list(self.proxy.upstream().fresh_epoch())
            .await;
        if !cluster.takes_writes_from(host) {
            return Err(Refusal::WriteRestricted(
                "the agent's allow_write_http_from",
            ));
        }
        // An agent that came back just now would take the write before the shim had its new list.
        let last_list_will_do = wanted == Wanted::OtherWrite && cluster.last_write_list().is_some();
        if last_list_will_do {
            Ok(())
        } else {
            Ok(outcome?)
        }
    }

    /// `None` for a caller with the address that the kernel gives this host's own connections. With no shim it
    /// would reach the agent from the same address as the shim does, so the agent's verdict on the shim is its own.
    fn other_host(&self) -> Option<IpAddr> {
        let address = self.address()?;
        let own = [
            Ipv4Addr::LOCALHOST.into(),
            Ipv6Addr::LOCALHOST.into(),
            self.ends?.local.ip().to_canonical(),
        ];
        (!own.contains(&address)).then_some(address)
    }
}
