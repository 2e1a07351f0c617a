//! A heartbeat that its agent has refused shows that the app is alive, and that the agent may have lost it.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::timeout;

use crate::cluster::Endpoints;
use crate::consul::{StatedScope, Token};
use crate::engine::{Engine, NotRestored, RestoreOrder};
use crate::model::{Id, Key, Scope};
use crate::rules::restore::occasion;
use crate::store::{Fingerprint, Occasion, Sender, Tables};

/// After this the caller gets Consul's refusal, and its next heartbeat tries again.
const PATIENCE: Duration = Duration::from_secs(3);

pub struct Heartbeat {
    pub check: Id,
    pub scope: StatedScope,
    pub token: Option<Token>,
    /// For the history. Its token is filled in here.
    pub sender: Sender,
}

/// `false` if the refusal of a heartbeat for this check surely stands. It asks Consul nothing.
pub fn may_restore(engine: &Engine, check: &Id) -> bool {
    engine.policy.get().restores
        && !engine.policy.get().dry_run
        && engine.read(|tables| {
            tables
                .definitions
                .scopes()
                .any(|scope| instance_with(tables, scope, check).is_some())
        })
}

/// Says whether the shim has put the instance back, so that the heartbeat is worth sending again.
pub async fn restore(engine: &Engine, heartbeat: Heartbeat) -> bool {
    timeout(PATIENCE, restore_for(engine, heartbeat)).await == Ok(Some(()))
}

async fn restore_for(
    engine: &Engine,
    Heartbeat {
        check,
        scope,
        token,
        sender,
    }: Heartbeat,
) -> Option<()> {
    let began = engine.now();
    let scope = engine
        .cluster
        .scope_of(scope, token.as_ref(), Endpoints::Agent)
        .await
        .ok()?;
    let key = engine.read(|tables| instance_with(tables, &scope, &check))?;
    engine.explain_absence(&key, token.as_ref()).await.ok()?;
    let sender = Sender {
        token: engine.fingerprint(token.as_ref()).map(Fingerprint::short),
        ..sender
    };
    let order = RestoreOrder {
        key,
        occasion: Occasion::Heartbeat,
        token,
        sender: Some(Arc::new(sender)),
    };
    match engine.restore(&order).await {
        Ok(()) => Some(()),
        // Another heartbeat, or the shim by itself, has been quicker.
        Err(NotRestored::AlreadyThere) => engine.read(|tables| {
            tables
                .record(&order.key)
                .is_registered_since(began - PATIENCE)
                .then_some(())
        }),
        Err(_) => None,
    }
}

/// Successive instances may have used one ID for their checks, and the heartbeat is then the latest one's.
fn instance_with(tables: &Tables, scope: &Scope, check: &Id) -> Option<Key> {
    let holders = tables
        .definitions
        .indexed_under(&Key::on_this_agent(scope, check).check(check));
    let (key, definition) = holders.max_by_key(|(_, definition)| definition.since)?;
    occasion::heartbeat_may_restore(tables, key, definition).then(|| key.clone())
}
