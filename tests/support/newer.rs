//! Rewrites an older agent's replies as Consul 1.12 and later give them.

use percent_encoding::percent_decode_str;

use super::{Exchange, Message, ROOT, Reaction};

const NOT_BOOTSTRAPPED: &str = "rpc error making call: ACL system must be bootstrapped before making any requests \
                                that require authorization: ACL not found";
const DENIED: &str = "Permission denied: token with AccessorID '00000000-0000-0000-0000-000000000002' \
                      lacks permission 'service:write' on \"web\"";

pub fn newer_consul(exchange: &Exchange) -> Reaction {
    let path = exchange.request.target().split('?').next().unwrap();
    let deregister = ["service", "check"]
        .into_iter()
        .find_map(|kind| Some((kind, path.strip_prefix(&format!("/v1/agent/{kind}/deregister/"))?)))
        .map(|(kind, id)| (kind, percent_decode_str(id).decode_utf8_lossy().into_owned()));
    // With ACLs off an older agent says 200 either way, so only a look beforehand can tell.
    let unknown = deregister.filter(|(kind, id)| {
        let listed = exchange.agent.token(ROOT).try_get(&format!("/v1/agent/{kind}s"));
        let decoded_again = percent_decode_str(id).decode_utf8_lossy();
        listed.is_some_and(|it| [id.as_str(), &decoded_again].iter().all(|id| it.json().get(id).is_none()))
    });
    let Some(response) = exchange.forward() else { return Reaction::Reset };
    Reaction::Answer(match (response.status(), response.text(), unknown) {
        (200 | 500, _, Some((kind, id))) => Message::response(
            404,
            &format!("Unknown {kind} ID {id:?}. Ensure that the {kind} ID is passed, not the {kind} name."),
        ),
        (403, text, _) if text.ends_with("ACL not found") => Message::response(403, NOT_BOOTSTRAPPED),
        (403, text, _) if text.contains("Permission denied") => Message::response(403, DENIED),
        _ => response,
    })
}
