//! The state directory and the redb file in it.

mod log;
mod migrate;
#[cfg(test)]
pub(super) mod simulated;
pub(super) mod writer;

use std::fs::{self, DirBuilder, File, OpenOptions, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::str::FromStr;

use redb::backends::InMemoryBackend;
use redb::{
    Database, ReadableDatabase, ReadableTable, StorageBackend, TableDefinition, TableHandle,
};

use self::log::LOG_FILE;
use super::encoded::{self, Contents, HASH_KEY, HashKey, META, Write};
use super::tables::{Limits, Tables};

const FORMAT_VERSION: u32 = 3;
const STATE_FILE: &str = "state.redb";
const LOCK_FILE: &str = "lock";
/// It is there while the disk lacks changes that callers have been answered for. An empty file needs no free space.
const BEHIND_FILE: &str = "behind";
/// Everything is read from memory, so the cache only has to serve writes.
const CACHE_BYTES: usize = 512 * 1024;

const FORMAT: &[u8] = b"format";
/// Counts commits, which ties the log to the state that it follows.
const COMMIT: &[u8] = b"commit";

#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    #[error("another consul-shim is using {0:?}; stop it, or give this one its own --state-dir")]
    Locked(PathBuf),
    #[error(
        "{path:?} is corrupt ({cause}), and was left as it is; restore it from a backup, \
         or move it away to start without the ledger and the pending removals"
    )]
    Corrupt { path: PathBuf, cause: String },
    #[error(
        "{path:?} is damaged ({cause}), and was left as it is; \
         move it away, which loses only the last second of changes before the shim stopped"
    )]
    DamagedLog { path: PathBuf, cause: String },
    #[error(
        "{path:?} has state format {found}, which is newer than this consul-shim's {FORMAT_VERSION}, \
         and was left as it is; upgrade consul-shim, or use another --state-dir"
    )]
    Newer { path: PathBuf, found: u32 },
    #[error("cannot use {path:?}: {cause}; fix that, or choose another --state-dir")]
    Io { path: PathBuf, cause: io::Error },
}

pub(super) struct Disk {
    pub path: PathBuf,
    /// redb must be opened again after an I/O error.
    database: Option<Database>,
    log: File,
    commit: u64,
    _lock: File,
}

/// What a state directory holds, in the current format.
pub(super) struct StateOnDisk {
    pub tables: Tables,
    pub hash_key: HashKey,
    /// The part of that which the state file lacks: its log, or its migration.
    pub uncommitted: Vec<Write>,
    /// The last process ended with changes that the disk had not taken.
    pub was_behind: bool,
    commit: u64,
}

fn definition(name: &str) -> TableDefinition<'_, &'static [u8], &'static [u8]> {
    TableDefinition::new(name)
}

impl Disk {
    /// Locks the directory, and creates it and the state file if need be.
    /// Nothing is written to the files that were there unless all of them can be read.
    pub fn open(dir: &Path, limits: Limits) -> Result<(Self, StateOnDisk), OpenError> {
        let [lock_path, path, log_path] =
            [LOCK_FILE, STATE_FILE, LOG_FILE].map(|name| dir.join(name));
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(dir)
            .map_err(unusable(dir))?;
        let lock = private_file(&lock_path).map_err(unusable(&lock_path))?;
        try_lock(&lock, dir)?;
        if !path.try_exists().map_err(unusable(&path))? {
            create(dir, &path).map_err(unusable(dir))?;
        }
        let found = read(&path, limits)?;
        OpenOptions::new()
            .write(true)
            .open(&path)
            .map_err(unusable(&path))?;
        let log = private_file(&log_path).map_err(unusable(&log_path))?;
        if found.uncommitted.is_empty() {
            log.set_len(0).map_err(unusable(&log_path))?;
        }
        Ok((
            Self {
                path,
                database: None,
                log,
                commit: found.commit,
                _lock: lock,
            },
            found,
        ))
    }

    /// Makes writes outlive the process. They still have to be part of the next commit.
    pub fn append(&mut self, writes: &[Write]) -> io::Result<()> {
        log::append(&self.log, self.commit, writes)
    }

    /// Tells the next process whether this one's changes are all on disk. If that fails too, nothing more can be done.
    pub fn note_behind(&self, is_behind: bool) {
        let path = self.path.with_file_name(BEHIND_FILE);
        let _best_effort = if is_behind {
            private_file(&path).map(drop)
        } else {
            fs::remove_file(path)
        };
    }

    pub fn commit(&mut self, writes: &[Write]) -> Result<(), redb::Error> {
        let database = match self.database.take() {
            Some(database) => database,
            None => Database::builder()
                .set_cache_size(CACHE_BYTES)
                .open(&self.path)?,
        };
        commit(&database, self.commit + 1, &[], writes)?;
        self.database = Some(database);
        self.commit += 1;
        Ok(self.log.set_len(0)?)
    }
}

/// The state file, if there is one, after checking that no shim is using it.
pub(super) fn find_unlocked(dir: &Path) -> Result<Option<PathBuf>, OpenError> {
    match File::open(dir.join(LOCK_FILE)) {
        Ok(lock) => try_lock(&lock, dir)?,
        Err(cause) if cause.kind() == ErrorKind::PermissionDenied => {
            return Err(unusable(dir)(cause));
        }
        Err(_) => {}
    }
    Ok(Some(dir.join(STATE_FILE)).filter(|path| path.exists()))
}

/// Reads and verifies a copy in memory. Even opening the file itself would
/// write to it, and a file that is refused must stay exactly as it was.
pub(super) fn read(path: &Path, limits: Limits) -> Result<StateOnDisk, OpenError> {
    let bytes = fs::read(path).map_err(unusable(path))?;
    let corrupt = |cause: String| OpenError::Corrupt {
        path: path.into(),
        cause,
    };
    if bytes.is_empty() {
        return Err(corrupt("it is empty".to_owned()));
    }
    let copy = std::panic::catch_unwind(move || read_copy(bytes));
    let (version, mut contents) = copy
        .map_err(|_| corrupt("it cannot be parsed".to_owned()))?
        .map_err(|error| corrupt(error.to_string()))?;
    let commit = contents
        .get(META)
        .and_then(|meta| number(meta.get(COMMIT)?))
        .unwrap_or(0);
    let format = match version {
        Some(found) if found > FORMAT_VERSION => {
            return Err(OpenError::Newer {
                path: path.into(),
                found,
            });
        }
        Some(format @ 1..) => format,
        _ => return Err(corrupt("it has no format version".to_owned())),
    };
    let mut uncommitted = read_log(&path.with_file_name(LOG_FILE), commit, format)?;
    encoded::apply(&mut contents, &uncommitted);
    if format < FORMAT_VERSION {
        let migration = migrate::from_format(format, contents.clone())
            .map_err(|error| corrupt(unreadable(&error)))?;
        encoded::apply(&mut contents, &migration);
        uncommitted.extend(migration);
    }
    let hash_key = contents
        .get(META)
        .and_then(|meta| meta.get(HASH_KEY)?.as_slice().try_into().ok());
    let hash_key = hash_key.ok_or_else(|| corrupt("it has no hash key".to_owned()))?;
    let tables =
        Tables::load(&mut contents, limits).map_err(|error| corrupt(unreadable(&error)))?;
    Ok(StateOnDisk {
        tables,
        hash_key,
        uncommitted,
        was_behind: path.with_file_name(BEHIND_FILE).exists(),
        commit,
    })
}

/// The log's records are read by themselves first, so that a bad one is not blamed on the state file.
fn read_log(path: &Path, commit: u64, format: u32) -> Result<Vec<Write>, OpenError> {
    let damaged = |cause: String| OpenError::DamagedLog {
        path: path.into(),
        cause,
    };
    let bytes = match fs::read(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Vec::new(),
        bytes => bytes.map_err(unusable(path))?,
    };
    let writes =
        log::parse(&bytes, commit).map_err(|line| damaged(format!("line {line} is unreadable")))?;
    let mut logged = Contents::new();
    encoded::apply(&mut logged, &writes);
    let outcome = match format {
        FORMAT_VERSION => Tables::load(&mut logged, Limits::default()).map(drop),
        _ => migrate::from_format(format, logged).map(drop),
    };
    outcome.map_err(|error| damaged(unreadable(&error)))?;
    Ok(writes)
}

/// serde's own message could quote the record, and anybody may ask for the shim's health.
fn unreadable(error: &serde_json::Error) -> String {
    format!("a record is unreadable at column {}", error.column())
}

fn unusable(path: &Path) -> impl FnOnce(io::Error) -> OpenError {
    |cause| OpenError::Io {
        path: path.into(),
        cause,
    }
}

pub(super) fn new_hash_key() -> io::Result<HashKey> {
    let mut hash_key = HashKey::default();
    getrandom::fill(&mut hash_key).map_err(|error| io::Error::other(error.to_string()))?;
    Ok(hash_key)
}

fn number<T: FromStr>(row: &[u8]) -> Option<T> {
    str::from_utf8(row).ok()?.parse().ok()
}

fn read_copy(bytes: Vec<u8>) -> Result<(Option<u32>, Contents), redb::Error> {
    let copy = InMemoryBackend::new();
    let filled = copy
        .set_len(bytes.len() as u64)
        .and_then(|()| copy.write(0, &bytes));
    filled.map_err(|error| io::Error::other(error.to_string()))?;
    drop(bytes);
    let mut builder = Database::builder();
    let database = builder
        .set_cache_size(CACHE_BYTES)
        .set_check_integrity_on_open(true)
        .create_with_backend(copy)?;
    let transaction = database.begin_read()?;
    let meta = transaction.open_table(definition(META))?;
    let version = meta.get(FORMAT)?.and_then(|it| number(it.value()));
    let mut contents = Contents::new();
    // A newer format's tables may be of other types.
    for table in transaction
        .list_tables()?
        .filter(|_| version <= Some(FORMAT_VERSION))
    {
        let rows = contents.entry(table.name().to_owned()).or_default();
        for row in transaction.open_table(definition(table.name()))?.iter()? {
            let (key, value) = row?;
            rows.insert(key.value().to_vec(), value.value().to_vec());
        }
    }
    Ok((version, contents))
}

/// Builds the file under another name, so that a crash cannot leave half of one.
fn create(dir: &Path, path: &Path) -> io::Result<()> {
    let hash_key = new_hash_key()?;
    // A log that outlived its state file belongs to another hash key.
    private_file(&dir.join(LOG_FILE))?.set_len(0)?;
    let draft = path.with_extension("new");
    private_file(&draft)?.set_len(0)?;
    let database = Database::create(&draft).map_err(io::Error::other)?;
    commit(&database, 0, &[(HASH_KEY, &hash_key)], &[]).map_err(io::Error::other)?;
    drop(database);
    fs::rename(draft, path)?;
    File::open(dir)?.sync_all()
}

fn commit(
    database: &Database,
    number: u64,
    meta: &[(&[u8], &[u8])],
    writes: &[Write],
) -> Result<(), redb::Error> {
    let transaction = database.begin_write()?;
    let format = FORMAT_VERSION.to_string();
    let number = number.to_string();
    for (key, row) in [(FORMAT, format.as_bytes()), (COMMIT, number.as_bytes())]
        .iter()
        .chain(meta)
    {
        transaction.open_table(definition(META))?.insert(key, row)?;
    }
    // A stable sort keeps each row's writes in order.
    let mut writes: Vec<&Write> = writes.iter().collect();
    writes.sort_by_key(|it| &it.table);
    for group in writes.chunk_by(|a, b| a.table == b.table) {
        let mut table = transaction.open_table(definition(&group[0].table))?;
        for Write { key, row, .. } in group {
            match row {
                Some(row) => table.insert(key.as_bytes(), row.as_bytes())?,
                None => table.remove(key.as_bytes())?,
            };
        }
    }
    Ok(transaction.commit()?)
}

fn private_file(path: &Path) -> io::Result<File> {
    OpenOptions::new()
        .create(true)
        .append(true)
        .mode(0o600)
        .open(path)
}

fn try_lock(file: &File, dir: &Path) -> Result<(), OpenError> {
    file.try_lock().map_err(|error| match error {
        TryLockError::WouldBlock => OpenError::Locked(dir.into()),
        TryLockError::Error(cause) => OpenError::Io {
            path: dir.into(),
            cause,
        },
    })
}
