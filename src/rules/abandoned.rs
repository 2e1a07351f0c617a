//! A call that waited in the socket's backlog while the shim was down, and whose caller has given up.
//! Anything may have been registered at the agent since, and with no shim that would have come after the call.

use jiff::Timestamp;

use super::facts::Query;
use super::intent::Origin;
use super::progress::{Answer, Progress};
use super::report::Reason;
use super::situation::Situation;
use super::step::{Flow, Pause, Step};
use super::{health, queueing, zombies};
use crate::consul::{Check, Node, Row};
use crate::model::{Home, Instance, Key, Kind, Probe};
use crate::store::{State, Tables};

/// Whether the shim knew this very instance before it started, and has seen no register of it since.
pub fn was_known_before(tables: &Tables, key: &Key, found: &Instance, started_at: Timestamp) -> bool {
    known_before(tables, key, started_at).any(|known| known.describes(found))
}

fn known_before<'t>(tables: &'t Tables, key: &Key, started_at: Timestamp) -> impl Iterator<Item = &'t Instance> {
    let listed = tables.history.get(key).filter(|it| it.state == State::Present && it.since <= started_at);
    let registered = tables.ledger.get(key).filter(|it| it.registered_at <= started_at);
    listed.and_then(|it| it.instance.as_ref()).into_iter().chain(registered.map(|it| &it.instance))
}

/// Such a deregister goes ahead only for the instance that the shim knew, and only if that is not alive:
/// a new process on the same port looks just like the old one.
pub fn is_still_meant(s: &Situation, p: &mut Progress) -> Flow {
    let is_undecided = p.look.is_none() && s.facts.own_call.is_none() && s.intent.key.kind == Kind::Service;
    let Some(started_at) = s.intent.caller.gone_before.filter(|_| is_undecided) else { return Ok(()) };
    s.lock(vec![s.intent.key.clone()])?;
    let reason = match reason_to_leave(s, started_at) {
        Ok(None) => return Ok(()),
        Ok(Some(reason)) => reason,
        Err(Step::Wait(Pause::Failed(error))) => {
            // A queued removal makes the same tests when the agent is back.
            let known = known_before(s.tables, &s.intent.key, started_at).next();
            if known.is_some() && error.is_unreachable() && s.intent.site.agent.is_some() {
                queueing::queue_unsent(s, p, &s.intent.site, known, queueing::Told::Error)?;
            }
            Reason::LookupFailed
        }
        Err(step) => return Err(step),
    };
    p.answer = Answer::TooLate;
    p.leave(reason)
}

fn reason_to_leave(s: &Situation, started_at: Timestamp) -> Flow<Option<Reason>> {
    let (key, site) = (&s.intent.key, &s.intent.site);
    let node_in_catalog = || match site.node.clone() {
        Some(name) => Ok(s.read::<Vec<Node>>(Query::Entries(name, key.id.clone()))?.first()),
        None => Ok(None),
    };
    let (row, checks): (&Row, &[Check]) = match (&s.intent.origin, site.agent) {
        (Origin::AgentCall { .. }, Some(agent)) => {
            match s.read::<Option<(Row, Vec<Check>)>>(Query::ServiceWithChecks(agent, key.id.clone()))? {
                Some((row, checks)) => (row, checks),
                None => return Ok(Some(Reason::NotFound)),
            }
        }
        _ => match node_in_catalog()?.and_then(|node| Some((node, node.row(&key.id)?))) {
            Some((node, row)) => (row, s.read::<Vec<Check>>(Query::EntryChecks(node.name.clone(), key.id.clone()))?),
            None => return Ok(Some(Reason::NotFound)),
        },
    };
    if !was_known_before(s.tables, key, &row.instance, started_at) {
        return Ok(Some(Reason::Changed));
    }
    if health::is_healthy(checks) {
        return Ok(Some(Reason::Healthy));
    }
    let node_address = node_in_catalog()?.map_or("", |node| node.address.as_str());
    let is_on_this_host = key.home == Home::ThisAgent && s.standing.agent_is_on_this_host;
    let endpoint = zombies::seen([row], checks).first().and_then(|it| it.endpoint(node_address, is_on_this_host));
    let probe = endpoint.map(|endpoint| s.read::<Probe>(Query::Probe(endpoint))).transpose()?;
    Ok((probe == Some(&Probe::Accepted)).then_some(Reason::Healthy))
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
            ("here runs web, here saw web present, web is passing", "TooLate; skipped=healthy"),
            ("here runs web", "TooLate; skipped=changed"),
            ("here runs web@new, here saw web present", "TooLate; skipped=changed"),
            ("here runs web, caller registered web on here now", "TooLate; skipped=changed"),
            ("k8s lists web", "TooLate; skipped=not-found"),
            (
                "the agent is away, caller registered web on here",
                "queue web InstanceAndLinks; TooLate; queued, skipped=lookup-failed",
            ),
        ] {
            check(&[(&format!("the caller had gone, {facts}"), "deregister web", expected)]);
        }
    }
}
