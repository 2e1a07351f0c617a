//! `status --fleet` and `history --fleet`.

use std::collections::BTreeMap;
use std::error::Error;

use serde_json::json;

use super::view::{Entry, Fleet, Host, HostState};
use crate::cli::{output, tables, times};
use crate::config::ServeSettings;
use crate::plural::counted;
use crate::store::departures::{Filter, MAX_FOUND};

pub async fn status(settings: &ServeSettings, as_json: bool) -> Result<(), Box<dyn Error>> {
    let fleet = Fleet::read(settings).await?;
    if as_json {
        return output::print_json(&fleet);
    }
    let mut by_state = BTreeMap::<HostState, usize>::new();
    fleet
        .hosts
        .iter()
        .for_each(|host| *by_state.entry(host.state).or_default() += 1);
    let counts = by_state
        .iter()
        .rev()
        .map(|(state, count)| format!("{count} {}", output::word(state)));
    let version = fleet
        .hosts
        .iter()
        .filter(|host| host.differences.is_empty())
        .find_map(|host| host.version.as_ref());
    let version = version
        .map(|it| format!(" Most run consul-shim {}.", output::escape(it)))
        .unwrap_or_default();
    let notable = fleet.hosts.iter().filter(|host| {
        host.state != HostState::NoShim && (host.state != HostState::Ok || !notes(host).is_empty())
    });
    let host_row = |host: &Host| {
        [
            output::word(&host.state),
            host.node.clone(),
            host.published_at.map(times::ago).unwrap_or_default(),
            notes(host).join("; "),
        ]
    };
    let dry_runs = match fleet.hosts.iter().filter(|host| host.dry_run).count() {
        0 => String::new(),
        count => format!(" In a dry run: {count}."),
    };
    let sections = [
        format!(
            "{}: {}.{version}{dry_runs}\n",
            counted(fleet.hosts.len(), "host", "hosts"),
            Vec::from_iter(counts).join(", ")
        ),
        tables::pause(fleet.paused.as_ref()),
        tables::section(["HOST", "NODE", "HEARD", "NOTES"], notable.map(host_row)),
        names("No shim, or none with --publish", &fleet, |host| {
            host.state == HostState::NoShim
        }),
        tables::removals(fleet.stuck.iter().chain(&fleet.pending)),
        tables::ejected(&fleet.ejected),
        tables::suspects(&fleet.suspects),
        tables::around_the_shim(&fleet.around_the_shim),
    ];
    output::print(&sections.concat())
}

fn notes(host: &Host) -> Vec<String> {
    let differences =
        (!host.differences.is_empty()).then(|| format!("differs: {}", host.differences.join(", ")));
    let cut_short = host.left_out.iter().filter(|(list, _)| *list != "history");
    let cut_short = cut_short.map(|(list, count)| {
        let rows = counted(*count, "more row", "more rows");
        format!("only the host has {rows} of {list}")
    });
    host.problems
        .iter()
        .cloned()
        .chain(differences)
        .chain(cut_short)
        .collect()
}

fn names(what: &str, fleet: &Fleet, is_meant: impl Fn(&Host) -> bool) -> String {
    let nodes = fleet
        .hosts
        .iter()
        .filter(|host| is_meant(host))
        .map(|host| output::escape(&host.node));
    match Vec::from_iter(nodes).join(", ") {
        nodes if nodes.is_empty() => nodes,
        nodes => format!("\n{what}: {nodes}.\n"),
    }
}

pub async fn history(
    settings: &ServeSettings,
    filter: &Filter,
    as_json: bool,
) -> Result<(), Box<dyn Error>> {
    let fleet = Fleet::read(settings).await?;
    let found: Vec<&Entry> = fleet
        .history
        .iter()
        .filter(|entry| filter.takes(&entry.departure))
        .collect();
    let (older, entries) = found.split_at(
        found
            .len()
            .saturating_sub(filter.limit.unwrap_or(MAX_FOUND)),
    );
    if as_json {
        return output::print_json(
            &json!({ "entries": entries, "left_out": older.len(), "hosts": fleet.hosts }),
        );
    }
    let matches = match entries {
        [] => "Nothing matches.\n".to_owned(),
        _ => tables::history(entries.iter().map(|entry| &entry.departure), older.len()),
    };
    // Hosts that reach equally far share a line, as all do that have no history.
    let mut reaches = BTreeMap::<[String; 3], Vec<&str>>::new();
    for host in fleet
        .hosts
        .iter()
        .filter(|host| host.published_at.is_some())
    {
        let until = host
            .published_at
            .filter(|_| host.state <= HostState::Silent)
            .map_or("now".to_owned(), times::local);
        let (since, older) = match (
            host.left_out.get("history"),
            host.history_since.or(host.published_at),
        ) {
            (Some(older), Some(since)) => (times::local(since), older.to_string()),
            _ => ("its whole history".to_owned(), String::new()),
        };
        reaches
            .entry([since, until, older])
            .or_default()
            .push(&host.node);
    }
    let reach = |([since, until, older], nodes): ([String; 3], Vec<&str>)| {
        [since, until, older, nodes.join(", ")]
    };
    let sections = [
        matches,
        tables::section(
            ["REACHES BACK TO", "UNTIL", "OLDER ON THE HOST", "HOSTS"],
            reaches.into_iter().map(reach),
        ),
        names(
            "Not searched, for lack of a record that can be read",
            &fleet,
            |host| host.published_at.is_none(),
        ),
    ];
    output::print(&sections.concat())
}
