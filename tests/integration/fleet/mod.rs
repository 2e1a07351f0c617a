//! Several shims on a cluster with ACLs, seen and paused through the KV store.

mod cost;
mod pause;
mod view;

use crate::support::*;

const PAUSE_KEY: &str = "/v1/kv/consul-shim/paused";
const NODES: &str = "/v1/kv/consul-shim/nodes/";

/// Runs a command as an operator would, on a host with no shim.
fn operator(consul: &Consul, token: impl AsRef<str>, arguments: &str) -> Output {
    let mut command = shim_command();
    command
        .args(arguments.split(' '))
        .arg(format!("--upstream={}", consul.address));
    run(command
        .env("CONSUL_HTTP_TOKEN", token.as_ref())
        .env("USER", "ada"))
}

fn record_of(consul: &Consul, node: &str) -> Value {
    let mut record = None;
    eventually("it has published", || {
        record = consul.try_get(&format!("{NODES}{node}?raw"));
        record.is_some()
    });
    record.unwrap().json()
}
