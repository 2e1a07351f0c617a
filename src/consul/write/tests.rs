use super::*;
use crate::model::build::{id, proxy, service};

fn services(body: impl AsRef<[u8]>) -> Option<Vec<Instance>> {
    let read = Registration::read(&Route::RegisterService, body.as_ref())?;
    Some(read.services.into_iter().map(|it| it.instance).collect())
}

#[test]
fn the_id_is_the_rest_of_the_path_decoded_once() {
    let route = Route::of("/v1/agent/service/%64eregister/a/b+c%20%2541");
    assert_eq!(
        route,
        Some(Route::Deregister(Kind::Service, id("a/b+c %41")))
    );
    for rest in ["", "%zz", "%ff"] {
        assert_eq!(
            Route::of(&format!("/v1/agent/service/deregister/{rest}")),
            None
        );
    }
    assert_eq!(Route::of("/v1/kv/v1/catalog/deregister"), None);
}

#[test]
fn bodies_are_read_by_gos_rules() {
    for (body, expected) in [
        (r#"{"Name":"web"}"#, service("web", "web")),
        (
            r#"{"Name":"w","ports":[{"Port":1},{"port":2,"default":true}]}"#,
            Instance {
                port: 2,
                ..service("w", "w")
            },
        ),
        (
            r#"{"name":"a","NAME":"web","iD":"x"} trailing"#,
            service("x", "web"),
        ),
        (
            r#"{"Name":"web","Name":null,"Meta":{"k":"\ud800"}}"#,
            service("web", "web"),
        ),
        (
            r#"{"N\u0061me":"web","Connect":{"SidecarService":{}},"Connect":null}"#,
            service("web", "web"),
        ),
        (
            r#"{"ID":"p","Name":"proxy","\u212aind":"connect-proxy",
                "Proxy":{"de\u017ftination_service_id":"d"},"proxy":{"DestinationServiceName":"web"}}"#,
            proxy("p", "d", "web"),
        ),
    ] {
        assert_eq!(services(body), Some(vec![expected]), "{body}");
    }
    let mended = "a\u{fffd}\u{fffd}";
    assert_eq!(
        services(b"{\"Name\":\"a\xe2\x82\"}"),
        Some(vec![service(mended, mended)])
    );
}

#[test]
fn what_consul_would_refuse_is_not_read() {
    for body in [
        "",
        "[]",
        "{}",
        "{",
        r#"{"Name":1}"#,
        r#"{"Name":"a","Port":"80"}"#,
        "\u{feff}{\"Name\":\"a\"}",
    ] {
        assert_eq!(services(body), None, "{body}");
    }
}

#[test]
fn a_nested_sidecar_gets_the_agents_defaults_and_keeps_its_own_token() {
    let body =
        br#"{"ID":"w","Name":"web","Address":"h","Connect":{"sidecar_service":{"Token":"t"}}}"#;
    let sidecar = Registration::read(&Route::RegisterService, body)
        .unwrap()
        .services
        .remove(1);
    let expected = Instance {
        name: "web-sidecar-proxy".into(),
        address: "h".into(),
        ..proxy("w-sidecar-proxy", "w", "web")
    };
    assert_eq!(sidecar.instance, expected);
    assert_eq!(sidecar.token.unwrap().expose(), b"t");
}

#[test]
fn each_check_gets_the_time_it_needs_to_show_its_true_state() {
    let body = br#"{"Name":"w","Check":{"TTL":"1m30s"},"Checks":[
        {"Interval":"1.5s"},{"CheckID":"c","Interval":2000000000,"Timeout":"500ms","SuccessBeforePassing":3}]}"#;
    let checks = Registration::read(&Route::RegisterService, body)
        .unwrap()
        .services
        .remove(0)
        .checks;
    let check_settle_times = settle_times(&checks);
    let millis: Vec<_> = check_settle_times
        .iter()
        .map(|(id, settle_time)| (id.as_str(), settle_time.as_millis()))
        .collect();
    assert_eq!(
        millis,
        [("c", 6500), ("service:w:1", 90_000), ("service:w:2", 1500)]
    );
}

#[test]
fn a_catalog_deregister_without_an_id_is_about_the_whole_node() {
    let subject = |body: &str| CatalogDeregistration::read(body.as_bytes()).map(|it| it.subject);
    assert_eq!(
        subject(r#"{"Node":"n","ServiceID":"","CheckID":null}"#),
        Some(None)
    );
    assert_eq!(
        subject(r#"{"node":"n","checkid":"c","serviceid":"s"}"#),
        Some(Some((Kind::Service, id("s"))))
    );
    assert_eq!(
        subject(r#"{"Node":"n","ServiceID":"s","PeerName":"other"}"#),
        None
    );
}

#[test]
fn any_field_of_a_check_that_is_not_known_to_be_plain_may_hold_a_secret() {
    for (more, expected) in [
        (r#""Check":{"TTL":"5s","Notes":"x"}"#, false),
        (r#""Check":{"http":"http://web/up","interval":"1s"}"#, false),
        (r#""Token":"x""#, false),
        (
            r#""Check":{"HTTP":"http://user:x@web/","Interval":"1s"}"#,
            true,
        ),
        (
            r#""Check":{"HTTP":"http://web/?key=x","Interval":"1s"}"#,
            true,
        ),
        (
            r#""Check":{"HTTP":"http://web/","header":{"Key":["x"]}}"#,
            true,
        ),
        (
            r#""Checks":[{"TTL":"5s"},{"HTTP":"http://web/","Body":"x"}]"#,
            true,
        ),
        (
            r#""Check":{"Args":["check","--key=x"],"Interval":"1s"}"#,
            true,
        ),
        (r#""Check":{"TTL":"5s","YetToBeInvented":"x"}"#, true),
        (r#""Connect":{"SidecarService":{"Token":"x"}}"#, true),
    ] {
        let body = format!(r#"{{"Name":"web",{more}}}"#);
        let read = Registration::read(&Route::RegisterService, body.as_bytes()).unwrap();
        let bodies = || {
            read.services.iter().map(|it| Body {
                checks: it.checks.clone(),
                ..it.body.clone()
            })
        };
        assert_eq!(
            bodies().any(|it| it.may_hold_a_secret()),
            expected,
            "{more}"
        );
        assert!(
            expected || bodies().all(|it| !it.service.0.contains("Token")),
            "{more}"
        );
    }
}
