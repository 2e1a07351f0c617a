//! A caller's register or deregister.

use std::sync::Arc;

use bytes::Bytes;
use http::Request;

use crate::cluster::{Endpoints, UnknownScope};
use crate::consul::write::{self, CatalogDeregistration, NewCheck, Registration, Route};
use crate::consul::{Access, Member, NodeState, Resource, StatedScope, Token, Verdict};
use crate::engine::{Answer, CallersRequest, Engine, LOOK_TIMEOUT, Outcome, Responder};
use crate::model::{Id, Instance, Key, Kind, NodeKey, NodeName, Scope};
use crate::rules::records::register::{self, Definition, Item, Register};
use crate::rules::removal::owners;
use crate::rules::{Caller, Intent, NodeRoute, Origin, Reason};
use crate::store::departures::Departure;
use crate::store::{Fingerprint, Sender};

/// A register or deregister, as the caller sent it.
pub struct Call {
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
pub async fn handle(engine: &Arc<Engine>, call: Call, responder: Responder) {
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
                    let (node_key, is_own) = (
                        node_key_of(engine, &scope, &node),
                        scope.is_local() && route.name.as_ref() == Some(&node),
                    );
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
            return answer(
                responder,
                register(engine, &route, routes.collect(), call, caller)
                    .await
                    .into(),
            );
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

fn sender_of(call: &Call, caller: Caller) -> Option<Arc<Sender>> {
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
async fn routes_of(engine: &Engine, call: &Call) -> Vec<NodeRoute> {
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
async fn scope_of(engine: &Engine, call: &Call, in_body: &Scope, at: Endpoints) -> (Scope, bool) {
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
    call: Call,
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
            let (node, dry_run) = (node.as_str(), policy.dry_run);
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

async fn register(
    engine: &Engine,
    route: &NodeRoute,
    also_dead: Vec<NodeRoute>,
    call: Call,
    caller: Caller,
) -> Answer {
    let body = Registration::read(&call.route, call.request.body());
    let at = if call.route.registers_at_agent().is_some() {
        Endpoints::Agent
    } else {
        Endpoints::Catalog
    };
    let in_body = body.as_ref().map(|it| it.scope.clone()).unwrap_or_default();
    let (scope, is_scope_unknown) = scope_of(engine, &call, &in_body, at).await;
    let node = body.as_ref().and_then(|it| it.node.as_ref());
    let node_key = node.map_or(route.key.clone(), |node| node_key_of(engine, &scope, node));
    let item = |kind: Kind, id: &Id, definition: Option<Definition>| Item {
        key: Key::new(&scope, &node_key, kind, id),
        definition,
    };
    let mut items = Vec::new();
    for new in body.iter().flat_map(|it| &it.services) {
        let (token, check_settle_times) = (
            engine.fingerprint(new.token.as_ref()).or(caller.token),
            new.check_settle_times.clone(),
        );
        items.push(item(
            Kind::Service,
            &new.instance.id,
            Some(Definition {
                instance: new.instance.clone(),
                tags: new.tags.clone(),
                token,
                check_settle_times,
            }),
        ));
    }
    items.extend(
        body.iter()
            .flat_map(|it| &it.checks)
            .map(|new| item(Kind::Check, &new.id, None)),
    );
    if let (None, Some(kind)) = (&body, call.route.registers_at_agent()) {
        items.extend(
            write::possible_ids(call.request.body())
                .iter()
                .map(|id| item(kind, id, None)),
        );
    }
    let on_others = also_dead.iter().flat_map(|route| {
        items.iter().map(|it| Item {
            key: it.key.on(&route.key),
            definition: None,
        })
    });
    items.extend(on_others.collect::<Vec<_>>());

    if is_scope_unknown {
        items = engine.read(|tables| register::in_any_scope(tables, &items));
    }

    let register = Register {
        caller,
        at_agent: at == Endpoints::Agent,
        items,
    };
    let checks = body
        .filter(|_| !is_scope_unknown)
        .map(|it| it.checks)
        .unwrap_or_default();
    let token = call.token.clone();
    let name_checks = async move |mut register: Register| {
        for new in &checks {
            let name = service_name_of(engine, route, &register, new, token.as_ref()).await;
            let definition = name.map(|name| Definition {
                instance: Instance::named(new.id.clone(), &name),
                tags: Vec::new(),
                token: caller.token,
                check_settle_times: new
                    .settle_time
                    .map(|time| (new.id.as_str().to_owned(), time))
                    .into_iter()
                    .collect(),
            });
            let item = register
                .items
                .iter_mut()
                .find(|it| it.key.kind == Kind::Check && it.key.id == new.id);
            item.into_iter()
                .zip([definition])
                .for_each(|(item, definition)| item.definition = definition);
        }
        register
    };
    engine
        .register(
            route,
            CallersRequest {
                request: call.request,
                token: call.token,
                agent: route.agent,
            },
            call.sender.address.into(),
            register,
            name_checks,
        )
        .await
}

/// The name that ACLs judge a check by: its service's, or none for a node's check.
async fn service_name_of(
    engine: &Engine,
    route: &NodeRoute,
    register: &Register,
    check: &NewCheck,
    token: Option<&Token>,
) -> Option<String> {
    let Some(service_id) = &check.service_id else {
        return Some(String::new());
    };
    let service = register.items.first()?.key.neighbour(service_id);
    if !register.at_agent {
        // The ledger is exact for a catalog register, whose service came in the same call or an earlier one.
        let in_call = register
            .items
            .iter()
            .find(|it| it.key == service)
            .and_then(|it| it.definition.as_ref());
        let registered = engine.read(|tables| {
            let record = tables.record(&service);
            let is_callers =
                record.ledger.is_some() && record.registrant() == register.caller.token;
            record.instance.clone().filter(|_| is_callers)
        });
        return in_call
            .map(|new| new.instance.name.clone())
            .or(registered.map(|instance| instance.name));
    }
    if token.is_none() {
        // Nothing will be vouched for, and the entry only keeps the check's interval.
        return Some(String::new());
    }
    let reader = engine
        .client(route.agent?)
        .with_token(token.cloned())
        .in_scope(&service.scope)
        .within(LOOK_TIMEOUT);
    Some(reader.agent_check(&check.id).await.ok()??.name)
}
