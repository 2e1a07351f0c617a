//! Keeps track of the upstream: who it is, how many connections it takes, and
//! what the fallback token may do there.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::sleep;

use crate::cluster::TokenHealth;
use crate::consul::{Error, Token};
use crate::engine::Engine;

const LOOK_EVERY: Duration = Duration::from_secs(10);
const LOOK_WHILE_AWAY: Duration = Duration::from_millis(500);
/// The agent logs an error for every refusal.
const LOOK_WHILE_REFUSED: Duration = Duration::from_secs(60);
const IDENTIFY_TIMEOUT: Duration = Duration::from_secs(5);
const TIMEOUT: Duration = Duration::from_secs(2);

/// Told the agent's `limits.http_max_conns_per_client`, which is zero for none.
type OnLimit = Box<dyn Fn(usize) + Send + Sync>;

pub struct Monitor {
    engine: Arc<Engine>,
    on_limit: OnLimit,
    token_changes: watch::Receiver<Option<Token>>,
    pause: Duration,
    /// The last warning, so that each is logged once.
    complaint: Option<String>,
}

impl Monitor {
    pub fn new(engine: Arc<Engine>, on_limit: OnLimit) -> Self {
        let token_changes = engine.cluster.watch_fallback_token();
        Self {
            engine,
            on_limit,
            token_changes,
            pause: LOOK_WHILE_AWAY,
            complaint: None,
        }
    }

    pub(super) async fn run(mut self) {
        loop {
            sleep(LOOK_WHILE_AWAY).await;
            tokio::select! {
                biased;
                () = sleep(self.pause.saturating_sub(LOOK_WHILE_AWAY)) => {}
                Ok(()) = self.token_changes.changed() => {}
                () = self.engine.cluster.fallback_token_refused.notified() => {}
                () = self.engine.upstream_interrupted.notified() => {}
            }
            self.look().await;
        }
    }

    pub(super) async fn look(&mut self) {
        let identity = match self.engine.cluster.unchanged_identity() {
            Some(identity) => Ok(identity),
            None => self.engine.identify(None, IDENTIFY_TIMEOUT).await,
        };
        let complaint = match identity {
            Ok(identity) => {
                self.pause = LOOK_EVERY;
                if let Some(limit) = identity.connection_limit {
                    (self.on_limit)(limit);
                }
                let about_token = self.examine_access(identity.acls).await;
                self.engine
                    .cluster
                    .several_agents()
                    .map(|it| it.to_string())
                    .or(about_token)
            }
            Err(error) if error.is_withheld() => {
                let has_token = self.engine.cluster.fallback_token().is_some();
                self.pause = if has_token || !error.is_denial() {
                    LOOK_EVERY
                } else {
                    LOOK_WHILE_REFUSED
                };
                let agent = self.engine.cluster.agent.clone().within(TIMEOUT);
                let acls =
                    error.is_denial() || !agent.acls_are_off().await.is_ok_and(|are_off| are_off);
                self.engine.note_acls(acls);
                let about_name = format!(
                    "{error}, so the shim cannot learn its node's name until the agent has a check"
                );
                self.examine_access(acls)
                    .await
                    .or((!error.is_denial()).then_some(about_name))
            }
            Err(error) => {
                self.pause = LOOK_WHILE_AWAY;
                Some(format!("the agent is not answering: {error}"))
            }
        };
        match &complaint {
            _ if complaint == self.complaint => {}
            Some(complaint) => tracing::warn!("{complaint}"),
            None => {
                tracing::info!("the agent is answering, and the shim has the access that it needs")
            }
        }
        self.complaint = complaint;
    }

    async fn examine_access(&mut self, acls_are_on: bool) -> Option<String> {
        if acls_are_on {
            return self.examine_token().await;
        }
        self.engine.cluster.set_fallback_token_health(TokenHealth {
            is_ok: true,
            expiry: None,
        });
        None
    }

    /// What is wrong with the fallback token, if anything.
    async fn examine_token(&mut self) -> Option<String> {
        let token = self.engine.cluster.fallback_token();
        let client = self
            .engine
            .cluster
            .agent
            .with_token(token.clone())
            .within(TIMEOUT);
        let grants = client
            .grants(self.engine.cluster.own_node().unwrap_or_default().as_str())
            .await;
        // An agent goes on trusting a deleted token for a while, and this asks the leader.
        let expiry = if token.is_some() && grants.is_ok() {
            client.token_expiry().await
        } else {
            Ok(None)
        };
        let grants = if let Err(error) = &expiry
            && error.is_denial()
        {
            Err(error.clone())
        } else {
            grants
        };
        if !grants.as_ref().is_err_and(|error| error.is_transient()) {
            self.engine
                .cluster
                .set_fallback_grants(grants.as_ref().ok().copied());
        }
        if token.is_none()
            || !grants
                .as_ref()
                .err()
                .or(expiry.as_ref().err())
                .is_some_and(|it| it.is_transient())
        {
            let is_ok = token.is_some() && grants.as_ref().is_ok_and(|it| it.lacking().is_empty());
            self.engine.cluster.set_fallback_token_health(TokenHealth {
                is_ok,
                expiry: expiry.ok().flatten(),
            });
        }
        let problem = match grants {
            _ if token.is_none() => {
                "the fallback token is missing, so dead tokens are not rescued and nothing is queued".to_owned()
            }
            Ok(grants) if grants.lacking().is_empty() => return None,
            Ok(grants) => format!("the fallback token is too weak: it lacks {}", grants.lacking().join(", ")),
            Err(error) if error.is_denial() => "the fallback token is dead: Consul does not know it".to_owned(),
            Err(error @ Error::Blocked(_)) => format!("the fallback token cannot be checked: {error}"),
            Err(error) => {
                self.pause = TIMEOUT;
                format!("the fallback token cannot be checked: {error}")
            }
        };
        Some(format!("ACLs are on and {problem}; run consul-shim doctor"))
    }
}
