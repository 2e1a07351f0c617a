//! How the scripts find Consul.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::Command;

use crate::support::*;

/// The script, on a machine that has only the usual tools.
fn find_consul(home: &Path) -> Command {
    let bin = home.join("bin");
    if fs::create_dir(&bin).is_ok() {
        for tool in
            "bash dirname basename mkdir mktemp uname tr curl awk sha256sum cut unzip chmod mv rm"
                .split(' ')
        {
            let found = run(Command::new("sh").args(["-c", &format!("command -v {tool}")]))
                .exits(0)
                .stdout;
            symlink(found.trim(), bin.join(tool)).unwrap();
        }
    }
    let mut command = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/find-consul"));
    command
        .env_clear()
        .env("PATH", bin)
        .env("CONSUL_SHIM_TOOLS", home.join("tools"));
    command
}

/// An uncompressed archive of one empty file, `consul`.
fn archive() -> Vec<u8> {
    let entry = [&[0; 20][..], &[6, 0, 0, 0]].concat();
    let local = [b"PK\x03\x04\x0a\0", &entry[..], b"consul"].concat();
    let central = [b"PK\x01\x02\x0a\0\x0a\0", &entry[..], &[0; 14], b"consul"].concat();
    let end = [
        b"PK\x05\x06\0\0\0\0\x01\0\x01\0",
        &[
            central.len() as u8,
            0,
            0,
            0,
            local.len() as u8,
            0,
            0,
            0,
            0,
            0,
        ][..],
    ]
    .concat();
    [local, central, end].concat()
}

#[test]
fn a_release_is_installed_only_if_its_checksum_matches() {
    let (net, home) = (Net::new(), tempfile::tempdir().unwrap());
    fs::write(home.path().join("zip"), archive()).unwrap();
    let checksum =
        run(Command::new("sha256sum").arg(home.path().join("zip"))).stdout[..64].to_owned();
    let download = |checksum: String| {
        let releases = Double::origin(&net, move |it| match it.request.target() {
            "/1.0.0/consul_1.0.0_SHA256SUMS" => {
                let lines = ["amd64", "arm64"]
                    .map(|arch| format!("{checksum}  consul_1.0.0_linux_{arch}.zip\n"));
                Reaction::Answer(Message::response(200, &lines.concat()))
            }
            _ => Reaction::Answer(Message::response(200, "").with_body(archive())),
        });
        let url = format!("http://{}", releases.address);
        run(find_consul(home.path())
            .env("CONSUL_VERSION", "1.0.0")
            .env("CONSUL_RELEASES_URL", url))
    };
    download("0".repeat(64)).exits(1).says("checksum");
    assert_eq!(fs::read_dir(home.path().join("tools")).unwrap().count(), 0);
    let installed = home.path().join("tools/consul-1.0.0");
    assert_eq!(
        Path::new(download(checksum).exits(0).stdout.trim()),
        installed
    );
    assert!(installed.exists());
}

#[test]
fn the_variable_beats_the_path() {
    let home = tempfile::tempdir().unwrap();
    let mut command = find_consul(home.path());
    symlink("/bin/sh", home.path().join("bin/consul")).unwrap();
    run(&mut command).exits(0).says("/bin/consul");
    run(command.env("CONSUL_BIN", "/bin/sh"))
        .exits(0)
        .says("/bin/sh");
    run(command.env("CONSUL_BIN", "absent"))
        .exits(1)
        .says("CONSUL_BIN is absent");
}

#[test]
fn a_stated_version_is_given_or_the_script_fails() {
    let (net, home) = (Net::new(), tempfile::tempdir().unwrap());
    let (mut command, on_path) = (find_consul(home.path()), home.path().join("bin/consul"));
    symlink(consul_command().get_program(), &on_path).unwrap();
    let version = run(consul_command().arg("version"))
        .stdout
        .split_whitespace()
        .nth(1)
        .unwrap()
        .to_owned();
    command.env(
        "CONSUL_RELEASES_URL",
        format!("http://{}", net.unused_address()),
    );
    run(command.env("CONSUL_VERSION", &version))
        .exits(0)
        .says("/bin/consul");
    run(command.env("CONSUL_VERSION", "1.0.0"))
        .exits(1)
        .says("cannot download consul_1.0.0");
    run(command.env("CONSUL_BIN", on_path))
        .exits(1)
        .says(&format!("CONSUL_BIN is version {}", &version[1..]));
}
