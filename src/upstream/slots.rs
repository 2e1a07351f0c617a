//! Shares out the connections that an agent allows one address.

/// Who wants a connection. Each class leaves room for the ones after it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    /// Held for minutes, so it is refused rather than queued.
    Parked,
    Ordinary,
    /// Registers, deregisters and the shim's own calls.
    Repair,
}

#[derive(Default)]
pub(super) struct Slots {
    pub limit: usize,
    pub busy: usize,
    parked: usize,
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
        let free = match class {
            Class::Parked => self.parked < self.allowed(class) && self.busy < self.allowed(Class::Ordinary),
            Class::Ordinary | Class::Repair => self.busy < self.allowed(class),
        };
        self.busy += usize::from(free);
        self.parked += usize::from(free && class == Class::Parked);
        free
    }

    pub fn give_back(&mut self, class: Class) {
        self.busy -= 1;
        self.parked -= usize::from(class == Class::Parked);
    }

    /// Whether waiting could help: parked queries do not end soon.
    pub fn may_free_up(&self, class: Class) -> bool {
        class != Class::Parked || self.parked < self.allowed(class)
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
}
