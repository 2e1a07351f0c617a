//! What must hold of each parser for any input. `tests/fuzz` drives these, and
//! the unit tests run them over mutated samples.

use bytes::Bytes;
use http::{HeaderValue, Request, Response, Uri};
use percent_encoding::{NON_ALPHANUMERIC, percent_encode};
use serde_json::{Value, json};

use crate::consul::write::{CatalogDeregistration, Registration, Route};
use crate::consul::{self, Member, Members, Reply, Verdict};
use crate::model::{Id, Kind};
pub use crate::proxy::differential::{replies as relayed_replies, requests as relayed_requests};
use crate::proxy::target::host_and_port;

/// Any path is routed without a panic, and any ID comes out of its path as it went in.
pub fn route(input: &[u8]) {
    if let Ok(uri) = Uri::try_from(input) {
        consul::is_parked(uri.path(), uri.query().unwrap_or_default());
        if let Some(Route::Deregister(_, id)) = Route::of(uri.path()) {
            assert!(id.as_str().len() < uri.path().len());
        }
    }
    let path = format!(
        "/v1/agent/service/deregister/{}",
        percent_encode(input, NON_ALPHANUMERIC)
    );
    let id = str::from_utf8(input).ok().and_then(Id::new);
    assert_eq!(
        Route::of(&path),
        id.map(|id| Route::Deregister(Kind::Service, id))
    );
}

/// Takes lines: the target, `X-Consul-Token` and `Authorization`. A token in the query always wins.
pub fn token(input: &[u8]) {
    let mut lines = input.split(|byte| *byte == b'\n');
    let Ok(request) = Request::put(lines.next().unwrap_or_default()).body(()) else {
        return;
    };
    let mut head = request.into_parts().0;
    for (name, line) in ["x-consul-token", "authorization"].into_iter().zip(lines) {
        head.headers.extend(
            HeaderValue::from_bytes(line)
                .ok()
                .map(|value| (http::HeaderName::from_static(name), value)),
        );
    }
    consul::scope_of(&head);
    assert!(consul::token_of(&head).is_none_or(|token| !token.expose().is_empty()));
    let query = head.uri.query().unwrap_or_default();
    if let Ok(uri) = format!(
        "/?token={}&{query}",
        percent_encode(input, NON_ALPHANUMERIC)
    )
    .parse()
    {
        head.uri = uri;
        assert!(consul::token_of(&head).is_some_and(|token| token.expose() == input));
    }
}

/// What follows the first JSON value changes nothing, and a later duplicate wins.
pub fn body(input: &[u8]) {
    let trailing = [input, br#" {"ID":"other","ServiceID":"other"}"#].concat();
    let read = |route: &Route, body: &[u8]| {
        let said = Registration::read(route, body)?;
        let checks: Vec<Id> = said.checks.into_iter().map(|it| it.body.id).collect();
        Some((
            said.node,
            said.services
                .into_iter()
                .map(|it| it.instance)
                .collect::<Vec<_>>(),
            checks,
        ))
    };
    for route in [
        Route::RegisterService,
        Route::RegisterCheck,
        Route::RegisterInCatalog,
    ] {
        let said = read(&route, input);
        assert!(said.is_none() || said == read(&route, &trailing));
    }
    let said = CatalogDeregistration::read(input);
    assert!(said.is_none() || said == CatalogDeregistration::read(&trailing));

    let is_one_object = serde_json::from_slice::<Value>(input).is_ok_and(|it| it.is_object());
    if let (true, Some(start)) = (is_one_object, input.trim_ascii_end().strip_suffix(b"}")) {
        let overridden = read(
            &Route::RegisterService,
            &[start, br#","iD":"last"}"#].concat(),
        );
        assert!(overridden.is_none_or(|(_, services, _)| services[0].id.as_str() == "last"));
    }
}

/// Takes two bytes of status and a body. No echoed ID can pass for a dead token.
pub fn reply(input: &[u8]) {
    let Some((status, body)) = input.split_first_chunk() else {
        return;
    };
    let status = 100 + u16::from_be_bytes(*status) % 500;
    let verdict = |body: Vec<u8>| {
        let reply = Reply(
            Response::builder()
                .status(status)
                .body(Bytes::from(body))
                .ok()?,
        );
        assert!(!reply.to_string().contains(char::is_control));
        Some(reply.verdict())
    };
    let plain = verdict(body.to_vec());
    assert_eq!(plain == Some(Verdict::Accepted), status == 200);
    assert!(plain != Some(Verdict::DeadToken) || status == 403);
    for prefix in [
        "Unknown service ",
        "rpc error making call: Permission denied: ",
    ] {
        assert_ne!(
            verdict([prefix.as_bytes(), body].concat()),
            Some(Verdict::DeadToken)
        );
    }
}

/// A target means a member only if its host is that member's name or address.
pub fn target(input: &[u8]) {
    let Some((uri, (host, port))) = Uri::try_from(input)
        .ok()
        .and_then(|uri| Some((uri.clone(), host_and_port(&uri)?)))
    else {
        return;
    };
    assert!(
        uri.scheme_str() == Some("http")
            && uri.authority().is_some_and(|it| !it.as_str().contains('@'))
    );
    assert_eq!(port, uri.port_u16().unwrap_or(80));
    let member = serde_json::from_value::<Member>(
        json!({ "Name": "Worker", "Addr": "127.0.0.2", "Status": 1 }),
    );
    if !member.into_iter().collect::<Members>().at(&host).is_empty() {
        let stated = uri.host().unwrap_or_default().to_ascii_lowercase();
        let is_mapped = stated.starts_with('[') && stated.contains("ffff:");
        assert!(
            matches!(stated.as_str(), "worker" | "127.0.0.2") || is_mapped,
            "{uri}"
        );
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    #[test]
    fn every_parser_holds_on_its_samples_and_on_mutations_of_them() {
        let parsers = [
            ("route", super::route as fn(&[u8])),
            ("token", super::token),
            ("body", super::body),
            ("reply", super::reply),
            ("target", super::target),
            ("relayed_requests", super::relayed_requests),
            ("relayed_replies", super::relayed_replies),
        ];
        for (name, parser) in parsers {
            for file in fs::read_dir(format!(
                "{}/tests/fuzz/samples/{name}",
                env!("CARGO_MANIFEST_DIR")
            ))
            .unwrap()
            {
                let (sample, mut random) = (
                    fs::read(file.unwrap().path()).unwrap(),
                    fastrand::Rng::with_seed(1),
                );
                parser(&sample);
                for _ in 0..300 {
                    let (mut mutant, at) = (sample.clone(), random.usize(..sample.len()));
                    mutant.splice(
                        at..sample.len().min(at + random.usize(..3)),
                        [sample[random.usize(..sample.len())]],
                    );
                    parser(&mutant);
                }
            }
        }
    }
}
