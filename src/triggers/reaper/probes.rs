//! Which of the agent's instances are not listening. The host's table says so for most,
//! and with `--reap-dead-after` the others are probed.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use futures_util::{StreamExt, stream};
use tokio::time::{Instant, sleep_until};

use crate::consul::ServiceEntry;
use crate::engine::Engine;
use crate::model::{Endpoint, Id, Probe};
use crate::rules::Finding;
use crate::rules::ejection::ports::PortState;
use crate::rules::life::endpoints::Machine;
use crate::rules::reaping::suspects::{self, Spared};
use crate::rules::reaping::zombies::Seen;
use crate::triggers::ejector::Refusing;
use crate::triggers::ports::Ports;

/// Between two probes of an instance that is no suspect: half of `--reap-dead-after`, or at most this.
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// A new instance is probed at every look for this long, until it first accepts.
const STARTS_WITHIN: Duration = Duration::from_secs(60);
/// The last probe before a removal waits behind these.
const AT_ONCE: usize = 32;
/// For a look to start its probes in, even if it is late.
const LEAST_TIME: Duration = Duration::from_secs(1);

pub(super) struct Probes {
    ports: BTreeMap<Id, Port>,
    refusing: Refusing,
}

struct Port {
    endpoints: Vec<Endpoint>,
    known_since: Instant,
    /// The host's table has shown it open, so it is never dialled here.
    is_in_table: bool,
    latest: Option<(Probe, Instant)>,
    has_listened: bool,
    suspect_since: Option<Instant>,
}

impl Probes {
    pub fn new(refusing: Refusing) -> Self {
        Self {
            ports: BTreeMap::new(),
            refusing,
        }
    }

    /// Starts the probes that are due, as far as their rate allows before `deadline`.
    pub async fn not_listening<'a>(
        &mut self,
        engine: &Engine,
        all: &[Seen<'a>],
        machine: Machine<'_>,
        table: &Ports,
        deadline: Instant,
    ) -> Vec<(&'a ServiceEntry, Finding, Option<Spared>)> {
        let dead_after = engine.policy.get().reaping.dead_after;
        self.follow(engine, all, machine, table);
        match dead_after {
            Some(dead_after) => {
                self.probe_due(
                    engine,
                    dead_after,
                    deadline.max(Instant::now() + LEAST_TIME),
                )
                .await
            }
            None => self.ports.retain(|_, port| port.is_in_table),
        }
        let oldest_probe = self
            .ports
            .values()
            .map(|port| port.latest.map(|(_, at)| at))
            .min()
            .flatten();
        let mut found = Vec::new();
        let mut refusing = BTreeSet::new();
        for seen in all {
            let id = &seen.entry.instance.id;
            let Some(port) = self.ports.get_mut(id) else {
                continue;
            };
            let Some((probe, at)) = port.latest else {
                continue;
            };
            if probe == Probe::Accepted && !std::mem::replace(&mut port.has_listened, true) {
                engine.update(|tables| suspects::note_listening(tables, seen.entry));
            }
            if !seen.is_not_listening(probe, port.has_listened) {
                port.suspect_since = None;
                continue;
            }
            if probe == Probe::Refused && port.has_listened && !port.is_in_table {
                refusing.insert(id.clone());
            }
            let since = *port.suspect_since.get_or_insert(at);
            let is_early = dead_after.is_some_and(|grace| since.elapsed() >= grace)
                && oldest_probe < Some(since);
            let spared = (probe == Probe::Silent)
                .then_some(Spared::Silent)
                .or(is_early.then_some(Spared::Probing));
            found.push((
                seen.entry,
                Finding::NotListening(port.endpoints.clone()),
                spared,
            ));
        }
        self.refusing.send_replace(refusing);
        found
    }

    fn follow(&mut self, engine: &Engine, all: &[Seen], machine: Machine<'_>, table: &Ports) {
        let mut earlier = std::mem::take(&mut self.ports);
        let now = Instant::now();
        for seen in all.iter().filter(|seen| seen.is_worth_probing()) {
            let id = &seen.entry.instance.id;
            let endpoints = seen.endpoints(machine);
            let in_table = match table.state_of(id) {
                _ if endpoints.is_empty() => continue,
                PortState::Open | PortState::Taken => Some(Probe::Accepted),
                PortState::Closed { .. } => Some(Probe::Refused),
                PortState::Unknown | PortState::NeverOpen => None,
            };
            let known = earlier
                .remove(id)
                .filter(|port| port.endpoints == endpoints);
            let mut port = known.unwrap_or_else(|| Port {
                endpoints,
                known_since: now,
                is_in_table: false,
                latest: None,
                has_listened: engine.read(|tables| suspects::has_listened(tables, seen.entry)),
                suspect_since: None,
            });
            port.is_in_table = in_table.is_some();
            port.has_listened |= port.is_in_table;
            port.latest = in_table.map(|probe| (probe, now)).or(port.latest);
            self.ports.insert(id.clone(), port);
        }
    }

    async fn probe_due(&mut self, engine: &Engine, dead_after: Duration, deadline: Instant) {
        let pause = (dead_after / 2).min(LONGEST_PAUSE);
        let is_due = |port: &&mut Port| {
            let is_starting = !port.has_listened && port.known_since.elapsed() < STARTS_WITHIN;
            is_starting
                || port.suspect_since.is_some()
                || port.latest.is_none_or(|(_, at)| at.elapsed() >= pause)
        };
        let mut due: Vec<&mut Port> = self
            .ports
            .values_mut()
            .filter(|port| !port.is_in_table)
            .filter(is_due)
            .collect();
        due.sort_by_key(|it| it.latest.map(|(_, at)| at));
        let in_time = stream::iter(due).take_until(sleep_until(deadline));
        in_time
            .for_each_concurrent(AT_ONCE, |port| port.probe(engine))
            .await;
    }
}

impl Port {
    async fn probe(&mut self, engine: &Engine) {
        self.latest = Some((engine.prober.probe(&self.endpoints).await, Instant::now()));
    }
}
