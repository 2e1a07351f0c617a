//! The plan of `sweep`: what is stale, and what was not examined.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use futures_util::{StreamExt, stream};

use super::agents::Lacking;
use super::critical_for::StayedCritical;
use super::plan::Plan;
use super::survey::Survey;
use super::unexamined::some_of;
use crate::consul::{self, Check, Node, NodeState, ServiceEntry};
use crate::engine::batch::{Item, ItemResult};
use crate::model::{Id, NodeName, Probe};
use crate::rules::stale::{self, Selector};
use crate::rules::zombies::{self, Registered, Seen, Sign};
use crate::rules::{StaleReason, is_link};

const PROBES_AT_ONCE: usize = 128;

/// What to look for, beyond what always is.
#[derive(clap::Args)]
pub struct SweepOptions {
    /// Compare every live agent with the catalog, not only the upstream
    #[arg(long)]
    pub agents: bool,

    /// Also list instances on live nodes that have a critical check which has run
    #[arg(long)]
    pub critical: bool,

    /// The same, but watch for this long and list only those that are critical throughout
    #[arg(long, value_name = "DURATION", value_parser = crate::config::duration)]
    pub critical_for: Option<Duration>,

    /// Also list instances that a newer one has replaced, on the same address and port
    #[arg(long)]
    pub replaced: bool,

    /// Also list instances with no passing check whose port refuses this host's connection
    #[arg(long)]
    pub probe: bool,
}

/// What the catalog alone does not show.
pub struct Findings {
    pub(super) lacking: Lacking,
    /// By node, the checks that have been critical throughout. `None` if they were not watched.
    stayed_critical: Option<HashSet<(NodeName, String)>>,
}

impl SweepOptions {
    pub async fn examine(
        &self,
        survey: &mut Survey,
        selector: &Selector,
    ) -> Result<Findings, consul::Error> {
        let mut stayed_critical = None;
        if let Some(period) = self.critical_for {
            let stayed = StayedCritical::watch(survey, period).await?;
            survey.read_again().await?;
            let checks = survey
                .nodes
                .iter()
                .flat_map(|it| &it.checks)
                .filter(|it| stayed.includes(it));
            stayed_critical = Some(checks.map(|it| (it.node.clone(), it.id.clone())).collect());
        }
        let lacking = survey.compare_agents(selector, self.agents).await?;
        if self.lists_critical() || self.probe {
            survey.read_check_outputs(selector).await;
        }
        Ok(Findings {
            lacking,
            stayed_critical,
        })
    }

    pub(super) fn lists_critical(&self) -> bool {
        self.critical || self.critical_for.is_some()
    }
}

impl<'s> Plan<'s> {
    pub async fn sweep(
        survey: &'s Survey,
        selector: &Selector,
        scrutiny: &SweepOptions,
        findings: &Findings,
    ) -> Result<Self, consul::Error> {
        let (mut plan, none) = (Self::default(), HashSet::new());
        if survey.own_node().is_none() && survey.engine.cluster.several_agents().is_none() {
            plan.warnings.push("the agent's own node is not visible, so its entries were not compared with it; that takes agent:read and node:read".to_owned());
        }
        plan.add(survey, selector, |node, state| {
            let counts = |check: &Check| match &findings.stayed_critical {
                Some(stayed) => stayed.contains(&(node.name.clone(), check.id.clone())),
                None => scrutiny.critical,
            };
            let found = stale::stale(
                node,
                state,
                findings.lacking.get(&node.name).unwrap_or(&none),
                counts,
            );
            found
                .into_iter()
                .filter(|(row, _)| selector.takes_row(row))
                .collect()
        });
        plan.spare_proxies_of_the_hidden(survey).await?;
        if scrutiny.probe {
            plan.add_not_listening(survey, selector).await;
        }
        if scrutiny.replaced || scrutiny.probe {
            plan.add_overlaps(survey, selector, scrutiny.replaced);
        }
        plan.add_proxies();
        plan.note_what_was_not_examined(survey, selector, scrutiny, findings);
        Ok(plan.finished(survey))
    }

    /// A destination that ACLs hide is not absent.
    async fn spare_proxies_of_the_hidden(&mut self, survey: &Survey) -> Result<(), consul::Error> {
        let sought = |item: &Item<'s>| {
            let destination = item.row.instance.destination.as_ref();
            destination
                .filter(|_| item.reason == StaleReason::OrphanedProxy)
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
                .filter(|it| selector.takes_row(it.row) && it.is_worth_probing())
            {
                let Some(endpoint) = seen.endpoint(&node.address, is_on_this_host) else {
                    continue;
                };
                let is_judged =
                    seen.may_be_judged_by_one_probe(meshed.contains(&seen.row.instance.id));
                candidates.push((node, seen.row, endpoint, is_judged));
            }
        }
        let probes =
            stream::iter(candidates).map(async |it| (survey.engine.prober.probe(&it.2).await, it));
        let (mut silent, mut unknown) = (Vec::new(), Vec::new());
        for (probe, (node, row, endpoint, is_judged)) in
            probes.buffered(PROBES_AT_ONCE).collect::<Vec<_>>().await
        {
            match probe {
                Probe::Accepted => {}
                Probe::Refused if !is_judged => in_doubt.push((node, row)),
                Probe::Refused => self.add_zombie(survey, node, row, Sign::NotListening(endpoint)),
                Probe::Silent => silent.push((node, row)),
                Probe::Unknown => unknown.push((node, row)),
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
            let mut signs =
                zombies::overlaps(&all, &node.address, |row| Some(Registered::in_catalog(row)));
            for row in all
                .iter()
                .map(|it| it.row)
                .filter(|it| selector.takes_row(it))
            {
                match signs.remove(&row.instance.id) {
                    Some(sign @ Sign::Replaced(_)) if lists_replaced => self.add_zombie(survey, node, row, sign),
                    Some(Sign::SharedPort(ServiceEntry { instance: newer, .. })) => self.warnings.push(format!(
                        "shared-port: {:?} on {} has the address and port of {:?}, a newer instance of {:?}",
                        row.instance.id.as_str(),
                        node.name,
                        newer.id.as_str(),
                        newer.name
                    )),
                    _ => {}
                }
            }
        }
    }

    /// Those of the instances that are `not-listening` or `replaced` go with them.
    fn add_proxies(&mut self) {
        let listed: HashMap<_, _> = self
            .items
            .iter()
            .map(|it| ((&it.node.name, &it.row.instance.id), it))
            .collect();
        let zombies = self.items.iter().filter(|it| it.sign.is_some());
        let nodes: HashMap<&NodeName, &'s Node> =
            zombies.map(|it| (&it.node.name, it.node)).collect();
        let mut proxies = Vec::new();
        for (node, row) in nodes
            .into_values()
            .flat_map(|node| node.services.iter().map(move |row| (node, row)))
        {
            let zombie = listed
                .get(&(&node.name, row.instance.family_id()))
                .filter(|it| it.sign.is_some());
            let zombie = zombie.filter(|it| is_link(&row.instance, &it.row.instance));
            let zombie = zombie.filter(|_| !listed.contains_key(&(&node.name, &row.instance.id)));
            proxies.extend(zombie.map(|it| Item::new(node, it.state, row, StaleReason::Linked)));
        }
        self.items.extend(proxies);
    }

    fn add_zombie(&mut self, survey: &Survey, node: &'s Node, row: &'s ServiceEntry, sign: Sign) {
        let reason = if matches!(sign, Sign::Replaced(_)) {
            StaleReason::Replaced
        } else {
            StaleReason::NotListening
        };
        let (state, result) = (survey.members.state_of(node), ItemResult::Planned);
        self.items.push(Item {
            node,
            state,
            row,
            reason,
            sign: Some(sign),
            result,
        });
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
            .map(|it| (&it.node.name, &it.row.instance.id))
            .collect();
        let nodes = survey.nodes.iter().filter(|it| selector.takes_node(it));
        let with_instances = |node: &'s Node| {
            let rows = node
                .services
                .iter()
                .filter(|it| !listed.contains(&(&node.name, &it.instance.id)));
            (node, zombies::seen(rows, &node.checks))
        };
        nodes
            .filter(|it| survey.members.state_of(it) != NodeState::Dead)
            .map(with_instances)
            .collect()
    }
}
