//! Lines of JSON in two files, of which the older is dropped when the newer is full.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::{MemfdFlags, memfd_create};

use crate::live::Live;

/// The older, and the newer.
pub(super) const NAMES: [&str; 2] = ["history.old.jsonl", "history.jsonl"];
const MAX_BYTES_IN_MEMORY: u64 = 2 << 20;

/// Where the history is kept.
#[derive(Clone)]
pub enum Location {
    Directory(PathBuf),
    /// The state directory must be left as it is. If it is this shim's, its older entries are still read.
    Memory {
        older_entries_in: Option<PathBuf>,
    },
}

pub(super) struct Files {
    location: Location,
    max_bytes: Live<u64>,
    /// With its length. In a directory it is `None` after a failure, which may have left half a line.
    newer: Option<(File, u64)>,
    older_in_memory: Option<File>,
}

impl Files {
    pub fn new(location: Location, max_bytes: Live<u64>) -> Self {
        Self {
            location,
            max_bytes,
            newer: None,
            older_in_memory: None,
        }
    }

    pub fn append(&mut self, line: &str) -> io::Result<()> {
        let (mut file, mut length) = self.newer.take().map_or_else(|| self.open_newer(), Ok)?;
        let max_bytes = match self.location {
            Location::Directory(_) => self.max_bytes.get(),
            Location::Memory { .. } => self.max_bytes.get().min(MAX_BYTES_IN_MEMORY),
        };
        if length > 0 && length + line.len() as u64 > max_bytes / 2 {
            match &self.location {
                Location::Directory(dir) => fs::rename(dir.join(NAMES[1]), dir.join(NAMES[0]))?,
                Location::Memory { .. } => self.older_in_memory = Some(file),
            }
            (file, length) = self.open_newer()?;
        }
        file.write_all(line.as_bytes())?;
        self.newer = Some((file, length + line.len() as u64));
        Ok(())
    }

    /// Oldest first. An open file keeps its lines when it is replaced, so a search can take its time.
    pub fn open_all(&self) -> io::Result<Vec<File>> {
        match &self.location {
            Location::Directory(dir) => open_existing(dir).collect(),
            Location::Memory { older_entries_in } => {
                let on_disk = older_entries_in
                    .iter()
                    .flat_map(|dir| open_existing(dir))
                    .filter(Result::is_ok);
                let in_memory = self
                    .older_in_memory
                    .iter()
                    .chain(self.newer.iter().map(|(file, _)| file));
                on_disk.chain(in_memory.map(File::try_clone)).collect()
            }
        }
    }

    /// Ends a line that a crash has torn, so that it does not spoil the next.
    fn open_newer(&self) -> io::Result<(File, u64)> {
        let Location::Directory(dir) = &self.location else {
            return Ok((memfd_create(NAMES[1], MemfdFlags::CLOEXEC)?.into(), 0));
        };
        let mut file = File::options()
            .read(true)
            .append(true)
            .create(true)
            .mode(0o600)
            .open(dir.join(NAMES[1]))?;
        let length = file.metadata()?.len();
        let mut last = [b'\n'];
        file.read_at(&mut last, length.saturating_sub(1))?;
        let ending: &[u8] = if last == *b"\n" { b"" } else { b"\n" };
        file.write_all(ending)?;
        Ok((file, length + ending.len() as u64))
    }
}

fn open_existing(dir: &Path) -> impl Iterator<Item = io::Result<File>> {
    let opened = NAMES.into_iter().map(|name| File::open(dir.join(name)));
    opened.filter(|file| {
        !file
            .as_ref()
            .is_err_and(|error| error.kind() == ErrorKind::NotFound)
    })
}
