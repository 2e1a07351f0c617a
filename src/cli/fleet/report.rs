//! `report`: one HTML file that needs no server and fetches nothing.

use std::error::Error;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::Args;
use jiff::Timestamp;
use serde_json::json;

use super::view::Fleet;
use crate::cli::running::{HistoryReply, RunningShim};
use crate::cli::{Finished, output, tables};
use crate::fleet::NodeRecord;
use crate::store::departures::MAX_FOUND;
use crate::telemetry::{Status, escape_json};

/// Its script makes the page from the data, and sets only the text of elements.
const PAGE: &str = include_str!("report.html");
const PLACE_OF_DATA: &str = "{/*data*/}";
/// About 20 MB, which a browser still searches as one types.
const MAX_ENTRIES: usize = 50_000;

#[derive(Args)]
pub struct ReportCommand {
    /// The HTML file to write
    #[arg(long, value_name = "FILE")]
    output: PathBuf,
    /// Cover every shim that has --publish, by asking Consul
    #[arg(long, conflicts_with = "address")]
    fleet: bool,
    #[command(flatten)]
    shim: RunningShim,
}

impl ReportCommand {
    pub async fn run(self) -> Finished {
        let fleet = match self.fleet {
            true => Fleet::read(self.shim.settings()).await?,
            false => self.ask_the_shim().await?,
        };
        let (older, history) = fleet
            .history
            .split_at(fleet.history.len().saturating_sub(MAX_ENTRIES));
        let verdicts: Vec<String> = fleet.suspects.iter().map(tables::verdict).collect();
        let data = json!({ "made_at": Timestamp::now(), "fleet": fleet, "verdicts": verdicts, "history": history, "left_out": older.len() });
        // With no `<` in it, no text can end the element that holds it.
        let data = escape_json(&data.to_string()).replace('<', r"\u003c");
        let path = &self.output;
        std::fs::write(path, PAGE.replacen(PLACE_OF_DATA, &data, 1))
            .map_err(|error| format!("cannot write {path:?}: {error}"))?;
        output::print(&format!(
            "Wrote {path:?}. Hosts: {}. Entries of the history: {}.\n",
            fleet.hosts.len(),
            history.len()
        ))?;
        Ok(ExitCode::SUCCESS)
    }

    async fn ask_the_shim(&self) -> Result<Fleet, Box<dyn Error>> {
        let (status, _) = self.shim.ask::<Status>("status", "").await?;
        let (mut found, _) = self
            .shim
            .ask::<HistoryReply>("history", &format!("limit={MAX_FOUND}"))
            .await?;
        found.entries.reverse();
        Ok(Fleet::of_one(NodeRecord::new(
            status,
            Vec::new(),
            found.entries,
            found.left_out,
        )))
    }
}
