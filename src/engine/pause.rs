//! A pause is a dry run that the whole fleet shares.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::shared::engine::Engine;
use crate::rules::Policy;
use crate::store::{Change, Durability, Pause};

/// Once Consul is back, the pause has been read by then.
const READ_WITHIN: Duration = Duration::from_secs(5);

/// Whether the shim's word on the pause is Consul's latest.
#[derive(Clone, Copy, Default)]
pub(super) enum PauseNews {
    #[default]
    Current,
    /// Consul could not be asked.
    CutOff,
    /// Something has been ready to go since then, so Consul is back.
    Awaited(Instant),
}

impl Engine {
    pub fn note_pause_read(&self, is_cut_off: bool) {
        let mut news = self.pause_news.lock();
        *news = match *news {
            _ if !is_cut_off => PauseNews::Current,
            PauseNews::Awaited(since) if since.elapsed() < READ_WITHIN * 2 => *news,
            _ => PauseNews::CutOff,
        };
    }

    /// For work that is about to write. A pause may have begun while Consul was away, so that work waits for a moment.
    pub(super) fn may_have_missed_a_pause(&self) -> bool {
        let mut news = self.pause_news.lock();
        if let PauseNews::CutOff = *news {
            *news = PauseNews::Awaited(Instant::now());
        }
        matches!(*news, PauseNews::Awaited(since) if since.elapsed() < READ_WITHIN)
    }

    /// Takes the operator's settings, to which any pause is added.
    pub fn set_policy(&self, policy: &Policy) {
        self.read(|tables| {
            self.policy
                .set(Arc::new(policy.paused_if(tables.pause.is_some())))
        });
    }

    pub fn pause(&self) -> Option<Pause> {
        self.read(|tables| tables.pause.clone())
    }

    /// It is kept on disk, for a shim that restarts while Consul is away.
    pub async fn set_pause(&self, pause: Option<Pause>) {
        if pause == self.pause() {
            return;
        }
        match &pause {
            Some(Pause { by, reason, .. }) => tracing::warn!(
                by,
                reason,
                "paused: the shim changes nothing by itself until consul-shim resume"
            ),
            None => tracing::info!("resumed"),
        }
        let is_paused = pause.is_some();
        self.apply(vec![Change::Pause(pause)]);
        // The tables' lock orders this with a reload of the settings.
        self.read(|_| {
            self.policy
                .set(Arc::new(self.policy.get().paused_if(is_paused)))
        });
        self.store.save(Durability::PowerLoss).await;
    }
}
