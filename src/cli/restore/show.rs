//! Prints a plan of restores, or what came of it.

use std::error::Error;

use serde::Serialize;
use serde_json::json;

use crate::cli::{output, times};
use crate::triggers::commands::restore::{Line, MAX_PLANNED};

const RESULTS: [&str; 3] = ["planned", "restored", "failed"];

#[derive(Serialize)]
pub(super) struct Row {
    #[serde(flatten)]
    pub line: Line,
    result: &'static str,
    /// Why it has failed.
    detail: Option<String>,
}

impl Row {
    pub fn planned(mut line: Line) -> Self {
        let detail = line.obstacle.take();
        let result = if detail.is_some() {
            "failed"
        } else {
            "planned"
        };
        Self {
            line,
            result,
            detail,
        }
    }

    pub fn note(&mut self, outcome: Result<(), Box<dyn Error>>) {
        self.result = if outcome.is_ok() {
            "restored"
        } else {
            "failed"
        };
        self.detail = outcome.err().map(|error| error.to_string());
    }

    pub fn has_failed(&self) -> bool {
        self.detail.is_some()
    }

    fn cells(&self) -> [String; 8] {
        let Line {
            chosen,
            service,
            restore_at,
            checks,
            left_at,
            cause,
            ..
        } = &self.line;
        [
            chosen.node.to_string(),
            chosen.id.as_str().to_owned(),
            service.clone(),
            left_at.map(times::local).unwrap_or_default(),
            cause.clone().unwrap_or_default(),
            restore_at.clone().unwrap_or_default(),
            checks.to_string(),
            self.detail.as_ref().map_or(self.result.to_owned(), |why| {
                format!("{}: {why}", self.result)
            }),
        ]
    }
}

pub(super) fn notes(rows: &[Row], is_cut_short: bool, is_from_a_report: bool) -> Vec<String> {
    let mut notes = Vec::new();
    if is_cut_short {
        notes.push(format!(
            "Only the newest {MAX_PLANNED} are listed. Run this again for the rest."
        ));
    }
    let at_agents = rows
        .iter()
        .filter(|row| row.line.restore_at.as_deref() == Some("agent"));
    if is_from_a_report && at_agents.count() > 0 {
        notes.push(
            "A report has no checks to put back at an agent, so those instances pass whether or not they are alive. \
             Add their checks again, or restore them without --from on a host whose shim saw them registered."
                .to_owned(),
        );
    }
    notes
}

pub(super) fn print(
    rows: &[Row],
    notes: &[String],
    applied: bool,
    as_json: bool,
) -> Result<(), Box<dyn Error>> {
    let counts = RESULTS.map(|result| {
        (
            result,
            rows.iter().filter(|row| row.result == result).count(),
        )
    });
    if as_json {
        let summary = std::collections::BTreeMap::from(counts);
        return output::print_json(
            &json!({ "applied": applied, "instances": rows, "notes": notes, "summary": summary }),
        );
    }
    if rows.is_empty() {
        return output::print("Nothing that has left matches, as far as this token may read.\n");
    }
    let header = [
        "NODE",
        "ID",
        "SERVICE",
        "LEFT",
        "CAUSE",
        "RESTORE AT",
        "CHECKS",
        "RESULT",
    ];
    let table = output::table(header, rows.iter().map(Row::cells));
    let counts = counts.iter().filter(|(_, count)| *count > 0);
    let counts: Vec<String> = counts
        .map(|(result, count)| format!("{count} {result}"))
        .collect();
    let advice = if applied {
        ""
    } else {
        " Nothing was restored: add --apply."
    };
    let notes: String = notes.iter().map(|note| format!("{note}\n")).collect();
    output::print(&format!("{table}\n{}.{advice}\n{notes}", counts.join(", ")))
}
