//! Keeps TLS handshakes off the thread that serves requests. One signature with a large RSA key takes
//! as long as several hundred requests.

use std::io;
use std::sync::{Arc, LazyLock};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use tokio::sync::Notify;
use tokio::task::spawn_blocking;

use crate::semaphore::{FairSemaphore, Requester};

/// Handshakes take at most one core, and their requesters take turns on it.
static CORE: LazyLock<FairSemaphore> = LazyLock::new(|| FairSemaphore::new(1));
/// Every handshake has a shorter limit of its own.
const PATIENCE: Duration = Duration::from_secs(60);

/// Takes each step of a handshake on the blocking pool. One that waits for its peer holds neither a thread nor a turn.
pub async fn off_the_worker<T: Send + 'static>(
    requester: Requester,
    handshake: impl Future<Output = io::Result<T>> + Send + 'static,
) -> io::Result<T> {
    let mut handshake = Box::pin(handshake);
    let socket_is_ready = Arc::new(Wakeup(Notify::new()));
    loop {
        let turn = CORE
            .take(requester, 1, PATIENCE)
            .await
            .ok_or(io::ErrorKind::TimedOut)?;
        let waker = Waker::from(socket_is_ready.clone());
        let step = spawn_blocking(move || {
            let progress = handshake.as_mut().poll(&mut Context::from_waker(&waker));
            drop(turn);
            (progress, handshake)
        });
        match step.await? {
            (Poll::Ready(outcome), _) => return outcome,
            (Poll::Pending, unfinished) => handshake = unfinished,
        }
        socket_is_ready.0.notified().await;
    }
}

struct Wakeup(Notify);

impl Wake for Wakeup {
    fn wake(self: Arc<Self>) {
        self.0.notify_one();
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;

    #[tokio::test]
    async fn the_worker_goes_on_during_a_step_and_wakes_the_next() {
        let (finish_step, step_may_finish) = mpsc::channel();
        let (send, received) = tokio::sync::oneshot::channel();
        let handshake = async move {
            step_may_finish
                .recv_timeout(PATIENCE)
                .map_err(io::Error::other)?;
            received.await.map_err(io::Error::other)
        };
        let worker = async {
            finish_step.send(()).unwrap();
            tokio::time::sleep(Duration::from_millis(20)).await;
            send.send(7).unwrap();
        };
        let (outcome, ()) =
            tokio::join!(biased; off_the_worker(Requester::Shim, handshake), worker);
        assert_eq!(outcome.unwrap(), 7);
    }
}
