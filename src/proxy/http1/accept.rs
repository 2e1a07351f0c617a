//! The list of what is relayed. hyper serves everything else.
//!
//! A request is relayed only if it has arrived whole, and:
//!
//! - it is HTTP/1.1, with a target that starts with `/`;
//! - it is a GET or HEAD without a body, or a PUT, POST or DELETE from a caller that may write;
//! - it is no register, deregister, endless stream or endpoint of the shim's own;
//! - its words are one space apart, each header is spelled `Name: value`, and each line ends in CRLF;
//! - it has one `Host`, and at most one `Content-Length`, which is digits alone;
//! - it has no `Expect`, and no hop-by-hop header but `Connection: keep-alive`.
//!   So it has no `Transfer-Encoding` and no `Upgrade`.

use httparse::{Header, Request};

use super::framing::stated_length;
use crate::consul::{self, write::Route};
use crate::proxy::{admin, headers::is_hop_by_hop};

/// What the list depends on besides the request.
#[derive(Clone, Copy)]
pub struct Terms<'a> {
    /// The upstream's name, which takes the place of the caller's `Host`.
    pub host: &'a [u8],
    pub may_write: bool,
    /// Toward an HTTPS agent they share HTTP/2 connections instead.
    pub takes_blocking_queries: bool,
}

pub struct Accepted {
    /// What the agent is sent: the bytes that came, but for `Host` and `Connection`.
    pub bytes: Vec<u8>,
    pub is_read: bool,
    pub is_head: bool,
    pub is_parked: bool,
}

/// `head` is what httparse made of the start of `unread`. Also returns how many bytes the request has there.
pub fn accept(
    head: &Request<'_, '_>,
    unread: &[u8],
    terms: &Terms<'_>,
) -> Option<(Accepted, usize)> {
    let method = head.method?;
    let target = head.path?;
    let (path, query) = target.split_once('?').unwrap_or((target, ""));
    let is_read = matches!(method, "GET" | "HEAD");
    let is_write = matches!(method, "PUT" | "POST" | "DELETE");
    let is_parked = method == "GET" && consul::is_parked(path, query);
    let is_for_hyper = !(is_read || is_write && terms.may_write)
        || !path.starts_with('/')
        || path.starts_with(admin::PREFIX)
        || is_write && Route::of(path).is_some()
        || consul::is_endless(path)
        || is_parked && !terms.takes_blocking_queries;
    if is_for_hyper {
        return None;
    }

    let mut rest = unread;
    let mut bytes = Vec::with_capacity(unread.len().min(1024) + terms.host.len());
    bytes.extend_from_slice(take_line(
        &mut rest,
        method,
        b" ",
        target.as_bytes(),
        b" HTTP/1.1\r\n",
    )?);
    let mut has_host = false;
    let mut length = None;
    for Header { name, value } in head.headers.iter() {
        let line = take_line(&mut rest, name, b": ", value, b"\r\n")?;
        let is = |wanted: &str| name.eq_ignore_ascii_case(wanted);
        if is("host") && !has_host {
            has_host = true;
            [b"Host: ", terms.host, b"\r\n"]
                .iter()
                .for_each(|it| bytes.extend_from_slice(it));
        } else if is("content-length") && length.is_none() {
            length = Some(usize::try_from(stated_length(value)?).ok()?);
            bytes.extend_from_slice(line);
        } else if is("connection") && value.eq_ignore_ascii_case(b"keep-alive") {
            continue;
        } else if is("host") || is("content-length") || is("expect") || is_hop_by_hop(name) {
            return None;
        } else {
            bytes.extend_from_slice(line);
        }
    }
    let (body, after) = rest
        .strip_prefix(b"\r\n")?
        .split_at_checked(length.unwrap_or(0))?;
    if !has_host || is_read && !body.is_empty() {
        return None;
    }
    let empty_line_and_body = &rest[..rest.len() - after.len()];
    bytes.extend_from_slice(empty_line_and_body);
    Some((
        Accepted {
            bytes,
            is_read,
            is_head: method == "HEAD",
            is_parked,
        },
        unread.len() - after.len(),
    ))
}

/// Takes a line off `rest`, if it has only `between` and `end` around the two parts that httparse found in it.
/// Those parts hold no line end, so any other spelling either changes `between` or moves `end`.
fn take_line<'a, const N: usize, const M: usize>(
    rest: &mut &'a [u8],
    first: &str,
    between: &[u8; N],
    second: &[u8],
    end: &[u8; M],
) -> Option<&'a [u8]> {
    let line = rest.split_off(..first.len() + N + second.len() + M)?;
    (line[first.len()..].starts_with(between) && line.ends_with(end)).then_some(line)
}

#[cfg(test)]
mod tests {
    use super::*;

    const OPEN: Terms<'_> = Terms {
        host: b"agent",
        may_write: true,
        takes_blocking_queries: true,
    };

    fn relayed(request: &str, terms: &Terms<'_>) -> Option<(String, usize)> {
        let mut headers = [httparse::EMPTY_HEADER; 8];
        let mut head = Request::new(&mut headers);
        assert!(
            head.parse(request.as_bytes()).unwrap().is_complete(),
            "{request:?}"
        );
        accept(&head, request.as_bytes(), terms)
            .map(|(it, length)| (String::from_utf8(it.bytes).unwrap(), length))
    }

    #[test]
    fn a_plain_request_goes_on_as_it_came_but_for_its_host_and_connection() {
        let sent = "PUT /v1/kv/a?b HTTP/1.1\r\nx-A: \r\nhost: shim\r\nConnection: Keep-Alive\r\nContent-Length: 2\r\n\r\nab";
        let expected =
            "PUT /v1/kv/a?b HTTP/1.1\r\nx-A: \r\nHost: agent\r\nContent-Length: 2\r\n\r\nab";
        assert_eq!(
            relayed(&format!("{sent}GET /"), &OPEN),
            Some((expected.to_owned(), sent.len()))
        );
    }

    #[test]
    fn any_other_request_line_is_left_to_hyper() {
        let is_relayed =
            |line: &str, terms| relayed(&format!("{line}\nHost: a\r\n\r\n"), terms).is_some();
        for line in [
            "GET / HTTP/1.0\r",
            "GET / HTTP/1.1",
            "get / HTTP/1.1\r",
            "OPTIONS / HTTP/1.1\r",
            "CONNECT / HTTP/1.1\r",
            "GET * HTTP/1.1\r",
            "GET http://a/ HTTP/1.1\r",
            "GET /_shim/status HTTP/1.1\r",
            "GET /v1/agent/monitor?loglevel=debug HTTP/1.1\r",
            "PUT /v1/agent/service/register?x HTTP/1.1\r",
            "PUT /v1/agent/service/deregister/web HTTP/1.1\r",
            "PUT /%761%2fcatalog/deregister HTTP/1.1\r",
        ] {
            assert!(!is_relayed(line, &OPEN), "{line:?}");
        }
        let strict = Terms {
            may_write: false,
            takes_blocking_queries: false,
            ..OPEN
        };
        for line in [
            "PUT / HTTP/1.1\r",
            "POST / HTTP/1.1\r",
            "DELETE / HTTP/1.1\r",
            "GET /?index=7 HTTP/1.1\r",
        ] {
            assert!(
                is_relayed(line, &OPEN) && !is_relayed(line, &strict),
                "{line:?}"
            );
        }
    }

    #[test]
    fn any_doubt_about_the_framing_is_left_to_hyper() {
        let is_relayed = |lines: &str| {
            relayed(&format!("PUT / HTTP/1.1\r\nHost: a\r\n{lines}\r\nx"), &OPEN).is_some()
        };
        assert!(is_relayed("Content-Length: 1\r\n"));
        for lines in [
            "Content-Length: 1\r\ncontent-length: 1\r\n",
            "Content-Length: +1\r\n",
            "Content-Length: 1, 1\r\n",
            "Content-Length: 2\r\n",
            "Content-Length:1\r\n",
            "Content-Length:  1\r\n",
            "Content-Length:\t1\r\n",
            "Content-Length: 1 \r\n",
            "Content-Length: 1\n",
            "Content-Length:1 \r\n",
            "Content-Length: 1\r\nA: \n",
            "Transfer-Encoding: chunked\r\n",
            "Expect: 100-continue\r\n",
            "Upgrade: h2c\r\n",
            "Connection: close\r\n",
            "Connection: keep-alive, Content-Length\r\n",
            "Host: b\r\n",
        ] {
            assert!(!is_relayed(lines), "{lines:?}");
        }
        for request in [
            "GET / HTTP/1.1\r\n\r\n",
            "GET / HTTP/1.1\r\nHost: a\r\n\n",
            "GET / HTTP/1.1\r\nHost: a\r\nContent-Length: 1\r\n\r\nx",
        ] {
            assert_eq!(relayed(request, &OPEN), None, "{request:?}");
        }
    }
}
