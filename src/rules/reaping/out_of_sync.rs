//! Where an agent and the catalog disagree. An agent syncs each service and check with the token
//! that registered it, and once that is dead the catalog keeps its last word for good.

use std::collections::HashSet;

use crate::consul::{Check, Node, ServiceEntry};
use crate::model::Id;

pub const NODE_ID_CLASH: &str =
    "the catalog has another node ID under the agent's name, so the agent cannot sync";

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
pub enum Disagreement {
    #[strum(to_string = "the catalog lacks it")]
    NotInCatalog,
    #[strum(to_string = "critical on the agent, passing in the catalog")]
    PassesOnlyInCatalog,
    #[strum(to_string = "passing on the agent, critical in the catalog")]
    PassesOnlyOnAgent,
}

/// The instances of an agent, with its checks, that its `node` in the catalog does not match.
pub fn disagreements<'a>(
    on_agent: impl IntoIterator<Item = &'a ServiceEntry>,
    checks: &[Check],
    node: &Node,
) -> Vec<(&'a ServiceEntry, Disagreement)> {
    // The catalog keeps one entry for IDs that differ only in case.
    let listed: HashSet<Id> = node
        .services
        .iter()
        .map(|entry| entry.instance.id.folded())
        .collect();
    let critical_on_agent = critical(checks);
    let critical_in_catalog = critical(&node.checks);
    let compare = |entry: &'a ServiceEntry| {
        let id = &entry.instance.id;
        let disagreement = match (
            critical_on_agent.contains(id.as_str()),
            critical_in_catalog.contains(id.as_str()),
        ) {
            _ if !listed.contains(&id.folded()) => Disagreement::NotInCatalog,
            (true, false) => Disagreement::PassesOnlyInCatalog,
            (false, true) => Disagreement::PassesOnlyOnAgent,
            _ => return None,
        };
        Some((entry, disagreement))
    };
    on_agent.into_iter().filter_map(compare).collect()
}

/// The IDs of the instances that a check keeps out of traffic, not counting the shim's own.
fn critical(checks: &[Check]) -> HashSet<&str> {
    let failing = checks
        .iter()
        .filter(|check| check.is_critical() && !check.is_shims_own());
    failing.map(|check| check.service_id.as_str()).collect()
}

/// An agent that was wiped, and came back before it was taken for dead, cannot take its name back.
/// What it has then says nothing of the entries under that name.
pub fn has_another_node_id(node: &Node, agents: &str) -> bool {
    !node.id.is_empty() && !agents.is_empty() && !node.id.eq_ignore_ascii_case(agents)
}

#[cfg(test)]
mod tests {
    use super::{Disagreement::*, *};
    use crate::model::build::service;

    #[test]
    fn they_disagree_on_whether_it_is_there_or_whether_it_passes() {
        let check = |id: &str, status: &str| Check {
            id: id.into(),
            service_id: "web".into(),
            status: status.into(),
            ..Check::default()
        };
        let own = |status| vec![check("c", status)];
        let ejected = || {
            vec![
                check("c", "passing"),
                check("consul-shim-ejected:web", "critical"),
            ]
        };
        for (on_agent, listed_as, in_catalog, expected) in [
            (own("passing"), "web", own("warning"), None),
            (own("critical"), "web", own("critical"), None),
            (vec![], "WEB", vec![], None),
            (vec![], "other", vec![], Some(NotInCatalog)),
            (
                own("critical"),
                "web",
                own("passing"),
                Some(PassesOnlyInCatalog),
            ),
            (own("critical"), "web", ejected(), Some(PassesOnlyInCatalog)),
            (
                own("passing"),
                "web",
                own("critical"),
                Some(PassesOnlyOnAgent),
            ),
            (ejected(), "web", own("passing"), None),
        ] {
            let mut node = Node::default();
            node.services = vec![service(listed_as, "web").into()];
            node.checks = in_catalog;
            let entry = service("web", "web").into();
            let found = disagreements([&entry], &on_agent, &node).pop();
            assert_eq!(found.map(|(_, how)| how), expected, "{on_agent:?} {node:?}");
        }
    }
}
