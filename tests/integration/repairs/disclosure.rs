//! Nobody learns from the shim what Consul would hide from them.

use crate::support::*;

fn token_with(consul: &Consul, rules: &str) -> Token {
    consul.issue(consul.policy(rules))
}

#[test]
fn status_and_history_need_a_token_that_may_read_every_service_and_node() {
    let consul = Consul::with_acls();
    let shim = consul.shim("");
    shim.token(ROOT).register(pair("secret"));
    consul.register_in_catalog("vault-node", [service("synced", "api")]);
    ["secret", "synced"]
        .into_iter()
        .for_each(|id| drop(shim.token(ROOT).deregister(id).ok()));
    let refused = [
        shim.anonymous(),
        shim.token("made-up"),
        shim.token(consul.token_for("secret")),
        shim.token(token_with(
            &consul,
            r#"service_prefix "" { policy = "read" }"#,
        )),
        shim.token(token_with(&consul, r#"node_prefix "" { policy = "read" }"#)),
        shim.token(token_with(
            &consul,
            &format!(r#"{READS_ALL} service "secret" {{ policy = "deny" }}"#),
        )),
        shim.token(token_with(
            &consul,
            &format!(r#"{READS_ALL} node "vault-node" {{ policy = "deny" }}"#),
        )),
    ];
    let reader = consul.reader_token();
    for path in ["/_shim/status", "/_shim/history"] {
        for caller in &refused {
            caller.get(path).is(403).says("every service and node");
        }
        shim.token(&reader)
            .get(path)
            .ok()
            .says("secret")
            .says("synced");
    }
    refused[5]
        .get("/_shim/history?service=api")
        .ok()
        .says("synced");
}

#[test]
fn the_commands_send_the_operators_token_or_else_the_fallback_token_which_needs_no_consul() {
    let mut consul = Consul::with_acls();
    let (mut shim, reader) = (consul.shim(""), consul.reader_token());
    shim.token(ROOT).register(pair("web"));
    shim.token(ROOT).deregister("web").ok();
    let without_settings = |name: &str| {
        let mut command = shim_command();
        command.args([name, "--address", &shim.address.to_string()]);
        command
    };
    for name in ["status", "history"] {
        run(&mut without_settings(name))
            .exits(1)
            .says("every service and node")
            .says("CONSUL_HTTP_TOKEN");
        run(without_settings(name).env("CONSUL_HTTP_TOKEN", &reader.secret))
            .exits(0)
            .says("web-proxy");
        run(&mut shim.command(name)).exits(0).says("web-proxy");
    }

    consul.server.kill();
    run(shim
        .command("status")
        .env("CONSUL_HTTP_TOKEN", &reader.secret))
    .exits(0)
    .says("web-proxy");
    shim.stop();
    // With its state damaged and its agent down, it does not even know that ACLs are on.
    std::fs::write(shim.path("state/state.redb"), "garbage").unwrap();
    shim.start();
    shim.get("/_shim/history").is(503);
    shim.token(&reader)
        .get("/_shim/history")
        .is(503)
        .says("fallback token");
    run(&mut shim.command("history")).exits(0).says("web-proxy");
}

#[test]
fn where_acls_allow_by_default_no_token_is_needed() {
    let consul = Consul::with(Consul::acls().and(json!({ "acl": { "default_policy": "allow" } })));
    let shim = consul.shim("");
    consul.register_in_catalog("k8s", [service("synced", "api"), service("twin", "api")]);
    consul.register_in_catalog("other", [service("twin", "api")]);
    shim.deregister("synced").ok().did("catalog");
    shim.deregister("twin").did("skipped=ambiguous");
    shim.get("/_shim/history").ok().says("synced");
}

#[test]
fn the_history_is_closed_as_soon_as_the_agent_returns_with_acls() {
    let mut consul = Consul::start();
    let shim = consul.shim("");
    shim.get("/_shim/history").ok();
    consul.server.reconfigure(Consul::acls());
    assert!([403, 503].contains(&shim.get("/_shim/history").status()));
}

#[test]
fn a_deregister_tells_a_stranger_nothing_about_where_an_id_is() {
    let consul = Consul::with_acls();
    let (live, mut dead) = (consul.join("live", 2), consul.join("dead", 3));
    let shim = consul.shim("");
    live.register([service("on-live", "web")]);
    dead.register([service("on-dead", "web")]);
    consul.crash(&mut dead);
    consul.register_in_catalog(
        "k8s",
        [service("agentless", "synced"), service("twin", "web")],
    );
    consul.register_in_catalog("other", [service("twin", "web")]);
    shim.token(ROOT)
        .register(["removed", "vanished", "present"].map(|id| service(id, "web")));
    shim.token(ROOT).deregister("removed").ok();
    consul.deregister("vanished").ok();

    let ids = [
        "nowhere",
        "on-live",
        "on-dead",
        "agentless",
        "twin",
        "removed",
        "vanished",
        "web",
        "present",
    ];
    let (of_api, services_only) = (
        consul.token_for("api"),
        token_with(&consul, r#"service_prefix "" { policy = "read" }"#),
    );
    for (token, summary, ids) in [
        (None, "skipped=not-found", &ids[..8]),
        (Some(&*of_api.secret), "skipped=not-found", &ids[..8]),
        (Some(&*services_only.secret), "skipped=not-found", &ids[..5]),
        (Some("made-up"), "skipped=not-registrant", &ids[..]),
    ] {
        let caller = |api: &Api| token.map_or(api.anonymous(), |token| api.token(token));
        for id in ids {
            let (through, direct) = (caller(&shim).deregister(id), caller(&consul).deregister(id));
            assert_eq!(
                (through.status(), through.text(), through.summary()),
                (direct.status(), direct.text(), summary),
                "{id}"
            );
        }
    }
    shim.logs(r#"id="on-live" actions="" skipped="live-node""#);
    // Anybody can read the metrics, so these count every call alike too.
    shim.reaches(
        r#"repairs_total{kind="service",outcome="skipped"}"#,
        8 + 8 + 5 + 9,
    );

    let reader = shim.token(consul.reader_token());
    reader.deregister("on-live").did("skipped=live-node");
    reader.deregister("agentless").is(403);
    reader.deregister("twin").did("skipped=ambiguous");
    reader.deregister("removed").ok().did("already-removed");
    shim.token(consul.token_for("web"))
        .deregister("on-live")
        .did("skipped=live-node");
    assert_eq!(consul.rows("k8s"), ["agentless", "twin"]);
}

#[test]
fn a_dead_token_that_had_the_right_still_gets_200_for_a_repeat() {
    let consul = Consul::with_acls();
    let (mut shim, [registrants, removers]) =
        (consul.shim(""), [(); 2].map(|()| consul.token_for("web")));
    shim.token(&registrants).register(pair("web"));
    shim.token(&removers)
        .deregister("web-proxy")
        .ok()
        .mentions("linked");
    [&registrants, &removers]
        .into_iter()
        .for_each(|token| consul.revoke(token));
    shim.crash_and_restart();
    for id in ["web", "web-proxy"] {
        shim.token(&registrants)
            .deregister(id)
            .ok()
            .did("already-removed");
        shim.token(&removers)
            .deregister(id)
            .ok()
            .did("already-removed");
        for _ in 0..2 {
            shim.token("made-up")
                .deregister(id)
                .is(403)
                .did("skipped=not-registrant");
        }
    }
}

#[test]
fn a_dead_member_and_a_lease_show_a_stranger_nothing_either() {
    let consul = Consul::with_acls();
    let mut worker = consul.join("worker", 2);
    let shim = consul.shim("--forward-proxy --protect-owners");
    worker.register([service("task", "web")]);
    consul.crash(&mut worker);
    let mesos = shim.proxying_to(worker.address);
    eventually("the shim knows that it is dead", || {
        mesos
            .get("/v1/agent/services")
            .text()
            .contains("member is dead")
    });
    let [there, nowhere] = ["task", "nowhere"].map(|id| mesos.deregister(id).essence());
    assert_eq!(there, nowhere);

    shim.token(ROOT)
        .register_in_catalog("k8s", [service("leased", "web")]);
    shim.deregister_in_catalog("k8s", "leased").is(403).did("");
    shim.put("/v1/catalog/deregister", json!({ "Node": "k8s" }))
        .is(403)
        .did("");
    shim.token(consul.token_for("web"))
        .deregister_in_catalog("k8s", "leased")
        .is(409);
}
