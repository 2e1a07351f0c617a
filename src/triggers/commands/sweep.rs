//! The plan of `sweep`: what is stale, and what was not examined.

use std::collections::HashSet;

use futures_util::{StreamExt, stream};

use super::examination::{Examination, SweepOptions};
use super::plan::Plan;
use super::survey::Survey;
use super::unexamined::some_of;
use crate::consul::{self, Check, Node, NodeState, ServiceEntry};
use crate::engine::batch::Item;
use crate::model::{Id, NodeName, Probe};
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
        let (mut plan, none) = (Self::default(), HashSet::new());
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
        if options.probe {
            plan.add_not_listening(survey, selector).await;
        }
        if options.replaced || options.probe {
            plan.add_overlaps(survey, selector, options.replaced);
        }
        plan.add_proxies();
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

    async fn add_not_listening(&mut self, survey: &'s Survey, selector: &Selector) {
        let (mut candidates, mut in_doubt) = (Vec::new(), Vec::new());
        for (node, all) in self.unlisted(survey, selector) {
            let (is_on_this_host, meshed) = (
                survey.is_on_this_host(node),
                zombies::with_live_proxies(&all),
            );
            for seen in all
                .iter()
                .filter(|it| selector.takes_entry(it.entry) && it.is_worth_probing())
            {
                let Some(endpoint) = seen.endpoint(&node.address, is_on_this_host) else {
                    continue;
                };
                let is_judged =
                    seen.may_be_judged_by_one_probe(meshed.contains(&seen.entry.instance.id));
                candidates.push((node, seen.entry, endpoint, is_judged));
            }
        }
        let probes =
            stream::iter(candidates).map(async |it| (survey.engine.prober.probe(&it.2).await, it));
        let (mut silent, mut unknown) = (Vec::new(), Vec::new());
        for (probe, (node, entry, endpoint, is_judged)) in
            probes.buffered(PROBES_AT_ONCE).collect::<Vec<_>>().await
        {
            match probe {
                Probe::Accepted => {}
                Probe::Refused if !is_judged => in_doubt.push((node, entry)),
                Probe::Refused => {
                    self.add_zombie(survey, node, entry, Finding::NotListening(endpoint))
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
        let listed: HashSet<(&NodeName, &Id)> = self
            .items
            .iter()
            .map(|item| (&item.node.name, &item.entry.instance.id))
            .collect();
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
        let listed: HashSet<(&NodeName, &Id)> = self
            .items
            .iter()
            .map(|it| (&it.node.name, &it.entry.instance.id))
            .collect();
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
