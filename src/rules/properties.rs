//! Promises 3 (nothing else) and 4 (no new authority), for any facts. Names come
//! from small pools, so that near misses are common.

use std::collections::{BTreeMap, HashSet};

use globset::{Glob, GlobSet};
use proptest::collection::vec;
use proptest::option;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;

use super::policy::{AgentStatus, FanOut, Policy, Trust};
use super::reaping::stale::stale;
use super::removal::authority::Claim;
use super::removal::links::{Family, followers};
use crate::consul::{Check, Node, NodeState};
use crate::engine::cases::scene::LIMITS;
use crate::model::build::id;
use crate::model::{Destination, Instance, Key};
use crate::store::{Edit, Fingerprint, LedgerEntry, Record, Tables};

const IDS: &[&str] = &["a", "A", "a-sidecar-proxy", "b", "consul"];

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

/// An instance, and a record that is about it more often than not.
fn recorded() -> impl Strategy<Value = (Instance, Record)> {
    (instance(), option::weighted(0.3, instance()), token()).prop_map(|(instance, other, token)| {
        let entry = LedgerEntry {
            registered_from: None,
            token,
            at_agent: true,
            check_settle_times: BTreeMap::new(),
            registered_at: Default::default(),
            unconfirmed_since: None,
            first_registered_at: None,
            has_listened: false,
        };
        let recorded = other
            .map(|other| Instance {
                id: instance.id.clone(),
                ..other
            })
            .unwrap_or(instance.clone());
        (
            instance,
            Record {
                instance: Some(recorded),
                ledger: Some(entry),
                ..Record::default()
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
        cases: 3000, max_global_rejects: 9000,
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
            for taken in followers(removed, &Family::of(&all, partial), mode).take {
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
    fn the_fallback_token_stands_in_only_for_a_token_that_once_had_the_right(
        (instance, entry) in recorded(),
        (leader, leaders_entry) in recorded(),
        token in token(),
        (has_entry, follows, on_own_node, narrowed, trusts_any) in any::<(bool, bool, bool, bool, bool)>(),
    ) {
        prop_assume!(leader.id != instance.id);
        let wrote = |record: &Record, it: &Instance| token.is_some() && record.registrant() == token && record.instance.as_ref() == Some(it);
        let had_right = has_entry && wrote(&entry, &instance)
            || follows && wrote(&leaders_entry, &leader) && points_at(&leader, &instance);
        let covered = !narrowed || instance.name == "web";
        let policy = Policy {
            trust: if trusts_any { Trust::Any } else { Trust::Registrant },
            rescued_services: GlobSet::new(narrowed.then(|| Glob::new("w*").unwrap())).unwrap(),
            ..Policy::default()
        };
        let registered_it = has_entry && wrote(&entry, &instance);
        let (mut tables, key) = (Tables::new(LIMITS), Key::watched(&instance.id));
        tables.apply(vec![Edit::Whole(leaders_entry.into()).of(&Key::watched(&leader.id))]);
        tables.apply(Vec::from_iter(has_entry.then(|| Edit::Whole(entry.into()).of(&key))));
        let claim = Claim::of(&tables, token, &key, &instance, follows.then_some(&leader));

        let waived = trusts_any && on_own_node && token.is_some();
        prop_assert!(claim.allows_rescue(&policy, on_own_node).is_err() || covered && (had_right || waived));
        prop_assert!(claim.proof(&policy, &AgentStatus::default()).is_none() || covered && had_right);
        prop_assert!(claim.allows_rescue(&policy, on_own_node).is_ok() || !(registered_it && covered));
    }

    #[test]
    fn a_sweep_spares_what_is_healthy_agentless_or_consuls_own(
        all in on_node(),
        checks in vec((select(IDS), select(&["passing", "warning", "critical"][..])), 0..5),
        state in node_state(),
        critical: bool,
    ) {
        let entry = |it: &Instance| serde_json::json!({
            "ID": it.id, "Service": it.name, "Kind": "connect-proxy",
            "Proxy": it.destination.as_ref().map(|to| serde_json::json!({ "DestinationServiceID": to.id })),
        });
        let mut node: Node = serde_json::from_value(serde_json::json!({ "Services": all.iter().map(entry).collect::<Vec<_>>() })).unwrap();
        node.checks = checks.iter().map(|(id, status)| Check { service_id: (*id).into(), status: (*status).into(), output: "ran".into(), ..Check::default() }).collect();
        for (entry, _) in stale(&node, state, &HashSet::new(), |_| critical) {
            let own: Vec<_> = checks.iter().filter(|(id, _)| *id == entry.instance.id.as_str()).collect();
            let failing = own.iter().any(|(_, status)| *status == "critical");
            let orphaned = entry.instance.destination.as_ref().is_some_and(|to| node.entry(&to.id).is_none());
            prop_assert_ne!(&entry.instance.name, "consul");
            let is_stale = match state {
                NodeState::Dead => true,
                NodeState::Agentless => orphaned,
                NodeState::Live => orphaned && (own.is_empty() || failing) || critical && failing,
            };
            prop_assert!(is_stale);
        }
    }
}
