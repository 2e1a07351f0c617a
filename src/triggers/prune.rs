//! Drops what the shim no longer needs to remember.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use tokio::time::sleep;

use crate::consul::{Check, Client, Error};
use crate::engine::Engine;
use crate::model::{Home, Id, Instance, Key, Kind, Scope};
use crate::rules::prune::{self, Presence};
use crate::rules::{Site, history, owners};
use crate::store::Entry;

/// The watcher's list vouches for the upstream's services, so these rounds rarely call Consul.
const ROUND: Duration = Duration::from_secs(5);
const ROUNDS_PER_FULL_ROUND: u32 = 12;
const PAUSE_BETWEEN_NODES: Duration = Duration::from_millis(50);

type Entries = Vec<(Key, Entry)>;

pub(super) async fn run(engine: Arc<Engine>) {
    for round in (1..=ROUNDS_PER_FULL_ROUND).cycle() {
        sleep(ROUND).await;
        engine.tidy();
        engine.update(|tables| history::expired(tables, engine.now()));
        engine.update(|tables| owners::expired(&engine.policy, tables, engine.now()));
        for ((scope, home), entries) in suspects(&engine, round == ROUNDS_PER_FULL_ROUND) {
            prune_node(&engine, &scope, &home, entries).await;
            sleep(PAUSE_BETWEEN_NODES).await;
        }
    }
}

fn suspects(engine: &Engine, is_full_round: bool) -> BTreeMap<(Scope, Home), Entries> {
    let (standing, now, mut by_node) = (engine.standing(), engine.now(), BTreeMap::<_, Entries>::new());
    engine.read(|tables| {
        for (key, entry) in
            tables.ledger.iter().filter(|it| prune::is_suspect((&standing, tables), *it, is_full_round, now))
        {
            by_node.entry((key.scope.clone(), key.home.clone())).or_default().push((key.clone(), entry.clone()));
        }
    });
    by_node
}

async fn prune_node(engine: &Engine, scope: &Scope, home: &Home, entries: Entries) {
    let (cluster, cursor) = (&engine.cluster, engine.cursor());
    let reader = |agent: Client| agent.with_any_token(cluster.fallback_token()).in_scope(scope);
    let mut agent = match entries.iter().any(|(_, entry)| entry.at_agent) {
        true => agent_of(engine, home).await.map(reader),
        false => None,
    };
    let catalog = read_catalog(engine, &reader(cluster.agent.clone()), home).await;
    for (key, entry) in entries {
        let in_catalog = catalog
            .as_ref()
            .map(|it| it.get(&(key.kind, key.id.clone())).is_some_and(|it| entry.instance.describes(it)));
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
            let (standing, presence) = (engine.standing(), Presence { in_catalog, on_agent });
            engine.update(|tables| prune::after_lookup((&standing, tables), (&key, &entry), presence, engine.now()));
        }
    }
}

/// `None` for one that is dead, and for an upstream that is several.
async fn agent_of(engine: &Engine, home: &Home) -> Option<Client> {
    let site = match home {
        Home::ThisAgent => engine.cluster.several_agents().is_none().then(|| engine.own_site())?,
        Home::Node(name) => Site::of_member(engine.cluster.members().await.ok()?.named(name)?, &engine.standing()),
    };
    Some(engine.client(site.agent?))
}

/// A node's services and checks, or `None` unless they are known to be all of them.
async fn read_catalog(engine: &Engine, catalog: &Client, home: &Home) -> Option<HashMap<(Kind, Id), Instance>> {
    let node = engine.cluster.name_of(home).filter(|_| engine.cluster.sees_all())?;
    let listing = catalog.catalog_node(&node, None).await.ok().filter(|it| !it.partial)?;
    let checks = catalog.catalog_checks(&node, None).await.ok()?;
    let services = listing.items.iter().flat_map(|node| node.instances()).map(|it| (Kind::Service, it));
    let checks = checks.iter().filter_map(Check::as_instance).map(|it| (Kind::Check, it));
    Some(services.chain(checks).map(|(kind, it)| ((kind, it.id.clone()), it)).collect())
}

async fn is_on_agent(agent: &Client, key: &Key, instance: &Instance) -> Result<bool, Error> {
    Ok(match key.kind {
        Kind::Check => agent.agent_check(&key.id).await?.is_some(),
        Kind::Service => agent.agent_service(&key.id).await?.is_some_and(|it| instance.describes(&it.instance)),
    })
}
