//! A deregister in the catalog.

use crate::engine::cases::facts::*;
use crate::engine::cases::run::check;

#[test]
fn links_and_repeats_apply_only_where_no_agent_restores_the_entry() {
    check(&[
        (
            &[Lists(K8s, "web p>web")],
            DeregisterInCatalog(K8s, "web"),
            "remove p from k8s; linked, catalog",
        ),
        (
            &[Lists(Dead, "web p>web")],
            DeregisterInCatalog(Dead, "web"),
            "remove p from dead; linked, catalog",
        ),
        (
            &[Runs(Live, "web p>web")],
            DeregisterInCatalog(Live, "web"),
            "skipped=live-node",
        ),
        (
            &[Lists(K8s, "web p>web"), ReplyIsLost],
            DeregisterInCatalog(K8s, "web"),
            "remove p from k8s; Gone; linked, catalog, already-removed",
        ),
        (
            &[Saw(K8s, "web", Removed)],
            DeregisterInCatalog(K8s, "web"),
            "Gone; already-removed",
        ),
        (
            &[Saw(Live, "web", LeaveTheCatalog)],
            DeregisterInCatalog(Live, "web"),
            "",
        ),
    ]);
}

#[test]
fn route_catalog_carries_the_call_on_to_a_live_agent() {
    check(&[
        (
            &[RouteCatalog, Runs(Live, "web p>web")],
            DeregisterInCatalog(Live, "web"),
            "remove web at live; remove p at live; linked, routed",
        ),
        (
            &[RouteCatalog, Has(Live, "web")],
            DeregisterInCatalog(Live, "web"),
            "remove web at live; Gone; routed",
        ),
        (
            &[RouteCatalog, Lists(Live, "web")],
            DeregisterInCatalog(Live, "web"),
            "queue web Unconfirmed",
        ),
        (
            &[RouteCatalog, Saw(Live, "web", Removed)],
            DeregisterInCatalog(Live, "web"),
            "Gone; already-removed",
        ),
        (
            &[RouteCatalog, Lists(Live, "web"), Has(Live, "web=other")],
            DeregisterInCatalog(Live, "web"),
            "skipped=live-node, skipped=changed",
        ),
        (
            &[RouteCatalog, Runs(Live, "web"), AnotherAgentAnswers],
            DeregisterInCatalog(Live, "web"),
            "skipped=live-node, skipped=wrong-agent",
        ),
        (
            &[RouteCatalog, Runs(Live, "web"), LookupsFail, AclsAreOff],
            DeregisterInCatalog(Live, "web"),
            "skipped=live-node",
        ),
        (
            &[RouteCatalog, Runs(Live, "web"), CallerHasNoToken],
            DeregisterInCatalog(Live, "web"),
            "skipped=live-node, skipped=no-token",
        ),
        (
            &[RouteCatalog, Runs(Live, "web"), TokenIsDead],
            DeregisterInCatalog(Live, "web"),
            "skipped=not-registrant",
        ),
    ]);
}

#[test]
fn only_another_callers_running_lease_protects() {
    check(&[
        (
            &[
                ProtectOwners,
                Lists(K8s, "web"),
                LeasedByAnother("WEB", 119),
            ],
            DeregisterInCatalog(K8s, "web"),
            "Protected; skipped=owner-protected",
        ),
        (
            &[
                ProtectOwners,
                Lists(K8s, "web"),
                LeasedByAnother("WEB", 121),
            ],
            DeregisterInCatalog(K8s, "web"),
            "",
        ),
        (
            &[ProtectOwners, Lists(K8s, "web"), LeasedByCaller("WEB")],
            DeregisterInCatalog(K8s, "web"),
            "",
        ),
    ]);
}

#[test]
fn links_are_on_disk_before_the_reply_although_the_node_cannot_be_looked_up() {
    check(&[(
        &[Lists(K8s, "web p>web"), LeaderIsLostAfterwards],
        DeregisterInCatalog(K8s, "web"),
        "queue web LeftCatalog with links; queued, partial",
    )]);
}

#[test]
fn the_reply_says_that_acls_hide_the_links_of_an_entry_that_only_the_ledger_shows() {
    check(&[(
        &[
            Lists(K8s, "web p>web"),
            CallerRegistered(K8s, "web"),
            NoFallbackToken,
            TokenIsUnexamined,
            FirstLookupFails,
            NodesAreHidden,
        ],
        DeregisterInCatalog(K8s, "web"),
        "skipped=partial-view",
    )]);
}
