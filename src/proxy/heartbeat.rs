//! A TTL heartbeat passes through like any write. Only if the agent refuses it may the shim have something to do.

use bytes::Bytes;
use http::{Method, Request, StatusCode};

use super::peer::Peer;
use crate::consul::{self, write::heartbeat_for};
use crate::engine::Engine;
use crate::triggers::heartbeat::{self, Heartbeat};
use crate::upstream::RequestBody;

/// How the versions of Consul answer a heartbeat for a check that they lack.
pub(super) fn is_refusal(status: StatusCode) -> bool {
    matches!(
        status,
        StatusCode::NOT_FOUND | StatusCode::INTERNAL_SERVER_ERROR
    )
}

/// For a relayed request, given as the bytes that were sent.
pub(super) fn may_restore(engine: &Engine, request: &[u8]) -> bool {
    let path = request
        .strip_prefix(b"PUT ")
        .and_then(|rest| rest.split(|byte| b" ?".contains(byte)).next());
    let check = path.and_then(|path| heartbeat_for(str::from_utf8(path).ok()?));
    check.is_some_and(|check| heartbeat::may_restore(engine, &check))
}

/// `None` unless it is a heartbeat, with a body small enough to have been read whole.
pub(super) fn copy_of(request: &Request<RequestBody>) -> Option<Box<Request<Bytes>>> {
    let (&Method::PUT, RequestBody::Whole(body)) = (request.method(), request.body()) else {
        return None;
    };
    heartbeat_for(request.uri().path())?;
    let mut copy = Request::new(body.clone());
    *copy.method_mut() = Method::PUT;
    *copy.uri_mut() = request.uri().clone();
    *copy.headers_mut() = request.headers().clone();
    Some(Box::new(copy))
}

/// Gives the refused heartbeat back if its instance has been restored.
pub(super) async fn restore_for(
    peer: &Peer,
    refused: Request<Bytes>,
) -> Option<Request<RequestBody>> {
    let (engine, (head, body)) = (&peer.proxy.engine, refused.into_parts());
    let heartbeat = Heartbeat {
        check: heartbeat_for(head.uri.path())
            .filter(|check| heartbeat::may_restore(engine, check))?,
        scope: consul::scope_of(&head),
        token: consul::token_of(&head),
        sender: peer.sender(&head.headers),
    };
    let is_restored = heartbeat::restore(engine, heartbeat).await;
    is_restored.then(|| Request::from_parts(head, RequestBody::Whole(body)))
}
