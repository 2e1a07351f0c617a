//! `history`: the instances that have left, why, and at whose request.

use std::process::ExitCode;

use clap::Args;
use jiff::Timestamp;
use serde::Deserialize;

use super::running::RunningShim;
use super::times;
use super::{Finished, output};
use crate::config::non_empty;
use crate::store::Sender;
use crate::store::departures::{Departure, Filter, MAX_FOUND};

#[derive(Args)]
pub(super) struct History {
    /// Only this instance, and those that went with it
    #[arg(long, value_name = "ID", value_parser = non_empty)]
    id: Option<String>,
    /// Only instances of this service
    #[arg(long, value_name = "NAME", value_parser = non_empty)]
    service: Option<String>,
    /// Only from this time on: a duration such as 2h or 3d, or a time such as 2026-03-01T02:55
    #[arg(long, value_name = "WHEN", value_parser = times::moment)]
    since: Option<Timestamp>,
    /// Show the newest so many
    #[arg(long, value_name = "COUNT", default_value = "1000", value_parser = clap::value_parser!(u16).range(1..=MAX_FOUND as i64))]
    limit: u16,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    shim: RunningShim,
}

#[derive(Deserialize)]
struct HistoryReply {
    entries: Vec<Departure>,
    left_out: usize,
    kept_since: Option<Timestamp>,
    your_token: Option<String>,
}

impl History {
    pub(super) async fn run(self) -> Finished {
        let filter = Filter {
            id: self.id,
            service: self.service,
            since: self.since,
            limit: Some(self.limit.into()),
        };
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
    let header = [
        "TIME", "NODE", "ID", "SERVICE", "ADDRESS", "TAGS", "CAUSE", "FOLLOWED", "CALLER",
    ];
    let mut text = match *kept_since {
        None => return "No instance has left yet.\n".to_owned(),
        Some(oldest) if entries.is_empty() => {
            return format!(
                "Nothing matches. The history goes back to {}.\n",
                times::local(oldest)
            );
        }
        Some(_) => output::table(header, entries.iter().map(row)),
    };
    if *left_out > 0 {
        text += &format!(
            "\n{left_out} older entries match too: narrow the search, or raise --limit.\n"
        );
    }
    text.extend(your_token.iter().map(|it| {
        format!(
            "\nYour own token has the fingerprint {}.\n",
            output::escape(it)
        )
    }));
    text
}

fn row(entry: &Departure) -> [String; 9] {
    let text = |it: &Option<String>| it.clone().unwrap_or_default();
    let id = match (&entry.id, &entry.namespace) {
        (None, _) => "(the node)".to_owned(),
        (Some(id), None) => id.clone(),
        (Some(id), Some(namespace)) => format!("{id} (in {namespace})"),
    };
    let address = match (text(&entry.address), entry.port) {
        // An instance that states no address has its node's.
        (host, Some(port @ 1..)) if host.is_empty() => format!("{}:{port}", entry.node),
        (host, None | Some(0)) => host,
        (host, Some(port)) if host.contains(':') => format!("[{host}]:{port}"),
        (host, Some(port)) => format!("{host}:{port}"),
    };
    let cause = output::word(&entry.cause);
    let cause = if entry.details.is_empty() {
        cause
    } else {
        format!("{cause}: {}", entry.details.join(", "))
    };
    let caller = entry.caller.as_deref().map(describe).unwrap_or_default();
    [
        times::local(entry.at),
        entry.node.clone(),
        id,
        text(&entry.service),
        address,
        entry.tags.join(","),
        cause,
        text(&entry.followed),
        caller,
    ]
}

fn describe(caller: &Sender) -> String {
    let address = caller
        .address
        .map_or("unix socket".to_owned(), |it| it.to_string());
    let token = caller.token.as_ref().map(|it| format!("token {it}"));
    Vec::from_iter(
        [
            Some(address),
            caller.certificate.clone(),
            caller.user_agent.clone(),
            token,
        ]
        .into_iter()
        .flatten(),
    )
    .join(", ")
}
