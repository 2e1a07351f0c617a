//! One switch stops everything that the shims do by themselves.

use super::{PAUSE_KEY, operator};
use crate::support::*;

#[test]
fn a_pause_ends_ejections_and_repairs_on_every_host_and_keeps_the_queue() {
    let consul = Consul::with_acls();
    let mut worker = consul.join("worker", 2);
    let (here, mut there) = (consul.shim(""), consul.shim_for(worker.address, ""));
    let (mut app, token) = (App::start(&consul.net), consul.token_for(""));
    consul.register([app.service("web", "web")]);
    here.sees(&[&app]);
    app.kill();
    consul.comes_to_serve("web", []);
    there.token(&token).register([service("queued", "job")]);
    worker.kill();
    there
        .token(&token)
        .deregister("queued")
        .is(502)
        .mentions("queued");
    there.kill();

    for weak in [&token, &consul.fallback_token()] {
        operator(&consul, weak, "pause")
            .exits(1)
            .says(r#"key "consul-shim/paused" write"#);
    }
    operator(&consul, ROOT, "pause --reason=bad-push")
        .exits(0)
        .says("Paused.");
    operator(&consul, ROOT, "pause --reason=other")
        .exits(0)
        .says("by ada on ")
        .says("bad-push");
    here.reaches("paused", 1);
    consul.comes_to_serve("web", ["server/web"]);
    assert_eq!(
        (here.metric("dry_run"), consul.check_rows("server")),
        (0.0, vec!["serfHealth".to_owned()])
    );
    here.token(&token).register(pair("api"));
    here.token(&token)
        .deregister("api")
        .ok()
        .mentions("skipped=dry-run");
    consul.has(["api-proxy", "web"]);
    run(&mut here.command("status"))
        .exits(0)
        .says("token accessor")
        .says("bad-push");
    run(&mut here.command("doctor"))
        .exits(0)
        .says("consul-shim resume");

    // This one was down when the pause came. Then it restarts while it cannot ask.
    worker.start();
    there.start();
    assert_eq!(there.metric("paused"), 1.0);
    worker.kill();
    there.crash_and_restart();
    assert_eq!(there.metric("paused"), 1.0);
    worker.start();
    stays(secs(4), "it keeps its queue", || {
        worker.services() == ["queued"] && there.metric("pending_removals") == 1.0
    });

    operator(&consul, ROOT, "resume").exits(0).says("Resumed.");
    consul.comes_to_serve("web", []);
    worker.comes_to_have([]);
    operator(&consul, ROOT, "resume")
        .exits(0)
        .says("not paused");
}

#[test]
fn a_link_that_a_pause_has_let_in_is_ejected_again_unless_its_partner_has_returned() {
    let mut consul = Consul::start();
    consul
        .server
        .reconfigure(json!({ "services": [{ "name": "web" }, { "name": "api" }] }));
    let mut shim = consul.shim("");
    for name in ["web", "api"] {
        let id = format!("{name}-proxy");
        shim.register([proxy(&id, name, name)]);
        shim.deregister(&id).ok().did("ejected");
    }

    operator(&consul, "", "pause").exits(0);
    consul.comes_to_serve("web", ["server/web"]);
    consul.comes_to_serve("api", ["server/api"]);
    eventually("none is listed", || shim.status()["ejected"] == json!([]));
    assert_eq!(shim.metric("oldest_ejection_age_seconds"), 0.0);
    shim.register([proxy("api-proxy", "api", "api")]);
    shim.crash_and_restart();

    operator(&consul, "", "resume").exits(0);
    consul.comes_to_serve("web", []);
    stays(secs(3), "only that one is out", || {
        consul.passing("api") == ["server/api"]
    });
    shim.register([proxy("web-proxy", "web", "web")]);
    consul.comes_to_serve("web", ["server/web"]);
}

#[test]
fn with_the_servers_down_no_command_blames_a_good_token() {
    let mut consul = Consul::with_acls();
    let worker = consul.join("worker", 2);
    let never_used = consul.issue(json!({ "Policies": [{ "Name": "global-management" }] }));
    consul.server.kill();
    for command in ["pause", "resume", "status --fleet", "sweep"] {
        let output = shim_command()
            .args(command.split(' '))
            .arg(format!("--upstream={}", worker.address))
            .env("CONSUL_HTTP_TOKEN", &never_used.secret)
            .output()
            .unwrap();
        let said = String::from_utf8(output.stderr).unwrap();
        assert!(!output.status.success());
        assert!(
            said.contains("Consul answered 500") && !said.contains("TOKEN"),
            "{said}"
        );
    }
}

#[test]
fn any_value_pauses_and_neither_a_reload_nor_a_resume_gives_power() {
    let consul = Consul::start();
    let mut shim = consul.unstarted_shim("dry-run = true").started();
    let repairs = |shim: &Shim| {
        shim.register(pair("web"));
        !shim.deregister("web").ok().summary().contains("dry-run")
    };
    consul.put(PAUSE_KEY, "\u{1b}[2J not JSON").ok();
    shim.reaches("paused", 1);
    assert!(shim.reload_with("dry-run = false") && !repairs(&shim));
    assert!(shim.reload_with("dry-run = true"));
    operator(&consul, "", "resume").exits(0);
    shim.reaches("paused", 0);
    assert!(!repairs(&shim));
    assert!(shim.reload_with("") && repairs(&shim));
}

#[test]
fn a_shim_with_the_old_policy_works_as_before_and_doctor_says_what_it_lacks() {
    let consul = Consul::with_acls();
    let rules = r#"agent_prefix "" { policy = "read" } node_prefix "" { policy = "read" } service_prefix "" { policy = "write" }"#;
    let mut shim = consul.unstarted_shim("");
    std::fs::write(
        shim.path("token"),
        consul.issue(consul.policy(rules)).secret,
    )
    .unwrap();
    operator(&consul, ROOT, "pause").exits(0);
    shim.start();
    shim.reaches("fallback_token_ok", 1);
    shim.token(ROOT).register(pair("web"));
    shim.token(ROOT).deregister("web").ok().did("linked");
    assert_eq!(shim.health()["status"], "ok");
    run(&mut shim.command("doctor"))
        .exits(0)
        .says(r#"key "consul-shim/paused" read"#);
    run(&mut shim.command("status"))
        .exits(0)
        .says("cannot read the pause");

    assert!(shim.reload_with("publish = true"));
    shim.logs("cannot publish");
    assert_eq!(shim.health()["status"], "degraded");
    run(&mut shim.command("doctor"))
        .exits(1)
        .says(r#"key_prefix "consul-shim/nodes/" write"#);

    std::fs::write(shim.path("token"), consul.fallback_token().secret).unwrap();
    shim.reaches("paused", 1);
    eventually("it publishes", || shim.health()["status"] == "ok");
}

#[test]
fn a_pause_that_began_while_the_agent_was_away_holds_its_queue() {
    let consul = Consul::start();
    let double = Double::to(&consul.net, consul.address);
    let shim = consul.shim_for(double.address, "");
    shim.register([service("queued", "job")]);
    // Whenever the agent is back, the first reads of the pause still fail.
    double.script(|_| Reaction::Reset);
    consul.put("/v1/kv/consul-shim/other", "ends the wait").ok();
    consul.put(PAUSE_KEY, "").ok();
    shim.deregister("queued").is(502).mentions("queued");
    shim.reaches("can_read_pause", 0);
    let (back_at, lag) = (std::time::Instant::now(), secs(1));
    double.script(move |it| {
        match it.request.target().starts_with("/v1/kv/") && back_at.elapsed() < lag {
            true => Reaction::Reset,
            false => it.pass(),
        }
    });

    shim.reaches("paused", 1);
    assert_eq!(
        (consul.services(), shim.metric("pending_removals")),
        (vec!["queued".to_owned()], 1.0)
    );
}

#[test]
fn a_pause_lets_no_syncer_erase_another_and_no_restore_serve_a_dead_app() {
    let consul = Consul::with_acls();
    let shim = consul.shim("--protect-owners");
    let [one, other] = [(); 2].map(|()| {
        let rules = r#"node_prefix "" { policy = "write" } service_prefix "" { policy = "write" }"#;
        shim.token(consul.issue(consul.policy(rules)))
    });
    let mut app = App::start(&consul.net);
    one.register_in_catalog("sync", [service("db", "db")]);
    one.register([app.service("web", "web")]);
    shim.sees(&[&app]);
    one.deregister("web").ok();
    app.kill();
    operator(&consul, ROOT, "pause").exits(0);
    shim.reaches("paused", 1);

    other.deregister_in_catalog("sync", "db").is(409);
    other
        .put("/v1/catalog/deregister", json!({ "Node": "sync" }))
        .is(409);
    run(shim.command("restore").args(["--id", "web", "--apply"]))
        .exits(1)
        .says("its port is closed");
    assert_eq!(
        (consul.rows("sync"), consul.services()),
        (vec!["db".to_owned()], vec![])
    );
}
