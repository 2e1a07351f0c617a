//! Carries a plan out: at agents, then in the catalog, then a look at the result.

use std::cell::Cell;
use std::collections::HashMap;
use std::io;
use std::num::NonZeroU32;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use indicatif::{ProgressBar, ProgressStyle};
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{Instant, sleep_until};
use tokio_util::sync::CancellationToken;

use super::plan::{Fate, Item, Place, Plan};
use super::recheck;
use super::survey::Survey;
use crate::consul::{Client, Error, MAX_TXN_OPERATIONS, Node, Removal, Row};
use crate::model::{Id, NodeName, SERF_HEALTH};
use crate::repair::stale::Why;

const CONCURRENT_NODES: usize = 16;

struct Run<'s> {
    survey: &'s Survey,
    rate: NonZeroU32,
    next_turn: Cell<Instant>,
    interrupted: CancellationToken,
    progress: ProgressBar,
    catalog: recheck::Catalog,
}

pub async fn apply(survey: &Survey, plan: &mut Plan<'_>, rate: NonZeroU32) -> io::Result<()> {
    // indicatif draws nothing unless standard error is a terminal.
    let style = ProgressStyle::with_template("{bar:40} {pos}/{len} ({eta} left)").map_err(io::Error::other)?;
    let run = Run {
        survey,
        rate,
        next_turn: Cell::new(Instant::now()),
        interrupted: on_interrupt()?,
        progress: ProgressBar::new(plan.fates().count() as u64).with_style(style),
        catalog: recheck::Catalog::new(survey.consul()),
    };
    let (mut at_agents, mut in_catalog): (Vec<_>, Vec<_>) =
        plan.items.iter_mut().partition(|it| it.place() == Place::Agent);
    for items in [&mut at_agents, &mut in_catalog] {
        items.sort_by_cached_key(|it| (it.family(), it.why == Why::Linked));
    }
    let by_node = at_agents.chunk_by_mut(|a, b| a.node.name == b.node.name);
    stream::iter(by_node).for_each_concurrent(CONCURRENT_NODES, |items| run.remove_at_agent(items)).await;
    let mut rest = &mut in_catalog[..];
    while !rest.is_empty() {
        let (batch, later) = rest.split_at_mut(run.next_batch_size(rest));
        run.remove_in_catalog(batch).await;
        rest = later;
    }
    run.verify(&mut plan.items).await;
    let nodes = stream::iter(&mut plan.nodes);
    nodes
        .for_each_concurrent(CONCURRENT_NODES, async |(node, fate)| {
            *fate = run.remove_node(node).await.unwrap_or_else(Fate::from)
        })
        .await;
    run.progress.finish_and_clear();
    Ok(())
}

/// The first signal lets what is under way finish and be reported. A second ends the process.
fn on_interrupt() -> io::Result<CancellationToken> {
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    let interrupted = CancellationToken::new();
    let token = interrupted.clone();
    tokio::spawn(async move {
        loop {
            tokio::select! {
                _ = interrupt.recv() => {}
                _ = terminate.recv() => {}
            }
            if token.is_cancelled() {
                std::process::exit(1);
            }
            token.cancel();
        }
    });
    Ok(interrupted)
}

impl Run<'_> {
    /// About a fifth of a second's worth, so that a low rate is smooth. A family
    /// takes its turn whole: once a part of it has gone, a second run may not find the rest.
    fn next_batch_size(&self, items: &[&mut Item<'_>]) -> usize {
        let least = (self.rate.get() as usize / 5).clamp(1, MAX_TXN_OPERATIONS);
        (least..items.len()).find(|&next| items[next].family() != items[next - 1].family()).unwrap_or(items.len())
    }

    /// Waits until the rate allows this many more. False if interrupted.
    async fn take_turn(&self, count: usize) -> bool {
        let turn = self.next_turn.get().max(Instant::now());
        self.next_turn.set(turn + Duration::from_secs(count as u64) / self.rate.get());
        let is_due = self.interrupted.run_until_cancelled(sleep_until(turn)).await.is_some();
        self.progress.inc(count as u64);
        is_due
    }

    /// `items` are all on one live node.
    async fn remove_at_agent(&self, items: &mut [&mut Item<'_>]) {
        let mut agent = self.reach(&items[0].node.name).await;
        for family in items.chunk_by_mut(|a, b| a.family() == b.family()) {
            if agent.is_ok() && !self.take_turn(family.len()).await {
                agent = Err(Fate::Interrupted);
            }
            for item in family {
                let outcome = match &agent {
                    Ok((client, confirmed)) => recheck::deregister(client, *confirmed, item).await,
                    Err(fate) => Ok(fate.clone()),
                };
                let is_unreachable = outcome.as_ref().is_err_and(Error::is_unreachable);
                item.fate = outcome.unwrap_or_else(Fate::from);
                if is_unreachable {
                    // The rest would each wait for the same timeout.
                    agent = Err(item.fate.clone());
                }
            }
        }
    }

    /// A node's agent, and whether it has confirmed its name.
    async fn reach(&self, node: &NodeName) -> Result<(Client, bool), Fate> {
        if self.interrupted.is_cancelled() {
            return Err(Fate::Interrupted);
        }
        let member = self.survey.members.named(node);
        let agent = self.survey.agent_of(member.ok_or(Fate::Failed("the node is not in the member list".to_owned()))?);
        match agent.identity().await {
            Ok(identity) if identity.node == *node => Ok((agent, true)),
            Ok(identity) => Err(Fate::Failed(format!(
                "{} is the agent of {}; see --agent-port",
                agent.pool().address(),
                identity.node
            ))),
            Err(error) if error.is_denial() => Ok((agent, false)),
            Err(error) => Err(Fate::Failed(format!("{error}; see --agent-port"))),
        }
    }

    async fn remove_in_catalog(&self, batch: &mut [&mut Item<'_>]) {
        if !self.take_turn(batch.len()).await {
            return batch.iter_mut().for_each(|it| it.fate = Fate::Interrupted);
        }
        let (links, chosen): (Vec<_>, Vec<_>) = batch.iter_mut().partition(|it| it.why == Why::Linked);
        for wave in [chosen, links] {
            let mut ready = Vec::new();
            for item in wave {
                match self.catalog.reason_to_leave(item).await {
                    Ok(None) => ready.push(((&item.node.name, item.row), &mut item.fate)),
                    Ok(Some(fate)) => item.fate = fate,
                    Err(error) => item.fate = error.into(),
                }
            }
            self.remove_rows(ready).await;
        }
    }

    async fn remove_rows(&self, mut rows: Vec<((&NodeName, &Row), &mut Fate)>) {
        while !rows.is_empty() {
            self.remove_unchanged(rows.split_off(rows.len().saturating_sub(MAX_TXN_OPERATIONS))).await;
        }
    }

    /// A transaction is all or nothing, so whatever stands in its way is taken out and the rest sent again.
    async fn remove_unchanged(&self, mut rows: Vec<((&NodeName, &Row), &mut Fate)>) {
        while !rows.is_empty() {
            let removals: Vec<Removal> = rows.iter().map(|((node, row), _)| Removal::Row(node, row)).collect();
            let conflicts = match self.survey.consul().remove_unchanged(&removals).await {
                Ok(conflicts) if !conflicts.is_empty() => conflicts,
                outcome => {
                    let fate = outcome.map_or_else(Fate::from, |_| Fate::Removed);
                    return rows.into_iter().for_each(|(_, it)| *it = fate.clone());
                }
            };
            let mut positions = 0..;
            rows.retain_mut(|(_, fate)| {
                let position = positions.next();
                let Some(conflict) = conflicts.iter().find(|it| Some(it.position) == position) else { return true };
                **fate = match conflict.is_stale() {
                    true => Fate::Changed("it was registered again"),
                    false => Fate::Failed(conflict.reason.clone()),
                };
                false
            });
        }
    }

    /// Compares the results with the catalog, and clears rows that agents left behind.
    async fn verify(&self, items: &mut [Item<'_>]) {
        let nodes = match self.survey.consul().all_nodes().await {
            Ok(listing) => listing.items,
            Err(error) => {
                let removed = items.iter_mut().filter(|it| it.fate == Fate::Removed);
                return removed
                    .for_each(|it| it.fate = Fate::Failed(format!("the removal could not be verified: {error}")));
            }
        };
        let rows: HashMap<(&NodeName, &Id), &Row> = nodes
            .iter()
            .flat_map(|node| node.services.iter().map(move |row| ((&node.name, &row.instance.id), row)))
            .collect();
        let mut left_behind = Vec::new();
        for item in items {
            let (name, id) = (&item.node.name, &item.row.instance.id);
            match (rows.get(&(name, id)), &item.fate, item.place()) {
                // Someone else was quicker, or a reply was lost.
                (None, Fate::Changed(_) | Fate::Failed(_), Place::Catalog) => item.fate = Fate::Removed,
                (Some(_), Fate::Removed, Place::Catalog) => {
                    item.fate = Fate::Failed("something registered it again".to_owned())
                }
                (Some(row), Fate::Removed, Place::Agent) => match self.agent_has(name, id).await {
                    Ok(false) if row.instance.name == item.row.instance.name => {
                        left_behind.push(((name, *row), &mut item.fate))
                    }
                    Ok(_) => item.fate = Fate::Failed("something registered it again".to_owned()),
                    Err(error) => item.fate = error.into(),
                },
                _ => {}
            }
        }
        self.remove_rows(left_behind).await;
    }

    async fn agent_has(&self, node: &NodeName, id: &Id) -> Result<bool, Error> {
        match self.survey.members.named(node) {
            Some(member) => self.survey.agent_of(member).has_service(id).await,
            None => Ok(true),
        }
    }

    /// A node's index does not move when it gains an instance, so it is read first.
    async fn remove_node(&self, planned: &Node) -> Result<Fate, Error> {
        if !self.take_turn(1).await {
            return Ok(Fate::Interrupted);
        }
        let consul = self.survey.consul();
        let serf = consul.catalog_checks(&planned.name, Some(SERF_HEALTH)).await?;
        let listing = consul.catalog_node(&planned.name, None).await?;
        let Some(node) = listing.items.first() else { return Ok(Fate::Removed) };
        if !serf.is_empty() || !node.services.is_empty() || listing.partial {
            return Ok(Fate::Changed("it still has instances, or has gained an agent"));
        }
        Ok(match consul.remove_unchanged(&[Removal::Node(node)]).await?.pop() {
            None => Fate::Removed,
            Some(conflict) if conflict.is_stale() => Fate::Changed("it was registered again"),
            Some(conflict) => Fate::Failed(conflict.reason),
        })
    }
}
