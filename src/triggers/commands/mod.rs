//! `sweep` and `purge`: one survey of the catalog, and the plan that follows from it.

mod agents;
mod critical_for;
mod examination;
mod plan;
mod survey;
mod sweep;
mod unexamined;

pub use examination::SweepOptions;
pub use plan::Plan;
pub use survey::Survey;
