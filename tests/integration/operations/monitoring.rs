//! What a fleet's Prometheus sees: the admin listener, the metrics, and the files that use them.

use std::fs;

use crate::support::*;

const TOKEN_OK: &str = "fallback_token_ok";

fn expiring_token(consul: &Consul) -> Token {
    consul.issue(
        consul
            .policy(include_str!("../../../config/fallback-policy.hcl"))
            .and(json!({ "ExpirationTTL": "1h" })),
    )
}

#[test]
fn the_admin_listener_serves_health_readiness_and_metrics_and_nothing_else() {
    let (consul, authority) = (Consul::start(), Authority::new());
    let (address, (cert, key), ca) = (
        consul.net.unused_address(),
        authority.issue(),
        authority.file(),
    );
    let tls = format!(
        "--tls-cert {} --tls-key {} --tls-client-ca {}",
        cert.display(),
        key.display(),
        ca.display()
    );
    let _shim = consul.shim(&format!(
        "--admin-listen [{}]:{} --forward-proxy {tls}",
        address.ip(),
        address.port()
    ));
    consul.register([service("web", "web")]);
    let admin = Api::at(address).keep_alive();
    ["/_shim/health", "/_shim/ready"]
        .iter()
        .for_each(|path| drop(admin.get(path).ok()));
    ["/_shim/metrics", "/metrics"]
        .iter()
        .for_each(|path| drop(admin.get(path).ok().says("consul_shim_fallback_token_ok 1")));
    for path in [
        "/v1/agent/services",
        "/_shim/status",
        "/_shim/history",
        "/_shim/../v1/agent/self",
        "/",
    ] {
        admin.get(path).is(404).says("--admin-listen");
    }
    admin.deregister("web").is(404);
    admin.proxying_to(consul.address).deregister("web").is(404);
    consul.has(["web"]);
}

#[test]
fn the_metrics_follow_the_fallback_token() {
    let consul = Consul::with_acls();
    let (shim, expiring) = (consul.shim("--dry-run"), expiring_token(&consul));
    let expiry = || shim.metric("fallback_token_expiry_timestamp_seconds");
    assert_eq!(
        [shim.metric(TOKEN_OK), shim.metric("dry_run"), expiry()],
        [1.0, 1.0, 0.0]
    );
    assert_eq!(
        shim.metric(&format!(
            r#"build_info{{version="{}"}}"#,
            env!("CARGO_PKG_VERSION")
        )),
        1.0
    );
    let is_failing = || {
        shim.get("/_shim/metrics")
            .text()
            .contains(&format!("\nconsul_shim_{TOKEN_OK} 0\n"))
    };

    fs::write(shim.path("token"), consul.token_for("web").secret).unwrap();
    eventually("a weak token shows", is_failing);
    fs::write(shim.path("token"), &expiring.secret).unwrap();
    shim.reaches(TOKEN_OK, 1);
    assert!((3500.0..=3600.0).contains(&(expiry() - jiff::Timestamp::now().as_second() as f64)));
    consul.revoke(&expiring);
    eventually("a deleted token shows", is_failing);
}

#[test]
fn every_metric_in_the_dashboard_and_the_alerts_exists() {
    let consul = Consul::with_acls();
    let token = expiring_token(&consul).secret;
    let shim = Shim::new(&consul.net, consul.address, "")
        .variable("CONSUL_SHIM_FALLBACK_TOKEN", token)
        .started();
    shim.deregister("web");
    eventually("it has looked for suspects", || {
        shim.get("/_shim/metrics")
            .text()
            .contains("suspect_instances{")
    });
    let scrape = shim
        .send(
            &shim
                .request("GET", "/_shim/metrics")
                .with("Accept", "text/plain"),
        )
        .ok()
        .text();
    for file in [
        include_str!("../../../config/dashboard.json"),
        include_str!("../../../config/alerts.yml"),
    ] {
        let words = file.split(|it: char| !it.is_ascii_alphanumeric() && it != '_');
        let names = Vec::from_iter(words.filter(|it| it.starts_with("consul_shim_")));
        assert!(names.len() > 15);
        for name in names {
            let described = name
                .strip_suffix("_bucket")
                .map_or(format!("{name} "), |it| format!("{it} histogram"));
            assert!(scrape.contains(&format!("# TYPE {described}")), "{name}");
        }
    }
}

#[test]
fn an_admin_address_that_is_taken_stops_no_traffic_and_is_used_when_it_comes_free() {
    let consul = Consul::start();
    let address = consul.net.unused_address();
    let squatter = std::net::TcpListener::bind(address).unwrap();
    let shim = consul.shim(&format!("--admin-listen {address}"));
    shim.get("/v1/status/leader").ok();
    shim.get("/_shim/health")
        .ok()
        .says("degraded")
        .says(&format!("cannot listen on {address}"));
    drop(squatter);
    eventually("it has the address", || {
        Api::at(address).try_get("/metrics").is_some()
    });
    assert_eq!(shim.health()["status"], "ok");
}
