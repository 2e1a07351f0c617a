//! A stand-in for an application: a process of its own that listens on a port, and can be killed.

use std::io::Read;
use std::io::Write;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::process::Command;

use serde_json::{Value, json};
use tempfile::TempDir;

use super::{Merge, Net, Process, Signal, eventually, service};

pub const ADDRESS_VARIABLE: &str = "APP_LISTENS_ON";

const NAME_VARIABLE: &str = "APP_NAME";
pub const APP_ARGUMENTS: [&str; 4] = ["--ignored", "--exact", "support::app::serve", "--nocapture"];

pub struct App {
    pub address: SocketAddr,
    name: String,
    process: Option<Process>,
    dir: TempDir,
}

impl App {
    pub fn start(net: &Net) -> Self {
        Self::at(net.unused_address())
    }

    pub fn at(address: SocketAddr) -> Self {
        Self::named("app", address)
    }

    pub fn named(name: &str, address: SocketAddr) -> Self {
        let mut app = Self {
            address,
            name: name.into(),
            process: None,
            dir: TempDir::new().unwrap(),
        };
        app.restart();
        app
    }

    /// The test program runs itself, with only [`serve`] selected.
    pub fn restart(&mut self) {
        self.kill();
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args(APP_ARGUMENTS);
        command
            .env(ADDRESS_VARIABLE, self.address.to_string())
            .env(NAME_VARIABLE, &self.name);
        let starts = self.said("listening");
        self.process = Some(Process::spawn(
            &mut command,
            &self.dir.path().join("app.log"),
        ));
        eventually("the app listens", || self.said("listening") > starts);
    }

    /// `kill -9`.
    pub fn kill(&mut self) {
        self.process = None;
    }

    pub fn signal(&self, signal: Signal) {
        self.process.as_ref().unwrap().signal(signal);
    }

    /// Stops it and fills its backlog, so that its port neither accepts nor refuses.
    pub fn hang(&self) -> Vec<TcpStream> {
        let process = self.process.as_ref().unwrap();
        process.signal(Signal::STOP);
        // A thread that still runs could take one more connection, and so leave room in the backlog.
        let threads = || {
            std::fs::read_dir(format!("/proc/{}/task", process.id()))
                .unwrap()
                .flatten()
        };
        let states =
            || threads().map(|it| std::fs::read_to_string(it.path().join("status")).unwrap());
        eventually("it has stopped", || {
            states().all(|it| it.contains("T (stopped)"))
        });
        std::iter::from_fn(|| TcpStream::connect_timeout(&self.address, super::secs(1)).ok())
            .collect()
    }

    /// How many lines of its output have this text. It prints `received N` for each connection.
    pub fn said(&self, text: &str) -> usize {
        std::fs::read_to_string(self.dir.path().join("app.log"))
            .unwrap_or_default()
            .matches(text)
            .count()
    }

    /// Its registration, with no check.
    pub fn service(&self, id: &str, name: &str) -> Value {
        service(id, name).and(json!({ "Address": self.address.ip(), "Port": self.address.port() }))
    }

    pub fn tcp_check(&self) -> Value {
        json!({ "Check": { "TCP": self.address, "Interval": "1s" } })
    }
}

#[test]
#[ignore = "it is the body of an App, which other tests start"]
fn serve() {
    serve_if_asked();
}

/// A program with no test harness calls this first. It returns only if the program is not an [`App`].
pub fn serve_if_asked() {
    let Ok(address) = std::env::var(ADDRESS_VARIABLE) else {
        return;
    };
    let listener = TcpListener::bind(address).unwrap();
    socket2::SockRef::from(&listener).listen(8).unwrap();
    println!("listening");
    for mut connection in listener.incoming().flatten() {
        let received = connection.read(&mut [0; 4096]).unwrap_or(0);
        println!("received {received}");
        // It answers any request with the name of its process.
        let name = std::env::var(NAME_VARIABLE).unwrap_or_default();
        let reply = format!(
            "HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: {}\r\n\r\n{name}",
            name.len()
        );
        let _or_it_has_hung_up = connection.write_all(reply.as_bytes());
    }
}
