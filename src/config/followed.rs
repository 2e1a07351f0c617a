//! Follows certificates and the fallback token as their files are replaced.
//!
//! It compares contents once a second. File notifications miss the symlink
//! swaps of Kubernetes, and timestamps miss a rewrite within their resolution.

use std::path::PathBuf;
use std::sync::Arc;

use rustls::ServerConfig;

use super::error::Error;
use super::settings::ServeSettings;
use super::text::read_text;
use super::tls;
use crate::consul::Token;
use crate::live::Live;
use crate::telemetry::Metrics;
use crate::upstream::Tls;

/// Each is `None` if the settings call for none.
pub struct FollowedFiles {
    pub tls: Followed<Option<Arc<ServerConfig>>>,
    pub upstream_tls: Followed<Option<Tls>>,
    pub fallback_token: Followed<Option<Token>>,
}

pub struct Followed<T> {
    pub value: Live<T>,
    name: &'static str,
    paths: fn(&ServeSettings) -> Vec<PathBuf>,
    load: fn(&ServeSettings) -> Result<T, Error>,
    /// Of the contents last tried, so that a bad file is reported once.
    digest: Option<blake3::Hash>,
}

impl FollowedFiles {
    /// Loads what passing calls through needs.
    pub fn load(settings: &ServeSettings) -> Result<Self, Error> {
        let mut files = Self {
            tls: Followed::new("tls", tls::server_files, tls::server),
            upstream_tls: Followed::new(
                "upstream-tls",
                |settings| tls::client_files(&settings.consul),
                |settings| tls::client(&settings.consul.upstream, &settings.consul),
            ),
            fallback_token: Followed::new(
                "fallback-token",
                |settings| settings.fallback_token_file.iter().cloned().collect(),
                ServeSettings::fallback_token,
            ),
        };
        files.tls.read(settings)?;
        files.upstream_tls.read(settings)?;
        Ok(files)
    }

    /// Only repairs need it, and Vault Agent may write its file after the shim has started.
    pub fn load_token(&mut self, settings: &ServeSettings) {
        if let Err(error) = self.fallback_token.read(settings) {
            tracing::warn!(
                cause = error.to_string(),
                "the fallback token is missing; starting without it"
            );
        }
    }

    /// Reads again what has changed, or everything if it is forced to. This waits for the disk.
    pub fn look(&mut self, settings: &ServeSettings, is_forced: bool, metrics: &Metrics) {
        self.tls.look(settings, is_forced, metrics);
        self.upstream_tls.look(settings, is_forced, metrics);
        self.fallback_token.look(settings, is_forced, metrics);
    }
}

impl<T: Clone + Default> Followed<T> {
    fn new(
        name: &'static str,
        paths: fn(&ServeSettings) -> Vec<PathBuf>,
        load: fn(&ServeSettings) -> Result<T, Error>,
    ) -> Self {
        Self {
            value: Live::default(),
            name,
            paths,
            load,
            digest: None,
        }
    }

    fn read(&mut self, settings: &ServeSettings) -> Result<(), Error> {
        // Taken first, so that a change during the load is not missed.
        self.digest = Some(digest(&(self.paths)(settings)));
        self.value.set((self.load)(settings)?);
        Ok(())
    }

    fn look(&mut self, settings: &ServeSettings, is_forced: bool, metrics: &Metrics) {
        let paths = (self.paths)(settings);
        if self.digest == Some(digest(&paths)) && !is_forced {
            return;
        }
        let outcome = self.read(settings);
        if paths.is_empty() {
            return;
        }
        metrics.count_reload(self.name, outcome.is_ok());
        match outcome {
            Ok(()) => tracing::info!(what = self.name, "reloaded"),
            Err(error) => {
                tracing::warn!(
                    what = self.name,
                    cause = error.to_string(),
                    "reload failed; keeping the last good one"
                )
            }
        }
    }
}

fn digest(paths: &[PathBuf]) -> blake3::Hash {
    let mut hasher = blake3::Hasher::new();
    for file in paths.iter().flat_map(|path| tls::files_at(path)) {
        hasher
            .update(read_text(&file).unwrap_or_default().as_bytes())
            .update(&[0]);
    }
    hasher.finalize()
}
