//! Keeps track of the upstream: who it is, how many connections it takes, and
//! what the fallback token may do there.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::sleep;

use crate::consul::{Cluster, Identity, Token};
use crate::store::{LastAgent, Store};

const LOOK_EVERY: Duration = Duration::from_secs(10);
const LOOK_WHILE_AWAY: Duration = Duration::from_millis(500);
/// The agent logs an error for every refusal.
const LOOK_WHILE_REFUSED: Duration = Duration::from_secs(60);
const TIMEOUT: Duration = Duration::from_secs(2);

pub struct Monitor {
    cluster: Arc<Cluster>,
    store: Arc<Store>,
    /// Unset when a setting overrides the agent's limit. Otherwise the most that descriptors allow.
    learned_limit_ceiling: Option<usize>,
    token_changes: watch::Receiver<Option<Token>>,
    pause: Duration,
    /// The last warning, so that each is logged once.
    complaint: Option<String>,
}

impl From<LastAgent> for Identity {
    fn from(last: LastAgent) -> Self {
        let LastAgent { node, node_id, datacenter, enterprise, acls } = last;
        Self { node, node_id, datacenter, enterprise, acls, version: String::new(), connection_limit: None }
    }
}

impl From<&Identity> for LastAgent {
    fn from(identity: &Identity) -> Self {
        let Identity { node, node_id, datacenter, enterprise, acls, .. } = identity.clone();
        Self { node, node_id, datacenter, enterprise, acls }
    }
}

impl Monitor {
    pub fn new(cluster: Arc<Cluster>, store: Arc<Store>, learned_limit_ceiling: Option<usize>) -> Self {
        let token_changes = cluster.watch_fallback_token();
        Self { cluster, store, learned_limit_ceiling, token_changes, pause: LOOK_WHILE_AWAY, complaint: None }
    }

    pub(super) async fn run(mut self) {
        loop {
            tokio::select! {
                () = sleep(self.pause) => {}
                Ok(()) = self.token_changes.changed() => {}
            }
            self.look().await;
        }
    }

    pub async fn look(&mut self) {
        let complaint = match self.cluster.identify(None, TIMEOUT).await {
            Ok(identity) => {
                self.pause = LOOK_EVERY;
                self.adopt_limit(&identity);
                if identity.acls { self.examine_token().await } else { None }
            }
            Err(error) if error.is_denial() => {
                self.pause = if self.cluster.fallback_token().is_some() { LOOK_EVERY } else { LOOK_WHILE_REFUSED };
                self.cluster.note_acls_on();
                self.examine_token().await
            }
            Err(error) => {
                self.pause = LOOK_WHILE_AWAY;
                Some(format!("the agent is not answering: {error}"))
            }
        };
        self.store.set_last_agent(self.cluster.identity().as_deref().map(LastAgent::from));
        match &complaint {
            _ if complaint == self.complaint => {}
            Some(complaint) => tracing::warn!("{complaint}"),
            None => tracing::info!("the agent is answering, and the shim has the access that it needs"),
        }
        self.complaint = complaint;
    }

    fn adopt_limit(&self, identity: &Identity) {
        if let (Some(ceiling), Some(limit)) = (self.learned_limit_ceiling, identity.connection_limit) {
            self.cluster.agent.pool().set_limit(if limit == 0 { ceiling } else { limit.min(ceiling) });
        }
    }

    /// What is wrong with the fallback token, if anything.
    async fn examine_token(&mut self) -> Option<String> {
        let token = self.cluster.fallback_token();
        let client = self.cluster.agent.with_token(token.clone()).within(TIMEOUT);
        let grants = client.grants(self.cluster.own_node().as_str()).await;
        if !grants.as_ref().is_err_and(|error| error.is_transient()) {
            self.cluster.set_fallback_grants(grants.as_ref().ok().copied());
        }
        let problem = match grants {
            _ if token.is_none() => {
                "the fallback token is missing, so dead tokens are not rescued and nothing is queued".to_owned()
            }
            Ok(grants) if grants.lacking().is_empty() => return None,
            Ok(grants) => format!("the fallback token is too weak: it lacks {}", grants.lacking().join(", ")),
            Err(error) if error.is_denial() => "the fallback token is dead: Consul does not know it".to_owned(),
            Err(error) => {
                self.pause = TIMEOUT;
                format!("the fallback token cannot be checked: {error}")
            }
        };
        Some(format!("ACLs are on and {problem}; run consul-shim doctor"))
    }
}
