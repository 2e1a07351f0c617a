//! A deregister at the agent, as far as its own node.

use crate::engine::cases::facts::*;
use crate::engine::cases::run::{check, run};
use crate::store::Presence;

#[test]
fn what_the_agents_answer_leads_to() {
    check(&[
        (&[Runs(Here, "web")], Deregister(Here, "web"), ""),
        (
            &[Runs(Here, "web"), Denied("web")],
            Deregister(Here, "web"),
            "",
        ),
        (
            &[Runs(Here, "web p>web"), SeveralAgents],
            Deregister(Here, "web"),
            "skipped=several-agents",
        ),
        (
            &[Lists(K8s, "web"), SeveralAgents],
            Deregister(Here, "web"),
            "skipped=several-agents",
        ),
        (
            &[
                Runs(Here, "web"),
                Saw(Here, "web", Present),
                AgentCannotSync,
                LookupsFail,
            ],
            Deregister(Here, "web"),
            "queue web LeftAgent with links; queued, partial",
        ),
    ]);
}

#[test]
fn an_agent_that_is_away_gets_the_removal_later_only_with_proof() {
    check(&[
        (
            &[AgentIsAway, CallerRegistered(Here, "web")],
            Deregister(Here, "web"),
            "queue web Unsent with links; queued",
        ),
        (
            &[AgentIsAway, AclsAreOff],
            Deregister(Here, "web"),
            "queue web Unsent with links; queued",
        ),
        (
            &[AgentIsAway, AnotherRegistered(Here, "web"), TrustAny],
            Deregister(Here, "web"),
            "skipped=no-proof",
        ),
        (
            &[AgentIsAway, CallerRegistered(Here, "web"), NoFallbackToken],
            Deregister(Here, "web"),
            "skipped=fallback-token-file",
        ),
        (
            &[ReplyIsLost, AclsAreOff],
            Deregister(Here, "web"),
            "skipped=not-found",
        ),
    ]);
}

#[test]
fn an_id_with_a_tie_is_never_sought_elsewhere() {
    check(&[
        (
            &[Lists(K8s, "web"), Lists(Here, "web")],
            Deregister(Here, "web"),
            "remove web from here; queue web Unconfirmed; Gone; catalog",
        ),
        (
            &[Lists(K8s, "web"), Saw(Here, "web", Vanish)],
            Deregister(Here, "web"),
            "skipped=was-here",
        ),
        (
            &[Lists(K8s, "web"), Saw(Here, "web", Present)],
            Deregister(Here, "web"),
            "skipped=was-here",
        ),
        (
            &[Lists(K8s, "web"), Saw(Here, "web", Removed)],
            Deregister(Here, "web"),
            "Gone; already-removed",
        ),
        (
            &[Lists(K8s, "web"), Has(Here, "web-1=web")],
            Deregister(Here, "web"),
            "skipped=name-not-id",
        ),
        (
            &[
                Lists(K8s, "web"),
                Saw(Here, "web-1=web", Present),
                Reloading,
            ],
            Deregister(Here, "web"),
            "skipped=name-not-id",
        ),
        (
            &[
                Lists(K8s, "web"),
                HereWasDead,
                Saw(Here, "web", Vanish),
                Lists(Dead, "web"),
            ],
            Deregister(Here, "web"),
            "remove web from dead; Gone; catalog",
        ),
        (
            &[Lists(Here, "web"), AnotherAgentAnswers],
            Deregister(Here, "web"),
            "skipped=several-agents",
        ),
        (
            &[Lists(Here, "web"), NoCatalogFallback],
            Deregister(Here, "web"),
            "skipped=catalog-fallback",
        ),
    ]);
}

#[test]
fn a_repeat_finds_out_what_the_first_call_did_and_finishes_it() {
    check(&[
        (
            &[Saw(Here, "web", MaybeRemoved)],
            Deregister(Here, "web"),
            "queue web Unconfirmed; Gone; already-removed",
        ),
        (
            &[Saw(Here, "web", MaybeRemoved), Runs(Here, "web")],
            Deregister(Here, "web"),
            "",
        ),
        (
            &[Saw(Here, "web", MaybeRemoved), Runs(Here, "p>web")],
            Deregister(Here, "web"),
            "remove p at here; queue web Unconfirmed; Gone; linked, already-removed",
        ),
        (
            &[Saw(Here, "web", Unfinished), Runs(Here, "p>web")],
            Deregister(Here, "web"),
            "remove p at here; Gone; linked, already-removed",
        ),
        (
            &[Saw(Here, "web", Removed), Runs(Here, "p>web")],
            Deregister(Here, "web"),
            "Gone; already-removed",
        ),
        (
            &[
                Saw(Here, "p>web", Unfinished),
                Runs(Here, "web"),
                AnotherRegistered(Here, "web"),
                RegistersAreNew,
            ],
            Deregister(Here, "p"),
            "Gone; already-removed, skipped=changed",
        ),
    ]);
}

#[test]
fn an_entry_that_the_agent_leaves_behind_is_cleared() {
    check(&[
        (
            &[Runs(Here, "web"), AgentCannotSync],
            Deregister(Here, "web"),
            "remove web from here with the fallback token; catalog",
        ),
        (
            &[Runs(Here, "web"), AgentCannotSync, NoFallbackToken],
            Deregister(Here, "web"),
            "remove web from here; catalog",
        ),
        (
            &[Has(Here, "web"), Lists(Here, "web=other"), AgentCannotSync],
            Deregister(Here, "web"),
            "",
        ),
        (
            &[
                Runs(Here, "web"),
                AgentCannotSync,
                RegisteredMeanwhile("web"),
            ],
            Deregister(Here, "web"),
            "skipped=changed",
        ),
        (
            &[Lists(Here, "consul")],
            Deregister(Here, "consul"),
            "skipped=reserved",
        ),
    ]);
}

#[test]
fn a_dead_token_is_rescued_only_for_what_it_registered() {
    check(&[
        (
            &[
                Runs(Here, "web"),
                TokenIsDead,
                CallerRegistered(Here, "web"),
            ],
            Deregister(Here, "web"),
            "remove web at here with the fallback token; Gone; fallback-token",
        ),
        (
            &[
                Runs(Here, "web"),
                TokenIsDead,
                AnotherRegistered(Here, "web"),
            ],
            Deregister(Here, "web"),
            "skipped=fallback-trust",
        ),
        (
            &[
                Runs(Here, "web"),
                TokenIsDead,
                CallerRegistered(Here, "web"),
                LeaderKnowsTheToken,
            ],
            Deregister(Here, "web"),
            "",
        ),
        (
            &[
                Runs(Here, "web"),
                TokenIsDead,
                CallerRegistered(Here, "web=other"),
            ],
            Deregister(Here, "web"),
            "skipped=fallback-trust",
        ),
    ]);
}

#[test]
fn a_check_is_rescued_and_cleared_like_an_instance() {
    check(&[
        (&[Runs(Here, "disk")], DeregisterCheck("disk"), ""),
        (
            &[Runs(Here, "disk"), AgentCannotSync],
            DeregisterCheck("disk"),
            "remove disk from here with the fallback token; catalog",
        ),
        (
            &[Lists(Here, "disk")],
            DeregisterCheck("disk"),
            "remove disk from here; queue disk Unconfirmed; Gone; catalog",
        ),
        (
            &[Runs(Here, "disk"), TokenIsDead],
            DeregisterCheck("disk"),
            "skipped=fallback-trust",
        ),
        (&[Lists(K8s, "disk")], DeregisterCheck("disk"), ""),
    ]);
}

#[test]
fn a_call_whose_namespace_is_unknown_is_only_forwarded() {
    check(&[
        (
            &[ScopeIsUnknown, Runs(Here, "web p>web")],
            Deregister(Here, "web"),
            "skipped=implicit-namespace",
        ),
        (
            &[ScopeIsUnknown, Lists(K8s, "web p>web")],
            DeregisterInCatalog(K8s, "web"),
            "skipped=implicit-namespace",
        ),
        (
            &[ScopeIsUnknown, Lists(Dead, "web")],
            Deregister(Dead, "web"),
            "MemberDead; skipped=implicit-namespace",
        ),
    ]);
}

#[test]
fn what_no_live_agent_has_accepted_is_confirmed_later() {
    check(&[
        (
            &[Runs(Here, "web"), Lists(Here, "p>web")],
            Deregister(Here, "web"),
            "remove p from here; queue p Unconfirmed; linked, catalog",
        ),
        (
            &[Runs(Here, "web"), Saw(Here, "p>web", Present)],
            Deregister(Here, "web"),
            "queue p Unconfirmed",
        ),
        (
            &[Runs(Here, "web web-sidecar-proxy>web")],
            Deregister(Here, "web"),
            "linked",
        ),
        (
            &[Lists(Here, "web"), NoFallbackToken],
            Deregister(Here, "web"),
            "remove web from here; queue web Unconfirmed; Gone; catalog",
        ),
        (
            &[Lists(Here, "web"), Queued(Here, "web", &[])],
            Deregister(Here, "web"),
            "remove web from here; queue web Unsent with links; Gone; catalog",
        ),
    ]);
}

#[test]
fn a_repair_that_gives_up_queues_what_it_has_left() {
    check(&[
        (
            &[Runs(Here, "web p>web"), MeetsAnOverload("p")],
            Deregister(Here, "web"),
            "queue web LeftAgent with links; queued, partial",
        ),
        (
            &[Saw(Here, "web", Unfinished), LeaderIsLost],
            Deregister(Here, "web"),
            "queue web LeftAgent with links; Gone; already-removed, queued, partial",
        ),
    ]);
}

#[test]
fn what_a_call_leaves_in_the_record() {
    for (facts, expected) in [
        (
            &[Runs(Here, "web")][..],
            Some(Presence::Removed { links_done: true }),
        ),
        (
            &[Runs(Here, "web p>web"), Denied("p")],
            Some(Presence::Removed { links_done: false }),
        ),
        (&[Runs(Here, "web"), Denied("web")], Some(Presence::Present)),
        (
            &[Runs(Here, "web"), Saw(Here, "web", Removed), Denied("web")],
            Some(Presence::Present),
        ),
        (
            &[Runs(Here, "web"), ReplyIsLost],
            Some(Presence::MaybeRemoved),
        ),
        (
            &[Saw(Here, "web", Present), AgentIsAway],
            Some(Presence::MaybeRemoved),
        ),
        (&[Lists(Here, "web")], Some(Presence::RemovedFromCatalog)),
        (
            &[Saw(Here, "web", Present), AclsAreOff],
            Some(Presence::Vanished),
        ),
        (&[Lists(K8s, "web"), AgentIsAway], None),
        (
            &[
                Lists(K8s, "web"),
                LookupsFail,
                AclsAreOff,
                NoCatalogFallback,
            ],
            None,
        ),
    ] {
        assert_eq!(
            run(facts, Deregister(Here, "web")).presence,
            expected,
            "{facts:?}"
        );
    }
}
