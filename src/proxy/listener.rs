//! Binds sockets and accepts connections.

use std::io::{self, ErrorKind};
use std::os::fd::AsFd;
use std::os::unix::fs::FileTypeExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use http::StatusCode;
use listenfd::ListenFd;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use tokio::net::{TcpListener, TcpSocket, UnixListener};
use tokio::sync::Semaphore;
use tokio::time::sleep;

use super::connection;
use super::peer::{Ends, Peer, Role};
use super::respond::refuse_and_close;
use super::room::ConnectionCounts;
use super::state::Proxy;
use crate::config::Listen;
use crate::upstream::{Io, tune_socket};

/// Hundreds of watchers reconnect at once after a restart. The kernel may lower it.
const BACKLOG: u32 = 4096;
const ACCEPT_BACKOFF: Duration = Duration::from_millis(50);
/// Only so many refused clients are told why at once.
const MAX_REFUSALS: usize = 8;
const TOO_MANY: &str = "too many connections; raise --max-connections or the file descriptor limit";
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

struct Accepted {
    stream: Box<dyn Io>,
    ends: Option<Ends>,
    had_gone: bool,
}

impl Listener {
    pub fn bind(address: &Listen) -> io::Result<Self> {
        let socket = match address {
            Listen::Unix(path) => Socket::Unix(bind_unix(path)?),
            Listen::Tcp(address) => {
                let socket = if address.is_ipv4() {
                    TcpSocket::new_v4()
                } else {
                    TcpSocket::new_v6()
                }?;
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
                let unix = passed
                    .take_unix_listener(index)?
                    .ok_or(ErrorKind::NotFound)?;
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
            Socket::Unix(unix) => Listen::Unix(
                unix.local_addr()?
                    .as_pathname()
                    .unwrap_or(Path::new(""))
                    .into(),
            ),
        };
        Ok(Self {
            address,
            socket,
            owns_file,
        })
    }

    pub fn serve(self, proxy: &Arc<Proxy>, role: Role) {
        proxy
            .tasks
            .spawn(self.accept_until_stopped(proxy.clone(), role));
    }

    /// No error ends this: running out of descriptors passes as connections close.
    async fn accept_until_stopped(self, proxy: Arc<Proxy>, role: Role) {
        let connections = match role {
            Role::Proxy => proxy.connections.clone(),
            Role::Admin => ConnectionCounts::default(),
        };
        let refusals = Arc::new(Semaphore::new(MAX_REFUSALS));
        let mut is_failing = false;
        let mut has_backlog_from_before = self.has_backlog();
        while let Some(accepted) = proxy
            .stop
            .run_until_cancelled(self.accept(has_backlog_from_before))
            .await
        {
            has_backlog_from_before = has_backlog_from_before && self.has_backlog();
            let was_failing = std::mem::replace(&mut is_failing, accepted.is_err());
            let Accepted {
                stream,
                ends,
                had_gone,
            } = match accepted {
                Ok(accepted) => accepted,
                Err(error) => {
                    if !was_failing {
                        tracing::warn!(cause = error.to_string(), "cannot accept connections");
                    }
                    sleep(ACCEPT_BACKOFF).await;
                    continue;
                }
            };
            let peer = Peer {
                proxy: proxy.clone(),
                ends,
                role,
                had_gone,
                certificate: None,
                is_parked: false.into(),
            };
            let limit = match role {
                Role::Proxy => proxy.options.get().max_connections,
                Role::Admin => MAX_ADMIN_CONNECTIONS,
            };
            if let Some(room) = connections.admit(peer.address().into(), limit) {
                proxy.tasks.spawn(connection::serve(peer, stream, room));
                continue;
            }
            proxy.metrics.count_refused_connection();
            if let (None, Ok(room)) = (peer.tls(), refusals.clone().try_acquire_owned()) {
                tokio::spawn(async move {
                    refuse_and_close(stream, StatusCode::SERVICE_UNAVAILABLE, TOO_MANY).await;
                    drop(room);
                });
            }
        }
    }

    fn has_backlog(&self) -> bool {
        match &self.socket {
            Socket::Tcp(tcp) => shows(tcp, PollFlags::IN),
            Socket::Unix(unix) => shows(unix, PollFlags::IN),
        }
    }

    async fn accept(&self, is_from_before: bool) -> io::Result<Accepted> {
        let tcp = match &self.socket {
            Socket::Unix(unix) => {
                let (stream, _) = unix.accept().await?;
                let had_gone = is_from_before && shows(&stream, PollFlags::RDHUP);
                return Ok(Accepted {
                    stream: Box::new(stream),
                    ends: None,
                    had_gone,
                });
            }
            Socket::Tcp(tcp) => tcp,
        };
        loop {
            // A client that has already gone is no failure of the listener.
            let (stream, client) = match tcp.accept().await {
                Err(error) if error.kind() == ErrorKind::ConnectionAborted => continue,
                accepted => accepted?,
            };
            if let Ok(local) = tune_socket(&stream).and_then(|()| stream.local_addr()) {
                let ends = Ends {
                    client,
                    local,
                    listens_beyond_loopback: self.address.is_beyond_loopback(),
                };
                let had_gone = is_from_before && shows(&stream, PollFlags::RDHUP);
                return Ok(Accepted {
                    stream: Box::new(stream),
                    ends: Some(ends),
                    had_gone,
                });
            }
        }
    }
}

/// Asks the kernel, since tokio knows of an event only after its next turn. A reset shows whatever is asked for.
fn shows(socket: &impl AsFd, event: PollFlags) -> bool {
    poll(
        &mut [PollFd::new(socket, event)],
        Some(&Timespec::default()),
    )
    .is_ok_and(|count| count > 0)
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
    let is_socket = path
        .symlink_metadata()
        .is_ok_and(|it| it.file_type().is_socket());
    let is_refused = |error: io::Error| error.kind() == ErrorKind::ConnectionRefused;
    if is_socket && std::os::unix::net::UnixStream::connect(path).is_err_and(is_refused) {
        std::fs::remove_file(path)?;
    }
    UnixListener::bind(path)
}
