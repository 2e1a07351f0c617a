//! What a fleet asks of Consul.

use std::thread::sleep;
use std::time::Instant;

use super::{NODES, PAUSE_KEY, record_of};
use crate::support::*;

#[test]
fn without_publish_nothing_is_written_and_no_answer_makes_the_wait_for_a_pause_spin() {
    let consul = Consul::start();
    let answers: [fn() -> Reaction; 7] = [
        || Reaction::Answer(Message::response(404, "").with("X-Consul-Index", "0")),
        || {
            Reaction::Answer(
                Message::response(404, "").with("X-Consul-Index", &fastrand::u32(..).to_string()),
            )
        },
        || Reaction::Answer(Message::response(200, "[]")),
        || Reaction::Answer(Message::response(500, "No cluster leader")),
        || Reaction::Answer(Message::response(403, "ACL not found")),
        || Reaction::Reset,
        || Reaction::Stall,
    ];
    let started = Instant::now();
    let shims = answers.map(|answer| {
        let double = Double::to(&consul.net, consul.address);
        double.script(move |it| {
            if it.is("GET", PAUSE_KEY) {
                answer()
            } else {
                it.pass()
            }
        });
        (consul.shim_for(double.address, ""), double)
    });
    sleep(secs(7));
    for (place, (shim, double)) in shims.iter().enumerate() {
        let reads = double.seen(PAUSE_KEY).len() as u64;
        assert!(
            (1..=2 * (started.elapsed().as_secs() / 3 + 1)).contains(&reads),
            "{place}: {reads}"
        );
        assert_eq!(
            (double.seen("/v1/kv/").len() as u64, shim.metric("paused")),
            (reads, 0.0),
            "{place}"
        );
    }
    assert_eq!(shims[6].1.seen(PAUSE_KEY).len(), 1);
}

#[test]
fn a_record_has_at_most_32_kib_and_one_write_in_15_s_through_a_storm_and_restarts() {
    let consul = Consul::start();
    let double = Double::to(&consul.net, consul.address);
    let (started, mut shim) = (Instant::now(), consul.shim_for(double.address, "--publish"));
    record_of(&consul, "server");
    let ids = Vec::from_iter((0..150).map(|n| format!("{n}-{}", "x".repeat(200))));
    for id in &ids {
        shim.register([service(id, "web")]);
        shim.deregister(id).ok();
    }
    for _ in 0..2 {
        sleep(secs(4));
        shim.crash_and_restart();
    }
    eventually("it has the newest", || {
        record_of(&consul, "server")["history"][0]["id"] == *ids[149]
    });
    let record = record_of(&consul, "server");
    assert_eq!(
        record["history"].as_array().unwrap().len() as u64
            + record["left_out"]["history"].as_u64().unwrap(),
        150
    );
    let writes = double.seen(&format!("PUT {NODES}"));
    assert!(
        writes.len() as u64 <= started.elapsed().as_secs() / 15 + 1,
        "{}",
        writes.len()
    );
    assert!(writes.iter().all(|write| write.body.len() <= 32 * 1024));
}

#[test]
fn the_record_of_a_node_that_has_left_is_cleared_and_a_dead_ones_is_kept() {
    let consul = Consul::with_acls();
    let [mut left, mut dead] =
        [("left", 2), ("dead", 3)].map(|(name, host)| consul.join(name, host));
    let shims = [&left, &dead].map(|agent| consul.shim_for(agent.address, "--publish"));
    let records = ["left", "dead"].map(|node| (node, record_of(&consul, node)));
    drop(shims);
    consul.shut_down(&mut left);
    consul.crash(&mut dead);
    consul.put(&format!("{NODES}rebooting"), &records[0].1).ok();
    consul.put(&format!("{NODES}damaged"), "?").ok();
    for (node, record) in records {
        consul
            .put(
                &format!("{NODES}{node}"),
                record.and(json!({ "silent_after": "2020-01-01T00:00:00Z" })),
            )
            .ok();
    }
    let _shim = consul.shim("--publish");
    let kept =
        json!(["dead", "rebooting", "server"].map(|node| format!("consul-shim/nodes/{node}")));
    let keys = || consul.get(&format!("{NODES}?keys")).json();
    eventually("only those are kept", || keys() == kept);
    stays(secs(2), "they stay", || keys() == kept);
}
