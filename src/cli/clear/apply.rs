//! Carries a plan out: at agents, then in the catalog, then a look at the result.

use std::cell::{Cell, RefCell};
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
use super::survey::Survey;
use crate::consul::{Client, Error, MAX_TXN_OPERATIONS, Node, NodeState, Removal, Row, Verdict};
use crate::model::{Id, Kind, NodeName, SERF_HEALTH};
use crate::repair::stale::{Why, is_still_stale};

const CONCURRENT_NODES: usize = 16;

struct Run<'s> {
    survey: &'s Survey,
    rate: NonZeroU32,
    next_turn: Cell<Instant>,
    interrupted: CancellationToken,
    progress: ProgressBar,
    /// Dead nodes as they were last read, and when.
    rechecked: RefCell<HashMap<NodeName, (bool, Instant)>>,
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
        rechecked: RefCell::default(),
    };
    let (mut at_agents, mut in_catalog): (Vec<_>, Vec<_>) =
        plan.items.iter_mut().partition(|it| it.place() == Place::Agent);
    let by_node = at_agents.chunk_by_mut(|a, b| a.node.name == b.node.name);
    stream::iter(by_node).for_each_concurrent(CONCURRENT_NODES, |items| run.remove_at_agent(items)).await;
    for batch in in_catalog.chunks_mut(run.batch_size()) {
        run.remove_in_catalog(batch).await;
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
    /// At most a fifth of a second's worth, so that a low rate is smooth.
    fn batch_size(&self) -> usize {
        (self.rate.get() as usize / 5).clamp(1, MAX_TXN_OPERATIONS)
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
        for item in items {
            item.fate = match &agent {
                Err(fate) => fate.clone(),
                Ok(_) if !self.take_turn(1).await => Fate::Interrupted,
                Ok((client, confirmed)) => match deregister(client, *confirmed, item).await {
                    Ok(fate) => fate,
                    Err(error) if error.is_unreachable() => {
                        // The rest would each wait for the same timeout.
                        let fate = Fate::from(error);
                        agent = Err(fate.clone());
                        fate
                    }
                    Err(error) => error.into(),
                },
            };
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
        let is_due = self.take_turn(batch.len()).await;
        let mut ready = Vec::new();
        for item in batch {
            match if is_due { self.reason_to_leave(item).await } else { Ok(Some(Fate::Interrupted)) } {
                Ok(None) => ready.push(((&item.node.name, item.row), &mut item.fate)),
                Ok(Some(fate)) => item.fate = fate,
                Err(error) => item.fate = error.into(),
            }
        }
        self.remove_unchanged(ready).await;
    }

    /// What check-and-set cannot see: a row's index does not move when its agent comes back.
    async fn reason_to_leave(&self, item: &Item<'_>) -> Result<Option<Fate>, Error> {
        let consul = self.survey.consul();
        let changed = match (item.why, &item.row.instance.destination) {
            _ if item.state == NodeState::Dead => {
                (!self.is_still_dead(item.node).await?).then_some("its node is alive again")
            }
            (Why::NotOnAgent, _) => {
                consul.has_service(&item.row.instance.id).await?.then_some("the agent has it again")
            }
            (Why::OrphanedProxy, Some(destination)) => {
                let node = consul.catalog_node(&item.node.name, Some(&destination.id)).await?.items.pop();
                node.is_some_and(|it| it.row(&destination.id).is_some()).then_some("its destination is back")
            }
            _ => None,
        };
        Ok(changed.map(Fate::Changed))
    }

    async fn is_still_dead(&self, node: &Node) -> Result<bool, Error> {
        let known = self.rechecked.borrow().get(&node.name).copied();
        if let Some((is_dead, _)) = known.filter(|(_, at)| at.elapsed() < Duration::from_millis(200)) {
            return Ok(is_dead);
        }
        let serf = self.survey.consul().catalog_checks(&node.name, Some(SERF_HEALTH)).await?;
        let is_dead = NodeState::of(&serf, None) != NodeState::Live;
        self.rechecked.borrow_mut().insert(node.name.clone(), (is_dead, Instant::now()));
        Ok(is_dead)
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
        while !left_behind.is_empty() {
            let batch = left_behind.split_off(left_behind.len().saturating_sub(MAX_TXN_OPERATIONS));
            self.remove_unchanged(batch).await;
        }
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

/// The agent has no check-and-set, so the instance is looked at once more first.
async fn deregister(agent: &Client, is_confirmed: bool, item: &Item<'_>) -> Result<Fate, Error> {
    let planned = &item.row.instance;
    let family = agent.agent_services(Some(planned.family_id())).await?;
    let Some(found) = family.find(&planned.id) else {
        return Ok(match agent.has_service(&planned.id).await? {
            true => Fate::Changed("it was registered again"),
            // It went with its parent, or only the catalog had it. Verification clears the row.
            false if is_confirmed || planned.destination.is_some() && item.why != Why::OrphanedProxy => Fate::Removed,
            false => Fate::Failed(
                "the agent does not have it, and confirming which agent that is takes agent:read".to_owned(),
            ),
        });
    };
    if found != planned {
        return Ok(Fate::Changed("it was registered again"));
    }
    let has_recovered = matches!(item.why, Why::Critical | Why::OrphanedProxy)
        && !is_still_stale(item.why, &agent.service_checks(&planned.id).await?);
    if has_recovered || item.why == Why::OrphanedProxy && agent.has_service(planned.family_id()).await? {
        return Ok(Fate::Changed("it is no longer stale"));
    }
    let reply = agent.deregister_at_agent(Kind::Service, &planned.id).await?;
    match reply.verdict() {
        Verdict::Accepted | Verdict::Unknown => Ok(Fate::Removed),
        _ => Err(reply.into()),
    }
}
