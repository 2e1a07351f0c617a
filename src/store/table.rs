//! A map in memory that remembers what the disk has yet to learn.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::encoded::{Contents, Write};
use crate::model::{Key, NodeKey, Scope};

pub trait Row: Clone + PartialEq + Serialize + DeserializeOwned + Send + 'static {
    /// Other keys by which [`Table::indexed_under`] finds this record without a scan.
    fn index_keys(&self, _own: &Key) -> Vec<Key> {
        Vec::new()
    }
}

pub struct Table<V> {
    name: &'static str,
    rows: BTreeMap<Key, V>,
    /// Each index key with its record's key. `None` only ever starts a range.
    index: BTreeSet<(Key, Option<Key>)>,
    /// Keys changed since the last write, and whether the disk has each. A row
    /// that comes and goes unwritten leaves nothing here, which bounds this
    /// map while the disk is failing.
    changed: BTreeMap<Key, bool>,
}

/// Changed rows that are still to be encoded, which can then happen outside the store's lock.
pub(super) type Unencoded = Box<dyn FnOnce() -> serde_json::Result<Vec<Write>> + Send>;

impl<V: Row> Table<V> {
    pub(super) fn new(name: &'static str) -> Self {
        Self {
            name,
            rows: BTreeMap::new(),
            index: BTreeSet::new(),
            changed: BTreeMap::new(),
        }
    }

    pub fn len(&self) -> usize {
        self.rows.len()
    }

    pub fn get(&self, key: &Key) -> Option<&V> {
        self.rows.get(key)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&Key, &V)> {
        self.rows.iter()
    }

    /// The records that follow this key, or all of them. A long scan goes on from here after a pause.
    pub fn after(&self, key: Option<&Key>) -> impl Iterator<Item = (&Key, &V)> + use<'_, V> {
        self.rows.range((
            key.map_or(Bound::Unbounded, Bound::Excluded),
            Bound::Unbounded,
        ))
    }

    pub fn in_scope<'t>(
        &'t self,
        scope: &Scope,
    ) -> impl Iterator<Item = (&'t Key, &'t V)> + use<'t, V> {
        let scope = scope.clone();
        self.rows
            .range(Key::first_in(&scope)..)
            .take_while(move |(key, _)| key.scope == scope)
    }

    /// Each scope that has a record, found without a scan.
    pub fn scopes(&self) -> impl Iterator<Item = &Scope> {
        let after = |scope: &&Scope| {
            let next = format!("{}\0", scope.namespace.as_deref().unwrap_or_default());
            let next = Scope::of_namespace(&next).over(Scope::clone(scope));
            self.rows
                .range(Key::first_in(&next)..)
                .next()
                .map(|(key, _)| &key.scope)
        };
        std::iter::successors(self.rows.keys().next().map(|it| &it.scope), after)
    }

    /// The records with this key's ID, on any node.
    pub fn on_any_node<'t>(
        &'t self,
        key: &Key,
    ) -> impl Iterator<Item = (&'t Key, &'t V)> + use<'t, V> {
        let first = key.on(&NodeKey::ThisAgent);
        self.rows
            .range(first.clone()..)
            .take_while(move |(other, _)| other.on(&NodeKey::ThisAgent) == first)
    }

    pub fn indexed_under<'t>(
        &'t self,
        key: &Key,
    ) -> impl Iterator<Item = (&'t Key, &'t V)> + use<'t, V> {
        let key = key.clone();
        let found = self
            .index
            .range((key.clone(), None)..)
            .take_while(move |(other, _)| *other == key);
        found.filter_map(|(_, own)| self.rows.get_key_value(own.as_ref()?))
    }

    /// `None` removes the row.
    pub(super) fn set(&mut self, key: Key, value: Option<V>) {
        if self.rows.get(&key) == value.as_ref() {
            return;
        }
        let is_on_disk = self
            .changed
            .remove(&key)
            .unwrap_or_else(|| self.rows.contains_key(&key));
        if is_on_disk || value.is_some() {
            self.changed.insert(key.clone(), is_on_disk);
        }
        self.replace(key, value);
    }

    pub(super) fn load(&mut self, contents: &mut Contents) -> serde_json::Result<()> {
        for row in contents.remove(self.name).unwrap_or_default().into_values() {
            let (key, value) = serde_json::from_slice(&row)?;
            self.replace(key, Some(value));
        }
        Ok(())
    }

    pub(super) fn take_changes(&mut self) -> Unencoded {
        let changed = std::mem::take(&mut self.changed).into_keys();
        let changed: Vec<(Option<V>, Key)> = changed
            .map(|key| (self.rows.get(&key).cloned(), key))
            .collect();
        let table = self.name;
        let encode = move |(value, key): (Option<V>, Key)| {
            // Equal keys must be equal bytes, and node names ignore case.
            let folded = match &key.node {
                NodeKey::Node(name) => key.on(&NodeKey::Node(name.folded())),
                NodeKey::ThisAgent => key.clone(),
            };
            Ok(Write {
                table: table.into(),
                key: serde_json::to_string(&folded)?,
                row: value
                    .map(|value| serde_json::to_string(&(key, value)))
                    .transpose()?,
            })
        };
        Box::new(move || changed.into_iter().map(encode).collect())
    }

    fn replace(&mut self, key: Key, value: Option<V>) {
        for other in self
            .rows
            .remove(&key)
            .iter()
            .flat_map(|old| old.index_keys(&key))
        {
            self.index.remove(&(other, Some(key.clone())));
        }
        if let Some(value) = value {
            self.index.extend(
                value
                    .index_keys(&key)
                    .into_iter()
                    .map(|other| (other, Some(key.clone()))),
            );
            self.rows.insert(key, value);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::build::{id, key};

    impl Row for u8 {
        fn index_keys(&self, own: &Key) -> Vec<Key> {
            vec![own.neighbour(&id(&self.to_string()))]
        }
    }

    fn values<'t>(rows: impl Iterator<Item = (&'t Key, &'t u8)>) -> Vec<u8> {
        rows.map(|(_, value)| *value).collect()
    }

    #[test]
    fn only_a_row_that_reached_the_disk_needs_deleting_there() {
        let mut table = Table::new("t");
        table.set(key("n", "written"), Some(1));
        let written = table.take_changes()().unwrap().remove(0);
        table.set(key("n", "fleeting"), Some(1));
        table.set(key("n", "fleeting"), None);
        table.set(key("N", "written"), None);
        let changes = table.take_changes()().unwrap();
        assert_eq!(changes.len(), 1);
        assert_eq!((&changes[0].key, &changes[0].row), (&written.key, &None));
    }

    #[test]
    fn the_same_id_is_found_on_any_node() {
        let mut table = Table::new("t");
        let keys = [
            Key::watched(&id("web")),
            key("z", "web"),
            key("a", "web2"),
            key("a", "WEB"),
        ];
        (0..)
            .zip(keys)
            .for_each(|(value, key)| table.set(key, Some(value)));
        assert_eq!(values(table.on_any_node(&key("m", "web"))), [0, 1]);
    }

    #[test]
    fn records_are_found_by_scope() {
        let in_partition = Scope {
            partition: Some("p".into()),
            ..Scope::default()
        };
        let scopes = [
            Scope::default(),
            Scope::of_namespace("a"),
            Scope::of_namespace("ab"),
            in_partition,
        ];
        let mut table = Table::new("t");
        for (value, scope) in (0..).zip(&scopes) {
            ["\0", "web"]
                .iter()
                .for_each(|it| table.set(Key::on_this_agent(scope, &id(it)), Some(value)));
        }
        assert!(table.scopes().eq(&scopes));
        assert_eq!(values(table.in_scope(&scopes[1])), [1, 1]);
    }

    #[test]
    fn the_index_follows_every_change() {
        let mut table = Table::new("t");
        for (name, value) in [
            ("a", Some(1)),
            ("b", Some(1)),
            ("c", Some(1)),
            ("a", Some(2)),
            ("b", None),
        ] {
            table.set(key("n", name), value);
        }
        let found: Vec<&Key> = table
            .indexed_under(&key("n", "1"))
            .map(|(key, _)| key)
            .collect();
        assert_eq!((found, table.index.len()), (vec![&key("n", "c")], 2));
    }
}
