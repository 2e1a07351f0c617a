//! The suspects on the shim's own agent. The watcher's list of its services serves here too.

use std::time::Duration;

use tokio::time::{Instant, sleep_until};

use super::leftovers::Leftovers;
use super::probes::Probes;
use super::{Look, Source, pause_for, reader};
use crate::consul::Row;
use crate::engine::Engine;
use crate::model::Key;
use crate::rules::suspects::{self, Spared, Suspect};
use crate::rules::zombies::{self, Sign};
use crate::store::Work;
use crate::telemetry::Area;
use crate::triggers::watcher::LatestList;

/// A look goes through every instance and its checks, so a large agent gets fewer.
const PAUSE_FOR_EACH_INSTANCE: Duration = Duration::from_millis(4);

pub(super) struct OwnAgent {
    list: LatestList,
    leftovers: Leftovers,
    /// `None` without `--reap-dead-after`.
    probes: Option<Probes>,
    pause: Duration,
    next_look: Instant,
}

impl OwnAgent {
    pub fn new(engine: &Engine, list: LatestList) -> Self {
        let (reaping, grace) = (&engine.policy.reaping, engine.policy.orphan_grace);
        let pause = pause_for([reaping.dead_after, reaping.replaced_after, Some(grace)].into_iter().flatten());
        let (leftovers, probes) = (Leftovers::default(), reaping.dead_after.map(Probes::new));
        Self { list, leftovers, probes, pause, next_look: Instant::now() }
    }
}

impl Source for OwnAgent {
    const AREA: Area = Area::OwnAgent;

    async fn rest(&mut self) {
        sleep_until(self.next_look).await;
        self.list.mark_unchanged();
        if self.list.changed().await.is_err() {
            // The watcher has ended, as the shim is stopping.
            std::future::pending::<()>().await;
        }
        let instances = self.list.borrow().as_ref().map_or(0, |it| it.rows.len());
        self.next_look = Instant::now() + self.pause.max(PAUSE_FOR_EACH_INSTANCE * instances as u32);
    }

    async fn look(&mut self, engine: &Engine) -> Result<Look, String> {
        let listed = self.list.borrow().clone().ok_or("the agent's services cannot be listed")?;
        let node = engine.cluster.own_node().ok_or("the agent has not said who it is")?;
        let checks = reader(engine).all_agent_checks().await.map_err(|error| error.to_string())?;
        if listed.is_filtered || checks.partial {
            return Err("ACLs hide some of the agent's services from the fallback token".to_owned());
        }
        let (address, leftovers) = self.leftovers.find(engine, &node, &listed).await?;

        let all = zombies::seen(listed.rows.values(), &checks.items);
        let overlaps = engine.read(|tables| zombies::overlaps(&all, address, |row| suspects::registered(tables, row)));
        let mut signs: Vec<(&Row, Sign, Option<Spared>)> = match &mut self.probes {
            Some(probes) => probes.not_listening(engine, &all, address, self.next_look).await,
            None => Vec::new(),
        };
        signs.extend(leftovers.iter().map(|row| (row, Sign::NotOnAgent, None)));
        signs.extend(overlaps.into_iter().filter_map(|(id, sign)| Some((listed.rows.get(id)?, sign, None))));
        signs.extend(all.iter().filter(|it| it.is_critical()).map(|it| (it.row, Sign::Critical, None)));

        let suspect = |(row, sign, spared): (&Row, Sign, Option<Spared>)| {
            let key = Key::watched(&row.instance.id);
            let mut suspect = engine.read(|tables| Suspect::new(&engine.policy, tables, (key, &node), row, sign));
            spared.into_iter().for_each(|why| suspect.spare(why));
            suspect
        };
        let mut suspects: Vec<Suspect> = signs.into_iter().map(suspect).collect();
        // A call through the shim may have overtaken the list.
        suspects.retain(|it| !listed.cursor.saw_register(&it.key));
        // One with a failing check is the agent's to remove now.
        engine.read(|tables| {
            suspects.retain(|it| tables.pending.get(&it.key).is_none_or(|it| it.work != Work::FailingCheck))
        });
        suspects::spare_case_twins(&mut suspects, all.iter().map(|it| &it.row.instance));
        let held = suspects::apply_brake(&mut suspects, all.iter().map(|it| &it.row.instance));
        let brake = held.map(|count| {
            format!("{count} of the agent's {} instances look dead at once, which is more likely an outage", all.len())
        });
        Ok(Look { suspects, brake })
    }
}
