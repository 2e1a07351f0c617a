//! Removals that no caller is waiting for. Each attempt reads Consul afresh,
//! needs a leader, and never removes a healthy instance.

use std::collections::BTreeMap;
use std::time::Duration;

use super::Repairer;
use super::health::{self, Health};
use super::job::{Actor, Job, Site};
use super::links::{fan_out, is_link};
use super::remove::{Removal, Removed};
use super::report::Reason;
use crate::consul::{Check, Client, Error};
use crate::model::{Id, Instance, Key, Kind};
use crate::store::{Link, Pending, Proof, Work};

#[derive(Debug, PartialEq, Eq)]
pub enum Progress {
    Done,
    /// Its checks have yet to show their true state.
    Watching,
    Stuck(String),
}

impl Repairer {
    /// Delivers a recorded removal. The site's agent has been answering for `watched`.
    pub async fn deliver(&self, key: &Key, site: &Site, watched: Duration) -> Result<Progress, Error> {
        let Some(pending) = self.store.pending.get(key) else { return Ok(Progress::Done) };
        let actor = Actor {
            // If ACLs have come on since, that proof gives no right to the fallback token.
            token: self.cluster.fallback_token().filter(|_| pending.proof != Proof::AclsOff),
            fingerprint: pending.token,
            owner: None,
        };
        let job = Job::in_background(self, "replay", actor, key.clone());
        let progress = job.deliver(site, &pending, watched).await?;
        if progress == Progress::Done {
            if self.store.pending.get(key).is_some_and(|it| it.recorded_at == pending.recorded_at) {
                self.store.pending.remove(key);
            }
            job.log();
        }
        Ok(progress)
    }

    pub fn expire(&self, key: &Key) {
        self.store.pending.remove(key);
        let job = Job::in_background(self, "replay", Actor::default(), key.clone());
        job.skip(Reason::Expired);
        job.log();
    }

    /// Applies the fan-out rule to what is left of a link on the upstream. The
    /// agent has been answering for `watched`, and with `restarted` was away before.
    pub async fn finish_link(
        &self,
        link: &Link,
        missing: &Instance,
        restarted: bool,
        watched: Duration,
    ) -> Result<Progress, Error> {
        let remaining = if *missing == link.proxy { &link.destination } else { &link.proxy };
        let actor = Actor { token: self.cluster.fallback_token(), ..Actor::default() };
        let job = Job::in_background(self, "orphan", actor, self.local_key(&remaining.id));
        let link_key = self.local_key(&link.proxy.id);
        let is_open = || self.store.links.get(&link_key).as_ref() == Some(link);
        let judge = |checks: &[Check], turns: &BTreeMap<String, Duration>| match restarted {
            true => health::after_restart(checks, turns, watched),
            false => health::steady(checks, watched),
        };
        let progress = job.finish_link(&self.local_site(), missing, remaining, is_open, judge).await?;
        if progress == Progress::Done && is_open() {
            self.store.links.remove(&link_key);
            job.log();
        }
        Ok(progress)
    }
}

impl Job<'_> {
    async fn deliver(&self, site: &Site, pending: &Pending, watched: Duration) -> Result<Progress, Error> {
        let Some(agent) = &site.agent else {
            return self.clear_row_of(site, &self.subject.id, pending.instance.as_ref()).await;
        };
        let identity = self.reader(agent).identity().await?;
        if identity.node != site.node {
            return Ok(Progress::Stuck(format!("the agent at that address is {:?}", identity.node.as_str())));
        }
        if let Some(progress) = self.wait_for_leader(agent, pending).await? {
            return Ok(progress);
        }
        let (found, family) = self.look_at(agent, &self.subject.id).await?;
        let is_new_machine = !pending.node_id.is_empty() && identity.node_id != pending.node_id;
        if let Some(found) = &found {
            let is_another = pending.instance.as_ref().is_some_and(|it| !it.describes(found));
            let is_needed = pending.work == Work::Instance && family.items.iter().any(|it| self.still_needs(it, found));
            if is_new_machine || is_another || is_needed || pending.work == Work::Row {
                return Ok(self.done(Reason::Changed));
            }
            let judge =
                |checks: &[Check], turns: &BTreeMap<String, Duration>| health::after_restart(checks, turns, watched);
            if let Some(progress) = self.reason_to_wait(site, agent, found, judge).await? {
                return Ok(progress);
            }
        }
        let instance = found.as_ref().or(pending.instance.as_ref());
        if let Some(instance) = instance.filter(|_| pending.work == Work::InstanceAndLinks && !is_new_machine) {
            self.queue_links(site, agent, instance, pending).await?;
        }
        let table = &self.repairer.store.pending;
        let is_wanted = || table.get(&self.subject).as_ref() == Some(pending);
        match &found {
            Some(found) => match self.remove_if(Removal::at_agent(site, Kind::Service, found), is_wanted).await? {
                Removed::Yes | Removed::Absent => {}
                Removed::Refused(refusal) => return Ok(Progress::Stuck(Error::from(*refusal).to_string())),
                Removed::Protected(_) | Removed::Left => return Ok(Progress::Done),
            },
            None if pending.instance.is_some() => self.repairer.note_removed(&self.subject, true),
            // It may never have been here, and then the caller's retry has to find it elsewhere.
            None => {}
        }
        if is_wanted() {
            // From here on, an instance with this ID is a new one.
            let _replaces = table.insert(self.subject.clone(), Pending { work: Work::Row, ..pending.clone() });
        }
        self.clear_row_of(site, &self.subject.id, instance).await
    }

    /// `None` unless the record is a link's, and what it follows has not gone.
    async fn wait_for_leader(&self, agent: &Client, pending: &Pending) -> Result<Option<Progress>, Error> {
        let Some(leader) = pending.follows.as_ref().filter(|_| pending.work != Work::Row) else { return Ok(None) };
        if self.repairer.store.pending.get(&self.subject.neighbour(leader)).is_some_and(|it| it.work != Work::Row) {
            return Ok(Some(Progress::Watching));
        }
        Ok(self.reader(agent).has_service(leader).await?.then(|| self.done(Reason::Changed)))
    }

    /// Whether `proxy` is staying, and so needs its destination.
    fn still_needs(&self, proxy: &Instance, destination: &Instance) -> bool {
        is_link(proxy, destination) && self.repairer.store.pending.get(&self.subject.neighbour(&proxy.id)).is_none()
    }

    /// Each link gets a record of its own, and so its own wait for its checks.
    async fn queue_links(
        &self,
        site: &Site,
        agent: &Client,
        instance: &Instance,
        pending: &Pending,
    ) -> Result<(), Error> {
        let store = &self.repairer.store;
        let family = self.reader(agent).agent_services(Some(instance.family_id())).await?;
        self.end_unproven_links(site, instance, &family.items).await;
        let partial = family.partial || !self.repairer.cluster.sees_all();
        // Of two proxies that are both going, either is the last.
        let is_going =
            |it: &Instance| it.destination.is_some() && store.pending.get(&self.subject.neighbour(&it.id)).is_some();
        let staying: Vec<Instance> = family.items.into_iter().filter(|it| !is_going(it)).collect();
        for link in fan_out(instance, &staying, partial, self.repairer.policy.fan_out).take {
            let key = self.subject.neighbour(&link.id);
            let is_newer = store.ledger.get(&key).is_some_and(|it| it.registered_at > pending.recorded_at);
            let proof = self.proof_for(Removal::at_agent(site, Kind::Service, &link).following(instance));
            match proof.filter(|_| !is_newer) {
                _ if store.pending.get(&key).is_some() => {}
                Some(proof) => self.queue_link(site, &link, instance, proof).await,
                None => self.skip(if is_newer { Reason::Changed } else { Reason::NoProof }),
            }
        }
        Ok(())
    }

    async fn finish_link(
        &self,
        site: &Site,
        missing: &Instance,
        remaining: &Instance,
        is_open: impl Fn() -> bool,
        judge: impl Fn(&[Check], &BTreeMap<String, Duration>) -> Health,
    ) -> Result<Progress, Error> {
        let agent = &self.repairer.cluster.agent;
        if !site.node.is_known() || !self.repairer.cluster.sees_all() {
            return Ok(Progress::Stuck("the fallback token cannot see everything".to_owned()));
        }
        if self.reader(agent).has_service(&missing.id).await? {
            return Ok(Progress::Watching);
        }
        let (found, family) = self.look_at(agent, &remaining.id).await?;
        let followers = fan_out(missing, &family.items, family.partial, self.repairer.policy.fan_out);
        let Some(found) = found.filter(|it| remaining.describes(it) && followers.take.contains(it)) else {
            return Ok(if followers.held_back { self.done(Reason::PartialView) } else { Progress::Done });
        };
        if let Some(progress) = self.reason_to_wait(site, agent, &found, judge).await? {
            return Ok(progress);
        }
        match self.remove_if(Removal::at_agent(site, Kind::Service, &found).following(missing), is_open).await? {
            Removed::Yes | Removed::Absent => {}
            Removed::Refused(refusal) => return Ok(Progress::Stuck(Error::from(*refusal).to_string())),
            Removed::Protected(_) | Removed::Left => return Ok(Progress::Done),
        }
        for gone in [&found, missing] {
            if !matches!(self.clear_row_of(site, &gone.id, Some(gone)).await, Ok(Progress::Done)) {
                self.queue_accepted(site, gone, Work::Row).await;
            }
        }
        Ok(Progress::Done)
    }

    /// `None` if the instance may go now.
    async fn reason_to_wait(
        &self,
        site: &Site,
        agent: &Client,
        instance: &Instance,
        judge: impl Fn(&[Check], &BTreeMap<String, Duration>) -> Health,
    ) -> Result<Option<Progress>, Error> {
        // Only a leader can answer this, and without one nothing is removed.
        self.catalog_row(&site.node, Kind::Service, &instance.id).await?;
        let mut health = Health::Removable;
        // The agent would take a nested sidecar along, so its health counts too.
        for id in [instance.id.clone(), instance.id.nested_sidecar()] {
            let checks = self.reader(agent).service_checks(&id).await?;
            health = health.max(judge(&checks, &self.turns_of(&id, &checks)));
        }
        Ok(match health {
            Health::Removable => None,
            Health::Undecided => Some(Progress::Watching),
            Health::Healthy => Some(self.done(Reason::Healthy)),
        })
    }

    /// Consul does not say what a check's TTL is, so the ledger has to.
    fn turns_of(&self, service: &Id, checks: &[Check]) -> BTreeMap<String, Duration> {
        let service = self.subject.neighbour(service);
        let check_key = |check: &Check| Some(Key { kind: Kind::Check, id: Id::new(&check.id)?, ..service.clone() });
        let keys = [service.clone()].into_iter().chain(checks.iter().filter_map(check_key));
        keys.filter_map(|key| self.repairer.store.ledger.get(&key)).flat_map(|entry| entry.turns).collect()
    }

    /// Checks, while nothing else can touch the instance, that it is still to go.
    async fn remove_if(&self, removal: Removal<'_>, is_wanted: impl Fn() -> bool) -> Result<Removed, Error> {
        let removed = match self.keep(&self.keys_of(removal)).await && is_wanted() {
            true => self.remove(removal).await,
            false => Ok(self.leave(Reason::Changed)),
        };
        self.let_others_go();
        removed
    }

    async fn clear_row_of(&self, site: &Site, id: &Id, instance: Option<&Instance>) -> Result<Progress, Error> {
        let row = self.catalog_row(&site.node, Kind::Service, id).await?;
        match row.filter(|row| instance.is_none_or(|it| it.name == row.name)) {
            None if !self.repairer.cluster.sees_all() => {
                return Ok(Progress::Stuck("the fallback token cannot see the whole catalog".to_owned()));
            }
            Some(row) if self.agent_lacks(site, id).await? => {
                let cleared = self.clear_row(site, Kind::Service, &row).await?;
                if let Some(refusal) = self.report.lock().error.clone().filter(|_| !cleared) {
                    return Ok(Progress::Stuck(format!("Consul answered {refusal}")));
                }
            }
            _ => {}
        }
        if let Some(instance) = instance {
            self.forget(site, Kind::Service, instance);
        }
        Ok(Progress::Done)
    }

    fn done(&self, reason: Reason) -> Progress {
        self.skip(reason);
        Progress::Done
    }
}
