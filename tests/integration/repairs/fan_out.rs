//! A removal takes its linked instances along, and nothing else.

use std::thread;

use crate::stage::Stage;
use crate::support::*;

on_every_version!(acls_off, acls_on:
    a_destination_takes_its_proxies,
    the_last_proxy_takes_its_destination,
    only_true_links_are_followed,
);

fn a_destination_takes_its_proxies(stage: Stage) {
    let family = || {
        [
            with_sidecar("web-1", "web"),
            proxy("a", "web-1", "web"),
            proxy("b", "web-1", "web"),
        ]
    };
    stage.register(family());
    stage.alone().deregister("web-1").ok();
    stage.has(["a", "b"]);

    // Registered before the shim started, and around it.
    stage.register(family());
    let shim = stage.shim("");
    shim.token(ROOT).deregister("web-1").ok().mentions("linked");
    stage.has([]);
}

fn the_last_proxy_takes_its_destination(stage: Stage) {
    stage.register([with_sidecar("web", "web")]);
    stage.alone().deregister("web-sidecar-proxy").ok();
    stage.has(["web"]);

    let shim = stage.shim("");
    let caller = shim.token(ROOT);
    caller.register([with_sidecar("web", "web"), proxy("second", "web", "web")]);
    caller.deregister("second").ok().did("");
    stage.has(["web", "web-sidecar-proxy"]);

    // Nomad's order, in which any status but 200 would abort its sync.
    caller
        .deregister("web-sidecar-proxy")
        .ok()
        .mentions("linked");
    stage.has([]);
    caller.deregister("web").ok().did("already-removed");
}

fn only_true_links_are_followed(stage: Stage) {
    let shim = stage.shim("");
    let caller = shim.token(ROOT);
    caller.register([
        service("web", "web"),
        service("web-2", "web"),
        proxy("by-name-alone", "", "web"),
        proxy("other-name", "web", "api"),
        proxy("other-case", "WEB", "web"),
        service("web-proxy", "web-proxy"),
    ]);
    stage.register_in_catalog("elsewhere", pair("web"));
    caller.deregister("web").ok().did("");
    caller.deregister("by-name-alone").ok().did("");
    stage.has(["other-case", "other-name", "web-2", "web-proxy"]);
    assert_eq!(stage.rows("elsewhere"), ["web", "web-proxy"]);
}

#[test]
fn the_setting_narrows_it() {
    let consul = Consul::start();
    consul.register([pair("a"), pair("b"), pair("c"), pair("d")].concat());
    let proxies = consul.shim("--fan-out proxies");
    proxies.deregister("a").ok().mentions("linked");
    proxies.deregister("b-proxy").ok().did("");
    let off = consul.shim("--fan-out off");
    off.deregister("c").ok().did("");
    off.deregister("d-proxy").ok().did("");
    consul.has(["b", "c-proxy", "d"]);
}

#[test]
fn services_from_config_files_are_linked_too() {
    let consul = Consul::with(
        json!({ "services": [{ "name": "web", "port": 80, "connect": { "sidecar_service": {} } }] }),
    );
    consul.comes_to_have(["web", "web-sidecar-proxy"]);
    consul
        .shim("")
        .deregister("web-sidecar-proxy")
        .ok()
        .mentions("ejected");
    consul.has(["web"]);
    assert_eq!(consul.passing("web"), NOTHING);
}

#[test]
fn nothing_follows_a_refused_removal() {
    let consul = Consul::with_acls();
    consul.register(pair("web"));
    let shim = consul.shim("");
    shim.token(consul.token_for("web-proxy"))
        .deregister("web")
        .is(403)
        .did("");
    shim.deregister("web").is(403).did("");
    consul.has(["web", "web-proxy"]);
}

#[test]
fn a_refused_link_is_ended_and_does_not_stop_the_others() {
    let consul = Consul::with_acls();
    consul.register(pair("web"));
    consul.register([proxy("foreign", "web", "web").and(json!({ "Name": "gateway" }))]);
    let shim = consul.shim("--orphan-grace 100ms");
    shim.saves("foreign");
    shim.token(consul.token_for("web"))
        .deregister("web")
        .ok()
        .did("linked, partial, skipped=link-refused");
    stays(secs(5), "the watcher leaves it too", || {
        consul.services() == ["foreign"]
    });
}

#[test]
fn a_filtered_list_cannot_show_that_a_proxy_is_the_last() {
    let consul = Consul::start();
    let double = Double::to(&consul.net, consul.address);
    double.script(|it| {
        Reaction::Answer(
            it.forward()
                .unwrap()
                .with("X-Consul-Results-Filtered-By-ACLs", "true"),
        )
    });
    consul.register(pair("web"));
    consul.register_in_catalog("k8s-sync", [service("synced", "api")]);
    let shim = consul.shim_for(double.address, "");
    shim.deregister("web-proxy")
        .ok()
        .did("skipped=partial-view");
    shim.deregister("synced").did("skipped=partial-view");
    consul.has(["web"]);
    assert_eq!(consul.rows("k8s-sync"), ["synced"]);
}

#[test]
fn two_proxies_removed_at_once_still_take_their_destination() {
    let consul = Consul::start();
    let shim = consul.shim("");
    for _ in 0..20 {
        shim.register([
            service("web", "web"),
            proxy("a", "web", "web"),
            proxy("b", "web", "web"),
        ]);
        thread::scope(|scope| {
            ["a", "b"]
                .map(|id| scope.spawn(|| shim.deregister(id).ok()))
                .map(|it| it.join().unwrap())
        });
        consul.has([]);
    }
}

#[test]
fn a_repair_outlasts_its_caller_and_holds_up_only_linked_calls() {
    let consul = Consul::start();
    let double = Double::to(&consul.net, consul.address);
    let shim = consul.shim_for(double.address, "");
    shim.register(pair("web"));
    let gate = Gate::default();
    double.script(gate.before("PUT", "/v1/agent/service/deregister/web"));
    let impatient = shim.begin("PUT", "/v1/agent/service/deregister/web");
    gate.wait_for_arrival();
    drop(impatient);

    thread::scope(|scope| {
        let linked = scope.spawn(|| shim.register([service("web", "web")]));
        shim.register([service("unrelated", "api")]);
        shim.deregister("unrelated").ok();
        assert!(!linked.is_finished());
        gate.open();
    });
    consul.has(["web", "web-proxy"]);
}

#[test]
fn derived_calls_keep_the_namespace_and_stay_in_the_datacenter() {
    let consul = Consul::start();
    let double = Double::to(&consul.net, consul.address);
    // The community edition refuses any namespace, so the agent must not see it.
    double.script(|it| {
        let first_line = it
            .request
            .first_line
            .replace("ns=", "x=")
            .replace("partition=", "y=");
        Exchange {
            request: Message {
                first_line,
                ..it.request.clone()
            },
            agent: it.agent,
        }
        .pass()
    });
    consul.register([pair("a"), pair("b")].concat());
    let shim = consul.shim_for(double.address, "");

    shim.put(
        "/v1/agent/service/deregister/a?dc=nowhere&ns=team&partition=p",
        "",
    )
    .ok()
    .mentions("linked");
    assert_eq!(double.seen("dc=").len(), 1);
    for derived in ["deregister/a-proxy", "node-services"] {
        assert!(
            double.seen(derived)[0]
                .target()
                .ends_with("partition=p&ns=team")
        );
    }
    double.forget();
    shim.deregister("b").ok().mentions("linked");
    assert_eq!(double.seen("ns="), []);
    consul.has([]);
}

#[test]
fn a_destination_that_gains_a_proxy_while_its_removal_is_in_flight_is_reported_as_removed() {
    let consul = Consul::start();
    let (double, gate) = (Double::to(&consul.net, consul.address), Gate::default());
    let shim = consul.shim_for(double.address, "").identified();
    shim.register([service("web", "web"), proxy("old", "web", "web")]);
    double.script(gate.before("PUT", "/v1/agent/service/deregister/web"));
    let mut deregister = shim.begin("PUT", "/v1/agent/service/deregister/old");
    gate.wait_for_arrival();
    let api: &Api = &shim;
    std::thread::scope(|scope| {
        scope.spawn(|| api.register([proxy("new", "web", "web")]));
        // The register gives no sign that it is waiting.
        std::thread::sleep(secs(2));
        gate.open();
    });
    deregister.read().unwrap().ok();
    consul.comes_to_have(["new", "web"]);
    shim.logs(r#"id="old""#);
    let repairs = shim.status()["recent"].clone();
    let repair = repairs
        .as_array()
        .unwrap()
        .iter()
        .find(|it| it["id"] == "old")
        .unwrap();
    assert_eq!(
        (&repair["removed"], &repair["skipped"]),
        (&json!(["web"]), &json!([])),
        "{repair}"
    );
}
