//! What the latest looks of the reaper and the ejector have found, for the metrics and `/_shim/status`.

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Area {
    OwnAgent,
    DeadNodes,
}

/// A row of `/_shim/status`.
#[derive(Clone, Serialize, Deserialize)]
pub struct SuspectRow {
    pub reason: String,
    pub node: String,
    pub id: String,
    pub service: String,
    /// For how long it has been a suspect.
    pub seconds: u64,
    /// Until it is reaped. `None` if it stays.
    #[serde(default)]
    pub seconds_left: Option<u64>,
    /// Why it stays. `None` if it goes when its time is up.
    pub spared: Option<String>,
    /// If only `reaping-off` spares it, `goes`, or else what would spare it all the same.
    #[serde(default)]
    pub if_reaping: Option<String>,
    /// Why the last attempt at its removal failed.
    pub error: Option<String>,
}

/// An instance on the own agent that was not registered through the shim.
#[derive(Clone, Serialize, Deserialize)]
pub struct AroundRow {
    /// One of [`Self::SOURCES`].
    pub source: String,
    pub node: String,
    pub id: String,
    pub service: String,
}

impl AroundRow {
    /// A client's call at the agent, and the agent's configuration.
    pub const SOURCES: [&str; 2] = ["api", "file"];
}

#[derive(Clone, Default)]
pub struct Findings {
    pub has_looked: bool,
    pub rows: Vec<SuspectRow>,
    /// `None` if the shim could not look.
    pub around_the_shim: Option<Vec<AroundRow>>,
    /// Why nothing is reaped, if the brake holds.
    pub brake: Option<String>,
    /// What kept the shim from looking, if anything.
    pub unknown: Option<String>,
    /// A reason that it could not look for, although it could for the others.
    pub not_sought: Option<&'static str>,
}

impl Findings {
    pub fn count_around_the_shim(&self) -> Vec<(&'static str, usize)> {
        let counts = |rows: &Vec<AroundRow>| {
            AroundRow::SOURCES.map(|source| {
                (
                    source,
                    rows.iter().filter(|row| row.source == source).count(),
                )
            })
        };
        self.around_the_shim.iter().flat_map(counts).collect()
    }

    /// `None` if the shim could not look.
    pub fn count(&self, reason: &str) -> Option<usize> {
        (self.has_looked && self.unknown.is_none() && self.not_sought != Some(reason))
            .then(|| self.rows.iter().filter(|it| it.reason == reason).count())
    }
}

#[derive(Default)]
pub struct Suspects {
    by_area: Mutex<[Findings; 2]>,
    ejector_trouble: Mutex<Option<String>>,
    pause_trouble: Mutex<Option<String>>,
}

impl Suspects {
    /// A failed look is worth a warning only if the operator expects reaping.
    pub fn publish(&self, area: Area, findings: Findings, is_reaping: bool) {
        let earlier = std::mem::replace(&mut self.by_area.lock()[area as usize], findings.clone());
        match (&earlier.brake, &findings.brake) {
            (None, Some(cause)) => tracing::warn!(cause, "the brake holds, so nothing is reaped"),
            (Some(_), None) if findings.unknown.is_none() => {
                tracing::info!("the brake is released")
            }
            _ => {}
        }
        if let (None, Some(cause), true) = (&earlier.unknown, &findings.unknown, is_reaping) {
            tracing::warn!(cause, "the shim cannot look for suspects, so it reaps none");
        }
    }

    pub fn read<T>(&self, area: Area, read: impl FnOnce(&Findings) -> T) -> T {
        read(&self.by_area.lock()[area as usize])
    }

    /// What keeps the shim from ejecting, or from ending an ejection.
    pub fn ejector_trouble(&self) -> Option<String> {
        self.ejector_trouble.lock().clone()
    }

    pub fn set_ejector_trouble(&self, trouble: Option<String>) {
        *self.ejector_trouble.lock() = trouble;
    }

    /// What keeps the shim from learning of a pause, or of its end.
    pub fn pause_trouble(&self) -> Option<String> {
        self.pause_trouble.lock().clone()
    }

    pub fn set_pause_trouble(&self, trouble: Option<String>) {
        *self.pause_trouble.lock() = trouble;
    }

    /// Those of both areas.
    pub fn all(&self) -> Findings {
        let [own, dead] = self.by_area.lock().clone();
        Findings {
            has_looked: own.has_looked && dead.has_looked,
            rows: [own.rows, dead.rows].concat(),
            around_the_shim: own.around_the_shim,
            brake: own.brake.or(dead.brake),
            unknown: own.unknown.or(dead.unknown),
            not_sought: own.not_sought,
        }
    }
}
