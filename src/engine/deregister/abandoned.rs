//! A deregister whose caller had gone before the shim started. It goes ahead only for the instance
//! that the shim knew, and only if that is not alive: a new process on the same port looks just like the old one.

use crate::clock::Moment;
use crate::consul::{Check, ServiceEntry};
use crate::engine::repair::Repair;
use crate::engine::shared::wait::{Attempt, Wait};
use crate::model::{Id, Instance, Kind};
use crate::rules::Reason;
use crate::rules::deregister::abandoned;
use crate::rules::life::{Life, test_of_life};

enum AbandonedVerdict {
    /// It is the instance that the shim knew, with no sign of life.
    Dead,
    Undecided(Instance),
    Stays(Reason),
}

impl Repair {
    pub(super) async fn is_still_meant(&self, started_at: Moment) -> Attempt<bool> {
        let (reason, to_queue) = match Box::pin(self.examine(started_at)).await {
            Ok(AbandonedVerdict::Dead) => return Ok(true),
            Ok(AbandonedVerdict::Undecided(instance)) => (Reason::Healthy, Some(instance)),
            Ok(AbandonedVerdict::Stays(reason)) => (reason, None),
            Err(Wait::Failed(error)) => {
                let known =
                    abandoned::known_before(&self.record(&self.intent.key), started_at).cloned();
                (
                    Reason::LookupFailed,
                    known.filter(|_| error.is_unreachable()),
                )
            }
            Err(wait) => return Err(wait),
        };
        // A queued removal waits until the checks have had their time, and spares each instance that passes then.
        if to_queue.is_some() && self.intent.route.agent.is_some() {
            self.queue_unsent(&self.intent.route, to_queue.as_ref(), false)
                .await;
        }
        self.skip(reason);
        Ok(false)
    }

    async fn examine(&self, started_at: Moment) -> Attempt<AbandonedVerdict> {
        let key = &self.intent.key;
        if key.kind == Kind::Check {
            // Nothing tells a check from a newer one with its ID.
            return Ok(AbandonedVerdict::Stays(Reason::Changed));
        }
        let Some(named) = self.look_up(&key.id).await? else {
            return Ok(AbandonedVerdict::Stays(Reason::NotFound));
        };
        let instance = named.0.instance.clone();
        // The destination's life counts too, since it would follow its proxy. A proxy serves nothing by itself.
        let mut at_stake = vec![named];
        if let Some(destination) = &instance.destination {
            at_stake.extend(self.look_up(&destination.id).await?);
        }
        let record_of = |member: &Instance| self.record(&key.neighbour(&member.id));
        let proxies = self.proxies_here(instance.family_id()).await?;
        let mut family = at_stake
            .iter()
            .map(|(entry, _)| &entry.instance)
            .chain(&proxies);
        if !family.all(|member| abandoned::was_known_before(&record_of(member), member, started_at))
        {
            return Ok(AbandonedVerdict::Stays(Reason::Changed));
        }
        for (entry, _) in &at_stake {
            let port = self.port_of(&self.intent.route, &entry.instance).await?;
            if test_of_life([], port) == Life::Alive {
                return Ok(AbandonedVerdict::Stays(Reason::Healthy));
            }
        }
        let is_on_an_agent = self.intent.route.agent.is_some();
        let may_be_alive = |(entry, checks): &(ServiceEntry, Vec<Check>)| {
            abandoned::may_be_alive(
                &record_of(&entry.instance),
                checks,
                is_on_an_agent,
                started_at,
            )
        };
        Ok(if at_stake.iter().any(may_be_alive) {
            AbandonedVerdict::Undecided(instance)
        } else {
            AbandonedVerdict::Dead
        })
    }

    /// At the agent that the caller addressed, or else in the catalog.
    async fn look_up(&self, id: &Id) -> Attempt<Option<(ServiceEntry, Vec<Check>)>> {
        let route = &self.intent.route;
        Ok(match (route.agent, &route.name) {
            (Some(agent), _) => self.service_with_checks(agent, id).await?,
            (None, Some(node)) => match self.entries(node, id).await?.get(id) {
                Some(entry) => Some((entry.clone(), self.checks_in_catalog(Some(node), id).await?)),
                None => None,
            },
            (None, None) => None,
        })
    }

    async fn proxies_here(&self, destination: &Id) -> Attempt<Vec<Instance>> {
        let route = &self.intent.route;
        let mut family = match (route.agent, &route.name) {
            (Some(agent), _) => self.proxies(agent, destination).await?.items,
            (None, Some(node)) => self
                .entries(node, destination)
                .await?
                .instances()
                .cloned()
                .collect(),
            (None, None) => Vec::new(),
        };
        family.retain(|member| {
            member
                .destination
                .as_ref()
                .is_some_and(|named| named.id == *destination)
        });
        Ok(family)
    }
}
