//! Transactions: check-and-set removals, which leave alone whatever changed
//! since it was read, and the only read of one entry that Consul has.

use http::{Method, StatusCode};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::consul::client::{Call, parse};
use crate::consul::{Client, Error, Node};
use crate::model::{Instance, NodeName};

/// The limit before 1.14.
pub const MAX_TXN_OPERATIONS: usize = 64;

pub enum Removal<'a> {
    /// An entry, with the index that it was read at.
    Service(&'a NodeName, &'a Instance, u64),
    /// The node must come from [`Client::catalog_node`], which gives its index.
    Node(&'a Node),
}

#[derive(Debug, Deserialize)]
pub struct Conflict {
    #[serde(rename = "OpIndex")]
    pub position: usize,
    #[serde(rename = "What")]
    pub reason: String,
}

#[derive(Deserialize)]
struct Rollback {
    #[serde(rename = "Errors")]
    conflicts: Vec<Conflict>,
}

impl Conflict {
    /// The entry has changed or gone, as opposed to being refused.
    pub fn is_stale(&self) -> bool {
        self.reason.ends_with("index is stale") || self.reason.starts_with("Unknown service")
    }
}

impl Removal<'_> {
    fn operation(&self, client: &Client) -> Value {
        match self {
            Self::Service(node, instance, modify_index) => {
                let service = json!({ "ID": instance.id, "Service": instance.name, "ModifyIndex": modify_index });
                json!({ "Service": { "Verb": "delete-cas", "Node": node, "Service": client.scoped(service) } })
            }
            Self::Node(node) => {
                let mut node = json!({ "Node": node.name, "ModifyIndex": node.modify_index });
                if let Some(partition) = client.stated_scope().partition {
                    node["Partition"] = partition.as_ref().into();
                }
                json!({ "Node": { "Verb": "delete-cas", "Node": node } })
            }
        }
    }
}

impl Client {
    /// Whether the leader says that the node has no entry with this instance's ID. False proves nothing.
    pub async fn lacks_entry(&self, node: &NodeName, instance: &Instance) -> Result<bool, Error> {
        let service = self.scoped(json!({ "ID": instance.id, "Service": instance.name }));
        let get = json!([{ "Service": { "Verb": "get", "Node": node, "Service": service } }]);
        let call = Call::new(Method::PUT, "/v1/txn").json(&get).consistent();
        let reply = self.call(call).await?;
        if reply.0.status() != StatusCode::CONFLICT {
            return Ok(false);
        }
        let Rollback { conflicts } = parse(reply.0.into_body()).await?;
        Ok(matches!(&conflicts[..], [only] if only.reason.ends_with("doesn't exist")))
    }

    pub async fn remove_if_unchanged(&self, removal: Removal<'_>) -> Result<(), Error> {
        match self.remove_unchanged(&[removal]).await?.pop() {
            None => Ok(()),
            Some(conflict) if conflict.is_stale() => Err(Error::Changed),
            Some(conflict) => Err(Error::Unusable(conflict.reason)),
        }
    }

    /// Removes all of them, or none and says which stood in the way.
    pub async fn remove_unchanged(&self, removals: &[Removal<'_>]) -> Result<Vec<Conflict>, Error> {
        let operations = removals.iter().map(|it| it.operation(self)).collect();
        let reply = self
            .call(Call::new(Method::PUT, "/v1/txn").json(&operations))
            .await?;
        match reply.0.status() {
            StatusCode::OK => Ok(Vec::new()),
            StatusCode::CONFLICT => {
                let Rollback { conflicts } = parse(reply.0.body().clone()).await?;
                let names_one = conflicts.iter().any(|it| it.position < removals.len());
                if names_one {
                    Ok(conflicts)
                } else {
                    Err(reply.into())
                }
            }
            _ => Err(reply.into()),
        }
    }
}
