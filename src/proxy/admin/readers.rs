//! Who may read `status` and `history`, which tell of any service on any node.

use std::time::Duration;

use crate::consul::{self, Access, Client, Question, Resource, Token};
use crate::engine::Engine;
use crate::model::Names;
use crate::proxy::respond::Refusal;

const TIMEOUT: Duration = Duration::from_secs(2);

pub(super) enum Reader {
    /// ACLs are off, or it holds the shim's own token. This works while Consul is down.
    Trusted,
    /// Its catch-all rules let it read services and nodes.
    WithToken(Client),
}

impl Reader {
    pub async fn admit(engine: &Engine, token: Option<Token>) -> Result<Self, Refusal> {
        let cluster = &engine.cluster;
        // Keyed hashes are compared, so the time that it takes says nothing about the secret.
        let fingerprint = engine.fingerprint(token.as_ref());
        let is_shims_own = fingerprint.is_some()
            && fingerprint == engine.fingerprint(cluster.fallback_token().as_ref());
        let consul = cluster.agent.with_token(token).within(TIMEOUT);
        // The agent may have restarted with ACLs since the shim last asked. One that is away keeps its last word.
        if is_shims_own || cluster.acls_are_off() && consul.acls_are_off().await.unwrap_or(true) {
            return Ok(Self::Trusted);
        }
        let grants = consul.grants("").await.map_err(refusal_for)?;
        if grants.sees_all() && grants.every_namespace {
            Ok(Self::WithToken(consul))
        } else {
            Err(Refusal::NeedsReader)
        }
    }

    /// A `deny` rule can hide one name from a token that reads all others.
    pub async fn check(&self, names: &Names) -> Result<(), Refusal> {
        let Self::WithToken(consul) = self else {
            return Ok(());
        };
        let services = names
            .services
            .iter()
            .map(|name| (Resource::Service, name.as_str(), Access::Read));
        let nodes = names
            .nodes
            .iter()
            .map(|name| (Resource::Node, name.as_str(), Access::Read));
        let questions: Vec<Question<'_>> = services.chain(nodes).collect();
        let answers = consul.authorize(&questions).await.map_err(refusal_for)?;
        if answers.contains(&false) {
            Err(Refusal::NeedsReader)
        } else {
            Ok(())
        }
    }
}

fn refusal_for(error: consul::Error) -> Refusal {
    if error.is_denial() {
        Refusal::NeedsReader
    } else {
        Refusal::CannotJudgeReader(Box::new(error))
    }
}
