//! The thread that carries changes to the disk, so that the worker never waits for it.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::Duration;

use tokio::sync::oneshot;

use super::Store;
use super::disk::{Change, Disk};

pub(super) const WRITTEN_WITHIN: Duration = Duration::from_secs(1);
/// Leaves most of that for the write itself.
const WRITE_EVERY: Duration = Duration::from_millis(250);
const RETRY_EVERY: Duration = Duration::from_secs(1);

pub(super) enum Request {
    /// Answered with whether everything changed so far is on disk.
    Flush(oneshot::Sender<bool>),
    Close(oneshot::Sender<bool>),
}

pub(super) fn run(store: &Arc<Store>, mut disk: Disk, requests: &Receiver<Request>) {
    // A batch that failed is retried as it is, while later changes wait in the tables.
    let mut batch: Vec<Change> = Vec::new();
    loop {
        let pause = if batch.is_empty() { WRITE_EVERY } else { RETRY_EVERY };
        let first = match requests.recv_timeout(pause) {
            Err(RecvTimeoutError::Disconnected) => return,
            received => received.ok(),
        };
        let waiting: Vec<Request> = first.into_iter().chain(requests.try_iter()).collect();
        let outcome = write(store, &mut disk, &mut batch);
        let written = outcome.is_ok();
        store.set_failure(outcome.err());
        for request in waiting {
            match request {
                // A caller that stopped waiting needs no answer.
                Request::Flush(answer) => drop(answer.send(written)),
                Request::Close(answer) => {
                    drop(disk);
                    let _ = answer.send(written);
                    return;
                }
            }
        }
    }
}

fn write(store: &Store, disk: &mut Disk, batch: &mut Vec<Change>) -> Result<(), String> {
    let mut commit = |batch: &mut Vec<Change>| {
        if !batch.is_empty() {
            disk.write(batch).map_err(|error| error.to_string())?;
            *batch = Vec::new();
        }
        Ok::<_, String>(())
    };
    commit(batch)?;
    *batch = store.take_changes().map_err(|error| error.to_string())?;
    commit(batch)
}
