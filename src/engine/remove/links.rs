//! Finds the links of an instance that has left.
//!
//! An agent's list alone will not do, since a reload takes services out of it. The shim's
//! records and the catalog show what it may be missing.

use crate::consul::NodeState;
use crate::engine::repair::Repair;
use crate::engine::shared::wait::Attempt;
use crate::model::{Instance, Key, Kind};
use crate::rules::removal::links::{self, Family};
use crate::rules::removal::target::Target;
use crate::rules::{NodeRoute, Reason};
use crate::store::SeenAt;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Sources {
    Agent,
    AgentAndCatalog,
}

impl Repair {
    /// What goes with `leader`. A destination goes only once it is certain that no other proxy needs it.
    pub async fn links_of(&self, leader: &Target, sources: Sources) -> Attempt<Vec<Instance>> {
        let Target {
            key,
            route,
            instance,
            ..
        } = leader;
        let mut family = self.family(route, instance, sources).await?;
        family.add_doubtful(&leader.nested_sidecar);
        if !self.intent.is_call() {
            family.is_partial |= !self.status().sees_all;
            // Of two proxies that are both queued, either is the last, and the destination then waits for both.
            family.leave_out(|other| {
                instance.destination.is_some()
                    && other.destination.is_some()
                    && self.is_queued_by_name(&key.neighbour(&other.id))
            });
        }
        let followers = links::followers(instance, &family, self.policy().fan_out);
        if followers.is_held_back {
            self.skip(Reason::PartialView);
        }
        if let Some(agent) = route.agent {
            for proxy in &followers.unless_still_there {
                if !self.has_gone(agent, &key.neighbour(&proxy.id)).await? {
                    return Ok(Vec::new());
                }
            }
        }
        Ok(followers.take)
    }

    pub async fn family(
        &self,
        route: &NodeRoute,
        member: &Instance,
        sources: Sources,
    ) -> Attempt<Family> {
        let root = member.family_id();
        let key = self.intent.key_on(route, &member.id);
        let remembered: Vec<Instance> = self.tables(|tables| {
            links::remembered(tables, &key, member)
                .into_iter()
                .cloned()
                .collect()
        });
        let mut family = Family::default();
        if let Some(agent) = route.agent {
            family.add_doubtful(&remembered);
            if !self.records_will_do(&key, member) {
                match self.proxies(agent, root).await {
                    Ok(listing) => {
                        family.add_certain(&listing.items);
                        family.is_partial = listing.partial;
                    }
                    Err(error) if error.is_withheld() => family.is_partial = true,
                    Err(error) => return Err(error.into()),
                }
            }
            if member.destination.is_some() {
                match self.on_agent(agent, Kind::Service, root).await {
                    Ok(destination) => family.add_certain(&destination),
                    Err(error) if error.is_transient() => return Err(error.into()),
                    Err(_) => family.is_partial = true,
                }
            }
        }
        if let (Some(node), Sources::AgentAndCatalog) = (&route.name, sources) {
            let entries = self.entries(node, root).await?;
            let listed: Vec<Instance> = entries
                .instances()
                .map(|entry| self.as_last_listed(&key.neighbour(&entry.id), entry))
                .collect();
            if route.agent.is_some() {
                family.add_doubtful(&listed);
            } else {
                family.add_certain(&listed);
                family.is_partial |= entries.is_partial;
                if entries.is_hidden {
                    self.skip(Reason::PartialView);
                }
            }
        }
        if route.state == NodeState::Dead && member.destination.is_some() {
            // The agent may have died before it could tell the catalog of a proxy.
            let is_unlisted = |other: &&Instance| {
                other.destination.is_some() && !family.certain.contains_key(&other.id)
            };
            let stays = |proxy: &Instance| self.record(&key.neighbour(&proxy.id)).removal.is_none();
            family.is_partial |= remembered.iter().filter(is_unlisted).any(stays);
        }
        Ok(family)
    }

    /// A catalog entry, with the address and port that the watcher last saw on the agent.
    pub fn as_last_listed(&self, key: &Key, entry: &Instance) -> Instance {
        let record = self.record(key);
        match record.is_present() {
            true => record.best_of(entry, SeenAt::Catalog).clone(),
            false => entry.clone(),
        }
    }

    /// Whether the watcher's lists are whole, and show no sign of a reload.
    pub(super) fn is_well_known(&self, key: &Key) -> bool {
        let status = self.status();
        status.would_know_of(key) && status.agent_is_steady
    }

    /// On a busy agent, listing a destination's proxies costs as much as its deregister. One that is too
    /// new for the records is in the catalog, which a call's repair reads anyway. To miss a proxy removes
    /// nothing, whereas a destination goes only on the agent's own word.
    fn records_will_do(&self, key: &Key, removed: &Instance) -> bool {
        self.intent.is_call()
            && removed.destination.is_none()
            && self.is_well_known(key)
            && self.status().own_node.is_some()
    }

    /// What the reaper has chosen does not count, since a destination that listens must outlive its proxy.
    fn is_queued_by_name(&self, key: &Key) -> bool {
        self.record(key).removal.is_some_and(|removal| {
            removal.has_a_caller() && !removal.has_left() && removal.follows.is_none()
        })
    }
}
