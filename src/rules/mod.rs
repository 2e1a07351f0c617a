//! Every judgement, as a pure function: typed facts go in, and a typed verdict comes out.
//! Nothing here knows tokio, HTTP, a clock, the disk, or the order of a repair.

mod agent_list;
pub mod deregister;
pub mod ejection;
mod finding;
mod intent;
pub mod life;
mod policy;
pub mod reaping;
pub mod records;
pub mod removal;
mod report;
pub mod restore;

#[cfg(test)]
mod properties;

pub use agent_list::AgentList;
pub use finding::Finding;
pub use intent::{Agent, Caller, Intent, NodeRoute, Origin};
pub use policy::{AgentStatus, CatalogFallback, FanOut, Policy, RETENTION, Reaping, Trust};
pub use report::{Action, Reason, Report};
