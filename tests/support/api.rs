//! A client of Consul's API, whether an agent or the shim serves it.

use std::io;
use std::net::{IpAddr, SocketAddr, TcpStream};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use rustls::{ClientConfig, ClientConnection, StreamOwned};
use socket2::{Domain, Socket, Type};

use super::{Connection, Message, PATIENCE, Value, json};

#[derive(Clone, Default)]
pub struct Api {
    /// `HOST:PORT` or `unix://PATH`.
    address: String,
    token: Option<String>,
    source: Option<IpAddr>,
    /// What comes before the path in an absolute-form request.
    origin: String,
    tls: Option<Arc<ClientConfig>>,
    kept: Option<Arc<Mutex<Option<Connection>>>>,
}

/// As the Go client does it, which leaves `/`, `:` and `+` raw.
pub fn escape(id: &str) -> String {
    const ESCAPED: &percent_encoding::AsciiSet = &NON_ALPHANUMERIC
        .remove(b'/')
        .remove(b':')
        .remove(b'+')
        .remove(b'-')
        .remove(b'.')
        .remove(b'_');
    utf8_percent_encode(id, ESCAPED).to_string()
}

impl Api {
    pub fn at(address: impl ToString) -> Self {
        Self {
            address: address.to_string(),
            ..Self::default()
        }
    }

    pub fn token(&self, token: impl AsRef<str>) -> Self {
        Self {
            token: Some(token.as_ref().into()),
            ..self.clone()
        }
    }

    pub fn anonymous(&self) -> Self {
        Self {
            token: None,
            ..self.clone()
        }
    }

    pub fn from(&self, source: IpAddr) -> Self {
        Self {
            source: Some(source),
            ..self.clone()
        }
    }

    /// Uses this address as `HTTP_PROXY`, to reach `target`.
    pub fn proxying_to(&self, target: impl ToString) -> Self {
        Self {
            origin: format!("http://{}", target.to_string()),
            ..self.clone()
        }
    }

    pub fn tls(&self, config: ClientConfig) -> Self {
        Self {
            tls: Some(Arc::new(config)),
            ..self.clone()
        }
    }

    /// Uses one connection for as long as it lasts, rather than one for each request.
    pub fn keep_alive(&self) -> Self {
        Self {
            kept: Some(Arc::default()),
            ..self.clone()
        }
    }

    pub fn connect(&self) -> io::Result<Connection> {
        if let Some(path) = self.address.strip_prefix("unix://") {
            let stream = UnixStream::connect(path)?;
            stream.set_read_timeout(Some(PATIENCE))?;
            return Ok(Connection::over(stream));
        }
        let socket = Socket::new(Domain::IPV4, Type::STREAM, None)?;
        if let Some(source) = self.source {
            socket.bind(&SocketAddr::new(source, 0).into())?;
        }
        socket.connect(&self.address.parse::<SocketAddr>().unwrap().into())?;
        let stream = TcpStream::from(socket);
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(PATIENCE))?;
        stream.set_write_timeout(Some(PATIENCE))?;
        Ok(match &self.tls {
            None => Connection::over(stream),
            Some(config) => {
                let session =
                    ClientConnection::new(config.clone(), "localhost".try_into().unwrap()).unwrap();
                Connection::over(StreamOwned::new(session, stream))
            }
        })
    }

    pub fn request(&self, method: &str, path: &str) -> Message {
        let request = Message::request(method, &format!("{}{path}", self.origin));
        self.token.iter().fold(request, |request, token| {
            request.with("X-Consul-Token", token)
        })
    }

    pub fn try_send(&self, request: &Message) -> io::Result<Message> {
        let Some(kept) = &self.kept else {
            return self.connect()?.exchange(request);
        };
        let mut kept = kept.lock().unwrap();
        let mut connection = kept.take().map_or_else(|| self.connect(), Ok)?;
        let response = connection.exchange(request)?;
        *kept = Some(connection);
        Ok(response)
    }

    #[track_caller]
    pub fn send(&self, request: &Message) -> Message {
        match self.try_send(request) {
            Ok(response) => response,
            Err(error) => panic!("{} at {}: {error}", request.first_line, self.address),
        }
    }

    pub fn try_get(&self, path: &str) -> Option<Message> {
        self.try_send(&self.request("GET", path))
            .ok()
            .filter(|it| it.status() == 200)
    }

    #[track_caller]
    pub fn get(&self, path: &str) -> Message {
        self.send(&self.request("GET", path))
    }

    #[track_caller]
    pub fn put(&self, path: &str, body: impl ToString) -> Message {
        self.send(&self.request("PUT", path).with_body(body.to_string()))
    }

    /// Sends a request, and leaves the response to be read.
    pub fn begin(&self, method: &str, path: &str) -> Connection {
        let mut connection = self.connect().unwrap();
        connection
            .write(self.request(method, path).to_bytes())
            .unwrap();
        connection
    }

    #[track_caller]
    pub fn register(&self, services: impl IntoIterator<Item = Value>) {
        for service in services {
            self.put("/v1/agent/service/register", service).ok();
        }
    }

    pub fn deregistration(&self, id: &str) -> Message {
        self.request(
            "PUT",
            &format!("/v1/agent/service/deregister/{}", escape(id)),
        )
        .with_body("")
    }

    #[track_caller]
    pub fn deregister(&self, id: &str) -> Message {
        self.send(&self.deregistration(id))
    }

    #[track_caller]
    pub fn register_in_catalog(&self, node: &str, services: impl IntoIterator<Item = Value>) {
        for service in services {
            self.put("/v1/catalog/register", super::catalog_entry(node, service))
                .ok();
        }
    }

    #[track_caller]
    pub fn deregister_in_catalog(&self, node: &str, id: &str) -> Message {
        self.put(
            "/v1/catalog/deregister",
            json!({ "Node": node, "ServiceID": id }),
        )
    }

    /// The IDs that the agent has, sorted.
    #[track_caller]
    pub fn services(&self) -> Vec<String> {
        self.get("/v1/agent/services")
            .ok()
            .json()
            .as_object()
            .unwrap()
            .keys()
            .cloned()
            .collect()
    }

    /// The IDs that the catalog has on a node, sorted, without Consul's own.
    #[track_caller]
    pub fn rows(&self, node: &str) -> Vec<String> {
        let mut ids = self.column(
            &format!("/v1/catalog/node-services/{}", escape(node)),
            "/Services",
            "ID",
        );
        ids.retain(|id| id != "consul");
        ids
    }

    /// The instances that a load balancer would send traffic to, each as its node and ID.
    #[track_caller]
    pub fn passing(&self, name: &str) -> Vec<String> {
        let found = self
            .get(&format!("/v1/health/service/{name}?passing"))
            .ok()
            .json();
        let line =
            |it: &Value| format!("{}/{}", it["Node"]["Node"], it["Service"]["ID"]).replace('"', "");
        let mut all = Vec::from_iter(found.as_array().unwrap().iter().map(line));
        all.sort();
        all
    }

    #[track_caller]
    pub fn comes_to_serve<const N: usize>(&self, name: &str, instances: [&str; N]) {
        super::eventually(&format!("{name} is served by {instances:?}"), || {
            self.passing(name) == instances
        });
    }

    #[track_caller]
    pub fn check_rows(&self, node: &str) -> Vec<String> {
        self.column(&format!("/v1/health/node/{node}"), "", "CheckID")
    }

    #[track_caller]
    pub fn nodes(&self) -> Vec<String> {
        self.column("/v1/catalog/nodes", "", "Node")
    }

    #[track_caller]
    fn column(&self, path: &str, list: &str, field: &str) -> Vec<String> {
        let reply = self.get(path).ok().json();
        let items = reply
            .pointer(list)
            .and_then(Value::as_array)
            .into_iter()
            .flatten();
        let mut values: Vec<String> = items.map(|it| it[field].as_str().unwrap().into()).collect();
        values.sort();
        values
    }
}
