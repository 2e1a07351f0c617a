//! The changes since the last commit, in a file that is only appended to.
//!
//! A commit waits for the disk, which is too slow for every register and
//! deregister. An append does not, and is enough to outlive `kill -9`.

use std::borrow::Cow;
use std::fs::File;
use std::io::{self, Write as _};

use serde::{Deserialize, Serialize};

use crate::store::encoded::Write;

pub(super) const LOG_FILE: &str = "changes.log";

#[derive(Serialize, Deserialize)]
struct LoggedChange<'a> {
    /// A line that an earlier commit followed is already in the state file, and may be out of date.
    after_commit: u64,
    writes: Cow<'a, [Write]>,
}

pub(super) fn append(mut file: &File, after_commit: u64, writes: &[Write]) -> io::Result<()> {
    let mut line = serde_json::to_vec(&LoggedChange {
        after_commit,
        writes: writes.into(),
    })?;
    line.push(b'\n');
    file.write_all(&line)
}

/// The writes that follow this commit, up to the first line that a crash has torn.
/// Fails with the number of a line that is damaged in any other way.
pub(super) fn parse(log: &[u8], commit: u64) -> Result<Vec<Write>, usize> {
    // A kill cuts the last line short. A power cut can also leave zeros where the disk had not been written.
    let is_whole = |line: &&[u8]| line.ends_with(b"\n") && !line.contains(&0);
    let mut writes = Vec::new();
    for (number, line) in (1_usize..).zip(
        log.split_inclusive(|byte| *byte == b'\n')
            .take_while(is_whole),
    ) {
        let line: LoggedChange<'_> = serde_json::from_slice(line).map_err(|_| number)?;
        if line.after_commit == commit {
            writes.extend(line.writes.into_owned());
        }
    }
    Ok(writes)
}
