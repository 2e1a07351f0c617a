//! Turns a rule's query into calls to Consul.

use std::sync::Arc;

use super::agents::{Listed, Source};
use super::state::Engine;
use crate::consul::{Client, Error, Listing, Member, Token};
use crate::model::{NodeKey, NodeName, Scope};
use crate::rules::absence::Lists;
use crate::rules::{Agent, Fact, Query, Value};

/// With whose eyes one repair looks.
#[derive(Clone)]
pub(super) struct Reader {
    pub engine: Arc<Engine>,
    pub callers_token: Option<Token>,
    pub scope: Scope,
    pub is_unhurried: bool,
}

impl Reader {
    /// `home` is the node of the agent that the query is for.
    pub async fn read(&self, query: &Query, home: &NodeKey) -> Fact {
        let outcome = self.ask(query, home).await;
        if let (Err(error), Some(agent)) = (&outcome, query.agent()) {
            self.engine.note_failure(agent, error);
        }
        outcome.unwrap_or_else(Fact::Failed)
    }

    pub fn client(&self, agent: Agent) -> Client {
        let mut tokens = [
            self.engine.cluster.fallback_token(),
            self.callers_token.clone(),
        ];
        // A fallback token with no rules for this namespace would be given empty lists, and no refusal.
        if self.engine.cluster.sees_all() && !self.engine.cluster.sees_all_in(&self.scope) {
            tokens.reverse();
        }
        let tokens = tokens.into_iter().flatten();
        self.engine
            .client(agent)
            .with_any_token(tokens)
            .in_scope(&self.scope)
            .unhurried_if(self.is_unhurried)
    }

    async fn ask(&self, query: &Query, home: &NodeKey) -> Result<Fact, Error> {
        let (engine, client) = (
            &self.engine,
            self.client(query.agent().unwrap_or(Agent::Upstream)),
        );
        let value = match query {
            Query::Service(_, id) => Value::Service(client.agent_service(id).await?),
            Query::ServiceWithChecks(_, id) => {
                Value::ServiceWithChecks(client.agent_service_with_checks(id).await?)
            }
            Query::ServicesCalled(_, text) => {
                return Ok(self.list(client.agent_services_called(text).await?, Value::Services));
            }
            Query::Proxies(_, id) => {
                return Ok(self.list(client.agent_proxies(id).await?, Value::Services));
            }
            Query::Check(_, id) => {
                Value::Instances(client.agent_check(id).await?.into_iter().collect())
            }
            Query::ServiceChecks(_, id) => Value::Checks(client.service_checks(id).await?),
            Query::Identity(agent) => {
                let identity = client.identity_of_this_start().await?;
                if *agent == Agent::Upstream
                    && engine
                        .cluster
                        .own_node()
                        .is_some_and(|it| it != identity.node)
                {
                    engine.upstream_interrupted.notify_one();
                }
                Value::Identity(identity)
            }
            Query::Sighting(agent, id) => Value::Sighting(
                engine
                    .agents
                    .sighting(engine.source(*agent, home, &self.scope), id)
                    .await?,
            ),
            Query::Entries(node, id) => {
                return Ok(self.list(client.catalog_node(node, Some(id)).await?, Value::Nodes));
            }
            Query::IsClear(node, instance) => {
                let lacks = tokio::try_join!(biased; client.lacks_row(node, instance), client.lacks_proxies(node, &instance.name))?;
                Value::Yes(lacks == (true, true))
            }
            Query::CheckEntry(node, id) => {
                Value::Checks(client.catalog_checks(node, Some(id.as_str())).await?)
            }
            Query::EntryChecks(node, id) => {
                Value::Checks(client.catalog_service_checks(node, id).await?)
            }
            Query::IsOnAnotherAgent(id) => {
                Value::Yes(engine.cluster.is_on_another_agent(&client, id).await?)
            }
            Query::Member(node) => Value::Member(self.member(&client, node).await?),
            Query::WasNowhere(id) => Value::Yes(
                engine
                    .catalog_ids
                    .lately_lacked(&client, id, engine.waiting_repairs())
                    .await,
            ),
            Query::Search(id) => {
                let found = client.nodes_with(id).await?;
                found
                    .items
                    .iter()
                    .take(1)
                    .for_each(|_| engine.catalog_ids.note_found());
                return Ok(self.list(found, Value::Nodes));
            }
            Query::Probe(endpoint) => Value::Probe(engine.prober.probe(endpoint).await),
            Query::TokenIsDead => Value::Yes(
                client
                    .with_token(self.callers_token.clone())
                    .token_is_dead()
                    .await?,
            ),
        };
        Ok(Fact::Whole(value))
    }

    /// An old list will do to say that a member is alive, since that removes nothing by itself.
    async fn member(&self, client: &Client, node: &NodeName) -> Result<Option<Member>, Error> {
        let cluster = &self.engine.cluster;
        let recent = if cluster.sees_all() {
            cluster.members().await.ok()
        } else {
            None
        };
        match recent
            .as_ref()
            .and_then(|all| all.named(node))
            .filter(|it| it.is_alive())
        {
            Some(alive) => Ok(Some(alive.clone())),
            None => Ok(client.members().await?.named(node).cloned()),
        }
    }

    /// Consul never tells a caller without a token that ACLs have hidden something.
    fn list<T>(&self, listing: Listing<T>, value: fn(Vec<T>) -> Value) -> Fact {
        let may_be_hidden =
            self.callers_token.is_none() && !self.engine.cluster.sees_all_in(&self.scope);
        if listing.partial || may_be_hidden {
            Fact::Filtered(value(listing.items))
        } else {
            Fact::Whole(value(listing.items))
        }
    }
}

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

    pub(super) fn note_failure(&self, agent: Agent, error: &Error) {
        if error.is_unreachable() {
            self.note_away(agent);
        }
    }

    /// Lists are only comparable if they are all read with one token.
    fn source<'a>(&'a self, agent: Agent, home: &'a NodeKey, scope: &'a Scope) -> Source<'a> {
        let client = self
            .client(agent)
            .with_any_token(self.cluster.fallback_token())
            .in_scope(scope);
        Source {
            agent,
            home,
            scope,
            client,
            locks: &self.locks,
        }
    }
}
