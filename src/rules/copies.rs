//! A client that registers through a load balancer leaves one instance on several agents.
//! With `--route-copies`, its deregister removes them all.

use std::mem::take;
use std::net::IpAddr;

use super::elsewhere::remove_on;
use super::facts::Query;
use super::intent::Origin;
use super::progress::{Answer, OtherCopy, Progress};
use super::report::{Action, Reason};
use super::routing::{Reach, has_own_authority};
use super::situation::Situation;
use super::step::{Flow, Pause, Step};
use crate::consul::{Node, ServiceEntry, Verdict};
use crate::model::{Instance, Kind};

/// A name with one of these in it means the host that looks it up.
const LOCAL_NAMES: [&str; 4] = [
    "localhost",
    "loopback",
    "docker.internal",
    "containers.internal",
];

/// Whether the same ID, name and port at this address is one process, whichever node lists it.
fn is_explicit(address: &str) -> bool {
    let host = address.trim_matches(['[', ']', '.']).to_ascii_lowercase();
    let is_label = |it: &str| {
        !it.is_empty()
            && it
                .chars()
                .all(|it| it.is_ascii_alphanumeric() || matches!(it, '-' | '_'))
    };
    match host.parse::<IpAddr>().map(|it| it.to_canonical()) {
        Ok(IpAddr::V4(ip)) => !ip.is_loopback() && !ip.is_unspecified() && !ip.is_link_local(),
        Ok(IpAddr::V6(ip)) => {
            !ip.is_loopback() && !ip.is_unspecified() && !ip.is_unicast_link_local()
        }
        Err(_) => {
            host.split('.').all(is_label)
                && host.contains(|it: char| it.is_ascii_alphabetic())
                && !LOCAL_NAMES.iter().any(|it| host.contains(it))
        }
    }
}

/// Whether all that other nodes have under an ID is one instance. A lone one at its node's address may be a replica.
pub fn are_one_instance(s: &Situation, holders: &[(&Node, &ServiceEntry)]) -> bool {
    let Some((
        _,
        ServiceEntry {
            instance: first, ..
        },
    )) = holders.first()
    else {
        return false;
    };
    s.policy.route_copies
        && has_own_authority(s)
        && is_explicit(&first.address)
        && holders.iter().all(|(_, row)| row.instance == *first)
        && holders
            .iter()
            .any(|(node, _)| node.address != first.address)
}

/// `carry_out` takes one located instance to its end.
pub fn remove_all(
    s: &Situation,
    p: &mut Progress,
    carry_out: fn(&Situation, &mut Progress) -> Flow,
) -> Flow {
    let Some(meant) = meant(s, p) else {
        return Ok(());
    };
    if !has_own_authority(s) {
        p.skip(Reason::NoToken);
        return Ok(());
    }
    let mut copies = match p.copies.take() {
        Some(copies) => copies,
        None => search(s, p, &meant)?,
    };
    let mut outcome = Ok(());
    for copy in copies.iter_mut().filter(|it| !it.progress.is_finished) {
        let step = locate(s, copy, &meant).and_then(|()| carry_out(s, &mut copy.progress));
        p.report.add(take(&mut copy.progress.report));
        match step {
            Ok(()) => {}
            Err(Step::Wait(Pause::Failed(error))) if !error.is_transient() => {
                p.lookup_failed(&error);
                copy.progress.is_finished = true;
            }
            // One that has to wait does not hold up the others.
            Err(Step::Wait(_)) => outcome = outcome.and(step),
            Err(_) => {
                outcome = step;
                break;
            }
        }
    }
    answer_caller(s, p, &copies);
    p.copies = Some(copies);
    outcome
}

/// `None` unless its copies are to go.
fn meant(s: &Situation, p: &Progress) -> Option<Instance> {
    let is_plain_call = matches!(
        s.intent.origin,
        Origin::AgentCall {
            is_forwarded: false,
            ..
        }
    );
    let applies = s.policy.route_copies && is_plain_call && s.intent.key.kind == Kind::Service;
    let is_refused = matches!(
        s.facts.own_verdict()?,
        Verdict::Denied | Verdict::Trouble | Verdict::Rejected
    );
    let instance = match p.targets.first() {
        _ if !applies || is_refused || s.standing.several_agents => None,
        Some(subject) => Some(&subject.instance).filter(|_| subject.has_left()),
        None => p.meant.as_ref().or(p
            .history_before
            .as_ref()
            .and_then(|it| it.instance.as_ref())),
    };
    instance.filter(|it| is_explicit(&it.address)).cloned()
}

fn search(s: &Situation, p: &mut Progress, meant: &Instance) -> Flow<Vec<OtherCopy>> {
    let found = s.read_list::<Vec<Node>>(Query::Search(meant.id.clone()))?;
    if found.is_filtered {
        p.skip(Reason::PartialView);
    }
    let dealt_with = [Some(&s.intent.site), p.targets.first().map(|it| &it.site)];
    let is_other = |node: &&Node| {
        dealt_with
            .iter()
            .flatten()
            .all(|it| it.node.as_ref() != Some(&node.name))
    };
    let has_copy = |node: &&Node| node.row(&meant.id).is_some_and(|it| it.instance == *meant);
    let copy = |node: &Node| OtherCopy {
        node: node.name.clone(),
        progress: Progress::default(),
    };
    Ok(found
        .value
        .iter()
        .filter(is_other)
        .filter(has_copy)
        .map(copy)
        .collect())
}

fn locate(s: &Situation, OtherCopy { node, progress }: &mut OtherCopy, meant: &Instance) -> Flow {
    if progress.is_located {
        Ok(())
    } else {
        remove_on(s, progress, s.site_of(node)?, meant, Reach::Agent)
    }
}

/// The caller gets 200 once any copy has gone, and is told if another stays.
fn answer_caller(s: &Situation, p: &mut Progress, copies: &[OtherCopy]) {
    let has_gone = |progress: &Progress| progress.removed_subject().is_some();
    let has_copy_gone = copies.iter().any(|it| has_gone(&it.progress));
    let left: Vec<&OtherCopy> = copies
        .iter()
        .filter(|it| it.progress.is_finished && !has_gone(&it.progress))
        .collect();
    p.report.copies_left = left.iter().map(|it| it.node.clone()).collect();
    if !has_gone(p) && !has_copy_gone {
        let failure = left
            .iter()
            .map(|it| &it.progress.answer)
            .find(|it| !matches!(it, Answer::Consuls));
        failure.into_iter().for_each(|it| p.answer = it.clone());
        return;
    }
    p.acknowledge(s);
    if has_copy_gone {
        p.report.skipped.remove(&Reason::WasHere);
    }
    if !left.is_empty() {
        p.skip(Reason::CopyLeft);
        p.did(Action::Partial);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::rules::scene::check;

    #[test]
    fn an_address_that_means_another_host_on_each_node_is_not_explicit() {
        for address in [
            "",
            "127.0.0.1",
            "127.0.1.1",
            "::1",
            "[::1]",
            "::ffff:127.0.0.1",
            "0.0.0.0",
            "::",
            "LocalHost.",
        ] {
            assert!(!is_explicit(address), "{address}");
        }
        let odd = [
            "127.0.0.1:80",
            "127.1",
            "::1%lo",
            "unix:///run/a",
            "169.254.1.1",
            "fe80::1",
            "host.docker.internal",
            "ip6-localhost",
        ];
        assert!(!odd.into_iter().any(is_explicit));
        assert!(
            ["192.0.2.1", "2001:db8::1", "web.example"]
                .into_iter()
                .all(is_explicit)
        );
    }

    #[test]
    fn copies_go_and_replicas_stay() {
        const BOTH: &str = "--route-copies, here runs web@a, live runs web@a";
        check(&[
            ("here runs web@a, live runs web@a", "deregister web", ""),
            (BOTH, "deregister web", "remove web at live; routed"),
            (
                &format!("{BOTH} p>web"),
                "deregister web",
                "remove web at live; remove p at live; linked, routed",
            ),
            (
                &format!("{BOTH}, the caller has no token"),
                "deregister web",
                "skipped=no-token",
            ),
            (&format!("{BOTH}, web is denied"), "deregister web", ""),
            (
                &format!("{BOTH}, web is registered meanwhile"),
                "deregister web",
                "routed, partial, skipped=copy-left, skipped=changed",
            ),
            (
                &format!("{BOTH}, another agent answers"),
                "deregister web",
                "partial, skipped=copy-left, skipped=wrong-agent",
            ),
            (
                "--route-copies, here runs web@a, live runs web@b",
                "deregister web",
                "",
            ),
            (
                "--route-copies, here runs web, live runs web",
                "deregister web",
                "",
            ),
            (
                "--route-copies, here runs web@localhost, live runs web@localhost",
                "deregister web",
                "",
            ),
        ]);
    }

    #[test]
    fn they_go_although_this_agent_has_none() {
        check(&[
            (
                "--route-copies, dead lists web@a, live runs web@a",
                "deregister web",
                "remove web from dead; queue web InstanceAndLinks; remove web at live; Gone; catalog, routed, queued",
            ),
            (
                "--route-copies, live runs web@a",
                "deregister web",
                "remove web at live; Gone; routed",
            ),
            (
                "--route-copies, live runs web@a, web is denied",
                "deregister web",
                "Failed; routed",
            ),
            (
                "--route-copies, live runs web@live",
                "deregister web",
                "skipped=live-node",
            ),
            (
                "--route-copies, dead lists web@b, live runs web@a",
                "deregister web",
                "skipped=ambiguous",
            ),
            (
                "--route-copies, here saw web@a vanish, live runs web@a",
                "deregister web",
                "remove web at live; Gone; routed",
            ),
            (
                "--route-copies, here saw web@b vanish, live runs web@a",
                "deregister web",
                "skipped=was-here",
            ),
            (
                "--route-copies, dead saw web@a removed, live runs web@a",
                "deregister web",
                "remove web at live; Gone; routed, already-removed",
            ),
        ]);
    }
}
