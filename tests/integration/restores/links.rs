//! A link goes with its partner, and is back with it.

use super::{WATCHED, as_defined, heartbeat};
use crate::support::*;

fn a_destination_goes_with_its_sidecar_and_is_back_with_it(stage: crate::stage::Stage) {
    let (shim, app) = (stage.shim(""), App::start(&stage.net));
    let caller = shim.token(ROOT);
    let details = json!({
        "Tags": ["v1"], "Meta": { "team": "pay" }, "Weights": { "Passing": 7, "Warning": 1 },
        "Checks": [{ "HTTP": format!("http://{}/", app.address), "Interval": "1s", "Notes": "first" }],
    });
    let sidecar = proxy("web-proxy", "web", "web");
    caller.register([app.service("web", "web").and(details), sidecar.clone()]);
    for id in ["added", "taken-away"] {
        let check = json!({ "ID": id, "Name": id, "ServiceID": "web", "TCP": app.address, "Interval": "1s" });
        caller.put("/v1/agent/check/register", check).ok();
    }
    caller.put("/v1/agent/check/deregister/taken-away", "").ok();
    let of_the_node = json!({ "Name": "disk", "TTL": "1h", "Status": "passing" });
    stage.put("/v1/agent/check/register", of_the_node).ok();
    stage.comes_to_serve("web", ["server/web"]);
    let before = as_defined(&stage, "web");

    caller.deregister("web-proxy").ok().did("linked");
    stage.has(NOTHING);
    stays(secs(5), "it stays away", || stage.services().is_empty());
    caller
        .put("/v1/agent/service/register", sidecar)
        .ok()
        .did("restored");

    stage.has(["web", "web-proxy"]);
    assert_eq!(as_defined(&stage, "web"), before);
    stage.comes_to_serve("web", ["server/web"]);
    run(shim.command("history").args(["--id", "web"]))
        .exits(0)
        .says("restored: partner-returned");
    assert_eq!(
        shim.metric(r#"restores_total{reason="partner-returned",outcome="restored"}"#),
        1.0
    );
}

on_every_version!(acls_off, acls_on: a_destination_goes_with_its_sidecar_and_is_back_with_it);

#[test]
fn a_passing_destination_from_a_file_is_ejected_until_its_sidecar_returns() {
    let mut consul = Consul::with_acls();
    let app = App::start(&consul.net);
    let in_a_file = [
        app.service("web", "web")
            .and(app.tcp_check())
            .and(json!({ "token": ROOT })),
        app.service("bare", "bare").and(json!({ "token": ROOT })),
    ];
    consul.server.reconfigure(json!({ "services": in_a_file }));
    let mut shim = consul.shim("");
    let caller = shim.token(ROOT);
    for name in ["web", "bare"] {
        let (id, served) = (format!("{name}-proxy"), format!("server/{name}"));
        caller.register([proxy(&id, name, name)]);
        consul.comes_to_serve(name, [&served]);

        caller.deregister(&id).ok().did("ejected");
        consul.has(["bare", "web"]);
        assert_eq!(consul.passing(name), NOTHING);
    }
    shim.crash_and_restart();
    stays(WATCHED, "they stay out", || {
        consul.passing("web").is_empty() && consul.passing("bare").is_empty()
    });
    run(&mut shim.command("status"))
        .exits(0)
        .says("partner-gone");

    caller.register([proxy("web-proxy", "web", "web")]);
    consul.comes_to_serve("web", ["server/web"]);
    // An operator can let one in without its sidecar.
    consul
        .put("/v1/agent/check/deregister/consul-shim-ejected:bare", "")
        .ok();
    eventually("neither is ejected", || {
        shim.status()["ejected"] == json!([])
    });
    assert_eq!(consul.passing("bare"), ["server/bare"]);
}

#[test]
fn what_came_around_the_shim_is_read_back_and_returns_with_a_sidecar_that_does_too() {
    let consul = Consul::with_acls();
    let shim = consul.shim("");
    let [web, sidecar] = pair("web");
    consul.register([
        web.and(json!({ "Meta": { "team": "pay" }, "Tags": ["v1"] })),
        sidecar.clone(),
    ]);
    let before = as_defined(&consul, "web");

    shim.token(ROOT).deregister("web-proxy").ok().did("linked");
    consul.has(NOTHING);
    consul.register([sidecar]);

    consul.comes_to_have(["web", "web-proxy"]);
    assert_eq!(as_defined(&consul, "web"), before);
}

#[test]
fn a_restored_instance_takes_no_traffic_that_it_should_not() {
    let consul = Consul::start();
    let shim = consul.shim("");
    let (mut dead, resting) = (App::start(&consul.net), App::start(&consul.net));
    let names = ["dead", "resting", "silent"];
    let sidecars = names.map(|name| proxy(&format!("{name}-proxy"), name, name));
    shim.register([
        dead.service("dead", "dead"),
        resting.service("resting", "resting"),
        service("silent", "silent").and(ttl_check("1h", "passing")),
    ]);
    shim.register(sidecars.clone());
    shim.sees(&[&dead]);
    shim.put(
        "/v1/agent/service/maintenance/resting?enable=true&reason=draining",
        "",
    )
    .ok();
    names
        .iter()
        .for_each(|name| drop(shim.deregister(&format!("{name}-proxy")).ok().did("linked")));
    dead.kill();

    for (name, sidecar) in names.iter().zip(sidecars) {
        shim.put("/v1/agent/service/register", sidecar)
            .ok()
            .did("restored");
        assert_eq!(consul.passing(name), NOTHING, "{name}");
    }
    stays(secs(3), "none passes", || {
        names.iter().all(|name| consul.passing(name).is_empty())
    });
    assert_eq!(
        consul.get("/v1/agent/checks").json()["_service_maintenance:resting"]["Notes"],
        "draining"
    );

    dead.restart();
    shim.put("/v1/agent/service/maintenance/resting?enable=false", "")
        .ok();
    heartbeat(&shim, "silent").ok();
    for name in names {
        consul.comes_to_serve(name, [&format!("server/{name}")]);
    }
}

#[test]
fn what_a_caller_has_named_stays_away_and_a_stranger_cannot_keep_it_away() {
    let consul = Consul::with_acls();
    let shim = consul.shim("");
    let (owner, stranger) = (
        shim.token(consul.token_for("")),
        shim.token(consul.token_for("other")),
    );
    for name in ["named", "wanted"] {
        owner.register(pair(name));
        owner
            .deregister(&format!("{name}-proxy"))
            .ok()
            .did("linked");
    }
    owner.deregister("named").ok();
    stranger.deregister("wanted");
    shim.anonymous().deregister("wanted");

    owner.register(["named", "wanted"].map(|name| proxy(&format!("{name}-proxy"), name, name)));

    stays(WATCHED, "only one is back", || {
        consul.services() == ["named-proxy", "wanted", "wanted-proxy"]
    });
}

#[test]
fn a_token_that_may_not_write_a_proxy_cannot_bring_it_back() {
    let consul = Consul::with_acls();
    let shim = consul.shim("");
    let (web, sidecar) = (
        service("web", "web"),
        proxy("edge", "web", "web").and(json!({ "Name": "edge" })),
    );
    shim.token(ROOT).register([web.clone(), sidecar]);
    shim.token(ROOT).deregister("web").ok().did("linked");

    let reply = shim
        .token(consul.token_for("web"))
        .put("/v1/agent/service/register", web)
        .ok();

    assert_eq!(reply.header("X-Consul-Shim"), None);
    stays(WATCHED, "the proxy stays away", || {
        consul.services() == ["web"]
    });
}

#[test]
fn with_restoring_off_or_in_a_dry_run_only_the_command_puts_anything_back() {
    let consul = Consul::start();
    for settings in ["restore = false", "dry-run = true"] {
        let mut shim = consul.unstarted_shim("").started();
        shim.register(pair("web"));
        shim.deregister("web-proxy").ok().did("linked");
        assert!(shim.reload_with(settings));

        shim.register([proxy("web-proxy", "web", "web")]);
        stays(secs(3), "it stays away", || {
            consul.services() == ["web-proxy"]
        });
        assert_eq!(
            shim.log()
                .contains(r#"outcome="dry-run" reason="partner-returned""#),
            settings.contains("dry")
        );

        run(shim.command("restore").args(["--id", "web", "--apply"])).exits(0);
        consul.has(["web", "web-proxy"]);
    }
}

#[test]
fn a_dead_orphan_is_back_when_its_app_is_and_stays_if_it_could_not_be() {
    let consul = Consul::with_acls();
    let shim = consul.shim("--orphan-grace 1s");
    let [mut web, mut old, mut around] = [(); 3].map(|()| App::start(&consul.net));
    let caller = shim.token(ROOT);
    caller.register([
        web.service("web", "web").and(web.tcp_check()),
        old.service("old", "job"),
    ]);
    consul.register([around.service("around", "around").and(around.tcp_check())]);
    let links = [("web", "web"), ("old", "job"), ("around", "around")];
    caller.register(links.map(|(id, name)| proxy(&format!("{id}-proxy"), id, name)));
    shim.sees(&[&web, &old, &around]);
    stays(WATCHED, "the links have been seen", || {
        consul.services().len() == 6
    });

    [&mut web, &mut old, &mut around]
        .into_iter()
        .for_each(App::kill);
    // The agent's reaper leaves no more trace than this.
    links
        .iter()
        .for_each(|(id, _)| drop(consul.deregister(&format!("{id}-proxy")).ok()));
    shim.logs(r#"id="around" actions="" skipped="no-definition""#);
    consul.comes_to_have(["around"]);

    caller.register([old.service("new", "job")]);
    [&mut old, &mut around, &mut web]
        .into_iter()
        .for_each(App::restart);
    consul.comes_to_serve("web", ["server/web"]);
    consul.comes_to_serve("around", ["server/around"]);
    stays(WATCHED, "the old ID stays away", || {
        consul.services() == ["around", "new", "web"]
    });
    run(&mut shim.command("history"))
        .exits(0)
        .says("restored: app-returned");
}

#[test]
fn a_link_that_would_not_come_back_whole_is_ejected_or_stays_away() {
    let consul = Consul::start();
    let mut shim = consul.shim("");
    let app = App::start(&consul.net);
    let with_a_header = json!({ "Check": {
        "HTTP": format!("http://{}/", app.address), "Interval": "1s", "Header": { "Authorization": ["secret"] },
    } });
    let sidecars = ["guarded", "sick"].map(|name| proxy(&format!("{name}-proxy"), name, name));
    shim.register([
        app.service("guarded", "guarded").and(with_a_header),
        service("sick", "sick"),
    ]);
    shim.register(sidecars.clone());
    let around = json!({ "Name": "added", "ServiceID": "sick", "TTL": "1h" });
    consul.put("/v1/agent/check/register", around).ok();
    consul
        .put("/v1/agent/check/fail/added?note=broken", "")
        .ok();
    consul.comes_to_serve("guarded", ["server/guarded"]);

    shim.deregister("guarded-proxy").ok().did("ejected");
    shim.deregister("sick-proxy").ok().did("linked");
    shim.crash_and_restart();
    shim.register(sidecars);

    consul.comes_to_serve("guarded", ["server/guarded"]);
    stays(WATCHED, "the sick one is not served", || {
        consul.passing("sick").is_empty()
    });
}

#[test]
fn a_restored_instance_outlives_the_token_that_brought_it_back() {
    let consul = Consul::with_acls();
    let shim = consul.shim("");
    let (owner, deploy) = (shim.token(consul.token_for("web")), consul.token_for("web"));
    let sidecar = || [proxy("web-proxy", "web", "web")];
    owner.register([service("web", "web").and(ttl_check("1h", "passing"))]);
    shim.token(&deploy).register(sidecar());
    shim.token(&deploy)
        .deregister("web-proxy")
        .ok()
        .did("linked");
    shim.token(&deploy).register(sidecar());
    consul.has(["web", "web-proxy"]);

    consul.revoke(&deploy);
    heartbeat(&owner, "web").ok();
    consul.comes_to_serve("web", ["server/web"]);
}
