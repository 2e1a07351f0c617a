//! Carries out what the triggers ask for. It is the only sender of removals, ejections and restores, and the only writer of the store.
//!
//! Each repair is an async function in three parts: *locate* the instance (`deregister/`, `background/`
//! or `batch/`), *remove* it, and *finish* with its links and its catalog entry (both in `remove/`).

mod answer;
mod background;
pub mod batch;
mod deregister;
mod eject;
mod pause;
mod register;
mod remove;
mod repair;
mod restore;
mod shared;

pub use answer::{Answer, Outcome, Responder};
pub use deregister::{CallersRequest, LOOK_TIMEOUT};
pub use eject::Ejected;
pub use restore::{NotRestored, RestoreOrder};
pub use shared::agents::Listed;
pub use shared::engine::{Engine, EngineOptions, last_identity};
pub use shared::queue::Queue;
pub use shared::wait::{Attempt, Wait};

#[cfg(test)]
#[path = "../../tests/cases/mod.rs"]
pub(crate) mod cases;
