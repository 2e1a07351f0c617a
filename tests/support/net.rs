//! Addresses for one test.

use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicU16, Ordering::Relaxed};
use std::time::Duration;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use socket2::{Domain, Socket, Type};

/// Every agent's, as in a real cluster. All ports here are below the ephemeral range.
pub const HTTP_PORT: u16 = 18500;
const CLAIM_PORT: u16 = 18000;

/// A /24 of the loopback range that nothing else uses. Ports in it are fixed,
/// so a process that restarts finds its own still free.
#[derive(Clone)]
pub struct Net {
    prefix: [u8; 2],
    claim: Arc<(TcpListener, AtomicU16)>,
}

impl Net {
    pub fn new() -> Self {
        // Some tests hold thousands of connections, and agents inherit this.
        let maximum = getrlimit(Resource::Nofile).maximum;
        setrlimit(
            Resource::Nofile,
            Rlimit {
                current: maximum,
                maximum,
            },
        )
        .unwrap();
        let claim = |_| {
            let prefix = [fastrand::u8(16..250), fastrand::u8(..)];
            let listener =
                TcpListener::bind((Ipv4Addr::new(127, prefix[0], prefix[1], 254), CLAIM_PORT))
                    .ok()?;
            Some(Self {
                prefix,
                claim: Arc::new((listener, AtomicU16::new(19000))),
            })
        };
        (0..100)
            .find_map(claim)
            .expect("the tests need all of 127.0.0.0/8 to be loopback, as it is on Linux")
    }

    pub fn host(&self, number: u8) -> IpAddr {
        Ipv4Addr::new(127, self.prefix[0], self.prefix[1], number).into()
    }

    pub fn unused_address(&self) -> SocketAddr {
        SocketAddr::new(self.host(200), self.claim.1.fetch_add(1, Relaxed))
    }
}

/// An address that swallows packets, as a machine that is switched off does.
/// The kernel drops a SYN for a listener whose backlog is full.
pub struct Blackhole(Socket, Vec<TcpStream>);

impl Blackhole {
    pub fn at(address: SocketAddr) -> Self {
        let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
        socket.set_reuse_address(true).unwrap();
        socket.bind(&address.into()).unwrap();
        socket.listen(0).unwrap();
        let filler = (0..8)
            .map_while(|_| TcpStream::connect_timeout(&address, Duration::from_millis(300)).ok());
        let filler: Vec<TcpStream> = filler.collect();
        assert!(filler.len() < 8, "the backlog never filled");
        Self(socket, filler)
    }
}
