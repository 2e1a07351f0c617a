//! IDs that cannot be put in a path, which go by a failing check.

use crate::support::*;

const URL: &str = "http://web.example:8080/";
const INVISIBLE: &str = "web\u{200b}";

fn passing(consul: &Consul) -> Vec<String> {
    let rows = consul.get("/v1/health/service/web?passing").ok().json();
    let mut ids = Vec::from_iter(
        rows.as_array()
            .unwrap()
            .iter()
            .map(|it| it["Service"]["ID"].as_str().unwrap().into()),
    );
    ids.sort();
    ids
}

/// One test has every case, since the agent takes 90 s over each.
#[test]
fn it_goes_by_a_deregister_or_a_purge_unless_it_is_registered_again() {
    let consul = Consul::with_acls();
    let (mut shim, [token, doomed]) = (consul.shim(""), [(); 2].map(|()| consul.token_for("web")));
    let caller = shim.token(&token);
    // Consul's redirects name the first two.
    let stay = [
        "http:/web.example:8080/",
        "purged/1",
        "again//1",
        "again//2",
        "changed//1",
    ];
    caller.register(
        [URL, INVISIBLE, "tab\t", "purged//1"]
            .into_iter()
            .chain(stay)
            .map(|id| service(id, "web")),
    );
    caller.register([
        proxy("proxy", URL, "web"),
        proxy("linked", "purged//1", "web"),
        with_sidecar("mesh//1", "web"),
    ]);
    shim.token(&doomed).register([service("rescued//1", "web")]);
    consul.revoke(&doomed);
    assert!(consul.deregister(URL).header("Location").is_some());
    consul.deregister(INVISIBLE).is(400);

    shim.token(consul.reader_token()).deregister(URL).is(403);
    for stranger in [consul.token_for("api"), doomed.clone()] {
        assert_eq!(
            shim.token(stranger).deregister(URL).status(),
            consul.deregister(URL).status()
        );
    }
    caller
        .put(&format!("/v1/agent/service/deregister/{URL}"), "")
        .ok()
        .did("linked, queued");
    caller.deregister(URL).ok().mentions("already-removed");
    caller
        .deregister("mesh//1-sidecar-proxy")
        .ok()
        .did("linked, queued");
    shim.token(&doomed)
        .deregister("rescued//1")
        .ok()
        .did("fallback-token, queued");
    for id in [INVISIBLE, "tab\t", "again//1", "changed//1"] {
        caller.deregister(id).ok().did("queued");
    }
    let refused = service(INVISIBLE, "web").and(ttl_check("1s", "bogus"));
    shim.token(consul.token_for("web"))
        .put("/v1/agent/service/register", refused)
        .is(400);
    let mut purge = shim_command();
    purge.args([
        "purge",
        "--id=purged//1",
        "--id=again//2",
        "--apply",
        "--upstream",
        &consul.address.to_string(),
    ]);
    run(purge.env("CONSUL_HTTP_TOKEN", ROOT))
        .exits(0)
        .says("1 removed, 2 queued");
    eventually("they take no traffic", || passing(&consul) == stay[..2]);

    shim.crash_and_restart();
    caller.register(["again//1", "again//2"].map(|id| service(id, "web")));
    consul.register([service("changed//1", "web").and(json!({ "Port": 9 }))]);
    let mut stay = stay;
    stay.sort();
    eventually_within(secs(150), "the agent reaps the rest", || {
        consul.services() == stay
    });
    shim.reaches("pending_removals", 0);
    consul.has(stay);
    assert_eq!(passing(&consul), stay);
    caller.deregister(URL).ok().did("already-removed");
}

#[test]
fn the_log_claims_no_caller_when_the_reapers_failing_check_is_taken_away() {
    let consul = Consul::start();
    let mut app = App::start(&consul.net);
    let shim = consul.shim("--reap-dead-after 1s");
    shim.register([app.service(URL, "web")]);
    shim.sees(&[&app]);
    app.kill();
    shim.reaches("pending_removals", 1);
    app.restart();
    let checks = consul.get("/v1/agent/checks").json();
    let mut ids = checks.as_object().unwrap().keys();
    let check = ids
        .find(|id| id.starts_with("consul-shim-removal:"))
        .unwrap();
    consul
        .put(&format!("/v1/agent/check/deregister/{check}"), "")
        .ok();
    shim.logs(r#"skipped="changed""#);
    shim.reaches("pending_removals", 0);
    assert!(!shim.log().contains("had got 200"), "{}", shim.log());
}

#[test]
fn a_caller_with_no_right_does_not_take_over_a_queued_removal() {
    let consul = Consul::with_acls();
    let shim = consul.shim("");
    let owner = shim.token(consul.token_for("web"));
    let sidecar = || [proxy("web-proxy", "http://web", "web")];
    owner.register([service("http://web", "web")]);
    owner.register(sidecar());
    owner.deregister("web-proxy").ok().mentions("queued");

    shim.token(consul.token_for("other"))
        .deregister("http://web");

    // It is still only a link, which its partner's return lets stay.
    owner.register(sidecar());
    consul.comes_to_serve("web", ["server/http://web"]);
}
