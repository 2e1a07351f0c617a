//! Promise 6, by a judge that knows nothing of the shim. Each seed is played twice, with a default
//! shim and with none, and the judge compares what a consumer of `?passing` gets once all is calm.

mod apps;
mod exceptions;
mod judge;
mod play;
mod script;

use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use self::play::{with_shim, without_shim};
use super::world::{Flaw, Tally, Variant, World};
use super::{FAILURES_LISTED, setting};
use crate::safeguard::Safeguard;

const USUAL_OPERATIONS: u64 = 6000;

/// The world that had the shim. It is broken if the shim has made anything worse.
fn compare(seed: u64, flaw: Option<Flaw>, keeps_history: bool) -> World {
    let variant = Variant {
        flaw,
        keeps_history,
        is_twin: true,
        faults: Some(&[]),
        ..Variant::default()
    };
    let (mut world, shimmed) = with_shim(seed, variant);
    let alone = without_shim(
        seed,
        Variant {
            keeps_history: false,
            ..variant
        },
    );
    let mut calms = shimmed.iter().zip(&alone);
    let worse =
        calms.find_map(|(shimmed, alone)| judge::find_worse(shimmed, alone, &mut world.tally));
    world.broken = world.broken.or(worse);
    world
}

fn explain(seed: u64) -> String {
    let world = compare(seed, None, true);
    let broken = world.broken.as_ref().expect("a seed must replay exactly");
    let mut history = world.history.iter().flatten();
    let until_then = history
        .by_ref()
        .take_while(|line| !line.ends_with(broken.what.split(':').next().unwrap()));
    let lines = until_then.filter(|line| {
        !line.contains("app-") || line.split("->").next().unwrap().contains(&broken.about)
    });
    let lines: Vec<&str> = lines.map(String::as_str).collect();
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
fn the_shim_is_never_worse_than_none() {
    let (first, operations) = match setting("SIM_SEED") {
        Some(seed) => (seed, 1),
        None => (
            setting("SIM_FIRST_SEED").unwrap_or(0),
            setting("SIM_OPERATIONS").unwrap_or(USUAL_OPERATIONS),
        ),
    };
    let (seeds, total, failed) = (
        AtomicU64::new(first),
        Mutex::new(Tally::default()),
        Mutex::new(Vec::new()),
    );
    let search = || {
        while total.lock().unwrap().of("operations") < operations
            && failed.lock().unwrap().len() < FAILURES_LISTED
        {
            let seed = seeds.fetch_add(1, Relaxed);
            let world = compare(seed, None, false);
            total.lock().unwrap().merge(&world.tally);
            if let Some(broken) = world.broken {
                println!("seed {seed}: {}", broken.what);
                failed.lock().unwrap().push(seed);
            }
        }
    };
    let (started, threads) = (
        Instant::now(),
        std::thread::available_parallelism()
            .unwrap()
            .get()
            .min(operations as usize),
    );
    std::thread::scope(|scope| (0..threads).for_each(|_| drop(scope.spawn(search))));
    let (total, failed) = (total.into_inner().unwrap(), failed.into_inner().unwrap());
    println!(
        "{} seeds in {:.0?}: {total:#?}",
        seeds.into_inner() - first,
        started.elapsed()
    );
    assert!(failed.is_empty(), "{}", explain(failed[0]));
    let expected = [
        "wipes",
        "failed reloads",
        "token deletions",
        "clock steps",
        "late calls",
        "shim kills",
        "live instances served only with the shim",
        "dead instances served only without the shim",
    ];
    for expected in expected
        .into_iter()
        .filter(|_| operations >= USUAL_OPERATIONS)
    {
        assert!(total.of(expected) > 0, "no {expected}");
    }
}

#[test]
fn a_shim_that_is_worse_than_none_is_found_out() {
    for (flaw, symptom) in [
        (
            Flaw::DoesNotRestore,
            "is alive, and served only without the shim",
        ),
        (Flaw::DoesNotEject, "is dead, and served only with the shim"),
        (
            Flaw::Without(Safeguard::StayWithdrawn),
            "was deregistered, and is served only with the shim",
        ),
    ] {
        let shows_it = |seed: &u64| {
            compare(*seed, Some(flaw), false)
                .broken
                .is_some_and(|it| it.what.contains(symptom))
        };
        let seed = (0..40)
            .find(shows_it)
            .unwrap_or_else(|| panic!("{flaw:?} goes unnoticed"));
        println!("{flaw:?}, seed {seed}");
    }
}
