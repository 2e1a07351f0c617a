//! One line of a command's plan, and what came of it.

use serde::Serialize;

use crate::consul::{self, Node, NodeState, ServiceEntry};
use crate::model::{Id, NodeName};
use crate::rules::StaleReason;
use crate::rules::zombies::Sign;

/// Where a removal stays removed.
#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum RemoveAt {
    Agent,
    Catalog,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ItemResult {
    Planned,
    Removed,
    /// It has a failing check, and its agent will reap it.
    Queued,
    /// Left, because it is no longer what the plan saw.
    Changed(&'static str),
    Unaddressable,
    Failed(String),
    Interrupted,
}

impl From<consul::Error> for ItemResult {
    fn from(error: consul::Error) -> Self {
        match error {
            consul::Error::Unaddressable => Self::Unaddressable,
            error => Self::Failed(error.to_string()),
        }
    }
}

pub struct Item<'s> {
    pub node: &'s Node,
    pub state: NodeState,
    pub row: &'s ServiceEntry,
    pub reason: StaleReason,
    /// For one that is `not-listening` or `replaced`.
    pub sign: Option<Sign>,
    pub result: ItemResult,
}

impl<'s> Item<'s> {
    pub fn new(
        node: &'s Node,
        state: NodeState,
        row: &'s ServiceEntry,
        reason: StaleReason,
    ) -> Self {
        Self {
            node,
            state,
            row,
            reason,
            sign: None,
            result: ItemResult::Planned,
        }
    }

    /// The same for an instance and everything linked to it.
    pub fn family(&self) -> (&'s NodeName, &'s Id) {
        (&self.node.name, self.row.instance.family_id())
    }

    pub fn remove_at(&self) -> RemoveAt {
        let is_on_agent = self.state == NodeState::Live && self.reason != StaleReason::NotOnAgent;
        if is_on_agent {
            RemoveAt::Agent
        } else {
            RemoveAt::Catalog
        }
    }
}
