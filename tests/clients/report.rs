//! The report in headless Chromium. With `SCREENSHOTS` set to a directory, it leaves pictures there.

use std::path::Path;
use std::process::Command;

use crate::support::*;

const MARKUP: &str = "</script><img src=x onerror=\"document.title='run'\"><!--\u{202e}";

fn chromium(page: &Path, search: &str, flags: &[&str]) -> String {
    let profile = tempfile::tempdir().unwrap();
    let mut command = Command::new("chromium");
    command.args([
        "--headless",
        "--no-sandbox",
        "--disable-gpu",
        "--hide-scrollbars",
        "--disable-background-networking",
    ]);
    command.args([
        "--host-resolver-rules=MAP * ~NOTFOUND",
        &format!("--user-data-dir={}", profile.path().display()),
    ]);
    run(command
        .args(flags)
        .arg(format!("file://{}#q={search}", page.display())))
    .exits(0)
    .stdout
}

/// What its script has made, without the data and the script themselves.
fn shown(page: &Path, search: &str) -> String {
    let html = chromium(page, search, &["--dump-dom"]);
    html.split("<script").next().unwrap().to_owned()
}

fn take_pictures(page: &Path, name: &str) {
    let Ok(folder) = std::env::var("SCREENSHOTS") else {
        return;
    };
    for (view, size, theme) in [
        ("light", "1280,1500", 1),
        ("dark", "1280,1500", 0),
        ("phone", "500,2000", 0),
    ] {
        let flags = [
            format!("--screenshot={folder}/{name}-{view}.png"),
            format!("--window-size={size}"),
            format!("--blink-settings=preferredColorScheme={theme}"),
        ];
        chromium(page, "", &flags.each_ref().map(String::as_str));
    }
}

#[test]
fn it_shows_one_host_or_300_searches_them_and_keeps_text_as_text() {
    let consul = Consul::start();
    let (shim, mut app) = (consul.shim("--publish"), App::start(&consul.net));
    shim.register([app.service("web-1", "web"), service("odd", MARKUP)]);
    shim.sees(&[&app]);
    app.kill();
    shim.reaches(r#"ejected_instances{service="web"}"#, 1);
    shim.deregister("odd").ok();
    let page = shim.path("report.html");
    let write = |flags: &[&str]| {
        run(shim
            .command("report")
            .arg("--output")
            .arg(&page)
            .args(flags))
        .exits(0)
    };

    write(&[]);
    let html = shown(&page, "");
    assert!(
        html.contains("<b>1</b>ejected") && html.contains(">not-listening<"),
        "{html}"
    );
    assert!(
        html.contains("&lt;/script&gt;&lt;img src=x")
            && html.contains(r"\u{202e}")
            && !html.contains("<img"),
        "{html}"
    );
    let source = std::fs::read_to_string(&page).unwrap();
    assert!(source.contains("default-src 'none'") && !source.contains("://"));

    eventually("it has published", || {
        consul.try_get("/v1/kv/consul-shim/nodes/server").is_some()
    });
    let real = consul
        .get("/v1/kv/consul-shim/nodes/server?raw")
        .json()
        .and(json!({ "status": { "ejected": [], "suspects": [] } }));
    for hosts in [3, 300] {
        for host in 0..hosts - 1 {
            consul
                .put(
                    &format!("/v1/kv/consul-shim/nodes/worker-{host}"),
                    record_in_an_incident(&real, host),
                )
                .ok();
        }
        write(&["--fleet"]).says(&format!("Hosts: {hosts}."));
        let html = shown(&page, "");
        assert!(
            html.contains(&format!("<b>{hosts}</b>hosts"))
                && html.contains(">silent<")
                && html.contains("or it would go"),
            "{html}"
        );
        take_pictures(&page, &hosts.to_string());
    }
    for (search, found, not_found) in [
        ("WORKER-150", ">api-150<", ">worker-0<"),
        ("api-0", ">api-0<", ">api-150<"),
        ("checkout", ">checkout<", ">api<"),
    ] {
        let html = shown(&page, search);
        assert!(
            html.contains(found) && !html.contains(not_found),
            "{search}: {html}"
        );
    }
}
