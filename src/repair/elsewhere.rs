//! An agent deregister for an ID that the agent does not have.

use super::job::{Job, Site};
use super::plan::{Facts, Sighting, Step, locate};
use super::remove::{Removal, Removed};
use super::report::{Action, Answer, Reason};
use crate::consul::{Client, Error, Listing, Member, Members, Node};
use crate::model::{Instance, Kind, NodeName};
use crate::store::Work;

struct Found {
    nodes: Listing<Node>,
    members: Members,
}

impl Job<'_> {
    pub(super) async fn remove_elsewhere(&self, own: &Site) -> Result<(), Error> {
        let mut removed_from = self.repairer.removed_from(&self.subject);
        if self.is_forwarded {
            removed_from.retain(|node| *node == own.node);
        }
        let removed_here = removed_from.contains(&own.node);
        if removed_here {
            // True already, so that a client which removes both sides of a link is not failed by a slow catalog.
            self.tell(Answer::Gone);
        }
        // Neither a repeat nor a forwarded call may reach another node, so they need no search.
        let found = self.persist(|| self.search(own, removed_here || self.is_forwarded)).await?;
        let sighting = |node: &Node| Sighting { node: node.name.clone(), state: found.members.state_of(node) };
        let step = locate(&Facts {
            own_node: own.node.clone(),
            sightings: found.nodes.items.iter().map(sighting).collect(),
            partial_view: found.nodes.partial,
            removed_from: removed_from.clone(),
            route_to_owner: self.repairer.policy.route_to_owner,
        });
        let row_on = |name: &NodeName| {
            let row = found.nodes.items.iter().find(|it| it.name == *name).and_then(|it| it.row(&self.subject.id));
            row.map(|it| it.instance.clone()).ok_or_else(|| Error::Unusable("a sighting has no row".to_owned()))
        };
        let site_of = |node: &NodeName| match found.members.named(node) {
            _ if *node == own.node => own.clone(),
            Some(member) => self.repairer.site_at(member, false),
            None => Site { node: node.clone(), ..Site::default() },
        };
        match step {
            Step::Leave(reason) => self.skip(reason),
            Step::Repeat if removed_here => self.did(Action::AlreadyRemoved),
            Step::Repeat => self.repeat(&removed_from, found.nodes.items.is_empty()).await?,
            Step::RemoveRow { node, record } => {
                let site = site_of(&node);
                let site = Site { agent: site.agent.filter(|_| site.is_own), ..site };
                self.remove_row(&site, &row_on(&node)?, record).await?;
            }
            Step::RemoveAtAgent(node) => self.route_to_owner(&site_of(&node), &row_on(&node)?).await?,
        }
        Ok(())
    }

    /// A row that was removed from a live node's catalog alone is still on its agent.
    async fn repeat(&self, removed_from: &[NodeName], has_no_namesake: bool) -> Result<(), Error> {
        let (repairer, catalog) = (self.repairer, self.catalog());
        for node in removed_from.iter().filter(|node| !repairer.left_its_agent(&self.subject.on(node))) {
            let member = self.persist(|| self.member_named(&catalog, node)).await?;
            let site = member.map(|it| repairer.site_at(&it, false)).unwrap_or_default();
            let Some(agent) = &site.agent else { continue };
            if !repairer.policy.route_to_owner {
                self.skip(Reason::LiveNode);
                return Ok(());
            }
            match self.persist(|| self.look_at(agent, &self.subject.id)).await?.0 {
                None => continue,
                Some(instance) if has_no_namesake => self.route_to_owner(&site, &instance).await?,
                Some(_) => self.skip(Reason::Ambiguous),
            }
            return Ok(());
        }
        self.did(Action::AlreadyRemoved);
        self.tell(Answer::Gone);
        Ok(())
    }

    async fn search(&self, own: &Site, own_node_only: bool) -> Result<Found, Error> {
        let (catalog, id) = (self.catalog(), &self.subject.id);
        let mut nodes = match (own_node_only, own.node.is_known()) {
            (false, _) => catalog.nodes_with(id).await?,
            (true, true) => catalog.catalog_node(&own.node, Some(id)).await?,
            (true, false) => Listing { items: Vec::new(), partial: false },
        };
        nodes.items.retain(|node| node.row(id).is_some());
        let members = match &nodes.items[..] {
            [only] if only.name != own.node => self.member_named(&catalog, &only.name).await?,
            _ => None,
        };
        Ok(Found { nodes, members: members.into_iter().collect() })
    }

    pub(super) async fn member_named(&self, reader: &Client, node: &NodeName) -> Result<Option<Member>, Error> {
        Ok(reader.members().await?.named(node).cloned())
    }

    /// Removes a row with its links. With `record`, that is repeated when the node's agent returns.
    pub(super) async fn remove_row(&self, site: &Site, row: &Instance, record: bool) -> Result<(), Error> {
        let removed = self.remove_subject(Removal::in_catalog(site, Kind::Service, row), false).await?;
        if !removed.is_gone() {
            return Ok(());
        }
        if record && self.is_forwarded {
            // Until it is recorded, only the caller's retries can keep it from coming back.
            self.tell(Answer::MemberDead);
        }
        let recorded = match (record, removed) {
            (false, _) => false,
            (true, Removed::Yes) => self.queue_accepted(site, row, Work::InstanceAndLinks).await,
            (true, _) => self.queue_with_proof(site, Some(row), Work::InstanceAndLinks).await,
        };
        if recorded {
            self.tell(Answer::Gone);
        }
        self.settle_in_catalog(site, row, recorded).await
    }

    async fn route_to_owner(&self, site: &Site, row: &Instance) -> Result<(), Error> {
        let Some(agent) = &site.agent else {
            self.skip(Reason::LiveNode);
            return Ok(());
        };
        let look = async {
            // Several agents can share an address. A token that may not ask settles for the instance matching.
            let confirmed = match self.reader(agent).identity().await {
                Err(error) if error.is_denial() => None,
                identity => Some(identity?.node == site.node),
            };
            Ok::<_, Error>((confirmed, self.look_at(agent, &row.id).await?))
        };
        match look.await {
            Ok((Some(true) | None, (Some(instance), family))) if instance == *row => {
                self.did(Action::Routed);
                self.end_unproven_links(site, row, &family.items).await;
                if self.remove_subject(Removal::at_agent(site, Kind::Service, row), false).await?.is_gone() {
                    self.settle_at_agent(site, row, None).await?;
                }
            }
            Ok((Some(true), (None, _))) => self.remove_row(site, row, false).await?,
            Ok((Some(true), _)) => self.skip(Reason::Changed),
            Ok(_) => self.skip(Reason::WrongAgent),
            Err(error) if error.is_transient() => {
                self.tell(Answer::Failed(error));
                self.queue_with_proof(site, Some(row), Work::InstanceAndLinks).await;
            }
            Err(error) => return Err(error),
        }
        Ok(())
    }
}
