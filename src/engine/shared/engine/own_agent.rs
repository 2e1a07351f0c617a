//! What the shim knows of its upstream, and files its records under.

use std::sync::Arc;
use std::time::Duration;

use super::Engine;
use crate::consul::{Error, Identity, Token};
use crate::model::Scope;
use crate::rules::life::absence::UNLOADED;
use crate::rules::records::rename;
use crate::rules::{AgentStatus, NodeRoute};
use crate::store::{Change, LastAgent, Store};

/// The upstream as it was last seen, for a shim that starts while its agent is away.
pub fn last_identity(store: &Store) -> Option<Identity> {
    let LastAgent {
        node,
        node_id,
        datacenter,
        partition,
        enterprise,
        acls,
        allows_writes_from,
    } = store.tables().last_agent.clone()?;
    Some(Identity {
        node,
        node_id,
        datacenter,
        partition,
        enterprise,
        acls,
        allows_writes_from,
        ..Identity::default()
    })
}

impl Engine {
    pub fn agent_status(&self) -> AgentStatus {
        let cluster = &self.cluster;
        let identity = self.cluster.identity();
        let upstream = self.agents.upstream();
        AgentStatus {
            own_node: cluster.own_node(),
            several_agents: cluster.several_agents().is_some(),
            acls_are_off: cluster.acls_are_off(),
            knows_version: identity.as_ref().is_some_and(|it| !it.version.is_empty()),
            accepts_unknown_ids: identity
                .is_some_and(|it| !it.acls && ((1, 0)..(1, 11)).contains(&it.release())),
            has_fallback_token: cluster.fallback_token().is_some(),
            is_token_unexamined: cluster.is_token_unexamined(),
            sees_all: cluster.sees_all(),
            lists_are_whole: upstream.is_watched_whole,
            agent_is_steady: upstream.is_steady,
            agent_is_unloaded: upstream.is_unloaded,
            services_on_agent: upstream.services,
        }
    }

    /// The same, for work in another namespace or partition.
    pub fn agent_status_in(&self, scope: &Scope) -> AgentStatus {
        let status = self.agent_status();
        let own_node = status.own_node.filter(|_| scope.partition.is_none());
        AgentStatus {
            own_node,
            sees_all: self.cluster.sees_all_in(scope),
            ..status
        }
    }

    /// A loopback address then means the same to the agent and to the shim.
    pub fn agent_is_on_this_host(&self) -> bool {
        self.prober.is_on_this_host(self.cluster.agent.address())
    }

    /// What keeps the background work from judging the own agent's instances, if anything.
    pub fn cannot_see_own_agent(&self) -> Option<String> {
        match self.cluster.several_agents() {
            Some(several) => Some(several.to_string()),
            None if !self.cluster.sees_all() => {
                Some("no fallback token is known to read everything".to_owned())
            }
            None => self
                .agents
                .upstream()
                .is_unloaded
                .then(|| UNLOADED.to_owned()),
        }
    }

    pub fn own_route(&self) -> NodeRoute {
        let node_id = self.cluster.identity().map(|it| it.node_id.clone());
        NodeRoute::this_agent(self.cluster.own_node(), node_id.unwrap_or_default())
    }

    /// Asks the upstream who it is, and files the shim's records accordingly.
    pub async fn identify(
        &self,
        caller: Option<&Token>,
        limit: Duration,
    ) -> Result<Arc<Identity>, Error> {
        let identity = self.cluster.identify(caller, limit).await?;
        if self.cluster.several_agents().is_none() {
            let Identity {
                node,
                node_id,
                datacenter,
                partition,
                enterprise,
                acls,
                ..
            } = Identity::clone(&identity);
            self.update(|tables| rename::simplify_scopes(tables, partition.as_deref()));
            let allows_writes_from = self.cluster.last_write_list();
            let agent = LastAgent {
                node,
                node_id,
                datacenter,
                partition,
                enterprise,
                acls,
                allows_writes_from,
            };
            self.update(|tables| rename::after_identity(tables, agent, self.now()));
        }
        Ok(identity)
    }

    /// Whether the records go by the node ID that the agent has given since it last started.
    pub fn knows_agents_node_id(&self) -> bool {
        let on_record = self.read(|tables| Some(tables.last_agent.as_ref()?.node_id.clone()));
        on_record.is_some() && on_record == self.cluster.agent.node_id_of_this_start()
    }

    /// The agent will not say who it is, so what it last said of its ACLs may be out of date.
    pub fn note_acls(&self, are_on: bool) {
        self.cluster.note_acls(are_on);
        let corrected = |agent: &LastAgent| {
            Change::LastAgent(LastAgent {
                acls: are_on,
                ..agent.clone()
            })
        };
        self.update(|tables| tables.last_agent.iter().map(corrected).collect());
    }
}
