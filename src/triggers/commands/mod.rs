//! `sweep` and `purge`: one survey of the catalog, and the plan that follows from it.

mod agents;
mod critical_for;
mod plan;
mod survey;
mod sweep;
mod unexamined;

pub use plan::Plan;
pub use survey::Survey;
pub use sweep::SweepOptions;
