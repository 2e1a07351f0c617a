//! Drops what the shim no longer needs to remember.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use tokio::task::coop::consume_budget;
use tokio::task::yield_now;
use tokio::time::sleep;

use crate::consul::{Check, Client, Error};
use crate::engine::Engine;
use crate::model::{Id, Instance, Key, Kind, NodeKey, Scope};
use crate::rules::prune::{self, Presence};
use crate::rules::{NodeRoute, history, owners};
use crate::store::{Change, Lease, LedgerEntry, Record, Table, Tables};

/// The watcher's list vouches for the upstream's services, so these rounds rarely call Consul.
const ROUND: Duration = Duration::from_secs(5);
const ROUNDS_PER_FULL_ROUND: u32 = 12;
const PAUSE_BETWEEN_NODES: Duration = Duration::from_millis(50);
/// Going through a whole table at once would hold up every request.
const SLICE: usize = 1000;

/// The ledger entries of one node that have to be looked up.
#[derive(Default)]
struct Suspects {
    /// Each with the time of its register.
    entries: Vec<(Key, Timestamp)>,
    has_any_at_agent: bool,
}

pub(super) async fn run(engine: Arc<Engine>) {
    for round in (1..=ROUNDS_PER_FULL_ROUND).cycle() {
        sleep(ROUND).await;
        engine.tidy();
        forget_old_history(&engine).await;
        forget_ended_leases(&engine).await;
        for ((scope, home), suspects) in suspects(&engine, round == ROUNDS_PER_FULL_ROUND).await {
            prune_node(&engine, &scope, &home, suspects).await;
            sleep(PAUSE_BETWEEN_NODES).await;
        }
    }
}

async fn forget_old_history(engine: &Engine) {
    let mut has_more = true;
    while has_more {
        engine.update(|tables| {
            let changes: Vec<Change> = history::expired(tables, engine.now()).take(SLICE).collect();
            has_more = changes.len() == SLICE;
            changes
        });
        yield_now().await;
    }
}

async fn forget_ended_leases(engine: &Engine) {
    let (policy, now) = (engine.policy.get(), engine.now());
    let forget_if_ended = |_: &Tables, key: &Key, lease: &Lease| {
        owners::has_ended(&policy, lease, now).then(|| Change::Lease(key.clone(), None))
    };
    scan(engine, |tables| &tables.leases, forget_if_ended).await;
}

async fn suspects(engine: &Engine, is_full_round: bool) -> BTreeMap<(Scope, NodeKey), Suspects> {
    let (standing, now) = (engine.standing(), engine.now());
    let mut by_node = BTreeMap::<_, Suspects>::new();
    let note_if_suspect = |tables: &Tables, key: &Key, entry: &LedgerEntry| {
        if prune::is_suspect((&standing, tables), (key, entry), is_full_round, now) {
            let suspects = by_node
                .entry((key.scope.clone(), key.home.clone()))
                .or_default();
            suspects.entries.push((key.clone(), entry.registered_at));
            suspects.has_any_at_agent |= entry.at_agent;
        }
        None
    };
    scan(engine, |tables| &tables.ledger, note_if_suspect).await;
    by_node
}

/// Visits every record of a table, and applies the changes that come of it. Requests are served in between.
async fn scan<V: Record>(
    engine: &Engine,
    table: impl Fn(&Tables) -> &Table<V>,
    mut visit: impl FnMut(&Tables, &Key, &V) -> Option<Change>,
) {
    let mut last_visited = None;
    loop {
        engine.update(|tables| {
            let slice: Vec<(&Key, &V)> = table(tables)
                .after(last_visited.as_ref())
                .take(SLICE)
                .collect();
            last_visited = slice.get(SLICE - 1).map(|(key, _)| Key::clone(key));
            slice
                .into_iter()
                .filter_map(|(key, record)| visit(tables, key, record))
                .collect()
        });
        if last_visited.is_none() {
            return;
        }
        yield_now().await;
    }
}

async fn prune_node(engine: &Engine, scope: &Scope, home: &NodeKey, suspects: Suspects) {
    let (cluster, cursor) = (&engine.cluster, engine.cursor());
    let reader = |agent: Client| {
        agent
            .with_any_token(cluster.fallback_token())
            .in_scope(scope)
    };
    let mut agent = if suspects.has_any_at_agent {
        agent_of(engine, home).await.map(reader)
    } else {
        None
    };
    let catalog = read_catalog(engine, &reader(cluster.agent.clone()), home).await;
    for (key, registered_at) in suspects.entries {
        consume_budget().await;
        // One that has been registered again since the scan is no suspect any more.
        let entry = engine.read(|tables| tables.ledger.get(&key).cloned());
        let Some(entry) = entry.filter(|it| it.registered_at == registered_at) else {
            continue;
        };
        let in_catalog = catalog.as_ref().map(|it| {
            it.get(&(key.kind, key.id.clone()))
                .is_some_and(|it| entry.instance.describes(it))
        });
        let on_agent = match agent.as_ref().filter(|_| entry.at_agent) {
            None => None,
            Some(_) if in_catalog == Some(true) => Some(true),
            Some(reachable) => {
                let outcome = is_on_agent(reachable, &key, &entry.instance).await;
                agent.take_if(|_| outcome.as_ref().is_err_and(Error::is_unreachable));
                outcome.ok()
            }
        };
        if !cursor.saw_activity(&key) {
            let (standing, presence) = (
                engine.standing(),
                Presence {
                    in_catalog,
                    on_agent,
                },
            );
            engine.update(|tables| {
                prune::after_lookup((&standing, tables), (&key, &entry), presence, engine.now())
            });
        }
    }
}

/// `None` for one that is dead, and for an upstream that is several.
async fn agent_of(engine: &Engine, home: &NodeKey) -> Option<Client> {
    let site = match home {
        NodeKey::ThisAgent => engine
            .cluster
            .several_agents()
            .is_none()
            .then(|| engine.own_site())?,
        NodeKey::Node(name) => NodeRoute::of_member(
            engine.cluster.members().await.ok()?.named(name)?,
            &engine.standing(),
        ),
    };
    Some(engine.client(site.agent?))
}

/// A node's services and checks, or `None` unless they are known to be all of them.
async fn read_catalog(
    engine: &Engine,
    catalog: &Client,
    home: &NodeKey,
) -> Option<HashMap<(Kind, Id), Instance>> {
    let node = engine
        .cluster
        .name_of(home)
        .filter(|_| engine.cluster.sees_all())?;
    let listing = catalog
        .catalog_node(&node, None)
        .await
        .ok()
        .filter(|it| !it.partial)?;
    let checks = catalog.catalog_checks(&node, None).await.ok()?;
    let services = listing
        .items
        .iter()
        .flat_map(|node| node.instances())
        .map(|it| (Kind::Service, it));
    let checks = checks
        .iter()
        .filter_map(Check::as_instance)
        .map(|it| (Kind::Check, it));
    Some(
        services
            .chain(checks)
            .map(|(kind, it)| ((kind, it.id.clone()), it))
            .collect(),
    )
}

async fn is_on_agent(agent: &Client, key: &Key, instance: &Instance) -> Result<bool, Error> {
    Ok(match key.kind {
        Kind::Check => agent.agent_check(&key.id).await?.is_some(),
        Kind::Service => agent
            .agent_service(&key.id)
            .await?
            .is_some_and(|it| instance.describes(&it.instance)),
    })
}
