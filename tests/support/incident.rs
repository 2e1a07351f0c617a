//! Made-up records of a fleet in trouble, for what reads them. Each is a real shim's record with other rows.

use std::time::Duration;

use jiff::Timestamp;

use super::{Merge, Value, json};

const SERVICES: [&str; 5] = ["api", "web", "checkout", "search", "worker"];

/// A deploy an hour ago, and trouble on a few hosts since.
pub fn record_in_an_incident(real: &Value, host: usize) -> Value {
    let (node, mut random) = (
        format!("worker-{host}"),
        fastrand::Rng::with_seed(host as u64),
    );
    let mut entry = |cause: &str, detail: &str, minutes: std::ops::Range<u64>| {
        let service = SERVICES[random.usize(..SERVICES.len())];
        let at = Timestamp::now()
            - Duration::from_secs(random.u64(minutes.start * 60..minutes.end * 60));
        let caller = (cause == "deregister")
            .then(|| json!({ "address": "127.0.0.1", "user_agent": "Go-http-client/1.1" }));
        json!({
            "at": at, "node": node, "id": format!("{service}-{:06x}", random.u32(..1 << 24)), "service": service, "tags": [],
            "cause": cause, "details": Vec::from_iter(detail.split_terminator(',')), "caller": caller,
        })
    };
    let mut history = vec![
        entry("deregister", "", 0..120),
        entry("deregister", "", 70..90),
        entry("repair", "linked", 70..90),
    ];
    if host.is_multiple_of(3) {
        history.extend([
            entry("ejected", "not-listening", 25..40),
            entry("readmitted", "not-listening", 10..25),
        ]);
    }
    if host % 7 == 1 {
        history.extend([
            entry("outside", "", 30..36),
            entry("restored", "agent-restarted", 26..30),
        ]);
    }
    history.sort_by_key(|entry| std::cmp::Reverse(entry["at"].to_string()));
    let row = json!({ "reason": "not-listening", "node": node, "id": format!("api-{host}"), "service": "api", "seconds": 1900 });
    let trouble = match host % 150 {
        0 => {
            json!({ "status": { "ejected": [row], "suspects": [row.clone().and(json!({ "spared": "reaping-off", "if_reaping": "goes" }))] } })
        }
        101 => {
            json!({ "status": { "problems": ["the state is kept only in memory: the disk is full"] } })
        }
        1 => {
            json!({ "silent_after": Timestamp::UNIX_EPOCH, "published_at": Timestamp::now() - Duration::from_secs(1500) })
        }
        _ => json!({}),
    };
    real.clone().and(json!({ "history": history })).and(trouble)
}
