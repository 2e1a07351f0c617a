//! What `sweep` did not examine, so that an empty plan is not taken for a clean datacenter.

use super::examination::{Examination, SweepOptions};
use super::plan::Plan;
use super::survey::Survey;
use crate::consul::{Node, NodeState, ServiceEntry};
use crate::model::DEFAULT;
use crate::plural::counted;
use crate::rules::reaping::stale::Selector;
use crate::rules::reaping::zombies::Seen;

/// The instances that one line names.
const EXAMPLES: usize = 3;

impl<'s> Plan<'s> {
    pub(super) fn note_what_was_not_examined(
        &mut self,
        survey: &'s Survey,
        selector: &Selector,
        asked: &SweepOptions,
        found: &Examination,
    ) {
        let uncompared = survey
            .live_nodes(selector)
            .filter(|it| !found.lacking.contains_key(&it.name))
            .count();
        let unlisted = self.unlisted(survey, selector);
        let those = |applies: &dyn Fn(&Node, &Seen) -> bool| -> Vec<(&Node, &ServiceEntry)> {
            let all = unlisted
                .iter()
                .flat_map(|(node, all)| all.iter().map(move |it| (*node, it)));
            all.filter(|(node, it)| selector.takes_entry(it.entry) && applies(node, it))
                .map(|(node, it)| (node, it.entry))
                .collect()
        };
        let is_critical = |node: &Node, it: &Seen| {
            survey.members.state_of(node) == NodeState::Live
                && !it.is_in_maintenance
                && it.checks.iter().any(|it| it.is_critical())
        };
        let is_unprobed = |node: &Node, it: &Seen| {
            it.is_worth_probing() && !it.endpoints(survey.machine_of(node)).is_empty()
        };
        let lines = [
            (!asked.agents && uncompared > 0).then(|| {
                format!(
                    "whether {} what the catalog lists: add --agents",
                    counted(uncompared, "live agent has", "live agents have")
                )
            }),
            some_of(
                &those(&|node, it| !asked.probe && is_unprobed(node, it)),
                "with no passing check: add --probe",
            ),
            some_of(
                &those(&|node, it| !asked.lists_critical() && is_critical(node, it)),
                "with a critical check: add --critical",
            ),
            some_of(
                &those(&|node, it| {
                    asked.lists_critical() && is_critical(node, it) && !it.is_critical()
                }),
                "with a critical check that shows no sign of having run",
            ),
            (!asked.replaced).then(|| {
                "whether newer instances have replaced older ones: add --replaced".to_owned()
            }),
            survey.engine.cluster.is_enterprise().then(|| {
                let own = survey.scope.namespace.as_deref().unwrap_or(DEFAULT);
                format!("any namespace but {own:?}: run this again with --namespace")
            }),
        ];
        self.not_examined.extend(lines.into_iter().flatten());
        self.unreachable.extend(
            survey
                .unreachable
                .iter()
                .map(|(node, cause)| (node, cause.as_str())),
        );
    }
}

/// `None` if there are none.
pub(super) fn some_of(instances: &[(&Node, &ServiceEntry)], description: &str) -> Option<String> {
    let named = instances
        .iter()
        .take(EXAMPLES)
        .map(|(node, entry)| format!("{} on {}", entry.instance.id.as_str(), node.name));
    let named: Vec<String> = named
        .chain((instances.len() > EXAMPLES).then(|| "...".to_owned()))
        .collect();
    let count = counted(instances.len(), "instance", "instances");
    (!instances.is_empty()).then(|| format!("{count} ({}) {description}", named.join(", ")))
}
