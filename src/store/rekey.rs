//! Moves what is known to other keys, when a node or a scope turns out to have another name.

use super::change::{Change, Edit};
use super::tables::Tables;
use crate::model::{Key, NodeKey};

impl Tables {
    /// The changes that give each record its new key. Where that has a record already, its parts stand.
    pub fn rekeyed(&self, new_key: impl Fn(&Key) -> Key) -> Vec<Change> {
        let mut changes = Vec::new();
        for (old, record) in self.records.iter().filter(|(key, _)| new_key(key) != **key) {
            let new = new_key(old);
            let mut moved = record.clone();
            let there = self.record(&new).clone();
            if let Some(instance) = there.instance {
                moved.note_instance(instance);
            }
            moved.state = there.state.or(moved.state);
            moved.ledger = there.ledger.or(moved.ledger);
            moved.removal = there.removal.or(moved.removal);
            moved.is_watched_link |= there.is_watched_link;
            changes.push(Edit::Whole(Box::default()).of(old));
            changes.push(Edit::Whole(moved.into()).of(&new));
        }
        for (old, definition) in self
            .definitions
            .iter()
            .filter(|(key, _)| new_key(key) != **key)
        {
            let new = new_key(old);
            let kept = self.definitions.get(&new).unwrap_or(definition).clone();
            changes.extend([Change::Definition(old.clone(), None), kept.of(&new)]);
        }
        for (old, lease) in self.leases.iter().filter(|(key, _)| new_key(key) != **key) {
            let new = new_key(old);
            let kept = self.leases.get(&new).unwrap_or(lease).clone();
            changes.extend([
                Change::Lease(old.clone(), None),
                Change::Lease(new, Some(kept)),
            ]);
        }
        changes
    }

    /// The same for this datacenter's records of one node.
    pub fn moved(&self, from: &NodeKey, to: &NodeKey) -> Vec<Change> {
        self.rekeyed(|key| match key.node == *from && key.scope.is_local() {
            true => key.on(to),
            false => key.clone(),
        })
    }
}
