//! `sweep` and `purge`: one survey of the catalog, and the plan that follows from it.

mod plan;
mod survey;

pub use plan::Plan;
pub use survey::Survey;
