//! Carries out the plan of `sweep` or `purge`: at agents, then in the catalog, then a look at the result.
//! Each instance goes as any other does. Only the catalog's part is batched, in transactions.

mod item;
mod recheck;
mod transactions;

use std::cell::Cell;
use std::collections::HashMap;
use std::num::NonZeroU32;
use std::sync::Arc;
use std::time::Duration;

use backon::BackoffBuilder;
use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::sync::CancellationToken;

use self::recheck::Decision;
use super::repair::Repair;
use super::shared::engine::Engine;
use super::shared::wait::{WATCH_EVERY, Wait};
use crate::clock::Moment;
use crate::consul::{
    Client, Error, MAX_TXN_OPERATIONS, Members, Node, OVERLOAD_BACKOFF, ServiceEntry,
};
use crate::model::{Id, Key, Kind, NodeName, Scope};
use crate::rules::{Agent, Finding, Intent, NodeRoute, Origin};

pub use self::item::{Item, ItemResult, RemoveAt};
const CONCURRENT_NODES: usize = 16;
/// An agent that takes longer over saying who it is would hold up each of its removals as well.
pub const AGENT_TIMEOUT: Duration = Duration::from_secs(5);
const NO_MEMBER: &str = "the node is not in the member list";

pub struct Batch<'a> {
    pub engine: &'a Arc<Engine>,
    pub scope: &'a Scope,
    pub members: &'a Members,
    pub rate: NonZeroU32,
    pub interrupted: CancellationToken,
    /// Told how many more instances have been dealt with.
    pub on_progress: &'a dyn Fn(u64),
}

struct Run<'a> {
    batch: Batch<'a>,
    catalog: Client,
    started_at: Moment,
    next_start: Cell<Instant>,
}

impl Batch<'_> {
    /// `nodes` are agentless ones, which go once they are empty.
    pub async fn apply(self, items: &mut [Item<'_>], nodes: &mut [(&Node, ItemResult)]) {
        let catalog = self.engine.cluster.as_the_shim().in_scope(self.scope);
        let run = Run {
            catalog,
            started_at: self.engine.now(),
            next_start: Cell::new(Instant::now()),
            batch: self,
        };
        let (mut at_agents, mut in_catalog): (Vec<_>, Vec<_>) = items
            .iter_mut()
            .partition(|it| it.remove_at() == RemoveAt::Agent);
        for items in [&mut at_agents, &mut in_catalog] {
            items.sort_by_cached_key(|it| (it.family(), it.is_linked()));
        }
        let by_node = at_agents.chunk_by_mut(|a, b| a.node.name == b.node.name);
        stream::iter(by_node)
            .for_each_concurrent(CONCURRENT_NODES, |items| run.remove_at_agent(items))
            .await;
        let (mut leftovers, mut in_catalog): (Vec<_>, Vec<_>) = in_catalog
            .into_iter()
            .partition(|it| matches!(it.finding, Finding::NotOnAgent));
        let by_node = leftovers.chunk_by_mut(|a, b| a.node.name == b.node.name);
        stream::iter(by_node)
            .for_each_concurrent(CONCURRENT_NODES, |items| run.remove_leftovers(items))
            .await;
        let mut rest = &mut in_catalog[..];
        while !rest.is_empty() {
            let (batch, later) = rest.split_at_mut(run.next_batch_size(rest));
            run.remove_in_catalog(batch).await;
            rest = later;
        }
        run.verify(items).await;
        let has_namespaces = run
            .batch
            .engine
            .cluster
            .identity()
            .is_none_or(|it| it.enterprise);
        let remove_node = async |(node, result): &mut (&Node, ItemResult)| {
            *result = match run.wait_for_rate(1).await {
                true => transactions::remove_node(&run.catalog, &node.name, has_namespaces)
                    .await
                    .unwrap_or_else(ItemResult::from),
                false => ItemResult::Interrupted,
            }
        };
        stream::iter(nodes)
            .for_each_concurrent(CONCURRENT_NODES, remove_node)
            .await;
    }
}

impl Run<'_> {
    /// About a fifth of a second's worth, so that a low rate is smooth. A family
    /// goes whole: once a part of it has gone, a second run may not find the rest.
    fn next_batch_size(&self, items: &[&mut Item<'_>]) -> usize {
        let least = (self.batch.rate.get() as usize / 5).clamp(1, MAX_TXN_OPERATIONS);
        (least..items.len())
            .find(|&next| items[next].family() != items[next - 1].family())
            .unwrap_or(items.len())
    }

    /// Waits until the rate allows this many more. False if interrupted.
    async fn wait_for_rate(&self, count: usize) -> bool {
        let start = self.next_start.get().max(Instant::now());
        self.next_start
            .set(start + Duration::from_secs(count as u64) / self.batch.rate.get());
        let is_due = self
            .batch
            .interrupted
            .run_until_cancelled(sleep_until(start))
            .await
            .is_some();
        (self.batch.on_progress)(count as u64);
        is_due
    }

    /// Looks at one instance again, and removes it if its agent has it. `None` if interrupted.
    async fn decide(&self, item: &Item<'_>, route: &NodeRoute) -> Result<Option<Decision>, Error> {
        let engine = self.batch.engine;
        let id = &item.entry.instance.id;
        let key = Key::new(self.batch.scope, &route.key, Kind::Service, id);
        let intent = Intent::of_the_shim(key, route.clone(), Origin::Command, self.started_at);
        let mut backoff = OVERLOAD_BACKOFF.build();
        loop {
            let repair = Repair::new(engine, intent.clone(), engine.cluster.fallback_token());
            let pause = match repair
                .attempt(|| repair.carry_out(item.entry, &item.finding))
                .await
            {
                Ok(decision) => return Ok(Some(decision)),
                // A read has had its retries by now, and a removal has not.
                Err(Wait::Failed(Error::Refused(reply)))
                    if reply.is_overload() && repair.has_set_out() =>
                {
                    backoff.next().ok_or(Error::Refused(reply))?
                }
                Err(Wait::Failed(error)) => return Err(error),
                Err(_) => WATCH_EVERY,
            };
            drop(repair);
            if self
                .batch
                .interrupted
                .run_until_cancelled(sleep(pause))
                .await
                .is_none()
            {
                return Ok(None);
            }
        }
    }

    /// `items` are all on one live node.
    async fn remove_at_agent(&self, items: &mut [&mut Item<'_>]) {
        let mut agent = self.reach(&items[0].node.name).await;
        for family in items.chunk_by_mut(|a, b| a.family() == b.family()) {
            if agent.is_ok() && !self.wait_for_rate(family.len()).await {
                agent = Err(ItemResult::Interrupted);
            }
            for item in family {
                let (route, is_confirmed) = match &agent {
                    Ok(agent) => agent,
                    Err(result) => {
                        item.result = result.clone();
                        continue;
                    }
                };
                let went_with_parent = item.entry.instance.destination.is_some()
                    && !matches!(item.finding, Finding::OrphanedProxy);
                match self.decide(item, route).await {
                    Ok(Some(Decision::NotOnAgent)) if !is_confirmed && !went_with_parent => {
                        let cause = "the agent does not have it, and confirming which agent that is takes agent:read";
                        item.result = ItemResult::Failed(cause.to_owned());
                    }
                    Err(error) if error.is_unreachable() => {
                        // The rest would each wait for the same timeout.
                        item.result = error.into();
                        agent = Err(item.result.clone());
                    }
                    decision => item.result = result_of(decision),
                }
            }
        }
    }

    /// The way to a node's agent, and whether that has confirmed its name.
    async fn reach(&self, node: &NodeName) -> Result<(NodeRoute, bool), ItemResult> {
        if self.batch.interrupted.is_cancelled() {
            return Err(ItemResult::Interrupted);
        }
        let missing = || ItemResult::Failed(NO_MEMBER.to_owned());
        let (route, agent) = self.live_route(node).ok_or_else(missing)?;
        let agent = self.client(agent);
        match agent.identity().await {
            Ok(identity) if identity.node == *node => Ok((route, true)),
            Ok(identity) => Err(ItemResult::Failed(format!(
                "{} is the agent of {}; see --agent-port",
                agent.address(),
                identity.node
            ))),
            Err(error) if error.is_withheld() => Ok((route, false)),
            Err(error) => Err(ItemResult::Failed(error.with_advice())),
        }
    }

    fn live_route(&self, node: &NodeName) -> Option<(NodeRoute, Agent)> {
        let route = NodeRoute::of_member(
            self.batch.members.named(node)?,
            &self.batch.engine.agent_status_in(self.batch.scope),
        );
        route.agent.map(|agent| (route, agent))
    }

    fn client(&self, agent: Agent) -> Client {
        let Batch { engine, scope, .. } = self.batch;
        engine
            .client_with(engine.cluster.fallback_token(), agent, scope)
            .within(AGENT_TIMEOUT)
    }

    async fn remove_in_catalog(&self, batch: &mut [&mut Item<'_>]) {
        if !self.wait_for_rate(batch.len()).await {
            for item in batch {
                item.result = ItemResult::Interrupted;
            }
            return;
        }
        let (links, chosen): (Vec<_>, Vec<_>) = batch.iter_mut().partition(|it| it.is_linked());
        let route_to = |item: &Item<'_>| {
            NodeRoute::in_catalog(
                self.batch.engine.cluster.node_key_of(&item.node.name),
                item.node.name.clone(),
                item.state,
            )
        };
        for wave in [chosen, links] {
            self.remove_entries(
                wave.into_iter()
                    .map(|it| (route_to(it), &mut **it))
                    .collect(),
            )
            .await;
        }
    }

    /// `items` are entries that one live agent lacks. It may be given them at any
    /// moment, so each goes right after its own last look.
    async fn remove_leftovers(&self, items: &mut [&mut Item<'_>]) {
        let route = self.live_route(&items[0].node.name);
        for item in items {
            match &route {
                _ if !self.wait_for_rate(1).await => item.result = ItemResult::Interrupted,
                Some((route, _)) => self.remove_entries(vec![(route.clone(), item)]).await,
                None => item.result = ItemResult::Failed(NO_MEMBER.to_owned()),
            }
        }
    }

    async fn remove_entries(&self, wave: Vec<(NodeRoute, &mut Item<'_>)>) {
        let decisions = join_all(wave.iter().map(|(route, item)| self.decide(item, route))).await;
        let mut ready = Vec::new();
        for ((_, item), decision) in wave.into_iter().zip(decisions) {
            match decision {
                Ok(Some(Decision::RemoveEntry)) => {
                    ready.push((&item.node.name, item.entry, &mut item.result))
                }
                decision => item.result = result_of(decision),
            }
        }
        transactions::remove_entries(&self.catalog, ready).await;
    }

    /// Compares the results with the catalog, and clears the entries that agents left behind.
    async fn verify(&self, items: &mut [Item<'_>]) {
        let nodes = match self.catalog.all_nodes().await {
            Ok(listing) => listing.items,
            Err(error) => {
                let unverified =
                    ItemResult::Failed(format!("the removal could not be verified: {error}"));
                for item in items
                    .iter_mut()
                    .filter(|it| it.result == ItemResult::Removed)
                {
                    item.result = unverified.clone();
                }
                return;
            }
        };
        let entries: HashMap<(&NodeName, &Id), &ServiceEntry> = nodes
            .iter()
            .flat_map(|node| {
                node.services
                    .iter()
                    .map(move |entry| ((&node.name, &entry.instance.id), entry))
            })
            .collect();
        let registered_again = || ItemResult::Failed("something registered it again".to_owned());
        for item in items {
            let node = &item.node.name;
            let id = &item.entry.instance.id;
            match (entries.get(&(node, id)), &item.result, item.remove_at()) {
                // Someone else was quicker, or a reply was lost.
                (None, ItemResult::Changed(_) | ItemResult::Failed(_), RemoveAt::Catalog) => {
                    item.result = ItemResult::Removed
                }
                (Some(_), ItemResult::Removed, RemoveAt::Catalog) => {
                    item.result = registered_again()
                }
                (Some(entry), ItemResult::Removed, RemoveAt::Agent) => {
                    match self.agent_has(node, id).await {
                        Ok(false) if entry.instance.name == item.entry.instance.name => {
                            transactions::remove_entries(
                                &self.catalog,
                                vec![(node, *entry, &mut item.result)],
                            )
                            .await
                        }
                        Ok(_) => item.result = registered_again(),
                        Err(error) => item.result = error.into(),
                    }
                }
                _ => {}
            }
        }
    }

    async fn agent_has(&self, node: &NodeName, id: &Id) -> Result<bool, Error> {
        match self.live_route(node) {
            Some((_, agent)) => Ok(self.client(agent).agent_service(id).await?.is_some()),
            None => Ok(true),
        }
    }
}

fn result_of(decision: Result<Option<Decision>, Error>) -> ItemResult {
    match decision {
        Ok(Some(Decision::Differs(how))) => ItemResult::Changed(how),
        Ok(Some(Decision::Failing)) => ItemResult::Queued,
        Ok(Some(Decision::Unaddressable)) => ItemResult::Unaddressable,
        // Verification clears the entry, if the agent has not.
        Ok(Some(Decision::LeftAgent | Decision::NotOnAgent | Decision::RemoveEntry)) => {
            ItemResult::Removed
        }
        Ok(None) => ItemResult::Interrupted,
        Err(error) => error.into(),
    }
}
