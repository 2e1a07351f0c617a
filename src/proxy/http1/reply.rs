//! Turns the agent's reply to a relayed request into the bytes that its caller gets.
//!
//! The header that frames the body is always written here, so the caller
//! finds the reply's end where the shim did, whatever the agent has sent.

use std::io;
use std::mem::{MaybeUninit, take};
use std::ops::Range;

use http::StatusCode;
use httparse::{Header, Status};

use super::framing::{Framing, stated_length};
use crate::proxy::headers::{MAX_HEADERS, is_hop_by_hop};

/// Room for the headers that Consul sends.
const USUAL_HEAD: usize = 512;

pub struct Reply {
    pub status: StatusCode,
    /// Whether the agent's connection can carry another request.
    pub keeps_connection: bool,
    /// The new head without its empty line, until it has been passed on.
    head: Vec<u8>,
    body: Framing,
    /// Where the buffer has the body's bytes that have been scanned, and not yet passed on.
    piece: Range<usize>,
}

impl Reply {
    /// `None` if more of the head has to arrive.
    pub fn read(buffer: &[u8], answers_head: bool) -> io::Result<Option<Self>> {
        let mut length = 0;
        loop {
            let mut room = [const { MaybeUninit::uninit() }; MAX_HEADERS];
            let mut head = httparse::Response::new(&mut []);
            let parser = httparse::ParserConfig::default();
            match parser.parse_response_with_uninit_headers(&mut head, &buffer[length..], &mut room)
            {
                Ok(Status::Complete(parsed)) => length += parsed,
                Ok(Status::Partial) => return Ok(None),
                Err(error) => return Err(io::Error::other(error)),
            }
            let status =
                StatusCode::from_u16(head.code.unwrap_or_default()).map_err(io::Error::other)?;
            if status == StatusCode::SWITCHING_PROTOCOLS {
                return Err(io::Error::other("it switched protocols unasked"));
            }
            if !status.is_informational() {
                let reply = Self::of(status, &head, length, answers_head);
                return reply
                    .map(Some)
                    .ok_or_else(|| io::Error::other("the reply's length is unclear"));
            }
        }
    }

    fn of(
        status: StatusCode,
        parsed: &httparse::Response<'_, '_>,
        start: usize,
        answers_head: bool,
    ) -> Option<Self> {
        let (hop, is_http11) = (Hop::of(parsed.headers), parsed.version == Some(1));
        let has_body =
            !answers_head && !matches!(status, StatusCode::NO_CONTENT | StatusCode::NOT_MODIFIED);
        let body = match (hop.codings, hop.length) {
            _ if !has_body => Framing::OVER,
            (Some(_), _) if !is_http11 => return None,
            (Some(codings), _) if ends_in_chunked(codings) => Framing::CHUNKED,
            (None, Length::Agreed(length, _)) => Framing::Length(length),
            (None, Length::Unclear) => return None,
            _ => Framing::UntilClose,
        };

        let mut head = Vec::with_capacity(USUAL_HEAD);
        head.extend_from_slice(b"HTTP/1.1 ");
        add_line(&mut head, status.as_str(), b" ", parsed.reason?.as_bytes());
        for Header { name, value } in parsed.headers.iter().filter(|it| !hop.owns(it.name)) {
            add_line(&mut head, name, b": ", value);
        }
        match (body, hop.length) {
            (Framing::Length(_), Length::Agreed(_, digits)) => {
                add_line(&mut head, "Content-Length", b": ", digits)
            }
            (Framing::Length(_), _) => {}
            _ => head.extend_from_slice(b"Transfer-Encoding: chunked\r\n"),
        }
        let keeps_connection = is_http11 && !hop.has_option("close") && body != Framing::UntilClose;
        Some(Self {
            status,
            keeps_connection,
            head,
            body,
            piece: start..start,
        })
    }

    /// Tells the caller that its connection will be closed.
    pub fn mark_as_last(&mut self) {
        self.head.extend_from_slice(b"Connection: close\r\n");
    }

    /// Takes in the buffer's new bytes, and counts those beyond the reply's end. `None` if the body is malformed.
    pub fn scan(&mut self, buffer: &[u8]) -> Option<usize> {
        self.piece.end += self.body.scan(&buffer[self.piece.end..])?;
        let beyond = buffer.len() - self.piece.end;
        // They answer nothing that was asked, and must not be taken for the next caller's reply.
        self.keeps_connection &= beyond == 0;
        Some(beyond)
    }

    /// What the caller gets for the bytes scanned so far. The buffer must be emptied before the next are read.
    /// A head that has yet to go takes the old one's place, so that one `send` carries it with the body.
    pub fn pass<'a>(&mut self, buffer: &'a mut Vec<u8>) -> &'a [u8] {
        let mut before = take(&mut self.head);
        let piece = take(&mut self.piece);
        buffer.truncate(piece.end);
        if !before.is_empty() {
            before.extend_from_slice(b"\r\n");
        }
        if self.body == Framing::UntilClose && !piece.is_empty() {
            before.extend_from_slice(format!("{:x}\r\n", piece.len()).as_bytes());
            buffer.extend_from_slice(b"\r\n");
        }
        let Some(start) = piece.start.checked_sub(before.len()) else {
            buffer.splice(..piece.start, before);
            return buffer;
        };
        buffer[start..piece.start].copy_from_slice(&before);
        &buffer[start..]
    }

    /// Whether the body is known to go on.
    pub fn has_more(&self) -> bool {
        !matches!(self.body, Framing::OVER | Framing::UntilClose)
    }

    pub fn is_whole(&self) -> bool {
        self.body == Framing::OVER
    }

    /// What ends the reply when the agent closes its connection. `None` if that has cut it short.
    pub fn end_at_close(&self) -> Option<&'static [u8]> {
        (self.body == Framing::UntilClose).then_some(b"0\r\n\r\n")
    }
}

/// What a reply's headers say about its framing and its connection.
#[derive(Default)]
struct Hop<'a> {
    length: Length<'a>,
    /// The last `Transfer-Encoding`.
    codings: Option<&'a [u8]>,
    /// What `Connection` names, other than `keep-alive`.
    options: Vec<&'a [u8]>,
}

#[derive(Clone, Copy, Default)]
enum Length<'a> {
    #[default]
    Unstated,
    /// With its digits, as they first came.
    Agreed(u64, &'a [u8]),
    Unclear,
}

impl<'a> Hop<'a> {
    fn of(headers: &[Header<'a>]) -> Self {
        let mut hop = Self::default();
        for Header { name, value } in headers {
            if name.eq_ignore_ascii_case("content-length") {
                hop.length = items(value).fold(hop.length, Length::and);
            } else if name.eq_ignore_ascii_case("transfer-encoding") {
                hop.codings = Some(value);
            } else if name.eq_ignore_ascii_case("connection") {
                hop.options
                    .extend(items(value).filter(|it| !it.eq_ignore_ascii_case(b"keep-alive")));
            }
        }
        hop
    }

    fn has_option(&self, option: &str) -> bool {
        self.options
            .iter()
            .any(|it| it.eq_ignore_ascii_case(option.as_bytes()))
    }

    /// Whether a header is for the shim alone.
    fn owns(&self, name: &str) -> bool {
        is_hop_by_hop(name) || name.eq_ignore_ascii_case("content-length") || self.has_option(name)
    }
}

impl<'a> Length<'a> {
    fn and(self, digits: &'a [u8]) -> Self {
        match (self, stated_length(digits)) {
            (Self::Unstated, Some(length)) => Self::Agreed(length, digits),
            (Self::Agreed(earlier, _), Some(length)) if length == earlier => self,
            _ => Self::Unclear,
        }
    }
}

fn add_line<const N: usize>(head: &mut Vec<u8>, name: &str, between: &[u8; N], value: &[u8]) {
    head.extend_from_slice(name.as_bytes());
    head.extend_from_slice(between);
    head.extend_from_slice(value);
    head.extend_from_slice(b"\r\n");
}

/// As in hyper, a list that is not ASCII names no coding.
fn ends_in_chunked(codings: &[u8]) -> bool {
    codings.is_ascii()
        && items(codings)
            .next_back()
            .is_some_and(|it| it.eq_ignore_ascii_case(b"chunked"))
}

fn items(list: &[u8]) -> impl DoubleEndedIterator<Item = &[u8]> {
    list.split(|byte| *byte == b',').map(<[u8]>::trim_ascii)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What the caller gets of a reply that arrives in one read, and whether the agent's connection is kept.
    fn passed(arrived: &str) -> (String, bool) {
        let mut buffer = arrived.as_bytes().to_vec();
        let mut reply = Reply::read(&buffer, false).unwrap().unwrap();
        reply.scan(&buffer).unwrap();
        (
            String::from_utf8(reply.pass(&mut buffer).to_vec()).unwrap(),
            reply.keeps_connection,
        )
    }

    #[test]
    fn the_new_head_meets_the_body_whether_it_is_shorter_or_longer_than_the_old() {
        let plain = "HTTP/1.1 200 OK\r\nA: b\r\nContent-Length: 2\r\n\r\nhi";
        for (arrived, keeps_connection) in [
            (plain, true),
            (&format!("{plain}HTTP/1.1 200 OK"), false),
            (&format!("HTTP/1.1 103 Early Hints\r\n\r\n{plain}"), true),
            ("HTTP/1.1 200 OK\nContent-Length:2\nA:b\n\nhi", true),
            (
                "HTTP/1.1 200 OK\r\nContent-Length: 2, 02\r\nA: b\r\nConnection: keep-alive\r\n\r\nhi",
                true,
            ),
            (
                "HTTP/1.1 200 OK\r\nC: d\r\nA: b\r\nConnection: c, Close\r\nContent-Length: 2\r\n\r\nhi",
                false,
            ),
        ] {
            assert_eq!(
                passed(arrived),
                (plain.to_owned(), keeps_connection),
                "{arrived:?}"
            );
        }
    }

    #[test]
    fn a_body_that_ends_with_its_connection_is_sent_in_chunks() {
        let expected = "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nhi\r\n";
        assert_eq!(
            passed("HTTP/1.0 200 OK\r\n\r\nhi"),
            (expected.to_owned(), false)
        );
    }

    #[test]
    fn lengths_that_disagree_are_refused_in_any_order() {
        for lengths in ["1, 2", "x, 1", "1, x, 1", "1\r\nContent-Length: 2", ""] {
            let arrived = format!("HTTP/1.1 200 OK\r\nContent-Length: {lengths}\r\n\r\n");
            assert!(
                Reply::read(arrived.as_bytes(), false).is_err(),
                "{lengths:?}"
            );
        }
    }
}
