//! The short way for the usual deregister: a plain service with no link in sight.
//!
//! On a busy agent, listing its services and the node's rows each cost more than
//! the deregister. Only a nested sidecar vanishes with its parent, so without one
//! the agent's list need not come first, and is read beside the other two calls.

use std::time::Duration;

use tokio::task::JoinHandle;
use tokio::time::timeout;

use super::job::{Job, Site};
use crate::consul::{Client, Error, Listing};
use crate::model::{Instance, Key};

/// An agent that is syncing with a stalled server lists its services, but does not answer for one.
const GLANCE_TIMEOUT: Duration = Duration::from_millis(100);
/// With more services than this, two indexed reads cost less than one scan of the node's rows.
const CROWDED: usize = 200;

pub(super) struct Loner {
    pub instance: Instance,
    proxies: JoinHandle<Result<Listing<Instance>, Error>>,
}

impl Job<'_> {
    /// `None` in any doubt, which the full look then settles.
    pub(super) async fn find_loner(&self, site: &Site, agent: &Client) -> Option<Loner> {
        let (repairer, id) = (self.repairer, self.subject.id.clone());
        if !site.node.is_known() || !repairer.cluster.sees_all() {
            return None;
        }
        let (reader, sidecar) = (self.reader(agent), id.nested_sidecar());
        let glance = async { tokio::try_join!(reader.agent_service(&id), reader.has_service(&sidecar)) };
        let (Some(instance), false) = timeout(GLANCE_TIMEOUT, glance).await.ok()?.ok()? else { return None };
        if instance.destination.is_some() || !repairer.seen_family(&self.subject, &instance).is_empty() {
            return None;
        }
        Some(Loner { instance, proxies: tokio::spawn(async move { reader.agent_proxies(&id).await }) })
    }

    /// Follows up an accepted removal, in full if either list has anything left to do.
    pub(super) async fn settle_loner(&self, site: &Site, Loner { instance, proxies }: Loner) -> Result<(), Error> {
        self.unverified.lock().push((site.clone(), instance.clone()));
        let (proxies, is_clear) = tokio::join!(proxies, self.is_catalog_clear(site, &instance));
        let proxies = proxies.ok().and_then(Result::ok);
        let keys: Vec<Key> = proxies.iter().flat_map(|it| &it.items).map(|it| self.subject.neighbour(&it.id)).collect();
        self.widen(keys).await;
        self.unverified.lock().pop();
        let had_no_proxy = proxies.as_ref().is_some_and(|it| it.items.is_empty());
        if had_no_proxy && is_clear.unwrap_or(false) {
            self.forget(site, self.subject.kind, &instance);
            return Ok(());
        }
        self.settle_at_agent(site, &instance, proxies).await
    }

    /// Whether the node has neither the instance's row nor a proxy's for it.
    async fn is_catalog_clear(&self, site: &Site, instance: &Instance) -> Result<bool, Error> {
        let (catalog, node) = (self.catalog(), &site.node);
        if self.repairer.is_watched(&self.subject) && self.repairer.snapshot_size() > CROWDED {
            let lacks =
                tokio::try_join!(catalog.lacks_row(node, instance), catalog.lacks_proxies(node, &instance.name))?;
            return Ok(lacks == (true, true));
        }
        let listing = catalog.catalog_node(node, Some(&instance.id)).await?;
        Ok(matches!(&listing.items[..], [node] if node.services.is_empty()))
    }
}
