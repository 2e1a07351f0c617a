//! The suspects on the shim's own agent. The watcher's list of its services serves here too.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::leftovers::Leftovers;
use super::probes::Probes;
use super::source::{Sightings, SuspectSource, pause_for, reader, sleep_unless_reloaded};
use crate::consul::ServiceEntry;
use crate::engine::Engine;
use crate::live::Live;
use crate::model::Key;
use crate::rules::reaping::suspects::{self, Spared, Suspect};
use crate::rules::reaping::zombies::{self};
use crate::rules::{Finding, Policy};
use crate::store::Stage;
use crate::telemetry::Area;
use crate::triggers::watcher::WatchersList;

/// A look goes through every instance and its checks, so a large agent gets fewer.
const PAUSE_FOR_EACH_INSTANCE: Duration = Duration::from_millis(4);

pub(super) struct OwnAgent {
    list: WatchersList,
    leftovers: Leftovers,
    probes: Probes,
    next_look: Instant,
}

impl OwnAgent {
    pub fn new(list: WatchersList) -> Self {
        Self {
            list,
            leftovers: Leftovers::default(),
            probes: Probes::default(),
            next_look: Instant::now(),
        }
    }
}

impl SuspectSource for OwnAgent {
    const AREA: Area = Area::OwnAgent;

    async fn rest(&mut self, policy: &Live<Arc<Policy>>) {
        sleep_unless_reloaded(self.next_look, policy).await;
        self.list.mark_unchanged();
        if self.list.changed().await.is_err() {
            // The watcher has ended, as the shim is stopping.
            std::future::pending::<()>().await;
        }
        let instances = self.list.borrow().as_ref().map_or(0, |it| it.entries.len());
        let Policy {
            reaping,
            orphan_grace,
            ..
        } = &*policy.get();
        let pause = pause_for(
            [
                reaping.dead_after,
                reaping.replaced_after,
                Some(*orphan_grace),
            ]
            .into_iter()
            .flatten(),
        );
        self.next_look = Instant::now() + pause.max(PAUSE_FOR_EACH_INSTANCE * instances as u32);
    }

    async fn look(&mut self, engine: &Engine) -> Result<Sightings, String> {
        let listed = self
            .list
            .borrow()
            .clone()
            .ok_or("the agent's services cannot be listed")?;
        let node = engine
            .cluster
            .own_node()
            .ok_or("the agent has not said who it is")?;
        let checks = reader(engine)
            .all_agent_checks()
            .await
            .map_err(|error| error.to_string())?;
        if listed.is_filtered || checks.partial {
            return Err(
                "ACLs hide some of the agent's services from the fallback token".to_owned(),
            );
        }
        let (address, leftovers) = self.leftovers.find(engine, &node, &listed).await?;

        let policy = engine.policy.get();
        let all = zombies::seen(listed.entries.values(), &checks.items);
        let overlaps = engine.read(|tables| {
            zombies::overlaps(&all, address, |entry| suspects::registered(tables, entry))
        });
        let mut findings: Vec<(&ServiceEntry, Finding, Option<Spared>)> =
            match policy.reaping.dead_after {
                Some(dead_after) => {
                    self.probes
                        .not_listening(engine, dead_after, &all, address, self.next_look)
                        .await
                }
                None => {
                    self.probes = Probes::default();
                    Vec::new()
                }
            };
        findings.extend(
            leftovers
                .iter()
                .map(|entry| (entry, Finding::NotOnAgent, None)),
        );
        findings.extend(
            overlaps
                .into_iter()
                .filter_map(|(id, finding)| Some((listed.entries.get(id)?, finding, None))),
        );
        findings.extend(
            all.iter()
                .filter(|it| it.is_critical())
                .map(|it| (it.entry, Finding::Critical, None)),
        );
        let suspect = |(entry, finding, spared): (&ServiceEntry, Finding, Option<Spared>)| {
            let key = Key::watched(&entry.instance.id);
            let suspect =
                engine.read(|tables| Suspect::new(&policy, tables, key, &node, entry, finding));
            Suspect {
                spared: suspect.spared.or(spared),
                ..suspect
            }
        };
        let mut suspects: Vec<Suspect> = findings.into_iter().map(suspect).collect();
        // A call through the shim may have overtaken the list.
        suspects.retain(|it| !listed.cursor.saw_register(&it.key));
        // One with a failing check is the agent's to remove now.
        engine.read(|tables| {
            suspects.retain(|it| {
                tables
                    .removal(&it.key)
                    .is_none_or(|removal| removal.stage != Stage::FailingCheck)
            })
        });
        suspects::spare_case_twins(&mut suspects, all.iter().map(|it| &it.entry.instance));
        let held = suspects::apply_brake(&mut suspects, all.iter().map(|it| &it.entry.instance));
        let brake = held.map(|count| {
            format!("{count} of the agent's {} instances look dead at once, which is more likely an outage", all.len())
        });
        Ok(Sightings { suspects, brake })
    }
}
