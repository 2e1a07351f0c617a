//! A pause can begin while Consul is away. So when Consul is back, the shim's own writes wait for news of one.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

/// Once Consul is back, the pause has been read by then.
const READ_WITHIN: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct PauseNews(Mutex<State>);

#[derive(Clone, Copy, Default)]
enum State {
    #[default]
    Current,
    /// Consul could not be asked.
    CutOff,
    /// Something has been ready to go since then, so Consul is back.
    Awaited(Instant),
}

impl PauseNews {
    pub fn note_read(&self, is_cut_off: bool) {
        let mut state = self.0.lock();
        *state = match *state {
            _ if !is_cut_off => State::Current,
            // If only this read keeps failing, the work gets as long as it has waited.
            State::Awaited(since) if since.elapsed() < READ_WITHIN * 2 => *state,
            _ => State::CutOff,
        };
    }

    /// For work that is about to write.
    pub fn is_awaited(&self) -> bool {
        let mut state = self.0.lock();
        if let State::CutOff = *state {
            *state = State::Awaited(Instant::now());
        }
        matches!(*state, State::Awaited(since) if since.elapsed() < READ_WITHIN)
    }
}
