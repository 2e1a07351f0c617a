//! Consul Enterprise as its source describes it, made of one real cluster for each namespace and partition.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use percent_encoding::percent_decode_str;

use super::*;

/// The agent's own.
pub const PARTITION: &str = "edge";
const PLACES: [(&str, &str); 3] = [
    (PARTITION, "default"),
    (PARTITION, "team"),
    ("default", "default"),
];

/// Each cluster's node is named `server`.
pub struct Enterprise {
    pub default: Consul,
    pub team: Consul,
    /// The default namespace of the default partition, in which the agent is not.
    pub other_partition: Consul,
    pub double: Double,
    router: Arc<Router>,
}

struct Router {
    clusters: [Api; 3],
    /// By secret, a token's partition and namespace.
    homes: Mutex<HashMap<String, (&'static str, &'static str)>>,
}

impl Enterprise {
    pub fn start() -> Self {
        let [default, team, other_partition] = [(); 3]
            .map(|()| std::thread::spawn(Consul::with_acls))
            .map(|it| it.join().unwrap());
        let clusters = [&default, &team, &other_partition].map(|it| it.anonymous());
        let router = Arc::new(Router {
            clusters,
            homes: Mutex::default(),
        });
        let (double, script) = (Double::to(&default.net, default.address), router.clone());
        double.script(move |it| {
            script
                .answer(it.request.clone())
                .map_or(Reaction::Reset, Reaction::Answer)
        });
        Self {
            default,
            team,
            other_partition,
            double,
            router,
        }
    }

    /// A token of that partition and namespace, which has these rules in the given clusters.
    pub fn issue(
        &self,
        home: (&'static str, &'static str),
        rules: &str,
        within: &[&Consul],
    ) -> String {
        let [accessor, secret] =
            [(); 2].map(|()| format!("00000000-0000-0000-0001-{:012x}", fastrand::u64(..1 << 48)));
        for cluster in [&self.default, &self.team, &self.other_partition] {
            let has_rules = within.iter().any(|it| it.address == cluster.address);
            let policies = if has_rules {
                cluster.policy(rules)
            } else {
                json!({})
            };
            cluster.issue(policies.and(json!({ "AccessorID": accessor, "SecretID": secret })));
        }
        self.router
            .homes
            .lock()
            .unwrap()
            .insert(secret.clone(), home);
        secret
    }

    pub fn revoke(&self, secret: &str) {
        for cluster in [&self.default, &self.team, &self.other_partition] {
            let token = cluster.token(secret).get("/v1/acl/token/self").json();
            let path = format!("/v1/acl/token/{}", token["AccessorID"].as_str().unwrap());
            cluster.send(&cluster.request("DELETE", &path)).ok();
        }
    }

    /// Not yet started. Its fallback token has the documented rules in the given clusters.
    pub fn shim(&self, within: &[&Consul], flags: &str) -> Shim {
        let token = self.issue(
            (PARTITION, "default"),
            include_str!("../../config/fallback-policy.hcl"),
            within,
        );
        Shim::new(&self.default.net, self.double.address, flags)
            .variable("CONSUL_SHIM_FALLBACK_TOKEN", token)
    }
}

impl Router {
    fn answer(&self, mut request: Message) -> Option<Message> {
        let target = request.target().to_owned();
        let (path, query) = target.split_once('?').unwrap_or((&target, ""));
        let pairs = Vec::from_iter(
            query
                .split('&')
                .map(|it| it.split_once('=').unwrap_or((it, ""))),
        );
        let stated = |names: [&str; 2], header: &str| {
            let in_query = pairs
                .iter()
                .find(|(name, _)| names.contains(name))
                .map(|(_, value)| *value);
            in_query
                .or(request.header(header))
                .map(|it| percent_decode_str(it).decode_utf8_lossy().into_owned())
        };
        let token = request.header("X-Consul-Token").unwrap_or_default();
        let home = self
            .homes
            .lock()
            .unwrap()
            .get(token)
            .copied()
            .unwrap_or(("default", "default"));
        let usual_partition = if path.starts_with("/v1/agent/") {
            PARTITION
        } else {
            home.0
        };
        let partition =
            stated(["partition", "ap"], "X-Consul-Partition").unwrap_or(usual_partition.into());
        let namespace = stated(["ns", "namespace"], "X-Consul-Namespace").unwrap_or(home.1.into());

        let kept = pairs
            .iter()
            .filter(|(name, _)| !["", "partition", "ap", "ns", "namespace"].contains(name));
        let query = Vec::from_iter(kept.map(|(name, value)| format!("{name}={value}"))).join("&");
        request.first_line = format!("{} {path}?{query} HTTP/1.1", request.method());
        request.headers.retain(|(name, _)| {
            !["x-consul-partition", "x-consul-namespace"].contains(&&*name.to_lowercase())
        });
        match path {
            "/v1/txn" | "/v1/internal/acl/authorize" => self.by_item(request, home),
            "/v1/agent/self" => rewritten(self.send((PARTITION, "default"), &request)?, |it| {
                *it = it
                    .take()
                    .and(json!({ "Config": { "Version": "1.18.2+ent", "Partition": PARTITION } }));
            }),
            "/v1/acl/token/self" => rewritten(self.send(PLACES[0], &request)?, |it| {
                *it = it
                    .take()
                    .and(json!({ "Partition": home.0, "Namespace": home.1 }));
            }),
            _ if namespace == "*" => self.in_every_namespace(&request, &partition),
            _ => self.send((&partition, &namespace), &request),
        }
    }

    /// A namespace that does not exist has the rules of `team`, as it would under `namespace_prefix`.
    fn send(&self, place: (&str, &str), request: &Message) -> Option<Message> {
        let agent = &self.clusters[PLACES.iter().position(|it| *it == place).unwrap_or(1)];
        match newer_consul(&Exchange {
            request: request.clone(),
            agent,
        }) {
            Reaction::Answer(response) => Some(response),
            _ => None,
        }
    }

    fn in_every_namespace(&self, request: &Message, partition: &str) -> Option<Message> {
        let (mut node, mut services) = (Value::Null, Vec::new());
        for place in PLACES.into_iter().filter(|it| it.0 == partition) {
            let listed = self.send(place, request)?.json();
            let rows = listed["Services"].as_array().into_iter().flatten();
            services.extend(rows.map(|it| it.clone().and(json!({ "Namespace": place.1 }))));
            node = if node.is_null() {
                listed["Node"].clone()
            } else {
                node
            };
        }
        Some(Message::response(
            200,
            &json!({ "Node": node, "Services": services }).to_string(),
        ))
    }

    /// These calls take their scope from their items, and a node's removal is from all its namespaces.
    fn by_item(&self, request: Message, home: (&str, &str)) -> Option<Message> {
        let mut body = request.json();
        let (mut partition, mut namespace) = (home.0.to_owned(), home.1.to_owned());
        for item in body.as_array_mut().unwrap() {
            let scoped = ["/Service/Service", "/Node/Node", ""]
                .into_iter()
                .find(|it| item.pointer(it).is_some());
            let fields = item
                .pointer_mut(scoped.unwrap())
                .unwrap()
                .as_object_mut()
                .unwrap();
            for (field, value) in [("Partition", &mut partition), ("Namespace", &mut namespace)] {
                fields
                    .remove(field)
                    .iter()
                    .for_each(|it| *value = it.as_str().unwrap().into());
            }
        }
        let Some(node) = body[0]["Node"]["Node"]["Node"].as_str() else {
            return self.send(
                (&partition, &namespace),
                &request.with_body(body.to_string()),
            );
        };
        for (cluster, _) in self
            .clusters
            .iter()
            .zip(PLACES)
            .filter(|(_, it)| it.0 == partition)
        {
            cluster
                .token(ROOT)
                .put("/v1/catalog/deregister", json!({ "Node": node }))
                .ok();
        }
        Some(Message::response(200, "{}"))
    }
}
