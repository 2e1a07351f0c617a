//! A reload begins or ends in the middle of a repair.

use crate::engine::cases::facts::*;
use crate::engine::cases::run::{check, run};
use crate::model::build::id;

#[test]
fn an_old_agents_200_for_what_a_reload_has_just_unloaded_removes_nothing() {
    check(&[
        (
            &[AclsAreOff, Runs(Here, "web"), ReloadFailsInFlight],
            Deregister(Here, "web"),
            "remove web from here; queue web Unconfirmed; catalog, queued",
        ),
        (
            &[AclsAreOff, Runs(Here, "ttl"), ReloadFailsInFlight],
            DeregisterCheck("ttl"),
            "remove ttl from here; queue ttl Unconfirmed; catalog, queued",
        ),
        (
            &[
                AclsAreOff,
                Runs(Here, "web"),
                Queued(Here, "web", &[Got200]),
                ReloadFailsInFlight,
            ],
            Deliver(Here, "web"),
            "remove web at here; waits: Watching",
        ),
        (
            &[
                AclsAreOff,
                Has(Here, "web"),
                RemovalsAreSlow,
                ReloadFailsInFlight,
            ],
            Deregister(Here, "web"),
            "queue web Unconfirmed; queued",
        ),
        (
            &[AclsAreOff, Runs(Here, "web"), AgentCannotSync],
            Deregister(Here, "web"),
            "remove web from here; catalog",
        ),
    ]);
}

#[test]
fn a_link_that_the_agent_lacks_is_a_sign_of_such_a_reload() {
    let ran = run(
        &[
            AclsAreOff,
            Has(Here, "web p>web"),
            Watched("p>web"),
            ReloadFailsInFlight,
        ],
        Deregister(Here, "p"),
    );
    assert_eq!(
        ran.said,
        "queue p Unconfirmed; queue web Unconfirmed; queued"
    );
}

#[test]
fn what_comes_back_while_the_agent_is_asked_about_its_reload_goes() {
    check(&[(
        &[
            Has(Here, "web"),
            Saw(Here, "web", Present),
            HiddenByAReload("web"),
            MeetsOne404("web"),
        ],
        Deregister(Here, "web"),
        "remove web at here; Gone; retried",
    )]);
}

#[test]
fn a_failing_check_that_a_reload_hides_spares_no_link() {
    let link = [
        Runs(Here, "a//b p//q>a//b"),
        HasFailingCheck("p//q"),
        Queued(
            Here,
            "p//q>a//b",
            &[Got200, WithFailingCheck, After("a//b")],
        ),
    ];
    let hidden = [HasFailingCheck("a//b"), HiddenByAReload("a//b")];
    let taken_back = format!(
        "remove {} at here with the fallback token; skipped=changed; dropped",
        id("p//q").failing_check().as_str()
    );
    check(&[
        (
            &[&link[..], &hidden].concat(),
            Deliver(Here, "p//q"),
            "waits: Watching",
        ),
        (&link, Deliver(Here, "p//q"), &taken_back),
    ]);
}

#[test]
fn a_link_whose_own_caller_got_an_error_goes_if_a_reload_only_hides_it() {
    let ran = run(
        &[
            AclsAreOff,
            Runs(Here, "web"),
            Saw(Here, "p>web", LeaveTheCatalog),
            Queued(Here, "p>web", &[Unconfirmed, JustNow]),
        ],
        Deregister(Here, "web"),
    );
    let is_owed = Vec::from_iter(ran.queued.iter().map(|removal| removal.is_owed()));
    assert_eq!(is_owed, [true]);
}

#[test]
fn no_other_node_loses_an_id_while_this_agent_is_unloaded() {
    check(&[(
        &[Lists(K8s, "web"), ReloadHasFailed],
        Deregister(Here, "web"),
        "skipped=reloading",
    )]);
}

#[test]
fn a_hidden_proxy_that_its_removal_may_spare_still_needs_its_destination() {
    let hidden = Queued(Here, "b>web", &[Got200, Unconfirmed, After("web"), JustNow]);
    check(&[(
        &[
            Runs(Here, "web a>web"),
            Saw(Here, "b>web", LeaveTheCatalog),
            hidden,
            Reloading,
        ],
        Deregister(Here, "a"),
        "queue a LeftAgent with links; queued, partial",
    )]);
}
