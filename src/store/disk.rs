//! The state directory and the redb file in it.

use std::collections::HashMap;
use std::fs::{self, DirBuilder, File, OpenOptions, TryLockError};
use std::io;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use redb::backends::InMemoryBackend;
use redb::{Database, ReadableDatabase, ReadableTable, StorageBackend, TableDefinition, TableHandle};

const FORMAT_VERSION: u32 = 1;
const STATE_FILE: &str = "state.redb";
const LOCK_FILE: &str = "lock";
/// Everything is read from memory, so the cache only has to serve writes.
const CACHE_BYTES: usize = 512 * 1024;

pub(super) const META: &str = "meta";
pub(super) const HASH_KEY: &[u8] = b"hash-key";
const FORMAT: &[u8] = b"format";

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
        "{path:?} has state format {found}, which is newer than this consul-shim's {FORMAT_VERSION}, \
         and was left as it is; upgrade consul-shim, or use another --state-dir"
    )]
    Newer { path: PathBuf, found: u32 },
    #[error("cannot use {path:?}: {cause}; fix that, or choose another --state-dir")]
    Io { path: PathBuf, cause: io::Error },
}

/// Sets a row, or with `None` deletes it.
pub(super) struct Change {
    pub table: &'static str,
    pub key: Vec<u8>,
    pub row: Option<Vec<u8>>,
}

/// Rows by table name and key.
pub(super) type Contents = HashMap<String, HashMap<Vec<u8>, Vec<u8>>>;

pub(super) struct Disk {
    pub path: PathBuf,
    /// redb must be opened again after an I/O error.
    database: Option<Database>,
    _lock: File,
}

fn definition(name: &str) -> TableDefinition<'_, &'static [u8], &'static [u8]> {
    TableDefinition::new(name)
}

impl Disk {
    /// Locks the directory, and creates it and the state file if need be.
    pub fn lock(dir: &Path) -> Result<Self, OpenError> {
        let io = |cause: io::Error| OpenError::Io { path: dir.into(), cause };
        DirBuilder::new().recursive(true).mode(0o700).create(dir).map_err(io)?;
        let lock = private_file(&dir.join(LOCK_FILE)).map_err(io)?;
        try_lock(&lock, dir)?;
        let path = dir.join(STATE_FILE);
        if !path.try_exists().map_err(io)? {
            create(dir, &path).map_err(io)?;
        }
        OpenOptions::new().write(true).open(&path).map_err(io)?;
        Ok(Self { path, database: None, _lock: lock })
    }

    pub fn write(&mut self, changes: &[Change]) -> Result<(), redb::Error> {
        let database = match self.database.take() {
            Some(database) => database,
            None => Database::builder().set_cache_size(CACHE_BYTES).open(&self.path)?,
        };
        commit(&database, changes)?;
        self.database = Some(database);
        Ok(())
    }
}

/// The state file, if there is one, after checking that no shim is using it.
pub(super) fn find_unlocked(dir: &Path) -> Result<Option<PathBuf>, OpenError> {
    if let Ok(lock) = File::open(dir.join(LOCK_FILE)) {
        try_lock(&lock, dir)?;
    }
    Ok(Some(dir.join(STATE_FILE)).filter(|path| path.exists()))
}

/// Reads and verifies a copy in memory. Even opening the file itself would
/// write to it, and a file that is refused must stay exactly as it was.
pub(super) fn read(path: &Path) -> Result<Contents, OpenError> {
    let bytes = fs::read(path).map_err(|cause| OpenError::Io { path: path.into(), cause })?;
    let corrupt = |cause: String| OpenError::Corrupt { path: path.into(), cause };
    if bytes.is_empty() {
        return Err(corrupt("it is empty".to_owned()));
    }
    let copy = std::panic::catch_unwind(move || read_copy(bytes));
    let (version, contents) =
        copy.map_err(|_| corrupt("it cannot be parsed".to_owned()))?.map_err(|error| corrupt(error.to_string()))?;
    match version {
        Some(FORMAT_VERSION) => Ok(contents),
        Some(found) if found > FORMAT_VERSION => Err(OpenError::Newer { path: path.into(), found }),
        _ => Err(corrupt("it has no format version".to_owned())),
    }
}

fn read_copy(bytes: Vec<u8>) -> Result<(Option<u32>, Contents), redb::Error> {
    let copy = InMemoryBackend::new();
    let filled = copy.set_len(bytes.len() as u64).and_then(|()| copy.write(0, &bytes));
    filled.map_err(|error| io::Error::other(error.to_string()))?;
    drop(bytes);
    let mut builder = Database::builder();
    let database = builder.set_cache_size(CACHE_BYTES).set_check_integrity_on_open(true).create_with_backend(copy)?;
    let transaction = database.begin_read()?;
    let meta = transaction.open_table(definition(META))?;
    let version = meta.get(FORMAT)?.and_then(|it| str::from_utf8(it.value()).ok()?.parse().ok());
    let mut contents = Contents::new();
    // Another format's tables may be of other types.
    for table in transaction.list_tables()?.filter(|_| version == Some(FORMAT_VERSION)) {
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
    let mut hash_key = vec![0; blake3::KEY_LEN];
    getrandom::fill(&mut hash_key).map_err(|error| io::Error::other(error.to_string()))?;
    let meta = [(FORMAT, FORMAT_VERSION.to_string().into_bytes()), (HASH_KEY, hash_key)];
    let meta = meta.map(|(key, row)| Change { table: META, key: key.to_vec(), row: Some(row) });
    let draft = path.with_extension("new");
    private_file(&draft)?.set_len(0)?;
    let database = Database::create(&draft).map_err(io::Error::other)?;
    commit(&database, &meta).map_err(io::Error::other)?;
    drop(database);
    fs::rename(draft, path)?;
    File::open(dir)?.sync_all()
}

fn commit(database: &Database, changes: &[Change]) -> Result<(), redb::Error> {
    let transaction = database.begin_write()?;
    for group in changes.chunk_by(|a, b| a.table == b.table) {
        let mut table = transaction.open_table(definition(group[0].table))?;
        for Change { key, row, .. } in group {
            match row {
                Some(row) => table.insert(key.as_slice(), row.as_slice())?,
                None => table.remove(key.as_slice())?,
            };
        }
    }
    Ok(transaction.commit()?)
}

fn private_file(path: &Path) -> io::Result<File> {
    OpenOptions::new().create(true).truncate(false).write(true).mode(0o600).open(path)
}

fn try_lock(file: &File, dir: &Path) -> Result<(), OpenError> {
    file.try_lock().map_err(|error| match error {
        TryLockError::WouldBlock => OpenError::Locked(dir.into()),
        TryLockError::Error(cause) => OpenError::Io { path: dir.into(), cause },
    })
}
