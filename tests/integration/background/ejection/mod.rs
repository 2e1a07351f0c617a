//! A dead instance leaves traffic, with default settings. The shim is in front of the node `server`,
//! and each test shows the fault on the node `alone`, which has none.

mod tokens;

use std::net::UdpSocket;

use serde_json::{Value, json};

use crate::support::*;

const BOTH: [&str; 2] = ["alone/web", "server/web"];
const ONLY_THE_FAULT: [&str; 1] = ["alone/web"];
/// Several looks at the ports, and two at the checks.
const WATCHED: std::time::Duration = secs(5);

struct Hosts {
    shim: Shim,
    alone: Agent,
    consul: Consul,
}

impl Hosts {
    fn new(consul: Consul, flags: &str) -> Self {
        Self {
            alone: consul.join("alone", 2),
            shim: consul.shim(flags),
            consul,
        }
    }

    fn register(&self, token: &str, services: &[Value]) {
        self.alone.token(token).register(services.to_vec());
        self.shim.token(token).register(services.to_vec());
    }

    /// The shim's checks, on its agent and in the catalog.
    fn ejection_checks(&self) -> Vec<String> {
        let on_agent = self.consul.get("/v1/agent/checks").ok().json();
        let on_agent = on_agent.as_object().unwrap().keys().cloned();
        let all = on_agent.chain(self.consul.check_rows("server"));
        all.filter(|id| id.starts_with("consul-shim")).collect()
    }

    #[track_caller]
    fn has_no_ejection_left(&self) {
        eventually("the shim's checks have gone", || {
            self.ejection_checks().is_empty()
        });
        eventually("it lists none", || {
            self.shim.status()["ejected"] == json!([])
        });
    }
}

#[test]
fn a_killed_app_leaves_traffic_until_its_port_is_open_again() {
    let mut consul = Consul::start();
    let (mut app, mut filed) = (App::start(&consul.net), App::start(&consul.net));
    let in_a_file = json!({ "services": [filed.service("filed", "filed")] });
    consul.server.reconfigure(in_a_file.clone());
    let mut hosts = Hosts::new(consul, "");
    hosts.alone.reconfigure(in_a_file);
    hosts.register("", &[app.service("web", "web")]);
    let Hosts { consul, shim, .. } = &hosts;
    shim.sees(&[&app, &filed]);

    app.kill();
    filed.kill();
    consul.comes_to_serve("web", ONLY_THE_FAULT);
    consul.comes_to_serve("filed", ["alone/filed"]);
    let check = &consul.get("/v1/agent/checks").json()["consul-shim-ejected:web"];
    assert!(
        check["Notes"]
            .as_str()
            .unwrap()
            .contains(&app.address.to_string()),
        "{check}"
    );
    consul.has(["filed", "web"]);
    shim.reaches(r#"ejected_instances{service="web"}"#, 1);
    shim.reaches(r#"suspect_instances{reason="not-listening"}"#, 2);
    assert_eq!(
        shim.metric(r#"ejections_total{reason="not-listening"}"#),
        2.0
    );
    run(&mut shim.command("status"))
        .exits(0)
        .says("EJECTED")
        .says("not-listening");

    app.restart();
    filed.restart();
    consul.comes_to_serve("web", BOTH);
    consul.comes_to_serve("filed", ["alone/filed", "server/filed"]);
    hosts.has_no_ejection_left();
    run(shim.command("history").args(["--id", "web"]))
        .exits(0)
        .says("ejected: not-listening")
        .says("readmitted: not-listening");
}

#[test]
fn an_app_that_listens_is_never_dialled_even_with_reaping_on() {
    let consul = Consul::start();
    let (shim, app) = (consul.shim("--reap-dead-after 1s"), App::start(&consul.net));
    shim.register([app.service("web", "web")]);
    shim.sees(&[&app]);
    stays(WATCHED, "it is left in peace", || app.said("received") == 0);
    assert_eq!(consul.passing("web"), ["server/web"]);
}

#[test]
fn it_passes_again_although_the_shim_has_gone() {
    let mut hosts = Hosts::new(Consul::start(), "");
    let mut app = App::start(&hosts.consul.net);
    hosts.register("", &[app.service("web", "web")]);
    hosts.shim.sees(&[&app]);
    app.kill();
    hosts.consul.comes_to_serve("web", ONLY_THE_FAULT);

    hosts.shim.kill();
    app.restart();
    hosts.consul.comes_to_serve("web", BOTH);
    hosts.shim.start();
    hosts.has_no_ejection_left();
}

#[test]
fn after_a_reboot_every_app_that_has_not_returned_leaves_traffic() {
    let mut hosts = Hosts::new(Consul::start(), "");
    let mut apps = [(); 8].map(|()| App::start(&hosts.consul.net));
    let services = Vec::from_iter(
        (0..)
            .zip(&apps)
            .map(|(number, app)| app.service(&format!("web-{number}"), "web")),
    );
    hosts.register("", &services);
    hosts.shim.sees(&apps.each_ref());

    hosts.shim.kill();
    apps.iter_mut().for_each(App::kill);
    hosts.consul.server.reconfigure(json!({}));
    apps[0].restart();
    hosts.shim.start();
    let on = |node: &str| {
        Vec::from_iter(
            hosts
                .consul
                .passing("web")
                .into_iter()
                .filter(|it| it.starts_with(node)),
        )
    };
    eventually("only the one that is back is served", || {
        on("server") == ["server/web-0"]
    });
    eventually("the fault shows", || on("alone").len() == 8);
}

#[test]
fn an_app_that_crashes_in_a_loop_leaves_nothing_in_traffic() {
    let hosts = Hosts::new(Consul::start(), "");
    for life in 0..8 {
        let app = App::at((hosts.consul.net.host(100 + life), 8080).into());
        // It is registered around the shim, and gone before the shim has listed it.
        for agent in [&hosts.alone, &hosts.consul.server] {
            agent.register([app.service(&format!("web-{life}"), "web")]);
        }
        std::thread::sleep(secs(1));
    }
    eventually("only the fault remains", || {
        hosts.consul.passing("web")
            == Vec::from_iter((0..8).map(|life| format!("alone/web-{life}")))
    });
}

#[test]
fn an_instance_whose_port_another_service_has_taken_leaves_traffic() {
    let hosts = Hosts::new(Consul::start(), "");
    let Hosts { consul, shim, .. } = &hosts;
    let [mut app, mut two_names] = [(); 2].map(|()| App::start(&consul.net));
    let web = app.service("web", "web").and(app.tcp_check());
    hosts.register(
        "",
        &[
            web.clone(),
            two_names.service("api", "api"),
            two_names.service("admin", "admin"),
        ],
    );
    consul.comes_to_serve("web", BOTH);
    shim.sees(&[&app, &two_names]);

    two_names.restart();
    app.restart();
    hosts.register(
        "",
        &[app.service("shop", "shop"), two_names.service("api", "api")],
    );
    shim.logs(r#"outcome="ejected" reason="port-taken" node="server" id="web""#);
    consul.comes_to_serve("web", ONLY_THE_FAULT);
    consul.comes_to_serve("admin", ["alone/admin", "server/admin"]);
    stays(WATCHED, "only the old one is out", || {
        consul.passing("web").iter().all(|it| it == "alone/web")
            && ["shop", "api", "admin"]
                .iter()
                .all(|name| consul.passing(name).len() == 2)
    });

    shim.deregister("shop").ok();
    consul.comes_to_serve("web", BOTH);
    app.restart();
    shim.register([app.service("blog", "blog")]);
    eventually("it is out again", || {
        shim.status()["ejected"][0]["reason"] == "port-taken"
    });
    shim.register([web]);
    consul.comes_to_serve("web", BOTH);
    hosts.has_no_ejection_left();
}

#[test]
fn what_may_be_alive_or_is_excepted_is_left_alone() {
    let consul = Consul::start();
    let [dry, off] = [("dry", 2), ("off", 3)].map(|(name, host)| consul.join(name, host));
    let shims = [
        consul.shim("--reap-except legacy"),
        consul.shim_for(dry.address, "--dry-run"),
        consul.shim_for(off.address, "--eject=false"),
    ];
    let [mut web, mut legacy, mut dns, mut twin] = [(); 4].map(|()| App::start(&consul.net));
    let never = consul.net.unused_address();
    let _datagrams = UdpSocket::bind(dns.address).unwrap();
    shims[0].register([
        service("never", "app").and(json!({ "Address": never.ip(), "Port": never.port() })),
        dns.service("dns", "app"),
        legacy.service("legacy", "legacy"),
        twin.service("TWIN", "twin"),
        service("twin", "twin"),
    ]);
    for shim in &shims {
        shim.register([web.service("web", "web")]);
        shim.sees(&[&web]);
    }
    shims[0].sees(&[&legacy, &dns, &twin]);

    [&mut web, &mut legacy, &mut dns, &mut twin]
        .into_iter()
        .for_each(App::kill);
    consul.comes_to_serve("web", ["dry/web", "off/web"]);
    shims[1].logs(r#"ejection outcome="dry-run" reason="not-listening" node="dry" id="web""#);
    stays(WATCHED, "the others are served", || {
        [("web", 2), ("app", 2), ("legacy", 1), ("twin", 1)]
            .iter()
            .all(|(name, count)| consul.passing(name).len() == *count)
    });
    assert_eq!(shims[1].log().matches("ejection").count(), 1);
    shims[2].reaches(r#"suspect_instances{reason="not-listening"}"#, 1);
    assert!(
        !shims[2]
            .get("/_shim/metrics")
            .text()
            .contains("\nconsul_shim_can_eject")
    );
}

#[test]
fn an_ejection_ends_when_it_no_longer_applies() {
    let consul = Consul::start();
    let mut shim = consul.unstarted_shim("").started();
    let [mut moved, elsewhere, mut odd, mut beating] = [(); 4].map(|()| App::start(&consul.net));
    shim.register([
        moved.service("moved", "web"),
        odd.service("http://odd", "web"),
        beating
            .service("beating", "web")
            .and(ttl_check("3s", "passing")),
    ]);
    let beat = || drop(consul.put("/v1/agent/check/pass/service:beating", ""));
    eventually("the ports are on disk", || {
        beat();
        [&moved, &odd, &beating]
            .iter()
            .all(|app| shim.state().contains(&format!("\"{}\"", app.address)))
    });
    [&mut moved, &mut odd, &mut beating]
        .into_iter()
        .for_each(App::kill);
    // A heartbeat that comes after the port has closed shows life.
    eventually("only the heartbeat's instance is back", || {
        beat();
        shim.log().contains(r#"outcome="readmitted""#)
            && consul.passing("web") == ["server/beating"]
    });
    shim.deregister("beating").ok();

    shim.register([elsewhere.service("moved", "web")]);
    consul.comes_to_serve("web", ["server/moved"]);
    assert!(shim.reload_with("eject = false"));
    consul.comes_to_serve("web", ["server/http://odd", "server/moved"]);
}

#[test]
fn a_sidecar_leaves_traffic_with_its_app_and_a_host_name_is_looked_up() {
    let consul = Consul::start();
    let shim = consul.shim("");
    let envoy = App::start(&consul.net);
    let port = std::net::TcpListener::bind("127.0.0.1:0")
        .unwrap()
        .local_addr()
        .unwrap();
    let mut app = App::at(port);
    let checks = json!([{ "TCP": envoy.address, "Interval": "1s" }, { "AliasService": "web" }]);
    let sidecar =
        json!({ "Address": envoy.address.ip(), "Port": envoy.address.port(), "Checks": checks });
    shim.register([app
        .service("web", "web")
        .and(json!({ "Address": "localhost", "Connect": { "SidecarService": sidecar } }))]);
    consul.comes_to_serve("web-sidecar-proxy", ["server/web-sidecar-proxy"]);
    shim.sees(&[&app]);

    app.kill();
    consul.comes_to_serve("web-sidecar-proxy", []);
    app.restart();
    consul.comes_to_serve("web-sidecar-proxy", ["server/web-sidecar-proxy"]);
}

#[test]
fn a_shim_that_cannot_look_says_so() {
    let consul = Consul::with_acls();
    let shim = Shim::new(&consul.net, consul.address, "").started();
    eventually("status gives the cause", || {
        shim.status()["cannot_eject"] == "no fallback token is known to read everything"
    });
    let metrics = shim.get("/_shim/metrics").text();
    assert!(
        metrics.contains("consul_shim_can_eject{} 0")
            || metrics.contains("consul_shim_can_eject 0"),
        "{metrics}"
    );
    assert!(!metrics.contains("consul_shim_suspect_instances{"));
    shim.logs("the shim cannot eject dead instances");
}

#[test]
fn a_token_with_no_right_to_an_instance_cannot_have_it_ejected_by_claiming_its_port() {
    let consul = Consul::with_acls();
    let (shim, mut app) = (consul.shim(""), App::start(&consul.net));
    shim.token(consul.token_for("web"))
        .register([app.service("web", "web")]);
    shim.sees(&[&app]);
    app.restart();
    consul.comes_to_serve("web", ["server/web"]);

    shim.token(consul.token_for("other"))
        .register([app.service("other", "other")]);
    eventually("the two are seen to share it", || {
        shim.status()["suspects"][0]["reason"] == "shared-port"
    });
    stays(WATCHED, "it is not ejected", || {
        !shim.log().contains("port-taken")
    });
}
