use std::collections::BTreeMap;
use std::fs;

use jiff::Timestamp;
use serde_json::Value;

use super::*;
use crate::model::build::{id, key, proxy, service};
use crate::model::{Key, Kind, Scope};

const LIMITS: Limits = Limits {
    ledger: 9,
    pending: 9,
    recent: 9,
};
const TINY: Limits = Limits {
    ledger: 1,
    pending: 1,
    recent: 1,
};
/// Each was written by the first version that had its format. Never regenerate one: a new format gets a new file.
const FORMATS: [&[u8]; 2] = [
    include_bytes!("../../tests/fixtures/format-1.redb"),
    include_bytes!("../../tests/fixtures/format-2.redb"),
];

fn history(state: State, since: Timestamp) -> Option<InstanceState> {
    Some(InstanceState {
        state,
        since,
        instance: None,
        node: Some("Node".into()),
        tags: Vec::new(),
        entitled: Vec::new(),
    })
}

/// One of everything, as the fixtures have it.
fn fill(store: &Store, format: usize) {
    let at = "2026-01-02T03:04:05Z".parse().unwrap();
    let (fingerprint, here) = (store.fingerprint(&[b"token"]), |text: &str| {
        Key::watched(&id(text))
    });
    let (token, web) = (Some(fingerprint), service("web", "web"));
    let entry = Some(LedgerEntry {
        first_registered_at: None,
        has_listened: false,
        instance: web.clone(),
        token,
        at_agent: true,
        check_settle_times: BTreeMap::from([(
            "service:web".to_owned(),
            Duration::from_millis(1500),
        )]),
        registered_at: at,
        unconfirmed_since: Some(at),
    });
    let scope = Scope {
        datacenter: Some("dc2".into()),
        partition: Some("p".into()),
        namespace: Some("team".into()),
    };
    let pending = |key: Key, work: Work, proof: Proof| {
        let (instance, is_new) = (Some(service(key.id.as_str(), "web")), work == Work::Confirm);
        let (node_id, follows, acknowledged, node_was_chosen) = ("id".into(), None, is_new, is_new);
        let pending = Pending {
            instance,
            node_id,
            work,
            follows,
            proof,
            token,
            recorded_at: at,
            acknowledged,
            node_was_chosen,
            sender: None,
        };
        Change::Pending(key, Some(pending))
    };
    let (node, node_id, datacenter) = ("Node".into(), "id".into(), "dc1".into());
    let in_format_1 = [
        Change::Ledger(
            Key {
                scope,
                kind: Kind::Check,
                ..key("Node", "web")
            },
            entry.clone(),
        ),
        Change::Ledger(here("web"), entry),
        pending(here("a"), Work::CatalogEntry, Proof::Accepted),
        pending(here("b"), Work::Instance, Proof::Ledger),
        pending(here("c"), Work::InstanceAndLinks, Proof::AclsOff),
        Change::Link(
            here("p"),
            Some(Link {
                proxy: proxy("p", "web", "web"),
                destination: web.clone(),
            }),
        ),
        Change::History(
            here("web"),
            history(State::Present, at).map(|it| InstanceState {
                instance: Some(web),
                ..it
            }),
        ),
        Change::History(
            here("é/x"),
            history(State::Removed { links_done: true }, at),
        ),
        Change::Lease(
            here("web"),
            Some(Lease {
                owners: vec![(fingerprint, at)],
            }),
        ),
        Change::LastAgent(Some(LastAgent {
            allows_writes_from: None,
            node,
            node_id,
            datacenter,
            partition: None,
            enterprise: false,
            acls: true,
        })),
    ];
    let in_format_2 = [
        pending(key("Other", "d"), Work::Confirm, Proof::CallersToken),
        Change::History(here("a"), history(State::Vanished, at)),
        Change::History(key("Other", "b"), history(State::MaybeRemoved, at)),
        Change::History(key("Other", "d"), history(State::RemovedFromCatalog, at)),
    ];
    for change in in_format_1
        .into_iter()
        .chain(in_format_2.into_iter().filter(|_| format > 1))
    {
        store.tables().apply(change).unwrap();
    }
}

fn contents(store: &Store) -> Value {
    let all = store.tables();
    let (ledger, pending, links) = (all.ledger.iter(), all.pending.iter(), all.links.iter());
    let tables = (
        Vec::from_iter(ledger),
        Vec::from_iter(pending),
        Vec::from_iter(links),
    );
    serde_json::to_value((
        tables,
        Vec::from_iter(all.history.iter()),
        Vec::from_iter(all.leases.iter()),
        &all.last_agent,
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
fn a_full_history_forgets_its_oldest_and_other_nodes_never_crowd_out_this_one() {
    let mut tables = Tables::new(Limits {
        recent: 2,
        ..LIMITS
    });
    let keys = ["a", "b", "c"]
        .map(|it| Key::watched(&id(it)))
        .into_iter()
        .chain(["d", "e", "f"].map(|it| key("n", it)));
    for (second, key) in (0..).zip(keys) {
        let outcome = tables.apply(Change::History(
            key,
            history(State::Vanished, Timestamp::constant(second, 0)),
        ));
        assert_eq!(outcome.is_err(), second % 3 == 2);
    }
    assert!(
        tables
            .history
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
