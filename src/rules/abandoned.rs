//! A call that waited in the socket's backlog while the shim was down, and whose caller has given up.
//! Anything may have been registered at the agent since, and with no shim that would have come after the call.

use jiff::Timestamp;

use super::facts::Query;
use super::progress::{Answer, Progress};
use super::report::Reason;
use super::situation::Situation;
use super::step::{Flow, Pause, Step};
use super::{health, queueing, zombies};
use crate::consul::{Check, Node, ServiceEntry};
use crate::model::{Id, Instance, Key, Kind, NodeKey, Probe};
use crate::store::{State, Tables};

/// Whether the shim knew this very instance before it started, and has seen no register of it since.
pub fn was_known_before(
    tables: &Tables,
    key: &Key,
    found: &Instance,
    started_at: Timestamp,
) -> bool {
    known_before(tables, key, started_at).any(|known| known.describes(found))
}

fn known_before<'t>(
    tables: &'t Tables,
    key: &Key,
    started_at: Timestamp,
) -> impl Iterator<Item = &'t Instance> {
    let listed = tables
        .history
        .get(key)
        .filter(|it| it.state == State::Present && it.since <= started_at);
    let registered = tables
        .ledger
        .get(key)
        .filter(|it| it.registered_at <= started_at);
    listed
        .and_then(|it| it.instance.as_ref())
        .into_iter()
        .chain(registered.map(|it| &it.instance))
}

/// What the shim finds under the ID of such a deregister.
enum Finding<'a> {
    /// The instance that the shim knew, with no sign of life.
    Dead,
    /// Its checks may be from before its death, or those of a new process that is still starting.
    Undecided(&'a Instance),
    Stays(Reason),
}

/// Such a deregister goes ahead only for the instance that the shim knew, and only if that is not alive:
/// a new process on the same port looks just like the old one.
pub fn is_still_meant(s: &Situation, p: &mut Progress) -> Flow {
    let is_undecided = p.look.is_none() && s.facts.own_call.is_none();
    let Some(started_at) = s.intent.caller.gone_before.filter(|_| is_undecided) else {
        return Ok(());
    };
    s.lock(vec![s.intent.key.clone()])?;
    let (reason, to_queue) = match examine(s, started_at) {
        Ok(Finding::Dead) => return Ok(()),
        Ok(Finding::Undecided(instance)) => (Reason::Healthy, Some(instance)),
        Ok(Finding::Stays(reason)) => (reason, None),
        Err(Step::Wait(Pause::Failed(error))) => {
            let known = known_before(s.tables, &s.intent.key, started_at).next();
            (
                Reason::LookupFailed,
                known.filter(|_| error.is_unreachable()),
            )
        }
        Err(step) => return Err(step),
    };
    // A queued removal waits until the checks have had their time, and spares each instance that passes then.
    if to_queue.is_some() && s.intent.site.agent.is_some() {
        queueing::queue_unsent(s, p, &s.intent.site, to_queue, queueing::Told::Error)?;
    }
    p.answer = Answer::TooLate;
    p.leave(reason)
}

fn examine<'a>(s: &Situation<'a>, started_at: Timestamp) -> Flow<Finding<'a>> {
    let key = &s.intent.key;
    if key.kind == Kind::Check {
        // Nothing tells a check from a newer one with its ID.
        return Ok(Finding::Stays(Reason::Changed));
    }
    let Some((named, checks)) = look_up(s, &key.id)? else {
        return Ok(Finding::Stays(Reason::NotFound));
    };
    // The destination's life counts too, since it would follow its proxy. A proxy serves nothing by itself.
    let mut at_stake = vec![(named, checks)];
    if let Some(destination) = &named.instance.destination {
        at_stake.extend(look_up(s, &destination.id)?);
    }
    let proxies = proxies_of(s, named.instance.family_id())?;
    let mut family = at_stake
        .iter()
        .map(|(row, _)| &row.instance)
        .chain(&proxies);
    if !family.all(|it| was_known_before(s.tables, &key.neighbour(&it.id), it, started_at)) {
        return Ok(Finding::Stays(Reason::Changed));
    }
    for (row, checks) in &at_stake {
        if port_accepts(s, row, checks)? {
            return Ok(Finding::Stays(Reason::Healthy));
        }
    }
    let may_be_alive = |(row, checks): &(&ServiceEntry, &[Check])| {
        let entry = s.tables.ledger.get(&key.neighbour(&row.instance.id));
        // The checks of a register that was abandoned too say only what its caller wrote in them.
        let is_from_backlog = entry.is_some_and(|it| it.registered_at == started_at);
        let has_failed = checks.iter().any(|it| it.is_critical() && it.has_run());
        let is_starting = s.intent.site.agent.is_some()
            && !has_failed
            && checks.iter().any(|it| !it.is_maintenance());
        !is_from_backlog && (is_starting || health::is_healthy(*checks))
    };
    Ok(if at_stake.iter().any(may_be_alive) {
        Finding::Undecided(&named.instance)
    } else {
        Finding::Dead
    })
}

/// At the agent that the caller addressed, or else in the catalog.
fn look_up<'a>(s: &Situation<'a>, id: &Id) -> Flow<Option<(&'a ServiceEntry, &'a [Check])>> {
    if let Some(agent) = s.intent.site.agent {
        let found = s.read::<Option<(ServiceEntry, Vec<Check>)>>(Query::ServiceWithChecks(
            agent,
            id.clone(),
        ))?;
        return Ok(found.as_ref().map(|(row, checks)| (row, &checks[..])));
    }
    let Some((node, row)) = node_with(s, id)?.and_then(|node| Some((node, node.row(id)?))) else {
        return Ok(None);
    };
    Ok(Some((
        row,
        s.read::<Vec<Check>>(Query::EntryChecks(node.name.clone(), id.clone()))?,
    )))
}

fn proxies_of(s: &Situation, destination: &Id) -> Flow<Vec<Instance>> {
    let listed: Vec<Instance> = match s.intent.site.agent {
        Some(agent) => {
            let rows = s.read::<Vec<ServiceEntry>>(Query::Proxies(agent, destination.clone()))?;
            rows.iter().map(|row| row.instance.clone()).collect()
        }
        None => node_with(s, destination)?
            .into_iter()
            .flat_map(Node::instances)
            .collect(),
    };
    Ok(listed
        .into_iter()
        .filter(|it| {
            it.destination
                .as_ref()
                .is_some_and(|it| it.id == *destination)
        })
        .collect())
}

fn node_with<'a>(s: &Situation<'a>, id: &Id) -> Flow<Option<&'a Node>> {
    let Some(name) = s.intent.site.node.clone() else {
        return Ok(None);
    };
    Ok(s.read::<Vec<Node>>(Query::Entries(name, id.clone()))?
        .first())
}

fn port_accepts(s: &Situation, row: &ServiceEntry, checks: &[Check]) -> Flow<bool> {
    let node_address = node_with(s, &row.instance.id)?.map_or("", |node| node.address.as_str());
    let is_on_this_host =
        s.intent.key.home == NodeKey::ThisAgent && s.standing.agent_is_on_this_host;
    let endpoint = zombies::seen([row], checks)
        .first()
        .and_then(|it| it.endpoint(node_address, is_on_this_host));
    let probe = endpoint
        .map(|endpoint| s.read::<Probe>(Query::Probe(endpoint)))
        .transpose()?;
    Ok(probe == Some(&Probe::Accepted))
}

#[cfg(test)]
mod tests {
    use crate::rules::scene::check;

    #[test]
    fn only_a_known_instance_that_is_not_alive_goes() {
        for (facts, expected) in [
            ("here runs web, here saw web present", ""),
            ("here runs web, caller registered web on here", ""),
            ("here runs web, here saw web present, web is critical", ""),
            (
                "here runs web, caller registered web on here, web is passing",
                "queue web InstanceAndLinks; TooLate; queued, skipped=healthy",
            ),
            (
                "here runs web p>web, here saw web present",
                "TooLate; skipped=changed",
            ),
            ("here runs web", "TooLate; skipped=changed"),
            (
                "here runs web@new, here saw web present",
                "TooLate; skipped=changed",
            ),
            (
                "here runs web, caller registered web on here now",
                "TooLate; skipped=changed",
            ),
            ("k8s lists web", "TooLate; skipped=not-found"),
            (
                "the agent is away, caller registered web on here",
                "queue web InstanceAndLinks; TooLate; queued, skipped=lookup-failed",
            ),
        ] {
            check(&[(
                &format!("the caller had gone, {facts}"),
                "deregister web",
                expected,
            )]);
        }
    }

    #[test]
    fn no_newer_instance_goes_as_a_link_or_loses_a_check() {
        let proxy = "the caller had gone, here runs web p>web, here saw p>web present";
        check(&[
            (proxy, "deregister p", "TooLate; skipped=changed"),
            (
                &format!("{proxy}, here saw web present"),
                "deregister p",
                "remove web at here; linked",
            ),
            (
                "the caller had gone, here runs disk",
                "deregister-check disk",
                "TooLate; skipped=changed",
            ),
        ]);
    }
}
