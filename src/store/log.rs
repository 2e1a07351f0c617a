//! The changes since the last commit, in a file that is only appended to.
//!
//! A commit waits for the disk, which is too slow for every register and
//! deregister. An append does not, and is enough to outlive `kill -9`.

use std::borrow::Cow;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Write as _};
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::write::Write;

pub(super) const LOG_FILE: &str = "changes.log";

#[derive(Serialize, Deserialize)]
struct Line<'a> {
    /// A line that an earlier commit followed is already in the state file, and may be out of date.
    after_commit: u64,
    writes: Cow<'a, [Write]>,
}

pub(super) fn append(mut file: &File, after_commit: u64, writes: &[Write]) -> io::Result<()> {
    let mut line = serde_json::to_vec(&Line { after_commit, writes: writes.into() })?;
    line.push(b'\n');
    file.write_all(&line)
}

/// The writes that follow this commit, up to the first line that a crash has torn.
pub(super) fn read(path: &Path, commit: u64) -> io::Result<Vec<Write>> {
    let bytes = match fs::read(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Vec::new(),
        bytes => bytes?,
    };
    let lines = serde_json::Deserializer::from_slice(&bytes).into_iter::<Line>().map_while(Result::ok);
    Ok(lines.filter(|it| it.after_commit == commit).flat_map(|it| it.writes.into_owned()).collect())
}
