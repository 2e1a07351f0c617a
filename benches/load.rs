//! What the storms have in common: large agents, many callers, and a watch on the agent.

use std::fmt;
use std::fs;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use crate::figures::{milliseconds, quantile};
use crate::support::*;

pub const MEMORY_CAP_KIB: u64 = 3 * 1024 * 1024;
const ORDINARY_EVERY: Duration = Duration::from_millis(50);

pub struct Load {
    pub seconds: f64,
    pub agent_cpu: f64,
    agent_mib: u64,
    /// Each ordinary request's milliseconds, and whether it got 200.
    others: Vec<(f64, bool)>,
}

impl fmt::Display for Load {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let Self {
            seconds,
            agent_cpu,
            agent_mib,
            others,
        } = self;
        let times: Vec<f64> = others.iter().map(|(took, _)| *took).collect();
        let (failed, [p50, p99]) = (
            others.iter().filter(|(_, ok)| !ok).count(),
            [0.5, 0.99].map(|it| quantile(&times, it)),
        );
        write!(
            out,
            "{seconds:.2} s, {agent_cpu:.2} s of agent CPU, {agent_mib} MiB; "
        )?;
        write!(
            out,
            "{failed} of {} other requests failed, p50 {p50:.1} ms, p99 {p99:.1} ms",
            others.len()
        )
    }
}

/// As long as Nomad's, and as unlike the next.
pub fn id_of(number: usize) -> String {
    let mut random = fastrand::Rng::with_seed(number as u64);
    format!(
        "task-{:016x}-{:016x}-web-http",
        random.u64(..),
        random.u64(..)
    )
}

/// Runs a storm, while a second client sends a health query every 50 ms. An agent that passes 3 GiB is killed.
pub fn under_load(agent: &Agent, api: &Api, storm: impl FnOnce()) -> Load {
    struct Finally<'a>(&'a AtomicBool);
    impl Drop for Finally<'_> {
        fn drop(&mut self) {
            self.0.store(true, Relaxed);
        }
    }
    let (is_over, process) = (AtomicBool::new(false), agent.process());
    let ordinary = || {
        let (api, mut others) = (api.keep_alive(), Vec::new());
        while others.is_empty() || !is_over.load(Relaxed) {
            let mut is_ok = false;
            others.push((
                milliseconds(|| is_ok = api.try_get("/v1/health/service/consul").is_some()),
                is_ok,
            ));
            thread::sleep(ORDINARY_EVERY);
        }
        others
    };
    let watch_memory = || {
        while !is_over.load(Relaxed) {
            if process.memory("VmRSS") > MEMORY_CAP_KIB {
                process.signal(Signal::KILL);
                panic!("the agent passed 3 GiB");
            }
            thread::sleep(ORDINARY_EVERY);
        }
    };
    thread::scope(|scope| {
        let (others, _, finally) = (
            scope.spawn(ordinary),
            scope.spawn(watch_memory),
            Finally(&is_over),
        );
        let (started, cpu_before) = (Instant::now(), process.cpu_seconds());
        storm();
        let (seconds, agent_cpu) = (
            started.elapsed().as_secs_f64(),
            process.cpu_seconds() - cpu_before,
        );
        drop(finally);
        Load {
            seconds,
            agent_cpu,
            agent_mib: process.memory("VmHWM") / 1024,
            others: others.join().unwrap(),
        }
    })
}

/// Registering thousands of services takes minutes, so they are put in the agent's data directory instead.
/// It does not know these files by name, so it would restore what has been removed if it restarted again.
pub fn restart_with(agent: &mut Agent, token: &str, services: impl Iterator<Item = Value>) {
    agent.kill();
    let (folder, mut count) = (agent.path("data/services"), 0);
    fs::create_dir_all(&folder).unwrap();
    for mut service in services {
        service["Service"] = service.as_object_mut().unwrap().remove("Name").unwrap();
        service["Weights"] = json!({ "Passing": 1, "Warning": 1 });
        let file = folder.join(count.to_string());
        fs::write(
            file,
            json!({ "Token": token, "Service": service, "Source": "remote" }).to_string(),
        )
        .unwrap();
        count += 1;
    }
    agent.spawn();
    let has_synced = || {
        thread::sleep(secs(2));
        let listed = agent.try_get(&format!("/v1/catalog/node-services/{}", agent.name));
        listed.is_some_and(|it| {
            it.json()["Services"]
                .as_array()
                .is_some_and(|all| all.len() >= count + usize::from(agent.name == "server"))
        })
    };
    eventually_within(secs(900), "the agent has synced its services", has_synced);
}

/// Ten instances on each node, `node-0` onward.
pub fn fill_catalog(api: &Api, instances: usize, instance: impl Fn(usize) -> Value + Sync) {
    at_once(api, 16, instances, |api, n| {
        api.register_in_catalog(&format!("node-{}", n / 10), [instance(n)])
    });
}

pub fn own_calls(shim: &Shim) {
    let count = |kind: &str| {
        format!(
            "{} {kind}",
            shim.metric(&format!(r#"own_calls_total{{kind="{kind}"}}"#))
        )
    };
    println!(
        "The shim's own calls: {}",
        ["agent-lookup", "agent-list", "agent-removal", "servers"]
            .map(count)
            .join(", ")
    );
}
