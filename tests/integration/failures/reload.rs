//! During `consul reload` an agent answers 404 for services that it keeps.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;

use crate::support::*;

#[test]
fn whatever_got_200_during_reloads_is_gone() {
    let consul = Consul::with_acls();
    let token = consul.token_for("web");
    let ids: Vec<String> = (0..500).map(|n| format!("web-{n}")).collect();
    consul
        .token(&token)
        .keep_alive()
        .register(ids.iter().map(|id| service(id, "web")));
    let shim = consul.shim("");
    let (caller, done) = (shim.token(&token), AtomicBool::new(false));
    let mut replies: Vec<(&String, Message)> = Vec::new();
    let mut called = 0;
    let met_a_reload = |replies: &[(&String, Message)]| {
        replies
            .iter()
            .filter(|(_, it)| it.summary().contains("catalog"))
            .count()
    };
    thread::scope(|scope| {
        scope.spawn(|| {
            (0..5000)
                .take_while(|_| !done.load(Relaxed))
                .for_each(|_| drop(consul.put("/v1/agent/reload", "")));
        });
        for id in &ids[..150] {
            called += 1;
            replies.extend(
                caller
                    .try_send(&caller.deregistration(id))
                    .map(|reply| (id, reply)),
            );
            // The reloads keep a core busy, so they end once enough calls have met one.
            if met_a_reload(&replies) == 20 {
                break;
            }
        }
        done.store(true, Relaxed);
    });
    assert!(met_a_reload(&replies) > 0, "no call met a reload");

    let acknowledged: Vec<&String> = replies
        .iter()
        .filter(|(_, it)| it.status() == 200)
        .map(|(id, _)| *id)
        .collect();
    eventually("whatever got 200 is gone", || {
        let left = [consul.services(), consul.rows("server")].concat();
        acknowledged.iter().all(|id| !left.contains(id))
    });
    let left = consul.services();
    assert!(ids[called..].iter().all(|id| left.contains(id)));
}

/// Answers as an agent does that has unloaded these services or checks. A real reload cannot be held open.
fn unloaded(ids: &'static [&'static str]) -> impl Fn(&Exchange) -> Reaction {
    move |exchange| {
        let path = exchange.request.target().split('?').next().unwrap();
        let is_unloaded = |prefix: &str| {
            path.strip_prefix(prefix)
                .is_some_and(|id| ids.contains(&id))
        };
        if ["service/", "service/deregister/", "check/deregister/"]
            .iter()
            .any(|it| is_unloaded(&format!("/v1/agent/{it}")))
        {
            return Reaction::Answer(Message::response(404, "Unknown service ID"));
        }
        let Some(response) = exchange.forward() else {
            return Reaction::Reset;
        };
        if !["/v1/agent/services", "/v1/agent/checks"].contains(&path) || response.status() != 200 {
            return Reaction::Answer(response);
        }
        let mut list = response.json();
        list.as_object_mut()
            .unwrap()
            .retain(|id, _| !ids.contains(&id.as_str()));
        Reaction::Answer(response.with_body(list.to_string()))
    }
}

#[test]
fn an_unloaded_instance_link_or_check_goes_when_it_is_back_with_or_without_a_fallback_token() {
    let consul = Consul::with_acls();
    let double = Double::to(&consul.net, consul.address);
    for shim in [
        consul.shim_for(double.address, ""),
        Shim::new(&consul.net, double.address, "").started(),
    ] {
        consul.register([pair("web"), pair("api")].concat());
        consul
            .put(
                "/v1/agent/check/register",
                json!({ "Name": "disk", "TTL": "1h" }),
            )
            .ok();
        let caller = shim.token(ROOT);
        // Without a fallback token, each deregister gives the agent only a moment to say who it is.
        eventually("the shim knows its node", || {
            caller.deregister("absent");
            shim.log().contains(r#"node="server""#)
        });
        double.script(unloaded(&["web", "web-proxy", "api-proxy", "disk"]));
        caller.deregister("web").ok();
        caller.deregister("api").ok();
        caller.put("/v1/agent/check/deregister/disk", "").ok();
        double.heal();
        consul.comes_to_have([]);
        eventually("the check is gone", || {
            consul.get("/v1/agent/checks").json() == json!({})
        });
    }
}

#[test]
fn a_queued_removal_is_not_dropped_on_one_404() {
    let consul = Consul::start();
    let double = Double::to(&consul.net, consul.address);
    let shim = consul.shim_for(double.address, "");
    shim.register([service("web", "web")]);
    double.script(|_| Reaction::Reset);
    shim.deregister("web").is(502).did("queued");
    double.script(unloaded(&["web"]));
    eventually("a delivery has met the reload", || {
        shim.metric("stuck_removals") == 0.0
    });
    double.forget();
    eventually("it has looked", || {
        !double.seen("web").is_empty() || shim.metric("pending_removals") == 0.0
    });
    double.heal();
    consul.comes_to_have([]);
}

#[test]
fn a_proxy_is_not_taken_for_the_last_while_another_is_unloaded() {
    let consul = Consul::start();
    let double = Double::to(&consul.net, consul.address);
    let shim = consul.shim_for(double.address, "");
    shim.register([
        service("web", "web"),
        proxy("a", "web", "web"),
        proxy("b", "web", "web"),
    ]);
    double.script(unloaded(&["b"]));
    shim.deregister("a").ok();
    double.heal();
    stays(secs(3), "the destination stays", || {
        consul.services() == ["b", "web"]
    });
}

#[test]
fn an_instance_whose_checks_are_unloaded_is_not_taken_for_one_without_checks() {
    let consul = Consul::start();
    let double = Double::to(&consul.net, consul.address);
    let shim = consul.shim_for(double.address, "--orphan-grace 1ms");
    shim.register([with_sidecar("web", "web").and(ttl_check("1h", "passing"))]);
    double.script(unloaded(&["service:web"]));
    consul.deregister("web-sidecar-proxy").ok();
    eventually("the watcher has judged it", || {
        !double.seen("/v1/agent/checks").is_empty()
    });
    stays(secs(1), "it stays", || consul.services() == ["web"]);
    double.heal();
    shim.logs(r#"skipped="healthy""#);
}

#[test]
fn a_proxy_that_a_reload_hides_goes_however_slow_the_catalog_is() {
    let consul = Consul::start();
    let double = Double::to(&consul.net, consul.address);
    let shim = consul
        .shim_for(double.address, "--orphan-grace 1h")
        .identified();
    let passing = ttl_check("1h", "passing");
    for (hidden, check) in [
        (&["web-proxy"][..], json!({})),
        (&["web-proxy"], passing.clone()),
        (&["web", "web-proxy"], passing),
    ] {
        shim.register([
            service("web", "web"),
            proxy("web-proxy", "web", "web").and(check),
        ]);
        let reloading = unloaded(hidden);
        double.script(move |exchange| {
            if exchange.is("GET", "/v1/catalog/") {
                thread::sleep(secs(3));
            }
            reloading(exchange)
        });
        let reply = shim.deregister("web");
        double.heal();
        if reply.status() != 200 {
            shim.deregister("web").ok();
        }
        consul.comes_to_have([]);
        shim.reaches("pending_removals", 0);
    }
}

#[test]
fn a_separate_proxy_with_a_nested_sidecars_id_is_not_taken_for_gone_on_one_404() {
    let consul = Consul::start();
    let double = Double::to(&consul.net, consul.address);
    let shim = consul
        .shim_for(double.address, "--orphan-grace 1h")
        .identified();
    shim.register([
        service("web", "web"),
        proxy("web-sidecar-proxy", "web", "web"),
    ]);
    let has_struck = AtomicBool::new(false);
    double.script(move |exchange| {
        let is_its_removal = exchange.is("PUT", "/v1/agent/service/deregister/web-sidecar-proxy");
        match is_its_removal && !has_struck.swap(true, Relaxed) {
            true => Reaction::Answer(Message::response(404, "Unknown service ID")),
            false => exchange.pass(),
        }
    });
    shim.deregister("web").ok().mentions("linked");
    consul.comes_to_have([]);
}

#[test]
fn a_separate_proxy_with_a_nested_sidecars_id_goes_though_a_reload_hides_it_and_the_catalog_is_slow()
 {
    let consul = Consul::start();
    let double = Double::to(&consul.net, consul.address);
    let mut shim = consul
        .shim_for(double.address, "--orphan-grace 1h")
        .identified();
    for is_killed in [false, true] {
        let passing = proxy("web-sidecar-proxy", "web", "web").and(ttl_check("1h", "passing"));
        shim.register([service("web", "web"), passing]);
        let reloading = unloaded(&["web-sidecar-proxy"]);
        double.script(move |exchange| {
            if exchange.is("GET", "/v1/catalog/") {
                thread::sleep(secs(3));
            }
            reloading(exchange)
        });
        shim.deregister("web").ok().mentions("partial");
        if is_killed {
            shim.kill();
        }
        double.heal();
        if is_killed {
            shim.start();
        }
        consul.comes_to_have([]);
        shim.reaches("pending_removals", 0);
    }
}

#[test]
fn the_fallback_token_is_not_lent_for_the_entry_of_a_proxy_that_only_seems_to_be_nested() {
    let consul = Consul::with_acls();
    let double = Double::to(&consul.net, consul.address);
    let shim = consul
        .shim_for(double.address, "--orphan-grace 1h")
        .identified();
    let caller = shim.token(consul.token_for("web"));
    caller.register([service("web", "web")]);
    let foreign = proxy("web-sidecar-proxy", "web", "web").and(json!({ "Name": "mesh" }));
    shim.token(ROOT).register([foreign]);
    double.script(unloaded(&["web-sidecar-proxy"]));
    caller.deregister("web").ok().mentions("partial");
    double.heal();
    shim.logs("link-refused");
    assert_eq!(consul.rows("server"), ["web-sidecar-proxy"]);
    assert_eq!(consul.services(), ["web-sidecar-proxy"]);
}

#[test]
fn a_200_for_an_instance_that_a_reload_hides_holds_across_a_restart() {
    let consul = Consul::start();
    let double = Double::to(&consul.net, consul.address);
    let mut shim = consul
        .shim_for(double.address, "--orphan-grace 1h")
        .identified();
    shim.register(pair("web"));
    let reloading = unloaded(&["web"]);
    double.script(move |exchange| match exchange.is("GET", "/v1/catalog/") {
        true => Reaction::Stall,
        false => reloading(exchange),
    });
    let reply = shim.deregister("web");
    shim.kill();
    double.heal();
    shim.start();
    if reply.status() != 200 {
        shim.deregister("web").ok();
    }
    consul.comes_to_have([]);
}
