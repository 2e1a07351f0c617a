//! Delivers a queued removal, going by its record alone.

use std::time::Duration;

use crate::consul::{Error, NodeState};
use crate::engine::remove::Sources;
use crate::engine::repair::Repair;
use crate::engine::shared::wait::{Attempt, Wait};
use crate::model::{Id, Instance, Kind, NodeKey};
use crate::rules::life::absence::SETTLES_IN;
use crate::rules::records::presence;
use crate::rules::removal::links::is_link;
use crate::rules::removal::queued::{self, Witnessed};
use crate::rules::removal::target::{Evidence, Left, Target};
use crate::rules::{Agent, NodeRoute, RETENTION, Reason};
use crate::safeguard::Safeguard;
use crate::store::{Edit, Proof, QueuedRemoval, Stage};

impl Repair {
    pub(super) async fn deliver(&self, removal: &QueuedRemoval, saw_return: bool) -> Attempt {
        let key = &self.intent.key;
        let route = &self.intent.route;
        let has_lost_token =
            removal.proof == Proof::CallersToken && !self.engine.has_callers_token(removal);
        if has_lost_token || self.age() > RETENTION {
            self.skip(Reason::Expired);
            return Ok(());
        }
        // Until the shim knows what its token may see, it cannot tell whether a proxy is the last.
        if self.status().is_token_unexamined && removal.proof != Proof::CallersToken {
            return Err(Wait::Watching);
        }
        if removal.stage == Stage::LeftCatalog {
            return self.resume_in_catalog().await;
        }
        let Some(agent) = route.agent else {
            return self.resume_on_dead_node(removal).await;
        };

        let found = self.on_agent(agent, key.kind, &key.id).await;
        self.confirm_agent(agent, removal).await?;
        let Some(instance) = found? else {
            return self.is_absent(agent, removal).await;
        };
        if removal.stage == Stage::FailingCheck {
            return self.wait_for_agents_reaper(agent, removal, &instance).await;
        }
        if let Some(reason) = self
            .reason_to_spare(agent, removal, &instance, saw_return)
            .await?
        {
            self.skip(reason);
            return Ok(());
        }
        if let Some(node) = &route.name {
            // Only a leader can answer this, and without one nothing is removed.
            self.entry(node, key.kind, &key.id).await?;
        }
        self.end_unproven_links(key, &instance);
        self.remove(&self.target(route, &instance)).await.map(drop)
    }

    /// A removal that rests on its caller's token alone can never be delivered once that is dead.
    pub(super) async fn has_only_a_dead_token(&self) -> Attempt<bool> {
        Ok(self.rests_on_callers_token() && self.token.is_some() && self.is_token_dead().await?)
    }

    pub(super) fn rests_on_callers_token(&self) -> bool {
        self.intent
            .queued()
            .is_some_and(|removal| removal.proof == Proof::CallersToken)
    }

    /// Drops the record that the attempt began with, unless it has been queued anew meanwhile.
    pub(super) fn close_queued(&self, removal: &QueuedRemoval, has_left: bool) {
        if !self.is_as_queued() {
            return;
        }
        let key = &self.intent.key;
        let record = self.record(key);
        let mut account = self.account.lock();
        let skipped = &account.report.skipped;
        let is_seen_again =
            !has_left && (skipped.contains(&Reason::Changed) || skipped.contains(&Reason::Healthy));
        // A watch for a reload that finds another instance under the ID has nothing left to remove.
        let is_taken_for_new =
            skipped.contains(&Reason::Healthy) && !removal.met_reload && !removal.node_was_chosen;
        let is_replaced = removal.stage == Stage::Unconfirmed
            && (skipped.contains(&Reason::Changed) || is_taken_for_new);
        let leaves_a_link = removal.acknowledged && skipped.contains(&Reason::NoProof);
        account.report.was_dropped =
            leaves_a_link || removal.is_owed() && !has_left && !skipped.is_empty() && !is_replaced;
        drop(account);
        let mut changes = vec![Edit::Removal(None).of(key)];
        changes.extend(is_seen_again.then(|| presence::seen_again(key, record.state.as_ref())));
        self.apply(changes);
    }

    /// The links of an entry that no agent will restore.
    async fn resume_in_catalog(&self) -> Attempt {
        let (NodeKey::Node(node), Some(instance)) = (&self.intent.key.node, self.meant()) else {
            return Ok(());
        };
        let route = NodeRoute {
            is_own: self.intent.route.is_own,
            ..self.route_to(node).await?
        };
        if route.state == NodeState::Live
            || self
                .entry(node, Kind::Service, &instance.id)
                .await?
                .is_some()
        {
            self.skip(Reason::Changed);
        } else {
            let removed = self
                .repeated(&route, &instance)
                .has_left(Left::Catalog, Evidence::Nothing);
            self.note_removed(&removed).await;
        }
        Ok(())
    }

    /// Only a catalog entry can be cleared without the agent.
    async fn resume_on_dead_node(&self, removal: &QueuedRemoval) -> Attempt {
        let Some(instance) = self.meant().filter(|_| removal.stage == Stage::LeftAgent) else {
            return Err(Wait::ForAgent);
        };
        let removed = self
            .repeated(&self.intent.route, &instance)
            .had_left_its_agent();
        if removal.takes_links {
            return self.clear_entry(&removed).await.and(Err(Wait::ForAgent));
        }
        self.note_removed(&removed).await;
        Ok(())
    }

    async fn confirm_agent(&self, agent: Agent, removal: &QueuedRemoval) -> Attempt {
        if self.status().several_agents && self.intent.key.node == NodeKey::ThisAgent {
            return Err(Wait::stuck("the upstream is several agents"));
        }
        match self.identity(agent).await {
            Ok(identity) if self.intent.route.name.as_ref() == Some(&identity.node) => Ok(()),
            Ok(identity) => Err(Wait::Stuck(format!(
                "the agent at that address is {:?}",
                identity.node.as_str()
            ))),
            // The caller addressed this very agent moments ago.
            Err(error) if error.is_denial() && removal.proof == Proof::CallersToken => Ok(()),
            // The upstream's address is the operator's word for which agent this is.
            Err(Error::Blocked(_)) if agent == Agent::Upstream => Ok(()),
            Err(error) => Err(error.into()),
        }
    }

    /// The agent has answered 404. Its links and its catalog entry may remain.
    async fn is_absent(&self, agent: Agent, removal: &QueuedRemoval) -> Attempt {
        let key = &self.intent.key;
        let route = &self.intent.route;
        if removal.stage != Stage::LeftAgent && Safeguard::WaitOutA404.is_on() {
            // What the watcher was missing well before the call is no reload's doing, and a later instance would be a new one.
            let is_leftover = removal.stage == Stage::Unconfirmed
                && self.status().would_know_of(key)
                && self.record(key).ledger.is_none_or(|entry| !entry.at_agent);
            let age = if is_leftover {
                Duration::MAX
            } else {
                self.age()
            };
            self.wait_until_settled(agent, key, age, SETTLES_IN).await?;
        }
        let instance = match (self.meant(), &route.name) {
            (None, Some(node)) => self.entry(node, key.kind, &key.id).await?,
            (meant, _) => meant,
        };
        // It may never have been here, and then the caller's retry has to find it elsewhere.
        let Some(instance) = instance else {
            return Ok(());
        };
        let removed = self.repeated(route, &instance).had_left_its_agent();
        self.note_removed(&removed).await;
        if self.is_new_machine(agent, removal).await {
            self.unfinished
                .lock()
                .values_mut()
                .for_each(|unfinished| unfinished.takes_links = false);
        } else if removal.takes_links {
            self.end_unproven_links(key, &instance);
        }
        Ok(())
    }

    /// Takes the failing check back if the instance turns out to be a new one, or to be needed.
    async fn wait_for_agents_reaper(
        &self,
        agent: Agent,
        removal: &QueuedRemoval,
        found: &Instance,
    ) -> Attempt {
        let key = &self.intent.key;
        if !self.has_failing_check(agent, &key.id).await? {
            // A register that fails takes the check away for a moment.
            self.lock(vec![key.clone()]).await?;
            // The agent may have reaped it since the look, or be reloading its checks.
            let is_listed = self
                .services_called(agent, &key.id)
                .await?
                .items
                .iter()
                .any(|entry| entry.instance.id == key.id);
            if is_listed && self.sighting(agent, &key.node, &key.id).await?.steady_for >= SETTLES_IN
            {
                self.skip(Reason::Changed);
                return Ok(());
            }
            return Err(Wait::Watching);
        }
        // A reload brings services back before their failing checks, so a second look follows the end of any.
        if self.is_wanted_after_all(agent, removal, found).await? && self.is_loaded_now(agent).await
        {
            self.start_again();
            if self.is_wanted_after_all(agent, removal, found).await? {
                self.remove_failing_check(agent).await?;
                self.skip(Reason::Changed);
                return Ok(());
            }
        }
        Err(Wait::Watching)
    }

    async fn is_wanted_after_all(
        &self,
        agent: Agent,
        removal: &QueuedRemoval,
        found: &Instance,
    ) -> Attempt<bool> {
        let is_leader_back = match &removal.follows {
            Some(leader) => {
                !self.has_failing_check(agent, leader).await?
                    && self.agent_has(agent, Kind::Service, leader).await?
            }
            None => false,
        };
        Ok(is_leader_back
            || self.meant().is_some_and(|meant| !meant.describes(found))
            || self
                .has_gained_a_proxy(&self.target(&self.intent.route, found), agent)
                .await?)
    }

    /// Why the instance that the agent has under the ID stays, if it does.
    async fn reason_to_spare(
        &self,
        agent: Agent,
        removal: &QueuedRemoval,
        found: &Instance,
        saw_return: bool,
    ) -> Attempt<Option<Reason>> {
        let key = &self.intent.key;
        if let Some(leader) = &removal.follows
            && !self.has_leader_gone(agent, leader).await?
        {
            return Ok(Some(Reason::Changed));
        }
        if queued::is_another_instance(&self.record(key), found)
            || self.is_new_machine(agent, removal).await
            || removal.follows.is_some() && self.is_needed_by_a_proxy(agent, found).await?
        {
            return Ok(Some(Reason::Changed));
        }
        if key.kind == Kind::Check {
            return Ok(None);
        }
        let is_watch = removal.stage == Stage::Unconfirmed && !removal.met_reload;
        let witnessed = Witnessed {
            agents_return: saw_return,
            reload: is_watch
                && self.sighting(agent, &key.node, &key.id).await?.steady_for < self.age(),
        };
        let is_binding =
            queued::is_binding(removal, found, witnessed, &self.policy(), self.engine.now());
        let is_spared = !(is_binding && Safeguard::PromiseBinds.is_on())
            && self.is_alive(agent, found, true).await?;
        Ok(is_spared.then_some(Reason::Healthy))
    }

    /// A link goes only after the instance that the caller named, and stays if that stays.
    async fn has_leader_gone(&self, agent: Agent, leader: &Id) -> Attempt<bool> {
        let key = self.intent.key.neighbour(leader);
        match self.record(&key).removal.map(|queued| queued.stage) {
            Some(Stage::LeftAgent | Stage::Unconfirmed)
                if !self.agent_has(agent, Kind::Service, leader).await? =>
            {
                Ok(true)
            }
            Some(_) => Err(Wait::Watching),
            None => self.has_gone(agent, &key).await,
        }
    }

    /// A destination that follows one proxy stays for any other.
    async fn is_needed_by_a_proxy(&self, agent: Agent, destination: &Instance) -> Attempt<bool> {
        if destination.destination.is_some() {
            return Ok(false);
        }
        let family = self
            .family(&self.intent.route, destination, Sources::AgentAndCatalog)
            .await?;
        for proxy in family.members().filter(|proxy| is_link(proxy, destination)) {
            let key = self.intent.key.neighbour(&proxy.id);
            let is_listed = family.certain.contains_key(&proxy.id);
            match self
                .record(&key)
                .removal
                .filter(|queued| queued.follows.is_none())
            {
                Some(_) if is_listed => return Err(Wait::Watching),
                Some(queued) if queued.stage == Stage::Unconfirmed => {}
                _ if is_listed || !self.has_gone(agent, &key).await? => return Ok(true),
                _ => {}
            }
        }
        Ok(false)
    }

    /// The agent's node ID changes when its data directory is wiped.
    async fn is_new_machine(&self, agent: Agent, removal: &QueuedRemoval) -> bool {
        !removal.node_id.is_empty()
            && self
                .identity(agent)
                .await
                .is_ok_and(|identity| identity.node_id != removal.node_id)
    }

    fn meant(&self) -> Option<Instance> {
        self.record(&self.intent.key).to_be_removed().cloned()
    }

    /// A target that had left before this attempt.
    fn repeated(&self, route: &NodeRoute, instance: &Instance) -> Target {
        let repeats = presence::recent_removal(&self.record(&self.intent.key), self.engine.now());
        Target {
            repeats,
            ..self.target(route, instance)
        }
    }
}
