//! `sweep` and `purge`: survey the catalog, plan, and with `--apply` remove.

mod apply;
mod plan;
mod recheck;
mod report;
mod survey;

use std::num::NonZeroU32;
use std::process::ExitCode;

use clap::Args;

use self::plan::Plan;
use self::survey::Survey;
use super::Finished;
use crate::config::{UpstreamSettings, non_empty};
use crate::repair::links::FanOut;
use crate::repair::stale::Selector;

/// `sweep --check` found something.
const FOUND: u8 = 2;

#[derive(Args)]
pub(super) struct Sweep {
    /// Also list instances on live nodes that have a critical check
    #[arg(long)]
    critical: bool,
    /// Exit 2 if anything is stale
    #[arg(long, conflicts_with = "apply")]
    check: bool,
    /// Apply even if more than half of the members look dead
    #[arg(long, requires = "apply")]
    force: bool,
    #[command(flatten)]
    common: Common,
}

#[derive(Args)]
pub(super) struct Purge {
    /// Only the instance with this ID. Repeatable
    #[arg(long, value_name = "ID", value_parser = non_empty)]
    id: Vec<String>,
    /// Which linked instances a removal takes along
    #[arg(long, value_name = "MODE", default_value = "both")]
    fan_out: FanOut,
    #[command(flatten)]
    common: Common,
}

#[derive(Args)]
struct Common {
    /// Only on this node. Repeatable
    #[arg(long, value_name = "NAME", value_parser = non_empty)]
    node: Vec<String>,
    /// Only this service. Repeatable
    #[arg(long, value_name = "NAME", value_parser = non_empty)]
    service: Vec<String>,
    /// Only with this tag. Repeat it to require several
    #[arg(long, value_name = "TAG", value_parser = non_empty)]
    tag: Vec<String>,
    /// Only on nodes with this metadata. Repeat it to require several
    #[arg(long, value_name = "KEY=VALUE", value_parser = key_and_value)]
    node_meta: Vec<(String, String)>,
    /// Remove what is listed
    #[arg(long)]
    apply: bool,
    /// The most instances to remove in a second
    #[arg(long, value_name = "COUNT", default_value = "500")]
    rate: NonZeroU32,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    consul: UpstreamSettings,
}

fn key_and_value(text: &str) -> Result<(String, String), &'static str> {
    let (key, value) = text.split_once('=').filter(|(key, _)| !key.is_empty()).ok_or("expected KEY=VALUE")?;
    Ok((key.to_owned(), value.to_owned()))
}

impl Sweep {
    pub(super) async fn run(self) -> Finished {
        let survey = Survey::take(&self.common.consul).await?;
        let mut plan = Plan::sweep(&survey, &self.common.selector(Vec::new()), self.critical).await?;
        let (dead, members) = survey.dead_members();
        if dead * 2 > members {
            let doubt = format!("{dead} of {members} members look dead, which is more likely a network partition");
            if self.common.apply && !self.force {
                return Err(format!("{doubt}; nothing was removed. If they really are dead, add --force").into());
            }
            plan.warnings.push(doubt);
        }
        let found = !plan.items.is_empty();
        let code = self.common.finish(&survey, plan).await?;
        Ok(if self.check && found { ExitCode::from(FOUND) } else { code })
    }
}

impl Purge {
    pub(super) async fn run(self) -> Finished {
        let selector = self.common.selector(self.id);
        if !selector.names_nodes() && !selector.names_instances() {
            return Err("purge needs a selector: --node, --node-meta, --service, --tag or --id".into());
        }
        let survey = Survey::take(&self.common.consul).await?;
        self.common.finish(&survey, Plan::purge(&survey, &selector, self.fan_out)).await
    }
}

impl Common {
    fn selector(&self, ids: Vec<String>) -> Selector {
        Selector {
            nodes: self.node.clone(),
            services: self.service.clone(),
            ids,
            tags: self.tag.clone(),
            node_meta: self.node_meta.clone(),
        }
    }

    async fn finish(&self, survey: &Survey, mut plan: Plan<'_>) -> Finished {
        if self.apply {
            apply::apply(survey, &mut plan, self.rate).await?;
        }
        report::print(&plan, self.apply, self.json)?;
        Ok(if self.apply && !plan.is_carried_out() { ExitCode::FAILURE } else { ExitCode::SUCCESS })
    }
}
