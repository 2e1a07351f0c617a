//! What one shim publishes of itself. Shims of other versions write it too, so a reader trusts none of it.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::store::departures::Departure;
use crate::telemetry::Status;

pub const NODES_PREFIX: &str = "consul-shim/nodes/";
/// It goes up only if an older reader would misread a record. A new field needs no new format.
const FORMAT: u32 = 1;
const MAX_BYTES: usize = 32 * 1024;
/// No more fit, however short they are.
const MAX_ROWS: usize = 600;
/// The lists that can be cut short. Each has what matters most at its start.
const LISTS: [&str; 9] = [
    "/history",
    "/settings",
    "/status/problems",
    "/status/blocked_endpoints",
    "/status/pending",
    "/status/stuck",
    "/status/ejected",
    "/status/suspects",
    "/status/around_the_shim",
];
/// Of any one text, such as an ID or an error.
const MAX_CHARACTERS: usize = 512;

#[derive(Serialize, Deserialize)]
pub struct NodeRecord {
    format: u32,
    pub published_at: Timestamp,
    /// If it has written no other record by then, its shim has stopped or is cut off.
    pub silent_after: Timestamp,
    /// Those that differ from the defaults, each as a line of the file.
    pub settings: Vec<String>,
    pub status: Status,
    /// Newest first.
    pub history: Vec<Departure>,
    /// By the name of a list, how many rows it lacks.
    pub left_out: BTreeMap<String, usize>,
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Unreadable {
    #[error("its key has {0} bytes, and a record has at most {MAX_BYTES}")]
    TooLarge(usize),
    #[error("its record has format {0}, which needs a newer consul-shim to read")]
    Newer(u32),
    #[error("its key is damaged")]
    Damaged,
}

#[derive(Deserialize)]
struct AnyFormat {
    format: u32,
}

impl NodeRecord {
    /// `older_entries` is how many the history has beyond these.
    pub fn new(
        mut status: Status,
        settings: Vec<String>,
        history: Vec<Departure>,
        older_entries: usize,
    ) -> Self {
        // The history says the same, and these would crowd it out.
        status.recent.clear();
        status.recent_ejections.clear();
        status.refused_targets.clear();
        let left_out =
            BTreeMap::from_iter((older_entries > 0).then(|| ("history".to_owned(), older_entries)));
        let now = Timestamp::now();
        Self {
            format: FORMAT,
            published_at: now,
            silent_after: Timestamp::MAX,
            settings,
            status,
            history,
            left_out,
        }
    }

    pub fn read(json: &[u8]) -> Result<Self, Unreadable> {
        match serde_json::from_slice(json) {
            Ok(AnyFormat { format }) if format > FORMAT => Err(Unreadable::Newer(format)),
            _ if json.len() > MAX_BYTES => Err(Unreadable::TooLarge(json.len())),
            _ => serde_json::from_slice(json).map_err(|_| Unreadable::Damaged),
        }
    }

    pub fn is_silent(&self) -> bool {
        Timestamp::now() > self.silent_after
    }

    /// Cuts the largest list short until the whole fits.
    pub fn to_json(&self) -> serde_json::Result<String> {
        let mut record = serde_json::to_value(self)?;
        LISTS
            .iter()
            .for_each(|list| cut_short(&mut record, list, |_| MAX_ROWS));
        compact(&mut record);
        loop {
            let json = record.to_string();
            let bytes = |list: &&&str| {
                record
                    .pointer(list)
                    .map_or(0, |rows| rows.to_string().len())
            };
            match LISTS.iter().max_by_key(bytes) {
                Some(largest) if json.len() > MAX_BYTES => {
                    cut_short(&mut record, largest, |rows| rows * 9 / 10)
                }
                _ => return Ok(json),
            }
        }
    }
}

/// Changes when a record says something new, and not when time has merely passed.
pub(super) fn gist(json: &str) -> serde_json::Result<blake3::Hash> {
    let mut record: Value = serde_json::from_str(json)?;
    drop_fields(&mut record, &|name, _| {
        matches!(
            name,
            "published_at" | "silent_after" | "seconds" | "seconds_left"
        )
    });
    Ok(blake3::hash(record.to_string().as_bytes()))
}

fn cut_short(record: &mut Value, list: &str, kept_of: impl Fn(usize) -> usize) {
    let Some(rows) = record.pointer_mut(list).and_then(Value::as_array_mut) else {
        return;
    };
    let surplus = rows.len().saturating_sub(kept_of(rows.len()));
    rows.truncate(rows.len() - surplus);
    if let (Some((_, name)), 1..) = (list.rsplit_once('/'), surplus) {
        let left_out = &mut record["left_out"][name];
        *left_out = (left_out.as_u64().unwrap_or(0) + surplus as u64).into();
    }
}

fn compact(record: &mut Value) {
    drop_fields(record, &|_, value| value.is_null());
    shorten_texts(record);
}

fn drop_fields(value: &mut Value, is_unwanted: &impl Fn(&str, &Value) -> bool) {
    if let Value::Object(fields) = value {
        fields.retain(|name, field| !is_unwanted(name, field));
    }
    children(value)
        .into_iter()
        .for_each(|child| drop_fields(child, is_unwanted));
}

fn shorten_texts(value: &mut Value) {
    if let Value::String(text) = value {
        *text = text.chars().take(MAX_CHARACTERS).collect();
    }
    children(value).into_iter().for_each(shorten_texts);
}

fn children(value: &mut Value) -> Vec<&mut Value> {
    match value {
        Value::Object(fields) => fields.values_mut().collect(),
        Value::Array(items) => items.iter_mut().collect(),
        _ => Vec::new(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::Pause;
    use crate::store::departures::Cause;
    use crate::telemetry::EjectedRow;

    fn record(rows: usize, text: &str, seconds: u64) -> NodeRecord {
        let some = || Some(text.to_owned());
        let row = |_| EjectedRow {
            reason: "port-taken".into(),
            node: text.into(),
            id: text.into(),
            service: text.into(),
            seconds,
        };
        let status = Status {
            store: text.into(),
            brake: some(),
            cannot_eject: some(),
            suspects_unknown: some(),
            cannot_read_pause: some(),
            paused: Some(Pause {
                by: some(),
                at: None,
                reason: some(),
            }),
            problems: vec![text.into(); rows],
            ejected: (0..rows).map(row).collect(),
            ..Status::default()
        };
        let entry = |age: usize| Departure {
            id: some(),
            ..Departure::new(
                Timestamp::from_second(-(age as i64)).unwrap(),
                &"n".into(),
                Cause::Outside,
            )
        };
        NodeRecord::new(
            status,
            vec![text.into(); rows],
            (0..rows).map(entry).collect(),
            7,
        )
    }

    #[test]
    fn any_record_fits_and_says_what_it_lacks() {
        for (rows, text) in [
            (0, "a"),
            (3, "a"),
            (5000, "a"),
            (40, &*"\u{1}".repeat(2000)),
        ] {
            let read =
                NodeRecord::read(record(rows, text, 1).to_json().unwrap().as_bytes()).unwrap();
            let lacking = |list: &str| read.left_out.get(list).copied().unwrap_or(0);
            assert_eq!(
                (
                    read.status.ejected.len() + lacking("ejected"),
                    read.history.len() + lacking("history")
                ),
                (rows, rows + 7)
            );
            assert!(
                read.history
                    .iter()
                    .map(|it| -it.at.as_second())
                    .eq(0..read.history.len() as i64)
            );
            assert!(text != "a" || read.history.len() >= rows.min(50));
        }
    }

    #[test]
    fn time_alone_is_no_news() {
        let gist_of = |rows, seconds| gist(&record(rows, "a", seconds).to_json().unwrap()).unwrap();
        assert_eq!(gist_of(2, 1), gist_of(2, 99));
        assert_ne!(gist_of(2, 1), gist_of(3, 1));
    }

    #[test]
    fn what_cannot_be_read_says_why() {
        let large = format!("{:40000}", record(1, "a", 1).to_json().unwrap());
        for (json, why) in [
            ("", Unreadable::Damaged),
            (r#"{"format":1}"#, Unreadable::Damaged),
            (r#"{"format":2}"#, Unreadable::Newer(2)),
            (&large, Unreadable::TooLarge(40000)),
        ] {
            assert_eq!(NodeRecord::read(json.as_bytes()).err(), Some(why));
        }
    }
}
