//! Makes a deregister stick: look, plan, act, verify.
//!
//! The rules are pure functions in `links`, `plan`, `rescue`, `health` and
//! `stale`. One file for each kind of call gathers the facts and carries out
//! the result, through the steps in `remove` and `settle`. Nothing here knows
//! sockets or status codes.

mod background;
mod catalog;
mod check;
mod dead_member;
mod elsewhere;
mod health;
mod job;
pub mod links;
mod loner;
mod look;
mod memory;
mod order;
mod owners;
mod plan;
mod queue;
mod register;
mod remove;
mod report;
mod rescue;
mod service;
mod settle;
pub mod stale;

#[cfg(test)]
mod properties;

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::Request;
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::sync::{Notify, Semaphore, oneshot};

pub use background::Progress;
pub use job::Site;
use look::LOOK_TIMEOUT;
pub use memory::{Snapshot, age};
use order::Order;
pub use order::Witness;
pub use report::{Answer, Outcome};
pub use rescue::{Rule, Trust};

use crate::consul::write::{CatalogDeregistration, Registration, Route};
use crate::consul::{Client, Cluster, Member, Token};
use crate::model::{Id, Key, Kind, NodeName, Scope};
use crate::store::{Fingerprint, Store};
use crate::telemetry::Journal;

/// How many repairs may go on after their caller has been answered.
const MAX_LINGERING: usize = 1024;

pub struct Policy {
    pub fan_out: links::FanOut,
    pub rescue: Rule,
    pub route_to_owner: bool,
    /// `None` without owner protection.
    pub owner_lease: Option<Duration>,
    pub dry_run: bool,
    /// For the caller's own call, and for its wait behind others about the same instance.
    pub write_timeout: Duration,
}

pub struct Repairer {
    pub cluster: Arc<Cluster>,
    pub store: Arc<Store>,
    pub policy: Policy,
    pub order: Order,
    /// Asks the watcher to look sooner than it would.
    pub links_changed: Notify,
    journal: Arc<Journal>,
    snapshot: Mutex<Snapshot>,
    lingering: Semaphore,
    started_at: Timestamp,
}

/// A register or deregister, as the caller sent it.
pub struct Call {
    pub route: Route,
    pub request: Request<Bytes>,
    pub token: Option<Token>,
    pub scope: Scope,
    /// The client's address and certificate, which with the token tell owners apart.
    pub origin: Vec<u8>,
    /// It came in forward-proxy mode, and so is about one node only.
    pub is_forwarded: bool,
    /// The members at the address that it is for, unless that is the upstream's.
    /// Several can only all be dead.
    pub members: Vec<Member>,
}

pub type Responder = oneshot::Sender<Outcome>;

impl Repairer {
    pub fn new(cluster: Arc<Cluster>, store: Arc<Store>, journal: Arc<Journal>, policy: Policy) -> Self {
        Self {
            cluster,
            store,
            policy,
            order: Order::default(),
            links_changed: Notify::new(),
            journal,
            snapshot: Mutex::default(),
            lingering: Semaphore::new(MAX_LINGERING),
            started_at: Timestamp::now(),
        }
    }

    /// Answers through `responder`, and may go on working after that.
    pub async fn handle(&self, call: Call, responder: Responder) {
        let site = self.site_of(&call).await;
        let body = call.request.body();
        match &call.route {
            Route::Deregister(kind, id) => {
                let subject = Key::new(&call.scope, &site.node, *kind, id);
                match (kind, site.agent.clone()) {
                    (Kind::Service, Some(agent)) => {
                        service::deregister(self, call, site, agent, subject, responder).await
                    }
                    (Kind::Service, None) => dead_member::deregister(self, call, subject, responder).await,
                    (Kind::Check, Some(agent)) => check::deregister(self, call, site, agent, subject, responder).await,
                    (Kind::Check, None) => answer(responder, Answer::MemberDead),
                }
            }
            Route::DeregisterInCatalog => match (CatalogDeregistration::read(body), site.agent.clone()) {
                (Some(said), Some(agent)) => catalog::deregister(self, call, site, agent, said, responder).await,
                _ => answer(responder, self.forward(&site, call.request).await),
            },
            route => match Registration::read(route, body) {
                Some(said) => answer(responder, register::register(self, call, site, said).await),
                None => answer(responder, self.forward(&site, call.request).await),
            },
        }
    }

    async fn forward(&self, site: &Site, request: Request<Bytes>) -> Answer {
        match &site.agent {
            Some(agent) => self.writer(agent).relay(request).await.into(),
            None => Answer::MemberDead,
        }
    }

    fn writer(&self, agent: &Client) -> Client {
        agent.clone().within(self.policy.write_timeout)
    }

    /// The own node of a call.
    async fn site_of(&self, call: &Call) -> Site {
        if let Some(member) = call.members.first() {
            return self.site_at(member, true);
        }
        let is_deregister = matches!(call.route, Route::Deregister(..) | Route::DeregisterInCatalog);
        if self.cluster.identity().is_none() && (is_deregister || self.cluster.fallback_token().is_some()) {
            // Without a name, what needs one is skipped and says so.
            let _ = self.cluster.identify(call.token.as_ref(), LOOK_TIMEOUT / 2).await;
        }
        self.local_site()
    }

    pub fn local_site(&self) -> Site {
        let identity = self.cluster.identity();
        Site {
            node: self.cluster.own_node(),
            node_id: identity.map(|it| it.node_id.clone()).unwrap_or_default(),
            agent: Some(self.cluster.agent.clone()),
            is_own: true,
        }
    }

    pub fn site_at(&self, member: &Member, is_own: bool) -> Site {
        Site {
            node: member.name.clone(),
            node_id: member.node_id().to_owned(),
            agent: member.is_alive().then(|| self.cluster.agent_of(member)),
            is_own,
        }
    }

    fn fingerprint(&self, token: Option<&Token>) -> Option<Fingerprint> {
        token.map(|token| self.store.fingerprint(&[token.expose()]))
    }

    /// The scope of a catalog write, with the upstream's own datacenter spelled one way.
    fn scope_of(&self, stated: Scope, call: &Call) -> Scope {
        let mut scope = stated.over(call.scope.clone());
        let own = self.cluster.identity();
        scope.datacenter.take_if(|it| own.is_some_and(|own| own.datacenter == it.as_ref()));
        scope
    }

    pub fn is_local(&self, node: &NodeName) -> bool {
        !node.is_known() || *node == self.cluster.own_node()
    }

    pub fn local_key(&self, id: &Id) -> Key {
        Key::new(&Scope::default(), &self.cluster.own_node(), Kind::Service, id)
    }
}

fn answer(responder: Responder, outcome: impl Into<Outcome>) {
    // The caller may have hung up, which changes nothing.
    let _ = responder.send(outcome.into());
}
