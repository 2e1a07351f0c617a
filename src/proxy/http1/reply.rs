//! Turns the agent's reply to a relayed request into the bytes that its caller gets.
//!
//! The header that frames the body is always written here, so the caller
//! finds the reply's end where the shim did, whatever the agent has sent.

use std::io::{self, Cursor};
use std::mem::{MaybeUninit, take};

use bytes::Buf;
use http::StatusCode;
use httparse::{Header, Status};

use super::framing::{Framing, stated_length};
use crate::proxy::headers::{MAX_HEADERS, is_hop_by_hop};

pub struct Reply {
    pub status: StatusCode,
    /// Whether the agent's connection can carry another request.
    pub keeps_connection: bool,
    /// The new head without its empty line, until it has been passed on.
    head: Vec<u8>,
    body: Framing,
}

impl Reply {
    /// Also returns the length of the agent's head. `None` if more of it has to arrive.
    pub fn read(arrived: &[u8], answers_head: bool) -> io::Result<Option<(Self, usize)>> {
        let mut length = 0;
        loop {
            let mut room = [const { MaybeUninit::uninit() }; MAX_HEADERS];
            let mut head = httparse::Response::new(&mut []);
            let parser = httparse::ParserConfig::default();
            match parser.parse_response_with_uninit_headers(&mut head, &arrived[length..], &mut room) {
                Ok(Status::Complete(parsed)) => length += parsed,
                Ok(Status::Partial) => return Ok(None),
                Err(error) => return Err(io::Error::other(error)),
            }
            let status = StatusCode::from_u16(head.code.unwrap_or_default()).map_err(io::Error::other)?;
            if status == StatusCode::SWITCHING_PROTOCOLS {
                return Err(io::Error::other("it switched protocols unasked"));
            }
            if !status.is_informational() {
                let reply = Self::of(status, &head, answers_head);
                return Ok(Some((reply.ok_or_else(|| io::Error::other("the reply's length is unclear"))?, length)));
            }
        }
    }

    fn of(status: StatusCode, parsed: &httparse::Response<'_, '_>, answers_head: bool) -> Option<Self> {
        let (headers, is_http11) = (&*parsed.headers, parsed.version == Some(1));
        let options: Vec<&[u8]> = items(headers, "connection").collect();
        let is_option = |name: &str| options.iter().any(|it| it.eq_ignore_ascii_case(name.as_bytes()));
        let mut lengths = items(headers, "content-length").peekable();
        let length = lengths.peek().copied();
        let agreed = length.and_then(stated_length).filter(|first| lengths.all(|it| stated_length(it) == Some(*first)));
        let has_body = !answers_head && !matches!(status, StatusCode::NO_CONTENT | StatusCode::NOT_MODIFIED);
        let body = match headers.iter().rfind(|it| it.name.eq_ignore_ascii_case("transfer-encoding")) {
            _ if !has_body => Framing::OVER,
            Some(_) if !is_http11 => return None,
            Some(codings) if ends_in_chunked(codings.value) => Framing::CHUNKED,
            None if length.is_some() => Framing::Length(agreed?),
            _ => Framing::UntilClose,
        };

        let mut head = Vec::with_capacity(512);
        let mut add = |parts: &[&[u8]]| parts.iter().for_each(|it| head.extend_from_slice(it));
        add(&[b"HTTP/1.1 ", status.as_str().as_bytes(), b" ", parsed.reason?.as_bytes(), b"\r\n"]);
        for Header { name, value } in headers {
            if !is_hop_by_hop(name) && !is_option(name) && !name.eq_ignore_ascii_case("content-length") {
                add(&[name.as_bytes(), b": ", value, b"\r\n"]);
            }
        }
        match (body, agreed.and(length)) {
            (Framing::Length(_), Some(length)) => add(&[b"Content-Length: ", length, b"\r\n"]),
            (Framing::Length(_), None) => {}
            _ => add(&[b"Transfer-Encoding: chunked\r\n"]),
        }
        let keeps_connection = is_http11 && !is_option("close") && body != Framing::UntilClose;
        Some(Self { status, keeps_connection, head, body })
    }

    /// Tells the caller that its connection will be closed.
    pub fn mark_as_last(&mut self) {
        self.head.extend_from_slice(b"Connection: close\r\n");
    }

    /// What the caller gets for the next bytes of the body, after the head if it has yet to go.
    /// `None` if they are malformed.
    pub fn pass<'a>(&mut self, arrived: &'a [u8]) -> Option<impl Buf + use<'a>> {
        let (mut before, mut after) = (take(&mut self.head), "");
        if !before.is_empty() {
            before.extend_from_slice(b"\r\n");
        }
        let body = &arrived[..self.body.scan(arrived)?];
        // Bytes beyond the end answer nothing that was asked, and must not be taken for the next caller's reply.
        self.keeps_connection &= body.len() == arrived.len();
        if self.body == Framing::UntilClose && !body.is_empty() {
            before.extend_from_slice(format!("{:x}\r\n", body.len()).as_bytes());
            after = "\r\n";
        }
        Some(Cursor::new(before).chain(body).chain(after.as_bytes()))
    }

    /// Whether the body is known to go on beyond these next bytes.
    pub fn has_more_after(&self, arrived: &[u8]) -> bool {
        let mut body = self.body;
        body.scan(arrived).is_some() && !matches!(body, Framing::OVER | Framing::UntilClose)
    }

    pub fn is_whole(&self) -> bool {
        self.body == Framing::OVER
    }

    /// What ends the reply when the agent closes its connection. `None` if that has cut it short.
    pub fn end_at_close(&self) -> Option<&'static [u8]> {
        (self.body == Framing::UntilClose).then_some(b"0\r\n\r\n")
    }
}

/// As in hyper, a list that is not ASCII names no coding.
fn ends_in_chunked(codings: &[u8]) -> bool {
    let last = codings.rsplit(|byte| *byte == b',').next().unwrap_or_default();
    codings.is_ascii() && last.trim_ascii().eq_ignore_ascii_case(b"chunked")
}

/// The comma-separated items of every header with this name.
fn items<'a>(headers: &'a [Header<'_>], name: &'a str) -> impl Iterator<Item = &'a [u8]> {
    let named = headers.iter().filter(move |it| it.name.eq_ignore_ascii_case(name));
    named.flat_map(|it| it.value.split(|byte| *byte == b',')).map(<[u8]>::trim_ascii)
}
