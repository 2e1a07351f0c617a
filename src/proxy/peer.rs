//! Who is calling.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use rustls::pki_types::CertificateDer;
use x509_cert::der::Decode;

use super::state::Proxy;
use crate::upstream::Pool;

/// The client at the other end of a connection.
pub struct Peer {
    pub proxy: Arc<Proxy>,
    /// `None` on a unix socket.
    pub ends: Option<Ends>,
    pub role: Role,
    pub certificate: Option<Box<Certificate>>,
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

/// What a listener is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Proxy,
    /// Health, readiness and metrics alone.
    Admin,
}

/// A client certificate that has been verified.
pub struct Certificate {
    pub hash: blake3::Hash,
    pub name: Option<String>,
}

impl Certificate {
    /// Its name is its subject, or if that is empty its first DNS name or URI.
    pub fn of(der: &CertificateDer<'_>) -> Self {
        let subject = x509_cert::Certificate::from_der(der).ok().map(|it| it.tbs_certificate().subject().to_string());
        let alternative = || {
            let parsed = webpki::EndEntityCert::try_from(der).ok()?;
            parsed.valid_dns_names().chain(parsed.valid_uri_names()).next().map(str::to_owned)
        };
        Self { hash: blake3::hash(der), name: subject.filter(|it| !it.is_empty()).or_else(alternative) }
    }
}

/// The two ends of a TCP connection.
#[derive(Clone, Copy)]
pub struct Ends {
    pub client: SocketAddr,
    pub local: SocketAddr,
}
