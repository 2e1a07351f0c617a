//! `/v1/agent/check/`: deregistering any check, and registering one of the shim's.

use bytes::Bytes;
use http::Response;

use super::wire::{Call, denied, reply};
use super::{Blocked, Cluster, EjectionCheck, FailingCheck, Local, Rights};

impl Cluster {
    pub(super) fn check_api(
        &mut self,
        index: usize,
        path: &str,
        call: &Call,
        rights: &Rights,
        is_checked: bool,
    ) -> Result<Response<Bytes>, Blocked> {
        let (agent, now) = (&self.agents[index], self.now);
        let removed = path.strip_prefix("check/deregister/");
        let is_its_service = |local: &&Local| match removed {
            Some(id) => local.has_check(id) && agent.shows_checks_of(local, now),
            None => call.json()["ServiceID"] == local.service.id && local.is_loaded(now),
        };
        let service = match (agent.services.values().find(is_its_service), removed) {
            (Some(local), _) if is_checked || rights.writes(&local.service.name) => {
                local.service.clone()
            }
            (Some(_), _) => return Ok(denied()),
            (None, Some(id)) if self.minor >= 11 => {
                return Ok(reply(404, format!("Unknown check ID \"{id}\".")));
            }
            (None, Some(id)) if self.tokens.is_some() => {
                return Ok(reply(500, format!("Unknown check {{\"{id}\" {{}}}}")));
            }
            (None, Some(_)) if agent.is_reloading(now) => return Err(Blocked),
            (None, Some(_)) => return Ok(reply(200, "")),
            (None, None) => {
                return Ok(reply(
                    if self.minor >= 11 { 404 } else { 500 },
                    r#"ServiceID "x" does not exist"#,
                ));
            }
        };
        if agent.is_reloading(now) {
            return Err(Blocked);
        }
        // Up to 1.14 a check's entry is deleted with the token that registered it.
        let can_tell_catalog = self.has_leader
            && (self.minor >= 15 || self.rights_of(service.token.as_deref()).is_some());
        let agent = &mut self.agents[index];
        let local = agent.services.get_mut(&service.id).unwrap();
        local.is_synced = false;
        match removed {
            Some(id) => {
                local.remove_check(id);
                let entry = self
                    .catalog
                    .get_mut(&agent.name)
                    .and_then(|node| node.entries.get_mut(&service.id));
                if let Some(entry) = entry.filter(|_| can_tell_catalog) {
                    entry.remove_check(id);
                }
            }
            None => {
                let id = call.json()["ID"].as_str().unwrap().to_owned();
                if id.starts_with("consul-shim-ejected:") {
                    assert!(
                        call.json()["TCP"].is_string(),
                        "the model has no other type"
                    );
                    local.ejection = Some(EjectionCheck {
                        is_passing: local.ejection.as_ref().is_some_and(|it| it.is_passing),
                        ..EjectionCheck::read(&id, &call.json(), now)
                    });
                } else {
                    local.failing_check = Some(FailingCheck { id, added_at: now });
                }
            }
        }
        self.sync(index);
        Ok(reply(200, ""))
    }
}
