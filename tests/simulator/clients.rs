//! The callers, and the instances that they look after.

use bytes::Bytes;
use http::Request;
use serde_json::{Value, json};

use super::consul::Liveness;
use super::settings::Setting;
use super::world::{AGENTS, Fault, NAMESPACE, World};

const FAMILIES: usize = 20;
/// On each agent, and never deregistered.
const RESIDENTS: usize = 5;
pub const SYNCER_NODES: [&str; 2] = ["k8s", "k8s-2"];
/// A resident of the shim's agent has this name, and an agentless node has it as an ID.
pub const AMBIGUOUS_NAME: &str = "redis";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Client {
    /// Registers and deregisters at the shim's agent.
    App,
    /// Dials a worker's agent through `HTTP_PROXY`.
    Mesos,
    /// Registers on an agentless node.
    Syncer,
    /// Deregisters a worker's instances at the wrong agent.
    Script,
}

/// A service, its nested sidecar and two separate proxies, of which any may be registered.
#[derive(Clone, Debug)]
pub struct Family {
    pub id: String,
    pub node: &'static str,
    pub client: Client,
    /// Nobody touches it for the rest of the round, so that what it was promised can be checked.
    pub is_resting: bool,
    pub port: u64,
    pub token: String,
}

/// A register or deregister for the shim.
#[derive(Clone, Debug)]
pub struct Order {
    /// `None` for a call that is about no instance.
    pub family: Option<usize>,
    pub id: String,
    pub path: String,
    pub body: String,
    pub token: Option<String>,
    /// The token has, or once had, the right to it.
    pub is_rightful: bool,
    pub forwarded_to: Option<&'static str>,
    /// It comes from a second syncer's address.
    pub is_from_rival: bool,
}

pub struct Repeat(pub Order);

impl Family {
    pub fn members(&self) -> [String; 4] {
        ["", "-sidecar-proxy", "-a", "-b"].map(|suffix| format!("{}{suffix}", self.id))
    }
}

impl Order {
    /// A call at the shim's own agent that is about no family.
    pub fn plain(id: String, path: String, token: Option<String>) -> Self {
        Self {
            family: None,
            id,
            path,
            body: String::new(),
            token,
            is_rightful: true,
            forwarded_to: None,
            is_from_rival: false,
        }
    }

    pub fn is_register(&self) -> bool {
        self.path.ends_with("/register")
    }

    /// The node that a call to the catalog is about.
    pub fn named_node(&self) -> Option<&'static str> {
        let body: Value = serde_json::from_str(&self.body).ok()?;
        let mut nodes = SYNCER_NODES.into_iter().chain(AGENTS);
        nodes.find(|node| body["Node"] == *node)
    }

    /// Its caller, as owner protection tells them apart.
    pub fn owner(&self) -> (Option<&str>, bool) {
        (self.token.as_deref(), self.is_from_rival)
    }
}

impl World {
    /// Clients give the namespace in every way that Consul takes, and from 1.22 several ports.
    pub fn request_for(
        &mut self,
        Order {
            path, body, token, ..
        }: &Order,
    ) -> Request<Bytes> {
        let mut request = token.iter().fold(Request::put(path), |it, token| {
            it.header("x-consul-token", token)
        });
        if self.setup.has_namespaces {
            // The shim cannot learn a token's namespace while Consul is out of reach, and then promises nothing.
            let is_in_reach = [Fault::Network, Fault::Agents, Fault::Leader]
                .iter()
                .all(|it| !self.has(*it));
            let is_implied = self
                .consul
                .rights_of(token.as_deref())
                .is_some_and(|it| it.is_of_namespace);
            request = match self.random.u8(..4) {
                0 if is_implied && is_in_reach => request,
                1 => request.header("x-consul-namespace", NAMESPACE),
                2 => request.uri(format!("{path}?namespace={NAMESPACE}")),
                _ => request.uri(format!("{path}?ns={NAMESPACE}")),
            };
        }
        let mut body = body.clone();
        if let Ok(mut service @ Value::Object(_)) = serde_json::from_str(&body)
            && self.setup.minor >= 22
            && service["Proxy"].is_null()
            && let Some(port) = service.as_object_mut().unwrap().remove("Port")
        {
            service["Ports"] = json!([{ "Name": "admin", "Port": 1 }, { "Name": "main", "Port": port, "Default": true }]);
            body = service.to_string();
        }
        request.body(body.into()).unwrap()
    }

    /// Sets up the families, and instances with the same IDs on other nodes.
    pub fn populate(&mut self) {
        (0..AGENTS.len()).for_each(|agent| self.settle_residents(agent));
        self.put_directly(
            "external",
            json!({ "ID": AMBIGUOUS_NAME, "Name": AMBIGUOUS_NAME }),
            "root",
        );
        for node in SYNCER_NODES {
            self.put_directly(
                node,
                json!({ "ID": "resident", "Name": "resident" }),
                "root",
            );
        }
        for number in 0..FAMILIES {
            let worker = AGENTS[self.random.usize(1..AGENTS.len())];
            let (client, node) = match self.random.u8(..10) {
                0..5 => (Client::App, AGENTS[0]),
                5..7 => (Client::Mesos, worker),
                7..9 => (Client::Syncer, "k8s"),
                _ => (Client::Script, worker),
            };
            let is_odd = self.runs_with(Setting::OddIds) && number % 2 == 0;
            let (id, port, token) = (
                format!("app-{number:02}{}", if is_odd { "//x" } else { "" }),
                1000 * (number as u64 + 1),
                self.tokens[0].clone(),
            );
            let other = self
                .random
                .choice(["external", "w1", "w2"])
                .filter(|it| *it != node);
            if let (Client::App | Client::Mesos, Some(other)) = (client, other) {
                self.put_directly(other, json!({ "ID": id, "Name": id, "Port": 9 }), "root");
            }
            self.families.push(Family {
                id,
                node,
                client,
                is_resting: false,
                port,
                token,
            });
            if self.random.bool() {
                self.register(number, false);
            }
        }
    }

    pub fn settle_residents(&mut self, agent: usize) {
        if !self.consul.agents[agent]
            .services
            .contains_key("resident-0")
        {
            for number in 0..RESIDENTS {
                let name = if agent == 0 {
                    AMBIGUOUS_NAME
                } else {
                    "resident"
                };
                self.put_directly(
                    AGENTS[agent],
                    json!({ "ID": format!("resident-{number}"), "Name": name }),
                    "root",
                );
            }
        }
    }

    /// Now and then a whole node is drained, or filled, at once.
    pub fn next_orders(&mut self) -> Vec<Order> {
        let count = if self.one_in(400) { 3 * FAMILIES } else { 1 };
        (0..count).filter_map(|_| self.next_order()).collect()
    }

    /// `None` if the client has gone around the shim, or has nothing to do.
    fn next_order(&mut self) -> Option<Order> {
        if !self.repeats.is_empty() && self.one_in(4) {
            return Some(
                self.repeats
                    .swap_remove(self.random.usize(..self.repeats.len()))
                    .0,
            );
        }
        if self.has(Fault::Deaths) && !self.has(Fault::Balancer) && self.one_in(80) {
            return Some(self.restart_with_a_new_id());
        }
        if !self.has(Fault::Balancer) && self.one_in(25) {
            return Some(self.order_about_a_check());
        }
        if self.runs_with(Setting::RouteCopies) && self.one_in(40) {
            return Some(self.order_about_a_copy());
        }
        let number = self.random.usize(..FAMILIES);
        let family = Some(self.families[number].clone()).filter(|it| !it.is_resting)?;
        let present: Vec<String> = self.present(&family).collect();
        let Some(id) = self
            .random
            .choice(&present)
            .filter(|_| !self.one_in(3))
            .cloned()
        else {
            return self.register(number, true);
        };
        match self.random.u8(..20) {
            0 => Some(Order {
                family: None,
                is_rightful: false,
                ..self.deregistration(0, AMBIGUOUS_NAME)
            }),
            1 | 2 if self.setup.has_acls => {
                let token = self
                    .random
                    .choice([None, Some("made-up"), Some("weak")])
                    .flatten()
                    .map(str::to_owned);
                Some(Order {
                    token,
                    is_rightful: false,
                    ..self.deregistration(number, &id)
                })
            }
            // It may have gone some other way, which its client does not know.
            3..6 if self.ledger.has_had(&family.id) => {
                Some(self.deregistration(number, &family.id))
            }
            _ => {
                self.families[number].is_resting = self.one_in(2);
                // Otherwise another process has taken its port.
                if id == family.id && !self.one_in(3) {
                    self.listen(family.node, family.port, false);
                }
                Some(self.deregistration(number, &id))
            }
        }
    }

    /// Something happens to an instance with no call through the shim.
    pub fn neglect(&mut self) {
        let number = self.random.usize(..FAMILIES);
        let family = self.families[number].clone();
        let present: Vec<String> = self.present(&family).collect();
        let (Some(id), Some(agent)) = (
            self.random.choice(&present),
            AGENTS.iter().position(|it| *it == family.node),
        ) else {
            return;
        };
        self.families[number].is_resting |= self.random.bool();
        let (kind, path) = match self.random.u8(..4) {
            0 => {
                self.operation("process deaths", || family.id.clone());
                return self.listen(
                    family.node,
                    family.port + u64::from(*id != family.id),
                    false,
                );
            }
            1 => (
                "maintenance",
                format!("/v1/agent/service/maintenance/{}?enable=true", family.id),
            ),
            _ => {
                let failing_check = self.consul.agents[agent].services[id]
                    .failing_check
                    .as_ref();
                let path = failing_check.map_or(format!("service/deregister/{id}"), |it| {
                    format!("check/deregister/{}", it.id)
                });
                if failing_check.is_some() {
                    self.ledger.reprieved.insert(id.clone());
                }
                ("calls around the shim", format!("/v1/agent/{path}"))
            }
        };
        if kind == "maintenance" {
            self.processes
                .resting_since
                .insert(family.id.clone(), self.consul.now);
        }
        self.operation(kind, || path.clone());
        self.call_directly(agent, &path, String::new(), "root");
    }

    fn present<'w>(&'w self, family: &'w Family) -> impl Iterator<Item = String> + 'w {
        self.consul
            .instances(family.node)
            .map(|it| &it.service.id)
            .filter(|it| it.starts_with(&family.id))
            .cloned()
    }

    fn deregistration(&mut self, number: usize, id: &str) -> Order {
        let family = &self.families[number];
        let token = if self.random.bool() {
            &family.token
        } else {
            &self.tokens[self.tokens.len() - self.random.usize(1..3)]
        };
        let is_from_rival = self.runs_with(Setting::ProtectOwners) && self.random.bool();
        let knows_node = family.client == Client::Syncer
            || family.client == Client::Script && self.runs_with(Setting::RouteCatalog);
        let (path, body) = match knows_node {
            true if id != AMBIGUOUS_NAME && self.random.bool() => (
                "/v1/catalog/deregister".to_owned(),
                json!({ "Node": family.node, "ServiceID": id }).to_string(),
            ),
            _ => (format!("/v1/agent/service/deregister/{id}"), String::new()),
        };
        let forwarded_to =
            (family.client == Client::Mesos && id != AMBIGUOUS_NAME).then_some(family.node);
        Order {
            family: Some(number),
            id: id.into(),
            path,
            body,
            token: Some(token.clone()),
            is_rightful: true,
            forwarded_to,
            is_from_rival,
        }
    }

    fn register(&mut self, number: usize, may_use_shim: bool) -> Option<Order> {
        let (token, moves) = (
            self.tokens[self.tokens.len() - self.random.usize(1..3)].clone(),
            self.one_in(6),
        );
        let is_empty = self.members_of(&self.families[number]).next().is_none();
        let family = &mut self.families[number];
        if family.client == Client::Syncer && is_empty && moves {
            family.node = if family.node == "k8s" { "k8s-2" } else { "k8s" };
        }
        (family.token, family.port) = (token.clone(), family.port + if moves { 2 } else { 0 });
        let Family {
            id,
            node,
            client,
            port,
            ..
        } = family.clone();
        let is_direct = !may_use_shim
            || client == Client::Script
            || client == Client::App && self.has(Fault::Balancer)
            || self.has(Fault::Neglect) && self.one_in(5);
        let probe = json!({ "TCP": "", "Interval": "2s", "DeregisterCriticalServiceAfter": "60s" });
        let mut body = match self.random.usize(..11) {
            0..6 => json!({ "ID": id, "Name": id, "Port": port }),
            // A separate proxy may have the ID of a nested one.
            pick => {
                json!({ "ID": format!("{id}-{}", ["a", "b", "a", "b", "sidecar-proxy"][pick - 6]), "Name": format!("{id}-proxy"), "Port": port + 1,
                    "Kind": "connect-proxy", "Proxy": { "DestinationServiceID": id, "DestinationServiceName": id },
                })
            }
        };
        if client != Client::Syncer && body["ID"] == id {
            match self.random.u8(..4) {
                0 | 1 => body["Check"] = probe.clone(),
                2 if !is_direct => body["Check"] = json!({ "TTL": "4s" }),
                _ => {}
            }
            if self.one_in(3) {
                body["Connect"] = json!({ "SidecarService": { "Port": port + 1, "Check": probe } });
            }
        }
        [port, port + 1]
            .into_iter()
            .for_each(|port| self.listen(node, port, true));
        let id = body["ID"].as_str().unwrap().to_owned();
        if is_direct {
            self.operation("calls around the shim", || {
                format!("register on {node} {body}")
            });
            self.put_directly(node, body, &token);
            return None;
        }
        let (path, body) = registration(node, body);
        let forwarded_to = (client == Client::Mesos).then_some(node);
        Some(Order {
            family: Some(number),
            id,
            path: path.into(),
            body,
            token: Some(token),
            is_rightful: true,
            forwarded_to,
            is_from_rival: false,
        })
    }

    pub fn listen(&mut self, node: &str, port: u64, is_up: bool) {
        let was_up = self
            .consul
            .agent_named(node)
            .is_some_and(|agent| agent.listening.contains(&port));
        match (was_up, is_up) {
            (false, true) => self.processes.started_at.insert(port, self.consul.now),
            (true, false) => self.processes.died_at.insert(port, self.consul.now),
            _ => None,
        };
        for agent in self.consul.agents.iter_mut().filter(|it| it.name == node) {
            agent.hung.remove(&port);
            let _ = if is_up {
                agent.listening.insert(port)
            } else {
                agent.listening.remove(&port)
            };
        }
    }

    pub fn put_directly(&mut self, node: &str, service: Value, token: &str) {
        let (path, body) = registration(node, service);
        self.call_directly(
            AGENTS.iter().position(|it| *it == node).unwrap_or(2),
            path,
            body,
            token,
        );
    }

    /// It has no effect on an agent that is away or reloading.
    fn call_directly(&mut self, agent: usize, path: &str, body: String, token: &str) {
        if self.consul.agents[agent].liveness == Liveness::Running {
            let request = Request::put(path)
                .header("x-consul-token", token)
                .header("x-consul-namespace", NAMESPACE);
            let request = request.body(body.into()).unwrap();
            let _or_blocked = self.consul.handle(agent, &request, false);
        }
    }
}

fn registration(node: &str, mut service: Value) -> (&'static str, String) {
    if AGENTS.contains(&node) {
        return ("/v1/agent/service/register", service.to_string());
    }
    service["Service"] = service.as_object_mut().unwrap().remove("Name").unwrap();
    (
        "/v1/catalog/register",
        json!({ "Node": node, "Service": service }).to_string(),
    )
}
