//! Opens the state directory. Only repairs need it, so if it cannot be used, memory stands in.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use tokio::task::spawn_blocking;
use tokio::time::timeout;

use crate::config::ServeSettings;
use crate::store::departures::Location;
use crate::store::{Limits, OpenError, Store};

/// Callers wait meanwhile. Reading full tables takes a few seconds.
const OPEN_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) struct OpenedState {
    pub store: Arc<Store>,
    pub history: Location,
    /// `None` if there is none, or it is another shim's, or its disk does not answer.
    pub dir: Option<PathBuf>,
}

impl OpenedState {
    pub async fn open(settings: &ServeSettings) -> io::Result<Self> {
        let limits = limits(settings);
        let dir = match settings.state_dir() {
            Ok(dir) => dir,
            Err(error) => return Self::in_memory(limits, None, error.to_string()),
        };
        let to_open = dir.clone();
        let Ok(opened) = timeout(
            OPEN_TIMEOUT,
            spawn_blocking(move || Store::open(&to_open, limits)),
        )
        .await
        else {
            return Self::in_memory(
                limits,
                None,
                format!("{dir:?} could not be read within {OPEN_TIMEOUT:?}"),
            );
        };
        match opened {
            Ok(Ok(store)) => Ok(Self {
                store,
                history: Location::Directory(dir.clone()),
                dir: Some(dir),
            }),
            Ok(Err(error @ OpenError::Locked(_))) => {
                Self::in_memory(limits, None, error.to_string())
            }
            Ok(Err(error)) => Self::in_memory(limits, Some(dir), error.to_string()),
            Err(_panicked) => Self::in_memory(limits, None, format!("{dir:?} cannot be read")),
        }
    }

    fn in_memory(limits: Limits, dir: Option<PathBuf>, cause: String) -> io::Result<Self> {
        tracing::error!(
            cause,
            "the state directory cannot be used, so the shim repairs from memory until it restarts"
        );
        let store = Arc::new(Store::in_memory(limits, cause)?);
        Ok(Self {
            store,
            history: Location::Memory {
                older_entries_in: dir.clone(),
            },
            dir,
        })
    }
}

pub(super) fn limits(settings: &ServeSettings) -> Limits {
    Limits {
        ledger: settings.max_ledger,
        pending: settings.max_pending,
        recent: settings.max_recent,
        definition_bytes: settings.max_definitions_mib.saturating_mul(1 << 20),
    }
}
