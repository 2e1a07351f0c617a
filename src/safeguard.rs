//! The steps that the simulator takes out, one at a time, to show that it would miss each.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Safeguard {
    WatchForReload,
    WaitOutA404,
    WasHere,
    NameNotId,
    Repeat,
    PromiseBinds,
    TellAgentOnReturn,
    SpareHealthyOrphan,
    SeveralAgents,
    HandOver,
    OwnClock,
    AskIfLoaded,
    Readmit,
    StayWithdrawn,
}

#[cfg(test)]
thread_local! {
    pub static TAKEN_OUT: std::cell::Cell<Option<Safeguard>> = const { std::cell::Cell::new(None) };
}

impl Safeguard {
    /// Always true outside the tests.
    pub fn is_on(self) -> bool {
        #[cfg(test)]
        return TAKEN_OUT.get() != Some(self);
        #[cfg(not(test))]
        true
    }
}
