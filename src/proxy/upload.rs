//! Keeps request bodies that arrive slowly from holding connections to the agent.

use std::time::Duration;

use bytes::BytesMut;
use http::Request;
use http_body::Body;
use http_body_util::BodyExt;
use hyper::body::Incoming;

use crate::upstream::{self, RequestBody, Upload};

const MAX_READ_AHEAD: usize = 64 * 1024;

/// A small body is read whole before the agent hears of its request. A larger one streams from there on.
pub(super) async fn read_ahead(
    request: Request<Incoming>,
    stall_timeout: Duration,
) -> Result<Request<RequestBody>, upstream::Error> {
    let (head, body) = request.into_parts();
    let mut upload = Upload::new(body, stall_timeout);
    let mut read = BytesMut::new();
    let body = loop {
        if read.len() >= MAX_READ_AHEAD && !upload.is_end_stream() {
            break RequestBody::Streamed(Box::new(upload.resume(read.freeze())));
        }
        match upload.frame().await {
            Some(frame) => read.extend(frame.map_err(upstream::Error::Body)?.into_data().ok()),
            None => break RequestBody::Whole(read.freeze()),
        }
    };
    Ok(Request::from_parts(head, body))
}
