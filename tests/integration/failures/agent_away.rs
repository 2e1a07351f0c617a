//! A client deregisters once, while its own agent is restarting.

use crate::support::*;

#[test]
fn the_removal_is_delivered_when_the_agent_is_back() {
    for mut consul in [Consul::start(), Consul::with_acls()] {
        let mut shim = consul.shim("");
        let token = if consul.has_acls() {
            consul.token_for("").secret
        } else {
            String::new()
        };
        let registrator = shim.token(&token);
        registrator.register(
            pair("web")
                .into_iter()
                .chain([service("alone", "web"), service("wanted", "web")]),
        );
        shim.saves("wanted");
        consul.server.kill();
        assert!(consul.try_send(&consul.deregistration("alone")).is_err());

        registrator
            .deregister("web")
            .is(502)
            .says("cannot connect")
            .did("queued");
        // It knows its agent's name, and the ledger, from the state directory alone.
        shim.crash_and_restart();
        registrator.deregister("wanted").is(502).did("queued");
        registrator
            .put("/v1/agent/service/register", service("wanted", "web"))
            .is(502);
        shim.crash_and_restart();
        assert_eq!(shim.metric("pending_removals"), 1.0);

        consul.server.start();
        consul.comes_to_have(["alone", "wanted"]);
        shim.reaches("pending_removals", 0);
    }
}

#[test]
fn nothing_is_queued_or_cancelled_without_proof_of_the_right() {
    let mut consul = Consul::with_acls();
    let shim = consul.shim("--fallback-trust any");
    let owner = shim.token(consul.token_for("web"));
    owner.register([service("kept", "web"), service("doomed", "web")]);
    let stranger = shim.token(consul.token_for("api"));
    consul.server.kill();

    for caller in [&stranger, &shim.token("made-up"), &shim.anonymous()] {
        caller.deregister("kept").is(502).did("skipped=no-proof");
    }
    owner.deregister("doomed").is(502).did("queued");
    stranger
        .put("/v1/agent/service/register", service("doomed", "web"))
        .is(502);
    consul.server.start();
    consul.comes_to_have(["kept"]);
}

#[test]
fn a_row_is_cleared_later_if_the_servers_were_down() {
    let mut consul = Consul::with_acls();
    let worker = consul.join("worker", 2);
    let double = Double::to(&consul.net, worker.address);
    let mut shim = consul.shim_for(double.address, "");
    let token = consul.token_for("web");
    shim.token(&token).register([service("web", "web")]);
    consul.revoke(&token);
    double.script(|it| match it.request.target().starts_with("/v1/catalog/") {
        true => Reaction::Answer(Message::response(500, "No cluster leader")),
        false => it.pass(),
    });
    shim.token(ROOT)
        .deregister("web")
        .ok()
        .did("queued, partial");
    shim.kill();
    consul.server.kill();

    double.heal();
    shim.start();
    consul.server.start();
    worker.comes_to_have([]);
    shim.reaches("pending_removals", 0);
}

#[test]
fn a_delivery_that_finds_nothing_leaves_the_retry_to_search_the_catalog() {
    let mut consul = Consul::start();
    let shim = consul.shim("");
    consul.register_in_catalog("k8s-sync", [service("synced", "web")]);
    consul.server.kill();
    shim.deregister("synced").is(502).did("queued");
    consul.server.start();
    shim.reaches("pending_removals", 0);
    shim.deregister("synced").ok().did("catalog");
    assert_eq!(consul.rows("k8s-sync"), NOTHING);
}

#[test]
fn a_destination_that_its_client_tried_to_register_again_outlives_its_proxy() {
    let mut consul = Consul::start();
    let shim = consul.shim("");
    shim.register(pair("web"));
    consul.server.kill();
    shim.deregister("web-proxy").is(502).did("queued");
    shim.put("/v1/agent/service/register", service("web", "web"))
        .is(502);
    consul.server.start();
    shim.reaches("pending_removals", 0);
    consul.comes_to_have(["web"]);
}

#[test]
fn a_register_that_the_shim_cannot_read_still_cancels_the_queued_removal() {
    let mut consul = Consul::start();
    let shim = consul.shim("");
    // With both spellings, which one counts is Consul's secret.
    let proxy = json!({ "Proxy": { "destination_service_name": "web" } });
    let body = crate::support::proxy("odd", "web", "web").and(proxy);
    shim.register([body.clone(), service("control", "api")]);
    consul.server.kill();
    for id in ["odd", "control"] {
        shim.deregister(id).is(502).did("queued");
    }
    shim.put("/v1/agent/service/register", body).is(502);
    consul.server.start();
    shim.reaches("pending_removals", 0);
    consul.comes_to_have(["odd"]);
}

#[test]
fn a_queued_removal_outlasts_a_long_wait_behind_other_calls() {
    let consul = Consul::start();
    let double = Double::to(&consul.net, consul.address);
    let shim = consul.shim_for(double.address, "--write-timeout 1s --fan-out off");
    shim.register([service("web", "web")]);
    double.script(|_| Reaction::Reset);
    shim.deregister("web").is(502).did("queued");

    // Each of these locks `web` for longer than anything waits for a lock.
    double.script(|it| {
        if it.is("PUT", "/v1/agent/service/register") {
            Reaction::Stall
        } else {
            Reaction::Reset
        }
    });
    let done = std::sync::atomic::AtomicBool::new(false);
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| {
                for _ in (0..100).take_while(|_| !done.load(std::sync::atomic::Ordering::Relaxed)) {
                    shim.put("/v1/agent/service/register", proxy("busy", "web", "web"));
                }
            });
        }
        eventually("a register has the lock", || {
            !double.seen("/register").is_empty()
        });
        double.script(|it| {
            if it.is("PUT", "/v1/agent/service/register") {
                Reaction::Stall
            } else {
                it.pass()
            }
        });
        std::thread::sleep(secs(8));
        done.store(true, std::sync::atomic::Ordering::Relaxed);
    });
    consul.comes_to_have([]);
}
