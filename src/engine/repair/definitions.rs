//! What a repair keeps of an instance before it goes, so that it can be put back.

use super::context::Repair;
use crate::body::Place;
use crate::consul::write::read_back;
use crate::consul::{Check, Error, ServiceEntry};
use crate::engine::shared::wait::{Attempt, Wait};
use crate::model::{Id, Instance, Key, Kind, NodeName};
use crate::rules::Agent;
use crate::rules::restore::links::{self, Restorable};
use crate::rules::restore::{absence, definitions};
use crate::store::{Absence, AbsenceCause, Definition, Edit, Unanswered};

impl Repair {
    /// `None` unless it is of this very instance.
    pub fn definition_of(&self, key: &Key, instance: &Instance) -> Option<Definition> {
        let definition = self.tables(|tables| tables.definitions.get(key).cloned());
        definition.filter(|definition| definition.instance.describes(instance))
    }

    /// As far as the shim knows: an agent names only the services that its files had when it started.
    pub fn is_from_a_file(&self, agent: Agent, key: &Key) -> bool {
        let identity = self.engine.cluster.identity();
        agent == Agent::Upstream
            && identity.is_some_and(|identity| identity.ids_in_files.contains(&key.id))
    }

    /// Makes sure of the definition of an instance that its agent has, with these checks. Says whether it has one that is on disk.
    pub async fn keep_definition(
        &self,
        agent: Agent,
        key: &Key,
        entry: &ServiceEntry,
        checks: &[Check],
    ) -> Attempt<bool> {
        let known = self.definition_of(key, &entry.instance);
        let is_from_a_file = self.is_from_a_file(agent, key);

        let definition = match links::restorable(known.as_ref(), checks, is_from_a_file) {
            Restorable::No => {
                // Without the check that it has gained, it must not come back by itself.
                let now = self.engine.now();
                if let Some(updated) = known
                    .as_ref()
                    .and_then(|it| definitions::after_checks(it, checks.iter(), now))
                {
                    self.keep(key, known.as_ref(), updated);
                }
                return Ok(false);
            }
            Restorable::From(definition) => Some(*definition),
            Restorable::ByReadingBack => {
                let json = self
                    .ask(self.reader(agent).agent_definition(&key.id))
                    .await?;
                // It was there a moment ago, so a reload may have begun.
                self.definition_from(Place::Agent, json.ok_or(Wait::Watching)?)
            }
        };
        let Some(definition) = definition else {
            return Ok(false);
        };
        // A reload brings the checks back after their services.
        if known
            .as_ref()
            .is_none_or(|known| known.body != definition.body)
            && !self.is_loaded(agent).await
        {
            return Err(Wait::Watching);
        }
        let is_on_disk = definition.outlasts_a_restart();
        let updated = definitions::after_checks(&definition, checks.iter(), self.engine.now());
        self.keep(
            key,
            known.as_ref(),
            Definition {
                tags: entry.tags.clone(),
                ..updated.unwrap_or(definition)
            },
        );
        Ok(is_on_disk)
    }

    /// The same for an entry of an agentless node, which the catalog gives out whole.
    pub async fn keep_entry(
        &self,
        key: &Key,
        node: &NodeName,
        instance: &Instance,
    ) -> Result<(), Error> {
        let known = self.definition_of(key, instance);
        let catalog = self.reader(Agent::Upstream);
        let json = self
            .ask(catalog.definitions(node, Some(&key.id)))
            .await?
            .remove(key.id.as_str());
        if let Some(definition) = json.and_then(|json| self.definition_from(Place::Catalog, json)) {
            let registrant = known.as_ref().and_then(|known| known.registrant);
            self.keep(
                key,
                known.as_ref(),
                Definition {
                    registrant,
                    ..definition
                },
            );
        }
        Ok(())
    }

    fn definition_from(&self, place: Place, json: serde_json::Value) -> Option<Definition> {
        let read = read_back(place, json)?;
        Some(Definition::new(
            read.instance,
            read.tags,
            place,
            read.body,
            self.engine.now(),
        ))
    }

    /// A slow read lets go of the locks, so a register may have overtaken it.
    fn keep(&self, key: &Key, known: Option<&Definition>, new: Definition) {
        if !self.is_registered_again(key)
            && self.definition_of(key, &new.instance).as_ref() == known
        {
            // Only the watcher or the ledger would ever notice that it has left.
            let is_followed =
                key.is_on_this_agent() && new.is_at_agent() || self.record(key).ledger.is_some();
            let absence = Absence::new(self.engine.now(), AbsenceCause::Outside);
            // Another repair may have removed it since the read.
            let noted = known.and_then(|known| known.absence.clone());
            let is_withdrawn = known.is_some_and(|known| known.is_withdrawn);
            self.apply(vec![
                Definition {
                    absence: noted.or((!is_followed).then_some(absence)),
                    is_withdrawn,
                    ..new
                }
                .of(key),
            ]);
        }
    }

    /// Sets or clears why an instance has left, and returns what its definition had before.
    pub fn note_absence(
        &self,
        key: &Key,
        instance: &Instance,
        absence: Option<Absence>,
    ) -> Option<Absence> {
        let mut definition = self
            .definition_of(key, instance)
            .filter(|_| !self.is_registered_again(key))?;
        let earlier = std::mem::replace(&mut definition.absence, absence);
        self.apply(vec![definition.of(key)]);
        earlier
    }

    /// For a removal that is about to be sent to an agent. [`Self::note_answered`] takes that back.
    pub fn note_unanswered(&self, key: &Key, follows: Option<&Id>) -> Option<Unanswered> {
        let record = self.record(key);
        if !key.is_on_this_agent() || record.instance.is_none() {
            return None;
        }
        let all = absence::with_unanswered(&record, follows, self.engine.now());
        let added = all.last().cloned();
        self.apply(vec![Edit::Unanswered(all).of(key)]);
        added
    }

    pub fn note_answered(&self, key: &Key, removal: Option<Unanswered>) {
        let mut all = self.record(key).unanswered;
        if let Some(place) = all
            .iter()
            .rposition(|other| Some(other) == removal.as_ref())
        {
            all.remove(place);
            self.apply(vec![Edit::Unanswered(all).of(key)]);
        }
    }

    /// Keeps what the caller has named from coming back by itself, unless the caller has no right to it.
    pub async fn withdraw(&self, was_accepted: bool) {
        let key = &self.intent.key;
        let named: Vec<(Key, Definition)> = self.tables(|tables| {
            let named = definitions::named_by(tables, key).into_iter();
            named
                .map(|(service, definition)| (service, definition.clone()))
                .collect()
        });
        for (service, definition) in named {
            if was_accepted
                || Box::pin(self.may_have_the_right(&definition.instance, definition.registrant))
                    .await
            {
                self.engine.edit_definition(&service, |now| {
                    *now = definitions::withdrawn(now.clone(), key)
                });
                // The record of a removal that Consul has accepted says as much, unless the definition has another cause.
                if !was_accepted || key.kind == Kind::Check || definition.absence.is_some() {
                    self.save().await;
                }
            }
        }
    }
}
