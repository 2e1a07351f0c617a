//! The shim carries as many blocking queries as the agent would without it.

use std::net::IpAddr;

use crate::support::*;

also_without_the_relay!(
    a_caller_with_195_watches_keeps_no_deregister_out,
    each_caller_has_the_agents_limit_to_itself,
    watchers_reconnect_after_a_restart_although_the_agent_still_counts_their_old_queries,
    the_agent_judges_its_own_limit_which_a_reload_raises_at_once,
    writes_leave_from_the_address_that_the_agent_allows_them_from,
    an_ingress_that_routes_by_name_is_given_the_upstreams,
);

const BUSY: &str = r#"upstream_connections{state="busy"}"#;

fn watch_path(consul: &Api) -> String {
    consul.put("/v1/kv/key", "old").ok();
    format!(
        "/v1/kv/key?raw&wait=10m&index={}",
        consul.get("/v1/kv/key").header("X-Consul-Index").unwrap()
    )
}

fn park(api: &Api, path: &str, count: usize) -> Vec<Connection> {
    (0..count).map(|_| api.begin("GET", path)).collect()
}

#[track_caller]
fn all_see_the_change(consul: &Api, watches: impl IntoIterator<Item = Connection>) {
    consul.put("/v1/kv/key", "new").ok();
    watches
        .into_iter()
        .for_each(|mut it| drop(it.read().unwrap().ok().says("new")));
}

#[test]
fn a_caller_with_195_watches_keeps_no_deregister_out() {
    let consul = Consul::start();
    let (shim, path) = (consul.shim(""), watch_path(&consul));
    shim.register(pair("web"));
    let watches = park(&shim, &path, 195);
    shim.reaches(BUSY, 195);
    shim.deregister("web").ok().mentions("linked");
    all_see_the_change(&consul, watches);
}

#[test]
fn each_caller_has_the_agents_limit_to_itself() {
    let consul = Consul::start();
    let (shim, path) = (consul.shim(""), watch_path(&consul));
    let callers: [IpAddr; 3] = [101, 102, 103].map(|it| consul.net.host(it));
    let watches = Vec::from_iter(
        callers
            .iter()
            .flat_map(|it| park(&shim.from(*it), &path, 150)),
    );
    shim.reaches(BUSY, 450);
    shim.reaches("upstream_connections_from_one_address", 150);
    all_see_the_change(&consul, watches);
}

#[test]
fn watchers_reconnect_after_a_restart_although_the_agent_still_counts_their_old_queries() {
    let consul = Consul::start();
    let (mut shim, path) = (consul.shim(""), watch_path(&consul));
    let _abandoned = park(&shim, &path, 150);
    shim.reaches(BUSY, 150);
    shim.crash_and_restart();
    let watches = park(&shim, &path, 150);
    shim.reaches(BUSY, 150);
    all_see_the_change(&consul, watches);
}

#[test]
fn the_agent_judges_its_own_limit_which_a_reload_raises_at_once() {
    let limit = |count: usize| json!({ "limits": { "http_max_conns_per_client": count } });
    let mut consul = Consul::with(limit(30));
    let (shim, path) = (consul.shim(""), watch_path(&consul));
    let mut watches = park(&shim, &path, 30);
    shim.reaches(BUSY, 30);
    for _ in 0..5 {
        // An old agent resets the connection, and a newer one answers 429.
        assert!([429, 502].contains(&shim.get(&path).status()));
    }
    shim.logs("a blocking query was refused");
    assert_eq!(
        shim.log().matches("a blocking query was refused").count(),
        1
    );

    consul.server.reload_with(limit(300));
    watches.extend(park(&shim, &path, 250));
    shim.reaches(BUSY, 280);
    all_see_the_change(&consul, watches);
}

#[test]
fn writes_leave_from_the_address_that_the_agent_allows_them_from() {
    let consul =
        Consul::with(json!({ "http_config": { "allow_write_http_from": ["127.0.0.1/32"] } }));
    let (shim, path) = (
        consul.shim("--allow-write-from 127.0.0.0/8"),
        watch_path(&consul),
    );
    let (mut connection, caller) = (
        shim.from(consul.net.host(101)).begin("GET", &path),
        shim.from(consul.net.host(101)),
    );
    shim.reaches(BUSY, 1);
    caller.put("/v1/kv/key", "new").ok();
    connection.read().unwrap().ok().says("new");
    caller.register([service("web", "web")]);
    caller.deregister("web").ok();
}

/// A cluster whose agent speaks HTTPS, and a shim that reaches it that way.
fn over_https(authority: &Authority, flags: &str) -> (Consul, Shim) {
    let (cert, key) = authority.issue();
    let consul =
        Consul::with(json!({ "ports": { "https": 18501 }, "cert_file": cert, "key_file": key }));
    let upstream = format!("https://{}:18501", consul.address.ip());
    let shim = Shim::new(
        &consul.net,
        upstream,
        &format!("--upstream-verify=false {flags}"),
    )
    .started();
    (consul, shim)
}

#[test]
fn a_thousand_watches_over_five_http2_connections_reach_an_https_agent() {
    let authority = Authority::new();
    let (cert, key) = authority.issue();
    let (consul, shim) = over_https(
        &authority,
        &format!("--tls-cert {} --tls-key {}", cert.display(), key.display()),
    );
    let path = watch_path(&consul);
    let callers = Vec::from_iter(
        (0..5).map(|_| get_over_http2(shim.address, authority.client(None), &path, 200)),
    );
    let scraper = shim.tls(authority.client(None)).keep_alive();
    let shows = |sample: &str| {
        scraper
            .get("/_shim/metrics")
            .text()
            .contains(&format!("consul_shim_{sample}\n"))
    };
    eventually("they are parked", || shows(&format!("{BUSY} 10")));
    assert!(
        shows("client_connections 6"),
        "five callers and the scraper"
    );
    consul.put("/v1/kv/key", "new").ok();
    for caller in callers {
        assert_eq!(caller.join().unwrap(), ["new"; 200]);
    }
}

#[test]
fn a_watch_over_http2_gets_the_agents_own_reply_and_follows_its_restart() {
    let authority = Authority::new();
    let (mut consul, shim) = over_https(&authority, "--address-per-caller=false");
    consul.put("/v1/kv/large", "x".repeat(400_000)).ok();
    let is_end_to_end =
        |(name, _): &(String, String)| !["Date", "Transfer-Encoding"].contains(&name.as_str());
    let essence = |reply: Message| {
        let mut headers =
            Vec::from_iter(reply.headers.iter().filter(|it| is_end_to_end(it)).cloned());
        headers.sort();
        (reply.first_line, headers, reply.body)
    };
    for path in [
        "kv/large?index=1",
        "kv/absent?index=1&wait=10ms",
        "kv/a?index=x",
        "catalog/nodes?index=1&filter=%22",
    ] {
        let path = format!("/v1/{path}");
        assert_eq!(
            essence(shim.get(&path)),
            essence(consul.get(&path)),
            "{path}"
        );
    }

    // Each caller that hangs up uses up a stream, and those that come later must not wait behind them.
    let path = watch_path(&consul);
    for _ in 0..6 {
        let abandoned = park(&shim, &path, 90);
        eventually("they have arrived", || {
            shim.metric("client_connections") > 90.0
        });
        drop(abandoned);
        shim.reaches("client_connections", 1);
    }
    all_see_the_change(&consul, park(&shim, &path, 150));

    let mut interrupted = shim.begin("GET", &watch_path(&consul));
    consul.server.kill();
    interrupted.read().unwrap().is(502);
    consul.server.start();
    shim.get("/v1/kv/key?index=1&raw").ok().says("old");
    shim.reaches(BUSY, 0);
}

#[test]
fn an_https_upstream_that_offers_no_http2_gets_http1() {
    let (authority, consul) = (Authority::new(), Consul::start());
    let origin = TlsTunnel::to(&consul.net, consul.address, &authority);
    let shim = Shim::new(
        &consul.net,
        format!("https://{}", origin.address),
        "--upstream-verify=false",
    )
    .started();
    let watches = park(&shim, &watch_path(&consul), 20);
    shim.reaches(BUSY, 20);
    all_see_the_change(&consul, watches);
}

#[test]
fn an_ingress_that_routes_by_name_is_given_the_upstreams() {
    let consul = Consul::start();
    let ingress = Double::to(&consul.net, consul.address);
    let name = ingress.address.to_string();
    ingress.script(move |it| match it.request.header("Host") == Some(&name) {
        true => it.pass(),
        false => Reaction::Answer(Message::response(404, "no route")),
    });
    let shim = consul.shim_for(ingress.address, "");
    shim.get("/v1/status/leader").ok();
    shim.get("/v1/catalog/nodes?index=1").ok();
    shim.put("/v1/kv/key", "value").ok();
    shim.register([service("web", "web")]);
    shim.deregister("web").ok();
}
