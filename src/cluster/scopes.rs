//! Which namespace and partition Consul applies a call in.

use std::collections::HashMap;
use std::sync::OnceLock;
use std::time::Duration;

use parking_lot::Mutex;

use super::Cluster;
use crate::consul::{StatedScope, Token};
use crate::model::{DEFAULT, Scope};

const MAX_TOKENS: usize = 65_536;
const TIMEOUT: Duration = Duration::from_secs(1);

/// By a token's hash, its namespace and partition. They never change, and cannot be asked for once it is dead.
#[derive(Default)]
pub(super) struct TokenScopes {
    by_token: Mutex<HashMap<Option<blake3::Hash>, Scope>>,
    /// Whether Consul describes a token with a namespace, as only Enterprise does.
    have_namespaces: OnceLock<bool>,
}

/// An agent's endpoints default to the agent's partition, and the catalog's to the token's.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Endpoints {
    Agent,
    Catalog,
}

/// Consul could not say where the token belongs. This is what the call itself states.
pub struct UnknownScope(pub Scope);

impl Cluster {
    pub async fn scope_of(
        &self,
        stated: StatedScope,
        token: Option<&Token>,
        at: Endpoints,
    ) -> Result<Scope, UnknownScope> {
        let Some(identity) = self.identity() else {
            return self
                .scope_at_an_unknown_agent(stated.with_aliases, token)
                .await;
        };
        let has_aliases = identity.enterprise && !((1, 0)..(1, 16)).contains(&identity.release());
        let mut scope = if has_aliases {
            stated.with_aliases
        } else {
            stated.without_aliases
        };
        let own_partition = identity.partition.as_deref();
        scope.datacenter.take_if(|it| **it == *identity.datacenter);
        if at == Endpoints::Agent || own_partition.is_none() {
            scope
                .partition
                .get_or_insert_with(|| own_partition.unwrap_or(DEFAULT).into());
        }
        if identity.enterprise
            && identity.acls
            && (scope.namespace.is_none() || scope.partition.is_none())
        {
            match self.token_scope(token).await {
                Some(of_token) => scope = scope.over(of_token),
                None => return Err(UnknownScope(scope.simplified(own_partition))),
            }
        }
        scope.partition.get_or_insert_with(|| DEFAULT.into());
        Ok(scope.simplified(own_partition))
    }

    /// An agent need not say what it is to any token that the shim has. A call that leaves
    /// its namespace to its token must still be filed with one that states it.
    async fn scope_at_an_unknown_agent(
        &self,
        stated: Scope,
        token: Option<&Token>,
    ) -> Result<Scope, UnknownScope> {
        let have_namespaces = &self.token_scopes.have_namespaces;
        if self.acls() != Some(true) || have_namespaces.get() == Some(&false) {
            return Ok(stated);
        }
        let of_token = self.token_scope(token).await;
        if have_namespaces.get() != Some(&true) {
            return Ok(stated);
        }
        // The agent may have said what it is meanwhile, which sets this in full.
        if self.identity().is_none() {
            self.agent.set_implied_scope(Scope::of_namespace(DEFAULT));
        }
        let namespace = match (&stated.namespace, of_token) {
            (Some(namespace), _) => Some(namespace.clone()),
            (None, Some(of_token)) => of_token.namespace,
            (None, None) => return Err(UnknownScope(stated)),
        };
        Ok(Scope {
            namespace: namespace.filter(|name| **name != *DEFAULT),
            ..stated
        })
    }

    /// An operator can replace the agent's default token, which a call with no token uses.
    pub fn forget_default_token(&self) {
        self.token_scopes.by_token.lock().remove(&None);
    }

    async fn token_scope(&self, token: Option<&Token>) -> Option<Scope> {
        let hash = token.map(|it| blake3::hash(it.expose()));
        if let Some(known) = self.token_scopes.by_token.lock().get(&hash) {
            return Some(known.clone());
        }
        let scope = match self
            .agent
            .with_token(token.cloned())
            .within(TIMEOUT)
            .token_scope()
            .await
        {
            // Newer versions do not describe the anonymous token.
            Err(error) if token.is_none() && error.is_denial() => Scope::default(),
            Err(_) => return None,
            Ok(scope) => {
                self.token_scopes
                    .have_namespaces
                    .get_or_init(|| scope.namespace.is_some());
                scope
            }
        };
        let mut known = self.token_scopes.by_token.lock();
        if known.len() >= MAX_TOKENS {
            known.clear();
        }
        known.insert(hash, scope.clone());
        Some(scope)
    }
}
