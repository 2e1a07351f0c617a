//! An operator runs `sweep` and `purge` in the middle of a storm.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;
use std::num::NonZeroU32;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::{Method, Request};
use serde_json::Value;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::calls::path_of;
use super::consul::{Liveness, Local};
use super::ledger::MOMENT;
use super::network::{self, Process};
use super::world::{AGENTS, Shared, World};
use crate::cluster::Cluster;
use crate::consul::{self, Token};
use crate::engine::batch::{Batch, ItemResult, RemoveAt};
use crate::engine::{Engine, EngineOptions};
use crate::live::Live;
use crate::model::Scope;
use crate::rules::FanOut;
use crate::rules::reaping::stale::Selector;
use crate::store::Store;
use crate::telemetry::{Journal, Metrics};
use crate::triggers::commands::{Plan, Survey, SweepOptions};

pub const OPERATOR_TOKEN: &str = "operator";
const TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct Commands {
    pub is_due: bool,
    pub running: Option<Command>,
}

#[derive(Clone)]
pub struct Command {
    /// The node and ID that a `purge` selects. `None` for a `sweep --agents --critical`.
    selected: Option<(&'static str, String)>,
    began: Duration,
    /// The serials that agents had then, and the catalog listed.
    settled: BTreeSet<u64>,
}

pub async fn run(world: Shared, command: Command) {
    // A command that fails has promised nothing.
    let _ = carry_out(&world, &command).await;
    world.lock().commands.running = None;
}

async fn carry_out(world: &Shared, command: &Command) -> Option<()> {
    let mut survey = Survey::take(engine(world), &Scope::default(), TIMEOUT)
        .await
        .ok()?;
    let (nodes, ids) = command
        .selected
        .iter()
        .map(|(node, id)| (node.to_string(), id.clone()))
        .unzip();
    let selector = Selector {
        nodes,
        ids,
        ..Selector::default()
    };
    let options = SweepOptions {
        agents: true,
        critical: true,
        critical_for: None,
        replaced: false,
        probe: false,
    };
    let plan: Result<Plan<'_>, consul::Error> = match command.selected {
        Some(_) => Plan::purge(&survey, &selector, FanOut::Both).await,
        None => {
            let examination = options.examine(&mut survey, &selector).await.ok()?;
            Plan::sweep(&survey, &selector, &options, &examination).await
        }
    };
    let mut plan = plan.ok()?;
    let batch = Batch {
        engine: &survey.engine,
        scope: &survey.scope,
        members: &survey.members,
        rate: NonZeroU32::new(50)?,
        interrupted: CancellationToken::new(),
        on_progress: &drop,
    };
    batch.apply(&mut plan.items, &mut plan.nodes).await;
    for item in plan
        .items
        .iter()
        .filter(|it| it.result == ItemResult::Removed && it.remove_at() == RemoveAt::Agent)
    {
        world.lock().judge_reported_removal(
            command,
            item.node.name.as_str(),
            item.entry.instance.id.as_str(),
        );
    }
    Some(())
}

fn engine(world: &Shared) -> Arc<Engine> {
    let for_members = world.clone();
    let dial = move |address| network::client(&for_members, address, TIMEOUT, Process::Command);
    let token = watch::channel(Token::new(OPERATOR_TOKEN.as_bytes())).1;
    let cluster = Cluster::new(
        dial(Ipv4Addr::LOCALHOST.into()),
        Box::new(dial),
        token,
        None,
    );
    let options = EngineOptions {
        policy: Live::default(),
        prober: super::ejections::prober(world),
        lock_timeout: Live::new(TIMEOUT),
        wall_clock: Arc::new(jiff::Timestamp::default),
    };
    Engine::new(
        Arc::new(cluster),
        Arc::new(Store::empty()),
        Arc::new(Journal::new(Arc::new(Metrics::new()))),
        options,
    )
}

impl World {
    pub fn next_command(&mut self) -> Option<Command> {
        if !std::mem::take(&mut self.commands.is_due) || self.commands.running.is_some() {
            return None;
        }
        let family = self.random.choice(&self.families)?;
        let selected = self
            .random
            .choice(family.members())
            .filter(|_| self.random.bool())
            .map(|id| (family.node, id));
        self.operation(
            if selected.is_some() {
                "purges"
            } else {
                "sweeps"
            },
            || format!("{selected:?}"),
        );
        let is_listed = |node: &str, local: &Local| {
            self.consul
                .entry(node, &local.service.id)
                .is_some_and(|it| it.service.serial == local.service.serial)
        };
        let settled = self
            .consul
            .catalog
            .keys()
            .flat_map(|node| self.consul.instances(node).filter(|it| is_listed(node, it)));
        let command = Command {
            selected,
            began: self.consul.now,
            settled: settled.map(|it| it.service.serial).collect(),
        };
        self.commands.running = Some(command.clone());
        Some(command)
    }

    /// A command is sending this.
    pub fn watch_command(&mut self, agent: usize, request: &Request<Bytes>) {
        let (path, body) = (
            path_of(request),
            serde_json::from_slice::<Value>(request.body()).unwrap_or_default(),
        );
        let text = |value: &Value| value.as_str().unwrap().to_owned();
        let removals = match path.strip_prefix("/v1/agent/service/deregister/") {
            _ if request.method() != Method::PUT => return,
            Some(id) => vec![(AGENTS[agent].to_owned(), id.to_owned())],
            None if path == "/v1/txn" => {
                Vec::from_iter(body.as_array().unwrap().iter().map(|it| {
                    (
                        text(&it["Service"]["Node"]),
                        text(&it["Service"]["Service"]["ID"]),
                    )
                }))
            }
            None => vec![(AGENTS[agent].to_owned(), text(&body["ServiceID"]))],
        };
        for (node, id) in removals {
            match self.justify_command(&node, &id, path == "/v1/txn") {
                Ok(why) => self.tally.add(why),
                Err(why) => self.break_promise(
                    &id[..id.len().min(6)],
                    format!("a command removes {id} on {node}, which {why}"),
                ),
            }
        }
    }

    /// Consul has no check-and-set at an agent, so only what was there before the command is certain.
    fn justify_command(
        &self,
        node: &str,
        id: &str,
        is_in_catalog: bool,
    ) -> Result<&'static str, &'static str> {
        let command = self.commands.running.as_ref().unwrap();
        let settled = || {
            self.consul
                .instances(node)
                .filter(|it| command.settled.contains(&it.service.serial))
        };
        let Some(local) = settled().find(|it| it.service.id == id) else {
            return Ok("commands' removals of what is not settled");
        };
        let root = local
            .service
            .destination
            .as_ref()
            .map_or(id, |(destination, _)| destination);
        let is_other_side = |other: &Local| {
            other.service.id.starts_with(root)
                && other.service.destination.is_some() != local.service.destination.is_some()
        };
        let is_linked =
            settled().any(|other| is_other_side(other) && other.failing_check.is_none());
        let was_away = self
            .consul
            .agent_named(node)
            .is_some_and(|it| it.liveness != Liveness::Running)
            || self
                .processes
                .returned_at
                .get(node)
                .is_some_and(|at| *at + 4 * MOMENT > command.began);
        let has_failed = local.failing_check.is_some()
            || local
                .check
                .as_ref()
                .is_some_and(|it| !it.is_passing || it.changed_at > command.began);
        match &command.selected {
            Some(selected) if (selected.0, &*selected.1) == (node, id) => Ok("purged"),
            Some(selected) if selected.0 != node || !selected.1.starts_with(root) => {
                Err("was not selected")
            }
            // A dead agent keeps what has left the catalog.
            Some(_) if is_linked && !was_away => Err("is still linked to something"),
            Some(_) => Ok("purged as a link"),
            None if is_in_catalog && was_away => Ok("swept from a dead node"),
            None if has_failed && !is_in_catalog => Ok("swept as critical"),
            None if local.service.destination.is_some() && !is_linked => Ok("swept as an orphan"),
            None => Err("is not stale"),
        }
    }

    fn judge_reported_removal(&mut self, command: &Command, node: &str, id: &str) {
        if self
            .consul
            .instances(node)
            .any(|it| it.service.id == id && command.settled.contains(&it.service.serial))
        {
            self.break_promise(
                &id[..id.len().min(6)],
                format!("a command reports {id} on {node} as removed, and it is not gone"),
            );
        }
    }
}
