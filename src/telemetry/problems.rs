//! What is wrong with a shim that goes on serving.

use std::collections::BTreeMap;

use parking_lot::Mutex;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Topic {
    /// The settings are unusable, so earlier ones are in force.
    Settings,
    /// A reload has left settings that only a restart applies.
    Restart,
    /// The settings in force could not be saved, so a start with unusable ones would fail.
    LastGood,
    /// With `--publish`, the record could not be written.
    Publish,
    /// This address of `--admin-listen` cannot be listened on.
    AdminAddress(String),
}

/// Anybody may ask for the shim's health, so a problem's text must hold no secret.
#[derive(Default)]
pub struct Problems(Mutex<BTreeMap<Topic, String>>);

impl Problems {
    pub fn set(&self, topic: Topic, problem: String) {
        self.0.lock().insert(topic, problem);
    }

    pub fn clear(&self, topic: &Topic) {
        self.0.lock().remove(topic);
    }

    pub fn has(&self, topic: &Topic) -> bool {
        self.0.lock().contains_key(topic)
    }

    pub fn all(&self) -> Vec<String> {
        self.0.lock().values().cloned().collect()
    }
}
