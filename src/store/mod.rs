//! One record for each instance, and the rest of what outlives the
//! process. Reads and writes are in memory, and a thread carries changes to
//! the disk. Nothing here knows Consul.

mod change;
mod definitions;
pub mod departures;
mod disk;
mod encoded;
mod pause;
mod ports;
mod records;
mod rekey;
mod table;
mod tables;

use std::io;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, mpsc};
use std::thread::Thread;
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use secrecy::{ExposeSecret, SecretBox};
use tokio::sync::oneshot;
use tokio::time::timeout;

pub use self::change::{Change, Edit};
pub use self::definitions::{Absence, AbsenceCause, Definition, Occasion, Restore, RestoreStage};
use self::disk::Disk;
pub use self::disk::OpenError;
#[cfg(test)]
pub use self::disk::simulated::SimulatedDisk;
pub use self::disk::writer::Durability;
use self::disk::writer::{Request, Source, Writer};
use self::encoded::{HashKey, Write};
pub use self::pause::Pause;
pub use self::ports::{Handover, OpenPort};
pub use self::records::{
    Ejection, EjectionCause, Fingerprint, InstanceState, LastAgent, Lease, LedgerEntry, Presence,
    Proof, QueuedRemoval, Record, SeenAt, Sender, Stage, Unanswered,
};
pub use self::table::{Row, Table};
pub use self::tables::{Full, Limits, Tables};

/// A disk slower than this counts as failed for the caller that is waiting.
const COMMIT_TIMEOUT: Duration = Duration::from_millis(1500);
/// An append waits only if a commit is under way. Every register makes one, so the wait is short.
const APPEND_TIMEOUT: Duration = Duration::from_millis(250);

/// Hands a request to whatever writes the disk. False if that has gone.
type Submit = Box<dyn Fn(Request) -> bool + Send + Sync>;

pub struct Store {
    tables: Mutex<Tables>,
    hash_key: SecretBox<HashKey>,
    failure: Mutex<Option<String>>,
    /// An append has timed out, and the disk has finished nothing since.
    is_lagging: AtomicBool,
    /// `None` if there is no disk.
    submit: Option<Submit>,
}

impl Store {
    pub fn open(dir: &Path, limits: Limits) -> Result<Arc<Self>, OpenError> {
        let (sender, requests) = mpsc::channel();
        // The thread needs the store, so it can only be named afterwards.
        let running: Arc<OnceLock<Thread>> = Arc::default();
        let to_wake = running.clone();
        let submit = Box::new(move |request| {
            let is_sent = sender.send(request).is_ok();
            if let Some(thread) = to_wake.get() {
                thread.unpark();
            }
            is_sent
        });
        let (disk, mut found) = Disk::open(dir, limits)?;
        if found.was_behind {
            found.tables.doubt_queued_removals();
        }
        let store = Arc::new(Self::new(found.tables, found.hash_key, Some(submit)));
        let shared = store.clone();
        let mut writer = Writer::new(disk, found.uncommitted);
        // If the disk is full, the shim starts with what it has read, and the thread keeps trying.
        if writer.commit(&*store) && found.was_behind {
            writer.note_caught_up();
        }
        let thread = std::thread::Builder::new().name("store".to_owned());
        let started = thread.spawn(move || writer.run(&*shared, &requests));
        let started = started.map_err(|cause| OpenError::Io {
            path: dir.into(),
            cause,
        })?;
        running.get_or_init(|| started.thread().clone());
        Ok(store)
    }

    /// Stands in for a state directory that cannot be used, for the reason given. It starts empty.
    pub fn in_memory(limits: Limits, cause: String) -> io::Result<Self> {
        let store = Self::new(Tables::new(limits), disk::new_hash_key()?, None);
        *store.failure.lock() = Some(cause);
        Ok(store)
    }

    /// Reads a state directory without creating or changing anything. `None` if it holds no state.
    pub fn inspect(dir: &Path) -> Result<Option<Self>, OpenError> {
        let Some(path) = disk::find_unlocked(dir)? else {
            return Ok(None);
        };
        let found = disk::read(&path, Limits::default())?;
        Ok(Some(Self::new(found.tables, found.hash_key, None)))
    }

    /// For a command, which remembers nothing.
    pub fn empty() -> Self {
        // `restore --from` reads its definitions into it.
        let limits = Limits {
            definition_bytes: usize::MAX,
            ..Limits::default()
        };
        Self::new(Tables::new(limits), [0; blake3::KEY_LEN], None)
    }

    fn new(tables: Tables, hash_key: HashKey, submit: Option<Submit>) -> Self {
        let hash_key = SecretBox::new(Box::new(hash_key));
        Self {
            tables: Mutex::new(tables),
            hash_key,
            failure: Mutex::default(),
            is_lagging: false.into(),
            submit,
        }
    }

    /// If not, nothing outlives the process.
    pub fn has_disk(&self) -> bool {
        self.submit.is_some()
    }

    /// Holding this keeps changes from reaching the disk, so it is held only briefly.
    pub fn tables(&self) -> MutexGuard<'_, Tables> {
        self.tables.lock()
    }

    /// A keyed hash of the parts. It is useless on any other machine.
    pub fn fingerprint(&self, parts: &[&[u8]]) -> Fingerprint {
        let mut hasher = blake3::Hasher::new_keyed(self.hash_key.expose_secret());
        for part in parts {
            hasher
                .update(&(part.len() as u64).to_le_bytes())
                .update(part);
        }
        let mut hash = [0; 16];
        hasher.finalize_xof().fill(&mut hash);
        Fingerprint(hash)
    }

    /// Why the disk is not taking writes, if it is not.
    pub fn failure(&self) -> Option<String> {
        self.failure.lock().clone()
    }

    /// Waits until everything changed so far is that durable, and says whether it is.
    pub async fn save(&self, durability: Durability) -> bool {
        match durability {
            Durability::Later => true,
            _ if self.failure().is_some() => false,
            Durability::Kill if self.is_lagging.load(Relaxed) => false,
            Durability::Kill => {
                let answer = timeout(APPEND_TIMEOUT, self.ask(durability, false)).await;
                self.is_lagging.fetch_or(answer.is_err(), Relaxed);
                answer == Ok(true)
            }
            Durability::PowerLoss => {
                timeout(COMMIT_TIMEOUT, self.ask(durability, false)).await == Ok(true)
            }
        }
    }

    /// Commits, and lets go of the directory.
    pub async fn close(&self) -> bool {
        timeout(COMMIT_TIMEOUT, self.ask(Durability::PowerLoss, true)).await == Ok(true)
    }

    async fn ask(&self, durability: Durability, is_last: bool) -> bool {
        let (answer, answered) = oneshot::channel();
        let request = Request {
            durability,
            is_last,
            answer,
        };
        self.submit.as_ref().is_some_and(|submit| submit(request)) && answered.await == Ok(true)
    }
}

impl Source for Store {
    fn take_writes(&self) -> Result<Vec<Write>, String> {
        let changes = self.tables().take_changes();
        let mut writes = Vec::new();
        for encode in changes {
            writes.extend(encode().map_err(|error| error.to_string())?);
        }
        Ok(writes)
    }

    fn set_failure(&self, failure: Option<String>) {
        self.is_lagging.store(false, Relaxed);
        let before = std::mem::replace(&mut *self.failure.lock(), failure.clone());
        match (before, failure) {
            (None, Some(cause)) => {
                tracing::error!(
                    cause,
                    "the state directory is not taking writes; nothing can be queued"
                )
            }
            (Some(_), None) => tracing::info!("the state directory is taking writes again"),
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests;
