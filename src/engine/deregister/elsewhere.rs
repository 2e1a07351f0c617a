//! Locates an ID on another node, and finds the way to that node's agent.

use super::located::Located;
use crate::consul::{Check, Listing, Node, NodeState, Verdict};
use crate::engine::repair::Repair;
use crate::engine::shared::wait::Attempt;
use crate::model::{Instance, Key, Kind, NodeKey, NodeName, Scope};
use crate::rules::deregister::elsewhere::{self, AtOwner, WhoHasIt};
use crate::rules::deregister::own_call::{Look, OwnCall};
use crate::rules::records::presence;
use crate::rules::removal::authority;
use crate::rules::removal::target::{Evidence, Left, Stays, Target};
use crate::rules::{Action, Agent, NodeRoute, Reason};
use crate::store::{Edit, Presence, Record};

/// How far a removal on another node may go.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reach {
    Catalog,
    /// If a live agent cannot be reached, nothing is queued: a later register there would go unseen, and cancel nothing.
    Agent,
    /// The caller gets that agent's error, and the removal is queued as for its own agent.
    AgentOrQueue,
}

impl Repair {
    pub(super) async fn locate_elsewhere(&self, call: &OwnCall) -> Attempt<Located> {
        let intent = &self.intent;
        let policy = self.policy();
        let status = self.status();
        if let Err(reason) = elsewhere::may_search(&policy, intent.is_forwarded()) {
            return Ok(self.leave(reason));
        }
        // A search is costly, and can only help a dead token that registered the ID somewhere.
        let is_registrant =
            |record: &Record| record.ledger.is_some() && record.registrant() == intent.caller.token;
        let has_claim = self.tables(|tables| {
            tables
                .records
                .on_any_node(&intent.key)
                .any(|(_, record)| is_registrant(record))
        });
        if call.verdict() == Some(Verdict::DeadToken)
            && !has_claim
            && self.recent_removals().is_empty()
        {
            return Ok(self.leave(
                authority::may_use_fallback_token(&status)
                    .err()
                    .unwrap_or(Reason::NotRegistrant),
            ));
        }
        if self.was_nowhere().await {
            return Ok(self.leave(Reason::NotFound));
        }

        let found = self.search(&intent.key.id).await?;
        if let Some(located) = self.repeat_elsewhere(&found).await? {
            return Ok(located);
        }
        // A reload may have unloaded the ID here before any list has shown it, or the reload.
        if !found.items.is_empty() && !self.is_loaded(Agent::Upstream).await {
            return Ok(self.leave(Reason::Reloading));
        }
        let takes_copies =
            policy.route_copies && authority::may_go_to_another_agent(intent.caller.token, &status);
        Ok(
            match elsewhere::who_has_it(
                &found,
                &intent.key.id,
                intent.route.name.as_ref(),
                takes_copies,
            ) {
                WhoHasIt::OwnNode(instance) => {
                    self.forget_entries();
                    self.target(&intent.route, instance).into()
                }
                WhoHasIt::OneOther(node, instance) => {
                    let reach = if policy.route_to_owner {
                        Reach::AgentOrQueue
                    } else {
                        Reach::Catalog
                    };
                    let route = self.route_to(node).await?;
                    if reach == Reach::Catalog
                        && self.is_a_healthy_replica(&route, instance).await?
                    {
                        return Ok(self.leave(Reason::Healthy));
                    }
                    let mut located = self.locate_on(&route, instance, reach).await?;
                    if let Located::ToRemove(target) = &mut located {
                        target.is_the_only_one = true;
                    }
                    located
                }
                WhoHasIt::Copies(instance) => Located::Copies(instance.clone()),
                WhoHasIt::Unclear(reason) => self.leave(reason),
            },
        )
    }

    /// At shutdown some clients send the IDs of all their service's instances.
    async fn is_a_healthy_replica(&self, route: &NodeRoute, entry: &Instance) -> Attempt<bool> {
        let key = &self.intent.key;
        let now = self.engine.now();
        let may_be_one = route.state == NodeState::Agentless
            && self
                .tables(|tables| elsewhere::has_had_service(tables, &key.scope, &entry.name, now));
        Ok(may_be_one
            && !self
                .checks_in_catalog(route.name.as_ref(), &key.id)
                .await?
                .iter()
                .any(Check::is_critical))
    }

    /// Leaving an ID alone needs no fresh search, unless the shim itself has seen it on some node.
    async fn was_nowhere(&self) -> bool {
        let key = &self.intent.key;
        let engine = &self.engine;
        let is_registered = self.tables(|tables| {
            tables
                .records
                .on_any_node(key)
                .any(|(_, record)| record.ledger.is_some())
        });
        if is_registered
            || !self.recent_removals().is_empty()
            || !self.status().sees_all
            || key.scope != Scope::default()
        {
            return false;
        }
        let catalog = self.reader(Agent::Upstream);
        self.ask_with_others(engine.catalog_ids.lately_lacked(
            &catalog,
            &key.id,
            engine.waiting_repairs() + 1,
        ))
        .await
    }

    /// In a storm of unknown IDs, the records and the list of the catalog's IDs stand in for the reads that look for a tie.
    pub(super) async fn was_nowhere_in_a_storm(&self, call: &OwnCall) -> bool {
        let status = self.status();
        let is_a_name = self.tables(|tables| {
            tables
                .records
                .indexed_under(&self.intent.key)
                .next()
                .is_some()
        });
        let is_unknown = matches!(call.look, Look::Absent)
            && (call.verdict() == Some(Verdict::Unknown) || status.accepts_unknown_ids);
        self.engine.catalog_ids.is_recent()
            && status.lists_are_whole
            && is_unknown
            && call.earlier.state.is_none()
            && !is_a_name
            && elsewhere::may_search(&self.policy(), self.intent.is_forwarded()).is_ok()
            && self.was_nowhere().await
    }

    /// The shim has lately removed this ID from a node that still lacks it.
    async fn repeat_elsewhere(&self, found: &Listing<Node>) -> Attempt<Option<Located>> {
        let key = &self.intent.key;
        let policy = self.policy();
        let has_it = |node: &NodeName| found.items.iter().any(|holder| holder.name == *node);
        let (back, lacking): (Vec<_>, Vec<_>) = self
            .recent_removals()
            .into_iter()
            .partition(|(node, _)| has_it(node));
        let back = back
            .iter()
            .filter(|(_, record)| record.presence() != Some(Presence::MaybeRemoved));
        self.apply(
            back.map(|(node, _)| Edit::State(None).of(&key.on(&NodeKey::Node(node.clone()))))
                .collect(),
        );
        let latest = lacking
            .into_iter()
            .max_by_key(|(_, record)| record.state.as_ref().map(|state| state.since));
        let Some((node, earlier)) = latest else {
            return Ok(None);
        };
        let route = self.route_to(&node).await?;
        if self.entries(&node, &key.id).await?.is_hidden {
            // The ID may be back on that node, or on any other.
            return Ok(Some(self.leave(Reason::PartialView)));
        }
        match elsewhere::repeat(&earlier, route.state, found, &key.id, policy.route_copies) {
            elsewhere::Repeat::IsANewCall => return Ok(None),
            elsewhere::Repeat::Unclear(reason) => return Ok(Some(self.leave(reason))),
            elsewhere::Repeat::Continues => {}
            elsewhere::Repeat::AskItsAgent => {
                let Some(agent) = route.agent.filter(|_| policy.route_to_owner) else {
                    return Ok(Some(self.leave(Reason::LiveNode)));
                };
                if let Some(instance) = self.on_agent(agent, key.kind, &key.id).await? {
                    return self
                        .locate_on(&route, &instance, Reach::AgentOrQueue)
                        .await
                        .map(Some);
                }
            }
        }
        Ok(Some(self.continue_removal(&route, &earlier)))
    }

    /// The other nodes from which the caller's ID has lately been removed, or may have been.
    fn recent_removals(&self) -> Vec<(NodeName, Record)> {
        let now = self.engine.now();
        let if_recent = |(key, record): (&Key, &Record)| match &key.node {
            NodeKey::Node(name) => {
                presence::recent_removal(record, now).map(|_| (name.clone(), record.clone()))
            }
            NodeKey::ThisAgent => None,
        };
        self.tables(|tables| {
            tables
                .records
                .on_any_node(&self.intent.key)
                .filter_map(if_recent)
                .collect()
        })
    }

    /// Answers a repeat, and takes up whatever the earlier call may have left undone.
    pub(super) fn continue_removal(&self, route: &NodeRoute, earlier: &Record) -> Located {
        self.did(Action::AlreadyRemoved);
        if route.name.is_none() {
            self.skip(Reason::OwnNodeUnknown);
        }
        let (Some(instance), Some(state)) = (&earlier.instance, &earlier.state) else {
            if self.policy().route_copies && route.agent.is_some() {
                // The shim never saw the instance, so it cannot tell its copies.
                self.skip(Reason::WasHere);
            }
            return Located::Settled(None);
        };
        let target = || Target {
            repeats: Some(state.since),
            ..self.target(route, instance)
        };
        match state.presence {
            Presence::Removed { links_done: true } => Located::Settled(Some(instance.clone())),
            Presence::Removed { .. } if route.state == NodeState::Agentless => {
                target().has_left(Left::Catalog, Evidence::Nothing).into()
            }
            Presence::Removed { .. } => target().had_left_its_agent().into(),
            // It gets its 200 only once the catalog has been seen to lack it too.
            presence => {
                let tell_on_return = self.policy().route_to_owner
                    && !route.is_own
                    && presence == Presence::MaybeRemoved;
                Target {
                    tell_on_return,
                    ..target()
                }
                .into()
            }
        }
    }

    /// `entry` is what the catalog has on that other node.
    pub(super) async fn locate_on(
        &self,
        route: &NodeRoute,
        entry: &Instance,
        reach: Reach,
    ) -> Attempt<Located> {
        let is_routed = reach != Reach::Catalog;
        let owner = route.agent.filter(|_| is_routed);
        if route.state == NodeState::Live && owner.is_none() {
            return Ok(self.leave(Reason::LiveNode));
        }
        // A dead node's own checks count, since it may only be paused or cut off.
        if self.policy().spare_healthy
            && self
                .may_be_alive(
                    &NodeRoute {
                        agent: None,
                        ..route.clone()
                    },
                    entry,
                )
                .await?
        {
            return Ok(self.leave(Reason::Healthy));
        }
        let Some(agent) = owner else {
            return Ok(Target {
                tell_on_return: is_routed,
                ..self.target(route, entry)
            }
            .into());
        };
        Ok(match self.ask_owner(route, agent, Some(entry)).await {
            AtOwner::Has(_) => {
                self.did(Action::Routed);
                self.target(route, entry).into()
            }
            AtOwner::Lacks => self.target(route, entry).into(),
            AtOwner::Changed => self.leave(Reason::Changed),
            AtOwner::WrongAgent => self.leave(Reason::WrongAgent),
            AtOwner::Failed(error) if error.is_transient() => {
                self.note_error(error.with_advice());
                if reach == Reach::AgentOrQueue {
                    self.queue_unsent(route, Some(entry), false).await;
                }
                Located::Stays(Stays::Failed(error))
            }
            AtOwner::Failed(error) => return Err(error.into()),
        })
    }

    /// `entry` is what the catalog has for the node.
    pub(super) async fn ask_owner(
        &self,
        route: &NodeRoute,
        agent: Agent,
        entry: Option<&Instance>,
    ) -> AtOwner {
        let found = self
            .on_agent(agent, Kind::Service, &self.intent.key.id)
            .await;
        let is_owner = match self.identity(agent).await {
            Ok(identity) => Some(route.name.as_ref() == Some(&identity.node)),
            Err(error) if error.is_withheld() => None,
            Err(error) => return AtOwner::Failed(error),
        };
        found.map_or_else(AtOwner::Failed, |found| {
            elsewhere::at_owner(is_owner, found, entry)
        })
    }
}
