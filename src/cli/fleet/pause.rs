//! `pause` and `resume`: one switch for everything that the shims do by themselves.

use std::error::Error;
use std::process::ExitCode;

use clap::Args;
use jiff::Timestamp;

use crate::cli::{Finished, connect, output, tables};
use crate::config::{self, UpstreamSettings, non_empty};
use crate::consul::{self, CallOptions, Client};
use crate::fleet::{PAUSE_KEY, read_pause};
use crate::store::Pause;

#[derive(Args)]
pub struct PauseCommand {
    /// Why, for whoever finds the fleet paused
    #[arg(long, value_name = "TEXT", value_parser = non_empty)]
    reason: Option<String>,
    #[command(flatten)]
    consul: UpstreamSettings,
}

#[derive(Args)]
pub struct ResumeCommand {
    #[command(flatten)]
    consul: UpstreamSettings,
}

impl PauseCommand {
    pub async fn run(self) -> Finished {
        let consul = as_operator(&self.consul)?;
        let pause = Pause {
            by: Some(operator(&consul).await),
            at: Some(Timestamp::now()),
            reason: self.reason,
        }
        .shortened();
        let is_new = explained(
            &consul,
            consul.create_key(PAUSE_KEY, serde_json::to_string(&pause)?),
        )
        .await?;
        let text = match explained(&consul, consul.key(PAUSE_KEY)).await {
            _ if is_new => "Paused. Within 5 s, every shim that can read the pause ends its ejections, and acts as in a dry run until consul-shim resume.\nIn 30 s, consul-shim status --fleet names any that has not obeyed.".to_owned(),
            Ok(Some(earlier)) => format!("Nothing has changed. {}", tables::describe_pause(&read_pause(&earlier))),
            Ok(None) => return Err("somebody has just resumed the fleet; run this again to pause it".into()),
            Err(error) => return Err(error),
        };
        output::print(&(text + "\n")).map(|()| ExitCode::SUCCESS)
    }
}

impl ResumeCommand {
    pub async fn run(self) -> Finished {
        let consul = as_operator(&self.consul)?;
        let Some(entry) = explained(&consul, consul.key(PAUSE_KEY)).await? else {
            return output::print("The fleet is not paused.\n").map(|()| ExitCode::SUCCESS);
        };
        if !explained(&consul, consul.delete_key(&entry)).await? {
            return Err("somebody has just changed the pause; run this again to end it".into());
        }
        let text = format!(
            "{}\nResumed. Within 5 s the shims eject, restore and reap again, and deliver the removals that they have queued.\n",
            tables::describe_pause(&read_pause(&entry))
        );
        output::print(&text).map(|()| ExitCode::SUCCESS)
    }
}

fn as_operator(settings: &UpstreamSettings) -> Result<Client, config::Error> {
    let consul = connect::client(
        connect::pool(&settings.upstream, settings)?,
        &CallOptions::within(connect::CATALOG_TIMEOUT),
    );
    Ok(consul.with_token(config::operator_token()?))
}

/// As the operator's own machine says. With ACLs on, the token's accessor lets Consul's records bear that out.
async fn operator(consul: &Client) -> String {
    let user = ["SUDO_USER", "USER", "LOGNAME"]
        .into_iter()
        .find_map(|name| std::env::var(name).ok());
    let user = user.unwrap_or_else(|| format!("user {}", rustix::process::getuid().as_raw()));
    let host = std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default();
    let token = consul
        .token_accessor()
        .await
        .map(|accessor| format!(" (token accessor {accessor})"));
    format!("{user} on {}{}", host.trim(), token.unwrap_or_default())
}

async fn explained<T>(
    consul: &Client,
    call: impl Future<Output = Result<T, consul::Error>>,
) -> Result<T, Box<dyn Error>> {
    let outcome = call.await;
    if outcome.as_ref().is_err_and(consul::Error::is_denial) {
        consul.confirm_denial().await.map_err(explain)?;
    }
    outcome.map_err(explain)
}

fn explain(error: consul::Error) -> Box<dyn Error> {
    match error.is_denial() {
        true => {
            format!(r#"{error}; set CONSUL_HTTP_TOKEN to a token that has key "{PAUSE_KEY}" write"#)
                .into()
        }
        false => format!(
            "{error}; try another agent with --upstream, or without Consul, stop each shim's repairs with dry-run = true and a reload"
        )
        .into(),
    }
}
