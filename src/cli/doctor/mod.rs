//! `doctor`: checks a set-up, and changes nothing.

mod agent;
mod fleet;
mod host;
mod listeners;
mod sync;

use std::process::ExitCode;

use clap::Args;
use serde::Serialize;
use serde_json::json;

use self::agent::check_consul;
use self::host::{check_ejecting, check_settings, check_state_dir, check_token_file};
use self::listeners::check_listeners;
use super::{Finished, output};
use crate::config::ServeSettings;

#[derive(Args)]
pub(super) struct Doctor {
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    settings: ServeSettings,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Grade {
    Ok,
    Warn,
    Fail,
}

#[derive(Serialize)]
struct Diagnosis {
    check: &'static str,
    status: Grade,
    detail: String,
    fix: Option<String>,
}

#[derive(Default)]
struct Diagnoses(Vec<Diagnosis>);

impl Diagnoses {
    fn ok(&mut self, check: &'static str, detail: impl ToString) {
        self.0.push(Diagnosis {
            check,
            status: Grade::Ok,
            detail: detail.to_string(),
            fix: None,
        });
    }

    fn flag(&mut self, status: Grade, check: &'static str, detail: impl ToString, fix: &str) {
        self.0.push(Diagnosis {
            check,
            status,
            detail: detail.to_string(),
            fix: Some(fix.to_owned()),
        });
    }
}

impl Doctor {
    pub(super) async fn run(self) -> Finished {
        let settings = &self.settings;
        let mut found = Diagnoses::default();
        check_settings(settings, &mut found);
        check_listeners(settings, &mut found).await;
        check_consul(settings, &mut found).await;
        check_ejecting(settings, &mut found).await;
        check_token_file(settings, &mut found);
        check_state_dir(settings, &mut found);
        let passed = found.0.iter().all(|it| it.status != Grade::Fail);
        if self.json {
            output::print_json(&json!({ "ok": passed, "checks": found.0 }))?;
        } else {
            let rows = found.0.iter().flat_map(|it| {
                let fix = it
                    .fix
                    .iter()
                    .map(|fix| [String::new(), String::new(), format!("fix: {fix}")]);
                [[
                    output::word(&it.status),
                    it.check.to_owned(),
                    it.detail.clone(),
                ]]
                .into_iter()
                .chain(fix)
            });
            output::print(&output::table(["STATUS", "CHECK", "DETAIL"], rows))?;
        }
        Ok(if passed {
            ExitCode::SUCCESS
        } else {
            ExitCode::FAILURE
        })
    }
}
