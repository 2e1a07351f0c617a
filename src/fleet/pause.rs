//! Follows the key that pauses every shim. While that cannot be read, its last word stands.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep_until, timeout};

use crate::consul::{Client, Error, KvEntry, Verdict};
use crate::engine::Engine;
use crate::store::Pause;

pub const PAUSE_KEY: &str = "consul-shim/paused";
/// The agent goes on counting the query of a shim that has stopped, for this long.
const WAIT: Duration = Duration::from_secs(50);
/// Between the starts of two reads. Before 1.12, a write to any key near it ends the wait for one that is missing.
const SPACING: Duration = Duration::from_secs(3);
/// The agent logs an error for every refusal.
const SPACING_WHILE_REFUSED: Duration = Duration::from_secs(60);
/// Callers wait in the backlog meanwhile.
const FIRST_READ: Duration = Duration::from_millis(500);

/// Whatever is in the key, it pauses, so that `consul kv put` does too.
pub fn read_pause(entry: &KvEntry) -> Pause {
    serde_json::from_slice::<Pause>(&entry.value())
        .unwrap_or_default()
        .shortened()
}

pub struct PauseWatcher {
    engine: Arc<Engine>,
    /// It has a connection of its own, so that it takes no caller's place.
    consul: Client,
    index: u64,
    next_read: Instant,
}

impl PauseWatcher {
    /// The longest that one read may take. Consul adds up to a sixteenth to the wait.
    pub const TIME_LIMIT: Duration = WAIT.saturating_add(Duration::from_secs(10));

    /// Reads the key once, so that a shim which was down when the pause came does nothing first.
    pub async fn start(engine: Arc<Engine>, consul: Client) -> Self {
        let mut watcher = Self {
            engine,
            consul,
            index: 0,
            next_read: Instant::now(),
        };
        let _or_later = timeout(FIRST_READ, watcher.read()).await;
        watcher
    }

    pub async fn run(mut self) {
        let mut token_changes = self.engine.cluster.watch_fallback_token();
        loop {
            tokio::select! {
                () = sleep_until(self.next_read) => {}
                Ok(()) = token_changes.changed() => {}
            }
            self.read().await;
        }
    }

    async fn read(&mut self) {
        self.next_read = Instant::now() + SPACING;
        let consul = self.consul.with_token(self.engine.cluster.fallback_token());
        // After a failure the next read does not wait, since the servers may have been restored to an earlier index.
        let outcome = consul
            .key_after(PAUSE_KEY, std::mem::take(&mut self.index), WAIT)
            .await;
        self.engine
            .suspects
            .set_pause_trouble(outcome.as_ref().err().map(ToString::to_string));
        // An agent that has lost its servers calls a good token dead, and a pause must follow soon on their return.
        let is_refused =
            |error: &Error| error.is_withheld() && error.verdict() != Some(Verdict::DeadToken);
        let is_cut_off = match outcome {
            Ok((entry, index)) => {
                self.index = index;
                self.engine.set_pause(entry.as_ref().map(read_pause)).await;
                false
            }
            Err(error) if is_refused(&error) => {
                self.next_read = Instant::now() + SPACING_WHILE_REFUSED;
                false
            }
            Err(_) => true,
        };
        self.engine.pause_news.note_read(is_cut_off);
    }
}
