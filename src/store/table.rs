//! A bounded map in memory that remembers what the disk has yet to learn.

use std::collections::{BTreeMap, HashMap};
use std::time::Instant;

use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::disk::Change;
use super::writer::WRITTEN_WITHIN;
use crate::model::{Key, NodeName};

pub struct Table<V> {
    name: &'static str,
    limit: usize,
    inner: Mutex<Inner<V>>,
}

struct Inner<V> {
    rows: BTreeMap<Key, V>,
    /// Keys changed since the last write, and whether the disk has each. A row
    /// that comes and goes unwritten leaves nothing here, which bounds this
    /// map while the disk is failing.
    changed: HashMap<Key, bool>,
    last_removal: Option<Instant>,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Full;

impl<V: Clone + PartialEq> Table<V> {
    pub(super) fn new(name: &'static str, limit: usize) -> Self {
        let inner = Mutex::new(Inner { rows: BTreeMap::new(), changed: HashMap::new(), last_removal: None });
        Self { name, limit, inner }
    }

    pub fn len(&self) -> usize {
        self.inner.lock().rows.len()
    }

    pub fn limit(&self) -> usize {
        self.limit
    }

    pub fn get(&self, key: &Key) -> Option<V> {
        self.inner.lock().rows.get(key).cloned()
    }

    /// Replacing a row always works; adding one fails at the limit.
    pub fn insert(&self, key: Key, value: V) -> Result<(), Full> {
        let mut inner = self.inner.lock();
        let existed = match inner.rows.get(&key) {
            Some(old) if *old == value => return Ok(()),
            None if inner.rows.len() >= self.limit => return Err(Full),
            old => old.is_some(),
        };
        inner.changed.entry(key.clone()).or_insert(existed);
        inner.rows.insert(key, value);
        Ok(())
    }

    pub fn remove(&self, key: &Key) -> Option<V> {
        let mut inner = self.inner.lock();
        let value = inner.rows.remove(key)?;
        if inner.changed.remove(key) != Some(false) {
            inner.changed.insert(key.clone(), true);
            inner.last_removal = Some(Instant::now());
        }
        Some(value)
    }

    /// Whether a crash now could bring a removed row back.
    pub fn may_have_unwritten_removals(&self) -> bool {
        self.inner.lock().last_removal.is_some_and(|at| at.elapsed() < WRITTEN_WITHIN)
    }

    /// Removes the rows that match, and returns them.
    pub fn remove_where(&self, matches: impl Fn(&Key, &V) -> bool) -> Vec<(Key, V)> {
        let found = self.collect(|key, value| matches(key, value).then(|| key.clone()));
        found.into_iter().filter_map(|key| self.remove(&key).map(|value| (key, value))).collect()
    }

    pub fn collect<T>(&self, mut pick: impl FnMut(&Key, &V) -> Option<T>) -> Vec<T> {
        self.inner.lock().rows.iter().filter_map(|(key, value)| pick(key, value)).collect()
    }

    pub fn all(&self) -> Vec<(Key, V)> {
        self.collect(|key, value| Some((key.clone(), value.clone())))
    }

    /// The rows with this key's ID, on any node.
    pub fn namesakes(&self, key: &Key) -> Vec<(NodeName, V)> {
        let inner = self.inner.lock();
        let from_here = inner.rows.range(key.on(&NodeName::default())..);
        let same_id = from_here.take_while(|(other, _)| other.on(&key.node) == *key);
        same_id.map(|(other, value)| (other.node.clone(), value.clone())).collect()
    }
}

/// A table as the disk sees it.
pub(super) trait Stored {
    fn name(&self) -> &'static str;
    fn load(&self, row: &[u8]) -> serde_json::Result<()>;
    fn take_changes(&self) -> serde_json::Result<Vec<Change>>;
}

impl<V: Clone + Serialize + DeserializeOwned> Stored for Table<V> {
    fn name(&self) -> &'static str {
        self.name
    }

    /// Ignores the limit: lowering it must not lose what is recorded.
    fn load(&self, row: &[u8]) -> serde_json::Result<()> {
        let (key, value) = serde_json::from_slice(row)?;
        self.inner.lock().rows.insert(key, value);
        Ok(())
    }

    fn take_changes(&self) -> serde_json::Result<Vec<Change>> {
        // Encoding happens outside the lock, which the worker thread needs.
        let changed: Vec<(Key, Option<V>)> = {
            let Inner { rows, changed, .. } = &mut *self.inner.lock();
            let with_value = |key: Key| (key.clone(), rows.get(&key).cloned());
            std::mem::take(changed).into_keys().map(with_value).collect()
        };
        let encode = |(key, value): (Key, Option<V>)| {
            Ok(Change {
                table: self.name,
                // Equal keys must be equal bytes, and node names ignore case.
                key: serde_json::to_vec(&key.on(&key.node.folded()))?,
                row: value.map(|value| serde_json::to_vec(&(key, value))).transpose()?,
            })
        };
        changed.into_iter().map(encode).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::build::key;

    #[test]
    fn a_full_table_refuses_new_rows_and_still_replaces_old_ones() {
        let table = Table::new("t", 1);
        assert_eq!(table.insert(key("n", "a"), 1), Ok(()));
        assert_eq!(table.insert(key("n", "b"), 1), Err(Full));
        assert_eq!(table.insert(key("N", "a"), 2), Ok(()));
        assert_eq!(table.all(), [(key("n", "a"), 2)]);
    }

    #[test]
    fn only_a_row_that_reached_the_disk_needs_deleting_there() {
        let table = Table::new("t", 9);
        table.insert(key("n", "written"), 1).unwrap();
        let written = table.take_changes().unwrap().remove(0);
        table.insert(key("n", "fleeting"), 1).unwrap();
        table.remove(&key("n", "fleeting"));
        table.remove(&key("N", "written"));
        let changes = table.take_changes().unwrap();
        assert_eq!(changes.len(), 1);
        assert_eq!((&changes[0].key, &changes[0].row), (&written.key, &None));
    }

    #[test]
    fn namesakes_are_the_same_id_on_any_node() {
        let table = Table::new("t", 9);
        for (value, (node, id)) in [("a", "web"), ("z", "web"), ("a", "web2"), ("a", "WEB")].into_iter().enumerate() {
            table.insert(key(node, id), value).unwrap();
        }
        assert_eq!(table.namesakes(&key("m", "web")), [("a".into(), 0), ("z".into(), 1)]);
    }
}
