//! The state directory: its bounds, and what happens when it is damaged or the disk fails.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;
use std::thread;

use rustix::process::{Pid, Resource, Rlimit, prlimit};

use crate::support::*;

#[test]
fn a_full_ledger_keeps_registers_flowing_and_vouches_for_no_more() {
    let consul = Consul::with_acls();
    let shim = consul.shim("--max-ledger 2");
    let token = consul.token_for("web");
    shim.token(&token)
        .register(["a", "b", "c"].map(|id| service(id, "web")));
    shim.logs("raise --max-ledger");
    assert_eq!(shim.metric(r#"store_overflows_total{table="ledger"}"#), 1.0);
    consul.revoke(&token);
    shim.token(&token).deregister("a").ok();
    shim.token(&token).deregister("c").is(403);
    consul.has(["b", "c"]);

    // An entry goes when its instance does, however it went.
    consul.deregister("b").ok();
    consul.deregister_in_catalog("server", "b").ok();
    shim.reaches("ledger_entries", 0);
}

#[test]
fn a_full_queue_says_so_and_keeps_what_it_has() {
    let mut consul = Consul::start();
    let shim = consul.shim("--max-pending 1");
    shim.register(["a", "b"].map(|id| service(id, "web")));
    consul.server.kill();
    shim.deregister("a").is(502).did("queued");
    shim.deregister("b").is(502).did("skipped=queue-full");
    consul.server.start();
    consul.comes_to_have(["b"]);
}

#[test]
fn a_full_memory_of_removals_forgets_the_oldest() {
    let consul = Consul::start();
    let shim = consul.shim("--max-recent 2");
    for id in ["a", "b", "c"] {
        shim.register([service(id, "web")]);
        shim.deregister(id).ok();
    }
    shim.deregister("a").did("skipped=not-found");
    shim.deregister("b").did("already-removed");
    shim.deregister("c").did("already-removed");
}

/// Every file of the state directory, with its contents.
fn files_of(shim: &Shim) -> BTreeMap<PathBuf, Vec<u8>> {
    let paths = fs::read_dir(shim.path("state"))
        .unwrap()
        .map(|entry| entry.unwrap().path());
    paths
        .map(|path| (path.clone(), fs::read(path).unwrap()))
        .collect()
}

#[track_caller]
fn proxies_and_repairs_from_memory(consul: &Consul, shim: &Shim, cause: &[&str]) {
    let health = shim.health();
    assert_eq!(
        (&health["status"], shim.metric("store_ok")),
        (&json!("degraded"), 0.0)
    );
    assert!(
        cause
            .iter()
            .all(|text| health["store"].as_str().unwrap().contains(text)),
        "{health}"
    );
    shim.get("/_shim/ready").ok();
    let token = consul.token_for("web");
    shim.token(&token).register(pair("web"));
    consul.revoke(&token);
    shim.token(&token)
        .deregister("web-proxy")
        .ok()
        .mentions("linked")
        .mentions("fallback-token");
    consul.has([]);
    run(&mut shim.command("history")).exits(0).says("web-proxy");
}

#[test]
fn a_shim_with_a_damaged_or_newer_state_proxies_and_leaves_the_files_as_they_are() {
    let consul = Consul::with_acls();
    let mut shim = consul.shim("");
    shim.stop();

    let file = shim.path("state/state.redb");
    let whole = fs::read(&file).unwrap();
    {
        let database = redb::Database::open(&file).unwrap();
        let transaction = database.begin_write().unwrap();
        let meta = redb::TableDefinition::<&[u8], &[u8]>::new("meta");
        transaction
            .open_table(meta)
            .unwrap()
            .insert(&b"format"[..], &b"99"[..])
            .unwrap();
        transaction.commit().unwrap();
    }
    let newer = fs::read(&file).unwrap();
    let mut flipped = whole.clone();
    let places: Vec<usize> = (0..whole.len())
        .filter(|at| whole[*at..].starts_with(b"hash-key"))
        .collect();
    places.into_iter().for_each(|at| flipped[at + 12] ^= 1);
    let log = shim.path("state/changes.log");
    let bad_row = |commit| {
        format!(
            "{}\n",
            json!({ "after_commit": commit, "writes": [{ "table": "records", "key": "k", "row": "[1]" }] })
        )
    };
    for (damaged, contents, advice) in [
        (&file, newer, "upgrade consul-shim"),
        (&file, flipped, "move it away"),
        (&file, whole[..whole.len() / 2].to_vec(), "move it away"),
        (&file, b"not a database".to_vec(), "move it away"),
        (&file, Vec::new(), "move it away"),
        (
            &log,
            (0..9).map(bad_row).collect::<String>().into(),
            "a record is unreadable",
        ),
        (
            &log,
            b"{\"after_comm#t\n{\"after_commit\":0,\"writes\":[]}\n".to_vec(),
            "line 1 is unreadable",
        ),
    ] {
        fs::write(&file, &whole).unwrap();
        fs::write(damaged, &contents).unwrap();
        let (before, name) = (files_of(&shim), damaged.to_str().unwrap());
        shim.start();
        proxies_and_repairs_from_memory(&consul, &shim, &[name, advice]);
        run(&mut shim.command("status"))
            .exits(0)
            .says("Degraded")
            .says(name);
        run(&mut shim.command("doctor"))
            .exits(1)
            .says(name)
            .says(advice);
        shim.stop();
        assert!(files_of(&shim) == before, "{name}: {advice}");
    }
    fs::remove_file(log).unwrap();
    assert_eq!(shim.started().health()["status"], "ok");
}

#[test]
fn a_shim_proxies_whatever_keeps_it_from_its_state_directory() {
    let consul = Consul::with_acls();
    let first = consul.shim("");
    run(&mut first.command("serve"))
        .exits(1)
        .says("another consul-shim is using")
        .says("cannot listen on");
    fs::write(consul.path("file"), "").unwrap();
    for (dir, cause) in [
        (first.path("state"), "another consul-shim"),
        (consul.path("file/state"), "Not a directory"),
    ] {
        let shim = consul.shim(&format!("--state-dir {}", dir.display()));
        proxies_and_repairs_from_memory(&consul, &shim, &[cause]);
    }
    run(&mut first.command("history")).says("No instance has left yet");

    let mut homeless = consul.unstarted_shim("");
    homeless
        .variables
        .retain(|(name, _)| name != "CONSUL_SHIM_STATE_DIR");
    proxies_and_repairs_from_memory(&consul, &homeless.started(), &["HOME is not set"]);
}

#[test]
fn a_shim_without_a_disk_queues_only_what_no_caller_takes_for_a_promise() {
    let mut consul = Consul::start();
    let mut worker = consul.join("worker", 2);
    fs::write(consul.path("file"), "").unwrap();
    let shim = consul.shim(&format!(
        "--forward-proxy --state-dir {}",
        consul.path("file/state").display()
    ));
    shim.register([service("web", "web")]);
    let mesos = shim.proxying_to(worker.address);
    mesos.register([service("task", "web")]);
    consul.crash(&mut worker);
    eventually("the caller is left to retry", || {
        let reply = mesos.deregister("task").is(502);
        reply.summary().contains("skipped=store-failed")
    });
    consul.server.kill();
    shim.deregister("web").is(502).did("queued");
    consul.server.start();
    consul.comes_to_have([]);
}

#[test]
fn a_disk_that_is_full_at_the_start_loses_nothing_and_is_used_when_it_has_room() {
    let consul = Consul::start();
    let mut shim = consul.shim("");
    // A kill leaves the latest register in the log, which the next start has to commit.
    eventually("the log has a register", || {
        shim.register([service("web", "web")]);
        shim.kill();
        let is_logged = fs::metadata(shim.path("state/changes.log")).unwrap().len() > 0;
        if !is_logged {
            shim.start();
        }
        is_logged
    });
    // The test's own log is a file too, so the limit has to spare it.
    fs::write(shim.path("shim.log"), "").unwrap();
    shim.start_as(&mut shim.command_after("ulimit -S -f 4"));
    assert_eq!(
        (&shim.health()["status"], shim.metric("ledger_entries")),
        (&json!("degraded"), 1.0)
    );
    limit_files(&shim, None);
    shim.reaches("store_ok", 1);
    shim.crash_and_restart();
    assert_eq!(
        (&shim.health()["status"], shim.metric("ledger_entries")),
        (&json!("ok"), 1.0)
    );
}

fn limit_files(shim: &Shim, current: Option<u64>) {
    prlimit(
        Pid::from_raw(shim.process().id() as i32),
        Resource::Fsize,
        Rlimit {
            current,
            maximum: None,
        },
    )
    .unwrap();
}

#[test]
fn settings_that_could_not_be_saved_are_saved_once_there_is_room() {
    let consul = Consul::start();
    let mut shim = consul.unstarted_shim("").started();
    let saved = shim.path("state/last-good.toml");
    eventually("the settings are saved", || saved.exists());
    limit_files(&shim, Some(1));
    shim.write_settings("dry-run = true");
    shim.process().signal(Signal::HUP);
    eventually("it names the problem", || {
        shim.health()["problems"]
            .to_string()
            .contains("cannot be saved")
    });
    limit_files(&shim, None);
    eventually("it is well again", || shim.health()["status"] == "ok");
    assert!(fs::read_to_string(saved).unwrap().contains("dry-run"));
}

/// A limit on file size fails every write as a full disk does, and takes no privileges.
#[test]
fn a_full_disk_stops_no_traffic_and_leaves_the_store_readable() {
    let mut consul = Consul::start();
    let mut shim = consul.shim("");
    shim.register([service("before", "web")]);
    shim.saves("before");

    limit_files(&shim, Some(4096));
    shim.register([service("during", "web"), service("refused", "web")]);
    shim.reaches("store_ok", 0);
    assert_eq!(shim.get("/_shim/health").ok().json()["status"], "degraded");
    shim.get("/_shim/ready").ok();
    shim.register(pair("web"));
    shim.deregister("web").ok().mentions("linked");
    consul.server.kill();
    shim.deregister("refused")
        .is(502)
        .did("skipped=store-failed");

    limit_files(&shim, None);
    shim.reaches("store_ok", 1);
    shim.deregister("during").is(502).did("queued");
    limit_files(&shim, Some(4096));
    shim.deregister("before")
        .is(502)
        .did("skipped=store-failed");
    shim.crash_and_restart();
    assert_eq!(
        (
            shim.metric("ledger_entries"),
            shim.metric("pending_removals")
        ),
        (3.0, 1.0)
    );
    consul.server.start();
    consul.comes_to_have(["before", "refused"]);
}

#[test]
fn a_kill_in_the_middle_of_writes_loses_nothing_that_was_acknowledged() {
    let mut consul = Consul::start();
    let mut shim = consul.shim("--max-pending 1000000");
    shim.saves("last-agent");
    consul.server.kill();
    let mut acknowledged = 0;
    for round in 0..12 {
        let api = shim.keep_alive();
        let writer = thread::spawn(move || {
            let replies = (0..).map_while(|n| {
                api.try_send(&api.deregistration(&format!("{round}-{n}")))
                    .ok()
            });
            replies.filter(|it| it.summary() == "queued").count()
        });
        // Each of these calls is a commit, so the kill mostly lands inside one.
        eventually("it is writing", || {
            shim.metric("pending_removals") > (acknowledged + 5) as f64
        });
        shim.kill();
        acknowledged += writer.join().unwrap();
        shim.start();
        assert!(shim.metric("pending_removals") >= acknowledged as f64);
    }
}

#[test]
fn what_is_kept_for_a_dead_member_expires_after_72_hours() {
    use redb::{Database, ReadableTable, TableDefinition};

    let consul = Consul::start();
    let mut worker = consul.join("worker", 2);
    let mut shim = consul.shim("--forward-proxy");
    let mesos = shim.proxying_to(worker.address);
    let hours = [71, 73];
    mesos.register(hours.map(|it| service(&format!("task-{it}"), "web")));
    consul.crash(&mut worker);
    for hours in hours {
        eventually("it is accepted", || {
            mesos.deregister(&format!("task-{hours}")).status() == 200
        });
    }
    shim.stop();

    let database = Database::open(shim.path("state/state.redb")).unwrap();
    let transaction = database.begin_write().unwrap();
    {
        let mut table = transaction
            .open_table(TableDefinition::<&[u8], &[u8]>::new("records"))
            .unwrap();
        let rows = table
            .iter()
            .unwrap()
            .flatten()
            .map(|(key, row)| (key.value().to_vec(), row.value().to_vec()));
        for ((key, row), hours) in Vec::from_iter(rows).into_iter().zip(hours) {
            let mut row: Value = serde_json::from_slice(&row).unwrap();
            for (part, field) in [
                ("removal", "recorded_at"),
                ("ledger", "registered_at"),
                ("ledger", "unconfirmed_since"),
            ] {
                row[1][part][field] = json!(jiff::Timestamp::now() - secs(hours * 3600));
            }
            table.insert(&key[..], row.to_string().as_bytes()).unwrap();
        }
    }
    transaction.commit().unwrap();
    drop(database);

    shim.start();
    shim.logs("expired");
    assert_eq!(shim.metric("pending_removals"), 1.0);
    assert_eq!(shim.status()["pending"][0]["id"], "task-71");
    // Other nodes' entries are looked at once a minute.
    eventually_within(PATIENCE * 2, "one entry is left", || {
        shim.metric("ledger_entries") == 1.0
    });
}

#[test]
fn a_removal_that_was_cancelled_while_the_disk_failed_spares_the_live_instance_after_a_restart() {
    let consul = Consul::start();
    let (double, app) = (
        Double::to(&consul.net, consul.address),
        App::start(&consul.net),
    );
    let mut shim = consul.shim_for(double.address, "").identified();
    shim.register([app.service("web", "web")]);
    let only_registers =
        |exchange: &Exchange| match exchange.is("PUT", "/v1/agent/service/register") {
            true => exchange.pass(),
            false => Reaction::Reset,
        };
    double.script(only_registers);
    shim.deregister("web").is(502).did("queued");
    limit_files(&shim, Some(1));
    shim.register([app.service("web", "web")]);
    shim.reaches("store_ok", 0);
    shim.crash_and_restart();
    assert_eq!(shim.metric("pending_removals"), 1.0);
    double.heal();
    shim.reaches("pending_removals", 0);
    consul.has(["web"]);
}
