//! A pause is a dry run that the whole fleet shares.

use std::sync::Arc;

use super::shared::engine::Engine;
use crate::rules::Policy;
use crate::store::{Change, Durability, Pause};

impl Engine {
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
