//! Keeps request bodies that arrive slowly from holding all the upstream connections.

use std::pin::pin;

use bytes::BytesMut;
use http::Request;
use http_body::Body;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use tokio::time::timeout;

use super::respond::Refusal;
use super::state::Proxy;
use crate::upstream::{self, RequestBody, Upload};

const MAX_READ_AHEAD: usize = 64 * 1024;

/// A body streams if it gets a turn. While it waits for one it is read, and a small one then needs none.
pub(super) async fn admit(proxy: &Proxy, request: Request<Incoming>) -> Result<Request<RequestBody>, Refusal> {
    let (head, body) = request.into_parts();
    let (mut upload, mut read) = (Upload::new(body, proxy.options.stall_timeout), BytesMut::new());
    let mut turn = pin!(timeout(proxy.options.stall_timeout, proxy.uploads.clone().acquire_owned()));
    let body = loop {
        tokio::select! {
            biased;
            turn = &mut turn => {
                let turn = turn.ok().and_then(Result::ok).ok_or(Refusal::TooManyUploads)?;
                break RequestBody::Streamed(Box::new(upload.resume(read.freeze(), turn)));
            }
            frame = upload.frame(), if read.len() < MAX_READ_AHEAD || upload.is_end_stream() => match frame {
                Some(frame) => read.extend(frame.map_err(upstream::Error::Body)?.into_data().ok()),
                None => break RequestBody::Whole(read.freeze()),
            },
        }
    };
    Ok(Request::from_parts(head, body))
}
