//! What `docs/architecture.md` says of the source.

use std::collections::BTreeMap;
use std::fs;

/// The files of one folder of `src/`, by name, without their comments and their tests.
fn files(folder: &str) -> BTreeMap<String, String> {
    let entries = fs::read_dir(format!("{}/src/{folder}", env!("CARGO_MANIFEST_DIR"))).unwrap();
    let read = |path: std::path::PathBuf| {
        let text = fs::read_to_string(&path).ok()?;
        let code = text
            .split("#[cfg(test)]\nmod tests")
            .next()?
            .lines()
            .filter(|it| !it.trim_start().starts_with("//"));
        Some((
            path.file_stem()?.to_str()?.to_owned(),
            code.collect::<Vec<_>>().join("\n"),
        ))
    };
    entries
        .filter_map(|entry| read(entry.unwrap().path()))
        .collect()
}

fn words(code: &str) -> impl Iterator<Item = &str> {
    code.split(|it: char| !it.is_alphanumeric() && it != '_')
}

#[test]
fn the_rules_know_nothing_of_tokio_http_clocks_or_the_disk() {
    let impure = [
        "async",
        "await",
        "tokio",
        "tower",
        "http",
        "hyper",
        "Client",
        "Reply",
        "Instant",
        "SystemTime",
        "Clock",
        "fs",
        "redb",
        "Store",
        "Mutex",
        "tracing",
        "fastrand",
        "engine",
        "cluster",
        "triggers",
        "upstream",
    ];
    // This leaves out the folder `scene`, the tests' stand-in for Consul.
    let files = files("rules");
    assert!(files.len() > 20);
    for (name, code) in files {
        let code = code.split('"').step_by(2).collect::<String>();
        assert_eq!(
            words(&code).find(|it| impure.contains(it)),
            None,
            "rules/{name}.rs"
        );
        assert!(!code.contains("::now("), "rules/{name}.rs");
    }
}

#[test]
fn only_the_engine_sends_a_removal() {
    let senders = [
        "deregister_at_agent",
        "add_failing_check",
        "deregister_in_catalog",
        "remove_unchanged",
        "remove_if_unchanged",
    ];
    let sends = |folder: &&str| {
        files(folder)
            .values()
            .any(|code| words(code).any(|it| senders.contains(&it)))
    };
    let folders = [
        "cli",
        "cli/clear",
        "cli/doctor",
        "cluster",
        "engine",
        "proxy",
        "proxy/http1",
        "rules",
        "triggers",
        "triggers/commands",
        "triggers/reaper",
    ];
    assert_eq!(
        folders.into_iter().filter(sends).collect::<Vec<_>>(),
        ["engine"]
    );
}

#[test]
fn the_files_of_proxy_and_config_import_each_other_in_no_circle() {
    for folder in ["proxy", "proxy/http1", "config"] {
        let mut left = files(folder);
        left.remove("mod");
        let imports = |code: &str, name: &str| {
            let mut statements = code
                .split("use super::")
                .skip(1)
                .map(|it| it.split(';').next().unwrap());
            statements.any(|it| words(it).any(|word| word == name))
        };
        while let Some(leaf) = left
            .iter()
            .find(|(_, code)| left.keys().all(|name| !imports(code, name)))
        {
            left.remove(&leaf.0.clone());
        }
        assert_eq!(left.keys().next(), None, "in {folder}: {:?}", left.keys());
    }
}
