//! Records every call between the callers, the shim and Consul, for the judges. It checks promise 1 itself.

use std::collections::BTreeMap;

use bytes::Bytes;
use http::{Method, Request, Response};
use percent_encoding::percent_decode_str;
use serde_json::Value;

use super::clients::{Family, Order, Repeat};
use super::consul::filter::Filter;
use super::consul::{Check, CheckKind, Local};
use super::ledger::{ACTIONS, Call, MOMENT};
use super::network::{CallNumber, is_from_a_command};
use super::settings::Setting;
use super::world::{AGENTS, Fault, World};

pub fn path_of(request: &Request<Bytes>) -> String {
    percent_decode_str(request.uri().path())
        .decode_utf8_lossy()
        .into_owned()
}

pub fn readable(request: &Request<Bytes>) -> String {
    let target = percent_decode_str(&request.uri().to_string())
        .decode_utf8_lossy()
        .into_owned();
    format!("{target} {}", String::from_utf8_lossy(request.body()))
}

/// The reaper's own looks have no filter, and no repair rests on them.
fn is_for_a_repair(request: &Request<Bytes>) -> bool {
    request
        .uri()
        .query()
        .is_some_and(|it| it.contains("filter="))
}

pub fn token_of(request: &Request<Bytes>) -> Option<&str> {
    request.headers().get("x-consul-token")?.to_str().ok()
}

impl World {
    pub fn begin_call(&mut self, order: &Order) -> usize {
        let (began, kind) = (
            self.now(),
            if order.is_register() {
                "registers"
            } else {
                "deregisters"
            },
        );
        let Order {
            path,
            body,
            token,
            forwarded_to,
            ..
        } = order;
        self.operation(kind, || {
            format!("{path} {body} with {token:?} via {forwarded_to:?}")
        });
        // A call that is repeated after its syncer has moved is about the former node.
        let family = order.family.map(|it| &self.families[it]);
        let family = family.filter(|it| order.named_node().is_none_or(|node| node == it.node));
        let found: Vec<Local> = family
            .into_iter()
            .flat_map(|it| self.members_of(it))
            .cloned()
            .chain(self.listed_copies(&order.id))
            .collect();
        let entry_of = |local: &Local| self.consul.entry(family?.node, &local.service.id);
        let listed_id = family.and_then(|it| self.consul.catalog.get(it.node)?.id.clone());
        let is_wiped = family
            .and_then(|it| self.consul.agent_named(it.node))
            .map(|it| it.node_id())
            != listed_id;
        let is_outdated = |local: &&Local| {
            entry_of(local).is_some_and(|it| is_wiped || it.service.port != local.service.port)
        };
        let outdated = found
            .iter()
            .filter(is_outdated)
            .map(|it| it.service.id.clone())
            .collect();
        self.ledger
            .ever_registered
            .extend(found.iter().map(|it| it.service.id.clone()));
        let (ended, status, summary, forwarded, was_delayed, consuls_reply, changed) =
            Default::default();
        self.ledger
            .ever_asked_for
            .extend((!order.is_register()).then(|| order.id.clone()));
        let order = order.clone();
        let call = Call {
            order,
            began,
            ended,
            status,
            summary,
            found,

            departures: self.consul.departures.len(),
            outdated,
            forwarded,
            was_delayed,
            consuls_reply,
            changed,
            served_after: 0,
            met_failed_reload: false,
            raced_failed_reload: false,
        };
        self.ledger.calls.push(call);
        self.ledger.calls.len() - 1
    }

    pub fn end_call(&mut self, number: usize, status: u16, body: Option<&Bytes>, summary: &str) {
        let now = self.now();

        let call = &mut self.ledger.calls[number];

        (call.ended, call.status, call.summary) = (Some(now), status, summary.to_owned());
        let call = &self.ledger.calls[number];
        let counted = ACTIONS
            .into_iter()
            .chain(["skipped=dry-run", "skipped=owner-protected"]);
        counted
            .filter(|it| call.says(it))
            .for_each(|it| self.tally.add(it));
        let (order, began, is_acknowledged) =
            (call.order.clone(), call.began, call.is_acknowledged());
        // Promise 1. Beside Consul's own reply, the shim may pass on its refusal of a repair, or say that a repair worked.
        let is_consuls = call
            .consuls_reply
            .as_ref()
            .map(|(status, body)| (*status, Some(body)))
            == Some((status, body));
        let is_of_a_repair =
            status == 403 || is_acknowledged || status == 409 && self.may_be_leased(call);
        let may_repair = !order.is_register() && !self.runs_with(Setting::DryRun);
        let is_explained =
            is_consuls || may_repair && is_of_a_repair || matches!(status, 0 | 429 | 502);
        let is_granted = !order.is_rightful
            && call.subject().is_some()
            && (call.says("queued") && !call.says("already-removed") || !call.changed.is_empty());
        if order.is_register() && status == 200 {
            self.ledger
                .registered_through_shim
                .extend(call.changed.iter().map(|serial| (*serial, began)));
            if order.forwarded_to.is_none() && order.path.contains("/agent/") {
                self.ledger.ties.entry(order.id.clone()).or_insert(now);
            }
            if self.has(Fault::Kills)
                && self.disk_fails_since.is_some()
                && self.may_cancel_a_removal(&order)
            {
                self.kill_in = Some(0);
            }
        }
        self.note(|| {
            format!(
                "  {} for {} of {:.3}: {status} {summary}",
                order.path,
                order.id,
                began.as_secs_f64()
            )
        });
        self.judge_freshness(number);
        self.judge_header(number);
        if !is_explained || is_granted {
            self.break_promise(
                order.id.get(..6).unwrap_or(&order.id),
                format!("{} got {status} {summary:?}, for no reason", order.path),
            );
        }
        if !order.is_register()
            && self.one_in(if matches!(status, 0 | 429 | 502) {
                2
            } else {
                6
            })
        {
            self.repeats.push(Repeat(order));
        }
    }

    /// The shim has died under its callers.
    pub fn abandon_calls(&mut self) {
        self.ledger
            .note_kill(self.consul.now, self.disk_fails_since);

        for number in 0..self.ledger.calls.len() {
            if self.ledger.calls[number].ended.is_none() {
                self.end_call(number, 0, None, "");
            }
        }
    }

    /// The shim is sending this.
    pub fn watch_call(&mut self, agent: usize, request: &Request<Bytes>) {
        if self.is_twin {
            return;
        }
        self.judge_by_settings(request);
        let (path, body) = (path_of(request), || {
            serde_json::from_slice::<Value>(request.body()).unwrap()
        });
        if let Some(call) = self.ledger.call_of(request) {
            call.forwarded += 1;
            if call.forwarded > 1 {
                self.break_promise("app-", format!("{} was sent twice", readable(request)));
            }
        } else if !self.consul.is_about_the_instances(request) {
            if request.method() == Method::PUT {
                self.break_promise(
                    "app-",
                    format!("{} is for another namespace", readable(request)),
                );
            }
        } else if let Some(id) = path.strip_prefix("/v1/agent/check/deregister/") {
            self.judge_check_removal(AGENTS[agent], id, request);
        } else if path == "/v1/agent/check/register"
            && let Some(notes) = body()["Notes"].as_str()
        {
            match notes.starts_with("partner-gone") {
                true => self.judge_link_ejection(body()["ServiceID"].as_str().unwrap(), request),
                false => self.judge_ejection(body()["ServiceID"].as_str().unwrap(), notes),
            }
        } else if path == "/v1/agent/service/register" {
            self.judge_restore(AGENTS[agent], body()["ID"].as_str().unwrap());
        } else if path == "/v1/catalog/register" {
            self.judge_restore(
                body()["Node"].as_str().unwrap(),
                body()["Service"]["ID"].as_str().unwrap(),
            );
        } else if path == "/v1/agent/check/register" {
            let local = self.consul.agents[agent]
                .services
                .get(body()["ServiceID"].as_str().unwrap())
                .cloned();
            self.tally.add("failing checks");
            self.judge_removal(AGENTS[agent], local, request);
        } else if path == "/v1/catalog/deregister"
            && let Some(id) = body()["CheckID"].as_str()
        {
            self.judge_check_removal(body()["Node"].as_str().unwrap(), id, request);
        } else if let Some(id) = path
            .strip_prefix("/v1/agent/service/deregister/")
            .filter(|id| !id.contains("//"))
        {
            let local = self.consul.agents[agent].services.get(id).cloned();
            self.judge_removal(AGENTS[agent], local, request);
        } else if let Some(node) = request
            .uri()
            .path()
            .strip_prefix("/v1/catalog/node-services/")
            .filter(|_| is_for_a_repair(request))
        {
            let target =
                percent_decode_str(request.uri().query().unwrap_or_default()).decode_utf8_lossy();
            let filter = Filter::parse(target.split('&').find_map(|it| it.strip_prefix("filter=")));
            let ids = self
                .families
                .iter()
                .filter(|it| it.node == node)
                .flat_map(Family::members);
            let read =
                ids.filter(|id| filter.matches(|field| (field == "ID").then_some(id.as_str())));
            let read = read.map(|id| ((node.to_owned(), id), self.consul.departures.len()));
            self.ledger.entries_read_after.extend(read);
        } else if request.uri().path() == "/v1/txn" {
            let operation = &body()[0]["Service"];
            self.judge_entry_removal(
                operation["Node"].as_str().unwrap(),
                operation["Service"]["ID"].as_str().unwrap(),
            );
        } else if request.uri().path() == "/v1/catalog/deregister" {
            let body = body();
            let (node, id) = (
                body["Node"].as_str().unwrap(),
                body["ServiceID"].as_str().unwrap(),
            );
            // An entry whose agent no longer has the instance is nobody's.
            let is_real = |entry: &&Local| {
                self.consul
                    .instances(node)
                    .any(|it| it.service.serial == entry.service.serial)
            };
            self.judge_removal(
                node,
                self.consul.entry(node, id).filter(is_real).cloned(),
                request,
            );
        }
    }

    /// Consul has answered this. `departures` is how many there had been before.
    pub fn watch_reply(
        &mut self,
        agent: usize,
        request: &Request<Bytes>,
        response: &Response<Bytes>,
        departures: usize,
    ) {
        let (status, now) = (response.status().as_u16(), self.consul.now);
        if self.history.is_some()
            && (request.method() == Method::PUT
                || ["app-", "copy-", "checked-"]
                    .iter()
                    .any(|it| readable(request).contains(it)))
        {
            let (body, token) = (
                String::from_utf8_lossy(response.body()),
                token_of(request).unwrap_or_default(),
            );
            let who = if request.extensions().get::<CallNumber>().is_some() {
                "for its caller"
            } else if is_from_a_command(request) {
                "by a command"
            } else {
                "by itself"
            };
            self.note(|| {
                format!(
                    "    {} {who}, {token:?}: {} {} -> {status} {body:.150}",
                    AGENTS[agent],
                    request.method(),
                    readable(request)
                )
            });
        }
        if is_from_a_command(request) || self.is_twin {
            return;
        }
        let path = path_of(request);
        if path == "/v1/internal/ui/nodes" {
            self.forget_unlisted_copies();
        }
        if path.starts_with("/v1/agent/service/deregister/")
            && request.extensions().get::<CallNumber>().is_none()
        {
            self.ledger.removed_by_shim.extend(
                self.consul
                    .departures
                    .get(departures)
                    .map(|it| (it.service.id.clone(), now)),
            );
        }
        if path == "/v1/agent/checks" && status == 200 && is_for_a_repair(request) {
            let agent = &self.consul.agents[agent];
            // A TTL comes back from a restart with its saved status.
            let is_believable = |it: &&Local| {
                let is_up = agent.is_answering(it.service.port);
                let has_reported = |check: &Check| {
                    check.kind == CheckKind::Tcp || now >= check.changed_at + check.period
                };
                it.check
                    .as_ref()
                    .is_some_and(|check| check.is_passing && (is_up || has_reported(check)))
            };
            let shown: BTreeMap<String, Value> = serde_json::from_slice(response.body()).unwrap();
            let healthy = shown
                .values()
                .filter_map(|it| agent.services.get(it["ServiceID"].as_str()?))
                .filter(is_believable);
            self.ledger
                .shown_healthy
                .extend(healthy.map(|it| (it.service.serial, now)));
        }
        let is_whole_list = request.uri().path() == "/v1/agent/services"
            && !is_for_a_repair(request)
            && self.consul.is_about_the_instances(request);
        if let Some(call) = self.ledger.call_of(request) {
            call.met_failed_reload = self.consul.agents[agent]
                .failed_at
                .is_some_and(|at| at + MOMENT < call.began);
            call.raced_failed_reload =
                !call.met_failed_reload && self.consul.agents[agent].failed_at.is_some();
            call.consuls_reply = Some((status, response.body().clone()));
            let of_family = call.order.family.map(|it| self.families[it].node);
            let node = call.order.named_node().or(of_family).unwrap_or(AGENTS[0]);
            let is_added = |it: &&Local| {
                let id = &it.service.id;
                *id == call.order.id
                    || id.strip_suffix("-sidecar-proxy") == Some(&call.order.id)
                        && call.order.body.contains("Sidecar")
            };
            let added = self
                .consul
                .instances(node)
                .filter(is_added)
                .filter(|_| call.order.is_register() && status == 200);
            let removed = self.consul.departures[departures..]
                .iter()
                .filter(|it| it.node == node)
                .map(|it| it.service.serial);
            call.served_after = self.consul.departures.len();
            call.changed = added.map(|it| it.service.serial).chain(removed).collect();
        } else if agent == 0
            && status == 200
            && is_whole_list
            && !self.network.is_flaky
            && self
                .consul
                .rights_of(token_of(request))
                .is_some_and(|it| it.reads_all)
        {
            self.ledger.has_whole_list_since.get_or_insert(now);
            // The shim sets a list aside for whatever a call is touching just then.
            let is_busy = |id: &str| {
                self.ledger.calls.iter().rev().take(50).any(|it| {
                    it.order.id[..5] == id[..5]
                        && it.order.id.get(..6) == id.get(..6)
                        && it.ended.is_none_or(|at| at + 6 * MOMENT > now)
                })
            };
            let shown = self.consul.agents[0].services.values().filter(|it| {
                it.is_loaded(now) && !self.ledger.listed.contains_key(&it.service.serial)
            });
            let shown: Vec<u64> = shown
                .filter(|it| !is_busy(&it.service.id) && !self.has(Fault::Balancer))
                .map(|it| it.service.serial)
                .collect();
            self.ledger
                .listed
                .extend(shown.into_iter().map(|serial| (serial, now)));
        }
    }

    pub fn members_of<'w>(&'w self, family: &'w Family) -> impl Iterator<Item = &'w Local> {
        self.consul
            .instances(family.node)
            .filter(|it| it.service.id.starts_with(&family.id))
    }
}
