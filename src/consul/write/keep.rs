//! Takes from a register what is needed to send it again, and says whether that may hold a secret.

use serde_json::Value;

use super::check::{duration, settle_time};
use crate::body::{Body, CheckBody, Fields};
use crate::consul::gojson::{Object, Unreadable, is_same_field};
use crate::model::Id;

/// Each is stated apart when the register is sent again.
const SERVICE_PARTS: [&str; 4] = ["Tags", "Check", "Checks", "Connect"];
const CHECK_PARTS: [&str; 7] = [
    "ID",
    "CheckID",
    "ServiceID",
    "Status",
    "Token",
    "Namespace",
    "Partition",
];
/// The fields of a check that cannot hold a secret. Any other may, as may one that is yet to be invented.
const PLAIN_FIELDS: [&str; 26] = [
    "Name",
    "Notes",
    "TTL",
    "Interval",
    "Timeout",
    "IntervalDuration",
    "TimeoutDuration",
    "Method",
    "TCP",
    "TCPUseTLS",
    "UDP",
    "GRPC",
    "GRPCUseTLS",
    "H2PING",
    "H2PingUseTLS",
    "OSService",
    "AliasNode",
    "AliasService",
    "TLSServerName",
    "TLSSkipVerify",
    "DisableRedirects",
    "SuccessBeforePassing",
    "FailuresBeforeWarning",
    "FailuresBeforeCritical",
    "DeregisterCriticalServiceAfter",
    "OutputMaxSize",
];

/// The agent ignores a token in the body, but for a sidecar's.
pub(super) fn agent_service(service: &Object, connect: &Object) -> Body {
    Body {
        service: without(service, &[&SERVICE_PARTS[..], &["Token"]].concat()),
        is_connect_native: connect.value("Native") == Ok(true),
        ..Body::default()
    }
}

/// Its port is stated apart too, since the agent may have picked it.
pub(super) fn nested_sidecar(sidecar: &Object) -> Body {
    Body {
        service: without(sidecar, &[&SERVICE_PARTS[..], &["Port"]].concat()),
        has_token: sidecar
            .stated_fields()
            .any(|name| is_same_field(name, "Token")),
        ..Body::default()
    }
}

pub(super) fn catalog_service(register: &Object, service: &Object) -> Body {
    let parts = [
        "Service",
        "Check",
        "Checks",
        "SkipNodeUpdate",
        "Token",
        "WriteRequest",
    ];
    Body {
        node: without(register, &parts),
        service: without(service, &["Tags"]),
        ..Body::default()
    }
}

pub(super) fn agent_check(id: Id, check: &Object) -> CheckBody {
    CheckBody {
        id,
        fields: without(check, &CHECK_PARTS),
        settle_time: settle_time(check),
        reap_after: [
            "DeregisterCriticalServiceAfter",
            "deregister_critical_service_after",
        ]
        .iter()
        .find_map(|field| duration(check, field)),
        may_hold_a_secret: may_hold_a_secret(check),
    }
}

/// Nothing runs it, so it keeps its status.
pub(super) fn catalog_check(id: Id, check: &Object) -> CheckBody {
    let definition = check.inline("Definition");
    CheckBody {
        id,
        fields: without(check, &["CheckID", "ServiceID"]),
        settle_time: None,
        reap_after: None,
        may_hold_a_secret: definition.map_or(true, |it| may_hold_a_secret(&it)),
    }
}

/// A service as Consul gives it out, in the form in which an agent takes it.
pub fn as_agent_register(mut service: Value) -> Result<String, Unreadable> {
    let fields = service.as_object_mut().ok_or(Unreadable)?;
    let name = fields.remove("Service").ok_or(Unreadable)?;
    fields.insert("Name".to_owned(), name);
    for only_given_out in [
        "ContentHash",
        "Datacenter",
        "CreateIndex",
        "ModifyIndex",
        "PeerName",
    ] {
        fields.remove(only_given_out);
    }
    Ok(service.to_string())
}

fn without(object: &Object, left_out: &[&str]) -> Fields {
    Fields(object.members_without(left_out).into())
}

fn may_hold_a_secret(check: &Object) -> bool {
    // Credentials go before a URL's host, or in its query.
    let has_plain_url = check
        .value::<String>("HTTP")
        .is_ok_and(|url| !url.contains(['@', '?']));
    let is_plain = |name: &str| {
        let mut plain = PLAIN_FIELDS.iter().chain(&CHECK_PARTS);
        plain.any(|plain| is_same_field(name, plain))
            || has_plain_url && is_same_field(name, "HTTP")
    };
    !check.stated_fields().all(is_plain)
}
