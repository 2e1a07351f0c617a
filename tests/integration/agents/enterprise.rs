//! Namespaces and partitions, behind a double that joins three real clusters as Consul Enterprise would.

use crate::support::*;

const WRITES: &str = r#"node_prefix "" { policy = "write" } service_prefix "" { policy = "write" } agent_prefix "" { policy = "read" }"#;

fn deregister(api: &Api, id: &str, query: &str) -> Message {
    api.put(&format!("/v1/agent/service/deregister/{id}?{query}"), "")
}

#[test]
fn a_repair_stays_in_the_namespace_of_its_call_however_that_is_given() {
    let consul = Enterprise::start();
    let Enterprise { default, team, .. } = &consul;
    let shim = consul.shim(&[default, team], "").started();
    let operator = shim.token(consul.issue((PARTITION, "default"), WRITES, &[default, team]));
    let member = shim.token(consul.issue((PARTITION, "team"), WRITES, &[team]));
    default.register(pair("web"));
    let by_header = operator
        .deregistration("web")
        .with("X-Consul-Namespace", "team");
    let calls: [&dyn Fn() -> Message; 4] = [
        &|| deregister(&operator, "web", "ns=team"),
        &|| deregister(&operator, "web", "namespace=team&ap=edge"),
        &|| operator.send(&by_header),
        &|| member.deregister("web"),
    ];
    for call in calls {
        team.register(pair("web"));
        call().ok().mentions("linked");
        team.has([]);
        default.has(["web", "web-proxy"]);
    }
}

#[test]
fn every_spelling_of_a_scope_is_one_key() {
    let consul = Enterprise::start();
    let Enterprise { default, team, .. } = &consul;
    let mut shim = consul.shim(&[default, team], "").started();
    for (home, cluster, at_register, at_deregister) in [
        ("default", default, "", "ns=default&partition=edge"),
        (
            "default",
            default,
            "ns=default&ap=edge",
            "namespace=default",
        ),
        ("team", team, "", ""),
        ("team", team, "", "namespace=team"),
    ] {
        let token = consul.issue((PARTITION, home), WRITES, &[cluster]);
        shim.token(&token)
            .put(
                &format!("/v1/agent/service/register?{at_register}"),
                service("web", "web"),
            )
            .ok();
        consul.revoke(&token);
        let reply = deregister(&shim.token(&token), "web", at_deregister);
        assert_eq!(
            reply.status(),
            200,
            "{home} {at_register} {at_deregister} {reply:?}"
        );
        cluster.has([]);
    }

    // After a restart, nothing says which namespace a dead token was in.
    let token = consul.issue((PARTITION, "team"), WRITES, &[team]);
    shim.token(&token).register([service("api", "api")]);
    default.register([service("api", "api")]);
    consul.revoke(&token);
    shim.crash_and_restart();
    shim.token(&token)
        .deregister("api")
        .is(403)
        .did("skipped=implicit-namespace");
    deregister(&shim.token(&token), "api", "ns=team")
        .ok()
        .mentions("fallback-token");
    team.has([]);
    default.has(["api"]);
}

#[test]
fn the_catalog_defaults_to_the_tokens_partition_and_the_agent_to_its_own() {
    let consul = Enterprise::start();
    let Enterprise {
        default,
        team,
        other_partition,
        ..
    } = &consul;
    let shim = consul.shim(&[default, team], "").started();
    let caller =
        shim.token(consul.issue(("default", "default"), WRITES, &[default, other_partition]));
    [default, other_partition]
        .iter()
        .for_each(|it| it.register_in_catalog("k8s", pair("web")));
    caller
        .deregister_in_catalog("k8s", "web")
        .ok()
        .did("linked, catalog");
    assert_eq!(
        (default.rows("k8s").len(), other_partition.rows("k8s").len()),
        (2, 0)
    );

    other_partition.register_in_catalog("k8s", pair("web"));
    caller.deregister("web").ok().did("linked, catalog");
    assert_eq!(
        (default.rows("k8s").len(), other_partition.rows("k8s").len()),
        (0, 2)
    );
}

#[test]
fn the_watcher_sees_every_namespace() {
    let consul = Enterprise::start();
    let Enterprise { default, team, .. } = &consul;
    [default, team]
        .iter()
        .for_each(|it| it.register(pair("web")));
    let shim = consul.shim(&[default, team], "--orphan-grace 1s").started();
    shim.saves(r#""namespace":"team""#);
    team.deregister("web-proxy").ok();
    team.comes_to_have([]);
    default.has(["web", "web-proxy"]);
}

#[test]
fn purge_takes_one_namespace_and_a_node_only_when_all_are_empty() {
    let consul = Enterprise::start();
    let Enterprise {
        default,
        team,
        other_partition,
        ..
    } = &consul;
    [default, team, other_partition]
        .iter()
        .for_each(|it| it.register_in_catalog("k8s", [service("web", "web")]));
    let [narrow, wide] = [&[default][..], &[default, team]]
        .map(|it| consul.issue((PARTITION, "default"), WRITES, it));
    let command = |token: &str, line: &str| {
        let mut command = shim_command();
        command
            .args(line.split(' '))
            .arg(format!("--upstream={}", consul.double.address))
            .env("CONSUL_HTTP_TOKEN", token);
        command
    };
    run(&mut command(&narrow, "purge --node=k8s --apply"))
        .exits(0)
        .says("no node is removed");
    run(&mut command(&wide, "purge --node=k8s --apply"))
        .exits(0)
        .says("instances in other namespaces");
    assert_eq!((default.rows("k8s").len(), team.rows("k8s").len()), (0, 1));
    run(command(&wide, "purge --node=k8s --apply").env("CONSUL_NAMESPACE", "team"))
        .exits(0)
        .says("2 removed");
    assert_eq!(
        [default, team].map(|it| it.nodes()),
        [["server"], ["server"]]
    );

    [default, team]
        .iter()
        .for_each(|it| it.register([proxy("orphan", "web", "web")]));
    run(&mut command(&wide, "sweep --namespace=team --apply"))
        .exits(0)
        .says(r#"any namespace but "team""#);
    team.has([]);
    default.has(["orphan"]);
    assert_eq!(other_partition.rows("k8s"), ["web"]);
    run(&mut command(
        ROOT,
        "purge --service=web --partition=default --apply",
    ))
    .exits(0)
    .says("1 removed");
    assert_eq!(other_partition.rows("k8s"), NOTHING);
}

#[test]
fn doctor_says_whether_the_fallback_token_covers_every_namespace() {
    let consul = Enterprise::start();
    let doctor = |within: &[&Consul]| run(&mut consul.shim(within, "").command("doctor")).exits(0);
    doctor(&[&consul.default]).says("fallback-policy-enterprise.hcl");
    doctor(&[&consul.default, &consul.team]).says("covers all of them");
}

#[test]
fn the_community_edition_has_no_namespaces() {
    let consul = Consul::start();
    consul.register(pair("web"));
    let mut purge = shim_command();
    purge.args([
        "purge",
        "--service=web",
        "--upstream",
        &consul.address.to_string(),
    ]);
    run(purge.env("CONSUL_NAMESPACE", "team"))
        .exits(1)
        .says("need Consul Enterprise");
    run(purge
        .env("CONSUL_NAMESPACE", "default")
        .env("CONSUL_PARTITION", ""))
    .exits(0)
    .says("2 planned");
    // It ignores these two.
    deregister(&consul.shim(""), "web", "namespace=team&ap=edge")
        .ok()
        .mentions("linked");
    consul.has([]);
}

#[test]
fn every_spelling_is_one_key_although_no_token_may_ask_the_agent_what_it_is() {
    let consul = Enterprise::start();
    let team = &consul.team;
    let shim = Shim::new(&consul.default.net, consul.double.address, "").started();
    shim.logs("the fallback token is missing");
    let rules = r#"service_prefix "" { policy = "write" }"#;
    let member = shim.token(consul.issue((PARTITION, "team"), rules, &[team]));
    member.register([service("web", "web")]);
    deregister(&member, "web", "ns=team").ok();
    team.has([]);
    member.deregister("web").ok().mentions("already-removed");
}
