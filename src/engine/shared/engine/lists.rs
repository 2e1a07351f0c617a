//! Lists agents' services, which shows their reloads and restarts too.

use super::Engine;
use crate::consul::Error;
use crate::engine::shared::agents::{AsOf, ListSource, Listed};
use crate::model::{Id, Key, NodeKey, Scope};
use crate::rules::Agent;
use crate::rules::life::absence::{Lists, Sighting};
use crate::safeguard::Safeguard;

impl Engine {
    /// Lists one namespace of the upstream's services, for the watcher.
    pub async fn list_upstream(&self, scope: &Scope) -> Result<Listed, Error> {
        let listed = self
            .agents
            .list(self.source(Agent::Upstream, &NodeKey::ThisAgent, scope))
            .await;
        let listed = listed.inspect_err(|error| self.note_failure(Agent::Upstream, error))?;
        if *scope == Scope::default() {
            self.agents
                .set_watched_whole(!listed.is_filtered && self.cluster.sees_all());
        }
        Ok(listed)
    }

    pub(in crate::engine) async fn sighting(
        &self,
        agent: Agent,
        node: &NodeKey,
        scope: &Scope,
        id: &Id,
    ) -> Result<Sighting, Error> {
        self.agents
            .sighting(self.source(agent, node, scope), id)
            .await
    }

    pub(in crate::engine) async fn is_loaded(&self, agent: Agent, key: &Key) -> bool {
        let source = self.source(agent, &key.node, &key.scope);
        self.agents.is_loaded(&source, AsOf::Lately).await
    }

    pub(in crate::engine) async fn is_loaded_now(&self, agent: Agent, key: &Key) -> bool {
        let source = self.source(agent, &key.node, &key.scope);
        self.agents.is_loaded(&source, AsOf::Now).await
    }

    pub fn with_upstreams_lists<T>(&self, scope: &Scope, read: impl FnOnce(&Lists) -> T) -> T {
        self.agents.with_lists(Agent::Upstream, scope, read)
    }

    /// Whatever this agent says next may come from a new process.
    pub fn note_away(&self, agent: Agent) {
        self.agents.interrupt(agent);
        self.client(agent).forget_identity();
        if agent == Agent::Upstream {
            self.upstream_interrupted.notify_one();
        }
    }

    pub(in crate::engine) fn note_failure(&self, agent: Agent, error: &Error) {
        if error.is_unreachable() {
            self.note_away(agent);
        }
    }

    /// Lists are only comparable if they are all read with one token.
    fn source<'a>(
        &'a self,
        agent: Agent,
        node_key: &'a NodeKey,
        scope: &'a Scope,
    ) -> ListSource<'a> {
        let client = self.reader(None, agent, scope);
        ListSource {
            agent,
            node_key,
            scope,
            client,
            may_read_agent: self.cluster.sees_all() && Safeguard::AskIfLoaded.is_on(),
            locks: &self.locks,
        }
    }
}
