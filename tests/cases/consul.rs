//! How a case's Consul answers. It ignores filters, since the shim applies each again to what it gets.

use std::collections::BTreeMap;

use bytes::Bytes;
use http::{Method, Request, Response};
use percent_encoding::percent_decode_str;
use serde_json::{Value, json};

use super::facts::*;
use super::scene::instance;
use crate::consul::{Error, Reply};
use crate::model::Instance;
use crate::model::build::id;
use crate::upstream;

pub const FALLBACK_TOKEN: &str = "fallback";

/// Marks the caller's own request.
#[derive(Clone)]
pub struct OwnCall;

pub struct Consul {
    facts: Vec<Fact>,
    agents: BTreeMap<Node, Vec<Instance>>,
    catalog: BTreeMap<Node, Vec<Instance>>,
    /// Until then the shim is getting to know the cluster, and nothing fails.
    pub has_begun: bool,
    /// The catalog seems empty meanwhile.
    pub is_in_a_storm: bool,
    is_unloaded: bool,
    calls: usize,
    lists: usize,
    /// The shim's own removals that were accepted.
    pub removals: Vec<String>,
}

fn reply(status: u16, body: impl ToString) -> Reply {
    let response = Response::builder()
        .status(status)
        .extension(upstream::Epoch(0));
    Reply(response.body(body.to_string().into()).unwrap())
}

pub fn wire(instance: &Instance) -> Value {
    let destination = instance.destination.as_ref();
    json!({
        "ID": instance.id, "Service": instance.name, "Address": instance.address, "Port": instance.port,
        "Kind": destination.map_or("", |_| "connect-proxy"),
        "Proxy": destination.map(|it| json!({ "DestinationServiceID": it.id, "DestinationServiceName": it.name })),
    })
}

pub fn member(node: Node) -> Value {
    let status = if node == Dead { 4 } else { 1 };
    json!({ "Name": node.name(), "Addr": format!("127.0.0.{}", node as u8 + 1), "Status": status })
}

impl Consul {
    pub fn new(facts: &[Fact]) -> Self {
        let (mut agents, mut catalog) =
            (BTreeMap::<_, Vec<_>>::new(), BTreeMap::<_, Vec<_>>::new());
        for fact in facts {
            if let Runs(node, all) | Has(node, all) = fact {
                agents
                    .entry(*node)
                    .or_default()
                    .extend(all.split(' ').map(instance));
            }
            if let Runs(node, all) | Lists(node, all) = fact {
                catalog
                    .entry(*node)
                    .or_default()
                    .extend(all.split(' ').map(instance));
            }
            if let HasFailingCheck(text) = fact {
                agents
                    .entry(Here)
                    .or_default()
                    .push(Instance::named(id(text).failing_check(), ""));
            }
        }
        Self {
            facts: facts.to_vec(),
            agents,
            catalog,
            has_begun: false,
            is_in_a_storm: false,
            is_unloaded: false,
            calls: 0,
            lists: 0,
            removals: Vec::new(),
        }
    }

    fn has(&self, fact: Fact) -> bool {
        self.facts.contains(&fact)
    }

    fn fails_by(&self, fact: Fact) -> bool {
        self.has_begun && self.has(fact)
    }

    fn names(&self, id: &str, fact: fn(&'static str) -> Fact) -> bool {
        self.facts.iter().any(|it| matches!(*it, Denied(text) | MeetsAnOverload(text) | MeetsOne404(text) if text == id && *it == fact(text)))
    }

    pub fn answer(&mut self, agent: Node, request: &Request<Bytes>) -> Result<Reply, Error> {
        self.calls += 1;
        let path = percent_decode_str(request.uri().path())
            .decode_utf8()
            .unwrap()
            .into_owned();
        let at_agent = path.strip_prefix("/v1/agent/");
        let is_write = request.method() == Method::PUT;
        let timeout = Err(Error::Timeout(Default::default()));
        if at_agent.is_some_and(|rest| rest != "members")
            && (self.fails_by(AgentIsAway) || self.fails_by(LookupsFail) && !is_write)
        {
            return timeout;
        }
        if is_write {
            self.facts.retain(|fact| *fact != FirstLookupFails);
        } else if self.fails_by(FirstLookupFails) {
            return timeout;
        }
        if path.ends_with("/authorize") {
            let questions: Vec<Value> = serde_json::from_slice(request.body()).unwrap();
            return Ok(reply(
                200,
                json!(vec![json!({ "Allow": true }); questions.len()]),
            ));
        }
        Ok(match at_agent {
            None if self.fails_by(LeaderIsLost) => reply(500, "No cluster leader"),
            _ if is_write => {
                let answer = self.write(agent, &path, request);
                let is_own = request.extensions().get::<OwnCall>().is_some();
                if is_own && self.has(LeaderIsLostAfterwards) {
                    self.facts.push(LeaderIsLost);
                }
                return if is_own && self.has(ReplyIsLost) {
                    timeout
                } else {
                    Ok(answer)
                };
            }
            Some(rest) => self.read_agent(agent, rest, request),
            None => self.read_catalog(&path),
        })
    }

    fn write(&mut self, agent: Node, path: &str, request: &Request<Bytes>) -> Reply {
        let body: Value = serde_json::from_slice(request.body()).unwrap_or_default();
        let (verb, node, id, at_agent) = match path.split_once("/deregister/") {
            Some((_, id)) if id.contains("//") => return reply(301, ""),
            Some((_, id)) => ("remove", agent, Some(id), true),
            None if path.ends_with("check/register") => {
                ("fail", agent, body["ServiceID"].as_str(), true)
            }
            None => {
                let (node, id) = match &body[0]["Service"] {
                    Value::Null => (
                        &body["Node"],
                        body["ServiceID"].as_str().or(body["CheckID"].as_str()),
                    ),
                    operation => (&operation["Node"], operation["Service"]["ID"].as_str()),
                };
                (
                    "remove",
                    Node::named(node.as_str().unwrap()).unwrap(),
                    id,
                    false,
                )
            }
        };
        let id = id.unwrap();
        if at_agent && self.has(ReloadFailsInFlight) {
            self.is_unloaded = true;
            self.agents.remove(&agent);
        }
        let is_fallback = request
            .headers()
            .get("x-consul-token")
            .is_some_and(|token| token == FALLBACK_TOKEN);
        let place = if at_agent {
            &self.agents
        } else {
            &self.catalog
        };
        let has_it = place
            .get(&node)
            .into_iter()
            .flatten()
            .any(|it| it.id.as_str() == id);
        if self.names(id, MeetsAnOverload) {
            return reply(429, "");
        } else if self.names(id, MeetsOne404) {
            self.facts.retain(|fact| !matches!(fact, MeetsOne404(_)));
            return reply(404, "Unknown service");
        } else if !is_fallback && self.has(TokenIsDead) {
            return reply(403, "ACL not found");
        } else if !has_it && !self.has(AclsAreOff) {
            return reply(404, "Unknown service");
        } else if !is_fallback && self.names(id, Denied) {
            return reply(403, "Permission denied");
        }
        if request.extensions().get::<OwnCall>().is_none() {
            let (place, token) = (
                if at_agent { "at" } else { "from" },
                if is_fallback {
                    " with the fallback token"
                } else {
                    ""
                },
            );
            self.removals
                .push(format!("{verb} {id} {place} {}{token}", node.name()));
        }
        let id = self::id(id);
        if verb == "fail" {
            self.agents
                .entry(node)
                .or_default()
                .push(Instance::named(id.failing_check(), ""));
            return reply(200, "");
        }
        let takes_sidecar =
            at_agent && !self.facts.iter().any(|fact| matches!(fact, MeetsOne404(_)));
        let stays = |it: &Instance| it.id != id && !(takes_sidecar && it.id == id.nested_sidecar());
        if at_agent {
            self.agents.entry(node).or_default().retain(stays);
        }
        if !at_agent || has_it && !self.has(AgentCannotSync) {
            self.catalog.entry(node).or_default().retain(stays);
        }
        reply(200, "")
    }

    fn read_agent(&mut self, agent: Node, path: &str, request: &Request<Bytes>) -> Reply {
        let is_new_connection = request
            .extensions()
            .get::<upstream::NewConnection>()
            .is_some();
        let is_stranger = self.fails_by(AnotherAgentAnswers)
            || self.has(SeveralAgents) && self.calls.is_multiple_of(2);
        let services = match is_stranger && is_new_connection {
            true => self.catalog.get(&agent),
            false => self.agents.get(&agent),
        };
        let mut services = services.cloned().unwrap_or_default();
        for fact in self.facts.iter().filter(|_| self.has_begun) {
            if let HiddenByAReload(text) = fact {
                let hidden = match self.has(HasFailingCheck(text)) {
                    true => id(text).failing_check(),
                    false => id(text),
                };
                services.retain(|it| it.id != hidden);
            }
        }
        let by_id = |items: Vec<Value>, field: &str| {
            json!(BTreeMap::from_iter(
                items
                    .into_iter()
                    .map(|it| (it[field].as_str().unwrap().to_owned(), it))
            ))
        };
        match path {
            "self" => {
                if self.has_begun {
                    self.facts
                        .retain(|fact| !matches!(fact, HiddenByAReload(_)));
                }
                let meta = (self.is_unloaded || self.fails_by(ReloadHasFailed)).then(|| json!({}));
                let version = if self.has(AclsAreOff) {
                    "1.7.3"
                } else {
                    "1.16.3"
                };
                let config = json!({ "NodeName": if is_stranger { "stranger" } else { agent.name() }, "Datacenter": "dc1", "Version": version });
                // An agent that may be behind a balancer does not listen where it was dialled.
                let is_direct = !self.has(SeveralAgents) && !self.has(AnotherAgentAnswers);
                let addresses = Vec::from_iter(
                    is_direct.then(|| format!("tcp://127.0.0.{}:8500", agent as u8 + 1)),
                );
                reply(
                    200,
                    json!({ "Config": config, "Meta": meta, "DebugConfig": { "ACLsEnabled": !self.has(AclsAreOff), "HTTPAddrs": addresses } }),
                )
            }
            "members" => reply(200, json!([Here, Live, Dead].map(member))),
            "services" => {
                let query = request.uri().query().unwrap_or_default();
                self.lists += usize::from(query.is_empty());
                if self.has(Reloading) && query.is_empty() {
                    services.extend((0..4).map(|n| instance(&format!("churn-{}-{n}", self.lists))));
                }
                self.list(
                    by_id(services.iter().map(wire).collect(), "ID"),
                    query.contains("Proxy"),
                )
            }
            "checks" => {
                let mut checks = if self.has(ChecksAreUnloaded) {
                    Vec::new()
                } else {
                    self.service_checks(agent)
                };
                checks.extend(services.iter().map(|it| as_check(agent, it)));
                reply(200, by_id(checks, "CheckID"))
            }
            _ => {
                let (id, with_checks) = match path.strip_prefix("service/") {
                    Some(id) => (id, false),
                    None => (path.strip_prefix("health/service/id/").unwrap(), true),
                };
                let checks = self
                    .service_checks(agent)
                    .into_iter()
                    .filter(|check| check["ServiceID"] == id);
                match services.iter().find(|it| it.id.as_str() == id) {
                    _ if id.contains("//") => reply(301, ""),
                    None => reply(404, "unknown service ID: "),
                    Some(found) if with_checks => reply(
                        200,
                        json!({ "Service": wire(found), "Checks": Vec::from_iter(checks) }),
                    ),
                    Some(found) => reply(200, wire(found)),
                }
            }
        }
    }

    fn read_catalog(&self, path: &str) -> Reply {
        let entries = |node: Node| {
            self.catalog
                .get(&node)
                .into_iter()
                .flatten()
                .filter(|_| !self.is_in_a_storm)
        };
        let described = |node: Node| json!({ "Node": node.name(), "Address": node.name(), "Services": Vec::from_iter(entries(node).map(wire)) });
        let (route, name) = path.rsplit_once('/').unwrap();
        match (route, Node::named(name)) {
            ("/v1/acl/token", _) if self.has(TokenIsDead) && !self.has(LeaderKnowsTheToken) => {
                reply(403, "ACL not found")
            }
            ("/v1/acl/token", _) => reply(200, "{}"),
            ("/v1/internal/ui", _) => self.list(json!(Node::ALL.map(described)), true),
            ("/v1/catalog/node-services", _) if self.has(NodesAreHidden) => {
                reply(200, r#"{"Node":null}"#)
            }
            ("/v1/catalog/node-services", Some(node)) => reply(
                200,
                json!({ "Node": described(node), "Services": described(node)["Services"] }),
            ),
            ("/v1/health/node", Some(node)) => {
                let mut checks = self.service_checks(node);
                checks.extend(entries(node).map(|it| as_check(node, it)));
                let status = if node == Dead { "critical" } else { "passing" };
                checks.extend((node != K8s).then(
                    || json!({ "Node": node.name(), "CheckID": "serfHealth", "Status": status }),
                ));
                reply(200, json!(checks))
            }
            _ => panic!("a case's Consul has no {path}"),
        }
    }

    fn list(&self, body: Value, may_be_filtered: bool) -> Reply {
        let mut list = reply(200, body);
        if may_be_filtered && self.fails_by(ListsAreFiltered) {
            list.0
                .headers_mut()
                .insert("x-consul-results-filtered-by-acls", "true".parse().unwrap());
        }
        list
    }

    fn service_checks(&self, node: Node) -> Vec<Value> {
        let check = |service: &str, status: &str| json!({ "Node": node.name(), "CheckID": format!("service:{service}"), "ServiceID": service, "Type": "tcp", "Output": "ran", "Status": status });
        let of_fact = |fact: &Fact| match fact {
            Passing(service) => Some(check(service, "passing")),
            Critical(service) => Some(check(service, "critical")),
            _ => None,
        };
        self.facts.iter().filter_map(of_fact).collect()
    }
}

/// Whatever a node has can be read as a check too, which spares the cases a second kind of fact.
fn as_check(node: Node, instance: &Instance) -> Value {
    json!({ "Node": node.name(), "CheckID": instance.id, "ServiceName": instance.name, "ServiceID": "another" })
}
