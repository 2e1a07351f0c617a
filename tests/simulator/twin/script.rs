//! What happens in a burst. It follows from the seed alone, so that both plays get the same.

use std::time::Duration;

use fastrand::Rng;

use crate::simulator::consul::Liveness;

pub const APPS: usize = 32;
const STEPS: usize = 100;

#[derive(Clone, Copy, Debug)]
pub enum Deed {
    Start,
    /// `gives_up` if its agent is away, and `uses_old_token` for the one that it registered with.
    Stop {
        gives_up: bool,
        uses_old_token: bool,
    },
    /// It deregisters its ID, known or not, and then starts.
    Restart,
    Kill,
    /// Its process runs again, and does not register.
    Resume,
    Hang,
    StartSidecar,
    StopSidecar,
    KillSidecar,
    /// Another service takes its port, if that is free.
    Squat,
    /// An operator deregisters it, and it goes on running.
    Withdraw,
}

#[derive(Clone, Copy, Debug)]
pub enum Step {
    App(usize, Deed),
    StopAgent(Liveness),
    Wipe {
        clashes: bool,
    },
    ResumeAgent,
    Reload {
        lasts: Duration,
        syncs: bool,
        order: u64,
    },
    FailReload,
    Leader(bool),
    FlakyNetwork(bool),
    KillShim {
        after_steps: u32,
    },
    SetClock {
        minutes: i64,
    },
}

pub struct Burst {
    pub deletes_a_token: bool,
    /// Each with its time from the start.
    pub steps: Vec<(Duration, Step)>,
    /// The apps that an operator deregisters at the agent, early in the calm.
    pub withdrawn_around: Vec<usize>,
    /// The calm lasts until the agent has reaped what it will.
    pub is_calm_long: bool,
}

/// Each burst has only some kinds of fault, as one kind can hide what another would show.
pub fn burst(random: &mut Rng) -> Burst {
    let kinds = Vec::from_iter((0..8).filter(|_| random.u8(..3) == 0));
    let mut at = Duration::ZERO;
    let mut step = |_| {
        at += Duration::from_millis(if random.u8(..3) == 0 {
            0
        } else {
            random.u64(..400)
        });
        match random.choice(&kinds).filter(|_| random.u8(..7) == 0) {
            Some(kind) => (at, fault(*kind, random)),
            None => (at, Step::App(random.usize(..APPS), deed(random))),
        }
    };
    Burst {
        steps: (0..STEPS).map(&mut step).collect(),
        deletes_a_token: random.u8(..4) == 0,
        withdrawn_around: (0..random.u8(..3)).map(|_| random.usize(..APPS)).collect(),
        is_calm_long: random.u8(..4) == 0,
    }
}

fn deed(random: &mut Rng) -> Deed {
    match random.u8(..24) {
        0..4 => Deed::Start,
        4..6 => Deed::Stop {
            gives_up: random.bool(),
            uses_old_token: random.bool(),
        },
        6..9 => Deed::Restart,
        9..11 => Deed::Kill,
        11..14 => Deed::Resume,
        14 => Deed::Hang,
        15..19 => Deed::StartSidecar,
        19..21 => Deed::StopSidecar,
        21 => Deed::KillSidecar,
        22 => Deed::Squat,
        _ => Deed::Withdraw,
    }
}

fn fault(kind: u8, random: &mut Rng) -> Step {
    let reload = Step::Reload {
        lasts: Duration::from_millis(random.u64(100..2500)),
        syncs: random.u8(..4) == 0,
        order: random.u64(..),
    };
    match (kind, random.u8(..6)) {
        (0 | 1, 0..4) => Step::ResumeAgent,
        (0, _) => Step::StopAgent(
            random
                .choice([Liveness::Crashed, Liveness::Paused, Liveness::Left])
                .unwrap(),
        ),
        (1, _) => Step::Wipe {
            clashes: random.bool(),
        },
        (3, 0..2) => Step::FailReload,
        (2 | 3, _) => reload,
        (4, roll) => Step::Leader(roll > 1),
        (5, roll) => Step::FlakyNetwork(roll > 0),
        (6, _) => Step::KillShim {
            after_steps: random.u32(..40),
        },
        _ => Step::SetClock {
            minutes: random.i64(-60..=60),
        },
    }
}
