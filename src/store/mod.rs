//! The ledger, pending removals and the rest of what outlives the process.
//! Reads and writes are in memory, and a thread carries changes to the disk.
//! Nothing here knows Consul.

mod disk;
mod records;
mod table;
mod writer;

use std::path::Path;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use parking_lot::Mutex;
use secrecy::{ExposeSecret, SecretBox};
use tokio::sync::oneshot;
use tokio::time::timeout;

pub use disk::OpenError;
use disk::{Change, Disk};
pub use records::{Entry, Fingerprint, LastAgent, Lease, Link, Pending, Proof, Recent, Work};
use table::Stored;
pub use table::{Full, Table};
use writer::Request;

/// A disk slower than this counts as failed for the caller that is waiting.
const FLUSH_TIMEOUT: Duration = Duration::from_millis(1500);
const LAST_AGENT: &[u8] = b"last-agent";

#[derive(Clone, Copy, Default)]
pub struct Limits {
    /// Also bounds links and leases, of which there is at most one for each instance.
    pub ledger: usize,
    pub pending: usize,
    pub recent: usize,
}

pub struct Store {
    pub ledger: Table<Entry>,
    pub pending: Table<Pending>,
    pub links: Table<Link>,
    pub recent: Table<Recent>,
    pub leases: Table<Lease>,
    /// With whether the disk has yet to learn it.
    last_agent: Mutex<(Option<LastAgent>, bool)>,
    hash_key: SecretBox<[u8; blake3::KEY_LEN]>,
    failure: Mutex<Option<String>>,
    writer: mpsc::Sender<Request>,
}

impl Store {
    pub fn open(dir: &Path, limits: Limits) -> Result<Arc<Self>, OpenError> {
        let disk = Disk::lock(dir)?;
        let (writer, requests) = mpsc::channel();
        let store = Arc::new(Self::load(&disk.path, limits, writer)?);
        let shared = store.clone();
        let thread = std::thread::Builder::new().name("store".to_owned());
        let started = thread.spawn(move || writer::run(&shared, disk, &requests));
        started.map_err(|cause| OpenError::Io { path: dir.into(), cause })?;
        Ok(store)
    }

    /// Reads a state directory without creating or changing anything. `None` if it holds no state.
    pub fn inspect(dir: &Path) -> Result<Option<Self>, OpenError> {
        let load = |path: std::path::PathBuf| Self::load(&path, Limits::default(), mpsc::channel().0);
        disk::find_unlocked(dir)?.map(load).transpose()
    }

    fn load(path: &Path, limits: Limits, writer: mpsc::Sender<Request>) -> Result<Self, OpenError> {
        let corrupt = |cause: String| OpenError::Corrupt { path: path.into(), cause };
        let unreadable = |error: serde_json::Error| corrupt(format!("a record is unreadable: {error}"));
        let mut contents = disk::read(path)?;
        let meta = contents.remove(disk::META).unwrap_or_default();
        let hash_key = meta.get(disk::HASH_KEY).and_then(|key| key.as_slice().try_into().ok());
        let hash_key = hash_key.ok_or_else(|| corrupt("it has no hash key".to_owned()))?;
        let last_agent = meta.get(LAST_AGENT).map(|row| serde_json::from_slice(row));
        let store = Self {
            ledger: Table::new("ledger", limits.ledger),
            pending: Table::new("pending", limits.pending),
            links: Table::new("links", limits.ledger),
            recent: Table::new("recent", limits.recent),
            leases: Table::new("leases", limits.ledger),
            last_agent: Mutex::new((last_agent.transpose().map_err(unreadable)?, false)),
            hash_key: SecretBox::new(Box::new(hash_key)),
            failure: Mutex::default(),
            writer,
        };
        for table in store.tables() {
            for row in contents.remove(table.name()).unwrap_or_default().into_values() {
                table.load(&row).map_err(unreadable)?;
            }
        }
        Ok(store)
    }

    /// A keyed hash of the parts. It is useless on any other machine.
    pub fn fingerprint(&self, parts: &[&[u8]]) -> Fingerprint {
        let mut hasher = blake3::Hasher::new_keyed(self.hash_key.expose_secret());
        for part in parts {
            hasher.update(&(part.len() as u64).to_le_bytes()).update(part);
        }
        let mut hash = [0; 16];
        hasher.finalize_xof().fill(&mut hash);
        Fingerprint(hash)
    }

    pub fn last_agent(&self) -> Option<LastAgent> {
        self.last_agent.lock().0.clone()
    }

    pub fn set_last_agent(&self, agent: Option<LastAgent>) {
        let mut known = self.last_agent.lock();
        if known.0 != agent {
            *known = (agent, true);
        }
    }

    /// Why the disk is not taking writes, if it is not.
    pub fn failure(&self) -> Option<String> {
        self.failure.lock().clone()
    }

    /// Whether everything changed so far has reached the disk.
    pub async fn flush(&self) -> bool {
        self.failure().is_none() && self.ask(Request::Flush).await
    }

    /// Flushes, and lets go of the directory.
    pub async fn close(&self) -> bool {
        self.ask(Request::Close).await
    }

    async fn ask(&self, request: fn(oneshot::Sender<bool>) -> Request) -> bool {
        let (answer, answered) = oneshot::channel();
        self.writer.send(request(answer)).is_ok() && timeout(FLUSH_TIMEOUT, answered).await == Ok(Ok(true))
    }

    fn tables(&self) -> [&dyn Stored; 5] {
        [&self.ledger, &self.pending, &self.links, &self.recent, &self.leases]
    }

    fn take_changes(&self) -> serde_json::Result<Vec<Change>> {
        let mut changes = Vec::new();
        for table in self.tables() {
            changes.extend(table.take_changes()?);
        }
        let (agent, changed) = &mut *self.last_agent.lock();
        if std::mem::take(changed) {
            let row = agent.as_ref().map(serde_json::to_vec).transpose()?;
            changes.push(Change { table: disk::META, key: LAST_AGENT.to_vec(), row });
        }
        Ok(changes)
    }

    fn set_failure(&self, failure: Option<String>) {
        let before = std::mem::replace(&mut *self.failure.lock(), failure.clone());
        match (before, failure) {
            (None, Some(cause)) => {
                tracing::error!(cause, "the state directory is not taking writes; nothing can be queued")
            }
            (Some(_), None) => tracing::info!("the state directory is taking writes again"),
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests;
