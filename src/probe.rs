//! Finds out whether anything listens on an instance's port. A probe opens a
//! TCP connection, sends nothing, and closes it.

use std::io::ErrorKind;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, join_all};
use parking_lot::Mutex;
use tokio::net::{TcpStream, lookup_host};
use tokio::time::{Instant, sleep_until, timeout};

use crate::model::{Endpoint, Probe};

/// Linux takes 3 s to report that nothing on a local network has an address.
const TIMEOUT: Duration = Duration::from_secs(4);
/// Probes start in groups, as waking up for each would cost more than the probe.
const GROUPS_A_SECOND: u32 = 4;
/// A name with more addresses than this is no single process.
const MAX_ADDRESSES: usize = 8;

/// Tries one address. The simulator has its own.
pub type Connect = Box<dyn Fn(SocketAddr) -> BoxFuture<'static, Probe> + Send + Sync>;

pub struct Prober {
    connect: Connect,
    group_size: u32,
    /// When the latest group starts, and how many probes it has.
    latest_group: Mutex<(Instant, u32)>,
}

impl Prober {
    pub fn new(per_second: u32) -> Self {
        Self::over(Box::new(|address| connect(address).boxed()), per_second)
    }

    pub fn over(connect: Connect, per_second: u32) -> Self {
        Self {
            connect,
            group_size: per_second / GROUPS_A_SECOND,
            latest_group: Mutex::new((Instant::now(), 0)),
        }
    }

    /// Waits until the rate allows it.
    pub async fn probe(&self, endpoint: &Endpoint) -> Probe {
        sleep_until(self.next_start()).await;
        let addresses = match (endpoint.host.parse::<IpAddr>(), endpoint.port) {
            (Ok(address), _) => vec![address],
            (Err(_), port) => {
                match timeout(TIMEOUT, lookup_host((endpoint.host.as_str(), port))).await {
                    Ok(Ok(found)) => found.map(|it| it.ip()).collect(),
                    _ => return Probe::Unknown,
                }
            }
        };
        let tries = targets(endpoint, addresses)
            .into_iter()
            .map(|it| (self.connect)((it, endpoint.port).into()));
        join_all(tries)
            .await
            .into_iter()
            .max()
            .unwrap_or(Probe::Unknown)
    }

    fn next_start(&self) -> Instant {
        let (start, size) = &mut *self.latest_group.lock();
        let next = *start + Duration::from_secs(1) / GROUPS_A_SECOND;
        if *size >= self.group_size || next <= Instant::now() {
            (*start, *size) = (next.max(Instant::now()), 0);
        }
        *size += 1;
        *start
    }
}

/// The addresses to try. None if any must not be tried, or would be this host and not the instance's.
fn targets(endpoint: &Endpoint, addresses: Vec<IpAddr>) -> Vec<IpAddr> {
    let mut addresses: Vec<IpAddr> = addresses.iter().map(IpAddr::to_canonical).collect();
    let is_off_limits = |address: &IpAddr| match address {
        _ if address.is_multicast() || address.is_unspecified() => true,
        _ if address.is_loopback() => !endpoint.is_on_this_host,
        IpAddr::V4(address) => address.is_link_local() || address.is_broadcast(),
        IpAddr::V6(address) => address.is_unicast_link_local(),
    };
    if addresses.len() > MAX_ADDRESSES || addresses.iter().any(is_off_limits) {
        return Vec::new();
    }
    // A service behind a sidecar often registers no address, and listens on loopback alone.
    if endpoint.is_nodes_address
        && endpoint.is_on_this_host
        && !addresses.iter().any(IpAddr::is_loopback)
    {
        addresses.push(Ipv4Addr::LOCALHOST.into());
    }
    addresses
}

async fn connect(address: SocketAddr) -> Probe {
    match timeout(TIMEOUT, TcpStream::connect(address)).await {
        // A connection to a free local port can be given that very port, and so meet itself.
        Ok(Ok(stream)) if stream.local_addr().is_ok_and(|it| it == address) => Probe::Refused,
        Ok(Ok(_)) => Probe::Accepted,
        Ok(Err(error)) => match error.kind() {
            ErrorKind::ConnectionRefused | ErrorKind::HostUnreachable => Probe::Refused,
            ErrorKind::ConnectionReset => Probe::Accepted,
            ErrorKind::NetworkUnreachable | ErrorKind::NetworkDown | ErrorKind::TimedOut => {
                Probe::Silent
            }
            _ => Probe::Unknown,
        },
        Err(_) => Probe::Silent,
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;

    fn endpoint(host: &str, is_on_this_host: bool, is_nodes_address: bool) -> Endpoint {
        Endpoint {
            host: host.into(),
            port: 80,
            is_on_this_host,
            is_nodes_address,
        }
    }

    #[test]
    fn only_addresses_that_can_be_the_instances_own_are_tried() {
        for (addresses, is_on_this_host, is_nodes_address, expected) in [
            ("10.0.0.1 fd00::1", true, false, "10.0.0.1 fd00::1"),
            ("10.0.0.1", true, true, "10.0.0.1 127.0.0.1"),
            ("10.0.0.1", false, true, "10.0.0.1"),
            ("127.0.0.2", true, true, "127.0.0.2"),
            ("127.0.0.1", false, false, ""),
            ("::1", false, false, ""),
            ("10.0.0.1 169.254.0.1", true, true, ""),
            ("::ffff:169.254.0.1", true, false, ""),
            ("fe80::1", true, false, ""),
            ("224.0.0.1", true, false, ""),
            ("ff02::1", true, false, ""),
            ("255.255.255.255", true, false, ""),
            ("0.0.0.0", true, false, ""),
            (&["10.0.0.1"; 9].join(" "), true, false, ""),
        ] {
            let parsed = addresses.split(' ').map(|it| it.parse().unwrap()).collect();
            let tried = targets(&endpoint("", is_on_this_host, is_nodes_address), parsed);
            assert_eq!(
                Vec::from_iter(tried.iter().map(IpAddr::to_string)).join(" "),
                expected,
                "{addresses}"
            );
        }
    }

    #[tokio::test(start_paused = true)]
    async fn probes_keep_to_their_rate() {
        let starts = Arc::new(Mutex::new(Vec::new()));
        let noted = starts.clone();
        let connect = move |_| {
            noted.lock().push(Instant::now());
            async { Probe::Accepted }.boxed()
        };
        let (prober, target) = (
            Prober::over(Box::new(connect), 40),
            endpoint("10.0.0.1", true, false),
        );
        join_all((0..200).map(|_| prober.probe(&target))).await;
        let starts = starts.lock();
        assert!(
            starts
                .windows(41)
                .all(|it| it[40] - it[0] >= Duration::from_secs(1))
        );
        assert!(starts[199] - starts[0] < Duration::from_secs(5));
    }
}
