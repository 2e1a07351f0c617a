//! Many callers at once.

use std::io::Write;
use std::net::{SocketAddr, TcpStream};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use super::{Api, secs};

/// Shares out `count` calls among callers that each keep a connection.
pub fn at_once(api: &Api, callers: usize, count: usize, call: impl Fn(&Api, usize) + Sync) {
    let next = AtomicUsize::new(0);
    let work = || {
        let api = api.keep_alive();
        std::iter::repeat_with(|| next.fetch_add(1, Relaxed))
            .take_while(|n| *n < count)
            .for_each(|n| call(&api, n));
    };
    thread::scope(|scope| (0..callers).for_each(|_| drop(scope.spawn(work))));
}

/// Sends the same bytes on many connections, until the other side has taken none for a second.
pub fn send_what_is_taken(address: SocketAddr, connections: usize, bytes: &[u8]) -> Vec<TcpStream> {
    let mut streams: Vec<_> = (0..connections)
        .map(|_| (TcpStream::connect(address).unwrap(), bytes))
        .collect();
    streams
        .iter()
        .for_each(|(stream, _)| stream.set_nonblocking(true).unwrap());
    let mut moved_at = Instant::now();
    while moved_at.elapsed() < secs(1) {
        for (stream, rest) in streams.iter_mut().filter(|(_, rest)| !rest.is_empty()) {
            if let Ok(sent) = stream.write(rest) {
                (*rest, moved_at) = (&rest[sent..], Instant::now());
            }
        }
        thread::sleep(Duration::from_millis(10));
    }
    streams.into_iter().map(|(stream, _)| stream).collect()
}
