//! Locates what an agent deregister is about when, in forward-proxy mode, its member is dead.

use super::located::Located;
use crate::engine::repair::Repair;
use crate::engine::shared::wait::Attempt;
use crate::model::Kind;
use crate::rules::records::presence;
use crate::rules::removal::queued;
use crate::rules::removal::target::Target;
use crate::rules::{Action, NodeRoute, Origin, Reason};
use crate::store::Presence;

impl Repair {
    /// The dead members that have had the address which the caller dialled.
    pub(super) fn dead_members(&self) -> Vec<NodeRoute> {
        match (&self.intent.origin, self.intent.route.agent) {
            (Origin::AgentCall { also_dead, .. }, None) => {
                [std::slice::from_ref(&self.intent.route), also_dead].concat()
            }
            _ => Vec::new(),
        }
    }

    pub(super) async fn locate_on_dead(&self, members: &[NodeRoute]) -> Attempt<Located> {
        let key = &self.intent.key;
        self.lock(members.iter().map(|route| key.on(&route.key)).collect())
            .await?;
        let mut entries = Vec::new();
        for route in members {
            if let Some(node) = &route.name {
                entries.extend(
                    self.entry(node, Kind::Service, &key.id)
                        .await?
                        .map(|entry| (route, entry)),
                );
            }
        }
        Ok(match &entries[..] {
            [(route, entry)] => Target {
                tell_on_return: true,
                ..self.target(route, entry)
            }
            .into(),
            [_, _, ..] => self.leave(Reason::Ambiguous),
            [] => {
                let mut located = Located::NOTHING;
                for route in members {
                    if self.promise_removal(route).await {
                        located = Located::Settled(None);
                    }
                }
                located
            }
        })
    }

    /// A member that left has no entries, yet restores them all when it starts again. Says whether the caller may get 200.
    async fn promise_removal(&self, route: &NodeRoute) -> bool {
        let key = self.intent.key.on(&route.key);
        let record = self.record(&key);
        let removed = record
            .presence()
            .filter(|_| presence::recent_removal(&record, self.engine.now()).is_some());
        let promise = self.tables(|tables| {
            queued::promise(tables, &key, removed.is_some_and(Presence::is_removed))
        });
        let known = record
            .instance
            .as_ref()
            .filter(|_| record.ledger.is_some() || removed.is_some());
        let instance = record.to_be_removed().or(known);
        if !promise.is_made {
            return self.queue_unsent(route, instance, true).await;
        }
        self.did(Action::AlreadyRemoved);
        match self.proof(&key, instance, None) {
            // The caller still wants it gone, so it no longer matters if an earlier process missed a register.
            Some(_) if promise.is_whole => self.engine.schedule(&key, true),
            // It may have been only a link, or registered again unseen.
            Some(_) => drop(self.queue_unsent(route, instance, true).await),
            // Its links may be left, and only a queued removal could take them.
            None if removed == Some(Presence::Removed { links_done: false }) => {
                self.skip(Reason::NoProof)
            }
            None => {}
        }
        true
    }
}
