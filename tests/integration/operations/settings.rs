//! Flags, variables and the configuration file.

use std::fs;
use std::process::Command;

use crate::support::*;

const EXAMPLE: &str = include_str!("../../../config/consul-shim.toml");

fn with_file(subcommand: &str, contents: impl AsRef<[u8]>) -> (Command, tempfile::TempDir) {
    let dir = tempfile::tempdir().unwrap();
    fs::write(dir.path().join("shim.toml"), contents).unwrap();
    let mut command = shim_command();
    command
        .current_dir(&dir)
        .args([subcommand, "--config", "shim.toml"])
        .env("HOME", dir.path());
    (command, dir)
}

fn flags_of_serve() -> Vec<String> {
    let help = run(shim_command().args(["serve", "--help"]))
        .exits(0)
        .stdout;
    let flags = help
        .lines()
        .filter_map(|line| line.strip_prefix("      --")?.split([' ', '[']).next());
    flags
        .filter(|flag| *flag != "config")
        .map(String::from)
        .collect()
}

#[test]
fn every_setting_has_a_variable_a_line_in_the_example_and_a_row_in_the_docs() {
    let (flags, help) = (
        flags_of_serve(),
        run(shim_command().args(["serve", "--help"])).stdout,
    );
    assert!(flags.len() > 30, "{flags:?}");
    for flag in flags {
        assert!(
            help.contains(&format!(
                "CONSUL_SHIM_{}",
                flag.to_uppercase().replace('-', "_")
            )),
            "{flag}"
        );
        assert!(EXAMPLE.contains(&format!("\n#{flag} = ")), "{flag}");
        assert!(
            include_str!("../../../docs/configuration.md").contains(&format!("`{flag}`")),
            "{flag}"
        );
    }
}

#[test]
fn the_example_loads_as_it_is_and_with_every_line_switched_on() {
    let net = Net::new();
    let switched_on = EXAMPLE.lines().map(|line| {
        line.strip_prefix('#')
            .filter(|it| it.starts_with(char::is_alphabetic))
            .unwrap_or(line)
    });
    for contents in [
        EXAMPLE.to_owned(),
        switched_on.collect::<Vec<_>>().join("\n"),
    ] {
        let (mut doctor, _dir) = with_file("doctor", contents);
        let report =
            run(doctor.args(["--json", "--upstream", &net.unused_address().to_string()])).json();
        assert_eq!(
            report["checks"][0],
            json!({ "check": "settings", "status": "ok", "detail": "consistent", "fix": null })
        );
    }
}

#[test]
fn flags_beat_variables_which_beat_the_file() {
    let net = Net::new();
    let [in_file, in_variable, in_flag] = [(); 3].map(|()| net.unused_address().to_string());
    let utf16: Vec<u8> = format!("\u{feff}upstream = '{in_file}'\r\n")
        .encode_utf16()
        .flat_map(u16::to_le_bytes)
        .collect();
    for contents in [
        format!("\u{feff}# Saved on Windows\r\nupstream = \"{in_file}\"\r\n").into_bytes(),
        utf16,
    ] {
        let (mut doctor, _dir) = with_file("doctor", contents);
        run(doctor
            .env("CONSUL_SHIM_UPSTREAM", "")
            .env("CONSUL_HTTP_ADDR", &in_flag))
        .says(&in_file);
        run(doctor.env("CONSUL_SHIM_UPSTREAM", &in_variable)).says(&in_variable);
        run(doctor.args(["--upstream", &in_flag])).says(&in_flag);
    }
    for (flags, expected) in [("", true), ("--dry-run=false", false)] {
        let (_, dir) = with_file("serve", "dry_run = true");
        let shim = Shim::new(&net, &in_file, flags)
            .variable("CONSUL_SHIM_CONFIG", dir.path().join("shim.toml"))
            .started();
        assert_eq!(shim.status()["dry_run"], expected);
    }
}

#[test]
fn a_bad_file_is_refused_with_the_key_the_line_and_what_was_expected() {
    for (line, problem) in [
        (
            "fanout = 'off'",
            "`fanout`: unknown key; expected `fan-out`",
        ),
        (
            "fan-out = 'some'",
            "`fan-out`: expected one of both, proxies, off",
        ),
        (
            "orphan-grace = 30",
            "`orphan-grace`: expected a duration with a unit",
        ),
        ("listen = ['8550']", "`listen`: expected HOST:PORT"),
        (
            "allow_write_from = ['10.0.0.0/33']",
            "`allow_write_from`: expected a network",
        ),
        ("dry-run = 'maybe'", "`dry-run`: expected true or false"),
        ("max-ledger = -1", "`max-ledger`: expected a whole number"),
        ("upstream = ['a', 'b']", "`upstream`: expected a string"),
        ("upstream = http://consul", "`upstream`: "),
        (
            "upstream =\u{a0}'consul:8500'",
            "`upstream`: expected a plain space",
        ),
        (
            "upstream = \u{201c}consul:8500\u{201d}",
            "`upstream`: expected straight quotes",
        ),
        (
            "[limits]",
            "`limits`: unknown key; expected every setting at the top level",
        ),
        (
            "fallback-token = 'hunter2'",
            "`fallback-token`: unknown key; expected `fallback-token-file`",
        ),
    ] {
        let (mut serve, _dir) = with_file(
            "serve",
            format!("# A comment\nlog-format = 'text'\n{line}\n"),
        );
        let refusal = run(&mut serve)
            .exits(1)
            .says(&format!("\"shim.toml\", line 3: {problem}"));
        assert!(!refusal.stderr.contains("hunter2"));
    }
}

#[test]
fn settings_that_cannot_work_are_refused_at_start() {
    let net = Net::new();
    let own = net.unused_address();
    for (flags, problem) in [
        (
            format!("--listen {own} --upstream http://{own}"),
            "is the shim itself",
        ),
        (
            format!(
                "--listen 127.0.0.1:{0} --upstream localhost:{0}",
                own.port()
            ),
            "is the shim itself",
        ),
        (
            "--listen unix://a.sock --upstream unix://a.sock".into(),
            "is the shim itself",
        ),
        ("--tls-cert cert.pem".into(), "must be set together"),
        ("--tls-cert cert.pem --tls-key key.pem".into(), "cert.pem"),
        ("--fallback-token hunter2".into(), "--fallback-token-file"),
        ("--fan-out sideways".into(), "both, proxies, off"),
    ] {
        let (mut serve, _dir) = with_file("serve", "");
        run(serve.args(flags.split(' '))).exits(1).says(problem);
    }
}

#[test]
fn the_state_directory_follows_systemd_and_xdg() {
    let net = Net::new();
    let (mut doctor, dir) = with_file("doctor", format!("upstream = '{}'", net.unused_address()));
    run(&mut doctor).says(&format!(
        "{}/.local/state/consul-shim",
        dir.path().display()
    ));
    run(doctor.env("XDG_STATE_HOME", dir.path().join("xdg"))).says("/xdg/consul-shim\"");
    run(doctor.env("STATE_DIRECTORY", "first:second")).says("\"first\"");
}

#[test]
fn holding_a_client_certificate_beyond_loopback_is_warned_of() {
    let (net, (cert, key)) = (Net::new(), Authority::new().issue());
    let doctor = |listen: &str| {
        let shim = Shim::new(&net, format!("https://{}", net.unused_address()), listen);
        run(&mut shim
            .variable("CONSUL_CLIENT_CERT", &cert)
            .variable("CONSUL_CLIENT_KEY", &key)
            .command("doctor"))
        .stdout
    };
    // `doctor` gives the same warnings as `serve`, and binds nothing.
    assert!(
        doctor("--listen 0.0.0.0:8550")
            .contains("listens beyond loopback and holds a client certificate")
    );
    assert!(!doctor("").contains("beyond loopback"));
}

#[test]
fn the_packaged_manual_and_completions_are_current() {
    for (extension, line) in [
        ("1", "manual"),
        ("bash", "completions bash"),
        ("zsh", "completions zsh"),
        ("fish", "completions fish"),
    ] {
        let packaged = fs::read_to_string(format!(
            "{}/config/generated/consul-shim.{extension}",
            env!("CARGO_MANIFEST_DIR")
        ));
        assert!(
            run(shim_command().args(line.split(' '))).exits(0).stdout == packaged.unwrap(),
            "run scripts/generate"
        );
    }
}

#[test]
fn an_error_names_its_variable_and_quotes_no_secret() {
    run(shim_command()
        .arg("serve")
        .env("CONSUL_HTTP_SSL_VERIFY", "perhaps"))
    .exits(1)
    .says("CONSUL_HTTP_SSL_VERIFY");
    let refused =
        run(shim_command().args(["serve", "--upstream=http://user:hunter2@localhost"])).exits(1);
    assert!(!refused.says("--upstream").stderr.contains("hunter2"));

    let (net, token) = (Net::new(), "0b5e7c3a-1111-2222-3333-444455556666");
    let shim = Shim::new(
        &net,
        net.unused_address(),
        &format!("--fallback-token-file {token}"),
    )
    .started();
    shim.logs("looks like a token");
    assert!(!shim.log().contains(token));
}
