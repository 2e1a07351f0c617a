//! Everything that a rule may look at, and the questions that many rules ask.

use std::time::Duration;

use jiff::Timestamp;

use super::facts::{Fact, Facts, FromValue, Query, Sighting};
use super::intent::{Agent, Intent, NodeRoute, Origin};
use super::policy::{AgentStatus, Policy};
use super::step::{Flow, Step, failed};
use crate::consul::{Check, Error, Member, Node, NodeState, ServiceEntry};
use crate::model::{Id, Instance, Key, Kind, NodeKey, NodeName, age};
use crate::store::Tables;

pub struct Situation<'a> {
    pub policy: &'a Policy,
    pub standing: &'a AgentStatus,
    pub intent: &'a Intent,
    pub facts: &'a Facts,
    pub tables: &'a Tables,
    pub locks: &'a dyn Locks,
    pub now: Timestamp,
}

/// How this repair stands to the other calls through the shim.
pub trait Locks {
    fn holds(&self, key: &Key) -> bool;
    /// Whether it has been registered since the repair began.
    fn saw_register(&self, key: &Key) -> bool;
    /// Whether a proxy for it has been.
    fn saw_new_proxy(&self, key: &Key) -> bool;
}

pub struct Known<'a, T> {
    pub value: &'a T,
    pub is_filtered: bool,
}

/// The catalog entries of one service and its proxies.
pub struct Entries {
    pub instances: Vec<Instance>,
    /// Consul said that ACLs hid some.
    pub is_filtered: bool,
    /// The node is missing, and may only be hidden.
    pub is_hidden: bool,
}

impl<'a> Situation<'a> {
    /// A fact, or why it could not be read.
    pub fn try_read<T: FromValue>(&self, query: Query) -> Flow<Result<Known<'a, T>, &'a Error>> {
        let (value, is_filtered) = match self.facts.read.get(&query) {
            None => return Err(Step::Read(query, Vec::new())),
            Some(Fact::Failed(error)) => return Ok(Err(error)),
            Some(Fact::Whole(value)) => (value, false),
            Some(Fact::Filtered(value)) => (value, true),
        };
        let mismatch = || failed(&Error::Unusable(format!("it does not answer {query:?}")));
        Ok(Ok(Known {
            value: T::from_value(value).ok_or_else(mismatch)?,
            is_filtered,
        }))
    }

    pub fn read_list<T: FromValue>(&self, query: Query) -> Flow<Known<'a, T>> {
        self.try_read(query)?.map_err(failed)
    }

    pub fn read<T: FromValue>(&self, query: Query) -> Flow<&'a T> {
        Ok(self.read_list(query)?.value)
    }

    /// Reads the first, and starts the others beside it.
    pub fn read_together(&self, first: Query, others: impl IntoIterator<Item = Query>) -> Flow {
        if self.facts.read.contains_key(&first) {
            Ok(())
        } else {
            Err(Step::Read(first, others.into_iter().collect()))
        }
    }

    pub fn lock(&self, keys: Vec<Key>) -> Flow {
        if keys.iter().all(|key| self.locks.holds(key)) {
            Ok(())
        } else {
            Err(Step::Lock(keys))
        }
    }

    /// If so, the ID is a new instance's, which is none of this repair's business.
    pub fn is_registered_again(&self, key: &Key) -> bool {
        self.locks.saw_register(key)
    }

    /// Whether a link is needed after all: what it follows is back, or it has gained another proxy.
    pub fn is_linked_again(&self, key: &Key, follows: Option<&Id>) -> bool {
        follows.is_some_and(|leader| {
            self.is_registered_again(&key.neighbour(leader)) || self.locks.saw_new_proxy(key)
        })
    }

    pub fn age(&self, then: Timestamp) -> Duration {
        age(then, self.now)
    }

    pub fn on_agent(&self, agent: Agent, kind: Kind, id: &Id) -> Flow<Option<&'a Instance>> {
        Ok(match kind {
            Kind::Service => self
                .read::<Option<ServiceEntry>>(Query::Service(agent, id.clone()))?
                .as_ref()
                .map(|it| &it.instance),
            Kind::Check => self
                .read::<Vec<Instance>>(Query::Check(agent, id.clone()))?
                .first(),
        })
    }

    pub fn sighting(&self, agent: Agent, id: &Id) -> Flow<Sighting> {
        self.read(Query::Sighting(agent, id.clone())).copied()
    }

    pub fn entries(&self, node: &NodeName, family: &Id) -> Flow<Entries> {
        let Known {
            value: nodes,
            is_filtered,
        } = self.read_list::<Vec<Node>>(Query::Entries(node.clone(), family.clone()))?;
        let instances = nodes.iter().flat_map(Node::instances).collect();
        Ok(Entries {
            instances,
            is_filtered,
            is_hidden: nodes.is_empty() && !self.standing.sees_all,
        })
    }

    /// The catalog's entry for an ID of which nothing else is known.
    pub fn entry(&self, node: &NodeName, kind: Kind, id: &Id) -> Flow<Option<Instance>> {
        Ok(match kind {
            Kind::Service => self
                .entries(node, id)?
                .instances
                .into_iter()
                .find(|it| it.id == *id),
            Kind::Check => self
                .read::<Vec<Check>>(Query::CheckEntry(node.clone(), id.clone()))?
                .first()
                .and_then(Check::as_instance),
        })
    }

    /// Another node, with the way to its agent if that is alive.
    pub fn site_of(&self, node: &NodeName) -> Flow<NodeRoute> {
        let (serf, entries) = (
            Query::CheckEntry(node.clone(), Id::serf_health()),
            Query::Entries(node.clone(), self.intent.key.id.clone()),
        );
        self.read_together(serf.clone(), [entries.clone()])?;
        let (serf, listed) = (
            self.read::<Vec<Check>>(serf)?,
            self.read::<Vec<Node>>(entries)?.first(),
        );
        // The member list is large, and the catalog nearly always says enough.
        let needs_member = match NodeState::of(serf, None) {
            // An agent that has left has no node, and one that has just joined has no `serfHealth`.
            NodeState::Agentless => listed.is_none_or(Node::has_had_an_agent),
            NodeState::Live if matches!(self.intent.origin, Origin::CatalogCall) => {
                self.policy.route_catalog
            }
            NodeState::Live => self.policy.route_to_owner || self.policy.route_copies,
            NodeState::Dead => false,
        };
        // The member list is this datacenter's and partition's only.
        let member = match needs_member && self.intent.key.scope.is_local() {
            true => self
                .read::<Option<Member>>(Query::Member(node.clone()))?
                .as_ref(),
            false => None,
        };
        let state = NodeState::of(serf, member.map(Member::is_alive));
        let site = match member {
            Some(member) => NodeRoute::of_member(member, self.standing),
            None => NodeRoute {
                node_id: listed.map(|it| it.id.clone()).unwrap_or_default(),
                ..NodeRoute::in_catalog(NodeKey::Node(node.clone()), node.clone(), state)
            },
        };
        Ok(NodeRoute {
            state,
            agent: site.agent.filter(|_| state == NodeState::Live),
            is_own: false,
            ..site
        })
    }
}
