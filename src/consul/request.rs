//! Reads a caller's request the way Consul will.

use std::sync::Arc;

use http::header::AUTHORIZATION;
use http::request::Parts;
use http::{HeaderValue, Uri};

use super::{Token, escape};
use crate::model::Scope;

pub const TOKEN_HEADER: &str = "x-consul-token";

/// The token that Consul will use: the query's, then its own header's, then a bearer's.
pub fn token_of(head: &Parts) -> Option<Token> {
    let header = |name: &str| head.headers.get(name).map(HeaderValue::as_bytes);
    let bearer = || {
        let (scheme, token) = header(AUTHORIZATION.as_str())?.split_at_checked("bearer ".len())?;
        let token = scheme.eq_ignore_ascii_case(b"bearer ").then_some(token)?;
        Token::new(token.trim_ascii())
    };
    parameter(&head.uri, "token")
        .and_then(|token| Token::new(&token))
        .or_else(|| Token::new(header(TOKEN_HEADER)?))
        .or_else(bearer)
}

/// The namespace and partition that a caller has stated. Writes ignore `?dc=`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct StatedScope {
    /// As Consul Enterprise reads the request from 1.16.
    pub with_aliases: Scope,
    /// Any other version ignores `?namespace=` and `?ap=`.
    pub without_aliases: Scope,
}

impl StatedScope {
    /// What a body or a flag states beats what the request's head does.
    pub fn under(self, scope: &Scope) -> Self {
        let [with_aliases, without_aliases] =
            [self.with_aliases, self.without_aliases].map(|it| scope.clone().over(it));
        Self {
            with_aliases,
            without_aliases,
        }
    }
}

pub fn scope_of(head: &Parts) -> StatedScope {
    let stated = |names: &[&str], header: &str| -> Option<Arc<str>> {
        let in_query = names
            .iter()
            .find_map(|name| parameter(&head.uri, name).filter(|value| !value.is_empty()));
        let value = in_query.or_else(|| Some(head.headers.get(header)?.as_bytes().to_vec()))?;
        (!value.is_empty()).then(|| String::from_utf8_lossy(&value).into())
    };
    let scope = |partition: &[&str], namespace: &[&str]| Scope {
        datacenter: None,
        partition: stated(partition, "x-consul-partition"),
        namespace: stated(namespace, "x-consul-namespace"),
    };
    StatedScope {
        with_aliases: scope(&["partition", "ap"], &["ns", "namespace"]),
        without_aliases: scope(&["partition"], &["ns"]),
    }
}

/// Whether a register takes away the checks that it does not state.
pub fn replaces_checks(uri: &Uri) -> bool {
    parameter(uri, "replace-existing-checks")
        .is_some_and(|value| matches!(&value[..], b"" | b"true"))
}

/// Whether Consul may hold a read of this path and query for minutes.
pub fn is_parked(path: &str, query: &str) -> bool {
    let blocks = |pair: &[u8]| {
        pair.strip_prefix(b"index=")
            .is_some_and(|it| !matches!(it, b"" | b"0"))
            || pair.strip_prefix(b"hash=").is_some_and(|it| !it.is_empty())
    };
    query.as_bytes().split(|byte| *byte == b'&').any(blocks) || is_endless(path)
}

pub fn is_endless(path: &str) -> bool {
    matches!(path, "/v1/agent/monitor" | "/v1/agent/metrics/stream")
}

/// The first value of a query parameter. Like Go, it passes over malformed pairs.
fn parameter(uri: &Uri, wanted: &str) -> Option<Vec<u8>> {
    let decode = |text: &str| Some(escape::decode(text.replace('+', " ").as_bytes())?.into_owned());
    uri.query()?.split('&').find_map(|pair| {
        let (name, value) = pair.split_once('=').unwrap_or((pair, ""));
        (decode(name)? == wanted.as_bytes()).then(|| decode(value))?
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn head(uri: &str, headers: &[(&str, &str)]) -> Parts {
        let request = headers
            .iter()
            .fold(http::Request::put(uri), |it, (k, v)| it.header(*k, *v));
        request.body(()).unwrap().into_parts().0
    }

    fn token(uri: &str, headers: &[(&str, &str)]) -> Option<String> {
        token_of(&head(uri, headers)).map(|it| String::from_utf8_lossy(it.expose()).into())
    }

    #[test]
    fn the_query_beats_the_header_which_beats_the_bearer() {
        let both = [("X-Consul-Token", "h"), ("Authorization", "Bearer b")];
        assert_eq!(token("/?%74oken=q+%21&token=z", &both).unwrap(), "q !");
        assert_eq!(token("/?token=&token=z", &both).unwrap(), "h");
        assert_eq!(token("/?token=%zz", &both).unwrap(), "h");
        let bearer = [("X-Consul-Token", ""), ("Authorization", "bEARER  b")];
        assert_eq!(token("/", &bearer).unwrap(), "b");
        assert_eq!(
            token("/?xtoken=a", &[("Authorization", "Basic abcdefg")]),
            None
        );
    }

    #[test]
    fn the_scope_is_only_what_the_caller_stated() {
        assert_eq!(
            scope_of(&head("/?dc=other&ns=", &[])),
            StatedScope::default()
        );
        let headers = [("X-Consul-Namespace", "b"), ("X-Consul-Partition", "p")];
        let scope = |namespace: &str, partition: &str| Scope {
            partition: Some(partition.into()),
            ..Scope::of_namespace(namespace)
        };
        assert_eq!(
            scope_of(&head("/?ns=a", &headers)).without_aliases,
            scope("a", "p")
        );
        let expected = StatedScope {
            with_aliases: scope("a", "q"),
            without_aliases: scope("b", "p"),
        };
        assert_eq!(scope_of(&head("/?namespace=a&ap=q", &headers)), expected);
    }

    #[test]
    fn only_reads_that_can_block_count_as_parked() {
        assert!(
            is_parked("/a", "wait=1m&index=7")
                && is_parked("/a", "hash=f")
                && is_parked("/v1/agent/monitor", "")
        );
        assert!(
            !is_parked("/a", "index=0&index=&hash=&reindex=7&wait=1m")
                && !is_parked("/v1/kv/index=7", "")
        );
    }
}
