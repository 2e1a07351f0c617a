//! A deregister for an ID on another node.

use crate::engine::cases::facts::*;
use crate::engine::cases::run::check;

#[test]
fn only_an_id_on_exactly_one_other_node_is_removed() {
    check(&[
        (
            &[Lists(K8s, "web"), AListLackedIt],
            Deregister(Here, "web"),
            "skipped=not-found",
        ),
        (
            &[Saw(Here, "web-1=web", Present), AListLackedIt],
            Deregister(Here, "web"),
            "skipped=name-not-id",
        ),
        (
            &[Saw(Here, "web", Vanish), AListLackedIt],
            Deregister(Here, "web"),
            "skipped=was-here",
        ),
        (
            &[
                Lists(K8s, "web"),
                AListLackedIt,
                AnotherRegistered(K8s, "web"),
            ],
            Deregister(Here, "web"),
            "remove web from k8s; Gone; catalog",
        ),
        (
            &[Lists(K8s, "web")],
            Deregister(Here, "web"),
            "remove web from k8s; Gone; catalog",
        ),
        (
            &[Lists(Dead, "web")],
            Deregister(Here, "web"),
            "remove web from dead; Gone; catalog",
        ),
        (
            &[Lists(Dead, "web"), RouteToOwner],
            Deregister(Here, "web"),
            "remove web from dead; queue web Unsent with links; Gone; catalog, queued",
        ),
        (
            &[Runs(Live, "web")],
            Deregister(Here, "web"),
            "skipped=live-node",
        ),
        (
            &[Runs(Live, "web"), RouteToOwner],
            Deregister(Here, "web"),
            "remove web at live; Gone; routed",
        ),
        (
            &[Runs(Live, "web"), RouteToOwner, AnotherAgentAnswers],
            Deregister(Here, "web"),
            "skipped=wrong-agent",
        ),
        (
            &[Lists(K8s, "web"), Lists(Dead, "web")],
            Deregister(Here, "web"),
            "skipped=ambiguous",
        ),
        (
            &[Lists(K8s, "api")],
            Deregister(Here, "web"),
            "skipped=not-found",
        ),
        (
            &[Lists(K8s, "web"), ListsAreFiltered],
            Deregister(Here, "web"),
            "skipped=partial-view",
        ),
        (
            &[Lists(K8s, "web"), Denied("web")],
            Deregister(Here, "web"),
            "Failed",
        ),
        (
            &[Lists(K8s, "web")],
            Deregister(Live, "web"),
            "skipped=not-found",
        ),
        (
            &[Lists(K8s, "web"), TokenIsDead],
            Deregister(Here, "web"),
            "skipped=not-registrant",
        ),
    ]);
}

#[test]
fn the_switches_narrow_it() {
    check(&[
        (
            &[Lists(K8s, "web"), FallBackOnOwnNode],
            Deregister(Here, "web"),
            "skipped=catalog-fallback",
        ),
        (
            &[Lists(Dead, "web"), Passing("web"), SpareHealthy],
            Deregister(Here, "web"),
            "skipped=healthy",
        ),
        (
            &[Lists(Dead, "web"), Critical("web"), SpareHealthy],
            Deregister(Here, "web"),
            "remove web from dead; Gone; catalog",
        ),
    ]);
}

#[test]
fn a_repeat_does_not_go_on_to_the_next_node() {
    check(&[
        (
            &[Saw(K8s, "web", Removed)],
            Deregister(Here, "web"),
            "Gone; already-removed",
        ),
        // That removal is over, and a syncer has since put the ID on another node.
        (
            &[Saw(K8s, "web", Removed), HadNoReplica, Lists(Dead, "web")],
            Deregister(Here, "web"),
            "remove web from dead; Gone; catalog",
        ),
        // Without that search, it may be a replica that was there all along.
        (
            &[Saw(K8s, "web", Removed), Lists(Dead, "web")],
            Deregister(Here, "web"),
            "skipped=ambiguous",
        ),
        (
            &[Saw(K8s, "web", MaybeRemoved), Lists(Dead, "web")],
            Deregister(Here, "web"),
            "skipped=ambiguous",
        ),
        (
            &[Saw(Dead, "web", LeaveTheCatalog), Lists(K8s, "web")],
            Deregister(Here, "web"),
            "skipped=ambiguous",
        ),
        (
            &[Saw(K8s, "web", MaybeRemoved), Lists(K8s, "p>web")],
            Deregister(Here, "web"),
            "remove p from k8s; Gone; linked, catalog, already-removed",
        ),
        (
            &[Saw(K8s, "web", Removed), Lists(K8s, "web")],
            Deregister(Here, "web"),
            "remove web from k8s; Gone; catalog",
        ),
        (
            &[Saw(Live, "web", LeaveTheCatalog), Has(Live, "web")],
            Deregister(Here, "web"),
            "skipped=live-node",
        ),
        (
            &[
                Saw(Live, "web", LeaveTheCatalog),
                Has(Live, "web"),
                RouteToOwner,
            ],
            Deregister(Here, "web"),
            "remove web at live; Gone; routed",
        ),
    ]);
}

#[test]
fn copies_go_and_replicas_stay() {
    check(&[
        (
            &[Runs(Here, "web@a"), Runs(Live, "web@a")],
            Deregister(Here, "web"),
            "",
        ),
        (
            &[RouteCopies, Runs(Here, "web@a"), Runs(Live, "web@a")],
            Deregister(Here, "web"),
            "remove web at live; routed",
        ),
        (
            &[RouteCopies, Runs(Here, "web@a"), Runs(Live, "web@a p>web")],
            Deregister(Here, "web"),
            "remove web at live; remove p at live; linked, routed",
        ),
        (
            &[
                RouteCopies,
                Runs(Here, "web@a"),
                Runs(Live, "web@a"),
                CallerHasNoToken,
            ],
            Deregister(Here, "web"),
            "skipped=no-token",
        ),
        (
            &[
                RouteCopies,
                Runs(Here, "web@a"),
                Runs(Live, "web@a"),
                Denied("web"),
            ],
            Deregister(Here, "web"),
            "",
        ),
        (
            &[
                RouteCopies,
                Runs(Here, "web@a"),
                Runs(Live, "web@a"),
                RegisteredMeanwhile("web"),
            ],
            Deregister(Here, "web"),
            "routed, partial, skipped=copy-left, skipped=changed",
        ),
        (
            &[
                RouteCopies,
                Runs(Here, "web@a"),
                Runs(Live, "web@a"),
                AnotherAgentAnswers,
            ],
            Deregister(Here, "web"),
            "partial, skipped=copy-left, skipped=wrong-agent",
        ),
        (
            &[RouteCopies, Runs(Here, "web@a"), Runs(Live, "web@b")],
            Deregister(Here, "web"),
            "",
        ),
        (
            &[RouteCopies, Runs(Here, "web"), Runs(Live, "web")],
            Deregister(Here, "web"),
            "",
        ),
        (
            &[
                RouteCopies,
                Runs(Here, "web@localhost"),
                Runs(Live, "web@localhost"),
            ],
            Deregister(Here, "web"),
            "",
        ),
    ]);
}

#[test]
fn they_go_although_this_agent_has_none() {
    check(&[
        (
            &[RouteCopies, Lists(Dead, "web@a"), Runs(Live, "web@a")],
            Deregister(Here, "web"),
            "remove web from dead; remove web at live; queue web Unsent with links; Gone; catalog, routed, queued",
        ),
        (
            &[RouteCopies, Runs(Live, "web@a")],
            Deregister(Here, "web"),
            "remove web at live; Gone; routed",
        ),
        (
            &[RouteCopies, Runs(Live, "web@a"), Denied("web")],
            Deregister(Here, "web"),
            "Failed; routed",
        ),
        (
            &[RouteCopies, Runs(Live, "web@live")],
            Deregister(Here, "web"),
            "skipped=live-node",
        ),
        (
            &[RouteCopies, Lists(Dead, "web@b"), Runs(Live, "web@a")],
            Deregister(Here, "web"),
            "skipped=ambiguous",
        ),
        (
            &[RouteCopies, Saw(Here, "web@a", Vanish), Runs(Live, "web@a")],
            Deregister(Here, "web"),
            "remove web at live; Gone; routed",
        ),
        (
            &[RouteCopies, Saw(Here, "web@b", Vanish), Runs(Live, "web@a")],
            Deregister(Here, "web"),
            "skipped=was-here",
        ),
        (
            &[
                RouteCopies,
                Saw(Dead, "web@a", Removed),
                Runs(Live, "web@a"),
            ],
            Deregister(Here, "web"),
            "remove web at live; Gone; routed, already-removed",
        ),
    ]);
}

#[test]
fn the_caller_gets_200_only_once_the_removal_is_queued() {
    check(&[
        (
            &[Lists(Dead, "web p>web")],
            Deregister(Dead, "web"),
            "remove web from dead; remove p from dead; queue p Unsent; queue web Unsent with links; Gone; linked, catalog, queued",
        ),
        (
            &[Lists(Dead, "web"), NoFallbackToken],
            Deregister(Dead, "web"),
            "remove web from dead; MemberDead; catalog, skipped=fallback-token-file",
        ),
        (
            &[Lists(Dead, "web p>web"), AnotherRegistered(Dead, "q>web")],
            Deregister(Dead, "p"),
            "remove p from dead; queue p Unsent with links; Gone; catalog, queued, skipped=partial-view",
        ),
        (
            &[CallerRegistered(Dead, "web")],
            Deregister(Dead, "web"),
            "queue web Unsent with links; Gone; queued",
        ),
        (
            &[AnotherRegistered(Dead, "web")],
            Deregister(Dead, "web"),
            "MemberDead; skipped=no-proof",
        ),
        (
            &[Queued(Dead, "p>web", &[Got200, After("web")])],
            Deregister(Dead, "p"),
            "MemberDead; skipped=no-proof",
        ),
        (
            &[Saw(Dead, "web", Unfinished)],
            Deregister(Dead, "web"),
            "Gone; already-removed, skipped=no-proof",
        ),
        (
            &[Queued(Dead, "web", &[Got200])],
            Deregister(Dead, "web"),
            "Gone; already-removed",
        ),
        (
            &[
                Queued(Dead, "web", &[Got200]),
                CallerRegistered(Dead, "web"),
            ],
            Deregister(Dead, "web"),
            "Gone; already-removed",
        ),
        (
            &[Queued(Dead, "web", &[]), CallerRegistered(Dead, "web")],
            Deregister(Dead, "web"),
            "queue web Unsent with links; Gone; queued",
        ),
    ]);
}

#[test]
fn a_removal_that_a_register_may_have_cancelled_is_promised_anew_or_not_at_all() {
    let doubted = Queued(Dead, "web", &[Got200, MayBeCancelled]);
    check(&[
        (
            &[doubted, CallerRegistered(Dead, "web")],
            Deregister(Dead, "web"),
            "queue web Unsent with links; Gone; queued",
        ),
        (
            &[doubted],
            Deregister(Dead, "web"),
            "MemberDead; skipped=no-proof",
        ),
    ]);
}

#[test]
fn a_repeat_says_that_it_cannot_tell_the_copies_of_an_instance_that_was_never_seen() {
    check(&[(
        &[RemovedUnseen("web"), Runs(Live, "web@host"), RouteCopies],
        Deregister(Here, "web"),
        "Gone; already-removed, skipped=was-here",
    )]);
}
