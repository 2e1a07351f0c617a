//! What a restore writes down, before and after its register.

use super::order::{NotRestored, RestoreOrder};
use crate::clock::Moment;
use crate::consul::ServiceEntry;
use crate::engine::eject::EjectionOutcome;
use crate::engine::shared::engine::Engine;
use crate::model::Key;
use crate::rules::restore::{absence, restored};
use crate::store::departures::{Cause, Departure};
use crate::store::{
    Absence, Change, Definition, Durability, Edit, Ejection, EjectionCause, Fingerprint, Occasion,
    Restore, RestoreStage,
};
use crate::telemetry::{Event, RestoreEvent};

impl Engine {
    /// Returns when an earlier attempt was sent that has had no answer.
    pub(super) async fn note_restore_is_sent(&self, order: &RestoreOrder) -> Option<Moment> {
        let borrowed_token = self.borrowed_token(order);
        let mut unanswered_before = None;
        self.edit_definition(&order.key, |definition| {
            let restore = Restore {
                at: self.now(),
                occasion: order.occasion,
                stage: RestoreStage::Sent,
                borrowed_token,
                unanswered_at: Some(self.now()),
            };
            unanswered_before = definition
                .restore
                .replace(restore.into())
                .and_then(|earlier| earlier.unanswered_at);
        });
        self.store.save(Durability::Kill).await;
        unanswered_before
    }

    pub(super) fn note_restore_is_answered(&self, key: &Key, unanswered_before: Option<Moment>) {
        self.edit_restore(key, |restore| restore.unanswered_at = unanswered_before);
    }

    /// `keys` are the instance's and its nested sidecar's. `closed_port` is set if it starts ejected.
    pub(super) async fn note_restored(
        &self,
        order: &RestoreOrder,
        keys: &[Key],
        closed_port: Option<String>,
    ) {
        let status = self.agent_status();
        let now = self.now();
        let restore = self.read(|tables| tables.definitions.get(&order.key)?.restore.clone());
        for (key, restore) in keys.iter().zip(restore.iter().cycle()) {
            self.update(|tables| {
                restored::changes(tables, key, restore, status.own_node.as_ref(), now)
            });
            let Some(Definition { instance, tags, .. }) =
                self.read(|tables| tables.definitions.get(key).cloned())
            else {
                continue;
            };
            let entry = Departure {
                details: vec![<&str>::from(order.occasion).to_owned()],
                caller: order.sender.clone(),
                ..Departure::new(self.clock.wall(), &self.name_of(&key.node), Cause::Restored)
            };
            self.journal
                .record(entry.of(key, Some(&instance), &tags).into());
        }
        if let Some(address) = closed_port {
            let cause = EjectionCause::NotListening(address);
            self.tell_of_ejection(&order.key, &cause, EjectionOutcome::Ejected);
            let token = self.fingerprint(order.token.as_ref());
            let ejection = Ejection {
                cause,
                since: now,
                token,
                is_in_place: true,
                is_suspended: false,
            };
            self.apply(vec![Edit::Ejection(Some(ejection.into())).of(&order.key)]);
        }
        self.list_is_due.notify_one();
        self.store.save(Durability::Kill).await;
    }

    pub(super) fn note_it_is_there(
        &self,
        key: &Key,
        definition: &Definition,
        entry: &ServiceEntry,
    ) {
        let seen =
            self.read(|tables| absence::seen_again(tables, key, definition, entry, self.now()));
        self.apply(vec![Change::Definition(key.clone(), seen.map(Box::new))]);
    }

    /// Feeds the log and the metrics.
    pub(super) fn tell_of_restore(&self, order: &RestoreOrder, outcome: &Result<(), NotRestored>) {
        let outcome = match outcome {
            Ok(()) => Ok("restored"),
            Err(NotRestored::DryRun) => Ok("dry-run"),
            Err(NotRestored::Failed(error)) => Err(error.to_string()),
            Err(_) => return,
        };
        let service =
            self.read(|tables| Some(tables.definitions.get(&order.key)?.instance.name.clone()));
        self.journal.record(Event::Restore(RestoreEvent {
            reason: order.occasion.into(),
            outcome: outcome.as_ref().map_or("failed", |word| word),
            node: self.name_of(&order.key.node).to_string(),
            id: order.key.id.as_str().to_owned(),
            service: service.unwrap_or_default(),
            error: outcome.err(),
        }));
    }

    /// `None` if the order's token is the instance's own, and with ACLs off.
    pub(super) fn borrowed_token(&self, order: &RestoreOrder) -> Option<Fingerprint> {
        let token = self.fingerprint(order.token.as_ref());
        let registrant = self.read(|tables| tables.definitions.get(&order.key)?.registrant);
        let is_fallback = token == self.fingerprint(self.cluster.fallback_token().as_ref());
        let is_own = !is_fallback && (order.occasion == Occasion::Heartbeat || token == registrant);
        token.filter(|_| !self.cluster.acls_are_off() && !is_own)
    }

    /// Once the port has closed, the instance is waited for no longer than any other.
    pub(super) fn note_what_held_it(&self, key: &Key, outcome: &Result<(), NotRestored>) {
        let is_held_by_pause = match outcome {
            Err(NotRestored::DryRun) => self.pause().is_some(),
            Err(NotRestored::NotListening) => false,
            _ => return,
        };
        self.update(|tables| {
            let changed = tables.definitions.get(key).and_then(|definition| {
                let absence = definition.absence.clone();
                let absence = absence.filter(|it| it.is_held_by_pause != is_held_by_pause)?;
                Some(Definition {
                    absence: Some(Absence {
                        is_held_by_pause,
                        ..absence
                    }),
                    ..definition.clone()
                })
            });
            changed
                .map(|definition| definition.of(key))
                .into_iter()
                .collect()
        });
    }

    pub(super) fn edit_restore(&self, key: &Key, edit: impl FnOnce(&mut Restore)) {
        self.edit_definition(key, |definition| {
            if let Some(restore) = &mut definition.restore {
                edit(restore);
            }
        });
    }
}
