//! The wall clock is set while the shim runs.

use std::fs;
use std::process::Command;

use crate::support::*;

const HOUR: i64 = 3600;

fn with_a_clock(shim: Shim) -> Shim {
    let (library, steps) = (shim.path("clock.so"), shim.path("step"));
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/support/stepped_clock.c");
    run(Command::new("cc")
        .args(["-shared", "-fPIC", source, "-o"])
        .arg(&library))
    .exits(0);
    shim.variable("LD_PRELOAD", library)
        .variable("CLOCK_STEP_FILE", steps)
        .started()
        .identified()
}

fn set_clock(shim: &Shim, seconds_ahead: i64) {
    fs::write(shim.path("next-step"), seconds_ahead.to_string()).unwrap();
    fs::rename(shim.path("next-step"), shim.path("step")).unwrap();
}

#[test]
fn a_step_back_between_two_registers_does_not_make_the_newer_id_the_older() {
    let consul = Consul::start();
    let app = App::start(&consul.net);
    let shim = with_a_clock(Shim::new(
        &consul.net,
        consul.address,
        "--reap-replaced-after 2s",
    ));
    shim.register([app.service("older", "web")]);
    set_clock(&shim, -HOUR);
    shim.register([app.service("newer", "web")]);
    eventually("one is reaped", || consul.services().len() == 1);
    consul.has(["newer"]);
}

#[test]
fn a_step_forward_ends_neither_a_queued_removal_nor_the_time_for_repeats() {
    let consul = Consul::start();
    let double = Double::to(&consul.net, consul.address);
    let shim = with_a_clock(Shim::new(&consul.net, double.address, ""));
    shim.register([service("queued", "web"), service("repeated", "web")]);
    shim.deregister("repeated").ok();
    double.script(|_| Reaction::Reset);
    shim.deregister("queued").is(502).did("queued");
    set_clock(&shim, 100 * HOUR);
    double.heal();
    consul.comes_to_have([]);
    shim.deregister("repeated").ok().did("already-removed");
    let told_at: jiff::Timestamp = shim.status()["recent"][0]["at"]
        .as_str()
        .unwrap()
        .parse()
        .unwrap();
    assert!(
        told_at > jiff::Timestamp::now() + secs(99 * 3600),
        "the clock was not set"
    );
}

#[test]
fn a_step_to_the_time_of_the_tokens_expiry_ends_no_ejection() {
    let consul = Consul::with_acls();
    let shim = consul.unstarted_shim_for(consul.address, "");
    fs::write(
        shim.path("token"),
        consul.expiring_fallback_token("1h").secret,
    )
    .unwrap();
    let issued_at = std::time::Instant::now();
    let (shim, mut app) = (with_a_clock(shim), App::start(&consul.net));
    consul.register([app.service("web", "web")]);
    shim.sees(&[&app]);
    app.kill();
    consul.comes_to_serve("web", []);

    set_clock(&shim, HOUR - issued_at.elapsed().as_secs() as i64);
    // The token is examined every 10 s.
    stays(secs(12), "it is ejected", || {
        consul.passing("web").is_empty()
    });
}
