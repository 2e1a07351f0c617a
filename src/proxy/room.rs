//! Counts client connections, and keeps one address from taking them all.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::semaphore::Requester;

#[derive(Clone, Default)]
pub(super) struct ConnectionCounts(Arc<Mutex<Counts>>);

#[derive(Default)]
struct Counts {
    total: usize,
    by_requester: HashMap<Requester, usize>,
}

/// One connection's place, until it is dropped.
pub(super) struct Room {
    counts: ConnectionCounts,
    requester: Requester,
}

impl ConnectionCounts {
    pub fn total(&self) -> usize {
        self.0.lock().total
    }

    /// The last tenth is kept for the addresses that have fewer connections than are still free.
    pub fn admit(&self, requester: Requester, limit: usize) -> Option<Room> {
        let mut counts = self.0.lock();
        let free = limit.saturating_sub(counts.total);
        let held = counts.by_requester.get(&requester).copied().unwrap_or(0);
        if free <= (limit / 10).min(held) {
            return None;
        }
        counts.total += 1;
        counts.by_requester.insert(requester, held + 1);
        Some(Room {
            counts: self.clone(),
            requester,
        })
    }
}

impl Drop for Room {
    fn drop(&mut self) {
        let mut counts = self.counts.0.lock();
        counts.total -= 1;
        if let Entry::Occupied(mut held) = counts.by_requester.entry(self.requester) {
            *held.get_mut() -= 1;
            if *held.get() == 0 {
                held.remove();
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_address_leaves_room_for_the_next() {
        for (limit, expected) in [(100, [90, 5, 3, 1, 1, 0]), (3, [3, 0, 0, 0, 0, 0])] {
            let counts = ConnectionCounts::default();
            let take_all = |host: u8| {
                let requester = Requester::Address([127, 0, 0, host].into());
                Vec::from_iter(std::iter::from_fn(|| counts.admit(requester, limit)))
            };
            let taken = [1, 2, 3, 4, 5, 6].map(take_all);
            assert_eq!(taken.each_ref().map(Vec::len), expected);
            drop(taken);
            assert!(counts.total() == 0 && counts.0.lock().by_requester.is_empty());
        }
    }
}
