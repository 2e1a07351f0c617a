//! Callers that take more than their share.

use std::io::Write;
use std::net::{IpAddr, SocketAddr, TcpStream};
use std::path::Path;

use socket2::{Domain, Socket, Type};

use super::{Api, Connection, Message, json};

pub const LARGE_KEY: &str = "/v1/kv/large";

/// Random, so that it is as large when it has been gzipped.
pub fn value_of_400_kb() -> String {
    std::iter::repeat_with(fastrand::alphanumeric)
        .take(400_000)
        .collect()
}

/// Sends a request on each of so many connections, and reads nothing. A small window and small
/// segments keep the kernel from taking the whole reply on the caller's behalf.
pub fn leave_unread(
    server: SocketAddr,
    source: IpAddr,
    connections: usize,
    request: &Message,
) -> Vec<TcpStream> {
    let begin = |_| {
        let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
        socket.set_recv_buffer_size(1024).unwrap();
        socket.set_tcp_mss(536).unwrap();
        socket.bind(&SocketAddr::new(source, 0).into()).unwrap();
        socket.connect(&server.into()).unwrap();
        let mut stream = TcpStream::from(socket);
        stream.write_all(&request.to_bytes()).unwrap();
        stream
    };
    (0..connections).map(begin).collect()
}

/// Sends all but the last byte of a value.
pub fn stall_upload(api: &Api, key: usize, length: usize) -> Connection {
    let mut connection = api.connect().unwrap();
    let head = Message::request("PUT", &format!("/v1/kv/{key}"))
        .with("Content-Length", &length.to_string());
    connection
        .write([head.to_bytes(), vec![b'x'; length - 1]].concat())
        .unwrap();
    connection
}

/// Writes a history of 27 MB, in 10,000 entries with many tags, for a shim that has yet to start.
pub fn write_large_history(state_dir: &Path) {
    let tags = Vec::from_iter((0..64).map(|number| format!("tag-{number:032}")));
    let line = |number: usize| {
        let entry = json!({
            "at": "2026-01-02T03:04:05Z", "node": "server", "id": format!("web-{number}"), "service": "web",
            "address": "127.0.0.1", "port": 8080, "tags": tags, "cause": "outside", "details": [],
        });
        format!("{entry}\n")
    };
    std::fs::create_dir_all(state_dir).unwrap();
    std::fs::write(
        state_dir.join("history.jsonl"),
        (0..10_000).map(line).collect::<String>(),
    )
    .unwrap();
}
