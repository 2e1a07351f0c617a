//! What should go, and on whose authority. Triggers make intents, and the rules decide what follows.

use std::net::IpAddr;
use std::sync::Arc;

use jiff::Timestamp;
use serde::Serialize;

use super::policy::AgentStatus;
use super::zombies::Sign;
use crate::consul::{Member, NodeState, ServiceEntry};
use crate::model::{Instance, Key, NodeKey, NodeName};
use crate::store::{Fingerprint, Link, Pending, Sender};

#[derive(Clone, Debug)]
pub struct Intent {
    pub key: Key,
    pub site: NodeRoute,
    pub origin: Origin,
    pub caller: Caller,
    /// For the logs. `None` if no caller asked.
    pub sender: Option<Arc<Sender>>,
    /// When it was first known that the instance should go.
    pub since: Timestamp,
}

#[derive(Clone, Debug)]
pub enum Origin {
    /// A deregister under `/v1/agent/`.
    AgentCall {
        /// It came in forward-proxy mode, and so is about one node only.
        is_forwarded: bool,
        /// Other dead members that have had the address which the caller dialled.
        also_dead: Vec<NodeRoute>,
    },
    /// `/v1/catalog/deregister`, with a service or a check.
    CatalogCall,
    /// A queued removal.
    Queue {
        pending: Pending,
        /// This process was running when the agent came back, so it has missed no register.
        saw_return: bool,
    },
    /// The watcher has seen one side of a link stay away. The key is the other side's.
    Orphan { link: Link, missing: Instance },
    /// The reaper has seen this of the instance for its whole time.
    Zombie { row: ServiceEntry, sign: Sign },
    /// An instance in the plan of `sweep` or `purge`.
    Command {
        planned: ServiceEntry,
        reason: StaleReason,
        sign: Option<Sign>,
    },
}

/// Why `sweep` or `purge` lists an instance.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum StaleReason {
    DeadNode,
    OrphanedProxy,
    NotOnAgent,
    Critical,
    NotListening,
    Replaced,
    Selected,
    Linked,
}

/// Who asked. The rules never see a token itself.
#[derive(Clone, Copy, Debug, Default)]
pub struct Caller {
    pub token: Option<Fingerprint>,
    /// For owner protection. Background work is nobody's.
    pub owner: Option<Fingerprint>,
    /// The engine can still send what the caller sent as its token.
    pub token_is_at_hand: bool,
    /// The call leaves its namespace or partition to its token, and Consul could not say which that is.
    pub is_scope_unknown: bool,
    /// When the shim started, if the caller had given up by then.
    pub gone_before: Option<Timestamp>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Agent {
    Upstream,
    Member(IpAddr),
}

/// A node, and the way to its agent.
#[derive(Clone, Debug)]
pub struct NodeRoute {
    pub home: NodeKey,
    /// `None` while this agent's name is unknown.
    pub node: Option<NodeName>,
    /// Empty if it is unknown.
    pub node_id: String,
    pub state: NodeState,
    /// `None` unless the node is live and its agent is to be asked.
    pub agent: Option<Agent>,
    /// The caller addressed this node's agent, as opposed to the shim choosing the node.
    pub is_own: bool,
}

impl NodeRoute {
    pub fn this_agent(node: Option<NodeName>, node_id: String) -> Self {
        Self {
            home: NodeKey::ThisAgent,
            node,
            node_id,
            state: NodeState::Live,
            agent: Some(Agent::Upstream),
            is_own: true,
        }
    }

    /// A node whose agent is not asked.
    pub fn in_catalog(home: NodeKey, node: NodeName, state: NodeState) -> Self {
        Self {
            home,
            node: Some(node),
            node_id: String::new(),
            state,
            agent: None,
            is_own: false,
        }
    }

    pub fn of_member(member: &Member, standing: &AgentStatus) -> Self {
        let (node, node_id) = (Some(member.name.clone()), member.node_id().to_owned());
        if node == standing.own_node {
            return Self::this_agent(node, node_id);
        }
        let state = if member.is_alive() {
            NodeState::Live
        } else {
            NodeState::Dead
        };
        let agent = member.is_alive().then_some(Agent::Member(member.addr));
        Self {
            home: NodeKey::Node(member.name.clone()),
            node,
            node_id,
            state,
            agent,
            is_own: true,
        }
    }

    pub fn into_dead(self) -> Self {
        Self {
            state: NodeState::Dead,
            agent: None,
            ..self
        }
    }
}

impl Intent {
    /// Whether a caller is waiting for it, or was.
    pub fn is_call(&self) -> bool {
        matches!(self.origin, Origin::AgentCall { .. } | Origin::CatalogCall)
    }

    pub fn is_forwarded(&self) -> bool {
        matches!(
            self.origin,
            Origin::AgentCall {
                is_forwarded: true,
                ..
            }
        )
    }
}
