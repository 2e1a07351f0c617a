//! One side of a link disappears with no HTTP call through the shim.

use crate::support::*;

const SHORT_GRACE: &str = "--orphan-grace 1s";
/// Two of the watcher's looks, the grace, and some to spare.
const WATCHED: std::time::Duration = secs(6);

#[test]
fn either_side_goes_after_the_other_unless_it_is_healthy_or_needed() {
    let consul = Consul::start();
    consul.register(
        [
            pair("reaped-proxy"),
            pair("reaped-service"),
            pair("shared"),
            pair("healthy"),
            pair("sick"),
        ]
        .concat(),
    );
    consul.register([
        service("healthy", "healthy").and(ttl_check("1h", "passing")),
        proxy("second", "shared", "shared"),
        proxy("never-whole", "absent", "absent"),
    ]);
    let shim = consul.shim(SHORT_GRACE);
    shim.register([service("sick", "sick").and(ttl_check("1h", "critical"))]);
    shim.saves("second");
    for id in [
        "reaped-proxy-proxy",
        "reaped-service",
        "shared-proxy",
        "healthy-proxy",
        "sick-proxy",
    ] {
        consul.deregister(id).ok();
    }
    consul.comes_to_have(["healthy", "never-whole", "second", "shared"]);
    shim.logs(r#"id="healthy" actions="" skipped="healthy""#);
    stays(WATCHED, "the rest stay", || consul.services().len() == 4);
}

#[test]
fn a_link_that_breaks_while_the_shim_is_down_is_finished() {
    let consul = Consul::start();
    let mut shim = consul.shim(SHORT_GRACE);
    consul.register([with_sidecar("web", "web")]);
    shim.saves("web-sidecar-proxy");
    shim.kill();
    consul.deregister("web-sidecar-proxy").ok();
    shim.start();
    consul.comes_to_have([]);
}

#[test]
fn nothing_goes_within_the_grace_or_with_fan_out_off() {
    let consul = Consul::start();
    consul.register(pair("web"));
    let (patient, _off) = (
        consul.shim("--orphan-grace 1h"),
        consul.shim("--orphan-grace 1ms --fan-out off"),
    );
    patient.saves("web-proxy");
    consul.deregister("web-proxy").ok();
    stays(WATCHED, "the destination stays", || {
        consul.services() == ["web"]
    });
}

#[test]
fn registering_the_remaining_side_again_ends_the_link() {
    let consul = Consul::start();
    consul.register([pair("renewed"), pair("control")].concat());
    let shim = consul.shim("--orphan-grace 3s");
    shim.saves("renewed-proxy");
    consul.deregister("renewed-proxy").ok();
    shim.register([service("renewed", "renewed")]);
    consul.deregister("control-proxy").ok();
    consul.comes_to_have(["renewed"]);
    stays(secs(3), "it stays", || consul.services() == ["renewed"]);
}

#[test]
fn a_side_that_comes_back_alone_is_no_orphan_after_a_crash() {
    let consul = Consul::start();
    consul.register(pair("web"));
    let mut shim = consul.shim(&format!("{SHORT_GRACE} --restore=false"));
    shim.saves("web-proxy");
    shim.deregister("web").ok();
    shim.register([service("web", "web")]);
    shim.crash_and_restart();
    stays(WATCHED, "it stays", || consul.services() == ["web"]);
}

#[test]
fn without_a_leader_nothing_is_removed() {
    let mut consul = Consul::start();
    let worker = consul.join("worker", 2);
    worker.register(pair("web"));
    let shim = consul.shim_for(worker.address, SHORT_GRACE);
    shim.saves("web-proxy");
    consul.server.kill();
    worker.deregister("web-proxy").ok();
    shim.logs("a removal is stuck");
    assert_eq!(worker.services(), ["web"]);
    consul.server.start();
    eventually("it goes once there is a leader", || {
        worker.services().is_empty()
    });
}

#[test]
fn a_list_that_lacks_an_instance_is_no_proof_that_it_is_gone() {
    let consul = Consul::start();
    let double = Double::to(&consul.net, consul.address);
    let shim = consul.shim_for(double.address, SHORT_GRACE);
    shim.register(pair("web"));
    shim.saves("is_watched_link");
    for hidden in [&["web-proxy"][..], &["web"], &["web", "web-proxy"]] {
        double.script(move |it| {
            let response = it.forward().unwrap();
            if !it.is("GET", "/v1/agent/services") {
                return Reaction::Answer(response);
            }
            let mut services = response.json();
            services
                .as_object_mut()
                .unwrap()
                .retain(|id, _| !hidden.contains(&id.as_str()));
            Reaction::Answer(response.with_body(services.to_string()))
        });
        stays(WATCHED, "both stay", || consul.services().len() == 2);
    }
    assert_eq!(shim.metric("ledger_entries"), 2.0);
}

#[test]
fn maintenance_is_no_evidence_against_an_instance() {
    let consul = Consul::start();
    let app = App::start(&consul.net);
    let alias = json!({ "Check": { "AliasService": "web" }, "Connect": { "SidecarService": {} } });
    consul.register([
        with_sidecar("web", "web").and(ttl_check("1h", "passing")),
        app.service("mirror", "api").and(alias),
    ]);
    let shim = consul.shim(SHORT_GRACE);
    shim.saves("web-sidecar-proxy");
    consul
        .put("/v1/agent/service/maintenance/web?enable=true", "")
        .ok();
    for id in ["web", "mirror"] {
        consul.deregister(&format!("{id}-sidecar-proxy")).ok();
    }
    eventually("both are judged", || {
        shim.log().matches(r#"kind="orphan""#).count() == 2
    });
    consul.has(["mirror", "web"]);
}
