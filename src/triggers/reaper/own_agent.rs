//! The suspects on the shim's own agent. The watcher's list of its services serves here too.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::catalog::Catalog;
use super::definitions::Definitions;
use super::probes::Probes;
use super::source::{Sightings, SuspectSource, pause_for, sleep_unless_reloaded};
use crate::consul::ServiceEntry;
use crate::engine::{Engine, Listed};
use crate::live::Live;
use crate::model::{Instance, Key, NodeName, Probe};
use crate::rules::ejection::ports::PortState;
use crate::rules::life::Life;
use crate::rules::life::endpoints::Machine;
use crate::rules::reaping::suspects::{self, Spared, Suspect};
use crate::rules::reaping::zombies;
use crate::rules::reaping::zombies::Seen;
use crate::rules::restore::links;
use crate::rules::{Finding, Policy};
use crate::store::{Edit, Ejection, EjectionCause, Stage};
use crate::telemetry::{Area, AroundRow};
use crate::triggers::ejector::Refusing;
use crate::triggers::ports::LatestPorts;
use crate::triggers::watcher::WatchersList;

/// A look goes through every instance and its checks, so a large agent gets fewer.
const PAUSE_FOR_EACH_INSTANCE: Duration = Duration::from_millis(4);

type Found<'a> = (&'a ServiceEntry, Finding, Option<Spared>);

pub struct OwnAgent {
    list: WatchersList,
    ports: LatestPorts,
    catalog: Catalog,
    definitions: Definitions,
    probes: Probes,
    next_look: Instant,
}

impl OwnAgent {
    pub fn new(list: WatchersList, ports: LatestPorts, refusing: Refusing) -> Self {
        Self {
            list,
            ports,
            catalog: Catalog::default(),
            definitions: Definitions::default(),
            probes: Probes::new(refusing),
            next_look: Instant::now(),
        }
    }

    /// The engine's last look would spare one whose port is open too, but only by trying it at every turn.
    async fn leftovers(
        &self,
        engine: &Engine,
        listed: &Listed,
        machine: Machine<'_>,
    ) -> Vec<Found<'_>> {
        let mut found = Vec::new();
        for entry in &self.catalog.leftovers {
            let is_heir =
                |other: &ServiceEntry| machine.share_a_port(&other.instance, &entry.instance);
            let is_alive = engine
                .prober
                .is_listening_here(&machine.alive_at(&entry.instance, []))
                .await
                && !listed.entries.values().any(is_heir);
            found.push((
                entry,
                Finding::NotOnAgent,
                is_alive.then_some(Spared::Alive),
            ));
        }
        found
    }

    /// With a record of each, the ejector takes the check out of the catalog, or puts it back on the agent.
    fn adopt_stale_ejections(&self, engine: &Engine) {
        let ejection = Ejection {
            cause: EjectionCause::OutOfSync,
            since: engine.now(),
            token: None,
            is_in_place: false,
            is_suspended: false,
        };
        engine.update(|tables| {
            let keys = self.catalog.still_ejected.iter().map(Key::watched);
            keys.filter(|key| {
                tables.record(key).is_present() && tables.record(key).ejection.is_none()
            })
            .map(|key| Edit::Ejection(Some(ejection.clone().into())).of(&key))
            .collect()
        });
    }
}

impl SuspectSource for OwnAgent {
    const AREA: Area = Area::OwnAgent;

    async fn rest(&mut self, policy: &Live<Arc<Policy>>, has_asked_consul: bool) {
        if has_asked_consul {
            sleep_unless_reloaded(self.next_look, policy).await;
        }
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
        let checks = engine
            .cluster
            .as_the_shim()
            .all_agent_checks()
            .await
            .map_err(|error| error.to_string())?;
        if listed.is_filtered || checks.partial {
            return Err(
                "ACLs hide some of the agent's services from the fallback token".to_owned(),
            );
        }
        self.definitions.note_checks(engine, &listed, &checks.items);
        self.catalog
            .compare(engine, &node, &listed, &checks.items)
            .await?;
        self.adopt_stale_ejections(engine);
        let address = self.catalog.node_address.clone();
        let machine = Machine::of(&address, true, engine.agent_is_on_this_host());
        let ports = self
            .ports
            .borrow()
            .clone()
            .ok_or("the agent's ports have yet to be looked at")?;

        let policy = engine.policy.get();
        let all = zombies::seen(listed.entries.values(), &checks.items);
        let overlaps = engine.read(|tables| {
            zombies::overlaps(&all, &address, |entry| suspects::registered(tables, entry))
        });
        let mut findings = self
            .probes
            .not_listening(engine, &all, machine, &ports, self.next_look)
            .await;
        findings.extend(self.leftovers(engine, &listed, machine).await);
        let out_of_sync = self
            .catalog
            .out_of_sync
            .iter()
            .filter_map(|id| listed.entries.get(id));
        findings.extend(out_of_sync.map(|entry| (entry, Finding::OutOfSync, None)));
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
        let is_a_dead_link = |seen: &&Seen<'_>| {
            let id = &seen.entry.instance.id;
            let port = if *ports.state_of(id) == PortState::Open {
                Probe::Accepted
            } else {
                Probe::Unknown
            };
            seen.life(port) == Life::Dead
                && engine.read(|tables| links::waits_for_partner(tables, &Key::watched(id)))
        };
        findings.extend(
            all.iter()
                .filter(is_a_dead_link)
                .map(|it| (it.entry, Finding::PartnerGone, None)),
        );
        let suspect = |(entry, finding, spared): Found<'_>| {
            let key = Key::watched(&entry.instance.id);
            let mut suspect =
                engine.read(|tables| Suspect::new(&policy, tables, key, &node, entry, finding));
            if let Some(why) = spared {
                suspect.spare(why);
            }
            suspect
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
        let mut if_reaping: Vec<Suspect> = suspects.iter().map(Suspect::if_reaping).collect();
        suspects::apply_brake(&mut if_reaping, all.iter().map(|it| &it.entry.instance));
        suspects
            .iter_mut()
            .zip(if_reaping)
            .for_each(|(suspect, then)| suspect.spared_anyway = then.spared);
        let held = suspects::apply_brake(&mut suspects, all.iter().map(|it| &it.entry.instance));
        let brake = held.map(|count| {
            format!("{count} of the agent's {} instances look dead at once, which is more likely an outage", all.len())
        });
        let is_blind = ports.blind.is_some() && policy.reaping.dead_after.is_none();
        let not_sought = is_blind.then(|| Finding::NotListening(Vec::new()).name());
        Ok(Sightings {
            suspects,
            around_the_shim: Some(around_the_shim(engine, &node, &all)),
            brake,
            not_sought,
        })
    }
}

fn around_the_shim(engine: &Engine, node: &NodeName, all: &[Seen<'_>]) -> Vec<AroundRow> {
    let in_files = engine
        .cluster
        .identity()
        .unwrap_or_default()
        .ids_in_files
        .clone();
    let is_in_a_file = |instance: &Instance| {
        let parent = instance.family_id();
        in_files.contains(if instance.id == parent.nested_sidecar() {
            parent
        } else {
            &instance.id
        })
    };
    let [api, file] = AroundRow::SOURCES;
    let row = |instance: &Instance| AroundRow {
        source: if is_in_a_file(instance) { file } else { api }.to_owned(),
        node: node.to_string(),
        id: instance.id.as_str().to_owned(),
        service: instance.name.clone(),
    };
    engine.read(|tables| {
        let is_around = |seen: &&Seen<'_>| {
            !suspects::is_through_shim(tables, &Key::watched(&seen.entry.instance.id), seen.entry)
        };
        all.iter()
            .filter(is_around)
            .map(|seen| row(&seen.entry.instance))
            .collect()
    })
}
