//! Locates what a deregister under `/v1/agent/` is about, as far as the node that it addressed.

use std::collections::BTreeSet;

use super::located::Located;
use crate::consul::{Error, NodeState, Verdict};
use crate::engine::repair::Repair;
use crate::engine::shared::wait::Attempt;
use crate::model::{Id, Instance, Kind, NodeKey};
use crate::rules::deregister::own_call::{AgentSays, Look, OwnCall};
use crate::rules::deregister::ties::{self, Tie};
use crate::rules::records::presence;
use crate::rules::removal::authority;
use crate::rules::removal::target::{Evidence, Left, Target};
use crate::rules::{Agent, CatalogFallback, NodeRoute, Reason};
use crate::safeguard::Safeguard;
use crate::store::{Edit, Presence, Stage};

impl Repair {
    pub(super) async fn locate_at_agent(&self, call: &OwnCall, agent: Agent) -> Attempt<Located> {
        if let Some(Err(error)) = &call.outcome {
            return self.agent_is_away(call, error).await;
        }
        match call.agent_says(&self.status()) {
            AgentSays::No => return Ok(Located::NOTHING),
            AgentSays::Removed(instance) => {
                return Ok(self
                    .named(call, &instance)
                    .has_left(Left::Agent, Evidence::Accepted)
                    .into());
            }
            AgentSays::Kept(instance) => return Ok(self.named(call, &instance).into()),
            AgentSays::NothingOfIt => {
                if let Some(instance) = self.look_again(call, agent).await? {
                    return Ok(self.named(call, &instance).into());
                }
            }
            AgentSays::Unknown => {
                self.note_on_agent(agent, Kind::Service, &self.intent.key.id, None)
            }
        }

        // The agent seems to lack the ID. Every tie to this node is tried before any other
        // node is, because a replica elsewhere may have the same ID.
        if self.was_nowhere_in_a_storm(call).await {
            return Ok(self.leave(Reason::NotFound));
        }
        if let Some(located) = self.own_catalog_entry(call).await? {
            return Ok(located);
        }
        if let Some(located) = self.unloaded_by_a_reload(call, agent).await? {
            return Ok(located);
        }
        if let Some(located) = self.entry_on_former_node(call).await? {
            return Ok(located);
        }
        if let Some(located) = self.tie_in_record(call).await {
            return Ok(located);
        }
        if let Some(located) = self.name_not_id(call, agent).await? {
            return Ok(located);
        }
        Box::pin(self.locate_elsewhere(call)).await
    }

    /// A check has no links, and is never sought on another node.
    pub(super) async fn locate_check(&self, call: &OwnCall, agent: Agent) -> Attempt<Located> {
        let key = &self.intent.key;
        let route = &self.intent.route;
        match call.verdict() {
            Some(Verdict::Accepted | Verdict::Unknown) => {
                self.note_on_agent(agent, key.kind, &key.id, None)
            }
            Some(Verdict::DeadToken) => {
                if let Some(check) = self.on_agent(agent, key.kind, &key.id).await? {
                    return Ok(self.target(route, &check).into());
                }
            }
            _ => return Ok(Located::NOTHING),
        }
        if route.name.is_none() {
            return Ok(self.leave(Reason::OwnNodeUnknown));
        }
        let entry = self.named_entry().await?;
        if let Some(check) = self
            .check_unloaded_by_a_reload(call, agent, entry.as_ref())
            .await?
        {
            return Ok(self.target(route, &check).into());
        }
        Ok(match (entry, call.was_accepted()) {
            (Some(entry), true) => {
                // What the agent had then says nothing of now, and its entry goes only if it is still missing.
                self.forget_what_a_removal_changes(None);
                self.target(route, &entry)
                    .has_left(Left::Agent, Evidence::Accepted)
                    .into()
            }
            (Some(entry), false) => self.target(route, &entry).into(),
            (None, was_accepted) => {
                // An old agent says 200 of a check that a reload hides, which may be watched for.
                let may_be_hidden = self.status().accepts_unknown_ids
                    && self
                        .record(key)
                        .removal
                        .is_some_and(|removal| removal.stage == Stage::Unconfirmed);
                if was_accepted && !may_be_hidden && !self.is_registered_again(key) {
                    self.apply(vec![
                        Edit::Ledger(None).of(key),
                        Edit::Removal(None).of(key),
                    ]);
                }
                Located::NOTHING
            }
        })
    }

    pub(super) fn leave(&self, reason: Reason) -> Located {
        self.skip(reason);
        Located::NOTHING
    }

    /// The catalog's entry under the caller's ID, on the node that it addressed.
    pub(super) async fn named_entry(&self) -> Result<Option<Instance>, Error> {
        let key = &self.intent.key;
        match &self.intent.route.name {
            Some(node) => self.entry(node, key.kind, &key.id).await,
            None => Ok(None),
        }
    }

    fn named(&self, call: &OwnCall, instance: &Instance) -> Target {
        let nested_sidecar = match &call.look {
            Look::Found { nested_sidecar, .. } => nested_sidecar.clone(),
            _ => None,
        };
        Target {
            nested_sidecar,
            ..self.target(&self.intent.route, instance)
        }
    }

    /// The caller gets the error. With proof of its right, the removal is queued.
    async fn agent_is_away(&self, call: &OwnCall, error: &Error) -> Attempt<Located> {
        let route = &self.intent.route;
        if !error.is_unreachable() {
            return Ok(Located::NOTHING);
        }
        if let NodeKey::Node(name) = &route.key
            && let Ok(Some(member)) = self.member(name).await
            && !member.is_alive()
        {
            return Box::pin(self.locate_on_dead(&[route.clone().into_dead()])).await;
        }
        if matches!(call.look, Look::Absent) && call.last_seen().is_none() {
            return Ok(self.leave(Reason::NotFound));
        }
        self.queue_unsent(route, call.last_seen(), false).await;
        Ok(Located::NOTHING)
    }

    async fn look_again(&self, call: &OwnCall, agent: Agent) -> Attempt<Option<Instance>> {
        let found = self
            .on_agent(agent, Kind::Service, &self.intent.key.id)
            .await;
        if let (Err(_), Err(reason)) = (&found, authority::may_use_fallback_token(&self.status()))
            && call.verdict() == Some(Verdict::DeadToken)
        {
            self.skip(reason);
        }
        Ok(found?)
    }

    /// The agent could not tell the catalog, or is in the middle of a reload.
    async fn own_catalog_entry(&self, call: &OwnCall) -> Attempt<Option<Located>> {
        let key = &self.intent.key;
        let route = &self.intent.route;
        if self.policy().catalog_fallback == CatalogFallback::Off {
            return Ok(None);
        }
        let Some(entry) = self.named_entry().await? else {
            return Ok(None);
        };
        if route.key == NodeKey::ThisAgent && self.is_on_another_agent(&key.id).await? {
            return Ok(Some(self.leave(Reason::SeveralAgents)));
        }
        let last_listed = call
            .earlier
            .instance
            .as_ref()
            .filter(|known| call.earlier.is_present() && known.is_same_service(&entry));
        Ok(Some(
            Target {
                repeats: call.repeats,
                ..self.target(route, last_listed.unwrap_or(&entry))
            }
            .into(),
        ))
    }

    /// A reload that fails leaves its services unloaded, and out of the catalog, until the next good one brings them back.
    async fn unloaded_by_a_reload(&self, call: &OwnCall, agent: Agent) -> Attempt<Option<Located>> {
        Ok(match call.last_seen() {
            _ if call.repeats.is_some() => None,
            Some(instance) if self.has_been_unloaded(agent).await? => {
                Some(self.named(call, instance).into())
            }
            // The ID may be this agent's, so it is not sought on another node.
            None if agent == Agent::Upstream && self.status().agent_is_unloaded => {
                Some(self.leave(Reason::Reloading))
            }
            _ => None,
        })
    }

    /// The same for a check. `entry` is what the catalog still has.
    async fn check_unloaded_by_a_reload(
        &self,
        call: &OwnCall,
        agent: Agent,
        entry: Option<&Instance>,
    ) -> Attempt<Option<Instance>> {
        let key = &self.intent.key;
        let status = self.status();
        // An old agent says 200 of a check that it lacks, so that takes some other sign.
        let has_sign = entry.is_some() || status.agent_is_unloaded;
        if call.was_accepted() && !(status.accepts_unknown_ids && has_sign) {
            return Ok(None);
        }
        let of_a_service = self.tables(|tables| {
            let (_, service) = tables.records.indexed_under(key).next()?;
            Some(Instance::named(
                key.id.clone(),
                &service.instance.as_ref()?.name,
            ))
        });
        let Some(check) = entry.or(call.earlier.last_seen()).cloned().or(of_a_service) else {
            return Ok(None);
        };
        Ok(self.has_been_unloaded(agent).await?.then_some(check))
    }

    /// For the caller's ID, which the agent has lacked. If the agent is slow to say that it is loaded, a reload may
    /// have ended meanwhile and brought the ID back. Otherwise the second look costs nothing.
    async fn has_been_unloaded(&self, agent: Agent) -> Attempt<bool> {
        let key = &self.intent.key;
        Ok(!self.is_loaded(agent).await || self.agent_has(agent, key.kind, &key.id).await?)
    }

    /// The agent has come back under another name, and its old node still has the entry.
    async fn entry_on_former_node(&self, call: &OwnCall) -> Attempt<Option<Located>> {
        let then = call
            .earlier
            .state
            .as_ref()
            .and_then(|state| state.node.as_ref());
        let former = then.filter(|then| {
            self.intent
                .route
                .name
                .as_ref()
                .is_some_and(|now| now != *then)
        });
        let Some(former) =
            former.filter(|_| self.policy().catalog_fallback != CatalogFallback::Off)
        else {
            return Ok(None);
        };
        let route = NodeRoute {
            is_own: true,
            ..self.route_to(former).await?
        };
        if route.state == NodeState::Live {
            return Ok(None);
        }
        let entry = self
            .entry(former, Kind::Service, &self.intent.key.id)
            .await?;
        if let Some(entry) = entry.filter(|entry| call.earlier.is_of(entry)) {
            return Ok(Some(self.target(&route, &entry).into()));
        }
        let there = self.record(&self.intent.key.on(&route.key));
        let is_repeat = presence::recent_removal(&there, self.engine.now()).is_some();
        Ok(is_repeat.then(|| self.continue_removal(&route, &there)))
    }

    async fn tie_in_record(&self, call: &OwnCall) -> Option<Located> {
        let key = &self.intent.key;
        let route = &self.intent.route;
        let status = self.status();
        let unseen = match ties::tie(call, &status, status.would_know_of(key)) {
            Tie::Repeat if Safeguard::Repeat.is_on() => {
                return Some(self.continue_removal(route, &call.earlier));
            }
            Tie::Repeat | Tie::WasHere | Tie::WasHereUntilNow(_) if !Safeguard::WasHere.is_on() => {
                return None;
            }
            Tie::Repeat | Tie::WasHere => return Some(self.leave(Reason::WasHere)),
            Tie::WasHereUntilNow(instance) => {
                self.skip(Reason::WasHere);
                return Some(
                    self.target(route, &instance)
                        .has_left(Left::Agent, Evidence::Vanished)
                        .into(),
                );
            }
            Tie::RemovedUnseen(presence) => {
                self.skip(Reason::WasHere);
                Some(presence)
            }
            Tie::CannotTell { lists_never_had_it } => {
                if let Look::Failed(error) = &call.look {
                    self.note_failed_lookup(error);
                }
                (!lists_never_had_it).then_some(Presence::MaybeRemoved)
            }
            Tie::None => return None,
        };
        if let Some(presence) = unseen {
            self.note_presence(route, key, None, presence, self.engine.now());
            self.save().await;
        }
        Some(Located::NOTHING)
    }

    /// The caller gave the name of a service on this agent, where Consul wants an ID.
    async fn name_not_id(&self, call: &OwnCall, agent: Agent) -> Attempt<Option<Located>> {
        let key = &self.intent.key;
        let listing = self.services_called(agent, &key.id).await?;
        let listed = || listing.items.iter().map(|entry| &entry.instance);
        if let Some(instance) = listed().find(|instance| instance.id == key.id) {
            // It has just been registered, or a reload has just brought it back.
            self.note_on_agent(agent, Kind::Service, &key.id, Some(instance));
            return Ok(Some(self.named(call, instance).into()));
        }
        // The records have what a reload has unloaded.
        let ids: BTreeSet<Id> = self.tables(|tables| {
            let records = tables.records.indexed_under(key).map(|(_, record)| record);
            let remembered =
                records.filter(|record| record.presence().is_some_and(Presence::may_be_there));
            let id_if_named = |instance: &Instance| {
                (instance.name == key.id.as_str()).then(|| instance.id.clone())
            };
            let remembered = remembered.filter_map(|record| id_if_named(record.instance.as_ref()?));
            listed().filter_map(id_if_named).chain(remembered).collect()
        });
        if !ids.is_empty() && Safeguard::NameNotId.is_on() {
            self.account.lock().report.ids_with_that_name = ids;
            return Ok(Some(self.leave(Reason::NameNotId)));
        }
        Ok((listing.partial && !self.intent.is_forwarded())
            .then(|| self.leave(Reason::PartialView)))
    }
}
