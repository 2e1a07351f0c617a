//! `/v1/agent/`.

use bytes::Bytes;
use http::Response;

use super::wire::{Call, checks_of, denied, field_of, joined, reply};
use super::{Blocked, Cluster, Local, Rights};

impl Cluster {
    pub(super) fn agent_api(
        &mut self,
        index: usize,
        path: &str,
        call: &Call,
        rights: &Rights,
        is_checked: bool,
    ) -> Result<Response<Bytes>, Blocked> {
        if !call.is_write {
            return Ok(self.read_agent(index, path, call, rights));
        }
        let (action, id) = path["service/".len()..]
            .split_once('/')
            .unwrap_or(("register", ""));
        let new = if action == "register" {
            self.read_register(call)
        } else {
            Vec::new()
        };
        // Only the change itself waits for a reload. The checks before it see the agent half unloaded.
        if let Some(refusal) = self
            .refusal(index, (action, id), &new, rights)
            .filter(|_| !is_checked)
        {
            return Ok(refusal);
        }
        if self.agents[index].is_reloading(self.now) {
            return Err(Blocked);
        }
        let agent = &mut self.agents[index];
        for local in new {
            let earlier = agent.services.get(&local.service.id);
            let is_in_maintenance =
                local.is_in_maintenance || earlier.is_some_and(|it| it.is_in_maintenance);
            let failing_check = earlier.and_then(|it| it.failing_check.clone());
            let ejection = local
                .ejection
                .clone()
                .or(earlier.and_then(|it| it.ejection.clone()));
            agent.deleted.remove(&local.service.id);
            agent.services.insert(
                local.service.id.clone(),
                Local {
                    is_in_maintenance,
                    failing_check,
                    ejection,
                    ..local
                },
            );
        }
        match (action, agent.services.get_mut(id)) {
            ("deregister", Some(local)) if !local.is_loaded(self.now) => {}
            ("deregister", _) => self.remove_at_agent(index, id),
            ("maintenance", Some(local)) => {
                (local.is_in_maintenance, local.is_synced) =
                    (call.parameter("enable").unwrap() == "true", false)
            }
            _ => {}
        }
        self.sync(index);
        Ok(reply(200, ""))
    }

    fn read_register(&mut self, call: &Call) -> Vec<Local> {
        let body = call.json();
        let parent = self.read_service(&body, "Name", call.token);
        let nested = Some(&body["Connect"]["SidecarService"]).filter(|it| it.is_object());
        let sidecar = nested.map(|body| {
            let (mut sidecar, (id, name)) = (
                self.read_service(body, "Name", call.token),
                (&parent.service.id, &parent.service.name),
            );
            let service = &mut sidecar.service;
            (service.id, service.name) = (
                format!("{id}-sidecar-proxy"),
                format!("{name}-sidecar-proxy"),
            );
            (service.destination, service.is_nested) = (Some((id.clone(), name.clone())), true);
            sidecar
        });
        [parent].into_iter().chain(sidecar).collect()
    }

    fn refusal(
        &self,
        index: usize,
        (action, id): (&str, &str),
        new: &[Local],
        rights: &Rights,
    ) -> Option<Response<Bytes>> {
        let loaded = |id: &str| {
            self.agents[index]
                .services
                .get(id)
                .filter(|it| it.is_loaded(self.now))
        };
        if action == "register" {
            let names = new
                .iter()
                .flat_map(|it| [Some(it), loaded(&it.service.id)])
                .flatten()
                .map(|it| &it.service);
            let mut names = names
                .flat_map(|it| {
                    [
                        Some(&it.name),
                        it.destination.as_ref().map(|(_, name)| name),
                    ]
                })
                .flatten();
            return (!names.all(|name| rights.writes(name))).then(denied);
        }
        match loaded(id) {
            Some(local) => (!rights.writes(&local.service.name)).then(denied),
            None if self.minor >= 11 => Some(reply(
                404,
                format!(
                    "Unknown service ID \"{id}\". Ensure that the service ID is passed, not the service name."
                ),
            )),
            None if self.tokens.is_some() => {
                Some(reply(500, format!("Unknown service {{\"{id}\" {{}}}}")))
            }
            None if action == "maintenance" => Some(reply(
                404,
                format!("No service registered with ID \"{id}\""),
            )),
            None => None,
        }
    }

    fn read_agent(
        &self,
        index: usize,
        path: &str,
        call: &Call,
        rights: &Rights,
    ) -> Response<Bytes> {
        let (agent, filter) = (&self.agents[index], call.filter());
        let loaded = || agent.services.values().filter(|it| it.is_loaded(self.now));
        match path {
            "self" if !rights.reads_all => denied(),
            "self" => reply(
                200,
                format!(
                    r#"{{"Config":{{"NodeName":"{}","NodeID":"{}","Datacenter":"dc1","Version":"1.{}.3{}"}},"DebugConfig":{{"DiscardCheckOutput":{},"ACLsEnabled":{},"HTTPAddrs":["tcp://{}:8500"],"Services":[{}]}},"Member":{{"Addr":"{}"}},"Meta":{{{}}}}}"#,
                    agent.name,
                    agent.node_id(),
                    self.minor,
                    if self.namespace.is_some() { "+ent" } else { "" },
                    self.discards_check_output,
                    self.tokens.is_some(),
                    agent.address,
                    joined(
                        agent
                            .in_files
                            .iter()
                            .map(|it| format!(r#"{{"ID":"{}","Name":""}}"#, it.service.id))
                    ),
                    agent.node_address(),
                    if agent.has_metadata(self.now) {
                        r#""consul-network-segment":"""#
                    } else {
                        ""
                    }
                ),
            ),
            "members" => {
                let members = self.agents.iter().filter(|_| rights.reads_nodes()).map(|it| {
                    let (status, id) = (it.member_status(self.now), it.node_id());
                    format!(
                        r#"{{"Name":"{}","Addr":"{}","Status":{status},"Tags":{{"id":"{id}"}}}}"#,
                        it.name, it.address
                    )
                });
                self.list(
                    call,
                    format!("[{}]", joined(members)),
                    !rights.reads_nodes(),
                )
            }
            "services" => {
                let matching = loaded()
                    .map(|it| &it.service)
                    .filter(|it| filter.matches(|field| field_of(it, field)));
                let shown = matching.filter(|it| rights.reads(&it.name));
                let items =
                    shown.map(|it| format!("\"{}\":{}", it.id, self.service_json(it, false)));
                let has_hidden =
                    loaded().any(|it| self.counts_as_hidden(&it.service, &filter, rights));
                self.list(call, format!("{{{}}}", joined(items)), has_hidden)
            }
            "checks" => {
                let with_checks = loaded().filter(|it| agent.shows_checks_of(it, self.now));
                let checks = with_checks.flat_map(|it| {
                    checks_of(&agent.name, it, &filter, !self.discards_check_output)
                        .into_iter()
                        .map(move |check| (it, check))
                });
                let (shown, hidden): (Vec<_>, Vec<_>) =
                    checks.partition(|(it, _)| rights.reads(&it.service.name));
                let items = shown
                    .into_iter()
                    .map(|(_, (id, json))| format!("\"{id}\":{json}"));
                self.list(call, format!("{{{}}}", joined(items)), !hidden.is_empty())
            }
            _ if path.starts_with("health/service/id/") => {
                let id = &path["health/service/id/".len()..];
                let Some(local) = agent.services.get(id).filter(|it| it.is_loaded(self.now)) else {
                    return reply(404, format!("ServiceId {id} not found"));
                };
                if !rights.reads(&local.service.name) {
                    return denied();
                }
                let checks =
                    checks_of(&agent.name, local, &filter, !self.discards_check_output).into_iter();
                let checks = joined(
                    checks
                        .filter(|_| agent.shows_checks_of(local, self.now))
                        .map(|(_, json)| json),
                );
                let (status, word) = if checks.contains("critical") {
                    (503, "critical")
                } else {
                    (200, "passing")
                };
                let service = self.service_json(&local.service, false);
                reply(
                    status,
                    format!(
                        r#"{{"AggregatedStatus":"{word}","Service":{service},"Checks":[{checks}]}}"#
                    ),
                )
            }
            _ => {
                let id = path
                    .strip_prefix("service/")
                    .unwrap_or_else(|| panic!("the model has no {path}"));
                match agent.services.get(id).filter(|it| it.is_loaded(self.now)) {
                    None => reply(404, format!("unknown service ID: {id}")),
                    Some(local) if rights.reads(&local.service.name) => {
                        reply(200, self.service_json(&local.service, false))
                    }
                    Some(_) => denied(),
                }
            }
        }
    }
}
