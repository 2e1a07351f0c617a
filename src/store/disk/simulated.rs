//! A disk on virtual time, for the simulator. What it has not been handed is lost with the process.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};

use super::writer::{COMMIT_EVERY, Durability, Request, Source};
use crate::store::encoded::{self, Contents};
use crate::store::{Limits, Store, Tables};

#[derive(Clone, Default)]
pub struct SimulatedDisk {
    contents: Arc<Mutex<Contents>>,
    is_failing: Arc<AtomicBool>,
    is_behind: Arc<AtomicBool>,
}

impl SimulatedDisk {
    pub fn set_failing(&self, is_failing: bool) {
        self.is_failing.store(is_failing, Relaxed);
    }

    /// `on_request` runs each time that the shim waits for the disk.
    pub fn open(&self, limits: Limits, on_request: impl Fn() + Send + 'static) -> Arc<Store> {
        let (sender, mut requests) = mpsc::unbounded_channel::<Request>();
        let submit = Box::new(move |request| sender.send(request).is_ok());
        let mut tables = Tables::load(&mut self.contents.lock().clone(), limits).unwrap();
        if self.is_behind.load(Relaxed) {
            tables.doubt_queued_removals();
        }
        let store = Arc::new(Store::new(tables, [7; blake3::KEY_LEN], Some(submit)));
        let disk = self.clone();
        let shared = store.clone();
        tokio::spawn(async move {
            let mut writes = Vec::new();
            loop {
                let request = timeout(COMMIT_EVERY, requests.recv()).await.ok().flatten();
                writes.extend(shared.take_writes().unwrap());
                if let Some(request) = &request {
                    on_request();
                    let takes = if request.durability == Durability::Kill {
                        1
                    } else {
                        5
                    };
                    sleep(Duration::from_millis(takes)).await;
                }
                let has_failed = disk.is_failing.load(Relaxed) && !writes.is_empty();
                if !has_failed {
                    encoded::apply(&mut disk.contents.lock(), &std::mem::take(&mut writes));
                }
                disk.is_behind.store(has_failed, Relaxed);
                shared.set_failure(has_failed.then(|| "the disk is full".to_owned()));
                request.map(|it| it.answer.send(!has_failed));
            }
        });
        store
    }
}
