//! Asks Linux about sockets and addresses.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use netlink_packet_core::{NLM_F_DUMP, NLM_F_REQUEST, NetlinkMessage, NetlinkPayload};
use netlink_packet_sock_diag::SockDiagMessage;
use netlink_packet_sock_diag::constants::{AF_INET, AF_INET6, IPPROTO_TCP, IPPROTO_UDP};
use netlink_packet_sock_diag::inet::nlas::Nla;
use netlink_packet_sock_diag::inet::{
    ExtensionFlags, InetRequest, InetResponse, SocketId, StateFlags,
};
use netlink_sys::protocols::NETLINK_SOCK_DIAG;
use tokio::net::{TcpStream, lookup_host};
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::prober::Network;
use super::sockets::{Protocol, Socket, Sockets};
use crate::model::{Listener, Probe};

/// Linux takes 3 s to report that nothing on a local network has an address.
const TIMEOUT: Duration = Duration::from_secs(4);
/// The most that the kernel puts into one part of its reply.
const LARGEST_PART: usize = 32 * 1024;

pub struct Kernel;

impl Network for Kernel {
    fn sockets(&self, protocol: Protocol) -> BoxFuture<'static, io::Result<Sockets>> {
        // Thousands of sockets take milliseconds, for which no request should wait.
        spawn_blocking(move || read_table(protocol))
            .map(|joined| joined?)
            .boxed()
    }

    fn is_own(&self, address: IpAddr) -> bool {
        UdpSocket::bind((address, 0)).is_ok()
    }

    fn resolve(&self, name: &str) -> BoxFuture<'static, Vec<IpAddr>> {
        let lookup = lookup_host((name.to_owned(), 0));
        async move {
            let found = timeout(TIMEOUT, lookup).await.ok().and_then(Result::ok);
            Vec::from_iter(found.into_iter().flatten().map(|socket| socket.ip()))
        }
        .boxed()
    }

    fn connect(&self, address: SocketAddr) -> BoxFuture<'static, Probe> {
        connect(address).boxed()
    }
}

async fn connect(address: SocketAddr) -> Probe {
    match timeout(TIMEOUT, TcpStream::connect(address)).await {
        // A connection to a free local port can be given that very port, and so meet itself.
        Ok(Ok(stream)) if stream.local_addr().is_ok_and(|own| own == address) => Probe::Refused,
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

fn read_table(protocol: Protocol) -> io::Result<Sockets> {
    let netlink = netlink_sys::Socket::new(NETLINK_SOCK_DIAG)?;
    let mut sockets = Vec::new();
    for (family, socket_id) in [
        (AF_INET, SocketId::new_v4()),
        (AF_INET6, SocketId::new_v6()),
    ] {
        let (protocol, states) = match protocol {
            Protocol::Tcp => (IPPROTO_TCP, StateFlags::LISTEN),
            // A UDP socket that waits for anybody's datagrams is in this state.
            Protocol::Udp => (IPPROTO_UDP, StateFlags::CLOSE),
        };
        let request = InetRequest {
            family,
            protocol,
            extensions: ExtensionFlags::empty(),
            states,
            socket_id,
        };
        dump(&netlink, request, &mut sockets)?;
    }
    Ok(sockets.into_iter().collect())
}

fn dump(
    netlink: &netlink_sys::Socket,
    request: InetRequest,
    sockets: &mut Vec<Socket>,
) -> io::Result<()> {
    let mut message = NetlinkMessage::from(SockDiagMessage::InetRequest(request));
    message.header.flags = NLM_F_REQUEST | NLM_F_DUMP;
    message.finalize();
    let mut bytes = vec![0; message.buffer_len()];
    message.serialize(&mut bytes);
    netlink.send(&bytes, 0)?;

    let mut part = Vec::with_capacity(LARGEST_PART);
    loop {
        part.clear();
        netlink.recv(&mut part, 0)?;
        let mut rest = &part[..];
        while !rest.is_empty() {
            let reply = NetlinkMessage::deserialize(rest).map_err(io::Error::other)?;
            rest = rest.get(reply.header.length as usize..).unwrap_or_default();
            match reply.payload {
                NetlinkPayload::InnerMessage(SockDiagMessage::InetResponse(found)) => {
                    sockets.push(socket_in(&found));
                }
                NetlinkPayload::Done(done) if done.code == 0 => return Ok(()),
                NetlinkPayload::Done(done) => return Err(io::Error::from_raw_os_error(-done.code)),
                NetlinkPayload::Error(error) => return Err(error.to_io()),
                _ => {}
            }
        }
    }
}

fn socket_in(InetResponse { header, nlas }: &InetResponse) -> Socket {
    Socket {
        port: header.socket_id.source_port,
        address: header.socket_id.source_address.to_canonical(),
        is_ipv6_only: nlas.contains(&Nla::SkV6Only(true)),
        listener: Listener {
            inode: header.inode,
            user: header.uid,
        },
    }
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;

    use super::*;

    #[test]
    fn the_table_has_a_socket_for_as_long_as_it_listens_and_only_under_its_protocol() {
        let tcp = TcpListener::bind("127.0.7.1:0").unwrap();
        let udp = UdpSocket::bind("127.0.7.2:0").unwrap();
        let addresses = [tcp.local_addr().unwrap(), udp.local_addr().unwrap()];
        let open = |protocol| addresses.map(|it| read_table(protocol).unwrap().is_open(it));
        assert_eq!(open(Protocol::Tcp), [true, false]);
        assert_eq!(open(Protocol::Udp), [false, true]);

        let table = read_table(Protocol::Tcp).unwrap();
        let listener = table.at(addresses[0]).next().unwrap();
        assert_eq!(listener.user, rustix::process::geteuid().as_raw());
        assert_eq!(
            u64::from(listener.inode),
            rustix::fs::fstat(&tcp).unwrap().st_ino
        );

        drop((tcp, udp));
        assert_eq!([Protocol::Tcp, Protocol::Udp].map(open), [[false; 2]; 2]);
    }
}
