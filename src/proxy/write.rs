//! Hands a register or deregister to the engine, and its outcome back to the caller.

use std::pin::pin;

use bytes::Bytes;
use http::header::{ACCEPT_ENCODING, EXPECT, TRANSFER_ENCODING};
use http::{HeaderValue, Request, StatusCode};
use http_body::Body;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use tokio::sync::oneshot;
use tokio::time::{Instant, timeout_at};

use super::headers;
use super::peer::Peer;
use super::respond::{JSON, Refusal, Response, respond, whole};
use crate::consul::write::Route;
use crate::consul::{self, Member};
use crate::engine::{Answer, Outcome};
use crate::semaphore::FairPermit;
use crate::triggers::request::{self, CallersWrite};
use crate::upstream::{self, BodyError, Upload};

const MAX_BODY: usize = 1024 * 1024;
/// An oversized body is read this far, so that its sender gets the 413 and not a reset.
const MAX_DISCARDED: usize = 16 * MAX_BODY;
/// A body up to this size takes no room, so large ones cannot keep it out.
const SMALL_BODY: usize = 16 * 1024;

pub(super) async fn handle(
    peer: &Peer,
    route: Route,
    forwarded_to: Option<Vec<Member>>,
    mut request: Request<Incoming>,
) -> Result<Response, Refusal> {
    let proxy = &peer.proxy;
    headers::prepare(&mut request);
    let (mut head, body) = request.into_parts();
    if head.headers.contains_key(EXPECT) && body.size_hint().lower() > MAX_BODY as u64 {
        return Err(Refusal::TooLarge);
    }
    let (body, room) = read_body(peer, body).await?;
    let turn = proxy
        .writes
        .take(peer.address().into(), 1, proxy.options.get().write_timeout)
        .await;
    let turn = turn.ok_or(Refusal::TooManyWrites)?;
    head.headers.remove(TRANSFER_ENCODING);
    if matches!(route, Route::Deregister(..) | Route::DeregisterInCatalog) {
        // The reply has to be read, and Consul would compress even an error.
        head.headers.remove(ACCEPT_ENCODING);
    }
    let is_catalog = route == Route::DeregisterInCatalog;
    let call = CallersWrite {
        route,
        token: consul::token_of(&head),
        scope: consul::scope_of(&head),
        origin: origin_of(peer),
        sender: peer.sender(&head.headers),
        forwarded_to,
        is_abandoned: peer.had_gone,
        request: Request::from_parts(head, body),
    };

    // In a task of its own, so that it finishes even if the caller hangs up.
    let (responder, answered) = oneshot::channel();
    let engine = proxy.engine.clone();
    proxy.tasks.spawn(Box::pin(async move {
        request::handle(&engine, call, responder).await;
        drop((turn, room));
    }));
    let Outcome { answer, summary } = answered.await.map_err(|_| Refusal::ShuttingDown)?;
    let mut response =
        to_response(answer, is_catalog).unwrap_or_else(|it| it.into_response(&proxy.metrics));
    if let (false, Ok(summary)) = (summary.is_empty(), HeaderValue::try_from(summary)) {
        response.headers_mut().insert(headers::SUMMARY, summary);
    }
    Ok(response)
}

/// Takes room for a large body before it is read. Until then the client's own socket holds it.
async fn read_body(peer: &Peer, body: Incoming) -> Result<(Bytes, Option<FairPermit>), Refusal> {
    let stall_timeout = peer.proxy.options.get().stall_timeout;
    let stated = body
        .size_hint()
        .exact()
        .map(|it| usize::try_from(it).unwrap_or(usize::MAX));
    let mut body = pin!(Upload::new(body, stall_timeout));
    let mut bytes = Vec::new();
    let mut length = 0;
    let mut room = None;
    let mut deadline = None;
    while length <= MAX_DISCARDED {
        let expected = stated.unwrap_or(length);
        if room.is_none() && (SMALL_BODY + 1..=MAX_BODY).contains(&expected) {
            let most = stated.unwrap_or(MAX_BODY);
            let taken = peer
                .proxy
                .write_bytes
                .take(peer.address().into(), most as u32, stall_timeout)
                .await;
            room = Some(taken.ok_or(Refusal::TooManyWrites)?);
            // A body that trickles in would keep its room from others for good.
            deadline = Some(Instant::now() + stall_timeout);
            bytes.reserve_exact(most - bytes.len());
        }
        let frame = match deadline {
            Some(deadline) => timeout_at(deadline, body.frame())
                .await
                .unwrap_or(Some(Err(BodyError::Stalled))),
            None => body.frame().await,
        };
        let data = match frame {
            None => break,
            Some(Err(_)) if length > MAX_BODY => break,
            Some(frame) => frame
                .map_err(upstream::Error::Body)?
                .into_data()
                .unwrap_or_default(),
        };
        length += data.len();
        if expected.max(length) <= MAX_BODY {
            bytes.extend_from_slice(&data);
        }
    }
    if length > MAX_BODY {
        Err(Refusal::TooLarge)
    } else {
        Ok((bytes.into(), room))
    }
}

fn origin_of(peer: &Peer) -> Vec<u8> {
    format!(
        "{:?} {:?}",
        peer.address(),
        peer.certificate.as_ref().map(|it| it.hash.to_hex())
    )
    .into_bytes()
}

fn to_response(answer: Answer, is_catalog: bool) -> Result<Response, Refusal> {
    match answer {
        Answer::PassThrough(reply) => {
            let mut response = reply.0.map(whole);
            headers::strip_hop_by_hop(response.headers_mut());
            Ok(response)
        }
        Answer::Gone if is_catalog => Ok(respond(StatusCode::OK, JSON, "true")),
        Answer::Gone => Ok(Response::new(whole(""))),
        Answer::Failed(error) => Err(error.into()),
        Answer::MemberDead => Err(Refusal::MemberDead),
        Answer::Protected(remaining) => Err(Refusal::Protected(remaining)),
        Answer::Busy => Err(Refusal::Busy),
        Answer::NoTurn => Err(Refusal::AgentSilent),
        Answer::TooLate => Err(Refusal::TooLate),
        Answer::Denied => Err(Refusal::Denied),
    }
}
