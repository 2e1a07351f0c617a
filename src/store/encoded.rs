//! The state as the disk sees it: tables of encoded rows.

use std::borrow::Cow;
use std::collections::HashMap;

use serde::{Deserialize, Serialize};

pub(super) const META: &str = "meta";
pub(super) const HASH_KEY: &[u8] = b"hash-key";

/// Makes fingerprints useless on any other machine.
pub(super) type HashKey = [u8; blake3::KEY_LEN];

/// Rows by table name and key.
pub(super) type Contents = HashMap<String, HashMap<Vec<u8>, Vec<u8>>>;

/// Sets a row, or with `None` deletes it.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Write {
    pub table: Cow<'static, str>,
    pub key: String,
    pub row: Option<String>,
}

pub(super) fn apply(contents: &mut Contents, writes: &[Write]) {
    for Write { table, key, row } in writes {
        let rows = contents.entry(table.to_string()).or_default();
        match row {
            Some(row) => rows.insert(key.clone().into_bytes(), row.clone().into_bytes()),
            None => rows.remove(key.as_bytes()),
        };
    }
}
