//! What should go, and on whose authority. Triggers make intents, and the engine carries them out.

use std::net::IpAddr;
use std::sync::Arc;

use super::finding::Finding;
use super::policy::AgentStatus;
use crate::clock::Moment;
use crate::consul::{Member, NodeState, ServiceEntry};
use crate::model::{Id, Key, NodeKey, NodeName};
use crate::store::{Fingerprint, QueuedRemoval, Sender};

#[derive(Clone, Debug)]
pub struct Intent {
    pub key: Key,
    pub route: NodeRoute,
    pub origin: Origin,
    pub caller: Caller,
    /// For the logs. `None` if no caller asked.
    pub sender: Option<Arc<Sender>>,
    /// When it was first known that the instance should go.
    pub since: Moment,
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
    Queue {
        removal: QueuedRemoval,
        /// This process was running when the agent came back, so it has missed no register.
        saw_return: bool,
    },
    /// A suspect whose time is up.
    Suspect(ServiceEntry, Finding),
    /// An instance in the plan of `sweep` or `purge`.
    Command,
}

/// Who asked. The rules never see a token itself.
#[derive(Clone, Copy, Debug, Default)]
pub struct Caller {
    pub token: Option<Fingerprint>,
    /// The caller, as owner protection tells them apart. The shim's own choices have none.
    pub owner: Option<Fingerprint>,
    /// The call leaves its namespace or partition to its token, and Consul could not say which that is.
    pub is_scope_unknown: bool,
    /// When the shim started, if the caller had given up by then.
    pub gone_before: Option<Moment>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Agent {
    Upstream,
    Member(IpAddr),
}

/// A node, and the way to its agent.
#[derive(Clone, Debug)]
pub struct NodeRoute {
    pub key: NodeKey,
    /// `None` while this agent's name is unknown.
    pub name: Option<NodeName>,
    /// Empty if it is unknown.
    pub node_id: String,
    pub state: NodeState,
    /// `None` unless the node is live and its agent is to be asked.
    pub agent: Option<Agent>,
    /// The caller addressed this node's agent, as opposed to the shim choosing the node.
    pub is_own: bool,
}

impl NodeRoute {
    pub fn this_agent(name: Option<NodeName>, node_id: String) -> Self {
        Self {
            key: NodeKey::ThisAgent,
            name,
            node_id,
            state: NodeState::Live,
            agent: Some(Agent::Upstream),
            is_own: true,
        }
    }

    /// A node whose agent is not asked.
    pub fn in_catalog(key: NodeKey, name: NodeName, state: NodeState) -> Self {
        Self {
            key,
            name: Some(name),
            node_id: String::new(),
            state,
            agent: None,
            is_own: false,
        }
    }

    pub fn of_member(member: &Member, status: &AgentStatus) -> Self {
        let name = Some(member.name.clone());
        let node_id = member.node_id().to_owned();
        if name == status.own_node {
            return Self::this_agent(name, node_id);
        }
        let live = Self {
            key: NodeKey::Node(member.name.clone()),
            agent: Some(Agent::Member(member.addr)),
            ..Self::this_agent(name, node_id)
        };
        if member.is_alive() {
            live
        } else {
            live.into_dead()
        }
    }

    pub fn into_dead(self) -> Self {
        Self {
            state: NodeState::Dead,
            agent: None,
            ..self
        }
    }

    /// Whether a live agent, which is not asked, puts back what is removed from the catalog.
    pub fn restores_entries(&self) -> bool {
        self.state == NodeState::Live && self.agent.is_none()
    }
}

impl Intent {
    /// One that no caller has asked for.
    pub fn of_the_shim(key: Key, route: NodeRoute, origin: Origin, since: Moment) -> Self {
        Self {
            key,
            route,
            origin,
            caller: Caller::default(),
            sender: None,
            since,
        }
    }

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

    pub fn queued(&self) -> Option<&QueuedRemoval> {
        match &self.origin {
            Origin::Queue { removal, .. } => Some(removal),
            _ => None,
        }
    }

    /// The key of an instance or check on that node, in the intent's scope.
    pub fn key_on(&self, route: &NodeRoute, id: &Id) -> Key {
        Key::new(&self.key.scope, &route.key, self.key.kind, id)
    }
}
