//! One reading of the datacenter, with the operator's token.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};
use serde_json::value::{RawValue, to_raw_value};

use crate::cluster::{Cluster, Endpoints};
use crate::consul::{self, Access, Client, Members, Node, NodeState, Resource, StatedScope};
use crate::engine::Engine;
use crate::engine::batch::Item;
use crate::model::{NodeName, Scope};
use crate::rules::life::endpoints::Machine;
use crate::rules::reaping::stale::{self, Selector};

const NODES_READ_AT_ONCE: usize = 8;
const TOKEN_ADVICE: &str = "; check CONSUL_HTTP_TOKEN or CONSUL_HTTP_TOKEN_FILE";

pub struct Survey {
    /// Its fallback token is the operator's.
    pub engine: Arc<Engine>,
    pub scope: Scope,
    pub nodes: Vec<Node>,
    pub members: Members,
    /// ACLs may have hidden something.
    pub partial: bool,
    /// The agents that could not be asked, each with the cause.
    pub unreachable: BTreeMap<NodeName, String>,
}

impl Survey {
    pub async fn take(
        engine: Arc<Engine>,
        stated: &Scope,
        limit: Duration,
    ) -> Result<Self, Box<dyn Error>> {
        let cluster = &engine.cluster;
        match cluster.identify(None, limit).await {
            Err(error) if !error.is_withheld() => return Err(error.into()),
            _ => {}
        }
        let scope = scope_of(cluster, stated).await?;
        let consul = cluster.as_the_shim().in_scope(&scope);
        let read = async {
            if !cluster.acls_are_off() {
                cluster.set_fallback_grants(Some(consul.grants("").await?));
            }
            consul.all_nodes().await
        };
        let listing = match read.await {
            Err(error) if error.is_denial() => {
                consul.confirm_denial().await?;
                return Err(format!("{error}{TOKEN_ADVICE}").into());
            }
            listing => listing?,
        };
        if listing.items.is_empty() && !cluster.sees_all() {
            return Err(format!("ACLs hide every node from this token{TOKEN_ADVICE}").into());
        }
        let members = consul.members().await?;
        let partial = listing.partial || !cluster.sees_all();
        Ok(Self {
            engine,
            scope,
            nodes: listing.items,
            members,
            partial,
            unreachable: BTreeMap::new(),
        })
    }

    pub(super) async fn read_again(&mut self) -> Result<(), consul::Error> {
        let listing = self.consul().all_nodes().await?;
        self.members = self.consul().members().await?;
        self.nodes = listing.items;
        self.partial |= listing.partial;
        Ok(())
    }

    pub(super) fn consul(&self) -> Client {
        self.engine.cluster.as_the_shim().in_scope(&self.scope)
    }

    /// The upstream's own node, if the token may read its name and it is one agent.
    pub fn own_node(&self) -> Option<&Node> {
        let own = self.engine.agent_status_in(&self.scope).own_node?;
        self.nodes.iter().find(|node| node.name == own)
    }

    pub fn unknown_nodes<'a>(&self, selector: &'a Selector) -> impl Iterator<Item = &'a String> {
        selector
            .nodes
            .iter()
            .filter(|name| self.nodes.iter().all(|it| it.name != name.as_str().into()))
    }

    pub(super) fn machine_of<'n>(&self, node: &'n Node) -> Machine<'n> {
        let status = self.engine.agent_status_in(&self.scope);
        let is_own = status.own_node.as_ref() == Some(&node.name);
        // A syncer may give its node a loopback address, which says nothing of where its instances run.
        let has_agent = self.members.named(&node.name).is_some();
        Machine::of(
            &node.address,
            is_own,
            has_agent && self.engine.agent_is_on_this_host(),
        )
    }

    /// Why the dead members are more likely cut off, if they are.
    pub fn partition(&self) -> Option<String> {
        let dead: HashSet<_> = self
            .nodes
            .iter()
            .filter(|it| self.members.state_of(it) == NodeState::Dead)
            .map(|it| &it.name)
            .collect();
        stale::partition(&self.members, dead)
    }

    /// The whole definition of each of these instances, or `null` for one that has gone. They are sorted by node.
    /// Each is kept as text, since its tree would take ten times the memory.
    pub async fn definitions(
        &self,
        items: &[Item<'_>],
    ) -> Result<Vec<Box<RawValue>>, Box<dyn Error>> {
        let read = async |items: &[Item<'_>]| {
            let on_node = self.consul().definitions(&items[0].node.name, None).await?;
            let as_text =
                |item: &Item<'_>| to_raw_value(&on_node.get(item.entry.instance.id.as_str()));
            Ok(items.iter().map(as_text).collect::<Result<Vec<_>, _>>()?)
        };
        let by_node = stream::iter(items.chunk_by(|a, b| a.node.name == b.node.name));
        by_node
            .map(read)
            .buffered(NODES_READ_AT_ONCE)
            .try_concat()
            .await
    }

    /// Whether the node has instances beyond those in this survey. Removing it would take them along.
    pub async fn has_more_than(&self, node: &Node) -> Result<bool, consul::Error> {
        if self
            .engine
            .cluster
            .identity()
            .is_some_and(|it| !it.enterprise)
        {
            return Ok(false);
        }
        let all = self.consul().node_in_every_namespace(&node.name).await?;
        Ok(all.partial
            || all
                .items
                .iter()
                .any(|it| it.services.len() > node.services.len()))
    }

    /// Those of these service names that the token may not read.
    pub async fn hidden_among<'a>(
        &self,
        names: BTreeSet<&'a str>,
    ) -> Result<HashSet<&'a str>, consul::Error> {
        // A `deny` rule can hide a name from a token that reads all others, and before 1.11 silently.
        if self.engine.cluster.acls_are_off() {
            return Ok(HashSet::new());
        }
        let questions: Vec<_> = names
            .into_iter()
            .map(|name| (Resource::Service, name, Access::Read))
            .collect();
        let answers = self
            .consul()
            .authorize(&questions)
            .await?
            .into_iter()
            .chain(std::iter::repeat(false));
        Ok(questions
            .iter()
            .zip(answers)
            .filter_map(|((_, name, _), allowed)| (!allowed).then_some(*name))
            .collect())
    }
}

async fn scope_of(cluster: &Cluster, stated: &Scope) -> Result<Scope, String> {
    if stated.namespace.as_deref() == Some("*") {
        return Err(
            "--namespace takes one name, since the same ID can be in several namespaces".to_owned(),
        );
    }
    let stated = StatedScope::default().under(stated);
    let token = cluster.fallback_token();
    match cluster.scope_of(stated, token.as_ref(), Endpoints::Catalog).await {
        Ok(scope) if scope != Scope::default() && cluster.identity().is_some_and(|it| !it.enterprise) => {
            Err("--namespace and --partition (CONSUL_NAMESPACE, CONSUL_PARTITION) need Consul Enterprise".to_owned())
        }
        Ok(scope) => Ok(scope),
        Err(_) => Err(format!("Consul does not say which namespace the token is in{TOKEN_ADVICE}")),
    }
}
