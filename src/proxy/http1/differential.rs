//! Feeds the same bytes to the shim's HTTP/1 code and to hyper alone, which must agree on every message.
//! In each input, the first byte says how the rest is split into reads.

use std::convert::Infallible;
use std::io::{self, Cursor};
use std::pin::Pin;
use std::sync::atomic::AtomicBool;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::{Buf, Bytes};
use futures_util::FutureExt;
use http::header::{CONNECTION, HOST};
use http::{HeaderMap, Method, Request, StatusCode};
use http_body_util::{BodyExt, Empty};
use hyper::body::Incoming;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt, ReadBuf, join, sink};
use tokio::runtime::{Builder, Runtime};

use super::accept::Terms;
use super::escape::escape_target;
use super::lend::lend;
use super::reply::Reply;
use super::request::{Next, next_request};
use crate::consul::write::Route;
use crate::proxy::client_stream::ClientStream;
use crate::proxy::respond::{Response, whole};

const NEVER: Duration = Duration::from_secs(3600);

thread_local! {
    static RUNTIME: io::Result<Runtime> = Builder::new_current_thread().enable_time().build();
}

fn run(test: impl Future<Output = ()>) {
    let outcome = RUNTIME.with(|it| {
        it.as_ref()
            .map(|it| it.block_on(test))
            .map_err(io::Error::kind)
    });
    assert_eq!(outcome, Ok(()));
}

/// Gives its bytes in reads of one size, and then its end.
struct Split(Cursor<Vec<u8>>, usize);

impl AsyncRead for Split {
    fn poll_read(
        mut self: Pin<&mut Self>,
        _: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let length = self.1.min(buffer.remaining()).min(self.0.remaining());
        buffer.put_slice(&self.0.copy_to_bytes(length));
        Poll::Ready(Ok(()))
    }
}

fn read_size(seed: u8) -> usize {
    if seed == 0 { usize::MAX } else { seed.into() }
}

#[derive(Debug, PartialEq)]
struct Parsed {
    method: Method,
    target: String,
    headers: HeaderMap,
    body: Bytes,
}

/// Notes each request that arrives whole, without the headers that the relay replaces.
async fn note(seen: &Mutex<Vec<Parsed>>, request: Request<Incoming>) -> Response {
    let (mut head, body) = request.into_parts();
    head.headers.remove(HOST);
    head.headers.remove(CONNECTION);
    if let Ok(body) = body.collect().await {
        let (method, target, headers) = (head.method, head.uri.to_string(), head.headers);
        seen.lock().push(Parsed {
            method,
            target,
            headers,
            body: body.to_bytes(),
        });
    }
    Response::new(whole(""))
}

async fn requests_by_hyper(bytes: &[u8]) -> Vec<Parsed> {
    let seen = Mutex::default();
    let service = service_fn(|request| note(&seen, request).map(Ok::<_, Infallible>));
    let mut server = hyper::server::conn::http1::Builder::new();
    let _refused = server
        .half_close(true)
        .serve_connection(TokioIo::new(join(bytes, sink())), service)
        .await;
    seen.into_inner()
}

fn escapes_to(word: &[u8], target: &str) -> bool {
    let mut line = [b"GET ", word, b" "].concat();
    escape_target(&mut line);
    word != target.as_bytes() && line == format!("GET {target} ").as_bytes()
}

/// The shim finds the requests that hyper finds. What it relays is one request to hyper too, and needs no repair.
pub fn requests(input: &[u8]) {
    let [seed, bytes @ ..] = input else { return };
    run(async {
        let stream = join(Split(Cursor::new(bytes.to_vec()), read_size(*seed)), sink());
        let (mut client, seen) = (
            ClientStream::new(Box::new(stream), NEVER),
            Mutex::<Vec<Parsed>>::default(),
        );
        let terms = Terms {
            host: b"agent",
            may_write: seed % 4 != 3,
            takes_blocking_queries: true,
        };
        let mut before_refusal = usize::MAX;
        while let Some(next) = next_request(&mut client, || Some(terms)).await {
            match next {
                Next::Refuse(..) => {
                    before_refusal = seen.lock().len();
                    break;
                }
                Next::Relay(request) => {
                    let both = requests_by_hyper(&request.bytes.repeat(2)).await;
                    assert!(
                        matches!(&both[..], [first, second] if first == second),
                        "{both:?}"
                    );
                    seen.lock().extend(both.into_iter().take(1).inspect(|it| {
                        let is_read = matches!(it.method, Method::GET | Method::HEAD);
                        let is_repaired = it.target.split('?').next().and_then(Route::of).is_some();
                        assert!(
                            request.is_read == is_read
                                && (is_read || terms.may_write && !is_repaired),
                            "{it:?}"
                        );
                    }));
                }
                Next::Hyper(extent) => {
                    let (is_parked, before) = (AtomicBool::new(false), seen.lock().len());
                    let handle = |request| note(&seen, request);
                    if !lend(&mut client, extent, NEVER, &is_parked, handle).await {
                        break;
                    }
                    assert_eq!(seen.lock().len(), before + 1);
                }
            }
        }
        let (mut ours, theirs) = (seen.into_inner(), requests_by_hyper(bytes).await);
        // With escaping, the shim takes targets at which hyper alone stops, or which it cuts at a `#`.
        let is_escaped = |it: &Parsed| {
            bytes
                .split(|byte| *byte == b' ')
                .any(|word| escapes_to(word, &it.target))
        };
        let compared = ours.iter().position(is_escaped).unwrap_or(before_refusal);
        ours.truncate(compared);
        assert_eq!(ours, theirs[..compared.min(theirs.len())]);
    });
}

async fn reply_by_hyper(bytes: &[u8], method: &Method) -> Option<(StatusCode, Bytes)> {
    let (near, far) = tokio::io::duplex(bytes.len() + 64);
    let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(near))
        .await
        .ok()?;
    let response = sender.send_request(
        Request::builder()
            .method(method)
            .body(Empty::<Bytes>::new())
            .ok()?,
    );
    drop(sender);
    let agent = async {
        let mut far = far;
        far.read_u8().await?;
        far.write_all(bytes).await?;
        far.shutdown().await.map(|()| far)
    };
    let caller = async {
        let (head, body) = response.await.ok()?.into_parts();
        Some((head.status, body.collect().await.ok()?.to_bytes()))
    };
    tokio::join!(caller, agent, connection)
        .0
        .filter(|(status, _)| *status != StatusCode::SWITCHING_PROTOCOLS)
}

/// What the caller gets, and how many of the agent's bytes the reply took, unless it took a close to end it.
fn reply_by_relay(
    bytes: &[u8],
    size: usize,
    answers_head: bool,
) -> Option<(Vec<u8>, Option<usize>)> {
    let mut ends = (1..).map(|reads: usize| reads.saturating_mul(size).min(bytes.len()));
    let (mut reply, mut end) = loop {
        let end = ends.next()?;
        match Reply::read(&bytes[..end], answers_head).ok()? {
            Some(reply) => break (reply, end),
            None if end == bytes.len() => return None,
            None => {}
        }
    };
    let (mut buffer, mut passed) = (bytes[..end].to_vec(), Vec::new());
    for reads in 1.. {
        let beyond = reply.scan(&buffer)?;
        // Some reads are passed on alone, and some are gathered.
        if reads % 3 == size % 3 || !reply.has_more() || end == bytes.len() {
            passed.extend_from_slice(reply.pass(&mut buffer));
            buffer.clear();
            if reply.is_whole() {
                assert!(beyond == 0 || !reply.keeps_connection);
                return Some((passed, Some(end - beyond)));
            }
        }
        if end == bytes.len() {
            break;
        }
        let start = std::mem::replace(&mut end, ends.next()?);
        buffer.extend_from_slice(&bytes[start..end]);
    }
    Some(([&passed, reply.end_at_close()?].concat(), None))
}

/// A caller reads from the relay the reply that hyper reads from the agent, and both end it at the same byte.
pub fn replies(input: &[u8]) {
    let [seed, bytes @ ..] = input else { return };
    let method = &if seed % 4 == 3 {
        Method::HEAD
    } else {
        Method::GET
    };
    run(async {
        let theirs = reply_by_hyper(bytes, method).await;
        let Some((passed, length)) =
            reply_by_relay(bytes, read_size(*seed), method == Method::HEAD)
        else {
            return assert_eq!(theirs, None);
        };
        assert_eq!(reply_by_hyper(&passed, method).await, theirs);
        assert_eq!(
            reply_by_hyper(&passed[..passed.len() - 1], method).await,
            None
        );
        if let Some(length) = length {
            assert_eq!(reply_by_hyper(&bytes[..length], method).await, theirs);
            assert_eq!(reply_by_hyper(&bytes[..length - 1], method).await, None);
        }
    });
}
