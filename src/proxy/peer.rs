//! Who is calling.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use super::state::Proxy;

/// The client at the other end of a connection.
pub struct Peer {
    pub proxy: Arc<Proxy>,
    /// `None` on a unix socket.
    pub ends: Option<Ends>,
    pub certificate: Option<blake3::Hash>,
    pub has_asked: AtomicBool,
    /// Whether its latest request is one that Consul may hold for minutes.
    pub is_parked: AtomicBool,
    /// Whether it has closed its side of an HTTP/1 connection.
    pub has_hung_up: AtomicBool,
}

impl Peer {
    /// `None` on a unix socket.
    pub fn address(&self) -> Option<IpAddr> {
        self.ends.map(|ends| ends.client.ip().to_canonical())
    }
}

/// The two ends of a TCP connection.
#[derive(Clone, Copy)]
pub struct Ends {
    pub client: SocketAddr,
    pub local: SocketAddr,
}
