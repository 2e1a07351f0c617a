//! Who is calling.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use http::HeaderMap;
use http::header::USER_AGENT;
use rustls::ServerConfig;
use rustls::pki_types::CertificateDer;
use x509_cert::der::Decode;

use super::state::Proxy;
use crate::store::Sender;
use crate::store::departures::shortened;
use crate::upstream::{Class, Holder, Pool};

/// The client at the other end of a connection.
pub struct Peer {
    pub proxy: Arc<Proxy>,
    /// `None` on a unix socket.
    pub ends: Option<Ends>,
    pub role: Role,
    /// It had closed its side before the shim started, while its connection waited in the backlog.
    pub had_gone: bool,
    pub certificate: Option<Box<Certificate>>,
    /// Whether the latest request that hyper has served is one that Consul may hold for minutes.
    pub is_parked: AtomicBool,
}

impl Peer {
    /// Who has sent a request with these headers, but for its token.
    pub fn sender(&self, headers: &HeaderMap) -> Sender {
        Sender {
            address: self.address(),
            certificate: self
                .certificate
                .as_ref()
                .and_then(|it| it.name.as_deref())
                .map(shortened),
            user_agent: headers
                .get(USER_AGENT)
                .map(|it| shortened(&String::from_utf8_lossy(it.as_bytes()))),
            token: None,
        }
    }

    /// `None` on a unix socket.
    pub fn address(&self) -> Option<IpAddr> {
        self.ends.map(|ends| ends.client.ip().to_canonical())
    }

    /// `None` if it speaks plain HTTP.
    pub fn tls(&self) -> Option<Arc<ServerConfig>> {
        self.proxy
            .tls
            .get()
            .filter(|_| self.ends.is_some() && self.role == Role::Proxy)
    }

    pub fn holder(&self, class: Class) -> Holder {
        Holder {
            class,
            requester: self.address().into(),
        }
    }

    /// The pool for its requests of this class to the upstream, which is its own where that can be.
    pub fn upstream_pool(&self, class: Class) -> Arc<Pool> {
        let own = self
            .proxy
            .options
            .get()
            .caller_pools
            .as_ref()
            .and_then(|pools| pools.of(self.holder(class)));
        own.unwrap_or_else(|| self.proxy.upstream().clone())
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
        let subject = x509_cert::Certificate::from_der(der)
            .ok()
            .map(|it| it.tbs_certificate().subject().to_string());
        let alternative = || {
            let parsed = webpki::EndEntityCert::try_from(der).ok()?;
            parsed
                .valid_dns_names()
                .chain(parsed.valid_uri_names())
                .next()
                .map(str::to_owned)
        };
        Self {
            hash: blake3::hash(der),
            name: subject.filter(|it| !it.is_empty()).or_else(alternative),
        }
    }
}

/// The two ends of a TCP connection.
#[derive(Clone, Copy)]
pub struct Ends {
    pub client: SocketAddr,
    pub local: SocketAddr,
    pub listens_beyond_loopback: bool,
}
