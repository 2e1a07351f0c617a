//! `status`: what a running shim is doing.

use std::process::ExitCode;

use clap::Args;
use jiff::Timestamp;

use super::running::RunningShim;
use super::{Finished, output};

use crate::telemetry::{PendingRemoval, RefusedTarget, RepairEvent, Status, SuspectRow};

#[derive(Args)]
pub(super) struct StatusCommand {
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    shim: RunningShim,
}

impl StatusCommand {
    pub(super) async fn run(self) -> Finished {
        let (report, json) = self.shim.ask::<Status>("status", "").await?;
        output::print(&if self.json { json } else { render(&report) })?;
        Ok(ExitCode::SUCCESS)
    }
}

fn render(report: &Status) -> String {
    let ago = |then: Timestamp| {
        period(
            Timestamp::now()
                .duration_since(then)
                .as_secs()
                .max(0)
                .unsigned_abs(),
        )
    };
    let mode = if report.dry_run { ", dry run" } else { "" };
    let mut text = output::escape(&format!(
        "consul-shim {}{mode}: {} pending, {} stuck, store {}",
        report.version,
        report.pending.len(),
        report.stuck.len(),
        if report.store == "ok" {
            "ok"
        } else {
            "failing"
        }
    )) + "\n";
    text.extend(
        report
            .problems
            .iter()
            .map(|problem| format!("\nDegraded: {}.\n", output::escape(problem))),
    );
    if !report.blocked_endpoints.is_empty() {
        text += &format!(
            "\nThe agent blocks {}.\n",
            output::escape(&report.blocked_endpoints.join(", "))
        );
    }
    let removals = report.stuck.iter().chain(&report.pending);
    let removal = |it: &PendingRemoval| {
        [
            it.state.to_string(),
            ago(it.recorded_at),
            it.node.clone(),
            it.id.clone(),
            it.error.clone().unwrap_or_default(),
        ]
    };
    if removals.clone().next().is_some() {
        text += &format!(
            "\n{}",
            output::table(
                ["STATE", "AGE", "NODE", "ID", "ERROR"],
                removals.map(removal)
            )
        );
    }
    text += &render_ejections(report, ago);
    text += &render_suspects(report);
    let refused = |it: &RefusedTarget| {
        [
            ago(it.at),
            it.target.clone(),
            it.caller.map(|ip| ip.to_string()).unwrap_or_default(),
            it.reason.clone(),
        ]
    };
    if !report.refused_targets.is_empty() {
        let rows = report.refused_targets.iter().map(refused);
        text += &format!(
            "\n{}",
            output::table(["AGO", "REFUSED TARGET", "CALLER", "WHY"], rows)
        );
    }
    let repair = |it: &RepairEvent| {
        let details: Vec<String> = it
            .actions
            .iter()
            .map(ToString::to_string)
            .chain(it.skipped.iter().map(|reason| format!("skipped={reason}")))
            .collect();
        let removed: Vec<String> = it
            .removed
            .iter()
            .cloned()
            .chain(
                it.would_remove
                    .iter()
                    .map(|id| format!("would remove {id}")),
            )
            .collect();
        [
            ago(it.at),
            it.kind.to_string(),
            it.outcome.to_string(),
            it.node.clone(),
            it.id.clone(),
            removed.join(", "),
            details.join(", "),
        ]
    };
    if !report.recent.is_empty() {
        text += &format!(
            "\n{}",
            output::table(
                [
                    "AGO", "REPAIR", "OUTCOME", "NODE", "ID", "REMOVED", "DETAILS"
                ],
                report.recent.iter().map(repair)
            )
        );
    }
    text
}

fn render_ejections(report: &Status, ago: impl Fn(Timestamp) -> String) -> String {
    let mut text = String::new();
    if let Some(cause) = &report.cannot_eject {
        text += &format!("\nThe shim cannot eject: {}.\n", output::escape(cause));
    }
    if !report.ejected.is_empty() {
        let rows = report.ejected.iter().map(|row| {
            [
                row.reason.to_string(),
                period(row.seconds),
                row.node.clone(),
                row.id.clone(),
                row.service.clone(),
            ]
        });
        text += &format!(
            "\n{}",
            output::table(["EJECTED", "FOR", "NODE", "ID", "SERVICE"], rows)
        );
    }
    if !report.recent_ejections.is_empty() {
        let rows = report.recent_ejections.iter().map(|event| {
            [
                ago(event.at),
                event.outcome.to_string(),
                event.reason.to_string(),
                event.node.clone(),
                event.id.clone(),
            ]
        });
        text += &format!(
            "\n{}",
            output::table(["AGO", "EJECTION", "REASON", "NODE", "ID"], rows)
        );
    }
    text
}

fn render_suspects(report: &Status) -> String {
    let notes = [
        ("The brake holds", &report.brake),
        ("Not every suspect is known", &report.suspects_unknown),
    ];
    let notes = notes.iter().filter_map(|(what, cause)| {
        Some(format!("\n{what}: {}.\n", output::escape(cause.as_ref()?)))
    });
    let row = |it: &SuspectRow| {
        let fate = match (&it.spared, &it.error) {
            (Some(why), _) => format!("stays: {why}"),
            (None, Some(cause)) => format!("stuck: {cause}"),
            (None, None) => format!("goes in {}", period(it.seconds_left.unwrap_or(0))),
        };
        [
            it.reason.clone(),
            period(it.seconds),
            it.node.clone(),
            it.id.clone(),
            it.service.clone(),
            fate,
        ]
    };
    let table = output::table(
        ["SUSPECT", "FOR", "NODE", "ID", "SERVICE", "REAPING"],
        report.suspects.iter().map(row),
    );
    notes
        .chain((!report.suspects.is_empty()).then(|| format!("\n{table}")))
        .collect()
}

fn period(seconds: u64) -> String {
    format!(
        "{:#}",
        jiff::SignedDuration::from_secs(seconds.cast_signed())
    )
}
