//! A value that a reload can replace while the shim runs.

use tokio::sync::watch;

/// Its clones share one value.
#[derive(Clone, Debug, Default)]
pub struct Live<T>(watch::Sender<T>);

impl<T: Clone> Live<T> {
    pub fn new(value: T) -> Self {
        Self(watch::Sender::new(value))
    }

    pub fn get(&self) -> T {
        self.0.borrow().clone()
    }

    pub fn set(&self, value: T) {
        self.0.send_replace(value);
    }

    pub fn changes(&self) -> watch::Receiver<T> {
        self.0.subscribe()
    }

    /// Ends at once if the condition holds already.
    pub async fn wait_until(&self, holds: impl FnMut(&T) -> bool) {
        let mut changes = self.changes();
        let _cannot_close_while_self_lives = changes.wait_for(holds).await;
    }
}
