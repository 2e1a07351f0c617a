//! What a consumer sees when things go wrong, with no shim and with a default one, side by side.

mod consumer;
mod site;

use std::sync::Mutex;
use std::thread::{self, sleep};

use self::consumer::{REQUESTS_A_SECOND, SERVICE};
use self::site::{Check, Site, id};
use crate::support::*;

/// Each takes four agents.
const FAULTS_AT_ONCE: usize = 4;

#[derive(Clone, Copy)]
struct Fault {
    what: &'static str,
    check: Check,
    on_the_worker: usize,
    on_another_host: usize,
    /// How long the consumer sends for, from the fault on.
    seconds: u64,
    happens: fn(&mut Site),
}

const fn fault(
    what: &'static str,
    check: Check,
    [on_the_worker, on_another_host]: [usize; 2],
    happens: fn(&mut Site),
) -> Fault {
    Fault {
        what,
        check,
        on_the_worker,
        on_another_host,
        seconds: 60,
        happens,
    }
}

const FAULTS: [Fault; 14] = [
    Fault {
        seconds: 165,
        ..fault(
            "The only app pauses for 105 s, and is reaped",
            Check::Ttl,
            [1, 0],
            pause,
        )
    },
    fault(
        "One of two apps is killed",
        Check::Without,
        [2, 0],
        |site| site.apps[0].kill(),
    ),
    fault("One of two apps is killed", Check::Tcp, [2, 0], |site| {
        site.apps[0].kill()
    }),
    fault(
        "Its token is deleted, and then it stops",
        Check::Tcp,
        [2, 0],
        |site| {
            site.consul.revoke(&site.token);
            site.stop(0);
        },
    ),
    fault(
        "Its token is deleted, and then it is killed",
        Check::Tcp,
        [2, 0],
        |site| {
            site.consul.revoke(&site.token);
            site.apps[0].kill();
        },
    ),
    fault(
        "It stops while its agent restarts",
        Check::Without,
        [1, 1],
        |site| {
            site.worker.kill();
            site.stop(0);
            site.worker.start();
        },
    ),
    fault(
        "Another service takes its port",
        Check::Tcp,
        [2, 0],
        take_the_port,
    ),
    fault(
        "A host returns without its two apps of three",
        Check::Without,
        [2, 1],
        reboot,
    ),
    fault(
        "The agent of both apps is wiped",
        Check::Tcp,
        [2, 0],
        |site| {
            site.consul.crash(&mut site.worker);
            site.worker.wipe();
            site.worker.start();
        },
    ),
    fault(
        "Both apps are down for 20 s",
        Check::Without,
        [2, 0],
        |site| {
            site.apps.iter_mut().for_each(App::kill);
            sleep(secs(20));
            site.apps.iter_mut().for_each(App::restart);
        },
    ),
    fault(
        "A rolling deploy of three apps",
        Check::Tcp,
        [3, 0],
        |site| {
            for old in 0..3 {
                site.deploy(&site.caller.clone());
                site.stop(old);
            }
        },
    ),
    fault(
        "The sidecar of one of two apps is swapped in 5 s",
        Check::Tcp,
        [2, 0],
        swap_the_sidecar,
    ),
    fault(
        "The sidecar of the only app is swapped in 5 s",
        Check::Tcp,
        [1, 0],
        swap_the_sidecar,
    ),
    fault(
        "The shim is killed, and starts 2 s later on a damaged state file",
        Check::Ttl,
        [2, 0],
        damage_the_shim,
    ),
];

fn pause(site: &mut Site) {
    site.beating.lock().unwrap().clear();
    site.apps[0].signal(Signal::STOP);
    sleep(secs(105));
    assert_eq!(
        site.worker.services(),
        NOTHING,
        "the agent has not reaped it"
    );
    site.apps[0].signal(Signal::CONT);
    site.beating.lock().unwrap().insert(id(0));
}

fn take_the_port(site: &mut Site) {
    site.apps[0].kill();
    let other = App::named("other", site.apps[0].address);
    site.caller.register([other.service("other", "other")]);
    site.apps.push(other);
}

fn reboot(site: &mut Site) {
    site.shim.iter_mut().for_each(Shim::kill);
    site.apps[..2].iter_mut().for_each(App::kill);
    site.consul.crash(&mut site.worker);
    site.shim.iter_mut().for_each(Shim::start);
    site.worker.start();
}

/// The consumer is outside the mesh, and dials the app itself.
fn swap_the_sidecar(site: &mut Site) {
    let sidecar = || [proxy("sidecar", &id(0), SERVICE)];
    site.caller.register(sidecar());
    sleep(secs(3));
    site.caller.deregister("sidecar").ok();
    sleep(secs(5));
    site.caller.register(sidecar());
}

fn damage_the_shim(site: &mut Site) {
    if let Some(shim) = &mut site.shim {
        shim.kill();
        std::fs::write(shim.path("state/state.redb"), "garbage").unwrap();
        sleep(secs(2));
        shim.start();
    }
}

impl Fault {
    fn failed_requests(self, has_shim: bool) -> usize {
        let mut site = Site::new(has_shim, self.check);
        (0..self.on_the_worker).for_each(|_| site.deploy(&site.caller.clone()));
        (0..self.on_another_host).for_each(|_| site.deploy(&site.consul.token(ROOT)));
        // The fault comes at a random moment of a check's round.
        sleep(secs(5) + secs(10).mul_f64(fastrand::f64()));
        let traffic = site.start_traffic(secs(self.seconds));
        (self.happens)(&mut site);
        traffic.join().unwrap()
    }

    fn compare(self) {
        let [alone, shimmed] = thread::scope(|scope| {
            let sides =
                [false, true].map(|has_shim| scope.spawn(move || self.failed_requests(has_shim)));
            sides.map(|side| side.join().unwrap())
        });
        let requests = self.seconds * u64::from(REQUESTS_A_SECOND);
        println!(
            "| {} | {} | {requests} | {alone} | {shimmed} |",
            self.what, self.check
        );
    }
}

pub fn run() {
    println!("| Fault | Check | Requests | Failed with no shim | Failed with the shim |");
    let faults = Mutex::new(FAULTS.into_iter());
    let work = || std::iter::from_fn(|| faults.lock().unwrap().next()).for_each(Fault::compare);
    thread::scope(|scope| (0..FAULTS_AT_ONCE).for_each(|_| drop(scope.spawn(work))));
}
