//! Promise 3, for any mix of the facts that bear on an ID that the agent lacks.

use proptest::prelude::*;
use proptest::sample::subsequence;
use proptest::test_runner::RngSeed;

use super::facts::*;
use super::run::run;

const TIES: &[Fact] = &[
    Saw(Here, "web", Present),
    Saw(Here, "web", Vanish),
    Saw(Here, "web", MaybeRemoved),
    Saw(Here, "web", Removed),
    Has(Here, "web-1=web"),
    SeveralAgents,
];
const MORE: &[Fact] = &[
    RouteToOwner,
    ListsAreFiltered,
    AclsAreOff,
    Saw(Dead, "web", Removed),
];

proptest! {
    #![proptest_config(ProptestConfig { cases: 300, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn another_node_is_touched_only_when_it_is_the_only_candidate(
        holders in subsequence(&Node::ALL[..], 0..=3),
        ties in subsequence(TIES, 0..=1),
        more in subsequence(MORE, 0..=3),
    ) {
        let entries = holders.iter().map(|node| if *node == Live { Runs(Live, "web") } else { Lists(*node, "web") });
        let said = run(&[entries.collect(), ties.clone(), more.clone()].concat(), Deregister(Here, "web")).said;
        for node in [Live, Dead, K8s].into_iter().filter(|node| said.contains(&format!(" {}", node.name()))) {
            prop_assert!(holders == [node] && ties.is_empty() && !more.contains(&ListsAreFiltered), "{said}");
            prop_assert!(node == Dead || !more.contains(&Saw(Dead, "web", Removed)), "{said}");
            let outlasts_the_agent = node == Live || said.contains("queued");
            prop_assert!(!outlasts_the_agent || more.contains(&RouteToOwner), "{said}");
        }
    }
}
