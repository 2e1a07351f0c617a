//! IDs and bodies that are unusual, or wrong.

use crate::stage::Stage;
use crate::support::*;

on_every_version!(acls_off, acls_on: any_id_that_consul_accepts_is_handled_exactly);

const ODD_IDS: [&str; 17] = [
    "cluster/node1",
    "mesos-consul:10.0.0.5:web:10.0.0.5:31000",
    "a b+c",
    "100%",
    "%41",
    "a%2Fb",
    r#"x" or ID != ""#,
    "back\\slash`",
    "q?dc=other&token=x#y",
    "服务-é",
    "register",
    "deregister",
    "maintenance/bystander",
    "trailing/",
    "...",
    "ACL not found",
    "ACL",
];

fn any_id_that_consul_accepts_is_handled_exactly(stage: Stage) {
    let shim = stage.shim("");
    let bystanders = ["A", "a/b", "bystander", "x"];
    stage.register(bystanders.map(|id| service(id, "other")));
    stage.register_in_catalog("k8s-sync", [service("synced", "other")]);
    let family = |id: &str, name: &str| [service(id, name), proxy(&format!("p/{id}"), id, name)];
    for id in ODD_IDS {
        let token = stage.has_acls().then(|| stage.token_for("web"));
        let caller = token
            .as_ref()
            .map_or(shim.anonymous(), |token| shim.token(token));
        caller.register(family(id, "web"));
        token.iter().for_each(|token| stage.revoke(token));
        caller.deregister(id).ok().mentions("linked");
        stage.has(bystanders);

        // Another ID, or this would be a repeat.
        let synced = format!("{id}-{id}");
        stage.register_in_catalog("k8s-sync", family(&synced, "job"));
        shim.token(ROOT)
            .deregister(&synced)
            .ok()
            .did("linked, catalog");
        assert_eq!(stage.rows("k8s-sync"), ["synced"], "{id}");
    }
}

#[test]
fn a_redirect_to_another_id_is_never_followed() {
    let consul = Consul::start();
    consul.register([service("a/b", "web"), service("b", "web")]);
    let shim = consul.shim("");
    for id in ["a//b", "a/./b", "a/../b"] {
        let (direct, proxied) = (
            consul.deregister(id),
            shim.deregister(id).did("skipped=not-found"),
        );
        assert_eq!(
            (proxied.status(), proxied.header("Location")),
            (direct.status(), direct.header("Location"))
        );
    }
    consul.has(["a/b", "b"]);
}

#[test]
fn odd_node_names_are_handled_exactly() {
    let consul = Consul::start();
    let shim = consul.shim("");
    for (number, node) in ["rack/1", "50%", "%41", "a \"b\"", ".."].iter().enumerate() {
        consul.register_in_catalog(node, pair(&format!("web{number}")));
        shim.deregister(&format!("web{number}"))
            .ok()
            .did("linked, catalog");
    }
    assert_eq!(
        consul.get("/v1/catalog/services").json(),
        json!({ "consul": [] })
    );
    assert_eq!(consul.nodes().len(), 6);
}

#[test]
fn a_body_that_the_shim_cannot_read_is_consuls_to_judge() {
    let consul = Consul::start();
    let shim = consul.shim("");
    for path in [
        "agent/service/register",
        "agent/check/register",
        "catalog/register",
        "catalog/deregister",
    ] {
        for body in [
            "",
            "{",
            "[]",
            "null",
            "\u{feff}{}",
            r#"{"Name":7,"Node":7}"#,
            &"[".repeat(5000),
        ] {
            let path = format!("/v1/{path}");
            let (direct, proxied) = (consul.put(&path, body), shim.put(&path, body).did(""));
            assert_eq!(
                (proxied.status(), proxied.text()),
                (direct.status(), direct.text()),
                "{path} {body:.20}"
            );
        }
    }
}

#[test]
fn the_ledger_reads_a_body_as_consul_does() {
    let consul = Consul::with_acls();
    let shim = consul.shim("");
    consul.register([service("victim", "db")]);
    let token = consul.token_for("web");
    for body in [
        r#"{"ID":"victim","Name":"db","Port":8080,"id":"a","NAME":"web"}"#,
        r#"{"ID":"b","Name":"web","Name":null} {"ID":"victim","Name":"db","Port":8080}"#,
        "{\"ID\":\"c\",\"Name\":\"web-proxy\",\"\u{212a}ind\":\"connect-proxy\",\"Port\":1,\
          \"Proxy\":{\"destination_service_name\":\"web\"},\"proxy\":{\"destination_service_id\":\"victim\"}}",
    ] {
        shim.token(&token)
            .put("/v1/agent/service/register", body)
            .ok();
    }
    consul.revoke(&token);
    shim.token(&token).deregister("victim").is(403);
    for id in ["a", "b", "c"] {
        shim.token(&token).deregister(id).ok();
    }
    consul.has(["victim"]);
}

#[test]
fn a_body_over_one_mebibyte_gets_413() {
    let consul = Consul::start();
    let shim = consul.shim("");
    let padded = |length: usize| r#"{"Name":"web"}"#.to_owned() + &" ".repeat(length - 14);
    for path in ["/v1/agent/service/register", "/v1/catalog/deregister"] {
        shim.put(path, padded((1 << 20) + 1))
            .is(413)
            .says("at most 1 MiB");
    }
    let mut chunked = shim
        .request("PUT", "/v1/agent/service/register")
        .with("Transfer-Encoding", "chunked");
    chunked.body = format!("200000\r\n{}\r\n0\r\n\r\n", padded(0x200000)).into();
    shim.send(&chunked).is(413);
    consul.has([]);
    shim.put("/v1/agent/service/register", padded(1 << 20)).ok();
    consul.has(["web"]);
}

#[test]
fn an_id_cannot_forge_a_log_line() {
    let consul = Consul::start();
    let shim = consul.shim("");
    let id = "a\x1b[2J\nERROR forged";
    consul.register_in_catalog("k8s-sync", [service(id, "web"), proxy("proxy", id, "web")]);
    shim.deregister_in_catalog("k8s-sync", id)
        .ok()
        .mentions("linked");
    shim.logs("forged");
    assert!(
        !shim.log().contains('\x1b') && !shim.log().contains("\nERROR"),
        "{}",
        shim.log()
    );
}
