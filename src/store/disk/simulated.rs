//! A disk on virtual time, for the simulator. What it has not been handed is lost with the process.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};

use super::write::{self, Contents};
use super::writer::{COMMIT_EVERY, Durability, Request, Source};
use crate::store::{Limits, Store, Tables};

#[derive(Clone)]
pub struct SimulatedDisk(Arc<Mutex<Contents>>);

impl SimulatedDisk {
    pub fn new() -> Self {
        Self(Arc::default())
    }

    /// `on_request` runs each time that the shim waits for the disk.
    pub fn open(&self, limits: Limits, on_request: impl Fn() + Send + 'static) -> Arc<Store> {
        let (sender, mut requests) = mpsc::unbounded_channel::<Request>();
        let submit = Box::new(move |request| sender.send(request).is_ok());
        let tables = Tables::load(&mut self.0.lock().clone(), limits).unwrap();
        let store = Arc::new(Store::new(tables, [7; blake3::KEY_LEN], Some(submit)));
        let (disk, shared) = (self.clone(), store.clone());
        tokio::spawn(async move {
            loop {
                let request = timeout(COMMIT_EVERY, requests.recv()).await.ok().flatten();
                let writes = shared.take_writes().unwrap();
                if let Some(request) = &request {
                    on_request();
                    sleep(Duration::from_millis(
                        if request.durability == Durability::Kill {
                            1
                        } else {
                            5
                        },
                    ))
                    .await;
                }
                write::apply(&mut disk.0.lock(), &writes);
                request.map(|it| it.answer.send(true));
            }
        });
        store
    }
}
