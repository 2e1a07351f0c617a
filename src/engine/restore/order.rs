//! What is to be restored, and what can come of that.

use std::sync::Arc;

use crate::consul::{Error, Token};
use crate::model::Key;
use crate::rules::life::absence::UNLOADED;
use crate::rules::restore::occasion::Obstacle;
use crate::store::{Occasion, Sender};

#[derive(Clone)]
pub struct RestoreOrder {
    pub key: Key,
    pub occasion: Occasion,
    /// Consul judges this token's right to the instance.
    pub token: Option<Token>,
    /// For the history. `None` if no caller has led to it.
    pub sender: Option<Arc<Sender>>,
}

impl RestoreOrder {
    /// Only a wipe calls for restores by the thousand, and no caller waits for those.
    pub(super) fn is_paced(&self) -> bool {
        self.occasion == Occasion::AgentRestarted
    }
}

#[derive(Clone, Debug, thiserror::Error)]
pub enum NotRestored {
    #[error("nothing calls for it any more")]
    NotDue,
    #[error("an instance with that ID is there")]
    AlreadyThere,
    #[error(transparent)]
    Obstacle(#[from] Obstacle),
    #[error("its port is closed, or is another service's")]
    NotListening,
    #[error("this is a dry run")]
    DryRun,
    #[error("{UNLOADED}")]
    Unloaded,
    #[error("other calls have kept it waiting for too long")]
    Busy,
    #[error("{0}")]
    NoAgent(String),
    #[error(transparent)]
    Failed(#[from] Error),
}
