//! Who has paused the fleet, when and why. It is part of the state format, and the value of a key in Consul.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::departures::shortened;

/// A key that was written some other way may say none of this.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Pause {
    pub by: Option<String>,
    pub at: Option<Timestamp>,
    pub reason: Option<String>,
}

impl Pause {
    pub fn shortened(self) -> Self {
        Self {
            by: self.by.as_deref().map(shortened),
            reason: self.reason.as_deref().map(shortened),
            ..self
        }
    }
}
