//! Binds sockets and accepts connections.

use std::io::{self, ErrorKind};
use std::os::unix::fs::FileTypeExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use listenfd::ListenFd;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpSocket, UnixListener};
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};

use super::connection;
use super::peer::{Ends, Role};
use super::state::Proxy;
use crate::config::Listen;
use crate::upstream::{Io, tune_socket};

/// Hundreds of watchers reconnect at once after a restart. The kernel may lower it.
const BACKLOG: u32 = 4096;
const ACCEPT_BACKOFF: Duration = Duration::from_millis(50);
/// A refused client gets this long to read why, and only so many do at once.
const REFUSAL_LINGER: Duration = Duration::from_millis(250);
const MAX_REFUSALS: usize = 8;
/// They are counted apart, so that neither scrapers nor callers can crowd out the other.
const MAX_ADMIN_CONNECTIONS: usize = 32;

pub struct Listener {
    pub address: Listen,
    socket: Socket,
    /// A socket file that systemd made must outlive the process.
    owns_file: bool,
}

enum Socket {
    Tcp(TcpListener),
    Unix(UnixListener),
}

impl Listener {
    pub fn bind(address: &Listen) -> io::Result<Self> {
        let socket = match address {
            Listen::Unix(path) => Socket::Unix(bind_unix(path)?),
            Listen::Tcp(address) => {
                let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
                socket.set_reuseaddr(true)?;
                socket.bind(*address)?;
                Socket::Tcp(socket.listen(BACKLOG)?)
            }
        };
        Self::new(socket, true)
    }

    /// The sockets that systemd has passed, if any.
    pub fn inherited() -> io::Result<Vec<Self>> {
        let mut passed = ListenFd::from_env();
        let mut listeners = Vec::new();
        for index in 0..passed.len() {
            let socket = if let Ok(Some(tcp)) = passed.take_tcp_listener(index) {
                tcp.set_nonblocking(true)?;
                Socket::Tcp(TcpListener::from_std(tcp)?)
            } else {
                let unix = passed.take_unix_listener(index)?.ok_or(ErrorKind::NotFound)?;
                unix.set_nonblocking(true)?;
                Socket::Unix(UnixListener::from_std(unix)?)
            };
            listeners.push(Self::new(socket, false)?);
        }
        Ok(listeners)
    }

    fn new(socket: Socket, owns_file: bool) -> io::Result<Self> {
        let address = match &socket {
            Socket::Tcp(tcp) => Listen::Tcp(tcp.local_addr()?),
            Socket::Unix(unix) => Listen::Unix(unix.local_addr()?.as_pathname().unwrap_or(Path::new("")).into()),
        };
        Ok(Self { address, socket, owns_file })
    }

    pub fn serve(self, proxy: &Arc<Proxy>, role: Role) {
        proxy.tasks.spawn(self.accept_until_stopped(proxy.clone(), role));
    }

    /// No error ends this: running out of descriptors passes as connections close.
    async fn accept_until_stopped(self, proxy: Arc<Proxy>, role: Role) {
        let connections = match role {
            Role::Proxy => proxy.connections.clone(),
            Role::Admin => Arc::new(Semaphore::new(MAX_ADMIN_CONNECTIONS)),
        };
        let refusals = Arc::new(Semaphore::new(MAX_REFUSALS));
        let mut is_failing = false;
        while let Some(accepted) = proxy.stop.run_until_cancelled(self.accept()).await {
            let was_failing = std::mem::replace(&mut is_failing, accepted.is_err());
            let (stream, ends) = match accepted {
                Ok(accepted) => accepted,
                Err(error) => {
                    if !was_failing {
                        tracing::warn!(cause = error.to_string(), "cannot accept connections");
                    }
                    sleep(ACCEPT_BACKOFF).await;
                    continue;
                }
            };
            if let Ok(room) = connections.clone().try_acquire_owned() {
                proxy.tasks.spawn(connection::serve(proxy.clone(), stream, ends, role, room));
                continue;
            }
            proxy.metrics.count_refused_connection();
            let speaks_plain_http = ends.is_none() || role == Role::Admin || proxy.options.tls.is_none();
            if let (true, Ok(room)) = (speaks_plain_http, refusals.clone().try_acquire_owned()) {
                tokio::spawn(async move {
                    let _either = timeout(REFUSAL_LINGER, refuse(stream)).await;
                    drop(room);
                });
            }
        }
    }

    async fn accept(&self) -> io::Result<(Box<dyn Io>, Option<Ends>)> {
        let tcp = match &self.socket {
            Socket::Unix(unix) => return Ok((Box::new(unix.accept().await?.0), None)),
            Socket::Tcp(tcp) => tcp,
        };
        loop {
            // A client that has already gone is no failure of the listener.
            let (stream, client) = match tcp.accept().await {
                Err(error) if error.kind() == ErrorKind::ConnectionAborted => continue,
                accepted => accepted?,
            };
            if let Ok(local) = tune_socket(&stream).and_then(|()| stream.local_addr()) {
                return Ok((Box::new(stream), Some(Ends { client, local })));
            }
        }
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        if let (Listen::Unix(path), true) = (&self.address, self.owns_file) {
            // One that stays is replaced at the next start.
            let _ = std::fs::remove_file(path);
        }
    }
}

/// Replaces a socket that a killed process left, and nothing else.
fn bind_unix(path: &Path) -> io::Result<UnixListener> {
    let is_socket = path.symlink_metadata().is_ok_and(|it| it.file_type().is_socket());
    let is_refused = |error: io::Error| error.kind() == ErrorKind::ConnectionRefused;
    if is_socket && std::os::unix::net::UnixStream::connect(path).is_err_and(is_refused) {
        std::fs::remove_file(path)?;
    }
    UnixListener::bind(path)
}

async fn refuse(mut stream: Box<dyn Io>) -> io::Result<()> {
    const HEAD: &str = "HTTP/1.1 503 Service Unavailable\r\nConnection: close\r\nRetry-After: 1\r\n";
    const BODY: &str = "consul-shim: too many connections; raise --max-connections or the file descriptor limit\n";
    stream.write_all(format!("{HEAD}Content-Length: {}\r\n\r\n{BODY}", BODY.len()).as_bytes()).await?;
    stream.shutdown().await?;
    // Closing over an unread request would reset the connection, and lose the answer.
    while stream.read(&mut [0; 1024]).await? > 0 {}
    Ok(())
}
