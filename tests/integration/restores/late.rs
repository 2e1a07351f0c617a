//! Calls that land after the shim has given up on them.

use super::WATCHED;
use crate::support::*;

/// Holds up the first such call, and no other.
fn hold_up_once(double: &Double, path: &'static str, is_meant: fn(&Message) -> bool) -> Gate {
    let (gate, is_used) = (Gate::default(), std::sync::atomic::AtomicBool::new(false));
    let held = gate.before("PUT", path);
    double.script(move |exchange| {
        let is_first = exchange.is("PUT", path)
            && is_meant(&exchange.request)
            && !is_used.swap(true, std::sync::atomic::Ordering::Relaxed);
        if is_first {
            held(exchange)
        } else {
            exchange.pass()
        }
    });
    gate
}

#[test]
fn an_instance_that_a_late_removal_has_hit_is_back_within_seconds() {
    let consul = Consul::with_acls();
    let (double, app) = (
        Double::to(&consul.net, consul.address),
        App::start(&consul.net),
    );
    let shim = consul.shim_for(double.address, "").identified();
    let caller = shim.token(consul.token_for("web"));
    let both = [
        app.service("web", "web").and(app.tcp_check()),
        proxy("web-proxy", "web", "web"),
    ];
    caller.register(both.clone());
    let gate = hold_up_once(&double, "/v1/agent/service/deregister/web", |call| {
        call.target().ends_with("/web")
    });

    caller.deregister("web-proxy").ok().did("queued, partial");
    caller.register(both);
    consul.comes_to_serve("web", ["server/web"]);
    gate.open();

    shim.reaches(
        r#"restores_total{reason="late-removal",outcome="restored"}"#,
        1,
    );
    consul.comes_to_serve("web", ["server/web"]);
    // That removal has landed, so the next one is somebody's own.
    consul.deregister("web").ok();
    stays(WATCHED, "it stays away", || {
        consul.services() == ["web-proxy"]
    });
}

#[test]
fn a_late_readmit_does_not_end_the_next_ejection() {
    let consul = Consul::start();
    let (double, mut app) = (
        Double::to(&consul.net, consul.address),
        App::start(&consul.net),
    );
    let shim = consul.shim_for(double.address, "").identified();
    shim.register([app.service("web", "web")]);
    shim.sees(&[&app]);
    let is_ejected_as = |reason: &str| shim.status()["ejected"][0]["reason"] == reason;
    app.kill();
    eventually("it is ejected", || is_ejected_as("not-listening"));
    consul.comes_to_serve("web", NOTHING);
    let gate = hold_up_once(&double, "/v1/agent/check/deregister/", |_| true);

    app.restart();
    gate.wait_for_arrival();
    shim.register([app.service("shop", "shop")]);
    let adds = || {
        let calls = double.seen("/check/register");
        calls
            .iter()
            .filter(|call| call.text().contains("port-taken"))
            .count()
    };
    eventually("its port is taken", || {
        is_ejected_as("port-taken") && adds() > 0
    });
    consul.comes_to_serve("web", NOTHING);
    stays(
        WATCHED,
        "the check that had passed is critical for good",
        || consul.passing("web").is_empty(),
    );
    let before = adds();
    gate.open();

    eventually("the check is added again", || adds() > before);
    consul.comes_to_serve("web", NOTHING);
}

#[test]
fn a_restore_that_lands_after_a_deregister_is_taken_back() {
    let consul = Consul::with_acls();
    let double = Double::to(&consul.net, consul.address);
    let shim = consul.shim_for(double.address, "").identified();
    let caller = shim.token(consul.token_for("web"));
    caller.register(pair("web"));
    caller.deregister("web-proxy").ok().did("linked");
    let gate = hold_up_once(&double, "/v1/agent/service/register", |call| {
        !call.text().contains("connect-proxy")
    });

    caller.register([proxy("web-proxy", "web", "web")]);
    gate.wait_for_arrival();
    caller.deregister("web");
    let registers = double.seen("/service/register").len();
    assert!(!consul.services().contains(&"web".to_owned()));
    gate.open();

    eventually("it lands", || consul.services().contains(&"web".to_owned()));
    eventually("it goes again", || {
        !consul.services().contains(&"web".to_owned())
    });
    assert_eq!(double.seen("/service/register").len(), registers);
}
