//! Makes sure that an instance which has left its agent has left the catalog too.

use std::time::Duration;

use super::send::{Sent, SentTo};
use crate::consul::Error;
use crate::engine::repair::Repair;
use crate::engine::shared::agents::CROWDED;
use crate::engine::shared::wait::{Attempt, Wait};
use crate::model::Kind;
use crate::rules::life::absence::SETTLES_IN;
use crate::rules::removal::target::{Evidence, Left, Removed, Stays, Target};
use crate::rules::{Action, Agent, Reason};
use crate::store::Presence;

/// After this, an agent may have dropped from the catalog what a reload has unloaded.
const MAY_SYNC_AFTER: Duration = Duration::from_millis(500);

impl Repair {
    /// Up to 1.14 an agent deletes an entry with the token that registered it, and answers 200 even if that fails.
    pub async fn clear_entry(&self, removed: &Removed) -> Attempt {
        let target = &removed.target;
        let Some(node) = &target.route.name else {
            self.skip(Reason::OwnNodeUnknown);
            return Ok(());
        };
        // Another name is another service, to which the caller has shown no right.
        let entry = self.entry_of(target, node).await?;
        let is_listed = entry.is_some_and(|entry| entry.name == target.instance.name);
        if Box::pin(self.was_only_unloaded(removed, is_listed)).await? {
            return Box::pin(self.remove_once_it_is_back(removed)).await;
        }
        if !is_listed {
            return Ok(());
        }

        if let Some(agent) = target.route.agent {
            self.lock(vec![target.key.clone()]).await?;
            match self.agent_has(agent, target.key.kind, &target.key.id).await {
                Ok(false) => {}
                Ok(true) if removed.may_be_hidden() => {
                    return self.remove_after_all(target, agent).await;
                }
                Err(error) if error.is_transient() => return Err(error.into()),
                // It is back, or else it is hidden or unaddressable, and no retry will change that.
                _ => return Ok(()),
            }
        }
        match self
            .remove_leftover(removed, &SentTo::LeftoverEntry(node.clone()))
            .await?
        {
            Sent::Stays(Stays::Failed(error)) if self.uses_own_token(target) => {
                return Err(Wait::Failed(error));
            }
            Sent::Stays(Stays::Failed(error)) => {
                self.skip(Reason::EntryRefused);
                self.note_error(error.to_string());
            }
            Sent::Stays(_) => {}
            Sent::Accepted | Sent::Unknown => {
                self.did(Action::Catalog);
                self.count_as_removed(target);
                if removed.may_be_hidden() {
                    self.note_removed(&target.clone().has_left(Left::Catalog, Evidence::Nothing))
                        .await;
                }
            }
        }
        Ok(())
    }

    /// An old agent says 200 of what a reload has unloaded since the last look. A caller waits for the
    /// question only if its repair was slow, the catalog still lists the instance, or the agent has lacked a link.
    async fn was_only_unloaded(&self, removed: &Removed, is_listed: bool) -> Attempt<bool> {
        let Target { key, route, .. } = &removed.target;
        let lacked_a_link = self
            .unfinished
            .lock()
            .values()
            .any(|it| it.removed.is_unconfirmed());
        let has_sign = is_listed || lacked_a_link || self.started.elapsed() > MAY_SYNC_AFTER;
        let may_be_so = removed.evidence == Evidence::Accepted
            && self.status().accepts_unknown_ids
            && (has_sign || !self.intent.is_call());
        Ok(match route.agent.filter(|_| may_be_so) {
            Some(agent) => {
                !self.is_loaded_now(agent).await
                    && !self.agent_has(agent, key.kind, &key.id).await?
            }
            None => false,
        })
    }

    /// Goes on as if the agent had said that it lacks the instance.
    async fn remove_once_it_is_back(&self, Removed { target, .. }: &Removed) -> Attempt {
        if !self.intent.is_call() {
            // The queue must not take it to have left.
            self.unfinished.lock().remove(&target.key);
            self.note_target(target, Presence::MaybeRemoved);
            self.count_as_left(target);
        }
        self.remove(target).await.map(drop)
    }

    /// The fallback token goes first if it may, since the caller's is often the dead one that left the entry.
    async fn remove_leftover(&self, removed: &Removed, place: &SentTo) -> Attempt<Sent> {
        let target = &removed.target;
        let is_refused = |sent: &Sent| matches!(sent, Sent::Stays(Stays::Failed(_)));
        let may_borrow = self.intent.is_call() || removed.evidence == Evidence::Accepted;
        let Some(fallback_token) = self.engine.cluster.fallback_token().filter(|_| may_borrow)
        else {
            return self.send(target, place, self.token_for(target)).await;
        };
        let Target {
            key,
            instance,
            follows,
            route,
            ..
        } = target;
        if let Some(agent) = route.agent
            && removed.may_be_hidden()
            && self.proof(key, Some(instance), follows.as_ref()).is_none()
        {
            // Only a nested sidecar goes by a right to its parent, and only time shows that it was one.
            let sent = self.send(target, place, self.token_for(target)).await?;
            if !is_refused(&sent) {
                return Ok(sent);
            }
            self.wait_until_settled(agent, key, self.age(), SETTLES_IN)
                .await?;
        }
        match self.send(target, place, Some(fallback_token)).await? {
            sent if is_refused(&sent) => self.send(target, place, self.token_for(target)).await,
            sent => Ok(sent),
        }
    }

    /// It seemed to have gone with its parent, and is a separate proxy that a reload had hidden.
    async fn remove_after_all(&self, proxy: &Target, agent: Agent) -> Attempt {
        if let Some(parent) = &proxy.follows
            && self.agent_has(agent, Kind::Service, &parent.id).await?
        {
            // Both have been registered again.
            return Ok(());
        }
        if self.remove_link(proxy).await? {
            return Err(Wait::Overtaken);
        }
        self.unfinished.lock().remove(&proxy.key);
        self.count_as_left(proxy);
        Ok(())
    }

    /// If the catalog has neither the instance nor a proxy for it, the scans that follow are not needed.
    /// Any other answer proves nothing, and leaves the question to them.
    pub(super) async fn rule_out_entries(&self, target: &Target) -> Result<(), Error> {
        let Target {
            key,
            route,
            instance,
            ..
        } = target;
        let status = self.status();
        // Background work comes in crowds, which share one scan.
        let is_worth_it = self.intent.is_call()
            && key.is_watched()
            && status.sees_all
            && status.services_on_agent > CROWDED;
        let Some(node) = route.name.as_ref().filter(|_| is_worth_it) else {
            return Ok(());
        };
        let catalog = self.reader(Agent::Upstream);
        let both = async {
            tokio::try_join!(
                biased;
                catalog.lacks_entry(node, instance),
                catalog.lacks_proxies(node, &instance.name)
            )
        };
        match self.ask(both).await {
            Ok((true, true)) => self.note_no_entries(node, &key.id),
            Err(error) if error.is_transient() => return Err(error),
            _ => {}
        }
        Ok(())
    }
}
