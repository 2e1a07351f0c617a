//! Makes calls to one agent, in one scope, with a deadline.

use std::collections::BTreeSet;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use bytes::Bytes;
use http::{Method, Request};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde_json::Value;
use strum::VariantArray;
use tokio::time::timeout;
use tower::ServiceExt;

use super::identity::Identity;
use super::request::TOKEN_HEADER;
use super::shared_reads::{Pace, ReadKey, SharedReads};
use super::stack::{self, CallOptions, Lane, Transport};
use super::{Check, Error, Listing, Node, Reply, ServiceEntry, Token, Verdict, escape};
use crate::cache::Cache;
use crate::live::Live;
use crate::model::{Id, Scope};
use crate::upstream::{Address, Epoch, NewConnection};

/// Anything larger would hold up other callers for a millisecond while it is parsed.
const MAX_INLINE_PARSE: usize = 128 * 1024;

/// The routes that a name follows. One that starts with another comes before it.
const NAMED_IN_PATH: [&str; 11] = [
    "/v1/agent/service/deregister/",
    "/v1/agent/service/",
    "/v1/agent/check/deregister/",
    "/v1/agent/health/service/id/",
    "/v1/agent/health/service/name/",
    "/v1/catalog/connect/",
    "/v1/catalog/node-services/",
    "/v1/catalog/service/",
    "/v1/health/node/",
    "/v1/health/service/",
    "/v1/kv/",
];

type OnDeadToken = Box<dyn Fn(&Token) + Send + Sync>;

#[derive(Clone)]
pub struct Client {
    pub(super) agent: Arc<Transports>,
    /// Tried in order while Consul objects to them. `None` sends no token.
    tokens: Vec<Option<Token>>,
    pub(super) scope: Scope,
    /// Fills in what `scope` leaves open. It is the same for every agent of a cluster.
    implied_scope: Arc<Mutex<Scope>>,
    /// How long to wait for a reply, if not for as long as the call may run.
    patience: Option<Duration>,
    uses_new_connections: bool,
    is_unhurried: bool,
}

pub(super) struct Transports {
    address: Address,
    direct: Transport,
    /// By lane.
    layered: Vec<Transport>,
    call_limit: Live<Duration>,
    /// Those that the agent's `block_endpoints` covered when they were last called.
    blocked: Mutex<BTreeSet<String>>,
    on_dead_token: OnceLock<OnDeadToken>,
    /// What it has said of itself, and in which of its starts.
    pub identity: Cache<(Identity, Epoch)>,
    /// As of its latest reply.
    pub epoch: Mutex<Epoch>,
    pub services: Arc<SharedReads<Listing<ServiceEntry>>>,
    pub checks: Arc<SharedReads<Listing<Check>>>,
    pub entries: Arc<SharedReads<Listing<Node>>>,
    pub searches: Arc<SharedReads<Listing<Node>>>,
    /// Whether it decodes paths twice.
    pub decodes_twice: Cache<bool>,
}

/// A path and its query, to which the scope is added when it is sent.
pub(super) struct Call {
    method: Method,
    target: String,
    body: Bytes,
}

impl Call {
    pub fn new(method: Method, path: impl Into<String>) -> Self {
        let target = path.into();
        let body = Bytes::new();
        Self {
            method,
            target,
            body,
        }
    }

    pub fn get(path: impl Into<String>) -> Self {
        Self::new(Method::GET, path)
    }

    pub fn json(self, body: &Value) -> Self {
        self.text(body.to_string())
    }

    pub fn text(self, body: String) -> Self {
        Self {
            body: body.into(),
            ..self
        }
    }

    pub fn with(mut self, name: &str, value: Option<&str>) -> Self {
        if let Some(value) = value {
            push_parameter(&mut self.target, name, value.as_bytes());
        }
        self
    }

    /// Its path, without the ID or name that may end it.
    fn endpoint(&self) -> &str {
        let path = self.target.split('?').next().unwrap_or_default();
        NAMED_IN_PATH
            .into_iter()
            .find(|route| path.starts_with(route))
            .unwrap_or(path)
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
    pub fn new(address: Address, direct: Transport, options: &CallOptions) -> Self {
        let agent = Transports {
            address,
            layered: Lane::VARIANTS
                .iter()
                .map(|lane| stack::layered(direct.clone(), *lane, options))
                .collect(),
            direct,
            call_limit: options.time_limit.clone(),
            blocked: Mutex::default(),
            on_dead_token: OnceLock::new(),
            identity: Cache::default(),
            epoch: Mutex::default(),
            services: SharedReads::new(Pace::Gathering),
            checks: SharedReads::new(Pace::Gathering),
            entries: SharedReads::new(Pace::Gathering),
            searches: SharedReads::new(Pace::rationed()),
            decodes_twice: Cache::default(),
        };
        Self {
            agent: Arc::new(agent),
            tokens: vec![None],
            scope: Scope::default(),
            implied_scope: Arc::default(),
            patience: None,
            uses_new_connections: false,
            is_unhurried: false,
        }
    }

    pub fn address(&self) -> &Address {
        &self.agent.address
    }

    pub fn with_token(&self, token: Option<Token>) -> Self {
        let tokens = vec![token];
        Self {
            tokens,
            ..self.clone()
        }
    }

    /// For lookups: uses the first of these that Consul accepts, and last of all none.
    pub fn with_any_token(&self, tokens: impl IntoIterator<Item = Token>) -> Self {
        let tokens = tokens.into_iter().map(Some).chain([None]).collect();
        Self {
            tokens,
            ..self.clone()
        }
    }

    pub fn in_scope(self, scope: &Scope) -> Self {
        let scope = scope.clone();
        Self { scope, ..self }
    }

    pub fn set_implied_scope(&self, scope: Scope) {
        *self.implied_scope.lock() = scope;
    }

    /// `listener` hears of each token that this agent calls dead, before the call goes on with another.
    pub fn on_dead_token(&self, listener: impl Fn(&Token) + Send + Sync + 'static) {
        self.agent.on_dead_token.get_or_init(|| Box::new(listener));
    }

    pub fn in_cluster_of(self, upstream: &Self) -> Self {
        Self {
            implied_scope: upstream.implied_scope.clone(),
            ..self
        }
    }

    pub(super) fn stated_scope(&self) -> Scope {
        self.scope.clone().over(self.implied_scope.lock().clone())
    }

    /// For the calls that take their scope from each item of their body, and not from the query.
    pub(super) fn scoped(&self, mut item: Value) -> Value {
        let Scope {
            partition,
            namespace,
            ..
        } = self.stated_scope();
        for (field, value) in [("Partition", partition), ("Namespace", namespace)] {
            if let Some(value) = value {
                item[field] = value.as_ref().into();
            }
        }
        item
    }

    pub fn within(self, patience: Duration) -> Self {
        Self {
            patience: Some(patience),
            ..self
        }
    }

    /// Unhurried work lets more askers gather for each shared read.
    pub fn unhurried_if(self, is_unhurried: bool) -> Self {
        Self {
            is_unhurried,
            ..self
        }
    }

    pub fn on_new_connections(self) -> Self {
        Self {
            uses_new_connections: true,
            ..self
        }
    }

    /// Sends a request exactly as it is, once and at once, and reads the whole reply.
    pub async fn relay(&self, request: Request<Bytes>) -> Result<Reply, Error> {
        self.send(
            &self.agent.direct,
            request,
            self.patience.unwrap_or_else(|| self.agent.call_limit.get()),
        )
        .await
    }

    pub(super) async fn call(&self, call: Call) -> Result<Reply, Error> {
        let mut tokens = self.tokens.iter();
        let mut token = tokens.next().and_then(Option::as_ref);
        let lane = &self.agent.layered[Lane::of(&call.method, &call.target) as usize];
        loop {
            let reply = self
                .send(lane, self.request(&call, token)?, self.patience_in_line())
                .await?;
            self.check_not_blocked(call.endpoint(), &reply)?;
            let verdict = reply.verdict();
            // Another datacenter does not know this one's local tokens.
            if verdict == Verdict::DeadToken
                && self.scope.datacenter.is_none()
                && let Some((listener, token)) = self.agent.on_dead_token.get().zip(token)
            {
                listener(token);
            }
            match (verdict, tokens.next()) {
                (Verdict::DeadToken | Verdict::Denied, Some(next)) => token = next.as_ref(),
                _ => return Ok(reply),
            }
        }
    }

    /// The endpoints that the shim has needed, and that the agent's `block_endpoints` covers.
    pub fn blocked_endpoints(&self) -> Vec<String> {
        self.agent.blocked.lock().iter().cloned().collect()
    }

    /// A blocked endpoint answers 403 as well, and says nothing about the token.
    fn check_not_blocked(&self, endpoint: &str, reply: &Reply) -> Result<(), Error> {
        let mut blocked = self.agent.blocked.lock();
        if !reply.is_blocked() {
            blocked.remove(endpoint);
            return Ok(());
        }
        if blocked.insert(endpoint.to_owned()) {
            let agent = self.address().to_string();
            tracing::warn!(
                agent,
                endpoint,
                "the agent's block_endpoints covers an endpoint that the shim uses"
            );
        }
        Err(Error::Blocked(endpoint.to_owned()))
    }

    /// A read of `list` that also serves whoever else is asking about it with the same token.
    pub(super) async fn shared<T, F>(
        &self,
        shared: &Arc<SharedReads<T>>,
        list: &str,
        id: &Id,
        read: impl Fn(Self, Vec<Id>) -> F + Clone + Send + 'static,
    ) -> Result<Arc<T>, Error>
    where
        T: Send + Sync + 'static,
        F: Future<Output = Result<T, Error>> + Send + 'static,
    {
        let mut tokens = self.tokens.iter().cloned();
        let patience = self.patience_in_line();
        let mut token = tokens.next().flatten();
        loop {
            let hash = token.as_ref().map(|token| blake3::hash(token.expose()));
            let topic = ReadKey {
                list: list.to_owned(),
                token: hash,
                scope: self.scope.clone(),
                is_unhurried: self.is_unhurried,
            };
            let client = Self {
                patience: None,
                ..self.with_token(token)
            };
            let read = read.clone();
            let asking = timeout(
                patience,
                shared.ask(topic, Some(id), move |ids| read(client.clone(), ids)),
            );
            match (
                asking.await.unwrap_or(Err(Error::Timeout(patience))),
                tokens.next(),
            ) {
                (Err(error), Some(next)) if error.is_denial() => token = next,
                (outcome, _) => return outcome,
            }
        }
    }

    pub(super) async fn accepted(&self, call: Call) -> Result<Reply, Error> {
        let reply = self.call(call).await?;
        if reply.verdict() == Verdict::Accepted {
            Ok(reply)
        } else {
            Err(reply.into())
        }
    }

    /// The reply's JSON, and whether Consul says that ACLs filtered it.
    pub(super) async fn read<T>(&self, call: Call) -> Result<(T, bool), Error>
    where
        T: DeserializeOwned + Send + 'static,
    {
        let reply = self.accepted(call).await?;
        let filtered = reply.is_filtered();
        Ok((parse(reply.0.into_body()).await?, filtered))
    }

    /// A read may have to wait for the one before it.
    fn patience_in_line(&self) -> Duration {
        self.patience
            .unwrap_or_else(|| self.agent.call_limit.get().saturating_mul(2))
    }

    async fn send(
        &self,
        transport: &Transport,
        request: Request<Bytes>,
        patience: Duration,
    ) -> Result<Reply, Error> {
        let outcome = timeout(patience, transport.clone().oneshot(request)).await;
        let outcome = outcome.unwrap_or(Err(Error::Timeout(patience)));
        self.note_exchange(&outcome);
        outcome
    }

    fn request(&self, call: &Call, token: Option<&Token>) -> Result<Request<Bytes>, Error> {
        let mut target = call.target.clone();
        let Scope {
            datacenter,
            partition,
            namespace,
        } = &self.stated_scope();
        for (name, value) in [
            ("dc", datacenter),
            ("partition", partition),
            ("ns", namespace),
        ] {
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

pub(super) async fn parse<T: DeserializeOwned + Send + 'static>(json: Bytes) -> Result<T, Error> {
    let inline = json.len() <= MAX_INLINE_PARSE;
    // serde's own message could quote a value, and some replies hold secrets.
    let parse = move || {
        let unexpected =
            |error: serde_json::Error| format!("unexpected JSON at column {}", error.column());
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
