//! What a shim tells of its suspects when it does not reap them, or cannot.

use super::*;

#[test]
fn with_reaping_off_suspects_are_counted_and_nothing_is_probed() {
    let consul = Consul::start();
    let (mut host, app, _other) = (
        consul.join("host", 2),
        App::start(&consul.net),
        consul.join("other", 3),
    );
    host.register([service("task", "web")]);
    consul.crash(&mut host);
    let shim = consul.shim("--orphan-grace 1s");
    shim.register(
        [("admin", "admin"), ("old", "web"), ("new", "web")]
            .map(|(id, name)| app.service(id, name)),
    );
    shim.register([service("sick", "api").and(expired_check())]);
    for reason in ["replaced", "shared-port", "critical", "dead-node"] {
        shim.reaches(&format!(r#"suspect_instances{{reason="{reason}"}}"#), 1);
    }
    run(&mut shim.command("status"))
        .exits(0)
        .says("SUSPECT")
        .says("stays: reaping-off");
    stays(secs(5), "all stay", || {
        consul.services().len() == 4 && consul.rows("host") == ["task"]
    });
    assert_eq!(app.said("received"), 0);
}

#[test]
fn a_dry_run_says_what_it_would_reap() {
    let consul = Consul::start();
    consul.plant_rows([service("ghost", "db")]);
    let (shim, app) = (
        consul.shim("--dry-run --reap-replaced-after 1s --orphan-grace 1s"),
        App::start(&consul.net),
    );
    shim.register(["old", "new"].map(|id| app.service(id, "web")));
    shim.logs(r#"reason="replaced" outcome="dry-run" node="server" id="old""#);
    shim.logs(r#"reason="not-on-agent" outcome="dry-run" node="server" id="ghost""#);
    assert_eq!(consul.rows("server"), ["ghost", "new", "old"]);
}

#[test]
fn a_shim_that_cannot_see_everything_claims_no_count_and_says_why() {
    let consul = Consul::with_acls();
    let shim = Shim::new(&consul.net, consul.address, "--reap-dead-after 1s").started();
    shim.logs("the shim cannot look for suspects");
    eventually("no count is given", || {
        !shim
            .get("/_shim/metrics")
            .text()
            .contains("suspect_instances{")
    });
    run(shim.command("status").env("CONSUL_HTTP_TOKEN", ROOT))
        .exits(0)
        .says("Not every suspect is known: no fallback token");
}

#[test]
fn a_shim_looks_for_suspects_as_soon_as_it_gets_a_token_that_sees_everything() {
    let consul = Consul::with_acls();
    let mut shim = consul.unstarted_shim_for(consul.address, "");
    std::fs::write(shim.path("token"), consul.token_for("web").secret).unwrap();
    shim.start();
    let unknown = || shim.status()["suspects_unknown"].clone();
    eventually("it says that it cannot look", || unknown().is_string());
    // By then the look at the agent and the one at dead nodes have both failed.
    stays(secs(3), "it cannot look", || unknown().is_string());

    std::fs::write(shim.path("token"), consul.fallback_token().secret).unwrap();
    // With reaping off, a look that has worked is repeated only after 30 s.
    eventually_within(secs(20), "it has looked", || unknown().is_null());
}
