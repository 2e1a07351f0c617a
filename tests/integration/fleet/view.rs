//! `status --fleet`, `history --fleet` and what goes into them.

use super::{NODES, operator, record_of};
use crate::support::*;

fn column(rows: &Value, fields: &[&str]) -> Vec<String> {
    let line = |row: &Value| {
        Vec::from_iter(fields.iter().map(|field| row[field].to_string()))
            .join(" ")
            .replace('"', "")
    };
    rows.as_array().unwrap().iter().map(line).collect()
}

#[test]
fn one_view_has_every_host_and_a_dead_hosts_last_word() {
    let consul = Consul::with_acls();
    let [mut doomed, busy, _bare] =
        [("doomed", 2), ("busy", 3), ("bare", 4)].map(|(name, host)| consul.join(name, host));
    let _here = consul.shim("--publish --eject=true");
    let on_doomed = consul.shim_for(doomed.address, "--publish");
    let on_busy = consul.shim_for(busy.address, "--publish --orphan-grace 4s");
    let [mut through, mut around] = [(); 2].map(|()| App::start(&consul.net));
    let token = consul.token_for("");
    on_busy
        .token(&token)
        .register([through.service("through", "web")]);
    busy.register([around.service("around", "web")]);
    on_busy.sees(&[&through, &around]);
    through.kill();
    around.kill();
    on_doomed.token(&token).register(pair("api-7"));
    on_doomed.token(&token).deregister("api-7-proxy").ok();
    eventually("it has told of that", || {
        record_of(&consul, "doomed")["history"][1].is_object()
    });
    drop(on_doomed);
    consul.crash(&mut doomed);

    let reader = consul.issue(consul.policy(
        r#"key_prefix "consul-shim/" { policy = "read" } node_prefix "" { policy = "read" }"#,
    ));
    let status = || {
        operator(&consul, &reader, "status --fleet --json")
            .exits(0)
            .json()
    };
    eventually("the suspects are in", || {
        column(&status()["suspects"], &["id", "spared", "if_reaping"])
            == [
                "around reaping-off not-through-shim",
                "through reaping-off goes",
            ]
    });
    let fleet = status();
    assert_eq!(
        column(&fleet["hosts"], &["node", "state", "differences"]),
        [
            "doomed dead []",
            "bare no-shim []",
            r"busy ok [orphan-grace = \4s\]",
            "server ok []"
        ]
    );
    assert_eq!(
        column(&fleet["ejected"], &["node", "reason"]),
        ["busy not-listening"; 2]
    );
    assert_eq!(
        column(&fleet["around_the_shim"], &["node", "id", "source"]),
        ["busy around api"]
    );
    assert_eq!(
        on_busy.metric(r#"instances_around_the_shim{source="api"}"#),
        1.0
    );
    operator(&consul, &reader, "status --fleet")
        .exits(0)
        .says("4 hosts: 2 ok, 1 no-shim, 1 dead.")
        .says("stays: reaping-off, or it would go")
        .says("--publish: bare.");

    let found = operator(&consul, &reader, "history --fleet --id=api-? --json")
        .exits(0)
        .json();
    assert_eq!(
        column(&found["entries"], &["seen_on", "id", "cause", "followed"]),
        ["doomed api-7 repair api-7-proxy"]
    );
    operator(&consul, &reader, "history --fleet --service=api*")
        .exits(0)
        .says("repair: linked")
        .says("its whole history")
        .says("can be read: bare.");
    for weak in [&token, &consul.reader_token()] {
        operator(&consul, weak, "status --fleet")
            .exits(1)
            .says(r#"key_prefix "consul-shim/" read"#);
    }
    let published =
        consul.get(&format!("{NODES}?recurse")).text() + &record_of(&consul, "doomed").to_string();
    assert!(!published.contains(&token.secret));
}

#[test]
fn a_key_that_cannot_be_read_is_reported_and_spoils_nothing() {
    let consul = Consul::start();
    let _shim = consul.shim("--publish");
    let good = record_of(&consul, "server");
    let changed = |more: Value| good.clone().and(more).to_string();
    let entry = json!({ "at": "2026-01-01T00:00:00Z", "node": "n", "id": "\u{9b}2J", "tags": [], "cause": "outside", "details": [] });
    for (node, value) in [
        ("", String::new()),
        ("damaged", "{\"format\": 1, \"sta".to_owned()),
        ("empty", String::new()),
        (
            "large",
            changed(json!({ "settings": ["x".repeat(400_000)] })),
        ),
        ("newer", r#"{"format": 2}"#.to_owned()),
        (
            "older",
            changed(json!({ "status": { "version": "0.0.1" }, "a_later_field": 1 })),
        ),
        ("other", good.to_string()),
        (
            "silent",
            changed(
                json!({ "silent_after": "2020-01-01T00:00:00Z", "history": [entry], "left_out": { "history": 9 } }),
            ),
        ),
    ] {
        consul.register_in_catalog(
            &format!("{node}{}", if node.is_empty() { "-" } else { "" }),
            [service("x", "x")],
        );
        consul.put(&format!("{NODES}{node}"), value).ok();
    }
    let hosts = operator(&consul, "", "status --fleet --json")
        .exits(0)
        .json()["hosts"]
        .take();
    assert_eq!(
        column(&hosts, &["node", "state"]),
        [
            "silent silent",
            "damaged unreadable",
            "empty unreadable",
            "large unreadable",
            "newer unreadable",
            "older ok",
            "other ok",
            "server ok"
        ]
    );
    operator(&consul, "", "status --fleet")
        .says("is damaged")
        .says("at most 32768")
        .says("needs a newer")
        .says("differs: version 0.0.1");
    operator(&consul, "", "history --fleet")
        .exits(0)
        .says(r"\u{9b}2J")
        .says("OLDER ON THE HOST");
    operator(&consul, "", "history --fleet --json")
        .exits(0)
        .says(r"\u009b2J");
}

#[test]
fn status_names_what_goes_around_the_shim_until_it_comes_through() {
    let consul = Consul::with(
        json!({ "services": [{ "name": "filed", "port": 80, "connect": { "sidecar_service": {} } }] }),
    );
    consul.register([service("old", "web")]);
    let shim = consul.shim("--orphan-grace 4s");
    shim.register([service("new", "web")]);
    shim.reaches(r#"instances_around_the_shim{source="file"}"#, 2);
    assert_eq!(
        column(&shim.status()["around_the_shim"], &["id", "source"]),
        ["filed file", "filed-sidecar-proxy file", "old api"]
    );
    run(&mut shim.command("status"))
        .exits(0)
        .says("AROUND THE SHIM");
    shim.register([service("old", "web")]);
    shim.reaches(r#"instances_around_the_shim{source="api"}"#, 0);
}
