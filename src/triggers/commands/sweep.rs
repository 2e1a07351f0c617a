//! The plan of `sweep`: what is stale, and what was not examined.

use std::collections::{HashMap, HashSet};

use futures_util::{StreamExt, stream};

use super::examination::{Examination, SweepOptions};
use super::plan::Plan;
use super::survey::Survey;
use super::unexamined::some_of;
use crate::consul::{self, Check, Node, NodeState, ServiceEntry};
use crate::engine::batch::Item;
use crate::model::{Endpoint, Id, Probe};
use crate::rules::life::{Life, test_of_life};
use crate::rules::reaping::stale::{self, Selector};
use crate::rules::reaping::zombies::{self, Registered, Seen};
use crate::rules::{FanOut, Finding};

const PROBES_AT_ONCE: usize = 128;

impl<'s> Plan<'s> {
    pub async fn sweep(
        survey: &'s Survey,
        selector: &Selector,
        options: &SweepOptions,
        examination: &Examination,
    ) -> Result<Self, consul::Error> {
        let mut plan = Self::default();
        let none = HashSet::new();
        if survey.own_node().is_none() && survey.engine.cluster.several_agents().is_none() {
            plan.warnings.push("the agent's own node is not visible, so its entries were not compared with it; that takes agent:read and node:read".to_owned());
        }
        plan.add(survey, selector, |node, state| {
            let counts = |check: &Check| match &examination.stayed_critical {
                Some(stayed) => stayed.contains(&(node.name.clone(), check.id.clone())),
                None => options.critical,
            };
            let found = stale::stale(
                node,
                state,
                examination.lacking.get(&node.name).unwrap_or(&none),
                counts,
            );
            found
                .into_iter()
                .filter(|(entry, _)| selector.takes_entry(entry))
                .collect()
        });
        plan.spare_proxies_of_the_hidden(survey).await?;
        plan.spare_the_living(survey, examination).await;
        plan.out_of_sync = examination.out_of_sync.clone();
        if options.probe {
            plan.add_not_listening(survey, selector).await;
        }
        if options.replaced || options.probe {
            plan.add_overlaps(survey, selector, options.replaced);
        }
        plan.add_proxies();
        plan.note_the_dead_in_maintenance(survey, selector).await;
        plan.note_what_was_not_examined(survey, selector, options, examination);
        Ok(plan.finished(survey))
    }

    /// A destination that ACLs hide is not absent.
    async fn spare_proxies_of_the_hidden(&mut self, survey: &Survey) -> Result<(), consul::Error> {
        let sought = |item: &Item<'s>| {
            let destination = item.entry.instance.destination.as_ref();
            destination
                .filter(|_| matches!(item.finding, Finding::OrphanedProxy))
                .map(|it| it.name.as_str())
        };
        let hidden = survey
            .hidden_among(self.items.iter().filter_map(sought).collect())
            .await?;
        self.items
            .retain(|item| sought(item).is_none_or(|name| !hidden.contains(name)));
        Ok(())
    }

    /// So far only checks have been asked, and the test of life asks the port too.
    async fn spare_the_living(&mut self, survey: &'s Survey, examination: &Examination) {
        let mut endpoints = Vec::new();
        for on_one_node in self
            .items
            .chunk_by(|one, other| one.node.name == other.node.name)
        {
            let node = on_one_node[0].node;
            let machine = survey.machine_of(node);
            let all: HashMap<&Id, Seen<'_>> = zombies::seen(&node.services, &[])
                .into_iter()
                .map(|seen| (&seen.entry.instance.id, seen))
                .collect();
            let lacking = examination.lacking.get(&node.name);
            let on_agent = node
                .services
                .iter()
                .filter(|entry| lacking.is_some_and(|ids| !ids.contains(&entry.instance.id)));
            for Item { entry, finding, .. } in on_one_node {
                // A leftover entry's port may be open for an instance that the agent does have.
                let has_heir = matches!(finding, Finding::NotOnAgent)
                    && on_agent
                        .clone()
                        .any(|other| machine.share_a_port(&other.instance, &entry.instance));
                let seen = all.get(&entry.instance.id).filter(|_| !has_heir);
                endpoints.push(seen.map(|seen| seen.endpoints(machine)).unwrap_or_default());
            }
        }
        let mut probes = probe_each(survey, &endpoints).await.into_iter();
        let (living, stale): (Vec<_>, Vec<_>) =
            std::mem::take(&mut self.items).into_iter().partition(|_| {
                probes
                    .next()
                    .is_some_and(|port| test_of_life([], port) == Life::Alive)
            });
        self.items = stale;
        let living = Vec::from_iter(living.iter().map(|item| (item.node, item.entry)));
        self.warnings.extend(some_of(
            &living,
            "would be listed but for an open port; purge removes them all the same",
        ));
    }

    /// Maintenance keeps them out of traffic and out of the plan, so nothing else would ever tell of them.
    async fn note_the_dead_in_maintenance(&mut self, survey: &'s Survey, selector: &Selector) {
        let mut resting = Vec::new();
        let mut endpoints = Vec::new();
        for (node, all) in self.unlisted(survey, selector) {
            for seen in all
                .into_iter()
                .filter(|seen| seen.is_in_maintenance && selector.takes_entry(seen.entry))
            {
                endpoints.push(seen.endpoints(survey.machine_of(node)));
                resting.push((node, seen));
            }
        }
        let probed = resting.iter().zip(probe_each(survey, &endpoints).await);
        let is_dead = |((_, seen), port): &(&(&Node, Seen<'_>), Probe)| {
            seen.life(*port) == Life::Dead && (*port == Probe::Refused || seen.has_failed_check())
        };
        let dead = Vec::from_iter(
            probed
                .filter(is_dead)
                .map(|((node, seen), _)| (*node, seen.entry)),
        );
        self.not_examined.extend(some_of(
            &dead,
            "in maintenance, with no sign of life: purge removes them",
        ));
    }

    async fn add_not_listening(&mut self, survey: &'s Survey, selector: &Selector) {
        let mut candidates = Vec::new();
        let mut in_doubt = Vec::new();
        for (node, all) in self.unlisted(survey, selector) {
            let machine = survey.machine_of(node);
            let meshed = zombies::with_live_proxies(&all);
            for seen in all
                .iter()
                .filter(|it| selector.takes_entry(it.entry) && it.is_worth_probing())
            {
                let endpoints = seen.endpoints(machine);
                if endpoints.is_empty() {
                    continue;
                }
                let is_judged =
                    seen.may_be_judged_by_one_probe(meshed.contains(&seen.entry.instance.id));
                candidates.push((node, seen.entry, endpoints, is_judged));
            }
        }
        let probes =
            stream::iter(candidates).map(async |it| (survey.engine.prober.probe(&it.2).await, it));
        let mut silent = Vec::new();
        let mut unknown = Vec::new();
        for (probe, (node, entry, endpoints, is_judged)) in
            probes.buffered(PROBES_AT_ONCE).collect::<Vec<_>>().await
        {
            match probe {
                Probe::Accepted => {}
                Probe::Refused if !is_judged => in_doubt.push((node, entry)),
                Probe::Refused => {
                    self.add_zombie(survey, node, entry, Finding::NotListening(endpoints))
                }
                Probe::Silent => silent.push((node, entry)),
                Probe::Unknown => unknown.push((node, entry)),
            }
        }
        self.not_examined.extend(some_of(
            &in_doubt,
            "with a closed port, but a live proxy or a check that has yet to fail",
        ));
        self.not_examined
            .extend(some_of(&silent, "whose port neither accepted nor refused"));
        self.not_examined.extend(some_of(
            &unknown,
            "whose address cannot be probed from this host",
        ));
    }

    fn add_overlaps(&mut self, survey: &'s Survey, selector: &Selector, lists_replaced: bool) {
        for (node, all) in self.unlisted(survey, selector) {
            let mut findings = zombies::overlaps(&all, &node.address, |entry| {
                Some(Registered::in_catalog(entry))
            });
            for entry in all
                .iter()
                .map(|it| it.entry)
                .filter(|it| selector.takes_entry(it))
            {
                match findings.remove(&entry.instance.id) {
                    Some(finding @ Finding::Replaced(_)) if lists_replaced => self.add_zombie(survey, node, entry, finding),
                    Some(Finding::SharedPort(newer)) => self.warnings.push(format!(
                        "shared-port: {:?} on {} has the address and port of {:?}, a newer instance of {:?}",
                        entry.instance.id.as_str(),
                        node.name,
                        newer.instance.id.as_str(), newer.instance.name
                    )),
                    _ => {}
                }
            }
        }
    }

    /// Those of the instances that are `not-listening` or `replaced` go with them.
    fn add_proxies(&mut self) {
        let listed = self.listed();
        let mut destinations: Vec<&Item<'s>> = self
            .items
            .iter()
            .filter(|item| item.finding.is_zombie() && item.entry.instance.destination.is_none())
            .collect();
        destinations.sort_by_key(|item| &item.node.name);
        let mut proxies = Vec::new();
        for on_one_node in destinations.chunk_by(|one, other| one.node.name == other.node.name) {
            let Item { node, state, .. } = *on_one_node[0];
            let chosen: Vec<&ServiceEntry> = on_one_node.iter().map(|item| item.entry).collect();
            let unlisted = node
                .services
                .iter()
                .filter(|entry| !listed.contains(&(&node.name, &entry.instance.id)));
            let linked = stale::links_of(&chosen, unlisted.collect(), false, FanOut::Proxies);
            proxies.extend(
                linked
                    .into_iter()
                    .map(|entry| Item::new(node, state, entry, Finding::Linked)),
            );
        }
        self.items.extend(proxies);
    }

    fn add_zombie(
        &mut self,
        survey: &Survey,
        node: &'s Node,
        entry: &'s ServiceEntry,
        finding: Finding,
    ) {
        self.items.push(Item::new(
            node,
            survey.members.state_of(node),
            entry,
            finding,
        ));
    }

    /// The selected nodes that are not dead, each with its instances that are not yet in the plan.
    pub(super) fn unlisted(
        &self,
        survey: &'s Survey,
        selector: &Selector,
    ) -> Vec<(&'s Node, Vec<Seen<'s>>)> {
        let listed = self.listed();
        let nodes = survey.nodes.iter().filter(|it| selector.takes_node(it));
        let with_instances = |node: &'s Node| {
            let entries = node
                .services
                .iter()
                .filter(|it| !listed.contains(&(&node.name, &it.instance.id)));
            (node, zombies::seen(entries, &node.checks))
        };
        nodes
            .filter(|it| survey.members.state_of(it) != NodeState::Dead)
            .map(with_instances)
            .collect()
    }
}

async fn probe_each(survey: &Survey, instances: &[Vec<Endpoint>]) -> Vec<Probe> {
    let probes = stream::iter(instances).map(|endpoints| survey.engine.prober.probe(endpoints));
    probes.buffered(PROBES_AT_ONCE).collect().await
}
