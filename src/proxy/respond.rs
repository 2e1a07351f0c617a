//! The responses that the shim makes itself.

use std::io;
use std::time::Duration;

use bytes::Bytes;
use futures_util::stream;
use http::header::{ALLOW, CONTENT_TYPE, RETRY_AFTER};
use http::{HeaderValue, StatusCode};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Either, Full, StreamBody};
use tokio::io::AsyncWriteExt;
use tokio::sync::mpsc;
use tokio::time::timeout;
use tower::BoxError;

use crate::consul;
use crate::telemetry::Metrics;
use crate::upstream::{self, BodyError, Io, ResponseBody};

pub type Body = Either<ResponseBody, UnsyncBoxBody<Bytes, io::Error>>;
pub type Response = http::Response<Body>;

pub const TEXT: &str = "text/plain; charset=utf-8";
pub const JSON: &str = "application/json";
const REFUSAL_LINGER: Duration = Duration::from_millis(250);

pub fn whole(bytes: impl Into<Bytes>) -> Body {
    boxed(Full::new(bytes.into()))
}

pub fn boxed(
    body: impl http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
) -> Body {
    Either::Right(body.map_err(io::Error::other).boxed_unsync())
}

/// hyper does not poll the body of an HTTP/2 stream that its client is not reading.
/// A task of its own does, and so can let go of the upstream connection.
pub fn pumped(mut body: Body, stall_timeout: Duration) -> Body {
    let (sender, mut receiver) = mpsc::channel(1);
    tokio::spawn(async move {
        loop {
            let frame = tokio::select! {
                frame = body.frame() => frame,
                () = sender.closed() => return,
            };
            let is_last = frame.is_none();
            if sender.send_timeout(frame, stall_timeout).await.is_err() || is_last {
                return;
            }
        }
    });
    let abandoned = || Some(Err("the client stopped reading".into()));
    boxed(StreamBody::new(stream::poll_fn(move |cx| {
        receiver
            .poll_recv(cx)
            .map(|it| it.unwrap_or_else(abandoned))
    })))
}

pub fn respond(status: StatusCode, content_type: &'static str, body: impl Into<Bytes>) -> Response {
    let mut response = Response::new(whole(body));
    *response.status_mut() = status;
    response
        .headers_mut()
        .insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}

/// For a client whose request is not read. It gets a moment to read why.
pub async fn refuse_and_close(mut stream: impl Io, status: StatusCode, why: &str) {
    let body = format!("consul-shim: {why}\n");
    let retry = if status == StatusCode::SERVICE_UNAVAILABLE {
        "Retry-After: 1\r\n"
    } else {
        ""
    };
    let head = format!("HTTP/1.1 {status}\r\nContent-Type: {TEXT}\r\nConnection: close\r\n{retry}");
    let answering = async {
        stream
            .write_all(format!("{head}Content-Length: {}\r\n\r\n{body}", body.len()).as_bytes())
            .await?;
        stream.shutdown().await?;
        // Closing over an unread request would reset the connection, and lose the answer.
        tokio::io::copy(&mut stream, &mut tokio::io::sink()).await
    };
    let _gone_either_way = timeout(REFUSAL_LINGER, answering).await;
}

/// Every way in which the shim, rather than Consul, turns a request down.
#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    #[error(transparent)]
    Agent(Box<consul::Error>),
    #[error("a register or deregister body may be at most 1 MiB")]
    TooLarge,
    #[error("too many registers and deregisters are in progress")]
    TooManyWrites,
    #[error(
        "the agent has answered none of the registers and deregisters that are ahead of this one"
    )]
    AgentSilent,
    #[error("too many replies of status and history are being sent")]
    TooManyReports,
    #[error(
        "the caller had closed its connection before the shim started, and its write might undo a newer one"
    )]
    TooLate,
    #[error("earlier calls about the same instance have not finished")]
    Busy,
    #[error("shutting down; try again")]
    ShuttingDown,
    #[error("Access is restricted by {0}")]
    WriteRestricted(&'static str),
    #[error(
        "other hosts may not use the shim's client certificate (--upstream-cert); \
         require one of their own with --tls-client-ca, or set --lend-certificate"
    )]
    CertificateNotLent,
    #[error("Permission denied")]
    Denied,
    #[error("Permission denied: this needs a token that may read every service and node")]
    NeedsReader,
    #[error(
        "Consul cannot say what this token may read ({0}); the shim's fallback token works without it"
    )]
    CannotJudgeReader(Box<consul::Error>),
    #[error("{0}")]
    Forbidden(String),
    #[error("that member is dead")]
    MemberDead,
    #[error("another caller registered that, and --protect-owners keeps it for {} s more", .0.as_secs() + 1)]
    Protected(Duration),
    #[error(
        "no such endpoint; try /_shim/health, /_shim/ready, /_shim/metrics, /_shim/status, /_shim/history or /_shim/restore"
    )]
    NoSuchEndpoint,
    #[error(
        "this is --admin-listen, which serves only /_shim/health, /_shim/ready and /_shim/metrics"
    )]
    NotForAdmin,
    #[error("the query is unusable: {0}")]
    BadQuery(serde_urlencoded::de::Error),
    #[error("the history cannot be read: {0}")]
    NoHistory(io::Error),
    #[error("this endpoint takes only GET and HEAD")]
    ReadOnly,
}

impl From<consul::Error> for Refusal {
    fn from(error: consul::Error) -> Self {
        Self::Agent(Box::new(error))
    }
}

impl From<upstream::Error> for Refusal {
    fn from(error: upstream::Error) -> Self {
        consul::Error::from(error).into()
    }
}

impl Refusal {
    pub fn into_response(self, metrics: &Metrics) -> Response {
        let status = match &self {
            Self::Agent(error) => {
                let (status, cause) = agent_failure(error);
                if let Some(cause) = cause {
                    metrics.count_upstream_error(cause);
                }
                status
            }
            Self::TooLarge => StatusCode::PAYLOAD_TOO_LARGE,
            Self::TooManyWrites
            | Self::AgentSilent
            | Self::TooManyReports
            | Self::TooLate
            | Self::Busy
            | Self::ShuttingDown => StatusCode::SERVICE_UNAVAILABLE,
            Self::CannotJudgeReader(_) => StatusCode::SERVICE_UNAVAILABLE,
            Self::WriteRestricted(_)
            | Self::CertificateNotLent
            | Self::Denied
            | Self::NeedsReader
            | Self::Forbidden(_) => StatusCode::FORBIDDEN,
            Self::MemberDead => StatusCode::BAD_GATEWAY,
            Self::Protected(_) => StatusCode::CONFLICT,
            Self::NoSuchEndpoint | Self::NotForAdmin => StatusCode::NOT_FOUND,
            Self::BadQuery(_) => StatusCode::BAD_REQUEST,
            Self::NoHistory(_) => StatusCode::INTERNAL_SERVER_ERROR,
            Self::ReadOnly => StatusCode::METHOD_NOT_ALLOWED,
        };
        let advice = match status {
            StatusCode::TOO_MANY_REQUESTS => {
                "; that is its share of the agent's limits.http_max_conns_per_client, \
                 so raise that (and set --upstream-max-conns if the shim may not read it)"
            }
            _ if matches!(&self, Self::Agent(error) if is_turned_away(error)) => {
                "; an agent does that beyond its limits.http_max_conns_per_client, \
                 and an old one counts abandoned blocking queries until they end"
            }
            _ => "",
        };
        let mut response = respond(status, TEXT, format!("consul-shim: {self}{advice}\n"));
        let (name, value) = match status {
            StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE => (RETRY_AFTER, "1"),
            StatusCode::METHOD_NOT_ALLOWED => (ALLOW, "GET, HEAD"),
            _ => return response,
        };
        response
            .headers_mut()
            .insert(name, HeaderValue::from_static(value));
        response
    }
}

fn is_turned_away(error: &consul::Error) -> bool {
    matches!(
        error,
        consul::Error::Transport(upstream::Error::Broken { was_new: true, .. })
    )
}

/// The status, and the metric's label if the agent's side is to blame.
fn agent_failure(error: &consul::Error) -> (StatusCode, Option<&'static str>) {
    use consul::Error::{Timeout, Transport};
    match error {
        Transport(upstream::Error::Body(BodyError::Stalled)) => (StatusCode::REQUEST_TIMEOUT, None),
        Transport(upstream::Error::Body(BodyError::Malformed)) => (StatusCode::BAD_REQUEST, None),
        Transport(upstream::Error::Full { .. }) => (StatusCode::TOO_MANY_REQUESTS, Some("limit")),
        Transport(upstream::Error::Connect { .. }) => (StatusCode::BAD_GATEWAY, Some("connect")),
        Transport(upstream::Error::Tls { .. }) => (StatusCode::BAD_GATEWAY, Some("tls")),
        Timeout(_) => (StatusCode::BAD_GATEWAY, Some("timeout")),
        _ => (StatusCode::BAD_GATEWAY, Some("broken")),
    }
}
