//! Which of the agent's instances to probe at each look, and what their probes have shown.

use std::collections::BTreeMap;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use tokio::time::{Instant, sleep_until};

use crate::consul::ServiceEntry;
use crate::engine::Engine;
use crate::model::{Endpoint, Id, Probe};
use crate::rules::Finding;
use crate::rules::reaping::suspects::{self, Spared};
use crate::rules::reaping::zombies::Seen;

/// Between two probes of an instance that is no suspect: half of `--reap-dead-after`, or at most this.
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// A new instance is probed at every look for this long, until it first accepts.
const STARTS_WITHIN: Duration = Duration::from_secs(60);
/// The last probe before a removal waits behind these.
const AT_ONCE: usize = 32;
/// For a look to start its probes in, even if it is late.
const LEAST_TIME: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Probes {
    ports: BTreeMap<Id, Port>,
}

struct Port {
    endpoint: Endpoint,
    known_since: Instant,
    latest: Option<(Probe, Instant)>,
    has_listened: bool,
    suspect_since: Option<Instant>,
}

impl Probes {
    /// Starts the probes that are due, as far as their rate allows before `deadline`.
    pub async fn not_listening<'a>(
        &mut self,
        engine: &Engine,
        dead_after: Duration,
        all: &[Seen<'a>],
        node_address: &str,
        deadline: Instant,
    ) -> Vec<(&'a ServiceEntry, Finding, Option<Spared>)> {
        self.follow(engine, all, node_address);
        self.probe_due(
            engine,
            dead_after,
            deadline.max(Instant::now() + LEAST_TIME),
        )
        .await;
        let oldest_probe = self
            .ports
            .values()
            .map(|it| it.latest.map(|(_, at)| at))
            .min()
            .flatten();
        let mut found = Vec::new();
        for seen in all {
            let Some(port) = self.ports.get_mut(&seen.entry.instance.id) else {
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
            let since = *port.suspect_since.get_or_insert(at);
            let is_early = since.elapsed() >= dead_after && oldest_probe < Some(since);
            let spared = (probe == Probe::Silent)
                .then_some(Spared::Silent)
                .or(is_early.then_some(Spared::Probing));
            found.push((
                seen.entry,
                Finding::NotListening(port.endpoint.clone()),
                spared,
            ));
        }
        found
    }

    fn follow(&mut self, engine: &Engine, all: &[Seen], node_address: &str) {
        let (mut earlier, is_local) = (
            std::mem::take(&mut self.ports),
            engine.cluster.agent.address().is_on_this_host(),
        );
        for seen in all.iter().filter(|it| it.is_worth_probing()) {
            let (id, Some(endpoint)) = (
                &seen.entry.instance.id,
                seen.endpoint(node_address, is_local),
            ) else {
                continue;
            };
            let port = earlier
                .remove(id)
                .filter(|it| it.endpoint == endpoint)
                .unwrap_or_else(|| {
                    let has_listened =
                        engine.read(|tables| suspects::has_listened(tables, seen.entry));
                    Port {
                        endpoint,
                        known_since: Instant::now(),
                        latest: None,
                        has_listened,
                        suspect_since: None,
                    }
                });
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
        let mut due: Vec<&mut Port> = self.ports.values_mut().filter(is_due).collect();
        due.sort_by_key(|it| it.latest.map(|(_, at)| at));
        let in_time = stream::iter(due).take_until(sleep_until(deadline));
        in_time
            .for_each_concurrent(AT_ONCE, |port| port.probe(engine))
            .await;
    }
}

impl Port {
    async fn probe(&mut self, engine: &Engine) {
        self.latest = Some((engine.prober.probe(&self.endpoint).await, Instant::now()));
    }
}
