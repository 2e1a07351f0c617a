//! Keeps calls that touch the same or linked instances from interleaving.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::model::Key;

/// Locks on sets of keys. A set is taken whole or not at all, which rules out
/// deadlock, and in order of arrival, so a register never overtakes a deregister.
#[derive(Clone, Default)]
pub struct Order(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    clock: u64,
    queues: HashMap<Key, Queue>,
    /// Only what some living witness could ask about.
    history: HashMap<Key, Touched>,
    witnesses: BTreeSet<u64>,
}

#[derive(Default)]
struct Queue {
    held: bool,
    waiting: BTreeMap<u64, Arc<Notify>>,
}

#[derive(Clone, Copy, Default)]
struct Touched {
    released: u64,
    registered: u64,
}

pub struct Hold {
    order: Order,
    ticket: u64,
    keys: BTreeSet<Key>,
    held: bool,
    wake: Arc<Notify>,
}

/// Tells what has happened to a key since the witness was made.
pub struct Witness {
    order: Order,
    since: u64,
}

impl State {
    fn tick(&mut self) -> u64 {
        self.clock += 1;
        self.clock
    }

    fn touch(&mut self, key: &Key, note: impl FnOnce(&mut Touched, u64)) {
        if !self.witnesses.is_empty() {
            let now = self.tick();
            note(self.history.entry(key.clone()).or_default(), now);
        }
    }
}

impl Order {
    pub async fn hold(&self, keys: impl IntoIterator<Item = Key>) -> Hold {
        let ticket = self.0.lock().tick();
        let mut hold = Hold { order: self.clone(), ticket, keys: BTreeSet::new(), held: false, wake: Arc::default() };
        hold.extend(keys).await;
        hold
    }

    pub fn witness(&self) -> Witness {
        let mut state = self.0.lock();
        let since = state.tick();
        state.witnesses.insert(since);
        Witness { order: self.clone(), since }
    }

    pub fn is_held(&self, key: &Key) -> bool {
        self.0.lock().queues.get(&key.folded()).is_some_and(|queue| queue.held)
    }
}

impl Hold {
    pub fn covers(&self, key: &Key) -> bool {
        self.keys.contains(&key.folded())
    }

    /// Takes more keys. If that means waiting, it lets go of the others
    /// meanwhile, but keeps its place in their queues.
    pub async fn extend(&mut self, keys: impl IntoIterator<Item = Key>) {
        {
            let mut state = self.order.0.lock();
            let was_held = std::mem::take(&mut self.held);
            for key in self.keys.iter().filter(|_| was_held) {
                state.queues.entry(key.clone()).or_default().held = false;
            }
            // The catalog ignores letter case, so `WEB` and `web` share a row and a lock.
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

    /// Tells witnesses that these instances have been registered.
    pub fn mark_registered(&self) {
        let mut state = self.order.0.lock();
        for key in &self.keys {
            state.touch(key, |touched, now| touched.registered = now);
        }
    }

    fn try_take(&mut self) -> bool {
        let mut state = self.order.0.lock();
        let is_next = |queue: &Queue| !queue.held && queue.waiting.keys().next() == Some(&self.ticket);
        self.held = self.keys.iter().all(|key| state.queues.get(key).is_some_and(is_next));
        for key in self.keys.iter().filter(|_| self.held) {
            let queue = state.queues.entry(key.clone()).or_default();
            queue.waiting.remove(&self.ticket);
            queue.held = true;
        }
        self.held
    }
}

impl Queue {
    fn wake_first(&self) {
        if let Some(first) = self.waiting.values().next() {
            first.notify_one();
        }
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        let mut state = self.order.0.lock();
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

impl Witness {
    /// Whether any call that held this key has ended.
    pub fn saw_change(&self, key: &Key) -> bool {
        self.touched(key).released > self.since
    }

    pub fn saw_register(&self, key: &Key) -> bool {
        self.touched(key).registered > self.since
    }

    /// Whether a call has held this key, or still does.
    pub fn saw_activity(&self, key: &Key) -> bool {
        self.saw_change(key) || self.order.is_held(key)
    }

    fn touched(&self, key: &Key) -> Touched {
        self.order.0.lock().history.get(&key.folded()).copied().unwrap_or_default()
    }
}

impl Drop for Witness {
    fn drop(&mut self) {
        let mut state = self.order.0.lock();
        state.witnesses.remove(&self.since);
        match state.witnesses.first().copied() {
            None => state.history = HashMap::new(),
            Some(oldest) if oldest > self.since => {
                state.history.retain(|_, it| it.released.max(it.registered) > oldest);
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
    fn overlapping_holds_take_turns_in_order_and_others_do_not_wait() {
        let order = Order::default();
        let first = order.hold(keys(&["a"])).now_or_never().unwrap();
        let mut second = order.hold(keys(&["A", "b"])).boxed();
        let mut third = order.hold(keys(&["b"])).boxed();
        assert!((&mut second).now_or_never().is_none());
        assert!((&mut third).now_or_never().is_none());
        assert!(order.hold(keys(&["c"])).now_or_never().is_some());
        drop(first);
        assert!((&mut third).now_or_never().is_none());
        drop(second.now_or_never().unwrap());
        drop(third.now_or_never().unwrap());
        assert!(order.0.lock().queues.is_empty());
    }

    #[test]
    fn two_holds_that_reach_for_each_others_keys_do_not_deadlock() {
        let order = Order::default();
        let mut older = order.hold(keys(&["a"])).now_or_never().unwrap();
        let mut newer = order.hold(keys(&["b"])).now_or_never().unwrap();
        let mut older_grows = older.extend(keys(&["b"])).boxed();
        let mut newer_grows = newer.extend(keys(&["a"])).boxed();
        assert!((&mut older_grows).now_or_never().is_none());
        assert!((&mut newer_grows).now_or_never().is_none());
        assert!(older_grows.now_or_never().is_some());
        drop(older);
        assert!(newer_grows.now_or_never().is_some());
    }

    #[test]
    fn a_witness_sees_only_what_came_after_it() {
        let order = Order::default();
        let early = order.witness();
        order.hold(keys(&["a"])).now_or_never().unwrap().mark_registered();
        let late = order.witness();
        drop(order.hold(keys(&["b"])).now_or_never());
        assert!(early.saw_register(&key("n", "a")) && !late.saw_change(&key("n", "a")));
        assert!(late.saw_change(&key("n", "b")) && !late.saw_register(&key("n", "b")));
        drop((early, late));
        assert!(order.0.lock().history.is_empty());
    }
}
