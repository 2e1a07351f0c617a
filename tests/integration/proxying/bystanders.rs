//! One caller never holds up another. How long the other waits is in the benchmarks.

use crate::support::*;

also_without_the_relay!(
    unread_replies_cost_no_other_caller_its_heartbeats,
    stalled_uploads_hold_up_no_other_write
);

const HEARTBEAT: &str = "/v1/agent/check/pass/service:web";
const BUSY: &str = r#"upstream_connections{state="busy"}"#;

#[test]
fn unread_replies_cost_no_other_caller_its_heartbeats() {
    let consul = Consul::start();
    consul.put(LARGE_KEY, value_of_400_kb()).ok();
    consul.register([service("web", "web").and(ttl_check("10m", "passing"))]);
    let read = consul.request("GET", LARGE_KEY);
    let read_by_writing = consul
        .request("PUT", "/v1/txn")
        .with_body(json!([{ "KV": { "Verb": "get", "Key": "large" } }]).to_string());
    for (flags, request, held) in [
        ("", &read, 190),
        ("--address-per-caller=false", &read, 90),
        ("", &read_by_writing, 90),
    ] {
        let shim = consul.shim(flags);
        let _unread = leave_unread(shim.address, consul.net.host(66), 190, request);
        shim.reaches(BUSY, held);
        let bystander = shim.from(consul.net.host(77));
        bystander.put(HEARTBEAT, "").ok();
        bystander.get(LARGE_KEY).ok();
        bystander.get("/v1/kv/large?index=99999&wait=10ms").ok();
    }
}

#[test]
fn stalled_uploads_hold_up_no_other_write() {
    let consul = Consul::start();
    let shim = consul.shim("--stall-timeout 10m");
    let (hog, bystander) = (
        shim.from(consul.net.host(66)),
        shim.from(consul.net.host(77)),
    );
    let mut stalled: Vec<_> = (0..200).map(|key| stall_upload(&hog, key, 100)).collect();
    bystander.put(LARGE_KEY, value_of_400_kb()).ok();
    stalled.extend((200..300).map(|key| stall_upload(&hog, key, 70_000)));
    shim.reaches(BUSY, 90);
    bystander.put(LARGE_KEY, value_of_400_kb()).ok();
    hog.put("/v1/kv/small", "value").ok();

    stalled.truncate(200);
    stalled
        .iter_mut()
        .for_each(|upload| upload.write("y").unwrap());
    stalled
        .iter_mut()
        .for_each(|upload| drop(upload.read().unwrap().ok()));
    assert_eq!(consul.get("/v1/kv/199?raw").text(), "x".repeat(99) + "y");
}

#[test]
fn stalled_registers_leave_room_for_another_callers_large_one() {
    let consul = Consul::start();
    let shim = consul.shim("--stall-timeout 10m");
    let head =
        Message::request("PUT", "/v1/agent/service/register").with("Content-Length", "1000000");
    let _stalled = leave_unread(shim.address, consul.net.host(66), 100, &head);
    shim.reaches("client_connections", 101);
    let large = service("web", "web").and(json!({ "Tags": [value_of_400_kb()] }));
    shim.from(consul.net.host(77)).register([large]);
}

#[test]
fn one_address_cannot_take_every_connection_or_every_blocking_query() {
    let consul = Consul::start();
    let shim = consul.shim("--max-connections 200 --address-per-caller=false");
    let parked = consul.request("GET", "/v1/kv/key?index=99999&wait=10m");
    let _parked = leave_unread(shim.address, consul.net.host(66), 220, &parked);
    shim.reaches(BUSY, 160);
    shim.reaches("refused_connections_total", 40);
    shim.from(consul.net.host(77))
        .get("/v1/kv/key?index=99999&wait=10ms")
        .is(404);
}

#[test]
fn searches_of_a_large_history_take_little_memory_and_leave_room_for_others() {
    let consul = Consul::start();
    let shim = consul.unstarted_shim("");
    write_large_history(&shim.path("state"));
    let shim = shim.started();
    let before = shim.process().memory("VmHWM");
    let _unread = leave_unread(
        shim.address,
        consul.net.host(66),
        12,
        &shim.request("GET", "/_shim/history"),
    );
    shim.register(pair("api"));
    shim.deregister("api").ok();
    let found = shim.get("/_shim/history").ok().json();
    let entries = found["entries"].as_array().unwrap();
    assert_eq!((entries.len(), &found["left_out"]), (10_000, &json!(2)));
    assert_eq!(
        [&entries[0]["id"], &entries[9999]["id"]],
        ["web-2", "api-proxy"]
    );
    let grown = shim.process().memory("VmHWM") - before;
    assert!(grown < 16 * 1024, "{grown} KiB");
}
