//! Plays a seed's bursts, each followed by a calm.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use fastrand::Rng;
use http::Request;
use jiff::SignedDuration;
use parking_lot::Mutex;
use serde_json::json;
use tokio::sync::oneshot;
use tokio::time::sleep;
use tokio_util::task::TaskTracker;

use super::apps::{App, EXTERNAL, Way};
use super::exceptions::Exceptions;
use super::judge::{Calm, Name};
use super::script::{self, APPS, Burst, Step};
use crate::consul::{self, Reply, Verdict, write::Route};
use crate::engine::{Answer, Engine};
use crate::model::Id;

use crate::simulator::consul::Liveness;
use crate::simulator::network::CallNumber;
use crate::simulator::run::{add_log_to_history, boot, count_panics, run_one_life};
use crate::simulator::world::{AGENTS, Shared, Variant, World};
use crate::triggers::heartbeat::{self, Heartbeat};
use crate::triggers::request::{self, CallersWrite};
use crate::triggers::{self, Monitor};

const BURSTS: u32 = 6;
const TICK: Duration = Duration::from_millis(200);
/// In ticks. Counted from the start of the burst, so that both plays repeat a call at the same moment.
const RETRY_EVERY: u32 = 5;
/// From when the last call has been answered.
const OPERATOR_ACTS_AFTER: Duration = Duration::from_secs(25);
const SHORT_CALM: Duration = Duration::from_secs(36);
const LONG_CALM: Duration = Duration::from_secs(125);

struct Play {
    random: Rng,
    apps: Vec<App>,
    burst: Burst,
    steps: VecDeque<(Duration, Step)>,
    /// Since the burst began, and then since its last call was answered.
    elapsed: Duration,
    is_calm: bool,
    calms: Vec<Calm>,
    exceptions: Exceptions,
    /// Counted in ticks, so that both plays get the same faults however the shim's calls shift the clock.
    ticks: u32,
    burst_began_at: u32,
    agent_stopped_at: u32,
    reload_ends_at: u32,
}

pub fn without_shim(seed: u64, variant: Variant) -> Vec<Calm> {
    let mut world = World::new(seed, variant);
    let mut play = Play::new(seed, &mut world);
    while !play.is_over() {
        world.consul.now += TICK;
        play.tick(&mut world, None);
        for app in 0..APPS {
            while play.is_due(app) {
                play.call_directly(app, &mut world);
            }
        }
    }
    play.calms
}

pub fn with_shim(seed: u64, variant: Variant) -> (World, Vec<Calm>) {
    let mut world = World::new(seed, variant);
    let play = Arc::new(Mutex::new(Play::new(seed, &mut world)));
    let (world, panics) = (Arc::new(Mutex::new(world)), count_panics());
    let log = variant.keeps_history.then(|| add_log_to_history(&world));
    while !play.lock().is_over() {
        run_one_life(&world, live(&world, &play));
        let (world, play) = (&mut *world.lock(), &mut *play.lock());
        play.apps
            .iter_mut()
            .for_each(|app| app.is_waiting_for_answer = false);
        if !world.is_shim_running {
            world.tally.add("shim kills");
            play.exceptions.note_kill(world);
            world.note(|| "the shim is killed".to_owned());
            for _ in 0..world.random.u8(..25) {
                world.consul.now += TICK;
                play.tick(world, None);
                play.make_direct_calls(world);
            }
        }
    }
    drop(log);
    assert_eq!(count_panics(), panics, "a task has panicked");
    let calms = std::mem::take(&mut play.lock().calms);
    (Arc::into_inner(world).unwrap().into_inner(), calms)
}

async fn live(world: &Shared, play: &Arc<Mutex<Play>>) {
    let disk = world.lock().disk.clone();
    let (engine, tasks) = (boot(world, &disk), TaskTracker::new());
    let starting = triggers::start(
        &engine,
        Monitor::new(engine.clone(), Box::new(drop)),
        &tasks,
    );
    let is_ready = Mutex::new(false);
    let ticks = async {
        for tick in 0.. {
            sleep(TICK).await;
            let (mut now, mut playing) = (world.lock(), play.lock());
            now.now();
            playing.tick(&mut now, Some(&engine));
            playing.make_direct_calls(&mut now);
            if playing.is_over() {
                return;
            }
            for app in (0..APPS).filter(|_| *is_ready.lock()) {
                if playing.is_due(app) {
                    playing.apps[app].is_waiting_for_answer = true;
                    tasks.spawn(call_through_shim(
                        world.clone(),
                        play.clone(),
                        engine.clone(),
                        app,
                    ));
                }
                let service = &playing.apps[app].service;
                let agent = &now.consul.agents[0];
                let is_refused = agent.liveness == Liveness::Running
                    && agent
                        .services
                        .get(&service.id)
                        .is_none_or(|it| !it.is_loaded(now.consul.now));
                if tick % 10 == 0 && service.sends_heartbeats() && is_refused {
                    tasks.spawn(send_heartbeat(
                        engine.clone(),
                        service.id.clone(),
                        now.tokens.last().unwrap().clone(),
                    ));
                }
            }
        }
    };
    let run = async {
        let _loops = starting.await;
        *is_ready.lock() = true;
        std::future::pending().await
    };
    tokio::select! { biased; () = run => {}, () = ticks => {} }
}

/// Makes the app's calls one after another, as far as they go through the shim and are answered.
async fn call_through_shim(world: Shared, play: Arc<Mutex<Play>>, engine: Arc<Engine>, app: usize) {
    let call = play.lock().apps[app].calls[0].clone();
    play.lock()
        .exceptions
        .note_call_through_shim(&call, &engine);
    let mut request = call.request(&world.lock());
    request.extensions_mut().insert(CallNumber(usize::MAX));
    let (responder, answered) = oneshot::channel();
    let listen = async {
        let outcome: crate::engine::Outcome = answered.await.unwrap();
        let verdict = match &outcome.answer {
            Answer::PassThrough(reply) => Some(reply.verdict()),
            answer => answer.is_success().then_some(Verdict::Accepted),
        };
        let (world, play) = (&mut *world.lock(), &mut *play.lock());
        world.now();
        world.note(|| {
            format!(
                "  {}: {verdict:?} {}",
                play.apps[app].service.id, outcome.summary
            )
        });
        if outcome.summary.to_string().contains("partial") {
            play.exceptions.note_unfinished_repair(&play.apps[app]);
        }
        play.note_answer(app, verdict, world);
    };
    tokio::join!(biased; request::handle(&engine, as_callers_write(request), responder), listen);
}

fn as_callers_write(request: Request<Bytes>) -> CallersWrite {
    let (head, body) = request.into_parts();
    CallersWrite {
        route: Route::of(head.uri.path()).unwrap(),
        token: consul::token_of(&head),
        scope: consul::scope_of(&head),
        origin: Vec::new(),
        sender: Default::default(),
        forwarded_to: None,
        is_abandoned: false,
        request: Request::from_parts(head, body),
    }
}

/// The model keeps a TTL passing by itself, so only a heartbeat that it would refuse is sent.
async fn send_heartbeat(engine: Arc<Engine>, id: String, token: String) {
    let (check, token) = (
        Id::new(&format!("service:{id}")).unwrap(),
        consul::Token::new(token.as_bytes()),
    );
    if heartbeat::may_restore(&engine, &check) {
        heartbeat::restore(
            &engine,
            Heartbeat {
                check,
                token,
                scope: Default::default(),
                sender: Default::default(),
            },
        )
        .await;
    }
}

impl Play {
    fn new(seed: u64, world: &mut World) -> Self {
        let mut random = Rng::with_seed(seed);
        let mut apps = Vec::from_iter((0..APPS).map(|number| App::new(number, &mut random)));
        for app in &mut apps {
            if app.service.way == Way::InAFile {
                world.consul.add_to_files(0, &app.service.body);
                app.take_the_port(world);
            }
            if app.namesake_is_removed.is_some() {
                world.put_directly(
                    EXTERNAL,
                    json!({ "ID": app.service.id, "Name": "namesake" }),
                    "root",
                );
            }
        }
        let burst = script::burst(&mut random);
        let steps = burst.steps.clone().into();
        Self {
            random,
            apps,
            burst,
            steps,
            elapsed: Duration::ZERO,
            is_calm: false,
            calms: Vec::new(),
            exceptions: Exceptions::default(),
            ticks: 0,
            burst_began_at: 0,
            agent_stopped_at: 0,
            reload_ends_at: 0,
        }
    }

    fn is_over(&self) -> bool {
        self.calms.len() >= BURSTS as usize
    }

    fn is_reloading(&self) -> bool {
        self.ticks < self.reload_ends_at
    }

    fn is_due(&self, app: usize) -> bool {
        let app = &self.apps[app];
        !app.calls.is_empty() && !app.is_waiting_for_answer && app.next_call_at <= self.ticks
    }

    fn make_direct_calls(&mut self, world: &mut World) {
        for app in 0..APPS {
            while self.is_due(app) && self.apps[app].calls[0].way == Way::Direct {
                self.call_directly(app, world);
            }
        }
    }

    fn call_directly(&mut self, app: usize, world: &mut World) {
        let (request, agent) = (
            self.apps[app].calls[0].request(world),
            &world.consul.agents[0],
        );
        // Consul loses a deregister during a reload, and the two plays would not reach that at the same moment.
        let is_in_reload = self.is_reloading() || agent.failed_at.is_some();
        let has_to_wait = agent.liveness != Liveness::Running
            || is_in_reload && self.apps[app].calls[0].way == Way::Direct;
        self.exceptions
            .note_direct_call(&self.apps[app].calls[0], self.is_calm, world);
        let reply = (!has_to_wait)
            .then(|| world.consul.handle(0, &request, false).ok())
            .flatten();
        let verdict = reply.map(|reply| Reply(reply).verdict());
        world.note(|| {
            format!(
                "  directly: {} -> {verdict:?}",
                crate::simulator::calls::readable(&request)
            )
        });
        self.note_answer(app, verdict, world);
    }

    /// `None` if Consul has not answered.
    fn note_answer(&mut self, app: usize, verdict: Option<Verdict>, world: &World) {
        let app = &mut self.apps[app];
        let is_agent_away = matches!(
            world.consul.agents[0].liveness,
            Liveness::Crashed | Liveness::Left
        );
        // A paused agent takes a waiting call as soon as it runs again.
        let is_agent_paused = world.consul.agents[0].liveness == Liveness::Paused;
        app.is_waiting_for_answer = false;
        self.exceptions.note_answer(app, verdict, world);
        if verdict.is_some_and(|it| it != Verdict::Trouble)
            || app.calls[0].gives_up && is_agent_away
        {
            app.calls.pop_front();
        } else if app.calls[0].way == Way::Direct || is_agent_paused {
            app.next_call_at = self.ticks + 1;
        } else {
            app.next_call_at =
                self.ticks + RETRY_EVERY - (self.ticks - self.burst_began_at) % RETRY_EVERY;
        }
    }

    fn tick(&mut self, world: &mut World, engine: Option<&Engine>) {
        self.elapsed += TICK;
        self.ticks += 1;
        self.exceptions.look(engine, &self.apps, world);
        world.consul.advance(world.consul.now);
        world.deliver_held();
        while let Some((_, step)) = self.steps.pop_front_if(|(at, _)| *at <= self.elapsed) {
            self.take(step, world);
        }
        if !self.steps.is_empty() {
            return;
        }
        world.mend();
        world.consul.agents[0].syncs_while_reloading &= world.tokens.len() == 1;
        let agent = &world.consul.agents[0];
        let is_quiet = agent.liveness == Liveness::Running
            && !agent.is_reloading(world.consul.now)
            && world.network.is_quiet();
        if !self.is_calm {
            self.is_calm = is_quiet && self.apps.iter().all(|app| app.calls.is_empty());
            self.elapsed = Duration::ZERO;
        } else if self.elapsed == OPERATOR_ACTS_AFTER {
            self.let_the_operator_act(world, engine);
            // At any other time, which play the agent reaps an instance in would be a matter of moments.
            world.consul.spares_the_critical = !self.burst.is_calm_long;
        } else if self.elapsed
            == if self.burst.is_calm_long {
                LONG_CALM
            } else {
                SHORT_CALM
            }
        {
            self.end_calm(world);
        }
        if self.elapsed.as_millis().is_multiple_of(10_000) && self.is_calm {
            world.consul.agents[0].full_sync_at = Duration::ZERO;
        }
    }

    fn take(&mut self, step: Step, world: &mut World) {
        let (now, agent, is_reloading) = (
            world.consul.now,
            &mut world.consul.agents[0],
            self.is_reloading(),
        );
        let is_running = agent.liveness == Liveness::Running;
        let may_reload = is_running && !is_reloading;
        let kind = match step {
            Step::App(app, deed) => {
                self.apps[app].act(deed, world);
                self.exceptions.note_deed(&self.apps[app]);
                return world.operation("deeds of apps", || {
                    format!("{} {deed:?}", self.apps[app].service.id)
                });
            }
            Step::StopAgent(how) if is_running => {
                agent.stop(how, now);
                self.agent_stopped_at = self.ticks;
                "stops of the agent"
            }
            Step::Wipe { clashes } if is_running => {
                agent.stop(Liveness::Crashed, now);
                self.agent_stopped_at = self.ticks;
                agent.has_id_clash = clashes;
                world.consul.wipe(0);
                "wipes"
            }
            Step::ResumeAgent if !is_running && self.ticks >= self.agent_stopped_at + 5 => {
                agent.resume(now);
                "returns"
            }
            Step::Reload {
                lasts,
                syncs,
                order,
            } if may_reload => {
                agent.reload(now, lasts, &mut Rng::with_seed(order));
                // Any call just ahead of a reload starts that sync, and with a dead token its harm is for good, in whichever play.
                agent.syncs_while_reloading = syncs && world.tokens.len() == 1;
                self.reload_ends_at = self.ticks + 2 + lasts.div_duration_f32(TICK) as u32;
                "reloads"
            }
            Step::FailReload if may_reload => {
                agent.fail_to_reload(now);
                "failed reloads"
            }
            Step::Leader(has_leader) => {
                world.consul.has_leader = has_leader;
                "changes of leader"
            }
            Step::FlakyNetwork(is_flaky) => {
                world.network.is_flaky = is_flaky;
                "changes of the network"
            }
            Step::KillShim { after_steps } => {
                world.kill_in = Some(after_steps);
                "kills aimed at the shim"
            }
            Step::SetClock { minutes } => {
                world
                    .clock_steps
                    .push((now, SignedDuration::from_mins(minutes)));
                "clock steps"
            }
            _ => return,
        };
        world.operation(kind, || format!("{step:?}"));
        world.deliver_held();
    }

    fn let_the_operator_act(&mut self, world: &mut World, engine: Option<&Engine>) {
        for app in self.burst.withdrawn_around.clone() {
            let id = self.apps[app].service.id.clone();
            self.exceptions.note_operators_call(&id, engine);
            self.apps[app].withdraw_around_the_shim();
            world.operation("deregisters around the shim", || id);
        }
    }

    fn end_calm(&mut self, world: &mut World) {
        let number = self.calms.len() as u32;
        world.note(|| format!("calm {number} is over"));
        let served_on = |node: &'static str| {
            let entries = world
                .consul
                .catalog
                .get(node)
                .into_iter()
                .flat_map(|it| it.entries.values());
            entries
                .filter(|it| it.is_passing())
                .map(move |it| (node, it.service.id.clone()))
        };
        let facts: BTreeMap<_, _> = self
            .apps
            .iter()
            .flat_map(|app| app.facts(world.setup.has_acls))
            .collect();
        let served: BTreeSet<Name> = served_on(AGENTS[0])
            .chain(served_on(EXTERNAL))
            .filter(|(_, id)| id.starts_with("app-"))
            .collect();
        self.calms.push(Calm {
            number,
            frozen: self.exceptions.frozen(&served, &self.apps, world),
            excepted: self.exceptions.at_end_of_calm(&facts, &served),
            served,
            facts,
        });
        (self.burst, self.burst_began_at) = (script::burst(&mut self.random), self.ticks);
        (self.steps, self.elapsed, self.is_calm) =
            (self.burst.steps.clone().into(), Duration::ZERO, false);
        world.consul.spares_the_critical = true;
        if self.burst.deletes_a_token && world.setup.has_acls {
            let token = world.tokens.last().unwrap().clone();
            world.consul.tokens.as_mut().unwrap().remove(&token);
            world.operation("token deletions", || token);
            world.issue_token();
        }
    }
}
