//! A caller's register or deregister.

use std::sync::Arc;

use bytes::Bytes;
use http::Request;

use crate::consul::write::{self, CatalogDeregistration, NewCheck, Registration, Route};
use crate::consul::{Member, NodeState, Token};
use crate::engine::{Answer, Engine, LOOK_TIMEOUT, Outcome, Responder};
use crate::model::{Home, Id, Instance, Key, Kind, NodeName, Scope};
use crate::rules::register::{Definition, Item, Register};
use crate::rules::{Caller, Intent, Origin, Reason, Site, owners};

/// A register or deregister, as the caller sent it.
pub struct Call {
    pub route: Route,
    pub request: Request<Bytes>,
    pub token: Option<Token>,
    pub scope: Scope,
    /// The client's address and certificate, which with the token tell owners apart.
    pub origin: Vec<u8>,
    /// Set in forward-proxy mode: the members at the address that it is for, or
    /// none for the upstream's. Several can only all be dead.
    pub forwarded_to: Option<Vec<Member>>,
}

/// Answers through `responder`, and may go on working after that.
pub async fn handle(engine: &Arc<Engine>, call: Call, responder: Responder) {
    let mut sites = sites_of(engine, &call).await.into_iter();
    let (site, caller) =
        (sites.next().unwrap_or_else(|| engine.own_site()), engine.caller(call.token.as_ref(), &call.origin));
    let intent = |key: Key, site: Site, origin: Origin| Intent { key, site, origin, caller, since: engine.now() };
    let intent = match &call.route {
        Route::Deregister(kind, id) => {
            let origin = Origin::AgentCall { is_forwarded: call.forwarded_to.is_some(), also_dead: sites.collect() };
            intent(Key::new(&call.scope, &site.home, *kind, id), site.clone(), origin)
        }
        Route::DeregisterInCatalog => {
            match CatalogDeregistration::read(call.request.body()).filter(|_| site.agent.is_some()) {
                Some(CatalogDeregistration { scope, node, subject: Some((kind, id)) }) => {
                    let (scope, home) = place_in_catalog(engine, scope, &node, &call);
                    let is_own = scope.datacenter.is_none() && site.node.as_ref() == Some(&node);
                    let named = Site { is_own, ..Site::in_catalog(home, node, NodeState::Live) };
                    intent(Key::new(&scope, &named.home, kind, &id), named, Origin::CatalogCall)
                }
                whole_node => return answer(responder, remove_node(engine, &site, whole_node, call, caller).await),
            }
        }
        _ => return answer(responder, register(engine, &site, sites.collect(), call, caller).await.into()),
    };
    engine.deregister(intent, &site, (call.request, call.token), responder).await;
}

fn answer(responder: Responder, outcome: Outcome) {
    // The caller may have hung up, which changes nothing.
    let _ = responder.send(outcome);
}

/// The members that a call is addressed to. There are none for the upstream.
async fn sites_of(engine: &Engine, call: &Call) -> Vec<Site> {
    let members = call.forwarded_to.as_deref().unwrap_or_default();
    let is_deregister = matches!(call.route, Route::Deregister(..) | Route::DeregisterInCatalog);
    if members.is_empty() && is_deregister && !engine.cluster.is_identified() {
        // Without a name, what needs one is skipped and says so.
        let _ = engine.identify(call.token.as_ref(), LOOK_TIMEOUT / 2).await;
    }
    members.iter().map(|it| Site::of_member(it, &engine.standing())).collect()
}

/// Where a catalog write applies, with the upstream's own datacenter spelled one way.
fn place_in_catalog(engine: &Engine, stated: Scope, node: &NodeName, call: &Call) -> (Scope, Home) {
    let mut scope = stated.over(call.scope.clone());
    let own = engine.cluster.identity();
    scope.datacenter.take_if(|it| own.is_some_and(|own| own.datacenter == it.as_ref()));
    let home = if scope.datacenter.is_none() { engine.cluster.home_of(node) } else { Home::Node(node.clone()) };
    (scope, home)
}

/// A body that the shim cannot read is Consul's to judge.
async fn remove_node(
    engine: &Engine,
    site: &Site,
    body: Option<CatalogDeregistration>,
    call: Call,
    caller: Caller,
) -> Outcome {
    if let Some(CatalogDeregistration { scope, node, .. }) = body {
        let (scope, home) = place_in_catalog(engine, scope, &node, &call);
        let lease = engine
            .read(|tables| owners::leases_on_node((&engine.policy, tables), (&scope, &home), caller, engine.now()));
        if let Some(remaining) = lease {
            let (node, dry_run) = (node.as_str(), engine.policy.dry_run);
            tracing::info!(
                node,
                dry_run,
                "owner protection refuses to remove a node that has another caller's instances"
            );
            if !dry_run {
                return Outcome::skipped(Answer::Protected(remaining), Reason::OwnerProtected);
            }
        }
    }
    engine.forward(site, call.request).await.into()
}

async fn register(engine: &Engine, site: &Site, also_dead: Vec<Site>, call: Call, caller: Caller) -> Answer {
    let body = Registration::read(&call.route, call.request.body());
    let (scope, home) = match &body {
        Some(Registration { scope, node: Some(node), .. }) => place_in_catalog(engine, scope.clone(), node, &call),
        Some(body) => (body.scope.clone().over(call.scope.clone()), site.home.clone()),
        None => (call.scope.clone(), site.home.clone()),
    };
    let item = |kind: Kind, id: &Id, definition: Option<Definition>| Item {
        key: Key::new(&scope, &home, kind, id),
        definition,
    };
    let mut items = Vec::new();
    for new in body.iter().flat_map(|it| &it.services) {
        let (token, check_settle_times) =
            (engine.fingerprint(new.token.as_ref()).or(caller.token), new.check_settle_times.clone());
        items.push(item(
            Kind::Service,
            &new.instance.id,
            Some(Definition { instance: new.instance.clone(), token, check_settle_times }),
        ));
    }
    items.extend(body.iter().flat_map(|it| &it.checks).map(|new| item(Kind::Check, &new.id, None)));
    if let (None, Some(kind)) = (&body, call.route.registers_at_agent()) {
        items.extend(write::possible_ids(call.request.body()).iter().map(|id| item(kind, id, None)));
    }
    let on_others =
        also_dead.iter().flat_map(|site| items.iter().map(|it| Item { key: it.key.on(&site.home), definition: None }));
    items.extend(on_others.collect::<Vec<_>>());

    let register = Register { caller, at_agent: call.route.registers_at_agent().is_some(), items };
    let checks = body.map(|it| it.checks).unwrap_or_default();
    let token = call.token.clone();
    let name_checks = async move |mut register: Register| {
        for new in &checks {
            let name = service_name_of(engine, site, &register, new, token.as_ref()).await;
            let definition = name.map(|name| Definition {
                instance: Instance::named(new.id.clone(), &name),
                token: caller.token,
                check_settle_times: new
                    .settle_time
                    .map(|time| (new.id.as_str().to_owned(), time))
                    .into_iter()
                    .collect(),
            });
            let item = register.items.iter_mut().find(|it| it.key.kind == Kind::Check && it.key.id == new.id);
            item.into_iter().zip([definition]).for_each(|(item, definition)| item.definition = definition);
        }
        register
    };
    engine.register(site, (call.request, call.token), register, name_checks).await
}

/// The name that ACLs judge a check by: its service's, or none for a node's check.
async fn service_name_of(
    engine: &Engine,
    site: &Site,
    register: &Register,
    check: &NewCheck,
    token: Option<&Token>,
) -> Option<String> {
    let Some(service_id) = &check.service_id else { return Some(String::new()) };
    let service = register.items.first()?.key.neighbour(service_id);
    if !register.at_agent {
        // The ledger is exact for a catalog register, whose service came in the same call or an earlier one.
        let in_call = register.items.iter().find(|it| it.key == service).and_then(|it| it.definition.as_ref());
        let entry = engine.read(|it| it.ledger.get(&service).filter(|it| it.token == register.caller.token).cloned());
        return in_call.map(|it| it.instance.name.clone()).or(entry.map(|it| it.instance.name));
    }
    if token.is_none() {
        // Nothing will be vouched for, and the entry only keeps the check's interval.
        return Some(String::new());
    }
    let reader = engine.client(site.agent?).with_token(token.cloned()).in_scope(&service.scope).within(LOOK_TIMEOUT);
    Some(reader.agent_check(&check.id).await.ok()??.name)
}
