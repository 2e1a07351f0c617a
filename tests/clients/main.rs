//! Real clients through the shim. Run these with `scripts/test-clients`.

#![allow(clippy::unwrap_used, clippy::expect_used)]

#[path = "../support/mod.rs"]
mod support;

mod report;

use std::net::SocketAddr;
use std::process::Command;

use support::*;

fn installed(variable: &str) -> String {
    std::env::var(variable)
        .unwrap_or_else(|_| panic!("{variable} is not set; use scripts/test-clients"))
}

fn start_nomad(consul: &Consul, shim: &Shim, token: &Token) -> (Process, Api) {
    let ip = consul.net.host(1);
    let config = json!({
        "data_dir": consul.path("nomad"),
        "bind_addr": ip,
        "ports": { "http": 14646, "rpc": 14647, "serf": 14648 },
        "advertise": { "http": ip, "rpc": ip, "serf": ip },
        "disable_update_check": true,
        "server": { "enabled": true, "bootstrap_expect": 1 },
        "client": {
            "enabled": true,
            "network_interface": "lo",
            "cpu_total_compute": 1000,
            "options": {
                // Without this, Nomad dials the clouds' metadata addresses.
                "fingerprint.denylist": "env_aws,env_gce,env_azure,env_digitalocean",
                "driver.allowlist": "raw_exec",
                "driver.raw_exec.enable": "1",
                "driver.raw_exec.no_cgroups": "true",
            },
        },
        "consul": { "auto_advertise": false, "server_auto_join": false, "client_auto_join": false },
    });
    std::fs::write(consul.path("nomad.json"), config.to_string()).unwrap();
    let mut command = Command::new(installed("NOMAD_BIN"));
    command
        .env_clear()
        .env("PATH", "/usr/bin:/bin:/usr/sbin:/sbin");
    command
        .env("CONSUL_HTTP_ADDR", shim.address.to_string())
        .env("CONSUL_HTTP_TOKEN", &token.secret);
    let process = Process::spawn(
        command
            .arg("agent")
            .arg("-config")
            .arg(consul.path("nomad.json")),
        &consul.path("nomad.log"),
    );
    let api = Api::at(SocketAddr::new(ip, 14646));
    eventually("Nomad's client is ready", || {
        api.try_get("/v1/nodes")
            .is_some_and(|it| it.json()[0]["Status"] == "ready")
    });
    (process, api)
}

/// Nomad registers a task before it listens, and the shim remembers that port from the version before.
#[test]
fn nomad_deploys_a_job_whose_new_version_is_ejected_until_it_listens() {
    let consul = Consul::with_acls();
    let shim = consul.shim("");
    let (_process, nomad) = start_nomad(&consul, &shim, &consul.fallback_token());
    let address = std::net::TcpListener::bind("127.0.0.1:0")
        .unwrap()
        .local_addr()
        .unwrap();
    let program = std::env::current_exe().unwrap();
    for version in 0..2 {
        let script = format!(
            "sleep 3; exec timeout 90 {} {}",
            program.display(),
            APP_ARGUMENTS.join(" ")
        );
        let check = json!({ "Type": "tcp", "Interval": 1_000_000_000, "Timeout": 1_000_000_000 });
        let group = json!({
            "Name": "web",
            "Networks": [{ "ReservedPorts": [{ "Label": "http", "Value": address.port() }] }],
            "Update": { "MinHealthyTime": 1_000_000_000 },
            "Services": [{ "Name": "web", "PortLabel": "http" }, { "Name": "checked", "PortLabel": "http", "Checks": [check] }],
            "Tasks": [{
                "Name": "web", "Driver": "raw_exec", "Env": { ADDRESS_VARIABLE: address, "VERSION": version.to_string() },
                "Config": { "command": "/bin/sh", "args": ["-c", script] },
            }],
        });
        nomad
            .put(
                "/v1/jobs",
                json!({ "Job": { "ID": "web", "Datacenters": ["dc1"], "TaskGroups": [group] } }),
            )
            .ok();
        eventually("the deployment succeeds", || {
            let deployment = nomad.get("/v1/job/web/deployment").json();
            deployment["JobVersion"] == version && deployment["Status"] == "successful"
        });
        eventually("both are served", || {
            ["web", "checked"].map(|name| consul.passing(name).len()) == [1, 1]
        });
        shim.saves("listener");
    }
    shim.logs(r#"outcome="readmitted""#);
    nomad.send(&nomad.request("DELETE", "/v1/job/web")).ok();
    consul.comes_to_have([]);
    assert_eq!(consul.check_rows("server"), ["serfHealth"]);
}

#[test]
fn nomad_registers_jobs_and_deregisters_them_with_their_links() {
    let consul = Consul::with_acls();
    let shim = consul.shim("");
    let token = consul.fallback_token();
    let (_process, nomad) = start_nomad(&consul, &shim, &token);
    for name in ["first", "second"] {
        let task = json!({ "Name": "sleep", "Driver": "raw_exec", "Config": { "command": "/bin/sleep", "args": ["90"] } });
        let group = json!({ "Name": name, "Tasks": [task], "Services": [{ "Name": name }] });
        nomad
            .put(
                "/v1/jobs",
                json!({ "Job": { "ID": name, "Datacenters": ["dc1"], "TaskGroups": [group] } }),
            )
            .ok();
    }
    eventually("both jobs are registered", || {
        consul.rows("server").len() == 2
    });
    let id_of = |name: &str| consul.services().into_iter().find(|id| id.contains(name));
    consul.register([proxy("gateway", &id_of("first").unwrap(), "first")]);

    nomad.send(&nomad.request("DELETE", "/v1/job/first")).ok();
    eventually("the service goes, with its proxy", || {
        consul.rows("server").len() == 1
    });

    nomad.send(&nomad.request("DELETE", "/v1/job/second")).ok();
    consul.comes_to_have([]);
    shim.logs(r#"actions="linked""#);
}

#[test]
fn py_consul_gets_all_three_repairs() {
    let consul = Consul::with_acls();
    let shim = consul.shim("");
    let python = |token: &str, statements: &str| {
        let mut command = Command::new("python3");
        command
            .env("PYTHONPATH", installed("PY_CONSUL"))
            .env("NO_PROXY", "*");
        command
            .env("CONSUL_HTTP_ADDR", shim.address.to_string())
            .env("CONSUL_HTTP_TOKEN", token);
        run(command.args([
            "-c",
            &format!("import consul\nservice = consul.Consul().agent.service\n{statements}"),
        ]))
        .exits(0)
    };
    let token = consul.token_for("web");
    python(
        &token.secret,
        "assert service.register('web', service_id='cluster/node1', port=80, connect={'SidecarService': {}})",
    );
    consul.has(["cluster/node1", "cluster/node1-sidecar-proxy"]);
    consul.revoke(&token);
    python(
        &token.secret,
        "assert service.deregister('cluster/node1-sidecar-proxy')",
    );
    consul.has([]);

    consul.register_in_catalog("k8s-sync", [service("synced", "db")]);
    python(ROOT, "assert service.deregister('synced')");
    assert_eq!(consul.rows("k8s-sync"), NOTHING);
}

#[test]
fn go_client_deregisters_with_a_token_that_has_been_rotated() {
    let consul = Consul::with_acls();
    let (shim, token) = (consul.shim(""), consul.token_for("web"));
    let go = |address: SocketAddr, action: &str, id: &str| {
        let mut command = Command::new(installed("GO_CLIENT"));
        command
            .env_clear()
            .env("CONSUL_HTTP_ADDR", address.to_string())
            .env("CONSUL_HTTP_TOKEN", &token.secret);
        run(command.args([action, id]))
    };
    go(shim.address, "register", "web:a/b+1").exits(0);
    consul.revoke(&token);
    go(consul.address, "deregister", "web:a/b+1-sidecar-proxy")
        .exits(1)
        .says("ACL not found");
    go(shim.address, "deregister", "web:a/b+1-sidecar-proxy").exits(0);
    consul.has([]);
}

fn start_spring(consul: &Consul, agent: SocketAddr, token: &Token) -> (Process, String) {
    let (app, own) = (installed("SPRING_APP"), consul.net.unused_address());
    let mut command = Command::new("java");
    command.args([
        "-cp",
        &format!("{app}:{app}/*"),
        "Web",
        "--spring.application.name=web",
    ]);
    command.args([
        format!("--server.address={}", own.ip()),
        format!("--server.port={}", own.port()),
    ]);
    for setting in [
        format!("host={}", agent.ip()),
        format!("port={}", agent.port()),
        format!("discovery.acl-token={}", token.secret),
        format!("discovery.hostname={}", own.ip()),
    ] {
        command.arg(format!("--spring.cloud.consul.{setting}"));
    }
    let (process, id) = (
        Process::spawn(&mut command, &consul.path("spring.log")),
        format!("web-{}", own.port()),
    );
    eventually("Spring has registered", || {
        consul.rows("server").contains(&id)
    });
    (process, id)
}

#[test]
fn spring_deregisters_with_a_token_that_has_been_rotated() {
    let consul = Consul::with_acls();
    let (shim, token) = (consul.shim(""), consul.token_for("web"));
    let [(direct, left_behind), (proxied, _)] =
        [consul.address, shim.address].map(|it| start_spring(&consul, it, &token));
    consul.revoke(&token);
    for mut process in [direct, proxied] {
        process.signal(Signal::TERM);
        process.wait();
    }
    consul.has([&left_behind]);
    shim.logs("fallback-token");
}

#[test]
fn prometheus_accepts_the_metrics_as_plain_text_and_the_dashboards_queries() {
    let consul = Consul::with_acls();
    let shim = consul.shim("");
    shim.token(ROOT).deregister("web");
    let check = |accept: &str| {
        let metrics = shim
            .send(&shim.request("GET", "/_shim/metrics").with("Accept", accept))
            .ok();
        std::fs::write(shim.path("metrics"), metrics.body).unwrap();
        run(Command::new("promtool")
            .args(["check", "metrics"])
            .stdin(std::fs::File::open(shim.path("metrics")).unwrap()))
    };
    check("text/plain;version=0.0.4;q=1,*/*;q=0.1").exits(0);
    assert_ne!(check("application/openmetrics-text").code, 0);

    let dashboard = include_str!("../../config/dashboard.json").replace("$__rate_interval", "5m");
    let panels = serde_json::from_str::<Value>(&dashboard).unwrap()["panels"].take();
    let queries = panels
        .as_array()
        .unwrap()
        .iter()
        .filter_map(|it| it["targets"].as_array())
        .flatten();
    let rules = Vec::from_iter(
        queries
            .zip(0..)
            .map(|(it, n)| json!({ "record": format!("q{n}"), "expr": it["expr"] })),
    );
    assert!(!rules.is_empty());
    std::fs::write(
        shim.path("rules"),
        json!({ "groups": [{ "name": "dashboard", "rules": rules }] }).to_string(),
    )
    .unwrap();
    run(Command::new("promtool")
        .args(["check", "rules"])
        .arg(shim.path("rules")))
    .exits(0)
    .says(&format!("{} rules found", rules.len()));
}
