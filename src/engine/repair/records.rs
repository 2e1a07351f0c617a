//! What a repair writes down of the state of each instance.

use super::context::Repair;
use crate::clock::Moment;
use crate::model::{Instance, Key, Kind};
use crate::rules::deregister::disclosure;
use crate::rules::records::presence;
use crate::rules::removal::target::Target;
use crate::rules::{NodeRoute, Origin};
use crate::store::{Change, Durability, Edit, InstanceState, Presence, SeenAt};

impl Repair {
    pub fn target(&self, route: &NodeRoute, instance: &Instance) -> Target {
        let key = self.intent.key_on(route, &instance.id);
        let mut account = self.account.lock();
        account.node.get_or_insert(route.key.clone());
        account.services.insert(instance.name.clone());
        drop(account);
        let record = self.record(&key);
        // An agent that cannot sync leaves the service before in the catalog.
        let is_registered = record.ledger.is_some_and(|entry| entry.at_agent);
        let registered_as = record.instance.filter(|known| {
            is_registered
                && !known.is_same_service(instance)
                && self.proof(&key, Some(known), None).is_some()
        });
        Target {
            registered_as,
            state_before: record.state,
            key,
            route: route.clone(),
            instance: instance.clone(),
            follows: None,
            may_be_nested: false,
            nested_sidecar: None,
            is_copy: false,
            is_the_only_one: false,
            tell_on_return: false,
            repeats: None,
            proof: self.intent.queued().map(|removal| removal.proof),
        }
    }

    /// A dry run forgets nothing that it has only pretended to remove.
    pub fn apply(&self, mut changes: Vec<Change>) {
        let pretended = self.account.lock().pretended.clone();
        changes.retain(|change| match change {
            Change::Record(_, Edit::WatchLink(_)) => true,
            Change::Record(key, _) | Change::Definition(key, _) => !pretended.contains(key),
            Change::Lease(folded, _) => pretended.iter().all(|key| key.folded() != *folded),
            Change::Port(..) | Change::LastAgent(_) | Change::ClockLead(_) | Change::Pause(_) => {
                true
            }
        });
        self.engine.apply(changes);
    }

    /// Waits until the changes so far would outlive the process.
    pub async fn save(&self) {
        self.engine.store.save(Durability::Kill).await;
    }

    /// Notes whether an instance is there. It does nothing to one that has been registered again.
    pub fn note_presence(
        &self,
        route: &NodeRoute,
        key: &Key,
        instance: Option<&Instance>,
        presence: Presence,
        since: Moment,
    ) {
        let is_consuls_own = instance.is_some_and(|instance| instance.is_consuls_own(key.kind));
        if key.kind == Kind::Check
            || is_consuls_own
            || !self.keeps_records()
            || self.is_registered_again(key)
        {
            return;
        }
        let is_entitled = !self.status().acls_are_off && self.has_shown_right();
        let remover = self.intent.caller.token.filter(|_| is_entitled);
        let mut state = InstanceState::new(presence, since, route.name.as_ref());
        if presence.is_removal() {
            state.entitled =
                self.tables(|tables| disclosure::entitled(tables.record(key), remover));
        }
        let seen = instance.map(|instance| Edit::Instance(instance.clone(), SeenAt::Catalog));
        let edits = seen.into_iter().chain([Edit::State(Some(state))]);
        self.apply(edits.map(|edit| edit.of(key)).collect());
    }

    pub fn note_target(&self, target: &Target, presence: Presence) {
        let since = target.repeats.unwrap_or(self.engine.now());
        self.note_presence(
            &target.route,
            &target.key,
            Some(&target.instance),
            presence,
            since,
        );
    }

    pub fn note_it_stays(&self, target: &Target) {
        if self.keeps_records() && !self.is_registered_again(&target.key) {
            self.apply(vec![presence::seen_again(
                &target.key,
                target.state_before.as_ref(),
            )]);
        }
    }

    /// A command remembers nothing. A dead agent restores what the reaper has cleared, and is meant to.
    pub fn keeps_records(&self) -> bool {
        match &self.intent.origin {
            Origin::Command => false,
            Origin::Suspect(_, finding) => !finding.is_about_an_entry(),
            _ => true,
        }
    }
}
