//! A deregister whose token no longer exists.

use crate::stage::Stage;
use crate::support::*;

on_every_version!(acls_on:
    the_registrants_dead_token_is_rescued,
    no_other_token_is_rescued,
    a_row_that_the_agent_cannot_delete_is_cleared,
    catalog_rows_and_checks_are_rescued,
    the_rescue_follows_only_the_tokens_own_links,
);

/// A client that registered these through the shim, and whose token was then deleted.
fn bereaved(consul: &Consul, shim: &Shim, services: impl IntoIterator<Item = Value>) -> Api {
    let token = consul.token_for("");
    shim.token(&token).register(services);
    consul.revoke(&token);
    shim.token(token)
}

fn the_registrants_dead_token_is_rescued(stage: Stage) {
    let mut shim = stage.shim("--log-level debug");
    let token = stage.token_for("web");
    shim.token(&token).register([
        with_sidecar("web", "web"),
        service("by-query", "web"),
        service("by-bearer", "web"),
    ]);
    stage.revoke(&token);
    stage
        .alone()
        .token(&token)
        .deregister("web")
        .is(403)
        .says("ACL not found");

    shim.saves("by-bearer");
    shim.crash_and_restart();
    shim.token(&token)
        .deregister("web")
        .ok()
        .mentions("fallback-token");
    shim.put(
        &format!(
            "/v1/agent/service/deregister/by-query?token={}",
            token.secret
        ),
        "",
    )
    .ok();
    shim.send(
        &shim
            .deregistration("by-bearer")
            .with("Authorization", &format!("bearer {}", token.secret)),
    )
    .ok();
    stage.has([]);

    let shown = [shim.get("/_shim/metrics").text(), shim.status().to_string()].concat();
    shim.stop();
    let fallback = std::fs::read_to_string(shim.path("token")).unwrap();
    for secret in [&token.secret, fallback.trim()] {
        assert!(
            ![&shown, &shim.log(), &shim.state()]
                .iter()
                .any(|it| it.contains(secret))
        );
    }
}

fn no_other_token_is_rescued(stage: Stage) {
    let shim = stage.shim("");
    let first = bereaved(
        &stage,
        &shim,
        [
            service("replaced", "web"),
            service("moved", "web"),
            service("kept", "web"),
        ],
    );
    let second = bereaved(&stage, &shim, [service("replaced", "web")]);
    stage.register([
        service("moved", "web").and(json!({ "Port": 9 })),
        service("around", "web"),
    ]);

    // Its header depends on whether the ledger still shows that this token once registered the ID.
    stage.leaves_to_consul(&first, "moved").is(403);
    for (caller, id) in [(&first, "replaced"), (&first, "around"), (&second, "kept")] {
        stage
            .leaves_to_consul(caller, id)
            .is(403)
            .did("skipped=not-registrant");
    }
    stage
        .leaves_to_consul(&shim.token("made-up"), "kept")
        .is(403)
        .did("skipped=not-registrant");
    shim.logs(r#"skipped="fallback-trust""#);
    stage.leaves_to_consul(&shim, "kept").is(403).did("");
    stage
        .leaves_to_consul(&shim.token(stage.token_for("api")), "kept")
        .is(403)
        .did("");
    first
        .put("/v1/agent/service/register", service("kept", "web"))
        .is(403)
        .did("");
    first
        .put("/v1/agent/service/maintenance/kept?enable=true", "")
        .is(403)
        .did("");
    stage.has(["around", "kept", "moved", "replaced"]);
    shim.logs("--fallback-trust any would allow it");
}

fn a_row_that_the_agent_cannot_delete_is_cleared(stage: Stage) {
    let shim = stage.shim("");
    bereaved(
        &stage,
        &shim,
        [service("alone", "web"), service("shimmed", "web")],
    );
    stage.alone().deregister("alone").ok();
    // Later versions delete it with the agent's token.
    let left_behind = if Consul::minor_version() < 15 {
        &["alone"][..]
    } else {
        &[]
    };
    assert_eq!(stage.rows("server"), [left_behind, &["shimmed"]].concat());

    shim.token(stage.token_for("web"))
        .deregister("shimmed")
        .ok();
    assert_eq!(stage.rows("server"), left_behind);
}

fn catalog_rows_and_checks_are_rescued(stage: Stage) {
    let shim = stage.shim("");
    let token =
        stage.issue(stage.policy(
            r#"node_prefix "" { policy = "write" } service_prefix "" { policy = "write" }"#,
        ));
    let caller = shim.token(&token);
    caller.register_in_catalog("k8s-sync", [service("a", "job"), service("b", "job")]);
    caller.register([service("web", "web").and(ttl_check("1h", "passing"))]);
    let check = |id: &str| json!({ "ID": id, "Name": id, "ServiceID": "web", "TTL": "1h" });
    caller.put("/v1/agent/check/register", check("own")).ok();
    stage.put("/v1/agent/check/register", check("foreign")).ok();
    stage.register_in_catalog("k8s-sync", [service("foreign", "web")]);
    stage.revoke(&token);
    stage
        .alone()
        .token(&token)
        .deregister_in_catalog("k8s-sync", "a")
        .is(403);

    caller
        .deregister_in_catalog("k8s-sync", "a")
        .ok()
        .says("true")
        .mentions("fallback-token");
    caller.deregister("b").ok().did("catalog, fallback-token");
    caller
        .deregister_in_catalog("k8s-sync", "foreign")
        .is(403)
        .did("skipped=not-registrant");
    caller
        .put("/v1/catalog/deregister", json!({ "Node": "k8s-sync" }))
        .is(403)
        .did("");
    assert_eq!(stage.rows("k8s-sync"), ["foreign"]);

    for id in ["own", "service:web"] {
        caller
            .put(&format!("/v1/agent/check/deregister/{id}"), "")
            .ok()
            .mentions("fallback-token");
    }
    caller
        .put("/v1/agent/check/deregister/foreign", "")
        .is(403)
        .did("skipped=not-registrant");
    assert_eq!(stage.check_rows("server"), ["foreign", "serfHealth"]);
}

fn the_rescue_follows_only_the_tokens_own_links(stage: Stage) {
    let shim = stage.shim("");
    stage.register([service("api", "api"), proxy("foreign", "web", "web")]);
    let caller = bereaved(
        &stage,
        &shim,
        pair("web")
            .into_iter()
            .chain([proxy("api-proxy", "api", "api")]),
    );
    caller
        .deregister("web")
        .ok()
        .mentions("linked")
        .mentions("skipped=link-refused");
    // Registering the proxy took the right to write its destination.
    caller.deregister("api-proxy").ok().mentions("linked");
    stage.has(["foreign"]);
}

#[test]
fn a_token_that_really_expires_is_rescued() {
    let consul = Consul::with_acls();
    let shim = consul.shim("");
    let token = consul.issue(
        consul
            .policy(r#"service "web" { policy = "write" }"#)
            .and(json!({ "ExpirationTTL": "1m" })),
    );
    shim.token(&token).register([service("web", "web")]);
    eventually_within(secs(150), "the token expires", || {
        consul.token(&token).get("/v1/acl/token/self").status() == 403
    });
    consul
        .token(&token)
        .deregister("web")
        .is(403)
        .says("ACL not found");
    shim.token(&token)
        .deregister("web")
        .ok()
        .mentions("fallback-token");
    consul.has([]);
}

#[test]
fn trusting_any_token_covers_only_the_own_node_and_the_named_services() {
    let consul = Consul::with_acls();
    consul.register([
        service("web-1", "web-a"),
        service("web-2", "web-b"),
        service("db", "db"),
    ]);
    consul.register_in_catalog("k8s-sync", [service("synced", "web-a")]);
    let shim = consul.shim("--fallback-trust any --fallback-service web-*");
    shim.logs("with --fallback-trust any, a made-up token can");
    shim.token("made-up")
        .deregister("web-1")
        .ok()
        .mentions("fallback-token");
    shim.token("made-up")
        .deregister("db")
        .is(403)
        .did("skipped=fallback-service");
    shim.token("made-up")
        .deregister("synced")
        .is(403)
        .did("skipped=not-registrant");
    shim.deregister("web-2").is(403).did("");
    bereaved(&consul, &shim, [service("cache", "cache")])
        .deregister("cache")
        .is(403)
        .did("skipped=fallback-service");
    consul.has(["cache", "db", "web-2"]);
}

#[test]
fn a_missing_dead_or_weak_fallback_token_is_warned_of_and_rescues_nothing() {
    let consul = Consul::with_acls();
    let mut shim = Shim::new(&consul.net, consul.address, "").started();
    shim.logs("the fallback token is missing");
    let caller = bereaved(&consul, &shim, [service("web", "web")]);
    caller
        .deregister("web")
        .is(403)
        .mentions("skipped=fallback-token-file");

    let weak = consul.issue(consul.policy(
        &include_str!("../../../config/fallback-policy.hcl").replace("= \"write\"", "= \"read\""),
    ));
    for (token, warning) in [
        ("made-up", "the fallback token is dead"),
        (&weak.secret, "too weak: it lacks service_prefix"),
    ] {
        shim.stop();
        shim = shim.variable("CONSUL_SHIM_FALLBACK_TOKEN", token).started();
        shim.logs(warning);
        caller.deregister("web").is(403).says("ACL not found");
    }
    consul.has(["web"]);
}

#[test]
fn a_sidecars_own_token_gains_nothing_but_what_it_registered() {
    let consul = Consul::with_acls();
    let shim = consul.shim("");
    let own = consul.token_for("web");
    shim.token(ROOT).register([with_sidecar("web", "web")
        .and(json!({ "Connect": { "SidecarService": { "Token": own.secret } } }))]);
    consul.revoke(&own);
    shim.token(&own).deregister("web").is(403);
    shim.token(&own)
        .deregister("web-sidecar-proxy")
        .ok()
        .mentions("fallback-token");
    consul.has([]);
}

#[test]
fn a_valid_token_that_an_agent_misjudges_is_not_rescued() {
    let consul = Consul::with_acls();
    let double = Double::to(&consul.net, consul.address);
    let shim = consul.shim_for(double.address, "--fallback-trust any");
    consul.register([service("web", "web")]);
    let valid = consul.token_for("api");
    let secret = valid.secret.clone();
    double.script(move |it| match it.request.header("X-Consul-Token") {
        Some(token) if token == secret && it.is("PUT", "/") => {
            Reaction::Answer(Message::response(403, "ACL not found"))
        }
        _ => it.pass(),
    });
    shim.token(valid).deregister("web").is(403);
    consul.has(["web"]);
}

#[test]
fn a_token_that_registered_while_acls_were_off_is_not_rescued() {
    let mut consul = Consul::start();
    let shim = Shim::new(&consul.net, consul.address, "")
        .variable("CONSUL_SHIM_FALLBACK_TOKEN", ROOT)
        .started();
    shim.token("made-up").register([service("web", "web")]);
    consul.server.reconfigure(Consul::acls());
    shim.token("made-up")
        .deregister("web")
        .is(403)
        .did("skipped=not-registrant");
    assert_eq!(consul.services(), ["web"]);
}

#[test]
fn a_crowded_node_is_verified_without_a_scan_and_still_loses_what_was_left() {
    let consul = Consul::with_acls();
    let token = consul.token_for("web");
    consul
        .keep_alive()
        .register((0..200).map(|n| service(&format!("resident-{n}"), "other")));
    consul.token(&token).register([service("left", "web")]);
    consul.register([service("clean", "web"), service("linked", "api")]);
    consul.revoke(&token);
    let double = Double::to(&consul.net, consul.address);
    let shim = consul.shim_for(double.address, "");
    eventually("the watcher has a list", || {
        double.seen("/v1/agent/services ").len() > 1
    });

    let is_quick = || {
        consul.register([service("clean", "web")]);
        double.forget();
        shim.token(ROOT).deregister("clean").ok().did("");
        double.seen("/v1/catalog/node-services/").is_empty()
    };
    // On a busy machine the first glance can time out.
    eventually("a deregister needs no scan", is_quick);
    shim.token(ROOT).deregister("left").ok();
    consul.plant_rows([proxy("ghost", "linked", "api")]);
    shim.token(ROOT).deregister("linked").ok();
    assert_eq!(consul.rows("server").len(), 200);
}

#[test]
fn what_was_registered_before_the_fallback_tokens_file_appeared_is_rescued() {
    let consul = Consul::with_acls();
    let file = consul.path("late-token");
    let shim = Shim::new(
        &consul.net,
        consul.address,
        &format!("--fallback-token-file {}", file.display()),
    )
    .started();
    let caller = bereaved(&consul, &shim, pair("web"));
    std::fs::write(&file, consul.fallback_token().secret).unwrap();
    shim.logs("the shim has the access that it needs");
    caller.deregister("web").ok().mentions("fallback-token");
    consul.has([]);
}
