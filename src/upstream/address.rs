//! Addresses in the forms that Consul's own clients take.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::PathBuf;
use std::str::FromStr;

use http::uri::Authority;

const CONSUL_HTTP_PORT: u16 = 8500;
const EXPECTED: &str = "expected HOST:PORT, http://HOST:PORT, https://HOST:PORT or unix:///PATH";

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Address {
    Tcp { host: String, port: u16, tls: bool },
    Unix(PathBuf),
}

impl Address {
    /// Another agent, reached the way this one is.
    pub fn peer(&self, socket: SocketAddr) -> Self {
        Self::Tcp {
            host: socket.ip().to_string(),
            port: socket.port(),
            tls: self.is_tls(),
        }
    }

    pub fn is_tls(&self) -> bool {
        matches!(self, Self::Tcp { tls: true, .. })
    }

    /// Going by its text alone.
    pub fn is_on_this_host(&self) -> bool {
        match self {
            Self::Tcp { host, .. } => {
                host == "localhost" || host.parse().is_ok_and(|it: IpAddr| it.is_loopback())
            }
            Self::Unix(_) => true,
        }
    }

    /// `None` for a name or a unix socket.
    pub fn ip(&self) -> Option<IpAddr> {
        match self {
            Self::Tcp { host, .. } => host.parse().ok(),
            Self::Unix(_) => None,
        }
    }

    pub fn is_on_ipv4_loopback(&self) -> bool {
        matches!(self, Self::Tcp { host, .. } if !host.contains(':')) && self.is_on_this_host()
    }

    pub fn port(&self) -> u16 {
        match self {
            Self::Tcp { port, .. } => *port,
            Self::Unix(_) => CONSUL_HTTP_PORT,
        }
    }

    /// The value for a `Host` header, which like Go's has no port if that is the scheme's own.
    pub(super) fn host_header(&self) -> String {
        let authority = self.authority();
        authority
            .strip_suffix(if self.is_tls() { ":443" } else { ":80" })
            .unwrap_or(&authority)
            .to_owned()
    }

    pub fn authority(&self) -> String {
        match self {
            Self::Tcp { host, port, .. } if host.contains(':') => format!("[{host}]:{port}"),
            Self::Tcp { host, port, .. } => format!("{host}:{port}"),
            Self::Unix(_) => "localhost".to_owned(),
        }
    }

    /// `None` for credentials in the authority, or a port that is no port.
    pub fn from_authority(authority: &Authority, tls: bool, default_port: u16) -> Option<Self> {
        let port = match authority.as_str().strip_prefix(authority.host())? {
            "" => default_port,
            rest => rest.strip_prefix(':')?.parse().ok()?,
        };
        let host = match authority.host().strip_prefix('[') {
            Some(bracketed) => bracketed
                .strip_suffix(']')
                .filter(|it| it.parse::<Ipv6Addr>().is_ok())?,
            None => authority.host(),
        };
        (!host.is_empty() && port != 0 && !authority.as_str().contains('@')).then(|| Self::Tcp {
            host: host.to_ascii_lowercase(),
            port,
            tls,
        })
    }
}

impl FromStr for Address {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (scheme, rest) = text.trim().split_once("://").unwrap_or(("", text.trim()));
        let (tls, default_port) = match scheme.to_ascii_lowercase().as_str() {
            "unix" if !rest.is_empty() => return Ok(Self::Unix(rest.into())),
            "" => (false, CONSUL_HTTP_PORT),
            "http" => (false, 80),
            "https" => (true, 443),
            _ => return Err(EXPECTED),
        };
        let authority = without_needless_brackets(rest)
            .trim_end_matches('/')
            .parse()
            .map_err(|_| EXPECTED)?;
        Self::from_authority(&authority, tls, default_port).ok_or(EXPECTED)
    }
}

/// `[$(HOST_IP)]:8500` then serves for an address of either family.
pub fn without_needless_brackets(text: &str) -> String {
    match text.strip_prefix('[').and_then(|it| it.split_once(']')) {
        Some((host, rest)) if host.parse::<Ipv4Addr>().is_ok() => format!("{host}{rest}"),
        _ => text.to_owned(),
    }
}

impl fmt::Display for Address {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp { tls: true, .. } => write!(out, "https://{}", self.authority()),
            Self::Tcp { tls: false, .. } => write!(out, "http://{}", self.authority()),
            Self::Unix(path) => write!(out, "unix://{}", path.display()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_form_that_consul_clients_take_is_read() {
        for (text, expected) in [
            ("127.0.0.1:8500", "http://127.0.0.1:8500"),
            ("Consul", "http://consul:8500"),
            ("http://consul/", "http://consul:80"),
            ("HTTPS://[::1]:8501", "https://[::1]:8501"),
            ("http://[192.0.2.1]:8500", "http://192.0.2.1:8500"),
            ("unix:///run/consul.sock", "unix:///run/consul.sock"),
        ] {
            assert_eq!(text.parse::<Address>().unwrap().to_string(), expected);
        }
    }

    #[test]
    fn anything_else_is_refused() {
        for text in [
            "",
            "ftp://a",
            "http://a/v1",
            "a:99999",
            "a:0",
            "a:x",
            "[a]:1",
            "http://u:p@a",
            "unix://",
        ] {
            assert_eq!(text.parse::<Address>(), Err(EXPECTED), "{text}");
        }
    }
}
