//! Follows certificates and the fallback token as their files are replaced.
//!
//! It compares contents once a second. File notifications miss the symlink
//! swaps of Kubernetes, and timestamps miss a rewrite within their resolution.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use tokio::signal::unix::Signal;
use tokio::sync::watch;
use tokio::time::timeout;

use super::error::Error;
use super::text::read_text;
use super::tls::files_at;
use crate::telemetry::Metrics;

const LOOK_EVERY: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Reloader(Vec<Source>);

struct Source {
    name: &'static str,
    paths: Vec<PathBuf>,
    /// Of the contents last tried, so that a bad file is reported once.
    digest: blake3::Hash,
    reload: Box<dyn Fn() -> Result<(), Error> + Send>,
}

fn digest(paths: &[PathBuf]) -> blake3::Hash {
    let mut hasher = blake3::Hasher::new();
    for file in paths.iter().flat_map(|path| files_at(path)) {
        hasher.update(read_text(&file).unwrap_or_default().as_bytes()).update(&[0]);
    }
    hasher.finalize()
}

impl Reloader {
    /// Loads now, and again whenever `paths` change. `or_else` decides what a first failure means.
    pub fn follow<T: Send + Sync + 'static>(
        &mut self,
        name: &'static str,
        paths: Vec<PathBuf>,
        load: impl Fn() -> Result<T, Error> + Send + 'static,
        or_else: impl FnOnce(Error) -> Result<T, Error>,
    ) -> Result<watch::Receiver<T>, Error> {
        // Taken first, so that a change during the load is not missed.
        let digest = digest(&paths);
        let (sender, receiver) = watch::channel(load().or_else(or_else)?);
        if !paths.is_empty() {
            let reload = Box::new(move || load().map(|value| drop(sender.send_replace(value))));
            self.0.push(Source { name, paths, digest, reload });
        }
        Ok(receiver)
    }

    pub async fn run(mut self, mut hangups: Signal, metrics: Arc<Metrics>) {
        while !self.0.is_empty() {
            let forced = timeout(LOOK_EVERY, hangups.recv()).await.is_ok();
            let metrics = metrics.clone();
            let looked = tokio::task::spawn_blocking(move || {
                self.0.iter_mut().for_each(|source| source.look(forced, &metrics));
                self
            });
            let Ok(this) = looked.await else { return };
            self = this;
        }
    }
}

impl Source {
    fn look(&mut self, forced: bool, metrics: &Metrics) {
        let before = std::mem::replace(&mut self.digest, digest(&self.paths));
        if before == self.digest && !forced {
            return;
        }
        let outcome = (self.reload)();
        metrics.count_reload(self.name, outcome.is_ok());
        match outcome {
            Ok(()) => tracing::info!(what = self.name, "reloaded"),
            Err(error) => {
                tracing::warn!(what = self.name, cause = error.to_string(), "reload failed; keeping the last good one")
            }
        }
    }
}
