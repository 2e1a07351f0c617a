//! What follows when the shim learns its agent's node name and partition, or finds that they have changed.

use crate::clock::Moment;
use crate::model::{Key, NodeKey};
use crate::rules::restore::absence;
use crate::store::{Change, Edit, LastAgent, Record, Tables};

pub fn after_identity(tables: &Tables, agent: LastAgent, now: Moment) -> Vec<Change> {
    let before = tables.last_agent.as_ref();
    let mut changes = Vec::new();
    if let Some(old) = before.filter(|it| it.node != agent.node && it.node_id != agent.node_id) {
        // This is another machine. What was queued is for the old one, which each state goes on pointing at.
        let old_node = NodeKey::Node(old.node.clone());
        for (key, record) in tables
            .records
            .iter()
            .filter(|(key, _)| key.node == NodeKey::ThisAgent)
        {
            let on_old_node = Record {
                state: None,
                is_watched_link: false,
                ejection: None,
                ..record.clone()
            };
            changes.push(Edit::Whole(on_old_node.into()).of(&key.on(&old_node)));
            changes.push(Edit::Removal(None).of(key));
        }
        for (key, definition) in tables
            .definitions
            .iter()
            .filter(|(key, _)| key.node == NodeKey::ThisAgent)
        {
            changes.extend([
                Change::Definition(key.clone(), None),
                definition.clone().of(&key.on(&old_node)),
            ]);
        }
    } else if before.is_some_and(|it| !it.node_id.is_empty() && it.node_id != agent.node_id) {
        changes.extend(absence::after_wipe(tables, now));
    }
    if before.is_none_or(|it| it.node != agent.node) {
        // Calls that named this node could not be recognised until now.
        changes.extend(tables.moved(&NodeKey::Node(agent.node.clone()), &NodeKey::ThisAgent));
    }
    changes.extend((before != Some(&agent)).then_some(Change::LastAgent(agent)));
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
    tables.rekeyed(|key| Key {
        scope: key.scope.clone().simplified(own_partition),
        ..key.clone()
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::engine::cases::facts::*;
    use crate::engine::cases::scene::{Scene, key};
    use crate::model::Scope;

    fn queued(scene: &Scene) -> Vec<Key> {
        scene.tables.queued().map(|(_, key)| key.clone()).collect()
    }

    #[test]
    fn a_record_that_spells_out_its_scope_is_found_by_a_call_that_does_not() {
        let mut scene = Scene::new(&[Queued(Here, "web", &[])]);
        let scope = Scope {
            partition: Some("edge".into()),
            ..Scope::of_namespace("default")
        };
        scene.apply(scene.tables.rekeyed(|key| Key {
            scope: scope.clone(),
            ..key.clone()
        }));
        assert_ne!(queued(&scene), [key(Here, "web")]);
        scene.apply(simplify_scopes(&scene.tables, Some("edge")));
        assert_eq!(queued(&scene), [key(Here, "web")]);
    }

    #[test]
    fn a_queued_removal_stays_with_its_machine() {
        let agent = |node: &str, node_id: &str| LastAgent {
            node: node.into(),
            node_id: node_id.into(),
            datacenter: "dc1".into(),
            partition: None,
            enterprise: false,
            acls: false,
            allows_writes_from: None,
        };
        for (queued_on, before, after, expected) in [
            (Here, Some(agent("dead", "1")), agent("live", "1"), Here),
            (Here, Some(agent("dead", "1")), agent("dead", "2"), Here),
            (Here, Some(agent("dead", "1")), agent("live", "2"), Dead),
            (Live, None, agent("live", "1"), Here),
        ] {
            let mut scene = Scene::new(&[Queued(queued_on, "web", &[])]);
            scene.apply(Vec::from_iter(before.map(Change::LastAgent)));
            scene.apply(after_identity(&scene.tables, after, Scene::now()));
            assert_eq!(queued(&scene), [key(expected, "web")]);
        }
    }
}
