//! `status`: what a running shim is doing.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::process::ExitCode;

use bytes::Bytes;
use clap::Args;
use http::Request;
use jiff::Timestamp;
use serde::Deserialize;

use super::{Finished, connect, output};
use crate::config::{Listen, Reloader, ServeSettings};
use crate::consul::CallOptions;
use crate::model::age;
use crate::telemetry::{RefusedTarget, SuspectRow};
use crate::triggers::PendingRemoval;
use crate::upstream::Address;

#[derive(Args)]
#[command(mut_args(hide_unless_used))]
pub(super) struct Status {
    /// The shim to ask [default: from --listen, preferring a unix socket]
    #[arg(long, value_name = "ADDRESS")]
    address: Option<Address>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    settings: ServeSettings,
}

/// The rest are accepted, so that the shim's own file and variables can be used as they are.
fn hide_unless_used(arg: clap::Arg) -> clap::Arg {
    let id = arg.get_id().as_str();
    let is_used =
        matches!(id, "address" | "json" | "listen") || id.starts_with("upstream_") && id != "upstream_max_conns";
    arg.hide(!is_used)
}

#[derive(Deserialize)]
struct Report {
    version: String,
    dry_run: bool,
    store: String,
    pending: Vec<PendingRemoval>,
    stuck: Vec<PendingRemoval>,
    recent: Vec<Repair>,
    #[serde(default)]
    suspects: Vec<SuspectRow>,
    suspects_unknown: Option<String>,
    brake: Option<String>,
    #[serde(default)]
    refused_targets: Vec<RefusedTarget>,
}

#[derive(Deserialize)]
struct Repair {
    at: Timestamp,
    kind: String,
    outcome: String,
    node: String,
    id: String,
    actions: Vec<String>,
    skipped: Vec<String>,
}

impl Status {
    pub(super) async fn run(self) -> Finished {
        let address = self.address.clone().or_else(|| self.own_address()).ok_or("give --address")?;
        let shim = connect::pool(&address, &self.settings.consul, &mut Reloader::default())?;
        let shim = connect::client(shim, &CallOptions::within(connect::COMMAND_TIMEOUT));
        let reply = shim.relay(Request::get("/_shim/status").body(Bytes::new())?).await;
        let reply = reply.map_err(|error| format!("{error}; is the shim running there? See --address"))?;
        let report: Report = serde_json::from_slice(reply.0.body())
            .map_err(|_| format!("{address} gave no shim's status, but {reply}"))?;
        match self.json {
            true => output::print(&String::from_utf8_lossy(reply.0.body()))?,
            false => output::print(&render(&report))?,
        }
        Ok(ExitCode::SUCCESS)
    }

    /// Status is only given to loopback and unix-socket callers.
    fn own_address(&self) -> Option<Address> {
        let rank = |listen: &&Listen| (matches!(listen, Listen::Tcp(_)), listen.is_beyond_loopback());
        Some(match self.settings.listen.iter().min_by_key(rank)? {
            Listen::Unix(path) => Address::Unix(path.clone()),
            Listen::Tcp(socket) => {
                let ip = match socket.ip() {
                    IpAddr::V4(Ipv4Addr::UNSPECIFIED) => Ipv4Addr::LOCALHOST.into(),
                    IpAddr::V6(Ipv6Addr::UNSPECIFIED) => Ipv6Addr::LOCALHOST.into(),
                    ip => ip,
                };
                Address::Tcp { host: ip.to_string(), port: socket.port(), tls: self.settings.tls_cert.is_some() }
            }
        })
    }
}

fn render(report: &Report) -> String {
    let ago = |then: Timestamp| period(age(then, Timestamp::now()).as_secs());
    let mode = if report.dry_run { ", dry run" } else { "" };
    let mut text = output::escape(&format!(
        "consul-shim {}{mode}: {} pending, {} stuck, store {}",
        report.version,
        report.pending.len(),
        report.stuck.len(),
        report.store
    )) + "\n";
    let removals = report.stuck.iter().chain(&report.pending);
    let removal = |it: &PendingRemoval| {
        [it.state.clone(), ago(it.recorded_at), it.node.clone(), it.id.clone(), it.error.clone().unwrap_or_default()]
    };
    if removals.clone().next().is_some() {
        text += &format!("\n{}", output::table(["STATE", "AGE", "NODE", "ID", "ERROR"], removals.map(removal)));
    }
    text += &render_suspects(report);
    let refused = |it: &RefusedTarget| {
        [ago(it.at), it.target.clone(), it.caller.map(|ip| ip.to_string()).unwrap_or_default(), it.reason.clone()]
    };
    if !report.refused_targets.is_empty() {
        let rows = report.refused_targets.iter().map(refused);
        text += &format!("\n{}", output::table(["AGO", "REFUSED TARGET", "CALLER", "WHY"], rows));
    }
    let repair = |it: &Repair| {
        let details: Vec<String> =
            it.actions.iter().cloned().chain(it.skipped.iter().map(|reason| format!("skipped={reason}"))).collect();
        [ago(it.at), it.kind.clone(), it.outcome.clone(), it.node.clone(), it.id.clone(), details.join(", ")]
    };
    if !report.recent.is_empty() {
        text += &format!(
            "\n{}",
            output::table(["AGO", "REPAIR", "OUTCOME", "NODE", "ID", "DETAILS"], report.recent.iter().map(repair))
        );
    }
    text
}

fn render_suspects(report: &Report) -> String {
    let notes = [("The brake holds", &report.brake), ("Not every suspect is known", &report.suspects_unknown)];
    let notes =
        notes.iter().filter_map(|(what, cause)| Some(format!("\n{what}: {}.\n", output::escape(cause.as_ref()?))));
    let row = |it: &SuspectRow| {
        let fate = match (&it.spared, &it.error) {
            (Some(why), _) => format!("stays: {why}"),
            (None, Some(cause)) => format!("stuck: {cause}"),
            (None, None) => "goes in time".to_owned(),
        };
        [it.reason.clone(), period(it.seconds), it.node.clone(), it.id.clone(), it.service.clone(), fate]
    };
    let table = output::table(["SUSPECT", "FOR", "NODE", "ID", "SERVICE", "REAPING"], report.suspects.iter().map(row));
    notes.chain((!report.suspects.is_empty()).then(|| format!("\n{table}"))).collect()
}

fn period(seconds: u64) -> String {
    format!("{:#}", jiff::SignedDuration::from_secs(seconds.cast_signed()))
}
