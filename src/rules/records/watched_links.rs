//! The agent reaps critical services with no HTTP call. So the shim remembers which services and
//! proxies it has seen together, and one that then loses the other is an orphan.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::consul::ServiceEntry;
use crate::model::{Id, Instance, Key};
use crate::rules::AgentList;
use crate::rules::life::absence::{self, SETTLES_IN};
use crate::rules::removal::links::is_link;
use crate::store::{Change, Edit, Tables};

/// The watched links that this instance is a side of: each one's other side, and the key that it is kept under.
pub fn partners<'t>(tables: &'t Tables, key: &Key) -> Vec<(&'t Instance, Key)> {
    let watched = tables
        .proxies_of(key)
        .filter(|(_, proxy)| proxy.is_watched_link);
    let proxies = watched.filter_map(|(key, proxy)| Some((proxy.instance.as_ref()?, key.clone())));
    let own = tables.record(key);
    let destination = own
        .instance
        .as_ref()
        .filter(|_| own.is_watched_link)
        .and_then(|proxy| {
            let destination = tables.record(&key.neighbour(proxy.family_id()));
            Some((destination.instance.as_ref()?, key.clone()))
        });
    proxies.chain(destination).collect()
}

/// Stops watching the links that this instance is a side of.
pub fn end(tables: &Tables, key: &Key) -> Vec<Change> {
    partners(tables, key)
        .iter()
        .map(|(_, link)| Edit::WatchLink(false).of(link))
        .collect()
}

#[derive(Debug, Default)]
pub struct AfterList {
    /// New links to watch, and ones that have ended.
    pub changes: Vec<Change>,
    /// By ID, each listed instance that has lost the other side of a link, with what it has lost.
    pub orphans: BTreeMap<Id, Vec<Instance>>,
}

/// The records must have taken the list in already.
pub fn after_list(tables: &Tables, list: &AgentList<'_>, sees_all: bool) -> AfterList {
    let key_of = |side: &Instance| Key::on_this_agent(list.scope, &side.id);
    let is_contested =
        |sides: [&Instance; 2]| sides.iter().any(|side| (list.is_contested)(&key_of(side)));
    let is_listed = |side: &Instance| list.entries.contains_key(&side.id);
    let has_gone = |side: &Instance| {
        absence::is_settled(list.lists.sighting(&side.id), Duration::MAX, SETTLES_IN)
    };
    let mut after = AfterList::default();
    for (key, record) in tables
        .records
        .in_scope(list.scope)
        .filter(|(_, record)| record.is_watched_link)
    {
        let proxy = record.instance.as_ref().filter(|_| key.is_on_this_agent());
        let destination = proxy.and_then(|proxy| {
            tables
                .record(&key.neighbour(proxy.family_id()))
                .instance
                .as_ref()
        });
        let Some((proxy, destination)) = proxy.zip(destination) else {
            after.changes.push(Edit::WatchLink(false).of(key));
            continue;
        };
        let (orphan, lost) = match (is_listed(proxy), is_listed(destination)) {
            (true, true) => continue,
            _ if is_contested([proxy, destination]) => continue,
            (true, false) => (proxy, destination),
            (false, true) => (destination, proxy),
            (false, false) => {
                // ACLs or a reload may have emptied the list.
                if sees_all && has_gone(proxy) && has_gone(destination) {
                    after.changes.push(Edit::WatchLink(false).of(key));
                }
                continue;
            }
        };
        after
            .orphans
            .entry(orphan.id.clone())
            .or_default()
            .push(lost.clone());
    }
    for ServiceEntry {
        instance: proxy, ..
    } in list.entries.values()
    {
        let destination = list
            .entries
            .get(proxy.family_id())
            .map(|entry| &entry.instance);
        let Some(destination) = destination.filter(|destination| is_link(proxy, destination))
        else {
            continue;
        };
        let record = tables.record(&key_of(proxy));
        if !record.is_watched_link && record.is_of(proxy) && !is_contested([proxy, destination]) {
            after.changes.push(Edit::WatchLink(true).of(&key_of(proxy)));
        }
    }
    after
}
