//! What goes with an instance, and IDs that no path can hold.

use crate::engine::cases::facts::*;
use crate::engine::cases::run::check;

#[test]
fn a_destination_takes_its_proxies_and_a_last_proxy_its_destination() {
    check(&[
        (
            &[Runs(Here, "web a>web b>web")],
            Deregister(Here, "web"),
            "remove a at here; remove b at here; linked",
        ),
        (
            &[Runs(Here, "web a>web b>web"), Denied("a")],
            Deregister(Here, "web"),
            "remove b at here; linked, partial, skipped=link-refused",
        ),
        (
            &[Runs(Here, "web a>web")],
            Deregister(Here, "a"),
            "remove web at here; linked",
        ),
        (&[Runs(Here, "web a>web b>web")], Deregister(Here, "a"), ""),
        (
            &[Runs(Here, "web a>web"), GainsAProxyMeanwhile("web")],
            Deregister(Here, "a"),
            "skipped=changed",
        ),
        (
            &[Runs(Here, "web a>web"), RegisteredMeanwhile("web")],
            Deregister(Here, "web"),
            "skipped=changed",
        ),
        (
            &[Runs(Here, "web a>web"), ListsAreFiltered],
            Deregister(Here, "a"),
            "skipped=partial-view",
        ),
        (
            &[Runs(Here, "web a>web"), Passing("web"), SpareHealthy],
            Deregister(Here, "a"),
            "skipped=healthy",
        ),
    ]);
}

#[test]
fn a_proxy_that_a_reload_may_have_unloaded_still_needs_its_destination() {
    check(&[
        (
            &[
                Runs(Here, "web a>web"),
                Saw(Here, "b>web", Present),
                Reloading,
            ],
            Deregister(Here, "a"),
            "queue a LeftAgent with links; queued, partial",
        ),
        (
            &[Runs(Here, "web a>web"), Lists(Here, "b>web"), Reloading],
            Deregister(Here, "a"),
            "queue a LeftAgent with links; queued, partial",
        ),
        (
            &[
                Runs(Here, "web a>web"),
                Lists(Here, "b>web"),
                Saw(Here, "b>web", Vanish),
                Reloading,
            ],
            Deregister(Here, "a"),
            "remove web at here; linked",
        ),
        (
            &[Runs(Here, "web a>web"), Saw(Here, "b>web", Present)],
            Deregister(Here, "a"),
            "queue a LeftAgent with links; queued, partial; later remove web at here",
        ),
    ]);
}

#[test]
fn an_id_that_no_path_can_hold_gets_a_failing_check() {
    check(&[
        (
            &[Runs(Here, "a//b")],
            Deregister(Here, "a//b"),
            "fail a//b at here; queue a//b FailingCheck; Gone; queued",
        ),
        (
            &[Runs(Here, "a//b p>a//b")],
            Deregister(Here, "a//b"),
            "fail a//b at here; remove p at here; queue a//b FailingCheck; Gone; linked, queued",
        ),
        (
            &[Runs(Here, "web a//b>web")],
            Deregister(Here, "a//b"),
            "fail a//b at here; remove web at here; queue a//b FailingCheck; Gone; linked, queued",
        ),
        (
            &[Runs(Here, "a//b"), Denied("a//b")],
            Deregister(Here, "a//b"),
            "Failed",
        ),
        (
            &[
                Runs(Here, "a//b"),
                HasFailingCheck("a//b"),
                Queued(Here, "a//b", &[WithFailingCheck]),
            ],
            Deregister(Here, "a//b"),
            "Gone; already-removed, queued",
        ),
        (
            &[Runs(Here, "a/b")],
            Deregister(Here, "a//b"),
            "skipped=not-found",
        ),
        (
            &[Lists(K8s, "a//b")],
            Deregister(Here, "a//b"),
            "remove a//b from k8s; Gone; catalog",
        ),
        (
            &[Runs(Here, "a//b")],
            PurgeSelected("a//b"),
            "fail a//b at here; Failing",
        ),
    ]);
}

#[test]
fn the_shim_waits_until_the_agent_has_reaped_it() {
    check(&[
        (
            &[
                Queued(Here, "a//b", &[Got200, WithFailingCheck]),
                Runs(Here, "a//b"),
                HasFailingCheck("a//b"),
            ],
            Deliver(Here, "a//b"),
            "waits: Watching",
        ),
        (
            &[
                Queued(Here, "a//b", &[Got200, WithFailingCheck]),
                Lists(Here, "a//b"),
            ],
            Deliver(Here, "a//b"),
            "remove a//b from here with the fallback token; catalog",
        ),
        (
            &[
                Queued(Here, "a//b", &[Got200, WithFailingCheck]),
                Runs(Here, "a//b"),
            ],
            Deliver(Here, "a//b"),
            "skipped=changed; dropped",
        ),
        (
            &[
                Queued(Here, "a//b", &[Got200, WithFailingCheck]),
                Runs(Here, "a//b"),
                Reloading,
            ],
            Deliver(Here, "a//b"),
            "waits: Watching",
        ),
        (
            &[Queued(Here, "a//b", &[Got200]), Runs(Here, "a//b")],
            Deliver(Here, "a//b"),
            "fail a//b at here with the fallback token; queue a//b FailingCheck; queued",
        ),
    ]);
}

#[test]
fn a_link_is_reported_as_it_went() {
    check(&[
        (
            &[
                Runs(Here, "web web-sidecar-proxy>web"),
                MeetsOne404("web-sidecar-proxy"),
            ],
            Deregister(Here, "web"),
            "remove web-sidecar-proxy from here; queue web-sidecar-proxy Unconfirmed; linked, catalog",
        ),
        (
            &[Runs(Here, "web p>web"), GainsAProxyInFlight("web")],
            Deregister(Here, "p"),
            "remove web at here; linked",
        ),
    ]);
}
