//! Reads single values. Each error says what was expected.

use std::fmt;
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use globset::Glob;
use ipnet::IpNet;
use jiff::SignedDuration;
use rustls::pki_types::ServerName;
use tracing::Level;

use crate::upstream::{Address, without_needless_brackets};

type Parsed<T> = Result<T, &'static str>;

const LONGEST_DURATION: Duration = Duration::from_secs(72 * 60 * 60);
const LARGEST_COUNT: usize = 100_000_000;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Listen {
    Tcp(SocketAddr),
    Unix(PathBuf),
}

impl FromStr for Listen {
    type Err = &'static str;

    fn from_str(text: &str) -> Parsed<Self> {
        match text.trim().strip_prefix("unix://") {
            Some(path) if !path.is_empty() => Some(Self::Unix(path.into())),
            _ => without_needless_brackets(text.trim())
                .to_socket_addrs()
                .ok()
                .and_then(|found| found.min_by_key(SocketAddr::is_ipv6))
                .map(Self::Tcp),
        }
        .ok_or("expected HOST:PORT or unix:///PATH")
    }
}

impl fmt::Display for Listen {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp(address) => address.fmt(out),
            Self::Unix(path) => write!(out, "unix://{}", path.display()),
        }
    }
}

impl Listen {
    pub fn is_beyond_loopback(&self) -> bool {
        matches!(self, Self::Tcp(address) if !address.ip().to_canonical().is_loopback())
    }

    /// Whether a connection to `address` would arrive here.
    pub fn receives(&self, address: &Address) -> bool {
        match (self, address) {
            (Self::Unix(own), Address::Unix(other)) => {
                own == other
                    || own
                        .canonicalize()
                        .is_ok_and(|own| other.canonicalize().is_ok_and(|it| it == own))
            }
            (Self::Tcp(own), Address::Tcp { host, port, .. }) if own.port() == *port => {
                let own = own.ip().to_canonical();
                let arrives = |other: SocketAddr| {
                    let other = other.ip().to_canonical();
                    // Only an address of this machine can be bound.
                    let is_local = || std::net::UdpSocket::bind((other, 0)).is_ok();
                    let any_of_ours =
                        own.is_unspecified() && (own.is_ipv6() || other.is_ipv4()) && is_local();
                    other == own || any_of_ours || other.is_unspecified() && own.is_loopback()
                };
                (host.as_str(), *port)
                    .to_socket_addrs()
                    .is_ok_and(|mut found| found.any(arrives))
            }
            _ => false,
        }
    }
}

/// Takes what Go's `strconv.ParseBool` does, and the usual words.
pub fn switch(text: &str) -> Parsed<bool> {
    match text.trim().to_ascii_lowercase().as_str() {
        "true" | "t" | "1" | "yes" | "on" => Ok(true),
        "false" | "f" | "0" | "no" | "off" => Ok(false),
        _ => Err("expected true or false"),
    }
}

pub fn duration(text: &str) -> Parsed<Duration> {
    let duration = text
        .trim()
        .parse::<SignedDuration>()
        .ok()
        .and_then(|it| Duration::try_from(it).ok());
    duration
        .filter(|it| !it.is_zero() && *it <= LONGEST_DURATION)
        .ok_or("expected a duration with a unit, such as 500ms, 30s or 2m, of at most 72h")
}

pub fn count(text: &str) -> Parsed<usize> {
    count_or_none(text)
        .ok()
        .filter(|it| *it > 0)
        .ok_or("expected a whole number from 1 to 100000000")
}

pub fn count_or_none(text: &str) -> Parsed<usize> {
    text.trim()
        .parse()
        .ok()
        .filter(|it| *it <= LARGEST_COUNT)
        .ok_or("expected a whole number from 0 to 100000000")
}

pub fn port(text: &str) -> Parsed<u16> {
    text.trim()
        .parse()
        .ok()
        .filter(|it| *it > 0)
        .ok_or("expected a port from 1 to 65535")
}

pub fn network(text: &str) -> Parsed<IpNet> {
    let single = |_| text.trim().parse::<IpAddr>().map(IpNet::from);
    text.trim()
        .parse()
        .or_else(single)
        .map_err(|_| "expected a network such as 10.0.0.0/8, or one address")
}

pub fn host_and_port(text: &str) -> Parsed<Address> {
    let address = text
        .trim()
        .parse()
        .ok()
        .and_then(|it| Address::from_authority(&it, false, 0));
    address.ok_or("expected HOST:PORT")
}

pub fn server_name(text: &str) -> Parsed<ServerName<'static>> {
    // Consul's client ignores a port here.
    let name = text
        .trim()
        .split_once(':')
        .filter(|(_, port)| port.parse::<u16>().is_ok())
        .map_or(text.trim(), |it| it.0);
    ServerName::try_from(name.to_owned()).map_err(|_| "expected a host name or an IP address")
}

/// A comma-separated list becomes one glob with alternatives.
pub fn glob(text: &str) -> Parsed<Glob> {
    let parts: Vec<&str> = text.split(',').map(str::trim).collect();
    let glob = Glob::new(&format!("{{{}}}", parts.join(","))).ok();
    glob.filter(|_| !parts.contains(&""))
        .ok_or("expected a pattern such as web-*")
}

pub fn level(text: &str) -> Parsed<Level> {
    text.trim()
        .parse()
        .map_err(|_| "expected error, warn, info or debug")
}

/// An empty selector is usually a shell variable that was never set.
pub fn non_empty(text: &str) -> Parsed<String> {
    (!text.is_empty())
        .then(|| text.to_owned())
        .ok_or("expected a value that is not empty")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_comma_separates_globs_unless_it_is_inside_one() {
        for text in ["{web,api}-*", "web-*, api-*", "db,{web,api}-?"] {
            let matcher = glob(text).unwrap().compile_matcher();
            assert_eq!(
                ["web-1", "api-1", "web", ""].map(|it| matcher.is_match(it)),
                [true, true, false, false],
                "{text}"
            );
        }
        assert!(["", "a,", "{a", "[a"].iter().all(|it| glob(it).is_err()));
    }
}
