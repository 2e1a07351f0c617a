//! What the shim knows of the cluster: its own agent, the members, and how to reach them.

use std::collections::HashSet;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use dashmap::DashMap;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};

use super::{Client, Error, Grants, Identity, Member, Members, Token};
use crate::model::NodeName;

/// A member list older than this is read again before it is used.
const MEMBERS_MAX_AGE: Duration = Duration::from_millis(500);
const MEMBERS_TIMEOUT: Duration = Duration::from_secs(1);

pub struct Cluster {
    /// The upstream, with no token.
    pub agent: Client,
    pub agent_port: u16,
    fallback_token: watch::Receiver<Option<Token>>,
    identity: Mutex<Option<Arc<Identity>>>,
    fallback_grants: Mutex<Option<Grants>>,
    /// Held across the read, so that concurrent callers share one.
    members: tokio::sync::Mutex<Option<(Arc<Members>, Instant)>>,
    member_agents: DashMap<IpAddr, Client>,
}

impl Cluster {
    pub fn new(
        agent: Client,
        agent_port: u16,
        fallback_token: watch::Receiver<Option<Token>>,
        last_identity: Option<Identity>,
    ) -> Self {
        Self {
            agent,
            agent_port,
            fallback_token,
            identity: Mutex::new(last_identity.map(Arc::new)),
            fallback_grants: Mutex::default(),
            members: tokio::sync::Mutex::default(),
            member_agents: DashMap::new(),
        }
    }

    pub fn fallback_token(&self) -> Option<Token> {
        self.fallback_token.borrow().clone()
    }

    /// The upstream as it last described itself.
    pub fn identity(&self) -> Option<Arc<Identity>> {
        self.identity.lock().clone()
    }

    pub fn watch_fallback_token(&self) -> watch::Receiver<Option<Token>> {
        self.fallback_token.clone()
    }

    /// Asks the upstream who it is, with the caller's token if the fallback token will not do.
    pub async fn identify(&self, caller: Option<&Token>, limit: Duration) -> Result<Arc<Identity>, Error> {
        let tokens = self.fallback_token().into_iter().chain(caller.cloned());
        let identity = Arc::new(self.agent.with_any_token(tokens).within(limit).identity().await?);
        *self.identity.lock() = Some(identity.clone());
        Ok(identity)
    }

    /// Forgets an identity that says "ACLs off" once the agent shows otherwise.
    pub fn note_acls_on(&self) {
        self.identity.lock().take_if(|it| !it.acls);
    }

    pub fn own_node(&self) -> NodeName {
        self.identity().map(|it| it.node.clone()).unwrap_or_default()
    }

    pub fn acls_are_off(&self) -> bool {
        self.identity().is_some_and(|it| !it.acls)
    }

    pub fn set_fallback_grants(&self, grants: Option<Grants>) {
        *self.fallback_grants.lock() = grants;
    }

    /// Whether the shim's own lookups can be trusted to show everything.
    pub fn sees_all(&self) -> bool {
        self.acls_are_off() || self.fallback_grants.lock().is_some_and(Grants::sees_all)
    }

    /// The member list, as the fallback token sees it.
    pub async fn members(&self) -> Result<Arc<Members>, Error> {
        let members = timeout(MEMBERS_TIMEOUT, self.read_members()).await;
        members.unwrap_or(Err(Error::Timeout(MEMBERS_TIMEOUT)))
    }

    /// The members that a host name or address can mean. An agent that has
    /// restarted never hears of those that failed before, so the catalog stands in.
    pub async fn members_at(&self, host: &str) -> Result<Vec<Member>, Error> {
        let known: Vec<Member> = self.members().await?.at(host).into_iter().cloned().collect();
        if !known.is_empty() {
            return Ok(known);
        }
        let catalog = self.agent.with_any_token(self.fallback_token()).within(MEMBERS_TIMEOUT);
        // If the catalog cannot say, the host is no member, which is the safe answer.
        Ok(catalog.failed_members_at(host).await.unwrap_or_default())
    }

    async fn read_members(&self) -> Result<Arc<Members>, Error> {
        let mut cache = self.members.lock().await;
        if let Some((members, read_at)) = &*cache
            && read_at.elapsed() < MEMBERS_MAX_AGE
        {
            return Ok(members.clone());
        }
        let members = Arc::new(self.agent.with_any_token(self.fallback_token()).members().await?);
        let alive: HashSet<IpAddr> = members.iter().filter(|it| it.is_alive()).map(|it| it.addr).collect();
        self.member_agents.retain(|ip, _| alive.contains(ip));
        *cache = Some((members.clone(), Instant::now()));
        Ok(members)
    }

    /// Makes the next call to [`Self::members`] read the list afresh.
    pub fn doubt_members(&self) {
        // If the lock is taken, a fresh read is under way.
        if let Ok(mut cache) = self.members.try_lock() {
            *cache = None;
        }
    }

    /// Ends when gossip declares this member dead.
    pub async fn until_dead(&self, node: &NodeName) {
        loop {
            sleep(MEMBERS_MAX_AGE).await;
            if self.is_dead(node).await {
                return;
            }
        }
    }

    pub async fn is_dead(&self, node: &NodeName) -> bool {
        let members = self.members().await;
        members.is_ok_and(|all| all.named(node).is_some_and(|it| !it.is_alive()))
    }

    /// A member's agent. This is the only way to dial anything but the upstream
    /// with a token of the shim's.
    pub fn agent_of(&self, member: &Member) -> Client {
        if member.name == self.own_node() {
            return self.agent.clone();
        }
        let connect = || {
            let upstream = self.agent.pool();
            let address = upstream.address().peer(SocketAddr::new(member.addr, self.agent_port));
            Client::new(upstream.sibling(address))
        };
        self.member_agents.entry(member.addr).or_insert_with(connect).clone()
    }
}
