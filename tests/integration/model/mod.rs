//! The first four promises under concurrent calls, token deletions, agent kills and `kill -9` of the shim.
//!
//! `MODEL_CALLS` and `MODEL_SEED` set the length and the seed. The seed fixes
//! each client's choices; how they interleave is up to the machine.

mod client;
mod family;

use std::collections::HashSet;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;
use std::time::{Duration, Instant};

use self::client::{AGENTLESS, Client, Tally, World};
use self::family::{Family, State};
use crate::support::*;

const CLIENTS: u64 = 6;
const CALLS_PER_ROUND: usize = 60;
/// A run ends at its first fault, which later calls of the same round can cover up.
const CALLS_TO_FIND_A_FAULT: usize = 5000;

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |it| it.parse().unwrap())
}

/// How the cluster differs from the model, if it does.
fn judge<'a>(
    consul: &Consul,
    worker: &Agent,
    families: impl Iterator<Item = &'a Family>,
    replicated_ids: &[String],
) -> Result<(), String> {
    let lists = [
        worker.services(),
        consul.rows("worker"),
        consul.rows(AGENTLESS),
        consul.rows("replicas"),
    ];
    let [on_agent, worker_rows, agentless_rows, replicas] = lists.map(HashSet::<String>::from_iter);
    if let Some(id) = replicated_ids.iter().find(|id| !replicas.contains(*id)) {
        return Err(format!("the replica {id:?} on another node was removed"));
    }
    for family in families {
        for (id, state) in family.ids.iter().zip(family.states) {
            let exists = if family.in_catalog {
                &agentless_rows
            } else {
                &on_agent
            }
            .contains(id);
            match state {
                State::Present { .. } if !exists => {
                    return Err(format!("{id:?} was removed, and must not be: {family:#?}"));
                }
                State::Absent { .. } if exists || worker_rows.contains(id) => {
                    return Err(format!("{id:?} is not gone: {family:#?}"));
                }
                _ => {}
            }
        }
    }
    Ok(())
}

fn simulate(flags: &str, calls: usize, patience: Duration) -> Result<Tally, String> {
    let consul = Consul::with_acls();
    let mut worker = consul.join("worker", 2);
    let mut shim = consul.shim_for(worker.address, &format!("--orphan-grace 500ms {flags}"));
    let policy = consul.policy(&format!(
        r#"service_prefix "" {{ policy = "write" }} node "{AGENTLESS}" {{ policy = "write" }}"#
    ));
    let world = World {
        consul: &consul,
        policy,
        powerless: consul.token_for("other"),
        run: 0.into(),
        calls: 0.into(),
    };
    let mut random = fastrand::Rng::with_seed(setting("MODEL_SEED", 1));
    let mut clients: Vec<Client> = (0..CLIENTS)
        .map(|_| Client::new(&world, shim.keep_alive(), random.u64(..)))
        .collect();
    let (mut tally, mut replicated_ids) = (Tally::new(), Vec::new());

    for round in (0..).take_while(|_| world.calls.load(SeqCst) < calls) {
        let shared: Vec<String> = clients.iter_mut().flat_map(Client::renew).collect();
        consul.register_in_catalog("replicas", shared.iter().map(|id| service(id, "web")));
        replicated_ids.extend(shared);

        let strike_at = world.calls.load(SeqCst) + random.usize(..CALLS_PER_ROUND * 4);
        thread::scope(|scope| {
            let running: Vec<_> = clients
                .iter_mut()
                .map(|it| scope.spawn(|| it.work(CALLS_PER_ROUND)))
                .collect();
            // That is hundreds of calls away.
            eventually_within(5 * PATIENCE, "it is time to strike", || {
                world.calls.load(SeqCst) >= strike_at || running.iter().all(|it| it.is_finished())
            });
            let (kills_agent, kills_shim) = (round % 4 >= 2, round % 2 == 1);
            if kills_agent {
                *tally.entry("agent kills").or_default() += 1;
                worker.kill();
                thread::sleep(Duration::from_millis(random.u64(..500)));
            }
            if kills_shim {
                *tally.entry("shim kills").or_default() += 1;
                world.run.fetch_add(1, SeqCst);
                shim.kill();
                world.run.fetch_add(1, SeqCst);
                shim.start();
            }
            if kills_agent {
                worker.start();
            }
            running.into_iter().try_for_each(|it| it.join().unwrap())
        })?;

        let (started, families) = (Instant::now(), || {
            clients.iter().flat_map(|it| &it.families)
        });
        let verdict = || judge(&consul, &worker, families(), &replicated_ids);
        eventually("it settles", || {
            shim.metric("pending_removals") == 0.0
                && (verdict().is_ok() || started.elapsed() > patience)
        });
        verdict()?;
        // What is in doubt leaves the model, and would otherwise pile up.
        for family in families().filter(|it| it.frozen) {
            for id in &family.ids {
                worker.deregister(id);
                consul
                    .deregister_in_catalog(
                        if family.in_catalog {
                            AGENTLESS
                        } else {
                            "worker"
                        },
                        id,
                    )
                    .ok();
            }
        }
    }
    // Long enough for the watcher to do any harm that it would.
    thread::sleep(secs(5));
    judge(
        &consul,
        &worker,
        clients
            .iter()
            .flat_map(|it| &it.families)
            .filter(|it| !it.frozen),
        &replicated_ids,
    )?;
    clients
        .iter()
        .flat_map(|it| &it.tally)
        .for_each(|(what, count)| *tally.entry(what).or_default() += count);
    tally.insert("all calls", world.calls.load(SeqCst));
    Ok(tally)
}

#[test]
fn the_promises_hold() {
    let tally = simulate("", setting("MODEL_CALLS", 1500) as usize, secs(40))
        .unwrap_or_else(|problem| panic!("{problem}"));
    println!("{tally:#?}");
    for exercised in [
        "linked",
        "catalog",
        "fallback-token",
        "restored",
        "unauthorised calls",
        "agent kills",
        "shim kills",
    ] {
        assert!(tally.contains_key(exercised), "no {exercised} in {tally:?}");
    }
}

#[test]
fn a_shim_that_leaves_links_behind_is_caught() {
    let problem = simulate("--fan-out proxies", CALLS_TO_FIND_A_FAULT, Duration::ZERO).unwrap_err();
    assert!(problem.contains("is not gone"), "{problem}");
}

#[test]
fn a_shim_that_lends_its_token_to_anybody_is_caught() {
    let problem = simulate(
        "--fallback-trust any",
        CALLS_TO_FIND_A_FAULT,
        Duration::ZERO,
    )
    .unwrap_err();
    assert!(
        problem.contains("an unauthorised call succeeded"),
        "{problem}"
    );
}
