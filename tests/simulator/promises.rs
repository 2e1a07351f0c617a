//! Everything acknowledged does go. A call whose outcome is unknown obliges nothing.

use std::time::Duration;

use super::clients::{Client, Family};
use super::consul::Local;
use super::ledger::Call;
use super::settings::Setting;
use super::world::{Fault, World};

const IDENTITY_READ_WITHIN: Duration = Duration::from_secs(12);

#[derive(Clone, Copy, PartialEq)]
pub enum Due {
    /// Five seconds after the last reload has ended.
    AfterReload,
    InTheEnd,
}

impl World {
    /// Sharing a read must not weaken promise 2: the catalog is read after the agent has let the instance go.
    pub fn judge_freshness(&mut self, number: usize) {
        let call = &self.ledger.calls[number];
        let Some(Family { id, node, .. }) = call.order.family.map(|it| &self.families[it]) else {
            return;
        };
        // These words say that the 200 rests on something else, or that more is to come.
        let is_qualified = ["partial", "queued", "already-removed", "skipped"]
            .iter()
            .any(|it| call.summary.contains(it));
        let is_verified = call.status == 200 && !is_qualified;
        let is_at_agent =
            call.order.path.contains("/agent/service/deregister/") && !call.changed.is_empty();
        let read_after = |id: &String| {
            self.ledger
                .entries_read_after
                .get(&((*node).to_owned(), id.clone()))
        };
        let is_fresh = read_after(id)
            .max(read_after(&call.order.id))
            .is_some_and(|it| *it >= call.served_after);
        if is_verified && is_at_agent && !is_fresh {
            self.break_promise(
                &id.clone(),
                format!(
                    "{} got 200 on a read from before its removal",
                    call.order.id
                ),
            );
        }
    }

    /// Promise 2.
    pub fn check_promises(&mut self, due: Due) {
        let broken = self
            .ledger
            .calls
            .iter()
            .filter(|it| it.order.is_rightful && !it.order.is_register())
            .find_map(|call| {
                let Some(family) = call.order.family.map(|it| &self.families[it]) else {
                    let what = self
                        .check_left(call)
                        .or(self.copy_left(call))
                        .filter(|_| due == Due::InTheEnd)?;
                    return Some((
                        call.order.id.trim_start_matches("service:").to_owned(),
                        format!(
                            "{what}: {:.3}, {:?}",
                            call.began.as_secs_f64(),
                            call.summary
                        ),
                    ));
                };
                let links = self
                    .links_left(family, call)
                    .filter(|_| due == Due::InTheEnd);
                let what = self.subject_left(family, call, due).or(links)?;
                Some((
                    family.id[..6].to_owned(),
                    format!(
                        "{what}: {} of {:.3}, {:?}",
                        call.order.path,
                        call.began.as_secs_f64(),
                        call.summary
                    ),
                ))
            });
        if let Some((about, what)) = broken.filter(|_| self.broken.is_none()) {
            self.break_promise(&about, what);
        }
        if due == Due::InTheEnd {
            self.ledger.calls.clear();
            self.ledger.reprieved.clear();
            self.ledger.removed_by_shim.clear();
        }
    }

    fn subject_left(&self, family: &Family, call: &Call, due: Due) -> Option<String> {
        let subject = call.subject()?;
        let was_registered = self
            .ledger
            .registered_through_shim
            .contains_key(&subject.service.serial);
        // A removal is queued for the agent that the caller addressed.
        let is_queued = call.says("queued")
            && was_registered
            && matches!(family.client, Client::App | Client::Mesos);
        // An instance that was registered again around the shim cannot be told from its predecessor while it is out of sight.
        let went_by_memory =
            call.says("already-removed") || call.says("queued") && !call.says("catalog");
        let met_reload =
            family.client == Client::App && self.has(Fault::Reloads) && call.changed.is_empty();
        let is_mistaken = (went_by_memory || met_reload)
            && family.client != Client::Syncer
            && !self.ledger.is_known(subject, call.began);
        // Its caller is about to exit, and will not ask again once the next reload has brought it back.
        let was_unloaded = call.met_failed_reload
            && was_registered
            && family.client == Client::App
            && subject.service.token == call.order.token
            && !matches!(call.status, 0 | 429 | 502)
            && self.setup.setting.is_none()
            && !self.has(Fault::Network)
            && !self.has(Fault::Balancer)
            && !self.has(Fault::Kills)
            && !self.has(Fault::Agents);
        let is_owed = call.is_acknowledged() && !is_mistaken
            || (is_queued || was_unloaded) && due == Due::InTheEnd;
        let is_left = self.is_on_node(family, subject)
            || self.is_in_catalog(family, subject)
                && !call.summary.contains("skipped")
                && !subject.service.id.contains("//") | (due == Due::InTheEnd);
        let got = if call.is_acknowledged() {
            "got 200"
        } else {
            "was queued"
        };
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
                && it
                    .consuls_reply
                    .as_ref()
                    .is_none_or(|(_, body)| !body.starts_with(b"No cluster"))
        };
        let is_lost =
            matches!(call.status, 0 | 502) && !call.changed.is_empty() && !call.was_delayed;
        let last = if is_lost {
            self.ledger.calls.iter().find(is_retry)?
        } else {
            Some(call).filter(|it| it.is_acknowledged())?
        };
        let is_own_tie =
            last.says("skipped=was-here") && matches!(family.client, Client::App | Client::Mesos);
        let is_clean = last.summary.matches("skipped").count() == usize::from(is_own_tie);
        let is_known = |it: &Local| self.ledger.is_known(it, call.began);
        let is_first = !call.says("already-removed") && call.subject().is_some_and(is_known);
        let is_renewed = self.ledger.calls.iter().any(|it| {
            it.order.family == call.order.family && it.order.is_register() && it.may_follow(call)
        });
        let departed = self.consul.departures[call.departures..]
            .iter()
            .filter(|it| it.node == family.node);
        let mut since = self
            .members_of(family)
            .map(|it| &it.service)
            .chain(departed.map(|it| &it.service));
        let has_newcomer = since.any(|it| {
            it.id.starts_with(&family.id)
                && call
                    .found
                    .iter()
                    .all(|found| found.service.serial != it.serial)
        });
        if self.runs_with(Setting::DryRun)
            || !is_clean
            || !is_first
            || is_renewed
            || has_newcomer
            || self.is_excused(family, call, call.subject()?)
        {
            return None;
        }
        // With ACLs on, a link that is removed later needs proof of its own.
        let is_later =
            call.says("queued") || call.says("partial") && self.has_lost_callers_token(call);
        let can_borrow =
            !self.runs_with(Setting::NoFallbackToken) || !self.has_lost_callers_token(call);
        let is_provable = |link: &Local| {
            let is_in_ledger = self
                .ledger
                .registered_through_shim
                .contains_key(&link.service.serial);
            let has_proof = is_in_ledger || !self.has_lost_callers_token(call);
            !is_later
                || !self.setup.has_acls
                || link.service.token == call.order.token && has_proof && can_borrow
        };
        let is_spared =
            |link: &Local| self.setup.spare_healthy && link.service.destination.is_none();
        let is_left = |link: &&Local| {
            self.is_on_node(family, link)
                && !self.is_ejected_as_a_link(family, link)
                && !self.is_excused(family, call, link)
        };
        let link = call
            .links()
            .into_iter()
            .filter(|it| is_known(it) && is_provable(it) && !is_spared(it))
            .find(is_left)?;
        Some(format!(
            "{} is a link of {}, and is not gone",
            link.service.id, call.order.id
        ))
    }

    fn is_ejected_as_a_link(&self, family: &Family, link: &Local) -> bool {
        self.members_of(family)
            .any(|it| it.service.id == link.service.id && it.waits_for_its_partner())
    }

    fn is_on_node(&self, family: &Family, local: &Local) -> bool {
        // One with a failing check takes no traffic, and the calm lasts until it has been reaped.
        self.members_of(family)
            .any(|it| it.service.serial == local.service.serial && it.failing_check.is_none())
    }

    /// What only the caller's own token may remove stays if that is deleted, or the shim is killed.
    pub fn has_lost_callers_token(&self, call: &Call) -> bool {
        self.ledger.killed_at.is_some_and(|at| at >= call.began)
            || self.consul.rights_of(call.order.token.as_deref()).is_none()
    }

    /// The agent had unloaded what the call is about, and the shim's question about the caller's right may have been lost.
    pub fn may_miss_a_right(&self, call: &Call) -> bool {
        call.met_failed_reload && (self.has(Fault::Network) || self.has(Fault::Agents))
    }

    fn has_listened_since(&self, node: &str, local: &Local, since: Duration) -> bool {
        let port = local.service.port;
        self.consul
            .agent_named(node)
            .is_some_and(|agent| agent.listening.contains(&port))
            || self
                .processes
                .died_at
                .get(&port)
                .is_some_and(|at| *at >= since)
    }

    fn is_in_catalog(&self, family: &Family, local: &Local) -> bool {
        let is_replaced = self
            .members_of(family)
            .any(|it| it.service.id == local.service.id);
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
            it.order.is_register() && names_it && it.may_follow(call)
        });
        let was_killed = self.ledger.killed_at.is_some_and(|at| at >= call.began);
        let health_counts =
            !call.is_acknowledged() || was_killed || family.client == Client::Script;
        // The agent would take a nested sidecar along, so its health counts too. Consul shows only its ID.
        let speaks_for_it = |it: &&Local| {
            it.service.id == local.service.id
                || it.service.id.strip_suffix("-sidecar-proxy") == Some(&local.service.id)
        };
        let was_shown_healthy = |it: &Local| {
            self.ledger
                .shown_healthy
                .get(&it.service.serial)
                .is_some_and(|at| *at >= call.began)
        };
        let was_healthy = call
            .found
            .iter()
            .chain(self.members_of(family))
            .filter(speaks_for_it)
            .any(was_shown_healthy)
            || self.has_listened_since(family.node, local, call.began);
        let tells_agent = self.setup.route_to_owner
            && call.order.named_node().is_none()
            && !call.says("skipped=store-failed")
            && !call.says("skipped=fallback-token-file");
        let may_be_a_replica =
            family.client == Client::Script && !tells_agent && !call.says("routed");
        // Until the shim has read a wiped agent's new node ID, it takes that agent for another machine.
        let is_just_wiped = self
            .ledger
            .wiped_at
            .get(family.node)
            .is_some_and(|at| call.began < *at + IDENTITY_READ_WITHIN);
        // What only the caller's own token may remove stays if that is deleted, or the shim is killed, before a reload ends.
        let is_registrant = local.service.token == call.order.token
            && self
                .ledger
                .registered_through_shim
                .contains_key(&local.service.serial);
        let is_proven = is_registrant
            || !self.setup.has_acls
            || call.order.id == local.service.id
                && call.says("catalog")
                && !call.says("already-removed");
        let has_lost_token = self.has_lost_callers_token(call);
        let was_unloaded =
            |it: &Local| it.service.serial == local.service.serial && it.unloaded.end > call.began;
        let met_reload = self.has(Fault::Reloads) && call.changed.is_empty()
            || self.may_miss_a_right(call)
            || self.members_of(family).any(was_unloaded);
        // The shim removed what the catalog showed, and finds another definition at the agent.
        let has_changed = call.outdated.contains(&local.service.id)
            && !self.ledger.is_known(local, call.began)
            && call.says("catalog");
        // Without proof of its own, it is queued only as a link, and stays if what it follows is registered again.
        let is_renewed = |it: &Call| {
            let is_later = it.may_follow(call);
            it.order.family == call.order.family && it.order.is_register() && is_later
        };
        let has_lost_leader =
            !is_proven && call.says("already-removed") && self.ledger.calls.iter().any(is_renewed);
        // The shim never saw what the agent let go, so only the caller's token shows a right to the entry.
        let has_unproven_entry = call.says("partial")
            && !self.ledger.is_known(local, call.began)
            && has_lost_token
            && !self.is_on_node(family, local);
        has_unproven_entry
            || self.ledger.has_raced_a_failed_reload(call)
            || self.ledger.is_forgotten(call)
                && (call.says("queued")
                    || call.says("partial")
                    || met_reload
                    || call.met_failed_reload && call.changed.is_empty()
                    || !call.is_acknowledged())
            || self.ledger.reprieved.contains(&local.service.id)
            || is_wanted_again
            || has_lost_leader
            || has_changed
            || !is_proven && has_lost_token && met_reload
            || is_just_wiped && !call.is_acknowledged()
            || health_counts && was_healthy
            || may_be_a_replica
    }
}
