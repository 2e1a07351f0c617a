//! Decides where each request goes.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use http::header::CONNECTION;
use http::{HeaderValue, Method, Request, Version};
use hyper::body::Incoming;

use super::access::Wanted;
use super::peer::{Peer, Role};
use super::respond::{Refusal, Response};
use super::target::{self, ForwardTarget};
use super::{admin, pass, write};
use crate::consul::write::Route;
use crate::model::NodeKey;
use crate::telemetry::Traffic;

/// Everything but the pass-through is boxed, so that it does not swell every connection.
pub(super) async fn handle(peer: Arc<Peer>, request: Request<Incoming>) -> Response {
    let proxy = &peer.proxy;
    peer.is_parked.store(false, Relaxed);
    let is_http2 = request.version() == Version::HTTP_2;
    let (traffic, outcome) = if peer.role == Role::Admin {
        (
            Traffic::Shim,
            Box::pin(admin::answer(&peer, request.into_parts().0)).await,
        )
    } else if request.method() == Method::CONNECT
        || !is_http2 && request.uri().authority().is_some()
    {
        Box::pin(forward(&peer, request)).await
    } else if is_plain_read(&request) && peer.may_reach_agents(&proxy.options.get()) {
        (
            Traffic::Pass,
            pass::pass(&peer, proxy.upstream(), request).await,
        )
    } else {
        Box::pin(dispatch(&peer, ForwardTarget::Upstream, request)).await
    };
    conclude(&peer, traffic, outcome, is_http2)
}

pub(super) fn conclude(
    peer: &Peer,
    traffic: Traffic,
    outcome: Result<Response, Refusal>,
    is_http2: bool,
) -> Response {
    let proxy = &peer.proxy;
    let mut response = outcome.unwrap_or_else(|refusal| refusal.into_response(&proxy.metrics));
    if !is_http2 && proxy.is_stopping.load(Relaxed) {
        response
            .headers_mut()
            .insert(CONNECTION, HeaderValue::from_static("close"));
    }
    proxy.metrics.count_request(traffic, response.status());
    response
}

fn is_plain_read(request: &Request<Incoming>) -> bool {
    request.method() == Method::GET && !request.uri().path().starts_with(admin::PREFIX)
}

async fn forward(peer: &Peer, request: Request<Incoming>) -> (Traffic, Result<Response, Refusal>) {
    match target::resolve(peer, request.method(), request.uri()).await {
        Ok(target) => dispatch(peer, target, request).await,
        Err(refusal) => (Traffic::Pass, Err(refusal)),
    }
}

async fn dispatch(
    peer: &Peer,
    target: ForwardTarget,
    request: Request<Incoming>,
) -> (Traffic, Result<Response, Refusal>) {
    let proxy = &peer.proxy;
    let forwarded_to = match target {
        ForwardTarget::Allowed(pool) => {
            return (Traffic::Pass, pass::pass(peer, &pool, request).await);
        }
        ForwardTarget::Upstream if request.uri().path().starts_with(admin::PREFIX) => {
            return (
                Traffic::Shim,
                admin::answer(peer, request.into_parts().0).await,
            );
        }
        ForwardTarget::Upstream => None,
        ForwardTarget::Members(members) => Some(members),
    };
    let route = (request.method() == Method::PUT)
        .then(|| Route::of(request.uri().path()))
        .flatten();
    let traffic = match route {
        None => Traffic::Pass,
        Some(Route::Deregister(..) | Route::DeregisterInCatalog) => Traffic::Deregister,
        Some(_) => Traffic::Register,
    };
    let wanted = match *request.method() {
        Method::GET | Method::HEAD | Method::OPTIONS => Wanted::Read,
        _ if route.is_none() && forwarded_to.is_none() => Wanted::UpstreamWrite,
        _ => Wanted::OtherWrite,
    };
    if let Err(refusal) = peer.check_access(wanted).await {
        return (traffic, Err(refusal));
    }
    let outcome = match (route, forwarded_to.iter().flatten().next()) {
        (Some(route), _) => write::handle(peer, route, forwarded_to, request).await,
        // It would overwrite whatever has been written around the shim since, such as a key or maintenance.
        _ if peer.had_gone && wanted != Wanted::Read => Err(Refusal::TooLate),
        (None, None) => pass::pass(peer, proxy.upstream(), request).await,
        (None, Some(member)) if !member.is_alive() => Err(Refusal::MemberDead),
        (None, Some(member)) => match proxy.engine.cluster.node_key_of(&member.name) {
            NodeKey::ThisAgent => pass::pass(peer, proxy.upstream(), request).await,
            NodeKey::Node(_) => pass::pass(peer, &proxy.pools.member(member.addr), request).await,
        },
    };
    (traffic, outcome)
}
