//! The agent reaps critical services with no HTTP call. If the shim has seen a
//! service and its proxy together, and one is then missing for `--orphan-grace`,
//! it deregisters the other, unless that is healthy.

use std::collections::BTreeMap;
use std::time::Duration;

use super::absence::{self, Lists, SETTLES_IN};
use super::fan_out;
use super::health::{self, Health};
use super::intent::{Agent, Origin};
use super::links::is_link;
use super::policy::AgentStatus;
use super::progress::{Evidence, Progress, Stage, Target};
use super::report::Reason;
use super::situation::Situation;
use super::step::{Flow, Pause, Step, stuck};
use crate::consul::ServiceEntry;
use crate::model::{Id, Instance, Key, Kind, Scope};
use crate::store::{Change, Link, Tables};

#[derive(Debug, Default)]
pub struct Links {
    /// New links to watch, and ones that have ended.
    pub changes: Vec<Change>,
    /// By its proxy's key, each link that has lost one side, with that side.
    pub broken: BTreeMap<Key, (Link, Instance)>,
}

/// What a list of this agent's services shows of the links. `is_contested` tells
/// whether a call through the shim may have overtaken the list.
pub fn after_list(
    tables: &Tables,
    standing: &AgentStatus,
    (scope, listed, lists): (&Scope, &BTreeMap<Id, ServiceEntry>, &Lists),
    is_contested: impl Fn(&Key) -> bool,
) -> Links {
    let is_contested = |link: &Link| {
        [&link.proxy, &link.destination]
            .iter()
            .any(|it| is_contested(&Key::on_this_agent(scope, &it.id)))
    };
    let mut links = Links::default();
    for (key, link) in tables.links.in_scope(scope) {
        let now = |side: &Instance| listed.get(&side.id).map(|it| side.describes(&it.instance));
        let has_gone = |side: &Instance| {
            absence::is_settled(lists.sighting(&side.id), Duration::MAX, SETTLES_IN)
        };
        let missing = match (now(&link.proxy), now(&link.destination)) {
            _ if !key.is_on_this_agent() => None,
            (Some(true), Some(true)) => continue,
            _ if is_contested(link) => continue,
            (None, Some(true)) => Some(&link.proxy),
            (Some(true), None) => Some(&link.destination),
            // ACLs or a reload may have emptied the list.
            (None, None)
                if !(standing.sees_all && has_gone(&link.proxy) && has_gone(&link.destination)) =>
            {
                continue;
            }
            _ => None,
        };
        match missing {
            Some(missing) => drop(
                links
                    .broken
                    .insert(key.clone(), (link.clone(), missing.clone())),
            ),
            None => links.changes.push(Change::Link(key.clone(), None)),
        }
    }
    for ServiceEntry {
        instance: proxy, ..
    } in listed.values()
    {
        let Some(destination) = listed
            .get(proxy.family_id())
            .map(|it| &it.instance)
            .filter(|it| is_link(proxy, it))
        else {
            continue;
        };
        let key = Key::on_this_agent(scope, &proxy.id);
        if tables
            .links
            .get(&key)
            .is_none_or(|it| (&it.proxy, &it.destination) != (proxy, destination))
        {
            let link = Link {
                proxy: proxy.clone(),
                destination: destination.clone(),
            };
            links
                .changes
                .extend((!is_contested(&link)).then_some(Change::Link(key, Some(link))));
        }
    }
    links
}

/// The side that is missing, and the one that is left as the agent has it now.
fn sides<'a>(s: &Situation<'a>) -> Flow<Option<(&'a Instance, &'a Instance)>> {
    let Origin::Orphan { link, missing } = &s.intent.origin else {
        return Ok(None);
    };
    let expected = if *missing == link.proxy {
        &link.destination
    } else {
        &link.proxy
    };
    let found = s.on_agent(Agent::Upstream, Kind::Service, &expected.id)?;
    let found = found.ok_or(Step::Wait(Pause::Watching))?;
    Ok(expected.describes(found).then_some((missing, found)))
}

pub fn missing_side_stays_away(s: &Situation, _: &mut Progress) -> Flow {
    let Origin::Orphan { missing, .. } = &s.intent.origin else {
        return Ok(());
    };
    if s.intent.site.node.is_none() || !s.standing.sees_all {
        return Err(stuck("the fallback token cannot see everything"));
    }
    match s.on_agent(Agent::Upstream, Kind::Service, &missing.id)? {
        Some(_) => Err(Step::Wait(Pause::Watching)),
        None => {
            let (age, window) = (s.age(s.intent.since), s.policy.orphan_grace.min(SETTLES_IN));
            absence::wait_until_settled(s, Agent::Upstream, &missing.id, age, window)
        }
    }
}

/// The fan-out rule decides, as if the missing side had been deregistered.
pub fn is_left_alone(s: &Situation, p: &mut Progress) -> Flow {
    let Some((missing, remaining)) = sides(s)? else {
        return p.remove_nothing();
    };
    let family = fan_out::family(s, &s.intent.site, missing, true)?;
    let followers = fan_out::followers(s, p, &s.intent.site, missing, &family)?;
    match followers.iter().any(|it| it.id == remaining.id) {
        true => Ok(()),
        false => p.remove_nothing(),
    }
}

pub fn is_healthy(s: &Situation, p: &mut Progress) -> Flow {
    let Some((_, remaining)) = sides(s)? else {
        return Ok(());
    };
    let was_away = s.sighting(Agent::Upstream, &remaining.id)?.was_away;
    let checks = if was_away {
        health::Checks::Restarted
    } else {
        health::Checks::Running
    };
    match health::judge(s, Agent::Upstream, remaining, checks)? {
        Health::Removable => Ok(()),
        Health::Undecided => Err(Step::Wait(Pause::Watching)),
        Health::Healthy => p.leave(Reason::Healthy),
    }
}

pub fn follow(s: &Situation, p: &mut Progress) -> Flow {
    let (Some((missing, remaining)), site) = (sides(s)?, &s.intent.site) else {
        return Ok(());
    };
    p.remove(Target {
        follows: Some(missing.clone()),
        ..Target::new(s, site, remaining, Stage::OnAgent)
    })?;
    // The agent may have been unable to delete its catalog entry.
    p.remove(Target::new(s, site, missing, Stage::LeftAgent).because(Evidence::Vanished))
}

#[cfg(test)]
mod tests {
    use crate::rules::scene::check;

    #[test]
    fn the_other_side_goes_unless_it_is_healthy_or_needed() {
        check(&[
            (
                "p>web is watched, here runs web",
                "miss p>web",
                "remove web at here; linked",
            ),
            (
                "p>web is watched, here runs p>web",
                "miss web",
                "remove p at here; linked",
            ),
            (
                "p>web is watched, here runs web, web is passing",
                "miss p>web",
                "skipped=healthy",
            ),
            ("p>web is watched, here runs web q>web", "miss p>web", ""),
            (
                "p>web is watched, here runs web p>web",
                "miss p>web",
                "waits: Watching",
            ),
            (
                "p>web is watched, here runs web, here lists p>web",
                "miss p>web",
                "remove web at here; remove p from here; linked, catalog",
            ),
        ]);
    }
}
