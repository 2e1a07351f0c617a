//! One reading of the datacenter, with the operator's token.

use std::collections::HashSet;
use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use crate::consul::{self, Access, Client, Members, Node, NodeState, Resource};
use crate::engine::Engine;
use crate::model::Id;

const TOKEN_ADVICE: &str = "; check CONSUL_HTTP_TOKEN or CONSUL_HTTP_TOKEN_FILE";

pub struct Survey {
    /// Its fallback token is the operator's.
    pub engine: Arc<Engine>,
    pub nodes: Vec<Node>,
    pub members: Members,
    /// ACLs may have hidden something.
    pub partial: bool,
}

impl Survey {
    pub async fn take(engine: Arc<Engine>, limit: Duration) -> Result<Self, Box<dyn Error>> {
        let cluster = &engine.cluster;
        match cluster.identify(None, limit).await {
            Err(error) if !error.is_denial() => return Err(error.into()),
            _ => {}
        }
        let consul = cluster.agent.with_token(cluster.fallback_token());
        if !cluster.acls_are_off() {
            cluster.set_fallback_grants(Some(consul.grants("").await.map_err(explain)?));
        }
        let listing = consul.all_nodes().await.map_err(explain)?;
        if listing.items.is_empty() && !cluster.sees_all() {
            return Err(format!("ACLs hide every node from this token{TOKEN_ADVICE}").into());
        }
        let (members, partial) = (consul.members().await?, listing.partial || !cluster.sees_all());
        Ok(Self { engine, nodes: listing.items, members, partial })
    }

    fn consul(&self) -> Client {
        self.engine.cluster.agent.with_token(self.engine.cluster.fallback_token())
    }

    /// The upstream's own node, if the token may read its name and it is one agent.
    pub fn own_node(&self) -> Option<&Node> {
        let own = self.engine.cluster.own_node()?;
        self.nodes.iter().find(|node| node.name == own)
    }

    /// How many members look dead, and of how many. One that left said so itself, and is no sign of a partition.
    pub fn dead_members(&self) -> (usize, usize) {
        let dead_in_catalog: HashSet<_> =
            self.nodes.iter().filter(|it| self.members.state_of(it) == NodeState::Dead).map(|it| &it.name).collect();
        let members = || self.members.iter().filter(|it| !it.has_left());
        (members().filter(|it| !it.is_alive() || dead_in_catalog.contains(&it.name)).count(), members().count())
    }

    /// The IDs in the upstream's own catalog entries for which it answers 404.
    pub async fn missing_from_agent(&self, own: &Node) -> Result<HashSet<Id>, consul::Error> {
        let consul = self.consul();
        let listed: HashSet<Id> = consul.agent_services().await?.items.iter().map(|it| it.id.folded()).collect();
        let mut missing = HashSet::new();
        for id in own.services.iter().map(|row| &row.instance.id).filter(|id| !listed.contains(&id.folded())) {
            match consul.agent_service(id).await {
                Ok(None) => drop(missing.insert(id.clone())),
                Err(error) if error.is_transient() => return Err(error),
                _ => {}
            }
        }
        Ok(missing)
    }

    /// Those of these service names that the token may not read.
    pub async fn hidden_among<'a>(&self, names: HashSet<&'a str>) -> Result<HashSet<&'a str>, consul::Error> {
        // A `deny` rule can hide a name from a token that reads all others, and before 1.11 silently.
        if self.engine.cluster.acls_are_off() {
            return Ok(HashSet::new());
        }
        let questions: Vec<_> = names.into_iter().map(|name| (Resource::Service, name, Access::Read)).collect();
        let answers = self.consul().authorize(&questions).await?.into_iter().chain(std::iter::repeat(false));
        Ok(questions.iter().zip(answers).filter_map(|((_, name, _), allowed)| (!allowed).then_some(*name)).collect())
    }
}

fn explain(error: consul::Error) -> String {
    let advice = if error.is_denial() { TOKEN_ADVICE } else { "" };
    format!("{error}{advice}")
}
