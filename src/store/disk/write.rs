//! The state as the disk sees it: tables of encoded rows.

use std::borrow::Cow;
use std::collections::HashMap;

use serde::{Deserialize, Serialize};

pub(in crate::store) const META: &str = "meta";
pub(in crate::store) const HASH_KEY: &[u8] = b"hash-key";

/// Makes fingerprints useless on any other machine.
pub(in crate::store) type HashKey = [u8; blake3::KEY_LEN];

/// Rows by table name and key.
pub(in crate::store) type Contents = HashMap<String, HashMap<Vec<u8>, Vec<u8>>>;

/// Sets a row, or with `None` deletes it.
#[derive(Clone, Serialize, Deserialize)]
pub(in crate::store) struct Write {
    pub table: Cow<'static, str>,
    pub key: String,
    pub row: Option<String>,
}

pub(in crate::store) fn apply(contents: &mut Contents, writes: &[Write]) {
    for Write { table, key, row } in writes {
        let rows = contents.entry(table.to_string()).or_default();
        match row {
            Some(row) => rows.insert(key.clone().into_bytes(), row.clone().into_bytes()),
            None => rows.remove(key.as_bytes()),
        };
    }
}
