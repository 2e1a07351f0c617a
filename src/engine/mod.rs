//! The one executor. It asks the rules for the next step and takes it: it is the
//! only sender of removals, and the only writer of the store. It never knows why a step was chosen.

mod account;
mod agents;
mod background;
pub mod batch;
mod call;
mod catalog_ids;
mod disclosure;
mod locks;
mod queue;
mod reads;
mod register;
mod repair;
mod state;

pub use agents::Listed;
pub use call::{Answer, LOOK_TIMEOUT, Outcome, Responder};
pub use queue::{Ending, Queue, Status};
pub use state::{Engine, Options, last_identity};
