//! Reads and removals in the catalog. Every read goes to the leader.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt, stream};
use http::Method;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::json;

use super::agent::family_filter;
use crate::consul::client::Call;
use crate::consul::wire::or_default;
use crate::consul::{Check, Client, Error, Listing, Node, Reply, ServiceEntry, Verdict, escape};
use crate::model::{Id, Kind, NodeName, Scope};

/// Before 1.14 the documented search lists every name, each of which costs a call.
const MAX_NAMES_SEARCHED: usize = 16;
const CONCURRENT_READS: usize = 8;

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct NodeServices {
    node: Option<Node>,
    #[serde(default, deserialize_with = "or_default")]
    services: Vec<ServiceEntry>,
}

#[derive(Deserialize)]
struct IdsOnNode {
    #[serde(rename = "Services", default, deserialize_with = "or_default")]
    services: Vec<OnlyId>,
}

#[derive(Deserialize)]
struct OnlyId {
    #[serde(rename = "ID")]
    id: String,
}

impl Client {
    /// A node with all its entries, or one family's. The list is empty for a node
    /// that is absent or hidden.
    pub async fn catalog_node(
        &self,
        name: &NodeName,
        family: Option<&Id>,
    ) -> Result<Listing<Node>, Error> {
        let Some(id) = family else {
            return self.node_entries(name, None).await;
        };
        let node = name.clone();
        let read = move |client: Self, ids: Vec<Id>| {
            let node = node.clone();
            async move { client.node_entries(&node, Some(family_filter(&ids))).await }
        };
        let shared = self
            .shared(&self.agent.entries, name.as_str(), id, read)
            .await?;
        Ok(Listing {
            items: shared.items.iter().map(|it| it.with_family(id)).collect(),
            partial: shared.partial,
        })
    }

    /// `None` if the entry or its node is absent or hidden.
    pub async fn catalog_entry(
        &self,
        node: &NodeName,
        id: &Id,
    ) -> Result<Option<ServiceEntry>, Error> {
        let nodes = self.catalog_node(node, Some(id)).await?.items;
        Ok(nodes.first().and_then(|node| node.entry(id)).cloned())
    }

    /// `None` for one that is absent or hidden.
    pub async fn node_with_checks(&self, name: &NodeName) -> Result<Option<Node>, Error> {
        let names = Listing {
            items: vec![name.clone()],
            partial: false,
        };
        Ok(self.read_each(names, None).await?.items.pop())
    }

    /// A node with the entries of all its namespaces.
    pub async fn node_in_every_namespace(&self, name: &NodeName) -> Result<Listing<Node>, Error> {
        let everywhere = self
            .clone()
            .in_scope(&Scope::of_namespace("*").over(self.scope.clone()));
        match everywhere.node_entries(name, None).await {
            // The community edition refuses any namespace.
            Err(error)
                if error.verdict() == Some(Verdict::Rejected)
                    && self.stated_scope().namespace.is_none() =>
            {
                self.node_entries(name, None).await
            }
            outcome => outcome,
        }
    }

    /// A node's checks, or the one with this ID.
    pub async fn catalog_checks(
        &self,
        name: &NodeName,
        id: Option<&str>,
    ) -> Result<Vec<Check>, Error> {
        let Some(id) = id.and_then(Id::new) else {
            return Ok(self.node_checks(name, None).await?.items);
        };
        Ok(self
            .shared_checks(name, "CheckID", &id)
            .await?
            .only(|check| check.id == id.as_str())
            .items)
    }

    /// The checks of one instance.
    pub async fn catalog_service_checks(
        &self,
        name: &NodeName,
        service: &Id,
    ) -> Result<Vec<Check>, Error> {
        Ok(self
            .shared_checks(name, "ServiceID", service)
            .await?
            .only(|it| it.service_id == service.as_str())
            .items)
    }

    /// The critical checks of the whole datacenter, or only those with this ID.
    pub async fn critical_checks(&self, id: Option<&str>) -> Result<Vec<Check>, Error> {
        let filter = id.map(|id| format!("CheckID=={}", escape::literal(id)));
        let checks = self
            .list::<Check>(Call::get("/v1/health/state/critical").with("filter", filter.as_deref()))
            .await?;
        Ok(checks
            .only(|check| id.is_none_or(|id| check.id == id))
            .items)
    }

    /// Every node that has this service ID, with its family.
    pub async fn nodes_with(&self, id: &Id) -> Result<Listing<Node>, Error> {
        let read = |client: Self, ids: Vec<Id>| async move { client.search(&ids).await };
        let found = self.shared(&self.agent.searches, "", id, read).await?;
        let holders = found.items.iter().filter(|node| node.entry(id).is_some());
        let holders: BTreeMap<&NodeName, Node> = holders
            .map(|node| (&node.name, node.with_family(id)))
            .collect();
        Ok(Listing {
            items: holders.into_values().collect(),
            partial: found.partial,
        })
    }

    /// Every service ID in the datacenter. It costs the leader as much as five searches.
    pub async fn all_service_ids(&self) -> Result<Listing<String>, Error> {
        let Listing { items, partial } = self
            .list::<IdsOnNode>(Call::get("/v1/internal/ui/nodes"))
            .await?;
        Ok(Listing {
            items: items
                .into_iter()
                .flat_map(|it| it.services)
                .map(|it| it.id)
                .collect(),
            partial,
        })
    }

    /// Whether the node has no proxy for a service of this name. False proves nothing.
    pub async fn lacks_proxies(&self, node: &NodeName, service: &str) -> Result<bool, Error> {
        let Some(path) = path_with_name("/v1/catalog/connect/", service) else {
            return Ok(false);
        };
        let on_node = format!("Node=={}", escape::literal(node.as_str()));
        let call = Call::get(path).with("filter", Some(&on_node));
        Ok(self.list::<IgnoredAny>(call).await?.items.is_empty())
    }

    /// The whole datacenter.
    pub async fn all_nodes(&self) -> Result<Listing<Node>, Error> {
        match self.dump(None).await {
            Err(error) if !error.is_transient() => {
                let nodes = self.list::<Node>(Call::get("/v1/catalog/nodes")).await?;
                self.read_each(nodes.map(|node| node.name), None).await
            }
            all => all,
        }
    }

    /// Takes an [`Id`], so it can never be the call that removes a whole node.
    pub async fn deregister_in_catalog(
        &self,
        node: &NodeName,
        kind: Kind,
        id: &Id,
    ) -> Result<Reply, Error> {
        let field = match kind {
            Kind::Service => "ServiceID",
            Kind::Check => "CheckID",
        };
        let mut body = json!({ "Node": node, field: id });
        // Catalog writes ignore `?dc=`.
        if let Some(datacenter) = &self.scope.datacenter {
            body["Datacenter"] = json!(datacenter);
        }
        self.call(Call::new(Method::PUT, "/v1/catalog/deregister").json(&body))
            .await
    }

    async fn node_entries(
        &self,
        name: &NodeName,
        filter: Option<String>,
    ) -> Result<Listing<Node>, Error> {
        let Some(path) = path_with_name("/v1/catalog/node-services/", name.as_str()) else {
            return self.dump_node(name).await;
        };
        let call = Call::get(path).with("filter", filter.as_deref());
        let (reply, partial) = self.read::<Option<NodeServices>>(call.consistent()).await?;
        let node = reply.and_then(|it| {
            Some(Node {
                services: it.services,
                ..it.node?
            })
        });
        let mut listing = local_only(node.into_iter().collect(), partial);
        listing.items.retain(|node| node.name == *name);
        Ok(listing)
    }

    async fn shared_checks(
        &self,
        name: &NodeName,
        field: &'static str,
        id: &Id,
    ) -> Result<Arc<Listing<Check>>, Error> {
        let node = name.clone();
        let read = move |client: Self, ids: Vec<Id>| {
            let node = node.clone();
            async move {
                client
                    .node_checks(&node, Some(escape::any_of(field, &ids)))
                    .await
            }
        };
        self.shared(&self.agent.checks, &format!("{field} {name}"), id, read)
            .await
    }

    async fn node_checks(
        &self,
        name: &NodeName,
        filter: Option<String>,
    ) -> Result<Listing<Check>, Error> {
        let mut items = match path_with_name("/v1/health/node/", name.as_str()) {
            Some(path) => {
                self.list(Call::get(path).with("filter", filter.as_deref()))
                    .await?
                    .items
            }
            None => {
                self.dump_node(name)
                    .await?
                    .items
                    .pop()
                    .unwrap_or_default()
                    .checks
            }
        };
        items.retain(|check: &Check| check.node == *name);
        Ok(Listing {
            items,
            partial: false,
        })
    }

    /// The dump is the cheapest search on every version: the documented one, from 1.14, costs the leader more.
    async fn search(&self, ids: &[Id]) -> Result<Listing<Node>, Error> {
        match self.dump(Some(&escape::any_of("Services.ID", ids))).await {
            Err(error) if !error.is_transient() => {}
            found => return found,
        }
        let mut found = Listing {
            items: Vec::new(),
            partial: false,
        };
        for id in ids {
            let Listing { items, partial } = self.search_by_name(id).await?;
            found.items.extend(items);
            found.partial |= partial;
        }
        Ok(found)
    }

    /// One call for any size of catalog. It is undocumented, and an agent can block it.
    async fn dump(&self, filter: Option<&str>) -> Result<Listing<Node>, Error> {
        let call = Call::get("/v1/internal/ui/nodes").with("filter", filter);
        let Listing { items, partial } = self.list(call).await?;
        Ok(local_only(items, partial))
    }

    async fn dump_node(&self, name: &NodeName) -> Result<Listing<Node>, Error> {
        let filter = format!("Node=={}", escape::literal(name.as_str()));
        let mut listing = self.dump(Some(&filter)).await?;
        listing.items.retain(|node| node.name == *name);
        Ok(listing)
    }

    async fn search_by_name(&self, id: &Id) -> Result<Listing<Node>, Error> {
        let filter = format!("ServiceID=={}", escape::literal(id.as_str()));
        let call = Call::get("/v1/catalog/services").with("filter", Some(&filter));
        let (names, partial) = self
            .read::<BTreeMap<String, IgnoredAny>>(call.consistent())
            .await?;
        if names.len() > MAX_NAMES_SEARCHED {
            let reason =
                "before 1.14, a search by ID needs /v1/internal/ui/nodes, which is blocked";
            return Err(Error::Unusable(reason.to_owned()));
        }
        let mut holders = Listing {
            items: Vec::new(),
            partial,
        };
        for name in names.into_keys() {
            let call = Call::get(format!("/v1/catalog/service/{}", escape::url(name)));
            let found = self
                .list::<Node>(call.with("filter", Some(&filter)))
                .await?;
            holders.partial |= found.partial;
            holders
                .items
                .extend(found.items.into_iter().map(|node| node.name));
        }
        holders.items.sort();
        holders.items.dedup();
        // Two holders settle the question as well as a thousand.
        holders.partial |= holders.items.len() > MAX_NAMES_SEARCHED;
        holders.items.truncate(MAX_NAMES_SEARCHED);
        self.read_each(holders, Some(id)).await
    }

    async fn read_each(
        &self,
        names: Listing<NodeName>,
        family: Option<&Id>,
    ) -> Result<Listing<Node>, Error> {
        let read = |name: NodeName| async move {
            let mut listing = self.catalog_node(&name, family).await?;
            if let (Some(node), None) = (listing.items.first_mut(), family) {
                node.checks = self.catalog_checks(&name, None).await?;
            }
            Ok::<_, Error>(listing)
        };
        let reads = stream::iter(names.items)
            .map(read)
            .buffered(CONCURRENT_READS);
        let listings: Vec<_> = reads.try_collect().await?;
        Ok(Listing {
            partial: names.partial || listings.iter().any(|it| it.partial),
            items: listings.into_iter().flat_map(|it| it.items).collect(),
        })
    }

    pub(in crate::consul) async fn list<T>(&self, call: Call) -> Result<Listing<T>, Error>
    where
        T: for<'de> Deserialize<'de> + Send + 'static,
    {
        let (items, partial) = self.read::<Option<Vec<T>>>(call.consistent()).await?;
        let items = items.unwrap_or_default();
        Ok(Listing { items, partial })
    }
}

/// `None` for a name that some version would read as another in a path.
pub(super) fn path_with_name(route: &str, name: &str) -> Option<String> {
    let odd = name.contains(['%', '/'])
        || name.contains(char::is_control)
        || matches!(name, "" | "." | "..");
    (!odd).then(|| format!("{route}{}", escape::url(name)))
}

/// Drops what was imported from a peer cluster.
fn local_only(mut items: Vec<Node>, partial: bool) -> Listing<Node> {
    items.retain(|node| node.peer_name.is_empty());
    for node in &mut items {
        node.services.retain(|entry| !entry.imported);
    }
    Listing { items, partial }
}
