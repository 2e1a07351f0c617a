//! Rewrites an older agent's replies as later versions give them.

use percent_encoding::percent_decode_str;

use super::{Exchange, Message, ROOT, Reaction, Value, json};

const NOT_BOOTSTRAPPED: &str = "rpc error making call: ACL system must be bootstrapped before making any requests \
                                that require authorization: ACL not found";
const FILTERED: &str = "X-Consul-Results-Filtered-By-ACLs";
const DENIED: &str = "Permission denied: token with AccessorID '00000000-0000-0000-0000-000000000002' \
                      lacks permission 'service:write' on \"web\"";

/// From 1.12.
pub fn newer_consul(exchange: &Exchange) -> Reaction {
    let path = exchange.request.target().split('?').next().unwrap();
    let deregister = ["service", "check"]
        .into_iter()
        .find_map(|kind| {
            Some((
                kind,
                path.strip_prefix(&format!("/v1/agent/{kind}/deregister/"))?,
            ))
        })
        .map(|(kind, id)| {
            (
                kind,
                percent_decode_str(id).decode_utf8_lossy().into_owned(),
            )
        });
    // With ACLs off an older agent says 200 either way, so only a look beforehand can tell.
    let unknown = deregister.filter(|(kind, id)| {
        let listed = exchange
            .agent
            .token(ROOT)
            .try_get(&format!("/v1/agent/{kind}s"));
        let decoded_again = percent_decode_str(id).decode_utf8_lossy();
        listed.is_some_and(|it| {
            [id.as_str(), &decoded_again]
                .iter()
                .all(|id| it.json().get(id).is_none())
        })
    });
    let Some(response) = exchange.forward() else {
        return Reaction::Reset;
    };
    Reaction::Answer(match (response.status(), response.text(), unknown) {
        (200 | 500, _, Some((kind, id))) => Message::response(
            404,
            &format!(
                "Unknown {kind} ID {id:?}. Ensure that the {kind} ID is passed, not the {kind} name."
            ),
        ),
        (403, text, _) if text.trim_start_matches("rpc error making call: ") == "ACL not found" => {
            Message::response(403, NOT_BOOTSTRAPPED)
        }
        (403, text, _) if text.contains("Permission denied") => Message::response(403, DENIED),
        _ => response,
    })
}

/// Adds services with several ports, and says "filtered by ACLs" of whole lists.
pub fn consul_1_22(exchange: &Exchange) -> Reaction {
    let (mut request, agent) = (exchange.request.clone(), exchange.agent);
    let path = request.target().split('?').next().unwrap().to_owned();
    if exchange.is("PUT", "/v1/agent/service/register")
        && let mut body = request.json()
        && let Some(ports) = body.as_object_mut().unwrap().remove("Ports")
    {
        body["Port"] = ports
            .as_array()
            .unwrap()
            .iter()
            .find(|it| it["Default"] == true)
            .unwrap()["Port"]
            .clone();
        body["Meta"] = json!({ "ports": ports.to_string() });
        request = request.with_body(body.to_string());
    }
    let Reaction::Answer(mut response) = newer_consul(&Exchange {
        request: request.clone(),
        agent,
    }) else {
        return Reaction::Reset;
    };
    if let Some(token) = request
        .header("X-Consul-Token")
        .filter(|_| path == "/v1/agent/services")
    {
        // A service that comes or goes between these reads is not hidden, so it must be there before and after.
        let [before, shown, after] = [ROOT, token, ROOT].map(|it| {
            let listed = agent
                .token(it)
                .try_get(&path)
                .filter(|it| it.status() == 200);
            listed
                .and_then(|it| it.json().as_object().cloned())
                .unwrap_or_default()
        });
        let hides_some = before
            .keys()
            .any(|id| after.contains_key(id) && !shown.contains_key(id));
        response
            .headers
            .retain(|(name, _)| !name.eq_ignore_ascii_case(FILTERED));
        response = response.with(FILTERED, &hides_some.to_string());
    }
    let response = rewritten(response, |json| {
        json.pointer_mut("/Config/Version")
            .into_iter()
            .for_each(|it| *it = json!("1.22.0"));
        restore_ports(json, path.starts_with("/v1/agent/"));
    });
    response.map_or(Reaction::Reset, Reaction::Answer)
}

/// Only some replies fill `Port` as well.
fn restore_ports(json: &mut Value, leaves_port_out: bool) {
    if let Some(ports) = json["Meta"]["ports"].as_str() {
        json["Ports"] = serde_json::from_str(ports).unwrap();
        json.as_object_mut()
            .unwrap()
            .retain(|name, _| name != "Port" || !leaves_port_out);
    }
    match json {
        Value::Array(items) => items
            .iter_mut()
            .for_each(|it| restore_ports(it, leaves_port_out)),
        Value::Object(fields) => fields
            .values_mut()
            .for_each(|it| restore_ports(it, leaves_port_out)),
        _ => {}
    }
}

/// Changes a reply that is JSON, and leaves any other as it is.
pub fn rewritten(response: Message, change: impl FnOnce(&mut Value)) -> Option<Message> {
    let Ok(mut json) = serde_json::from_slice(&response.body) else {
        return Some(response);
    };
    change(&mut json);
    Some(response.with_body(json.to_string()))
}
