//! Looks for instances that have died without a deregister. It counts them all, and
//! queues those whose time is up. The engine then looks once more before each goes.

mod catalog;
mod dead_nodes;
mod definitions;
mod own_agent;
mod probes;
mod source;

use std::sync::Arc;

use tokio_util::task::TaskTracker;

use self::dead_nodes::DeadNodes;
pub(super) use self::own_agent::OwnAgent;
use self::source::{Sightings, SuspectSource};
use super::schedule::{self, Attempts};
use super::suspects::SuspectQueue;
use crate::engine::{Engine, Queue};
use crate::model::Scope;
use crate::rules::life::absence::Lists;
use crate::rules::reaping::suspects::{Spared, Suspect};
use crate::rules::{Finding, Policy};
use crate::telemetry::{Findings, SuspectRow};

pub(super) async fn run(engine: Arc<Engine>, own_agent: OwnAgent, tasks: TaskTracker) {
    tokio::join!(biased; watch(own_agent, &engine, &tasks), watch(DeadNodes::default(), &engine, &tasks));
}

async fn watch<S: SuspectSource>(mut source: S, engine: &Arc<Engine>, tasks: &TaskTracker) {
    let suspects = SuspectQueue::new(engine);
    let looks = async {
        let mut restarts_before = 0;
        let mut has_asked_consul = false;
        loop {
            source.rest(&engine.policy, has_asked_consul).await;
            let blindness = engine.cannot_see_own_agent();
            has_asked_consul = blindness.is_none();
            let look = match blindness {
                Some(cause) => Err(cause),
                None => source.look(engine).await,
            };
            let unknown = look.as_ref().err().cloned();
            let Sightings {
                suspects: mut found,
                around_the_shim,
                brake,
                not_sought,
            } = look.unwrap_or_default();
            let restarts = engine.with_upstreams_lists(&Scope::default(), Lists::restarts);
            if std::mem::replace(&mut restarts_before, restarts) != restarts {
                suspects.restart_timers();
            }
            suspects.update(&mut found);
            let findings = Findings {
                has_looked: true,
                around_the_shim,
                rows: rows(found, suspects.queue(), &engine.policy.get()),
                not_sought,
                brake,
                unknown,
            };
            engine
                .suspects
                .publish(S::AREA, findings, engine.policy.get().reaping.is_on());
        }
    };
    tokio::join!(biased; looks, schedule::run(suspects.clone(), tasks));
}

/// One for each instance, under the first of its findings.
fn rows(mut suspects: Vec<Suspect>, queue: &Queue, policy: &Policy) -> Vec<SuspectRow> {
    // One look also shows a difference for what has just been registered, or unloaded by a reload.
    suspects.retain(|suspect| {
        !matches!(suspect.finding, Finding::NotOnAgent | Finding::OutOfSync)
            || !suspect.held_for.is_zero()
    });
    suspects.sort_by_cached_key(|suspect| {
        (
            suspect.node.clone(),
            suspect.key.id.clone(),
            suspect.finding.rank(),
        )
    });
    suspects.dedup_by(|later, first| later.key == first.key);
    if policy.is_paused() {
        for suspect in &mut suspects {
            suspect.spared.get_or_insert(Spared::Paused);
        }
    }
    let row = |suspect: Suspect| SuspectRow {
        reason: suspect.finding.name().into(),
        error: queue.wait_of(&suspect.key).and_then(|wait| wait.cause()),
        if_reaping: matches!(suspect.spared, Some(Spared::ReapingOff | Spared::Paused))
            .then(|| suspect.spared_anyway.map_or("goes", Into::into).to_owned()),
        seconds_left: suspect.time_left(policy).map(|left| left.as_secs()),
        node: suspect.node.to_string(),
        id: suspect.key.id.as_str().to_owned(),
        service: suspect.entry.instance.name,
        seconds: suspect.held_for.as_secs(),
        spared: suspect.spared.map(|why| <&str>::from(why).into()),
    };
    suspects.into_iter().map(row).collect()
}
