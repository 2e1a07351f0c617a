//! Everything outside the shim's process, which so outlives it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::commands::{Commands, OPERATOR_TOKEN};
use crate::safeguard::Safeguard;
use crate::store::SimulatedDisk;
use jiff::SignedDuration;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;

use super::clients::{Family, Repeat};
use super::consul::{Cluster, Rights};
use super::ledger::Ledger;
use super::network::Network;
use super::settings::Setting;
use super::zombies::Processes;

/// The shim's own agent comes first.
pub const AGENTS: [&str; 3] = ["here", "w1", "w2"];
pub const NAMESPACE: &str = "team";
pub const FALLBACK_TOKEN: &str = "fallback";

pub type Shared = Arc<Mutex<World>>;

#[derive(Clone, Copy, Debug, Default)]
pub struct Variant {
    /// What is put into the shim, to show that the simulator would notice it.
    pub flaw: Option<Flaw>,
    /// These faults, in place of the seed's own choice.
    pub faults: Option<&'static [Fault]>,
    /// It goes with those faults, in place of the seed's own choice.
    pub setting: Option<Setting>,
    pub keeps_history: bool,
    /// The steps of the clock are all zero.
    pub spares_clock: bool,
    /// It has default settings, and is judged only against its twin.
    pub is_twin: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Flaw {
    Without(Safeguard),
    TrustsAnyToken,
    StaleReads,
    IgnoresSetting,
    DoesNotEject,
    DoesNotRestore,
    /// A process that hangs counts as gone.
    SilenceIsDeath,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    Network,
    Reloads,
    Agents,
    Leader,
    Kills,
    Tokens,
    /// Calls around the shim, processes that die, and maintenance.
    Neglect,
    /// Processes die, hang, return and make new IDs, and the shim reaps.
    Deaths,
    /// An operator runs `sweep` and `purge`.
    Commands,
    /// The wall clock is set, either way.
    Clock,
    /// The state directory takes no writes for a while.
    Disk,
    /// A reload of the shim's agent fails half way.
    FailedReloads,
    /// The upstream is a load balancer over `here` and `w1`.
    Balancer,
}

/// Each seed has only some kinds of fault, as one kind can hide what another would show.
#[derive(Clone, Debug)]
pub struct Setup {
    pub minor: u32,
    /// Consul Enterprise, with everything in [`NAMESPACE`].
    pub has_namespaces: bool,
    pub discards_check_output: bool,
    pub has_acls: bool,
    pub tokens_write_nodes: bool,
    pub route_to_owner: bool,
    pub spare_healthy: bool,
    pub setting: Option<Setting>,
    pub faults: Vec<Fault>,
}

#[derive(Clone, Default)]
pub struct Tally(BTreeMap<&'static str, u64>);

pub struct Broken {
    pub what: String,
    /// The lines of the history that mention this are the ones to show.
    pub about: String,
}

pub struct World {
    pub setup: Setup,
    pub flaw: Option<Flaw>,
    pub spares_clock: bool,
    pub is_twin: bool,
    pub random: fastrand::Rng,
    pub consul: Cluster,
    pub network: Network,
    pub families: Vec<Family>,
    /// Calls that their clients will make again.
    pub repeats: Vec<Repeat>,
    pub ledger: Ledger,
    pub processes: Processes,
    pub commands: Commands,
    pub disk: SimulatedDisk,
    pub disk_fails_since: Option<Duration>,
    /// All but the last two have been deleted.
    pub tokens: Vec<String>,
    /// How many more steps the shim takes before it is killed.
    pub kill_in: Option<u32>,
    pub killed: Arc<Notify>,
    pub is_shim_running: bool,
    pub tally: Tally,
    pub history: Option<Vec<String>>,
    pub broken: Option<Broken>,
    /// The world's time when the shim's own clock showed this.
    pub epoch: Option<(Duration, Instant)>,
    /// When the wall clock was set, and by how much.
    pub clock_steps: Vec<(Duration, SignedDuration)>,
}

impl Tally {
    pub fn add(&mut self, what: &'static str) {
        *self.0.entry(what).or_default() += 1;
    }

    pub fn of(&self, what: &str) -> u64 {
        self.0.get(what).copied().unwrap_or(0)
    }

    pub fn merge(&mut self, other: &Self) {
        other
            .0
            .iter()
            .for_each(|(what, count)| *self.0.entry(what).or_default() += count);
    }
}

impl std::fmt::Debug for Tally {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.0.fmt(out)
    }
}

impl World {
    pub fn new(seed: u64, variant: Variant) -> Self {
        // The jitter of the shim's backoff comes from this thread's generator.
        fastrand::seed(seed);
        crate::safeguard::TAKEN_OUT.set(match variant.flaw {
            Some(Flaw::Without(safeguard)) => Some(safeguard),
            _ => None,
        });
        let mut random = fastrand::Rng::with_seed(seed.wrapping_mul(0x9e37_79b9_7f4a_7c15));
        let all = [
            Fault::Network,
            Fault::Reloads,
            Fault::Agents,
            Fault::Leader,
            Fault::Kills,
            Fault::Tokens,
            Fault::Neglect,
            Fault::Deaths,
            Fault::Commands,
            Fault::Clock,
            Fault::Disk,
            Fault::FailedReloads,
        ];
        let faults = match random.u8(..16) {
            0 | 1 => vec![Fault::Reloads],
            2 => all
                .into_iter()
                .filter(|_| random.bool())
                .chain([Fault::Balancer])
                .collect(),
            _ => all.into_iter().filter(|_| random.bool()).collect(),
        };
        let faults = variant.faults.map_or(faults, <[_]>::to_vec);
        let minor = if random.bool() {
            7
        } else {
            [16, 16, 22][seed as usize % 3]
        };
        // The reaper goes by check output, and looks only at the default namespace.
        let is_reaping = faults.contains(&Fault::Deaths);
        let setting = if variant.faults.is_some() {
            variant.setting
        } else {
            Setting::of_seed(seed)
        };
        let setup = Setup {
            minor,
            has_namespaces: minor > 7 && seed % 2 == 1 && !is_reaping && !variant.is_twin,
            discards_check_output: seed % 5 == 4 && !is_reaping,
            has_acls: random.u8(..3) > 0 || setting == Some(Setting::NoFallbackToken),
            tokens_write_nodes: random.u8(..4) == 0,
            route_to_owner: random.bool() && !variant.is_twin,
            spare_healthy: random.u8(..6) == 0 && !variant.is_twin,
            setting,
            faults,
        };
        let mut world = Self {
            consul: Cluster::new(setup.minor, setup.has_acls, &AGENTS),
            setup,
            flaw: variant.flaw,
            spares_clock: variant.spares_clock,
            is_twin: variant.is_twin,
            disk: SimulatedDisk::default(),
            disk_fails_since: None,
            commands: Commands::default(),
            random,
            network: Network::default(),
            families: Vec::new(),
            repeats: Vec::new(),
            ledger: Ledger::default(),
            processes: Processes::default(),
            tokens: Vec::new(),
            kill_in: None,
            killed: Arc::default(),
            is_shim_running: false,
            tally: Tally::default(),
            history: variant.keeps_history.then(Vec::new),
            broken: None,
            epoch: None,
            clock_steps: Vec::new(),
        };
        world.consul.namespace = world.setup.has_namespaces.then_some(NAMESPACE);
        world.consul.spares_the_critical = variant.is_twin;
        world.consul.discards_check_output = world.setup.discards_check_output;
        let rights = |prefix: &str, reads_all| Rights {
            service_prefix: Some(prefix.into()),
            reads_all,
            ..Rights::default()
        };
        let root = Rights {
            writes_nodes: true,
            ..rights("", true)
        };
        let standing = [
            (
                OPERATOR_TOKEN,
                Rights {
                    is_of_namespace: true,
                    ..root.clone()
                },
            ),
            ("root", root),
            (FALLBACK_TOKEN, rights("", true)),
            ("weak", rights("other", false)),
        ];
        world
            .consul
            .tokens
            .iter_mut()
            .for_each(|all| all.extend(standing.clone().map(|(name, it)| (name.into(), it))));
        (0..2).for_each(|_| world.issue_token());
        world
    }

    pub fn issue_token(&mut self) {
        let name = format!("t{}", self.tokens.len());
        let rights = Rights {
            service_prefix: Some(String::new()),
            writes_nodes: self.setup.tokens_write_nodes,
            reads_all: false,
            is_of_namespace: true,
        };
        self.consul
            .tokens
            .iter_mut()
            .for_each(|all| drop(all.insert(name.clone(), rights.clone())));
        self.tokens.push(name);
    }

    pub fn has(&self, fault: Fault) -> bool {
        self.setup.faults.contains(&fault)
    }

    pub fn one_in(&mut self, count: u32) -> bool {
        self.random.u32(..count) == 0
    }

    pub fn millis(&mut self, range: std::ops::Range<u64>) -> Duration {
        Duration::from_millis(self.random.u64(range))
    }

    /// Brings the model's clock up to the shim's.
    pub fn now(&mut self) -> Duration {
        if let Some((then, at)) = self.epoch {
            self.consul.now = then + at.elapsed();
        }
        self.consul.now
    }

    pub fn note(&mut self, line: impl FnOnce() -> String) {
        let now = self.consul.now.as_secs_f64();
        self.history
            .iter_mut()
            .zip([line])
            .for_each(|(history, line)| history.push(format!("{now:8.3} {}", line())));
    }

    /// Counts a client's call, or something that happens to the cluster.
    pub fn operation(&mut self, kind: &'static str, detail: impl FnOnce() -> String) {
        self.tally.add("operations");
        self.tally.add(kind);
        self.note(|| format!("{kind}: {}", detail()));
    }

    pub fn break_promise(&mut self, about: &str, what: String) {
        self.note(|| what.clone());
        self.broken.get_or_insert(Broken {
            what,
            about: about.into(),
        });
    }

    /// The shim is about to call Consul or the disk, or has just heard from Consul. False if it is dead by now.
    pub fn take_step(&mut self) -> bool {
        match &mut self.kill_in {
            Some(0) => {
                (self.kill_in, self.is_shim_running) = (None, false);
                self.killed.notify_one();
            }
            Some(steps) => *steps -= 1,
            None => {}
        }
        self.is_shim_running
    }
}
