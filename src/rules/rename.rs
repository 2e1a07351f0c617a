//! What follows when the shim learns its agent's node name and partition, or finds that they have changed.

use crate::model::{Key, NodeKey};
use crate::store::{Change, LastAgent, Tables};

pub fn after_identity(tables: &Tables, agent: LastAgent) -> Vec<Change> {
    let before = tables.last_agent.as_ref();
    let mut changes = Vec::new();
    if let Some(old) = before.filter(|it| it.node != agent.node && it.node_id != agent.node_id) {
        // This is another machine. What was queued is for the old one, which the history goes on pointing at.
        let old_home = NodeKey::Node(old.node.clone());
        for (key, pending) in tables
            .pending
            .iter()
            .filter(|(key, _)| key.home == NodeKey::ThisAgent)
        {
            changes.extend([
                Change::Pending(key.clone(), None),
                Change::Pending(key.on(&old_home), Some(pending.clone())),
            ]);
        }
        let entries = tables
            .ledger
            .iter()
            .filter(|(key, _)| key.home == NodeKey::ThisAgent);
        changes.extend(
            entries.map(|(key, entry)| Change::Ledger(key.on(&old_home), Some(entry.clone()))),
        );
    }
    if before.is_none_or(|it| it.node != agent.node) {
        // Calls that named this node could not be recognised until now.
        changes.extend(tables.moves(&NodeKey::Node(agent.node.clone()), &NodeKey::ThisAgent));
    }
    changes.extend((before != Some(&agent)).then_some(Change::LastAgent(Some(agent))));
    changes
}

/// Records from before the agent had said what it is may spell out `default`, or its partition.
pub fn simplify_scopes(tables: &Tables, own_partition: Option<&str>) -> Vec<Change> {
    // This runs at every look at the agent, and there is nearly always nothing to change.
    if tables
        .scopes()
        .all(|it| it.clone().simplified(own_partition) == *it)
    {
        return Vec::new();
    }
    tables.rekeyed(&|key| Key {
        scope: key.scope.clone().simplified(own_partition),
        ..key.clone()
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Scope;
    use crate::rules::scene::{Scene, key};

    #[test]
    fn a_record_that_spells_out_its_scope_is_found_by_a_call_that_does_not() {
        let mut scene = Scene::new("web is queued on here");
        let scope = Scope {
            partition: Some("edge".into()),
            ..Scope::of_namespace("default")
        };
        scene.commit(scene.tables.rekeyed(&|key| Key {
            scope: scope.clone(),
            ..key.clone()
        }));
        assert!(scene.tables.pending.get(&key("here", "web")).is_none());
        scene.commit(simplify_scopes(&scene.tables, Some("edge")));
        assert!(
            scene
                .tables
                .pending
                .iter()
                .map(|(key, _)| key)
                .eq([&key("here", "web")])
        );
    }

    #[test]
    fn a_queued_removal_stays_with_its_machine() {
        let agent = |node: &str, node_id: &str| {
            let (node, node_id, datacenter) = (node.into(), node_id.into(), "dc1".into());
            LastAgent {
                node,
                node_id,
                datacenter,
                partition: None,
                enterprise: false,
                acls: false,
                allows_writes_from: None,
            }
        };
        for (queued_on, before, after, expected) in [
            ("here", Some(agent("a", "1")), agent("b", "1"), "here"),
            ("here", Some(agent("a", "1")), agent("a", "2"), "here"),
            ("here", Some(agent("a", "1")), agent("b", "2"), "a"),
            ("b", None, agent("b", "1"), "here"),
        ] {
            let mut scene = Scene::new(&format!("web is queued on {queued_on}"));
            scene.commit(vec![Change::LastAgent(before)]);
            scene.commit(after_identity(&scene.tables, after));
            assert!(
                scene
                    .tables
                    .pending
                    .iter()
                    .map(|(key, _)| key)
                    .eq([&key(expected, "web")]),
                "{expected}"
            );
        }
    }
}
