//! Finds the links that go with a removed instance.
//!
//! An agent's list alone will not do, since a reload takes services out of it.
//! The history and the catalog show what it may be missing. The list is costly too,
//! so it is not read for a destination whose proxies those two can be trusted to have.

use std::collections::BTreeMap;

use super::facts::Query;
use super::intent::{Agent, NodeRoute, Origin};
use super::links::{self, is_link};
use super::policy::FanOut;
use super::progress::{Look, Progress, Stage, Target};
use super::report::Reason;
use super::situation::Situation;
use super::step::{Flow, failed};
use super::{absence, failing_check, health, history, removal};
use crate::consul::{NodeState, ServiceEntry};
use crate::model::{Id, Instance, Key, Kind};
use crate::store::{InstanceState, State, Work};

/// What may be linked to one instance.
#[derive(Default)]
pub struct Family {
    /// The agent has listed these, or there is no agent to ask.
    pub certain: BTreeMap<Id, Instance>,
    /// Only the history or the catalog has these.
    pub doubtful: BTreeMap<Id, Instance>,
    is_filtered: bool,
}

/// Links go at the agent even while the servers are down, unless the catalog has to say that a proxy is the last.
pub fn links_on_agent(s: &Situation, p: &mut Progress) -> Flow {
    let Some(subject) = subject(s, p).filter(|_| !p.has_listed_agent) else {
        return Ok(());
    };
    let Some(agent) = subject.site.agent else {
        return Ok(());
    };
    let needs_catalog = subject.instance.destination.is_some() && !is_well_known(s, &subject.key);
    let expects_links = subject.instance.destination.is_some()
        || history_will_do(s, &subject.key, &subject.instance)
        || !remembered(s, &subject.key, &subject.instance).is_empty();
    if let (Some(node), Some(proxies), false) = (
        &subject.site.node,
        links::proxies_query(s, agent, &subject.instance),
        expects_links,
    ) {
        s.read_together(proxies, [removal::catalog_query(s, p, &subject, node)])?;
    }
    take_links(s, p, &subject, needs_catalog)?;
    p.has_listed_agent = true;
    Ok(())
}

pub fn links_in_catalog(s: &Situation, p: &mut Progress) -> Flow {
    let Some(subject) = subject(s, p).filter(|_| !p.has_listed_catalog) else {
        return Ok(());
    };
    let Some(node) = &subject.site.node else {
        return Ok(());
    };
    // A proxy has one destination at the most.
    let is_complete = subject.instance.destination.is_some() && p.targets.len() > 1;
    if !is_complete && !removal::is_clear(s, p, &subject, node)? {
        take_links(s, p, &subject, true)?;
    }
    p.has_listed_catalog = true;
    Ok(())
}

fn is_well_known(s: &Situation, key: &Key) -> bool {
    key.is_watched() && s.standing.history_is_complete && s.standing.agent_is_steady
}

/// A proxy that is too new for the history is in the catalog, which every call's repair reads.
/// To miss one would remove nothing, whereas a destination goes only on the agent's own word.
pub fn history_will_do(s: &Situation, key: &Key, removed: &Instance) -> bool {
    s.intent.is_call()
        && removed.destination.is_none()
        && is_well_known(s, key)
        && s.standing.own_node.is_some()
}

/// Background work queues each link instead, so that each is judged by its own checks.
fn subject(s: &Situation, p: &Progress) -> Option<Target> {
    let subject = p
        .removed_subject()
        .filter(|it| it.key.kind == Kind::Service && s.intent.is_call())?;
    // A live agent restores an entry that was removed from the catalog alone, so its links are still needed.
    let comes_back = subject.site.state == NodeState::Live && subject.site.agent.is_none();
    (s.policy.fan_out != FanOut::Off && !comes_back).then(|| subject.clone())
}

fn take_links(s: &Situation, p: &mut Progress, subject: &Target, with_catalog: bool) -> Flow {
    let mut family = family(s, &subject.site, &subject.instance, with_catalog)?;
    if let Some(Look::Found {
        nested_sidecar: Some(sidecar),
        ..
    }) = &p.look
    {
        family
            .doubtful
            .entry(sidecar.id.clone())
            .or_insert(sidecar.clone());
    }
    for link in followers(s, p, &subject.site, &subject.instance, &family)? {
        let (key, site) = (subject.key.neighbour(&link.id), &subject.site);
        if p.targets.iter().any(|it| it.key == key) {
            continue;
        }
        if p.repeats
            .is_some_and(|removed_at| links::is_registered_since(s, &key, removed_at))
        {
            p.skip(Reason::Changed);
            continue;
        }
        if s.policy.spare_healthy
            && link.destination.is_none()
            && health::may_be_healthy(s, site, &link)?
        {
            p.skip(Reason::Healthy);
            continue;
        }
        let is_listed =
            family.certain.contains_key(&link.id) && link.id != subject.key.id.nested_sidecar();
        p.targets.push(Target {
            follows: Some(subject.instance.clone()),
            seen_in: is_listed.then_some(s.facts.round),
            tell_on_return: subject.tell_on_return,
            ..Target::new(
                s,
                site,
                &link,
                if site.agent.is_some() {
                    Stage::OnAgent
                } else {
                    Stage::InCatalog
                },
            )
        });
    }
    Ok(())
}

pub fn family(
    s: &Situation,
    site: &NodeRoute,
    member: &Instance,
    with_catalog: bool,
) -> Flow<Family> {
    let (root, key) = (member.family_id(), s.intent.key.on(&site.home));
    let by_id = |instance: &Instance| (instance.id.clone(), instance.clone());
    let mut family = Family::default();
    if let Some(agent) = site.agent {
        family
            .doubtful
            .extend(remembered(s, &key, member).into_iter().map(by_id));
        let listed =
            (!history_will_do(s, &key, member)).then(|| Query::Proxies(agent, root.clone()));
        match listed
            .map(|query| s.try_read::<Vec<ServiceEntry>>(query))
            .transpose()?
        {
            None => {}
            Some(Ok(proxies)) => {
                family
                    .certain
                    .extend(proxies.value.iter().map(|row| by_id(&row.instance)));
                family.is_filtered = proxies.is_filtered;
            }
            Some(Err(error)) if error.is_withheld() => family.is_filtered = true,
            Some(Err(error)) => return Err(failed(error)),
        }
        if member.destination.is_some() {
            match s.try_read::<Option<ServiceEntry>>(Query::Service(agent, root.clone()))? {
                Ok(found) => family
                    .certain
                    .extend(found.value.iter().map(|row| by_id(&row.instance))),
                Err(error) if error.is_transient() => return Err(failed(error)),
                Err(_) => family.is_filtered = true,
            }
        }
    }
    if let Some(node) = site.node.as_ref().filter(|_| with_catalog) {
        let entries = s.entries(node, root)?;
        family.is_filtered |= entries.is_filtered && site.agent.is_none();
        let side = if site.agent.is_some() {
            &mut family.doubtful
        } else {
            &mut family.certain
        };
        let record = |entry: &Instance| s.tables.history.get(&key.neighbour(&entry.id));
        side.extend(
            entries
                .instances
                .into_iter()
                .map(|it| by_id(&history::as_last_listed(record(&it), it))),
        );
    }
    if site.state == NodeState::Dead && member.destination.is_some() {
        // The agent may have died before it could tell the catalog of a proxy.
        let is_unlisted =
            |it: &&Instance| it.destination.is_some() && !family.certain.contains_key(&it.id);
        let stays = |it: &Instance| s.tables.pending.get(&key.neighbour(&it.id)).is_none();
        family.is_filtered |= remembered(s, &key, member)
            .into_iter()
            .filter(is_unlisted)
            .any(stays);
    }
    family
        .doubtful
        .retain(|id, _| !family.certain.contains_key(id));
    Ok(family)
}

/// The last question before a destination follows its proxy, since a wait may have passed after it was chosen.
pub fn has_gained_a_proxy(s: &Situation, target: &Target, agent: Agent) -> Flow<bool> {
    let is_queued_link =
        matches!(&s.intent.origin, Origin::Queue { pending, .. } if pending.follows.is_some());
    if target.instance.destination.is_some() || target.follows.is_none() && !is_queued_link {
        return Ok(false);
    }
    for ServiceEntry {
        instance: proxy, ..
    } in s.read::<Vec<ServiceEntry>>(Query::Proxies(agent, target.key.id.clone()))?
    {
        // The list may be from before the removal of the proxy that it follows.
        let is_leader = target.follows.as_ref().is_some_and(|it| it.id == proxy.id);
        if is_link(proxy, &target.instance)
            && (!is_leader || s.on_agent(agent, Kind::Service, &proxy.id)?.is_some())
            && !failing_check::has_one(s, agent, &proxy.id)?
        {
            return Ok(true);
        }
    }
    Ok(false)
}

/// The other members of a family that the shim has not seen go. Of another agent it knows only what was registered through it.
fn remembered<'a>(s: &Situation<'a>, key: &Key, member: &Instance) -> Vec<&'a Instance> {
    let (root, history, ledger) = (
        key.neighbour(member.family_id()),
        &s.tables.history,
        &s.tables.ledger,
    );
    let may_be_there =
        |it: &&InstanceState| matches!(it.state, State::Present | State::MaybeRemoved);
    let seen = history
        .indexed_under(&root)
        .map(|(_, it)| it)
        .chain(history.get(&root).filter(may_be_there));
    let registered = ledger
        .indexed_under(&root)
        .map(|(_, it)| it)
        .chain(ledger.get(&root));
    let registered = registered
        .filter(|it| it.at_agent && history.get(&key.neighbour(&it.instance.id)).is_none());
    let all = seen
        .filter_map(|it| it.instance.as_ref())
        .chain(registered.map(|it| &it.instance));
    all.filter(|it| *it.family_id() == root.id && it.id != member.id)
        .collect()
}

/// What goes with `removed`. A destination goes only once it is certain that no other proxy needs it.
pub fn followers(
    s: &Situation,
    p: &mut Progress,
    site: &NodeRoute,
    removed: &Instance,
    family: &Family,
) -> Flow<Vec<Instance>> {
    let key = s.intent.key.on(&site.home);
    // Of two proxies that are both queued, either is the last, and the destination then waits for both.
    let is_going = |it: &Instance| {
        let queued = s
            .tables
            .pending
            .get(&key.neighbour(&it.id))
            .filter(|_| !s.intent.is_call());
        removed.destination.is_some()
            && it.destination.is_some()
            && queued.is_some_and(|it| it.work != Work::CatalogEntry && it.follows.is_none())
    };
    let is_other_proxy = |it: &&Instance| removed.destination.is_some() && it.destination.is_some();
    let (in_doubt, rest): (Vec<&Instance>, Vec<&Instance>) =
        family.doubtful.values().partition(is_other_proxy);
    let known: Vec<Instance> = family
        .certain
        .values()
        .chain(rest)
        .filter(|it| !is_going(it))
        .cloned()
        .collect();
    let is_partial = family.is_filtered || !s.intent.is_call() && !s.standing.sees_all;
    let followers = links::fan_out(removed, &known, is_partial, s.policy.fan_out);
    if followers.held_back {
        p.skip(Reason::PartialView);
    }
    if let ([destination], Some(agent)) = (&followers.take[..], site.agent) {
        for proxy in in_doubt
            .into_iter()
            .filter(|it| it.id != removed.id && is_link(it, destination) && !is_going(it))
        {
            if !absence::has_gone(s, agent, &key.neighbour(&proxy.id))? {
                return Ok(Vec::new());
            }
        }
    }
    Ok(followers.take)
}

#[cfg(test)]
mod tests {
    use crate::rules::scene::check;

    #[test]
    fn a_destination_takes_its_proxies_and_a_last_proxy_its_destination() {
        check(&[
            (
                "here runs web a>web b>web",
                "deregister web",
                "remove a at here; remove b at here; linked",
            ),
            (
                "here runs web a>web b>web, a is denied",
                "deregister web",
                "remove b at here; linked, partial, skipped=link-refused",
            ),
            (
                "here runs web a>web",
                "deregister a",
                "remove web at here; linked",
            ),
            ("here runs web a>web b>web", "deregister a", ""),
            (
                "here runs web a>web, web gains a proxy meanwhile",
                "deregister a",
                "skipped=changed",
            ),
            (
                "here runs web a>web, web is registered meanwhile",
                "deregister web",
                "skipped=changed",
            ),
            (
                "here runs web a>web, lists are filtered",
                "deregister a",
                "skipped=partial-view",
            ),
            (
                "here runs web a>web, web is passing, --spare-healthy",
                "deregister a",
                "skipped=healthy",
            ),
        ]);
    }

    #[test]
    fn a_proxy_that_a_reload_may_have_unloaded_still_needs_its_destination() {
        check(&[
            (
                "here runs web a>web, here saw b>web present, reloading",
                "deregister a",
                "waits: Watching",
            ),
            (
                "here runs web a>web, here lists b>web, reloading",
                "deregister a",
                "waits: Watching",
            ),
            (
                "here runs web a>web, here lists b>web, here saw b>web vanish, reloading",
                "deregister a",
                "remove web at here; linked",
            ),
            (
                "here runs web a>web, here saw b>web present",
                "deregister a",
                "remove web at here; linked",
            ),
        ]);
    }
}
