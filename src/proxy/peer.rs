//! Who is calling.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use super::state::Proxy;
use crate::upstream::Pool;

/// The client at the other end of a connection.
pub struct Peer {
    pub proxy: Arc<Proxy>,
    /// `None` on a unix socket.
    pub ends: Option<Ends>,
    pub certificate: Option<blake3::Hash>,
    /// Whether the latest request that hyper has served is one that Consul may hold for minutes.
    pub is_parked: AtomicBool,
}

impl Peer {
    /// `None` on a unix socket.
    pub fn address(&self) -> Option<IpAddr> {
        self.ends.map(|ends| ends.client.ip().to_canonical())
    }

    /// Consul's rule for `allow_write_http_from`. File permissions guard a unix socket.
    pub fn may_write(&self) -> bool {
        let allowed = &self.proxy.options.allow_write_from;
        allowed.is_empty() || self.address().is_none_or(|ip| allowed.iter().any(|network| network.contains(&ip)))
    }

    /// The pool for its blocking queries to the upstream, unless all callers share one.
    pub fn own_pool(&self) -> Option<Arc<Pool>> {
        Some(self.proxy.options.caller_pools.as_ref()?.of(self.address()))
    }
}

/// The two ends of a TCP connection.
#[derive(Clone, Copy)]
pub struct Ends {
    pub client: SocketAddr,
    pub local: SocketAddr,
}
