//! The judge. It sees every call between the shim and Consul, and knows what is really there.
//!
//! Each removal that the shim sends must be justified when it is sent. Each that it has
//! acknowledged must come true. A call whose outcome is unknown justifies, and obliges nothing.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use bytes::Bytes;
use http::{Method, Request, Response};
use percent_encoding::percent_decode_str;
use serde_json::Value;

use super::clients::{AMBIGUOUS_NAME, Client, Family, Order, Repeat};
use super::consul::{Check, CheckKind, Local};
use super::network::CallNumber;
use super::world::{AGENTS, Fault, World};

const ACTIONS: [&str; 8] =
    ["linked", "catalog", "fallback-token", "routed", "retried", "already-removed", "queued", "partial"];
/// For the shim to act on what it has been told, or for a check's status to stop being news.
const MOMENT: Duration = Duration::from_millis(500);
const IDENTITY_READ_WITHIN: Duration = Duration::from_secs(12);

#[derive(Clone, Copy, PartialEq)]
pub enum Due {
    /// Five seconds after the last reload has ended.
    AfterReload,
    InTheEnd,
}

#[derive(Default)]
pub struct Ledger {
    /// This round's.
    calls: Vec<Call>,
    /// By serial, when the call began that registered an instance through the shim and got 200.
    registered_through_shim: BTreeMap<u64, Duration>,
    /// By serial, when the watcher was first shown an instance of its agent.
    listed: BTreeMap<u64, Duration>,
    /// By serial, when the shim was last shown a passing check that it had reason to believe.
    shown_healthy: BTreeMap<u64, Duration>,
    /// The IDs that the shim cannot have missed on its own node.
    ties: BTreeSet<String>,
    ever_registered: BTreeSet<String>,
    killed_at: Option<Duration>,
    /// The shim's own agent.
    pub wiped_at: Option<Duration>,
}

struct Call {
    order: Order,
    began: Duration,
    ended: Option<Duration>,
    /// Zero if there was no answer.
    status: u16,
    summary: String,
    /// The family as the call found it.
    found: Vec<Local>,
    /// How many instances had left by then.
    departures: usize,
    /// The IDs of that family whose catalog entry was of an earlier definition then.
    outdated: Vec<String>,
    forwarded: u32,
    was_delayed: bool,
    consuls_reply: Option<(u16, Bytes)>,
    /// The instances that the caller's own request added or removed.
    changed: Vec<u64>,
}

pub fn readable(request: &Request<Bytes>) -> String {
    let target = percent_decode_str(&request.uri().to_string()).decode_utf8_lossy().replace("\\x2d", "-");
    format!("{target} {}", String::from_utf8_lossy(request.body()))
}

fn token_of(request: &Request<Bytes>) -> Option<&str> {
    request.headers().get("x-consul-token")?.to_str().ok()
}

impl Ledger {
    pub fn has_had(&self, id: &str) -> bool {
        self.ever_registered.contains(id)
    }

    pub fn note_delay(&mut self, request: &Request<Bytes>) {
        self.call_of(request).into_iter().for_each(|call| call.was_delayed = true);
    }

    fn call_of(&mut self, request: &Request<Bytes>) -> Option<&mut Call> {
        self.calls.get_mut(request.extensions().get::<CallNumber>()?.0)
    }

    /// Whether the shim has had every chance to know of this instance.
    fn is_known(&self, local: &Local, now: Duration) -> bool {
        let serial = local.service.serial;
        self.registered_through_shim.contains_key(&serial)
            || self.listed.get(&serial).is_some_and(|at| *at + MOMENT <= now)
    }

    /// The deregisters of `id`, by callers with the right, that did not end before `local` was registered through the shim.
    fn asks<'l>(&'l self, id: &'l str, local: &Local) -> impl Iterator<Item = &'l Call> {
        let registered = self.registered_through_shim.get(&local.service.serial).copied();
        let is_later =
            move |call: &&Call| registered.zip(call.ended).is_none_or(|(registered, ended)| registered <= ended);
        self.calls
            .iter()
            .filter(move |it| it.order.id == id && it.order.is_rightful && !it.order.is_register())
            .filter(is_later)
    }

    fn is_asked_for(&self, local: &Local) -> bool {
        self.asks(&local.service.id, local).next().is_some()
    }
}

impl Call {
    fn says(&self, word: &str) -> bool {
        self.summary.split(", ").any(|it| it == word)
    }

    /// An old agent says 200 of an unknown ID too, which is no claim of the shim's.
    fn is_acknowledged(&self) -> bool {
        self.status == 200 && (!self.changed.is_empty() || ACTIONS[..7].iter().any(|it| self.says(it)))
    }

    fn subject(&self) -> Option<&Local> {
        self.found.iter().find(|it| it.service.id == self.order.id)
    }

    /// What fan-out must take along.
    fn links(&self) -> Vec<&Local> {
        let (proxies, destination): (Vec<_>, Vec<_>) =
            self.found.iter().partition(|it| it.service.destination.is_some());
        match self.subject() {
            Some(subject) if subject.service.destination.is_none() => proxies,
            Some(_) if proxies.len() == 1 => destination,
            _ => Vec::new(),
        }
    }
}

impl World {
    pub fn begin_call(&mut self, order: &Order) -> usize {
        let (began, kind) = (self.now(), if order.is_register() { "registers" } else { "deregisters" });
        let Order { path, body, token, forwarded_to, .. } = order;
        self.operation(kind, || format!("{path} {body} with {token:?} via {forwarded_to:?}"));
        let family = order.family.map(|it| &self.families[it]);
        let found: Vec<Local> = family.into_iter().flat_map(|it| self.members_of(it)).cloned().collect();
        let entry_of = |local: &Local| self.consul.entry(family?.node, &local.service.id);
        let is_outdated = |local: &&Local| entry_of(local).is_some_and(|it| it.service.port != local.service.port);
        let outdated = found.iter().filter(is_outdated).map(|it| it.service.id.clone()).collect();
        self.ledger.ever_registered.extend(found.iter().map(|it| it.service.id.clone()));
        let (ended, status, summary, forwarded, was_delayed, consuls_reply, changed) = Default::default();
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
        };
        self.ledger.calls.push(call);
        self.ledger.calls.len() - 1
    }

    pub fn end_call(&mut self, number: usize, status: u16, body: Option<&Bytes>, summary: &str) {
        let now = self.now();
        let call = &mut self.ledger.calls[number];
        (call.ended, call.status, call.summary) = (Some(now), status, summary.to_owned());
        ACTIONS.into_iter().filter(|it| call.says(it)).for_each(|it| self.tally.add(it));
        let (order, began, is_acknowledged) = (call.order.clone(), call.began, call.is_acknowledged());
        // Promise 1. Beside Consul's own reply, the shim may pass on its refusal of a repair, or say that a repair worked.
        let is_consuls =
            call.consuls_reply.as_ref().map(|(status, body)| (*status, Some(body))) == Some((status, body));
        let is_explained =
            is_consuls || !order.is_register() && (status == 403 || is_acknowledged) || matches!(status, 0 | 429 | 502);
        let is_granted = !order.is_rightful
            && call.subject().is_some()
            && (call.says("queued") && !call.says("already-removed") || !call.changed.is_empty());
        if order.is_register() && status == 200 {
            self.ledger.registered_through_shim.extend(call.changed.iter().map(|serial| (*serial, began)));
            self.ledger.ties.extend(order.forwarded_to.is_none().then(|| order.id.clone()));
        }
        self.note(|| format!("  {} for {} of {:.3}: {status} {summary}", order.path, order.id, began.as_secs_f64()));
        if !is_explained || is_granted {
            self.break_promise(
                order.id.get(..6).unwrap_or(&order.id),
                format!("{} got {status} {summary:?}, for no reason", order.path),
            );
        }
        if !order.is_register() && self.one_in(if matches!(status, 0 | 429 | 502) { 2 } else { 6 }) {
            self.repeats.push(Repeat(order));
        }
    }

    /// The shim has died under its callers.
    pub fn abandon_calls(&mut self) {
        let now = self.consul.now;
        self.ledger.killed_at = Some(now);
        self.ledger.listed.retain(|_, at| *at + MOMENT <= now);
        for number in 0..self.ledger.calls.len() {
            if self.ledger.calls[number].ended.is_none() {
                self.end_call(number, 0, None, "");
            }
        }
    }

    /// The shim is sending this.
    pub fn watch_call(&mut self, agent: usize, request: &Request<Bytes>) {
        if let Some(call) = self.ledger.call_of(request) {
            call.forwarded += 1;
            if call.forwarded > 1 {
                self.break_promise("app-", format!("{} was sent twice", readable(request)));
            }
        } else if let Some(id) = request.uri().path().strip_prefix("/v1/agent/service/deregister/") {
            let local = self.consul.agents[agent].services.get(id).cloned();
            self.judge_removal(AGENTS[agent], local, request);
        } else if request.uri().path() == "/v1/catalog/deregister" {
            let body: Value = serde_json::from_slice(request.body()).unwrap();
            let (node, id) = (body["Node"].as_str().unwrap(), body["ServiceID"].as_str().unwrap());
            // An entry whose agent no longer has the instance is nobody's.
            let is_real =
                |entry: &&Local| self.consul.instances(node).any(|it| it.service.serial == entry.service.serial);
            self.judge_removal(node, self.consul.entry(node, id).filter(is_real).cloned(), request);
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
        if self.history.is_some() && (request.method() == Method::PUT || readable(request).contains("app-")) {
            let (body, token) = (String::from_utf8_lossy(response.body()), token_of(request).unwrap_or_default());
            let who = if request.extensions().get::<CallNumber>().is_some() { "for its caller" } else { "by itself" };
            self.note(|| {
                format!(
                    "    {} {who}, {token:?}: {} {} -> {status} {body:.150}",
                    AGENTS[agent],
                    request.method(),
                    readable(request)
                )
            });
        }
        if let Some(id) =
            readable(request).strip_prefix("/v1/agent/checks?filter=ServiceID==").filter(|_| status == 200)
        {
            let agent = &self.consul.agents[agent];
            // A TTL comes back from a restart with its saved status.
            let is_believable = |it: &&Local| {
                let is_up = agent.listening.contains(&it.service.port);
                let has_reported =
                    |check: &Check| check.kind == CheckKind::Tcp || now >= check.changed_at + check.period;
                it.check.as_ref().is_some_and(|check| check.is_passing && (is_up || has_reported(check)))
            };
            let healthy = agent.services.get(id.trim().trim_matches('"')).filter(is_believable);
            self.ledger.shown_healthy.extend(healthy.map(|it| (it.service.serial, now)));
        }
        if let Some(call) = self.ledger.call_of(request) {
            call.consuls_reply = Some((status, response.body().clone()));
            let node = call.order.family.map_or("", |it| self.families[it].node);
            let is_added = |it: &&Local| {
                let id = &it.service.id;
                *id == call.order.id
                    || id.strip_suffix("-sidecar-proxy") == Some(&call.order.id) && call.order.body.contains("Sidecar")
            };
            let added =
                self.consul.instances(node).filter(is_added).filter(|_| call.order.is_register() && status == 200);
            let removed =
                self.consul.departures[departures..].iter().filter(|it| it.node == node).map(|it| it.service.serial);
            call.changed = added.map(|it| it.service.serial).chain(removed).collect();
        } else if agent == 0 && status == 200 && request.uri() == "/v1/agent/services" && !self.network.is_flaky {
            // The shim sets a list aside for whatever a call is touching just then.
            let is_busy = |id: &str| {
                self.ledger.calls.iter().rev().take(50).any(|it| {
                    it.order.id[..5] == id[..5]
                        && it.order.id.get(..6) == id.get(..6)
                        && it.ended.is_none_or(|at| at + 6 * MOMENT > now)
                })
            };
            let shown = self.consul.agents[0]
                .services
                .values()
                .filter(|it| it.is_loaded(now) && !self.ledger.listed.contains_key(&it.service.serial));
            let shown: Vec<u64> = shown
                .filter(|it| !is_busy(&it.service.id) && !self.has(Fault::Balancer))
                .map(|it| it.service.serial)
                .collect();
            self.ledger.listed.extend(shown.into_iter().map(|serial| (serial, now)));
        }
    }

    fn members_of<'w>(&'w self, family: &'w Family) -> impl Iterator<Item = &'w Local> {
        self.consul.instances(family.node).filter(|it| it.service.id.starts_with(&family.id))
    }

    /// Promises 3 and 4.
    fn judge_removal(&mut self, node: &str, local: Option<Local>, request: &Request<Bytes>) {
        let rights = self.consul.rights_of(token_of(request)).unwrap_or_default();
        let Some(local) = local.filter(|it| rights.writes(&it.service.name)) else { return };
        let id = &local.service.id;
        let verdict = match self.families.iter().find(|it| id.starts_with(&it.id)) {
            Some(family) if family.node == node => self.justify(family, &local),
            Some(family) if family.client == Client::App && !self.has_tie(id) => {
                Ok("removals of an ID that the shim could not tie to its node")
            }
            Some(_) => Err("is the same ID on another node"),
            None if id == AMBIGUOUS_NAME
                && !self
                    .consul
                    .instances(AGENTS[0])
                    .any(|it| self.ledger.is_known(it, self.consul.now) && it.service.name == *id) =>
            {
                Ok("removals of an ID that the shim could not tie to its node")
            }
            None => Err("was only named"),
        };
        match verdict {
            Ok(why) => self.tally.add(why),
            Err(why) => {
                self.break_promise(&id[..id.len().min(6)], format!("the shim removes {id} on {node}, which {why}"))
            }
        }
    }

    fn has_tie(&self, id: &str) -> bool {
        let former = self.consul.departures.iter().filter(|it| it.node == AGENTS[0]).map(|it| &it.service);
        let mut had = self.consul.instances(AGENTS[0]).map(|it| &it.service).chain(former).filter(|it| it.id == id);
        let was_listed =
            |serial: u64| self.ledger.listed.get(&serial).is_some_and(|at| *at + MOMENT <= self.consul.now);
        self.ledger.ties.contains(id) || had.any(|it| was_listed(it.serial))
    }

    fn justify(&self, family: &Family, local: &Local) -> Result<&'static str, &'static str> {
        let (ledger, now) = (&self.ledger, self.consul.now);
        if ledger.is_asked_for(local) {
            return Ok("removals that were asked for");
        }
        let is_proxy = local.service.destination.is_some();
        let is_other_side = |id: &str| (id == family.id) == is_proxy;
        let stays = |it: &&Local| is_other_side(&it.service.id) && ledger.is_known(it, now) && !ledger.is_asked_for(it);
        if self.members_of(family).any(|it| stays(&it)) {
            let is_unasked = family.members().iter().all(|id| ledger.asks(id, local).next().is_none());
            return Err(if is_unasked { "nobody with the right asked for" } else { "is still linked to something" });
        }
        if family.members().iter().filter(|id| is_other_side(id)).any(|id| ledger.asks(id, local).next().is_some()) {
            return Ok("links removed");
        }
        let has_lost = |id: &str| id.starts_with(&family.id) && is_other_side(id);
        let is_orphan = family.node == AGENTS[0]
            && self.consul.departures.iter().any(|it| it.node == family.node && has_lost(&it.service.id));
        match &local.check {
            _ if !is_orphan => Err("nobody with the right asked for"),
            Some(check) if check.is_passing && check.changed_at + MOMENT <= now && !self.network.is_flaky => {
                Err("is healthy")
            }
            _ => Ok("orphans removed"),
        }
    }

    /// Promise 2.
    pub fn check_promises(&mut self, due: Due) {
        let broken =
            self.ledger.calls.iter().filter(|it| it.order.is_rightful && !it.order.is_register()).find_map(|call| {
                let family = &self.families[call.order.family?];
                let links = self.links_left(family, call).filter(|_| due == Due::InTheEnd);
                let what = self.subject_left(family, call, due).or(links)?;
                Some((
                    family.id.clone(),
                    format!("{what}: {} of {:.3}, {:?}", call.order.path, call.began.as_secs_f64(), call.summary),
                ))
            });
        if let Some((about, what)) = broken.filter(|_| self.broken.is_none()) {
            self.break_promise(&about, what);
        }
        if due == Due::InTheEnd {
            self.ledger.calls.clear();
        }
    }

    fn subject_left(&self, family: &Family, call: &Call, due: Due) -> Option<String> {
        let subject = call.subject()?;
        let was_registered = self.ledger.registered_through_shim.contains_key(&subject.service.serial);
        // A removal is queued for the agent that the caller addressed.
        let is_queued = call.says("queued") && was_registered && matches!(family.client, Client::App | Client::Mesos);
        // An instance that was registered again around the shim cannot be told from its predecessor while it is out of sight.
        let went_by_memory = call.says("already-removed") || call.says("queued") && !call.says("catalog");
        let met_reload = family.client == Client::App && self.has(Fault::Reloads) && call.changed.is_empty();
        let is_mistaken = (went_by_memory || met_reload) && !self.ledger.is_known(subject, call.began);
        let is_owed = call.is_acknowledged() && !is_mistaken || is_queued && due == Due::InTheEnd;
        let is_left = self.is_on_node(family, subject)
            || self.is_in_catalog(family, subject) && !call.summary.contains("skipped");
        let got = if call.is_acknowledged() { "got 200" } else { "was queued" };
        (is_owed && is_left && !self.is_excused(family, call, subject))
            .then(|| format!("{} {got}, and is not gone", call.order.id))
    }

    fn links_left(&self, family: &Family, call: &Call) -> Option<String> {
        // A caller whose reply was lost asks again, and is owed the same as if it had not been.
        let is_retry = |it: &&Call| {
            let is_alive = self.consul.rights_of(it.order.token.as_deref()).is_some();
            it.order.id == call.order.id
                && it.order.is_rightful
                && is_alive
                && it.began > call.ended.unwrap_or_default()
                && !matches!(it.status, 0 | 429 | 502)
                && it.consuls_reply.as_ref().is_none_or(|(_, body)| !body.starts_with(b"No cluster"))
        };
        let is_lost = matches!(call.status, 0 | 502) && !call.changed.is_empty() && !call.was_delayed;
        let last = if is_lost {
            self.ledger.calls.iter().find(is_retry)?
        } else {
            Some(call).filter(|it| it.is_acknowledged())?
        };
        let is_own_tie = last.says("skipped=was-here") && matches!(family.client, Client::App | Client::Mesos);
        let is_clean = !last.says("partial") && last.summary.matches("skipped").count() == usize::from(is_own_tie);
        let is_known = |it: &Local| self.ledger.is_known(it, call.began);
        let is_first = !call.says("already-removed") && call.subject().is_some_and(is_known);
        let is_renewed = self.ledger.calls.iter().any(|it| {
            it.order.family == call.order.family
                && it.order.is_register()
                && (it.was_delayed || it.ended.is_none_or(|at| at >= call.began))
        });
        let departed = self.consul.departures[call.departures..].iter().filter(|it| it.node == family.node);
        let mut since = self.members_of(family).map(|it| &it.service).chain(departed.map(|it| &it.service));
        let has_newcomer = since.any(|it| {
            it.id.starts_with(&family.id) && call.found.iter().all(|found| found.service.serial != it.serial)
        });
        if !is_clean || !is_first || is_renewed || has_newcomer || self.is_excused(family, call, call.subject()?) {
            return None;
        }
        // With ACLs on, a link that is removed later needs proof of its own.
        let is_provable =
            |link: &Local| !call.says("queued") || !self.setup.has_acls || link.service.token == call.order.token;
        let is_spared = |link: &Local| self.setup.spare_healthy && link.service.destination.is_none();
        let is_left = |link: &&Local| self.is_on_node(family, link) && !self.is_excused(family, call, link);
        let link =
            call.links().into_iter().filter(|it| is_known(it) && is_provable(it) && !is_spared(it)).find(is_left)?;
        Some(format!("{} is a link of {}, and is not gone", link.service.id, call.order.id))
    }

    fn is_on_node(&self, family: &Family, local: &Local) -> bool {
        self.members_of(family).any(|it| it.service.serial == local.service.serial)
    }

    fn is_in_catalog(&self, family: &Family, local: &Local) -> bool {
        let is_replaced = self.members_of(family).any(|it| it.service.id == local.service.id);
        !is_replaced
            && self
                .consul
                .entry(family.node, &local.service.id)
                .is_some_and(|it| it.service.serial == local.service.serial)
    }

    /// The manual's reasons for which an instance stays, although its removal was acknowledged or queued.
    fn is_excused(&self, family: &Family, call: &Call, local: &Local) -> bool {
        let is_wanted_again = self.ledger.calls.iter().any(|it| {
            let names_it = it.order.id == local.service.id
                || local.service.id.strip_suffix("-sidecar-proxy") == Some(&it.order.id);
            it.order.is_register() && names_it && (it.was_delayed || it.ended.is_none_or(|at| at >= call.began))
        });
        let was_killed = self.ledger.killed_at.is_some_and(|at| at >= call.began);
        let health_counts = !call.is_acknowledged() || was_killed || family.client == Client::Script;
        // The agent would take a nested sidecar along, so its health counts too.
        let speaks_for_it =
            |it: &&Local| it.service.id == local.service.id || it.service.is_nested && local.service.id == family.id;
        let was_shown_healthy =
            |it: &Local| self.ledger.shown_healthy.get(&it.service.serial).is_some_and(|at| *at >= call.began);
        let was_healthy = call.found.iter().chain(self.members_of(family)).filter(speaks_for_it).any(was_shown_healthy);
        let may_be_a_replica = family.client == Client::Script && !self.setup.route_to_owner;
        // Until the shim has read a wiped agent's new node ID, it takes that agent for another machine.
        let is_just_wiped = self.ledger.wiped_at.is_some_and(|at| call.began < at + IDENTITY_READ_WITHIN)
            && family.client == Client::App;
        // What only the caller's own token may remove stays if that is deleted, or the shim is killed, before a reload ends.
        let is_registrant = local.service.token == call.order.token
            && self.ledger.registered_through_shim.contains_key(&local.service.serial);
        let is_proven = is_registrant
            || !self.setup.has_acls
            || call.order.id == local.service.id && call.says("catalog") && !call.says("already-removed");
        let has_lost_token = was_killed || self.consul.rights_of(call.order.token.as_deref()).is_none();
        let met_reload = self.has(Fault::Reloads) && call.changed.is_empty() || local.unloaded.end > call.began;
        // The shim removed what the catalog showed, and finds another definition at the agent.
        let has_changed = call.outdated.contains(&local.service.id)
            && !self.ledger.is_known(local, call.began)
            && call.says("catalog");
        // Without proof of its own, it is queued only as a link, and stays if what it follows is registered again.
        let is_renewed = |it: &Call| {
            it.order.family == call.order.family && it.order.is_register() && it.ended.is_none_or(|at| at >= call.began)
        };
        let has_lost_leader = !is_proven && call.says("already-removed") && self.ledger.calls.iter().any(is_renewed);
        is_wanted_again
            || has_lost_leader
            || has_changed
            || !is_proven && has_lost_token && met_reload
            || is_just_wiped && !call.is_acknowledged()
            || health_counts && was_healthy
            || may_be_a_replica
    }
}
