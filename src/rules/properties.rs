//! Promises 3 (nothing else) and 4 (no new authority), for any facts. Names come
//! from small pools, so that near misses are common.

use std::collections::{BTreeMap, HashSet};

use globset::{Glob, GlobSet};
use proptest::collection::vec;
use proptest::option;
use proptest::prelude::*;
use proptest::sample::{select, subsequence};
use proptest::test_runner::RngSeed;

use super::authority::Claim;
use super::links::fan_out;
use super::policy::{FanOut, Policy, Trust};
use super::scene::Scene;
use super::stale::stale;
use crate::consul::{Check, Node, NodeState};
use crate::model::build::id;
use crate::model::{Destination, Instance};
use crate::store::{Fingerprint, LedgerEntry};

const IDS: &[&str] = &["a", "A", "a-sidecar-proxy", "b", "consul"];
const TIES: &[&str] = &[
    "here saw web present",
    "here saw web vanish",
    "here saw web maybe-removed",
    "here saw web removed",
    "here has web-1=web",
    "several agents",
];
const NAMES: &[&str] = &["web", "api", "consul"];

fn instance() -> impl Strategy<Value = Instance> {
    let destination = (select(IDS), select(NAMES)).prop_map(|(to, name)| Destination {
        id: id(to),
        name: name.into(),
    });
    (
        select(IDS),
        select(NAMES),
        1..3_i64,
        option::of(destination),
    )
        .prop_map(|(own, name, port, destination)| Instance {
            port,
            destination,
            ..Instance::named(id(own), name)
        })
}

fn on_node() -> impl Strategy<Value = Vec<Instance>> {
    let by_id = |all: Vec<Instance>| {
        all.into_iter()
            .map(|it| (it.id.clone(), it))
            .collect::<BTreeMap<_, _>>()
    };
    vec(instance(), 1..12).prop_map(move |all| by_id(all).into_values().collect())
}

fn node_state() -> impl Strategy<Value = NodeState> {
    select(&[NodeState::Live, NodeState::Dead, NodeState::Agentless][..])
}

fn token() -> impl Strategy<Value = Option<Fingerprint>> {
    option::weighted(0.8, (0..2_u8).prop_map(|byte| Fingerprint([byte; 16])))
}

/// An instance, and a ledger entry that is about it more often than not.
fn recorded() -> impl Strategy<Value = (Instance, LedgerEntry)> {
    (instance(), option::weighted(0.3, instance()), token()).prop_map(|(instance, other, token)| {
        let (check_settle_times, registered_at) = Default::default();
        let recorded = other.unwrap_or(instance.clone());
        (
            instance,
            LedgerEntry {
                instance: recorded,
                token,
                at_agent: true,
                check_settle_times,
                registered_at,
                unconfirmed_since: None,
                first_registered_at: None,
                has_listened: false,
            },
        )
    })
}

fn points_at(proxy: &Instance, service: &Instance) -> bool {
    proxy.destination
        == Some(Destination {
            id: service.id.clone(),
            name: service.name.clone(),
        })
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 3000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn fan_out_takes_only_links_and_leaves_no_proxy_without_its_destination(
        all in on_node(),
        partial: bool,
        mode in select(&[FanOut::Both, FanOut::Proxies, FanOut::Off][..]),
    ) {
        for removed in &all {
            for taken in fan_out(removed, &all, partial, mode).take {
                prop_assert!(mode != FanOut::Off && all.contains(&taken) && taken.id != removed.id);
                prop_assert!(taken.name != "consul" && taken.id.as_str() != "consul");
                if !points_at(&taken, removed) {
                    prop_assert!(points_at(removed, &taken) && mode == FanOut::Both && !partial);
                    let is_proxy = |it: &&Instance| points_at(it, &taken) && it.name != "consul" && it.id.as_str() != "consul";
                    prop_assert_eq!(all.iter().filter(is_proxy).count(), 1);
                }
            }
        }
    }

    #[test]
    fn another_node_is_touched_only_when_it_is_the_only_candidate(
        holders in subsequence(&["here", "live", "dead", "k8s"][..], 0..=3),
        ties in subsequence(TIES, 0..=1),
        more in subsequence(&["--route-to-owner", "lists are filtered", "acls are off", "dead saw web removed"][..], 0..=3),
    ) {
        let entries: Vec<String> = holders.iter().map(|node| format!("{node} {} web", if *node == "live" { "runs" } else { "lists" })).collect();
        let said = Scene::new(&[entries.join(", "), ties.join(", "), more.join(", ")].join(", ")).run("deregister web");
        for node in ["live", "dead", "k8s"].into_iter().filter(|node| said.contains(&format!(" {node}"))) {
            prop_assert!(holders == [node] && ties.is_empty() && !more.contains(&"lists are filtered"), "{said}");
            prop_assert!(node == "dead" || !more.contains(&"dead saw web removed"), "{said}");
            let outlasts_the_agent = node == "live" || said.contains("queued");
            prop_assert!(!outlasts_the_agent || more.contains(&"--route-to-owner"), "{said}");
        }
    }

    #[test]
    fn the_fallback_token_stands_in_only_for_a_token_that_once_had_the_right(
        (instance, entry) in recorded(),
        (leader, leaders_entry) in recorded(),
        token in token(),
        (has_entry, follows, on_own_node, narrowed, trusts_any) in any::<(bool, bool, bool, bool, bool)>(),
    ) {
        let wrote = |entry: &LedgerEntry, it: &Instance| token.is_some() && entry.token == token && entry.instance == *it;
        let had_right = has_entry && wrote(&entry, &instance)
            || follows && wrote(&leaders_entry, &leader) && points_at(&leader, &instance);
        let covered = !narrowed || instance.name == "web";
        let policy = Policy {
            trust: if trusts_any { Trust::Any } else { Trust::Registrant },
            rescued_services: GlobSet::new(narrowed.then(|| Glob::new("w*").unwrap())).unwrap(),
            ..Policy::default()
        };
        let registered_it = has_entry && wrote(&entry, &instance);
        let follows = follows.then_some((&leader, leaders_entry));
        let claim = Claim { token, instance: &instance, entry: has_entry.then_some(entry), follows, on_own_node };

        let waived = trusts_any && on_own_node && token.is_some();
        prop_assert!(claim.allows_rescue(&policy).is_err() || covered && (had_right || waived));
        prop_assert!(!claim.proves_right(&policy) || covered && had_right);
        prop_assert!(claim.allows_rescue(&policy).is_ok() || !(registered_it && covered));
    }

    #[test]
    fn a_sweep_spares_what_is_healthy_agentless_or_consuls_own(
        all in on_node(),
        checks in vec((select(IDS), select(&["passing", "warning", "critical"][..])), 0..5),
        state in node_state(),
        critical: bool,
    ) {
        let row = |it: &Instance| serde_json::json!({
            "ID": it.id, "Service": it.name, "Kind": "connect-proxy",
            "Proxy": it.destination.as_ref().map(|to| serde_json::json!({ "DestinationServiceID": to.id })),
        });
        let mut node: Node = serde_json::from_value(serde_json::json!({ "Services": all.iter().map(row).collect::<Vec<_>>() })).unwrap();
        node.checks = checks.iter().map(|(id, status)| Check { service_id: (*id).into(), status: (*status).into(), output: "ran".into(), ..Check::default() }).collect();
        for (row, _) in stale(&node, state, &HashSet::new(), |_| critical) {
            let own: Vec<_> = checks.iter().filter(|(id, _)| *id == row.instance.id.as_str()).collect();
            let failing = own.iter().any(|(_, status)| *status == "critical");
            let orphaned = row.instance.destination.as_ref().is_some_and(|to| node.row(&to.id).is_none());
            prop_assert_ne!(&row.instance.name, "consul");
            let is_stale = match state {
                NodeState::Dead => true,
                NodeState::Agentless => orphaned,
                NodeState::Live => orphaned && (own.is_empty() || failing) || critical && failing,
            };
            prop_assert!(is_stale);
        }
    }
}
