//! The tables of `status` and `history`, which are the same for one shim and for a fleet.

use super::{output, times};
use crate::store::departures::Departure;
use crate::store::{Pause, Sender};
use crate::telemetry::{AroundRow, EjectedRow, PendingRemoval, SuspectRow};

/// At the start of a roll-out every instance goes around the shim.
const MAX_AROUND_SHOWN: usize = 50;

/// A table after an empty line, or nothing if it has no rows.
pub(super) fn section<const N: usize>(
    header: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let mut rows = rows.into_iter().peekable();
    match rows.peek() {
        Some(_) => format!("\n{}", output::table(header, rows)),
        None => String::new(),
    }
}

pub(super) fn describe_pause(Pause { by, at, reason }: &Pause) -> String {
    let by = by.as_ref().map(|by| format!(" by {by}"));
    let at = at.map(|at| format!(" at {}", times::local(at)));
    let reason = reason.as_ref().map(|reason| format!(": {reason}"));
    output::escape(&format!(
        "The fleet was paused{}.",
        String::from_iter([by, at, reason].into_iter().flatten())
    ))
}

pub(super) fn pause(pause: Option<&Pause>) -> String {
    let line = |pause: &Pause| {
        format!(
            "\n{} Run consul-shim resume to end that.\n",
            describe_pause(pause)
        )
    };
    pause.map(line).unwrap_or_default()
}

pub(super) fn removals<'a>(removals: impl Iterator<Item = &'a PendingRemoval>) -> String {
    let row = |it: &PendingRemoval| {
        [
            it.state.to_string(),
            times::ago(it.recorded_at),
            it.node.clone(),
            it.id.clone(),
            it.error.clone().unwrap_or_default(),
        ]
    };
    section(["STATE", "AGE", "NODE", "ID", "ERROR"], removals.map(row))
}

pub(super) fn ejected(rows: &[EjectedRow]) -> String {
    let row = |it: &EjectedRow| {
        [
            it.reason.to_string(),
            times::period(it.seconds),
            it.node.clone(),
            it.id.clone(),
            it.service.clone(),
        ]
    };
    section(
        ["EJECTED", "FOR", "NODE", "ID", "SERVICE"],
        rows.iter().map(row),
    )
}

pub(super) fn suspects(rows: &[SuspectRow]) -> String {
    let row = |it: &SuspectRow| {
        [
            it.reason.clone(),
            times::period(it.seconds),
            it.node.clone(),
            it.id.clone(),
            it.service.clone(),
            verdict(it),
        ]
    };
    section(
        ["SUSPECT", "FOR", "NODE", "ID", "SERVICE", "REAPING"],
        rows.iter().map(row),
    )
}

pub(super) fn verdict(suspect: &SuspectRow) -> String {
    match (
        &suspect.spared,
        &suspect.error,
        suspect.if_reaping.as_deref(),
    ) {
        (Some(why), _, Some("goes")) => format!("stays: {why}, or it would go"),
        (Some(why), _, Some(also)) => format!("stays: {why}, and {also}"),
        (Some(why), _, None) => format!("stays: {why}"),
        (None, Some(cause), _) => format!("stuck: {cause}"),
        (None, None, _) => format!(
            "goes in {}",
            times::period(suspect.seconds_left.unwrap_or(0))
        ),
    }
}

/// No client could bring a file's service through the shim, so those come last.
pub(super) fn around_the_shim(rows: &[AroundRow]) -> String {
    let mut rows: Vec<&AroundRow> = rows.iter().collect();
    rows.sort_by_key(|row| &row.source);
    let row = |it: &&AroundRow| {
        [
            format!("by {}", it.source),
            it.node.clone(),
            it.id.clone(),
            it.service.clone(),
        ]
    };
    let table = section(
        ["AROUND THE SHIM", "NODE", "ID", "SERVICE"],
        rows.iter().take(MAX_AROUND_SHOWN).map(row),
    );
    match rows.len().saturating_sub(MAX_AROUND_SHOWN) {
        0 => table,
        more => format!("{table}and {more} more, which --json lists\n"),
    }
}

/// `left_out` is how many older entries match too.
pub(super) fn history<'a>(entries: impl Iterator<Item = &'a Departure>, left_out: usize) -> String {
    let header = [
        "TIME", "NODE", "ID", "SERVICE", "ADDRESS", "TAGS", "CAUSE", "FOLLOWED", "CALLER",
    ];
    let table = output::table(header, entries.map(row));
    match left_out {
        0 => table,
        _ => format!(
            "{table}\n{left_out} older entries match too: narrow the search, or raise --limit.\n"
        ),
    }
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
