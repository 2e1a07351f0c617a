//! The proxies that are compared, each with one worker, upstream keep-alive and no access log.

use std::fs;
use std::net::SocketAddr;
use std::process::Command;

use tempfile::TempDir;

use crate::support::*;

pub const PROXY_CORE: &str = "0";
/// For everything else.
pub const LOAD_CORE: &str = "1";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    HaproxyTcp,
    Haproxy,
    Nginx,
    Shim,
}

pub const KINDS: [Kind; 4] = [Kind::HaproxyTcp, Kind::Haproxy, Kind::Nginx, Kind::Shim];

pub struct Server {
    pub process: Process,
    pub address: SocketAddr,
    _dir: TempDir,
}

pub fn pinned(core: &str) -> Command {
    let mut command = Command::new("taskset");
    command.args(["--cpu-list", core]);
    command
}

pub fn pin(process: u32, core: &str) {
    run(Command::new("taskset").args(["--all-tasks", "--pid", "--cpu-list", core, &process.to_string()])).exits(0);
}

impl Server {
    pub fn proxy(kind: Kind, net: &Net, upstream: SocketAddr) -> Self {
        Self::proxy_under(pinned(PROXY_CORE), kind, net, upstream)
    }

    /// `command` is a program that runs the rest of its arguments.
    pub fn proxy_under(mut command: Command, kind: Kind, net: &Net, upstream: SocketAddr) -> Self {
        let (address, dir) = (net.unused_address(), TempDir::new().unwrap());
        match kind {
            Kind::Shim => {
                command.arg(shim_command().get_program()).arg("serve").arg("--state-dir").arg(dir.path());
                command.args([format!("--listen={address}"), format!("--upstream={upstream}")]);
            }
            Kind::Haproxy | Kind::HaproxyTcp => {
                let mode = if kind == Kind::Haproxy { "mode http\n http-reuse always" } else { "mode tcp" };
                let config = format!(
                    "global\n nbthread 1\n maxconn 4000\ndefaults\n {mode}\n timeout connect 2s\n timeout client 11m\n \
                     timeout server 11m\nlisten proxy\n bind {address}\n server agent {upstream}\n"
                );
                fs::write(dir.path().join("haproxy.cfg"), config).unwrap();
                command.args(["haproxy", "-db", "-f"]).arg(dir.path().join("haproxy.cfg"));
            }
            Kind::Nginx => nginx(&mut command, &dir, &format!(
                "upstream agent {{ server {upstream}; keepalive 128; keepalive_requests 100000000; }}
                 server {{ listen {address} backlog=4096; location / {{
                   proxy_pass http://agent; proxy_http_version 1.1; proxy_set_header Connection ''; proxy_read_timeout 11m;
                 }} }}"
            )),
        }
        Self::start(command, address, dir)
    }

    /// Answers with 1 KB under Consul's usual headers, and gives the shim's own polls an empty agent.
    pub fn static_origin(net: &Net) -> Self {
        let (address, dir, mut command) = (net.unused_address(), TempDir::new().unwrap(), pinned(LOAD_CORE));
        let identity = json!({
            "Config": { "NodeName": "origin", "Datacenter": "dc1", "Version": "1.7.3" },
            "DebugConfig": { "ACLsEnabled": false },
        });
        let body = "x".repeat(1024);
        nginx(
            &mut command,
            &dir,
            &format!(
                "server {{ listen {address}; default_type application/json;
               add_header Vary Accept-Encoding; add_header X-Consul-Index 42;
               add_header X-Consul-Knownleader true; add_header X-Consul-Lastcontact 0;
               location = /v1/agent/self {{ return 200 '{identity}'; }}
               location = /v1/agent/services {{ return 200 '{{}}'; }}
               location / {{ return 200 '{body}'; }} }}"
            ),
        );
        Self::start(command, address, dir)
    }

    fn start(mut command: Command, address: SocketAddr, dir: TempDir) -> Self {
        let process = Process::spawn(&mut command, &dir.path().join("log"));
        eventually("the server answers", || Api::at(address).try_get("/v1/status/leader").is_some());
        Self { process, address, _dir: dir }
    }

    /// User and system time of all its threads, in microseconds.
    pub fn cpu_time(&self) -> f64 {
        self.process.cpu_seconds() * 1e6
    }
}

fn nginx(command: &mut Command, dir: &TempDir, http: &str) {
    let temporary =
        ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"].map(|it| format!("{it}_temp_path tmp;")).concat();
    let config = format!(
        "daemon off; master_process off; pid nginx.pid; events {{ worker_connections 8192; }}
         http {{ access_log off; keepalive_requests 100000000; {temporary} {http} }}"
    );
    fs::write(dir.path().join("nginx.conf"), config).unwrap();
    command.args(["nginx", "-e", "stderr", "-c", "nginx.conf", "-p"]).arg(dir.path());
}
