//! Drops ledger entries whose instance has gone, however it went.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use tokio::time::sleep;

use super::RETENTION;
use crate::consul::{Check, Client, Error};
use crate::model::{Id, Instance, Key, Kind, NodeName, Scope};
use crate::repair::{Repairer, age};
use crate::store::Entry;

/// The watcher's list vouches for the upstream's services, so these rounds rarely call Consul.
const ROUND: Duration = Duration::from_secs(5);
/// Anything else costs a read at the leader for each node.
const ROUNDS_PER_FULL_ROUND: u32 = 12;
/// A syncer registers everything again every 30 s, so a live one's entries are never looked up.
const QUIET: Duration = Duration::from_secs(45);
const PAUSE_BETWEEN_NODES: Duration = Duration::from_millis(50);

type Entries = Vec<(Key, Entry)>;

pub(super) async fn run(repairer: Arc<Repairer>) {
    for round in (1..=ROUNDS_PER_FULL_ROUND).cycle() {
        sleep(ROUND).await;
        repairer.forget_old_removals();
        repairer.forget_old_leases();
        for ((scope, node), entries) in suspects(&repairer, round == ROUNDS_PER_FULL_ROUND) {
            prune_node(&repairer, &scope, &node, entries).await;
            sleep(PAUSE_BETWEEN_NODES).await;
        }
    }
}

fn suspects(repairer: &Repairer, is_full_round: bool) -> BTreeMap<(Scope, NodeName), Entries> {
    let entries = repairer.store.ledger.collect(|key, entry| {
        let is_suspect = match entry.at_agent && repairer.is_watched(key) {
            true if repairer.is_in_snapshot(key, &entry.instance) => entry.unconfirmed_since.is_some(),
            true => age(entry.registered_at) > ROUND && (is_full_round || entry.unconfirmed_since.is_none()),
            false => is_full_round && age(entry.registered_at) > QUIET,
        };
        is_suspect.then(|| (key.clone(), entry.clone()))
    });
    let mut by_node: BTreeMap<_, Entries> = BTreeMap::new();
    for (key, entry) in entries {
        by_node.entry((key.scope.clone(), key.node.clone())).or_default().push((key, entry));
    }
    by_node
}

async fn prune_node(repairer: &Repairer, scope: &Scope, node: &NodeName, entries: Entries) {
    let (store, witness) = (&repairer.store, repairer.order.witness());
    let reader = |agent: &Client| agent.with_any_token(repairer.cluster.fallback_token()).in_scope(scope);
    let mut agent = match entries.iter().any(|(_, entry)| entry.at_agent) {
        true => agent_of(repairer, node).await.as_ref().map(reader),
        false => None,
    };
    let catalog = read_catalog(repairer, &reader(&repairer.cluster.agent), node).await;
    for (key, entry) in entries {
        let in_catalog = catalog
            .as_ref()
            .map(|rows| rows.get(&(key.kind, key.id.clone())).is_some_and(|it| entry.instance.describes(it)));
        let exists = match (in_catalog, entry.at_agent, &agent) {
            (_, false, _) => in_catalog,
            // A dead member restores what it had, whatever the catalog says.
            (_, true, None) => None,
            (Some(true), true, Some(_)) => Some(true),
            (_, true, Some(reachable)) => match is_on_agent(reachable, &key, &entry.instance).await {
                Ok(true) => Some(true),
                // With no token to rescue with, a row that cannot be seen is no reason to keep the entry.
                Ok(false) => in_catalog.or(repairer.cluster.fallback_token().is_none().then_some(false)),
                Err(error) => {
                    agent.take_if(|_| error.is_unreachable());
                    None
                }
            },
        };
        if witness.saw_activity(&key)
            || store.ledger.get(&key).as_ref() != Some(&entry)
            || store.pending.get(&key).is_some()
        {
            continue;
        }
        let unconfirmed_since = exists.is_none().then(|| entry.unconfirmed_since.unwrap_or_else(Timestamp::now));
        if exists == Some(false) || unconfirmed_since.is_some_and(|since| age(since) > RETENTION) {
            repairer.drop_entry(&key);
        } else {
            let _replaces = store.ledger.insert(key, Entry { unconfirmed_since, ..entry });
        }
    }
}

async fn agent_of(repairer: &Repairer, node: &NodeName) -> Option<Client> {
    if repairer.is_local(node) {
        return Some(repairer.cluster.agent.clone());
    }
    repairer.site_at(repairer.cluster.members().await.ok()?.named(node)?, true).agent
}

/// A node's rows and checks, or `None` unless they are known to be all of them.
async fn read_catalog(repairer: &Repairer, catalog: &Client, node: &NodeName) -> Option<HashMap<(Kind, Id), Instance>> {
    if !node.is_known() || !repairer.cluster.sees_all() {
        return None;
    }
    let listing = catalog.catalog_node(node, None).await.ok().filter(|it| !it.partial)?;
    let checks = catalog.catalog_checks(node, None).await.ok()?;
    let services = listing.items.iter().flat_map(|node| node.instances()).map(|it| (Kind::Service, it));
    let checks = checks.iter().filter_map(Check::as_instance).map(|it| (Kind::Check, it));
    Some(services.chain(checks).map(|(kind, it)| ((kind, it.id.clone()), it)).collect())
}

async fn is_on_agent(agent: &Client, key: &Key, instance: &Instance) -> Result<bool, Error> {
    match key.kind {
        Kind::Check => Ok(agent.agent_check(&key.id).await?.is_some()),
        Kind::Service if !agent.has_service(&key.id).await? => Ok(false),
        Kind::Service => {
            Ok(agent.agent_services(Some(&key.id)).await?.find(&key.id).is_none_or(|it| instance.describes(it)))
        }
    }
}
