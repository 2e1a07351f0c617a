use std::collections::BTreeMap;
use std::fs;

use jiff::SignedDuration;
use serde_json::Value;

use super::*;
use crate::body::{Body, CheckBody, Fields, Place};
use crate::clock::Moment;
use crate::model::Listener;
use crate::model::build::{id, key, proxy, service};
use crate::model::{Instance, Key, Kind, Scope};

const LIMITS: Limits = Limits {
    ledger: 9,
    pending: 9,
    recent: 9,
    definition_bytes: 1 << 20,
};
const TINY: Limits = Limits {
    ledger: 1,
    pending: 1,
    recent: 1,
    definition_bytes: 1 << 20,
};
/// Each was written by the first version that had its format. Never regenerate one: a new format gets a new file.
const FORMATS: [&[u8]; 3] = [
    include_bytes!("../../tests/fixtures/format-1.redb"),
    include_bytes!("../../tests/fixtures/format-2.redb"),
    include_bytes!("../../tests/fixtures/format-3.redb"),
];

fn state(presence: Presence, since: Moment) -> Edit {
    Edit::State(Some(InstanceState::new(
        presence,
        since,
        Some(&"Node".into()),
    )))
}

fn defined(name: &str, check_fields: &str, may_hold_a_secret: bool) -> Definition {
    let check = CheckBody {
        id: id(&format!("service:{name}")),
        fields: Fields(check_fields.into()),
        settle_time: Some(Duration::from_secs(5)),
        reap_after: Some(Duration::from_secs(60)),
        may_hold_a_secret,
    };
    let body = Body {
        service: Fields(format!(r#""Name":"{name}","#).into()),
        checks: vec![check],
        ..Body::default()
    };
    Definition::new(
        service(name, name),
        vec!["tag".into()],
        Place::Agent,
        body,
        Moment::default(),
    )
}

/// One of everything, as the fixtures have it.
fn fill(store: &Store, format: usize) {
    let at: Moment = serde_json::from_str(r#""2026-01-02T03:04:05Z""#).unwrap();
    let (fingerprint, here) = (store.fingerprint(&[b"token"]), |text: &str| {
        Key::watched(&id(text))
    });
    let (token, web) = (
        Some(fingerprint),
        Edit::Instance(service("web", "web"), SeenAt::Agent),
    );
    let entry = Edit::Ledger(Some(LedgerEntry {
        first_registered_at: None,
        registered_from: None,
        has_listened: false,
        token,
        at_agent: true,
        check_settle_times: BTreeMap::from([(
            "service:web".to_owned(),
            Duration::from_millis(1500),
        )]),
        registered_at: at,
        unconfirmed_since: Some(at),
    }));
    let scope = Scope {
        datacenter: Some("dc2".into()),
        partition: Some("p".into()),
        namespace: Some("team".into()),
    };
    let check = Key {
        scope,
        kind: Kind::Check,
        ..key("Node", "web")
    };
    let queued = |key: Key, stage: Stage, takes_links: bool, proof: Proof| {
        let (since_format_2, since_format_3) = (
            matches!(stage, Stage::Unconfirmed | Stage::LeftCatalog),
            stage == Stage::LeftCatalog,
        );
        let removal = QueuedRemoval {
            stage,
            takes_links,
            follows: None,
            removed_links: Vec::new(),
            other_instance: since_format_3.then(|| service("e", "old")),
            registered_as: None,
            node_id: "id".into(),
            proof,
            token,
            owner: token.filter(|_| since_format_3),
            recorded_at: at,
            acknowledged: since_format_2,
            node_was_chosen: since_format_2,
            was_begun: since_format_3,
            met_reload: false,
            may_be_cancelled: since_format_3,
            sender: None,
        };
        vec![
            Edit::Instance(service(key.id.as_str(), "web"), SeenAt::Agent).of(&key),
            Edit::Removal(Some(removal.into())).of(&key),
        ]
    };
    let agent = LastAgent {
        allows_writes_from: None,
        node: "Node".into(),
        node_id: "id".into(),
        datacenter: "dc1".into(),
        partition: None,
        enterprise: false,
        acls: true,
    };
    let in_format_1 = [
        vec![web.clone().of(&check), entry.clone().of(&check)],
        [web, entry, state(Presence::Present, at)]
            .map(|edit| edit.of(&here("web")))
            .into(),
        queued(here("a"), Stage::LeftAgent, false, Proof::Accepted),
        queued(here("b"), Stage::Unsent, false, Proof::Ledger),
        queued(here("c"), Stage::Unsent, true, Proof::AclsOff),
        [
            Edit::Instance(proxy("p", "web", "web"), SeenAt::Agent),
            state(Presence::Present, Moment::default()),
            Edit::WatchLink(true),
        ]
        .map(|edit| edit.of(&here("p")))
        .into(),
        vec![state(Presence::Removed { links_done: true }, at).of(&here("é/x"))],
        vec![
            Change::Lease(
                here("web"),
                Some(Lease {
                    owners: vec![(fingerprint, at)],
                }),
            ),
            Change::LastAgent(agent),
        ],
    ];
    let in_format_2 = [
        queued(
            key("Other", "d"),
            Stage::Unconfirmed,
            false,
            Proof::CallersToken,
        ),
        vec![
            state(Presence::Vanished, at).of(&here("a")),
            state(Presence::MaybeRemoved, at).of(&key("Other", "b")),
            state(Presence::RemovedFromCatalog, at).of(&key("Other", "d")),
        ],
    ];
    let ejection = Ejection {
        cause: EjectionCause::NotListening("10.0.0.1:80".into()),
        since: at,
        token,
        is_in_place: true,
        is_suspended: false,
    };
    let port = OpenPort {
        listener: Listener {
            inode: 7,
            user: 1000,
        },
        services: ["web".into()].into(),
        displaced: [("old".into(), at)].into(),
        closed_at: Some(at),
        handover: Some(Handover {
            former: ["old".into()].into(),
            closed_at: at,
            opened_at: at,
            newcomer_since: Some(at),
            is_new_user: true,
            is_unclaimed: false,
        }),
        used_at: at,
    };
    let restore = Restore {
        at,
        occasion: Occasion::Heartbeat,
        stage: RestoreStage::Sent,
        borrowed_token: token,
        unanswered_at: Some(at),
    };
    let definition = Definition {
        since: at,
        registrant: token,
        maintenance: Some("why".into()),
        is_node_drained: true,
        checks_on_agent: Some(["added".to_owned()].into()),
        critical_since: Some(at),
        is_withdrawn: true,
        absence: Some(Absence::new(at, AbsenceCause::Linked(id("p")))),
        restore: Some(restore.into()),
        ..defined("web", r#""TTL":"5s","#, false)
    };
    let in_format_3 = [
        queued(key("Other", "e"), Stage::LeftCatalog, true, Proof::Accepted),
        vec![
            Edit::Tags(vec!["tag".into()]).of(&here("web")),
            Change::ClockLead(SignedDuration::from_hours(-1)),
            Edit::Ejection(Some(ejection.into())).of(&here("web")),
            Edit::Unanswered(vec![Unanswered {
                sent_at: at,
                follows: Some(id("p")),
            }])
            .of(&here("web")),
            Change::Port(here("10.0.0.1:80"), Some(port)),
            definition.of(&here("web")),
        ],
    ];
    let changes = [
        in_format_1.concat(),
        in_format_2.concat(),
        in_format_3.concat(),
    ];
    assert_eq!(store.tables().apply(changes[..format].concat()), []);
}

fn contents(store: &Store) -> Value {
    let all = store.tables();
    let (records, leases) = (
        Vec::from_iter(all.records.iter()),
        Vec::from_iter(all.leases.iter()),
    );
    let (ports, definitions) = (
        Vec::from_iter(all.ports.iter()),
        Vec::from_iter(all.definitions.iter()),
    );
    serde_json::to_value((
        records,
        leases,
        ports,
        definitions,
        &all.last_agent,
        all.clock_lead,
    ))
    .unwrap()
}

#[tokio::test]
async fn everything_survives_a_restart_and_a_lower_limit() {
    let dir = tempfile::tempdir().unwrap();
    let first = Store::open(dir.path(), LIMITS).unwrap();
    fill(&first, FORMATS.len());
    assert!(first.close().await);
    let second = Store::open(dir.path(), TINY).unwrap();
    assert_eq!(contents(&second), contents(&first));
    assert_eq!(
        second.fingerprint(&[b"token"]),
        first.fingerprint(&[b"token"])
    );
}

#[tokio::test]
async fn every_format_opens_whole_and_then_opens_again() {
    for (format, file) in (1..).zip(FORMATS) {
        let dir = tempfile::tempdir().unwrap();
        fs::write(dir.path().join("state.redb"), file).unwrap();
        let inspected = Store::inspect(dir.path()).unwrap().unwrap();
        assert!(fs::read(dir.path().join("state.redb")).unwrap() == file);
        let expected = Store::new(
            Tables::new(LIMITS),
            *inspected.hash_key.expose_secret(),
            None,
        );
        fill(&expected, format);
        assert_eq!(contents(&inspected), contents(&expected), "format {format}");
        for _ in 0..2 {
            let store = Store::open(dir.path(), TINY).unwrap();
            assert_eq!(contents(&store), contents(&expected), "format {format}");
            assert!(store.close().await);
        }
    }
}

#[tokio::test]
async fn what_format_2_had_only_in_its_log_is_migrated_too() {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("state.redb");
    fs::write(&path, FORMATS[1]).unwrap();
    let row = |id: &str| serde_json::to_string(&Key::watched(&self::id(id))).unwrap();
    let state =
        r#"{"state":"vanished","since":"2026-01-02T03:04:05Z","instance":null,"node":null}"#;
    let writes = serde_json::json!([
      { "table": "pending", "key": row("b"), "row": null },
      { "table": "history", "key": row("new"), "row": format!("[{},{state}]", row("new")) },
    ]);
    let lines = (0..9).map(|commit| format!("{{\"after_commit\":{commit},\"writes\":{writes}}}\n"));
    fs::write(dir.path().join("changes.log"), String::from_iter(lines)).unwrap();
    for _ in 0..2 {
        let store = Store::open(dir.path(), LIMITS).unwrap();
        let record = |text: &str| store.tables().record(&Key::watched(&id(text))).clone();
        assert!(record("b").removal.is_none() && record("c").removal.is_some());
        assert_eq!(record("new").presence(), Some(Presence::Vanished));
        assert!(store.close().await);
    }
}

#[test]
fn one_order_of_precedence_decides_what_is_known_under_an_id() {
    let (key, at) = (Key::watched(&id("web")), |port: i64| Instance {
        port,
        ..service("web", "web")
    });
    for (found, seen_at, is_another) in [
        (at(0), SeenAt::Agent, false),
        (at(2), SeenAt::Agent, true),
        (at(2), SeenAt::Catalog, false),
        (service("web", "other"), SeenAt::Catalog, true),
    ] {
        let store = Store::new(Tables::new(LIMITS), [0; 32], None);
        fill(&store, 3);
        let mut tables = store.tables();
        let removal = tables.removal(&Key::watched(&id("c"))).unwrap().clone();
        let to_queue = tables.to_queue(&key, None, removal);
        tables.apply(
            [
                to_queue,
                vec![Edit::Instance(found.clone(), seen_at).of(&key)],
            ]
            .concat(),
        );
        let record = tables.record(&key);
        assert_eq!(
            record.instance,
            Some(if is_another { found } else { at(0) })
        );
        assert_eq!(record.to_be_removed(), Some(&at(0)));
        assert_eq!(record.ledger.is_none(), is_another);
        assert_eq!(
            !tables.record(&Key::watched(&id("p"))).is_watched_link,
            is_another
        );
    }
}

#[test]
fn the_log_outlives_a_crash_and_is_never_replayed_over_a_later_commit() {
    let dir = tempfile::tempdir().unwrap();
    let row = |text: &str| {
        [Write {
            table: "t".into(),
            key: "k".to_owned(),
            row: Some(text.to_owned()),
        }]
    };
    let open = || {
        let (disk, found) = Disk::open(dir.path(), LIMITS).unwrap();
        (
            disk,
            Vec::from_iter(found.uncommitted.into_iter().filter_map(|it| it.row)),
        )
    };
    let log = dir.path().join("changes.log");
    open().0.append(&row("logged")).unwrap();
    let stale = fs::read(&log).unwrap();
    let (first_half, second_half) = stale.split_at(stale.len() / 2);
    for torn in [first_half, &[b"\0\0\0", second_half].concat()] {
        fs::write(&log, [&stale, torn].concat()).unwrap();
        assert_eq!(open().1, ["logged"]);
    }

    open().0.commit(&row("committed")).unwrap();
    // A power cut can undo the truncation of the log.
    fs::write(&log, stale).unwrap();
    assert!(open().1.is_empty());
}

#[test]
fn a_full_memory_forgets_its_oldest_and_other_nodes_never_crowd_out_this_one() {
    let mut tables = Tables::new(Limits {
        recent: 2,
        ..LIMITS
    });
    let keys = ["a", "b", "c"]
        .map(|it| Key::watched(&id(it)))
        .into_iter()
        .chain(["d", "e", "f"].map(|it| key("n", it)));
    for (second, key) in (0..).zip(keys) {
        let since = Moment::default() + Duration::from_secs(second);
        let refusals = tables.apply(vec![state(Presence::Vanished, since).of(&key)]);
        assert_eq!(refusals == [Full::Recent], second % 3 == 2);
    }
    assert!(
        tables
            .records
            .iter()
            .map(|(key, _)| key.id.as_str())
            .eq(["b", "c", "e", "f"])
    );
}

#[test]
fn a_fingerprint_depends_on_the_directory_and_on_how_its_parts_are_split() {
    let dirs = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let [one, other] = dirs
        .each_ref()
        .map(|dir| Store::open(dir.path(), LIMITS).unwrap());
    assert_ne!(one.fingerprint(&[b"token"]), other.fingerprint(&[b"token"]));
    assert_ne!(
        one.fingerprint(&[b"ab", b"c"]),
        one.fingerprint(&[b"a", b"bc"])
    );
}

#[tokio::test]
async fn a_body_that_may_hold_a_secret_or_is_too_large_does_not_outlast_the_shim() {
    let dir = tempfile::tempdir().unwrap();
    let first = Store::open(dir.path(), LIMITS).unwrap();
    let all = [
        defined("plain", "", false),
        defined("secret", "hunter2", true),
        defined("large", &"x".repeat(70_000), false),
    ];
    first.tables().apply(Vec::from(
        all.map(|it| it.clone().of(&Key::watched(&it.instance.id))),
    ));
    let with_bodies = |store: &Store| {
        let tables = store.tables();
        let kept = tables
            .definitions
            .iter()
            .filter(|(_, it)| it.body.is_some());
        Vec::from_iter(kept.map(|(_, it)| it.instance.name.clone()))
    };
    assert_eq!(with_bodies(&first), ["plain", "secret"]);
    assert!(first.close().await);
    let on_disk = fs::read(dir.path().join("state.redb")).unwrap();
    assert!(!String::from_utf8_lossy(&on_disk).contains("hunter2"));
    assert_eq!(
        with_bodies(&Store::open(dir.path(), LIMITS).unwrap()),
        ["plain"]
    );
}

#[test]
fn a_full_table_of_definitions_forgets_what_left_first_and_nothing_that_is_there() {
    let mut tables = Tables::new(Limits {
        definition_bytes: 3 * 21_000 + 9000,
        ..LIMITS
    });
    let mut add = |name: &str, left_after: Option<u64>| {
        let absence = left_after.map(|seconds| {
            Absence::new(
                Moment::default() + Duration::from_secs(seconds),
                AbsenceCause::Lost,
            )
        });
        tables.apply(vec![
            Definition {
                absence,
                ..defined(name, &"x".repeat(20_000), false)
            }
            .of(&Key::watched(&id(name))),
        ]);
        String::from_iter(tables.definitions.iter().map(|(key, _)| key.id.as_str()))
    };
    assert_eq!(
        [add("a", Some(2)), add("b", Some(1)), add("c", None)],
        ["a", "ab", "abc"]
    );
    assert_eq!(
        [add("d", None), add("e", None), add("f", None)],
        ["acd", "cde", "cde"]
    );
}
