//! Asks Consul about a token.

use http::{Method, StatusCode};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::client::Call;
use super::{Client, Error};

/// The most that one call may ask.
const MAX_QUESTIONS: usize = 64;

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

    pub async fn grants(&self, agent: &str) -> Result<Grants, Error> {
        let questions = [
            (Resource::Agent, agent, Access::Read),
            (Resource::Node, "", Access::Read),
            (Resource::Service, "", Access::Read),
            (Resource::Service, "", Access::Write),
        ];
        match self.authorize(&questions).await?[..] {
            [agent_read, node_read, service_read, service_write] => {
                Ok(Grants { agent_read, node_read, service_read, service_write })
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
                .map(|(resource, name, access)| json!({ "Resource": resource, "Segment": name, "Access": access }))
                .collect();
            let call = Call::new(Method::POST, "/v1/internal/acl/authorize").json(&body);
            let (answers, _) = self.read::<Vec<Answer>>(call).await?;
            allowed.extend(answers.iter().map(|answer| answer.allow));
        }
        Ok(allowed)
    }
}
