//! What the shim knows of the cluster: who its agent is, the members, and the
//! fallback token. Nothing here knows of repairs.

mod balancer;
mod members;
mod scopes;
mod write_list;

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use dashmap::DashMap;
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, timeout};

use self::balancer::{AGREEING, Answers, SECOND_OPINIONS, SeveralAgents};
use self::scopes::TokenScopes;
pub use self::scopes::{Endpoints, UnknownScope};
use self::write_list::WriteList;
pub use self::write_list::admits;
use crate::cache::Cache;
use crate::consul::{Client, Error, Expiry, Grants, Identity, Members, Token};
use crate::model::{Id, NodeKey, NodeName, Scope};

/// Makes a client for the agent of the member at an address.
pub type Dial = Box<dyn Fn(IpAddr) -> Client + Send + Sync>;

pub struct Cluster {
    /// The upstream, with no token.
    pub agent: Client,
    fallback_token: watch::Receiver<Option<Token>>,
    upstream: Mutex<Upstream>,
    /// `None` until the token has been examined, and from the moment that the upstream calls it dead.
    fallback_grants: Arc<Mutex<Option<Grants>>>,
    /// Tells of that moment.
    pub fallback_token_refused: Arc<Notify>,
    token_health: Mutex<Option<TokenHealth>>,
    members: Cache<Arc<Members>>,
    token_scopes: TokenScopes,
    write_list: WriteList,
    dial: Dial,
    member_agents: DashMap<IpAddr, Client>,
}

/// What Consul last said of the fallback token.
#[derive(Clone, Copy)]
pub struct TokenHealth {
    /// It has the rights that it needs, or ACLs are off.
    pub is_ok: bool,
    pub expiry: Option<Expiry>,
}

struct Upstream {
    identity: Option<Arc<Identity>>,
    answers: Answers,
    /// Whether ACLs are on, which can be known without the rest of the identity.
    acls: Option<bool>,
}

impl Cluster {
    pub fn new(
        agent: Client,
        dial: Dial,
        fallback_token: watch::Receiver<Option<Token>>,
        last_identity: Option<Identity>,
    ) -> Self {
        if let Some(identity) = &last_identity {
            agent.set_implied_scope(identity.implied_scope());
        }
        let acls = last_identity.as_ref().map(|it| it.acls);
        let write_list = WriteList::new(last_identity.as_ref());
        let upstream = Upstream {
            identity: last_identity.map(Arc::new),
            answers: Answers::default(),
            acls,
        };
        let cluster = Self {
            agent,
            fallback_token,
            upstream: Mutex::new(upstream),
            fallback_grants: Arc::default(),
            fallback_token_refused: Arc::default(),
            token_health: Mutex::default(),
            members: Cache::default(),
            token_scopes: TokenScopes::default(),
            write_list,
            dial,
            member_agents: DashMap::new(),
        };
        cluster.distrust_a_dead_fallback_token();
        cluster
    }

    /// A lookup goes on with another token, or none. Before 1.11 Consul does not say that it has filtered
    /// the reply, so an empty list would pass for a whole one until the token was next examined.
    fn distrust_a_dead_fallback_token(&self) {
        let fallback_token = self.fallback_token.clone();
        let grants = self.fallback_grants.clone();
        let refused = self.fallback_token_refused.clone();
        self.agent.on_dead_token(move |dead| {
            let is_fallback = fallback_token
                .borrow()
                .as_ref()
                .is_some_and(|own| own.expose() == dead.expose());
            if is_fallback && grants.lock().take().is_some() {
                refused.notify_one();
            }
        });
    }

    pub fn fallback_token(&self) -> Option<Token> {
        self.fallback_token.borrow().clone()
    }

    /// The upstream, with the fallback token alone.
    pub fn as_the_shim(&self) -> Client {
        self.agent.with_token(self.fallback_token())
    }

    pub fn watch_fallback_token(&self) -> watch::Receiver<Option<Token>> {
        self.fallback_token.clone()
    }

    /// The upstream as it last described itself.
    pub fn identity(&self) -> Option<Arc<Identity>> {
        self.upstream.lock().identity.clone()
    }

    /// Whether this process has asked often enough to tell one agent from several.
    pub fn is_identified(&self) -> bool {
        let upstream = self.upstream.lock();
        upstream.identity.is_some() && upstream.answers.are_conclusive()
    }

    /// The identity, if the upstream is one agent that has not restarted since it gave it.
    pub fn unchanged_identity(&self) -> Option<Arc<Identity>> {
        let is_one = self.is_identified() && self.several_agents().is_none();
        self.identity()
            .filter(|it| is_one && self.agent.known_identity().as_ref() == Some(it))
    }

    /// Asks the upstream who it is, with the caller's token if the fallback token
    /// will not do. One that may be a load balancer is asked again, on new connections.
    /// `limit` is for each answer.
    pub async fn identify(
        &self,
        caller: Option<&Token>,
        limit: Duration,
    ) -> Result<Arc<Identity>, Error> {
        let client = self
            .agent
            .with_any_token(self.fallback_token().into_iter().chain(caller.cloned()));
        loop {
            let may_be_balanced = self.upstream.lock().answers.may_be_balanced();
            let client = if may_be_balanced {
                client.clone().on_new_connections()
            } else {
                client.clone()
            };
            let identity = Arc::new(
                timeout(limit, client.identity())
                    .await
                    .unwrap_or(Err(Error::Timeout(limit)))?,
            );
            self.write_list.note(Some(&identity), self.agent.epoch());
            let mut upstream = self.upstream.lock();
            upstream
                .answers
                .add(&identity.node, identity.is_dialled_directly);
            if upstream.answers.are_conclusive() {
                upstream.acls = Some(identity.acls);
                self.agent.set_implied_scope(identity.implied_scope());
                return Ok(upstream.identity.insert(identity).clone());
            }
        }
    }

    /// For an ID that the own node has in the catalog and its agent seems to lack. That is also
    /// what a load balancer shows that has gained an agent, so new connections are tried.
    pub async fn is_on_another_agent(&self, client: &Client, id: &Id) -> Result<bool, Error> {
        if !self.upstream.lock().answers.may_be_balanced() {
            return Ok(false);
        }
        let client = client.clone().on_new_connections();
        let mut is_found = false;
        for _ in 0..SECOND_OPINIONS {
            is_found = is_found || client.agent_service(id).await.is_ok_and(|it| it.is_some());
        }
        // A reload that has just ended shows the same, so the names decide.
        for _ in 0..AGREEING {
            if is_found && self.several_agents().is_none() {
                let identity = client.identity().await?;
                self.upstream
                    .lock()
                    .answers
                    .add(&identity.node, identity.is_dialled_directly);
            }
        }
        Ok(self.several_agents().is_some())
    }

    pub fn several_agents(&self) -> Option<SeveralAgents> {
        self.upstream.lock().answers.several()
    }

    /// For an agent that will not say who it is. An identity that says otherwise is out of date, and is forgotten.
    pub fn note_acls(&self, are_on: bool) {
        let mut upstream = self.upstream.lock();
        upstream.acls = Some(are_on);
        upstream.identity.take_if(|it| it.acls != are_on);
    }

    /// `None` while its name is unknown, and if the upstream is several agents.
    pub fn own_node(&self) -> Option<NodeName> {
        self.identity()
            .filter(|_| self.several_agents().is_none())
            .map(|it| it.node.clone())
    }

    /// The key of a node in this datacenter.
    pub fn node_key_of(&self, node: &NodeName) -> NodeKey {
        if self.own_node().as_ref() == Some(node) {
            NodeKey::ThisAgent
        } else {
            NodeKey::Node(node.clone())
        }
    }

    pub fn name_of(&self, node_key: &NodeKey) -> Option<NodeName> {
        match node_key {
            NodeKey::ThisAgent => self.own_node(),
            NodeKey::Node(name) => Some(name.clone()),
        }
    }

    pub fn acls_are_off(&self) -> bool {
        self.acls() == Some(false)
    }

    /// Whether ACLs are on. `None` until an agent has answered.
    pub fn acls(&self) -> Option<bool> {
        self.upstream.lock().acls
    }

    pub fn set_fallback_grants(&self, grants: Option<Grants>) {
        *self.fallback_grants.lock() = grants;
    }

    pub fn set_fallback_token_health(&self, health: TokenHealth) {
        *self.token_health.lock() = Some(health);
    }

    pub fn fallback_token_health(&self) -> Option<TokenHealth> {
        *self.token_health.lock()
    }

    pub fn fallback_token_expires_within(&self, period: Duration) -> bool {
        let expiry = self
            .fallback_token_health()
            .and_then(|it| it.expiry?.ends_at);
        expiry.is_some_and(|ends_at| ends_at < Instant::now() + period)
    }

    pub fn is_token_unexamined(&self) -> bool {
        !self.acls_are_off()
            && self.fallback_token.borrow().is_some()
            && self.fallback_grants.lock().is_none()
    }

    /// Whether the shim's own lookups can be trusted to show everything.
    pub fn sees_all(&self) -> bool {
        self.acls_are_off() || self.fallback_grants.lock().is_some_and(Grants::sees_all)
    }

    pub fn sees_every_namespace(&self) -> bool {
        self.acls_are_off()
            || self
                .fallback_grants
                .lock()
                .is_some_and(|it| it.sees_all() && it.every_namespace)
    }

    pub fn sees_all_in(&self, scope: &Scope) -> bool {
        match scope.namespace {
            // A token's rules stop at its partition.
            _ if scope.partition.is_some() => self.acls_are_off(),
            Some(_) => self.sees_every_namespace(),
            None => self.sees_all(),
        }
    }

    pub fn is_enterprise(&self) -> bool {
        self.identity().is_some_and(|it| it.enterprise)
    }

    /// Members' agents are dialled afresh from now on.
    pub fn forget_member_agents(&self) {
        self.member_agents.clear();
    }

    /// The agent at a member's address. This is the only way to dial anything
    /// but the upstream with a token of the shim's.
    pub fn agent_at(&self, address: IpAddr) -> Client {
        self.member_agents
            .entry(address)
            .or_insert_with(|| (self.dial)(address).in_cluster_of(&self.agent))
            .clone()
    }
}
