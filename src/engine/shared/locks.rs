//! Keeps calls that touch the same or linked instances from interleaving.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::model::Key;

/// Locks on sets of keys. A set is taken whole or not at all, which rules out
/// deadlock, and in order of arrival, so a register never overtakes a deregister.
#[derive(Clone, Default)]
pub struct KeyLocks(Arc<Mutex<LockTable>>);

#[derive(Default)]
struct LockTable {
    clock: u64,
    queues: HashMap<Key, KeyQueue>,
    /// Only what some living cursor could ask about.
    touched_keys: HashMap<Key, Touched>,
    cursors: BTreeSet<u64>,
}

#[derive(Default)]
struct KeyQueue {
    held: bool,
    waiting: BTreeMap<u64, Arc<Notify>>,
}

#[derive(Clone, Copy, Default)]
struct Touched {
    released: u64,
    registered: u64,
    gained_proxy: u64,
}

pub struct KeyGuard {
    locks: KeyLocks,
    ticket: u64,
    keys: BTreeSet<Key>,
    held: bool,
    wake: Arc<Notify>,
}

/// Tells what has happened to a key since the cursor was made.
pub struct ChangeCursor {
    locks: KeyLocks,
    since: u64,
    /// Keys that its owner has itself released since then, with when.
    own_releases: HashMap<Key, u64>,
}

impl LockTable {
    fn tick(&mut self) -> u64 {
        self.clock += 1;
        self.clock
    }

    fn touch(&mut self, key: &Key, note: impl FnOnce(&mut Touched, u64)) {
        if !self.cursors.is_empty() {
            let now = self.tick();
            note(self.touched_keys.entry(key.clone()).or_default(), now);
        }
    }
}

impl KeyLocks {
    pub async fn lock(&self, keys: impl IntoIterator<Item = Key>) -> KeyGuard {
        let ticket = self.0.lock().tick();
        let mut guard = KeyGuard {
            locks: self.clone(),
            ticket,
            keys: BTreeSet::new(),
            held: false,
            wake: Arc::default(),
        };
        guard.extend(keys).await;
        guard
    }

    pub fn cursor(&self) -> ChangeCursor {
        let mut state = self.0.lock();
        let since = state.tick();
        state.cursors.insert(since);
        ChangeCursor {
            locks: self.clone(),
            since,
            own_releases: HashMap::new(),
        }
    }

    /// Tells cursors that a proxy for these is waiting to be registered.
    pub fn expect_proxy(&self, destinations: impl IntoIterator<Item = Key>) {
        let mut state = self.0.lock();
        destinations
            .into_iter()
            .for_each(|key| state.touch(&key.folded(), |touched, now| touched.gained_proxy = now));
    }

    fn is_held(&self, key: &Key) -> bool {
        self.0
            .lock()
            .queues
            .get(&key.folded())
            .is_some_and(|queue| queue.held)
    }
}

impl KeyGuard {
    pub fn covers(&self, key: &Key) -> bool {
        self.keys.contains(&key.folded())
    }

    pub fn keys(&self) -> impl Iterator<Item = &Key> {
        self.keys.iter()
    }

    /// Takes more keys. If that means waiting, it lets go of the others
    /// meanwhile, but keeps its place in their queues.
    pub async fn extend(&mut self, keys: impl IntoIterator<Item = Key>) {
        {
            let mut state = self.locks.0.lock();
            let was_held = std::mem::take(&mut self.held);
            for key in self.keys.iter().filter(|_| was_held) {
                state.queues.entry(key.clone()).or_default().held = false;
            }
            // The catalog ignores letter case, so `WEB` and `web` share an entry and a lock.
            self.keys.extend(keys.into_iter().map(|key| key.folded()));
            for key in &self.keys {
                let queue = state.queues.entry(key.clone()).or_default();
                queue.waiting.insert(self.ticket, self.wake.clone());
                queue.wake_first();
            }
        }
        while !self.try_take() {
            self.wake.notified().await;
        }
    }

    /// Tells cursors that these instances have been registered, and that those have gained a proxy.
    pub fn mark_registered<'k>(
        &self,
        these: impl IntoIterator<Item = &'k Key>,
        destinations: impl IntoIterator<Item = Key>,
    ) {
        let mut state = self.locks.0.lock();
        these
            .into_iter()
            .for_each(|key| state.touch(&key.folded(), |touched, now| touched.registered = now));
        destinations
            .into_iter()
            .for_each(|key| state.touch(&key.folded(), |touched, now| touched.gained_proxy = now));
    }

    fn try_take(&mut self) -> bool {
        let mut state = self.locks.0.lock();
        let is_next =
            |queue: &KeyQueue| !queue.held && queue.waiting.keys().next() == Some(&self.ticket);
        self.held = self
            .keys
            .iter()
            .all(|key| state.queues.get(key).is_some_and(is_next));
        for key in self.keys.iter().filter(|_| self.held) {
            let queue = state.queues.entry(key.clone()).or_default();
            queue.waiting.remove(&self.ticket);
            queue.held = true;
        }
        self.held
    }
}

impl KeyQueue {
    fn wake_first(&self) {
        if let Some(first) = self.waiting.values().next() {
            first.notify_one();
        }
    }
}

impl Drop for KeyGuard {
    fn drop(&mut self) {
        let mut state = self.locks.0.lock();
        for key in &self.keys {
            if self.held {
                state.touch(key, |touched, now| touched.released = now);
            }
            let queue = state.queues.entry(key.clone()).or_default();
            queue.held &= !self.held;
            queue.waiting.remove(&self.ticket);
            queue.wake_first();
            if !queue.held && queue.waiting.is_empty() {
                state.queues.remove(key);
            }
        }
    }
}

impl ChangeCursor {
    /// Whether any call that held this key has ended.
    pub fn saw_change(&self, key: &Key) -> bool {
        self.touched(key).released
            > self
                .own_releases
                .get(&key.folded())
                .copied()
                .unwrap_or(self.since)
    }

    /// Drops its owner's guard, which is no change to that owner.
    pub fn release(&mut self, guard: KeyGuard) {
        let keys = guard.keys.clone();
        drop(guard);
        let now = self.locks.0.lock().clock;
        self.own_releases
            .extend(keys.into_iter().map(|key| (key, now)));
    }

    pub fn saw_register(&self, key: &Key) -> bool {
        self.touched(key).registered > self.since
    }

    pub fn saw_new_proxy(&self, key: &Key) -> bool {
        self.touched(key).gained_proxy > self.since
    }

    /// Whether a call has held this key, or still does.
    pub fn saw_activity(&self, key: &Key) -> bool {
        self.saw_change(key) || self.locks.is_held(key)
    }

    fn touched(&self, key: &Key) -> Touched {
        self.locks
            .0
            .lock()
            .touched_keys
            .get(&key.folded())
            .copied()
            .unwrap_or_default()
    }
}

impl Drop for ChangeCursor {
    fn drop(&mut self) {
        let mut state = self.locks.0.lock();
        state.cursors.remove(&self.since);
        match state.cursors.first().copied() {
            None => state.touched_keys = HashMap::new(),
            Some(oldest) if oldest > self.since => {
                state
                    .touched_keys
                    .retain(|_, it| it.released.max(it.registered).max(it.gained_proxy) > oldest);
            }
            Some(_) => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;
    use crate::model::build::key;

    fn keys(ids: &[&str]) -> Vec<Key> {
        ids.iter().map(|id| key("n", id)).collect()
    }

    #[test]
    fn overlapping_guards_take_turns_in_order_and_others_do_not_wait() {
        let locks = KeyLocks::default();
        let first = locks.lock(keys(&["a"])).now_or_never().unwrap();
        let mut second = locks.lock(keys(&["A", "b"])).boxed();
        let mut third = locks.lock(keys(&["b"])).boxed();
        assert!((&mut second).now_or_never().is_none());
        assert!((&mut third).now_or_never().is_none());
        assert!(locks.lock(keys(&["c"])).now_or_never().is_some());
        drop(first);
        assert!((&mut third).now_or_never().is_none());
        drop(second.now_or_never().unwrap());
        drop(third.now_or_never().unwrap());
        assert!(locks.0.lock().queues.is_empty());
    }

    #[test]
    fn two_guards_that_reach_for_each_others_keys_do_not_deadlock() {
        let locks = KeyLocks::default();
        let mut older = locks.lock(keys(&["a"])).now_or_never().unwrap();
        let mut newer = locks.lock(keys(&["b"])).now_or_never().unwrap();
        let mut older_grows = older.extend(keys(&["b"])).boxed();
        let mut newer_grows = newer.extend(keys(&["a"])).boxed();
        assert!((&mut older_grows).now_or_never().is_none());
        assert!((&mut newer_grows).now_or_never().is_none());
        assert!(older_grows.now_or_never().is_some());
        drop(older);
        assert!(newer_grows.now_or_never().is_some());
    }

    #[test]
    fn a_cursor_sees_only_what_came_after_it() {
        let locks = KeyLocks::default();
        let early = locks.cursor();
        locks
            .lock(keys(&["a"]))
            .now_or_never()
            .unwrap()
            .mark_registered(&keys(&["a"]), []);
        let late = locks.cursor();
        drop(locks.lock(keys(&["b"])).now_or_never());
        assert!(early.saw_register(&key("n", "a")) && !late.saw_change(&key("n", "a")));
        assert!(late.saw_change(&key("n", "b")) && !late.saw_register(&key("n", "b")));
        drop((early, late));
        assert!(locks.0.lock().touched_keys.is_empty());
    }
}
