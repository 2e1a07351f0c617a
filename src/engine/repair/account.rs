//! What a repair tells of itself: its log line, and the instances that it has seen leave.

use std::collections::BTreeSet;

use super::context::Repair;
use crate::model::{Id, Key, Names};
use crate::rules::deregister::disclosure::Concerned;
use crate::rules::removal::departures;
use crate::rules::removal::target::{Removed, Target};
use crate::rules::{Action, Finding, Origin};
use crate::store::departures::{Cause, Departure, shortened};
use crate::telemetry::{Event, Labels, RepairEvent};

impl Repair {
    /// The shim itself has removed something of this target, or in a dry run would have.
    pub fn count_as_removed(&self, target: &Target) {
        let report = &mut self.account.lock().report;
        report
            .actions
            .extend(target.follows.as_ref().map(|_| Action::Linked));
        if !report.removed.contains(&target.key) {
            report.removed.push(target.key.clone());
        }
    }

    /// What was counted as removed has turned out to stay.
    pub fn count_as_left(&self, target: &Target) {
        let report = &mut self.account.lock().report;
        report.removed.retain(|key| *key != target.key);
        if report
            .removed
            .iter()
            .all(|key| key.id == self.intent.key.id)
        {
            report.actions.remove(&Action::Linked);
        }
    }

    pub fn note_departure(&self, removed: &Removed) {
        let Target {
            key,
            instance,
            route,
            ..
        } = &removed.target;
        let record = self.record(key);
        let account = self.account.lock();
        let told = departures::explain(removed, &self.intent, &account.report);
        let Some(told) = told.filter(|_| !is_pretended(&account.pretended, key)) else {
            return;
        };
        let remembered = record.is_of(instance).then_some(&record.tags);
        let tags = account
            .tags
            .get(instance)
            .or(remembered)
            .map_or(&[][..], Vec::as_slice);
        let departure = Departure::new(
            self.engine.clock.wall(),
            &route.name.clone().unwrap_or_default(),
            told.cause,
        );
        self.engine.journal.record(Event::from(Departure {
            details: told.details.into_iter().map(str::to_owned).collect(),
            followed: told.followed.map(|leader| shortened(leader.as_str())),
            caller: self
                .intent
                .sender
                .clone()
                .filter(|_| told.cause != Cause::Outside),
            ..departure.of(key, Some(instance), tags)
        }));
    }

    pub fn log(&self) {
        let engine = &self.engine;
        let intent = &self.intent;
        let policy = self.policy();
        let account = self.account.lock();
        let key = &intent.key;
        let report = &account.report;
        let text = |id: &Id| id.as_str().to_owned();
        let (pretended, removed): (Vec<&Key>, Vec<&Key>) = report
            .removed
            .iter()
            .partition(|key| is_pretended(&account.pretended, key));
        let (kind, reason) = match &intent.origin {
            Origin::AgentCall { .. } => (key.kind.into(), None),
            Origin::CatalogCall | Origin::Command => ("catalog", None),
            Origin::Queue { .. } => ("replay", None),
            Origin::Suspect(_, Finding::Orphan(_)) => ("orphan", None),
            Origin::Suspect(_, finding) => ("zombie", Some(finding.name())),
        };
        let mut names = Names {
            services: account.services.clone(),
            ..Names::default()
        };
        for Concerned {
            service,
            other_node,
        } in &account.seen
        {
            names.services.insert(service.clone());
            names
                .nodes
                .extend(other_node.iter().map(ToString::to_string));
        }
        let copies_left_on: Vec<String> =
            report.copies_left.iter().map(ToString::to_string).collect();
        names.nodes.extend(copies_left_on.clone());
        let labels = Labels {
            kind,
            outcome: account.public_outcome.unwrap_or(report.outcome()),
            dropped_as: report
                .skipped
                .first()
                .filter(|_| report.was_dropped)
                .map(Into::into),
        };
        let event = RepairEvent {
            at: engine.clock.wall(),
            kind: kind.into(),
            reason: reason.map(Into::into),
            outcome: report.outcome().into(),
            node: engine
                .name_of(account.node.as_ref().unwrap_or(&key.node))
                .to_string(),
            id: text(&key.id),
            datacenter: key.scope.datacenter.clone(),
            partition: key.scope.partition.clone(),
            namespace: key.scope.namespace.clone(),
            actions: report
                .actions
                .iter()
                .map(|action| <&str>::from(action).into())
                .collect(),
            skipped: report
                .skipped
                .iter()
                .map(|reason| <&str>::from(reason).into())
                .collect(),
            removed: removed.iter().map(|key| text(&key.id)).collect(),
            would_remove: pretended.iter().map(|key| text(&key.id)).collect(),
            ids_with_that_name: report.ids_with_that_name.iter().map(text).collect(),
            copies_left_on,
            dropped: report.was_dropped,
            remedy: report
                .skipped
                .iter()
                .find_map(|reason| reason.remedy(&intent.origin, &policy))
                .map(Into::into),
            error: report.error.clone(),
            names,
            caller: intent.sender.clone(),
            seconds: self.started.elapsed().as_secs_f64(),
        };
        engine.journal.record(Event::Repair(event.into(), labels));
    }
}

/// A nested sidecar would have gone with its parent.
fn is_pretended(pretended: &BTreeSet<Key>, key: &Key) -> bool {
    let parent = key
        .id
        .parent_of_sidecar()
        .map(|parent| key.neighbour(&parent));
    pretended.contains(key) || parent.is_some_and(|parent| pretended.contains(&parent))
}
