//! The limits of a head, and the headers that concern one hop only, which hyper leaves to us.

use http::header::{CONNECTION, CONTENT_LENGTH, TRANSFER_ENCODING};
use http::{HeaderMap, HeaderName, HeaderValue, Request, Uri, Version};
use http_body::Body;

/// The request line and headers. Long filters make long request lines.
pub const MAX_HEAD: usize = 64 * 1024;
/// hyper's own limit.
pub const MAX_HEADERS: usize = 100;

/// Says what the shim has done.
pub const SUMMARY: &str = "x-consul-shim";

const HOP_BY_HOP: [&str; 8] = [
    "connection",
    "keep-alive",
    "proxy-authenticate",
    "proxy-authorization",
    "proxy-connection",
    "te",
    "transfer-encoding",
    "upgrade",
];

pub fn is_hop_by_hop(name: impl AsRef<str>) -> bool {
    HOP_BY_HOP
        .iter()
        .any(|it| it.eq_ignore_ascii_case(name.as_ref()))
}

pub fn strip_hop_by_hop(headers: &mut HeaderMap) {
    if !headers.keys().any(is_hop_by_hop) {
        return;
    }
    let options = headers
        .get_all(CONNECTION)
        .iter()
        .flat_map(|value| value.as_bytes().split(|byte| *byte == b','));
    let named = options.filter_map(|name| HeaderName::from_bytes(name.trim_ascii()).ok());
    let doomed: Vec<HeaderName> = named
        .chain(headers.keys().filter(|it| is_hop_by_hop(it)).cloned())
        .collect();
    for name in doomed {
        headers.remove(name);
    }
}

/// Makes a request fit for an HTTP/1.1 origin, whatever it arrived as.
pub fn prepare<B: Body>(request: &mut Request<B>) {
    strip_hop_by_hop(request.headers_mut());
    *request.version_mut() = Version::HTTP_11;
    if request.uri().authority().is_some() {
        *request.uri_mut() = request
            .uri()
            .path_and_query()
            .cloned()
            .map_or_else(Uri::default, Uri::from);
    }
    // Without this, hyper would drop the body of a GET.
    if !request.body().is_end_stream() && !request.headers().contains_key(CONTENT_LENGTH) {
        request
            .headers_mut()
            .insert(TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
    }
}
