//! How a scene's Consul answers.

use std::time::Duration;

use serde_json::{Value as Json, json};

use super::Scene;
use crate::consul::{Error, Identity, Member, Reply};
use crate::model::{Id, Instance, NodeName, Probe};
use crate::rules::{Agent, Credential, Fact, Place, Query, Removal, Sighting, Value};

fn refusal(status: u16, body: &'static str) -> Error {
    Reply(
        http::Response::builder()
            .status(status)
            .body(body.into())
            .unwrap(),
    )
    .into()
}

pub(super) fn wire(instance: &Instance) -> Json {
    let destination = instance.destination.as_ref();
    json!({
        "ID": instance.id, "Service": instance.name, "Address": instance.address,
        "Kind": destination.map_or("", |_| "connect-proxy"),
        "Proxy": destination.map(|it| json!({ "DestinationServiceID": it.id, "DestinationServiceName": it.name })),
    })
}

pub(super) fn parse<T: serde::de::DeserializeOwned>(json: Json) -> T {
    serde_json::from_value(json).unwrap()
}

pub(super) fn member(node: &str) -> Option<Member> {
    let status = [("here", 1), ("live", 1), ("dead", 4)]
        .into_iter()
        .find(|(name, _)| *name == node)?
        .1;
    Some(parse(
        json!({ "Name": node, "Addr": "127.0.0.2", "Status": status }),
    ))
}

pub(super) fn node_of(agent: Agent) -> &'static str {
    if agent == Agent::Upstream {
        "here"
    } else {
        "live"
    }
}

impl Scene {
    pub(super) fn send(
        &mut self,
        Removal {
            key,
            place,
            credential,
            ..
        }: &Removal,
    ) -> Result<(), Error> {
        if self.is(&format!("{} meets an overload", key.id.as_str())) {
            return Err(refusal(429, ""));
        }
        let is_callers = *credential == Credential::Callers;
        let (node, at_agent) = match place {
            Place::Agent(_) if key.id.may_be_unaddressable() => return Err(Error::Unaddressable),
            Place::Agent(agent) | Place::AgentsReaper(agent) => (node_of(*agent), true),
            Place::Catalog(node) => (node.as_str(), false),
        };
        let has_it = if at_agent {
            &self.agents
        } else {
            &self.catalog
        }
        .get(node)
        .into_iter()
        .flatten()
        .any(|it| it.id == key.id);
        match () {
            () if at_agent && self.is("the agent is away") => {
                return Err(Error::Timeout(Duration::ZERO));
            }
            () if is_callers && self.is("the token is dead") => {
                return Err(refusal(403, "ACL not found"));
            }
            () if !has_it && !self.standing.accepts_unknown_ids => {
                return Err(refusal(404, "Unknown service"));
            }
            () if is_callers && self.is(&format!("{} is denied", key.id.as_str())) => {
                return Err(refusal(403, "Permission denied"));
            }
            () if matches!(place, Place::AgentsReaper(_)) => {
                self.agents
                    .entry(node.to_owned())
                    .or_default()
                    .push(Instance::named(key.id.failing_check(), ""));
                return Ok(());
            }
            () => {}
        }
        let goes = |it: &Instance| it.id == key.id || at_agent && it.id == key.id.nested_sidecar();
        let syncs = !at_agent || has_it && !self.is("the agent cannot sync");
        for (place, _) in [(&mut self.agents, at_agent), (&mut self.catalog, syncs)]
            .into_iter()
            .filter(|(_, it)| *it)
        {
            place
                .entry(node.to_owned())
                .or_default()
                .retain(|it| !goes(it));
        }
        Ok(())
    }

    pub(super) fn read(&self, query: &Query) -> Fact {
        if query.agent().is_some() && (self.is("the agent is away") || self.is("lookups fail")) {
            return Fact::Failed(Error::Timeout(Duration::ZERO));
        }
        if query.agent().is_none() && self.is("the leader is lost") {
            return Fact::Failed(refusal(500, "No cluster leader"));
        }
        let on_agent = || {
            self.agents
                .get(node_of(query.agent().unwrap()))
                .into_iter()
                .flatten()
        };
        let row = |id: &Id| on_agent().find(|it| it.id == *id).map(|it| parse(wire(it)));
        let checks = |id: &Id| {
            self.checks
                .iter()
                .filter(|it| it.service_id == id.as_str())
                .cloned()
                .collect()
        };
        let entries = |node: &NodeName| self.catalog.get(node.as_str()).into_iter().flatten();
        let node = |name: &str, entries: Vec<Json>| {
            parse(json!({ "Node": name, "Address": name, "Services": entries }))
        };
        let value = match query {
            Query::Service(_, id) => Value::Service(row(id)),
            Query::ServiceWithChecks(_, id) => {
                Value::ServiceWithChecks(row(id).map(|it| (it, checks(id))))
            }
            Query::ServicesCalled(_, text) => Value::Services(
                on_agent()
                    .filter(|it| it.id == *text || it.name == text.as_str())
                    .map(|it| parse(wire(it)))
                    .collect(),
            ),
            Query::Proxies(_, id) => Value::Services(
                on_agent()
                    .filter(|it| it.family_id() == id && it.id != *id)
                    .map(|it| parse(wire(it)))
                    .collect(),
            ),
            Query::Check(_, id) => {
                Value::Instances(on_agent().filter(|it| it.id == *id).cloned().collect())
            }
            Query::ServiceChecks(..) if self.is("checks are unloaded") => Value::Checks(Vec::new()),
            Query::ServiceChecks(_, id) | Query::EntryChecks(_, id) => Value::Checks(checks(id)),
            Query::Identity(agent) => {
                let node = if self.is("another agent answers") {
                    "stranger"
                } else {
                    node_of(*agent)
                }
                .into();
                Value::Identity(Identity {
                    node,
                    ..Identity::default()
                })
            }
            Query::Sighting(_, id) => {
                let minute = Duration::from_secs(60);
                let steady_for = if self.standing.agent_is_steady {
                    minute
                } else {
                    Duration::ZERO
                };
                let missing_for = row(id).is_none().then_some(minute);
                Value::Sighting(Sighting {
                    missing_for,
                    steady_for,
                    answering_for: minute,
                    was_away: false,
                })
            }
            Query::Entries(name, id) => Value::Nodes(vec![node(
                name.as_str(),
                entries(name)
                    .filter(|it| it.id == *id || it.family_id() == id)
                    .map(wire)
                    .collect(),
            )]),
            Query::IsOnAnotherAgent(_) => Value::Yes(self.is("another agent answers")),
            Query::WasNowhere(_) => Value::Yes(self.is("a list lacked it")),
            Query::IsClear(..) => Value::Yes(false),
            Query::CheckEntry(name, id) if *id == Id::serf_health() => {
                let status = member(name.as_str())
                    .map(|it| if it.is_alive() { "passing" } else { "critical" });
                Value::Checks(
                    status
                        .map(|it| parse(json!({ "CheckID": id, "Status": it })))
                        .into_iter()
                        .collect(),
                )
            }
            Query::CheckEntry(name, id) => {
                let found = entries(name).filter(|it| it.id == *id);
                Value::Checks(
                    found
                        .map(|it| parse(json!({ "CheckID": id, "ServiceName": it.name })))
                        .collect(),
                )
            }
            Query::Member(name) => Value::Member(member(name.as_str())),
            Query::Search(id) => {
                let holders = self
                    .catalog
                    .iter()
                    .filter(|(_, all)| all.iter().any(|it| it.id == *id));
                Value::Nodes(
                    holders
                        .map(|(name, all)| node(name, all.iter().map(wire).collect()))
                        .collect(),
                )
            }
            Query::Probe(_) if self.is("the port accepts") => Value::Probe(Probe::Accepted),
            Query::Probe(_) if self.is("the port is silent") => Value::Probe(Probe::Silent),
            Query::Probe(_) => Value::Probe(Probe::Refused),
            Query::TokenIsDead => Value::Yes(!self.is("the leader knows the token")),
        };
        let is_list = matches!(query, Query::Proxies(..) | Query::Search(_));
        if is_list && self.is("lists are filtered") {
            Fact::Filtered(value)
        } else {
            Fact::Whole(value)
        }
    }
}
