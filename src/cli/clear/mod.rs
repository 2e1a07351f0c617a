//! `sweep` and `purge`: survey the catalog, plan, and with `--apply` remove.

mod report;

use std::error::Error;
use std::io;
use std::num::NonZeroU32;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::Args;
use indicatif::{ProgressBar, ProgressStyle};
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

use super::{Finished, connect};
use crate::config::{self, UpstreamSettings, non_empty};
use crate::engine::batch::Batch;
use crate::model::Scope;
use crate::plural::counted;
use crate::rules::FanOut;
use crate::rules::reaping::stale::Selector;
use crate::triggers::commands::{Plan, Survey, SweepOptions};

/// `sweep --check` found something.
const FOUND: u8 = 2;

#[derive(Args)]
pub(super) struct Sweep {
    #[command(flatten)]
    options: SweepOptions,
    /// Exit 2 if anything is suspect or out of sync, and 1 if a selected node does not exist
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
    /// The namespace, on Consul Enterprise [default: the token's]
    #[arg(
        long,
        value_name = "NAME",
        env = "CONSUL_NAMESPACE",
        hide_env_values = true
    )]
    namespace: Option<String>,
    /// The admin partition, on Consul Enterprise [default: the token's]
    #[arg(
        long,
        value_name = "NAME",
        env = "CONSUL_PARTITION",
        hide_env_values = true
    )]
    partition: Option<String>,
    /// Remove what is listed
    #[arg(long)]
    apply: bool,
    /// Remove nothing if more than this many instances and nodes would go
    #[arg(long, value_name = "COUNT", value_parser = config::count_or_none)]
    max_removals: Option<usize>,
    /// The most instances to remove in a second
    #[arg(long, value_name = "COUNT", default_value = "500")]
    rate: NonZeroU32,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// The shim's own token, which is used if CONSUL_HTTP_TOKEN and CONSUL_HTTP_TOKEN_FILE are not set
    #[arg(long, value_name = "FILE")]
    fallback_token_file: Option<PathBuf>,
    #[command(flatten)]
    consul: UpstreamSettings,
}

fn key_and_value(text: &str) -> Result<(String, String), &'static str> {
    let (key, value) = text
        .split_once('=')
        .filter(|(key, _)| !key.is_empty())
        .ok_or("expected KEY=VALUE")?;
    Ok((key.to_owned(), value.to_owned()))
}

impl Sweep {
    pub(super) async fn run(self) -> Finished {
        let selector = self.common.selector(Vec::new());
        if self.options.probe
            && self.common.apply
            && !selector.names_nodes()
            && !selector.names_instances()
        {
            let advice = "--node, --node-meta, --service or --tag";
            return Err(format!(
                "one probe from afar proves little, so --probe with --apply needs a selector: {advice}"
            )
            .into());
        }
        let mut survey = self.common.survey().await?;
        let findings = self.options.examine(&mut survey, &selector).await?;
        let mut plan = Plan::sweep(&survey, &selector, &self.options, &findings).await?;
        if let Some(doubt) = survey.partition() {
            if self.common.apply && !self.force {
                return Err(format!(
                    "{doubt}; nothing was removed. If they really are dead, add --force"
                )
                .into());
            }
            plan.warnings.push(doubt);
        }
        let found = !plan.items.is_empty() || !plan.out_of_sync.is_empty();
        let is_incomplete = self.options.agents && !plan.unreachable.is_empty();
        let code = self.common.finish(&survey, plan).await?;
        Ok(match self.check {
            true if survey.unknown_nodes(&selector).next().is_some() => ExitCode::FAILURE,
            true if found => ExitCode::from(FOUND),
            true if is_incomplete => ExitCode::FAILURE,
            _ => code,
        })
    }
}

impl Purge {
    pub(super) async fn run(self) -> Finished {
        let selector = self.common.selector(self.id);
        if !selector.names_nodes() && !selector.names_instances() {
            return Err(
                "purge needs a selector: --node, --node-meta, --service, --tag or --id".into(),
            );
        }
        let survey = self.common.survey().await?;
        self.common
            .finish(
                &survey,
                Plan::purge(&survey, &selector, self.fan_out).await?,
            )
            .await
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

    async fn survey(&self) -> Result<Survey, Box<dyn Error>> {
        let token = connect::commands_token(self.fallback_token_file.as_deref())?;
        let engine = connect::commands_engine(&self.consul, token)?;
        // An empty variable counts as unset, as it does for Consul.
        let stated =
            |name: &Option<String>| name.as_deref().filter(|it| !it.is_empty()).map(Into::into);
        let scope = Scope {
            datacenter: None,
            partition: stated(&self.partition),
            namespace: stated(&self.namespace),
        };
        Survey::take(engine, &scope, connect::CATALOG_TIMEOUT).await
    }

    async fn finish(&self, survey: &Survey, mut plan: Plan<'_>) -> Finished {
        if let Some((size, most)) = self
            .max_removals
            .map(|most| (plan.size(), most))
            .filter(|(size, most)| size > most)
        {
            let removals = counted(size, "removal", "removals");
            let excess = format!("the plan has {removals}, and --max-removals is {most}");
            if self.apply {
                return Err(
                    format!("{excess}; nothing was removed. Leave out --apply to see it").into(),
                );
            }
            plan.warnings.push(excess);
        }
        let definitions = if self.json {
            Some(survey.definitions(&plan.items).await?)
        } else {
            None
        };
        if self.apply {
            // indicatif draws nothing unless standard error is a terminal.
            let style = ProgressStyle::with_template("{bar:40} {pos}/{len} ({eta} left)")?;
            let bar = ProgressBar::new(plan.results().count() as u64).with_style(style);
            let engine = &survey.engine;
            let members = &survey.members;
            let on_progress = &|count: u64| bar.inc(count);
            let batch = Batch {
                engine,
                scope: &survey.scope,
                members,
                rate: self.rate,
                interrupted: on_interrupt()?,
                on_progress,
            };
            batch.apply(&mut plan.items, &mut plan.nodes).await;
            bar.finish_and_clear();
        }
        report::print(&plan, self.apply, definitions.as_deref())?;
        Ok(if self.apply && !plan.is_carried_out() {
            ExitCode::FAILURE
        } else {
            ExitCode::SUCCESS
        })
    }
}

/// The first signal lets what is under way finish and be reported. A second ends the process.
fn on_interrupt() -> io::Result<CancellationToken> {
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    let interrupted = CancellationToken::new();
    let token = interrupted.clone();
    tokio::spawn(async move {
        loop {
            tokio::select! {
                _ = interrupt.recv() => {}
                _ = terminate.recv() => {}
            }
            if token.is_cancelled() {
                std::process::exit(1);
            }
            token.cancel();
        }
    });
    Ok(interrupted)
}
