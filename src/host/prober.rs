//! Finds out whether an instance's port is open. A probe opens a TCP connection, sends nothing,
//! and closes it. A port that the host's table shows to be open is never probed.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{BoxFuture, join_all};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until};

use super::sockets::{Protocol, Sockets};
use crate::cache::Cache;
use crate::model::{Endpoint, Probe};
use crate::upstream::Address;

/// Probes start in groups, as waking up for each would cost more than the probe.
const GROUPS_A_SECOND: u32 = 4;
/// A name with more addresses than this is no single process.
const MAX_ADDRESSES: usize = 8;
const RECENT: Duration = Duration::from_millis(500);

/// The host's network, or the simulator's.
pub trait Network: Send + Sync {
    fn sockets(&self, protocol: Protocol) -> BoxFuture<'static, io::Result<Sockets>>;
    /// Whether the address is this host's, so that the table of sockets covers it.
    fn is_own(&self, address: IpAddr) -> bool;
    /// Empty if the name does not resolve.
    fn resolve(&self, name: &str) -> BoxFuture<'static, Vec<IpAddr>>;
    fn connect(&self, address: SocketAddr) -> BoxFuture<'static, Probe>;
}

pub struct Prober {
    network: Box<dyn Network>,
    /// By protocol.
    tables: [Cache<Arc<Sockets>>; 2],
    group_size: u32,
    /// When the latest group starts, and how many probes it has.
    latest_group: Mutex<(Instant, u32)>,
}

impl Prober {
    /// `per_second` limits the probes of other hosts.
    pub fn new(network: impl Network + 'static, per_second: u32) -> Self {
        Self {
            network: Box::new(network),
            tables: Default::default(),
            group_size: per_second / GROUPS_A_SECOND,
            latest_group: Mutex::new((Instant::now(), 0)),
        }
    }

    /// The best that any of an instance's endpoints shows of it.
    pub async fn probe(&self, endpoints: &[Endpoint]) -> Probe {
        let (targets, has_tried_all) = self.targets(endpoints).await;
        if self.is_in_a_table(&targets, Duration::ZERO).await {
            return Probe::Accepted;
        }
        if targets.iter().any(|target| !self.is_own(target.ip())) {
            sleep_until(self.next_start()).await;
        }
        // A firewall can hand an own address on to a container, whose sockets are not in the table.
        let tries = join_all(targets.iter().map(|target| self.network.connect(*target))).await;
        let best = tries
            .into_iter()
            .chain((!has_tried_all).then_some(Probe::Unknown))
            .max();
        best.unwrap_or(Probe::Unknown)
    }

    /// The same for one of many at once, which share a recent table unless their ports look closed.
    pub async fn probe_in_a_crowd(&self, endpoints: &[Endpoint]) -> Probe {
        match self.is_listening_here(endpoints).await {
            true => Probe::Accepted,
            false => self.probe(endpoints).await,
        }
    }

    /// Those that may be tried.
    pub async fn sockets_at(&self, endpoints: &[Endpoint]) -> Vec<SocketAddr> {
        self.targets(endpoints).await.0
    }

    /// Whether the host's recent tables show any of these to be open. It dials nothing.
    pub async fn is_listening_here(&self, endpoints: &[Endpoint]) -> bool {
        self.is_in_a_table(&self.sockets_at(endpoints).await, RECENT)
            .await
    }

    /// The listening TCP sockets, as of no earlier than this call.
    pub async fn listeners(&self) -> io::Result<Arc<Sockets>> {
        self.table(Protocol::Tcp, Duration::ZERO).await
    }

    pub async fn addresses_of(&self, host: &str) -> Vec<IpAddr> {
        let addresses = match host.parse() {
            Ok(address) => vec![address],
            Err(_) => self.network.resolve(host).await,
        };
        addresses.iter().map(IpAddr::to_canonical).collect()
    }

    pub fn is_own(&self, address: IpAddr) -> bool {
        self.network.is_own(address)
    }

    pub fn is_on_this_host(&self, agent: &Address) -> bool {
        agent.is_on_this_host() || agent.ip().is_some_and(|address| self.is_own(address))
    }

    /// Also says whether every endpoint can be tried.
    async fn targets(&self, endpoints: &[Endpoint]) -> (Vec<SocketAddr>, bool) {
        let mut targets = Vec::new();
        let mut has_all = true;
        for endpoint in endpoints {
            let sockets = sockets_of(endpoint, &self.addresses_of(&endpoint.host).await);
            has_all &= sockets.is_some();
            targets.extend(sockets.into_iter().flatten());
        }
        (targets, has_all)
    }

    /// A table that cannot be read shows nothing, and the probe that follows decides.
    async fn is_in_a_table(&self, targets: &[SocketAddr], max_age: Duration) -> bool {
        let own: Vec<&SocketAddr> = targets
            .iter()
            .filter(|target| self.is_own(target.ip()))
            .collect();
        for protocol in [Protocol::Tcp, Protocol::Udp] {
            if !own.is_empty()
                && let Ok(table) = self.table(protocol, max_age).await
                && own.iter().any(|target| table.is_open(**target))
            {
                return true;
            }
        }
        false
    }

    /// Those who ask while one read runs share the next.
    async fn table(&self, protocol: Protocol, max_age: Duration) -> io::Result<Arc<Sockets>> {
        let asked_at = Instant::now();
        let read = async { Ok(Arc::new(self.network.sockets(protocol).await?)) };
        self.tables[protocol as usize]
            .get(|table| table.asked_at + max_age > asked_at, read)
            .await
    }

    fn next_start(&self) -> Instant {
        let (start, size) = &mut *self.latest_group.lock();
        let next = *start + Duration::from_secs(1) / GROUPS_A_SECOND;
        if *size >= self.group_size || next <= Instant::now() {
            *start = next.max(Instant::now());
            *size = 0;
        }
        *size += 1;
        *start
    }
}

/// The sockets of an endpoint whose host has these addresses. `None` if any must
/// not be tried, or would be on this host and not on the instance's.
pub fn sockets_of(endpoint: &Endpoint, addresses: &[IpAddr]) -> Option<Vec<SocketAddr>> {
    let is_off_limits = |address: &IpAddr| match address {
        _ if address.is_multicast() || address.is_unspecified() => true,
        _ if address.is_loopback() => !endpoint.is_on_this_host,
        IpAddr::V4(address) => address.is_link_local() || address.is_broadcast(),
        IpAddr::V6(address) => address.is_unicast_link_local(),
    };
    let is_usable =
        (1..=MAX_ADDRESSES).contains(&addresses.len()) && !addresses.iter().any(is_off_limits);
    let with_port = |address: &IpAddr| SocketAddr::new(*address, endpoint.port);
    is_usable.then(|| addresses.iter().map(with_port).collect())
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;
    use crate::host::Socket;

    /// This host has `10.0.0.1`, where TCP port 80 and UDP port 53 are open. Every connection is refused.
    #[derive(Clone, Default)]
    struct Fake {
        dials: Arc<Mutex<Vec<Instant>>>,
        table_reads: Arc<Mutex<usize>>,
    }

    impl Network for Fake {
        fn sockets(&self, protocol: Protocol) -> BoxFuture<'static, io::Result<Sockets>> {
            *self.table_reads.lock() += 1;
            let socket = Socket {
                port: if protocol == Protocol::Tcp { 80 } else { 53 },
                address: [0; 4].into(),
                is_ipv6_only: false,
                listener: Default::default(),
            };
            async move { Ok(Sockets::from_iter([socket])) }.boxed()
        }

        fn is_own(&self, address: IpAddr) -> bool {
            address == IpAddr::from([10, 0, 0, 1])
        }

        fn resolve(&self, _: &str) -> BoxFuture<'static, Vec<IpAddr>> {
            async { Vec::new() }.boxed()
        }

        fn connect(&self, _: SocketAddr) -> BoxFuture<'static, Probe> {
            self.dials.lock().push(Instant::now());
            async { Probe::Refused }.boxed()
        }
    }

    fn endpoint(text: &str, is_on_this_host: bool) -> Endpoint {
        let (host, port) = text.split_once(':').unwrap();
        Endpoint {
            host: host.into(),
            port: port.parse().unwrap(),
            is_on_this_host,
        }
    }

    #[test]
    fn only_addresses_that_can_be_the_instances_own_are_tried() {
        for (addresses, is_on_this_host, expected) in [
            ("10.0.0.1 fd00::1", true, true),
            ("127.0.0.2", true, true),
            ("127.0.0.1", false, false),
            ("::1", false, false),
            ("10.0.0.1 169.254.0.1", true, false),
            ("fe80::1", true, false),
            ("224.0.0.1", true, false),
            ("ff02::1", true, false),
            ("255.255.255.255", true, false),
            ("0.0.0.0", true, false),
            (&["10.0.0.1"; 9].join(" "), true, false),
        ] {
            let parsed = Vec::from_iter(addresses.split(' ').map(|it| it.parse().unwrap()));
            let sockets = sockets_of(&endpoint(":80", is_on_this_host), &parsed);
            assert_eq!(sockets.is_some(), expected, "{addresses}");
        }
    }

    #[tokio::test(start_paused = true)]
    async fn what_the_table_shows_to_be_open_is_not_dialled() {
        for (endpoints, expected, connections) in [
            ("10.0.0.1:80", Probe::Accepted, 0),
            ("10.0.0.1:53", Probe::Accepted, 0),
            ("10.0.0.2:81 10.0.0.1:80", Probe::Accepted, 0),
            ("10.0.0.1:81", Probe::Refused, 1),
            ("10.0.0.2:80", Probe::Refused, 1),
            ("10.0.0.2:80 127.0.0.1:80", Probe::Unknown, 1),
            ("nowhere:80", Probe::Unknown, 0),
        ] {
            let network = Fake::default();
            let all = Vec::from_iter(endpoints.split(' ').map(|it| endpoint(it, false)));
            let probe = Prober::new(network.clone(), 40).probe(&all).await;
            assert_eq!(
                (probe, network.dials.lock().len()),
                (expected, connections),
                "{endpoints}"
            );
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_walk_through_many_instances_shares_one_read_and_a_probe_does_not() {
        let network = Fake::default();
        let (prober, open) = (
            Prober::new(network.clone(), 40),
            [endpoint("10.0.0.1:80", true)],
        );
        for _ in 0..100 {
            assert!(prober.is_listening_here(&open).await);
        }
        assert_eq!(*network.table_reads.lock(), 1);
        prober.probe(&open).await;
        assert_eq!(*network.table_reads.lock(), 2);
        tokio::time::sleep(RECENT).await;
        prober.is_listening_here(&open).await;
        assert_eq!(*network.table_reads.lock(), 3);
    }

    #[tokio::test(start_paused = true)]
    async fn a_link_local_address_is_not_dialled_in_its_ipv6_form_either() {
        let mapped = Endpoint {
            host: "::ffff:169.254.0.1".into(),
            ..endpoint(":80", true)
        };
        let prober = Prober::new(Fake::default(), 40);
        assert_eq!(prober.probe(&[mapped]).await, Probe::Unknown);
    }

    #[tokio::test(start_paused = true)]
    async fn probes_of_other_hosts_keep_to_their_rate() {
        let network = Fake::default();
        let prober = Prober::new(network.clone(), 40);
        let target = [endpoint("10.0.0.2:80", true)];
        join_all((0..200).map(|_| prober.probe(&target))).await;
        let starts = network.dials.lock();
        assert!(
            starts
                .windows(41)
                .all(|it| it[40] - it[0] >= Duration::from_secs(1))
        );
        assert!(starts[199] - starts[0] < Duration::from_secs(5));
    }
}
