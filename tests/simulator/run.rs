//! Plays one seed. Each life of the shim has a runtime of its own, so dropping that is `kill -9`.

use std::cell::Cell;
use std::io;
use std::net::Ipv4Addr;
use std::sync::{Arc, Once};
use std::time::Duration;

use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::sync::{oneshot, watch};
use tokio::task::LocalSet;
use tokio::time::{Instant, sleep};
use tokio_util::task::TaskTracker;

use super::clients::Order;
use super::commands;
use super::network::{self, CallNumber, Process};
use super::promises::Due;
use super::settings::{OWNER_LEASE, Setting};
use super::world::{FALLBACK_TOKEN, Fault, Flaw, Shared, Variant, World};
use crate::cluster::Cluster;
use crate::consul::write::Route;
use crate::consul::{self, Token};
use crate::engine::{self, Answer, Engine};
use crate::live::Live;
use crate::model::{Key, NodeKey};
use crate::rules::{Policy, Trust};

use crate::store::Limits;
use crate::store::SimulatedDisk;
use crate::telemetry::{Journal, Metrics};
use crate::triggers::request::{self, CallersWrite};
use crate::triggers::{self, Monitor};

const ROUNDS: u32 = 4;
const STORM: Duration = Duration::from_secs(10);
const TICK: Duration = Duration::from_millis(200);
/// The shim's own `--write-timeout`.
const WRITE_TIMEOUT: Duration = Duration::from_secs(10);
pub const ORPHAN_GRACE: Duration = Duration::from_secs(6);
/// The longest that the shim may wait for a check, and a minute.
const LONGEST_CALM: Duration = Duration::from_secs(11 * 60);
const GONE_AFTER_RELOAD: Duration = Duration::from_secs(5);

/// Where the play is, which outlives the shim.
#[derive(Default)]
struct Play {
    round: u32,
    storm_ends_at: Option<Duration>,
    ticked_at: Duration,
    earlier_panics: u32,
}

pub fn run(seed: u64, variant: Variant) -> World {
    let mut world = World::new(seed, variant);
    world.populate();
    let disk = world.disk.clone();
    let mut play = Play {
        earlier_panics: count_panics(),
        ..Play::default()
    };
    let world = Arc::new(Mutex::new(world));

    let log = variant.keeps_history.then(|| add_log_to_history(&world));
    while play.round < ROUNDS && world.lock().broken.is_none() {
        run_one_life(&world, live(&world, &disk, &mut play));
        world.lock().pass_time_without_shim(&mut play);
    }
    drop(log);

    Arc::into_inner(world).unwrap().into_inner()
}

/// Until `life` ends, or the shim is killed.
pub fn run_one_life(world: &Shared, life: impl Future<Output = ()>) {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_time()
        .start_paused(true)
        .build()
        .unwrap();
    LocalSet::new().block_on(&runtime, async {
        let killed = world.lock().start_shim();
        tokio::select! {
            biased;
            () = killed.notified() => {}
            () = life => {}
        }
        world.lock().now();
    });
    world.lock().epoch = None;
}

/// On this thread so far. tokio keeps a task's panic to itself.
pub fn count_panics() -> u32 {
    thread_local!(static PANICS: Cell<u32> = const { Cell::new(0) });
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let earlier = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            PANICS.set(PANICS.get() + 1);
            earlier(panic);
        }));
    });
    PANICS.get()
}

/// The shim's own log says why it did what it did.
pub fn add_log_to_history(world: &Shared) -> tracing::subscriber::DefaultGuard {
    struct Log(Shared);
    impl io::Write for Log {
        fn write(&mut self, line: &[u8]) -> io::Result<usize> {
            self.0
                .lock()
                .note(|| format!("    log: {}", String::from_utf8_lossy(line).trim()));
            Ok(line.len())
        }

        fn flush(&mut self) -> io::Result<()> {
            Ok(())
        }
    }
    let world = world.clone();
    let log = tracing_subscriber::fmt()
        .without_time()
        .with_target(false)
        .with_writer(move || Log(world.clone()));
    tracing::subscriber::set_default(log.finish())
}

async fn live(world: &Shared, disk: &SimulatedDisk, play: &mut Play) {
    let (engine, tasks) = (boot(world, disk), TaskTracker::new());
    let _loops = triggers::start(
        &engine,
        Monitor::new(engine.clone(), Box::new(drop)),
        &tasks,
    )
    .await;
    while play.round < ROUNDS && world.lock().broken.is_none() {
        let now = world.lock().now();
        if play.storm_ends_at.is_none() && world.lock().runs_with(Setting::RouteCopies) {
            world.lock().spread_copies();
        }
        let storm_ends_at = *play.storm_ends_at.get_or_insert(now + STORM);
        while world.lock().now() < storm_ends_at && world.lock().broken.is_none() {
            let pause = world.lock().storm(play);
            let orders = world.lock().next_orders();
            orders
                .into_iter()
                .for_each(|order| drop(tasks.spawn(call(world.clone(), engine.clone(), order))));
            let command = world.lock().next_command();
            if let Some(command) = command {
                tasks.spawn_local(commands::run(world.clone(), command));
            }
            sleep(pause).await;
        }
        calm(world, &engine, &tasks, play).await;
        (play.round, play.storm_ends_at) = (play.round + 1, None);
    }
}

pub fn boot(world: &Shared, disk: &SimulatedDisk) -> Arc<Engine> {
    let (setup, flaw, now, reaping) = {
        let world = world.lock();
        (
            world.setup.clone(),
            world.flaw,
            world.consul.now,
            world.reaping(),
        )
    };
    let (for_disk, for_members) = (world.clone(), world.clone());
    let store = disk.open(
        Limits {
            ledger: 999,
            pending: 999,
            recent: 999,
            definition_bytes: 1 << 20,
        },
        move || _ = for_disk.lock().take_step(),
    );
    let saved_lead = store.tables().clock_lead;
    world.lock().undo_unsaved_clock_steps(saved_lead);
    let upstream = Ipv4Addr::new(
        127,
        0,
        0,
        if setup.faults.contains(&Fault::Balancer) {
            99
        } else {
            1
        },
    );
    let is_set = |setting| setup.setting == Some(setting) && flaw != Some(Flaw::IgnoresSetting);
    let cluster = Cluster::new(
        network::client(world, upstream.into(), WRITE_TIMEOUT, Process::Shim),
        Box::new(move |address| {
            network::client(&for_members, address, WRITE_TIMEOUT, Process::Shim)
        }),
        watch::channel(
            Token::new(FALLBACK_TOKEN.as_bytes())
                .filter(|_| setup.has_acls && !is_set(Setting::NoFallbackToken)),
        )
        .1,
        engine::last_identity(&store),
    );
    let policy = Policy {
        route_to_owner: setup.route_to_owner,
        spare_healthy: setup.spare_healthy,
        owner_lease: is_set(Setting::ProtectOwners).then_some(OWNER_LEASE),
        dry_run: is_set(Setting::DryRun),
        route_catalog: is_set(Setting::RouteCatalog),
        route_copies: is_set(Setting::RouteCopies),
        orphan_grace: ORPHAN_GRACE,
        ejects: flaw != Some(Flaw::DoesNotEject),
        restores: flaw != Some(Flaw::DoesNotRestore),
        reaping,
        trust: if flaw == Some(Flaw::TrustsAnyToken) {
            Trust::Any
        } else {
            Trust::Registrant
        },
        ..Policy::default()
    };
    let (started, for_clock) = (Instant::now(), world.clone());
    let wall_clock = Arc::new(move || {
        Timestamp::constant(1_800_000_000, 0)
            + now
            + started.elapsed()
            + for_clock.lock().wall_clock_error()
    });
    let journal = Arc::new(Journal::new(Arc::new(Metrics::new())));
    Engine::new(
        Arc::new(cluster),
        store,
        journal,
        engine::EngineOptions {
            policy: Live::new(Arc::new(policy)),
            prober: super::ejections::prober(world),
            lock_timeout: Live::new(WRITE_TIMEOUT),
            wall_clock,
        },
    )
}

/// Does what the proxy does with a register or deregister.
async fn call(world: Shared, engine: Arc<Engine>, order: Order) {
    world.lock().strike_at(&order);
    let number = world.lock().begin_call(&order);
    let forwarded_to = match order.forwarded_to {
        Some(worker) => match engine.cluster.members_at(worker).await {
            Ok(members) if !members.is_empty() => Some(members),
            _ => return world.lock().end_call(number, 502, None, ""),
        },
        None => None,
    };
    let (mut head, body) = world.lock().request_for(&order).into_parts();
    head.extensions.insert(CallNumber(number));
    let (route, token, scope) = (
        Route::of(head.uri.path()).unwrap(),
        consul::token_of(&head),
        consul::scope_of(&head),
    );
    let call = CallersWrite {
        route,
        token,
        scope,
        origin: vec![order.is_from_rival.into()],
        sender: Default::default(),
        forwarded_to,
        is_abandoned: false,
        request: http::Request::from_parts(head, body),
    };
    let (responder, answered) = oneshot::channel();
    let listen = async {
        let outcome: engine::Outcome = answered.await.unwrap();
        let (status, body) = match &outcome.answer {
            Answer::PassThrough(reply) => (reply.0.status().as_u16(), Some(reply.0.body())),
            Answer::Gone => (200, None),
            Answer::Protected(_) => (409, None),
            _ => (502, None),
        };
        world
            .lock()
            .end_call(number, status, body, &outcome.summary);
    };
    tokio::join!(biased; request::handle(&engine, call, responder), listen);
}

/// Mends everything, waits until the shim has nothing left to do, and checks what it promised.
async fn calm(world: &Shared, engine: &Engine, tasks: &TaskTracker, play: &mut Play) {
    let (began, mut reload_deadline) = {
        let mut world = world.lock();
        world.mend();
        let last_reload = world
            .consul
            .agents
            .iter()
            .map(|it| it.reload_ends_at)
            .fold(world.consul.now, Duration::max);
        (
            world.consul.now,
            (world.setup.faults == [Fault::Reloads]).then_some(last_reload + GONE_AFTER_RELOAD),
        )
    };
    for is_synced in [false, true] {
        let mut idle_since = world.lock().now();
        loop {
            sleep(TICK).await;
            let mut world = world.lock();
            let now = world.tick(play);
            world.mend();
            if reload_deadline.take_if(|it| *it <= now).is_some() {
                world.check_promises(Due::AfterReload);
            }
            let is_reloading = world.consul.agents.iter().any(|it| it.is_reloading(now));
            // Behind a balancer, what was queued for the upstream before the shim found that out stays queued.
            let can_go = |key: &Key| key.node != NodeKey::ThisAgent || !world.has(Fault::Balancer);
            let queued = engine.read(|it| {
                let (_, key) = it.queued().find(|(_, key)| can_go(key))?;
                Some((key.clone(), it.record(key).clone()))
            });
            // What a dry run pretends to reap stays a suspect, so its background work never ends.
            let is_working = match world.runs_with(Setting::DryRun) {
                true => {
                    world.ledger.calls.iter().any(|it| it.ended.is_none())
                        || world.commands.running.is_some()
                }
                false => !tasks.is_empty(),
            };
            if is_reloading || queued.is_some() || is_working || !world.network.is_quiet() {
                idle_since = now;
            }
            if let Some((key, pending)) = queued.filter(|_| now > began + LONGEST_CALM) {
                let what = format!(
                    "{key:?} is still queued, {:?}: {pending:?}",
                    engine.queue.wait_of(&key)
                );
                world.break_promise(&key.id.as_str()[..6], what);
            }
            if now > began + 2 * LONGEST_CALM {
                world.break_promise("app-", "the shim never comes to rest".to_owned());
            }
            if world.broken.is_some()
                || now >= idle_since + if is_synced { TICK } else { ORPHAN_GRACE * 2 }
            {
                break;
            }
        }
        world.lock().hasten_full_sync();
    }
    let mut world = world.lock();
    world.judge_log(&engine.journal.recent());
    world.check_ejections();
    world.check_promises(Due::InTheEnd);
    world.repeats.clear();
    world
        .families
        .iter_mut()
        .for_each(|it| it.is_resting = false);
}

impl World {
    fn start_shim(&mut self) -> Arc<tokio::sync::Notify> {
        (self.epoch, self.is_shim_running, self.killed) = (
            Some((self.consul.now, Instant::now())),
            true,
            Arc::default(),
        );
        self.note(|| "the shim starts".to_owned());
        self.killed.clone()
    }

    fn tick(&mut self, play: &mut Play) -> Duration {
        let now = self.now();
        if now >= play.ticked_at + TICK {
            play.ticked_at = now;
            self.consul.advance(now);
        }
        if count_panics() > play.earlier_panics {
            self.break_promise("", "a task has panicked".to_owned());
        }
        self.deliver_held();
        now
    }

    /// One moment of a storm. Returns the time until the next, which is often none, so that calls race.
    fn storm(&mut self, play: &mut Play) -> Duration {
        self.tick(play);
        if self.one_in(8) {
            self.strike();
        }
        if self.one_in(3) {
            self.millis(0..3)
        } else {
            self.millis(0..90)
        }
    }

    fn pass_time_without_shim(&mut self, play: &mut Play) {
        if self.is_shim_running {
            return;
        }
        self.operation("shim kills", String::new);
        self.abandon_calls();
        self.commands.running = None;
        for _ in 0..self.random.u8(..12) {
            self.consul.now += TICK;
            self.tick(play);
            if self.one_in(3) {
                self.strike();
            }
        }
    }
}
