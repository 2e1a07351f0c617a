//! Everything that the servers answer.

use bytes::Bytes;
use http::Response;
use serde_json::Value;

use super::filter::Filter;
use super::wire::{Call, checks_of, denied, field_of, joined, reply};
use super::{Cluster, Departure, Node, Rights};

impl Cluster {
    pub(super) fn catalog_api(&mut self, call: &Call, rights: &Rights) -> Response<Bytes> {
        let (route, name) = call.path.rsplit_once('/').unwrap();
        let (node, filter) = (self.catalog.get(name), call.filter());
        match (route, name) {
            ("/v1/catalog", "register") => self.register_in_catalog(&call.json(), rights),
            ("/v1/catalog", "deregister") => self.deregister_in_catalog(&call.json(), rights),
            ("/v1", "txn") => {
                self.remove_with_check_and_set(call.json().as_array().unwrap(), rights)
            }
            ("/v1/health/state", "critical") => {
                let failed = self
                    .catalog
                    .iter()
                    .filter(|(_, node)| node.is_alive == Some(false) && rights.reads_nodes());
                self.list(
                    call,
                    format!(
                        "[{}]",
                        joined(failed.map(|(name, node)| self.checks(name, node, rights, &filter)))
                    ),
                    false,
                )
            }
            ("/v1/catalog/node-services", _) => match node {
                Some(node) if rights.reads_nodes() => {
                    let (services, has_hidden) = self.services(node, rights, &filter);
                    let address = self
                        .agent_named(name)
                        .map(|it| it.node_address().to_string())
                        .unwrap_or_default();
                    let of_agent = |id: &String| {
                        format!(
                            r#","ID":"{id}","Address":"{address}","Meta":{{"consul-network-segment":""}}"#
                        )
                    };
                    let more = node.id.as_ref().map(of_agent).unwrap_or_default();
                    self.list(
                        call,
                        format!(r#"{{"Node":{{"Node":"{name}"{more}}},"Services":[{services}]}}"#),
                        has_hidden,
                    )
                }
                _ => self.list(
                    call,
                    r#"{"Node":null,"Services":null}"#.to_owned(),
                    node.is_some(),
                ),
            },
            ("/v1/catalog", "nodes") => {
                let shown = self.catalog.iter().filter_map(|(name, node)| {
                    let address = self
                        .agent_named(name)
                        .map(|it| it.address.to_string())
                        .unwrap_or_default();
                    let id = node.id.as_deref().unwrap_or_default();
                    let is_picked = filter.matches(|field| {
                        Some(if field == "Node" {
                            name.as_str()
                        } else {
                            &address
                        })
                    });
                    (is_picked && rights.reads_nodes()).then(|| {
                        format!(r#"{{"Node":"{name}","ID":"{id}","Address":"{address}"}}"#)
                    })
                });
                self.list(call, format!("[{}]", joined(shown)), !rights.reads_nodes())
            }
            ("/v1/health/node", _) => {
                let every = |rights: &Rights| {
                    node.map(|node| self.checks(name, node, rights, &filter))
                        .unwrap_or_default()
                };
                let shown = if rights.reads_nodes() {
                    every(rights)
                } else {
                    String::new()
                };
                let has_hidden = !rights.reads_all && shown != every(&Rights::all());
                self.list(call, format!("[{shown}]"), has_hidden)
            }
            ("/v1/internal/ui", "nodes") => self.dump(call, rights, &filter),
            ("/v1/acl/token", "self") if self.tokens.is_none() => {
                reply(401, "ACL support disabled")
            }
            ("/v1/acl/token", "self") => {
                let namespace = self.namespace.map(|it| {
                    if rights.is_of_namespace {
                        it
                    } else {
                        "default"
                    }
                });
                reply(
                    200,
                    serde_json::json!({ "Namespace": namespace }).to_string(),
                )
            }
            ("/v1/internal/acl", "authorize") => {
                let allows = |question: &Value| match (
                    question["Resource"].as_str(),
                    question["Segment"].as_str().unwrap(),
                ) {
                    (Some("service"), name) if question["Access"] == "write" => rights.writes(name),
                    (Some("service"), name) => rights.reads(name),
                    (Some("node"), _) => rights.reads_nodes(),
                    _ => rights.reads_all,
                };
                let answers = joined(
                    call.json()
                        .as_array()
                        .unwrap()
                        .iter()
                        .map(|it| format!(r#"{{"Allow":{}}}"#, allows(it))),
                );
                reply(200, format!("[{answers}]"))
            }
            _ => panic!("the model has no {}", call.path),
        }
    }

    /// The filter picks whole nodes, and the caller is told of anything that ACLs then hide on those.
    fn dump(&self, call: &Call, rights: &Rights, filter: &Filter) -> Response<Bytes> {
        let everything = Filter::parse(None);
        let is_picked = |node: &Node| {
            filter.matches(|field| {
                Vec::from_iter(
                    node.entries
                        .values()
                        .filter_map(|it| field_of(&it.service, field)),
                )
            })
        };
        let is_shown = |node: &Node| rights.reads_nodes() && is_picked(node);
        let nodes = self
            .catalog
            .iter()
            .filter(|(_, node)| is_shown(node))
            .map(|(name, node)| {
                let (services, checks) = (
                    self.services(node, rights, &everything).0,
                    self.checks(name, node, rights, &everything),
                );
                let address = self.agent_named(name).map(|it| it.node_address().to_string()).unwrap_or_default();
let id = node.id.as_deref().unwrap_or_default();
format!(r#"{{"Node":"{name}","ID":"{id}","Address":"{address}","Services":[{services}],"Checks":[{checks}]}}"#)
            });
        self.list(
            call,
            format!("[{}]", joined(nodes)),
            !rights.reads_all && (self.minor > 20 || self.catalog.values().any(is_picked)),
        )
    }

    fn register_in_catalog(&mut self, body: &Value, rights: &Rights) -> Response<Bytes> {
        let (node, local) = (
            body["Node"].as_str().unwrap(),
            self.read_service(&body["Service"], "Service", None),
        );
        if !rights.writes(&local.service.name)
            || !rights.writes_nodes && !self.catalog.contains_key(node)
        {
            return denied();
        }
        self.catalog
            .entry(node.into())
            .or_default()
            .entries
            .insert(local.service.id.clone(), local);
        reply(200, "true")
    }

    fn remove_with_check_and_set(
        &mut self,
        operations: &[Value],
        rights: &Rights,
    ) -> Response<Bytes> {
        let operations = operations
            .iter()
            .map(|it| (&it["Service"]["Node"], &it["Service"]["Service"]));
        let is_stale = |(node, service): &(&Value, &Value)| {
            let entry = self.entry(node.as_str().unwrap(), service["ID"].as_str().unwrap());
            entry.is_none_or(|it| service["ModifyIndex"] != it.service.modify_index())
        };
        if let Some(place) = operations.clone().position(|it| is_stale(&it)) {
            return reply(
                409,
                format!(r#"{{"Errors":[{{"OpIndex":{place},"What":"index is stale"}}]}}"#),
            );
        }
        let replies = operations.map(|(node, service)| {
            self.deregister_in_catalog(
                &serde_json::json!({ "Node": node, "ServiceID": service["ID"] }),
                rights,
            )
        });
        replies.max_by_key(Response::status).unwrap()
    }

    fn deregister_in_catalog(&mut self, body: &Value, rights: &Rights) -> Response<Bytes> {
        if let Some(id) = body["CheckID"].as_str() {
            return self.deregister_check(body["Node"].as_str().unwrap(), id, rights);
        }
        let (node, id) = (
            body["Node"].as_str().unwrap(),
            body["ServiceID"].as_str().unwrap(),
        );
        match self.entry(node, id) {
            _ if rights.writes_nodes => {}
            None => return reply(500, format!("Unknown service '{id}'")),
            Some(entry) if !rights.writes(&entry.service.name) => return denied(),
            Some(_) => {}
        }
        let removed = self
            .catalog
            .get_mut(node)
            .and_then(|it| it.entries.remove(id));
        if let (Some(entry), None) = (removed, self.agent_named(node)) {
            self.departures.push(Departure {
                node: node.into(),
                service: entry.service,
                at: self.now,
            });
        }
        reply(200, "true")
    }

    fn deregister_check(&mut self, node: &str, id: &str, rights: &Rights) -> Response<Bytes> {
        let mut entries = self
            .catalog
            .get_mut(node)
            .into_iter()
            .flat_map(|it| it.entries.values_mut());
        match entries.find(|it| it.has_check(id)) {
            Some(entry) if rights.writes_nodes || rights.writes(&entry.service.name) => {
                entry.remove_check(id)
            }
            Some(_) => return denied(),
            None if rights.writes_nodes => {}
            None => return reply(500, format!("Unknown check '{id}'")),
        }
        reply(200, "true")
    }

    /// The entries that match and may be read, and whether any may not.
    fn services(&self, node: &Node, rights: &Rights, filter: &Filter) -> (String, bool) {
        let all = || node.entries.values().map(|it| &it.service);
        let matching = || all().filter(|it| filter.matches(|field| field_of(it, field)));
        let has_hidden = all().any(|it| self.counts_as_hidden(it, filter, rights));
        (
            joined(
                matching()
                    .filter(|it| rights.reads(&it.name))
                    .map(|it| self.service_json(it, true)),
            ),
            has_hidden,
        )
    }

    fn checks(&self, name: &str, node: &Node, rights: &Rights, filter: &Filter) -> String {
        let serf = node.is_alive.filter(|_| filter.matches(|field| (field == "CheckID").then_some("serfHealth"))).map(|is_alive| {
        let status = if is_alive { "passing" } else { "critical" };
        format!(r#"{{"Node":"{name}","CheckID":"serfHealth","ServiceID":"","ServiceName":"","Status":"{status}","Type":"","ModifyIndex":{}}}"#, node.serf_index)
    });
        let readable = node
            .entries
            .values()
            .filter(|it| rights.reads(&it.service.name));
        joined(
            serf.into_iter().chain(
                readable
                    .flat_map(|it| checks_of(name, it, filter, !self.discards_check_output))
                    .map(|(_, json)| json),
            ),
        )
    }
}
