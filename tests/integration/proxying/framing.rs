//! The shim and Consul find the same requests in a stream, and each caller gets its own reply.

use std::thread;

use crate::support::*;

also_without_the_relay!(
    plain_requests_are_relayed_before_and_after_a_register_on_one_connection,
    odd_but_legal_requests_get_consuls_own_replies,
    no_spelling_gets_a_deregister_past_the_repairs_or_a_write_past_the_allowed_networks,
    pipelined_requests_are_answered_in_order_whichever_path_each_takes,
    a_reply_that_its_caller_abandoned_reaches_no_other,
    whatever_frames_the_agents_reply_the_caller_gets_that_reply_alone,
);

const RELAYED: &str = "relayed_requests_total";

#[test]
fn plain_requests_are_relayed_before_and_after_a_register_on_one_connection() {
    let consul = Consul::start();
    let shim = consul.shim("");
    let client = shim.keep_alive();
    for id in ["a", "b"] {
        client.get("/v1/kv/none").is(404);
        client.register([service(id, "web").and(ttl_check("1h", "critical"))]);
        client
            .put(&format!("/v1/agent/check/pass/service:{id}"), "")
            .ok();
        client.put("/v1/kv/key", id).ok();
        client.deregister(id).ok();
    }
    assert_eq!(shim.metric(RELAYED), if RELAYS.get() { 6.0 } else { 0.0 });
    assert_eq!(
        shim.metric(r#"requests_total{route="pass",code="2xx"}"#),
        4.0
    );
    assert_eq!(
        shim.metric(r#"requests_total{route="pass",code="4xx"}"#),
        2.0
    );
    // The relay and hyper take turns on the same connections to the agent.
    assert!(shim.metric(r#"upstream_connections{state="idle"}"#) <= 6.0);
}

/// What a write has stored is read by the request after it.
const ODD_REQUESTS: &[&[u8]] = &[
    b"GET /v1/agent/services?filter=Service==\"web\" HTTP/1.1\r\nHost: a\r\n\r\n",
    b"GET /v1/agent/services?filter=Service==`web` HTTP/1.1\r\nHost: a\r\n\r\n",
    b"GET /v1/kv/caf\xe9?raw HTTP/1.1\r\nHost: a\r\n\r\n",
    b"GET /v1/kv/caf\xc3\xa9?raw HTTP/1.1\r\nHost: a\r\n\r\n",
    b"GET /v1/kv/a#b?raw HTTP/1.1\r\nHost: a\r\n\r\n",
    b"GET /v1/kv/<\"`{|\\^[]}>?raw&x=<\xff#> HTTP/1.1\r\nHost: a\r\n\r\n",
    b"GET /v1/kv/%zz HTTP/1.1\r\nHost: a\r\n\r\n",
    b"GET /v1//kv/../kv/key HTTP/1.1\r\nHost: a\r\n\r\n",
    b"GET /v1/kv/key?raw HTTP/1.1\nHost: a\n\n",
    b"GET /v1/kv/key?raw HTTP/1.1\r\nhOST:a\r\nX-A: \t b \r\nX-B:\r\nX-C: \xe9\r\n\r\n",
    b"GET /v1/kv/key?raw HTTP/1.1\r\nHost: a\r\nConnection: keep-alive\r\nContent-Length: 0\r\n\r\n",
    b"GET /v1/kv/key?raw HTTP/1.1\r\nHost: a\r\nConnection: close\r\n\r\n",
    b"GET /v1/kv/key?raw HTTP/1.1\r\nHost: a\r\nContent-Length: 5\r\n\r\nGET /",
    b"GET /v1/kv/key?raw HTTP/1.0\r\n\r\n",
    b"GET /v1/kv/key?raw HTTP/1.1\r\nHost: a\r\nConnection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AA\r\n\r\n",
    b"GET /v1/kv/large HTTP/1.1\r\nHost: a\r\nAccept-Encoding: gzip\r\n\r\n",
    b"HEAD /v1/kv/large HTTP/1.1\r\nHost: a\r\n\r\n",
    b"get /v1/kv/key HTTP/1.1\r\nHost: a\r\n\r\n",
    b"PUT /v1/kv/key HTTP/1.1\r\nHost: a\r\n\r\n",
    b"PUT /v1/kv/key HTTP/1.1\r\nHost: a\r\nContent-Length: 007\r\n\r\nGET /\r\n",
    b"PUT /v1/kv/key HTTP/1.1\r\nHost: a\r\nContent-Length: 2\r\nContent-Length: 2\r\n\r\nab",
    b"PUT /v1/kv/key HTTP/1.1\r\nHost: a\r\ncontent-length:  3 \r\n\r\nabc",
    b"PUT /v1/kv/key HTTP/1.1\r\nHost: a\r\nContent-Length: 4\r\nExpect: 100-continue\r\n\r\nabcd",
    b"PUT /v1/kv/key HTTP/1.1\r\nHost: a\r\nContent-Length: 1\r\nConnection: Upgrade\r\nUpgrade: h2c\r\n\r\nu",
    b"PUT /v1/kv/key HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: Chunked\r\n\r\n05;a=b\r\n0\r\n\r\n\r\n1 \r\nx\r\n0\r\nA: b\r\n\r\n",
];

/// The replies to a plain request, this one, and if the connection is still open, a read of the key.
fn conversation(api: &Api, request: &[u8], piece: usize) -> Vec<Message> {
    let mut connection = api.connect().unwrap();
    connection
        .exchange(&api.request("PUT", "/v1/kv/key").with_body("plain"))
        .unwrap()
        .ok();
    request
        .chunks(piece)
        .for_each(|it| connection.write(it).unwrap());
    let mut reply = Message::response(100, "");
    while reply.status() == 100 {
        reply = if request.starts_with(b"HEAD") {
            connection.read_head()
        } else {
            connection.read()
        }
        .unwrap();
    }
    // The shim keeps a caller's connection when Consul closes its own over a bad request.
    let next =
        (reply.status() != 400).then(|| connection.exchange(&api.request("GET", "/v1/kv/key?raw")));
    let is_index = |(name, _): &(String, String)| name == "x-consul-index";
    let mut replies = Vec::from_iter(
        [reply]
            .into_iter()
            .chain(next.and_then(Result::ok))
            .map(|it| it.essence()),
    );
    replies
        .iter_mut()
        .for_each(|it| it.headers.retain(|it| !is_index(it)));
    // Consul ends this reply by closing.
    replies
        .iter_mut()
        .filter(|it| it.status() == 400)
        .for_each(|it| *it = Message::response(400, ""));
    replies
}

#[test]
fn odd_but_legal_requests_get_consuls_own_replies() {
    let consul = Consul::start();
    consul.register([service("web", "web"), service("api", "api")]);
    for key in [
        "caf%E9",
        "caf%C3%A9",
        "a",
        "a%23b",
        "%3C%22%60%7B%7C%5C%5E%5B%5D%7D%3E",
    ] {
        consul.put(&format!("/v1/kv/{key}"), key).ok();
    }
    consul
        .put(
            "/v1/kv/large",
            String::from_iter((0..200_000).map(|_| fastrand::alphanumeric())),
        )
        .ok();
    let shim = consul.shim("");
    for request in ODD_REQUESTS {
        let direct = conversation(&consul, request, usize::MAX);
        for piece in [usize::MAX, 7, 1] {
            assert_eq!(
                conversation(&shim, request, piece),
                direct,
                "{}",
                request.escape_ascii()
            );
        }
    }
}

#[test]
fn no_spelling_gets_a_deregister_past_the_repairs_or_a_write_past_the_allowed_networks() {
    let consul = Consul::start();
    let shim = consul.shim(&format!("--allow-write-from {}/32", consul.net.host(101)));
    let [allowed, stranger] = [101, 102].map(|it| shim.from(consul.net.host(it)));
    let path = "/v1/agent/service/deregister/web";
    let targets = [
        path.to_owned(),
        format!("{path}?"),
        format!("{path}?x=\"#"),
        format!("{path}#"),
        format!("{path}/"),
        format!("/{path}"),
        format!("/x/..{path}"),
        format!("http://{}{path}", shim.address),
        "/%761%2Fagent/service/%64eregister%2f%77eb".to_owned(),
        path.replace("v1", "V1"),
    ];
    let mut removals = 0;
    for (method, target) in ["PUT", "put", "POST", "DELETE", "GET"]
        .iter()
        .flat_map(|m| targets.iter().map(move |t| (m, t)))
    {
        consul.register(pair("web"));
        let request = Message::request(method, target).with("X-HTTP-Method-Override", "PUT");
        let refusal = stranger.send(&request);
        assert!(
            *method == "GET" || refusal.text().contains("--allow-write-from"),
            "{request:?}"
        );
        consul.has(["web", "web-proxy"]);
        let reply = allowed.send(&request);
        let left = consul.services();
        assert!(
            left.len() == 2 || left.is_empty() && reply.summary().contains("linked"),
            "{request:?}: {left:?}"
        );
        removals += usize::from(left.is_empty());
    }
    assert_eq!(removals, 5);
}

#[test]
fn a_raw_number_sign_is_part_of_the_id() {
    let consul = Consul::start();
    consul.register([service("web", "web"), service("web#2", "web")]);
    consul
        .shim("")
        .put("/v1/agent/service/deregister/web#2", "")
        .ok();
    consul.has(["web"]);
}

#[test]
fn pipelined_requests_are_answered_in_order_whichever_path_each_takes() {
    let consul = Consul::start();
    let shim = consul.shim("");
    let round = |n: usize| {
        let mut chunked =
            Message::request("PUT", "/v1/kv/key").with("Transfer-Encoding", "chunked");
        chunked.body = format!("3\r\n{n:03}\r\n0\r\n\r\n\r\n").into();
        let register = shim.request("PUT", "/v1/agent/service/register");
        [
            (
                shim.request("PUT", "/v1/kv/key")
                    .with_body("x".repeat(n * 1000)),
                "true".to_owned(),
            ),
            (shim.request("GET", "/v1/kv/key?raw"), "x".repeat(n * 1000)),
            (
                register.with_body(service(&format!("web-{n}"), "web").to_string()),
                String::new(),
            ),
            (chunked, "true".to_owned()),
            (
                shim.request("GET", "/v1/kv/key?raw&x=\"\""),
                format!("{n:03}"),
            ),
            (shim.deregistration(&format!("web-{n}")), String::new()),
        ]
    };
    let (requests, expected): (Vec<_>, Vec<_>) = (1..=20).flat_map(round).unzip();
    let mut stream = std::net::TcpStream::connect(shim.address).unwrap();
    let mut connection = Connection::over(stream.try_clone().unwrap());
    thread::spawn(move || {
        std::io::Write::write_all(
            &mut stream,
            &Vec::from_iter(requests.iter().flat_map(Message::to_bytes)),
        )
        .unwrap();
        stream.shutdown(std::net::Shutdown::Write).unwrap();
    });
    expected
        .iter()
        .for_each(|body| assert_eq!(connection.read().unwrap().ok().text().trim(), body));
    assert!(connection.gets_closed());
    consul.has([]);
}

#[test]
fn a_reply_that_its_caller_abandoned_reaches_no_other() {
    let consul = Consul::with(json!({ "limits": { "http_max_conns_per_client": 1000 } }));
    let value = |key: usize| key.to_string().repeat([1, 5000, 400_000][key % 3]);
    (0..9).for_each(|key| drop(consul.put(&format!("/v1/kv/{key}"), value(key)).ok()));
    let shim = consul.shim("--address-per-caller=false");
    at_once(&shim, 9, 600, |api, n| {
        let other = format!("/v1/kv/{}?raw", (n + 1) % 9);
        match n % 4 {
            0 => drop(api.begin("GET", &other)),
            1 => drop(api.begin("GET", &other).read_head()),
            2 => drop(api.begin("GET", &format!("{other}&index=999999&wait=20ms"))),
            _ => drop(api.begin("HEAD", &other)),
        }
        assert!(api.get(&format!("/v1/kv/{}?raw", n % 9)).ok().text() == value(n % 9));
    });
}

#[test]
fn whatever_frames_the_agents_reply_the_caller_gets_that_reply_alone() {
    const REPLIES: [(&str, Option<&str>); 9] = [
        (
            "HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nabHTTP/1.1 200 OK\r\nContent-Length: 1\r\n\r\nx",
            Some("ab"),
        ),
        (
            "HTTP/1.1 103 Early Hints\r\n\r\nHTTP/1.1 200 OK\nContent-Length:2\n\nab",
            Some("ab"),
        ),
        (
            "HTTP/1.1 200 OK\r\nContent-Length: 9\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nab\r\n0\r\n\r\n",
            Some("ab"),
        ),
        (
            "HTTP/1.1 200 OK\r\nContent-Length: 2\r\nConnection: Content-Length\r\n\r\nab",
            Some("ab"),
        ),
        ("HTTP/1.1 204 No Content\r\n\r\nab", Some("")),
        ("HTTP/1.1 200 OK\r\nConnection: close\r\n\r\nab", Some("ab")),
        (
            "HTTP/1.1 200 OK\r\nContent-Length: 2\r\nContent-Length: 3\r\n\r\nabc",
            None,
        ),
        ("HTTP/1.1 200 OK\r\nA : b\r\n\r\n", None),
        ("SSH-2.0\r\n", None),
    ];
    let net = Net::new();
    let origin = Double::origin(&net, |it| {
        match it.request.target()[1..]
            .parse()
            .map(|n: usize| REPLIES[n].0)
        {
            Ok(reply) if reply.contains("close") => Reaction::Close(reply.into()),
            Ok(reply) => Reaction::Raw(reply.into()),
            Err(_) => Reaction::Answer(Message::response(200, "next")),
        }
    });
    let shim = Shim::new(&net, origin.address, "").started();
    let mut connection = shim.connect().unwrap();
    for (number, (sent, expected)) in REPLIES.into_iter().enumerate() {
        let reply = connection
            .exchange(&shim.request("GET", &format!("/{number}")))
            .unwrap();
        assert_eq!(
            (reply.status() != 502).then(|| reply.text()).as_deref(),
            expected,
            "{sent:?}"
        );
        assert_eq!(
            connection
                .exchange(&shim.request("GET", "/next"))
                .unwrap()
                .text(),
            "next",
            "{sent:?}"
        );
    }
}
