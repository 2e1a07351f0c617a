//! What 300 publishing shims cost the servers, and how long the view of them takes.

use std::thread::sleep;

use crate::figures::{milliseconds, report};
use crate::load::{MEMORY_CAP_KIB, id_of, under_load};
use crate::support::*;

const HOSTS: usize = 300;
/// More than a record holds.
const DEPARTURES: usize = 120;
const IDLE_SECONDS: u64 = 150;
const DEPLOY_SECONDS: u64 = 60;

/// So many real agents do not fit on one machine. This one has no services, and passes only KV calls on to the server.
fn stand_in(consul: &Consul, host: usize) -> Double {
    let double = Double::to(&consul.net, consul.address);
    let node = format!("worker-{host}");
    let entry = json!({ "Node": node, "Address": "127.0.0.1" });
    consul.put("/v1/catalog/register", &entry).ok();
    let services = json!({ "Node": entry, "Services": [] }).to_string();
    let identity = consul
        .get("/v1/agent/self")
        .json()
        .and(json!({ "Config": { "NodeName": node } }))
        .to_string();
    double.script(move |it| {
        let answer = |status, body: &str| Reaction::Answer(Message::response(status, body));
        match it.request.target().split('?').next().unwrap() {
            path if path.starts_with("/v1/kv/") || path == "/v1/catalog/nodes" => it.pass(),
            _ if it.request.method() == "PUT" => answer(200, ""),
            "/v1/agent/self" => answer(200, &identity),
            "/v1/agent/services" | "/v1/agent/checks" => answer(200, "{}"),
            path if path.starts_with("/v1/catalog/node-services/") => answer(200, &services),
            path if path.starts_with("/v1/agent/service/") => answer(404, "unknown service ID: x"),
            _ => answer(200, "[]"),
        }
    });
    double
}

fn raft_index(consul: &Consul) -> f64 {
    consul.get("/v1/agent/self").json()["Stats"]["raft"]["last_log_index"]
        .as_str()
        .unwrap()
        .parse()
        .unwrap()
}

pub fn run() {
    let consul = Consul::with(json!({ "limits": { "http_max_conns_per_client": 5000 } }));
    let measure = |what: &str, work: &dyn Fn()| {
        let (index, cpu) = (raft_index(&consul), consul.process().cpu_seconds());
        let seconds = milliseconds(work) / 1000.0;
        let cpu = 100.0 * (consul.process().cpu_seconds() - cpu) / seconds;
        let writes = (raft_index(&consul) - index) / seconds;
        assert!(
            consul.process().memory("VmRSS") < MEMORY_CAP_KIB,
            "the server passed 3 GiB"
        );

        println!("{what}: {cpu:.1}% of a core at the server, {writes:.1} Raft writes a second");
    };
    measure("No shims", &|| sleep(secs(20)));
    let start = |host| {
        let double = stand_in(&consul, host);
        let mut shim = consul.unstarted_shim_for(double.address, "--eject=false");
        shim.write_settings("");
        (shim.started(), double)
    };
    let mut hosts = Vec::from_iter((0..HOSTS).map(start));
    let depart = |shim: &Shim, number: usize| {
        shim.register([
            service(&id_of(number), "web").and(json!({ "Tags": ["http", "traefik.enable=true"] }))
        ]);
        shim.deregister(&id_of(number)).ok();
    };
    measure("Waiting for a pause, with --publish off", &|| {
        sleep(secs(55))
    });

    under_load(&consul, &consul, || {
        at_once(&consul, 8, HOSTS, |_, host| {
            (0..DEPARTURES).for_each(|n| depart(&hosts[host].0, n))
        });
    });
    hosts
        .iter_mut()
        .for_each(|(shim, _)| assert!(shim.reload_with("publish = true")));
    let shims = Vec::from_iter(hosts.iter().map(|(shim, _)| shim));
    eventually("all have published", || {
        consul
            .try_get("/v1/kv/consul-shim/nodes/?keys")
            .is_some_and(|keys| keys.json().as_array().unwrap().len() == HOSTS)
    });
    measure(
        "A deploy, with a departure on each host every 10 s",
        &|| {
            for step in 0..DEPLOY_SECONDS as usize * HOSTS / 10 {
                let took = milliseconds(|| depart(shims[step % HOSTS], DEPARTURES + step));
                sleep((secs(10) / HOSTS as u32).saturating_sub(secs(1).mul_f64(took / 1000.0)));
            }
        },
    );
    sleep(secs(20));
    measure("Idle", &|| sleep(secs(IDLE_SECONDS)));

    let values = consul.get("/v1/kv/consul-shim/nodes/?recurse").body.len() * 3 / 4;
    println!(
        "The records take {:.1} MiB",
        values as f64 / 1024.0 / 1024.0
    );
    let command = |name: &str| {
        crate::support::run(
            shim_command()
                .args([name, &format!("--upstream={}", consul.address)])
                .args((name == "status").then_some("--fleet")),
        )
        .exits(0)
    };
    report(
        "status --fleet",
        "ms",
        &[(); 5].map(|()| milliseconds(|| drop(command("status").says(&format!("{HOSTS} ok"))))),
    );
    let obeyed = milliseconds(|| {
        command("pause");
        shims.iter().for_each(|shim| shim.logs("paused"));
    });
    println!("All have obeyed a pause after {:.1} s", obeyed / 1000.0);
}
