//! What `sweep` and `purge` say when they cannot do what was meant.

use std::fs;
use std::process::Command;

use crate::support::*;

fn command(consul: &Consul, line: &str) -> Command {
    let mut command = shim_command();
    command
        .args(line.split(' '))
        .arg(format!("--upstream={}", consul.address));
    command
}

#[test]
fn a_selector_that_matches_nothing_does_not_pass_for_a_clean_result() {
    let consul = Consul::start();
    consul.register([service("web", "web")]);
    run(&mut command(&consul, "sweep --node n99 --check"))
        .exits(1)
        .says(r#"no node has the name "n99""#);
    assert_eq!(
        run(&mut command(
            &consul,
            "sweep --node server --service web --check"
        ))
        .exits(0)
        .stderr,
        ""
    );
    for (selector, warning) in [
        (
            "--service web --service wbe",
            r#"no selected instance has the service name "wbe""#,
        ),
        (
            "--tag blue",
            r#"no selected instance has the tags ["blue"]"#,
        ),
        ("--node-meta rack=9", "no node matches --node-meta"),
    ] {
        ["sweep", "purge"].iter().for_each(|it| {
            drop(
                run(&mut command(&consul, &format!("{it} {selector}")))
                    .exits(0)
                    .says(warning),
            )
        });
    }
}

#[test]
fn the_shims_own_file_lends_its_token_if_the_operator_gives_none() {
    let consul = Consul::with_acls();
    let (token, file) = (consul.path("token"), consul.path("shim.toml"));
    fs::write(
        &file,
        format!("fallback-token-file = {token:?}\ndry-run = true"),
    )
    .unwrap();
    let mut sweep = command(&consul, &format!("sweep --config {}", file.display()));
    run(&mut sweep)
        .exits(1)
        .says("going on without the shim's fallback token");
    fs::write(&token, consul.fallback_token().secret).unwrap();
    run(&mut sweep)
        .exits(0)
        .says("using the shim's fallback token");
    run(sweep.env("CONSUL_HTTP_TOKEN", consul.token_for("web").secret))
        .exits(1)
        .says("ACLs hide every node");
}

#[test]
fn an_agent_that_is_out_of_reach_or_dead_gets_the_advice_that_fits() {
    let consul = Consul::start();
    let mut worker = consul.join("worker", 2);
    worker.register([service("web", "web")]);
    worker.listen_on(consul.net.host(50));
    run(&mut command(&consul, "purge --node worker --apply"))
        .exits(1)
        .says("listens only on loopback");
    run(&mut command(&consul, "sweep --agents")).says("listens only on loopback");
    consul.crash(&mut worker);
    run(&mut command(&consul, "purge --node worker --apply"))
        .exits(0)
        .says("consul force-leave -prune worker");
}
