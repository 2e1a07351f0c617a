//! One line of a command's plan, and what came of it.

use serde::Serialize;

use crate::consul::{self, Node, NodeState, ServiceEntry};
use crate::model::{Id, NodeName};
use crate::rules::Finding;

pub const REGISTERED_AGAIN: &str = "it was registered again";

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
    pub entry: &'s ServiceEntry,
    pub finding: Finding,
    pub result: ItemResult,
}

impl<'s> Item<'s> {
    pub fn new(
        node: &'s Node,
        state: NodeState,
        entry: &'s ServiceEntry,
        finding: Finding,
    ) -> Self {
        Self {
            node,
            state,
            entry,
            finding,
            result: ItemResult::Planned,
        }
    }

    /// The same for an instance and everything linked to it.
    pub fn family(&self) -> (&'s NodeName, &'s Id) {
        (&self.node.name, self.entry.instance.family_id())
    }

    pub fn is_linked(&self) -> bool {
        matches!(self.finding, Finding::Linked)
    }

    pub fn remove_at(&self) -> RemoveAt {
        let is_on_agent =
            self.state == NodeState::Live && !matches!(self.finding, Finding::NotOnAgent);
        if is_on_agent {
            RemoveAt::Agent
        } else {
            RemoveAt::Catalog
        }
    }
}
