//! The cluster's member list.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use serde::Deserialize;

use crate::consul::client::Call;
use crate::consul::wire::or_default;
use crate::consul::{Client, Error, Node, NodeState, escape};
use crate::model::{NodeName, SERF_HEALTH};

const ALIVE: u8 = 1;
const LEFT: u8 = 3;
const FAILED: u8 = 4;
/// Syncers give many agentless nodes one address, and each costs a call.
const MAX_NODES_AT_HOST: usize = 16;

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Member {
    pub name: NodeName,
    pub addr: IpAddr,
    status: u8,
    #[serde(default, deserialize_with = "or_default")]
    pub(in crate::consul) tags: Tags,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub(in crate::consul) struct Tags {
    id: String,
    #[serde(rename = "dc")]
    pub datacenter: String,
    #[serde(rename = "ap")]
    pub partition: String,
    /// The version, a colon, and the commit.
    pub build: String,
}

impl Member {
    pub fn is_alive(&self) -> bool {
        self.status == ALIVE
    }

    pub fn has_left(&self) -> bool {
        self.status == LEFT
    }

    pub fn node_id(&self) -> &str {
        &self.tags.id
    }
}

#[derive(Debug, Default)]
pub struct Members {
    by_name: BTreeMap<NodeName, Member>,
    by_address: BTreeMap<IpAddr, Vec<NodeName>>,
}

impl FromIterator<Member> for Members {
    fn from_iter<I: IntoIterator<Item = Member>>(members: I) -> Self {
        let by_name: BTreeMap<NodeName, Member> = members
            .into_iter()
            .map(|it| (it.name.clone(), it))
            .collect();
        let mut by_address = BTreeMap::<_, Vec<_>>::new();
        by_name.values().for_each(|it| {
            by_address
                .entry(it.addr.to_canonical())
                .or_default()
                .push(it.name.clone())
        });
        Self {
            by_name,
            by_address,
        }
    }
}

impl Members {
    pub fn iter(&self) -> impl Iterator<Item = &Member> {
        self.by_name.values()
    }

    pub fn named(&self, name: &NodeName) -> Option<&Member> {
        self.by_name.get(name)
    }

    pub fn state_of(&self, node: &Node) -> NodeState {
        NodeState::of(&node.checks, self.named(&node.name).map(Member::is_alive))
    }

    /// The members that a host name or address can mean. Several nodes can
    /// have had one address; if any is alive, only the alive ones count.
    pub fn at(&self, host: &str) -> Vec<&Member> {
        let mut found: Vec<&Member> = match host.parse::<IpAddr>() {
            Ok(ip) => self
                .by_address
                .get(&ip.to_canonical())
                .into_iter()
                .flatten()
                .filter_map(|it| self.named(it))
                .collect(),
            Err(_) => self.named(&host.into()).into_iter().collect(),
        };
        if found.iter().any(|it| it.is_alive()) {
            found.retain(|it| it.is_alive());
        }
        found
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct CatalogNode {
    node: NodeName,
    #[serde(rename = "ID", default)]
    id: String,
    address: String,
}

impl Client {
    /// Needs `node:read`, and is silently empty without it.
    pub async fn members(&self) -> Result<Members, Error> {
        let (members, _) = self
            .read::<Option<Vec<Member>>>(Call::get("/v1/agent/members"))
            .await?;
        Ok(members.into_iter().flatten().collect())
    }

    /// Those that the catalog has, which keeps a member that has failed and drops one that has left.
    pub async fn node_names(&self) -> Result<BTreeSet<NodeName>, Error> {
        let nodes = self
            .list::<CatalogNode>(Call::get("/v1/catalog/nodes").consistent())
            .await?;
        Ok(nodes.items.into_iter().map(|it| it.node).collect())
    }

    /// The dead nodes with this name or address, going by the catalog. None is alive, so none is ever dialled.
    pub async fn failed_members_at(&self, host: &str) -> Result<Vec<Member>, Error> {
        let host = escape::literal(host);
        let call = Call::get("/v1/catalog/nodes")
            .with("filter", Some(&format!("Address=={host} or Node=={host}")));
        let mut failed = Vec::new();
        for CatalogNode { node, id, address } in self
            .list(call)
            .await?
            .items
            .into_iter()
            .take(MAX_NODES_AT_HOST)
        {
            let serf = self.catalog_checks(&node, Some(SERF_HEALTH)).await?;
            if let (NodeState::Dead, Ok(addr)) = (NodeState::of(&serf, None), address.parse()) {
                failed.push(Member {
                    name: node,
                    addr,
                    status: FAILED,
                    tags: Tags {
                        id,
                        ..Tags::default()
                    },
                });
            }
        }
        Ok(failed)
    }
}
