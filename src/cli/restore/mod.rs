//! `restore`: puts back instances that have left, from a running shim's definitions or from a report.

mod from_report;
mod show;

use std::error::Error;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{ArgGroup, Args};
use futures_util::{StreamExt, stream};
use http::Method;
use jiff::Timestamp;
use serde::Deserialize;

use self::show::Row;
use super::running::RunningShim;
use super::{Finished, connect, times};
use crate::config::non_empty;
use crate::triggers::commands::restore::{self, Chosen, RestorePlan, Selection};

/// The shim takes no more than this at once.
const AT_ONCE: usize = 4;

#[derive(Args)]
#[command(group = ArgGroup::new("selectors").required(true).multiple(true).args(["id", "service", "since", "from"]))]
pub(super) struct RestoreCommand {
    /// The instances with this ID, which may be a glob, and those that went with them
    #[arg(long, value_name = "ID", value_parser = non_empty)]
    id: Option<String>,
    /// The instances of this service, which may be a glob
    #[arg(long, value_name = "NAME", value_parser = non_empty)]
    service: Option<String>,
    /// What has left from this time on: a duration such as 2h or 3d, or a time such as 03:00 or 2026-03-01T02:55
    #[arg(long, value_name = "WHEN", value_parser = times::moment)]
    since: Option<Timestamp>,
    /// What sweep or purge has removed, going by its JSON report. This needs no running shim
    #[arg(long, value_name = "REPORT", conflicts_with = "since")]
    from: Option<PathBuf>,
    /// Restore what is listed
    #[arg(long)]
    apply: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    shim: RunningShim,
}

#[derive(Deserialize)]
struct Applied {
    failure: Option<String>,
}

impl RestoreCommand {
    pub(super) async fn run(self) -> Finished {
        let settings = self.shim.settings();
        let token = connect::commands_token(settings.fallback_token_file.as_deref())?;
        let selection = Selection {
            id: self.id.clone().map(Into::into),
            service: self.service.clone().map(Into::into),
            since: self.since,
        };
        let Some(report) = &self.from else {
            let shim = self.shim.with_token(token)?;
            let query = serde_urlencoded::to_string(selection)?;
            let plan = shim.call(Method::GET, "restore", &query).await?;
            return self
                .finish(plan, async |chosen| {
                    let query = serde_urlencoded::to_string(chosen)?;
                    let applied: Applied = shim.call(Method::PUT, "restore", &query).await?;
                    applied.failure.map_or(Ok(()), |why| Err(why.into()))
                })
                .await;
        };
        let engine = connect::commands_engine(&settings.consul, token.clone())?;
        let plan = from_report::plan(&engine, report, &selection).await?;
        self.finish(plan, async |chosen| {
            Ok(restore::apply(&engine, chosen.key(&engine), token.clone(), None).await?)
        })
        .await
    }

    async fn finish(
        &self,
        plan: RestorePlan,
        restore: impl AsyncFn(&Chosen) -> Result<(), Box<dyn Error>>,
    ) -> Finished {
        let mut rows: Vec<Row> = plan.instances.into_iter().map(Row::planned).collect();
        // A nested sidecar comes back with its parent, and a proxy is of no use before its destination.
        for is_proxy in [false, true].into_iter().filter(|_| self.apply) {
            let wave = rows
                .iter_mut()
                .filter(|row| row.line.is_proxy == is_proxy && !row.has_failed());
            let carry_out = async |row: &mut Row| row.note(restore(&row.line.chosen.clone()).await);
            stream::iter(wave)
                .for_each_concurrent(AT_ONCE, carry_out)
                .await;
        }
        let notes = show::notes(&rows, plan.is_cut_short, self.from.is_some());
        show::print(&rows, &notes, self.apply, self.json)?;
        let has_failed = rows.is_empty() || rows.iter().any(Row::has_failed) || plan.is_cut_short;
        Ok(if self.apply && has_failed {
            ExitCode::FAILURE
        } else {
            ExitCode::SUCCESS
        })
    }
}
