//! Opens one stream to an agent.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use rustls::ClientConfig;
use rustls::pki_types::ServerName;
use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpStream, UnixStream};
use tokio::sync::watch;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;

use super::{Address, Error};

/// Long enough for one lost SYN, short enough for callers that give up after 3 s.
const CONNECT_TIMEOUT: Duration = Duration::from_millis(1500);
/// Consul's own default for a handshake.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);
/// A parked query sends nothing, so only keep-alive notices a peer that vanished.
const KEEPALIVE: TcpKeepalive =
    TcpKeepalive::new().with_time(Duration::from_secs(30)).with_interval(Duration::from_secs(5));

pub trait Io: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Io for T {}

#[derive(Clone)]
pub struct Tls {
    /// Follows the certificate files as they are replaced.
    pub config: watch::Receiver<Arc<ClientConfig>>,
    pub server_name: Option<ServerName<'static>>,
}

#[derive(Clone, Default)]
pub struct Connector {
    pub tls: Option<Tls>,
}

impl Connector {
    pub(super) async fn connect(&self, address: &Address) -> Result<Box<dyn Io>, Error> {
        let stream = within(CONNECT_TIMEOUT, dial(address)).await;
        let stream = stream.map_err(|cause| Error::Connect { address: address.clone(), cause: cause.into() })?;
        let Address::Tcp { host, tls: true, .. } = address else {
            return Ok(stream);
        };
        let secured = within(HANDSHAKE_TIMEOUT, self.secure(host, stream)).await;
        secured.map_err(|cause| Error::Tls { address: address.clone(), cause: cause.into() })
    }

    async fn secure(&self, host: &str, stream: Box<dyn Io>) -> io::Result<Box<dyn Io>> {
        let tls = self.tls.as_ref();
        let tls = tls.ok_or_else(|| io::Error::other("TLS is not configured"))?;
        let name = match &tls.server_name {
            Some(name) => name.clone(),
            None => ServerName::try_from(host.to_owned()).map_err(io::Error::other)?,
        };
        let connector = TlsConnector::from(tls.config.borrow().clone());
        Ok(Box::new(connector.connect(name, stream).await?))
    }
}

async fn dial(address: &Address) -> io::Result<Box<dyn Io>> {
    match address {
        Address::Unix(path) => Ok(Box::new(UnixStream::connect(path).await?)),
        Address::Tcp { host, port, .. } => {
            let stream = TcpStream::connect((host.as_str(), *port)).await?;
            tune_socket(&stream)?;
            Ok(Box::new(stream))
        }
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
