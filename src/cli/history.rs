//! `history`: the instances that have left, why, and at whose request.

use std::process::ExitCode;

use clap::Args;
use jiff::Timestamp;

use super::running::{HistoryReply, RunningShim};
use super::{Finished, fleet, output, tables, times};
use crate::config::non_empty;
use crate::store::departures::{Filter, MAX_FOUND};

#[derive(Args)]
pub(super) struct History {
    /// Only the instances with this ID, which may be a glob, and those that went with them
    #[arg(long, value_name = "ID", value_parser = non_empty)]
    id: Option<String>,
    /// Only instances of this service, which may be a glob
    #[arg(long, value_name = "NAME", value_parser = non_empty)]
    service: Option<String>,
    /// Only from this time on: a duration such as 2h or 3d, or a time such as 03:00 or 2026-03-01T02:55
    #[arg(long, value_name = "WHEN", value_parser = times::moment)]
    since: Option<Timestamp>,
    /// Show the newest so many
    #[arg(long, value_name = "COUNT", default_value = "1000", value_parser = clap::value_parser!(u16).range(1..=MAX_FOUND as i64))]
    limit: u16,
    /// Search every shim that has --publish, by asking Consul
    #[arg(long, conflicts_with = "address")]
    fleet: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    shim: RunningShim,
}

impl History {
    pub(super) async fn run(self) -> Finished {
        let filter = Filter {
            id: self.id.map(Into::into),
            service: self.service.map(Into::into),
            since: self.since,
            limit: Some(self.limit.into()),
        };
        if self.fleet {
            return fleet::history(self.shim.settings(), &filter, self.json)
                .await
                .map(|()| ExitCode::SUCCESS);
        }
        let (report, json) = self
            .shim
            .ask::<HistoryReply>("history", &serde_urlencoded::to_string(filter)?)
            .await?;
        output::print(&if self.json { json } else { render(&report) })?;
        Ok(ExitCode::SUCCESS)
    }
}

fn render(
    HistoryReply {
        entries,
        left_out,
        kept_since,
        your_token,
    }: &HistoryReply,
) -> String {
    let mut text = match *kept_since {
        None => return "No instance has left yet.\n".to_owned(),
        Some(oldest) if entries.is_empty() => {
            return format!(
                "Nothing matches. The history goes back to {}.\n",
                times::local(oldest)
            );
        }
        Some(_) => tables::history(entries.iter(), *left_out),
    };

    text.extend(your_token.iter().map(|it| {
        format!(
            "\nYour own token has the fingerprint {}.\n",
            output::escape(it)
        )
    }));
    text
}
