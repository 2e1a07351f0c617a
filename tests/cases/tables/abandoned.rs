//! A deregister whose caller had gone before the shim started.

use crate::engine::cases::facts::*;
use crate::engine::cases::run::check;

#[test]
fn only_a_known_instance_that_is_not_alive_goes() {
    check(&[
        (
            &[CallerHadGone, Runs(Here, "web"), Saw(Here, "web", Present)],
            Deregister(Here, "web"),
            "",
        ),
        (
            &[
                CallerHadGone,
                Runs(Here, "web"),
                CallerRegistered(Here, "web"),
            ],
            Deregister(Here, "web"),
            "",
        ),
        (
            &[
                CallerHadGone,
                Runs(Here, "web"),
                Saw(Here, "web", Present),
                Critical("web"),
            ],
            Deregister(Here, "web"),
            "",
        ),
        (
            &[
                CallerHadGone,
                Runs(Here, "web"),
                CallerRegistered(Here, "web"),
                Passing("web"),
            ],
            Deregister(Here, "web"),
            "queue web Unsent with links; TooLate; queued, skipped=healthy",
        ),
        (
            &[
                CallerHadGone,
                Runs(Here, "web p>web"),
                Saw(Here, "web", Present),
            ],
            Deregister(Here, "web"),
            "TooLate; skipped=changed",
        ),
        (
            &[CallerHadGone, Runs(Here, "web")],
            Deregister(Here, "web"),
            "TooLate; skipped=changed",
        ),
        (
            &[
                CallerHadGone,
                Runs(Here, "web@new"),
                Saw(Here, "web", Present),
            ],
            Deregister(Here, "web"),
            "TooLate; skipped=changed",
        ),
        (
            &[
                CallerHadGone,
                Runs(Here, "web"),
                CallerRegistered(Here, "web"),
                RegistersAreNew,
            ],
            Deregister(Here, "web"),
            "TooLate; skipped=changed",
        ),
        (
            &[CallerHadGone, Lists(K8s, "web")],
            Deregister(Here, "web"),
            "TooLate; skipped=not-found",
        ),
        (
            &[CallerHadGone, AgentIsAway, CallerRegistered(Here, "web")],
            Deregister(Here, "web"),
            "queue web Unsent with links; TooLate; queued, skipped=lookup-failed",
        ),
    ]);
}

#[test]
fn no_newer_instance_goes_as_a_link_or_loses_a_check() {
    check(&[
        (
            &[
                CallerHadGone,
                Runs(Here, "web p>web"),
                Saw(Here, "p>web", Present),
            ],
            Deregister(Here, "p"),
            "TooLate; skipped=changed",
        ),
        (
            &[
                CallerHadGone,
                Runs(Here, "web p>web"),
                Saw(Here, "p>web", Present),
                Saw(Here, "web", Present),
            ],
            Deregister(Here, "p"),
            "remove web at here; linked",
        ),
        (
            &[CallerHadGone, Runs(Here, "disk")],
            DeregisterCheck("disk"),
            "TooLate; skipped=changed",
        ),
    ]);
}
