//! Opens one stream to an agent.

use std::io;
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use rustls::ClientConfig;
use rustls::pki_types::ServerName;
use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpSocket, TcpStream, UnixStream, lookup_host};
use tokio::time::timeout;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use super::handshake::off_the_worker;
use super::{Address, Error};
use crate::live::Live;
use crate::semaphore::Requester;

/// Long enough for one lost SYN, short enough for callers that give up after 3 s.
const CONNECT_TIMEOUT: Duration = Duration::from_millis(1500);
/// Consul's own default for a handshake.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);
/// A parked query sends nothing, so only keep-alive notices a peer that vanished.
const KEEPALIVE: TcpKeepalive = TcpKeepalive::new()
    .with_time(Duration::from_secs(30))
    .with_interval(Duration::from_secs(5));

const HTTP2: &[u8] = b"h2";

pub trait Io: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Io for T {}

/// A connection to an agent.
pub trait Stream: Io {
    /// Whether a close has the kernel discard what it has not delivered. Otherwise it keeps trying for minutes.
    fn reset_on_close(&self, resets: bool);
}

impl Stream for TcpStream {
    fn reset_on_close(&self, resets: bool) {
        // It fails only on a socket that is closed already.
        let _ = SockRef::from(self).set_linger(resets.then_some(Duration::ZERO));
    }
}

impl Stream for TlsStream<Box<dyn Stream>> {
    fn reset_on_close(&self, resets: bool) {
        self.get_ref().0.reset_on_close(resets);
    }
}

impl Stream for UnixStream {
    /// What is written is delivered at once.
    fn reset_on_close(&self, _: bool) {}
}

#[derive(Clone)]
pub struct Tls {
    pub config: Arc<ClientConfig>,
    pub server_name: Option<ServerName<'static>>,
}

#[derive(Clone, Default)]
pub struct Connector {
    /// Follows the certificate files as they are replaced.
    pub tls: Live<Option<Tls>>,
    /// The loopback address to leave from. `None` leaves that to the kernel.
    pub source: Option<Ipv4Addr>,
}

impl Connector {
    pub(super) async fn connect(&self, address: &Address) -> Result<Box<dyn Stream>, Error> {
        Ok(self.connect_offering(address, &[]).await?.0)
    }

    /// `None` if the agent chooses HTTP/1.
    pub(super) async fn connect_for_http2(
        &self,
        address: &Address,
    ) -> Result<Option<Box<dyn Stream>>, Error> {
        let (stream, is_http2) = self
            .connect_offering(address, &[HTTP2, b"http/1.1"])
            .await?;
        Ok(is_http2.then_some(stream))
    }

    /// Also says whether the agent has chosen HTTP/2.
    async fn connect_offering(
        &self,
        address: &Address,
        protocols: &[&[u8]],
    ) -> Result<(Box<dyn Stream>, bool), Error> {
        let stream = within(CONNECT_TIMEOUT, dial(address, self.source)).await;
        let stream = stream.map_err(|cause| Error::Connect {
            address: address.clone(),
            cause: cause.into(),
        })?;
        let Address::Tcp {
            host, tls: true, ..
        } = address
        else {
            return Ok((stream, false));
        };
        let secured = within(HANDSHAKE_TIMEOUT, self.secure(host, stream, protocols)).await;
        secured.map_err(|cause| Error::Tls {
            address: address.clone(),
            cause: cause.into(),
        })
    }

    async fn secure(
        &self,
        host: &str,
        stream: Box<dyn Stream>,
        protocols: &[&[u8]],
    ) -> io::Result<(Box<dyn Stream>, bool)> {
        let tls = self
            .tls
            .get()
            .ok_or_else(|| io::Error::other("TLS is not configured"))?;
        let name = match tls.server_name {
            Some(name) => name,
            None => ServerName::try_from(host.to_owned()).map_err(io::Error::other)?,
        };
        let protocols = protocols.iter().map(|it| it.to_vec()).collect();
        let handshake = async move {
            TlsConnector::from(tls.config)
                .with_alpn(protocols)
                .connect(name, stream)
                .await
        };
        let requester = self
            .source
            .map_or(Requester::Shim, |source| Requester::Address(source.into()));
        let stream = off_the_worker(requester, handshake).await?;
        let is_http2 = stream.get_ref().1.alpn_protocol() == Some(HTTP2);
        Ok((Box::new(stream), is_http2))
    }
}

async fn dial(address: &Address, source: Option<Ipv4Addr>) -> io::Result<Box<dyn Stream>> {
    let stream = match (address, source) {
        (Address::Unix(path), _) => return Ok(Box::new(UnixStream::connect(path).await?)),
        (Address::Tcp { host, port, .. }, None) => {
            TcpStream::connect((host.as_str(), *port)).await?
        }
        (Address::Tcp { host, port, .. }, Some(source)) => dial_from(source, host, *port).await?,
    };
    tune_socket(&stream)?;
    Ok(Box::new(stream))
}

/// `localhost` may also be `::1`, which has no other loopback address to leave from.
async fn dial_from(source: Ipv4Addr, host: &str, port: u16) -> io::Result<TcpStream> {
    let (ipv4, ipv6): (Vec<_>, Vec<_>) = lookup_host((host, port))
        .await?
        .partition(|it| it.is_ipv4());
    let Some(target) = ipv4.first() else {
        return TcpStream::connect(&ipv6[..]).await;
    };
    let socket = TcpSocket::new_v4()?;
    socket.bind((source, 0).into())?;
    match socket.connect(*target).await {
        Err(_) if !ipv6.is_empty() => TcpStream::connect(&ipv6[..]).await,
        outcome => outcome,
    }
}

pub fn tune_socket(stream: &TcpStream) -> io::Result<()> {
    stream.set_nodelay(true)?;
    SockRef::from(stream).set_tcp_keepalive(&KEEPALIVE)
}

async fn within<T>(limit: Duration, step: impl Future<Output = io::Result<T>>) -> io::Result<T> {
    timeout(limit, step).await.unwrap_or_else(|_| {
        let message = format!("no answer within {limit:?}");
        Err(io::Error::new(io::ErrorKind::TimedOut, message))
    })
}
