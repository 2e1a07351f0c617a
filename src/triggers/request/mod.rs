//! A caller's register or deregister.

mod register;
mod restores;

use std::sync::Arc;

use bytes::Bytes;
use http::Request;

pub(super) use self::restores::RESTORES_BUDGET;
use crate::cluster::{Endpoints, UnknownScope};
use crate::consul::write::{CatalogDeregistration, Route};
use crate::consul::{Access, Member, NodeState, Resource, StatedScope, Token, Verdict};
use crate::engine::{Answer, CallersRequest, Engine, LOOK_TIMEOUT, Outcome, Responder};
use crate::model::{Key, NodeKey, NodeName, Scope};
use crate::rules::removal::owners;
use crate::rules::{Caller, Intent, NodeRoute, Origin, Reason};
use crate::store::departures::Departure;
use crate::store::{Fingerprint, Sender};

/// A register or deregister, as the caller sent it.
pub struct CallersWrite {
    pub route: Route,
    pub request: Request<Bytes>,
    pub token: Option<Token>,
    pub scope: StatedScope,
    /// The client's address and certificate, which with the token tell owners apart.
    pub origin: Vec<u8>,
    /// For the logs. Its token is filled in here.
    pub sender: Sender,
    /// Set in forward-proxy mode: the members at the address that it is for, or
    /// none for the upstream's. Several can only all be dead.
    pub forwarded_to: Option<Vec<Member>>,
    /// Its caller had given up before the shim started.
    pub is_abandoned: bool,
}

/// Answers through `responder`, and may go on working after that.
pub async fn handle(engine: &Arc<Engine>, call: CallersWrite, responder: Responder) {
    let mut routes = routes_of(engine, &call).await.into_iter();
    let route = routes.next().unwrap_or_else(|| engine.own_route());
    let gone_before = call.is_abandoned.then_some(engine.clock.started_at());
    let caller = Caller {
        gone_before,
        ..engine.caller(call.token.as_ref(), &call.origin)
    };
    let (key, named, origin, is_scope_unknown) = match &call.route {
        Route::Deregister(kind, id) => {
            let (scope, is_unknown) =
                scope_of(engine, &call, &Scope::default(), Endpoints::Agent).await;
            let origin = Origin::AgentCall {
                is_forwarded: call.forwarded_to.is_some(),
                also_dead: routes.collect(),
            };
            (
                Key::new(&scope, &route.key, *kind, id),
                route.clone(),
                origin,
                is_unknown,
            )
        }
        Route::DeregisterInCatalog => {
            match CatalogDeregistration::read(call.request.body()).filter(|_| route.agent.is_some())
            {
                Some(CatalogDeregistration {
                    scope,
                    node,
                    subject: Some((kind, id)),
                }) => {
                    let (scope, is_unknown) =
                        scope_of(engine, &call, &scope, Endpoints::Catalog).await;
                    let node_key = node_key_of(engine, &scope, &node);
                    let is_own = scope.is_local() && route.name.as_ref() == Some(&node);
                    let named = NodeRoute {
                        is_own,
                        ..NodeRoute::in_catalog(node_key, node, NodeState::Live)
                    };
                    (
                        Key::new(&scope, &named.key, kind, &id),
                        named,
                        Origin::CatalogCall,
                        is_unknown,
                    )
                }
                whole_node => {
                    return answer(
                        responder,
                        remove_node(engine, &route, whole_node, call, caller).await,
                    );
                }
            }
        }
        _ => {
            return register::handle(engine, &route, routes.collect(), call, caller, responder)
                .await;
        }
    };
    let intent = Intent {
        key,
        route: named,
        origin,
        caller: Caller {
            is_scope_unknown,
            ..caller
        },
        sender: sender_of(&call, caller),
        since: engine.now(),
    };
    // Boxed, so that a register does not carry the room for a repair.
    let request = CallersRequest {
        request: call.request,
        token: call.token,
        agent: route.agent,
    };
    Box::pin(engine.deregister(intent, request, responder)).await;
}

fn sender_of(call: &CallersWrite, caller: Caller) -> Option<Arc<Sender>> {
    Some(Arc::new(Sender {
        token: caller.token.map(Fingerprint::short),
        ..call.sender.clone()
    }))
}

fn answer(responder: Responder, outcome: Outcome) {
    // The caller may have hung up, which changes nothing.
    let _ = responder.send(outcome);
}

/// The members that a call is addressed to. There are none for the upstream.
async fn routes_of(engine: &Engine, call: &CallersWrite) -> Vec<NodeRoute> {
    let members = call.forwarded_to.as_deref().unwrap_or_default();
    let is_deregister = matches!(
        call.route,
        Route::Deregister(..) | Route::DeregisterInCatalog
    );
    if members.is_empty() && is_deregister && !engine.cluster.is_identified() {
        // Without a name, what needs one is skipped and says so.
        let _ = engine.identify(call.token.as_ref(), LOOK_TIMEOUT / 2).await;
    }
    members
        .iter()
        .map(|it| NodeRoute::of_member(it, &engine.agent_status()))
        .collect()
}

/// Where a call applies, and whether a part of that is unknown.
async fn scope_of(
    engine: &Engine,
    call: &CallersWrite,
    in_body: &Scope,
    at: Endpoints,
) -> (Scope, bool) {
    match engine
        .cluster
        .scope_of(call.scope.clone().under(in_body), call.token.as_ref(), at)
        .await
    {
        Ok(scope) => (scope, false),
        Err(UnknownScope(stated)) => (stated, true),
    }
}

fn node_key_of(engine: &Engine, scope: &Scope, node: &NodeName) -> NodeKey {
    if scope.is_local() {
        engine.cluster.node_key_of(node)
    } else {
        NodeKey::Node(node.clone())
    }
}

/// A body that the shim cannot read is Consul's to judge.
async fn remove_node(
    engine: &Engine,
    route: &NodeRoute,
    body: Option<CatalogDeregistration>,
    call: CallersWrite,
    caller: Caller,
) -> Outcome {
    if call.is_abandoned {
        tracing::warn!(
            "a node's deregister whose caller had gone was dropped, as the node may have newer instances"
        );
        return Answer::TooLate.into();
    }
    let departure = body.as_ref().map(|it| Departure {
        caller: sender_of(&call, caller),
        ..Departure::unverified(engine.clock.wall(), &it.node)
    });
    if let Some(CatalogDeregistration { scope, node, .. }) = body {
        let (scope, _) = scope_of(engine, &call, &scope, Endpoints::Catalog).await;
        let node_key = node_key_of(engine, &scope, &node);
        let policy = engine.policy.get();
        let lease = engine.read(|tables| {
            owners::leases_on_node(&policy, tables, &scope, &node_key, caller, engine.now())
        });
        if let Some(remaining) = lease {
            let node = node.as_str();
            let dry_run = policy.is_set_to_dry_run;
            tracing::info!(
                node,
                dry_run,
                "owner protection refuses to remove a node that has another caller's instances"
            );
            if !dry_run {
                let consul = engine
                    .cluster
                    .agent
                    .with_token(call.token)
                    .in_scope(&scope)
                    .within(LOOK_TIMEOUT);
                let may_learn_why = engine.cluster.acls_are_off()
                    || consul
                        .authorize(&[(Resource::Node, node, Access::Read)])
                        .await
                        .is_ok_and(|it| it == [true]);
                return match may_learn_why {
                    true => Outcome::skipped(Answer::Protected(remaining), Reason::OwnerProtected),
                    false => Answer::Denied.into(),
                };
            }
        }
    }
    let answer = engine.forward(route, call.request).await;
    if let (Some(departure), Answer::PassThrough(reply)) = (departure, &answer)
        && reply.verdict() == Verdict::Accepted
    {
        engine.journal.record(departure.into());
    }
    answer.into()
}
