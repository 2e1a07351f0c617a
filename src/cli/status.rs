//! `status`: what a running shim is doing.

use std::process::ExitCode;

use clap::Args;

use super::running::RunningShim;
use super::{Finished, fleet, output, tables, times};
use crate::telemetry::{EjectionEvent, RefusedTarget, RepairEvent, Status};

#[derive(Args)]
pub(super) struct StatusCommand {
    /// Show every shim that has --publish, and the members that have none, by asking Consul
    #[arg(long, conflicts_with = "address")]
    fleet: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    shim: RunningShim,
}

impl StatusCommand {
    pub(super) async fn run(self) -> Finished {
        if self.fleet {
            fleet::status(self.shim.settings(), self.json).await?;
        } else {
            let (report, json) = self.shim.ask::<Status>("status", "").await?;
            output::print(&if self.json { json } else { render(&report) })?;
        }
        Ok(ExitCode::SUCCESS)
    }
}

fn render(status: &Status) -> String {
    let blocked =
        (!status.blocked_endpoints.is_empty()).then(|| status.blocked_endpoints.join(", "));
    let sections = [
        headline(status),
        tables::pause(status.paused.as_ref()),
        notes("Degraded:", &status.problems),
        notes("The agent blocks", &blocked),
        notes("The shim cannot read the pause:", &status.cannot_read_pause),
        tables::removals(status.stuck.iter().chain(&status.pending)),
        notes("The shim cannot eject:", &status.cannot_eject),
        tables::ejected(&status.ejected),
        tables::section(
            ["AGO", "EJECTION", "REASON", "NODE", "ID"],
            status.recent_ejections.iter().map(ejection),
        ),
        notes("The brake holds:", &status.brake),
        notes("Not every suspect is known:", &status.suspects_unknown),
        tables::suspects(&status.suspects),
        tables::around_the_shim(&status.around_the_shim),
        tables::section(
            ["AGO", "REFUSED TARGET", "CALLER", "WHY"],
            status.refused_targets.iter().map(refusal),
        ),
        tables::section(
            [
                "AGO", "REPAIR", "OUTCOME", "NODE", "ID", "REMOVED", "DETAILS",
            ],
            status.recent.iter().map(repair),
        ),
    ];
    sections.concat()
}

fn headline(status: &Status) -> String {
    let mode = if status.dry_run { ", dry run" } else { "" };
    let store = if status.store == "ok" {
        "ok"
    } else {
        "failing"
    };
    let version = output::escape(&status.version);
    let pending = status.pending.len();
    let stuck = status.stuck.len();
    format!("consul-shim {version}{mode}: {pending} pending, {stuck} stuck, store {store}\n")
}

fn notes<'a>(what: &str, causes: impl IntoIterator<Item = &'a String>) -> String {
    causes
        .into_iter()
        .map(|cause| format!("\n{what} {}.\n", output::escape(cause)))
        .collect()
}

fn ejection(event: &EjectionEvent) -> [String; 5] {
    [
        times::ago(event.at),
        event.outcome.to_string(),
        event.reason.to_string(),
        event.node.clone(),
        event.id.clone(),
    ]
}

fn refusal(refused: &RefusedTarget) -> [String; 4] {
    let caller = refused
        .caller
        .map(|address| address.to_string())
        .unwrap_or_default();
    [
        times::ago(refused.at),
        refused.target.clone(),
        caller,
        refused.reason.clone(),
    ]
}

fn repair(event: &RepairEvent) -> [String; 7] {
    let skipped = event
        .skipped
        .iter()
        .map(|reason| format!("skipped={reason}"));
    let details: Vec<String> = event
        .actions
        .iter()
        .map(ToString::to_string)
        .chain(skipped)
        .collect();
    let would_remove = event
        .would_remove
        .iter()
        .map(|id| format!("would remove {id}"));
    let removed: Vec<String> = event.removed.iter().cloned().chain(would_remove).collect();
    [
        times::ago(event.at),
        event.kind.to_string(),
        event.outcome.to_string(),
        event.node.clone(),
        event.id.clone(),
        removed.join(", "),
        details.join(", "),
    ]
}
