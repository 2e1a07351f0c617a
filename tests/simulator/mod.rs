//! The real triggers, engine, rules and store, on virtual time, against a model of a Consul cluster.
//!
//! Each seed picks a world and some kinds of fault, and plays a few rounds in it: a storm of
//! calls and faults, and then a calm in which everything that was promised must come true.
//! `SIM_SEED` replays one seed. `SIM_OPERATIONS` sets how long a search is.

mod calls;
mod checks;
mod clients;
mod commands;
mod consul;
mod copies;
mod ejections;
mod faults;
mod ledger;
mod network;
mod promises;
mod removals;
mod reports;
mod restores;
mod run;
mod settings;
mod twin;
mod world;
mod zombies;

use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use self::run::run;
use self::settings::Setting;
use self::world::{Fault, Flaw, Tally, Variant};

/// Enough for every common kind of repair and fault to occur.
const USUAL_OPERATIONS: u64 = 15_000;
const FAILURES_LISTED: usize = 20;

fn setting(name: &str) -> Option<u64> {
    std::env::var(name)
        .ok()
        .map(|it| it.replace('_', "").parse().unwrap())
}

/// Runs a seed again, this time keeping its history.
fn explain(seed: u64, variant: Variant) -> String {
    let world = run(
        seed,
        Variant {
            keeps_history: true,
            ..variant
        },
    );
    let broken = world.broken.as_ref().expect("a seed must replay exactly");
    let is_relevant = |line: &&String| {
        let is_about_an_instance = ["app-", "redis", "copy-", "checked-"]
            .iter()
            .any(|it| line.contains(it));
        !is_about_an_instance
            || line
                .split("->")
                .next()
                .is_some_and(|it| it.contains(&broken.about))
    };
    let lines: Vec<&str> = world
        .history
        .iter()
        .flatten()
        .filter(is_relevant)
        .map(String::as_str)
        .collect();
    let last = &lines[lines
        .len()
        .saturating_sub(setting("SIM_LINES").unwrap_or(40) as usize)..];
    format!(
        "SIM_SEED={seed}: {}\n{:?}\n{}",
        broken.what,
        world.setup,
        last.join("\n")
    )
}

#[test]
fn the_promises_hold() {
    let (first, operations) = match setting("SIM_SEED") {
        Some(seed) => (seed, 1),
        None => (
            setting("SIM_FIRST_SEED").unwrap_or(0),
            setting("SIM_OPERATIONS").unwrap_or(USUAL_OPERATIONS),
        ),
    };
    let (seeds, total, failed, started) = (
        AtomicU64::new(first),
        Mutex::new(Tally::default()),
        Mutex::new(Vec::new()),
        Instant::now(),
    );
    let threads = std::thread::available_parallelism()
        .unwrap()
        .get()
        .min(operations as usize);
    let search = || {
        while total.lock().unwrap().of("operations") < operations
            && failed.lock().unwrap().len() < FAILURES_LISTED
        {
            let seed = seeds.fetch_add(1, Relaxed);
            let world = run(seed, Variant::default());
            total.lock().unwrap().merge(&world.tally);
            if let Some(broken) = world.broken {
                println!("seed {seed}: {}", broken.what);
                failed.lock().unwrap().push(seed);
            }
        }
    };
    std::thread::scope(|scope| (0..threads).for_each(|_| drop(scope.spawn(search))));
    let total = total.into_inner().unwrap();
    println!(
        "{} seeds in {:.0?} on {threads} threads: {total:#?}",
        seeds.into_inner() - first,
        started.elapsed()
    );
    let failed = failed.into_inner().unwrap();
    assert!(
        failed.is_empty(),
        "{}",
        explain(failed[0], Variant::default())
    );
    let repairs = [
        "linked",
        "catalog",
        "fallback-token",
        "routed",
        "already-removed",
        "queued",
        "partial",
    ];
    let faults = [
        "shim kills",
        "reloads",
        "wipes",
        "pauses",
        "lost leaders",
        "lost replies",
        "late calls",
    ];
    let other_work = [
        "check deregisters",
        "checks removed",
        "sweeps",
        "purges",
        "copies removed",
        "failing checks",
        "clock steps",
        "disk failures",
        "skipped=dry-run",
        "skipped=owner-protected",
    ];
    let reaped = [
        "dead instances reaped",
        "replaced instances reaped",
        "process hangs",
        "ejections for a closed port",
        "failed reloads",
        "restores",
        "links ejected",
    ];
    // A short run may lack a large burst, a node that stays dead, a dead orphan, and a sick app with a dead token.
    let load = ["shared reads"].into_iter().chain(
        [
            "full lanes",
            "orphans removed",
            "entries of dead nodes reaped",
            "ejections for a dead token",
        ]
        .into_iter()
        .filter(|_| operations >= 1_000_000),
    );
    for expected in repairs
        .into_iter()
        .chain(faults)
        .chain(other_work)
        .chain(reaped)
        .chain(load)
        .filter(|_| operations >= USUAL_OPERATIONS)
    {
        assert!(total.of(expected) > 0, "no {expected}");
    }
}

#[test]
fn a_seed_replays_exactly() {
    for seed in 0..3 {
        let [first, second] = [(); 2].map(|()| {
            let history = run(
                seed,
                Variant {
                    keeps_history: true,
                    ..Variant::default()
                },
            )
            .history
            .unwrap();
            // tracing can drop a line whose call site another test's thread reached first.
            Vec::from_iter(history.into_iter().filter(|line| !line.contains("log: ")))
        });
        let difference = first.iter().zip(&second).find(|(one, other)| one != other);
        assert_eq!(
            (difference, first.len()),
            (None, second.len()),
            "seed {seed}"
        );
        assert!(first.len() > 500);
    }
}

#[test]
fn no_step_of_the_clock_changes_what_the_shim_does() {
    use Fault::*;
    let history = |seed, flaw, spares_clock| {
        let faults = Some(&[Clock, Deaths, Agents, Reloads, Neglect][..]);
        let world = run(
            seed,
            Variant {
                flaw,
                faults,
                spares_clock,
                keeps_history: true,
                ..Variant::default()
            },
        );
        Vec::from_iter(
            world
                .history
                .unwrap()
                .into_iter()
                .filter(|line| !line.contains("log: ")),
        )
    };
    let differs = |seed, flaw| history(seed, flaw, false) != history(seed, flaw, true);
    assert_eq!((0..3).find(|seed| differs(*seed, None)), None);
    assert!(differs(
        0,
        Some(Flaw::Without(crate::safeguard::Safeguard::OwnClock))
    ));
}

#[test]
fn each_fault_is_found_again_when_its_safeguard_is_taken_out() {
    use {crate::safeguard::Safeguard::*, Fault::*, Flaw::*};
    // Each search starts at a seed that is known to lead to the fault soon. `SIM_SEARCH` finds one further on.
    for (flaw, faults, first, symptom) in [
        (
            Without(WatchForReload),
            &[Reloads][..],
            1,
            "got 200, and is not gone",
        ),
        (Without(WaitOutA404), &[Reloads], 1, "and is not gone"),
        (
            Without(WasHere),
            &[Neglect, Agents],
            24,
            "is the same ID on another node",
        ),
        (Without(NameNotId), &[], 0, "was only named"),
        (Without(Repeat), &[], 0, "has just been removed"),
        (
            Without(PromiseBinds),
            &[Agents],
            3,
            "got 200, and is not gone",
        ),
        (
            Without(TellAgentOnReturn),
            &[Agents],
            175,
            "and is not gone",
        ),
        (Without(SpareHealthyOrphan), &[Neglect], 2, "is alive"),
        (
            Without(SeveralAgents),
            &[Balancer],
            2,
            "got 200, and is not gone",
        ),
        (
            Without(HandOver),
            &[Kills, Network, Leader],
            543,
            "is a link of",
        ),
        (SilenceIsDeath, &[Deaths], 6, "the shim removes"),
        (Without(AskIfLoaded), &[FailedReloads], 0, "is not gone"),
        (
            Without(Readmit),
            &[Deaths],
            0,
            "is alive, and still ejected",
        ),
        (
            DoesNotEject,
            &[Neglect],
            10,
            "is dead, and still takes traffic",
        ),
        (
            DoesNotEject,
            &[Neglect, Tokens],
            6,
            "is critical, and still takes traffic",
        ),
        (StaleReads, &[], 0, "on a read from before"),
        (TrustsAnyToken, &[], 1, "nobody with the right asked"),
    ] {
        let broken = |seed: u64, flaw: Option<Flaw>| {
            run(
                seed,
                Variant {
                    flaw,
                    faults: Some(faults),
                    ..Variant::default()
                },
            )
            .broken
        };
        let found = (first..first + setting("SIM_SEARCH").unwrap_or(200)).find_map(|seed| {
            Some((seed, broken(seed, Some(flaw))?.what)).filter(|(_, it)| it.contains(symptom))
        });
        let (seed, what) = found.unwrap_or_else(|| panic!("{flaw:?} goes unnoticed"));
        assert!(
            broken(seed, None).is_none(),
            "it fails without {flaw:?} too: {}",
            explain(
                seed,
                Variant {
                    faults: Some(faults),
                    ..Variant::default()
                }
            )
        );
        println!("{flaw:?}, seed {seed}: {what}");
    }
}

#[test]
fn each_setting_is_put_to_work_and_a_shim_that_ignores_it_is_found_out() {
    for (setting, work, symptom) in [
        (Setting::DryRun, "skipped=dry-run", "a dry run sends"),
        (
            Setting::ProtectOwners,
            "skipped=owner-protected",
            "during another caller's lease",
        ),
    ] {
        let play = |seed, flaw| {
            run(
                seed,
                Variant {
                    flaw,
                    faults: Some(&[]),
                    setting: Some(setting),
                    ..Variant::default()
                },
            )
        };
        let shows_it = |seed: &u64| {
            play(*seed, Some(Flaw::IgnoresSetting))
                .broken
                .is_some_and(|it| it.what.contains(symptom))
        };
        let seed = (0..50)
            .find(shows_it)
            .unwrap_or_else(|| panic!("ignoring {setting:?} goes unnoticed"));
        let world = play(seed, None);
        assert!(
            world.broken.is_none() && world.tally.of(work) > 0,
            "{setting:?}, seed {seed}"
        );
    }
}
