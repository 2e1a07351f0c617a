//! A whole reply from Consul, and what it means.

use std::fmt;

use bytes::Bytes;
use http::header::DATE;
use http::{Response, StatusCode};
use jiff::Timestamp;
use jiff::fmt::rfc2822::DateTimeParser;

const RPC_PREFIX: &str = "rpc error making call: ";
/// Compared whole, because an unknown ID that contains the phrase is echoed in a 403 too.
const DEAD_TOKEN: [&str; 2] = [
    "ACL not found",
    "ACL system must be bootstrapped before making any requests that require authorization: ACL not found",
];
/// The last is the answer to a check for a service that the agent lacks.
const UNKNOWN: [&str; 3] = ["Unknown service", "Unknown check", "ServiceID \""];
const NO_SUCH_SERVICE: [&str; 2] = ["unknown service ID: ", "ServiceId "];
/// How much of a reply goes into a log line or an error.
const QUOTED_CHARACTERS: usize = 200;

#[derive(Clone, Debug)]
pub struct Reply(pub Response<Bytes>);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// Up to 1.10 with ACLs off, this is also the answer for an unknown ID.
    Accepted,
    /// No such service or check.
    Unknown,
    /// The token has expired, was deleted, or never existed.
    DeadToken,
    /// A valid token without the right, or a blocked endpoint or address.
    Denied,
    /// The ID cannot be put in a path. If Consul redirects, that names another ID, so it is never followed.
    Unaddressable,
    /// Overload or no leader.
    Trouble,
    Rejected,
}

impl Reply {
    pub fn verdict(&self) -> Verdict {
        let status = self.0.status();
        if status == StatusCode::OK {
            return Verdict::Accepted;
        }
        let body = String::from_utf8_lossy(self.0.body());
        let message = body.trim_end().trim_start_matches(RPC_PREFIX);
        let unknown = UNKNOWN.iter().any(|start| message.starts_with(start));
        match status.as_u16() {
            403 | 404 | 500 if unknown => Verdict::Unknown,
            403 if DEAD_TOKEN.contains(&message) => Verdict::DeadToken,
            403 => Verdict::Denied,
            300..400 => Verdict::Unaddressable,
            400 if message.is_empty() => Verdict::Unaddressable,
            429 | 500.. => Verdict::Trouble,
            _ => Verdict::Rejected,
        }
    }

    /// Whether the agent lacks the service that was read by its ID. In 1.12 that is a 403
    /// if the message, which echoes the ID, happens to contain the words of an ACL error.
    pub(super) fn is_not_found(&self) -> bool {
        match self.0.status() {
            StatusCode::NOT_FOUND => true,
            StatusCode::FORBIDDEN => NO_SUCH_SERVICE
                .iter()
                .any(|it| self.0.body().starts_with(it.as_bytes())),
            _ => false,
        }
    }

    /// The agent's `block_endpoints` covers the path.
    pub(super) fn is_blocked(&self) -> bool {
        self.0.status() == StatusCode::FORBIDDEN
            && self.0.body().starts_with(b"Endpoint is blocked")
    }

    /// How an ACL endpoint answers if this agent has ACLs off.
    pub(super) fn says_acls_are_off(&self) -> bool {
        self.0.status() == StatusCode::UNAUTHORIZED
            && self.0.body().starts_with(b"ACL support disabled")
    }

    /// Consul has turned the call away unread, as `limits.request_limits` makes it do.
    pub fn is_overload(&self) -> bool {
        matches!(
            self.0.status(),
            StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE
        ) && !self.is_health_report()
    }

    /// The agent's health route answers 429 and 503 for a service that is warning or critical, with JSON.
    pub(super) fn is_health_report(&self) -> bool {
        self.0.body().trim_ascii().starts_with(b"{")
    }

    /// Whether Consul says that ACLs hid part of a list. Only 1.11 and later can.
    pub(super) fn is_filtered(&self) -> bool {
        let header = self.0.headers().get("x-consul-results-filtered-by-acls");
        header.is_some_and(|value| value == "true")
    }

    /// The agent's time of day, to the second.
    pub(super) fn date(&self) -> Option<Timestamp> {
        let date = self.0.headers().get(DATE)?;
        DateTimeParser::new().parse_timestamp(date).ok()
    }
}

impl fmt::Display for Reply {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let body = String::from_utf8_lossy(self.0.body());
        let start: String = body.trim().chars().take(QUOTED_CHARACTERS).collect();
        write!(out, "{} {start:?}", self.0.status().as_u16())
    }
}

#[cfg(test)]
mod tests {
    use super::{Verdict::*, *};

    #[test]
    fn replies_of_every_version_are_understood() {
        for (status, body, expected) in [
            (200, "", Accepted),
            (500, r#"Unknown service {"a" {}}"#, Unknown),
            (500, "rpc error making call: Unknown service 'a'", Unknown),
            (
                404,
                r#"Unknown service ID "a". Ensure that the service ID is passed"#,
                Unknown,
            ),
            (404, r#"Unknown check ID "a""#, Unknown),
            (403, r#"Unknown service "ACL not found""#, Unknown),
            (403, "ACL not found", DeadToken),
            (
                403,
                "rpc error making call: rpc error making call: ACL not found\n",
                DeadToken,
            ),
            (403, DEAD_TOKEN[1], DeadToken),
            (
                403,
                "Permission denied: lacks 'service:write' on \"ACL not found",
                Denied,
            ),
            (403, "Access is restricted", Denied),
            (500, "ACL not found", Trouble),
            (500, "No cluster leader", Trouble),
            (429, "", Trouble),
            (301, "", Unaddressable),
            (400, "", Unaddressable),
            (404, "404 page not found", Rejected),
            (400, "Unknown service", Rejected),
        ] {
            let reply = Reply(
                Response::builder()
                    .status(status)
                    .body(body.into())
                    .unwrap(),
            );
            assert_eq!(reply.verdict(), expected, "{status} {body}");
        }
    }

    #[test]
    fn an_id_that_reads_like_an_acl_error_is_still_not_found() {
        for (status, body, expected) in [
            (404, "unknown service ID: web", true),
            (403, "unknown service ID: Permission denied", true),
            (403, "ServiceId ACL not found", true),
            (403, "ACL not found", false),
            (
                403,
                "Permission denied: lacks 'service:read' on \"ServiceId ",
                false,
            ),
        ] {
            let reply = Reply(
                Response::builder()
                    .status(status)
                    .body(body.into())
                    .unwrap(),
            );
            assert_eq!(reply.is_not_found(), expected, "{status} {body}");
        }
    }
}
