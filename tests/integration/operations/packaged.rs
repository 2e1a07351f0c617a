//! The commands of an installed package. `scripts/test-package` tries the package itself, under systemd.

use std::fs;
use std::process::Command;

use crate::support::*;

#[test]
fn installed_commands_find_the_services_settings() {
    let consul = Consul::with_acls();
    let shim = consul.shim("");
    shim.token(ROOT).register(pair("web"));
    shim.token(ROOT).deregister("web").ok();

    let root = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let path = |name: &str| {
        let path = root.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        path
    };
    // A copy that this process made would be busy while another test's child has it open.
    run(Command::new("cp")
        .arg(shim_command().get_program())
        .arg(path("usr/bin/consul-shim")))
    .exits(0);
    let settings = format!("listen = '{}'\nupstream = '127.0.0.1:1'\n", shim.address);
    fs::write(path("etc/consul-shim/consul-shim.toml"), settings).unwrap();
    let token = fs::read_to_string(shim.path("token")).unwrap();
    let variables = format!(
        "# A comment\nCONSUL_SHIM_UPSTREAM=\"{}\"\nCONSUL_SHIM_FALLBACK_TOKEN={token}",
        consul.address
    );
    fs::write(path("etc/default/consul-shim"), variables).unwrap();
    let installed = |line: &str| {
        let mut command = Command::new(path("usr/bin/consul-shim"));
        command.env_clear().args(line.split(' '));
        command
    };

    run(&mut installed("status")).exits(0).says("web-proxy");
    run(&mut installed("history")).exits(0).says("web-proxy");
    run(&mut installed("sweep"))
        .exits(0)
        .says("Nothing to remove");
    run(&mut installed("validate"))
        .exits(0)
        .says("The settings are valid");
    let report = run(&mut installed("doctor"))
        .exits(0)
        .says("a running shim listens on")
        .says("var/lib/consul-shim");
    assert!(!report.stdout.contains("warn"), "{}", report.stdout);

    let nowhere = consul.net.unused_address().to_string();
    run(installed("doctor").env("CONSUL_SHIM_UPSTREAM", &nowhere))
        .exits(1)
        .says(&nowhere);
    fs::write(path("own.toml"), format!("upstream = '{nowhere}'")).unwrap();
    run(installed("doctor --config").arg(path("own.toml")))
        .exits(1)
        .says(&nowhere);
}
