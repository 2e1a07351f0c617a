//! What to do about an ID that the agent does not have. Pure.

use super::report::Reason;
use crate::consul::NodeState;
use crate::model::NodeName;

/// A node whose catalog has the ID.
#[derive(Clone, Debug)]
pub struct Sighting {
    pub node: NodeName,
    pub state: NodeState,
}

#[derive(Clone, Debug)]
pub struct Facts {
    pub own_node: NodeName,
    pub sightings: Vec<Sighting>,
    pub partial_view: bool,
    /// The nodes that the shim has lately removed this ID from.
    pub removed_from: Vec<NodeName>,
    pub route_to_owner: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Step {
    /// With `record`, the removal is repeated at the node's agent when it returns.
    RemoveRow {
        node: NodeName,
        record: bool,
    },
    RemoveAtAgent(NodeName),
    Repeat,
    Leave(Reason),
}

pub fn locate(facts: &Facts) -> Step {
    let seen_on = |node: &NodeName| facts.sightings.iter().any(|it| it.node == *node);
    if seen_on(&facts.own_node) {
        return Step::RemoveRow { node: facts.own_node.clone(), record: false };
    }
    if !facts.removed_from.iter().all(seen_on) {
        return Step::Repeat;
    }
    let Sighting { node, state } = match &facts.sightings[..] {
        [_, _, ..] => return Step::Leave(Reason::Ambiguous),
        _ if facts.partial_view => return Step::Leave(Reason::PartialView),
        [] => return Step::Leave(Reason::NotFound),
        [only] => only.clone(),
    };
    match state {
        NodeState::Agentless => Step::RemoveRow { node, record: false },
        NodeState::Dead => Step::RemoveRow { node, record: facts.route_to_owner },
        NodeState::Live if facts.route_to_owner => Step::RemoveAtAgent(node),
        NodeState::Live => Step::Leave(Reason::LiveNode),
    }
}
