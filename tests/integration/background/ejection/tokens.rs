//! The token that registered an instance dies, or the shim's own does.

use super::*;

/// A shim with this fallback token, which has ejected `web`.
fn with_a_dead_app(consul: &Consul, token: &Token) -> (Shim, App) {
    let mut shim = consul.unstarted_shim_for(consul.address, "");
    std::fs::write(shim.path("token"), &token.secret).unwrap();
    shim.start();
    let mut app = App::start(&consul.net);
    consul.register([app.service("web", "web")]);
    shim.sees(&[&app]);
    app.kill();
    consul.comes_to_serve("web", []);
    (shim, app)
}

#[test]
fn with_a_deleted_token_a_killed_or_sick_app_leaves_traffic_all_the_same() {
    let hosts = Hosts::new(Consul::with_acls(), "");
    let Hosts {
        consul,
        shim,
        alone,
    } = &hosts;
    let [mut killed, sick, mut database] = [(); 3].map(|()| App::start(&consul.net));
    let token = consul.token_for("");
    let services = [
        killed.service("web", "web").and(killed.tcp_check()),
        sick.service("sick", "sick").and(database.tcp_check()),
    ];
    hosts.register(&token.secret, &services);
    consul.comes_to_serve("web", BOTH);
    consul.comes_to_serve("sick", ["alone/sick", "server/sick"]);
    shim.sees(&[&killed]);

    consul.revoke(&token);
    killed.kill();
    database.kill();
    eventually("the agent knows better than the catalog", || {
        alone.get("/v1/agent/health/service/id/sick").status() == 503
            && alone.get("/v1/agent/health/service/id/web").status() == 503
    });
    consul.comes_to_serve("web", ONLY_THE_FAULT);
    consul.comes_to_serve("sick", ["alone/sick"]);
    shim.reaches(r#"suspect_instances{reason="out-of-sync"}"#, 1);
    // The names are only for a token that may read them.
    assert_eq!(shim.metric(r#"ejected_instances{service="(other)"}"#), 2.0);
    shim.as_operator()
        .get("/_shim/metrics")
        .says(r#"consul_shim_ejected_instances{service="sick"} 1"#);
    let sweep = |node: &str| {
        let mut sweep = shim_command();
        sweep.args([
            "sweep",
            "--agents",
            "--check",
            "--node",
            node,
            "--upstream",
            &consul.address.to_string(),
        ]);
        run(sweep.env("CONSUL_HTTP_TOKEN", ROOT))
    };
    sweep("alone")
        .exits(2)
        .says("out-of-sync")
        .says("critical on the agent, passing in the catalog");

    killed.restart();
    database.restart();
    consul.comes_to_serve("web", BOTH);
    consul.comes_to_serve("sick", ["alone/sick", "server/sick"]);
    hosts.has_no_ejection_left();
    sweep("server").exits(0).says("Nothing to remove");
}

#[test]
fn a_ttl_that_is_failed_with_no_note_after_its_token_has_died_leaves_traffic() {
    let consul = Consul::with_acls();
    let (shim, token) = (consul.shim(""), consul.token_for("web"));
    shim.token(&token)
        .register([service("web", "web").and(ttl_check("1h", "passing"))]);
    consul.revoke(&token);
    stays(WATCHED, "it passes", || {
        consul.passing("web") == ["server/web"]
    });

    consul.put("/v1/agent/check/fail/service:web", "").ok();
    shim.logs(r#"outcome="ejected" reason="out-of-sync""#);
    consul.comes_to_serve("web", []);
}

#[test]
fn ejected_instances_come_back_although_the_fallback_token_was_rotated() {
    let mut hosts = Hosts::new(Consul::with_acls(), "");
    let rotate = |hosts: &Hosts, old: Option<Token>| {
        let new = hosts.consul.fallback_token();
        std::fs::write(hosts.shim.path("token"), &new.secret).unwrap();
        old.iter().for_each(|old| hosts.consul.revoke(old));
        Some(new)
    };
    hosts.shim.kill();
    let mut token = rotate(&hosts, None);
    hosts.shim.start();
    let [mut first, mut second] = [(); 2].map(|()| App::start(&hosts.consul.net));
    hosts.register(
        ROOT,
        &[first.service("web", "web"), second.service("api", "api")],
    );
    hosts.shim.sees(&[&first, &second]);
    first.kill();
    second.kill();
    hosts.consul.comes_to_serve("web", ONLY_THE_FAULT);
    hosts.consul.comes_to_serve("api", ["alone/api"]);

    // While the shim is down, the agent sees the port open and cannot tell the catalog.
    hosts.shim.kill();
    token = rotate(&hosts, token);
    first.restart();
    hosts.shim.start();
    hosts.consul.comes_to_serve("web", BOTH);

    // A shim that runs gives the check its new token, so that the agent can do without it.
    stays(WATCHED, "the other is still out", || {
        hosts.consul.passing("api") == ["alone/api"]
    });
    rotate(&hosts, token);
    hosts
        .shim
        .reaches(r#"reloads_total{what="fallback-token",outcome="ok"}"#, 1);
    stays(WATCHED, "the other is still out", || {
        hosts.consul.passing("api") == ["alone/api"]
    });
    hosts.shim.kill();
    second.restart();
    hosts
        .consul
        .comes_to_serve("api", ["alone/api", "server/api"]);
    hosts.shim.start();
    hosts.has_no_ejection_left();
}

#[test]
fn a_shim_whose_token_is_deleted_forgets_no_ejection_and_ends_it_with_the_next_token() {
    let consul = Consul::with_acls();
    let first = consul.fallback_token();
    let (mut shim, mut app) = with_a_dead_app(&consul, &first);
    // A restart sets when the token is next examined, so that the longest time passes until then.
    shim.crash_and_restart();

    consul.revoke(&first);
    app.restart();
    stays(
        secs(12),
        "it knows of the ejection, and of no departure",
        || {
            let history = shim.as_operator().get("/_shim/history").ok().text();
            shim.status()["ejected"][0]["id"] == "web" && !history.contains("outside")
        },
    );
    std::fs::write(shim.path("token"), consul.fallback_token().secret).unwrap();
    consul.comes_to_serve("web", ["server/web"]);
}

#[test]
fn no_ejection_outlasts_a_token_that_expires() {
    let consul =
        Consul::with(Consul::acls().and(json!({ "services": [{ "name": "api", "token": ROOT }] })));
    let token = consul.expiring_fallback_token("1m");
    let (shim, mut app) = with_a_dead_app(&consul, &token);
    shim.token(ROOT)
        .register([proxy("api-proxy", "api", "api")]);
    shim.token(ROOT).deregister("api-proxy").ok().did("ejected");

    eventually_within(secs(90), "the token has expired", || {
        consul.token(&token).get("/v1/acl/token/self").status() == 403
    });
    app.restart();
    assert_eq!(consul.passing("web"), ["server/web"]);
    assert_eq!(consul.check_rows("server"), ["serfHealth"]);

    // Nothing but the shim's record says that this one has lost its partner.
    std::fs::write(shim.path("token"), consul.fallback_token().secret).unwrap();
    consul.comes_to_serve("api", []);
}
