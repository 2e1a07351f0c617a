//! Searches the history. It keeps where the matches are, and not their text, so a search takes little memory.
//! Everything here waits for the disk.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::fs::FileExt;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::entry::{Departure, shortened};
use crate::pattern::Pattern;

pub const MAX_FOUND: usize = 10_000;
/// No entry is this long, so only damage makes such a line.
const MAX_LINE: u64 = 256 * 1024;
const READ_SIZE: usize = 64 * 1024;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Filter {
    /// Also finds what followed this ID.
    pub id: Option<Pattern>,
    pub service: Option<Pattern>,
    pub since: Option<Timestamp>,
    /// The newest so many, and at most [`MAX_FOUND`].
    pub limit: Option<usize>,
}

impl Filter {
    pub fn takes(&self, entry: &Departure) -> bool {
        let is = |wanted: &Option<Pattern>, found: &Option<String>| {
            wanted
                .as_ref()
                .zip(found.as_ref())
                .is_some_and(|(wanted, found)| {
                    wanted.matches(found) || shortened(wanted.as_str()) == *found
                })
        };
        (self.id.is_none() || is(&self.id, &entry.id) || is(&self.id, &entry.followed))
            && (self.service.is_none() || is(&self.service, &entry.service))
            && self.since.is_none_or(|since| entry.at >= since)
    }
}

/// The history as it was at one moment.
pub struct Snapshot(pub(super) Vec<File>);

pub struct Found {
    files: Vec<File>,
    /// Oldest first.
    lines: VecDeque<Line>,
    /// How many older entries match too.
    pub left_out: usize,
    /// The time of the oldest entry that is kept, whether or not it matches.
    pub kept_since: Option<Timestamp>,
}

/// Where an entry's JSON is.
struct Line {
    file: usize,
    offset: u64,
    length: usize,
}

impl Snapshot {
    pub fn search(self, filter: &Filter) -> io::Result<Found> {
        let mut found = Found {
            files: self.0,
            lines: VecDeque::new(),
            left_out: 0,
            kept_since: None,
        };
        let limit = filter.limit.unwrap_or(MAX_FOUND).min(MAX_FOUND);
        let mut text = Vec::new();
        for (index, file) in found.files.iter().enumerate() {
            let mut reader = BufReader::with_capacity(READ_SIZE, OwnOffset { file, offset: 0 });
            let mut offset = 0;
            while let length @ 1.. = reader
                .by_ref()
                .take(MAX_LINE)
                .read_until(b'\n', &mut text)?
            {
                if let Ok(entry) = serde_json::from_slice::<Departure>(&text) {
                    found.kept_since.get_or_insert(entry.at);
                    if filter.takes(&entry) {
                        found.lines.push_back(Line {
                            file: index,
                            offset,
                            length: text.trim_ascii_end().len(),
                        });
                    }
                }
                if found.lines.len() > limit {
                    found.lines.pop_front();
                    found.left_out += 1;
                }
                offset += length as u64;
                text.clear();
            }
        }
        Ok(found)
    }
}

impl Found {
    /// Oldest first.
    pub fn entries(&self) -> impl Iterator<Item = io::Result<Departure>> {
        self.lines
            .iter()
            .map(|line| Ok(serde_json::from_slice(&self.read(line)?)?))
    }

    /// The next few entries as items of a JSON list, one to a line. It is empty after the last.
    pub fn take_json(&mut self) -> io::Result<Vec<u8>> {
        let mut json = Vec::new();
        while json.len() < READ_SIZE
            && let Some(line) = self.lines.pop_front()
        {
            json.extend(self.read(&line)?);
            json.extend(if self.lines.is_empty() {
                &b"\n"[..]
            } else {
                b",\n"
            });
        }
        Ok(json)
    }

    fn read(&self, line: &Line) -> io::Result<Vec<u8>> {
        let mut text = vec![0; line.length];
        self.files[line.file].read_exact_at(&mut text, line.offset)?;
        Ok(text)
    }
}

/// A file in memory shares its own offset with the thread that writes it.
struct OwnOffset<'a> {
    file: &'a File,
    offset: u64,
}

impl Read for OwnOffset<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.file.read_at(buffer, self.offset)?;
        self.offset += length as u64;
        Ok(length)
    }
}
