//! The last look of the watcher, the reaper, `sweep` and `purge`.

use crate::engine::cases::facts::*;
use crate::engine::cases::run::check;

#[test]
fn the_other_side_goes_unless_it_is_healthy_or_needed() {
    check(&[
        (
            &[Watched("p>web"), Runs(Here, "web")],
            Miss("p>web"),
            "remove web at here with the fallback token; linked",
        ),
        (
            &[Watched("p>web"), Runs(Here, "p>web")],
            Miss("web"),
            "remove p at here with the fallback token; linked",
        ),
        (
            &[Watched("p>web"), Runs(Here, "web"), Passing("web")],
            Miss("p>web"),
            "skipped=healthy",
        ),
        (
            &[Watched("p>web"), Runs(Here, "web q>web")],
            Miss("p>web"),
            "",
        ),
        (
            &[Watched("p>web"), Runs(Here, "web p>web")],
            Miss("p>web"),
            "waits: Watching",
        ),
        (
            &[Watched("p>web"), Runs(Here, "web"), Lists(Here, "p>web")],
            Miss("p>web"),
            "remove web at here with the fallback token; remove p from here with the fallback token; linked, catalog",
        ),
    ]);
}

#[test]
fn an_instance_that_does_not_listen_goes_with_its_proxies() {
    check(&[
        (
            &[Runs(Here, "web")],
            ReapNotListening("web"),
            "remove web at here with the fallback token",
        ),
        (
            &[Runs(Here, "web p>web"), AclsAreOff],
            ReapNotListening("web"),
            "remove web at here; remove p at here; linked",
        ),
        (
            &[
                Runs(Here, "web p>web"),
                CallerRegistered(Here, "web"),
                CallerRegistered(Here, "p>web"),
            ],
            ReapNotListening("web"),
            "remove web at here with the fallback token; remove p at here with the fallback token; linked",
        ),
        (
            &[
                Runs(Here, "web p>web"),
                CallerRegistered(Here, "web"),
                AnotherRegistered(Here, "p>web"),
            ],
            ReapNotListening("web"),
            "remove web at here with the fallback token; skipped=no-proof",
        ),
        (
            &[Runs(Here, "web p>web"), AclsAreOff],
            ReapNotListening("p>web"),
            "remove p at here",
        ),
        (
            &[
                Runs(Here, "p>web"),
                Saw(Here, "web", MaybeRemoved),
                AclsAreOff,
            ],
            ReapNotListening("web"),
            "remove p at here; linked",
        ),
        (
            &[Runs(Here, "p>web"), Saw(Here, "web", Vanish), AclsAreOff],
            ReapNotListening("web"),
            "",
        ),
    ]);
}

#[test]
fn any_sign_of_life_at_the_last_look_spares_it() {
    check(&[
        (
            &[Runs(Here, "web"), PortAccepts],
            ReapNotListening("web"),
            "skipped=changed",
        ),
        (
            &[Runs(Here, "web"), PortIsSilent],
            ReapNotListening("web"),
            "skipped=changed",
        ),
        (
            &[Runs(Here, "web"), Passing("web")],
            ReapNotListening("web"),
            "skipped=changed",
        ),
        (
            &[Runs(Here, "web"), Passing("web"), ChecksAreUnloaded],
            ReapNotListening("web"),
            "skipped=changed",
        ),
        (
            &[Runs(Here, "web _node_maintenance")],
            ReapNotListening("web"),
            "skipped=changed",
        ),
        (
            &[Runs(Here, "web=other")],
            ReapNotListening("web"),
            "skipped=changed",
        ),
        (
            &[
                Runs(Here, "web"),
                CallerRegistered(Here, "web"),
                RegistersAreNew,
            ],
            ReapNotListening("web"),
            "skipped=changed",
        ),
        (
            &[Runs(Here, "web"), RegisteredMeanwhile("web")],
            ReapNotListening("web"),
            "skipped=changed",
        ),
        (
            &[Runs(Here, "web"), Reloading],
            ReapNotListening("web"),
            "waits: Watching",
        ),
        (
            &[Runs(Here, "web"), LeaderIsLost],
            ReapNotListening("web"),
            "waits: Failed",
        ),
        (
            &[Runs(Here, "web"), SeveralAgents],
            ReapNotListening("web"),
            "waits: Stuck",
        ),
    ]);
}

#[test]
fn a_replaced_instance_goes_only_while_the_newer_one_stands_in() {
    check(&[
        (
            &[Runs(Here, "old=web new=web")],
            ReapReplaced("old=web"),
            "remove old at here with the fallback token",
        ),
        (
            &[Runs(Here, "old=web")],
            ReapReplaced("old=web"),
            "skipped=changed",
        ),
        (
            &[Runs(Here, "old=web new=web"), Critical("new")],
            ReapReplaced("old=web"),
            "skipped=changed",
        ),
        (
            &[Runs(Here, "old=web new=web"), Queued(Here, "new=web", &[])],
            ReapReplaced("old=web"),
            "skipped=changed",
        ),
    ]);
}

#[test]
fn an_entry_goes_only_while_its_agent_lacks_it_or_is_dead() {
    check(&[
        (
            &[Lists(Here, "web:80"), PortAccepts],
            ReapNotOnAgent("web:80"),
            "skipped=healthy",
        ),
        (
            &[
                Lists(Here, "web:80"),
                Saw(Here, "heir:80", Present),
                PortAccepts,
            ],
            ReapNotOnAgent("web:80"),
            "remove web from here with the fallback token; catalog",
        ),
        (
            &[Lists(Dead, "web:80"), PortAccepts],
            ReapDeadNode(Dead, "web:80"),
            "skipped=healthy",
        ),
        (
            &[Lists(Dead, "web:80"), Passing("web")],
            ReapDeadNode(Dead, "web:80"),
            "remove web from dead with the fallback token; catalog",
        ),
        (
            &[Lists(Here, "web")],
            ReapNotOnAgent("web"),
            "remove web from here with the fallback token; catalog",
        ),
        (&[Runs(Here, "web")], ReapNotOnAgent("web"), ""),
        (
            &[Lists(Here, "web"), Reloading],
            ReapNotOnAgent("web"),
            "waits: Watching",
        ),
        (
            &[Lists(Here, "web"), AnotherAgentAnswers],
            ReapNotOnAgent("web"),
            "skipped=several-agents",
        ),
        (
            &[Lists(Dead, "web")],
            ReapDeadNode(Dead, "web"),
            "remove web from dead with the fallback token; catalog",
        ),
        (&[Lists(Dead, "other")], ReapDeadNode(Dead, "web"), ""),
        (
            &[Lists(Live, "web")],
            ReapDeadNode(Live, "web"),
            "skipped=changed",
        ),
        (
            &[Lists(K8s, "web")],
            ReapDeadNode(K8s, "web"),
            "skipped=changed",
        ),
    ]);
}

#[test]
fn what_differs_from_the_plan_is_left() {
    check(&[
        (
            &[Runs(Here, "web:80"), Critical("web"), PortAccepts],
            SweepCritical("web:80"),
            "Differs(it is no longer stale)",
        ),
        (
            &[Runs(Here, "web")],
            PurgeSelected("web"),
            "remove web at here; LeftAgent",
        ),
        (
            &[Runs(Here, "web=other")],
            PurgeSelected("web"),
            "Differs(it was registered again)",
        ),
        (
            &[Lists(Here, "web"), Reloading],
            PurgeSelected("web"),
            "waits: Watching",
        ),
        (
            &[Runs(Here, "web p>web")],
            PurgeLinked("p>web"),
            "Differs(what it is linked to is still there)",
        ),
        (
            &[Runs(Here, "web"), Critical("web")],
            SweepCritical("web"),
            "remove web at here; LeftAgent",
        ),
        (
            &[Runs(Here, "web"), Passing("web")],
            SweepCritical("web"),
            "Differs(it is no longer stale)",
        ),
        (
            &[Runs(Here, "web")],
            SweepNotOnAgent("web"),
            "Differs(the agent has it again)",
        ),
        (
            &[Lists(Here, "web"), Reloading],
            SweepNotOnAgent("web"),
            "waits: Watching",
        ),
    ]);
}
