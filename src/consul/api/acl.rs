//! Asks Consul about a token.

use std::sync::Arc;
use std::time::Duration;

use http::{Method, StatusCode};
use jiff::Timestamp;
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::time::Instant;

use super::catalog::path_with_name;
use crate::consul::client::{Call, parse};
use crate::consul::stack::AUTHORIZE;
use crate::consul::{Client, Error, Verdict, escape};
use crate::model::Scope;

/// The most that one call may ask.
const MAX_QUESTIONS: usize = 64;
/// Only a catch-all rule can apply to a namespace or service that nobody has made.
const UNUSED_NAME: &str = "0-consul-shim-probe";

pub type Question<'a> = (Resource, &'a str, Access);

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Resource {
    Agent,
    Key,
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
    /// The agent blocks the endpoint that says so. Its reads were tried, and the rest is assumed.
    pub is_estimated: bool,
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
        needs
            .into_iter()
            .filter_map(|(has, rule)| (!has).then_some(rule))
            .collect()
    }
}

#[derive(Clone, Copy)]
pub struct Expiry {
    pub at: Timestamp,
    /// Going by the agent's clock, which is the one that ends the token. `None` if its reply had no date.
    pub ends_at: Option<Instant>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Authorization {
    allow: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct TokenSelf {
    #[serde(rename = "AccessorID", default)]
    accessor: String,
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

    /// For a call that was denied. An agent that has lost its servers denies every token that it has not
    /// cached, so this fails with that cause, if it is the real one.
    pub async fn confirm_denial(&self) -> Result<(), Error> {
        match self
            .with_token(None)
            .read::<String>(Call::get("/v1/status/leader"))
            .await
        {
            Ok((leader, _)) if leader.is_empty() => {
                Err(Error::Unusable("the cluster has no leader".to_owned()))
            }
            Err(error) if error.is_transient() => Err(error),
            _ => Ok(()),
        }
    }

    pub async fn token_expiry(&self) -> Result<Option<Expiry>, Error> {
        let reply = self.accepted(token_self()).await?;
        let said_at = reply.date();
        let token: TokenSelf = parse(reply.0.into_body()).await?;
        let ends_at = |at: Timestamp| {
            let left = Duration::try_from(at.duration_since(said_at?)).unwrap_or_default();
            Instant::now().checked_add(left)
        };
        Ok(token.expiration_time.map(|at| Expiry {
            at,
            ends_at: ends_at(at),
        }))
    }

    /// It names the token, and is no secret.
    pub async fn token_accessor(&self) -> Result<String, Error> {
        Ok(self.read::<TokenSelf>(token_self()).await?.0.accessor)
    }

    /// Where Consul Enterprise applies this token's calls if they state nothing.
    pub async fn token_scope(&self) -> Result<Scope, Error> {
        let (
            TokenSelf {
                partition,
                namespace,
                ..
            },
            _,
        ) = self.read(token_self()).await?;
        Ok(Scope {
            datacenter: None,
            partition,
            namespace,
        })
    }

    pub async fn grants(&self, agent: &str) -> Result<Grants, Error> {
        let questions = [
            (Resource::Agent, agent, Access::Read),
            (Resource::Node, "", Access::Read),
            (Resource::Service, "", Access::Read),
            (Resource::Service, "", Access::Write),
        ];
        let elsewhere = self
            .clone()
            .in_scope(&Scope::of_namespace(UNUSED_NAME).over(self.scope.clone()));
        let every_namespace = self.stated_scope().namespace.is_none()
            || elsewhere
                .authorize(&[(Resource::Service, "", Access::Read)])
                .await?
                == [true];
        let answers = self.ask_or_try(&questions).await?;
        let [agent_read, node_read, service_read, service_write] =
            [0, 1, 2, 3].map(|it| answers[it] != Some(false));
        let is_estimated = answers.contains(&None);
        Ok(Grants {
            agent_read,
            node_read,
            service_read,
            service_write,
            every_namespace,
            is_estimated,
        })
    }

    /// One answer for each question, in order. What cannot be found out counts as denied.
    pub async fn authorize(&self, questions: &[Question<'_>]) -> Result<Vec<bool>, Error> {
        Ok(self
            .ask_or_try(questions)
            .await?
            .into_iter()
            .map(|answer| answer == Some(true))
            .collect())
    }

    /// It needs no token and no leader.
    pub async fn acls_are_off(&self) -> Result<bool, Error> {
        match self.call(Call::get("/v1/acl/token/self")).await {
            Err(Error::Blocked(_)) => Ok(false),
            reply => Ok(reply?.says_acls_are_off()),
        }
    }

    /// If the agent blocks the endpoint that answers them, each read is tried instead. A write cannot be.
    async fn ask_or_try(&self, questions: &[Question<'_>]) -> Result<Vec<Option<bool>>, Error> {
        let mut answers = Vec::with_capacity(questions.len());
        for batch in questions.chunks(MAX_QUESTIONS) {
            match self.ask(batch).await {
                Err(Error::Blocked(_)) => {
                    for question in batch {
                        answers.push(self.try_out(*question).await?);
                    }
                }
                allowed => answers.extend(allowed?.into_iter().map(Some)),
            }
        }
        Ok(answers)
    }

    async fn ask(&self, questions: &[Question<'_>]) -> Result<Vec<bool>, Error> {
        let to_json = |(resource, name, access): &Question<'_>| {
            self.scoped(json!({ "Resource": resource, "Segment": name, "Access": access }))
        };
        let call =
            Call::new(Method::POST, AUTHORIZE).json(&questions.iter().map(to_json).collect());
        match self
            .clone()
            .in_scope(&Scope::default())
            .read::<Vec<Authorization>>(call)
            .await
        {
            Ok((answers, _)) if answers.len() == questions.len() => {
                Ok(answers.iter().map(|it| it.allow).collect())
            }
            Ok(_) => Err(Error::Unusable(
                "it does not answer every question".to_owned(),
            )),
            Err(Error::Refused(reply)) if reply.says_acls_are_off() => {
                Ok(vec![true; questions.len()])
            }
            Err(error) => Err(error),
        }
    }

    async fn try_out(&self, question: Question<'_>) -> Result<Option<bool>, Error> {
        match question {
            (Resource::Service, name, Access::Read) => {
                let name = if name.is_empty() { UNUSED_NAME } else { name };
                let Some(path) = path_with_name("/v1/agent/health/service/name/", name) else {
                    return Ok(None);
                };
                let reply = self.call(Call::get(path)).await?;
                match reply.verdict() {
                    // Its status gives the service's health, or says that there is none.
                    _ if reply.0.body().starts_with(b"[") => Ok(Some(true)),
                    Verdict::Denied => Ok(Some(false)),
                    _ => Err(reply.into()),
                }
            }
            (Resource::Node, "", Access::Read) => {
                Ok(Some(self.members().await?.iter().next().is_some()))
            }
            (Resource::Node, name, Access::Read) => {
                let filter = format!("Node=={}", escape::literal(name));
                let nodes = self.list::<IgnoredAny>(
                    Call::get("/v1/catalog/nodes").with("filter", Some(&filter)),
                );
                Ok(Some(!nodes.await?.items.is_empty()))
            }
            _ => Ok(None),
        }
    }
}
