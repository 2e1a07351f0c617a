//! The CPU that a request costs each proxy, under several kinds of traffic.

use std::fs;
use std::process::Command;

use tempfile::NamedTempFile;

use crate::figures::{ratios, report};
use crate::proxies::{
    KINDS, Kind, LARGE_PATH, LOAD_CORE, Server, Setup, Tls, large_value, pin, pinned,
};
use crate::support::*;

pub const READ: &str = "/v1/health/service/web?passing=1";
/// With fewer, a median moves by more than the gaps that it has to show.
const ROUNDS: usize = 45;

/// A `wrk` script. Of every hundred requests, 69 are reads, 20 heartbeats, 10 KV writes and one a register.
const MIX: &str = r#"
function init()
  read, beat = wrk.format(), wrk.format("PUT", "/v1/agent/check/pass/service:web", nil, "")
  write = wrk.format("PUT", "/v1/kv/key", nil, string.rep("x", 200))
  register = wrk.format("PUT", "/v1/agent/service/register", nil, '{"Name": "api", "Port": 80, "Tags": ["a", "b"]}')
end
function request()
  local n = math.random(100)
  return n <= 69 and read or n <= 89 and beat or n <= 99 and write or register
end
"#;

#[derive(Clone, Copy, PartialEq)]
enum Traffic {
    Reads,
    Mix,
    Large,
}

/// Loads a server over 64 connections, with the Go client's headers. Returns how many requests it answered.
fn load(server: &Server, traffic: Traffic, seconds: u32) -> f64 {
    let (mut wrk, script) = (pinned(LOAD_CORE), NamedTempFile::new().unwrap());
    let path = if traffic == Traffic::Large {
        LARGE_PATH
    } else {
        READ
    };
    wrk.args([
        "wrk",
        "-t1",
        "-c64",
        &format!("-d{seconds}s"),
        &format!("{}{path}", server.url),
    ]);
    for header in [
        "User-Agent: Go-http-client/1.1",
        "Accept-Encoding: gzip",
        "X-Consul-Token: 00000000-0000-0000-0000-000000000000",
    ] {
        wrk.args(["-H", header]);
    }
    if traffic == Traffic::Mix {
        fs::write(&script, MIX).unwrap();
        wrk.arg("-s").arg(script.path());
    }
    let output = run(&mut wrk).exits(0).stdout;
    assert!(
        !output.contains("Non-2xx") && !output.contains("Socket errors"),
        "{output}"
    );
    output
        .lines()
        .find_map(|line| line.trim().split_once(" requests in"))
        .unwrap()
        .0
        .parse()
        .unwrap()
}

fn compare(label: &str, traffic: Traffic, setup: &Setup) {
    let proxies = KINDS.map(|kind| Server::proxy(kind, setup));
    for proxy in proxies.iter().filter(|_| traffic == Traffic::Large) {
        let reply = proxy
            .api
            .send(
                &proxy
                    .api
                    .request("GET", LARGE_PATH)
                    .with("Accept-Encoding", "gzip"),
            )
            .ok();
        assert_eq!(
            ["Transfer-Encoding", "Content-Encoding"].map(|it| reply.header(it)),
            ["chunked", "gzip"].map(Some)
        );
        assert_eq!(reply.body.len() / 10_000, 10);
    }
    let mut costs = KINDS.map(|_| Vec::new());
    for round in 0..=ROUNDS {
        for turn in (0..KINDS.len()).map(|it| (it + round) % KINDS.len()) {
            let before = proxies[turn].cpu_time();
            let requests = load(&proxies[turn], traffic, 1);
            // The first round warms up.
            costs[turn].extend((round > 0).then(|| (proxies[turn].cpu_time() - before) / requests));
        }
    }
    KINDS
        .iter()
        .zip(&costs)
        .for_each(|(kind, cost)| report(&format!("{label}, {kind:?}"), "µs", cost));
    let [_, haproxy, nginx, shim] = &costs;
    report("  The shim over HAProxy", "×", &ratios(shim, haproxy));
    report("  The shim over nginx", "×", &ratios(shim, nginx));
}

fn at_static_origin(label: &str, traffic: Traffic, tls: Option<&Tls>) {
    let net = Net::new();
    let origin = Server::static_origin(&net, tls);
    compare(
        label,
        traffic,
        &Setup {
            tls,
            has_large_buffers: traffic == Traffic::Large,
            ..Setup::to(&net, origin.address)
        },
    );
}

fn at_consul(label: &str, traffic: Traffic) {
    // Consul goes on counting the connections of a round that has ended.
    let consul = Consul::with(json!({ "limits": { "http_max_conns_per_client": 10_000 } }));
    consul.register([service("web", "web").and(ttl_check("1h", "passing"))]);
    consul
        .send(&consul.request("PUT", LARGE_PATH).with_body(large_value()))
        .ok();
    pin(consul.process().id(), LOAD_CORE);
    compare(
        label,
        traffic,
        &Setup {
            has_large_buffers: traffic == Traffic::Large,
            ..Setup::to(&consul.net, consul.address)
        },
    );
}

pub fn reads() {
    at_static_origin("Reads of 1 KB", Traffic::Reads, None);
}

pub fn mix() {
    at_static_origin("The mix", Traffic::Mix, None);
    at_consul("The mix, at Consul", Traffic::Mix);
}

pub fn large() {
    at_static_origin("Reads of 100 KB", Traffic::Large, None);
    at_consul("Reads of 100 KB, at Consul", Traffic::Large);
}

pub fn tls() {
    let tls = Tls::new();
    at_static_origin("Reads of 1 KB over TLS", Traffic::Reads, Some(&tls));
    at_static_origin("Reads of 100 KB over TLS", Traffic::Large, Some(&tls));
}

/// Each count is the difference between a long and a short run, which leaves out the start.
pub fn counts() {
    let net = Net::new();
    let origin = Server::static_origin(&net, None);
    let per_request = |kind: Kind, tool: &[&str], total_in: fn(&str) -> Option<&str>| {
        let [short, long] = [1, 4].map(|seconds| {
            let mut command = Command::new(tool[0]);
            command.args(&tool[1..]);
            let mut proxy = Server::proxy_under(command, kind, &Setup::to(&net, origin.address));
            let requests = load(&proxy, Traffic::Reads, seconds);
            proxy.process.signal(Signal::TERM);
            proxy.process.wait();
            let total = || {
                proxy
                    .process
                    .log()
                    .lines()
                    .find_map(total_in)?
                    .replace(',', "")
                    .parse::<f64>()
                    .ok()
            };
            eventually("the tool reports", || total().is_some());
            (total().unwrap(), requests)
        });
        (long.0 - short.0) / (long.1 - short.1)
    };
    for kind in KINDS {
        let calls = per_request(kind, &["strace", "-Dfc", "-Ucalls"], |line| {
            line.trim().strip_suffix(" total")
        });
        println!("System calls per request, {kind:?}: {calls:.2}");
    }
    let allocations = per_request(
        Kind::Shim,
        &["valgrind", "--undef-value-errors=no", "--leak-check=no"],
        |line| line.split_once("total heap usage: ")?.1.split(' ').next(),
    );
    println!("Allocations per request, Shim: {allocations:.1}");
}
