//! Shares out the connections that an agent allows one address.

/// Who wants a connection. No class can take all the room from the others.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    /// Held for minutes, so it is refused rather than queued.
    Parked,
    Ordinary,
    /// Registers, deregisters and the shim's own calls.
    Repair,
}

impl Class {
    /// The class that has one share together with parked queries, as far as this one is concerned.
    fn beside_parked(self) -> Self {
        if self == Self::Repair { Self::Repair } else { Self::Ordinary }
    }
}

#[derive(Default)]
pub(super) struct Slots {
    pub limit: usize,
    pub busy: usize,
    /// By class, how many slots are held, and how many have been given back.
    held: [usize; 3],
    returned: [u64; 3],
}

impl Slots {
    /// 80, 90 and 95 percent of the limit, in steps of at most 64. The
    /// last step is left to other programs that reach the agent from this address.
    pub fn allowed(&self, class: Class) -> usize {
        let gap = self.limit.div_ceil(20).min(64);
        let reserved = match class {
            Class::Parked => 4 * gap,
            Class::Ordinary => 2 * gap,
            Class::Repair => gap,
        };
        self.limit.saturating_sub(reserved).max(1)
    }

    pub fn take(&mut self, class: Class) -> bool {
        let with_parked = self.held[Class::Parked as usize] + self.held[class.beside_parked() as usize];
        let is_free = self.may_free_up(class)
            && with_parked < self.allowed(Class::Ordinary)
            && self.busy < self.allowed(Class::Repair);
        self.busy += usize::from(is_free);
        self.held[class as usize] += usize::from(is_free);
        is_free
    }

    pub fn give_back(&mut self, class: Class) {
        self.busy -= 1;
        self.held[class as usize] -= 1;
        self.returned[class as usize] += 1;
    }

    /// Goes up whenever a slot comes free in the share of this class.
    pub fn freed_for(&self, class: Class) -> u64 {
        self.returned[Class::Parked as usize] + self.returned[class.beside_parked() as usize]
    }

    /// Whether waiting could help: parked queries do not end soon.
    pub fn may_free_up(&self, class: Class) -> bool {
        class != Class::Parked || self.held[class as usize] < self.allowed(class)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fill(limit: usize) -> [usize; 3] {
        let mut slots = Slots { limit, ..Slots::default() };
        [Class::Parked, Class::Ordinary, Class::Repair].map(|class| (0..limit).filter(|_| slots.take(class)).count())
    }

    #[test]
    fn each_class_leaves_room_for_the_next() {
        assert_eq!(fill(200), [160, 20, 10]);
        assert_eq!(fill(10), [6, 2, 1]);
        assert_eq!(fill(10_000), [9744, 128, 64]);
    }

    #[test]
    fn a_storm_of_repairs_leaves_room_for_ordinary_requests() {
        let mut slots = Slots { limit: 200, ..Slots::default() };
        let taken =
            [Class::Parked, Class::Repair, Class::Ordinary].map(|it| (0..200).filter(|_| slots.take(it)).count());
        assert_eq!(taken, [160, 20, 10]);
        // The watcher's regular calls must not keep a hopeless wait going.
        slots.give_back(Class::Repair);
        assert_eq!([Class::Ordinary, Class::Repair].map(|it| slots.freed_for(it)), [0, 1]);
    }
}
