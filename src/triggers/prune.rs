//! Drops what the shim no longer needs to remember.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use tokio::task::{coop::consume_budget, yield_now};
use tokio::time::sleep;

use crate::consul::{Check, Client, Error};
use crate::engine::Engine;
use crate::model::{Id, Instance, Key, Kind, NodeKey, Scope};
use crate::rules::records::presence;
use crate::rules::records::prune::{self, Whereabouts};
use crate::rules::removal::owners;
use crate::rules::restore::definitions;
use crate::rules::{Agent, NodeRoute};
use crate::store::{Change, Lease, Record, Row, Table, Tables};

/// The watcher's list vouches for the upstream's services, so these rounds rarely call Consul.
const ROUND: Duration = Duration::from_secs(5);
const ROUNDS_PER_FULL_ROUND: u32 = 12;
const PAUSE_BETWEEN_NODES: Duration = Duration::from_millis(50);
/// Going through a whole table at once would hold up every request.
const SLICE: usize = 1000;

/// The ledger entries of one node that have to be looked up.
#[derive(Default)]
struct InDoubt {
    keys: Vec<Key>,
    has_any_at_agent: bool,
}

pub(super) async fn run(engine: Arc<Engine>) {
    for round in (1..=ROUNDS_PER_FULL_ROUND).cycle() {
        sleep(ROUND).await;
        engine.tidy();
        forget_old_states(&engine).await;
        forget_ended_leases(&engine).await;
        for ((scope, node_key), in_doubt) in in_doubt(&engine, round == ROUNDS_PER_FULL_ROUND).await
        {
            prune_node(&engine, &scope, &node_key, in_doubt).await;
            sleep(PAUSE_BETWEEN_NODES).await;
        }
    }
}

async fn forget_old_states(engine: &Engine) {
    let mut has_more = true;
    while has_more {
        engine.update(|tables| {
            let changes: Vec<Change> = presence::expired(tables, engine.now())
                .chain(definitions::expired(tables, engine.now()))
                .take(SLICE)
                .collect();
            has_more = changes.len() == SLICE;
            changes
        });
        yield_now().await;
    }
}

async fn forget_ended_leases(engine: &Engine) {
    let policy = engine.policy.get();
    let now = engine.now();
    let forget_if_ended = |key: &Key, lease: &Lease| {
        owners::has_ended(&policy, lease, now).then(|| Change::Lease(key.clone(), None))
    };
    scan(engine, |tables| &tables.leases, forget_if_ended).await;
}

async fn in_doubt(engine: &Engine, is_full_round: bool) -> BTreeMap<(Scope, NodeKey), InDoubt> {
    let status = engine.agent_status();
    let now = engine.now();
    let mut by_node = BTreeMap::<_, InDoubt>::new();
    let note_if_in_doubt = |key: &Key, record: &Record| {
        if prune::needs_lookup(key, record, &status, is_full_round, now) {
            let in_doubt = by_node
                .entry((key.scope.clone(), key.node.clone()))
                .or_default();
            in_doubt.keys.push(key.clone());
            in_doubt.has_any_at_agent |= record.ledger.as_ref().is_some_and(|entry| entry.at_agent);
        }
        None
    };
    scan(engine, |tables| &tables.records, note_if_in_doubt).await;
    by_node
}

/// Visits every record of a table, and applies the changes that come of it. Requests are served in between.
async fn scan<V: Row>(
    engine: &Engine,
    table: impl Fn(&Tables) -> &Table<V>,
    mut visit: impl FnMut(&Key, &V) -> Option<Change>,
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
                .filter_map(|(key, record)| visit(key, record))
                .collect()
        });
        if last_visited.is_none() {
            return;
        }
        yield_now().await;
    }
}

async fn prune_node(engine: &Engine, scope: &Scope, node_key: &NodeKey, in_doubt: InDoubt) {
    let cursor = engine.cursor();
    let reader = |agent: Agent| engine.reader(None, agent, scope);
    let mut agent = if in_doubt.has_any_at_agent {
        agent_of(engine, node_key).await.map(reader)
    } else {
        None
    };
    let catalog = read_catalog(engine, &reader(Agent::Upstream), node_key).await;
    for key in in_doubt.keys {
        consume_budget().await;
        let record = engine.read(|tables| tables.record(&key).clone());
        // One that has been registered again since the scan is no longer in doubt.
        let is_in_doubt =
            prune::needs_lookup(&key, &record, &engine.agent_status(), true, engine.now());
        let (Some(instance), Some(entry), true) = (&record.instance, &record.ledger, is_in_doubt)
        else {
            continue;
        };
        let in_catalog = catalog.as_ref().map(|entries| {
            entries
                .get(&(key.kind, key.id.clone()))
                .is_some_and(|listed| instance.describes(listed))
        });
        let on_agent = match agent.as_ref().filter(|_| entry.at_agent) {
            None => None,
            Some(_) if in_catalog == Some(true) => Some(true),
            Some(reachable) => {
                let outcome = is_on_agent(reachable, &key, instance).await;
                agent.take_if(|_| outcome.as_ref().is_err_and(Error::is_unreachable));
                outcome.ok()
            }
        };
        if !cursor.saw_activity(&key) {
            let status = engine.agent_status();
            let found = Whereabouts {
                in_catalog,
                on_agent,
            };
            engine.update(|tables| match tables.record(&key) {
                now if now.ledger == record.ledger => prune::after_lookup(
                    &key,
                    now,
                    tables.definitions.get(&key),
                    found,
                    &status,
                    engine.now(),
                ),
                _ => Vec::new(),
            });
        }
    }
}

/// `None` for one that is dead, and for an upstream that is several.
async fn agent_of(engine: &Engine, node_key: &NodeKey) -> Option<Agent> {
    let route = match node_key {
        NodeKey::ThisAgent => engine
            .cluster
            .several_agents()
            .is_none()
            .then(|| engine.own_route())?,
        NodeKey::Node(name) => NodeRoute::of_member(
            engine.cluster.members().await.ok()?.named(name)?,
            &engine.agent_status(),
        ),
    };
    route.agent
}

/// A node's services and checks, or `None` unless they are known to be all of them.
async fn read_catalog(
    engine: &Engine,
    catalog: &Client,
    node_key: &NodeKey,
) -> Option<HashMap<(Kind, Id), Instance>> {
    let node = engine
        .cluster
        .name_of(node_key)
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
