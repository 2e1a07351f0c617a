//! A restore has to know what has happened to an instance around the shim: maintenance, checks that
//! were added or taken away, and whether the agent is about to reap it. The reaper's looks show that.

use std::collections::{BTreeSet, HashMap};

use crate::consul::Check;
use crate::engine::{Engine, Listed};
use crate::model::{Id, Key};
use crate::rules::restore::definitions;
use crate::store::Definition;

#[derive(Default)]
pub(super) struct Definitions {
    /// The instances that lacked one of their checks at the latest look.
    lacking: BTreeSet<Id>,
}

impl Definitions {
    pub fn note_checks(&mut self, engine: &Engine, listed: &Listed, checks: &[Check]) {
        let lacked_before = std::mem::take(&mut self.lacking);
        if !engine.agent_status().agent_is_steady {
            return;
        }
        let mut by_service: HashMap<&str, Vec<&Check>> = HashMap::new();
        for check in checks {
            by_service.entry(&check.service_id).or_default().push(check);
        }
        let checks_of = |id: &str| by_service.get(id).into_iter().flatten().copied();
        let is_node_drained = checks_of("").any(Check::is_maintenance);
        engine.update(|tables| {
            let updated = |id: &Id| {
                let key = Key::watched(id);
                let known = tables
                    .definitions
                    .get(&key)
                    .filter(|it| it.absence.is_none())?;
                let own = checks_of(id.as_str());
                let is_there = |kept: &Id| own.clone().any(|check| check.id == kept.as_str());
                // One look proves nothing: the instance may have left since the list, and its checks with it.
                if !known.check_ids().all(is_there) {
                    self.lacking.insert(id.clone());
                    lacked_before.get(id)?;
                }
                let changed =
                    definitions::after_checks(known, own, engine.now()).or_else(|| {
                        (known.is_node_drained != is_node_drained).then(|| known.clone())
                    })?;
                Some(
                    Definition {
                        is_node_drained,
                        ..changed
                    }
                    .of(&key),
                )
            };
            listed.entries.keys().filter_map(updated).collect()
        });
    }
}
