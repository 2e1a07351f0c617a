//! Keeps what is needed to send a harmless request a second time.

use bytes::Bytes;
use http::{Method, Request};
use http_body::Body;

use super::RequestBody;

/// A request's head as lines in one allocation. Cloning the headers instead
/// would pin the caller's whole read buffer for as long as a query is parked.
pub(super) struct Resend {
    method: Method,
    lines: Vec<u8>,
}

impl Resend {
    /// `None` unless the request is a GET or HEAD without a body.
    pub fn of(request: &Request<RequestBody>) -> Option<Self> {
        let method = request.method();
        if !matches!(*method, Method::GET | Method::HEAD) || !request.body().is_end_stream() {
            return None;
        }
        let mut lines = Vec::with_capacity(256);
        lines.extend_from_slice(request.uri().path_and_query()?.as_str().as_bytes());
        for (name, value) in request.headers() {
            for line in [name.as_ref(), value.as_bytes()] {
                lines.push(b'\n');
                lines.extend_from_slice(line);
            }
        }
        let method = method.clone();
        Some(Self { method, lines })
    }

    pub fn to_request(&self) -> Option<Request<RequestBody>> {
        let mut lines = self.lines.split(|byte| *byte == b'\n');
        let mut request = Request::builder().method(&self.method).uri(lines.next()?);
        while let Some(name) = lines.next() {
            request = request.header(name, lines.next()?);
        }
        request.body(RequestBody::Whole(Bytes::new())).ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn request(method: &str, body: &'static str) -> Request<RequestBody> {
        let head = Request::builder().method(method).uri("/v1/kv/a%2Fb?raw");
        let head = head
            .header("a", "1")
            .header("a", "")
            .header("b", &b"\xff: x"[..]);
        head.body(RequestBody::Whole(body.into())).unwrap()
    }

    #[test]
    fn the_second_request_equals_the_first() {
        let first = request("GET", "");
        let second = Resend::of(&first).unwrap().to_request().unwrap();
        assert_eq!(second.uri(), first.uri());
        assert_eq!(second.headers(), first.headers());
    }

    #[test]
    fn writes_and_bodies_are_never_sent_twice() {
        for (method, body) in [("PUT", ""), ("DELETE", ""), ("POST", ""), ("GET", "x")] {
            assert!(Resend::of(&request(method, body)).is_none(), "{method}");
        }
    }
}
