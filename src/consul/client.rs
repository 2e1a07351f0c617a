//! Makes calls to one agent, in one scope, with a deadline.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::{Method, Request};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use tokio::time::{Instant, timeout};
use tower::ServiceExt;

use super::request::TOKEN_HEADER;
use super::stack::{self, Transport};
use super::{Error, Reply, Token, Verdict, escape};
use crate::model::Scope;
use crate::upstream::{Address, NewConnection};

/// Anything larger would hold up other callers for a millisecond while it is parsed.
const MAX_INLINE_PARSE: usize = 128 * 1024;

#[derive(Clone)]
pub struct Client {
    pub(super) agent: Arc<Agent>,
    /// Tried in order while Consul objects to them. `None` sends no token.
    tokens: Vec<Option<Token>>,
    pub(super) scope: Scope,
    /// How long to wait for a reply, if not for as long as the call may run.
    patience: Option<Duration>,
    uses_new_connections: bool,
}

pub(super) struct Agent {
    address: Address,
    direct: Transport,
    layered: Transport,
    call_limit: Duration,
    /// Whether it decodes paths twice, and when that was found out.
    pub decodes_twice: Mutex<Option<(bool, Instant)>>,
}

/// A path and its query, to which the scope is added when it is sent.
pub(super) struct Call {
    method: Method,
    target: String,
    body: Bytes,
}

impl Call {
    pub fn new(method: Method, path: impl Into<String>) -> Self {
        let (target, body) = (path.into(), Bytes::new());
        Self { method, target, body }
    }

    pub fn get(path: impl Into<String>) -> Self {
        Self::new(Method::GET, path)
    }

    pub fn json(self, body: &serde_json::Value) -> Self {
        let body = body.to_string().into();
        Self { body, ..self }
    }

    pub fn with(mut self, name: &str, value: Option<&str>) -> Self {
        if let Some(value) = value {
            push_parameter(&mut self.target, name, value.as_bytes());
        }
        self
    }

    /// Asks the leader, so that it fails rather than answer from stale data.
    pub fn consistent(self) -> Self {
        self.with("consistent", Some(""))
    }
}

fn push_parameter(target: &mut String, name: &str, value: &[u8]) {
    target.push(if target.contains('?') { '&' } else { '?' });
    target.extend([name, "=", &escape::url(value)]);
}

impl Client {
    /// Any one call may run for `call_limit`.
    pub fn new(address: Address, direct: Transport, call_limit: Duration) -> Self {
        let layered = stack::layered(direct.clone(), call_limit);
        Self {
            agent: Arc::new(Agent { address, direct, layered, call_limit, decodes_twice: Mutex::default() }),
            tokens: vec![None],
            scope: Scope::default(),
            patience: None,
            uses_new_connections: false,
        }
    }

    pub fn address(&self) -> &Address {
        &self.agent.address
    }

    pub fn with_token(&self, token: Option<Token>) -> Self {
        let tokens = vec![token];
        Self { tokens, ..self.clone() }
    }

    /// For lookups: uses the first of these that Consul accepts, and last of all none.
    pub fn with_any_token(&self, tokens: impl IntoIterator<Item = Token>) -> Self {
        let tokens = tokens.into_iter().map(Some).chain([None]).collect();
        Self { tokens, ..self.clone() }
    }

    pub fn in_scope(self, scope: &Scope) -> Self {
        let scope = scope.clone();
        Self { scope, ..self }
    }

    pub fn within(self, patience: Duration) -> Self {
        Self { patience: Some(patience), ..self }
    }

    pub fn on_new_connections(self) -> Self {
        Self { uses_new_connections: true, ..self }
    }

    /// Sends a request exactly as it is, once and at once, and reads the whole reply.
    pub async fn relay(&self, request: Request<Bytes>) -> Result<Reply, Error> {
        send(&self.agent.direct, request, self.patience.unwrap_or(self.agent.call_limit)).await
    }

    pub(super) async fn call(&self, call: Call) -> Result<Reply, Error> {
        let mut tokens = self.tokens.iter();
        let mut token = tokens.next().and_then(Option::as_ref);
        // A read may have to wait for the one before it.
        let patience = self.patience.unwrap_or(self.agent.call_limit.saturating_mul(2));
        loop {
            let reply = send(&self.agent.layered, self.request(&call, token)?, patience).await?;
            match (reply.verdict(), tokens.next()) {
                (Verdict::DeadToken | Verdict::Denied, Some(next)) => token = next.as_ref(),
                _ => return Ok(reply),
            }
        }
    }

    /// The reply's JSON, and whether Consul says that ACLs filtered it.
    pub(super) async fn read<T>(&self, call: Call) -> Result<(T, bool), Error>
    where
        T: DeserializeOwned + Send + 'static,
    {
        let reply = self.call(call).await?;
        if reply.verdict() != Verdict::Accepted {
            return Err(reply.into());
        }
        let filtered = reply.is_filtered();
        Ok((parse(reply.0.into_body()).await?, filtered))
    }

    fn request(&self, call: &Call, token: Option<&Token>) -> Result<Request<Bytes>, Error> {
        let mut target = call.target.clone();
        let Scope { datacenter, partition, namespace } = &self.scope;
        for (name, value) in [("dc", datacenter), ("partition", partition), ("ns", namespace)] {
            if let Some(value) = value {
                push_parameter(&mut target, name, value.as_bytes());
            }
        }
        let mut request = Request::builder().method(call.method.clone());
        if self.uses_new_connections {
            request = request.extension(NewConnection);
        }
        if let Some(token) = token {
            match token.as_header() {
                Some(value) => request = request.header(TOKEN_HEADER, value),
                // Leaving it out would borrow the agent's default token.
                None => push_parameter(&mut target, "token", token.expose()),
            }
        }
        let request = request.uri(target).body(call.body.clone());
        request.map_err(|_| Error::Unaddressable)
    }
}

async fn send(transport: &Transport, request: Request<Bytes>, patience: Duration) -> Result<Reply, Error> {
    timeout(patience, transport.clone().oneshot(request)).await.unwrap_or(Err(Error::Timeout(patience)))
}

pub(super) async fn parse<T: DeserializeOwned + Send + 'static>(json: Bytes) -> Result<T, Error> {
    let inline = json.len() <= MAX_INLINE_PARSE;
    // serde's own message could quote a value, and some replies hold secrets.
    let parse = move || {
        let unexpected = |error: serde_json::Error| format!("unexpected JSON at column {}", error.column());
        serde_json::from_slice(&json).map_err(unexpected)
    };
    let parsed = if inline {
        parse()
    } else {
        let parsing = tokio::task::spawn_blocking(parse).await;
        parsing.unwrap_or_else(|error| Err(error.to_string()))
    };
    parsed.map_err(Error::Unusable)
}
