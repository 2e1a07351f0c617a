//! Real agents beside the model, with each call made to both.

use std::time::Duration;

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

use super::model::{Cluster, Rights};
use crate::support::*;

const NODES: [&str; 3] = ["server", "worker", "k8s"];
const IDS: [&str; 6] = ["web", "web-sidecar-proxy", "web-2", "api", "proxy", "redis"];
/// Every field that the shim reads of these replies, but for addresses, node IDs and a check's output.
const FIELDS: [&str; 17] = [
    "ID",
    "Service",
    "Port",
    "Kind",
    "Proxy",
    "DestinationServiceID",
    "DestinationServiceName",
    "Node",
    "Services",
    "Checks",
    "CheckID",
    "ServiceID",
    "ServiceName",
    "Status",
    "Type",
    "Name",
    "Allow",
];

pub struct Both {
    pub consul: Consul,
    pub worker: Agent,
    pub model: Cluster,
    /// By the name that the model knows it by.
    tokens: Vec<(String, Token)>,
}

/// What the shim can tell of a JSON reply, with empty values and order left out.
fn essence(value: &Value) -> Value {
    let is_empty =
        |it: &Value| [json!(null), json!(""), json!(0), json!([]), json!({})].contains(it);
    match value {
        Value::Array(items) => {
            let mut items: Vec<Value> = items
                .iter()
                .filter(|it| it["ID"] != "consul")
                .map(essence)
                .collect();
            items.sort_by_key(Value::to_string);
            json!(items)
        }
        Value::Object(fields) => {
            let is_read = |name: &str| match name {
                "ID" => value["Node"].is_null(),
                "Port" => value["Addr"].is_null(),
                "Name" => value["CheckID"].is_null(),
                _ => {
                    FIELDS.contains(&name)
                        || name.starts_with(|it: char| it.is_lowercase() || it == '_')
                }
            };
            let kept = fields
                .iter()
                .filter(|(name, _)| is_read(name))
                .map(|(name, it)| (name.clone(), essence(it)));
            Value::Object(kept.filter(|(_, it)| !is_empty(it)).collect())
        }
        other => other.clone(),
    }
}

fn meaning(status: u16, is_filtered: bool, body: &[u8]) -> String {
    let text = String::from_utf8_lossy(body);
    let said = match serde_json::from_slice::<Value>(body) {
        Ok(json) => Some(essence(&json))
            .filter(|it| !it.is_null())
            .unwrap_or(json!({}))
            .to_string(),
        Err(_) => text
            .trim_start_matches("rpc error making call: ")
            .split([' ', ':'])
            .take(2)
            .collect::<Vec<_>>()
            .join(" "),
    };
    format!(
        "{status} {said}{}",
        if is_filtered { " (filtered)" } else { "" }
    )
}

pub fn filtered(path: &str, filter: &str) -> String {
    format!(
        "{path}?consistent&filter={}",
        utf8_percent_encode(filter, NON_ALPHANUMERIC)
    )
}

impl Both {
    pub fn new(consul: Consul) -> Self {
        let model = Cluster::new(Consul::minor_version(), consul.has_acls(), &NODES[..2]);
        let mut both = Self {
            worker: consul.join("worker", 2),
            consul,
            model,
            tokens: Vec::new(),
        };
        let everything = r#"agent_prefix "" { policy = "read" } node_prefix "" { policy = "write" } service_prefix "" { policy = "write" }"#;
        both.issue(
            "syncer",
            everything,
            Rights {
                service_prefix: Some("".into()),
                writes_nodes: true,
                reads_all: true,
                ..Rights::default()
            },
        );
        let fallback = Rights {
            service_prefix: Some("".into()),
            writes_nodes: false,
            reads_all: true,
            ..Rights::default()
        };
        both.issue(
            "fallback",
            include_str!("../../../../config/fallback-policy.hcl"),
            fallback,
        );
        for name in ["web", "api"] {
            let rules = format!(r#"service_prefix "{name}" {{ policy = "write" }}"#);
            both.issue(
                name,
                &rules,
                Rights {
                    service_prefix: Some(name.into()),
                    ..Rights::default()
                },
            );
        }
        both
    }

    pub fn issue(&mut self, name: &str, rules: &str, rights: Rights) {
        let Some(tokens) = &mut self.model.tokens else {
            return;
        };
        tokens.insert(name.into(), rights);
        self.tokens
            .push((name.into(), self.consul.issue(self.consul.policy(rules))));
    }

    pub fn revoke(&mut self, name: &str) {
        self.tokens
            .iter()
            .filter(|(it, _)| it == name)
            .for_each(|(_, token)| self.consul.revoke(token));
        self.model.tokens.as_mut().map(|tokens| tokens.remove(name));
    }

    /// The real reply, and the model's.
    pub fn send(
        &mut self,
        agent: usize,
        token: &str,
        path: &str,
        body: Option<Value>,
    ) -> (String, String) {
        let method = if body.is_none() {
            "GET"
        } else if path.ends_with("authorize") {
            "POST"
        } else {
            "PUT"
        };
        let body = body
            .filter(|it| !it.is_null())
            .map(|it| it.to_string())
            .unwrap_or_default();
        let (mut api, mut request) = (
            [&self.consul.server, &self.worker][agent].anonymous(),
            http::Request::builder(),
        );
        if !token.is_empty() {
            api = api.token(
                self.tokens
                    .iter()
                    .find(|(name, _)| name == token)
                    .map_or(token, |(_, it)| &it.secret),
            );
            request = request.header("x-consul-token", token);
        }
        let real = api.send(&api.request(method, path).with_body(body.clone()));
        let modelled = self
            .model
            .handle(
                agent,
                &request.method(method).uri(path).body(body.into()).unwrap(),
                false,
            )
            .ok()
            .unwrap();
        let flag = "x-consul-results-filtered-by-acls";
        (
            meaning(real.status(), real.header(flag).is_some(), &real.body),
            meaning(
                modelled.status().as_u16(),
                modelled.headers().contains_key(flag),
                modelled.body(),
            ),
        )
    }

    #[track_caller]
    pub fn agree(&mut self, agent: usize, token: &str, path: &str, body: Option<Value>) {
        let (real, modelled) = self.send(agent, token, path, body.clone());
        assert_eq!(
            real, modelled,
            "{token:?} {path} {body:?} at agent {agent}: real, and then the model"
        );
    }

    /// Lets the model's time pass, and waits for the real catalog and member list to match it.
    #[track_caller]
    pub fn settle(&mut self, seconds: u64) {
        (0..seconds).for_each(|_| self.model.advance(self.model.now + Duration::from_secs(1)));
        let paths = ["/v1/internal/ui/nodes?consistent", "/v1/agent/members"];
        let mut differences = Vec::new();
        let started = std::time::Instant::now();
        eventually_within(secs(200), "the cluster settles", || {
            differences = paths
                .map(|path| self.send(0, "syncer", path, None))
                .into_iter()
                .filter(|(a, b)| a != b)
                .collect();
            differences.is_empty() || started.elapsed() > secs(seconds) + PATIENCE
        });
        assert!(
            differences.is_empty(),
            "real, and then the model:\n{}\n{}",
            differences[0].0,
            differences[0].1
        );
    }

    pub fn register(&mut self, agent: usize, token: &str, service: Value) {
        self.agree(agent, token, "/v1/agent/service/register", Some(service));
    }

    /// The two number their entries differently, so each gets a wrong index, then its own, and then that again.
    pub fn remove_with_check_and_set(&mut self, node: &str, id: &str) {
        let real = self.consul.get(&format!("/v1/catalog/node/{node}")).json()["Services"][id]["ModifyIndex"].as_u64();
        let modelled = self
            .model
            .entry(node, id)
            .map(|it| it.service.modify_index());
        assert_eq!(real.is_some(), modelled.is_some());
        let Some(indexes) = real.zip(modelled).map(<[u64; 2]>::from) else {
            return;
        };
        for (offset, status) in [(1, 409), (0, 200), (0, 409)] {
            let [real, modelled] = indexes.map(|index| {
                let entry = json!({ "ID": id, "Service": "web", "ModifyIndex": index + offset });
                json!([{ "Service": { "Verb": "delete-cas", "Node": node, "Service": entry } }])
                    .to_string()
            });
            let request = http::Request::put("/v1/txn")
                .header("x-consul-token", "fallback")
                .body(modelled.into());
            let modelled = self
                .model
                .handle(0, &request.unwrap(), false)
                .ok()
                .unwrap()
                .status()
                .as_u16();
            assert_eq!(
                [self.consul.put("/v1/txn", real).status(), modelled],
                [status; 2]
            );
        }
    }

    pub fn call_at_random(&mut self, random: &mut fastrand::Rng) {
        let (agent, id, node) = (
            random.usize(..2),
            random.choice(IDS).unwrap(),
            random.choice(NODES).unwrap(),
        );
        let token = random
            .choice([
                "syncer", "syncer", "fallback", "web", "web", "api", "made-up", "",
            ])
            .unwrap();
        // Alone, or as a shared read asks.
        let is = if random.bool() {
            format!(r#"=="{id}""#)
        } else {
            format!(r#" matches "(?s)^(?:{id}$|ap)""#)
        };
        let proxies = format!(r#"Kind=="connect-proxy" and Proxy.DestinationServiceID{is}"#);
        let nested =
            json!({ "Connect": { "SidecarService": { "Port": 9, "Check": { "TTL": "3600s" } } } });
        let body = match id {
            "web" if random.bool() => service(id, "web").and(nested),
            "web" | "web-2" => service(id, "web"),
            "api" => service(id, "api").and(ttl_check("3600s", "passing")),
            "redis" => service("redis-1", "redis"),
            _ => proxy("proxy", "web", "web"),
        };
        let (path, body) = match random.u8(..20) {
            16 => (
                format!(
                    "/v1/agent/check/deregister/{}",
                    random.choice(["service:api", "failing"]).unwrap()
                ),
                Some(json!(null)),
            ),
            17 if self.model.agents[agent].services.contains_key("web-2") => (
                "/v1/agent/check/register".to_owned(),
                Some(
                    json!({ "ID": "failing", "Name": "failing", "ServiceID": "web-2", "Status": "critical", "TTL": "3600s" }),
                ),
            ),
            18 => (
                "/v1/agent/service/deregister/a%2F%2Fb".to_owned(),
                Some(json!(null)),
            ),
            19 if self.model.agents[agent].services.contains_key(id) && token == "syncer" => {
                let (real, modelled) = self.send(
                    agent,
                    token,
                    &format!("/v1/agent/health/service/id/{id}"),
                    None,
                );
                // A real agent leaves each check's type out of this reply.
                return assert_eq!(real[..3], modelled[..3]);
            }
            0..3 => ("/v1/agent/service/register".to_owned(), Some(body)),
            3..5 => (
                format!("/v1/agent/service/deregister/{id}"),
                Some(json!(null)),
            ),
            5 if token == "syncer" => (
                "/v1/catalog/register".to_owned(),
                Some(catalog_entry("k8s", service(id, "web"))),
            ),
            5 | 6 => (
                "/v1/catalog/deregister".to_owned(),
                Some(json!({ "Node": "k8s", "ServiceID": id })),
            ),
            7 => (format!("/v1/agent/service/{id}"), None),
            8 => ("/v1/agent/services".to_owned(), None),
            9 => (
                filtered(
                    "/v1/agent/services",
                    &if random.bool() {
                        proxies
                    } else {
                        format!("ID{is} or Service{is}")
                    },
                ),
                None,
            ),
            10 => (
                filtered("/v1/agent/checks", &format!("ServiceID{is}")),
                None,
            ),
            11 => (
                filtered(
                    &format!("/v1/catalog/node-services/{node}"),
                    &format!("{proxies} or ID{is}"),
                ),
                None,
            ),
            12 => (
                filtered(
                    &format!("/v1/health/node/{node}"),
                    &if random.bool() {
                        format!("ServiceID{is}")
                    } else {
                        r#"CheckID=="serfHealth""#.into()
                    },
                ),
                None,
            ),
            13 => (
                filtered("/v1/internal/ui/nodes", &format!("Services.ID{is}")),
                None,
            ),
            14 => ("/v1/agent/members".to_owned(), None),
            _ if !self.consul.has_acls() => return,
            _ => {
                let question = |(resource, access)| json!({ "Resource": resource, "Segment": "", "Access": access });
                let questions = [
                    ("agent", "read"),
                    ("node", "read"),
                    ("service", "read"),
                    ("service", "write"),
                ]
                .map(question);
                (
                    "/v1/internal/acl/authorize".to_owned(),
                    Some(json!(questions)),
                )
            }
        };
        self.agree(agent, token, &path, body);
    }
}
