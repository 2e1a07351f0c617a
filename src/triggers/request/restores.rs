//! What a register brings back with it: the links that went with an earlier instance, and its namesake on another node.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use backon::{ConstantBuilder, Retryable};
use tokio::time::timeout;

use crate::consul::Token;
use crate::engine::{Answer, Engine, NotRestored, Outcome, Responder, RestoreOrder};
use crate::model::{Instance, Key};
use crate::rules::restore::{links, occasion};
use crate::rules::{Action, Report};
use crate::store::{Occasion, Sender};

/// What the restores may add to a register's time. They go on after that.
pub const RESTORES_BUDGET: Duration = Duration::from_secs(2);

const RETRY_AFTER: Duration = Duration::from_secs(1);
const RETRIES: usize = 5;

pub(super) fn called_for(
    engine: &Engine,
    registered: &[(Key, Instance)],
    token: Option<Token>,
    sender: Option<Arc<Sender>>,
) -> Vec<RestoreOrder> {
    let fallback_token = engine.cluster.fallback_token();
    let now = engine.now();
    let mut orders = Vec::new();
    engine.read(|tables| {
        for (key, instance) in registered.iter().filter(|_| engine.policy.get().restores) {
            let namesakes = tables
                .definitions
                .on_any_node(key)
                .map(|(other, _)| other.clone());
            for key in links::taken_along(tables, key, instance)
                .into_iter()
                .chain(namesakes)
            {
                let definition = tables.definitions.get(&key);
                let (occasion, token) = match definition
                    .and_then(|it| occasion::arisen(tables, &key, it, now))
                {
                    Some(occasion @ Occasion::PartnerReturned) => (occasion, token.clone()),
                    Some(occasion @ Occasion::RegisteredHere) => (occasion, fallback_token.clone()),
                    _ => continue,
                };
                orders.push(RestoreOrder {
                    key,
                    occasion,
                    token,
                    sender: sender.clone(),
                });
            }
        }
    });
    orders
}

/// The register's own answer stands, whatever comes of the restores.
pub(super) async fn carry_out(
    engine: &Engine,
    orders: &[RestoreOrder],
    answer: Answer,
    responder: Responder,
) {
    let is_reported = AtomicBool::new(false);
    let mut work = pin!(async {
        for order in orders {
            if insist(engine, order).await && may_learn_of(engine, order) {
                is_reported.store(true, Relaxed);
            }
        }
    });
    let is_done = timeout(RESTORES_BUDGET, &mut work).await.is_ok();
    let mut report = Report::default();
    report
        .actions
        .extend(is_reported.load(Relaxed).then_some(Action::Restored));
    // The caller may have hung up, which changes nothing.
    let _ = responder.send(Outcome {
        answer,
        summary: report.summary(),
    });
    if !is_done {
        work.await;
    }
}

/// The register's token is in memory only now, and the shim's own may not stand in for it.
async fn insist(engine: &Engine, order: &RestoreOrder) -> bool {
    let may_pass = |why: &NotRestored| match why {
        NotRestored::Failed(error) => error.is_transient(),
        _ => matches!(why, NotRestored::Busy | NotRestored::Unloaded),
    };
    let backoff = ConstantBuilder::new()
        .with_delay(RETRY_AFTER)
        .with_max_times(RETRIES);
    let retried = (|| engine.restore(order)).retry(backoff).when(may_pass);
    retried.await.is_ok()
}

/// Anybody may register the ID of an instance that ACLs hide from them.
fn may_learn_of(engine: &Engine, order: &RestoreOrder) -> bool {
    order.occasion == Occasion::PartnerReturned || engine.cluster.acls_are_off()
}
