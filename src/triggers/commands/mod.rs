//! The operator's commands. `sweep` and `purge` take one survey of the catalog, and a plan follows from that.

mod agents;
mod critical_for;
mod examination;
mod plan;
pub mod restore;
mod survey;
mod sweep;
mod unexamined;

pub use examination::SweepOptions;
pub use plan::Plan;
pub use survey::Survey;
