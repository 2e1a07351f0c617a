//! A scripted server between the shim and an agent, for what a real agent cannot be made to do.

use std::io::ErrorKind;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use socket2::SockRef;

use super::{Api, Connection, Message, Net, PATIENCE, eventually};

pub enum Reaction {
    Answer(Message),
    /// Sends these bytes, and closes the connection.
    Close(Vec<u8>),
    /// Sends these bytes, and keeps the connection.
    Raw(Vec<u8>),
    Reset,
    /// Says nothing until the other side gives up.
    Stall,
}

pub struct Exchange<'a> {
    pub request: Message,
    pub agent: &'a Api,
}

impl Exchange<'_> {
    /// The agent's own response.
    pub fn forward(&self) -> Option<Message> {
        let response = self.agent.try_send(&self.request).ok()?;
        Some(response.clone().with_body(response.body))
    }

    pub fn pass(&self) -> Reaction {
        self.forward().map_or(Reaction::Reset, Reaction::Answer)
    }

    pub fn is(&self, method: &str, path_start: &str) -> bool {
        self.request.method() == method && self.request.target().starts_with(path_start)
    }
}

type Script = Arc<dyn Fn(&Exchange) -> Reaction + Send + Sync>;

pub struct Double {
    pub address: SocketAddr,
    shared: Arc<Shared>,
}

struct Shared {
    agent: Api,
    script: Mutex<Script>,
    requests: Mutex<Vec<Message>>,
    /// The first line of each stalled request, with how its sender ended the connection.
    stalled: Mutex<Vec<(String, ErrorKind)>>,
    stopped: AtomicBool,
}

impl Double {
    /// Passes everything on, until it is given a script.
    pub fn to(net: &Net, agent: SocketAddr) -> Self {
        Self::at(net.unused_address(), agent)
    }

    /// A server with nothing behind it.
    pub fn origin(
        net: &Net,
        script: impl Fn(&Exchange) -> Reaction + Send + Sync + 'static,
    ) -> Self {
        let double = Self::to(net, net.unused_address());
        double.script(script);
        double
    }

    pub fn at(address: SocketAddr, agent: SocketAddr) -> Self {
        // A listener that was just dropped lives on in any child that another test has forked, until that execs.
        let mut bound = None;
        eventually("the address is free", || {
            bound = TcpListener::bind(address).ok();
            bound.is_some()
        });
        let listener = bound.unwrap();
        let script: Script = Arc::new(|exchange| exchange.pass());
        let shared = Shared {
            agent: Api::at(agent),
            script: script.into(),
            requests: Mutex::default(),
            stalled: Mutex::default(),
            stopped: false.into(),
        };
        let double = Self {
            address,
            shared: Arc::new(shared),
        };
        let shared = double.shared.clone();
        thread::spawn(move || {
            for stream in listener
                .incoming()
                .flatten()
                .take_while(|_| !shared.stopped.load(Relaxed))
            {
                let shared = shared.clone();
                thread::spawn(move || shared.serve(stream));
            }
        });
        double
    }

    pub fn script(&self, script: impl Fn(&Exchange) -> Reaction + Send + Sync + 'static) {
        *self.shared.script.lock().unwrap() = Arc::new(script);
    }

    pub fn heal(&self) {
        self.script(|exchange| exchange.pass());
    }

    /// The requests so far whose first line contains `text`.
    pub fn seen(&self, text: &str) -> Vec<Message> {
        self.shared
            .requests
            .lock()
            .unwrap()
            .iter()
            .filter(|it| it.first_line.contains(text))
            .cloned()
            .collect()
    }

    pub fn ending_of_stalled(&self, text: &str) -> Option<ErrorKind> {
        let stalled = self.shared.stalled.lock().unwrap();
        stalled
            .iter()
            .find(|(line, _)| line.contains(text))
            .map(|(_, ending)| *ending)
    }

    /// Until the shim has taken in a new list of its agent's services, which the next one shows.
    pub fn wait_for_a_list(&self) {
        self.forget();
        eventually("the shim has listed its agent", || {
            self.seen("/v1/agent/services ").len() > 1
        });
    }

    pub fn forget(&self) {
        self.shared.requests.lock().unwrap().clear();
    }
}

impl Shared {
    fn serve(&self, stream: TcpStream) -> std::io::Result<()> {
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(PATIENCE * 2))?;
        let mut connection = Connection::over(stream.try_clone()?);
        loop {
            let request = connection.read()?;
            self.requests.lock().unwrap().push(request.clone());
            let script = self.script.lock().unwrap().clone();
            let first_line = request.first_line.clone();
            match script(&Exchange {
                request,
                agent: &self.agent,
            }) {
                Reaction::Answer(response) => connection.write(response.to_bytes())?,
                Reaction::Close(bytes) => return connection.write(bytes),
                Reaction::Raw(bytes) => connection.write(bytes)?,
                Reaction::Reset => return SockRef::from(&stream).set_linger(Some(Duration::ZERO)),
                Reaction::Stall => drop(connection.read().inspect_err(|error| {
                    self.stalled
                        .lock()
                        .unwrap()
                        .push((first_line, error.kind()))
                })?),
            }
        }
    }
}

impl Drop for Double {
    fn drop(&mut self) {
        self.shared.stopped.store(true, Relaxed);
        let _wakes_the_listener = TcpStream::connect(self.address);
    }
}

/// Holds requests at the double until the test lets them go.
#[derive(Clone, Default)]
pub struct Gate(Arc<(AtomicBool, AtomicBool)>);

impl Gate {
    pub fn before(
        &self,
        method: &'static str,
        path_start: &'static str,
    ) -> impl Fn(&Exchange) -> Reaction + use<> {
        let flags = self.0.clone();
        move |exchange| {
            if exchange.is(method, path_start) {
                flags.0.store(true, Relaxed);
                eventually("the gate opens", || flags.1.load(Relaxed));
            }
            exchange.pass()
        }
    }

    pub fn wait_for_arrival(&self) {
        eventually("a request reaches the gate", || self.0.0.load(Relaxed));
    }

    pub fn open(&self) {
        self.0.1.store(true, Relaxed);
    }
}
