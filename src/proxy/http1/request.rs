//! Waits for a request's head, and says who serves the request.

use std::future::poll_fn;
use std::mem::MaybeUninit;

use http::StatusCode;
use httparse::{Header, Status};

use super::accept::{Accepted, Terms, accept};
use super::escape::escape_target;
use super::framing::{Framing, stated_length};
use crate::proxy::client_stream::ClientStream;
use crate::proxy::headers::{MAX_HEAD, MAX_HEADERS};

pub enum Next {
    /// It has been taken off the stream.
    Relay(Accepted),
    /// It is still on the stream.
    Hyper(Extent),
    /// Consul would refuse it unread, and close the connection.
    Refuse(StatusCode, &'static str),
}

/// How far a request reaches.
pub struct Extent {
    pub head: usize,
    pub body: Framing,
}

impl Extent {
    /// hyper is left to refuse the request, and keeps the connection.
    pub const UNKNOWN: Self = Self {
        head: 0,
        body: Framing::UntilClose,
    };
}

/// `None` if the client hangs up first. With no terms, nothing is relayed. Dropping this loses no byte.
pub async fn next_request<'a>(
    client: &mut ClientStream,
    terms: impl Fn() -> Option<Terms<'a>>,
) -> Option<Next> {
    let mut examined = 0;
    loop {
        let unread = &mut client.unread;
        // Parsing again for every byte that trickles in would cost the square of a head's length.
        if unread.len() > examined
            && (examined == 0 || unread.len() > MAX_HEAD || unread[examined..].contains(&b'\n'))
        {
            let next = examine(unread, terms().as_ref());
            if next.is_some() {
                return next;
            }
        }
        examined = unread.len();
        poll_fn(|cx| client.poll_more(cx)).await.then_some(())?;
    }
}

/// `None` if more of the head has to arrive.
fn examine(unread: &mut Vec<u8>, terms: Option<&Terms<'_>>) -> Option<Next> {
    // Old clients send an empty line after a body.
    let is_empty_line = |line: &&[u8]| matches!(line, [b'\n'] | [b'\r', b'\n']);
    if matches!(unread.first(), Some(b'\r' | b'\n')) {
        let empty: usize = unread
            .split_inclusive(|it| *it == b'\n')
            .take_while(is_empty_line)
            .map(<[u8]>::len)
            .sum();
        unread.drain(..empty);
    }
    escape_target(unread);
    let mut room = [const { MaybeUninit::uninit() }; MAX_HEADERS];
    let mut head = httparse::Request::new(&mut []);
    let length = match head.parse_with_uninit_headers(unread, &mut room) {
        Ok(Status::Complete(length @ ..=MAX_HEAD)) => length,
        Ok(Status::Partial) if unread.len() <= MAX_HEAD => return None,
        _ => return Some(Next::Hyper(Extent::UNKNOWN)),
    };
    let Some((accepted, length)) = terms.and_then(|terms| accept(&head, unread, terms)) else {
        return Some(refusal(&head).unwrap_or(Next::Hyper(Extent {
            head: length,
            body: framing_of(head.headers),
        })));
    };
    *unread = unread.split_off(length);
    Some(Next::Relay(accepted))
}

/// The agent gets a new `Host` and `Transfer-Encoding`, so it cannot refuse the caller's itself.
fn refusal(head: &httparse::Request<'_, '_>) -> Option<Next> {
    let values_of = |name: &str| {
        let named = head
            .headers
            .iter()
            .filter(|header| header.name.eq_ignore_ascii_case(name));
        named.map(|header| header.value).collect::<Vec<&[u8]>>()
    };
    let is_http11 = head.version == Some(1);
    let has_known_coding = match values_of("transfer-encoding")[..] {
        [] => true,
        [only] => only.eq_ignore_ascii_case(b"chunked"),
        _ => false,
    };
    match values_of("host").len() {
        _ if is_http11 && !has_known_coding => Some(Next::Refuse(
            StatusCode::NOT_IMPLEMENTED,
            "Unsupported transfer encoding",
        )),
        0 if is_http11 && head.path.is_some_and(|target| target.starts_with('/')) => Some(
            Next::Refuse(StatusCode::BAD_REQUEST, "missing required Host header"),
        ),
        2.. => Some(Next::Refuse(
            StatusCode::BAD_REQUEST,
            "too many Host headers",
        )),
        _ => None,
    }
}

/// hyper closes the connection over lengths that differ.
fn framing_of(headers: &[Header<'_>]) -> Framing {
    let value_of = |name: &str| {
        headers
            .iter()
            .find(|it| it.name.eq_ignore_ascii_case(name))
            .map(|it| it.value)
    };
    match (value_of("transfer-encoding"), value_of("content-length")) {
        (Some(_), _) => Framing::CHUNKED,
        (None, Some(length)) => stated_length(length).map_or(Framing::UntilClose, Framing::Length),
        (None, None) => Framing::OVER,
    }
}
