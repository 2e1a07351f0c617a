//! What a repair tells of itself: its log line, and the instances that it has seen leave.

use super::repair::Repair;
use super::state::Engine;
use crate::model::{Id, Key, Names};
use crate::rules::departures::{self, Left};
use crate::rules::disclosure::Concerned;
use crate::rules::zombies::Suspicion;
use crate::rules::{Fact, Origin};
use crate::store::departures::{Cause, Departure, shortened};
use crate::store::{Change, State, Tables, Work};
use crate::telemetry;

impl Repair {
    pub fn log(&self) {
        let (key, report) = (&self.intent.key, &self.progress.report);
        if departures::has_removed_unseen(&self.intent, &self.facts, &self.progress) {
            let departure =
                Departure::unverified(self.engine.now(), &self.engine.name_of(&key.home));
            self.engine.note_departure(Departure {
                caller: self.intent.sender.clone(),
                ..departure.of(key, None, &[])
            });
        }
        let text = |id: &Id| id.as_str().to_owned();
        let (pretended, removed): (Vec<&Key>, Vec<&Key>) =
            report.removed.iter().partition(|it| self.is_pretended(it));
        self.engine.journal.record(telemetry::Repair {
            at: self.engine.now(),
            kind: match self.intent.origin {
                Origin::AgentCall { .. } => key.kind.into(),
                Origin::CatalogCall | Origin::Command { .. } => "catalog",
                Origin::Queue { .. } => "replay",
                Origin::Orphan { .. } => "orphan",
                Origin::Zombie { .. } => "zombie",
            },
            reason: match &self.intent.origin {
                Origin::Zombie { sign, .. } => Some(Suspicion::from(sign).into()),
                _ => None,
            },
            outcome: report.outcome(),
            counted_as: self.public_outcome.unwrap_or(report.outcome()),
            node: self
                .engine
                .name_of(&self.progress.targets.first().map_or(key, |it| &it.key).home)
                .to_string(),
            id: text(&key.id),
            datacenter: key.scope.datacenter.clone(),
            partition: key.scope.partition.clone(),
            namespace: key.scope.namespace.clone(),
            actions: report.actions.iter().map(Into::into).collect(),
            skipped: report.skipped.iter().map(Into::into).collect(),
            removed: removed.iter().map(|key| text(&key.id)).collect(),
            would_remove: pretended.iter().map(|key| text(&key.id)).collect(),
            ids_with_that_name: report.ids_with_that_name.iter().map(text).collect(),
            copies_left_on: report.copies_left.iter().map(ToString::to_string).collect(),
            dropped: report.was_dropped,
            remedy: report
                .skipped
                .iter()
                .find_map(|it| it.remedy(&self.intent.origin, &self.policy)),
            error: report.error.clone(),
            names: self.names(),
            caller: self.intent.sender.clone(),
            seconds: self.started.elapsed().as_secs_f64(),
        });
    }

    /// The services and nodes that its log line tells of.
    fn names(&self) -> Names {
        let mut names = Names::default();
        for Concerned {
            service,
            other_node,
        } in &self.seen
        {
            names.services.insert(service.clone());
            names
                .nodes
                .extend(other_node.iter().map(ToString::to_string));
        }
        names.services.extend(
            self.progress
                .targets
                .iter()
                .map(|it| it.instance.name.clone()),
        );
        names.nodes.extend(
            self.progress
                .report
                .copies_left
                .iter()
                .map(ToString::to_string),
        );
        names
    }

    /// No rule needs an instance's tags, and they cannot be read once it has gone.
    pub(super) fn keep_tags(&mut self, fact: &Fact) {
        let (Fact::Whole(value) | Fact::Filtered(value)) = fact else {
            return;
        };
        let tagged = value.rows().into_iter().filter(|it| !it.tags.is_empty());
        self.tags
            .extend(tagged.map(|it| (it.instance.clone(), it.tags.clone())));
    }

    pub(super) fn note_departures(&mut self) {
        for Left {
            target,
            cause,
            details,
            followed,
        } in departures::since_last_asked(&self.intent, &mut self.progress)
        {
            if self.is_pretended(&target.key) {
                continue;
            }
            let records = self
                .progress
                .history_before
                .iter()
                .chain(&target.history_before);
            let mut remembered = records.filter(|it| {
                it.instance
                    .as_ref()
                    .is_some_and(|it| it.describes(&target.instance))
            });
            let tags = self
                .tags
                .get(&target.instance)
                .or_else(|| remembered.next().map(|it| &it.tags));
            let departure = Departure::new(
                self.engine.now(),
                &target.site.node.unwrap_or_default(),
                cause,
            );
            self.engine.note_departure(Departure {
                details: details.into_iter().map(str::to_owned).collect(),
                followed: followed.map(|it| shortened(it.as_str())),
                caller: self
                    .intent
                    .sender
                    .clone()
                    .filter(|_| cause != Cause::Outside),
                ..departure.of(
                    &target.key,
                    Some(&target.instance),
                    tags.map_or(&[], Vec::as_slice),
                )
            });
        }
    }

    /// A nested sidecar would have gone with its parent.
    fn is_pretended(&self, key: &Key) -> bool {
        let parent = key.id.parent_of_sidecar().map(|it| key.neighbour(&it));
        self.pretended.contains(key) || parent.is_some_and(|it| self.pretended.contains(&it))
    }
}

impl Engine {
    pub fn note_departure(&self, departure: Departure) {
        if let Err(cause) = self.departures.add(departure) {
            self.journal.departure_was_lost(&cause);
        }
    }

    /// Background work has found that these instances went some other way.
    pub(super) fn note_vanished(&self, tables: &Tables, changes: &[Change]) {
        for change in changes {
            let Change::History(key, Some(record)) = change else {
                continue;
            };
            let was_present = tables
                .history
                .get(key)
                .is_some_and(|it| it.state == State::Present);
            let was_told = tables
                .pending
                .get(key)
                .is_some_and(|it| it.work == Work::FailingCheck);
            if record.state == State::Vanished && was_present && !was_told {
                let departure = Departure::new(
                    self.now(),
                    &record.node.clone().unwrap_or_default(),
                    Cause::Outside,
                );
                self.note_departure(departure.of(key, record.instance.as_ref(), &record.tags));
            }
        }
    }
}
