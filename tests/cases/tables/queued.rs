//! One attempt at a queued removal.

use crate::engine::cases::facts::*;
use crate::engine::cases::run::{check, run};
use crate::engine::cases::scene::{Scene, instance, key, removal};
use crate::rules::removal::queued;

#[test]
fn life_spares_an_instance_unless_its_caller_got_200() {
    check(&[
        (
            &[
                Queued(Here, "web:80", &[]),
                Runs(Here, "web:80"),
                Critical("web"),
                PortAccepts,
            ],
            Deliver(Here, "web"),
            "skipped=healthy",
        ),
        (
            &[
                Queued(Here, "web:80", &[]),
                Runs(Here, "web:80"),
                PortIsSilent,
            ],
            Deliver(Here, "web"),
            "remove web at here with the fallback token",
        ),
        (
            &[
                Queued(Here, "web:80", &[Got200]),
                Runs(Here, "web:80"),
                PortAccepts,
            ],
            Deliver(Here, "web"),
            "remove web at here with the fallback token",
        ),
        (
            &[
                Queued(Live, "web", &[Got200]),
                Runs(Live, "web"),
                Passing("web"),
            ],
            Deliver(Live, "web"),
            "remove web at live with the fallback token",
        ),
        (
            &[Queued(Live, "web", &[]), Runs(Live, "web"), Passing("web")],
            Deliver(Live, "web"),
            "skipped=healthy",
        ),
        (
            &[Queued(Live, "web", &[]), Runs(Live, "web"), Critical("web")],
            Deliver(Live, "web"),
            "remove web at live with the fallback token",
        ),
        (
            &[
                Queued(Live, "web", &[Got200, NodeWasChosen]),
                Runs(Live, "web"),
                Passing("web"),
            ],
            Deliver(Live, "web"),
            "skipped=healthy; dropped",
        ),
        (
            &[
                Queued(Live, "web", &[Got200]),
                Runs(Live, "web"),
                Passing("web"),
                ShimWasDown,
            ],
            Deliver(Live, "web"),
            "skipped=healthy; dropped",
        ),
        (
            &[
                Queued(Live, "web", &[]),
                Runs(Live, "web"),
                Passing("web"),
                ChecksAreUnloaded,
            ],
            Deliver(Live, "web"),
            "waits: Watching",
        ),
    ]);
}

#[test]
fn it_goes_only_to_the_same_instance_on_the_same_agent() {
    check(&[
        (
            &[Queued(Dead, "web", &[])],
            Deliver(Dead, "web"),
            "waits: ForAgent",
        ),
        (
            &[Queued(Dead, "web", &[LeftAgent]), Lists(Dead, "web")],
            Deliver(Dead, "web"),
            "remove web from dead with the fallback token; catalog",
        ),
        (
            &[Queued(Dead, "web", &[Got200, LongAgo])],
            Deliver(Dead, "web"),
            "skipped=expired; dropped",
        ),
        (
            &[Queued(Here, "web", &[Got200]), Runs(Here, "web=other")],
            Deliver(Here, "web"),
            "skipped=changed; dropped",
        ),
        (
            &[Queued(Here, "web", &[BeforeAWipe]), Runs(Here, "web")],
            Deliver(Here, "web"),
            "skipped=changed",
        ),
        (
            &[Queued(Here, "web", &[LeftAgent]), Runs(Here, "web")],
            Deliver(Here, "web"),
            "skipped=changed",
        ),
        (
            &[
                Queued(Live, "web", &[]),
                Runs(Live, "web"),
                AnotherAgentAnswers,
            ],
            Deliver(Live, "web"),
            "waits: Stuck",
        ),
        (
            &[Queued(Here, "web", &[]), Reloading],
            Deliver(Here, "web"),
            "waits: Watching",
        ),
        (
            &[
                Queued(Here, "web", &[]),
                Runs(Here, "web"),
                TokenIsUnexamined,
            ],
            Deliver(Here, "web"),
            "waits: Watching",
        ),
        (
            &[
                Queued(Here, "web", &[Got200, Unconfirmed]),
                Runs(Here, "web=other"),
            ],
            Deliver(Here, "web"),
            "skipped=changed",
        ),
        (
            &[Queued(Here, "web", &[]), Lists(Here, "web")],
            Deliver(Here, "web"),
            "remove web from here with the fallback token; catalog",
        ),
    ]);
}

#[test]
fn the_watch_for_a_reload_is_as_short_and_as_careful_as_it_can_be() {
    check(&[
        (
            &[Queued(Here, "web", &[Got200, Unconfirmed, JustNow])],
            Deliver(Here, "web"),
            "",
        ),
        (
            &[
                Queued(Here, "web", &[Got200, Unconfirmed, JustNow]),
                Reloading,
            ],
            Deliver(Here, "web"),
            "waits: Watching",
        ),
        (
            &[Queued(Live, "web", &[Got200, Unconfirmed, JustNow])],
            Deliver(Live, "web"),
            "waits: Watching",
        ),
        (
            &[
                Queued(Here, "web", &[Got200, Unconfirmed, MetReload]),
                Runs(Here, "web"),
                Passing("web"),
            ],
            Deliver(Here, "web"),
            "remove web at here with the fallback token",
        ),
        (
            &[
                Queued(Here, "web", &[Got200, Unconfirmed]),
                Runs(Here, "web"),
                Passing("web"),
                Reloading,
            ],
            Deliver(Here, "web"),
            "remove web at here with the fallback token",
        ),
        (
            &[
                Queued(Here, "web", &[Got200, Unconfirmed, JustNow]),
                Runs(Here, "web"),
                Passing("web"),
            ],
            Deliver(Here, "web"),
            "skipped=healthy",
        ),
        (
            &[
                Queued(Here, "web", &[Got200, Unconfirmed, JustNow]),
                Runs(Here, "web"),
            ],
            Deliver(Here, "web"),
            "remove web at here with the fallback token",
        ),
        (
            &[
                Queued(Live, "web", &[Got200, Unconfirmed, NodeWasChosen]),
                Runs(Live, "web"),
                Passing("web"),
            ],
            Deliver(Live, "web"),
            "skipped=healthy; dropped",
        ),
    ]);
}

#[test]
fn a_reload_on_the_node_that_the_shim_chose_spares_nothing() {
    let hidden = [
        Queued(
            Live,
            "web",
            &[Got200, Unconfirmed, NodeWasChosen, MetReload],
        ),
        Runs(Live, "web"),
        Passing("web"),
    ];
    check(&[
        (
            &hidden,
            Deliver(Live, "web"),
            "remove web at live with the fallback token",
        ),
        (
            &[&hidden[..], &[SpareHealthy]].concat(),
            Deliver(Live, "web"),
            "skipped=healthy; dropped",
        ),
    ]);
}

#[test]
fn what_the_caller_registered_goes_too_if_the_catalog_was_behind_its_dead_agent() {
    let registered_as = |registrant: Fact| {
        let ran = run(
            &[Lists(Dead, "web=old"), registrant],
            Deregister(Dead, "web"),
        );
        let [removal] = &ran.queued[..] else {
            panic!("{}", ran.said)
        };
        removal.registered_as.clone()
    };
    assert_eq!(
        registered_as(CallerRegistered(Dead, "web=new")),
        Some(instance("web=new"))
    );
    assert_eq!(registered_as(AnotherRegistered(Dead, "web=new")), None);

    let queued = Queued(Live, "web=old", &[Got200, RegisteredAs("web=new")]);
    let removed = "remove web at live with the fallback token";
    check(&[
        (
            &[queued, Runs(Live, "web=old")],
            Deliver(Live, "web"),
            removed,
        ),
        (
            &[queued, Runs(Live, "web=new")],
            Deliver(Live, "web"),
            removed,
        ),
        (
            &[queued, Runs(Live, "web=third")],
            Deliver(Live, "web"),
            "skipped=changed; dropped",
        ),
    ]);
}

#[test]
fn the_rest_of_an_earlier_call_does_not_replace_the_removal_of_a_later_instance() {
    let is_superseded = |queued: Fact, details: &[Detail]| {
        let scene = Scene::new(&[queued]);
        let rest = removal(details, Scene::caller(), Scene::now());
        queued::is_superseded(
            scene.tables.record(&key(Here, "web")),
            Some(&instance("web")),
            &rest,
        )
    };
    let later = Queued(Here, "web:80", &[Unconfirmed, JustNow]);
    assert!(is_superseded(later, &[LeftAgent]));
    assert!(!is_superseded(later, &[LeftAgent, JustNow]));
    assert!(!is_superseded(
        Queued(Here, "web", &[Unconfirmed, JustNow]),
        &[LeftAgent]
    ));
    assert!(!is_superseded(
        Queued(Here, "web:80", &[LeftAgent, JustNow]),
        &[LeftAgent]
    ));
}

#[test]
fn a_link_goes_only_after_what_it_follows() {
    check(&[
        (
            &[
                Queued(Here, "web", &[]),
                Runs(Here, "web p>web"),
                CallerRegistered(Here, "p>web"),
            ],
            Deliver(Here, "web"),
            "remove web at here with the fallback token; queue p Unsent; queued",
        ),
        (
            &[Queued(Here, "web", &[]), Runs(Here, "web p>web")],
            Deliver(Here, "web"),
            "remove web at here with the fallback token; skipped=no-proof",
        ),
        (
            &[
                Queued(Here, "web", &[]),
                Queued(Here, "p>web", &[After("web")]),
                Runs(Here, "web p>web"),
            ],
            Deliver(Here, "p"),
            "waits: Watching",
        ),
        (
            &[
                Queued(Here, "p>web", &[After("web")]),
                Runs(Here, "web p>web"),
            ],
            Deliver(Here, "p"),
            "skipped=changed",
        ),
        (
            &[
                Queued(Here, "p>web", &[After("web")]),
                Runs(Here, "p>web"),
                Reloading,
            ],
            Deliver(Here, "p"),
            "waits: Watching",
        ),
        (
            &[Queued(Here, "p>web", &[After("web")]), Runs(Here, "p>web")],
            Deliver(Here, "p"),
            "remove p at here with the fallback token",
        ),
        (
            &[Queued(Here, "web", &[After("a")]), Runs(Here, "web b>web")],
            Deliver(Here, "web"),
            "skipped=changed",
        ),
        (
            &[
                Queued(Here, "a>web", &[Got200]),
                Queued(Here, "b>web", &[Unconfirmed, After("web")]),
                Runs(Here, "web a>web b>web"),
                AclsAreOff,
            ],
            Deliver(Here, "a"),
            "remove a at here",
        ),
        (
            &[
                Queued(Here, "web", &[Got200, After("a")]),
                Queued(Here, "b>web", &[Unconfirmed, After("web")]),
                Runs(Here, "web b>web"),
            ],
            Deliver(Here, "web"),
            "skipped=changed; dropped",
        ),
        (
            &[
                Queued(Here, "p>web", &[Got200]),
                Queued(Here, "web", &[]),
                Runs(Here, "web p>web"),
                AclsAreOff,
            ],
            Deliver(Here, "p"),
            "remove p at here; queue web Unsent with links; queued",
        ),
    ]);
}

#[test]
fn the_rest_of_a_repair_goes_on_after_a_restart() {
    check(&[
        (
            &[
                Queued(Here, "web", &[Got200, Begun, LeftAgent, WithLinks]),
                Runs(Here, "p>web"),
                AclsAreOff,
                ShimWasDown,
            ],
            Deliver(Here, "web"),
            "queue p Unsent; queued",
        ),
        (
            &[
                Queued(Here, "p>web", &[Got200, Begun, After("web")]),
                Runs(Here, "p>web"),
                Passing("p"),
                ShimWasDown,
            ],
            Deliver(Here, "p"),
            "remove p at here with the fallback token",
        ),
        (
            &[
                Queued(K8s, "web", &[Got200, LeftCatalog, WithLinks]),
                Lists(K8s, "p>web"),
                CallerRegistered(K8s, "p>web"),
            ],
            Deliver(K8s, "web"),
            "remove p from k8s with the fallback token; linked, catalog",
        ),
        (
            &[
                Queued(K8s, "web", &[Got200, LeftCatalog, WithLinks]),
                Lists(K8s, "p>web"),
            ],
            Deliver(K8s, "web"),
            "skipped=no-proof; dropped",
        ),
        (
            &[
                Queued(K8s, "web", &[Got200, LeftCatalog, WithLinks]),
                Lists(K8s, "web p>web"),
                AclsAreOff,
            ],
            Deliver(K8s, "web"),
            "skipped=changed",
        ),
    ]);
}

#[test]
fn a_failing_check_that_no_caller_asked_for_is_not_owed_to_one() {
    check(&[(
        &[
            Queued(Here, "a//b", &[WithFailingCheck]),
            Runs(Here, "a//b"),
        ],
        Deliver(Here, "a//b"),
        "skipped=changed",
    )]);
    assert!(!run(&[Runs(Here, "a//b")], ReapNotListening("a//b")).queued[0].acknowledged);
}
