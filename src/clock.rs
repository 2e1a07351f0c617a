//! The time of day, which the simulator replaces with its own.

use jiff::Timestamp;

#[derive(Clone, Copy)]
pub enum Clock {
    System,
    /// Follows tokio's clock, from this moment on it.
    #[cfg(test)]
    Virtual(Timestamp, tokio::time::Instant),
}

impl Clock {
    pub fn now(self) -> Timestamp {
        match self {
            Self::System => Timestamp::now(),
            #[cfg(test)]
            Self::Virtual(then, at) => then + at.elapsed(),
        }
    }
}
