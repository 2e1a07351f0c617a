//! An instance whose links the agent has reaped. It follows them, unless it is alive or could not be restored.

use crate::engine::remove::Sources;
use crate::engine::repair::Repair;
use crate::engine::shared::wait::{Attempt, Wait};
use crate::model::{Instance, Kind};
use crate::rules::life::absence::SETTLES_IN;
use crate::rules::records::watched_links;
use crate::rules::removal::target::{Evidence, Left, Target};
use crate::rules::{Agent, Reason};
use crate::safeguard::Safeguard;
use crate::store::Edit;

impl Repair {
    pub(super) async fn remove_orphan(&self, orphan: &Instance, lost: &[Instance]) -> Attempt {
        let key = &self.intent.key;
        let route = &self.intent.route;
        let agent = Agent::Upstream;
        // A register of either side ends a link, and so does a deregister that may not take the other side.
        let watched: Vec<Instance> = self.tables(|tables| {
            watched_links::partners(tables, key)
                .into_iter()
                .map(|(partner, _)| partner.clone())
                .collect()
        });
        let lost: Vec<&Instance> = lost.iter().filter(|side| watched.contains(side)).collect();
        // Nothing registers a file's service when its app starts again.
        let Some(leader) = lost.first().filter(|_| !self.is_from_a_file(agent, key)) else {
            return Ok(());
        };
        if route.name.is_none() || !self.status().sees_all {
            return Err(Wait::stuck("the fallback token cannot see everything"));
        }
        let window = self.policy().orphan_grace.min(SETTLES_IN);
        for side in &lost {
            if self.agent_has(agent, Kind::Service, &side.id).await? {
                return Err(Wait::Watching);
            }
            self.wait_until_settled(agent, &key.neighbour(&side.id), self.age(), window)
                .await?;
        }
        let found = self
            .on_agent(agent, Kind::Service, &key.id)
            .await?
            .ok_or(Wait::Watching)?;
        // The choice of links decides, as if the lost side had been deregistered.
        let links = self
            .links_of(&self.target(route, leader), Sources::AgentAndCatalog)
            .await?;
        if !orphan.describes(&found) || links.iter().all(|link| link.id != key.id) {
            return Ok(());
        }
        let was_away = self.sighting(agent, &key.node, &key.id).await?.was_away;
        if Safeguard::SpareHealthyOrphan.is_on() && self.is_alive(agent, &found, was_away).await? {
            self.skip(Reason::Healthy);
            return Ok(());
        }
        let target = Target {
            follows: Some(Instance::clone(leader)),
            ..self.target(route, &found)
        };
        // Nobody has asked for this, and its app may only be down for a while.
        if self.policy().restores
            && Box::pin(self.checks_unless_restorable(&target, agent))
                .await?
                .is_some()
        {
            self.skip(Reason::NoDefinition);
            return Ok(());
        }
        let _or_reported = self.remove(&target).await?;
        // The agent may have been unable to delete their catalog entries.
        for side in lost {
            let removed = self
                .target(route, side)
                .has_left(Left::Agent, Evidence::Vanished);
            self.note_removed(&removed).await;
        }
        Ok(())
    }

    /// An orphan is judged once, whatever comes of that.
    pub(super) fn end_links_to(&self, lost: &[Instance]) {
        self.apply(self.tables(|tables| {
            let links = watched_links::partners(tables, &self.intent.key).into_iter();
            links
                .filter(|(partner, _)| lost.contains(partner))
                .map(|(_, link)| Edit::WatchLink(false).of(&link))
                .collect()
        }));
    }
}
