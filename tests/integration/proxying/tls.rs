//! TLS on both sides, unix sockets, and files that are replaced while the shim runs.

use std::fs;
use std::net::SocketAddr;
use std::os::unix::fs::symlink;
use std::path::Path;

use crate::support::*;

also_without_the_relay!(
    consuls_own_variables_reach_an_agent_that_requires_client_certificates,
    the_listener_requires_client_certificates_and_speaks_http2,
    unix_sockets_work_on_both_sides_beside_tcp,
);

const HTTPS_PORT: u16 = 18501;

fn requiring_certificates(authority: &Authority) -> Consul {
    let (cert, key) = authority.issue();
    Consul::with(json!({
        "ports": { "https": HTTPS_PORT },
        "ca_file": authority.file(), "cert_file": cert, "key_file": key, "verify_incoming_https": true,
    }))
}

fn https(agent: &Agent) -> String {
    format!(
        "https://{}",
        SocketAddr::new(agent.address.ip(), HTTPS_PORT)
    )
}

fn with_certificate(shim: Shim, authority: &Authority) -> Shim {
    let (cert, key) = authority.issue();
    shim.variable("CONSUL_CLIENT_CERT", cert)
        .variable("CONSUL_CLIENT_KEY", key)
}

fn listener_flags((cert, key): (impl AsRef<Path>, impl AsRef<Path>)) -> String {
    format!(
        "--tls-cert {} --tls-key {}",
        cert.as_ref().display(),
        key.as_ref().display()
    )
}

#[test]
fn consuls_own_variables_reach_an_agent_that_requires_client_certificates() {
    let (authority, stranger) = (Authority::new(), Authority::new());
    let consul = requiring_certificates(&authority);
    let bare = || Shim::new(&consul.net, https(&consul), "");
    let named =
        || with_certificate(bare(), &authority).variable("CONSUL_TLS_SERVER_NAME", "localhost");
    for shim in [
        named().variable("CONSUL_CACERT", authority.file()),
        named().variable("CONSUL_CAPATH", authority.file().parent().unwrap()),
        with_certificate(bare(), &authority).variable("CONSUL_HTTP_SSL_VERIFY", "false"),
    ] {
        run(&mut shim.command("doctor")).exits(0);
        let shim = shim.started();
        shim.register(pair("web"));
        shim.deregister("web").ok().mentions("linked");
        consul.has([]);
    }
    for (shim, cause) in [
        (
            named().variable("CONSUL_CACERT", stranger.file()),
            "UnknownIssuer",
        ),
        (
            with_certificate(bare(), &authority).variable("CONSUL_CACERT", authority.file()),
            "not valid for name",
        ),
        (
            bare().variable("CONSUL_HTTP_SSL_VERIFY", "false"),
            "https://",
        ),
    ] {
        run(&mut shim.command("doctor"))
            .exits(1)
            .says("CONSUL_CACERT");
        shim.started().get("/v1/status/leader").is(502).says(cause);
    }
}

#[test]
fn members_are_reached_with_the_upstreams_tls_settings() {
    let authority = Authority::new();
    let consul = requiring_certificates(&authority);
    let worker = consul.join("worker", 2);
    let flags = format!(
        "--forward-proxy --upstream-server-name localhost --upstream-ca-file {}",
        authority.file().display()
    );
    let shim =
        with_certificate(Shim::new(&consul.net, https(&consul), &flags), &authority).started();
    let caller = shim.proxying_to(format!("worker:{HTTPS_PORT}"));
    // The shim gives the list of members one second, which a first handshake on a busy machine can outlast.
    eventually("the worker answers", || {
        caller.try_get("/v1/agent/self").is_some()
    });
    caller.register([service("web", "web")]);
    worker.has(["web"]);

    let mut purge = shim_command();
    purge
        .args([
            "purge",
            "--service=web",
            "--apply",
            "--upstream",
            &https(&consul),
        ])
        .envs(shim.variables.clone());
    run(purge
        .env("CONSUL_CACERT", authority.file())
        .env("CONSUL_TLS_SERVER_NAME", "localhost"))
    .exits(0);
    worker.has([]);
}

#[test]
fn members_whose_certificates_do_not_name_their_address_need_the_server_name() {
    let authority = Authority::new();
    let consul = requiring_certificates(&authority);
    let worker = consul.join("worker", 2);
    worker.register([service("web", "web")]);
    // As on a real host, the upstream is reached by a name that its certificate has.
    let tunnel = TcpTunnel::on_localhost((consul.address.ip(), HTTPS_PORT).into());
    let shim = |more: &str| {
        let flags = format!("--route-to-owner --agent-port {HTTPS_PORT} {more}");
        let shim = Shim::new(
            &consul.net,
            format!("https://localhost:{}", tunnel.port),
            &flags,
        );
        with_certificate(shim, &authority).variable("CONSUL_CACERT", authority.file())
    };
    run(&mut shim("").command("doctor"))
        .exits(1)
        .says("the agent of worker")
        .says("--upstream-server-name");
    shim("")
        .started()
        .identified()
        .deregister("web")
        .is(502)
        .says("not valid for name");
    let named = shim("--upstream-server-name localhost");
    run(&mut named.command("doctor"))
        .exits(0)
        .says("the agent of worker answers");
    named
        .started()
        .identified()
        .deregister("web")
        .ok()
        .mentions("routed");
    worker.has([]);
}

#[test]
fn the_listener_requires_client_certificates_and_speaks_http2() {
    let (authority, stranger) = (Authority::new(), Authority::new());
    let consul = Consul::start();
    let flags = format!(
        "{} --tls-client-ca {} --protect-owners",
        listener_flags(authority.issue()),
        authority.file().display()
    );
    let shim = consul.shim(&flags);
    for refused in [
        shim.tls(authority.client(None)),
        shim.tls(authority.client(Some(&stranger))),
        shim.anonymous(),
    ] {
        assert!(refused.try_get("/v1/status/leader").is_none());
    }
    let [first, second] = [(); 2].map(|()| shim.tls(authority.client(Some(&authority))));
    first.register(pair("web"));
    first.register_in_catalog("k8s-sync", [service("owned", "api")]);
    second.deregister_in_catalog("k8s-sync", "owned").is(409);

    let (cert, key) = authority.issue();
    let mut curl = std::process::Command::new("curl");
    curl.args([
        "--silent",
        "--include",
        "--http2",
        "--noproxy",
        "*",
        "--request",
        "PUT",
        "--connect-to",
    ]);
    curl.arg(format!("::{}", shim.address))
        .arg("--cacert")
        .arg(authority.file())
        .arg("--cert")
        .arg(&cert)
        .arg("--key")
        .arg(&key);
    run(curl.arg("https://localhost/v1/agent/service/deregister/web"))
        .exits(0)
        .says("HTTP/2 200")
        .says("linked");
    consul.has([]);

    let mut command = consul_command();
    command
        .env("CONSUL_HTTP_ADDR", format!("https://{}", shim.address))
        .env("CONSUL_TLS_SERVER_NAME", "localhost");
    command
        .env("CONSUL_CACERT", authority.file())
        .env("CONSUL_CLIENT_CERT", cert)
        .env("CONSUL_CLIENT_KEY", key);
    run(command.args(["services", "register", "-name=db"])).exits(0);
    consul.has(["db"]);
}

#[test]
fn unix_sockets_work_on_both_sides_beside_tcp() {
    let dir = tempfile::tempdir().unwrap();
    let socket = |name: &str| format!("unix://{}", dir.path().join(name).display());
    let net = Net::new();
    let consul = Consul::on(
        net.clone(),
        json!({ "addresses": { "http": format!("{} {}", socket("agent"), net.host(1)) } }),
    );
    let mut shim = Shim::new(
        &net,
        socket("agent"),
        &format!("--listen {}", socket("shim")),
    )
    .started();
    // The killed process leaves its socket file behind.
    shim.crash_and_restart();
    shim.register(pair("web"));
    Api::at(socket("shim"))
        .deregister("web")
        .ok()
        .mentions("linked");
    consul.has([]);
    run(&mut shim.command("status")).exits(0).says("linked");
    shim.stop();
    assert!(!dir.path().join("shim").exists());
}

/// Replaces a directory of files at once, as Kubernetes does a mounted secret.
fn mount(link: &Path, (cert, key): (impl AsRef<Path>, impl AsRef<Path>)) {
    let data = link.with_extension(fastrand::u32(..).to_string());
    fs::create_dir(&data).unwrap();
    fs::copy(cert, data.join("cert")).unwrap();
    fs::copy(key, data.join("key")).unwrap();
    symlink(&data, link.with_extension("next")).unwrap();
    fs::rename(link.with_extension("next"), link).unwrap();
}

#[test]
fn the_listeners_certificate_follows_its_files_and_drops_no_connection() {
    let (old, new) = (Authority::new(), Authority::new());
    let consul = Consul::start();
    let secret = consul.path("secret");
    mount(&secret, old.issue());
    let shim = consul.shim(&listener_flags((secret.join("cert"), secret.join("key"))));
    let established = shim.tls(old.client(None)).keep_alive();
    established.get("/v1/status/leader").ok();

    mount(&secret, new.issue());
    let fresh = shim.tls(new.client(None));
    eventually("the new certificate is served", || {
        fresh.try_get("/v1/status/leader").is_some()
    });
    mount(&secret, (old.issue().0, old.issue().1));
    shim.logs("reload failed; keeping the last good one");
    fresh
        .get("/_shim/metrics")
        .ok()
        .says(r#"reloads_total{what="tls",outcome="failed"} 1"#);
    established.get("/v1/status/leader").ok();
}

#[test]
fn the_client_certificate_follows_its_files() {
    let authority = Authority::new();
    let consul = requiring_certificates(&authority);
    let secret = consul.path("secret");
    mount(&secret, Authority::new().issue());
    let flags = format!(
        "--upstream-verify=false --upstream-cert {0}/cert --upstream-key {0}/key",
        secret.display()
    );
    let shim = Shim::new(&consul.net, https(&consul), &flags).started();
    shim.get("/v1/status/leader").is(502);
    mount(&secret, authority.issue());
    eventually("the agent accepts it", || {
        shim.try_get("/v1/status/leader").is_some()
    });
}

#[test]
fn the_fallback_token_follows_its_file() {
    let consul = Consul::with_acls();
    let file = consul.path("token");
    let shim = Shim::new(
        &consul.net,
        consul.address,
        &format!(
            "--fallback-trust any --fallback-token-file {}",
            file.display()
        ),
    )
    .started();
    consul.register([service("a", "web"), service("b", "web")]);
    shim.token("dead").deregister("a").is(403);

    fs::write(
        &file,
        format!("\u{feff}{}\r\n", consul.fallback_token().secret),
    )
    .unwrap();
    eventually("the token is used", || {
        shim.token("dead").deregister("a").status() == 200
    });
    fs::write(&file, "SecretID: oops").unwrap();
    shim.logs("keeping the last good one");
    shim.token("dead").deregister("b").ok();
    assert!(!shim.log().contains("oops"));

    let failures = r#"reloads_total{what="fallback-token",outcome="failed"}"#;
    let before = shim.metric(failures);
    shim.process().signal(Signal::HUP);
    eventually("SIGHUP reloads a file that has not changed", || {
        shim.metric(failures) > before
    });
}

#[test]
fn an_agent_with_auto_encrypt_is_verified_by_the_connect_roots() {
    let authority = Authority::new();
    let (cert, key) =
        authority.issue_for("server.dc1.consul", &rcgen::KeyPair::generate().unwrap());
    let both = json!({ "ca_file": authority.file(), "verify_outgoing": true, "verify_server_hostname": true });
    let consul = Consul::with(both.clone().and(json!({
        "cert_file": cert, "key_file": key, "connect": { "enabled": true }, "auto_encrypt": { "allow_tls": true },
    })));
    let https = json!({ "auto_encrypt": { "tls": true }, "ports": { "https": HTTP_PORT + 1 } });
    let worker = consul.join_with("worker", 2, both.and(https));
    let roots = worker.path("roots.pem");
    std::fs::copy(authority.file(), &roots).unwrap();
    let upstream = format!("https://{}:{}", worker.address.ip(), HTTP_PORT + 1);
    let flags = format!(
        "--upstream-server-name localhost --upstream-ca-file {}",
        roots.display()
    );
    let shim = Shim::new(&consul.net, upstream, &flags).started();
    shim.get("/v1/status/leader").is(502).says("UnknownIssuer");

    let listed = consul.get("/v1/connect/ca/roots").ok().json();
    let pems = listed["Roots"]
        .as_array()
        .unwrap()
        .iter()
        .map(|root| root["RootCert"].as_str().unwrap());
    std::fs::write(&roots, pems.collect::<String>()).unwrap();
    eventually("the agent is trusted", || {
        shim.try_get("/v1/status/leader").is_some()
    });
}
