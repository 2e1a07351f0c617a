//! Locates what `PUT /v1/catalog/deregister` is about.

use super::located::Located;
use crate::consul::{NodeState, Verdict};
use crate::engine::repair::Repair;
use crate::engine::shared::wait::Attempt;
use crate::model::{Instance, Kind};
use crate::rules::deregister::elsewhere::AtOwner;
use crate::rules::deregister::own_call::{Look, OwnCall};
use crate::rules::removal::authority;
use crate::rules::removal::target::{Evidence, Left};
use crate::rules::{Agent, NodeRoute, Reason};

impl Repair {
    pub(super) async fn locate_in_catalog(&self, call: &OwnCall) -> Attempt<Located> {
        let entry = match (&call.outcome, &call.look) {
            (Some(Ok(Verdict::Accepted | Verdict::DeadToken)), Look::Found { instance, .. }) => {
                Some(instance.clone())
            }
            (Some(Ok(Verdict::Accepted)), Look::Failed(error)) if call.last_seen().is_none() => {
                self.note_failed_lookup(error);
                return Ok(Located::NOTHING);
            }
            (Some(Ok(Verdict::Accepted)), Look::Failed(_)) => call.last_seen().cloned(),
            (Some(Ok(Verdict::DeadToken)), Look::Failed(_)) => self.named_entry().await?,
            (Some(Ok(Verdict::Accepted | Verdict::DeadToken | Verdict::Unknown)), _) => None,
            // If the entry went, its links go now, since the caller may never retry.
            (Some(Err(error)), Look::Found { instance, .. })
                if error.may_have_arrived() && self.named_entry().await?.is_none() =>
            {
                Some(instance.clone())
            }
            _ => return Ok(Located::NOTHING),
        };
        if self.policy().route_catalog
            && call.verdict().is_some()
            && let Some(located) = self.route_to_agent(call, entry.as_ref()).await?
        {
            return Ok(located);
        }

        let Some(entry) = entry else {
            if self.is_named_node_hidden().await? {
                // Consul may have removed an entry that the shim cannot see, and left its links.
                return Ok(self.leave(Reason::PartialView));
            }
            if call.repeats.is_none() {
                return Ok(Located::NOTHING);
            }
            // A live agent restores the entry, so only on other nodes is a repeat told that it is gone.
            let route = self.named_node().await?;
            return Ok(match route.state {
                NodeState::Live => Located::NOTHING,
                _ => self.continue_removal(&route, &call.earlier),
            });
        };
        let route = self.named_node().await?;
        if route.state == NodeState::Live && self.intent.key.kind == Kind::Service {
            self.skip(Reason::LiveNode);
        }
        let target = self.target(&route, &entry);
        Ok(match call.verdict() {
            Some(Verdict::Accepted) => target.has_left(Left::Catalog, Evidence::Accepted).into(),
            Some(_) => target.into(),
            None => target.has_left(Left::Unseen, Evidence::Nothing).into(),
        })
    }

    /// Locates the instance at its live agent if it can. The agent may have one whose `entry` has gone already.
    async fn route_to_agent(
        &self,
        call: &OwnCall,
        entry: Option<&Instance>,
    ) -> Attempt<Option<Located>> {
        let intent = &self.intent;
        let Some(node) = intent
            .route
            .name
            .as_ref()
            .filter(|_| intent.key.kind == Kind::Service)
        else {
            return Ok(None);
        };
        let route = NodeRoute {
            is_own: intent.route.is_own,
            ..self.route_to(node).await?
        };
        let Some(agent) = route.agent else {
            return Ok(None);
        };
        if agent != Agent::Upstream
            && !authority::may_go_to_another_agent(intent.caller.token, &self.status())
        {
            self.skip(Reason::NoToken);
            return Ok(None);
        }
        match (self.ask_owner(&route, agent, entry).await, entry) {
            (AtOwner::Has(instance), _) => return Ok(Some(self.target(&route, &instance).into())),
            // The agent may only be reloading, so it is watched for a while.
            (AtOwner::Lacks, Some(entry)) if call.was_accepted() => {
                return Ok(Some(
                    self.target(&route, entry)
                        .has_left(Left::Catalog, Evidence::Nothing)
                        .into(),
                ));
            }
            (AtOwner::Lacks, Some(entry)) => return Ok(Some(self.target(&route, entry).into())),
            (AtOwner::Lacks, None) if call.repeats_a_removal() => {
                return Ok(Some(self.continue_removal(&route, &call.earlier)));
            }
            (AtOwner::Lacks, None) => {}
            (AtOwner::Changed, _) => self.skip(Reason::Changed),
            (AtOwner::WrongAgent, _) => self.skip(Reason::WrongAgent),
            // Nothing is queued, since a later register at that agent would go unseen, and cancel nothing.
            (AtOwner::Failed(error), _) => self.note_error(error.with_advice()),
        }
        Ok(None)
    }

    async fn is_named_node_hidden(&self) -> Attempt<bool> {
        let key = &self.intent.key;
        let route = &self.intent.route;
        Ok(match &route.name {
            Some(node) if key.kind == Kind::Service && !self.status().sees_all => {
                self.entries(node, &key.id).await?.is_hidden
            }
            _ => false,
        })
    }

    /// The caller addressed the catalog, so the node's agent is left out of it.
    async fn named_node(&self) -> Attempt<NodeRoute> {
        let mut route = self.intent.route.clone();
        if let (Some(node), Kind::Service) = (&route.name, self.intent.key.kind) {
            route.state = self.route_to(node).await?.state;
        }
        Ok(route)
    }
}
