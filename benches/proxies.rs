//! The proxies that are compared, each with one worker, upstream keep-alive and no access log.

use std::fs;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::Command;

use rcgen::{KeyPair, PKCS_RSA_SHA256, RsaKeySize};
use tempfile::TempDir;

use crate::support::*;

pub const PROXY_CORE: &str = "0";
/// For everything else.
pub const LOAD_CORE: &str = "1";
pub const LARGE_PATH: &str = "/v1/kv/large?raw";

/// Random, so that it is as large when it has been gzipped.
pub fn large_value() -> Vec<u8> {
    (0..102_400).map(|_| fastrand::u8(..)).collect()
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    HaproxyTcp,
    Haproxy,
    Nginx,
    Shim,
}

pub const KINDS: [Kind; 4] = [Kind::HaproxyTcp, Kind::Haproxy, Kind::Nginx, Kind::Shim];

/// One certificate serves the proxies and their origin.
pub struct Tls {
    pub authority: Authority,
    pub cert: PathBuf,
    pub key: PathBuf,
}

impl Tls {
    pub fn new() -> Self {
        Self::with_key(&KeyPair::generate().unwrap())
    }

    pub fn with_rsa_4096() -> Self {
        Self::with_key(&KeyPair::generate_rsa_for(&PKCS_RSA_SHA256, RsaKeySize::_4096).unwrap())
    }

    fn with_key(key: &KeyPair) -> Self {
        let authority = Authority::new();
        let (cert, key) = authority.issue_for("localhost", key);
        // HAProxy looks for the key under this name.
        fs::copy(&key, cert.with_extension("pem.key")).unwrap();
        Self {
            authority,
            cert,
            key,
        }
    }
}

pub struct Setup<'a> {
    pub net: &'a Net,
    pub upstream: SocketAddr,
    /// For both sides. HAProxy in TCP mode passes it through.
    pub tls: Option<&'a Tls>,
    /// Whether HAProxy and nginx get buffers of the shim's size.
    pub has_large_buffers: bool,
}

impl<'a> Setup<'a> {
    pub fn to(net: &'a Net, upstream: SocketAddr) -> Self {
        Self {
            net,
            upstream,
            tls: None,
            has_large_buffers: false,
        }
    }
}

pub struct Server {
    pub process: Process,
    pub address: SocketAddr,
    pub url: String,
    pub api: Api,
    _dir: TempDir,
}

pub fn pinned(core: &str) -> Command {
    let mut command = Command::new("taskset");
    command.args(["--cpu-list", core]);
    command
}

pub fn pin(process: u32, core: &str) {
    run(Command::new("taskset").args([
        "--all-tasks",
        "--pid",
        "--cpu-list",
        core,
        &process.to_string(),
    ]))
    .exits(0);
}

impl Server {
    pub fn proxy(kind: Kind, setup: &Setup) -> Self {
        Self::proxy_under(pinned(PROXY_CORE), kind, setup)
    }

    /// `command` is a program that runs the rest of its arguments.
    pub fn proxy_under(mut command: Command, kind: Kind, setup: &Setup) -> Self {
        let (address, dir) = (setup.net.unused_address(), TempDir::new().unwrap());
        match kind {
            Kind::Shim => shim(&mut command, &dir, address, setup),
            Kind::Haproxy => haproxy(
                &mut command,
                &dir,
                address,
                "http\n http-reuse always",
                setup,
            ),
            Kind::HaproxyTcp => haproxy(
                &mut command,
                &dir,
                address,
                "tcp",
                &Setup {
                    tls: None,
                    ..*setup
                },
            ),
            Kind::Nginx => nginx_proxy(&mut command, &dir, address, setup),
        }
        Self::start(command, address, setup.tls, dir)
    }

    /// Answers with 1 KB under Consul's usual headers, and gives the shim's own polls an empty agent.
    pub fn static_origin(net: &Net, tls: Option<&Tls>) -> Self {
        let (address, dir, mut command) = (
            net.unused_address(),
            TempDir::new().unwrap(),
            pinned(LOAD_CORE),
        );
        let identity = json!({
            "Config": { "NodeName": "origin", "Datacenter": "dc1", "Version": "1.7.3" },
            "DebugConfig": { "ACLsEnabled": false },
        });
        let (body, listen) = ("x".repeat(1024), nginx_listen(address, tls));
        fs::write(dir.path().join("large"), large_value()).unwrap();
        // No proxy looks inside a gzipped body. `sub_filter` makes nginx send this one in chunks.
        let config = format!(
            "server {{ {listen} default_type application/json;
               add_header Vary Accept-Encoding; add_header X-Consul-Index 42;
               add_header X-Consul-Knownleader true; add_header X-Consul-Lastcontact 0;
               location = /v1/agent/self {{ return 200 '{identity}'; }}
               location = /v1/agent/services {{ return 200 '{{}}'; }}
               location = /v1/kv/large {{ alias large; add_header Content-Encoding gzip;
                 sub_filter_types *; sub_filter {body:.64} y; }}
               location / {{ return 200 '{body}'; }} }}"
        );
        nginx(&mut command, &dir, &config);
        Self::start(command, address, tls, dir)
    }

    fn start(mut command: Command, address: SocketAddr, tls: Option<&Tls>, dir: TempDir) -> Self {
        let process = Process::spawn(&mut command, &dir.path().join("log"));
        let (scheme, api) = match tls {
            Some(tls) => ("https", Api::at(address).tls(tls.authority.client(None))),
            None => ("http", Api::at(address)),
        };
        eventually("the server answers", || {
            api.try_get("/v1/status/leader").is_some()
        });
        Self {
            process,
            address,
            url: format!("{scheme}://{address}"),
            api,
            _dir: dir,
        }
    }

    /// User and system time of all its threads, in microseconds.
    pub fn cpu_time(&self) -> f64 {
        self.process.cpu_seconds() * 1e6
    }
}

fn shim(command: &mut Command, dir: &TempDir, address: SocketAddr, setup: &Setup) {
    command
        .arg(shim_command().get_program())
        .arg("serve")
        .arg("--state-dir")
        .arg(dir.path());
    let scheme = if setup.tls.is_some() { "https" } else { "http" };
    command.args([
        format!("--listen={address}"),
        format!("--upstream={scheme}://{}", setup.upstream),
    ]);
    if let Some(Tls {
        authority,
        cert,
        key,
    }) = setup.tls
    {
        command
            .arg("--tls-cert")
            .arg(cert)
            .arg("--tls-key")
            .arg(key);
        command
            .arg("--upstream-server-name=localhost")
            .arg("--upstream-ca-file")
            .arg(authority.file());
    }
}

fn haproxy(command: &mut Command, dir: &TempDir, address: SocketAddr, mode: &str, setup: &Setup) {
    let [front, back] = setup.tls.map_or_else(
        Default::default,
        |Tls {
             authority, cert, ..
         }| {
            [
                format!("ssl crt {cert:?}"),
                format!("ssl verifyhost localhost ca-file {:?}", authority.file()),
            ]
        },
    );
    let (buffer, upstream) = (
        if setup.has_large_buffers {
            131_072
        } else {
            16_384
        },
        setup.upstream,
    );
    let config = format!(
        "global\n nbthread 1\n maxconn 4000\n tune.bufsize {buffer}\ndefaults\n mode {mode}\n timeout connect 2s\n \
         timeout client 11m\n timeout server 11m\nlisten proxy\n bind {address} {front}\n server agent {upstream} {back}\n"
    );
    fs::write(dir.path().join("haproxy.cfg"), config).unwrap();
    command
        .args(["haproxy", "-db", "-f"])
        .arg(dir.path().join("haproxy.cfg"));
}

fn nginx_proxy(command: &mut Command, dir: &TempDir, address: SocketAddr, setup: &Setup) {
    let pass = setup.tls.map_or("proxy_pass http://agent;".to_owned(), |tls| {
        format!(
            "proxy_pass https://agent; proxy_ssl_protocols TLSv1.3; proxy_ssl_verify on; proxy_ssl_name localhost;
             proxy_ssl_trusted_certificate {:?};",
            tls.authority.file()
        )
    });
    let buffers = if setup.has_large_buffers {
        "proxy_buffer_size 128k; proxy_buffers 4 128k;"
    } else {
        ""
    };
    let (listen, upstream) = (nginx_listen(address, setup.tls), setup.upstream);
    let config = format!(
        "upstream agent {{ server {upstream}; keepalive 128; keepalive_requests 100000000; }}
         server {{ {listen} location / {{
           {pass} {buffers} proxy_http_version 1.1; proxy_set_header Connection ''; proxy_read_timeout 11m;
         }} }}"
    );
    nginx(command, dir, &config);
}

fn nginx_listen(address: SocketAddr, tls: Option<&Tls>) -> String {
    let Some(Tls { cert, key, .. }) = tls else {
        return format!("listen {address} backlog=4096;");
    };
    format!(
        "listen {address} backlog=4096 ssl; ssl_protocols TLSv1.3; ssl_certificate {cert:?}; ssl_certificate_key {key:?};"
    )
}

fn nginx(command: &mut Command, dir: &TempDir, http: &str) {
    let temporary = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
        .map(|it| format!("{it}_temp_path tmp;"))
        .concat();
    let config = format!(
        "daemon off; master_process off; pid nginx.pid; events {{ worker_connections 8192; }}
         http {{ access_log off; keepalive_requests 100000000; {temporary} {http} }}"
    );
    fs::write(dir.path().join("nginx.conf"), config).unwrap();
    command
        .args(["nginx", "-e", "stderr", "-c", "nginx.conf", "-p"])
        .arg(dir.path());
}
