//! `consul-shim doctor`.

use crate::support::*;

/// The statuses of one check's findings, after asserting that each problem has a fix.
fn statuses(shim: &Shim, check: &str) -> Vec<String> {
    let output = run(shim.command("doctor").arg("--json"));
    let report = output.json();
    let findings = report["checks"].as_array().unwrap();
    assert!(
        findings
            .iter()
            .all(|it| (it["status"] == "ok") == it["fix"].is_null()),
        "{report}"
    );
    let failed = findings.iter().any(|it| it["status"] == "fail");
    assert_eq!(
        (output.code, &report["ok"]),
        (i32::from(failed), &json!(!failed))
    );
    findings
        .iter()
        .filter(|it| it["check"] == check)
        .map(|it| it["status"].as_str().unwrap().into())
        .collect()
}

#[test]
fn a_sound_set_up_passes_and_nothing_is_changed() {
    let consul = Consul::with_acls();
    let shim = Shim::new(&consul.net, consul.address, "")
        .variable("CONSUL_SHIM_FALLBACK_TOKEN", consul.fallback_token().secret);
    let report = run(&mut shim.command("doctor")).exits(0);
    let report = report
        .says("is node server in dc1")
        .says(&format!("Consul 1.{}.", Consul::minor_version()));
    report
        .says("it does not expire")
        .says("limit to themselves")
        .says("catalog-fallback")
        .says("token-rescue");
    run(shim.command("doctor").arg("--address-per-caller=false"))
        .exits(0)
        .says("share 200 connections");
    assert!(!shim.path("state").exists());
}

#[test]
fn beside_a_running_shim_it_warns_only_of_that_shims_problems() {
    let (consul, authority) = (Consul::start(), Authority::new());
    let ((cert, key), ca, admin) = (
        authority.issue(),
        authority.file(),
        consul.net.unused_address(),
    );
    let plain = format!("admin-listen = '{admin}'\n");
    let tls = format!("{plain}tls-cert = {cert:?}\ntls-key = {key:?}\n");
    for settings in [format!("{tls}tls-client-ca = {ca:?}"), tls, plain.clone()] {
        let shim = consul.unstarted_shim(&settings).started();
        let report = run(&mut shim.command("doctor"))
            .exits(0)
            .says(&format!("a running shim listens on {admin}"));
        assert!(!report.stdout.contains("warn"), "{}", report.stdout);
    }
    let mut shim = consul.unstarted_shim(&plain).started();
    shim.reload_with("");
    assert_eq!(statuses(&shim, "running-shim"), ["warn"]);
}

#[test]
fn settings_that_are_unlikely_to_be_meant_are_warned_of() {
    let net = Net::new();
    for (flags, expected) in [
        ("--reap-dead-after 5ms", "ok warn"),
        ("--reap-dead-nodes-after 1s", "ok warn"),
        ("--write-timeout 30ms", "ok warn"),
        ("--reap-service api", "ok warn"),
        ("--reap-service {api,web}-* --reap-dead-after 5m", "ok"),
    ] {
        assert_eq!(
            statuses(&Shim::new(&net, net.unused_address(), flags), "settings").join(" "),
            expected,
            "{flags}"
        );
    }
}

#[test]
fn each_fault_is_named_with_its_fix() {
    let consul = Consul::with_acls();
    let policy = include_str!("../../../config/fallback-policy.hcl");
    let with_token = |token: &str, flags: &str| {
        Shim::new(&consul.net, consul.address, flags).variable("CONSUL_SHIM_FALLBACK_TOKEN", token)
    };
    let expiring = consul.issue(consul.policy(policy).and(json!({ "ExpirationTTL": "1h" })));
    std::fs::write(consul.path("file"), "").unwrap();
    for (shim, check, expected) in [
        (
            Shim::new(&consul.net, consul.net.unused_address(), ""),
            "agent",
            "fail",
        ),
        (
            Shim::new(&consul.net, format!("https://{}", consul.address), ""),
            "tls",
            "fail",
        ),
        (
            with_token("", "").variable("CONSUL_SHIM_FANOUT", "off"),
            "settings",
            "ok warn",
        ),
        (
            with_token("", &format!("--listen {}", consul.address)),
            "listen",
            "ok warn",
        ),
        (
            with_token(
                "",
                &format!("--listen unix://{}", consul.path("no/socket").display()),
            ),
            "listen",
            "ok fail",
        ),
        (with_token("", ""), "fallback-token", "warn"),
        (with_token("", "--forward-proxy"), "fallback-token", "fail"),
        (with_token("made-up", ""), "fallback-token", "fail"),
        (
            with_token(&consul.token_for("").secret, ""),
            "fallback-token",
            "fail",
        ),
        (with_token(&expiring.secret, ""), "token-expiry", "warn"),
        (
            with_token(ROOT, "--upstream-max-conns 1000"),
            "connection-limit",
            "fail",
        ),
        (
            with_token(
                ROOT,
                &format!("--state-dir {}", consul.path("file/state").display()),
            ),
            "state-dir",
            "fail",
        ),
    ] {
        assert_eq!(
            statuses(&shim, check).join(" "),
            expected,
            "{check} {:?}",
            shim.arguments
        );
    }
}

#[test]
fn a_member_is_tried_if_routing_or_forwarding_is_on() {
    let consul = Consul::start();
    let members =
        |flags: &str| statuses(&Shim::new(&consul.net, consul.address, flags), "members").join(" ");
    assert_eq!(members("--forward-proxy"), "warn");
    let _worker = consul.join("worker", 2);
    assert_eq!(members(""), "");
    for flag in [
        "--forward-proxy",
        "--route-to-owner",
        "--route-catalog",
        "--route-copies",
    ] {
        assert_eq!(
            [
                members(flag),
                members(&format!("{flag} --agent-port 18499"))
            ],
            ["ok", "fail"]
        );
    }
}

#[test]
fn a_token_file_that_anyone_can_read_is_warned_of() {
    use std::os::unix::fs::PermissionsExt;
    let (net, file) = (Net::new(), tempfile::NamedTempFile::new().unwrap());
    let shim = Shim::new(
        &net,
        net.unused_address(),
        &format!("--fallback-token-file {}", file.path().display()),
    );
    for (mode, expected) in [(0o644, "warn"), (0o640, "")] {
        file.as_file()
            .set_permissions(std::fs::Permissions::from_mode(mode))
            .unwrap();
        assert_eq!(statuses(&shim, "token-file").join(" "), expected);
    }
}

#[test]
fn a_deleted_token_fails_although_the_agent_still_trusts_it() {
    let consul = Consul::with(Consul::acls().and(json!({ "acl": { "token_ttl": "1h" } })));
    let (worker, token) = (consul.join("worker", 2), consul.fallback_token());
    let shim = Shim::new(&consul.net, worker.address, "")
        .variable("CONSUL_SHIM_FALLBACK_TOKEN", &token.secret);
    assert_eq!(statuses(&shim, "fallback-token"), ["ok"]);
    consul.revoke(&token);
    worker.token(&token).get("/v1/agent/self").ok();
    assert_eq!(statuses(&shim, "fallback-token"), ["fail"]);
}
