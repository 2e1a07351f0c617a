//! Applies changes to the records, and tells the queue and the history of them.

use super::Engine;
use crate::engine::shared::queue::Queue;
use crate::model::Key;
use crate::store::departures::{Cause, Departure};
use crate::store::{Change, Definition, Edit, Full, InstanceState, Presence, Stage, Tables};
use crate::telemetry::Event;

impl Engine {
    /// Applies what a rule decides, to the tables that it was shown. The queue follows any removal that this moves or cancels.
    pub fn update(&self, decide: impl FnOnce(&Tables) -> Vec<Change>) {
        let changes = self.read(decide);
        let mut removals = Vec::new();
        for change in &changes {
            match change {
                Change::Record(key, Edit::State(Some(state))) => self.note_if_vanished(key, state),
                Change::Record(key, Edit::Removal(_) | Edit::Whole(_)) => {
                    removals.push(key.clone())
                }
                _ => {}
            }
        }
        self.apply(changes);
        removals.iter().for_each(|key| self.schedule(key, false));
    }

    pub(in crate::engine) fn apply(&self, changes: Vec<Change>) {
        let refusals = self.store.tables().apply(changes);
        for full in refusals {
            match full {
                Full::Ledger | Full::Leases | Full::Ports => {
                    self.journal.table_is_full(full.into(), "--max-ledger")
                }
                Full::Definitions => self
                    .journal
                    .table_is_full(full.into(), "--max-definitions-mib"),
                Full::Recent => self.journal.table_is_full(full.into(), "--max-recent"),
                // A link beyond the limit goes unwatched, which removes nothing. A repair looks for room in the queue first.
                Full::Links | Full::Pending => {}
            }
        }
    }

    /// Does nothing if there is no definition under that key.
    pub(in crate::engine) fn edit_definition(&self, key: &Key, edit: impl FnOnce(&mut Definition)) {
        if let Some(mut definition) = self.read(|tables| tables.definitions.get(key).cloned()) {
            edit(&mut definition);
            self.apply(vec![definition.of(key)]);
        }
    }

    /// Has the queue try this key's removal, or forget it if there is none. With `saw_return`,
    /// this process has been running for as long as that removal was wanted.
    pub(in crate::engine) fn schedule(&self, key: &Key, saw_return: bool) {
        match self.read(|tables| tables.removal(key).is_some()) {
            true => self.queue.push(key, Queue::FIRST_ATTEMPT_AFTER, saw_return),
            false => self.queue.remove(key),
        }
    }

    /// Background work has found that an instance went some other way.
    fn note_if_vanished(&self, key: &Key, state: &InstanceState) {
        if state.presence != Presence::Vanished {
            return;
        }
        let record = self.read(|tables| tables.record(key).clone());
        let was_told = record
            .removal
            .as_ref()
            .is_some_and(|removal| removal.stage == Stage::FailingCheck);
        if record.is_present()
            && record.state.iter().all(|earlier| !earlier.is_presumed)
            && !was_told
        {
            let departure = Departure::new(
                self.clock.wall(),
                &state.node.clone().unwrap_or_default(),
                Cause::Outside,
            );
            self.journal.record(Event::from(departure.of(
                key,
                record.instance.as_ref(),
                &record.tags,
            )));
        }
    }

    /// Keeps on disk how the wall clock has been set, so that a restart changes no age.
    pub fn note_wall_clock(&self) {
        let lead = self.clock.lead();
        if (lead - self.read(|tables| tables.clock_lead))
            .abs()
            .as_secs()
            > 0
        {
            self.apply(vec![Change::ClockLead(lead)]);
        }
    }
}
