//! What follows a removal: its links go, and the catalog is seen to agree.

use futures_util::{StreamExt, stream};
use parking_lot::Mutex;

use super::job::{Job, Site};
use super::links::{are_linked, fan_out, is_link};
use super::remove::{Removal, Removed};
use super::report::{Action, Reason};
use crate::consul::{Client, Error, Listing};
use crate::model::{Id, Instance, Kind, NodeName};

const CONCURRENT_LINKS: usize = 8;

/// Carried from one attempt to the next.
#[derive(Default)]
struct Progress {
    /// What the agent had before the removal, which saves the first attempt a call.
    known: Option<Listing<Instance>>,
    /// Gone from the agent, which accepted that.
    left_agent: Vec<Instance>,
    /// May be gone from the agent: a nested sidecar, or a link whose reply was lost.
    doubtful: Vec<Instance>,
    /// Links that Consul refused, which are not asked for twice.
    ended: Vec<Id>,
    rows_removed: Vec<Instance>,
    record: bool,
}

impl Job<'_> {
    /// An instance on an agent, and its family there. `None` rests on a 404.
    pub async fn look_at(&self, agent: &Client, id: &Id) -> Result<(Option<Instance>, Listing<Instance>), Error> {
        let reader = self.reader(agent);
        let mut family = reader.agent_services(Some(id)).await?;
        if family.find(id).is_none() && reader.has_service(id).await? {
            // Either it has just arrived, or only the caller's token may see it.
            family = reader.with_token(self.actor.token.clone()).agent_services(Some(id)).await?;
            family.partial = true;
            family.find(id).ok_or_else(|| Error::Unusable("the agent has the ID but does not list it".to_owned()))?;
        }
        if let Some(root) = family.find(id).map(Instance::family_id).filter(|root| *root != id) {
            let wider = reader.agent_services(Some(root)).await?;
            return Ok((family.find(id).cloned(), wider));
        }
        Ok((family.find(id).cloned(), family))
    }

    pub async fn catalog_row(&self, node: &NodeName, kind: Kind, id: &Id) -> Result<Option<Instance>, Error> {
        let catalog = self.catalog();
        Ok(match kind {
            Kind::Service => {
                let node = catalog.catalog_node(node, Some(id)).await?.items.pop();
                node.and_then(|it| Some(it.row(id)?.instance.clone()))
            }
            Kind::Check => {
                catalog.catalog_checks(node, Some(id.as_str())).await?.first().and_then(|it| it.as_instance())
            }
        })
    }

    /// Follows up a removal that the site's agent has accepted.
    pub(super) async fn settle_at_agent(
        &self,
        site: &Site,
        removed: &Instance,
        known: Option<Listing<Instance>>,
    ) -> Result<(), Error> {
        self.unverified.lock().push((site.clone(), removed.clone()));
        let progress = Progress { known, left_agent: vec![removed.clone()], ..Progress::default() };
        self.settle(site, removed, progress).await
    }

    /// Follows up a removal from the catalog. With `record`, each link that goes is queued for the node's agent.
    pub(super) async fn settle_in_catalog(&self, site: &Site, removed: &Instance, record: bool) -> Result<(), Error> {
        self.settle(site, removed, Progress { record, ..Progress::default() }).await
    }

    async fn settle(&self, site: &Site, removed: &Instance, progress: Progress) -> Result<(), Error> {
        let progress = Mutex::new(progress);
        let attempt = || async {
            // A link that fails does not keep the other rows from being cleared.
            let at_agent = self.remove_links_at_agent(site, removed, &progress).await;
            let in_catalog = self.reconcile_catalog(site, removed, &progress).await;
            at_agent.and(in_catalog)
        };
        self.persist(attempt).await?;
        let Progress { left_agent, rows_removed, .. } = progress.into_inner();
        for instance in left_agent.iter().chain(&rows_removed).chain([removed]) {
            self.forget(site, Kind::Service, instance);
        }
        Ok(())
    }

    async fn remove_links_at_agent(
        &self,
        site: &Site,
        removed: &Instance,
        progress: &Mutex<Progress>,
    ) -> Result<(), Error> {
        let Some(agent) = &site.agent else { return Ok(()) };
        let known = progress.lock().known.take();
        let family = match known {
            Some(family) => family,
            None => self.reader(agent).agent_services(Some(removed.family_id())).await?,
        };
        let links = self.links_of(removed, &family, progress);
        let nested = family.find(&removed.id.nested_sidecar());
        progress.lock().doubtful.extend(links.iter().chain(nested).cloned());
        let remove = |link: Instance| async move {
            let outcome = self.remove(Removal::at_agent(site, Kind::Service, &link).following(removed)).await?;
            if outcome.is_gone() {
                self.unverified.lock().push((site.clone(), link.clone()));
                progress.lock().left_agent.push(link);
            } else if !self.went_with_parent(site, removed, &link).await? {
                self.end_link(site, &link, &outcome, progress).await;
            }
            Ok::<_, Error>(())
        };
        let outcomes: Vec<_> = stream::iter(links).map(remove).buffer_unordered(CONCURRENT_LINKS).collect().await;
        outcomes.into_iter().collect::<Result<(), Error>>()?;
        self.resolve_doubts(site, progress).await
    }

    /// The agent takes a nested sidecar along whatever the token may do to it.
    async fn went_with_parent(&self, site: &Site, parent: &Instance, link: &Instance) -> Result<bool, Error> {
        if link.id != parent.id.nested_sidecar() {
            return Ok(false);
        }
        self.agent_lacks(site, &link.id).await
    }

    async fn resolve_doubts(&self, site: &Site, progress: &Mutex<Progress>) -> Result<(), Error> {
        let doubtful = progress.lock().doubtful.clone();
        for instance in doubtful {
            let settled = progress.lock().left_agent.contains(&instance);
            if !settled && self.agent_lacks(site, &instance.id).await? {
                self.repairer.note_removed(&self.key(site, Kind::Service, &instance), true);
                progress.lock().left_agent.push(instance);
            }
        }
        progress.lock().doubtful.clear();
        Ok(())
    }

    /// Clears the rows that the agent left behind, and removes links that only the catalog has.
    async fn reconcile_catalog(
        &self,
        site: &Site,
        removed: &Instance,
        progress: &Mutex<Progress>,
    ) -> Result<(), Error> {
        if !site.node.is_known() {
            self.skip(Reason::OwnNodeUnknown);
            return Ok(());
        }
        let mut listing = self.catalog().catalog_node(&site.node, Some(removed.family_id())).await?;
        let Some(node) = listing.items.pop() else {
            if !self.repairer.cluster.sees_all() {
                self.skip(Reason::PartialView);
            }
            return Ok(());
        };
        let rows = Listing { items: node.instances(), partial: listing.partial };
        let left_agent = progress.lock().left_agent.clone();
        let mut first_failure = Ok(());
        for instance in &left_agent {
            // Another name is another service, to which the caller has shown no right.
            let row = rows.find(&instance.id).filter(|row| row.name == instance.name);
            first_failure = first_failure.and(self.verify_row(site, instance, row).await);
        }
        for link in self.links_of(removed, &rows, progress) {
            if left_agent.iter().all(|it| it.id != link.id) {
                first_failure = first_failure.and(self.remove_linked_row(site, removed, link, progress).await);
            }
        }
        first_failure
    }

    async fn verify_row(&self, site: &Site, instance: &Instance, row: Option<&Instance>) -> Result<(), Error> {
        if let Some(row) = row
            && self.agent_lacks(site, &row.id).await?
        {
            self.clear_row(site, Kind::Service, row).await?;
        }
        self.unverified.lock().retain(|(_, it)| it.id != instance.id);
        Ok(())
    }

    async fn remove_linked_row(
        &self,
        site: &Site,
        removed: &Instance,
        link: Instance,
        progress: &Mutex<Progress>,
    ) -> Result<(), Error> {
        if !self.agent_lacks(site, &link.id).await? {
            return Ok(());
        }
        match self.remove(Removal::in_catalog(site, Kind::Service, &link).following(removed)).await? {
            Removed::Yes => {
                if progress.lock().record {
                    self.queue_link(site, &link, removed, self.proof_of_acceptance()).await;
                }
                progress.lock().rows_removed.push(link);
            }
            Removed::Absent => {}
            outcome => self.end_link(site, &link, &outcome, progress).await,
        }
        Ok(())
    }

    /// A row is only removed if the agent does not have it, or the agent would restore it.
    pub(super) async fn agent_lacks(&self, site: &Site, id: &Id) -> Result<bool, Error> {
        let Some(agent) = &site.agent else { return Ok(true) };
        match self.reader(agent).has_service(id).await {
            // It is hidden or unaddressable, and no retry will change that.
            Err(error) if !error.is_transient() => Ok(false),
            has => Ok(!has?),
        }
    }

    fn links_of(&self, removed: &Instance, on_node: &Listing<Instance>, progress: &Mutex<Progress>) -> Vec<Instance> {
        let mut followers = fan_out(removed, &on_node.items, on_node.partial, self.repairer.policy.fan_out);
        if followers.held_back {
            self.skip(Reason::PartialView);
        }
        let progress = progress.lock();
        followers.take.retain(|it| !progress.ended.contains(&it.id) && !progress.rows_removed.contains(it));
        followers.take
    }

    /// Keeps the watcher from doing later what Consul has refused now.
    async fn end_link(&self, site: &Site, link: &Instance, outcome: &Removed, progress: &Mutex<Progress>) {
        if matches!(outcome, Removed::Refused(_)) {
            self.skip(Reason::LinkRefused);
            self.did(Action::Partial);
        }
        progress.lock().ended.push(link.id.clone());
        if self.repairer.end_links(&self.key(site, Kind::Service, link)) {
            self.repairer.store.flush().await;
        }
    }

    /// Before a caller's removal is sent, ends the seen links that the watcher
    /// could otherwise finish with the fallback token although the caller has
    /// shown no right to them. If nothing is removed, the watcher sees them again.
    pub async fn end_unproven_links(&self, site: &Site, subject: &Instance, family: &[Instance]) {
        let unproven = |other: &&Instance| {
            are_linked(subject, other)
                && self.proof_for(Removal::at_agent(site, Kind::Service, other).following(subject)).is_none()
        };
        let mut ended = false;
        for other in family.iter().filter(unproven).filter(|_| !self.repairer.policy.dry_run) {
            let proxy = if is_link(other, subject) { other } else { subject };
            ended |= self.repairer.store.links.remove(&self.key(site, Kind::Service, proxy)).is_some();
        }
        if ended {
            self.repairer.store.flush().await;
        }
    }
}
