//! Shares out the connections that an agent allows one address.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use crate::semaphore::Requester;

/// What a connection is wanted for. No class can take all the room from the others.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Class {
    /// Held for minutes, so it is refused rather than queued.
    Parked,
    Read,
    Write,
    /// A write whose body is still arriving.
    Upload,
    /// Registers, deregisters and the shim's own calls.
    Repair,
}

/// One caller's requests of one class. Its unread replies then hold up not even its own heartbeats.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Holder {
    pub class: Class,
    pub requester: Requester,
}

impl Holder {
    pub fn shim(class: Class) -> Self {
        Self {
            class,
            requester: Requester::Shim,
        }
    }
}

/// The classes that are counted together.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Share {
    Parked,
    Ordinary,
    Repair,
}

impl Class {
    fn share(self) -> Share {
        match self {
            Self::Parked => Share::Parked,
            Self::Read | Self::Write | Self::Upload => Share::Ordinary,
            Self::Repair => Share::Repair,
        }
    }

    /// The share that has one limit together with parked queries, as far as this class is concerned.
    fn beside_parked(self) -> Share {
        if self == Self::Repair {
            Share::Repair
        } else {
            Share::Ordinary
        }
    }
}

/// How many connections the agent allows. The shares of it go in steps of 5%, or at most 64.
/// The last step is left to other programs that reach the agent from this address.
#[derive(Clone, Copy)]
pub(super) struct Limit(pub usize);

impl Limit {
    fn step(self) -> usize {
        self.0.div_ceil(20).min(64)
    }

    fn less(self, steps: usize) -> usize {
        self.0.saturating_sub(steps * self.step()).max(1)
    }
}

#[derive(Default)]
pub(super) struct Slots {
    pub busy: usize,
    /// Nothing has to be left for others.
    has_one_holder: bool,
    /// By share, how many slots are held, and how many have been given back.
    held: [usize; 3],
    returned: [u64; 3],
    by_holder: HashMap<Holder, usize>,
}

impl Slots {
    pub fn new(has_one_holder: bool) -> Self {
        Self {
            has_one_holder,
            ..Self::default()
        }
    }

    pub fn take(&mut self, holder: Holder, limit: Limit) -> bool {
        let with_parked =
            self.held[Share::Parked as usize] + self.held[holder.class.beside_parked() as usize];
        let free = limit
            .less(2)
            .saturating_sub(with_parked)
            .min(limit.less(1).saturating_sub(self.busy));
        let may_take = match holder.class.share() {
            _ if self.has_one_holder => self.busy < limit.less(1),
            // Its caller decides how long it is held, so no caller may hold more than it leaves to the others.
            Share::Ordinary => self.held_by(holder) < free,
            Share::Parked => free > 0 && self.may_free_up(holder, limit),
            Share::Repair => free > 0,
        };
        if may_take {
            self.busy += 1;
            self.held[holder.class.share() as usize] += 1;
            *self.by_holder.entry(holder).or_default() += 1;
        }
        may_take
    }

    pub fn give_back(&mut self, holder: Holder) {
        self.busy -= 1;
        self.held[holder.class.share() as usize] -= 1;
        self.returned[holder.class.share() as usize] += 1;
        if let Entry::Occupied(mut held) = self.by_holder.entry(holder) {
            *held.get_mut() -= 1;
            if *held.get() == 0 {
                held.remove();
            }
        }
    }

    /// Goes up whenever a slot comes free in the share of this class.
    pub fn freed_for(&self, class: Class) -> u64 {
        self.returned[Share::Parked as usize] + self.returned[class.beside_parked() as usize]
    }

    /// Whether waiting could help: parked queries do not end soon.
    /// When they have their share, one more step is open to the callers that have few.
    pub fn may_free_up(&self, holder: Holder, limit: Limit) -> bool {
        let parked = self.held[Share::Parked as usize];
        holder.class != Class::Parked
            || parked < limit.less(4)
            || parked + self.held_by(holder) < limit.less(3)
    }

    fn held_by(&self, holder: Holder) -> usize {
        self.by_holder.get(&holder).copied().unwrap_or(0)
    }
}

#[cfg(test)]
mod tests {
    use super::Class::*;
    use super::*;

    /// How many connections each caller gets for its class, one after the other.
    fn fill<const N: usize>(
        slots: &mut Slots,
        limit: usize,
        wanted: [(u8, Class); N],
    ) -> [usize; N] {
        wanted.map(|(caller, class)| {
            let holder = Holder {
                class,
                requester: Requester::Address([127, 0, 0, caller].into()),
            };
            (0..limit)
                .filter(|_| slots.take(holder, Limit(limit)))
                .count()
        })
    }

    #[test]
    fn each_class_leaves_room_for_the_next() {
        let in_turn = |limit: usize| {
            fill(
                &mut Slots::default(),
                limit,
                [(1, Parked), (1, Read), (1, Repair)],
            )
        };
        assert_eq!(in_turn(200), [160, 10, 20]);
        assert_eq!(in_turn(10), [6, 1, 2]);
        assert_eq!(in_turn(10_000), [9744, 64, 128]);
    }

    #[test]
    fn each_caller_leaves_room_for_the_next() {
        let greedy = [(1, Read), (1, Upload), (1, Write), (2, Read), (3, Read)];
        assert_eq!(
            fill(&mut Slots::default(), 200, greedy),
            [90, 45, 23, 11, 6]
        );
        let watchers = [(1, Parked), (2, Parked), (3, Parked), (4, Write)];
        assert_eq!(fill(&mut Slots::default(), 200, watchers), [160, 5, 3, 6]);
        assert_eq!(fill(&mut Slots::new(true), 200, [(1, Read)]), [190]);
    }

    #[test]
    fn a_storm_of_repairs_leaves_room_for_ordinary_requests() {
        let mut slots = Slots::default();
        assert_eq!(
            fill(&mut slots, 200, [(1, Parked), (1, Repair), (1, Read)]),
            [160, 20, 5]
        );
        // The watcher's regular calls must not keep a hopeless wait going.
        slots.give_back(Holder {
            class: Repair,
            requester: Requester::Address([127, 0, 0, 1].into()),
        });
        assert_eq!([Read, Repair].map(|it| slots.freed_for(it)), [0, 1]);
    }
}
