use std::collections::BTreeMap;
use std::fs;

use serde_json::Value;

use super::*;
use crate::model::build::{key, proxy, service};
use crate::model::{Key, Kind, Scope};

const LIMITS: Limits = Limits { ledger: 9, pending: 9, recent: 9 };
/// Written by the first release. Never regenerate it: a new format gets a new file.
const FORMAT_1: &[u8] = include_bytes!("../../tests/fixtures/format-1.redb");

/// One of everything, as the fixture has it.
fn fill(store: &Store) {
    let at = "2026-01-02T03:04:05Z".parse().unwrap();
    let fingerprint = store.fingerprint(&[b"token"]);
    let token = Some(fingerprint);
    let turns = BTreeMap::from([("service:web".to_owned(), Duration::from_millis(1500))]);
    let entry = Entry {
        instance: service("web", "web"),
        token,
        at_agent: true,
        turns,
        registered_at: at,
        unconfirmed_since: Some(at),
    };
    let scope = Scope { datacenter: Some("dc2".into()), partition: Some("p".into()), namespace: Some("team".into()) };
    store.ledger.insert(Key { scope, kind: Kind::Check, ..key("Node", "web") }, entry.clone()).unwrap();
    store.ledger.insert(key("Node", "web"), entry).unwrap();
    for (id, work, proof) in [
        ("a", Work::Row, Proof::Accepted),
        ("b", Work::Instance, Proof::Ledger),
        ("c", Work::InstanceAndLinks, Proof::AclsOff),
    ] {
        let pending = Pending {
            instance: Some(service(id, "web")),
            node_id: "id".into(),
            work,
            follows: None,
            proof,
            token,
            recorded_at: at,
        };
        store.pending.insert(key("Node", id), pending).unwrap();
    }
    let link = Link { proxy: proxy("p", "web", "web"), destination: service("web", "web") };
    store.links.insert(key("Node", "p"), link).unwrap();
    store.recent.insert(key("Node", "é/x"), Recent { removed_at: at, at_agent: true }).unwrap();
    store.leases.insert(key("Node", "web"), Lease { owners: vec![(fingerprint, at)] }).unwrap();
    let (node, node_id, datacenter) = ("Node".into(), "id".into(), "dc1".into());
    store.set_last_agent(Some(LastAgent { node, node_id, datacenter, enterprise: false, acls: true }));
}

fn contents(store: &Store) -> Value {
    let tables = (store.ledger.all(), store.pending.all(), store.links.all(), store.recent.all(), store.leases.all());
    serde_json::to_value((tables, store.last_agent())).unwrap()
}

#[tokio::test]
async fn everything_survives_a_restart_and_a_lower_limit() {
    let dir = tempfile::tempdir().unwrap();
    let first = Store::open(dir.path(), LIMITS).unwrap();
    fill(&first);
    assert!(first.close().await);
    let second = Store::open(dir.path(), Limits { ledger: 1, pending: 1, recent: 1 }).unwrap();
    assert_eq!(contents(&second), contents(&first));
    assert_eq!(second.fingerprint(&[b"token"]), first.fingerprint(&[b"token"]));
}

#[test]
fn format_1_opens_whole() {
    let dir = tempfile::tempdir().unwrap();
    fs::write(dir.path().join("state.redb"), FORMAT_1).unwrap();
    let store = Store::open(dir.path(), LIMITS).unwrap();
    let as_read = contents(&store);
    fill(&store);
    assert_eq!(as_read, contents(&store));
}

#[test]
fn a_fingerprint_depends_on_the_directory_and_on_how_its_parts_are_split() {
    let dirs = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let [one, other] = dirs.each_ref().map(|dir| Store::open(dir.path(), LIMITS).unwrap());
    assert_ne!(one.fingerprint(&[b"token"]), other.fingerprint(&[b"token"]));
    assert_ne!(one.fingerprint(&[b"ab", b"c"]), one.fingerprint(&[b"a", b"bc"]));
}
