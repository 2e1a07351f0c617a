//! Follows a play, and notes to which instances each of the judge's exceptions applies.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::time::Duration;

use super::apps::{App, Call, EXTERNAL, Way};
use super::judge::{Exception, Facts, Name};
use crate::clock::Moment;
use crate::consul::Verdict;
use crate::engine::Engine;
use crate::model::{Id, Key};
use crate::rules::restore::LATELY;
use crate::simulator::world::{AGENTS, World};

#[derive(Default)]
pub struct Exceptions {
    /// Each applies until its instance is registered again, and so has the `registered_at` of its calm.
    standing: BTreeMap<(Name, Exception), u32>,
    new: BTreeSet<(Name, Exception)>,
    shims_time: Option<Moment>,
    has_clock_jumped: bool,
    seen_open: BTreeSet<String>,
    /// Deregisters of nested sidecars and of IDs that the shim does not know, until Consul answers them.
    unanswered: BTreeSet<String>,
    /// Those that the agent has kept through a deregister.
    kept: BTreeSet<String>,
    /// Since its agent last had it at the end of a calm, it or its link has been down, or has made a call.
    interrupted: BTreeSet<String>,
}

fn agent_has(world: &World, id: &str) -> bool {
    world.consul.agents[0].services.contains_key(id)
}

fn key(id: &str) -> Key {
    Key::watched(&Id::new(id).unwrap())
}

impl Exceptions {
    fn add(&mut self, id: &str, exception: Exception) {
        self.new.insert(((AGENTS[0], id.to_owned()), exception));
    }

    fn add_late_deregister(&mut self, id: &str) {
        self.add(id, Exception::LateDeregister);
        self.add(&format!("{id}-sidecar-proxy"), Exception::LateDeregister);
    }

    /// At each tick. There is no engine while the shim is down.
    pub fn look(&mut self, engine: Option<&Engine>, apps: &[App], world: &World) {
        self.kept.retain(|id| agent_has(world, id));
        let Some(engine) = engine else {
            let changing_hands = apps.iter().filter(|app| app.awaits_a_squatter());
            return changing_hands
                .for_each(|app| self.add(&app.service.id, Exception::UnclearPort));
        };
        let before = self.shims_time.replace(engine.now());
        self.has_clock_jumped |=
            before.is_some_and(|before| before.age(engine.now()) >= LATELY * 9 / 10);
        let host = world.consul.agents[0].node_address().into();
        for member in apps.iter().flat_map(App::members) {
            let is_on_record = || {
                let port = Key::of_port(SocketAddr::new(host, member.port as u16));
                engine.read(|tables| {
                    tables
                        .ports
                        .get(&port)
                        .is_some_and(|port| port.was_open_for(&member.id))
                })
            };
            if member.is_running && !self.seen_open.contains(&member.id) && is_on_record() {
                self.seen_open.insert(member.id.clone());
            }
        }
    }

    pub fn note_deed(&mut self, app: &App) {
        let pair = || app.sidecar.iter().chain([&app.service]);
        if pair().any(|side| !side.is_alive()) || !app.calls.is_empty() {
            self.interrupted.extend(pair().map(|side| side.id.clone()));
        }
        if app.shares_its_port() {
            self.add(&app.service.id, Exception::UnclearPort);
        }
        if let Some(sidecar) = app
            .sidecar
            .as_ref()
            .filter(|_| app.is_nested() && !app.service.is_alive())
        {
            self.add(&sidecar.id, Exception::NestedSidecar);
        }
    }

    /// Only in a calm is the shim sure to look before the next wipe.
    pub fn note_direct_call(&mut self, call: &Call, is_calm: bool, world: &World) {
        let is_passing = |id: &str| {
            world.consul.agents[0]
                .services
                .get(id)
                .is_some_and(|it| it.is_passing())
        };
        if let Some(id) = call.deregisters().filter(|id| !is_calm || !is_passing(id)) {
            self.add(id, Exception::UnseenDeregister);
        }
    }

    pub fn note_operators_call(&mut self, id: &str, engine: Option<&Engine>) {
        if engine.is_some_and(|engine| {
            engine.read(|tables| !tables.record(&key(id)).unanswered.is_empty())
        }) {
            self.add(id, Exception::UnseenDeregister);
        }
    }

    pub fn note_call_through_shim(&mut self, call: &Call, engine: &Engine) {
        let is_beyond_restoring = |id: &&str| {
            id.ends_with("-sidecar-proxy")
                || engine.read(|tables| tables.record(&key(id)).instance.is_none())
        };
        self.unanswered.extend(
            call.deregisters()
                .filter(is_beyond_restoring)
                .map(str::to_owned),
        );
    }

    pub fn note_answer(&mut self, app: &App, verdict: Option<Verdict>, world: &World) {
        let call = &app.calls[0];
        for dead in app
            .members()
            .filter(|member| !member.is_running && call.registers(member))
        {
            self.add(&dead.id, Exception::UnclearPort);
        }
        let Some(id) = call.deregisters().filter(|_| call.way == Way::ThroughShim) else {
            return;
        };
        if self.unanswered.remove(id) && verdict.is_none() {
            self.add_late_deregister(id);
        }
        let failed_at = world.consul.agents[0].failed_at;
        let has_just_failed =
            failed_at.is_some_and(|at| world.consul.now < at + Duration::from_secs(1));
        match verdict.filter(|_| agent_has(world, id)) {
            Some(Verdict::Unknown) => self.add(id, Exception::LostInReload),
            Some(Verdict::Accepted) if has_just_failed => self.add(id, Exception::LostInReload),
            Some(Verdict::Accepted) => drop(self.kept.insert(id.to_owned())),
            _ => {}
        }
    }

    /// Its removal of a namesake may be on its way still.
    pub fn note_unfinished_repair(&mut self, app: &App) {
        let namesake = (EXTERNAL, app.service.id.clone());
        self.new.insert((namesake, Exception::LateDeregister));
    }

    pub fn note_kill(&mut self, world: &World) {
        for id in std::mem::take(&mut self.unanswered) {
            self.new
                .insert(((EXTERNAL, id.clone()), Exception::LateDeregister));
            self.add_late_deregister(&id);
        }
        for id in std::mem::take(&mut self.kept)
            .into_iter()
            .filter(|id| agent_has(world, id))
        {
            self.add(&id, Exception::LostInReload);
        }
    }

    pub fn frozen(
        &mut self,
        served: &BTreeSet<Name>,
        apps: &[App],
        world: &World,
    ) -> BTreeSet<Name> {
        let is_frozen = |(node, id): &&Name| {
            *node == AGENTS[0] && !agent_has(world, id) && self.interrupted.contains(id)
        };
        let frozen = served.iter().filter(is_frozen).cloned().collect();
        let is_down = |id: &String| {
            apps.iter()
                .flat_map(App::members)
                .any(|it| it.id == *id && !it.is_alive())
        };
        self.interrupted
            .retain(|id| !agent_has(world, id) || is_down(id));
        frozen
    }

    pub fn at_end_of_calm(
        &mut self,
        facts: &BTreeMap<Name, Facts>,
        served: &BTreeSet<Name>,
    ) -> BTreeSet<(Name, Exception)> {
        if std::mem::take(&mut self.has_clock_jumped) {
            let unserved = facts.keys().filter(|name| !served.contains(name));
            self.new
                .extend(unserved.map(|name| (name.clone(), Exception::ClockJump)));
        }
        self.standing
            .retain(|(name, _), registered_at| facts[name].registered_at == *registered_at);
        for (name, exception) in std::mem::take(&mut self.new) {
            let registered_at = facts.get(&name).map(|facts| facts.registered_at);
            self.standing
                .extend(registered_at.map(|at| ((name, exception), at)));
        }
        let unseen = facts.keys().filter(|(_, id)| !self.seen_open.contains(id));
        self.standing
            .keys()
            .cloned()
            .chain(unseen.map(|name| (name.clone(), Exception::UnclearPort)))
            .collect()
    }
}
