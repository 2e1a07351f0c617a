//! Asks Consul about a token.

use std::sync::Arc;

use http::{Method, StatusCode};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::client::Call;
use super::{Client, Error};
use crate::model::Scope;

/// The most that one call may ask.
const MAX_QUESTIONS: usize = 64;
/// Only a `namespace_prefix` rule can apply to a namespace that nobody has made.
const UNUSED_NAMESPACE: &str = "0-consul-shim-probe";

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Resource {
    Agent,
    Node,
    Service,
}

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Access {
    Read,
    Write,
}

/// What a token may do to any name, going by its catch-all rules.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Grants {
    pub agent_read: bool,
    pub node_read: bool,
    pub service_read: bool,
    pub service_write: bool,
    /// It may read services beyond the namespace that it was asked about, or there are no namespaces.
    pub every_namespace: bool,
}

impl Grants {
    pub fn sees_all(self) -> bool {
        self.node_read && self.service_read
    }

    /// The rules that a fallback token needs and this one lacks.
    pub fn lacking(self) -> Vec<&'static str> {
        let needs = [
            (self.agent_read, r#"agent_prefix "" read"#),
            (self.node_read, r#"node_prefix "" read"#),
            (self.service_write, r#"service_prefix "" write"#),
        ];
        needs.into_iter().filter_map(|(has, rule)| (!has).then_some(rule)).collect()
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Answer {
    allow: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct TokenSelf {
    expiration_time: Option<Timestamp>,
    partition: Option<Arc<str>>,
    namespace: Option<Arc<str>>,
}

fn token_self() -> Call {
    Call::get("/v1/acl/token/self").consistent()
}

impl Client {
    /// Whether the leader says that the token does not exist. An agent that
    /// has lost its servers says so of valid tokens too.
    pub async fn token_is_dead(&self) -> Result<bool, Error> {
        let reply = self.call(token_self()).await?;
        let not_found = reply.0.body().trim_ascii_end().ends_with(b"ACL not found");
        match reply.0.status() {
            StatusCode::OK => Ok(false),
            StatusCode::FORBIDDEN if not_found => Ok(true),
            _ => Err(reply.into()),
        }
    }

    pub async fn token_expiry(&self) -> Result<Option<Timestamp>, Error> {
        Ok(self.read::<TokenSelf>(token_self()).await?.0.expiration_time)
    }

    /// Where Consul Enterprise applies this token's calls if they state nothing.
    pub async fn token_scope(&self) -> Result<Scope, Error> {
        let (TokenSelf { partition, namespace, .. }, _) = self.read(token_self()).await?;
        Ok(Scope { datacenter: None, partition, namespace })
    }

    pub async fn grants(&self, agent: &str) -> Result<Grants, Error> {
        let questions = [
            (Resource::Agent, agent, Access::Read),
            (Resource::Node, "", Access::Read),
            (Resource::Service, "", Access::Read),
            (Resource::Service, "", Access::Write),
        ];
        let elsewhere = self.clone().in_scope(&Scope::of_namespace(UNUSED_NAMESPACE).over(self.scope.clone()));
        let every_namespace = self.stated_scope().namespace.is_none()
            || elsewhere.authorize(&[(Resource::Service, "", Access::Read)]).await? == [true];
        match self.authorize(&questions).await?[..] {
            [agent_read, node_read, service_read, service_write] => {
                Ok(Grants { agent_read, node_read, service_read, service_write, every_namespace })
            }
            _ => Err(Error::Unusable("it does not answer every question".to_owned())),
        }
    }

    /// One answer for each question, in order.
    pub async fn authorize(&self, questions: &[(Resource, &str, Access)]) -> Result<Vec<bool>, Error> {
        let mut allowed = Vec::with_capacity(questions.len());
        for batch in questions.chunks(MAX_QUESTIONS) {
            let body = batch
                .iter()
                .map(|(resource, name, access)| {
                    self.scoped(json!({ "Resource": resource, "Segment": name, "Access": access }))
                })
                .collect();
            let call = Call::new(Method::POST, "/v1/internal/acl/authorize").json(&body);
            let (answers, _) = self.clone().in_scope(&Scope::default()).read::<Vec<Answer>>(call).await?;
            allowed.extend(answers.iter().map(|answer| answer.allow));
        }
        Ok(allowed)
    }
}
