//! Clients that register a service with a check, and deregister only the check.

use bytes::Bytes;
use http::Request;
use serde_json::json;

use super::calls::token_of;
use super::clients::Order;
use super::ledger::Call;
use super::settings::Setting;
use super::world::{AGENTS, Fault, World};

const SERVICES: u8 = 4;

impl World {
    pub fn order_about_a_check(&mut self) -> Order {
        let service = format!("checked-{}", self.random.u8(..SERVICES));
        let (id, current) = (format!("service:{service}"), self.tokens.last().cloned());
        let Some(local) = self.consul.agents[0]
            .services
            .get(&service)
            .filter(|it| it.has_check(&id))
        else {
            let body = json!({ "ID": service, "Name": service, "Check": { "TTL": "36000s", "Status": "passing" } }).to_string();
            return Order {
                body,
                ..Order::plain(service, "/v1/agent/service/register".into(), current)
            };
        };
        let (registrant, path) = (
            local.service.token.clone(),
            format!("/v1/agent/check/deregister/{id}"),
        );
        self.tally.add("check deregisters");
        match self.random.u8(..5) {
            0 if self.setup.has_acls => Order {
                is_rightful: false,
                ..Order::plain(id, path, Some("made-up".into()))
            },
            1 | 2 => Order::plain(id, path, current),
            _ => Order::plain(id, path, registrant),
        }
    }

    /// The shim is removing a check by itself, at an agent or from the catalog.
    pub fn judge_check_removal(&mut self, node: &str, id: &str, request: &Request<Bytes>) {
        let rights = self.consul.rights_of(token_of(request)).unwrap_or_default();
        // A check that only the catalog has is nobody's, and a failing check is the shim's own.
        let holder = self
            .consul
            .instances(node)
            .find(|it| it.has_check(id) && id.starts_with("service:"));
        match holder.filter(|it| rights.writes(&it.service.name)) {
            Some(local) if node != AGENTS[0] || self.ledger.asks(id, local).next().is_none() => {
                self.break_promise(
                    &id["service:".len()..],
                    format!(
                        "the shim removes the check {id}, which nobody with the right asked for"
                    ),
                )
            }
            _ => self.tally.add("checks removed"),
        }
    }

    pub fn check_left(&self, call: &Call) -> Option<String> {
        let id = &call.order.id;
        let service = id.strip_prefix("service:")?;
        // An old agent says 200 of a check that a reload has unloaded, which is no claim of the shim's.
        let is_owed = call.status == 200
            && (call.is_acknowledged()
                || !self.has(Fault::Reloads) && !self.has(Fault::FailedReloads))
            && !call.summary.contains("skipped")
            && !self.runs_with(Setting::DryRun);
        let is_wanted_again = self
            .ledger
            .calls
            .iter()
            .any(|it| it.order.id == service && it.may_follow(call));
        let has_lost_token = (!call.is_acknowledged() || self.may_miss_a_right(call))
            && self.has_lost_callers_token(call);
        let mut holders = self
            .consul
            .instances(AGENTS[0])
            .chain(self.consul.entry(AGENTS[0], service));
        let is_left = holders.any(|it| it.has_check(id));
        (is_owed
            && is_left
            && !is_wanted_again
            && !self.ledger.has_raced_a_failed_reload(call)
            && !has_lost_token
            && !self.ledger.is_forgotten(call))
        .then(|| format!("the check {id} got 200, and is not gone"))
    }
}
