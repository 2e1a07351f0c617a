//! Reads which services and checks a caller's register is about.

use std::slice;

use super::{CallersWrite, node_key_of, restores, scope_of, sender_of};
use crate::body::Body;
use crate::cluster::Endpoints;

use crate::consul::write::{self, NewCheck, NewService, Registration};
use crate::consul::{self, Token};
use crate::engine::{CallersRequest, Engine, LOOK_TIMEOUT, Responder};
use crate::model::{Id, Instance, Key, Kind};
use crate::rules::records::register::{self, NewInstance, Register, RegisterItem};
use crate::rules::restore::definitions::Stated;
use crate::rules::{Caller, NodeRoute};
use crate::store::Definition;

/// `also_dead` are the other dead members that have had the address which the call is for.
pub(super) async fn handle(
    engine: &Engine,
    route: &NodeRoute,
    also_dead: Vec<NodeRoute>,
    call: CallersWrite,
    caller: Caller,
    responder: Responder,
) {
    let body = Registration::read(&call.route, call.request.body());
    let at_agent = call.route.registers_at_agent();
    let endpoints = if at_agent.is_some() {
        Endpoints::Agent
    } else {
        Endpoints::Catalog
    };
    let in_body = body
        .as_ref()
        .map(|body| body.scope.clone())
        .unwrap_or_default();
    let (scope, is_scope_unknown) = scope_of(engine, &call, &in_body, endpoints).await;
    let node = body.as_ref().and_then(|body| body.node.as_ref());
    let node_key = node.map_or(route.key.clone(), |node| node_key_of(engine, &scope, node));
    let key_of = |kind: Kind, id: &Id| Key::new(&scope, &node_key, kind, id);

    let mut items = match (&body, at_agent) {
        (Some(body), _) => items_in(engine, body, caller, key_of),
        (None, Some(kind)) => {
            let possible = write::possible_ids(call.request.body());
            possible
                .iter()
                .map(|id| RegisterItem::undefined(key_of(kind, id)))
                .collect()
        }
        (None, None) => Vec::new(),
    };
    let keys: Vec<Key> = items.iter().map(|item| item.key.clone()).collect();
    for member in &also_dead {
        items.extend(
            keys.iter()
                .map(|key| RegisterItem::undefined(key.on(&member.key))),
        );
    }
    if is_scope_unknown {
        items = engine.read(|tables| register::in_any_scope(tables, &items));
    }

    let mut definitions = Stated {
        replaces_checks: consul::replaces_checks(call.request.uri()),
        ..Stated::default()
    };
    match body.as_ref().filter(|_| !is_scope_unknown) {
        Some(body) => state_definitions(engine, body, caller, key_of, &mut definitions),
        None => definitions.services.extend(
            items
                .iter()
                .filter(|item| item.key.kind == Kind::Service)
                .map(|item| (item.key.clone(), None)),
        ),
    }
    let registered: Vec<(Key, Instance)> = items
        .iter()
        .filter_map(|item| Some((item.key.clone(), item.new.as_ref()?.instance.clone())))
        .collect();
    let checks = body
        .filter(|_| !is_scope_unknown)
        .map(|body| body.checks)
        .unwrap_or_default();
    let token = call.token.clone();
    let define_checks = async move |mut register: Register| {
        for check in &checks {
            let name = service_name_of(engine, route, &register, check, token.as_ref()).await;
            let is_that_check = |item: &&mut RegisterItem| {
                item.key.kind == Kind::Check && item.key.id == check.body.id
            };
            if let (Some(name), Some(item)) = (name, register.items.iter_mut().find(is_that_check))
            {
                item.new = Some(NewInstance {
                    instance: Instance::named(check.body.id.clone(), &name),
                    tags: Vec::new(),
                    token: caller.token,
                    check_settle_times: write::settle_times(slice::from_ref(&check.body)),
                });
            }
        }
        register
    };
    let register = Register {
        caller,
        address: call.sender.address,
        at_agent: at_agent.is_some(),
        items,
        definitions,
    };
    let sender = sender_of(&call, caller);
    let token = call.token.clone();
    let request = CallersRequest {
        request: call.request,
        token: call.token,
        agent: route.agent,
    };
    let answer = engine
        .register(route, request, register, define_checks)
        .await;
    let orders = match answer.is_success() {
        true => restores::called_for(engine, &registered, token, sender),
        false => Vec::new(),
    };
    Box::pin(restores::carry_out(engine, &orders, answer, responder)).await;
}

fn state_definitions(
    engine: &Engine,
    body: &Registration,
    caller: Caller,
    key_of: impl Fn(Kind, &Id) -> Key,
    stated: &mut Stated,
) {
    for service in &body.services {
        let NewService {
            instance,
            tags,
            place,
            checks,
            ..
        } = service;
        let kept = Body {
            checks: checks.clone(),
            ..service.body.clone()
        };
        let registrant = engine.fingerprint(service.token.as_ref()).or(caller.token);
        let definition = Definition {
            // With ACLs off Consul has judged no token.
            registrant: registrant.filter(|_| !engine.cluster.acls_are_off()),
            ..Definition::new(instance.clone(), tags.clone(), *place, kept, engine.now())
        };
        stated
            .services
            .push((key_of(Kind::Service, &instance.id), Some(definition)));
    }
    let of_a_service = |check: &NewCheck| {
        Some((
            key_of(Kind::Service, check.service_id.as_ref()?),
            check.body.clone(),
        ))
    };
    stated
        .checks
        .extend(body.checks.iter().filter_map(of_a_service));
}

fn items_in(
    engine: &Engine,
    body: &Registration,
    caller: Caller,
    key_of: impl Fn(Kind, &Id) -> Key,
) -> Vec<RegisterItem> {
    let services = body.services.iter().map(|service| RegisterItem {
        key: key_of(Kind::Service, &service.instance.id),
        new: Some(NewInstance {
            instance: service.instance.clone(),
            tags: service.tags.clone(),
            token: engine.fingerprint(service.token.as_ref()).or(caller.token),
            check_settle_times: write::settle_times(&service.checks),
        }),
    });
    // A service brings its checks back, which cancels their removals too.
    let of_services = body.services.iter().flat_map(|service| &service.checks);
    let checks = of_services
        .chain(body.checks.iter().map(|check| &check.body))
        .map(|check| RegisterItem::undefined(key_of(Kind::Check, &check.id)));
    services.chain(checks).collect()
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
            .and_then(|it| it.new.as_ref());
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
        .client_with(token.cloned(), route.agent?, &service.scope)
        .within(LOOK_TIMEOUT);
    Some(reader.agent_check(&check.body.id).await.ok()??.name)
}
